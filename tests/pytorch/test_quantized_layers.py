"""Quantised linear layers: eagerly, compiled, and in a whole model's fused kernels."""

import copy
import dataclasses
import gc
import io
import weakref

import pytest
import torch
import transformers
from assembler import assemble
from small_models import build, logits_of, tokens
from torch import nn

import emmy
from emmy.bench.harness.workloads import GEMMA
from emmy.ops import QuantizedWeight
from emmy.testing import assert_close, compare
from emmy.torch import QuantizedLinear, accelerate, explain, quantize, report, restore
from emmy.torch.quantized import chosen_layers

FORMATS = ["int4", "fp8", *(pytest.param(name, marks=pytest.mark.long) for name in ("int8", "mxfp4", "nvfp4"))]


class Block(nn.Module):
    def __init__(self, width=64, inner=160):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate(h)) * self.up(h))


def block(place, format="int4", group=None):
    torch.manual_seed(0)
    return quantize(Block().to(place, torch.float16), format, group=group).requires_grad_(False)


def normal(*shape, place="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(place, torch.float16)


def in_pytorch(model):
    """An f32 copy with the dequantised weights, which rounds its inputs where the model does."""
    twin = copy.deepcopy(model)
    restore(twin).float()
    for name, layer in list(twin.named_modules()):
        if isinstance(layer, QuantizedLinear):
            plain, weight = nn.Linear(1, 1), layer.quantized_weight
            plain.weight, plain.bias = nn.Parameter(layer.weight, requires_grad=False), layer.bias
            if weight.quantize_inputs:
                plain.register_forward_pre_hook(lambda _, args, weight=weight: rounded(args[0], weight))
            twin.set_submodule(name, plain)
    return twin


def rounded(x, weight):
    parts = []
    for part in x.float().split(weight.block[1], -1):
        scale = part.abs().amax(-1, keepdim=True) / (448 if weight.kind == "fp8" else 127)
        parts.append(
            scale * ((part / scale).to(torch.float8_e4m3fn).float() if weight.kind == "fp8" else (part / scale).round())
        )
    return torch.cat(parts, -1).to(x.dtype)


def check_compiled(model, x, launches):
    """A last bit of an input can change its 8-bit code, so those results agree less closely."""
    weights = [one.quantized_weight for one in model.modules() if isinstance(one, QuantizedLinear)]
    tolerance = 1e-2 if any(weight.quantize_inputs for weight in weights) else 2e-3
    exact = in_pytorch(model)(x.float())
    assert_close(model(x), exact, tolerance)
    torch._dynamo.reset()
    assert_close(torch.compile(model, backend="emmy", fullgraph=True)(x), exact, tolerance)
    explanation = explain(model, x)
    assert (len(explanation.kernels), explanation.fallbacks) == (launches, {})
    return explanation.source


@pytest.mark.parametrize("format", FORMATS)
def test_the_compiler_fuses_around_a_quantised_product(place, format):
    """The norm with its input's codes; gate and up with the activation; codes for those; down with the residual."""
    source = check_compiled(block(place, format), normal(2, 5, 64, place=place), 4 if format == "fp8" else 3)
    assert source.count(".add(ks)") == 3


@pytest.mark.long
def test_scales_in_blocks_and_integer_inputs(place):
    check_compiled(block(place, "fp8", group=32), normal(5, 64, place=place), 4)
    check_compiled(block(place, "fp8", group=128), normal(5, 64, place=place), 4)
    model = block(place, "int8")
    for name, layer in [*model.named_children()][1:]:
        weight = dataclasses.replace(layer.quantized_weight, quantize_inputs=True)
        setattr(model, name, QuantizedLinear(weight, layer.bias, torch.float16))
    assert "in_integers=True" in check_compiled(model, normal(5, 64, place=place), 4)


class Halves(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.layer = QuantizedLinear(weight)

    def forward(self, x):
        gate, up = self.layer(x).chunk(2, -1)
        return (gate.sigmoid() * up)[-1:]


@pytest.mark.long
def test_halves_of_a_reordered_weight_with_two_levels_of_scales(place):
    torch.manual_seed(0)

    def integers(high, count):
        return torch.randint(high, (48, count), dtype=torch.uint8, device=place)

    outer = (torch.rand(2, 48, 2, device=place) / 500).half()
    weight = QuantizedWeight(
        "int4", integers(256, 64), integers(64, 4), (1, 32), zeros=integers(8, 4), minimums=integers(64, 4),
        outer_scales=outer[0], outer_minimums=outer[1], order=torch.randperm(128, device=place).int(),
    )  # fmt: skip
    check_compiled(Halves(weight), normal(6, 128, place=place), 2)


@pytest.mark.long
def test_halves_that_would_cut_a_block_of_scales(place):
    codes, scales = normal(48, 128, place=place).to(torch.float8_e4m3fn), torch.rand(3, 2, device=place) / 8
    check_compiled(Halves(QuantizedWeight("fp8", codes, scales, (16, 64))), normal(6, 128, place=place), 2)


@pytest.mark.long
def test_run_time_lengths(place):
    model = block(place, "fp8")
    compiled = torch.compile(model, backend="emmy", dynamic=True, fullgraph=True)
    for length in (3, 17):
        x = normal(2, length, 64, place=place)
        assert_close(compiled(x), in_pytorch(model)(x.float()), 1e-2)


@pytest.mark.parametrize(
    ("name", "format"),
    [("llama", "int4"), *(pytest.param(*case, marks=pytest.mark.long) for case in
        [("gemma", "int4"), ("gemma", "fp8"), ("gpt2", "nvfp4"), ("neox", "int8"), ("mistral", "mxfp4")])],
)  # fmt: skip
def test_a_whole_model_is_fused(place, launches, name, format):
    model, ids = accelerate(quantize(build(name, place=place), format)), tokens(1, 8, place)
    assert type(model.get_output_embeddings()) is nn.Linear
    runs = (logits_of(one, ids, [6, 1, 1]) for one in (model, in_pytorch(model).half(), in_pytorch(model)))
    ours, stock, exact = (torch.cat(logits, 1) for logits in runs)
    assert compare(ours, exact).relative <= 2 * compare(stock, exact).relative
    summary = report(model)
    assert launches[:2] == [6, 1] and summary.left == {}
    assert "quantised linear layer" in summary.replaced.values()


@pytest.mark.long
@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_fused_kernels_on_each_device(device, format):
    place = "cuda" if device == "cuda" else "cpu"
    model, x = block(place, format), normal(5, 64, place=place)
    torch._dynamo.reset()
    assert_close(
        torch.compile(model, backend="emmy")(x), in_pytorch(model)(x.float()), 1e-2 if format == "fp8" else 2e-3
    )


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_89", "sm_90a", "sm_120"])
@pytest.mark.parametrize("length", [1, 2048])
@pytest.mark.parametrize("format", ["int4", "fp8"])
@torch.no_grad()
def test_gemmas_fused_kernels_assemble_cleanly(request, format, length, target):
    """A layer of each kind, at the 12B model's sizes."""
    if (format, length, target) == ("fp8", 2048, "sm_89"):
        request.applymarker(pytest.mark.xfail(reason="gate and up spill 24 bytes"))
    kinds = ["sliding_attention", "full_attention"]
    with torch.device("meta"):
        config = transformers.Gemma4UnifiedTextConfig(**GEMMA, num_hidden_layers=2, layer_types=kinds)
        model = transformers.Gemma4UnifiedForCausalLM(config).half().eval()
        ids = torch.zeros(1, length, dtype=torch.long)

    def replace_layers():
        for name, layer in chosen_layers(model, format, None).items():
            model.set_submodule(name, QuantizedLinear(emmy.ops.quantize(layer.weight, format)))

    with emmy.options(device="cpu", target=target):
        emmy.compile(replace_layers)  # which launches nothing
        graph = explain(model, ids, use_cache=False)
    assert {it.name: faults for it in graph.kernels if (faults := assemble(it.ptx).faults())} == {}
    products = [it.name.removesuffix("_kernel") for it in graph.kernels if "_proj" in it.name]
    assert not graph.fallbacks and len(products) == 2 * 4, products
    assert products[:4] == ["q_proj_k_proj_v_proj", "o_proj", "gate_proj_up_proj", "down_proj"]


def test_quantize_frees_each_weight_and_leaves_tied_ones():
    shared = nn.Linear(32, 32)
    model = nn.Sequential(nn.Embedding(32, 32), shared, shared, nn.Linear(32, 31), nn.Linear(31, 32), nn.Linear(32, 32))
    model[5].weight = model[0].weight
    old = weakref.ref(shared.weight)
    del shared
    gc.disable()
    try:
        assert quantize(model, "int4") is model and old() is None
    finally:
        gc.enable()
    assert [isinstance(layer, QuantizedLinear) for layer in model] == [False, True, True, True, False, False]
    assert model[1] is model[2]


def test_it_follows_moves_copies_and_saving(place):
    model, x = block("cpu", "nvfp4"), normal(3, 64, place=place)
    before = model.down.quantized_weight.dequantize()
    expected = model.to(place)(x)
    torch.save(model, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), expected)
    model.bfloat16().cpu()
    assert torch.equal(model.down.quantized_weight.dequantize(), before)
    assert model.down.weight.dtype is model.down.bias.dtype is torch.bfloat16
    assert all(tensor.is_meta for tensor in model.to("meta").state_dict().values())


def test_gradients_reach_the_input_and_the_bias(place):
    model = block(place).float()
    model.down.bias.requires_grad_()
    gradients = []
    for one in (model, in_pytorch(model)):
        x = normal(3, 64, place=place).float().requires_grad_()
        gradients.append(torch.autograd.grad(one(x).square().sum(), (x, one.down.bias)))
    for ours, exact in zip(*gradients, strict=True):
        assert_close(ours, exact, 1e-5)
    assert_close(torch.func.grad(lambda x: model(x).square().sum())(x).detach(), gradients[1][0], 1e-5)


def test_a_refusal_changes_nothing():
    model = Block()
    model.down.register_forward_hook(lambda *_: None)
    for arguments, message in [
        ((model, "int4"), "`down` cannot be quantised, as it has a hook"),
        ((model, "int2"), "Use one of"),
        ((model.gate, "int4"), "Wrap it in"),
        ((Block().double(), "int4"), "is torch.float64"),
        ((Block().to("meta"), "int4"), "Load the weights first"),
    ]:
        with pytest.raises(emmy.EmmyError, match=message):
            quantize(*arguments)
    assert type(model.gate) is nn.Linear
    with pytest.raises(emmy.EmmyError, match="takes rows of 64"):
        block("cpu").gate(normal(3, 32))


def test_saving_as_a_checkpoint_is_refused(tmp_path):
    with emmy.options(device="cpu"):
        model = quantize(build("llama", torch.float16, "cpu"), "int8")
    with pytest.raises(emmy.EmmyError, match="cannot be saved"):
        model.save_pretrained(tmp_path)
    assert list(tmp_path.iterdir()) == []
