"""The trees behind scans and reductions with a function. Each level pairs neighbours, and so halves the axis.

A scan is Brent and Kung's, with two combinations for each element. It hands down the sums before each position beside
those up to it, so that nothing is ever shifted: a level in one thread is free, and one in a warp takes shuffles.
"""

from collections.abc import Callable, Iterator

from emmy.ir.core import Value
from emmy.lang.arithmetic import binary, select
from emmy.lang.movement import permute, positions_along

Values = list[Value]
Combine = Callable[[Values, Values], Values]


def _halves(tiles: Values, axes: list[int]) -> Iterator[Values]:
    """The even and the odd elements. A last one with no neighbour stands in both."""
    for start in range(2):
        yield [permute(x, n, (x.shape[n] + 1) // 2, step=2, start=start) for x, n in zip(tiles, axes, strict=True)]


def _at(position: int, first: Values, second: Values, axes: list[int]) -> Values:
    """The first tiles at that position, and the second elsewhere."""
    triples = zip(first, second, axes, strict=True)
    return [select(binary("eq", positions_along(x, axis), position), x, y) for x, y, axis in triples]


def reduce(combine: Combine, tiles: Values, axes: list[int]) -> Values:
    while (length := tiles[0].shape[axes[0]]) > 1:
        even, odd = _halves(tiles, axes)
        tiles = _at(length // 2, even, combine(even, odd), axes) if length % 2 else combine(even, odd)
    return tiles


def scan(combine: Combine, tiles: Values, axes: list[int]) -> Values:
    return _scan(combine, tiles, axes)[1]


def _scan(combine: Combine, tiles: Values, axes: list[int]) -> tuple[Values, Values]:
    """What comes before each position, of which the first means nothing; and that with the position's own."""
    length = tiles[0].shape[axes[0]]
    if length == 1:
        return tiles, tiles
    even, odd = _halves(tiles, axes)
    before_pairs, up_to_pairs = _scan(combine, combine(even, odd), axes)
    up_to_even = _at(0, even, combine(before_pairs, even), axes) if length > 2 else even
    before, up_to = [], []
    for x, axis, *halves in zip(tiles, axes, before_pairs, up_to_even, up_to_pairs, strict=True):
        left, middle, right = (permute(half, axis, length, repeats=2) for half in halves)
        is_odd = binary("ne", binary("and", positions_along(x, axis), 1), 0)
        before.append(select(is_odd, middle, left))
        up_to.append(select(is_odd, right, middle))
    return before, _at(0, tiles, up_to, axes)  # which changes no value, and gives the results the tiles' layouts
