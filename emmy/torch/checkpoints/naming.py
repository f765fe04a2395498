"""Which of a checkpoint's weights make each tensor of a model, by transformers' own table of older names."""

import copy
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from emmy.errors import EmmyError, warn
from emmy.torch.checkpoints.bits import for_products
from emmy.torch.checkpoints.experts import Stack
from emmy.torch.checkpoints.stored import Stored, Value, about, first_line

_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")  # buffers that older releases saved


@dataclass
class Recipe:
    """For `target`: one weight as it is, or several and the converter that joins or splits them."""

    target: str
    converter: Any
    sources: list[tuple[str, str | None, Stored]] = field(default_factory=list)  # each with the pattern that it matched

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for *_, stored in self.sources)

    def read(self, model: Any, device: torch.device) -> dict[str, Value | Stack]:
        values: list[Any] = []
        for key, _, stored in self.sources:
            with about(key):
                values.append(_laid_out(stored.read(device), model.config.dtype))
        if self.converter is None:
            return {self.target: [[weight] for weight in values[0]] if isinstance(values[0], list) else values[0]}
        with about(self.target):
            if any(stored.is_quantized for *_, stored in self.sources):
                return {self.target: self._stack(values)}
            converter = copy.deepcopy(self.converter)
            for key, pattern, _ in self.sources:
                converter.add_tensor(self.target, key, pattern, values.pop(0))
            try:
                results = converter.convert(self.target, model=model, config=model.config)
            except (ValueError, RuntimeError, KeyError) as error:
                raise EmmyError(f"its parts are missing or do not fit together: {first_line(error)}") from error
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def _stack(self, values: list[Any]) -> Stack:
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in self.converter.operations]
        if steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            raise EmmyError("transformers rearranges this weight as it loads it, which Emmy cannot do in its codes.")
        columns = [
            [value for value, (_, matched, _) in zip(values, self.sources, strict=True) if matched == pattern]
            for pattern in self.converter.source_patterns
        ]
        if len(set(map(len, columns))) > 1 or not all(stored.is_quantized for *_, stored in self.sources):
            raise EmmyError("some of its experts' weights are missing or unquantised, and Emmy needs them all alike.")
        return list(zip(*columns, strict=True))


def _laid_out(value: Value, dtype: torch.dtype) -> Value:
    if isinstance(value, list):
        return [for_products(weight, dtype) for weight in value]
    return value if isinstance(value, torch.Tensor) else for_products(value, dtype)


def recipes(model: Any, weights: dict[str, Stored]) -> list[Recipe]:
    """The largest first, so that what it needs on the way comes while the device is still empty."""
    transforms, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, Recipe] = {}
    strays = {}
    for key in sorted(weights, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if target not in state and key in state:
            target, pattern = key, None
        if target not in state:
            strays[key] = target
        else:
            recipe = found.setdefault(target, Recipe(target, by_pattern.get(pattern)))
            recipe.sources.append((key, pattern, weights[key]))
    _account_for(strays, model, weights, found)
    return sorted(found.values(), key=lambda recipe: -recipe.nbytes)


def _account_for(strays: dict[str, str], model: Any, weights: dict[str, Stored], found: dict[str, Recipe]) -> None:
    """A tensor beside a layer's weight would change what the layer computes. Any other, such as another head, not."""
    harmless = [*_OBSOLETE, *(model._keys_to_ignore_on_load_unexpected or ())]
    used = {key for recipe in found.values() for key, *_ in recipe.sources}
    left = [key for key, target in strays.items() if not any(re.search(one, target) for one in harmless)]
    for key in left[:]:
        layer, _, part = key.rpartition(".")
        if part == "bias" and not torch.any(weights[key].read(torch.device("cpu"))):
            left.remove(key)  # AutoGPTQ gives every layer one
        elif f"{layer}.weight" in used or part in ("qweight", "weight_packed"):
            raise EmmyError(
                f"it has {key}, which neither the model nor a quantization_config in config.json accounts for. "
                "Restore the configuration that came with the weights, or use a checkpoint in another format."
            )
    if left:
        warn(f"the model has no place for {len(left)} of the checkpoint's weights, such as {left[0]}.")
