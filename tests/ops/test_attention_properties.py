"""Attention over random lengths, heads, options and tilings."""

import numpy as np
from attention_reference import assert_matches, check, exact, operands
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from samples import BF16, F16, F32, normal

import emmy
from emmy.ops.flash.launch import Scoring, launch
from emmy.ops.flash.tiling import Tiling


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def tilted(scores, batch, head, q_index, k_index):
    return scores + 0.25 * ((batch + 2 * head + 3 * q_index + k_index) % 5)


@st.composite
def shapes(draw):
    kv_heads = draw(st.integers(1, 2))
    return dict(
        batch=draw(st.integers(1, 2)),
        heads=kv_heads * draw(st.integers(1, 3)),
        kv_heads=kv_heads,
        queries=draw(st.integers(1, 5) | st.integers(1, 140)),
        keys=draw(st.integers(1, 140) | st.integers(500, 700)),
    )


@st.composite
def calls(draw):
    shape, dims = draw(shapes()), st.sampled_from([64, 8, 72, 200])
    arrays = operands(**shape, dim=draw(dims), value_dim=draw(dims), dtype=draw(st.sampled_from([F16, BF16])))
    mask = normal(*(draw(st.sampled_from([shape[axis], 1])) for axis in ("batch", "heads", "queries", "keys")))
    lengths = st.lists(st.integers(0, shape["keys"]), min_size=shape["batch"], max_size=shape["batch"])
    options = {
        "causal": st.booleans(),
        "window": st.integers(1, shape["keys"] + 1),
        "scale": st.floats(-0.25, 0.25),
        "softcap": st.floats(1, 50),
        "mask": st.sampled_from([mask > -0.5, mask, mask.astype(F32)]),
        "kv_lengths": lengths.map(np.array),
        "score_mod": st.just(tilted),
    }
    return arrays, draw(st.fixed_dictionaries({}, optional=options))


@seeded(7)
@given(calls(), st.sampled_from(["fp32", "hybrid"]))
def test_any_combination_of_options(device, call, accumulate):
    arrays, options = call
    with emmy.options(accumulate=accumulate):
        check(*arrays, **options)


@seeded(4)
@given(shapes(), st.integers(1, 300), st.integers(1, 5), st.booleans(), st.booleans())
def test_any_tiling(device, shape, window, splits, packed, one_section):
    q, k, v = operands(**shape)
    out, lse = np.full_like(q, np.nan), np.full(q.shape[:3], np.nan, F32)
    section = shape["batch"] * shape["kv_heads"] if one_section else 1
    tiling = Tiling(64, 48, splits=splits, packed=packed, section=section)
    launch(*map(emmy.view, (q, k, v, out, lse)), Scoring(0.125, causal=True, window=window), tiling)
    assert_matches(out, lse, *exact(q, k, v, window=window), F16)
