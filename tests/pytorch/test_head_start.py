"""A decode step starts before the host has checked its call, so a call that is not the next step must lose nothing."""

import copy

import pytest
import torch
from small_models import build, cache_argument, tokens

import emmy
from emmy.testing import assert_close
from emmy.torch import accelerate
from emmy.torch.capture import decode

pytestmark = pytest.mark.gpu


def crop(model, cache):
    cache.crop(-2)


def reorder(model, cache):
    cache.reorder_cache(torch.tensor([1, 0], device="cuda"))


def hook(model, cache):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: -out)


def replace_a_weight(model, cache):
    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)


@pytest.mark.parametrize("change", [lambda *_: None, crop, reorder, hook, replace_a_weight])
@torch.no_grad()
def test_a_change_between_two_steps(monkeypatch, change):
    def steps(model):
        cache, found = model(ids[:, :4])[name], []
        for position in range(4, 12):
            if position == 9:
                change(model, cache)
            found.append(model(input_ids=ids[:, position, None], **{name: cache}).logits)
        return torch.cat(found, 1)

    started, start = [], decode.Run.start
    monkeypatch.setattr(decode.Run, "start", lambda *given: started.append(start(*given)) or started[-1])
    stock, ids = build("llama", torch.float16, "cuda"), tokens(2, 12, "cuda")
    (name,) = cache_argument(stock, None)
    with emmy.options(device="cuda"):
        assert_close(steps(accelerate(copy.deepcopy(stock))), steps(stock), 4e-3)
    assert sum(map(bool, started)) >= 3
    assert change not in (crop, reorder) or started[4] is None
