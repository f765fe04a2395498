"""Attention for one step of continuous batching: many sequences' new tokens, packed in a row, over a paged cache."""

import math
from typing import Any, NamedTuple

import emmy
from emmy import Array, Tile, View

_HEADS_AT_ONCE = 8


class Places(NamedTuple):
    """Where a step's tokens lie in the cache. A step with no past has no table, and one that only decodes no owners."""

    slots: Any  # [tokens]: where each new key goes. One outside the cache is dropped.
    table: Any = None  # [sequences, pages], for the sequences that have one new token
    lengths: Any = None  # [sequences]: their keys in the table. With owners, that leaves the new one out.
    owners: Any = None  # [tokens]: each one's sequence
    starts: Any = None  # [sequences + 1]: each one's first token
    past_slots: Any = None  # [keys]: the earlier keys of the sequences with several new tokens, and -1 between them
    past_owners: Any = None  # [keys]
    past_length: Any = None  # [1]: no key lies beyond it
    oldest: Any = None  # [tokens]: under a window, the first of those keys that each one sees


@emmy.replayed
def attend_to_pages(
    q: Any, k: Any, v: Any, keys: Any, values: Any, out: Any, sinks: Any, *arrays: Any, page: int, window: int | None,
    scale: float | None, softcap: float | None,
) -> None:  # fmt: skip
    """Causal attention, which also adds `k` and `v` to the cache.

    `q`, `k`, `v` and `out` are [tokens, heads, dim], `keys` and `values` [slots, heads, dim]. `arrays` are `Places`.
    """
    q, k, v, keys, values, out = map(emmy.view, (q, k, v, keys, values, out))
    at = Places(*(None if array is None else emmy.view(array) for array in arrays))
    scoring: Any = dict(scale=scale, softcap=softcap)
    if at.owners is None:
        _store(k, v, keys, values, at.slots)
        _decode(q, keys, values, out, at, page, sinks=sinks, **scoring)
        return
    lse = None if at.table is None else _empty((1, q.shape[1], q.shape[0]), q, emmy.f32)
    rules: Any = dict(causal=True, window=window, segment_ids=at.owners[None], sinks=sinks)
    queries, new_keys, new_values, results = map(_as_one_sequence, (q, k, v, out))
    emmy.ops.attention(queries, new_keys, new_values, **rules, **scoring, out=results, lse=lse)
    if lse is not None:
        _add_the_past(q, keys, values, out, lse, at, page, scoring)
    _store(k, v, keys, values, at.slots)  # last, since a window's new keys overwrite old ones that this step needs


def _add_the_past(
    q: View, keys: View, values: View, out: View, lse: View, at: Places, page: int, scoring: dict[str, Any]
) -> None:
    """A tile of packed queries would read the keys of all its sequences. So those with one token go apart."""
    sequences, heads = at.table.shape[0], q.shape[1]
    lone_q, lone = (_empty((sequences, *q.shape[1:]), q) for _ in range(2))
    lone_lse, packed, packed_lse = _empty((sequences, heads, 1), lse), _empty(out.shape, out), _empty(lse.shape, lse)
    _take_rows(q, at.starts, lone_q)
    _decode(lone_q, keys, values, lone, at, page, lse=lone_lse, **scoring)
    window: Any = {} if at.oldest is None else dict(score_mod=_within_the_window, score_args=(at.oldest,))
    emmy.ops.attention(
        _as_one_sequence(q), _in_pages(keys, 1), _in_pages(values, 1), page_table=at.past_slots[None],
        kv_lengths=at.past_length, segment_ids=(at.owners[None], at.past_owners[None]), **window, **scoring,
        out=_as_one_sequence(packed), lse=packed_lse,
    )  # fmt: skip
    _merge(out, lse[0], packed, packed_lse[0], lone, lone_lse[..., 0], at.owners, at.starts)


def _decode(q: View, keys: View, values: View, out: View, at: Places, page: int, **options: Any) -> None:
    pages = _in_pages(keys, page), _in_pages(values, page)
    emmy.ops.attention(
        q[:, :, None], *pages, page_table=at.table, kv_lengths=at.lengths, out=out[:, :, None], **options
    )


def _within_the_window(scores: Tile, batch: Tile, head: Tile, query: Tile, key: Tile, oldest: Array) -> Tile:
    return emmy.where(key >= oldest[query], scores, -math.inf)


def _as_one_sequence(tokens: View) -> View:
    return tokens.transpose(1, 0, 2)[None]


def _in_pages(slots: View, size: int) -> View:
    (count, heads, dim), (slot, head, element) = slots.shape, slots.strides
    return slots.as_strided((count // size, heads, size, dim), (slot * size, head, slot, element))


def _empty(shape: tuple[int, ...], like: View, dtype: emmy.DType | None = None) -> View:
    return emmy.view(emmy.empty(shape, dtype or like.dtype, like=like))


@emmy.kernel
def _store(k: Array, v: Array, keys: Array, values: Array, slots: Array) -> None:
    for token, heads in emmy.grid(k.shape[:2], tile=(None, _HEADS_AT_ONCE)):
        slot, key, value = slots[token], k[token, heads, :], v[token, heads, :]
        keys[slot, heads, :], values[slot, heads, :] = key, value


@emmy.kernel
def _take_rows(source: Array, rows: Array, out: Array) -> None:
    for row, heads in emmy.grid(out.shape[:2], tile=(None, _HEADS_AT_ONCE)):
        out[row, heads, :] = source[rows[row], heads, :]


@emmy.kernel
def _merge(
    out: Array, lse: Array, packed: Array, packed_lse: Array, lone: Array, lone_lse: Array, owners: Array, starts: Array
) -> None:
    """Weighs each token's result over the new keys against that over the past ones, by their log-sum-exps."""
    for token, heads in emmy.grid(out.shape[:2], tile=(None, _HEADS_AT_ONCE)):
        owner = owners[token]
        is_lone = starts[owner + 1] - starts[owner] == 1
        past = emmy.where(is_lone, lone[owner, heads, :], packed[token, heads, :]).to(emmy.f32)
        past_lse = emmy.where(is_lone, lone_lse[owner, heads], packed_lse[heads, token])
        share, new = emmy.sigmoid(past_lse - lse[heads, token])[:, None], out[token, heads, :].to(emmy.f32)
        out[token, heads, :] = (new + share * (past - new)).to(out.dtype)
