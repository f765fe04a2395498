"""The head and the cross-entropy fuse, through `accelerate` and the back end, and the logits can still be read."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from compiled import assert_as_good, compiled, fallbacks_of
from small_models import VOCABULARY, build, tokens
from torch.nn import functional

import emmy
import emmy.torch
from emmy.ops import losses
from emmy.testing import assert_close
from emmy.torch.logits import Head, Logits, deferred

pytestmark = pytest.mark.filterwarnings("ignore")
WAYS = ["accelerate", pytest.param("back end", marks=pytest.mark.long)]


def headed(name="llama", dtype=torch.bfloat16, place="cpu", **changes):
    """With no layers, which have tests of their own."""
    model = build(name, dtype, place, **changes).train()
    del model.model.layers[:]
    return model


def on_emmy(model, way):
    return emmy.torch.accelerate(model) if way == "accelerate" else compiled(model)[0]


def batch(place="cpu", length=12):
    ids = tokens(2, length, place)
    return dict(input_ids=ids, labels=ids.where(ids % 4 != 0, -100), use_cache=False)


def step(forward, model, arguments, autocast=False):
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        output = forward(**arguments)
    (3 * output.loss).backward()
    return output, [output.loss.detach(), *(it.grad for it in model.parameters() if it.grad is not None)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", ["tied with a cap", "frozen under autocast"])
def test_the_loss_and_its_gradients(place, way, case):
    is_frozen, arguments = "frozen" in case, batch(place)
    stock = headed("llama", torch.float32, place) if is_frozen else headed("gemma", place=place)
    if is_frozen:
        stock.lm_head.requires_grad_(False)
        arguments["num_items_in_batch"] = torch.tensor(40, device=place)
    assert is_frozen or stock.lm_head.weight is stock.model.embed_tokens.weight
    model, exact = copy.deepcopy(stock), copy.deepcopy(stock).double()
    output, ours = step(on_emmy(model, way), model, arguments, is_frozen)
    stock_output, theirs = step(stock, stock, arguments, is_frozen)
    exact_output, wanted = step(exact, exact, arguments)
    assert_as_good(ours, theirs, wanted)
    assert isinstance(output.logits, Logits) and output.logits._memory.values is None
    assert way != "accelerate" or emmy.torch.report(model).replaced["loss"] == "head and cross-entropy"

    torch.optim.SGD(model.parameters(), lr=100).step()  # the logits are still those from before it
    assert_as_good(*(it.logits.detach().clone() for it in (output, stock_output, exact_output)))


@pytest.mark.long
@pytest.mark.parametrize("way", WAYS)
def test_no_allocation_is_as_large_as_the_logits(way, monkeypatch):
    def largest(forward):
        with torch.profiler.profile(profile_memory=True) as profile:
            forward(**batch(length=128)).loss.backward()
        return max(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    monkeypatch.setattr(losses, "CHUNK", 256 * 512)
    model, whole = headed(vocab_size=4096), 256 * 4096 * 2
    assert largest(model) >= whole and 0 < largest(on_emmy(model, way)) <= whole // 2


@pytest.mark.parametrize("way", WAYS)
def test_a_second_loss_on_the_logits_reaches_the_weights(way):
    results = []
    for forward_of, dtype in ((on_emmy, None), (None, None), (None, torch.float64)):
        model = headed().to(dtype)
        output = (forward_of(model, way) if forward_of else model)(**batch())
        detached = functional.cross_entropy(output.logits.detach().flatten(0, 1), tokens(2, 12).flatten())
        (output.loss + Doubled.apply(output.logits).float().square().mean() + detached).backward()
        results.append([it.grad for it in model.parameters()])
    assert_as_good(*results)


@pytest.mark.parametrize("way", WAYS)
def test_the_copy_of_the_weight_goes_with_the_logits(way):
    forward = on_emmy(headed("gemma"), way)
    forward(**batch())
    gc.disable()
    try:
        output = forward(**batch())
        head, loss = weakref.ref(output.logits._memory.head), output.loss
        del output
        assert head() is None and loss.requires_grad
    finally:
        gc.enable()


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


def pair():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 3, 16).half().requires_grad_(), torch.randn(24, 16).half()
    return deferred(Head(x, weight, None, ""), x.shape), emmy.torch.linear(x, weight), weight


def changed_through_a_view(x):
    before = x.float()
    x[1, 1:].mul_(2)
    return torch.stack([x, before])


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.argmax(-1),
        lambda x: x.data.cpu().max(1).values,
        lambda x: (x[:, :-1] / 2).tanh().transpose(0, 1).contiguous().view(-1, 24)[1:].float() + 0,
        lambda x: x[..., 3:9].mT * 2,
        lambda x: torch.cat(x.split(1)[::-1]),
        lambda x: x.clone().unsqueeze_(0) + 0,
        lambda x: torch.tensor(x.detach().cpu().numpy()),
        lambda x: torch.tensor(x.tolist()),
        lambda x: pickle.loads(pickle.dumps(x.detach())),
        lambda x: copy.deepcopy(x.detach()),
        lambda x: torch.tensor(list(repr(x.detach()).encode())),
        lambda x: emmy.ops.rms_norm(x.detach()),
        lambda x: torch.compile(lambda x: x.float().softmax(-1), backend="aot_eager")(x),
        changed_through_a_view,
    ],
)
def test_deferred_logits_are_as_any_tensor(use):
    ours, plain = map(use, pair()[:2])
    assert ours.dtype is plain.dtype and ours.requires_grad == plain.requires_grad and torch.equal(ours, plain)


def test_logits_refuse_a_frozen_weight_that_has_changed():
    logits, _, weight = pair()
    weight.zero_()
    with pytest.raises(emmy.EmmyError, match="frozen weight has since been changed"):
        logits.sum()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_models_own_loss_function(smoothing):
    def shifted(logits, labels, **_):
        rows = logits[:, :-1].reshape(-1, VOCABULARY)
        return functional.cross_entropy(rows, labels[:, 1:].flatten(), label_smoothing=smoothing)

    stock = headed()
    stock.loss_function = shifted
    model, exact = emmy.torch.accelerate(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    assert_as_good(*(step(it, it, batch())[1] for it in (model, stock, exact)))
    assert ("loss" in emmy.torch.report(model).left) == bool(smoothing)


@pytest.mark.long
@pytest.mark.parametrize("backend", ["emmy", "aot_eager"])
def test_a_model_that_is_accelerated_and_then_compiled(backend):
    torch._dynamo.reset()
    model, stock, exact = emmy.torch.accelerate(headed(), accumulate="fp32"), headed(), headed().double()
    output, ours = step(torch.compile(model, backend=backend, fullgraph=True), model, batch())
    assert_as_good(ours, *(step(it, it, batch())[1] for it in (stock, exact)))
    assert isinstance(output.logits, Logits) == (backend == "emmy")


def test_a_label_that_is_no_word_is_an_error():
    with pytest.raises(RuntimeError, match="neither a class nor ignore_index"):
        emmy.torch.accelerate(headed())(**batch() | dict(labels=tokens(2, 12) + VOCABULARY))


def test_a_second_derivative():
    results = []
    for model in (emmy.torch.accelerate(headed(dtype=torch.float32)), headed(dtype=torch.float32)):
        (gradient,) = torch.autograd.grad(model(**batch()).loss, model.lm_head.weight, create_graph=True)
        results += torch.autograd.grad(gradient.square().sum(), model.lm_head.weight)
    assert_close(*results, 1e-5)


def by_hand(x, weight, ids):
    logits = 0.5 * (x @ weight.T)[:, :-1]
    return functional.cross_entropy(logits.reshape(-1, logits.size(-1)), ids[:, 1:].flatten(), reduction="none")


def with_a_bias(x, weight, ids):
    logits = functional.linear(x, weight, weight[:, 0]).float()
    return functional.cross_entropy(logits.flatten(0, 1), ids.flatten(), ignore_index=7, reduction="sum")


def with_another_use(x, weight, ids):
    logits = functional.linear(x, weight).float().flatten(0, 1)
    return functional.cross_entropy(logits, ids.flatten()) + logits.logsumexp(1).mean()


@pytest.mark.parametrize(
    ("function", "dynamic"),
    [
        (by_hand, False),
        (with_a_bias, False),
        (with_another_use, False),
        pytest.param(by_hand, True, marks=pytest.mark.long),
    ],
)
def test_functions_through_the_back_end(place, function, dynamic):
    torch.manual_seed(0)
    x, weight, ids = torch.randn(2, 9, 32).half(), torch.randn(VOCABULARY, 32).half() / 4, tokens(2, 9, place)
    ids[0, 0], (fast, programs), results = 7, compiled(function, dynamic=dynamic), []
    for run, dtype in ((fast, None), (function, None), (function, torch.float64)):
        leaves = [it.to(place, dtype, copy=True).requires_grad_() for it in (x, weight)]
        loss = run(*leaves, ids)
        results.append([loss.detach(), *torch.autograd.grad(loss.sum(), leaves)])
    assert_as_good(*results)
    is_fused = function is not with_another_use
    assert ["linear_cross_entropy" in it.source for it in programs] == [is_fused] * 2
    assert not is_fused or not (fallbacks_of(programs) or any(" @ " in it.source for it in programs))


@pytest.mark.parametrize("kind", ["forward", "full_backward", "full_backward_pre"])
def test_a_hook_on_the_head_takes_part_in_the_gradient(kind):
    def scaled(_, *gradients):
        if kind != "forward":
            return (0.1 * gradients[0][0],)
        gradients[1].register_hook(lambda grad: 0.1 * grad)

    stock = headed(dtype=torch.float32)
    model = emmy.torch.accelerate(copy.deepcopy(stock))
    for one in (model, stock):
        getattr(one.lm_head, f"register_{kind}_hook")(scaled)
        step(one, one, batch())
    assert_close(model.model.norm.weight.grad, stock.model.norm.weight.grad, 1e-5)


@pytest.mark.parametrize("use", [torch.Tensor.contiguous, lambda x: x.flatten(0, 1), lambda x: x[0], torch.Tensor.cpu])
def test_logits_that_are_read_in_inference_mode(use):
    stock = headed(dtype=torch.float32)
    ours, theirs = (it(**batch()).logits[:, :-1] for it in (emmy.torch.accelerate(copy.deepcopy(stock)), stock))
    with torch.inference_mode():
        assert_close(use(ours), use(theirs), 1e-5)
    assert f"{ours[0, 0, 0]:.3f}" == f"{theirs[0, 0, 0]:.3f}"


@pytest.mark.long
def test_logits_that_cross_a_graph_break():
    def function(x, weight, ids):
        logits = functional.linear(x, weight)
        loss = functional.cross_entropy(logits.view(-1, 24), ids)
        torch._dynamo.graph_break()
        return loss + logits.logsumexp(-1).mean() + logits[:, :-1].argmax(-1)

    x, weight = (torch.randn(shape, requires_grad=True) for shape in ((3, 5, 16), (24, 16)))
    arguments = x, weight, torch.arange(15)
    assert_close(compiled(function)[0](*arguments), function(*arguments), 1e-5)
