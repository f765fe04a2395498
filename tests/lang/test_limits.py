"""Past a limit, the refusal names it and comes before the work that it guards against. Below, work grows linearly."""

import sys

import numpy as np
import pytest
from lang.checks import assert_explains, assert_refused, refused

import emmy
from emmy.backend.lower import lower
from emmy.bench import compile_time
from emmy.hardware.targets import TARGETS
from emmy.lang import trace, tracer
from emmy.passes import schedule
from emmy.settings import Settings

pytestmark = pytest.mark.sampled(2)


def too_many_axes(x, out):
    emmy.zeros((1,) * 9)  # here


def too_many_elements(x, out):
    emmy.zeros((4096, 4096))  # here


def more_than_a_block_holds(x, out):
    for s in emmy.grid(40, tile=1 << 20):
        out[s] = x[s]  # here


def too_deep(x, out):
    for _ in emmy.range(2):  # here
        too_deep(x, out)


def too_many_instructions(x, out):
    for s in emmy.grid(40, tile=4096):
        value = x[s]
        for _ in range(200):
            value = emmy.sin(value)  # here
        out[s] = value


LIMITS = {
    "8 axes": too_many_axes,
    "4,194,304 elements": too_many_elements,
    "too large for the card": more_than_a_block_holds,
    "16 nested": too_deep,
    "250,000 instructions": too_many_instructions,
}


@pytest.mark.parametrize("words", sorted(LIMITS))
def test_a_limit_holds_on_every_device_and_in_compile(device, words):
    assert_refused(LIMITS[words], words, device=device)
    with pytest.raises(emmy.EmmyError) as caught:
        emmy.kernel(LIMITS[words]).compile(*np.zeros((2, 40), np.float32))
    assert_explains(caught.value, __file__, words)


def test_too_many_arguments(device):
    @emmy.kernel
    def total(out, *numbers):
        for i in emmy.grid(1):
            out[i] = sum(numbers)

    with pytest.raises(emmy.EmmyError, match="32,764 bytes"):
        total(np.zeros(1, np.int64), *range(4096))


def test_too_many_tiles(device):
    @emmy.kernel
    def count(out, side):
        for i, j in emmy.grid((side, side)):
            out[i] = j

    with pytest.raises(emmy.EmmyError, match=r"2\*\*45 tiles"):
        count(np.zeros(1, np.int64), 2**31)


def test_grids_and_arrays_may_have_more_axes_than_a_tile(device):
    @emmy.kernel
    def double(x):
        for index in emmy.grid(x.shape):
            x[index] *= 2

    x = np.arange(6, dtype=np.int32).reshape(2, *[1] * 8, 3)
    double(x)
    assert x.ravel().tolist() == [0, 2, 4, 6, 8, 10]


@refused("50,000 traced operations", "emmy.range")
def test_a_huge_python_loop(x, out):
    for _ in emmy.grid(1):
        for i in range(10**7):
            out[i] = 1  # here


def test_what_folds_away_or_is_empty_counts_too(monkeypatch):
    def folding(x, out):
        value = x[0]
        for _ in range(10**7):
            value = value * 1  # here

    def empty_loops(x, out):
        kept = []
        for step in range(10**7):
            kept.append(step)
            for _ in emmy.range(2):  # here
                pass

    monkeypatch.setattr(tracer, "MAX_OPERATIONS", 1000)
    assert_refused(folding, "1,000 traced operations")
    assert_refused(empty_loops, "1,000 traced operations")


@refused("must end on constants")
def test_endless_recursion(x, out):
    def descend(value):
        return descend(value + 1)  # here

    descend(x[0])


def calls_to_compile(function, arguments, constants):
    count, settings = 0, Settings(TARGETS["sm_90a"])

    def on_call(frame, event, argument):
        nonlocal count
        count += event == "call"

    before = sys.getprofile()
    sys.setprofile(on_call)
    try:
        lower(schedule(trace.trace(function, arguments, constants), settings)[0], settings)
    finally:
        sys.setprofile(before)
    return count


@pytest.mark.parametrize("name", sorted(compile_time.KERNELS))
def test_the_compilers_work_grows_linearly(name):
    function, usual = compile_time.KERNELS[name]

    def calls(n):
        return calls_to_compile(function, compile_time.MATRICES, {"n": n})

    small = min(usual, 2)
    calls(small)  # fills the caches
    assert calls(10 * small) <= 11 * calls(small)


def with_shared_operands(a, c, n, *, levels, place):
    def deep(value, other, combine):
        for level in range(levels):
            value = combine(combine(value, other + level), combine(value, other - level - 1))
        return value

    if place == "check":
        emmy.check(deep(a.shape[0] == 64, n, lambda x, y: x & (y if y.dtype is emmy.bool else y != -99)))
    for rows, cols in emmy.grid(c.shape, tile=(64, 64)):
        acc, end = emmy.zeros((64, 64)), deep(rows.start + n, n, emmy.minimum)
        for ks in emmy.tiles(end if place == "bound" else n, 64):
            product = a[emmy.span(0, 64, stop=end) if place == "span" else rows, ks] @ a[ks, cols]
            if place == "mask":
                mask = rows.index[:, None] < ks.index
                for _ in range(levels):
                    mask = (mask & (n > 0)) & (mask & (n > 1))
                product = emmy.where(mask, product, 0)
            acc += product
        c[rows, cols] = acc


@pytest.mark.parametrize("place", ["bound", "span", "check", "mask"])
def test_shared_operands_do_not_double_the_work(place):
    def calls(levels):
        return calls_to_compile(with_shared_operands, arguments, {"levels": levels, "place": place})

    arguments = [*compile_time.MATRICES[::2], trace.ScalarSpec(emmy.i64, weak=True)]
    calls(1)
    assert calls(20) <= 10 * calls(2)
