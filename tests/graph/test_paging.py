"""One step of continuous batching, in which a prompt starts, one goes on, two sequences decode, and padding follows."""

import numpy as np
import pytest
from attention_reference import TOLERANCES, exact

from emmy.graph.library.paging import Places, attend_to_pages
from emmy.testing import compare

PAGE, HEADS, DIM, PADDING = 8, 2, 16, 3
PASTS, COUNTS = [0, 11, 19, 1], [5, 1, 14, 1]


@pytest.mark.parametrize("window", [None, pytest.param(9, marks=pytest.mark.long)])
def test_each_token_sees_its_own_sequence(device, window):
    random, page = np.random.default_rng(0), 1 if window else PAGE
    sequences = [
        [random.standard_normal((past + count, heads, DIM)).astype(np.float16) for heads in (HEADS, 1, 1)]
        for past, count in zip(PASTS, COUNTS, strict=True)
    ]
    slots = (random.permutation(20).reshape(4, 5, 1) * PAGE + np.arange(PAGE)).reshape(4, -1).astype(np.int32)
    cache = np.full((2, 20 * PAGE, 1, DIM), np.nan, np.float16)
    table, lengths, past_slots, past_owners, oldest = np.full((4, 40 // page), -1, np.int32), [], [], [], []
    for number, ((_, k, v), past, count) in enumerate(zip(sequences, PASTS, COUNTS, strict=True)):
        first = max(past - window + 1, 0) if window else 0
        cache[:, slots[number, first:past]] = k[first:past], v[first:past]
        entries = slots[number, first:past:page] // page
        table[number, : len(entries)] = entries
        lengths.append((past - first) * (count == 1))
        oldest += [len(past_slots) + position - first - (window or 0) + 1 for position in range(past, past + count)]
        past_slots += [*slots[number, first:past]] * (count > 1) + [-1]
        past_owners += [number] * (past - first) * (count > 1) + [5]

    def new(rows, fill):
        parts = [it[past : past + count] for it, past, count in zip(rows, PASTS, COUNTS, strict=True)]
        return np.concatenate([*parts, np.full((PADDING, *parts[0].shape[1:]), fill, parts[0].dtype)])

    q, k, v = (new(rows, 1) for rows in zip(*sequences, strict=True))
    owners, starts = np.repeat(range(5), [*COUNTS, PADDING]), np.cumsum([0, *COUNTS])
    numbers = (
        lengths,
        owners,
        starts,
        past_slots,
        past_owners,
        [len(past_slots)],
        *[oldest + [0] * PADDING] * bool(window),
    )
    places, out = Places(new(slots, -1), table, *(np.array(it, np.int32) for it in numbers)), np.zeros_like(q)
    before = cache.copy()
    attend_to_pages(q, k, v, *cache, out, None, *places, page=page, window=window, scale=None, softcap=None)

    wanted = [exact(*(x.transpose(1, 0, 2)[None] for x in it), causal=True, window=window)[0] for it in sequences]
    wanted = new([it[0].transpose(1, 0, 2) for it in wanted], 1)
    assert compare(out, wanted).relative <= TOLERANCES["float16"]
    before[:, places.slots[:-PADDING]] = k[:-PADDING], v[:-PADDING]
    np.testing.assert_array_equal(cache, before)
