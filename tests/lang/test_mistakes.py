"""A newcomer's mistakes, and the limits. Each error names the line and the fix."""

import math

import numpy as np
import pytest
from lang.checks import assert_refused, refused

import emmy


def square(dtype=emmy.f16, shape=(16, 16)):
    return emmy.zeros(shape, dtype)


# Each is called inside the grid, with a vector argument and a span.
MISTAKES = [
    (lambda a, s: 1 if a[s] > 0 else 2, "emmy.where"),  # here
    (lambda a, s: min(a.shape[0], 4), "emmy.minimum"),  # here
    (lambda a, s: 0 < s.start < 4, "& | and ~"),  # here
    (lambda a, s: range(a.shape[0]), "emmy.range"),  # here
    (lambda a, s: emmy.zeros(a.shape[0]), "emmy.static"),  # here
    (lambda a, s: emmy.tiles(8, a.shape[0]), "emmy.static"),  # here
    (lambda a, s: math.sqrt(a[0]), "emmy.sqrt"),  # here
    (lambda a, s: a.dtype == np.float16, "compare it with Emmy's"),  # here
    (lambda a, s: (a[s] > 0).bitcast(emmy.u8), ".to(dtype)"),  # here
    (lambda a, s: int(a[0]), ".to(dtype)"),  # here
    (lambda a, s: np.exp(a[s]), "emmy.exp"),  # here
    (lambda a, s: np.asarray(a[s]), "NumPy cannot"),  # here
    (lambda a, s: a[s] + np.ones(8), "positional argument"),  # here
    (lambda a, s: a[s] + None, "not None"),  # here
    (lambda a, s: a + 1, "`a` is an array"),  # here
    (lambda a, s: a[s] * a, "`a` is an array"),  # here
    (lambda a, s: a.T, "load a tile"),  # here
    (lambda a, s: a.strides, ".shape"),  # here
    (lambda a, s: len(a), "a.shape[0]"),  # here
    (lambda a, s: a.shape[1], "has 1 axes"),  # here
    (lambda a, s: s + 1, ".index"),  # here
    (lambda a, s: a[s, s], "`a` has 1 axes"),  # here
    (lambda a, s: a[()], "`a` has 1 axes"),  # here
    (lambda a, s: a[-1], "a.shape[0] - 1"),  # here
    (lambda a, s: a[:-2], "a.shape[0] - 2"),  # here
    (lambda a, s: a[s.start : s.start + 8], "emmy.span"),  # here
    (lambda a, s: a[::2], "emmy.arange"),  # here
    (lambda a, s: a[s.start / 2], "//"),  # here
    (lambda a, s: a[a[s] > 0], "where="),  # here
    (lambda a, s: a[s][s.start], "constant indices"),  # here
    (lambda a, s: a[s][8], "outside axis 0"),  # here
    (lambda a, s: a[s][3:3], "empty"),  # here
    (lambda a, s: a[s].__setitem__(0, 1), "emmy.var"),  # here
    (lambda a, s: square().__setitem__(0, 1), "emmy.where"),  # here
    (lambda a, s: a[s] + emmy.arange(4), "(8,) and (4,)"),  # here
    (lambda a, s: a[s].reshape(3, -1), "8 elements"),  # here
    (lambda a, s: a[s].sum(1), "no axis 1"),  # here
    (lambda a, s: a[s].sum(where=square() > 0), "broadcast"),  # here
    (lambda a, s: square().transpose(0, 0), "once"),  # here
    (lambda a, s: emmy.concatenate([square(), a[s]]), "cannot be joined"),  # here
    (lambda a, s: emmy.stack([square(), a[s]]), "one shape"),  # here
    (lambda a, s: a[s].to(np.float16), "emmy.f16"),  # here
    (lambda a, s: a[s].bitcast(emmy.f16), "same width"),  # here
    (lambda a, s: a[s] > 0 & a[s], "(a < b) & (c < d)"),  # here
    (lambda a, s: -(a[s] > 0), "~"),  # here
    (lambda a, s: square(emmy.u8) + 300, "300 does not fit u8"),  # here
    (lambda a, s: s.index**-1, "negative powers"),  # here
    (lambda a, s: emmy.where(a[s], 1, 2), "!= 0"),  # here
    (lambda a, s: emmy.cdiv(a[s], 2), "integers"),  # here
    (lambda a, s: emmy.random(0.5, s.index), "integer seed"),  # here
    (lambda a, s: emmy.var(0).__iadd__(0.5), ".to(emmy.i64)"),  # here
    (lambda a, s: emmy.full(4, -math.inf, emmy.i32), "-inf"),  # here
    (lambda a, s: emmy.store(a, s, value=square()), "(16, 16) does not broadcast to (8,)"),  # here
    (lambda a, s: emmy.load(a[s], 0), "array arguments"),  # here
    (lambda a, s: a[s] @ a[s], "2-D"),  # here
    (lambda a, s: square() @ square(shape=(8, 16)), ".T"),  # here
    (lambda a, s: square(emmy.f32) @ square(), "f32 and f16"),  # here
    (lambda a, s: emmy.mma_hybrid(square(emmy.bf16), square(emmy.bf16)), "x @ y"),  # here
    (lambda a, s: emmy.mma_hybrid(square(), square(), promote_every=24), "multiple of 16"),  # here
    (lambda a, s: emmy.mma_hybrid(square(), square(), promote_every=0), "multiple of 16"),  # here
    (lambda a, s: emmy.tiles(8), "emmy.tiles(stop, size)"),  # here
    (lambda a, s: emmy.tiles(8, 0), "at least 1"),  # here
    (lambda a, s: emmy.range(a[0]), "integer"),  # here
    (lambda a, s: emmy.range(0, 4, 0), "zero"),  # here
    (lambda a, s: reversed(emmy.range(4)), "-1"),  # here
    (lambda a, s: emmy.span(s.index, 4), "scalar"),  # here
    (lambda a, s: emmy.when(a[s] > 0), "emmy.where"),  # here
    (lambda a, s: bool(emmy.when(a[0] > 0)), "`with`"),  # here
    (lambda a, s: emmy.check(a[0] > 0, "positive"), "shapes and scalar arguments"),  # here
    (lambda a, s: emmy.check(a.ndim == 2, "a must be a matrix"), "a must be a matrix"),  # here
    (lambda a, s: emmy.static(s.start), "lengths only"),  # here
    (lambda a, s: emmy.grid((4, 4), tile=2), "2 axes"),  # here
    (lambda a, s: emmy.grid(a[0].to(emmy.i32)), "known at launch"),  # here
    (lambda a, s: {}["missing"], "KeyError"),  # here
    (lambda a, s: emmy.zeros((4096, 4096)), "4,194,304 elements"),  # here
    (lambda a, s: emmy.zeros((1,) * 9), "8 axes"),  # here
]


@pytest.mark.parametrize(("mistake", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_a_mistaken_expression(mistake, words):
    def kernel(a, out):
        for s in emmy.grid(a.shape[0], tile=8):
            mistake(a, s)

    assert_refused(kernel, words)


@refused("`out`", "outside the grid")
def test_a_store_outside_the_grid(x, out):
    out[0] = x[0]  # here


@refused("`out`", "read outside the grid")
def test_a_load_that_would_race_with_the_grid(x, out):
    first = out[0]  # here
    for i in emmy.grid(4):
        out[i] = first + 1


@refused("one grid")
def test_two_grids(x, out):
    for i in emmy.grid(4):
        out[i] = 1
    for i in emmy.grid(4):  # here
        out[i] = 2


@refused("outermost")
def test_a_grid_in_a_loop(x, out):
    for _ in emmy.range(2):
        for i in emmy.grid(4):  # here
            out[i] = 1


@refused("straight after")
def test_otherwise_apart_from_its_when(x, out):
    for i in emmy.grid(4):
        with emmy.when(i > 1):
            out[i] = 1
        out[i] += 1
        with emmy.otherwise():  # here
            out[i] = 2


@refused("the lengths differ", arguments=(np.ones(4, np.float32), np.zeros(5, np.float32)))
def test_a_check_speaks_before_the_error_that_it_guards_against(x, out):
    emmy.check(x.shape == out.shape, "the lengths differ")  # here
    for _ in emmy.grid(1):
        out[:] = x[:]


@refused("before the launch")
def test_a_check_under_a_branch(x, out):
    with emmy.when(x.shape[0] > 50):
        emmy.check(out.shape[0] > 50, "too short")  # here


@refused("`out` holds i32", ".to(emmy.i32)", arguments=(np.ones(4, np.float32), np.zeros(4, np.int32)))
def test_storing_floats_among_integers(x, out):
    for i in emmy.grid(4):
        out[i] = x[i]  # here


@refused("50,000 traced operations", "emmy.range")
def test_a_huge_python_loop(x, out):
    for _ in emmy.grid(1):
        for i in range(10**7):
            out[i] = 1  # here


@refused("16 nested")
def test_endless_nesting(x, out):
    def descend():
        for _ in emmy.range(2):  # here
            descend()

    descend()


def test_a_kernel_cannot_return_a_value():
    with pytest.raises(emmy.EmmyError, match="store its results"):
        emmy.kernel(lambda x: x[0])(np.ones(1, np.float32))


def test_the_language_works_only_inside_a_kernel():
    with pytest.raises(emmy.EmmyError, match=r"@emmy\.kernel") as caught:
        emmy.zeros(4)
    assert caught.value.location.source == "emmy.zeros(4)"


def test_a_tile_cannot_pass_to_another_kernel():
    kept = []
    emmy.kernel(lambda x: kept.append(x[0]))(np.ones(1, np.float32))
    assert_refused(lambda x, out: kept[0] + 1, "another trace")  # here
