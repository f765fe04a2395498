"""Registers that belong to the `wgmma` pipeline."""

from typing import Any

import numpy as np

from emmy.cpu.sim.threads import Register


class Held:
    """A register that came out of `wgmma`, `wgmma.fence` or `wgmma.wait`. All fields may differ between threads."""

    __slots__ = ("issued", "touched", "value", "width")

    def __init__(self, value: Register, issued: Any = 0, width: Any = 0, touched: Any = False) -> None:
        self.value = value
        self.issued = issued  # the time of the wgmma that is still writing it, or 0
        self.width = width  # that wgmma's N
        self.touched = touched  # whether an ordinary instruction has used it since the last fence


def merge(mask: np.ndarray, chosen: Register, other: Register) -> Register:
    """A register that is `chosen` in the threads of `mask`."""
    if chosen is other:
        return chosen
    if not isinstance(chosen, Held) and not isinstance(other, Held):
        return np.where(mask, chosen, other)
    a, b = (x if isinstance(x, Held) else Held(x, touched=True) for x in (chosen, other))
    fields = ("value", "issued", "width", "touched")
    return Held(*(np.where(mask, getattr(a, name), getattr(b, name)) for name in fields))
