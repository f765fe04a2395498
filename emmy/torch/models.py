"""`accelerate`, its report, and its undoing. All that it records lies on the model, so a copy is a whole one."""

import sys
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import nn

import emmy
from emmy.torch import linear_layers
from emmy.torch.options import encode

Model = TypeVar("Model", bound=nn.Module)


@dataclass
class Report:
    """By each module's name: what now runs on Emmy, and why something does not."""

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join([*_grouped("Replaced", self.replaced), *_grouped("Left", self.left)]) or "Nothing to replace."


@dataclass
class _Changes:
    report: Report = field(default_factory=Report)
    attention: dict[str, str] = field(default_factory=dict)  # each transformers model's earlier implementation
    fused: list[str] = field(default_factory=list)


def accelerate(model: Model, **options: Any) -> Model:
    """Makes the model's linear layers and attention run on Emmy, in place, and returns the model.

    The options are those of `emmy.options`, and hold for this model's kernels. A second call replaces the first's.
    """
    if not isinstance(model, nn.Module):
        raise emmy.EmmyError(f"accelerate takes a torch.nn.Module, not a {type(model).__name__}.")
    encoded = encode(options)
    restore(model)
    changes = model._emmy_changes = _Changes()
    for module in model.modules():
        module.emmy_options = encoded
    _replace_linear_layers(model, changes.report)
    if "transformers" in sys.modules:
        _replace_attention(model, changes)
        _fuse(model, changes)
    return model


def report(model: nn.Module) -> Report:
    """What `accelerate` did to this model."""
    if not hasattr(model, "_emmy_changes"):
        raise emmy.EmmyError("this model has not been accelerated. Call emmy.torch.accelerate(model) first.")
    return model._emmy_changes.report


def restore(model: Model) -> Model:
    """Undoes `accelerate`, on the model and on any part of it, and returns the model."""
    stock = {ours: theirs for theirs, ours in _linear_classes().items()}
    for module in model.modules():
        vars(module).pop("emmy_options", None)
        module.__class__ = stock.get(type(module), type(module))
        if changes := vars(module).pop("_emmy_changes", None):
            for name, implementation in changes.attention.items():
                module.get_submodule(name).config._attn_implementation_internal = implementation
            for name in changes.fused:
                from emmy.torch import gemma

                gemma.unfuse(module.get_submodule(name))
    return model


def _linear_classes() -> dict[type, type]:
    classes: dict[type, type] = {nn.Linear: linear_layers.EmmyLinear}
    if "transformers" in sys.modules:
        from emmy.torch import hugging_face

        classes[hugging_face.Conv1D] = hugging_face.EmmyConv1D
    return classes


def _replace_linear_layers(model: nn.Module, report: Report) -> None:
    classes = _linear_classes()
    for name, module in model.named_modules():
        kind = type(module)
        if kind in classes and not (reason := linear_layers.refusal(module)):
            module.__class__, report.replaced[name] = classes[kind], "linear layer"
        elif kind in classes:
            report.left[name] = f"linear layer, as {reason}"
        elif isinstance(module, tuple(classes)):
            report.left[name] = f"linear layer, as its class, {kind.__name__}, may compute something else"
        elif isinstance(module, nn.MultiheadAttention):
            report.left[name] = "attention, as it does not use transformers' attention interface"
        elif not isinstance(module, nn.Embedding) and any(one.ndim > 1 for one in module.parameters(recurse=False)):
            report.left[name] = f"{kind.__name__}, as it is no linear layer"


def _replace_attention(model: nn.Module, changes: _Changes) -> None:
    from emmy.torch import hugging_face

    # A model and its head share one configuration, and the outermost speaks for it.
    seen = set()
    for name, module in model.named_modules():
        if not isinstance(module, hugging_face.PreTrainedModel) or id(module.config) in seen:
            continue
        seen.add(id(module.config))
        label = f"{name}.attention".lstrip(".")
        if reason := hugging_face.attention_refusal(module):
            changes.report.left[label] = f"attention, as {reason}"
        else:
            changes.attention[name] = module.config._attn_implementation
            module.config._attn_implementation_internal = hugging_face.NAME
            changes.report.replaced[label] = "attention"


def _fuse(model: nn.Module, changes: _Changes) -> None:
    if "transformers.models.gemma4_unified.modeling_gemma4_unified" not in sys.modules:
        return
    from emmy.torch import gemma

    for name, module in model.named_modules():
        if type(module) in gemma.MODELS:
            label = f"{name}.forward".lstrip(".")
            if reason := gemma.fuse(module):
                changes.report.left[label] = f"fused Gemma 4 kernels, as {reason}"
            else:
                changes.fused.append(name)
                changes.report.replaced[label] = "fused Gemma 4 kernels"


def _grouped(verb: str, entries: dict[str, str]) -> list[str]:
    names = defaultdict(list)
    for name, what in entries.items():
        names[what].append(name or "the model")
    return [
        f"{verb} {what}: {group[0]}" + (f" and {len(group) - 1} more" if len(group) > 1 else "")
        for what, group in names.items()
    ]
