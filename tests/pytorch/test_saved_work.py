"""An operator saves what its loops have made, where that is small, and its backward pass goes on from there."""

import pytest

import emmy
from emmy.bench.gradients import kernels

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint

import emmy.torch  # noqa: E402

TILES = {"BM": 32, "BN": 32, "BK": 32}
product = emmy.torch.register(
    "tests::product", kernels.matmul_gelu, lambda a, b: a.new_empty(len(a), b.shape[1]), **TILES
)
attend = emmy.torch.register("tests::attend", kernels.attention, lambda q, k, v: torch.empty_like(q), BM=32, BN=32)


def leaves(place, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.randn(shape, generator=generator) / 3).to(place, torch.bfloat16).requires_grad_() for shape in shapes
    ]


def saved_bytes(operator, inputs):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: sizes.append(it.nbytes) or it, lambda it: it):
        operator(*inputs)
    return sum(sizes) - sum(it.nbytes for it in inputs)


@pytest.mark.parametrize(
    "operator, kernel, shapes, constants",
    [
        (product, kernels.matmul_gelu, [(60, 100), (100, 50)], TILES),
        (attend, kernels.attention, [(2, 60, 32)] * 3, {"BM": 32, "BN": 32}),
    ],
)
def test_saving_changes_no_bit(place, operator, kernel, shapes, constants):
    inputs = leaves(place, *shapes)
    assert saved_bytes(operator, inputs) > 0
    out, plain = operator(*inputs), [it.detach() for it in inputs]
    assert torch.equal(out, operator(*plain))
    (grad,) = (it.detach() for it in leaves(place, out.shape))
    wrt = kernel._parameters.names[:-1]
    recomputed = emmy.vjp(kernel, *plain, out.detach(), cotangents={"out": grad}, wrt=wrt, **constants)
    for result in (out, out, checkpoint(operator, *inputs, use_reentrant=False)):
        assert all(map(torch.equal, torch.autograd.grad(result, inputs, grad, retain_graph=True), recomputed))


def test_the_backward_pass_has_one_product_for_each_gradient():
    inputs = leaves("cpu", (60, 100), (100, 50))
    out = product(*inputs)
    launched = emmy.compile(torch.autograd.grad, out, inputs, torch.ones_like(out))
    assert [it.ir("simplify").count(" dot ") for it in launched] == [0, 1, 1]


def test_nothing_much_larger_than_the_inputs_is_saved():
    inputs = leaves("cpu", (128, 16), (16, 128))
    assert saved_bytes(product, inputs) == 0
    assert all(it.any() for it in torch.autograd.grad(product(*inputs).sum(), inputs))


def test_a_users_own_backward_pass_costs_no_saving():
    own = emmy.torch.register("tests::own_product", kernels.matmul_gelu, lambda a, b: a.new_empty(60, 50), **TILES)
    own.register_autograd(lambda ctx, grad: (None, None))
    inputs = leaves("cpu", (60, 100), (100, 50))
    stores = ([it.ir("simplify").count("store") for it in emmy.compile(op, *inputs)] for op in (own, product))
    assert list(stores) == [[1], [2]]
