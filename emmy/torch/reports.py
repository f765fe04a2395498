"""What runs on Emmy, worked out afresh from the model as it is and from its last call."""

import sys
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import nn

import emmy
from emmy.torch import linear_layers
from emmy.torch.marks import mark_of, reaches_emmy
from emmy.torch.models import fusable, require_module
from emmy.torch.quantized import QuantizedLinear


@dataclass
class Report:
    """By each module's name: what now runs on Emmy, and why something does not. `notes` names idle options."""

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [*_grouped("Replaced", self.replaced), *_grouped("Left", self.left), *self.notes]
        return "\n".join(lines) or "Nothing to replace."


def report(model: nn.Module) -> Report:
    """What in this model runs on Emmy now. A part that handed its last call back to PyTorch counts as left."""
    require_module(model, "report")
    if not any(map(mark_of, model.modules())):
        raise emmy.EmmyError("this model has not been accelerated. Call emmy.torch.accelerate(model) first.")
    result = Report()
    fused = _add_passes(result, model)
    _add_layers(result, model, fused)
    for name, module in model.named_modules():
        if mark_of(module) and (reason := mark_of(module).loss) is not None:
            _add(result, f"{name}.loss".lstrip("."), "head and cross-entropy", reason)
    if "transformers" in sys.modules:
        from emmy.torch import hugging_face

        for name, module in hugging_face.models_in(model):
            reason, last = (
                hugging_face.refusal(module),
                _last_pass(fused, name) or _last_pass(fused, _inner(fused, name)),
            )
            if last:  # the library's kernel runs there, whichever implementation the model names
                reason = None if last[1] else reason or "its fused kernels do without the library's"
            _add(result, f"{name}.attention".lstrip("."), "attention", reason)
    return result


def _add_passes(result: Report, model: nn.Module) -> dict[str, Any]:
    """Returns the last call of each model that is fused as a whole, or None before it has had one."""
    fused: dict[str, Any] = {}
    for name, module, fusion in fusable(model):
        if not any(_is_within(name, outer) for outer in fused):
            reason = _why_unreached(module) or fusion.watch.refusal(module) or _last_call(module)
            _add(result, f"{name}.forward".lstrip("."), "fused kernels", reason)
            if (batching := getattr(mark_of(module), "batching", None)) is not None:
                _add(result, f"{name}.generate_batch".lstrip("."), "paged attention", batching)
            if not reason:
                fused[name] = last = mark_of(module).last
                result.left |= {operator: f"operator, as {why}" for operator, why in (last[0] if last else {}).items()}
    return fused


def _is_within(name: str, outer: str) -> bool:
    return f"{name}.".startswith(f"{outer}.".lstrip("."))


def _last_pass(fused: dict[str, Any], name: str) -> Any:
    return next((last for outer, last in fused.items() if _is_within(name, outer)), None)


def _inner(fused: dict[str, Any], name: str) -> str:
    return next((inner for inner, last in fused.items() if _is_within(inner, name) and last and last[1]), name)


def _add_layers(result: Report, model: nn.Module, fused: dict[str, Any]) -> None:
    kinds: Any = tuple(linear_layers.forwards())
    for name, module in model.named_modules():
        is_fused = bool(_last_pass(fused, name))
        if isinstance(module, kinds):
            reason = None if is_fused else linear_layers.refusal(module) or _why_unreached(module) or _last_call(module)
            _add(result, name, "linear layer", reason)
            note = None if reason else mark_of(module) and mark_of(module).request.idleness(module.weight.dtype)
            if note and note not in result.notes:
                result.notes.append(note)
        elif isinstance(module, QuantizedLinear):
            _add(result, name, "quantised linear layer", None)
        elif isinstance(module, nn.MultiheadAttention):
            _add(result, name, "attention", None if is_fused else "it does not use transformers' attention interface")
        elif not isinstance(module, nn.Embedding) and any(one.ndim > 1 for one in module.parameters(recurse=False)):
            _add(result, name, type(module).__name__, None if is_fused else "it is no linear layer")


def _add(result: Report, name: str, what: str, refusal: str | None) -> None:
    if refusal:
        result.left[name] = f"{what}, as {refusal}"
    else:
        result.replaced[name] = what


def _why_unreached(module: nn.Module) -> str | None:
    if mark_of(module) is None:
        return "it was added or restored after accelerate. Call accelerate again"
    return None if reaches_emmy(module) else "another library has replaced its forward, as device_map does"


def _last_call(module: nn.Module) -> str | None:
    reason = mark_of(module).handed_back
    return reason and f"in the last call {reason}"


def _grouped(verb: str, entries: dict[str, str]) -> list[str]:
    names = defaultdict(list)
    for name, what in entries.items():
        names[what].append(name or "the model")
    return [
        f"{verb} {what}: {group[0]}" + (f" and {len(group) - 1} more" if len(group) > 1 else "")
        for what, group in names.items()
    ]
