"""The runtime on a real GPU. Most tests use the simplest kernel, so that a failure points at the runtime."""

import gc
import os
import subprocess
import sys
import threading
import time
import warnings
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
from runtime_kernels import make_matmul, make_scale

import emmy

pytestmark = pytest.mark.gpu
SLEEP_CYCLES = 50_000_000  # long enough for a kernel on the wrong stream to overtake


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return module


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(params=["sm_90a", "sm_120", "sm_89"])
def schedule(request):
    """Its name, with the option entered."""
    with emmy.options(target=request.param):
        try:
            emmy.target()
        except emmy.EmmyError as error:
            pytest.skip(error.message)
        yield request.param


def through_dlpack(array):
    return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)


def through_interface(array):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__, owner=array)


def run_script(script, **variables):
    path = os.pathsep.join([str(Path(__file__).parents[1]), str(Path(emmy.__file__).parents[1]), *sys.path])
    prelude = "import os, sys, numpy, emmy\nfrom runtime_kernels import make_scale\n"
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    subprocess.run([sys.executable, "-c", prelude + script], env=environment, check=True, timeout=120)


def small_integers(torch, *shape):
    return torch.randint(-2, 3, shape, device="cuda").half()


@pytest.mark.parametrize("wrap", [lambda x: x, emmy.view, through_dlpack, through_interface], ids=list("TVDI"))
def test_a_side_stream_orders_the_call(torch, wrap):
    scale, x, out = make_scale(), torch.zeros(5000, device="cuda"), torch.zeros(5000, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in range(1, 5):  # cold, then warm
            torch.cuda._sleep(SLEEP_CYCLES)
            x.fill_(value)
            scale(wrap(x), wrap(out))
            assert (out == 2 * value).all()


def test_host_tensors_under_a_side_stream(torch):
    scale, x, out = make_scale(), torch.ones(5000), torch.zeros(5000)
    with torch.cuda.stream(torch.cuda.Stream()):
        for factor, wrap in enumerate([lambda it: it, lambda it: it, lambda it: through_dlpack(it.pin_memory())], 1):
            torch.cuda._sleep(SLEEP_CYCLES)
            scale(wrap(x), out, factor)
            assert (out == factor).all()


@pytest.mark.parametrize("wrap", [through_dlpack, through_interface], ids=list("DI"))
def test_a_foreign_temporary_lasts_until_its_kernel_has_run(torch, wrap):
    scale, temporaries, out = make_scale(), [torch.ones(5000, device="cuda")], torch.zeros(5000, device="cuda")
    scale(wrap(temporaries[0]), out, 1)
    alive = weakref.ref(temporaries[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10 * SLEEP_CYCLES)
        scale(wrap(temporaries.pop()), out, 2)
    successors = [torch.full((5000,), 9.0, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    assert (out == 2).all() and all((it == 9).all() for it in successors)
    deadline = time.monotonic() + 20
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert alive() is None


@pytest.mark.parametrize("wrap", [through_dlpack, through_interface], ids=list("DI"))
def test_foreign_arrays_in_a_graph(torch, wrap):
    scale, (x, middle, out) = make_scale(), torch.zeros(3, 5000, device="cuda")
    views, graph = [emmy.view(wrap(x)), emmy.view(wrap(middle))], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scale(*views, 3)
        views.clear()
        scale(wrap(middle), wrap(out), 5)
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert (out == 15 * value).all()


def test_split_k_on_two_streams_and_in_two_graphs(torch, schedule):
    inputs = [(small_integers(torch, 48, 32768), small_integers(torch, 128, 32768)) for _ in range(2)]
    streams, graphs, captured = [torch.cuda.Stream() for _ in inputs], [torch.cuda.CUDAGraph() for _ in inputs], []
    for graph, (x, weight) in zip(graphs, inputs, strict=True):  # the first of them compiles and loads
        with torch.cuda.graph(graph):
            captured.append(emmy.ops.linear(x, weight, out_dtype=emmy.f32))
    first, *second = emmy.compile(emmy.ops.linear, *inputs[0], out_dtype=emmy.f32)
    assert second or "shared by" in first.explain()
    exact, results = [x.double() @ weight.double().T for x, weight in inputs], []
    torch.cuda.synchronize()
    for turn in range(100):
        with torch.cuda.stream(streams[turn % 2]):
            torch.cuda._sleep(SLEEP_CYCLES if turn < 2 else 0)  # so that both queues are full when they start
            x, weight = inputs[turn % 2]
            x.neg_()
            graphs[turn % 2].replay()
            results.append(torch.stack([captured[turn % 2], emmy.ops.linear(x, weight, out_dtype=emmy.f32)]))
    torch.cuda.synchronize()
    assert all((result == (-1) ** (turn // 2 + 1) * exact[turn % 2]).all() for turn, result in enumerate(results))


def test_a_first_call_in_a_graph(torch):
    scale, x = make_scale(stages=7), torch.zeros(5000, device="cuda")  # the option makes its module a new one
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        middle, out = emmy.empty(x.shape, like=x), emmy.empty(x.shape, like=x)
        scale(x, middle, 3)
        scale(middle, out, 5)
    del scale
    gc.collect()
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert (out == 15 * value).all()


def test_a_chain_of_products_in_a_graph(torch, schedule):
    matmul, a, b = make_matmul(), small_integers(torch, 256, 256), torch.eye(256, device="cuda").half()
    middle, out, graph = torch.zeros_like(a), torch.zeros_like(a), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        matmul(a, b, middle)
        matmul(middle, b, out)
    for _ in range(3):
        a.copy_(small_integers(torch, 256, 256))
        graph.replay()
        assert torch.equal(out, a)


@pytest.mark.parametrize("is_warm", [False, True])
def test_new_threads(torch, schedule, is_warm):
    matmul, a, b = make_matmul(target=schedule), small_integers(torch, 200, 64), small_integers(torch, 64, 136)
    outs = [torch.zeros(200, 136, device="cuda") for _ in range(4)]
    for _ in range(3 * is_warm):
        matmul(a, b, torch.zeros_like(outs[0]))
    threads = [threading.Thread(target=matmul, args=(a, b, out)) for out in outs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(torch.equal(out, a.float() @ b.float()) for out in outs)


def test_other_shapes_at_one_address(torch, schedule):
    matmul, pool = make_matmul(), small_integers(torch, 1 << 16)
    for m, n, k in [(128, 64, 64), (64, 64, 128), (128, 64, 64), (1, 72, 256), (128, 64, 64), (100, 64, 0)]:
        a, b = pool[: m * k].view(m, k), pool[1 << 15 :][: k * n].view(k, n)
        matmul(a, b, out := torch.full((m, n), 7.0, device="cuda"))
        assert torch.equal(out, a.float() @ b.float())


def test_no_leak_over_shapes_and_addresses(torch):
    scale, pool = make_scale(), torch.ones(1 << 16, device="cuda")

    def free_bytes_after(calls):
        for number in range(calls):
            x = pool[4 * number :][: 1 + number % 300]
            scale(x, emmy.empty(x.shape, like=x), number)
        torch.cuda.synchronize()
        return torch.cuda.mem_get_info()[0]

    # Other processes move the card's free memory too. A leak shows in every round, and they do not.
    assert any(free_bytes_after(300) <= free_bytes_after(10_000) for _ in range(8))


def test_refusals_on_a_warm_kernel(torch):
    scale, x, out = make_scale(), torch.ones(8, device="cuda"), torch.zeros(8, device="cuda")
    for _ in range(3):
        version = out._version
        scale(x, out)
        assert out._version > version
    with pytest.raises(emmy.EmmyError, match="one device"):
        scale(x, out.cpu())
    with pytest.raises(emmy.EmmyError, match="device option"), emmy.options(device="cpu"):
        scale(x, out)
    with pytest.raises(emmy.EmmyError, match="gradient"):
        scale(x.requires_grad_(), out)


def test_a_warm_call_takes_no_longer_than_torch_mm(torch):
    matmul, a, b, c = make_matmul(), *(small_integers(torch, 128, 128) for _ in range(3))

    def microseconds(call):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(300):
            call()
        return (time.perf_counter() - start) / 300 * 1e6

    rounds = [(microseconds(lambda: matmul(a, b, c)), microseconds(lambda: torch.mm(a, b))) for _ in range(10)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    print(f"host time of a warm call: {ours:.2f} us, torch.mm {theirs:.2f} us")
    assert ours <= theirs


@pytest.mark.parametrize("wrap", [lambda x: x, through_interface], ids=["cupy", "interface"])
def test_cupy_on_its_own_stream(cupy, wrap):
    scale = make_scale()
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.arange(1 << 22, dtype="float32")
        out = emmy.empty(x.shape, like=x)
        assert isinstance(out, cupy.ndarray)
        for _ in range(4):
            x += 1
            scale(wrap(x[::-1]), wrap(out))
            assert bool((out == 2 * x[::-1]).all())


def test_torch_and_cupy_on_different_streams(torch, cupy):
    scale, x = make_scale(), torch.zeros(5000, device="cuda")
    with cupy.cuda.Stream(non_blocking=True):
        out = cupy.zeros(5000, "float32")
        for value in range(1, 4):
            torch.cuda._sleep(SLEEP_CYCLES)
            scale(x.fill_(value), out)
            assert bool((out == 2 * value).all())


def test_a_cupy_array_in_pytorchs_graph(torch, cupy):
    x, out, graph = torch.zeros(5000, device="cuda"), cupy.zeros(5000, "float32"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        make_scale()(x, out)
    x.fill_(4)
    graph.replay()
    torch.cuda.synchronize()
    assert (out.get() == 8).all()


def test_cupys_graph_keeps_its_workspace(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, weight = (cupy.ones((rows, 32768), "float16") for rows in (48, 128))
        stream.begin_capture()
        result = emmy.ops.linear(x, weight, out_dtype=emmy.f32)
        graph = stream.end_capture()
        bystanders = [cupy.zeros(1 << 14, "float32") for _ in range(64)]
        graph.launch(stream)
        stream.synchronize()
        assert (result.get() == 32768).all() and not any(it.get().any() for it in bystanders)


@pytest.mark.parametrize("wrap", [lambda x: x, through_dlpack, through_interface], ids=list("CDI"))
def test_managed_memory(cupy, wrap):
    x = cupy.ndarray((5000,), "float32", cupy.cuda.malloc_managed(20_000))
    x.fill(3)
    make_scale()(wrap(x), wrap(x))
    assert (x.get() == 6).all()


def test_a_context_of_the_users_own():
    run_script("""
from types import SimpleNamespace
from emmy.runtime.cuda import driver
card, api = driver.cards()[0], driver.api()
context = driver.call("cuCtxCreate", *[None] * (api.CUDA_VERSION >= 13000), 0, card.handle)
x, scale = numpy.ones(100, "float32"), make_scale()
for _ in range(2):
    scale(x, x)
assert (x == 4).all() and int(driver.call("cuCtxGetCurrent")) == int(context)
interface = {"version": 3, "shape": (100,), "typestr": "<f4", "data": (int(driver.call("cuMemAlloc", 400)), False)}
try:
    emmy.view(SimpleNamespace(__cuda_array_interface__=interface))
except emmy.EmmyError as error:
    assert "primary" in error.message, error
else:
    sys.exit("an array of another context was accepted")
""")


def test_empty_for_a_foreign_array_goes_back_through_dlpack(torch):
    x = torch.arange(100, device="cuda").bfloat16()
    out = emmy.empty(x.shape, like=through_dlpack(x))
    make_scale()(through_dlpack(x), out)
    assert torch.equal(torch.from_dlpack(out), 2 * x)


@pytest.mark.parametrize("has_pools", [True, False])
def test_empty_with_no_array_library(has_pools):
    run_script(f"""
from emmy.runtime.arrays import foreign
from emmy.runtime.cuda import driver
driver.cards()[0].has_pools &= {has_pools}
like = emmy.View(0, (0,), (1,), emmy.f32, "cuda:0", None, foreign.Foreign(0))
x, out, host = emmy.empty(1000, like=like), emmy.empty(1000, like=like), numpy.ones(1000, "float32")
with driver.cards()[0].current():
    driver.call("cuMemcpyHtoD", x.address, host.ctypes.data, 4000)
    make_scale()(x, out)
    driver.call("cuMemcpyDtoH", host.ctypes.data, out.address, 4000)
assert (host == 2).all()
assert emmy.view(type("Pooled", (), dict(__cuda_array_interface__=out.__cuda_array_interface__))()).device == "cuda:0"
for _ in range(300):  # more than any card holds, unless each is freed
    emmy.empty(1 << 28, like=like)
""")


@pytest.mark.parametrize("has_pools", [True, False])
def test_empty_with_no_array_library_around_a_capture(has_pools):
    run_script(f"""
from emmy.runtime.arrays import foreign
from emmy.runtime.cuda import driver
driver.cards()[0].has_pools &= {has_pools}
card, api, host = driver.cards()[0], driver.api(), numpy.ones(1000, "float32")
with card.current():
    for flags in (0, 1):  # a stream that the default one waits for, and one that it does not
        stream = driver.call("cuStreamCreate", flags)
        address = int(driver.call("cuMemAlloc", 4000))
        x = emmy.View(address, (1000,), (1,), emmy.f32, "cuda:0", None, foreign.Foreign(int(stream)))
        out, dropped = emmy.empty(1000, like=x), emmy.empty(1000, like=x)
        driver.call("cuMemcpyHtoD", address, host.ctypes.data, 4000)
        driver.call("cuCtxSynchronize")
        driver.call("cuStreamBeginCapture", stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        make_scale()(x, out)
        del dropped
        graph = driver.call("cuGraphInstantiate", driver.call("cuStreamEndCapture", stream), 0)
        driver.call("cuGraphLaunch", graph, stream)
        driver.call("cuCtxSynchronize")
        driver.call("cuMemcpyDtoH", host.ctypes.data, out.address, 4000)
assert (host == 4).all()
""")


def test_a_forked_child_and_then_a_process_that_needs_no_llvm(tmp_path):
    work = """
def work():
    make_scale(device="cuda")(numpy.ones(100, "float32"), out := numpy.zeros(100, "float32"))
    return (out == 2).all()
"""
    fork = "if (child := os.fork()) == 0: os._exit(0 if work() else 1)\nassert os.waitpid(child, 0)[1] == 0"
    run_script(work + fork, EMMY_CACHE_DIR=str(tmp_path))
    run_script(work + "assert work() and 'llvmlite' not in sys.modules", EMMY_CACHE_DIR=str(tmp_path))


def test_tuning_a_product(torch, tmp_path):
    choices = [dict(BM=16, BN=16), dict(BM=128, BN=128), dict(BM=128, BN=128, cluster=2), dict(BM=1024, BN=1024)]
    tuned = emmy.autotune(choices)(make_matmul(cache_dir=tmp_path))
    a, b, c = (small_integers(torch, 2048, 2048) for _ in range(3))
    before = c.clone()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        tuning = tuned.tune(a, b, c)
        assert torch.equal(c, before)
        tuned(a, b, c)
        assert torch.equal(c, (a.float() @ b.float()).half())
    small, large, _, too_large = tuning.trials
    assert 10 < large.microseconds < small.microseconds and too_large.problem and tuning.winner["BM"] == 128
    assert emmy.autotune(choices)(make_matmul(cache_dir=tmp_path)).tune(a, b, c) == tuning


def test_tuning_in_place_and_under_capture(torch):
    scale, memory = emmy.autotune(warps=[1, 2])(make_scale()), torch.ones(5000, 3, device="cuda")
    x, graph = memory[:, 1], torch.cuda.CUDAGraph()
    scale(x, x, 3)
    with pytest.warns(UserWarning, match="before the capture") as caught, torch.cuda.graph(graph):
        scale(x, x, 2)
        scale(x[:100], x[:100], 5)
    graph.replay()
    assert len([warning for warning in caught if "before the capture" in str(warning.message)]) == 1
    assert (x[:100] == 30).all() and (x[100:] == 6).all() and (memory[:, ::2] == 1).all()


def test_tuning_with_no_array_library():
    run_script("""
scale, x = emmy.autotune(warps=[1, 2, 4])(make_scale()), numpy.ones(9999, "float32")
scale(x, x, 3)
assert (x == 3).all() and "torch" not in sys.modules
assert all(trial.microseconds > 0 for trial in scale.tuning.trials)
""")


@pytest.mark.parametrize("m", [16, 1024])
def test_the_library_tuned(torch, m):
    x, weight = small_integers(torch, m, 2048), small_integers(torch, 1024, 2048)
    with emmy.options(tune=True), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*was skipped")
        assert torch.equal(emmy.ops.linear(x, weight), (x.float() @ weight.float().T).half())


def test_the_driver_caches_machine_code_that_has_line_information(tmp_path):
    run_script('make_scale()(*numpy.ones((2, 9), "float32"))', CUDA_CACHE_PATH=str(tmp_path), CUDA_CACHE_DISABLE="0")
    assert [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "index"]
