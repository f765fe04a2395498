"""The algebra of positions, against Python's integers."""

import itertools
import math
import random

import pytest

from emmy.graph.ir import index as ix

LENGTH = ix.Symbol("n", 2).value


def value_of(x, values):
    def of_atom(atom):
        if isinstance(atom, ix.Quotient | ix.Remainder):
            return divmod(value_of(atom.x, values), value_of(atom.by, values))[isinstance(atom, ix.Remainder)]
        return values[atom.name] if isinstance(atom, ix.Variable) else eval(atom.text, dict(values))

    return sum(coefficient * math.prod(map(of_atom, atoms)) for atoms, coefficient in ix.terms_of(x))


def regrouped(factors, chance):
    """A shape with the same number of elements."""
    shape = [1] * chance.randint(1, 3)
    for factor in factors:
        shape[chance.randrange(len(shape))] *= factor
    return tuple(shape)


@pytest.mark.parametrize("seed", range(60))
def test_reshapes_and_transposes_compose(seed):
    chance = random.Random(seed)
    factors = [chance.choice([2, 2, 3, 4, LENGTH, LENGTH + 1]) for _ in range(3)]
    shapes = [regrouped(factors, chance) for _ in range(4)]
    index = ix.axes(shapes[0])
    for old, new in itertools.pairwise(shapes):
        index = ix.compose(ix.unflatten(ix.flatten(ix.axes(old)[::-1], old[::-1]), new), index)

    for n in (2, 5):
        known = [[value_of(length, {"n": n}) for length in shape] for shape in shapes]
        for start in itertools.product(*map(range, known[0])):
            expected = start
            for old, new in itertools.pairwise(known):
                flat = sum(at * math.prod(old[:axis]) for axis, at in enumerate(expected))
                expected = [flat // math.prod(new[axis + 1 :]) % length for axis, length in enumerate(new)]
            values = {"n": n} | {f"d{axis}": at for axis, at in enumerate(start)}
            assert [value_of(x, values) for x in index] == expected
            for x, at in zip(index, expected, strict=True):
                low, high = ix.bounds(x)
                assert value_of(low, values) <= at <= value_of(high, values)


def test_a_reshape_and_its_undoing_leave_no_division():
    shape, other = (LENGTH, 6, 4), (3 * LENGTH, 8)
    there = ix.unflatten(ix.flatten(ix.axes(shape), shape), other)
    assert ix.compose(ix.unflatten(ix.flatten(ix.axes(other), other), shape), there) == ix.axes(shape)


def test_only_what_holds_for_every_length_is_sure():
    assert ix.is_at_most(2, LENGTH) and ix.is_at_most(LENGTH + 2, LENGTH * LENGTH)
    assert not ix.is_at_most(3, LENGTH) and not ix.is_at_most(LENGTH, 10**9)
    assert ix.exact_div(6 * LENGTH + 6, LENGTH + 1) == 6 and ix.exact_div(3 * LENGTH, 2) is None
