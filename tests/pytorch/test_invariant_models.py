"""Under `batch_invariant`, a sequence gets the same bits through a whole model, alone and in any batch."""

import pytest
import torch
from compiled import compiled
from small_models import assert_as_accurate, build, logits_of, tokens

import emmy
import emmy.torch

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]


def is_invariant(model, place, length=5, padding=14, steps=3):
    """A prompt and some steps: alone, and with padding in front beside two longer sequences."""
    ids = tokens(3, padding + length + steps, place)
    mask = (torch.arange(ids.shape[1], device=place) >= ids.new_tensor([[padding], [0], [3]])).long()
    alone = logits_of(model, ids[:1, padding:], [length] + [1] * steps)
    together = logits_of(model, ids, [padding + length] + [1] * steps, mask)
    assert "forward" in emmy.torch.report(model).replaced
    return all(
        torch.equal(one[0], all_of_them[: one.shape[1]]) for one, all_of_them in zip(alone, together, strict=True)
    )


@pytest.mark.parametrize(
    ("name", "target"), [("llama", "sm_90a"), ("gemma", "sm_120"), ("experts", "sm_89"), ("gpt2", "sm_90a")]
)
def test_a_prompt_and_its_steps(place, name, target):
    model = emmy.torch.accelerate(
        build(name, place=place), batch_invariant=True, target=target if place == "cpu" else None
    )
    assert is_invariant(model, place)


def test_a_block_around_the_calls_makes_the_difference(place):
    model = emmy.torch.accelerate(build("llama", place=place))
    assert not is_invariant(model, place, length=60, steps=0)
    with emmy.options(batch_invariant=True):
        assert is_invariant(model, place, length=60, steps=0)
        assert_as_accurate(model, build("llama", place=place), lambda it: logits_of(it, tokens(1, 60, place), [60]))


def test_the_back_end_cuts_no_sum_by_its_rows(place):
    x = torch.randn(200, 40_000, generator=torch.Generator().manual_seed(0)).to(place)
    fast, _ = compiled(lambda x: x.sum(1), dynamic=False)
    assert not torch.equal(fast(x[:4]), fast(x)[:4])
    with emmy.options(batch_invariant=True):
        assert torch.equal(fast(x[:4]), fast(x)[:4])
