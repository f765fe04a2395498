"""lm-evaluation-harness's own command, with one more model: `python -m emmy.evaluation.harness --model emmy ...`."""

import sys
from typing import Any

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM

import emmy.torch
from emmy.errors import EmmyError
from emmy.torch.checkpoints.loading import DTYPES, read_tokenizer
from emmy.torch.marks import mark_of
from emmy.torch.options import decode

_LOADING = ("quantize", "group", "accumulate", "promote_every", "target")
_SCORING = ("batch_size", "max_batch_size", "max_length", "add_bos_token", "enable_thinking", "think_end_token")


@register_model("emmy")
class EmmyLM(HFLM):
    def __init__(self, pretrained: str, dtype: str = "f16", device: str | None = None, **arguments: Any) -> None:
        if unknown := set(arguments) - {*_LOADING, *_SCORING}:
            known = ", ".join(("pretrained", "dtype", *_LOADING, *_SCORING))
            raise EmmyError(f"--model_args has {', '.join(sorted(unknown))}. Emmy takes {known}.")
        if dtype not in DTYPES:
            raise EmmyError(f"dtype={dtype} is not one of {', '.join(DTYPES)}.")
        if device not in (None, "cpu", "cuda", "cuda:0"):
            raise EmmyError(f"--device is {device}. Use cuda or cpu, and CUDA_VISIBLE_DEVICES to choose a card.")
        loading = {name: arguments.pop(name) for name in _LOADING if name in arguments}
        device = device and device.removesuffix(":0")
        model = emmy.torch.load(pretrained, dtype=DTYPES[dtype], device=device, **loading)
        super().__init__(model, backend="causal", tokenizer=read_tokenizer(pretrained), **arguments)

    def get_model_info(self) -> dict[str, Any]:
        """The harness saves this with the results, once it has them."""
        options, report = decode(mark_of(self.model).request.options), emmy.torch.report(self.model)
        return {"emmy": emmy.__version__, "emmy_options": options, "emmy_report": str(report)}


if __name__ == "__main__":
    try:
        cli_evaluate()
    except EmmyError as failure:
        sys.exit(f"emmy: {failure}")
