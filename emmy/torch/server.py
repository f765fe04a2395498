"""Makes `transformers serve` accelerate the models that it loads. It has no setting for that."""

import sys
from typing import Any

from transformers.cli.serving import model_manager

from emmy.torch.models import accelerate
from emmy.torch.reports import report

_NAME = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"
_Stock: Any = getattr(model_manager, _NAME)


class AcceleratingLoader(_Stock):
    """A class, and no patch of a method: the server may send its loader to another process, to load the model there."""

    def _load_model(self, *args: Any, **kwargs: Any) -> Any:
        model = accelerate(super()._load_model(*args, **kwargs))
        print(report(model), file=sys.stderr, flush=True)
        return model


def accelerate_what_is_served() -> None:
    setattr(model_manager, _NAME, AcceleratingLoader)
