"""Time hand-written kernels, other layouts, memory-bound kernels, launch overhead and a cold compile."""

import argparse
import math
import operator
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import emmy
from emmy import Array, testing
from emmy.bench.harness import runner
from emmy.bench.harness.matmuls import matmul
from emmy.bench.harness.measure import Contender, Reference, Setup, host_microseconds, wall_seconds
from emmy.bench.harness.tensors import TOLERANCES, exact_product, normal
from emmy.bench.harness.workloads import HIDDEN

SQUARE = 4096
TOKENS = 8192
SCALE_BLOCK = 128  # the elements along K that share a scale
TF32_TOLERANCE = 2e-3  # TF32 has the precision of f16
PEER, EMMY = "the peer", "Emmy"


@emmy.kernel
def block_scaled_matmul(a: Array, b: Array, scales: Array | None, c: Array) -> None:
    for rows, cols in emmy.grid(c.shape, tile=(128, 128)):
        acc = emmy.zeros((128, 128), emmy.f32)
        for ks in emmy.tiles(a.shape[1], SCALE_BLOCK):
            if scales is None:
                acc += a[rows, ks] @ b[cols, ks].T
            else:
                acc += (a[rows, ks] @ b[cols, ks].T) * scales[rows, ks.start // SCALE_BLOCK][:, None]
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


def _torch_mm(a: Any, b: Any, out: Any) -> Any:
    return testing.torch_on_gpu().mm(a, b, out=out)


def _torch_mm_tf32(a: Any, b: Any, out: Any) -> Any:
    settings = testing.torch_on_gpu().backends.cuda.matmul
    before, settings.allow_tf32 = settings.allow_tf32, True
    try:
        return _torch_mm(a, b, out)
    finally:
        settings.allow_tf32 = before


def _library(a: Any, b: Any, out: Any) -> Any:
    return emmy.ops.matmul(a, b, out=out)


def _library_tf32(a: Any, b: Any, out: Any) -> Any:
    with emmy.options(f32_products="tf32"):
        return _library(a, b, out)


def square(ours: Callable[..., Any], layout: str, dtype: str = "f16", peer: Callable[..., Any] = _torch_mm) -> Setup:
    """`layout` has a letter for each operand: N where it is row-major, and T where it is the transpose of that."""
    a, b = (normal(SQUARE, SQUARE, dtype=dtype, seed=seed) for seed in (0, 1))
    a = a.T if layout[0] == "T" else a
    inputs = [copy.T if layout[1] == "T" else copy for copy in testing.cold_copies(b)]
    out = a.new_empty((SQUARE, SQUARE))
    contenders = {PEER: lambda b: peer(a, b, out), EMMY: lambda b: ours(a, b, out)}
    return Setup(contenders, inputs, Reference(exact_product(a, inputs[0]), TOLERANCES[dtype]), out)


def tf32(layout: str) -> Setup:
    setup = square(_library_tf32, layout, "f32", peer=_torch_mm_tf32)
    return setup._replace(reference=Reference(setup.reference.exact, TF32_TOLERANCE))


def block_scaled() -> Setup:
    a, b = (normal(SQUARE, SQUARE, seed=seed) for seed in (0, 1))
    scales, out = normal(SQUARE, SQUARE // SCALE_BLOCK, dtype="f32", seed=2), a.new_empty((SQUARE, SQUARE))
    exact = exact_product(a.double() * scales.repeat_interleave(SCALE_BLOCK, 1), b.T)
    contenders = {
        PEER: lambda b: block_scaled_matmul(a, b, None, out),
        EMMY: lambda b: block_scaled_matmul(a, b, scales, out),
    }
    unscaled = Reference(exact_product(a, b.T), TOLERANCES["f16"])
    return Setup(contenders, testing.cold_copies(b), Reference(exact, TOLERANCES["f16"]), out, {PEER: unscaled})


def memory_bound(ours: Callable[[Any, Any], Any], formula: Callable[[Any], Any]) -> Setup:
    inputs = [(x, x.new_empty(x.shape)) for x in testing.cold_copies(normal(TOKENS, HIDDEN))]
    (x, out), tolerance = inputs[0], TOLERANCES["f16"]
    contenders = {PEER: lambda pair: pair[1].copy_(pair[0]), EMMY: lambda pair: ours(*pair)}
    return Setup(contenders, inputs, Reference(formula(x.double()), tolerance), out, {PEER: Reference(x, tolerance)})


def rms_norm() -> Setup:
    weight = normal(HIDDEN, seed=1)
    return memory_bound(
        lambda x, out: emmy.ops.rms_norm(x, weight, out=out),
        lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight.double(),
    )


def _exact_gelu(x: Any) -> Any:
    return testing.torch_on_gpu().nn.functional.gelu(x, approximate="tanh")


def host_time(library: bool) -> Setup:
    a, b, out = (normal(128, 128, seed=seed) for seed in range(3))
    ours = partial(emmy.ops.matmul, a, out=out) if library else lambda b: matmul(a, b, out)
    contenders: dict[str, Contender] = {PEER: partial(testing.torch_on_gpu().mm, a, out=out), EMMY: ours}
    return Setup(contenders, [b], Reference(exact_product(a, b), TOLERANCES["f16"]), out, timer=host_microseconds)


def linear_host_time(has_bias: bool) -> Setup:
    x, weight = (normal(128, 128, seed=seed) for seed in range(2))
    rest = (weight, normal(128, seed=2)) if has_bias else (weight,)
    theirs, ours = testing.torch_on_gpu().nn.functional.linear, emmy.ops.linear
    contenders = {PEER: lambda x: theirs(x, *rest), EMMY: lambda x: ours(x, *rest)}
    exact = theirs(x.double(), *(one.double() for one in rest))
    return Setup(contenders, [x], Reference(exact, TOLERANCES["f16"]), timer=host_microseconds)


def attention_host_time() -> Setup:
    q, k, v = (normal(1, 4, 128, 64, seed=seed) for seed in range(3))
    theirs, ours = testing.torch_on_gpu().nn.functional.scaled_dot_product_attention, emmy.ops.attention
    contenders = {PEER: lambda q: theirs(q, k, v, is_causal=True), EMMY: lambda q: ours(q, k, v, causal=True)}
    exact = theirs(q.double(), k.double(), v.double(), is_causal=True)
    return Setup(contenders, [q], Reference(exact, TOLERANCES["f16"]), timer=host_microseconds)


def cold_compile() -> Setup:
    """From the call to the result, for tiles that no other row uses. The first, in the check, starts each compiler."""
    from emmy.bench.harness.triton_gemm import Config, linear

    x, weight, out = (normal(512, 512, seed=seed) for seed in range(3))
    reference = Reference(exact_product(x, weight.T), TOLERANCES["f16"])

    def timer(contenders: Mapping[str, Contender], configs: Sequence[Config]) -> dict[str, float]:
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for config in configs[1:]:
            for name, contender in contenders.items():
                out.fill_(math.nan)
                samples[name].append(1e6 * wall_seconds(partial(contender, config)))
                testing.assert_close(out, reference.exact, reference.tolerance)
        return {name: statistics.median(times) for name, times in samples.items()}

    contenders = {
        PEER: lambda config: linear(config, x, out, weight),
        EMMY: lambda config: matmul(x, weight.T, out, BM=config.bm, BN=config.bn, BK=config.bk),
    }
    configs = [
        Config(64, 64, 64, 4, 3),
        Config(256, 128, 64, 8, 3),
        Config(128, 128, 32, 4, 3),
        Config(64, 256, 64, 4, 3),
    ]
    return Setup(contenders, configs, reference, out, timer=timer)


_plain = partial(matmul, BM=128, BN=256, BK=64)
CASES: dict[str, Callable[[], Setup]] = {
    "plain matmul NN / cuBLAS": partial(square, _plain, "NN"),
    "plain matmul NT / cuBLAS": partial(square, _plain, "NT"),
    "ops.matmul f16 NT / cuBLAS": partial(square, _library, "NT"),
    "ops.matmul f16 NN / cuBLAS": partial(square, _library, "NN"),
    "ops.matmul f16 TN / cuBLAS": partial(square, _library, "TN"),
    "ops.matmul f16 TT / cuBLAS": partial(square, _library, "TT"),
    "ops.matmul bf16 NT / cuBLAS": partial(square, _library, "NT", "bf16"),
    "ops.matmul, TF32, NT / cuBLAS": partial(tf32, "NT"),
    "ops.matmul, TF32, NN / cuBLAS": partial(tf32, "NN"),
    "block-scaled sum / unscaled": block_scaled,
    "ops.rms_norm / copy": rms_norm,
    "element-wise 2x + 1 / copy": partial(memory_bound, scale_and_shift, lambda x: 2 * x + 1),
    "element-wise GELU / copy": partial(memory_bound, gelu, _exact_gelu),
    "host time, plain matmul / torch.mm": partial(host_time, library=False),
    "host time, ops.matmul / torch.mm": partial(host_time, library=True),
    "host time, ops.linear / F.linear": partial(linear_host_time, has_bias=False),
    "host time, ops.linear with a bias / F.linear": partial(linear_host_time, has_bias=True),
    "host time, ops.attention / SDPA": attention_host_time,
    "cold compile / Triton": cold_compile,
}

add_arguments = runner.add_arguments


def define(_: argparse.Namespace) -> runner.Benchmark:
    return runner.Benchmark("kernels", CASES, [PEER, EMMY], [PEER], footer=None, matches=operator.contains)


def run(args: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as folder:
        no_caches = {"EMMY_CACHE_DIR": f"{folder}/emmy", "TRITON_CACHE_DIR": f"{folder}/triton"}
        no_caches["CUDA_CACHE_DISABLE"] = "1"  # the driver keeps what it assembles from PTX
        return runner.run(define, args, no_caches)
