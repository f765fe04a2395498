"""Triangles and diagonals. Diagonal `k` is where the column is `k` past the row."""

from emmy.errors import entry_point
from emmy.ir.types import DType, f32
from emmy.lang.functions import arange, var, where
from emmy.lang.movement import as_shape
from emmy.lang.promotion import as_dtype, shape_of
from emmy.lang.spans import as_position
from emmy.lang.tile import Tile, Variable, operand
from emmy.lang.tracer import error


def _diagonals(shape: tuple[int, ...]) -> Tile:
    """The number of each element's diagonal."""
    if len(shape) < 2:
        raise error(f"a triangle needs a tile of at least two axes, not of shape {shape}: add one with [None, :]")
    return arange(shape[-1])[None, :] - arange(shape[-2])[:, None]


def _offset(k: Tile | int) -> Tile:
    return Tile(as_position(k, "the diagonal `k`"))


@entry_point
def tril(x: Tile, k: Tile | int = 0) -> Tile:
    """Zeroes what lies above diagonal `k` of the last two axes. `k` may be a run-time scalar."""
    return where(_diagonals(shape_of(operand(x))) <= _offset(k), x, False)  # False is a zero in every dtype


@entry_point
def triu(x: Tile, k: Tile | int = 0) -> Tile:
    """Zeroes what lies below diagonal `k` of the last two axes. `k` may be a run-time scalar."""
    return where(_diagonals(shape_of(operand(x))) >= _offset(k), x, False)


@entry_point
def eye(rows: int, columns: int | None = None, k: Tile | int = 0, dtype: DType = f32) -> Variable:
    """A variable that starts with ones on diagonal `k`, and zeros elsewhere. By default it is square."""
    if isinstance(columns, DType) or isinstance(k, DType):
        raise error("emmy.eye takes its dtype by keyword, as in emmy.eye(16, dtype=emmy.f16)")
    shape = as_shape((rows, rows if columns is None else columns))
    return var(_diagonals(shape) == _offset(k), as_dtype(dtype))
