"""The products: FP8 and INT8 beside PyTorch's, int4 weights beside bf16 ones, and a plain kernel beside the library."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import emmy
from emmy import Array, Tile, testing
from emmy.bench.harness.measure import Contender, Reference, Setup
from emmy.bench.harness.tensors import TOLERANCES, exact_product, normal
from emmy.bench.harness.workloads import Gemm

PEER, EMMY = "Peer", "Emmy"
BLOCK, INT4_GROUP = 128, 32
_FP8_TOKENS, _FEEDFORWARD = (16, 512, 2048, 8192), ("gate_up", "down")


@emmy.kernel
def plain_fp8(
    a: Array, b: Array, c: Array, scale: Tile, *, BM: int = emmy.auto, BN: int = emmy.auto, BK: int = emmy.auto
) -> None:
    for rows, cols in emmy.grid(c.shape, tile=(BM, BN)):
        acc = emmy.zeros((BM, BN))
        for ks in emmy.tiles(a.shape[1], BK):
            acc += a[rows, ks] @ b[ks, cols]
        c[rows, cols] = (acc * scale).to(c.dtype)


def _fp8_operands(case: Gemm) -> tuple[Any, list[Any]]:
    """The input, and copies of the weight as [K, N], with K contiguous."""
    fp8 = testing.torch_on_gpu().float8_e4m3fn
    weights = testing.cold_copies(normal(case.n, case.k, seed=1).to(fp8))
    return normal(case.m, case.k).to(fp8), [weight.T for weight in weights]


def _scales(*shape: int, seed: int) -> Any:
    return 0.5 + normal(*shape, dtype="f32", seed=seed).abs()


def _expanded(scales: Any, shape: tuple[int, int]) -> Any:
    scales = scales.reshape(1, 1) if scales.ndim == 0 else scales
    for axis, length in enumerate(shape):
        scales = scales.repeat_interleave(length // scales.shape[axis], axis)
    return scales.double()


def fp8(scaling: str, case: Gemm) -> Setup:
    torch, (a, weights), groups = testing.torch_on_gpu(), _fp8_operands(case), case.k // BLOCK
    if scaling == "tensor":
        a_scale, b_scale = _scales(seed=2), _scales(seed=3)
    elif scaling == "rows":
        a_scale, b_scale = _scales(case.m, 1, seed=2), _scales(1, case.n, seed=3)
    else:  # laid out as cuBLAS requires
        a_scale = _scales(groups, case.m, seed=2).T
        padded = _scales(case.n // BLOCK, groups + -groups % 4, seed=3).T
        b_scale = padded[:groups]
    exact = exact_product(
        *(it.double() * _expanded(scale, it.shape) for it, scale in ((a, a_scale), (weights[0], b_scale)))
    )
    contenders = {
        PEER: lambda b: torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=torch.bfloat16),
        EMMY: lambda b: emmy.ops.scaled_matmul(a, b, a_scale, b_scale, out_dtype=torch.bfloat16),
    }
    if scaling == "blocks" and groups % 4:  # only the newer way into the same kernels takes the padding
        functional = torch.nn.functional
        kinds = functional.ScalingType
        contenders[PEER] = lambda b: functional.scaled_mm(
            a, b, a_scale, kinds.BlockWise1x128, padded, kinds.BlockWise128x128
        )
    return Setup(contenders, weights, Reference(exact, TOLERANCES["bf16"]))


def int8(case: Gemm) -> Setup:
    torch = testing.torch_on_gpu()
    a, b = ((40 * normal(n, case.k, seed=n)).clamp(-128, 127).to(torch.int8) for n in (case.m, case.n))
    contenders: dict[str, Contender] = {
        PEER: functools.partial(torch._int_mm, a),
        EMMY: lambda b: emmy.ops.scaled_matmul(a, b, None, None, out_dtype=torch.int32),
    }
    return Setup(contenders, [one.T for one in testing.cold_copies(b)], Reference(exact_product(a, b.T), 0.0))


def int4(case: Gemm) -> Setup:
    """The peer multiplies the same values, expanded to bf16."""
    x, original = normal(case.m, case.k, dtype="bf16"), normal(case.n, case.k, dtype="bf16", seed=1)
    weight = emmy.ops.quantize(original, "int4", group=INT4_GROUP)
    copies = [
        dataclasses.replace(weight, codes=it, scales=weight.scales.clone()) for it in testing.cold_copies(weight.codes)
    ]
    levels = testing.torch_on_gpu().stack([weight.codes & 15, weight.codes >> 4], -1).flatten(1).double() - 8
    exact = levels * _expanded(weight.scales, weight.shape)
    inputs = list(zip(itertools.cycle(testing.cold_copies(exact.to(x.dtype))), copies))
    contenders = {
        PEER: lambda pair: testing.torch_on_gpu().nn.functional.linear(x, pair[0]),
        EMMY: lambda pair: emmy.ops.linear(x, pair[1]),
    }
    return Setup(contenders, inputs, Reference(exact_product(x, exact.T), TOLERANCES["bf16"]))


def plain(case: Gemm) -> Setup:
    (a, weights), scale = _fp8_operands(case), 0.25
    out = a.new_empty((case.m, case.n), dtype=testing.torch_on_gpu().bfloat16)
    contenders = {
        PEER: lambda b: emmy.ops.scaled_matmul(a, b, scale, None, out=out),
        EMMY: lambda b: plain_fp8(a, b, out, scale),
    }
    return Setup(contenders, weights, Reference(scale * exact_product(a, weights[0]), TOLERANCES["bf16"]), out)


class Family(NamedTuple):
    peer: str
    set_up: Callable[[Gemm], Setup]
    tokens: tuple[int, ...]
    layers: tuple[str, ...] | None = None  # by default all but the head


FAMILIES = {
    **{
        f"fp8 {scaling}": Family("torch._scaled_mm", functools.partial(fp8, scaling), _FP8_TOKENS)
        for scaling in ("tensor", "rows", "blocks")
    },
    "int8": Family("torch._int_mm", int8, (512, 2048, 8192)),
    "int4 decode": Family("cuBLAS in bf16", int4, (1, 16), _FEEDFORWARD),
    "int4 prefill": Family("cuBLAS in bf16", int4, (2048,), _FEEDFORWARD),
    "plain": Family("emmy.ops.scaled_matmul", plain, _FP8_TOKENS, _FEEDFORWARD),
}
