"""Bad arguments get an error that names them, and nothing is written."""

import numpy as np
import pytest
from samples import BF16, F16, F32

import emmy
from emmy.ops import attention, attention_backward


def ones(*shape, dtype=F16):
    return np.ones(shape, dtype)


Q, KV = ones(2, 4, 5, 64), ones(2, 2, 9, 64)
MISTAKES = [
    (dict(k=ones(2, 3, 9, 64), v=ones(2, 3, 9, 64)), "4 heads, which is no multiple of the 3"),
    (dict(k=ones(2, 0, 9, 64), v=ones(2, 0, 9, 64)), "no multiple of the 0"),
    (dict(v=KV.astype(BF16)), "are f16, f16 and bf16. Convert them to one dtype"),
    (dict(k=KV.astype(np.int32)), "`k` has dtype i32"),
    (dict(q=Q[0]), "`q` .* must have four axes"),
    (dict(q=Q[:1]), "batch and dim must match"),
    (dict(q=Q[..., :32]), "batch and dim must match"),
    (dict(v=KV[:, :, :8]), "batch, heads and length must match"),
    (dict(v=KV[..., :60]), "`v` has heads of 60"),
    (dict(v=ones(2, 2, 9, 520)), "from 8 to 512"),
    (dict(mask=ones(5, 8)), r"`mask` has shape \(5, 8\), which does not broadcast to .*\(2, 4, 5, 9\)"),
    (dict(mask=ones(1, 2, 4, 5, 9)), "does not broadcast"),
    (dict(mask=ones(5, 9, dtype=np.int32)), "`mask` has dtype i32. Convert it to bool"),
    *[(dict(window=window), "`window` must be an integer of 1 or more") for window in (0, -1, 2.5, True, (3, 0))],
    *[(dict(scale=scale), "`scale` must be a number") for scale in (np.nan, np.inf, 1e39, 10**400, "1")],
    *[(dict(softcap=cap), "`softcap` must be a finite number above zero") for cap in (0, -1.0, np.inf, np.nan)],
    *[(dict(causal=flag), "`causal` must be True or False") for flag in ("top_left", ones(5, 9, dtype=bool))],
    (dict(kv_lengths=np.array([3])), r"`kv_lengths` .* shape \(2,\)"),
    (dict(kv_lengths=ones(2)), "`kv_lengths` is f16"),
    (dict(kv_lengths=[3, 4]), "`kv_lengths`"),
    (dict(score_mod=3), "`score_mod` must be a function"),
    (dict(score_mod=lambda scores: scores), r"It must take \(scores, batch, head, q_index, k_index\)"),
    (dict(score_mod=lambda scores, *_: scores > 0), "`score_mod` must return floats"),
    (dict(score_mod=lambda scores, *_: scores[None]), "`score_mod` must return floats"),
    (dict(score_mod=lambda scores, *_: scores / scores.max(1, keepdims=True)), "element by element"),
    (dict(out=ones(2, 4, 5, 32)), "`out` has shape"),
    (dict(out=Q), "`out` overlaps `q`"),
    (dict(lse=ones(2, 4, 6, dtype=F32)), r"`lse` has shape .* call for \(2, 4, 5\)"),
    (dict(q=ones(2, 4, 5, 584), k=ones(2, 2, 9, 584)), "from 8 to 576"),
    (dict(segment_ids=ones(2, 5, dtype=int)), r"the keys call for .* pass the pair \(q_ids, k_ids\)"),
    (dict(segment_ids=(ones(2, 5), ones(2, 9))), "`segment_ids` is f16"),
    (dict(segment_ids=(ones(2, 5, dtype=int),)), "`segment_ids` has 1 items"),
    (dict(page_table=ones(2, 3, dtype=int)), "`page_table` needs `kv_lengths`"),
    (dict(page_table=ones(3, 3, dtype=int), kv_lengths=ones(2, dtype=int)), "a row of pages for each of the 2"),
    (dict(sinks=ones(2)), r"a logit for each query head: shape \(4,\)"),
    *[(dict(dropout=rate, seed=1), "`dropout` must be a number from 0") for rate in (1, -0.1, np.nan, "0.1")],
    *[(dict(dropout=0.1, seed=seed), "`dropout` needs a `seed`") for seed in (None, 1.5, ones(2, dtype=int))],
    (dict(score_args=(ones(4),)), "no `score_mod` to take it"),
    (dict(score_mod=lambda scores, *_: scores, score_args=ones(4)), "Pass a tuple of arrays"),
    (dict(score_mod=lambda s, b, h, i, j: s, score_args=(ones(4),)), "and then the `score_args`"),
    (dict(k_scale=ones(4)), r"one for each key head: shape \(2,\)"),
    (dict(v_scale=np.inf), "`v_scale` must be a number"),
]


@pytest.mark.parametrize(("changes", "message"), MISTAKES)
def test_mistakes(changes, message):
    arguments = dict(q=Q, k=KV, v=2 * KV, out=np.ones_like(Q)) | changes
    with pytest.raises(emmy.EmmyError, match=message) as caught:
        attention(**arguments)
    assert {caught.value.location.file, *(str(entry.path) for entry in caught.traceback)} == {__file__}
    assert (arguments["out"] == 1).all()


BACKWARD_MISTAKES = [
    (dict(grad=ones(2, 4, 5, 32)), "`grad` has shape"),
    (dict(grad=Q.astype(F32)), "`grad` has dtype f32. Convert it to f16"),
    (dict(lse=ones(2, 4, 5)), "`lse` has dtype f16"),
    (dict(is_causal=True), "no option `is_causal`. It takes causal"),
    *[(dict(wrt=wrt), "`wrt` is .* must be a tuple of different names") for wrt in ("q", ("sinks",), ("q", "q"))],
    (dict(wrt=("mask",), mask=ones(5, 9, dtype=bool)), "only if it is given as floats"),
    (dict(wrt=("q", "k")), r"an array for each of \('q', 'k'\)"),
    (dict(into=(Q,)), r"`into\[0\]` overlaps `grad`"),
]


@pytest.mark.parametrize(("changes", "message"), BACKWARD_MISTAKES)
def test_mistakes_in_the_backward_pass(changes, message):
    arguments = dict(grad=Q, q=Q, k=KV, v=KV, out=Q, lse=ones(2, 4, 5, dtype=F32), wrt=("q",), into=(np.ones_like(Q),))
    with pytest.raises(emmy.EmmyError, match=message):
        attention_backward(**arguments | changes)
    assert (arguments["into"][0] == 1).all()
