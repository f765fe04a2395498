"""Every kind of library kernel assembles for every target, with nothing that would make it slow."""

import functools

import ml_dtypes
import numpy as np
import pytest
from assembler import assemble
from samples import BF16, F16, F32

import emmy
from emmy.bench.harness.workloads import HIDDEN, gemm_set
from emmy.hardware.targets import TARGETS
from emmy.ops import attention, attention_backward, linear, matmul, rms_norm, rms_norm_backward
from emmy.ops.norms import LONGEST_IN_REGISTERS

pytestmark = pytest.mark.sampled(5)


def blank(*shape, dtype=F16):
    """Nothing touches its memory, so even the head's weights cost none."""
    return np.empty(shape, dtype)


def gemma():
    for case in gemm_set():
        yield str(case), emmy.compile(linear, blank(case.m, case.k), blank(case.n, case.k))


def gemma_hybrid():
    with emmy.options(accumulate="hybrid"):
        yield from gemma()


def layouts():
    a, b = blank(4096, 4096), blank(4096, 4096)
    for name, operands in {"NN": (a, b), "TN": (a.T, b), "TT": (a.T, b.T)}.items():
        yield name, emmy.compile(matmul, *operands)
    yield "batched", emmy.compile(matmul, blank(4, 1, 512, 256), blank(8, 256, 512))
    yield "odd pitch", emmy.compile(linear, blank(512, 1001), blank(2048, 1001))


def dtypes():
    for dtype in (BF16, F32):
        for m in (16, 4096):
            yield f"{dtype}, M={m}", emmy.compile(linear, *(blank(rows, HIDDEN, dtype=dtype) for rows in (m, 4096)))


def epilogues():
    for m in (16, 4096):
        operands = blank(m, HIDDEN), blank(4096, HIDDEN)
        yield f"bias, M={m}", emmy.compile(linear, *operands, blank(4096), epilogue=lambda x: 30 * emmy.tanh(x / 30))
    yield "f32 result", emmy.compile(linear, *operands, out_dtype=emmy.f32)


def split_k():
    kernels = emmy.compile(linear, blank(64, 32768), blank(128, 32768), blank(128))
    assert kernels[-1].name == "sum_splits" or "shared by" in kernels[0].explain()
    yield "few tiles and a long K", kernels


def norms():
    for length in (256, 1001, HIDDEN, LONGEST_IN_REGISTERS, 262144):
        yield f"rows of {length}", emmy.compile(rms_norm, blank(64, length), blank(length))
    yield "f32", emmy.compile(rms_norm, blank(64, LONGEST_IN_REGISTERS, dtype=F32))


def attend(dim, queries=2048, dtype=F16, **options):
    q, kv = blank(2, 16, queries, dim, dtype=dtype), blank(2, 8, 2048, dim, dtype=dtype)
    return emmy.compile(attention, q, kv, kv, causal=True, **options)


def attention_heads():
    for dim in (64, 128, 256, 512):
        yield f"prefill, dim {dim}", attend(dim)
        yield f"decode, dim {dim}", attend(dim, queries=1, kv_lengths=blank(2, dtype=np.int32))


def attention_hybrid():
    with emmy.options(accumulate="hybrid"):
        yield from attention_heads()


def attention_options():
    yield "window", attend(256, window=1024, dtype=BF16)
    yield "few queries", attend(512, queries=4)
    yield "cap and mask", attend(96, softcap=30.0, mask=blank(2048, 2048), return_lse=True)


FAMILIES = [gemma, gemma_hybrid, layouts, dtypes, epilogues, split_k, norms]
FAMILIES += [attention_heads, attention_hybrid, attention_options]
LIKE_SM_89 = ("sm_80", "sm_86")


@pytest.mark.parametrize("target", [pytest.param(it, marks=[pytest.mark.long] * (it in LIKE_SM_89)) for it in TARGETS])
@pytest.mark.parametrize("family", FAMILIES)
def test_library_kernels_assemble_cleanly(family, target):
    with emmy.options(device="cpu", target=target):
        distinct = {kernel.ptx: name for name, kernels in family() for kernel in kernels}
    assert distinct
    assert {name: faults for ptx, name in distinct.items() if (faults := assemble(ptx).faults())} == {}


def backward(dim, **options):
    q, kv, lse = blank(2, 16, 2048, dim), blank(2, 8, 2048, dim), blank(2, 16, 2048, dtype=F32)
    return emmy.compile(attention_backward, q, q, kv, kv, q, lse, causal=True, **options)


def paged_decode(dtype):
    pages, table = blank(256, 8, 16, 128, dtype=dtype), blank(2, 128, dtype=np.int32)
    return emmy.compile(attention, blank(2, 16, 1, 128), pages, pages, page_table=table, kv_lengths=table[:, 0])


TRAINING_AND_SERVING = {
    **{f"backward, dim {dim}": functools.partial(backward, dim) for dim in (64, 128, 192, 256, 512)},
    "segments and sinks": lambda: attend(128, segment_ids=blank(2, 2048, dtype=np.int32), sinks=blank(16)),
    "dropout": lambda: attend(64, dropout=0.1, seed=1),
    "paged decode": functools.partial(paged_decode, F16),
    "paged decode in FP8": functools.partial(paged_decode, ml_dtypes.float8_e4m3fn),
    "a norm's gradients": lambda: emmy.compile(rms_norm_backward, *[blank(512, 4096, dtype=BF16)] * 2, blank(4096)),
}


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_89", "sm_90a", "sm_120"])
@pytest.mark.parametrize("name", TRAINING_AND_SERVING)
def test_training_and_serving_assemble_cleanly(name, target):
    with emmy.options(device="cpu", target=target):
        kernels = TRAINING_AND_SERVING[name]()
    assert kernels and [(kernel.name, faults) for kernel in kernels if (faults := assemble(kernel.ptx).faults())] == []


def test_the_backward_pass_gets_a_producer_tma_and_wgmma():
    with emmy.options(device="cpu", target="sm_90a"):
        kernels = backward(128)[:2]
    for kernel in kernels:
        assert "filled by a producer warp" in kernel.explain() and not assemble(kernel.ptx).faults()
        assert "wgmma" in kernel.ptx and "mma.sync" not in kernel.ptx.replace("wgmma", "")
