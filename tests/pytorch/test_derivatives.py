"""Autograd, forward-mode AD and `torch.func` give PyTorch's result through every operator and accelerated model."""

import copy

import pytest
import torch
from small_models import assert_as_accurate, build, tokens
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import emmy.torch
from emmy.testing import assert_close

pytestmark = pytest.mark.sampled(3)


def normal(place, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(place, torch.float16)


def plain_attention(q, k, v, seen, bias=0.0, cap=None):
    scores = q @ k.repeat_interleave(2, 1).mT * 8**-0.5
    scores = (scores if cap is None else cap * (scores / cap).tanh()) + bias
    return scores.masked_fill(~seen.to(q.device), -torch.inf).softmax(-1) @ v.repeat_interleave(2, 1)


EARLIER = torch.ones(3, 5, dtype=torch.bool).tril(2)
HEADS = [(1, 2, 3, 8), (1, 1, 5, 8), (1, 1, 5, 8)]
OPERATORS = {
    "matmul": (emmy.torch.matmul, torch.matmul, [(2, 3, 8), (8, 4)]),
    "linear": (emmy.torch.linear, functional.linear, [(3, 8), (4, 8), (4,)]),
    "torch.ops": (lambda x, weight: torch.ops.emmy.linear(x, weight, None, ""), functional.linear, [(3, 8), (4, 8)]),
    "rms_norm": (emmy.torch.rms_norm, lambda x, weight: functional.rms_norm(x, (8,), weight, 1e-6), [(3, 8), (8,)]),
    "causal attention": (
        lambda q, kv: emmy.torch.attention(q, kv, kv, causal=True),
        lambda q, kv: plain_attention(q, kv, kv, EARLIER[:, 2:]),
        [(1, 2, 3, 8), (1, 1, 3, 8)],
    ),
    "capped attention in a window": (
        lambda q, k, v: emmy.torch.attention(q, k, v, window=2, softcap=1.5),
        lambda q, k, v: plain_attention(q, k, v, EARLIER.triu(1), cap=1.5),
        HEADS,
    ),
    "attention with a bias and lengths": (
        lambda q, k, v, bias: emmy.torch.attention(
            q, k, v, mask=bias, causal=True, kv_lengths=torch.tensor([4], device=q.device)
        ),
        lambda q, k, v, bias: plain_attention(q, k, v, EARLIER.tril(1), bias),
        [*HEADS, (3, 5)],
    ),
}


def energy(function):
    return lambda *inputs: function(*inputs).sin().sum()


def stacked(x):
    return torch.stack([x, x.flip(-1)])


def dual(function, *inputs):
    """Only the last input has a tangent, and gradients are off, as in a model's inference."""
    with forward_ad.dual_level(), torch.no_grad():
        return forward_ad.unpack_dual(function(*inputs[:-1], forward_ad.make_dual(inputs[-1], inputs[-1].cos())))


def backward(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(energy(function)(*inputs), inputs)


def backward_twice(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    (gradient,) = torch.autograd.grad(energy(function)(*inputs), inputs[0], create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), inputs)


WAYS = {
    "jvp": lambda f, *xs: func.jvp(f, xs, tuple(x.cos() for x in xs)),
    "jacfwd": lambda f, *xs: [func.jacfwd(f)(*xs)],
    "jacrev": lambda f, *xs: [func.jacrev(f, len(xs) - 1)(*xs)],
    "grad": lambda f, *xs: func.grad(energy(f), tuple(range(len(xs))))(*xs),
    "vmap": lambda f, *xs: [func.vmap(f)(*map(stacked, xs))],
    "vmap of grad": lambda f, x, *xs: [func.vmap(lambda x: func.grad(energy(f))(x, *xs))(stacked(x))],
    "hessian": lambda f, *xs: [func.hessian(energy(f))(*xs)],
    "dual": dual,
    "backward": backward,
    "backward twice": backward_twice,
    "batched backward": lambda f, *xs: torch.autograd.functional.jacobian(f, xs, vectorize=True),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", OPERATORS)
def test_operators(place, name, way):
    ours, theirs, shapes = OPERATORS[name]
    inputs = [normal(place, *shape) / 2 for shape in shapes]
    exact = WAYS[way](theirs, *(x.double() for x in inputs))
    for result, wanted in zip(WAYS[way](ours, *inputs), exact, strict=True):
        assert result.dtype is torch.float16
        assert_close(result, wanted, 4e-3)


def test_a_query_that_sees_no_key_has_no_derivative(place):
    q, k, v = (normal(place, *shape) for shape in HEADS)
    mask = (EARLIER & torch.tensor([[False], [True], [True]])).to(place)
    for way in ("jvp", "grad", "backward"):
        results = WAYS[way](lambda q: emmy.torch.attention(q, k, v, mask=mask), q)
        assert all(result.isfinite().all() and result.any() and not result[:, :, 0].any() for result in results)


@pytest.mark.parametrize("way", ["jvp", "grad", "vmap", "dual"])
@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_models(place, name, way):
    stock = build(name, place=place).requires_grad_(False)
    model, embedded = emmy.torch.accelerate(copy.deepcopy(stock)), normal(place, 1, 4, 64)

    def run(one):
        with sdpa_kernel(SDPBackend.MATH):  # the stock model's fused attention has no forward derivative
            return WAYS[way](lambda x: one(inputs_embeds=x).logits, embedded.to(one.dtype))

    assert_as_accurate(model, stock, run)
    assert not emmy.torch.report(model).replaced


def test_derivatives_by_the_weights_and_under_torch_compile(place):
    stock, x = nn.Linear(8, 4, device=place), normal(place, 3, 8).float()
    layer = emmy.torch.accelerate(copy.deepcopy(stock))

    def tangent(one):
        weights = {"weight": stock.weight.detach()}
        return func.jvp(lambda weights: func.functional_call(one, weights, x), (weights,), (weights,))[1]

    assert_close(tangent(layer), tangent(stock), 1e-6)
    compiled = torch.compile(lambda x: func.jvp(layer, (x,), (x,))[1], backend="aot_eager")
    assert_close(compiled(x), x @ stock.weight.T, 1e-6)


@pytest.mark.parametrize(
    ("name", "dtype", "how"),
    [
        ("llama", torch.float16, "eager"),
        ("gemma", torch.bfloat16, "eager"),
        ("gpt2", torch.float16, "dropout"),
        ("llama", torch.float16, "checkpoints"),
        ("llama", torch.float16, "compiled"),
    ],
    ids=str,
)
def test_a_model_trains(place, name, dtype, how):
    stock, ids = build(name, dtype, place).train(), tokens(2, 6, place)
    if how == "checkpoints":
        stock.gradient_checkpointing_enable()
    model = emmy.torch.accelerate(copy.deepcopy(stock))

    def run(one):
        forward = torch.compile(one, fullgraph=True, backend="aot_eager") if how == "compiled" and one is model else one
        torch.manual_seed(0)
        forward(ids, labels=ids, use_cache=False).loss.backward()
        return [torch.cat([weight.grad.flatten() for weight in one.parameters()])]

    if how == "dropout":  # a GPU draws other numbers in another dtype
        assert_close(*run(model), *run(stock), 5e-3)
        assert "dropout" in emmy.torch.report(model).left["attention"]
    else:
        assert_as_accurate(model, stock, run)
