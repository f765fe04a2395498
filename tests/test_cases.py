"""Inputs that are known to break kernel compilers, and that belong to no one part of this one."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from assembler import assemble
from runtime_kernels import make_matmul
from samples import integers, wide

import emmy

matmul = make_matmul()
I64 = np.iinfo(np.int64)


@emmy.kernel
def copy(source, destination, *, tile):
    for index in emmy.grid(destination.shape, tile=tile):
        destination[index] = source[index]


def test_the_end_of_an_array_of_over_2_to_the_31_bytes(device):
    @emmy.kernel
    def double_the_end(x, count):
        for piece in emmy.grid(count, tile=256):
            span = emmy.span(x.shape[0] - count + piece.start, piece.size)
            x[span] = x[span] + x[span.index]

    x = np.zeros(2**31 + 1024, np.uint8)  # pages that nothing touches take no memory
    x[:2048], x[-2048:] = 1, np.arange(2048) % 101
    double_the_end(x, 2048)
    np.testing.assert_array_equal(x[-2048:], np.arange(2048) % 101 * 2)
    assert (x[:2048] == 1).all()


def test_the_last_corner_of_a_65536_by_40000_output(device):
    @emmy.kernel
    def corner(a, b, c):
        for _ in emmy.grid(1):
            c[emmy.span(c.shape[0] - 64, 64), emmy.span(c.shape[1] - 64, 64)] = a[:, :] @ b[:, :]

    a, b, c = integers(64, 32), integers(32, 64), np.zeros((65_536, 40_000), np.float16)
    corner(a, b, c)
    np.testing.assert_array_equal(c[-64:, -64:], wide(a) @ wide(b))


@pytest.fixture
def torch(device):
    """For arrays that only a GPU gets through in seconds."""
    torch = pytest.importorskip("torch") if device == "cuda" else None
    if torch is None or not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs a CUDA build of PyTorch, and 12 GiB on the GPU")
    yield torch
    torch.cuda.empty_cache()


@pytest.mark.nosim
def test_all_of_an_array_of_over_2_to_the_31_bytes(torch):
    source = torch.arange(2**29 + 256, dtype=torch.int32, device="cuda").view(torch.uint8)
    destination = torch.full_like(source, 255)
    copy(source, destination, tile=(4096,))
    assert torch.equal(destination, source)


@pytest.mark.nosim
def test_all_of_a_65536_by_40000_product(torch):
    a, b = (torch.from_numpy(x).cuda() for x in (integers(65_536, 32), integers(32, 40_000)))
    c = torch.full((65_536, 40_000), torch.nan, dtype=torch.float16, device="cuda")
    emmy.ops.matmul(a, b, out=c)
    for rows, result in zip(a.split(4096), c.split(4096), strict=True):
        assert torch.equal(result, rows @ b)


@pytest.mark.nosim
@pytest.mark.parametrize("shape", [(1, 65_537, 1), (1, 1, 65_537)], ids=str)
def test_more_tiles_along_an_axis_than_the_hardwares_grid_has(device, shape):
    @emmy.kernel
    def number(out):
        for i, j, k in emmy.grid(shape):
            out[i + j + k] = j + k

    out = np.full(65_537, -1)
    number(out)
    np.testing.assert_array_equal(out, np.arange(65_537))


@pytest.mark.nosim
def test_a_vocabulary_of_odd_size(device):
    a, b = integers(3, 16), integers(16, 50_257)
    np.testing.assert_array_equal(emmy.ops.matmul(a, b), wide(a) @ wide(b))


def test_tma_is_refused_where_rows_are_1001_long(device):
    @emmy.kernel
    def explicit(a, c):
        for _ in emmy.grid(1):
            x = emmy.tma_load(a, emmy.span(0, 64), emmy.span(0, 64))
            c[:, :] = x @ x

    c = np.zeros((64, 64), np.float32)
    with pytest.raises(emmy.EmmyError, match="pitch.* 2002 bytes" if emmy.target().has("tma") else "has no TMA"):
        explicit(integers(64, 1001), c)
    assert not c.any()


def test_outputs_that_cannot_be_written(device):
    a, memory = integers(8, 8), np.zeros((8, 8), np.float16)
    outputs = {
        "read-only": np.lib.stride_tricks.as_strided(memory, writeable=False),
        "broadcast": np.lib.stride_tricks.as_strided(memory, strides=(0, 2)),
        "byte-swapped": memory.view(memory.dtype.newbyteorder()),
        "float64.*float32": np.zeros((8, 8)),
        "list.*numpy.asarray": memory.tolist(),
    }
    for advice, out in outputs.items():
        with pytest.raises(emmy.EmmyError, match=f"'destination'.*{advice}"):
            copy(a, out, tile=(8, 8))
        with pytest.raises(emmy.EmmyError, match=f"out.*{advice}"):
            emmy.ops.matmul(a, a, out=out)
    assert not memory.any()


def test_a_shifted_vector_after_an_aligned_one(device):
    x = integers(1001)
    for source in (x, x[1:], x[2:], x[4:], x):
        destination = np.zeros_like(source)
        copy(source, destination, tile=(512,))
        np.testing.assert_array_equal(destination, source)


@pytest.mark.parametrize("stride", [0, 2, -6, 2**40])
def test_an_axis_of_length_1_may_have_any_stride(device, stride):
    def single(array, axis):
        strides = [stride if each == axis else step for each, step in enumerate(array.strides)]
        return np.lib.stride_tricks.as_strided(array, strides=strides)

    for m, k, n in ((1, 40, 24), (24, 1, 40), (24, 40, 1)):
        arrays = integers(m, k), integers(k, n), np.zeros((m, n), np.float16)
        a, b, c = (single(array, array.shape.index(1)) if 1 in array.shape else array for array in arrays)
        matmul(a, b, c, BM=64, BN=32, BK=32)
        np.testing.assert_array_equal(c, wide(a) @ wide(b))


def test_kernels_with_one_name_keep_their_own_code(device):
    for value in (1, 2, 1):
        scope = {"emmy": emmy}
        exec(f"@emmy.kernel\ndef fill(out):\n    for i in emmy.grid(1):\n        out[i] = {value}", scope)
        out = np.zeros(1, np.int32)
        scope["fill"](out)
        assert out[0] == value


@pytest.mark.parametrize("name", ["größe", "核", "entry", "ld", "WARP_SZ", "_"])
def test_names_that_ptx_would_not_take(device, name):
    scope = {"emmy": emmy}
    exec(f"def {name}({name}):\n    for i in emmy.grid(2):\n        {name}[i] = 7", scope)
    kernel, out = emmy.kernel(scope[name]), np.zeros(2, np.int32)
    kernel(out)
    assert out.tolist() == [7, 7]
    assert assemble(kernel.compile(out).ptx).faults() == {}


def test_eight_processes_compile_one_kernel_at_once(tmp_path):
    script = """
import numpy
from runtime_kernels import make_matmul
print(make_matmul(target="sm_89").compile(*numpy.zeros((3, 16, 16), "float16"), BM=16, BN=16, BK=16).ptx)
"""
    path = os.pathsep.join([str(Path(__file__).parent), str(Path(emmy.__file__).parents[1])])
    environment = {**os.environ, "EMMY_CACHE_DIR": str(tmp_path), "PYTHONPATH": path}
    command = [sys.executable, "-W", "error::UserWarning", "-c", script]
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(8)]
    outputs = {process.communicate()[0] for process in processes}
    assert [process.returncode for process in processes] == [0] * 8
    assert len(outputs) == 1 and b".entry" in outputs.pop()
    assert [entry.suffix for entry in tmp_path.iterdir()] == [".kernel"]


def test_a_variable_whose_only_write_folds_away_keeps_its_value(device):
    @emmy.kernel
    def skew(a, out, steps, *, decay):
        for _ in emmy.grid(1):
            state, total = emmy.var(a[:, :]), emmy.zeros(a.shape)
            for _ in emmy.range(steps):
                total += state.T - state
                state *= decay
            out[:, :] = total

    a, out = integers(16, 16, dtype=np.float32), np.zeros((16, 16), np.float32)
    skew(a, out, 2, decay=1.0)
    np.testing.assert_array_equal(out, 2 * (a.T - a))


@pytest.mark.parametrize(("start", "stop"), [(-8, 37), (-8, I64.max), (8, I64.min), (8, -1), (0, 2**32 + 5)])
def test_a_loaded_stop_far_from_its_span(device, start, stop):
    @emmy.kernel
    def window(a, b, bounds, c):
        for _ in emmy.grid(1):
            ks = emmy.span(bounds[0] // 8 * 8, 64, stop=bounds[1])
            c[:, :] = a[:, ks] @ b[ks, :]

    a, b, c = integers(64, 96), integers(96, 32), np.ones((64, 32), np.float32)
    window(a, b, np.array([start, stop]), c)
    kept = slice(max(start, 0), max(min(start + 64, stop), 0))
    np.testing.assert_array_equal(c, wide(a[:, kept]) @ wide(b[kept]))
