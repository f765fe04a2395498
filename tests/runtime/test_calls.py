"""Arguments, signatures and errors, as a caller meets them."""

import gc
import subprocess
import sys
import threading
import traceback
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from runtime_kernels import make_matmul, make_scale

import emmy


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDLPack(OnlyDLPack):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def on_cpu():
    with emmy.options(device="cpu"):
        yield


@pytest.mark.parametrize("wrap", [np.asarray, emmy.view, OnlyDLPack], ids=["numpy", "view", "dlpack"])
def test_strided_arrays_and_the_bytes_around_them(device, wrap):
    x, buffer = np.arange(300, dtype=np.float32), np.full(700, -1, np.float16)
    expected = buffer.copy()
    expected[51:651:2] = 2 * x[::-1]
    make_scale()(wrap(x[::-1]), wrap(buffer[51:651:2]))
    np.testing.assert_array_equal(buffer, expected)


def test_in_place_after_apart(device):
    scale, x, out = make_scale(), np.arange(200, dtype=np.float32), np.zeros(200, np.float32)
    scale(x, out)
    scale(out, out)
    np.testing.assert_array_equal(out, 4 * x)


def test_a_load_sees_a_store_through_another_argument(device):
    @emmy.kernel
    def store_then_load(first, second, out):
        for span in emmy.grid(out.shape[0], tile=64):
            before = second[span]
            first[span] = before + 1
            out[span] = second[span]

    x, y, out = np.zeros((3, 64), np.int32)
    store_then_load(x, y, out)
    assert (out == 0).all()
    store_then_load(y, y, out)
    assert (out == 1).all()


def test_scalars_keep_their_values(device):
    scale, x, out = make_scale(), np.ones(3, np.float32), np.zeros(3, np.float32)
    for factor in (
        1,
        16,
        17,
        2**40,
        True,
        1.5,
        -3,
        np.float16(0.5),
        np.int8(-7),
        np.float64(0.25),
        ml_dtypes.bfloat16(3),
    ):
        scale(x, out, factor)
        assert (out == float(factor)).all()


def test_bf16_from_numpy_and_torch(device, torch):
    scale, x = make_scale(), np.arange(100).astype(ml_dtypes.bfloat16)
    for wrap in (lambda tensor: tensor, OnlyDLPack):
        out = torch.zeros(100, dtype=torch.bfloat16)
        scale(x, wrap(out))
        assert out.tolist() == list(range(0, 200, 2))


def test_a_producer_from_before_dlpack_1(on_cpu):
    out = np.zeros(4, np.int32)
    make_scale()(OldDLPack(np.arange(4, dtype=np.int32)), OldDLPack(out))
    assert out.tolist() == [0, 2, 4, 6]


def test_arguments_by_keyword_and_by_default(on_cpu):
    scale, x, out = make_scale(), np.ones(3, np.float32), np.zeros(3, np.float32)
    scale(out=out, factor=5, x=x)
    assert out[0] == 5
    scale.function.__defaults__ = (7,)
    scale(x, out)
    assert out[0] == 7


def test_any_number_of_arguments_and_none(on_cpu):
    @emmy.kernel
    def total(out, *terms):
        for span in emmy.grid(out.shape[0], tile=32):
            out[span] = sum(term[span] for term in terms if term is not None)

    out, one = np.zeros(5, np.int32), np.ones(5, np.int32)
    total(out, one, None, one)
    assert (out == 2).all()
    with pytest.raises(emmy.EmmyError, match=r"terms\[1\]"):
        total(out, one, [1])


def test_a_new_m_compiles_nothing(on_cpu, work):
    matmul, b = make_matmul(), np.ones((64, 32), np.float16)
    for m in (1, 7, 300, 0):
        c = np.zeros((m, 32), np.float32)
        matmul(np.ones((m, 64), np.float16), b, c)
        assert (c == 64).all()
    assert work == {"trace": 1, "schedule": 1}


def test_overlap_among_inputs_compiles_nothing(on_cpu, work):
    matmul, (a, b, c) = make_matmul(), np.ones((3, 16, 16), np.float16)
    matmul(a, b, c)
    matmul(a, a, c)
    assert work["schedule"] == 1


def test_a_static_length_is_part_of_the_signature(on_cpu, work):
    @emmy.kernel
    def row_sums(x, out):
        for rows in emmy.grid(x.shape[0], tile=4):
            out[rows] = x[rows, :].sum(1)

    for shape in ((5, 8), (9, 8), (5, 16), (3, 8)):
        out = np.zeros(shape[0], np.float32)
        row_sums(np.ones(shape, np.float32), out)
        assert (out == shape[1]).all()
    assert work["trace"] == 2


def test_a_check_runs_on_every_call(device):
    scale, x = make_scale(), np.ones(8, np.float32)
    scale(x, x.copy())
    out = np.zeros(9, np.float32)
    with pytest.raises(emmy.EmmyError, match=r"equally long \(here x.shape = \(8,\), out.shape = \(9,\)") as caught:
        scale(x, out)
    assert "emmy.check" in caught.value.location.source
    assert not out.any()


def read_only(array):
    array.flags.writeable = False
    return array


ZEROS = np.zeros(4, np.float32)


@pytest.mark.parametrize(
    "out, advice",
    [
        (read_only(ZEROS.copy()), "read-only"),
        (OnlyDLPack(read_only(ZEROS.copy())), "read-?only"),  # NumPy 2.0 refuses it in its own words
        (np.broadcast_to(ZEROS[:1], 4), "broadcast"),
        (ZEROS.astype(">f4"), "byte-swapped"),
        (ZEROS.astype(np.float64), "float64.*float32"),
        (OnlyDLPack(ZEROS.astype(np.float64)), "float64.*float32"),
        (np.zeros(17, np.uint8)[1:].view(np.float32), "not aligned"),
        (np.zeros(4, "f4,u1")["f0"], "not aligned"),
        (np.ma.array(ZEROS), "mask"),
        (type("Column", (np.ma.MaskedArray,), {})(ZEROS), "mask"),
        (type("Broken", (), {"__cuda_array_interface__": property(lambda _: 1 / 0)})(), "ZeroDivisionError"),
        ([0.0] * 4, "numpy.asarray"),
        (abs, "constant"),
        (1 << 63, "64 signed bits"),
    ],
)
def test_a_bad_argument_is_named(on_cpu, out, advice):
    with pytest.raises(emmy.EmmyError, match=f"'out'.*{advice}") as caught:
        make_scale()(np.ones(4, np.float32), out)
    assert caught.value.location.file == __file__
    assert not ZEROS.any()


def test_bad_tensors_are_named(on_cpu, torch):
    scale, out, freed = make_scale(), torch.zeros(4), torch.ones(8)[4:]
    freed.untyped_storage().resize_(0)
    for x, advice in [
        (torch.ones(4, requires_grad=True), "no_grad"),
        (emmy.view(torch.ones(4, requires_grad=True)), "no_grad"),
        (torch.ones(4, dtype=torch.complex64).conj().imag, "resolve_neg"),
        (torch.ones(4, dtype=torch.float64), "float64"),
        (torch.ones(4).to_sparse(), "to_dense"),
        (torch.ones(4, device="meta"), "meta"),
        (freed, "no memory"),
        (torch.nn.UninitializedParameter(), "no plain strided memory"),
    ]:
        with pytest.raises(emmy.EmmyError, match=f"'x'.*{advice}"):
            scale(x, out)
    assert not out.any()
    with torch.no_grad():
        scale(torch.nn.Parameter(torch.ones(4)), out)
    with torch.inference_mode():
        scale(out, inferred := torch.zeros(4))
    assert inferred.tolist() == [4] * 4


def test_autograd_notices_an_overwritten_tensor(on_cpu, torch):
    weight, saved = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (weight * saved).sum()
    make_scale()(torch.ones(4), saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "arguments, keywords, advice",
    [
        ((ZEROS,), {}, "missing a required argument: 'out'"),
        ((ZEROS, ZEROS, 1, 2), {}, "too many"),
        ((ZEROS, ZEROS), {"x": ZEROS}, "multiple values"),
        ((ZEROS, ZEROS), {"BM": 4}, "unexpected keyword argument 'BM'"),
    ],
)
def test_a_call_that_does_not_fit(on_cpu, arguments, keywords, advice):
    with pytest.raises(emmy.EmmyError, match=advice):
        make_scale()(*arguments, **keywords)


def test_the_cpu_refuses_what_the_gpu_would(on_cpu):
    a, c = np.ones((8, 8), np.float16), np.zeros((8, 8), np.float16)
    with pytest.raises(emmy.EmmyError):
        make_matmul()(a, a, c, BM=1024, BN=1024, BK=256)
    assert not c.any()


def test_tracebacks_hide_the_compiler(on_cpu, monkeypatch):
    @emmy.kernel
    def wrong(x):
        x[0, 0]

    def files():
        with pytest.raises(emmy.EmmyError) as caught:
            wrong(ZEROS)
        return [frame.filename for frame in traceback.extract_tb(caught.value.__traceback__)]

    assert files() == [__file__, __file__]
    monkeypatch.setenv("EMMY_TRACEBACK", "full")
    assert any(Path(file).parent.name == "lang" for file in files())


def test_threads_share_a_kernel(device):
    scale, options, results = make_scale(), emmy.current_options(), {}

    def run(factor):
        with emmy.options(device=device, target=options.target.name):
            scale(np.ones(100 + factor, np.float32), out := np.zeros(100 + factor, np.float32), factor)
        results[factor] = set(out.tolist())

    threads = [threading.Thread(target=run, args=(factor,)) for factor in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {factor: {factor} for factor in range(4)}


def test_empty_is_of_its_models_kind(torch):
    array = emmy.empty((2, 3), emmy.bf16, like=emmy.view(ZEROS)[::2])
    assert (type(array), array.shape, array.dtype) == (np.ndarray, (2, 3), ml_dtypes.bfloat16)
    tensor = emmy.empty(5, np.int32, like=torch.zeros(1))
    assert (type(tensor), tensor.shape, tensor.dtype) == (torch.Tensor, (5,), torch.int32)
    assert emmy.empty((), like=OnlyDLPack(ZEROS)).dtype == np.float32
    for shape, dtype in (((-1,), emmy.f32), ((1.5,), emmy.f32), ((1,), np.float64), ((1,), "nonsense")):
        with pytest.raises(emmy.EmmyError):
            emmy.empty(shape, dtype, like=ZEROS)


def test_importing_and_defining_load_nothing_heavy():
    script = """
import sys, emmy
emmy.kernel(lambda x: None)
assert not {"llvmlite", "cuda", "torch", "cupy", "emmy.ops", "emmy.passes"} & set(sys.modules)
assert emmy.ops.matmul and emmy.numerics.error_bound and emmy.testing and "ops" in dir(emmy)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_kernel_inside_a_kernel(on_cpu):
    scale, out = make_scale(), np.zeros(4, np.float32)
    with pytest.raises(emmy.EmmyError, match=r"call its `\.function`"):
        emmy.kernel(lambda x, out: scale(x, out))(ZEROS + 1, out)
    emmy.kernel(lambda x, out: scale.function(x, out, 3))(ZEROS + 1, out)
    assert (out == 3).all()


def test_a_call_keeps_no_array_alive(on_cpu):
    x = np.ones(4, np.float32)
    alive = weakref.ref(x)
    gc.disable()
    try:
        make_scale()(x, x)
        del x
        assert alive() is None
    finally:
        gc.enable()
