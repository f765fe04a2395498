"""A step's attention on the fake driver, as a model's layers call it."""

import numpy as np
import pytest

import emmy
from emmy.graph.library import paging
from emmy.runtime.arrays import foreign

TOKENS, SEQUENCES, KEYS = 4, 2, 8


@pytest.mark.parametrize("kind", ["decode", pytest.param("mixed", marks=pytest.mark.long)])
def test_each_layer_replays_the_first_on_its_own_pages(fake, monkeypatch, tmp_path, kind):
    """The layers' keys and values are interleaved in one array, as transformers keeps them."""
    monkeypatch.setattr(foreign.Foreign, "empty", lambda _, shape, dtype, device: array(*shape, dtype=dtype.carrier))

    def array(*shape, dtype=np.float16):
        return emmy.view(fake.array(shape, dtype))

    decode = (TOKENS,), (TOKENS, 2), (TOKENS,)
    mixed = (TOKENS,), (SEQUENCES, 2), (SEQUENCES,), (TOKENS,), (SEQUENCES + 1,), (KEYS,), (KEYS,), (1,), (TOKENS,)
    places = paging.Places(*(array(*shape, dtype=np.int32) for shape in (decode if kind == "decode" else mixed)))
    (q, k, v, out), cache, runs = (array(TOKENS, 1, 64) for _ in range(4)), array(1024, 1, 64), []

    def layer(keys, values, q, k, v, out, *places):
        runs.append(True)
        options = dict(page=64, window=None if kind == "decode" else 5, scale=0.1, softcap=None)
        paging.attend_to_pages(q, k, v, keys, values, out, None, *places, **options)

    def launches(function, number):
        start, known = len(fake.launches), set(fake.memory)
        function(*(cache[64 * (2 * number + it) :][:512] for it in range(2)), q, k, v, out, *places)
        fresh = [(address, fake.memory[address].end) for address in set(fake.memory) - known]
        return [
            (
                one.ptx,
                one.grid,
                [
                    n
                    for n in (*one.numbers, *(it.address for it in one.maps))
                    if not any(low <= n < high for low, high in fresh)
                ],
            )
            for one in fake.launches[start:]
        ]

    replayed = emmy.replayed(layer, after=0)
    with emmy.options(cache_dir=tmp_path):
        found = [launches(replayed, number) for number in range(3)]
        assert len(runs) == 1 and found[1] != found[2] == launches(layer, 2)
