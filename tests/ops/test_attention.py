"""Attention against FP64: each option, and the inputs that have broken other libraries."""

import ml_dtypes
import numpy as np
import pytest
from attention_reference import assert_matches, check, exact, operands
from samples import BF16, F16, F32, normal

import emmy
from emmy.ops import attention

pytestmark = pytest.mark.sampled(3)

# One shape for each way that rows fill a tile. Most tests share them, and so share compiled kernels.
PREFILL, FEW_QUERIES, DECODE = dict(queries=70, keys=150), dict(queries=3, keys=700), dict(queries=1, keys=700)
each_shape = pytest.mark.parametrize("shape", [PREFILL, FEW_QUERIES, DECODE], ids=["prefill", "few", "decode"])
both_ends = pytest.mark.parametrize("shape", [PREFILL, DECODE], ids=["prefill", "decode"])


def keys_seen(queries, keys, **options):
    """With equal scores, the log-sum-exp is the logarithm of the number of keys that a row sees."""
    q, k, v = operands(queries=queries, keys=keys)
    _, lse = check(np.zeros_like(q), k, v, **options)
    return np.exp(lse[0, 0]).round().tolist()


@both_ends
@pytest.mark.parametrize(("dim", "value_dim"), [(128, 128), (256, 256), (512, 512), (80, 328)])
def test_head_sizes(device, shape, dim, value_dim):
    check(*operands(**shape, dim=dim, value_dim=value_dim), causal=True)


@pytest.mark.parametrize(("dim", "length"), [(80, 1), (80, 127), (96, 129), (192, 1025), (8, 129), (504, 129)])
def test_seven_heads_in_a_group_at_odd_sizes(device, dim, length):
    if device == "sim" and dim not in (80, 96):
        pytest.skip("too large for the simulator")
    check(*operands(heads=7, queries=length, keys=length, dim=dim), causal=True)


@pytest.mark.parametrize("shape", [dict(queries=5, keys=40), dict(queries=1, keys=40)], ids=["few", "decode"])
def test_groups_that_end_inside_a_tile(device, shape):
    check(*operands(**shape, batch=2, heads=38, kv_heads=2, dtype=BF16), causal=True)


@pytest.mark.parametrize(("queries", "keys"), [(3, 200), (1, 200), (200, 3), (260, 260)])
def test_the_last_query_lines_up_with_the_last_key(device, queries, keys):
    assert keys_seen(queries, keys, causal=True) == [max(keys - n, 0) for n in reversed(range(queries))]


@pytest.mark.parametrize("window", [1, 100, 299, 300, 2**70])
def test_a_window_holds_exactly_its_keys(device, window):
    assert keys_seen(300, 300, window=window) == [min(n + 1, window) for n in range(300)]


def test_hidden_blocks_are_never_read(device):
    """A weight of zero would not stop these NaNs."""
    q, k, v = operands(queries=700, keys=700)
    expected = attention(q, k, v, window=50)
    v[:, :, :100] = v[:, :, 600:] = np.nan
    np.testing.assert_array_equal(attention(q, k, v, window=50)[:, :, 256:384], expected[:, :, 256:384])


@each_shape
@pytest.mark.parametrize("options", [{}, {"window": 90}], ids=["full", "window"])
def test_the_unused_part_of_a_cache_is_absent(device, shape, options):
    q, k, v = operands(**shape, batch=4)
    lengths = np.array([0, 1, 131, shape["keys"]], np.int32)
    for sequence, length in enumerate(lengths):
        k[sequence, :, length:] = v[sequence, :, length:] = np.nan
    check(q, k, v, kv_lengths=lengths, **options)


@pytest.mark.nosim
def test_lengths_are_clamped_to_the_cache(device):
    q, k, v = operands(**DECODE, batch=2)
    out, lse = attention(q, k, v, kv_lengths=np.array([-5, 2**40]), return_lse=True)
    assert_matches(out, lse, *exact(q, k, v, kv_lengths=[0, 700]), F16)


@each_shape
def test_masked_rows_and_left_padding(device, shape):
    mask = np.random.default_rng(0).random((2, shape["queries"], shape["keys"])) < 0.7
    mask[0, 0] = mask[..., :130] = False
    q, k, v = operands(**shape)
    k[:, :, 0], k[:, :, 129] = np.nan, np.inf
    out, lse = attention(q, k, v, mask=mask, return_lse=True)
    assert_matches(out, lse, *exact(*operands(**shape), mask=mask), F16)
    assert not out[0, 0, 0].any() and np.isneginf(lse).sum() == 1


HIDING = {
    "causal": (70, dict(causal=True)),
    "split decode": (1, dict(mask=np.arange(700) != 690)),
    "packed heads": (11, dict(window=5, mask=np.where(np.arange(700) == 690, -np.inf, 0.5).astype(F32))),
}


@pytest.mark.parametrize("name", [*[*HIDING][:2], pytest.param("packed heads", marks=pytest.mark.long)])
@pytest.mark.nosim
def test_a_hidden_nan_stays_hidden_and_one_that_is_seen_shows(device, name):
    queries, options = HIDING[name]
    q, k, v = operands(queries=queries, keys=80 if name == "causal" else 700, dim=32)
    wanted, wanted_lse = exact(q, k, v, **options)
    k[:, :, -10], v[:, :, -10, 3], v[:, :, -10, 4] = k[:, :, -10] if name == "causal" else np.nan, np.nan, np.inf
    assert np.isnan(attention(q, k, v, **options, hide_nans=False)[:, :, -min(11, queries)]).any()
    out, lse = attention(q, k, v, **options, hide_nans=name == "packed heads" or None, return_lse=True)
    if name == "causal":
        assert np.isnan(out[:, :, -10:, 3]).all() and np.isposinf(out[:, :, -10:, 4]).all()
        out[:, :, -10:, 3:5] = wanted[:, :, -10:, 3:5]
    assert_matches(out, lse, wanted, wanted_lse, F16)


@pytest.mark.parametrize("queries", [3, 20])
def test_a_nan_that_the_causal_rule_hides_costs_no_launch(device, queries):
    q, k, v = operands(queries=queries, keys=24, dim=32)
    wanted = exact(q, k, v, causal=True)[0]
    v[:, 0, -1, 5] = np.nan
    wanted[:, : q.shape[1] // k.shape[1], -1, 5] = np.nan
    assert len(emmy.compile(attention, q, k, v, causal=True)) == 1
    np.testing.assert_allclose(attention(q, k, v, causal=True), wanted, atol=2e-3)


@both_ends
@pytest.mark.parametrize(("dtype", "mask_dtype"), [(F16, F16), (BF16, BF16), (F16, F32)])
def test_additive_masks_at_their_extremes(device, shape, dtype, mask_dtype):
    if device == "sim" and mask_dtype != F32:
        pytest.skip("one dtype is enough for the simulator")
    mask, lowest = normal(4, 1, shape["keys"], dtype=mask_dtype), ml_dtypes.finfo(mask_dtype).min
    mask[0, :, :130], mask[1, :, :130], mask[2] = -np.inf, lowest, -np.inf
    if mask_dtype != F16:  # whose lowest value would swallow the scores in part, in f32 but not in FP64
        mask[3] = lowest
    check(*operands(**shape, heads=4, dtype=dtype), mask=mask)


@both_ends
@pytest.mark.parametrize("accumulate", ["fp32", "hybrid"])
def test_scores_near_1e5(device, shape, accumulate):
    q, k, v = operands(**shape, dim=128)
    q[...] = k[...] = 32
    k[:, :, ::3, 0] = 32 - 1 / 32
    with emmy.options(accumulate=accumulate):
        check(q, k, v, scale=1.0, causal=True)


@pytest.mark.nosim
@both_ends
@pytest.mark.parametrize("scale", [0.125, 1.0, 3.0])
@pytest.mark.parametrize("entry", [30016, -30016])
def test_huge_scores(device, shape, scale, entry):
    """Rows run from scores of 10⁷ to 10¹¹, and meet their largest late, among ties."""
    q, k, v = operands(**shape, heads=12)
    q[...], k[...] = 3 * 2.0 ** np.arange(12)[:, None, None], entry
    k[:, :, :70] -= 20000
    k[:, :, ::3] -= 64
    check(q, k, v, causal=True, scale=scale)


@both_ends
def test_hybrid_overflow_is_rescued(device, shape):
    q, k, v = operands(**shape, dim=128)
    with emmy.options(accumulate="hybrid"):
        check(q / 16, k, np.full_like(v, 30000) + 1000 * v, causal=True)


def test_hybrid_changes_the_values_product_alone(device):
    q, k, v = operands(**DECODE, dim=128)
    out, lse = check(q, k, v, causal=True)
    with emmy.options(accumulate="hybrid"):
        hybrid_out, hybrid_lse = check(q, k, v, causal=True)
    assert (out != hybrid_out).any()
    np.testing.assert_allclose(hybrid_lse, lse, rtol=1e-6)


@both_ends
def test_scales_of_any_sign_and_size(device, shape):
    for scale in (0.0, -0.3, 1e-40, 1e30):
        check(*operands(**shape), scale=scale, causal=True)


@pytest.mark.nosim
@pytest.mark.parametrize(("softcap", "scale"), [(2.0**-126, 8.0), (2.0**127, 0.125), (30.0, 1e38), (30.0, -1.0)])
def test_caps_of_any_size(device, softcap, scale):
    q, k, v = operands(**PREFILL)
    q[:, 0] = 0
    check(q, k, v, softcap=softcap, scale=scale)


def alibi(scores, batch, head, q_index, k_index):
    return scores - 0.01 * (head + 2 * batch + 1) * abs(k_index - 3 * q_index)


@each_shape
def test_everything_at_once(device, shape):
    """The cap would turn a masked score into -2, were it applied second."""
    mask = np.random.default_rng(0).random((2, 1, shape["queries"], shape["keys"])) < 0.5
    options = dict(window=650, softcap=2.0, mask=mask, kv_lengths=np.array([shape["keys"] - 9, 60]), score_mod=alibi)
    check(*operands(**shape, batch=2, heads=4, kv_heads=2), scale=0.5, **options)


def test_a_changed_score_mod_is_never_stale():
    slopes = [0.0]
    for slopes[0] in (0.1, 0.2):
        check(*operands(), score_mod=lambda scores, batch, head, q_index, k_index: scores + slopes[0] * k_index)


@each_shape
def test_transposed_memory_and_a_slice_of_a_cache(device, shape):
    def in_a_longer_buffer(x):
        batch, heads, length, dim = x.shape
        buffer = np.full((batch, length + 9, heads, dim), np.nan, x.dtype)
        view = buffer[:, 2 : length + 2].transpose(0, 2, 1, 3)
        view[...] = x
        return view

    q, k, v = operands(**shape, batch=2, heads=4, kv_heads=2)
    out = in_a_longer_buffer(np.zeros_like(q))
    assert check(*map(in_a_longer_buffer, (q, k, v)), causal=True, out=out)[0] is out
    assert np.count_nonzero(~np.isnan(out.base)) == out.size


@pytest.mark.parametrize("target", ["sm_90a", "sm_120"])
def test_transposed_keys_and_values_come_by_tma_in_one_launch(target):
    q, k, v = (np.empty((2, 4096, heads, 256), F16)[:, :2048].transpose(0, 2, 1, 3) for heads in (16, 8, 8))
    with emmy.options(device="cpu", target=target):
        (kernel,) = emmy.compile(attention, q, k, v, causal=True, hide_nans=False)
    assert kernel.explain().count(": by TMA") == 3


@both_ends
def test_unusual_strides(device, shape):
    q, k, v = operands(**shape, dim=128, value_dim=64)
    check(q[..., ::2], k[:, :, ::-1, 1:65], np.asfortranarray(v), causal=True)


@pytest.mark.parametrize("empty", [{"batch": 0}, {"heads": 0}, {"heads": 0, "kv_heads": 0}, {"queries": 0}])
def test_an_empty_result_launches_nothing(empty):
    q, k, v = operands(**empty)
    assert attention(q, k, v).shape == q.shape
    assert emmy.compile(attention, q, k, v) == []


@pytest.mark.parametrize("queries", [1, 70])
def test_no_keys(device, queries):
    out, lse = check(*operands(queries=queries, keys=0), window=4)
    assert not out.any() and np.isneginf(lse).all()


def test_decode_splits_its_keys_and_repeats_its_bits(device):
    q, k, v = operands(**DECODE)
    assert [kernel.name for kernel in emmy.compile(attention, q, k, v)] == ["attend", "combine"]
    np.testing.assert_array_equal(attention(q, k, v), attention(q, k, v))


@pytest.mark.nosim
def test_128k_keys(device):
    check(*operands(queries=2, keys=1 << 17), causal=True)


def test_long_prefill_takes_no_workspace():
    q, k, v = (np.empty((1, heads, 1 << 17, 64), F16) for heads in (2, 1, 1))
    assert [kernel.name for kernel in emmy.compile(attention, q, k, v, causal=True)] == ["attend", "mend"]


@pytest.mark.nosim
@pytest.mark.parametrize(("dtype", "accumulate", "factor"), [(F16, "fp32", 2), (BF16, "fp32", 2), (F16, "hybrid", 3)])
@pytest.mark.parametrize("queries", [1, 300])
def test_the_error_is_near_that_of_pytorchs_fused_kernel(device, dtype, accumulate, factor, queries):
    torch = pytest.importorskip("torch")
    arrays = operands(heads=4, kv_heads=4, queries=queries, keys=600, dim=128, dtype=dtype)
    place = "cuda" if device == "cuda" and torch.cuda.is_available() else "cpu"
    tensors = [torch.from_numpy(x.astype(F32)).to(place, getattr(torch, dtype.name)) for x in arrays]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        theirs = torch.nn.functional.scaled_dot_product_attention(*tensors)
    with emmy.options(accumulate=accumulate):
        ours = attention(*tensors)
    expected = torch.from_numpy(exact(*arrays)[0]).to(place)
    assert ours.dtype == theirs.dtype
    assert (ours - expected).norm() <= factor * (theirs - expected).norm()


@pytest.mark.gpu
def test_a_graph_follows_the_lengths():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    arrays = operands(**DECODE, batch=2)
    q, k, v = (torch.from_numpy(x).cuda() for x in arrays)
    lengths, graph = torch.zeros(2, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = attention(q, k, v, kv_lengths=lengths, return_lse=True)
    for values in ([700, 3], [0, 515]):
        lengths.copy_(torch.tensor(values))
        graph.replay()
        assert_matches(out.cpu().numpy(), lse.cpu().numpy(), *exact(*arrays, kv_lengths=values), F16)


@pytest.mark.parametrize("hidden", [False, -np.inf, -65504], ids=["boolean", "minus infinity", "lowest f16"])
def test_blocks_that_a_mask_hides_are_never_read(device, hidden):
    q, k, v = operands(queries=384, keys=640)
    shown = np.arange(384)[:, None] // 128 * 2 == np.arange(640) // 128  # three documents, with gaps between them
    shown[:, 5] = False
    mask = shown if hidden is False else np.where(shown, 0, hidden).astype(F16)
    expected, _ = check(q, k, v, mask=mask)
    k[:, :, 128:256] = v[:, :, 128:256] = v[:, :, 384:512] = np.nan
    np.testing.assert_array_equal(attention(q, k, v, mask=mask), expected)


def test_a_summary_serves_many_calls_of_its_kind():
    q, k, v = operands(queries=150, keys=300)
    mask = np.random.default_rng(0).random((150, 300)) < np.linspace(-1, 2, 300)
    blocks = emmy.ops.mask_blocks(mask, q.shape, k.shape, v.shape, emmy.f16, causal=True)
    for values in (v, -v):
        expected = attention(q, k, values, mask=mask, causal=True)
        np.testing.assert_array_equal(attention(q, k, values, mask=mask, causal=True, blocks=blocks), expected)
    with pytest.raises(emmy.EmmyError, match="`blocks` was made for another call"):
        attention(q, k[:, :, :20], v[:, :, :20], mask=mask[:, :20], causal=True, blocks=blocks)


@pytest.mark.parametrize(
    ("heads", "length", "tile"), [(1024, 197, [128, 208]), (80, 1500, [192, 128]), (2, 197, [128, 128])]
)
def test_narrow_heads_get_the_tile_that_wastes_least(heads, length, tile):
    q = np.empty((1, heads, length, 64), F16)
    with emmy.options(device="cpu", target="sm_90a"):
        (kernel,) = emmy.compile(attention, q, q, q)
    assert f"product {tile}" in kernel.explain() and "spill" not in kernel.explain()


@pytest.mark.nosim
def test_hidden_nans_in_many_tiles_and_in_pages(device):
    q, k, v = operands(batch=3, heads=50, kv_heads=50, queries=2, keys=32, dim=8)
    wanted = exact(q, k, v, causal=True)[0]
    v[:, ::7, -1, 5] = wanted[:, ::7, -1, 5] = np.nan
    np.testing.assert_allclose(attention(q, k, v, causal=True), wanted, atol=2e-3)
    pages = (x.reshape(3, 50, 2, 16, 8).swapaxes(1, 2).reshape(6, 50, 16, 8) for x in (k, v))
    where = dict(page_table=np.arange(6, dtype=np.int32).reshape(3, 2), kv_lengths=np.full(3, 32, np.int32))
    np.testing.assert_allclose(attention(q, *pages, causal=True, **where), wanted, atol=2e-3)


def test_a_nan_that_a_mask_hides_is_mended(device):
    q, k, v = operands(batch=1, heads=2, kv_heads=1, queries=2, keys=12, dim=8)
    wanted = exact(q, k, v, mask=(mask := np.arange(12) != 7))[0]
    k[:, :, 7] = v[:, :, 7] = np.nan
    np.testing.assert_allclose(attention(q, k, v, mask=mask), wanted, atol=2e-3)
