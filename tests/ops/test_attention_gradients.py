"""Every option of attention, forward and backward, against PyTorch's autograd in FP64."""

import ml_dtypes
import numpy as np
import pytest
from attention_reference import operands
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from samples import BF16, F16, F32, normal, wide

import emmy
from emmy.ops import attention, attention_backward
from emmy.testing import assert_close

torch = pytest.importorskip("torch")
TOLERANCES = {F16: 2.0**-9, BF16: 2.0**-6, F32: 2.0**-19}


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def bent(scores, batch, head, q_index, k_index, table):
    xp = torch if isinstance(scores, torch.Tensor) else emmy
    return table[head, (batch + 3 * q_index + k_index) % 5] + xp.where(scores > 0, scores, xp.sin(scores))


def draws(seed, shape):
    """Those of dropout, as the manual defines them."""

    @emmy.kernel
    def draw(out, seed):
        for row, keys in emmy.grid(out.shape, tile=(None, 256)):
            out[row, keys] = emmy.random(seed, (row << 32) + keys.index)

    out = np.empty((np.prod(shape[:3]), shape[3]), F32)
    with emmy.options(device="cpu"):
        draw(out, int(np.ravel(seed)[0]))
    return torch.tensor(out.reshape(shape))


def visible(shape, options):
    batch, _, queries, keys = shape
    lengths = torch.tensor(options.get("kv_lengths", [keys] * batch))[:, None, None, None]
    age = torch.arange(queries)[:, None] + lengths - queries - torch.arange(keys)
    seen = (torch.arange(keys) < lengths).expand(shape)
    if options.get("causal") or "window" in options:
        seen = seen & (age >= 0) & (age < options.get("window", keys + 1))
    if (ids := options.get("segment_ids")) is not None:
        q_ids, k_ids = map(torch.tensor, ids if isinstance(ids, tuple) else (ids, ids))
        seen = seen & (q_ids[:, None, :, None] == k_ids[:, None, None])
    mask = options.get("mask")
    return seen & torch.tensor(mask) if mask is not None and mask.dtype == bool else seen


def by_pytorch(q, k, v, mask=None, sinks=None, *, options):
    if "page_table" in options:
        k, v = (x[torch.tensor(options["page_table"]).long()].transpose(1, 2).flatten(2, 3) for x in (k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * options.get("scale", q.shape[3] ** -0.5)
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    if "score_mod" in options:
        indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
        scores = options["score_mod"](scores, *indices, *(torch.tensor(wide(x)) for x in options["score_args"]))
    scores = (scores if mask is None else scores + mask).masked_fill(~visible(scores.shape, options), -torch.inf)
    # Without sinks, this one takes all the weight of a row with no key, and none of any other's.
    sink = torch.full(q.shape[1:2], -1e300, dtype=q.dtype) if sinks is None else sinks
    scores = torch.cat([scores, sink[:, None, None].expand(*q.shape[:3], 1)], 3)
    weights = scores.softmax(3)[..., :-1]
    if rate := options.get("dropout"):
        weights = weights * (draws(options["seed"], weights.shape) >= rate) / (1 - rate)
    return weights @ v, scores.logsumexp(3)


def exactly(grad, q, k, v, options):
    """The result, the log-sum-exp, and the gradients by name."""
    k, v = (wide(x) * np.reshape(options.get(name, 1), (-1, 1, 1)) for x, name in ((k, "k_scale"), (v, "v_scale")))
    arrays = dict(q=q, k=k, v=v) | {name: options[name] for name in ("mask", "sinks") if name in options}
    leaves = {
        name: torch.tensor(np.nan_to_num(wide(x), neginf=-np.inf)) for name, x in arrays.items() if x.dtype != bool
    }
    out, lse = by_pytorch(**{name: x.requires_grad_() for name, x in leaves.items()}, options=options)
    gradients = torch.autograd.grad(out, list(leaves.values()), torch.tensor(wide(grad)))
    return (
        out.detach(),
        lse.detach().where(lse > -1e299, -torch.inf).detach(),
        dict(zip(leaves, gradients, strict=True)),
    )


def check(q, k, v, **options):
    grad, tolerance = normal(*q.shape[:3], v.shape[3], dtype=q.dtype, seed=5), TOLERANCES[q.dtype]
    exact_out, exact_lse, exact = exactly(grad, q, k, v, options)
    out, lse = attention(q, k, v, **options, return_lse=True)
    assert_close(out, exact_out.numpy(), tolerance / 2)
    np.testing.assert_allclose(lse, exact_lse, rtol=1e-5, atol=1e-5)
    found = attention_backward(grad, q, k, v, out, lse, **options, wrt=tuple(exact))
    for (name, wanted), gradient in zip(exact.items(), found, strict=True):
        # A row's gradients by its scores sum to zero, so the true result may be far smaller than its terms.
        error, size = np.linalg.norm(wide(gradient) - wanted.numpy()), float(wanted.norm())
        terms = np.linalg.norm(wide(grad)) * (name != "v") * 0.25
        assert gradient.shape == wanted.shape and error <= tolerance * max(size, terms), (name, error, size)
    return found


def in_pages(k, v, size, lengths):
    """Shuffled, with NaN in the slots that no sequence uses. Where they have two pages, all share their first."""
    batch, heads, keys, _ = k.shape
    table = np.random.default_rng(0).permutation(batch * (width := -(-keys // size))).reshape(batch, width)
    pages = [np.full((table.size, heads, size, x.shape[3]), np.nan, x.dtype) for x in (k, v)]
    for x, paged in zip((k, v), pages, strict=True):
        for sequence, length in enumerate(lengths):
            places = np.arange(length)
            paged[table[sequence, places // size], :, places % size] = x[sequence, :, :length].swapaxes(0, 1)
    table[np.array(lengths) > size, 0] = table[np.argmax(lengths), 0]
    return *pages, table.astype(np.int32)


def documents(batch, length, size):
    return (np.arange(length) + 7 * np.arange(batch)[:, None]) // size


SHAPE = dict(batch=2, heads=2, kv_heads=1, queries=140, keys=150, dim=32)
CASES = {
    "causal": dict(causal=True),
    "window, cap and lengths": dict(window=40, softcap=2.0, kv_lengths=np.array([150, 77])),
    "boolean mask and sinks": dict(mask=np.tril(normal(140, 150) > -1, 20), sinks=normal(2, dtype=F32)),
    "bias and score_mod": dict(mask=normal(2, 1, 150), score_mod=bent, score_args=(normal(2, 5),), scale=-0.2),
    "segments and dropout": dict(segment_ids=(documents(2, 140, 135), documents(2, 150, 131)), dropout=0.25, seed=3),
}


@pytest.mark.nosim
@pytest.mark.parametrize("name", CASES)
def test_options(device, name):
    check(*operands(**SHAPE), **CASES[name])


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_options_on_every_device(device, name):
    check(*operands(**SHAPE), **CASES[name])


@pytest.mark.parametrize(
    "size", [16, pytest.param(128, marks=pytest.mark.long), pytest.param(5, marks=pytest.mark.long)]
)
@pytest.mark.nosim
def test_pages(device, size):
    q, k, v = operands(**SHAPE | dict(queries=3))
    k, v, table = in_pages(k, v, size, lengths := np.array([150, 37]))
    check(q, k, v, page_table=table, kv_lengths=lengths, window=100, v_scale=0.5)


@pytest.mark.nosim
@pytest.mark.parametrize("queries", [1, pytest.param(140, marks=pytest.mark.long)])
def test_fp8_keys_and_values(device, queries):
    q, k, v = operands(**SHAPE | dict(kv_heads=2, queries=queries))
    k, v = (8 * k).astype(ml_dtypes.float8_e4m3fn), v.astype(ml_dtypes.float8_e5m2)
    check(q, k, v, causal=True, k_scale=F32.type([0.1, 0.125]), v_scale=0.75)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(("dim", "value_dim"), [(8, 72), (128, 128), (192, 128), (256, 256), (512, 512), (576, 512)])
def test_head_sizes(device, dim, value_dim, dtype):
    check(*operands(queries=70, keys=80, dim=dim, value_dim=value_dim, dtype=dtype), causal=True)


@st.composite
def calls(draw, dtypes=(F16, BF16, F32), names=None):
    batch, kv_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 2)), draw(st.integers(1, 3))
    queries, keys = draw(st.integers(1, 5) | st.integers(1, 200)), draw(st.integers(1, 140) | st.integers(400, 600))
    heads, dim = kv_heads * group, draw(st.sampled_from([64, 8, 72, 200]))
    value_dim = dim if names else draw(st.sampled_from([dim, 40]))
    q, k, v = operands(batch, heads, kv_heads, queries, keys, dim, value_dim, draw(st.sampled_from(dtypes)))
    lengths = np.array(draw(st.lists(st.integers(0, keys), min_size=batch, max_size=batch)))
    options = {}
    if not names and draw(st.integers(0, 3)) == 3:
        k, v = k.astype(ml_dtypes.float8_e4m3fn), v.astype(ml_dtypes.float8_e4m3fn)
    if not names and (size := draw(st.sampled_from([0, 0, 16, 7, 128]))):
        k, v, table = in_pages(k, v, size, lengths)
        options, keys = dict(page_table=table, kv_lengths=lengths), table.shape[1] * size
    mask = normal(*(draw(st.sampled_from([length, 1])) for length in (batch, heads, queries, keys)))
    ids = [
        documents(batch, length, draw(st.integers(1, 300))) % draw(st.sampled_from([3, 99]))
        for length in (queries, keys)
    ]
    choices = {
        "causal": st.booleans(),
        "window": st.integers(1, keys + 1),
        "scale": st.floats(-0.25, 0.25, allow_subnormal=False),
        "mask": st.sampled_from([mask > -0.5, mask.astype(q.dtype)]),
        "kv_lengths": st.just(lengths),
        "segment_ids": st.just(tuple(ids)),
        "softcap": st.floats(1, 50),
        "score_mod": st.just(bent),
        "sinks": st.just(normal(heads, dtype=F32)),
        "dropout": st.sampled_from([0.125, 0.5]),
        "k_scale": st.sampled_from([0.5, np.linspace(0.5, 1, kv_heads, dtype=F32)]),
        "v_scale": st.sampled_from([0.5, np.linspace(0.5, 1, kv_heads, dtype=F32)]),
    }
    options |= draw(st.fixed_dictionaries({}, optional={name: choices[name] for name in names or choices}))
    options |= dict(score_args=(normal(heads, 5),)) if "score_mod" in options else {}
    options |= dict(seed=draw(st.sampled_from([9, np.array(4)]))) if "dropout" in options else {}
    return (q, k, v), options


@pytest.mark.long
@seeded(30)
@given(calls())
def test_any_combination_of_options(device, call):
    check(*call[0], **call[1])


def assert_within_twice_the_fused_kernels_error(call):
    (q, k, v), options = call
    grad = normal(*q.shape, dtype=q.dtype, seed=5)
    exact = exactly(grad, q, k, v, options)[2]
    ours = attention_backward(grad, q, k, v, *attention(q, k, v, **options, return_lse=True), **options)

    dtype = getattr(torch, q.dtype.name)
    leaves = [torch.tensor(wide(x)).to(dtype).requires_grad_() for x in (q, k, v)]
    bias = torch.tensor(wide(options["mask"])) if "mask" in exact else 0.0
    bias = torch.where(visible((*q.shape[:3], k.shape[2]), options), bias, -torch.inf).to(dtype)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(
            *leaves, bias, scale=options.get("scale"), enable_gqa=True
        )
    theirs = torch.autograd.grad(out, leaves, torch.tensor(wide(grad)).to(dtype))
    for name, mine, stock in zip("qkv", ours, theirs, strict=True):
        error, stock_error = (float((x - exact[name]).norm()) for x in (torch.tensor(wide(mine)), stock))
        # Where a row has one key the gradient is zero, and both errors are f32's.
        assert error <= 2 * stock_error + 2.0**-20 * np.linalg.norm(wide(grad)) * q.shape[3] ** 0.5, name


FUSED = calls((F16, BF16), ("causal", "window", "scale", "mask", "kv_lengths", "segment_ids"))


@seeded(3)
@given(FUSED)
def test_gradients_are_as_accurate_as_pytorchs(call):
    assert_within_twice_the_fused_kernels_error(call)


@pytest.mark.long
@seeded(80)
@given(FUSED)
def test_gradients_are_as_accurate_as_pytorchs_at_length(call):
    assert_within_twice_the_fused_kernels_error(call)


_SHOWN = np.arange(80) != 45
HIDING = {  # the options, and the queries that see key 45 and the keys that those see
    "causal": (dict(causal=True), slice(45, 80), slice(0, 80)),
    "boolean mask": (dict(mask=_SHOWN), slice(0), slice(0)),
    "added mask and cap": (dict(mask=np.where(_SHOWN, 0.5, -np.inf).astype(F32), softcap=5.0), slice(0), slice(0)),
    "segments": (dict(segment_ids=np.arange(80)[None] // 30), slice(30, 60), slice(30, 60)),
}


@pytest.mark.parametrize(
    "name", ["boolean mask", *(pytest.param(it, marks=pytest.mark.long) for it in HIDING if "boolean" not in it)]
)
def test_a_hidden_nan_stays_out_of_the_gradients(device, name):
    (options, queries, keys), (q, k, v) = HIDING[name], operands(queries=80, keys=80, dim=32)
    wanted = exactly(grad := normal(*q.shape, seed=5), q, k, v, options)[2]
    k[:, :, 45, 1], v[:, :, 45, 2] = np.nan, np.inf
    results = attention(q, k, v, **options, hide_nans=True, return_lse=True)
    assert np.isnan(attention_backward(grad, q, k, v, *results, **options, wrt=("q",))[0][:, :, 0]).any()
    found = attention_backward(grad, q, k, v, *results, **options, hide_nans=True, wrt=tuple(wanted))
    for gradient, exact, reached in zip(found[:3], wanted.values(), (queries, keys, keys), strict=False):
        assert np.isnan(gradient[:, :, reached]).all()
        gradient[:, :, reached] = exact[:, :, reached]
        assert_close(gradient, exact.numpy(), TOLERANCES[F16])
    if "mask" in wanted:
        assert_close(found[3], wanted["mask"].numpy(), TOLERANCES[F16])


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_89", "sm_90a"])
@pytest.mark.parametrize("dim", [128, 256, 512])
def test_hiding_nans_fits_every_head(target, dim):
    q, k, v = operands(dim=dim)
    with emmy.options(target=target, hide_nans=True):
        kernels = emmy.compile(attention_backward, q, q, k, v, q, np.empty(q.shape[:3], F32), causal=True)
    assert all(kernel.ptx for kernel in kernels)


def test_a_row_that_is_all_faint_averages_its_gradient():
    """Its log-sum-exp has lost log(keys), so weights that came from it alone would each be 1."""
    q, k, v = operands(queries=3, keys=40, dim=32)
    mask, grad = np.full((1, 40), -1e9, F32), np.ones_like(q)
    (dv,) = attention_backward(grad, q, k, v, *attention(q, k, v, mask=mask, return_lse=True), mask=mask, wrt=("v",))
    np.testing.assert_allclose(dv, 2 * 3 / 40, rtol=1e-3)


@pytest.mark.parametrize("empty", ["queries", "keys", "batch"])
def test_nothing_to_attend_gives_zeros(empty):
    q, k, v = operands(**SHAPE | {empty: 0})
    out, lse = attention(q, k, v, return_lse=True)
    into = [np.ones_like(x) for x in (q, k, v)]
    attention_backward(np.ones_like(out), q, k, v, out, lse, into=into)
    assert not any(x.any() for x in into)
