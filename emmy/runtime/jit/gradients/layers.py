"""The small kernels around the derived ones."""

from emmy import lang
from emmy.ir.types import f32
from emmy.lang import Array

_RUN, _SUMMED_RUN, _LAYERS_AT_ONCE = 4096, 256, 16
_NARROW_RUN, MANY_LAYERS = 32, 64


def clear(out: Array) -> None:
    for run in lang.grid(out.shape[0], tile=_RUN):
        out[run] = 0


def copy(source: Array, out: Array) -> None:
    for index in lang.grid(out.shape, tile=(*[None] * (out.ndim - 1), _SUMMED_RUN)):
        out[index] = source[index]


def sum_layers(layers: Array, out: Array, *, RUN: int = _SUMMED_RUN, AT_ONCE: int = _LAYERS_AT_ONCE) -> None:
    """In a fixed order. Reducing each tile of layers would leave that to its layout, and so to the device."""
    for run in lang.grid(out.shape[0], tile=RUN):
        total = lang.zeros(RUN, f32)
        for first in lang.range(0, layers.shape[0], AT_ONCE):
            for layer in [layers[first + number, run] for number in range(AT_ONCE)]:
                total += layer
        out[run] = total


def sum_many_layers(layers: Array, out: Array) -> None:
    """The same sums, in more blocks that each wait for memory less often."""
    sum_layers(layers, out, RUN=_NARROW_RUN, AT_ONCE=MANY_LAYERS)
