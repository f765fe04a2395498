"""Spans: runs of consecutive positions along one axis of an array."""

from typing import Any, NoReturn

from emmy.errors import entry_point
from emmy.ir.core import Value
from emmy.ir.types import i64
from emmy.lang.functions import arange, maximum, minimum
from emmy.lang.movement import constant_size
from emmy.lang.promotion import as_index, convert, dtype_of, shape_of
from emmy.lang.tile import Tile, operand
from emmy.lang.traced import Opaque
from emmy.lang.tracer import current, error


def as_position(x: Any, what: str) -> Value:
    """An integer scalar, as an i64."""
    value = operand(x)
    if shape_of(value):
        raise error(f"{what} must be a scalar, not a tile of shape {shape_of(value)}: load it with a scalar index")
    if not dtype_of(value).is_integer:
        raise error(f"{what} must be an integer, not {dtype_of(value)}: divide with // or emmy.cdiv, or use .to(dtype)")
    return convert(as_index(value), i64)


class Span(Opaque):
    """`size` positions from `start`. At and past `stop`, loads give their fill and stores are dropped."""

    __slots__ = ("_limit", "_size", "_start")

    def __init__(self, start: Value, size: int, limit: Value | None) -> None:
        super().__init__()
        self._start, self._size, self._limit = start, size, limit

    @property
    def size(self) -> int:
        return self._size

    @property
    def start(self) -> Tile:
        self._check_visible()
        return Tile(self._start)

    @property
    def stop(self) -> Tile:
        """`start + size`, or the end of the span's loop if that comes sooner."""
        end = self._safe_start() + self.size
        return end if self._limit is None else minimum(end, Tile(self._limit))

    @property
    def index(self) -> Tile:
        """All `size` positions, those past `stop` too."""
        return self.start + arange(self.size)

    @property
    def valid(self) -> Tile:
        """`index < stop`."""
        if self._may_wrap:  # the same comparison, moved down to where neither side wraps
            start = self._safe_start()
            return start + arange(self.size) < maximum(self.stop, start) - (self.start - start)
        return self.index < (self.stop if self._limit is None else Tile(self._limit))

    @property
    def _may_wrap(self) -> bool:
        return current().bounds.may_wrap(self._start, self.size)

    def _safe_start(self) -> Tile:
        return minimum(self.start, i64.limits[1] - self.size) if self._may_wrap else self.start

    def __repr__(self) -> str:
        return f"<span of {self.size}>"

    def _refuse(self, *_: Any) -> NoReturn:
        raise error(
            f"{self._name('this')} is a span, which only indexes arrays. Its .index is a tile of its positions and its "
            ".start a scalar; emmy.span(s.start + offset, s.size) shifts it"
        )


@entry_point
def span(start: Tile | int, size: int, stop: Tile | int | None = None) -> Span:
    """`size` positions from `start`, less those at or past `stop`. Only `size` has to be a constant."""
    limit = None if stop is None else as_position(stop, "a span's stop")
    return Span(as_position(start, "a span's start"), constant_size(size, "a span's size"), limit)
