"""Warm calls of the library on PyTorch's tensors. The fake driver's memory stands for the GPU's."""

import ctypes
import inspect
import pickle
import threading
from types import SimpleNamespace

import pytest

import emmy
from emmy import ops
from emmy.ops import products
from emmy.ops.flash import operator
from emmy.ops.weights import flatten
from emmy.runtime.jit import confirming

torch = pytest.importorskip("torch")
WARM = 6  # calls
GAIN = 2.0


@pytest.fixture
def gpu(fake, monkeypatch, tmp_path):
    """`ran` counts the operators' Python, and `quick` the allocations that skip the dispatcher."""
    state = SimpleNamespace(stream=0, ordinal=0, ran=0, quick=0)

    def tensor(*shape, dtype=torch.float16):
        like = torch.empty(shape, dtype=dtype)
        memory = (ctypes.c_char * like.nbytes).from_address(fake.allocate(like.nbytes, 0))
        return torch.frombuffer(memory, dtype=dtype).view(shape).detach()

    def quick_empty(shape, strides, dtype):
        state.quick += 1
        return tensor(*shape, dtype=dtype).as_strided(shape, strides)

    def counted(*arguments, output=products.output, **keywords):
        state.ran += 1
        return output(*arguments, **keywords)

    state.tensor, library = tensor, emmy.view(torch.ones(1)).library
    for name, value in {
        "device_name": lambda device: str(device).replace("cpu", "cuda:0"),
        "stream": lambda ordinal: state.stream,
        "empty": lambda shape, dtype, device: tensor(*shape, dtype=library.native[dtype]),
        "quick_empty": quick_empty,
        "current_ordinal": lambda: state.ordinal,
    }.items():
        monkeypatch.setattr(library, name, value)
    for module in (products, operator):
        monkeypatch.setattr(module, "output", counted)
    # The library's kernels outlive this driver. Options of its own keep each test from the launches of another.
    state.options = emmy.options(cache_dir=tmp_path)
    with state.options:
        yield state


def launched(fake, function, *arguments, **keywords):
    """The launches, with a name for each new allocation of the results, and the results' layouts."""
    start, known = len(fake.launches), set(fake.memory)
    results = function(*arguments, **keywords)
    results = results if isinstance(results, tuple) else (results,)
    fresh = [(address, fake.memory[address].end) for address in set(fake.memory) - known]
    names = {one.data_ptr(): f"result {number}" for number, one in enumerate(results)}

    def plain(number):
        return names.get(number, "temporary" if any(low <= number < high for low, high in fresh) else number)

    launches = [
        (one.ptx, one.grid, one.stream, [*map(plain, [*one.numbers, *(found.address for found in one.maps)])])
        for one in fake.launches[start:]
    ]
    return launches, [(one.shape, one.stride(), one.dtype) for one in results]


CALLS = {
    "bias": lambda new: (ops.linear, (new(2, 32, 64), torch.nn.Parameter(new(64, 64))), {"bias": new(64)}),
    "out": lambda new: (ops.matmul, (new(64, 64), new(64, 64)), {"out": new(64, 64)}),
    "split-K": lambda new: (ops.linear, (new(16, 32768), new(64, 32768)), {"out_dtype": torch.float32}),
    "decode": lambda new: (ops.attention, (new(1, 2, 1, 64), *[new(1, 2, 2048, 64)] * 2), {"return_lse": True}),
}


@pytest.mark.parametrize("case", CALLS)
@torch.no_grad()
def test_a_warm_call_launches_what_its_python_would(fake, gpu, case):
    for turn in range(WARM + 2):
        function, arguments, keywords = CALLS[case](gpu.tensor)
        gpu.stream, before = turn, gpu.ran
        ours = launched(fake, function, *arguments, **keywords)
        assert gpu.ran == before or turn < WARM
        assert ours == launched(fake, function.__wrapped__, *arguments, **keywords)
        assert ours[0][0][2] == turn


def test_a_quantised_weight_is_replayed_at_new_addresses(fake, gpu, monkeypatch):
    monkeypatch.setattr(confirming, "_fault", lambda *_: None)  # the fake card runs no kernel
    for turn in range(WARM + 1):
        codes, scales = gpu.tensor(64, 128, dtype=torch.int8), gpu.tensor(64, 1, dtype=torch.float32)
        weight = ops.QuantizedWeight("int8", codes, scales, (1, 128), quantize_inputs=True)
        x, before = gpu.tensor(16, 128), gpu.ran
        ours = launched(fake, ops.linear, x, weight)
        assert gpu.ran == before or turn < WARM
    assert len(ours[0]) == 2
    assert ours == launched(fake, products.quantized_linear.__wrapped__, x, None, None, None, None, *flatten(weight))


def test_out_is_returned_and_marked_as_written(gpu):
    a, b, out = (gpu.tensor(64, 64) for _ in range(3))
    for given in (out, emmy.view(out)):
        for _ in range(WARM):
            before = out._version
            assert ops.matmul(a, b, out=given) is given and out._version > before
    assert gpu.ran < 2 * WARM - 2


def test_only_the_current_card_allocates_quickly(gpu):
    a, b = gpu.tensor(64, 64), gpu.tensor(64, 64)
    for _ in range(WARM):
        ops.matmul(a, b)
    ran, quick, gpu.ordinal = gpu.ran, gpu.quick, 1
    ops.matmul(a, b)
    assert quick > 0 and (gpu.ran, gpu.quick) == (ran, quick)


def test_a_warm_operator_still_refuses_bad_tensors(fake, gpu):
    x, weight, bias, out = gpu.tensor(64, 64), gpu.tensor(64, 64), gpu.tensor(64), gpu.tensor(64, 64)
    freed = torch.zeros(72, dtype=torch.float16)
    freed_part = freed[8:]
    freed.untyped_storage().resize_(0)
    for _ in range(WARM):
        ops.linear(x, weight, bias, out=out)
    count = len(fake.launches)
    with torch.autograd.forward_ad.dual_level():
        for wrong, advice in [
            (bias.detach().requires_grad_(), "gradient"),
            (torch.autograd.forward_ad.make_dual(bias, bias), "tangent"),
            (bias._neg_view(), "resolve_neg"),
            (out[0], "overlaps `out`"),
            (freed_part, "no memory"),
            (bias.to_sparse(), "to_dense"),
            (bias.to("meta"), "one device"),
        ]:
            for _ in range(WARM):
                with pytest.raises(emmy.EmmyError, match=f"`bias`.*{advice}") as caught:
                    ops.linear(x, weight, wrong, out=out)
                assert caught.value.location.file == __file__
    assert len(fake.launches) == count


def test_elements_that_meet_are_told_from_spans_that_do(gpu):
    x, weight, memory = gpu.tensor(64, 64), gpu.tensor(64, 64), gpu.tensor(64, 128)
    for _ in range(WARM):
        ops.linear(x, weight, memory[0, 64:], out=memory[:, :64])
    assert gpu.ran < WARM
    with pytest.raises(emmy.EmmyError, match="overlaps `out`"):
        ops.linear(x, weight, memory[1, :64], out=memory[:, :64])


def test_an_output_over_an_operand_takes_its_detour(fake, gpu):
    a, b, out = (gpu.tensor(64, 64) for _ in range(3))
    for target, kernels in [(out, 1)] * WARM + [(a.view(64, 64), 2), (a, 2), (out, 1)] * WARM:
        assert len(launched(fake, ops.matmul, a, b, out=target)[0]) == kernels


def test_an_epilogues_globals_are_still_watched(fake, gpu, monkeypatch):
    def epilogue(acc):
        return acc * GAIN

    a, b = gpu.tensor(64, 64), gpu.tensor(64, 64)
    for _ in range(WARM):
        ops.matmul(a, b, epilogue=epilogue)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    ops.matmul(a, b, epilogue=epilogue)
    assert fake.launches[-1].ptx != fake.launches[-2].ptx


def test_another_thread_replays(fake, gpu):
    a, b = gpu.tensor(64, 64), gpu.tensor(64, 64)
    for _ in range(WARM):
        ops.matmul(a, b)
    ran, thread = gpu.ran, threading.Thread(target=gpu.options(ops.matmul), args=(a, b))
    thread.start()
    thread.join()
    assert (gpu.ran, len(fake.launches)) == (ran, WARM + 1)


def test_an_operator_is_still_a_plain_function():
    assert inspect.isfunction(ops.linear) and pickle.loads(pickle.dumps(ops.linear)) is ops.linear
