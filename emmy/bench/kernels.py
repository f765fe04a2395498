"""Time hand-written kernels, other layouts, memory-bound kernels, a call's overhead and a cold compile."""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import emmy
from emmy import Array, testing
from emmy.bench import harness
from emmy.bench.report import Row
from emmy.bench.workloads import HIDDEN
from emmy.errors import EmmyError

SQUARE = 4096
TOKENS = 8192
BURST = 200  # calls
PEER, EMMY = "the peer", "Emmy"


@emmy.kernel
def matmul(a: Array, b: Array, c: Array, *, BM: int = 128, BN: int = 128, BK: int = 64) -> None:
    for rows, cols in emmy.grid(c.shape, tile=(BM, BN)):
        acc = emmy.zeros((BM, BN), emmy.f32)
        for ks in emmy.tiles(a.shape[1], BK):
            acc += a[rows, ks] @ b[ks, cols]
        c[rows, cols] = acc.to(c.dtype)


@emmy.kernel
def gelu(x: Array, y: Array) -> None:
    for rows, cols in emmy.grid(x.shape, tile=(16, 256)):
        v = x[rows, cols].to(emmy.f32)
        y[rows, cols] = (0.5 * v * (1 + emmy.tanh(0.7978845608 * (v + 0.044715 * v * v * v)))).to(y.dtype)


@emmy.kernel
def scale_and_shift(x: Array, y: Array) -> None:
    for rows, cols in emmy.grid(x.shape, tile=(16, 256)):
        y[rows, cols] = (2 * x[rows, cols].to(emmy.f32) + 1).to(y.dtype)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", metavar="WORD", help="the rows whose names hold one of these words")
    harness.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    cases = {
        name: functools.partial(measure, name)
        for name in MEASUREMENTS
        if not args.only or any(word in name for word in args.only)
    }
    if not cases:
        raise EmmyError(f"--only matches none of the rows: {'; '.join(MEASUREMENTS)}.")
    with tempfile.TemporaryDirectory() as folder:
        no_caches = {"EMMY_CACHE_DIR": f"{folder}/emmy", "TRITON_CACHE_DIR": f"{folder}/triton"}
        no_caches["CUDA_CACHE_DISABLE"] = "1"  # the driver keeps what it assembles from PTX
        return harness.exit_status(harness.run_cases("kernels", cases, [PEER, EMMY], args, {}, no_caches))


def measure(case: str) -> Row:
    return MEASUREMENTS[case](case)


def square_product(case: str, *, function: Callable[..., Any], layout: str, dtype: str = "f16") -> Row:
    """`layout` has a letter for each operand: N where it is row-major, and T where it is the transpose of that."""
    torch = testing.torch_on_gpu()
    a, b = (harness.normal(SQUARE, SQUARE, dtype=dtype, seed=seed) for seed in (0, 1))
    a = a.T if layout[0] == "T" else a
    inputs = [copy.T if layout[1] == "T" else copy for copy in testing.cold_copies(b)]
    out, exact = a.new_empty((SQUARE, SQUARE)), harness.exact_product(a, inputs[0])

    def check(_: str, contender: Callable[[Any], Any]) -> float:
        return harness.checked_error(lambda: contender(inputs[0]), out, exact, harness.TOLERANCES[dtype])

    contenders = {PEER: lambda b: torch.mm(a, b, out=out), EMMY: lambda b: function(a, b, out=out)}
    return harness.check_and_time(case, contenders, inputs, check)


def _plain(a: Any, b: Any, out: Any, tile: tuple[int, int, int] = (128, 256, 64)) -> Any:
    matmul(a, b, out, BM=tile[0], BN=tile[1], BK=tile[2])
    return out


def element_wise(case: str, *, kernel: Callable[[Any, Any], None], formula: Callable[[Any], Any]) -> Row:
    def apply(x: Any, out: Any) -> Any:
        kernel(x, out)
        return out

    return _against_a_copy(case, apply, formula)


def rms_norm(case: str) -> Row:
    weight = harness.normal(HIDDEN, seed=1)
    return _against_a_copy(
        case,
        lambda x, out: emmy.ops.rms_norm(x, weight, out=out),
        lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight.double(),
    )


def _exact_gelu(x: Any) -> Any:
    return testing.torch_on_gpu().nn.functional.gelu(x, approximate="tanh")


def _against_a_copy(case: str, function: Callable[[Any, Any], Any], formula: Callable[[Any], Any]) -> Row:
    inputs = [(x, x.new_empty(x.shape)) for x in testing.cold_copies(harness.normal(TOKENS, HIDDEN))]
    x, out = inputs[0]

    def check(name: str, contender: Callable[[Any], Any]) -> float:
        exact = x if name == PEER else formula(x.double())
        return harness.checked_error(lambda: contender(inputs[0]), out, exact, harness.TOLERANCES["f16"])

    contenders = {PEER: lambda pair: pair[1].copy_(pair[0]), EMMY: lambda pair: function(*pair)}
    return harness.check_and_time(case, contenders, inputs, check)


def host_time(case: str, *, library: bool) -> Row:
    """The arrays are small and the bursts short, so the host never waits for room in the GPU's queue."""
    torch = testing.torch_on_gpu()
    a, b, out = (harness.normal(128, 128, seed=seed) for seed in range(3))
    ours = functools.partial(emmy.ops.matmul, a, b, out=out) if library else functools.partial(matmul, a, b, out)
    contenders = {PEER: functools.partial(torch.mm, a, b, out=out), EMMY: ours}
    row = Row(case)
    for name, call in contenders.items():
        _, row.errors[name] = _checked_wall_time(call, out, harness.exact_product(a, b))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in testing.taking_turns(list(contenders), rounds=15):
        call = contenders[name]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(BURST):
            call()
        samples[name].append(1e6 * (time.perf_counter() - start) / BURST)
    row.microseconds = {name: statistics.median(times) for name, times in samples.items()}
    return row


def cold_compile(case: str) -> Row:
    """From the call to the result, for tiles that no other row uses. The first tile only starts each compiler."""
    from emmy.bench import triton_gemm

    x, weight, out = (harness.normal(512, 512, seed=seed) for seed in range(3))
    exact = harness.exact_product(x, weight.T)
    row, samples = Row(case), {PEER: list[float](), EMMY: list[float]()}
    for tile, warps in (((64, 64, 64), 4), ((256, 128, 64), 8), ((128, 128, 32), 4), ((64, 256, 64), 4)):
        calls = {
            PEER: functools.partial(triton_gemm.linear, triton_gemm.Config(*tile, warps, stages=3), x, out, weight),
            EMMY: functools.partial(_plain, x, weight.T, out, tile),
        }
        for name, call in calls.items():
            microseconds, row.errors[name] = _checked_wall_time(call, out, exact)
            samples[name].append(microseconds)
    row.microseconds = {name: statistics.median(times[1:]) for name, times in samples.items()}
    return row


def _checked_wall_time(call: Callable[[], object], out: Any, exact: Any) -> tuple[float, float]:
    """One call's time in microseconds until `out` is ready, and the error of `out`."""
    synchronize = testing.torch_on_gpu().cuda.synchronize
    out.fill_(float("nan"))
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    elapsed = time.perf_counter() - start
    return 1e6 * elapsed, testing.assert_close(out, exact, harness.TOLERANCES["f16"]).relative


MEASUREMENTS: dict[str, Callable[[str], Row]] = {
    **{
        f"plain matmul {layout} / cuBLAS": functools.partial(square_product, function=_plain, layout=layout)
        for layout in ("NN", "NT")
    },
    **{
        f"ops.matmul {dtype} {layout} / cuBLAS": functools.partial(
            square_product, function=emmy.ops.matmul, layout=layout, dtype=dtype
        )
        for dtype, layout in (("f16", "NT"), ("f16", "NN"), ("f16", "TN"), ("f16", "TT"), ("bf16", "NT"))
    },
    "ops.rms_norm / copy": rms_norm,
    "element-wise 2x + 1 / copy": functools.partial(element_wise, kernel=scale_and_shift, formula=lambda x: 2 * x + 1),
    "element-wise GELU / copy": functools.partial(element_wise, kernel=gelu, formula=_exact_gelu),
    "host time, plain matmul / torch.mm": functools.partial(host_time, library=False),
    "host time, ops.matmul / torch.mm": functools.partial(host_time, library=True),
    "cold compile / Triton": cold_compile,
}
