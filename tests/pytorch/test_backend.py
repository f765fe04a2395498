"""`torch.compile(backend="emmy")` and `explain`."""

import copy
import threading

import pytest
import torch
from compiled import assert_as_good, compiled, fallbacks_of, in_f64
from small_models import build, tokens
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import emmy
import emmy.torch
from emmy.runtime.jit import tracing

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def normal(*shape, dtype=torch.float16, place="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(place, dtype)


def block(place="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)).to(place, torch.float16)


def check(function, *inputs, **how):
    fast, programs = compiled(function, **how)
    with torch.no_grad():
        exact = copy.deepcopy(function).double() if isinstance(function, nn.Module) else function
        assert_as_good(fast(*inputs), function(*inputs), exact(*in_f64(inputs)))
    return programs


def test_by_name_and_with_options(place):
    a, b = normal(40, 512, place=place), normal(512, 48, place=place)
    torch._dynamo.reset()
    options = {"accumulate": "hybrid", "target": "sm_89"}
    result = torch.compile(lambda a, b: a @ b, backend="emmy", options=options)(a, b)
    with emmy.options(accumulate="hybrid", target="sm_89"):
        assert torch.equal(result, emmy.ops.matmul(a, b))
    assert not torch.equal(result, torch.compile(lambda a, b: a @ b, backend="emmy")(a, b))


@pytest.mark.parametrize(
    ("how", "words"), [({"options": {"acumulate": "hybrid"}}, "Did you mean"), ({"mode": "max-autotune"}, "no mode")]
)
def test_mistakes(how, words):
    torch._dynamo.reset()
    with pytest.raises(Exception, match=words):
        torch.compile(torch.sin, backend="emmy", **how)(normal(3))


@pytest.mark.parametrize("dtype", [torch.int16, torch.uint16, torch.uint64])
def test_the_integers_that_only_kernels_have_stay_with_pytorch(place, dtype):
    def function(x):
        return (x.float() * 2).to(dtype)

    x = torch.arange(6).to(dtype).to(place)
    fast, programs = compiled(function)
    assert fast(x).tolist() == function(x).tolist()
    assert str(dtype) in str(fallbacks_of(programs))


@pytest.mark.parametrize(("beta", "threshold"), [(1, 20), (1, 2), (-0.5, 1), (3, 20)])
def test_softplus_keeps_its_threshold(place, beta, threshold):
    x = normal(200, dtype=torch.float32, place=place) * 12
    assert not fallbacks_of(check(lambda x: functional.softplus(x, beta, threshold), x))


def test_what_has_no_lowering_runs_in_pytorch_and_is_reported(place):
    programs = check(lambda x: (x * 2).cumprod(0).sin(), normal(5, 3, dtype=torch.float32, place=place))
    assert list(fallbacks_of(programs)) == ["aten.cumprod.default"]


def test_a_graph_break_and_hooks(place):
    model, seen = block(place), []
    model[1].register_forward_hook(lambda _, inputs, output: seen.append(output.sum().item()) or output * 2)
    programs = check(model, normal(5, 32, place=place))
    assert len(programs) > 1 and len(seen) == 3 and not fallbacks_of(programs)


@torch.no_grad()
def test_changed_weights_and_a_second_thread(place):
    model, x = block(place), normal(5, 32, place=place)
    fast, results = compiled(model)[0], []
    fast(x)
    model[1].weight.mul_(-1)
    model[3].weight = nn.Parameter(model[3].weight.flip(0))

    def run():
        with torch.no_grad(), emmy.options(device=place):
            results.append(fast(x))

    (thread := threading.Thread(target=run)).start()
    thread.join()
    assert_as_good(results[0], model(x), copy.deepcopy(model).double()(x.double()))


@torch.no_grad()
def test_new_lengths_compile_nothing(place, monkeypatch):
    model = block(place)
    fast, programs = compiled(model, dynamic=True)
    fast(normal(3, 19, 32, place=place))
    monkeypatch.setattr(tracing, "trace", None)
    x = normal(2, 23, 32, place=place)
    assert_as_good(fast(x), model(x), copy.deepcopy(model).double()(x.double()))
    assert len(programs) == 1


def gradients(model, call):
    model.zero_grad()
    call().backward()
    return [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("name", ["llama", pytest.param("gpt2", marks=pytest.mark.long)])
def test_the_backward_pass(place, name):
    stock, ids = build(name, torch.bfloat16, place), tokens(2, 9, place)
    model, exact = copy.deepcopy(stock), copy.deepcopy(stock).double()
    fast, programs = compiled(model)
    how = dict(labels=ids, use_cache=False)
    found = [
        gradients(it, lambda run=run: run(ids, **how).loss)
        for it, run in ((model, fast), (stock, stock), (exact, exact))
    ]
    assert_as_good(*found)
    assert not fallbacks_of(programs) and any("emmy.ops.attention_backward(" in it.source for it in programs)


def derivative(function, x):
    return torch.autograd.grad(function(x := x.clone().requires_grad_()).square().sum(), x)


@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (lambda x: functional.scaled_dot_product_attention(x, x.flip(2), x), (1, 2, 8, 16), torch.float32),
        (lambda x: (x * 3 / 0.01).logsumexp(-1), (64, 16), torch.bfloat16),
    ],
    ids=["f32 attention", "a sharp log-sum-exp"],
)
def test_the_backward_pass_sees_the_forward_values(place, function, shape, dtype):
    x = normal(*shape, dtype=dtype, place=place)
    assert_as_good(derivative(compiled(function)[0], x), derivative(function, x), derivative(function, x.double()))


def test_a_checkpoint_repeats_its_dropout(place):
    x = torch.ones(64, device=place, requires_grad=True)
    result = compiled(lambda x: checkpoint(lambda x: functional.dropout(x).square(), x, use_reentrant=False))[0](x)
    result.sum().backward()
    assert torch.equal(x.grad, 2 * result) and 0 < result.count_nonzero() < 64


def test_a_transform_over_attention():
    slope = torch.func.grad(lambda q: functional.scaled_dot_product_attention(q, q, q).float().sum())
    q = normal(1, 2, 8, 16, dtype=torch.bfloat16)
    assert_as_good(compiled(lambda q: slope(q))[0](q), slope(q), slope(q.double()))


def test_a_stored_maximum_is_still_one_of_its_row(place):
    def function(x):
        largest = (z := x / 1e-4).amax(-1, keepdim=True)
        return z.softmax(-1), (z - largest).exp(), largest

    check(function, normal(8, 16, dtype=torch.bfloat16, place=place))


@pytest.mark.parametrize("has_values", [False, True])
def test_the_lowest_f16_swallows_a_score(place, has_values):
    """So a padded query weighs all keys alike, as it does in every other dtype."""

    def function(q, k, v, is_shown):
        weights = (q @ k.mT / 8 + torch.where(is_shown, q.new_zeros(()), torch.finfo(q.dtype).min)).softmax(-1)
        return weights @ v if has_values else weights

    check(function, *normal(3, 1, 2, 8, 16, place=place), torch.ones(8, 8, device=place).tril(-1).bool())


def test_integers_at_their_limits(place):
    def function(x, i, table):
        hashes = torch.arange(4, device=x.device) * 0x9E3779B97F4A7C1 * 0x2545F491
        return x.fmod(3), x.div(-3, rounding_mode="trunc"), table[i.clamp(0, 200).to(torch.int8).long()], hashes ^ x

    x, i = (torch.tensor([-128, -7, 7, 127], device=place).to(dtype) for dtype in (torch.int8, torch.uint8))
    check(function, x, i, torch.arange(256, device=place))


def test_an_input_that_no_kernel_takes_is_changed_in_place(place):
    total, x = torch.ones(3, dtype=torch.float64, device=place), torch.ones(3, device=place)
    before = compiled(lambda total, x: (total * 1, total.add_(x * 2))[0])[0](total, x)
    assert (before.tolist(), total.tolist()) == ([1] * 3, [3] * 3)


def test_adapters_train(place):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["1", "3"], init_lora_weights=False)
    stock, x = peft.get_peft_model(block(place), config, autocast_adapter_dtype=False), normal(7, 32, place=place)
    model, exact = copy.deepcopy(stock), copy.deepcopy(stock).double()
    fast, programs = compiled(model)
    runs = (model, fast, x), (stock, stock, x), (exact, exact, x.double())
    assert_as_good(*[gradients(it, lambda run=run, x=x: run(x).square().sum()) for it, run, x in runs])
    assert len(programs) == 2 and not fallbacks_of(programs)


def spelt_out(q, k, v, mask):
    scores = (q @ k.transpose(-1, -2) * 0.125).masked_fill(~mask, -torch.inf)
    return scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype) @ v


@pytest.mark.parametrize("function", [spelt_out, functional.scaled_dot_product_attention])
def test_attention_is_one_kernel_however_it_is_spelt(place, function):
    q, k, v = normal(3, 2, 2, 70, 64, place=place)
    documents = torch.arange(70, device=place) // 30
    (program,) = check(function, q, k, v, documents[:, None] == documents)
    assert "emmy.ops.mask_blocks(" in program.source and "emmy.ops.attention(" in program.source
    assert "emmy.auto" not in program.source and not program.fallbacks


@pytest.mark.parametrize("length", [5, 700, pytest.param(20_000, marks=pytest.mark.long)])
def test_sorts_are_stable(place, length):
    x = (normal(2, length, dtype=torch.float32, place=place) * 20).round()
    x[0, 1] = torch.nan
    assert not fallbacks_of(check(lambda x: [x.sort(stable=True, descending=up) for up in (False, True)], x))


@pytest.mark.parametrize("length", [50, 17_000])
def test_topk_sorts_no_whole_row(place, length):
    x = torch.randperm(3 * length, generator=torch.Generator().manual_seed(0)).view(3, length).to(place)
    (program,) = check(lambda x: x.topk(7), x)
    assert "largest(" in program.source and not program.fallbacks


@pytest.mark.parametrize(
    ("shape", "window", "steps"),
    [
        ((2, 32, 9, 7), (3, 2), dict(stride=(2, 1), padding=(1, 2), dilation=(1, 2))),
        ((1, 40, 30), (3,), dict(padding=1)),
    ],
)
def test_a_convolution_gathers_its_windows(place, shape, window, steps):
    x, weight, bias = normal(*shape, place=place), normal(24, shape[1], *window, place=place), normal(24, place=place)
    convolve = functional.conv2d if len(window) == 2 else functional.conv1d
    (program,) = check(lambda x, w, b: (convolve(x, w, b, **steps), convolve(x, w, **steps)), x, weight, bias)
    assert program.source.count("convolve(") == 2 and not program.fallbacks


def test_grouped_products(place):
    x, weights = (
        normal(150, 32, dtype=torch.bfloat16, place=place),
        normal(4, 48, 32, dtype=torch.bfloat16, place=place),
    )
    ends = torch.tensor([3, 3, 140, 150], dtype=torch.int32, device=place)
    fast, programs = compiled(lambda x, weights, ends: torch._grouped_mm(x, weights.mT, ends))
    parts = x.tensor_split(ends[:-1].tolist())
    by_parts = [
        torch.cat([part.to(it) @ weight.T.to(it) for part, weight in zip(parts, weights, strict=True)])
        for it in (x.dtype, torch.float64)
    ]
    assert_as_good(fast(x, weights, ends), *by_parts)
    assert not fallbacks_of(programs)


@torch.no_grad()
def test_the_source_runs_from_a_file_and_can_be_edited(place, tmp_path):
    def function(x, weight):
        return functional.relu(x @ weight) * 3

    inputs = normal(9, 32, place=place), normal(32, 16, place=place)
    graph = emmy.torch.explain(function, *inputs)
    assert [type(kernel) for kernel in graph.kernels] == [emmy.CompiledKernel] and not graph.fallbacks
    (path := tmp_path / "edited.py").write_text(graph.source.replace("* 3.0", "* -3.0"))
    run = __import__("runpy").run_path(path)["run"]
    assert_as_good(run(*graph.inputs)[0], -function(*inputs), -function(*in_f64(inputs)))
    with pytest.raises(emmy.EmmyError, match="Compile it for the new one"):
        run(inputs[0].float(), inputs[1])
