"""Under `batch_invariant`, a row's bits are the same in any batch. Each case shows that they are not without it."""

import ml_dtypes
import numpy as np
import pytest
from assembler import assemble
from attention_reference import check, operands
from samples import BF16, F32, normal

import emmy
from emmy import ops

TARGETS = ["sm_90a", pytest.param("sm_120", marks=pytest.mark.long), pytest.param("sm_89", marks=pytest.mark.long)]


def agree(results, target, is_invariant):
    with emmy.options(device="cpu", target=target, batch_invariant=is_invariant):
        first, *others = (np.ascontiguousarray(result).tobytes() for result in results())
    return all(other == first for other in others)


def assert_only_with_the_option(results, target):
    assert agree(results, target, True) and not agree(results, target, False)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("format", [None, *(pytest.param(it, marks=pytest.mark.long) for it in ("int4", "fp8"))])
def test_linear(target, format):
    """The columns differ in size, or FP8's short partial sums would add up exactly in any order."""

    def results(n, k):
        sizes = np.exp2(-np.linspace(0, 8, k)).astype(np.float16)
        x, weight = normal(600, k) * sizes, normal(n, k, seed=1) * sizes
        weight = ops.quantize(weight, format) if format else weight
        return lambda: (ops.linear(x[-m:], weight, out_dtype=F32)[-1] for m in (1, 600))

    cases = [results(64, 8192), *([results(1024, 2048)] if format else [])]  # the cost model says where a sum is split
    assert all(agree(case, target, True) for case in cases) and not all(agree(case, target, False) for case in cases)


@pytest.mark.long
@pytest.mark.parametrize("blocks", [1, 4])
def test_fp8_takes_one_instruction_for_any_rows_and_layout(blocks):
    a, b = (normal(rows, 512, seed=rows).astype(ml_dtypes.float8_e4m3fn) for rows in (130, 64))
    scales, b = np.abs(normal(130, blocks, dtype=F32)), np.ascontiguousarray(b.T)
    assert agree(lambda: (ops.scaled_matmul(a[-m:], b, scales[-m:], None)[-1] for m in (1, 130)), "sm_90a", True)


@pytest.mark.parametrize("target", TARGETS)
def test_decode_beside_longer_sequences(target):
    q, k, v = operands(batch=3, queries=1, keys=1500)

    def results():
        yield ops.attention(q[:1], k[:1, :, :700], v[:1, :, :700], return_lse=True, out=np.empty(q[:1].shape, F32))[0][
            0
        ]
        yield ops.attention(q, k, v, kv_lengths=np.array([700, 1500, 9]), out=np.empty(q.shape, F32))[0]

    assert_only_with_the_option(results, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("length", "window", "is_added"), [(11, None, False), (150, 70, False), (150, None, True)])
def test_a_prompt_with_padding_in_front(target, length, window, is_added):
    q, k, v = operands(batch=2, queries=(whole := length + 133), keys=whole)
    mask = (np.arange(whole) >= np.array([133, 0])[:, None])[:, None, None]
    mask = np.where(mask, 0, -65504).astype(q.dtype) if is_added else mask

    def results():
        for arrays, more in (([x[:1, :, 133:] for x in (q, k, v)], {}), ((q, k, v), dict(mask=mask))):
            out = np.empty(arrays[0].shape, F32)
            yield ops.attention(*arrays, causal=True, window=window, **more, out=out)[0, :, -length:]

    assert_only_with_the_option(results, target)


@pytest.mark.long
def test_attentions_gradients():
    q, k, v = operands(batch=270, queries=20, keys=20, dim=8)

    def results():
        for arrays in ([x[:batch] for x in (q, k, v)] for batch in (1, 270)):
            into = [np.empty(x.shape, F32) for x in arrays]
            ops.attention_backward(arrays[0], *arrays, *ops.attention(*arrays, return_lse=True), into=into)
            yield np.concatenate([x[0].ravel() for x in into])

    assert_only_with_the_option(results, "sm_90a")


@pytest.mark.parametrize("queries", [1, 70])
def test_attention_is_still_right(device, queries):
    mask = np.arange(200) >= np.array([131, 200])[:, None, None, None]
    with emmy.options(batch_invariant=True):
        check(*operands(batch=2, queries=queries, keys=200), mask=mask, window=50)


@emmy.kernel
def row_sums(x, out, *, ROWS):
    for rows in emmy.grid(x.shape[0], tile=ROWS):
        out[rows] = x[rows, :].sum(1)


def folded(x):
    half = x.shape[1] // 2
    return (folded(x[:, :half] + x[:, half : 2 * half]) + x[:, 2 * half :].sum(1)) if half else x[:, 0]


@pytest.mark.parametrize(("length", "rows"), [(3840, 1), (120, 4), (256, 16)])
def test_a_sum_is_one_tree_for_any_tile_and_device(device, length, rows):
    x, out = normal(20, length, dtype=F32), np.empty(20, F32)
    for is_invariant in (True, False):
        with emmy.options(batch_invariant=is_invariant):
            row_sums(x, out, ROWS=rows)
        assert np.array_equal(out, folded(x)) == is_invariant


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_90a", "sm_120"])
@pytest.mark.parametrize(("dim", "queries"), [(64, 2048), (128, 256), (256, 256), (512, 256), (128, 1)])
def test_attention_spills_nothing(target, dim, queries):
    with emmy.options(target=target, batch_invariant=True):
        kernels = emmy.compile(ops.attention, *operands(1, 64, 8, queries, 2048, dim, dtype=BF16), causal=True)
    assert [kernel.name for kernel in kernels] in (["attend"], ["attend", "mend"])
    assert not any(assemble(kernel.ptx).faults() for kernel in kernels)


@pytest.mark.parametrize("other", [dict(accumulate="hybrid"), dict(split=2)], ids=str)
def test_options_that_would_break_it_are_refused(other):
    with emmy.options(batch_invariant=True, **other), pytest.raises(emmy.EmmyError, match="batch_invariant=True"):
        ops.matmul(normal(4, 16), normal(16, 4))
