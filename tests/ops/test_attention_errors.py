"""Bad arguments get an error that names them, and nothing is written."""

import numpy as np
import pytest
from samples import BF16, F16, F32

import emmy
from emmy.ops import attention


def ones(*shape, dtype=F16):
    return np.ones(shape, dtype)


Q, KV = ones(2, 4, 5, 64), ones(2, 2, 9, 64)
MISTAKES = [
    (dict(k=ones(2, 3, 9, 64), v=ones(2, 3, 9, 64)), "4 heads, which is no multiple of the 3"),
    (dict(k=ones(2, 0, 9, 64), v=ones(2, 0, 9, 64)), "no multiple of the 0"),
    (dict(v=KV.astype(BF16)), "are f16, f16 and bf16. Convert them to one dtype"),
    (dict(q=Q.astype(F32), k=KV.astype(F32), v=KV.astype(F32)), "Convert them to f16 or bf16"),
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
]


@pytest.mark.parametrize(("changes", "message"), MISTAKES)
def test_mistakes(changes, message):
    arguments = dict(q=Q, k=KV, v=2 * KV, out=np.ones_like(Q)) | changes
    with pytest.raises(emmy.EmmyError, match=message) as caught:
        attention(**arguments)
    assert {caught.value.location.file, *(str(entry.path) for entry in caught.traceback)} == {__file__}
    assert (arguments["out"] == 1).all()
