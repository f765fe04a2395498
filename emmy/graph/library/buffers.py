"""How generated host code handles its arrays."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import emmy
from emmy.runtime.arrays.views import dense_strides

__all__ = ["replayed", "strided", "takes"]

replayed = functools.partial(emmy.replayed, after=0)  # the next layer makes the same call


def strided(array: Any, shape: tuple[int, ...], strides: tuple[int, ...] | None = None, offset: int = 0) -> emmy.View:
    """The array's memory, from `offset` elements in, with this shape and these strides. They are dense by default."""
    return emmy.view(array).as_strided(shape, dense_strides(shape) if strides is None else strides, offset)


def takes(**layouts: tuple[Any, ...]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Refuses arrays that the code was not written for.

    A layout is a dtype, a shape, and any strides that are not dense. A length in quotes is a run-time one.
    """

    def checked(function: Callable[..., Any]) -> Callable[..., Any]:
        @emmy.entry_point
        @functools.wraps(function)
        def run(*given: Any) -> Any:
            lengths: dict[str, int] = {}
            for name, array in inspect.signature(function).bind(*given).arguments.items():
                if name in layouts and not _fits(view := emmy.view(array, f"`{name}`"), lengths, *layouts[name]):
                    dtype, shape, *strides = layouts[name]
                    wanted = f"{dtype}{list(shape)}, " + (f"with strides {strides[0]}" if strides else "contiguous")
                    raise emmy.EmmyError(
                        f"`{name}` is {view}, but this code is for {wanted}. Compile it for the new one."
                    )
            return function(*given)

        run.unchecked = function  # type: ignore[attr-defined]
        return run

    return checked


def _fits(view: emmy.View, lengths: dict[str, int], dtype: Any, shape: tuple[Any, ...], strides: Any = None) -> bool:
    if view.dtype is not dtype or view.ndim != len(shape):
        return False
    steps = zip(view.shape, view.strides, strides or dense_strides(view.shape), strict=True)
    pairs = [*zip(view.shape, shape, strict=True), *(pair for n, *pair in steps if n > 1 and view.size)]
    return all(n == (lengths.setdefault(wanted, n) if isinstance(wanted, str) else wanted) for n, wanted in pairs)
