import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

import emmy
import emmy.torch
from emmy.testing import assert_close


def normal(place, *shape, dtype=torch.float16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(place, dtype)


@emmy.kernel
def affine_kernel(x, gain: float, shift: int, bias, out, *, TILE):
    for span in emmy.grid(x.shape[0], tile=TILE):
        out[span] = x[span] * gain + shift + (0 if bias is None else bias[span])


affine = emmy.torch.register("tests::affine", affine_kernel, lambda x, gain, shift, bias: torch.empty_like(x), TILE=64)


def block(x, weight, norm):
    heads = emmy.torch.linear(emmy.torch.rms_norm(x, norm), weight).unflatten(-1, (2, 32)).transpose(1, 2)
    mixed = emmy.torch.attention(heads, heads, heads, causal=True).transpose(1, 2).flatten(2)
    return affine(emmy.torch.matmul(mixed, weight).flatten(), 0.5, 1, None)


def exact_block(x, weight, norm):
    x, weight = x.double(), weight.double()
    heads = (functional.rms_norm(x, (64,), norm.double(), 1e-6) @ weight.T).unflatten(-1, (2, 32)).transpose(1, 2)
    mixed = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)
    return (mixed @ weight).flatten() * 0.5 + 1


def block_inputs(place, length=6):
    return normal(place, 2, length, 64), normal(place, 64, 64) / 8, normal(place, 64)


def test_eager_and_compiled_with_changing_lengths(place):
    compiled = torch.compile(
        block, fullgraph=True, dynamic=True, backend="inductor" if place == "cuda" else "aot_eager"
    )
    for length in (6, 9):
        inputs = block_inputs(place, length)
        assert_close(block(*inputs), exact_block(*inputs), 2e-3)
        assert torch.equal(compiled(*inputs), block(*inputs))


@pytest.mark.gpu
def test_in_a_cuda_graph():
    inputs, graph = block_inputs("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = block(*inputs)
    inputs[0].normal_()
    graph.replay()
    assert_close(result, exact_block(*inputs), 2e-3)


def test_schemas_and_shape_functions(place):
    x, weight, norm = block_inputs(place)
    heads, operators = x.unflatten(-1, (2, 32)).transpose(1, 2), torch.ops.emmy
    for operator, arguments in [
        (operators.linear, (x, weight, norm, "")),
        (operators.matmul, (x, norm, "")),
        (operators.rms_norm, (x, None, 1e-6)),
        (operators.attention, (heads, heads, heads, None, None, True, 3, None, None, "")),
        (affine, (norm, 2.0, 3, norm)),
    ]:
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("linear", [(2, 3, 16), (8, 16), (8,)]),
        ("linear", [(16,), (8, 16)]),
        ("matmul", [(2, 1, 3, 16), (4, 16, 8)]),
        ("matmul", [(16,), (2, 16, 8)]),
        ("matmul", [(2, 3, 16), (16,)]),
    ],
)
def test_gradients_of_products(place, name, shapes):
    def gradients(function, dtype):
        inputs = [normal(place, *shape).to(dtype).requires_grad_() for shape in shapes]
        return torch.autograd.grad(function(*inputs).square().sum(), inputs)

    exact = gradients({"linear": functional.linear, "matmul": torch.matmul}[name], torch.float64)
    for ours, wanted in zip(gradients(getattr(emmy.torch, name), torch.float32), exact, strict=True):
        assert_close(ours, wanted, 1e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_users_kernel_gets_its_gradient(place, compiled):
    def function(x, other):
        return affine(x, 2.0, 0, other) * x

    inputs = [normal(place, 64).requires_grad_() for _ in range(2)]
    run = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    emmy.testing.check_gradients(run, lambda x, other: (2 * x + other) * x, *inputs)
    run(inputs[0], None).sum().backward()
    assert_close(inputs[0].grad, 4 * inputs[0].detach(), 1e-6)
    with pytest.raises(emmy.EmmyError, match="no gradient of its own"):
        torch.autograd.grad(function(*inputs).sum(), inputs, create_graph=True)


def test_a_users_own_backward_pass_wins(place):
    own = emmy.torch.register("tests::own", affine_kernel, lambda x, a, b, other: torch.empty_like(x), TILE=64)
    own.register_autograd(lambda ctx, grad: (grad * 7, None, None, None))
    x = normal(place, 64).requires_grad_()
    own(x, 2.0, 0, None).sum().backward()
    assert (x.grad == 7).all()


@pytest.mark.parametrize("way", ["jvp", "dual", "grad"])
@pytest.mark.parametrize("is_registered", [True, False])
def test_a_users_kernel_never_drops_a_derivative(place, way, is_registered):
    def function(x):
        if is_registered:
            return affine(x, 2.0, 0, None)
        affine_kernel(x, 2.0, 0, None, out, TILE=64)
        return out

    x, out = normal(place, 64), normal(place, 64)
    function(x), function(x)  # so that the refused call is a warm one
    with pytest.raises(emmy.EmmyError, match=r"torch\.autograd\.Function"):
        if way == "jvp":
            torch.func.jvp(function, (x,), (x,))
        elif way == "grad":
            torch.func.grad(lambda x: function(x).sum())(x)
        else:
            with forward_ad.dual_level(), torch.no_grad():
                function(forward_ad.make_dual(x, x))


def test_the_fix_that_those_errors_name_works(place):
    class Doubled(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: affine(x, 2.0, 0, None))
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        jvp = backward = staticmethod(lambda ctx, change: 2 * change)

    x = normal(place, 64)
    assert torch.equal(torch.func.jvp(Doubled.apply, (x,), (x,))[1], 2 * x)
    assert torch.func.grad(lambda x: Doubled.apply(x).sum())(x).tolist() == [2] * 64
    with forward_ad.dual_level():
        assert torch.equal(forward_ad.unpack_dual(Doubled.apply(forward_ad.make_dual(x, x))).tangent, 2 * x)
    assert torch.equal(torch.vmap(lambda row: affine(row, 2.0, 0, None))(x.view(2, 32)), 2 * x.view(2, 32))


def test_a_kernel_may_not_write_its_input():
    @emmy.kernel
    def both(x, out):
        for span in emmy.grid(x.shape[0], tile=64):
            out[span] = x[span] = x[span] + 1

    x = torch.zeros(8)
    with pytest.raises(emmy.EmmyError, match="'x', which is read-only"):
        emmy.torch.register("tests::both", both, lambda x: torch.empty_like(x))(x)
    assert not x.any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("affine", affine_kernel, lambda x: x), "namespace"),
        (("tests::bad", len, lambda x: x), "not a kernel"),
        (("tests::bad", affine_kernel, lambda: None), "takes 0 arguments"),
        (("tests::bad", affine_kernel, torch.empty_like), "no signature"),
    ],
)
def test_mistakes_in_registering(arguments, message):
    with pytest.raises(emmy.EmmyError, match=message):
        emmy.torch.register(*arguments)


def test_the_core_and_the_command_import_no_framework():
    code = "import sys, emmy.cli, emmy.ops; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
