"""`accelerate` on any model: linear layers, the attention interface, the report, and undoing it."""

import copy

import pytest
import torch
import transformers
from small_models import WINDOW, assert_as_accurate, build, logits_of, tokens
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import emmy
from emmy.torch import accelerate, report, restore

FAMILIES = ["llama", "mistral", "neox", "gpt2", "gemma"]
PIECES = [WINDOW + 2, 1, 3]


def pair(name, place="cpu"):
    stock = build(name, place=place)
    return accelerate(copy.deepcopy(stock)), stock


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("padding", ["none", "left and right"])
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_logits(place, name, padding, kind, unfused):
    ids, mask = tokens(2, sum(PIECES), place), None
    if padding != "none":
        mask = torch.ones_like(ids)
        mask[0, :4] = mask[1, PIECES[0] - 3 : PIECES[0]] = 0

    def run(model):
        cache = transformers.StaticCache(model.config, max_cache_len=16) if kind == "static" else None
        return logits_of(model, ids, PIECES, mask, cache)

    assert_as_accurate(*pair(name, place), run)


@pytest.mark.parametrize("name", ["llama", "gemma"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(place, name, cache, unfused):
    ids = tokens(2, 5, place)
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    how = dict(attention_mask=mask, max_new_tokens=5, cache_implementation=cache, disable_compile=True)
    ours, theirs = (model.generate(ids, **how) for model in pair(name, place))
    assert ours.tolist() == theirs.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_generate_compiles_itself_with_a_static_cache(name):
    (model, stock), ids = pair(name, "cuda"), tokens(1, 3, "cuda")
    ours = model.generate(ids, max_new_tokens=5, cache_implementation="static")
    assert ours.tolist() == stock.generate(ids, max_new_tokens=5).tolist()


@pytest.mark.parametrize("name", ["neox", "gpt2", "gemma"])
def test_no_product_is_left_to_pytorch(name, unfused):
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            # RoPE's angles are an outer product.
            if not (operator.__name__.startswith("bmm") and args[0].shape[-1] == 1):
                seen.append(operator.__name__)
            return operator(*args, **kwargs or {})

    for model, expected in zip(pair(name), (False, True), strict=True):
        seen = []
        with Operators():
            logits_of(model, tokens(1, 5), [5])
        assert any("mm." in one or "scaled_dot" in one for one in seen) == expected


@pytest.mark.parametrize("name", ["mistral", pytest.param("gemma", marks=pytest.mark.long)])
@torch.no_grad()
def test_the_whole_model_compiles_to_one_graph(place, name):
    model, stock = pair(name, place)
    compiled, ids = torch.compile(model, fullgraph=True, backend="aot_eager"), tokens(1, WINDOW + 2, place)
    assert_as_accurate(compiled, stock, lambda one: [one(ids, use_cache=False).logits])


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma"])
def test_the_state_dict_stays_and_restore_undoes_all(name):
    stock = build(name)
    model = copy.deepcopy(stock)
    parameters, ids = list(model.parameters()), tokens(1, 5)
    assert accelerate(accelerate(model, accumulate="hybrid")) is model
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == list(stock.state_dict())
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    restore(model)
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(logits_of(model, ids, [5])[0], logits_of(stock, ids, [5])[0])


def test_the_report():
    class Scaled(nn.Linear):
        pass

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), Scaled(8, 8), nn.Linear(8, 8).double(), nn.Conv1d(8, 8, 1))
    assert str(report(accelerate(model))).splitlines() == [
        "Replaced linear layer: 0 and 1 more",
        "Left linear layer, as its class, Scaled, may compute something else: 2",
        "Left linear layer, as its weight is torch.float64, not f16, bf16 or f32: 3",
        "Left Conv1d, as it is no linear layer: 4",
    ]
    assert "not f16 or bf16" in report(accelerate(build("llama", torch.float32))).left["attention"]
    assert not report(pair("gemma")[0]).left


def test_autocast(place):
    layer, x = nn.Linear(64, 32, device=place), torch.randn(4, 64, device=place)
    with torch.autocast(place, torch.bfloat16):
        expected = layer(x)
        torch.testing.assert_close(accelerate(layer)(x), expected, rtol=0.02, atol=0.02)


def test_mistakes_change_nothing():
    layer = nn.Linear(8, 8)
    with pytest.raises(emmy.EmmyError, match="Did you mean 'accumulate'"):
        accelerate(layer, acumulate="hybrid")
    assert type(layer) is nn.Linear
    with pytest.raises(emmy.EmmyError, match="has not been accelerated"):
        report(layer)
    with pytest.raises(emmy.EmmyError, match="not a str"):
        accelerate("google/gemma-4-12B")
