"""Gemma 4's configuration and weights for the benchmark."""

from typing import Any

import torch
import transformers

from emmy.bench.harness import weights
from emmy.bench.harness.workloads import GEMMA
from emmy.errors import EmmyError


def configuration(checkpoint: str | None, layers: int | None) -> Any:
    config = (
        transformers.Gemma4UnifiedTextConfig(**GEMMA, num_hidden_layers=48)
        if checkpoint is None
        else _configuration_of(checkpoint)
    )
    if layers is None:
        return config
    counts = [index + 1 for index, kind in enumerate(config.layer_types) if kind == "full_attention"]
    if layers not in counts:
        raise EmmyError(f"--layers must end on a global layer: use one of {counts}, not {layers}.")
    settings = config.to_dict()
    kept = {index: changes for index, changes in settings["per_layer_config"].items() if int(index) < layers}
    shorter = dict(num_hidden_layers=layers, layer_types=config.layer_types[:layers], per_layer_config=kept)
    return type(config)(**settings | shorter)


def _configuration_of(checkpoint: str) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(checkpoint).get_text_config()
    except (OSError, ValueError) as error:
        raise EmmyError(f"--checkpoint: cannot load {checkpoint!r}. {str(error).splitlines()[0]}") from None
    if not isinstance(config, transformers.Gemma4UnifiedTextConfig):
        raise EmmyError(f"--checkpoint: {checkpoint!r} is a {config.model_type} model, not a unified Gemma 4.")
    return config


def fill(model: Any, checkpoint: str | None) -> None:
    if checkpoint is not None:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float16).state_dict()
        loaded = {name.replace("language_model.", ""): tensor for name, tensor in loaded.items()}
        for name, tensor in model.state_dict(keep_vars=True).items():
            tensor.data = loaded[name].to(weights.DEVICE, tensor.dtype, copy=True)
        return
    weights.fill_at_random(model)
