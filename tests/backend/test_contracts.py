"""Rules of LLVM and of the PTX ISA that the simulator cannot see. Each test reads the PTX, and runs where it can."""

import re

import ml_dtypes
import numpy as np
import pytest
from assembler import assemble
from runtime_kernels import make_matmul

import emmy


@emmy.kernel
def read_atomically(x, seen):
    for span in emmy.grid(x.shape[0], tile=32):
        seen[span] = emmy.atomic_add(x, span, value=0)


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.bfloat16])
def test_a_retry_loop_writes_its_result_last(device, dtype):
    """LLVM gives the result the register of an addend that equals a skipped thread's zero."""
    x, seen = np.ones(20, dtype), np.zeros(20, dtype)
    read_atomically(x, seen)
    assert (x == 1).all() and (seen == 1).all()
    with emmy.options(device="cpu", target="sm_89"):
        (loop,) = re.findall("RETRY:.*bra RETRY", read_atomically.compile(x, seen).ptx)
    assert not re.search(r"(: |; )[\w.]+ %r", loop)


def test_a_position_outside_a_tile_does_not_divide_by_zero(device):
    @emmy.kernel
    def divide(quotients, total):
        for _ in emmy.grid(1):
            quotients[:] = tile = 1000 // (31 - emmy.arange(31))
            total[0] = tile.sum()

    whole, total, expected = np.full(32, -1), np.zeros(1, np.int64), 1000 // (31 - np.arange(31))
    divide(whole[:31], total)
    assert (whole.tolist(), total[0]) == ([*expected, -1], expected.sum())
    assert not re.search(r"mov.pred\s+%p\d+, -1", divide.compile(whole[:31], total).ptx)


def test_a_start_that_has_wrapped_is_not_taken_for_aligned(device):
    @emmy.kernel(warps=1)
    def sample(x, out, seed):
        for row in emmy.grid(out.shape[0]):
            out[row, :] = x[emmy.span(seed * (row + 1) * 24 // 3 % 1000, 256)]

    x, out, seed = np.arange(1256).astype(np.float16), np.empty((4, 256), np.float16), 2**60 + 12345
    sample(x, out, seed)
    starts = seed * np.arange(1, 5) * 24 // 3 % 1000
    np.testing.assert_array_equal(out, starts[:, None] + np.arange(256))


def test_over_4_kb_of_parameters_ask_for_the_version_that_allows_them(device):
    @emmy.kernel
    def many(x, out):
        for _ in emmy.grid(1):
            ends = [emmy.span(0, 16, stop=stop) for stop in range(1, 17)]  # each end has a tensor map of its own
            out[:, :] = sum(x[:, ks] @ x[0:16, ks].T for ks in ends)

    x, out = np.ones((64, 16), np.float16), np.empty((64, 16), np.float32)
    many(x, out)
    assert (out == sum(range(17))).all()
    if device == "cpu":
        with emmy.options(target="sm_90a"):
            compiled = many.compile(x, out)
        assert compiled.launch.parameter_bytes > 4096 and assemble(compiled.ptx).cubin


@pytest.mark.parametrize("target", ["sm_89", "sm_120", "sm_90a"])
def test_a_launch_counts_each_tile_once(target):
    a, b, c = (np.empty(shape, np.float16) for shape in [(384, 64), (64, 256), (384, 256)])
    with emmy.options(device="cpu", target=target):
        launch = make_matmul().compile(a, b, c, BM=128, BN=128).launch
    assert launch.blocks([a.shape, b.shape, c.shape], resident_blocks=132) == (6, 1)
