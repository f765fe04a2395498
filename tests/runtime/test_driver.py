"""Contexts, captures, old drivers, unknown cards, and a GPU that fails or has no memory left."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fake_driver import ILLEGAL_ADDRESS, OLDEST_RELEASE, USERS_CONTEXT, Driver, Gpu
from runtime_kernels import make_matmul, make_scale

import emmy
from emmy.runtime.cuda import driver
from emmy.runtime.jit import devices
from emmy.selftest import products, running, speed
from emmy.selftest.checks import Check

TILE = {"BM": 64, "BN": 64}


def matrices(fake, m=64, n=64, k=64, **where):
    return [fake.array(shape, np.float16, **where) for shape in ((m, k), (k, n), (m, n))]


def restart(fake):
    """As a new process finds the driver."""
    driver._survey.cache_clear()
    devices._resolved.clear()
    fake.modules.clear()


def test_a_context_of_the_users_stays_current(fake):
    fake.thread.contexts = [USERS_CONTEXT]
    matmul, arrays = make_matmul(), matrices(fake)
    for given in (arrays, arrays, np.ones((3, 64, 64), np.float16)):
        matmul(*given, **TILE)
    assert len(fake.launches) == 3 and fake.thread.contexts.pop() == USERS_CONTEXT


def test_the_second_card_alone_starts_no_context_on_the_first(fake):
    fake.gpus, fake.thread.contexts = [Gpu(), Gpu()], [2]
    for given in (matrices(fake, ordinal=1), np.ones((3, 64, 64), np.float16)):
        make_matmul()(*given, **TILE)
    assert fake.retained == {fake.thread.contexts.pop()} and [launch.ordinal for launch in fake.launches] == [1, 1]


def test_host_tensors_do_not_follow_pytorchs_stream(fake, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(emmy.view(torch.ones(1)).library, "stream", lambda ordinal: 7)
    emmy.autotune(warps=[1, 2], progress=False)(make_scale())(torch.ones(100), torch.ones(100))
    assert {stream for _, stream in fake.timeline} == {0}


@pytest.mark.parametrize("has_pools", [True, False])
def test_each_stream_has_its_own_workspace_which_outlasts_its_kernels(fake, has_pools):
    """The fake reports any use or release of memory that nothing orders after the last use."""
    fake.gpus = [Gpu(has_pools=has_pools)]
    m = 16 if has_pools else 15  # or the library would meet the launches that it prepared for another test's driver
    pairs = [matrices(fake, m, 64, 8192, stream=stream)[:2] for stream in (7, 9)]
    for a, b in pairs * 2:
        with emmy.options(split=1):  # so that no cluster shares K in the workspace's place
            emmy.ops.matmul(a, b)
    form = "Async" if has_pools else ""
    assert len(fake.launches) == 8 and fake.calls[f"cuMemAlloc{form}"] == fake.calls[f"cuMemFree{form}"] == 8


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("has_pools", [True, False])
@pytest.mark.parametrize("is_blocking", [False, True])
def test_memory_from_before_a_capture_can_be_used_and_dropped_in_it(fake, is_blocking, has_pools):
    fake.gpus = [Gpu(has_pools=has_pools)]
    x = fake.array((100,), np.float32, stream=7)
    out, dropped = emmy.empty(100, like=x), emmy.empty(100, like=x)
    fake.captured, fake.capture_is_blocking = {7}, is_blocking
    make_scale()(out, x)
    del dropped
    with pytest.raises(emmy.EmmyError, match="Allocate before the capture"):
        emmy.empty(1, like=x)
    fake.captured = set()
    del out
    assert fake.timeline == [("launch", 7)] and list(fake.memory) == [x.address]


def test_host_arrays_cannot_be_captured(fake):
    fake.captured = {7}
    with pytest.raises(emmy.EmmyError, match=r"graph is being captured\. Pass only GPU arrays"):
        make_scale()(*np.ones((2, 100), np.float32))
    assert fake.faults.pop()[0] == "spoilt capture"


def on_host_arrays(fake, a, b, c):
    make_matmul()(*np.ones((3, 64, 64), np.float16), **TILE)


def with_no_k(fake, a, b, c):
    make_matmul()(emmy.view(a)[:, :0], emmy.view(b)[:0], c, **TILE)


def with_a_workspace(fake, a, b, c):
    matmul, workspace = make_matmul(), emmy.empty((64, 64), like=a)
    matmul(a, b, workspace, **TILE)
    matmul(workspace, b, c, **TILE)


def with_tuning(fake, a, b, c):
    tune = emmy.autotune(warps=[1, 2], progress=False, key=lambda *_: fake.calls.total())  # never a known winner
    tune(make_scale())(*np.ones((2, 100), np.float32))


@pytest.mark.parametrize(
    ("work", "has_pools"),
    [(on_host_arrays, True), (with_no_k, True), *itertools.product([with_a_workspace, with_tuning], [True, False])],
)
def test_out_of_memory_at_each_request_leaks_nothing_and_the_next_call_works(fake, work, has_pools, monkeypatch):
    fake.gpus = [Gpu(has_pools=has_pools)]
    monkeypatch.setattr("emmy.runtime.tuning.copies._MOST_ROUNDS", 1)
    arrays = matrices(fake, stream=7)
    for granted in itertools.count():
        restart(fake)
        fake.requests_left, before = granted, set(fake.memory)
        try:
            work(fake, *arrays)
        except emmy.EmmyError as error:
            assert "out of memory" in error.message
        if fake.requests_left >= 0:
            break
        assert fake.leaks() == [] and sum(it.is_loaded for it in fake.modules) == len(driver.cards()[0].modules)
        launches = len(fake.launches)
        work(fake, *arrays)
        assert len(fake.launches) > launches
        assert set(fake.memory) - before <= {vars(driver.cards()[0]).get("spare_address")}
    assert granted >= 4


def test_a_kernel_that_failed_on_the_gpu_is_reported(fake):
    scale, x, host = make_scale(), emmy.view(fake.array((100,), np.float32)), np.ones(100, np.float32)
    scale(x, x)
    fake.on_launch = lambda launch: setattr(fake, "error", ILLEGAL_ADDRESS)
    for arguments in ((host, host), (x, x), (x[1:], x[1:]), (x.base, x.base)):
        with pytest.raises(emmy.EmmyError, match=r"ILLEGAL_ADDRESS\. A kernel has failed on the GPU") as caught:
            scale(*arguments)
        assert caught.value.location.file == __file__
    assert (host == 1).all() and list(fake.memory) == [x.address]


CARDS = [
    Gpu(),
    Gpu("NVIDIA A100", (8, 0), 108, 166_912),
    Gpu("Orin", (8, 7), 16, 166_912),
    Gpu("NVIDIA GeForce RTX 4090", (8, 9), 128, 101_376),
    Gpu("NVIDIA Thor", (11, 0), 20),
    Gpu("NVIDIA GeForce RTX 5090", (12, 0), 170, 101_376),
    Gpu("A card of the future", (15, 2), 400, 65_536),
    Gpu("NVIDIA H100 80GB HBM3", (9, 0), 16, 101_376),
]


def test_one_cache_folder_gives_each_card_code_that_it_can_run(fake, work):
    """The fake refuses another architecture's PTX, too much shared memory, and a feature that the card lacks."""
    for card in CARDS * 2:
        restart(fake)
        fake.gpus = [card]
        make_matmul()(*matrices(fake), **TILE)
    assert len(fake.launches) == 2 * len(CARDS) and work["schedule"] == len(CARDS)


def test_a_tile_for_an_h100_on_an_rtx_card(fake):
    fake.gpus = [CARDS[5]]
    with pytest.raises(emmy.EmmyError, match=r"need 131,\d+ bytes.*has 101,376"):
        make_matmul(stages=4)(*matrices(fake))
    with pytest.raises(emmy.EmmyError, match="needs wgmma, which this GPU"):
        make_matmul(target="sm_90a")(*matrices(fake))
    assert fake.launches == []


def test_the_library_tiles_for_the_card_that_holds_the_arrays(fake):
    fake.gpus = [Gpu(), CARDS[3]]
    q = fake.array((1, 8, 2048, 128), np.float16, ordinal=1)
    (compiled,) = emmy.compile(emmy.ops.attention, q, q, q)
    assert (emmy.target().name, compiled.target.name) == ("sm_90a", "sm_89")


def in_new_process(script, tmp_path, shim="fake_driver.SHIM", release=OLDEST_RELEASE):
    prelude = f"""
import os, pathlib, sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import fake_driver, numpy, emmy, runtime_kernels
fake = fake_driver.Library(pathlib.Path({str(tmp_path)!r}), "cc", {shim}, {release}).driver = fake_driver.Driver()
scale, x = runtime_kernels.make_scale(), numpy.ones(100, "float32")
def attempt(function):
    try:
        function()
    except emmy.EmmyError as error:
        print(error.message, flush=True)
    else:
        print(len(fake.launches), "launches", flush=True)
"""
    return subprocess.check_output([sys.executable, "-c", prelude + script], text=True, timeout=120).splitlines()


def test_a_fork_before_and_after_the_gpu_is_used(fake_library, tmp_path):
    script = """
def in_child():
    if os.fork() == 0:
        attempt(lambda: scale(x, x))
        os._exit(0)
    os.wait()
with emmy.options(device="cpu", target="sm_90a"):
    scale(x, x), scale.compile(x, x)
in_child(), attempt(lambda: scale(x, x)), in_child()
"""
    before, parent, after = in_new_process(script, tmp_path)
    assert before == parent == "1 launches" and "'spawn'" in after


def test_a_driver_from_before_cuda_12(fake_library, tmp_path):
    script = "fake.version = 11080; attempt(lambda: scale(x, x)), attempt(lambda: scale(fake.array((9,), 'f'), x))"
    host, gpu = in_new_process(script, tmp_path, shim="fake_driver.SHIM.replace('_v2', '')")
    assert host == "0 launches" and "older than 525 (CUDA 12.0)" in gpu


def test_a_function_that_the_driver_lacks(fake):
    driver.cards()
    with pytest.raises(emmy.EmmyError, match=r"lacks cuCtxSynchronize.*Update the driver"):
        driver.call("cuCtxSynchronize")
    with pytest.raises(emmy.EmmyError, match=r"lacks cuGreenCtxCreate.*Update the driver"):
        driver.c_function("cuGreenCtxCreate")


def test_the_fake_has_every_function_that_emmy_calls():
    """So any that the bindings ask for in a form that the oldest driver lacks fails in the test that reaches it."""
    source = "".join(path.read_text(encoding="utf-8") for path in Path(emmy.__file__).parent.rglob("*.py"))
    called = set(re.findall(r"\bcu[A-Z][a-z]\w+", source))
    assert "cuInit" in called and called - set(vars(Driver)) == {"cuGetProcAddress"}


@pytest.mark.parametrize("release", [OLDEST_RELEASE, 12070, 13000])
def test_tuning_on_an_old_driver_and_a_new_one(fake_library, tmp_path, release):
    """cuda-bindings 13 asks for the cuEventElapsedTime of CUDA 12.8, which came with driver 570."""
    script = f"""
fake.version = {release}
fake.on_launch = lambda launch: setattr(fake, "microseconds", fake.microseconds + 1000 / launch.block[0])
tuned = emmy.autotune(warps=[1, 2], progress=False, key=lambda *_: {release})(scale)
tuned(x, x.copy())
print(fake.launches[-1].block[0], fake.faults)
"""
    assert in_new_process(script, tmp_path, release=release) == ["64 []"]


def test_the_self_test_fails_a_card_that_computes_nothing(fake, monkeypatch):
    """The fake runs no kernel. It has no pools here, and holds the self-test's own calls to the driver's rules."""
    fake.gpus = [Gpu("NVIDIA GeForce RTX 4090", (8, 9), 128, 101_376, has_pools=False)]
    fake.on_launch = lambda launch: setattr(fake, "microseconds", fake.microseconds + 100)
    monkeypatch.setattr(speed, "SIZE", 200)
    monkeypatch.setattr(running, "_printed", list)
    for verdict in speed.time_products(None).values():
        assert not verdict.passed and verdict.remark.startswith("100 us")
    verdict = running.judge(Check("overflow", products.overflow, {"accumulate": "hybrid"}), "cuda", None)
    assert not verdict.passed and "8,192 of 8,192 elements differ" in verdict.remark


def test_the_self_tests_reference_has_the_schedules_rounding_and_the_cards_tensor_core(fake, monkeypatch):
    monkeypatch.setattr(running, "_printed", list)
    monkeypatch.setitem(running.TARGETS, "sm_89", running.TARGETS["sm_89"])
    targets = []
    running.judge(Check("", lambda arrays: targets.append(emmy.target()) or []), "cuda", "sm_89")
    assert (targets[1].has("tma"), targets[1].tensor_core) == (False, running.TARGETS["sm_90a"].tensor_core)
