"""A newcomer's mistakes. Each error names the line and the fix, and shows none of the compiler's frames."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from lang.checks import assert_explains, assert_refused, refused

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
    (lambda a, s: a[s][s.start / 2], "must be an integer"),  # here
    (lambda a, s: a[s][8], "outside axis 0"),  # here
    (lambda a, s: a[s][3:3], "empty"),  # here
    (lambda a, s: a[s].__setitem__(0, 1), "emmy.var"),  # here
    (lambda a, s: square().__setitem__(s.index, 1), "emmy.where"),  # here
    (lambda a, s: a[s] + emmy.arange(4), "(8,) and (4,)"),  # here
    (lambda a, s: a[s].reshape(3, -1), "8 elements"),  # here
    (lambda a, s: a[s].sum(1), "no axis 1"),  # here
    (lambda a, s: a[s].sum(where=square() > 0), "broadcast"),  # here
    (lambda a, s: square().transpose(0, 0), "once"),  # here
    (lambda a, s: emmy.concatenate([square(), a[s]]), "cannot be joined"),  # here
    (lambda a, s: emmy.stack([square(), a[s]]), "one shape"),  # here
    (lambda a, s: a[s].to(np.float16), "emmy.f16"),  # here
    (lambda a, s: a[0].bitcast(emmy.f16), "x[None]"),  # here
    (lambda a, s: a[s][:3].bitcast(emmy.i64), "multiple of 2"),  # here
    (lambda a, s: square(emmy.u8).bitcast(emmy.bool), "`x != 0`"),  # here
    (lambda a, s: a[s].to(emmy.u64) + s.index, ".to(emmy.u64) or .to(emmy.i64)"),  # here
    (lambda a, s: emmy.maximum(square(emmy.i8), square(emmy.u64)), "no integer dtype holds both"),  # here
    (lambda a, s: square(emmy.u64) + -1, "-1 does not fit u64"),  # here
    (lambda a, s: square(emmy.u64) < 2**64, "does not fit u64"),  # here
    (lambda a, s: s.index * 2**63, "or u64"),  # here
    (lambda a, s: a[s].to(np.int16), "use emmy.i16"),  # here
    (lambda a, s: emmy.tril(a[s]), "two axes"),  # here
    (lambda a, s: emmy.triu(square(), 0.5), "`k` must be an integer"),  # here
    (lambda a, s: emmy.tril(square(), diagonal=1), "`k=`"),  # here
    (lambda a, s: emmy.eye(8, emmy.f16), "dtype=emmy.f16"),  # here
    (lambda a, s: np.arctan2(a[s], 1), "emmy.atan2(...)"),  # here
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
    (lambda a, s: aa[s], "Did you mean `a`"),  # here  # noqa: F821
    (lambda a, s: tl.exp(a[s]), "emmy.exp for tl.exp"),  # here  # noqa: F821
    (lambda a, s: emmy.program_id(0), "emmy.grid"),  # here
    (lambda a, s: emmy.sum(a[s]), "x.sum(...)"),  # here
    (lambda a, s: emmy.silu(a[s]), "x * emmy.sigmoid(x)"),  # here
    (lambda a, s: a[s].to(emmy.float32), "emmy.f32"),  # here
    (lambda a, s: emmy.f32(a[s]), "x.to(dtype)"),  # here
    (lambda a, s: emmy.zeros(8, 8), "one tuple"),  # here
    (lambda a, s: emmy.concatenate(a[s], a[s]), "one list"),  # here
    (lambda a, s: emmy.load(a, s, mask=s.valid), "`where=`"),  # here
    (lambda a, s: emmy.store(a, s, a[s]), "store(array, *index, value, where=True)"),  # here
    (lambda a, s: emmy.mma(square(), square(), square()), "`acc += product`"),  # here
    (lambda a, s: square(1, 2, 3), "square(dtype=f16, shape=(16, 16))"),  # here
    (lambda a, s: a[s].sum(dim=0), "`axis=`"),  # here
    (lambda a, s: a[s].exp(), "emmy.exp(...)"),  # here
    (lambda a, s: a[s].half(), "x.to(emmy.f16)"),  # here
    (lambda a, s: a[s].unsqueeze(0), "x[:, None]"),  # here
    (lambda a, s: a[s].max(0).values, ".argmax"),  # here
    (lambda a, s: a[s].reshap(8), "did you mean `reshape`"),  # here
    (lambda a, s: s.end, "index, size, start, stop, valid"),  # here
    (lambda a, s: a.size(0), "x.shape[axis]"),  # here
    (lambda a, s: np.sum(a[s]), "np.sum cannot"),  # here
    (lambda a, s: np.where(a[s] > 0, 1, 0), "emmy.where(...)"),  # here
    (lambda a, s: np.ones(40)[s], "not an argument"),  # here
    (lambda a, s: round(a[s], 2), "round(x * 100) / 100"),  # here
    (lambda a, s: f"{a[0]:.2f}", "emmy.print"),  # here
    (lambda a, s: s.start in {0, 8}, "no key"),  # here
    (lambda a, s: a[emmy.tiles(40, 8)], "`for` statement"),  # here
    (lambda a, s: 2**-s.index, "`2.0 ** n`"),  # here
    (lambda a, s: 3 ** (-1 - emmy.arange(8)), "may be negative"),  # here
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


@refused("`out`", "read outside the grid")
def test_a_load_after_the_grid_races_too(x, out):
    for i in emmy.grid(4):
        out[i] = 1
    emmy.print(out[0])  # here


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


def test_a_kernel_cannot_return_a_value():
    with pytest.raises(emmy.EmmyError, match="store its results"):
        emmy.kernel(lambda x: x[0])(np.ones(1, np.float32))


def test_a_tile_cannot_pass_to_another_kernel():
    kept = []
    emmy.kernel(lambda x: kept.append(x[0]))(np.ones(1, np.float32))
    assert_refused(lambda x, out: kept[0] + 1, "another trace")  # here


@refused("`out`", "`out[rows, cols] = ...`")
def test_assigning_to_an_arrays_name(x, out):
    for s in emmy.grid(40, tile=8):
        out = x[s] * 2  # here  # noqa: F841


@refused("`with emmy.when(condition):`")
def test_a_branch_that_is_never_entered(x, out):
    for i in emmy.grid(4):
        emmy.when(i > 1)  # here
        out[i] = 1


@refused("`BLOCK`", "keyword-only")
def test_a_tile_size_that_is_positional(x, out, BLOCK=8):
    for s in emmy.grid(40, tile=BLOCK):  # here
        out[s] = x[s]


@refused("emmy.zeros")
def test_a_numpy_accumulator(x, out):
    for s in emmy.grid(40, tile=8):
        total = np.zeros(8, np.float32)
        total += x[s]  # here


@refused("is not None", arguments=(np.ones(4, np.float32), None))
def test_an_argument_that_is_none(x, out):
    for i in emmy.grid(4):
        out[i] = x[i]  # here


def test_pytorch_on_a_tile():
    torch = pytest.importorskip("torch")
    assert_refused(lambda x, out: torch.exp(x[0]), "torch.exp", "emmy.exp")  # here
    assert_refused(lambda x, out: torch.nn.functional.relu(x[0]), "emmy.maximum(x, 0)")  # here
    assert_refused(lambda x, out: x[0].to(torch.float16), "use emmy.f16")  # here


@emmy.kernel
def product(a, c, *, M=64, K=32, load=emmy.load):
    for rows, cols in emmy.grid(c.shape, tile=(M, M)):
        c[rows, cols] = load(a, rows, emmy.span(0, K)) @ a[emmy.span(0, K), cols]  # here


def launch(*, width=64, options=None, **constants):
    with emmy.options(device="cpu", **options or {}):
        product(np.ones((64, width), np.float16), np.zeros((64, 64), np.float32), **constants)


X = np.ones(8, np.float32)
# These are made on the host, or found only by the compiler's passes.
OTHER_MISTAKES = [
    (lambda: emmy.zeros(4), "@emmy.kernel"),  # here
    (lambda: emmy.exp(X), "use NumPy or PyTorch"),  # here
    (lambda: emmy.jit, "write @emmy.kernel"),  # here
    (lambda: emmy.constexpr, "keyword-only"),  # here
    (lambda: emmy.kernal, "did you mean `kernel`"),  # here
    (lambda: emmy.kernel(num_warps=4), "Did you mean 'warps'"),  # here
    (lambda: emmy.options(device="gpu"), "'cuda'"),  # here
    (lambda: emmy.empty((4, 4)), "emmy.f32"),  # here
    (lambda: product[(4,)](X, X), "emmy.grid"),  # here
    (lambda: product(X), "Outputs are arguments"),  # here
    (lambda: product(X, X, 64), "M=..."),  # here
    (lambda: product(X, X, num_warps=4), "emmy.options(warps=...)"),  # here
    (lambda: product(X, X, BLOCK=4), "after a `*`"),  # here
    (lambda: product(np.ones(8), X), "float32"),  # here
    (lambda: product([1.0], X), "numpy.asarray"),  # here
    (lambda: launch(M=1024), "smaller tile"),
    (lambda: launch(K=2048), "bytes of shared memory"),
    (lambda: launch(load=emmy.tma_load, options={"target": "sm_89"}), "sm_89 has no TMA"),
    (lambda: launch(load=emmy.tma_load, width=63), "126 bytes"),
]


@pytest.mark.parametrize(("mistake", "words"), OTHER_MISTAKES, ids=[words for _, words in OTHER_MISTAKES])
def test_a_mistake_outside_the_trace(mistake, words):
    with pytest.raises(emmy.EmmyError) as caught:
        mistake()
    assert_explains(caught.value, __file__, words)


def test_an_unknown_name_is_still_no_attribute():
    assert not hasattr(emmy, "silu")


@pytest.mark.parametrize(
    ("written", "meant"),
    {
        "maximun": "maximum",
        "gird": "grid",
        "sqr": "sqrt",
        "arrange": "arange",
        "Sigmoid": "sigmoid",
        "zero": "zeros",
    }.items(),
)
def test_a_slip_gets_a_suggestion(written, meant):
    with pytest.raises(emmy.EmmyError, match=f"did you mean `{meant}`"):
        getattr(emmy, written)


@pytest.mark.parametrize("name", ["sinh", "erfc", "isin", "log10", "exp10", "f64", "i2", "spun", "atomic_mul", "trim"])
def test_another_word_gets_no_suggestion(name):
    with pytest.raises(emmy.EmmyError) as caught:
        getattr(emmy, name)
    assert "did you mean" not in caught.value.message


def test_an_error_with_no_known_fix_keeps_its_cause():
    with pytest.raises(emmy.EmmyError) as caught:
        emmy.kernel(lambda x: 1 / 0)(X)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_what_a_script_prints(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import numpy as np, emmy\nk = emmy.kernel(lambda x: np.exp(x[0]))\nk(np.ones(1, 'float32'))\n")
    environment = {**os.environ, "EMMY_DEVICE": "cpu", "PYTHONPATH": str(Path(emmy.__file__).parents[1])}
    printed = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True).stderr
    assert re.findall(r'File "(.*)", line (\d)', printed) == [(str(script), "3"), (str(script), "2")]
    assert f"EmmyError: {script}:2: np.exp cannot work on a traced value: write emmy.exp" in printed
