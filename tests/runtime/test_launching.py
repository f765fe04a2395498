"""What reaches the driver. The launch descriptions are written by hand, so that every byte is known."""

import ctypes
import gc
import re
import struct
import threading
import weakref

import numpy as np
import pytest
from fake_driver import Gpu
from runtime_kernels import make_matmul, make_scale

import emmy
from emmy import passes
from emmy.ir.launch import Launch, Parameter, TensorMap
from emmy.runtime.jit import programs


def dim(argument, axis):
    return [["dim", "i64", argument, axis]]


def scale_launch(scalar="i64", **changes):
    parameters = [Parameter("pointer", 0, "i64"), Parameter("length", 0, "i32", 0), Parameter("stride", 0, "i32", 0)]
    parameters += [Parameter("scalar", 2, scalar), Parameter("pointer", 1, "i64"), Parameter("stride", 1, "i64", 0)]
    return Launch("entry", parameters, 128, 0, [dim(0, 0)], [128], **changes)


def matmul_launch(**changes):
    a = Parameter("tensor_map", 0, "i64", tensor_map=TensorMap([1, 0], [dim(0, 1), dim(0, 0)], [64, 128], 128))
    return Launch(
        "entry", [a, Parameter("pointer", 2, "i64")], 384, 200_000, [dim(2, 0), dim(2, 1)], [128] * 2, **changes
    )


@pytest.fixture
def compiles_to(monkeypatch, fake, tmp_path):
    """Stands in for the backend. Returns the list of the programs that it was asked for."""
    monkeypatch.setenv("EMMY_CACHE_DIR", str(tmp_path))
    programs._binaries.clear()
    built = []

    def install(launch, version="8.0"):
        def declare(parameter):
            bits = 8 if parameter.dtype == "bool" else int(parameter.dtype.lstrip("biuf"))
            return ".param .align 64 .b8 map[128]" if parameter.tensor_map else f".param .b{bits} p"

        def build(variant):
            built.append(variant.traced)
            ptx = f".version {version}\n.entry entry({', '.join(map(declare, launch.parameters))})"
            return programs.Binary(ptx, launch, [])

        monkeypatch.setattr(programs.Variant, "build", build)
        return built

    yield install
    programs._binaries.clear()


def vector(fake, length=1000, **where):
    return emmy.view(fake.array((length,), np.float32, **where))


def matrices(fake, m, n, k, **where):
    return [emmy.view(fake.array(shape, np.float16, **where)) for shape in ((m, k), (k, n), (m, n))]


def test_parameter_bytes_on_cold_warm_and_moved_calls(fake, compiles_to, work):
    built, scale = compiles_to(scale_launch()), make_scale()
    x, out, other = (vector(fake, 3000)[::-3] for _ in range(3))
    for source, factor in ((x, 5), (x, 5), (other, 5), (x, -(2**40))):
        scale(source, out, factor)
        launch = fake.launches[-1]
        assert launch.numbers == [source.address, 1000, -3, factor, out.address, -3]
        assert (launch.grid, launch.block, launch.stream, launch.dependent) == ((8, 1, 1), (128, 1, 1), 0, False)
    assert (len(fake.launches), len(built), len(fake.modules), work["trace"]) == (4, 1, 1, 1)


@pytest.mark.parametrize(
    "dtype, values, bits",
    [
        ("f32", [0.0, -0.0, 1.5, 1e300], [0, -(1 << 31), 0x3FC00000, 0x7F800000]),
        ("f16", [np.float16(1), np.float16(-2)], [0x3C00, 0xC000 - (1 << 16)]),
        ("bool", [True, False], [1, 0]),
        ("i8", [np.int8(-3), np.int8(4)], [-3, 4]),
    ],
)
def test_scalar_bits(fake, compiles_to, dtype, values, bits):
    compiles_to(scale_launch(dtype))
    scale, x, out = make_scale(), vector(fake), vector(fake)
    for value in values * 2:
        scale(x, out, value)
    assert [launch.numbers[3] for launch in fake.launches] == bits * 2


def test_a_warm_call_still_sees_alignment_overlap_and_options(fake, compiles_to):
    built, scale = compiles_to(scale_launch()), make_scale()
    x, out = vector(fake), vector(fake)
    for _ in range(2):
        scale(x[:100], out[:100])
        scale(x[1:101], out[:100])
        scale(x[:100], x[96:196])
        with emmy.options(warps=8):
            scale(x[:100], out[:100])
    seen = [(program.parameters[0].type.alignment, program.parameters[1].type.alias_group) for program in built]
    assert seen == [(16, 1), (4, 1), (16, 0), (16, 1)]
    assert [launch.ptx is fake.modules[n % 4].ptx for n, launch in enumerate(fake.launches)] == [True] * 8


def test_a_warm_call_still_sees_a_changed_closure(fake, compiles_to):
    built, box = compiles_to(scale_launch()), [2]

    @emmy.kernel
    def shift(x, out, unused):
        for span in emmy.grid(x.shape[0], tile=128):
            out[span] = x[span] + box[0]

    x, out = vector(fake), vector(fake)
    for box[0] in (2, 2, 3, 3, 2):
        shift(x, out, 0)
    assert len(built) == 2
    assert [launch.ptx is fake.modules[0].ptx for launch in fake.launches] == [True, True, False, False, True]


def test_a_warm_call_sees_a_new_or_edited_pass(fake, compiles_to, monkeypatch):
    built, box = compiles_to(scale_launch()), ["one"]
    scale, x = make_scale(), vector(fake)

    def module_after_two_calls():
        for _ in range(2):
            scale(x, x)
        return [module.ptx is fake.launches[-1].ptx for module in fake.modules].index(True)

    seen = [module_after_two_calls()]
    with monkeypatch.context() as patch:
        patch.setitem(passes.TILE_PASSES, "mine", lambda program, context: context.note(None, box[0]))
        seen.append(module_after_two_calls())
        box[0] = "two"
        seen.append(module_after_two_calls())
    assert [*seen, module_after_two_calls()] == [0, 1, 2, 0] and len(built) == 3


def test_scalars_steer_checks_and_grids_on_warm_calls(fake, compiles_to):
    compiles_to(Launch("entry", [Parameter("pointer", 0, "i64")], 32, 0, [[["scalar", "i64", 1]]], [32]))

    @emmy.kernel
    def clear(out, count):
        emmy.check(count <= out.shape[0], "count is too large")
        for span in emmy.grid(count, tile=32):
            out[span] = emmy.zeros((32,), emmy.f32)

    out = vector(fake)
    for count in (64, 1000, 0, 64):
        clear(out, count)
    with pytest.raises(emmy.EmmyError, match="count is too large"):
        clear(out, 1001)
    assert [launch.grid[0] for launch in fake.launches] == [2, 32, 2]


def test_a_grid_past_the_limit_is_refused_even_when_warm(fake, compiles_to):
    compiles_to(Launch("entry", [Parameter("pointer", 0, "i64")], 32, 0, [[["scalar", "i64", 1]]], [2]))

    @emmy.kernel
    def clear(out, count):
        for span in emmy.grid(count, tile=2):
            out[span] = emmy.zeros((2,), emmy.f32)

    out = vector(fake)
    clear(out, 2**46)
    with pytest.raises(emmy.EmmyError, match=r"limit of 2\*\*45 tiles"):
        clear(out, 2**46 + 1)
    assert [launch.grid for launch in fake.launches] == [(2**30, 2**15, 1)]


def test_an_empty_grid_launches_and_compiles_nothing(fake, compiles_to):
    built = compiles_to(scale_launch())
    make_scale()(vector(fake)[:0], vector(fake)[:0])
    assert (built, fake.launches) == ([], [])


def test_tensor_maps_follow_the_array_at_one_address(fake, compiles_to):
    compiles_to(matmul_launch(dependent=True))
    matmul, address = make_matmul(), fake.array((1 << 16,), np.float16).address
    for m, k in ((100, 64), (50, 128), (100, 64), (1, 72)):
        _, b, c = matrices(fake, m, 64, k)
        matmul(fake.array((m, k), np.float16, at=address), b, c)
        (found,) = fake.launches[-1].maps
        assert (found.address, found.lengths, found.promotion) == (address, [k, m], 3)
        assert found.pitches == [2 * k]
        assert found.reads_ahead and fake.launches[-1].dependent
    assert len(fake.maps) == 3


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.uint64])
def test_a_map_has_the_width_of_its_integers(fake, dtype):
    @emmy.kernel
    def copy(x, out):
        for rows, cols in emmy.grid(x.shape, tile=(16, 16)):
            out[rows, cols] = emmy.tma_load(x, rows, cols)

    copy(fake.array((32, 48), dtype), fake.array((32, 48), dtype))
    assert fake.launches[-1].maps[0].reach == 32 * 48 * np.dtype(dtype).itemsize


def test_the_map_of_an_empty_array_is_legal(fake, compiles_to):
    compiles_to(matmul_launch())
    a, b, c = matrices(fake, 8, 8, 8)
    make_matmul()(emmy.View(0, (8, 0), (0, 0), a.dtype, a.device, None, a.library), b[:0], c)
    assert fake.launches[0].maps[0].lengths == [1, 1]


def test_small_maps_are_repaired_on_blackwell(fake, compiles_to):
    fake.gpus = [Gpu("NVIDIA B200", (10, 0))]
    compiles_to(matmul_launch())
    for m in (1023, 1024):
        make_matmul()(*matrices(fake, m, 64, 64))
    assert [launch.maps[0].reads_ahead for launch in fake.launches] == [False, True]


@pytest.mark.parametrize("cluster, blocks", [(1, 264), (2, 128)])
def test_a_persistent_grid_fills_the_card(fake, compiles_to, cluster, blocks):
    fake.blocks_per_sm = 2
    compiles_to(matmul_launch(persistent=True, cluster=cluster))
    make_matmul()(*matrices(fake, 2560, 2560, 8))
    assert fake.launches[0].grid == (blocks, 1, 1)


@pytest.mark.parametrize(
    "fault, advice",
    [
        ({"version": 12040}, r"PTX 8\.7, which needs NVIDIA driver 570 \(CUDA 12\.8\).*CUDA 12\.4"),
        ({"registers": 154}, "154 registers.*168"),
        ({"blocks_per_sm": 0}, "no room"),
        ({"assembler_error": b"line 7: no such thing"}, "INVALID_PTX. line 7: no such thing$"),
    ],
)
def test_a_kernel_that_cannot_load(fake, compiles_to, fault, advice):
    vars(fake).update(fault)
    compiles_to(matmul_launch(registers=168), version="8.7")
    with pytest.raises(emmy.EmmyError) as caught:
        make_matmul()(*matrices(fake, 8, 8, 8))
    assert re.search(advice, caught.value.message)
    assert (fake.launches, fake.thread.contexts, fake.thread.capture_mode) == ([], [], 0)


def test_a_first_call_under_capture(fake, compiles_to):
    compiles_to(matmul_launch())
    arrays = matrices(fake, 8, 8, 8, stream=77)
    fake.captured = {77}
    make_matmul()(*arrays)
    assert (fake.timeline, fake.thread.capture_mode) == ([("launch", 77)], 0)


def test_arrays_on_two_streams_are_ordered_both_ways(fake, compiles_to):
    compiles_to(scale_launch())
    scale, x, out = make_scale(), vector(fake, stream=7), vector(fake, stream=9)
    scale(x, out)
    scale(x, out)
    assert fake.timeline == [("record", 9), ("wait", 7), ("launch", 7), ("record", 7), ("wait", 9)] * 2


@pytest.mark.parametrize("contexts", [[], [1], [2]])
def test_each_card_runs_its_own_arrays(fake, compiles_to, contexts):
    fake.gpus = [Gpu(), Gpu("NVIDIA GeForce RTX 4090", (8, 9))]
    fake.thread.contexts = list(contexts)
    compiles_to(scale_launch())
    scale, pairs = make_scale(), [[vector(fake, ordinal=ordinal) for _ in range(2)] for ordinal in (0, 1)]
    for pair in pairs * 2:
        scale(*pair)
    assert ([launch.ordinal for launch in fake.launches], len(fake.modules)) == ([0, 1, 0, 1], 2)
    assert fake.thread.contexts == contexts
    assert emmy.target().name == ("sm_89" if contexts == [2] else "sm_90a")
    assert [emmy.target(like=pair[0]).name for pair in pairs] == ["sm_90a", "sm_89"]
    with pytest.raises(emmy.EmmyError, match="'x' is on cuda:0, and argument 'out' on cuda:1"):
        scale(pairs[0][0], pairs[1][1])
    fake.thread.contexts.clear()


def test_threads_with_no_context_get_their_own_parameters(fake, compiles_to):
    compiles_to(scale_launch())
    scale, x, outs = make_scale(), vector(fake), [vector(fake) for _ in range(4)]
    threads = [
        threading.Thread(target=lambda n=n: [scale(x, outs[n], n + 4 * step) for step in range(50)]) for n in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(launch.numbers[3:5] for launch in fake.launches) == [[n, outs[n % 4].address] for n in range(200)]


def test_gpu_arrays_never_run_on_the_host(fake, compiles_to, monkeypatch):
    compiles_to(scale_launch())
    scale, x, out = make_scale(), vector(fake), vector(fake)
    scale(x, out)
    with pytest.raises(emmy.EmmyError, match="'x' is on cuda:0, and argument 'out' on cpu"):
        scale(x, np.zeros(1000, np.float32))
    monkeypatch.setenv("EMMY_DEVICE", "cpu")
    with pytest.raises(emmy.EmmyError, match="'x' is on cuda:0, but the device option is 'cpu'"):
        scale(x, out)


def test_a_warm_kernel_still_refuses_bad_tensors(fake, compiles_to, monkeypatch):
    """Most lie at the good tensor's address, with its shape and strides. The host's memory stands for the GPU's."""
    torch = pytest.importorskip("torch")
    compiles_to(scale_launch())
    scale, x, memory = make_scale(), torch.ones(8), torch.zeros(9)
    monkeypatch.setattr(emmy.view(x).library, "device_name", lambda device: str(device).replace("cpu", "cuda:0"))
    monkeypatch.setattr(emmy.view(x).library, "stream", lambda ordinal: 0)  # a CUDA build would ask the fake
    out, freed = memory[:8], torch.zeros(8)
    freed.untyped_storage().resize_(0)
    read_only = emmy.view(out)
    read_only.writable = False
    for wrong, advice in [
        (out.detach().requires_grad_(), "gradient"),
        (emmy.view(out.detach().requires_grad_()), "gradient"),
        (out._neg_view(), "resolve_neg"),
        (out[:1].expand(8), "broadcast"),
        (read_only, "read-only"),
        (torch.frombuffer(memory.numpy(), dtype=torch.float32, count=8, offset=2), "not aligned"),
        (out.double(), "float64"),
        (out.to_sparse(), "to_dense"),
        (out.to("meta"), "one device"),
        (out.numpy(), "one device"),
        (freed, "no memory"),
        (out.tolist(), "numpy.asarray"),
    ]:
        for good in (out, out, emmy.view(out), emmy.view(out)):
            scale(x, good)
        with pytest.raises(emmy.EmmyError, match=f"'out'.*{advice}"):
            scale(x, wrong)
    assert len(fake.launches) == 4 * 12


def test_host_arrays_keep_their_layout_and_their_surroundings(fake, compiles_to):
    compiles_to(scale_launch())
    buffer = np.arange(100, dtype=np.float32)
    x, out, expected = buffer[5:15], buffer[40:10:-3], buffer.copy()
    expected[40:10:-3], expected[39] = 2 * x, -1

    def run(launch):
        source, length, step, factor, destination, out_step = launch.numbers
        assert (source % 16, destination - source) == (x.ctypes.data % 16, 4 * 35)
        for index, value in enumerate(struct.unpack(f"{length * step}f", ctypes.string_at(source, 4 * length * step))):
            ctypes.c_float.from_address(destination + 4 * out_step * index).value = factor * value
        buffer[39] = -1  # as another thread might, between two of the output's elements

    fake.on_launch = run
    make_scale()(x, out)
    np.testing.assert_array_equal(buffer, expected)
    assert fake.memory == {}


def test_empty_for_a_foreign_array_is_freed_and_exported(fake, compiles_to):
    compiles_to(scale_launch())
    scale, x = make_scale(), vector(fake)
    out = emmy.empty((1000,), like=x)
    for _ in range(2):
        scale(x, out)
    assert out.__cuda_array_interface__["data"] == (fake.launches[-1].numbers[4], False)
    exporter = type("Exporter", (), {"__dlpack__": out.__dlpack__, "__dlpack_device__": out.__dlpack_device__})
    again = emmy.view(exporter())
    assert (again.address, again.shape, again.dtype, again.device) == (out.address, (1000,), emmy.f32, "cuda:0")
    del out, exporter, again
    gc.collect()
    assert list(fake.memory) == [x.address]


def test_the_caches_are_bounded_and_hold_no_array(fake, compiles_to):
    compiles_to(scale_launch())
    scale, x = make_scale(), vector(fake)
    out = type("Array", (), vars(fake.array((1000,), np.float32)))()
    scale(x, out)
    hits = scale._guarded[1].hits
    hits.limit = 16
    for factor in range(100):
        scale(x, out, factor)
    assert 0 < len(hits) <= 16
    alive = weakref.ref(out)
    del out
    assert alive() is None
