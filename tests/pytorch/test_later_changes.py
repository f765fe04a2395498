"""What worked before `accelerate` works after it, and the report keeps up."""

import copy
import gc
import pickle
import warnings
import weakref
from unittest import mock

import pytest
import torch
import transformers
from small_models import assert_as_accurate, build, logits_of, tokens
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils._pytree import tree_map_only

import emmy
from emmy.testing import assert_close
from emmy.torch import accelerate, hugging_face, report, restore

pytestmark = pytest.mark.sampled(3)

IDS = tokens(2, 6)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with emmy.options(device="cpu"):
        yield


def pair(name, dtype=torch.float16):
    stock = build(name, dtype)
    return accelerate(copy.deepcopy(stock)), stock


def logits(model):
    return torch.cat(logits_of(model, IDS, [5, 1]), 1)


def attention_calls(run):
    with mock.patch.object(emmy.ops, "attention", wraps=emmy.ops.attention) as attention:
        run()
    return [call.kwargs for call in attention.call_args_list]


class Quantised(torch.Tensor):
    """A weight as torchao makes them: it claims a float dtype, and holds integers."""

    def __new__(cls, weight):
        self = torch.Tensor._make_wrapper_subclass(cls, weight.shape, dtype=weight.dtype)
        self.steps = (weight.detach() * 64).round().to(torch.int8)
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        args = tree_map_only(cls, lambda one: one.steps.to(one.dtype) / 64, args)
        return cls(*args) if operator is torch.ops.aten.detach.default else operator(*args, **kwargs or {})


def quantise_weights(model):
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(Quantised(layer.weight), requires_grad=False)


def quantise_modules(model):
    torch.ao.quantization.quantize_dynamic(model.float(), {nn.Linear}, inplace=True)


def normalise_weights(model):
    for layer in list(model.float().modules()):
        if isinstance(layer, nn.Linear):
            layer.weight.data.add_(1e-3)  # the padding token's row is zero
            parametrizations.weight_norm(layer)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", [nn.Module.double, quantise_weights, quantise_modules, normalise_weights])
@pytest.mark.parametrize("name", ["llama", pytest.param("gemma", marks=pytest.mark.long)])
def test_layers_that_no_kernel_takes_any_more(name, change):
    model, stock = pair(name)
    logits(model)
    change(model), change(stock)
    assert set(report(model).replaced) <= {"attention"}
    assert_close(logits(model), logits(stock), 4e-3 if model.dtype is torch.float16 else 0)
    assert torch.equal(logits(restore(model)), logits(stock))


@pytest.mark.parametrize("name", ["gpt2", "gemma"])
def test_a_later_dtype(name):
    model, stock = pair(name)
    logits(model)
    assert_close(logits(model.float()), logits(stock.float()), 1e-5)
    assert "float32" in report(model).left["attention"]
    assert_as_accurate(model.bfloat16(), stock.bfloat16(), lambda one: [logits(one)])
    assert attention_calls(lambda: logits(model)) and "forward" not in report(model).left


def misalign(model):
    """As `from_pretrained` does on the CPU, where a file's header has an odd length."""
    for weight in model.parameters():
        moved = torch.frombuffer(bytearray(weight.nbytes + 1), dtype=weight.dtype, offset=1).view(weight.shape)
        weight.data = moved.copy_(weight.detach())
    return model


@pytest.mark.parametrize("name", ["gpt2", "gemma"])
def test_misaligned_weights(name):
    stock = build(name)
    model = accelerate(misalign(copy.deepcopy(stock)))
    assert_as_accurate(model, stock, lambda one: [logits(one)])
    assert not report(model).left
    assert "misaligned" in report(misalign(model)).left["lm_head"]
    assert_as_accurate(model, stock, lambda one: [logits(one)])


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_adapters(name):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))

    for is_first in (True, False):
        stock = adapted(build(name))
        model = adapted(accelerate(build(name))) if is_first else accelerate(adapted(build(name)))
        assert_close(model(IDS).logits, stock(IDS).logits, 4e-3)
        assert all(map(model.get_submodule, (key for key in report(model).replaced if "proj" in key)))
        model, stock = model.merge_and_unload(), stock.merge_and_unload()
        assert_as_accurate(model, stock, lambda one: [logits(one)])
        assert not report(model).left
        assert torch.equal(logits(restore(model)), logits(stock))


@pytest.mark.parametrize(
    ("name", "changes"),
    [("llama", {}), pytest.param("gemma", {"global_head_dim": 32, "attention_k_eq_v": False}, marks=pytest.mark.long)],
    ids=["llama", "gemma"],
)
def test_generate_batch(name, changes):
    """transformers 5.17 pages a cache only if all its layers have one shape."""
    pytest.importorskip("psutil")
    prompts, results = [IDS[0].tolist(), IDS[1, :3].tolist()], []
    for model in (accelerated := accelerate(build(name, **changes)), build(name, **changes)):
        outputs = model.generate_batch(
            prompts,
            transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1),
            continuous_batching_config=transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32),
            progress_bar=False,
        )
        results.append([output.generated_tokens for output in outputs.values()])
    assert results[0] == results[1] and list(map(len, results[0])) == [3, 3]
    assert {"attention", "generate_batch"} <= report(accelerated).replaced.keys()


def test_a_model_that_shares_the_configuration_is_not_changed():
    model = build("llama")
    other = type(model)(model.config).half().eval()
    before, settings = logits(other), dict(vars(model.config))
    accelerate(model)
    assert vars(model.config) == settings
    assert not attention_calls(lambda: logits(other)) and torch.equal(logits(other), before)
    restore(accelerate(other))
    assert attention_calls(lambda: logits(model))


def test_the_users_choice_of_attention_holds():
    model, stock = pair("llama")
    model.set_attn_implementation("eager"), stock.set_attn_implementation("eager")
    assert "set_attn_implementation('sdpa')" in report(model).left["attention"]
    assert_as_accurate(model, stock, lambda one: one(IDS, output_attentions=True).attentions)
    assert restore(model).config._attn_implementation == "eager"


def test_an_unknown_argument_goes_to_transformers(monkeypatch):
    model, theirs = pair("llama")[0], mock.Mock(wraps=hugging_face.sdpa_attention_forward)
    monkeypatch.setattr(hugging_face, "sdpa_attention_forward", theirs)
    assert not attention_calls(lambda: model(IDS, novelty=0))
    assert theirs.call_args.kwargs["novelty"] == 0 and "`novelty`" in report(model).left["attention"]
    assert attention_calls(lambda: model(IDS)) and "attention" not in report(model).left


def test_attention_with_gradients_stays_on_emmy():
    model, stock = pair("llama")
    assert attention_calls(lambda: model(IDS, labels=IDS).loss.backward())
    assert "attention" not in report(model).left
    stock(IDS, labels=IDS).loss.backward()
    assert_close(model.model.embed_tokens.weight.grad, stock.model.embed_tokens.weight.grad, 4e-3)
    assert attention_calls(lambda: logits(model))


def test_a_mask_is_dropped_only_if_it_is_a_plain_window(monkeypatch, unfused):
    monkeypatch.setattr(hugging_face, "_WORTH_A_LOOK", 1)
    (model, stock), ids = pair("mistral"), tokens(2, 14)
    for mask in (None, (torch.arange(14) != 2).expand(2, -1)):
        calls = attention_calls(lambda mask=mask: logits_of(model, ids, [11], mask))
        assert {(call["window"], call["mask"] is None) for call in calls} == {
            (8, True) if mask is None else (None, False)
        }
        assert_as_accurate(model, stock, lambda one, mask=mask: logits_of(one, ids, [11, 3], mask))


def test_new_and_restored_parts_are_reported():
    model = pair("gemma")[0]
    model.lm_head = nn.Linear(64, 200, bias=False).half()
    restore(model.model.layers[0].self_attn)
    left = report(model).left
    assert all("Call accelerate again" in left[name] for name in ("lm_head", "attention"))
    assert "forward" in left and "model.layers.0.self_attn.q_proj" in left
    assert not report(accelerate(model)).left


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_copies_and_exports(name):
    model = pair(name)[0]
    twin = pickle.loads(pickle.dumps(model))
    assert attention_calls(lambda: logits(twin)) and torch.equal(logits(twin), logits(model))
    for has_gradients, attention in ((True, "emmy.attention_and_lse.default"), (False, "emmy.attention.default")):
        with torch.set_grad_enabled(has_gradients):
            exported = torch.export.export(model, (IDS,), {"use_cache": False})
        assert {"emmy.linear.default", attention} <= {str(node.target) for node in exported.graph.nodes}
    assert_close(exported.module()(IDS, use_cache=False).logits, model(IDS).logits, 2e-3)


def test_a_deleted_model_frees_its_weights_at_once():
    model = pair("gemma")[0]
    weight = weakref.ref(model.lm_head.weight)
    gc.collect()
    del model
    assert weight() is None


@pytest.mark.parametrize("name", ["llama", "gemma"])
@pytest.mark.parametrize("when", ["at once", "converted later", "in a block", "auto"])
def test_hybrid_sums_of_bf16_are_called_idle_once(name, when):
    model = build(name, torch.float16 if when == "converted later" else torch.bfloat16)
    asked = dict(accumulate="auto", target="sm_89") if when == "auto" else dict(accumulate="hybrid")
    with warnings.catch_warnings(record=True) as caught, emmy.options(**asked if when == "in a block" else {}):
        warnings.simplefilter("always")
        logits(accelerate(model, **{} if when == "in a block" else asked).bfloat16())
        (note,) = report(model).notes
        assert [str(one.message) for one in caught if "accumulate" in str(one.message)] == [note]
        assert "dtype=torch.float16" in note and note in str(report(model))
        assert not report(model.half()).notes
    assert not report(accelerate(model.bfloat16())).notes
