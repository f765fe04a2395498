"""Turns what the user asked for into a device, a card and the compiler's settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from emmy.errors import EmmyError, entry_point
from emmy.hardware.targets import DEFAULT_TARGET, TARGETS, Target
from emmy.runtime.arrays.dispatch import view
from emmy.runtime.arrays.views import View
from emmy.runtime.cuda import driver
from emmy.runtime.jit.options import requested, situation
from emmy.runtime.memo import Memo
from emmy.settings import Settings

RECORDER = "recorder"  # in the scope while kernels are compiled and not run


@dataclass(frozen=True)
class Options(Settings):
    """Every option, resolved: `target` is a description, and `accumulate` is never "auto"."""

    device: str = "cpu"
    tune: bool = False  # whether the library measures its candidates, and does not just estimate their times
    card: driver.Card | None = field(default=None, repr=False)  # on "cuda"
    hide_nans: bool = False  # in every call of the library's attention

    @property
    def settings(self) -> Settings:
        return Settings(**{entry.name: getattr(self, entry.name) for entry in fields(Settings)})


def resolve(requests: Mapping[str, Any], ordinal: int | None = None) -> Options:
    """`ordinal` is the card that holds the arrays, if one does."""
    device, name = requests.get("device"), requests.get("target")
    inspecting = RECORDER in requests
    if device is None and ordinal is not None:
        device = "cuda"
    # A named target needs no card, unless its kernels are to run on one.
    needs_card = name is None or device == "cuda" or (device is None and not inspecting)
    card = _card(ordinal) if needs_card else None
    if card is None and device == "cuda" and not inspecting:
        raise EmmyError(f"device='cuda' needs an NVIDIA GPU, but {driver.why_no_card()}. Use device='cpu'.")
    if card is not None and device in ("cpu", "sim") and card.capability < (8, 0):
        card = None
    device = device or ("cpu" if card is None else "cuda")

    if card is None:
        target = hardware = TARGETS[name or DEFAULT_TARGET]
    else:
        hardware = card.target
        target = hardware if name is None else TARGETS[name].on(hardware)
    chosen = {entry.name: requests[entry.name] for entry in fields(Settings) if entry.name in requests}
    chosen["target"] = target
    if chosen.get("accumulate") == "auto":
        chosen["accumulate"] = "hybrid" if hardware.f16_flops_per_clock > hardware.f32_flops_per_clock else "fp32"
    chosen |= {name: requests.get(name, False) for name in ("tune", "hide_nans")}
    return Options(**chosen, device=device, card=card if device == "cuda" else None)


def _card(ordinal: int | None) -> driver.Card | None:
    cards = driver.cards()
    if not cards:
        return None
    if ordinal is None:
        ordinal = driver.current_ordinal() if len(cards) > 1 else 0
    return cards[ordinal]


def default_card() -> driver.Card | None:
    """Where host arrays go now, for keying a cache. It leaves the driver alone where nothing has needed it yet."""
    return _card(None) if driver.is_started() else None


_resolved: Memo[Any, Options] = Memo(256)


def forget_resolved() -> None:
    """For when a card's target changes."""
    _resolved.clear()


def current_options(*, like: Any = None) -> Options:
    """The options that a kernel called here would get, resolved and read-only. With `like`, on that array's GPU."""
    try:  # not an entry_point, which would slow every call of an operator
        ordinal = None if like is None else (like if isinstance(like, View) else view(like, "`like`")).ordinal
        key = situation(), default_card() if ordinal is None else ordinal
        return _resolved.get(key) or _resolved.remember(key, resolve(requested({}), ordinal))
    except EmmyError as error:
        error.for_user()
        raise


@entry_point
def target(*, like: Any = None) -> Target:
    """The current target's description: its SMs, shared memory, capabilities and rates."""
    return current_options(like=like).target
