"""Lengths and positions, as polynomials with integer coefficients. A constant one is a plain `int`.

Equal expressions are one object. So the layers of a model share their index arithmetic through the caches here.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Self

_NOMINAL_LENGTH = 512
_cached = functools.lru_cache(maxsize=1 << 14)
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_interning = threading.RLock()


class _Interned:
    def __new__(cls, *fields: Any) -> Self:
        with _interning:
            if (self := _interned.get((cls, *fields))) is None:
                self = _interned[cls, *fields] = super().__new__(cls)
                self._set(*fields)
        return self

    def _set(self, *fields: Any) -> None:
        raise NotImplementedError


class Atom(_Interned):
    text: str
    variables: frozenset[Variable] = frozenset()

    def __repr__(self) -> str:
        return self.text

    @property
    def value(self) -> Size:
        return Expr((((self,), 1),))


class Symbol(Atom):
    """A number that the host knows at run time. `text` is Python, and `low` its least value, if that is known."""

    def _set(self, text: str, low: int | None) -> None:
        self.text, self.low = text, low


class Position(Atom):
    """It varies from element to element, from 0 up to `extent`."""

    extent: Size


class Variable(Position):
    def _set(self, name: str, extent: Size) -> None:
        self.name, self.extent, self.text, self.variables = name, extent, f"{name}<{extent}>", frozenset([self])


class Quotient(Position):
    def _set(self, x: Size, by: Size) -> None:
        self.x, self.by, self.text, self.variables = x, by, f"(({x}) // ({by}))", variables_of(x)
        self.extent = ceil_div(bounds(x)[1] + 1, by)


class Remainder(Position):
    def _set(self, x: Size, by: Size) -> None:
        self.x, self.by, self.text, self.variables, self.extent = x, by, f"(({x}) % ({by}))", variables_of(x), by


class Guarded(Position):
    """`x`, which may leave its range where nobody uses the result. It indexes an axis of its own, so that is safe."""

    def _set(self, x: Size, extent: Size) -> None:
        self.x, self.extent, self.text, self.variables = x, extent, f"guarded({x}, {extent})", variables_of(x)


class Loaded(Position):
    """An element of an integer tensor. It too indexes an axis of its own."""

    def _set(self, node: Any, index: tuple[Size, ...], extent: Size) -> None:
        self.node, self.index, self.extent = node, index, extent
        self.text, self.variables = f"loaded{node.serial:09}{index}", variables_of(*index)


Monomial = tuple[Atom, ...]


class Expr(_Interned):
    """No monomial has more than one `Position`."""

    def _set(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self.variables = frozenset[Variable]().union(*(atom.variables for atoms, _ in terms for atom in atoms))

    def __add__(self, other: Size) -> Size:
        return _add(self, other)

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return divide(self, other)[0]

    def __mod__(self, other: Size) -> Size:
        return divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return divide(other, self)[1]

    def __repr__(self) -> str:
        factors = ([str(n)] * (n != 1 or not atoms) + [atom.text for atom in atoms] for atoms, n in self.terms)
        return " + ".join(map(" * ".join, factors)).replace("+ -1 * ", "- ").replace("+ -", "- ")


Size = int | Expr
Shape = tuple[Size, ...]
Index = tuple[Size, ...]


def terms_of(x: Size) -> tuple[tuple[Monomial, int], ...]:
    return x.terms if isinstance(x, Expr) else (((), x),) if x else ()


def _polynomial(terms: Iterable[tuple[Sequence[Atom], int]]) -> Size:
    sums: Counter[Monomial] = Counter()
    for atoms, coefficient in terms:
        sums[tuple(sorted(atoms, key=repr))] += coefficient
    kept = sorted((term for term in sums.items() if term[1]), key=lambda term: (-len(term[0]), [*map(repr, term[0])]))
    return Expr(tuple(kept)) if kept and kept[0][0] else sums[()]


@_cached
def _add(x: Size, y: Size) -> Size:
    return _polynomial(terms_of(x) + terms_of(y))


@_cached
def _multiply(x: Size, y: Size) -> Size:
    return _polynomial((a + b, m * n) for a, m in terms_of(x) for b, n in terms_of(y))


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def variables_of(*xs: Size) -> frozenset[Variable]:
    return frozenset[Variable]().union(*(x.variables for x in xs if isinstance(x, Expr)))


def atom_of(x: Size) -> Atom | None:
    """The atom, if `x` is nothing more."""
    match terms_of(x):
        case [((atom,), 1)]:
            return atom
    return None


@_cached
def linear(x: Size) -> tuple[dict[Position, Size], Size]:
    """Each position's coefficient, and the rest."""
    parts: dict[Any, Size] = {}
    for atoms, coefficient in terms_of(x):
        position = next((atom for atom in atoms if isinstance(atom, Position)), None)
        parts[position] = parts.get(position, 0) + _polynomial([([a for a in atoms if a is not position], coefficient)])
    rest = parts.pop(None, 0)
    return parts, rest


def steps_along(place: Size, index: Index) -> Shape:
    """How far `place` moves with each of these variables. It is 0 for one that it lacks."""
    steps = {position.value: step for position, step in linear(place)[0].items()}
    return tuple([steps.get(position, 0) for position in index])


def nominal(size: Size) -> int:
    """What heuristics take a length to be. It is not the first call's, or that call would set the others' speed."""
    return size if isinstance(size, int) else max(1, sum(n * _NOMINAL_LENGTH ** len(atoms) for atoms, n in size.terms))


@_cached
def is_at_most(x: Size, y: Size) -> bool:
    """Whether that is sure, for two lengths."""
    margin: Size = 0
    for atoms, coefficient in terms_of(y - x):
        lows: list[Any] = [getattr(atom, "low", None) for atom in atoms]
        if None in lows:
            return False
        margin += coefficient * product(atom.value + low for atom, low in zip(atoms, lows, strict=True))
    return all(coefficient >= 0 for _, coefficient in terms_of(margin))


@_cached
def bounds(x: Size) -> tuple[Size, Size]:
    """The least and the greatest value."""
    parts, low = linear(x)
    high = low
    for position, coefficient in parts.items():
        reach = coefficient * (position.extent - 1)
        if is_at_most(0, coefficient):
            high += reach
        elif is_at_most(coefficient, 0):
            low += reach
        else:
            low, high = low + Symbol(f"min({reach}, 0)", None).value, high + Symbol(f"max({reach}, 0)", 0).value
    return low, high


def is_within(x: Size, extent: Size) -> bool:
    low, high = bounds(x)
    return is_at_most(0, low) and is_at_most(high + 1, extent)


@_cached
def exact_div(x: Size, by: Size) -> Size | None:
    """None unless `by` divides `x` whatever the symbols are."""
    if by == 0:
        return None
    (lead, scale), quotient = terms_of(by)[0], []
    while x != 0:
        atoms, coefficient = terms_of(x)[0]
        if coefficient % scale or Counter(lead) - Counter(atoms):
            return None
        quotient.append((list((Counter(atoms) - Counter(lead)).elements()), coefficient // scale))
        x -= by * _polynomial(quotient[-1:])
    return _polynomial(quotient)


def ceil_div(x: Size, by: Size) -> Size:
    exact = exact_div(x, by)
    return divide(x + by - 1, by)[0] if exact is None else exact


def common_factor(x: Size, y: Size) -> Size:
    """The greatest common divisor, if the two differ only by a constant factor or one divides the other. Else 1."""
    if exact_div(x, y) is not None or exact_div(y, x) is not None:
        return min(x, y, key=nominal)
    scales = [math.gcd(*(coefficient for _, coefficient in terms_of(size))) for size in (x, y)]
    shared = exact_div(x, scales[0]) or 1
    return shared * math.gcd(*scales) if shared == exact_div(y, scales[1]) else 1


def _apart(x: Size, by: Size) -> tuple[Size, Size]:
    """(q, r) with x = q · by + r, where r has the terms that `by` does not divide."""
    parts, rest = linear(x)
    quotient: Size = 0
    for unit, coefficient in (*((position.value, size) for position, size in parts.items()), (1, rest)):
        quotient += unit * (exact_div(coefficient, by) or 0)
    return quotient, x - quotient * by


@_cached
def divide(x: Size, by: Size) -> tuple[Size, Size]:
    """`divmod`, for a divisor above zero. A dividend that has a position is not negative."""
    if not (isinstance(x, Expr) and linear(x)[0]):
        return _divide_length(x, by)
    quotient, rest = _apart(x, by)
    low = bounds(rest)[0]
    if not is_at_most(0, low):
        quotient, rest = 0, x
    elif isinstance(low, int) and isinstance(by, int):
        quotient, rest = quotient + low // by, rest - low // by * by
    if is_within(rest, by):
        return quotient, rest
    if not linear(rest)[0]:
        whole, rest = _divide_length(rest, by)
        return quotient + whole, rest
    for unit in linear(rest)[0].values():
        units, (coarse, fine) = exact_div(by, unit), _apart(rest, unit)
        if unit != 1 and units is not None and is_at_most(0, unit) and is_within(fine, unit):
            whole, part = divide(coarse, units)
            return quotient + whole, part * unit + fine
    inner = atom_of(rest)
    if isinstance(inner, Remainder) and (times := exact_div(inner.by, by)) is not None:
        whole, part = divide(inner.x, by)
        return quotient + divide(whole, times)[1], part
    whole = divide(inner.x, inner.by * by)[0] if isinstance(inner, Quotient) else Quotient(rest, by).value
    return quotient + whole, Remainder(rest, by).value


def _divide_length(x: Size, by: Size) -> tuple[Size, Size]:
    constant = dict(terms_of(x)).get((), 0)
    if (quotient := exact_div(x, by)) is not None:
        return quotient, 0
    if isinstance(by, int) and (quotient := exact_div(x - constant, by)) is not None:
        return quotient + constant // by, constant % by
    if is_within(x, by):
        return 0, x
    low = 1 if is_at_most(by, x) else 0 if is_at_most(0, x) else None
    return Symbol(f"(({x}) // ({by}))", low).value, Symbol(f"(({x}) % ({by}))", 0).value


def guarded(x: Size, extent: Size) -> Size:
    return x if is_within(x, extent) else Guarded(x, extent).value


@_cached
def axes(shape: Shape, prefix: str = "d") -> Index:
    """A variable for each axis, which is how a node writes its own position."""
    return tuple(0 if extent == 1 else Variable(f"{prefix}{n}", extent).value for n, extent in enumerate(shape))


@_cached
def substitute(x: Size, index: Index) -> Size:
    """`x`, which is written in a node's `axes`, at that position of the node."""
    parts, total = linear(x)
    for position, coefficient in parts.items():
        if isinstance(position, Variable):
            total += coefficient * index[int(position.name[1:])]
        else:
            assert isinstance(position, Quotient | Remainder)
            total += coefficient * divide(substitute(position.x, index), position.by)[isinstance(position, Remainder)]
    return _recombined(total)


@_cached
def compose(inner: Index, index: Index) -> Index:
    return tuple(substitute(x, index) for x in inner)


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple([next((length for length in lengths if length != 1), 1) for lengths in columns])


@_cached
def dense_strides(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


@_cached
def offset_of(index: Index, strides: Shape) -> Size:
    return _recombined(sum(x * stride for x, stride in zip(index, strides, strict=True)))


def flatten(index: Index, shape: Shape) -> Size:
    return offset_of(index, dense_strides(shape))


@_cached
def unflatten(flat: Size, shape: Shape) -> Index:
    index = []
    for axis, extent in reversed(list(enumerate(shape))):
        is_first = product(shape[:axis]) == 1
        flat, position = (flat, 0) if extent == 1 else (0, flat) if is_first else divide(flat, extent)
        index.append(position)
    return tuple(reversed(index))


def _recombined(x: Size) -> Size:
    """Puts digits that lie side by side together again: by · (x // by) + x % by is x."""
    parts = linear(x)[0]
    for low, scale in parts.items():
        if not isinstance(low, Remainder):
            continue
        quotient = divide(low.x, low.by)[0]
        for high, coefficient in parts.items():
            if coefficient != scale * low.by:
                continue
            rest = x - scale * low.value - coefficient * high.value
            if high.value == quotient:
                return _recombined(rest + scale * low.x)
            if isinstance(high, Remainder) and high.x == quotient:
                return _recombined(rest + scale * divide(low.x, low.by * high.by)[1])
    return x
