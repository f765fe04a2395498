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
    out = operator(*inputs)
    return sum(it.nbytes for it in out.grad_fn.saved_tensors[len(inputs) :])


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


def test_checkpointing_may_recompute_under_other_options():
    inputs = leaves("cpu", (60, 100), (100, 50))
    expected = torch.autograd.grad(product(*inputs).sum(), inputs)
    with emmy.options(tune=True):
        out = checkpoint(product, *inputs, use_reentrant=False)
        assert saved_bytes(product, inputs) == 0
    assert all(map(torch.equal, torch.autograd.grad(out.sum(), inputs), expected))
    assert saved_bytes(product, inputs) > 0


@emmy.kernel
def squares(x, out, spare):
    for rows in emmy.grid(x.shape[0], tile=4):
        total = emmy.zeros(4)
        for cols in emmy.tiles(x.shape[1], 8):
            total += (x[rows, cols] * x[rows, cols]).sum(1)
        out[rows] = total * total


def test_an_absent_output_and_lazy_tensors():
    operator = emmy.torch.register("tests::squares", squares, lambda x: (x.new_empty(len(x)), None))
    z = torch.complex(torch.ones(6, 16), torch.full((6, 16), 0.5)).requires_grad_()
    out, _ = operator(z.conj().imag)
    assert len(out.grad_fn.saved_tensors) == 2
    assert (torch.autograd.grad(out.sum(), z, retain_graph=True)[0] == 8j).all()
    assert not torch.autograd.grad(out.sgn().sum(), z)[0].any()


def test_a_print_outside_the_grid_runs_once(capfd):
    @emmy.kernel
    def noisy(x, out):
        emmy.print("first", x[0, 0])
        squares.function(x, out, None)

    emmy.torch.register("tests::noisy", noisy, lambda x: x.new_empty(len(x)))(torch.ones(16, 16, requires_grad=True))
    assert capfd.readouterr().out.count("first") == 1


def test_open_tiles_leave_the_backward_pass_room():
    a, b = (torch.empty(4096, 4096, dtype=torch.float16, requires_grad=True) for _ in "ab")
    operator = emmy.torch.register("tests::open", kernels.matmul_gelu, lambda a, b: torch.empty_like(a))
    with emmy.options(target="sm_90a"):
        (saving,), (plain,) = emmy.compile(operator, a, b), emmy.compile(operator, a.detach(), b.detach())
    assert "f32[128, 128]" in saving.ir("simplify") and "f32[128, 128]" not in plain.ir("simplify")
