"""Builds a model with no weights, and fills it one weight at a time."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from tqdm import tqdm
from transformers.pytorch_utils import Conv1D

from emmy.errors import EmmyError, warn
from emmy.ops import QuantizedWeight
from emmy.torch.checkpoints import experts, naming
from emmy.torch.checkpoints.stored import Checkpoint, about, first_line
from emmy.torch.quantized import QuantizedLinear, forbid_saving

Quantizer = Callable[[Tensor], QuantizedWeight]


def empty_model(checkpoint: Checkpoint, dtype: torch.dtype | None, device: torch.device) -> Any:
    """Its weights are on the meta device. What no checkpoint holds, such as RoPE's frequencies, is worked out."""
    config = checkpoint.config
    if getattr(config, "is_encoder_decoder", False) or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise EmmyError(
            f"its architecture, {config.model_type}, is not a causal language model. "
            "Load it with transformers, and call `emmy.torch.accelerate`."
        )
    dtype = dtype or config.dtype or config.get_text_config().dtype or torch.float32
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError, AssertionError) as error:
        reason = f"it does not know {error}" if isinstance(error, KeyError) else first_line(error)
        raise EmmyError(f"transformers cannot build a model of its configuration: {reason}") from error
    for name, buffer in model.named_non_persistent_buffers():
        _set(model, name, torch.zeros_like(buffer, device="cpu") if buffer.is_meta else buffer)
    model.initialize_weights()
    for name, buffer in model.named_non_persistent_buffers():
        _set(model, name, buffer.to(device))
    if checkpoint.generation_config is not None:
        model.generation_config = checkpoint.generation_config
    return model


class Assembly:
    """`quantizer` is for the unquantised weights that are `chosen`."""

    def __init__(
        self, model: Any, device: torch.device, quantizer: Quantizer | None = None, chosen: Collection[str] = ()
    ) -> None:
        self.model, self.device, self.quantizer, self.chosen = model, device, quantizer, chosen
        self.dtype: torch.dtype = model.config.dtype
        self.empty: dict[str, Tensor] = model.state_dict()
        self.linears: dict[str, QuantizedWeight] = {}
        self.stacks: dict[str, dict[str, experts.Stack]] = defaultdict(dict)
        self.expanded: list[str] = []
        self.kept_in_f32 = set(model._keep_in_fp32_modules_strict or ())
        if self.dtype is torch.float16:
            self.kept_in_f32.update(model._keep_in_fp32_modules or ())

    def fill(self, checkpoint: Checkpoint, progress: bool) -> Any:
        recipes = naming.recipes(self.model, checkpoint.weights(self.model))
        if self.quantizer and any(stored.is_quantized for recipe in recipes for *_, stored in recipe.sources):
            raise EmmyError("it is quantised already. Leave `quantize` out.")
        total = sum(recipe.nbytes for recipe in recipes)
        with tqdm(desc="Loading", total=total, unit="B", unit_scale=True, disable=not progress) as bar:
            for recipe in recipes:
                self._place_all(recipe)
                bar.update(recipe.nbytes)
        self._tie()
        if missing := sorted(self.empty):
            raise EmmyError(
                f"it lacks {len(missing)} of its model's weights, such as {missing[0]}. "
                "Give a whole checkpoint, with the config.json and the language-model head that it was saved with."
            )
        self._replace_layers()
        return self.model.eval()

    def _place_all(self, recipe: naming.Recipe) -> None:
        for name, value in recipe.read(self.model, self.device).items():
            with about(name):
                self._place(name, value)

    def _place(self, name: str, value: Any) -> None:
        layer, _, attribute = name.rpartition(".")
        module, wanted = self.model.get_submodule(layer), self.empty.pop(name)
        if isinstance(value, Tensor):
            _require_shape(value.shape, wanted.shape)
            value = self._cast(name, value, wanted.dtype) if name not in self.chosen else self._quantize(module, value)
        if isinstance(value, Tensor):
            _set(self.model, name, value)
        elif not isinstance(value, QuantizedWeight):
            if attribute not in experts.matrices_of(module):
                raise EmmyError(f"Emmy cannot run the experts of a {type(module).__name__} on quantised weights.")
            self.stacks[layer][attribute] = value
        elif type(module) in (nn.Linear, Conv1D) and attribute == "weight":
            _require_shape(value.shape, wanted.shape[::-1] if type(module) is Conv1D else wanted.shape)
            self.linears[layer] = value
        else:
            _require_shape(value.shape, wanted.shape)
            _set(self.model, name, value.dequantize(self.dtype))
            if not isinstance(module, nn.Embedding):
                self.expanded.append(f"{layer}, a {type(module).__name__}")

    def _cast(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype.is_floating_point:
            _require_float(tensor)
            if any(re.search(pattern.replace("*", ".*"), name) for pattern in self.kept_in_f32):
                dtype = torch.float32
        return tensor.to(dtype).contiguous()

    def _quantize(self, module: Any, tensor: Tensor) -> QuantizedWeight | experts.Stack:
        assert self.quantizer
        _require_float(tensor)
        tensor = tensor.to(self.dtype)
        tensor = tensor.mT if type(module) is Conv1D or getattr(module, "is_transposed", False) else tensor
        return self.quantizer(tensor) if tensor.ndim == 2 else [[self.quantizer(matrix)] for matrix in tensor]

    def _tie(self) -> None:
        """A head that the checkpoint holds apart from its embedding stays apart, whatever the configuration says."""
        model = self.model
        for pair in list(model.all_tied_weights_keys.items()):
            present = [name for name in pair if name not in self.empty]
            plain = [name for name in present if name.rpartition(".")[0] not in self.linears]
            tensors = [model.get_parameter_or_buffer(name) for name in plain]
            if plain and plain == present and (len(tensors) == 1 or torch.equal(*tensors)):
                for name in pair:
                    layer, _, attribute = name.rpartition(".")
                    setattr(model.get_submodule(layer), attribute, tensors[-1])
                    self.empty.pop(name, None)
            else:
                del model.all_tied_weights_keys[pair[0]]
                model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False

    def _replace_layers(self) -> None:
        for layer, weight in self.linears.items():
            bias = self.model.get_submodule(layer).bias
            self.model.set_submodule(layer, QuantizedLinear(weight, bias, dtype=self.dtype))
        for layer, stacks in self.stacks.items():
            with about(layer):
                module = experts.QuantizedExperts(self.model.get_submodule(layer), stacks, self.dtype)
            self.model.set_submodule(layer, module)
        if self.linears or self.stacks:
            forbid_saving(self.model)
        if self.expanded:
            warn(
                f"{len(self.expanded)} quantised weights were expanded to {self.dtype}, as their layers may compute "
                f"more than a product. The first is {self.expanded[0]}."
            )


def _set(model: nn.Module, name: str, tensor: Tensor) -> None:
    layer, _, attribute = name.rpartition(".")
    old = getattr(module := model.get_submodule(layer), attribute)
    if isinstance(old, nn.Parameter):
        module._parameters[attribute] = nn.Parameter(tensor, old.requires_grad)
    else:
        module._buffers[attribute] = tensor


def _require_shape(found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if tuple(found) != tuple(wanted):
        raise EmmyError(
            f"it has shape {list(found)}, and the configuration calls for {list(wanted)}. "
            "Restore the configuration that came with the weights."
        )


def _require_float(tensor: Tensor) -> None:
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        raise EmmyError(f"it is {tensor.dtype}, but has no scales. Download or copy the checkpoint again.")
