"""What the library asks of the compiler and the runtime: which kernels, how many, and on which arrays."""

import ast
from pathlib import Path

import numpy as np
import pytest
from samples import F16, integers

import emmy
from emmy.ops import gemm, linear, matmul, rms_norm
from emmy.ops.gemm import Tiling


@pytest.fixture
def h100():
    with emmy.options(device="cpu", target="sm_90a"):
        yield


def test_the_library_uses_only_public_names():
    for path in Path(emmy.ops.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.Attribute(value=ast.Name("emmy"), attr=name):
                    assert name in emmy.__all__, path
                case ast.ImportFrom(module="emmy", names=names):
                    assert {alias.name for alias in names} <= set(emmy.__all__), path
                case ast.ImportFrom(module=module) | ast.Import(names=[ast.alias(name=module), *_]):
                    assert not module.startswith("emmy.") or module.startswith("emmy.ops"), path


def test_a_new_m_seldom_compiles(h100):
    weight, lengths = np.empty((4096, 3840), F16), range(1, 3000, 23)
    choices = [
        gemm.scheduled(gemm.product, None, None, None).choose(
            np.empty((m, 3840), F16), weight.T, np.empty((m, 4096), F16), None
        )
        for m in lengths
    ]
    assert len({repr(choice[:2]) for choice in choices}) <= len(lengths) / 5
    first, second = (emmy.compile(linear, np.empty((m, 3840), F16), weight)[0] for m in (8191, 8192))
    assert first.ptx is second.ptx


def test_a_new_number_of_rows_compiles_no_norm(h100):
    first, *others = (emmy.compile(rms_norm, np.empty(shape, F16))[0] for shape in ((64,), (5, 64), (3, 999, 64)))
    assert all(other.ptx is first.ptx for other in others)


@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT", "broadcast"])
def test_the_usual_layouts_go_straight_to_tma(h100, layout):
    a, b = np.empty((2, 2048, 2048), F16)
    if layout == "broadcast":
        a, b = a.reshape(2, 1, 1024, 2048), np.broadcast_to(b, (3, 2048, 2048))
    (kernel,) = emmy.compile(matmul, a.T if layout[0] == "T" else a, b.T if layout[1] == "T" else b)
    assert "cp.async.bulk.tensor" in kernel.ptx
    assert "ld.global" not in kernel.ptx and "cp.async.c" not in kernel.ptx


def test_batches_are_folded_into_m(h100):
    weight = np.empty((4096, 256), F16)
    flat, batched = (emmy.compile(linear, np.empty(x, F16), weight)[0] for x in ((512, 256), (512, 1, 256)))
    assert batched.ptx is flat.ptx


def test_the_users_options_overrule_the_tilings(h100):
    views = [emmy.view(np.empty((256, 256), F16)) for _ in range(3)]
    tiling = Tiling(128, 128, 64, stages=2)
    (own,) = emmy.compile(gemm.multiply, *views, tiling=tiling)
    with emmy.options(stages=3):
        (users,) = emmy.compile(gemm.multiply, *views, tiling=tiling)
    assert "2 stages" in own.explain() and "3 stages" in users.explain()


def test_an_empty_result_launches_nothing():
    assert emmy.compile(matmul, np.empty((0, 8), F16), np.empty((8, 8), F16)) == []


@pytest.mark.gpu
def test_split_k_replays_in_a_graph_and_leaks_nothing():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    x, weight = (torch.from_numpy(integers(rows, 32768)).cuda() for rows in (64, 128))
    with emmy.options(split=1):
        assert len(emmy.compile(linear, x, weight)) == 2
    linear(x, weight)
    in_use = torch.cuda.memory_allocated()
    for _ in range(1000):
        linear(x, weight)
    assert torch.cuda.memory_allocated() == in_use

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = linear(x, weight, out_dtype=torch.float32)
    for _ in range(2):
        x.neg_()
        graph.replay()
        assert torch.equal(result.double(), x.double() @ weight.double().T)
