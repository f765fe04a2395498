"""The fused path: its answers, its cache, and the calls that it must leave to the model's own layers."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from small_models import WINDOW, assert_as_accurate, build, logits_of, tokens

import emmy
from emmy.runtime.jit import tracing
from emmy.testing import assert_close
from emmy.torch import accelerate, report, restore
from emmy.torch.capture import decode, forward

pytestmark = pytest.mark.sampled(2)


def pair(place, name="gemma", dtype=torch.float16, options=None, **changes):
    stock = build(name, dtype, place, **changes)
    return accelerate(copy.deepcopy(stock), **options or {}), stock


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_prefill_and_decode_past_the_window(place, launches, dtype):
    ids, pieces = tokens(1, 2 * WINDOW, place), [WINDOW - 3] + [1] * (WINDOW + 3)
    assert_as_accurate(*pair(place, dtype=dtype), lambda model: logits_of(model, ids, pieces))
    assert launches == (pieces if place == "cpu" else pieces[:4])  # two steps, and the capture


def test_hybrid_accumulation(place):
    """Each hybrid product errs 1.8 times as much as a stock one, so the bound holds for a phase, not for each token."""
    ids = tokens(1, 3 * WINDOW, place)

    def run(model):
        prefill, *steps = logits_of(model, ids, [WINDOW + 4] + [1] * (2 * WINDOW - 4))
        return prefill, torch.cat(steps, 1)

    model, stock = pair(place, options={"accumulate": "hybrid", "target": "sm_89"})
    assert_as_accurate(model, stock, run)
    hybrid = logits_of(model, ids, [5])[0]
    assert not torch.equal(hybrid, logits_of(accelerate(model, target="sm_89"), ids, [5])[0])


def test_padding_chunks_and_several_runs(place, launches, monkeypatch):
    monkeypatch.setattr(decode, "FEWEST_STEPS", 3)
    pieces = [WINDOW + 3, 1, 1, 1, 1, 1, 4, 1, 1]
    ids, mask = tokens(2, sum(pieces), place), torch.ones(2, sum(pieces), dtype=torch.long, device=place)
    mask[0, :9] = mask[1, WINDOW + 1 : WINDOW + 3] = 0
    assert_as_accurate(*pair(place), lambda model: logits_of(model, ids, pieces, mask))
    assert launches[0] == pieces[0] and 4 in launches


def test_a_cache_made_without_the_configuration(place, launches):
    ids, pieces = tokens(1, WINDOW + 5, place), [WINDOW + 2, 1, 1, 1]
    assert_as_accurate(*pair(place), lambda model: logits_of(model, ids, pieces, cache=transformers.DynamicCache()))
    assert launches[:2] == pieces[:2]


def test_the_multimodal_model_on_text(place, launches):
    ids = tokens(1, 7, place)
    ids[0, 2] = 7  # a picture's placeholder
    assert_as_accurate(*pair(place, "multimodal gemma"), lambda model: logits_of(model, ids, [5, 1, 1]))
    assert launches[:3] == [5, 1, 1]


def test_other_caps_and_value_weights(place, launches):
    ids = tokens(1, 5, place)
    for changes in ({"final_logit_softcapping": 1.0}, {"final_logit_softcapping": None, "attention_k_eq_v": False}):
        assert_as_accurate(*pair(place, **changes), lambda model: logits_of(model, ids, [5]))
    assert launches == [5, 5]


@torch.no_grad()
def test_the_cache_stays_transformers_own(place):
    """The stock model can go on from it, as can a copy, and it can be reordered between steps."""
    model, stock = pair(place)
    ids = tokens(2, WINDOW + 6, place)

    def run(first):
        second = stock if first is model else first
        cache = transformers.DynamicCache(config=stock.config)
        logits_of(first, ids, [WINDOW + 1, 1, 1], cache=cache)
        forked, rest = copy.deepcopy(cache), ids[:, WINDOW + 3 :]
        cache.reorder_cache(torch.tensor([1, 0], device=place))
        return [
            *logits_of(first, rest, [1, 1, 1], cache=cache),
            *logits_of(second, rest, [1, 2], cache=forked),
            *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values)),
        ]

    assert_as_accurate(model, stock, run)


@pytest.mark.parametrize(
    ("name", "how"),
    [("gemma", {}), ("llama", {"num_beams": 2}), ("mistral", {"prompt_lookup_num_tokens": 2}), ("experts", {})],
    ids=str,
)
def test_generate_gives_the_same_tokens(place, launches, name, how):
    model, stock = pair(place, name)
    ids = tokens(1, 3, place).repeat(1, 2)
    ours, theirs = (one.generate(ids, max_new_tokens=6, do_sample=False, **how) for one in (model, stock))
    assert ours.tolist() == theirs.tolist()
    assert launches[0] >= 6 and len(launches) >= 3
    assert report(model).replaced["forward"] == "fused kernels"


@pytest.mark.parametrize(("name", "attention"), [("llama", "sdpa"), ("gpt2", "eager")])
def test_a_loaded_checkpoint_generates_on_the_fused_path_alone(place, launches, tmp_path, name, attention):
    stock = build(name, place=place)
    stock.save_pretrained(tmp_path)
    model = accelerate(type(stock).from_pretrained(tmp_path, attn_implementation=attention).to(place))
    ids = tokens(2, 5, place)
    how = dict(attention_mask=(ids != ids[0, 0]).long(), max_new_tokens=8, do_sample=False)
    expected = stock.generate(ids, **how).tolist()
    assert model.generate(ids, **how).tolist() == expected
    assert launches == [5] + [1] * (7 if place == "cpu" else 3)  # on a GPU, the rest are replays


@pytest.mark.filterwarnings("ignore::FutureWarning")
@torch.no_grad()
def test_the_cache_may_go_by_position_or_by_its_old_name(launches):
    model, ids = pair("cpu")[0], tokens(1, 3)
    cache = model(ids).past_key_values
    model(ids, past_key_values=cache)
    model(ids, None, None, cache)
    assert launches == [3, 3, 3] and cache.get_seq_length() == 9


@torch.no_grad()
def test_a_forward_that_the_user_replaced_is_left_to_run(launches):
    model, stock = pair("cpu", "llama")
    for one in (model, stock):
        one.model.layers[0].mlp.act_fn.forward = lambda x: x.relu()
    assert "has a forward that is not its own" in report(model).left["forward"]
    assert_as_accurate(model, stock, lambda one: [one(tokens(1, 5)).logits])
    assert not launches


@torch.no_grad()
def test_code_that_arrives_later_is_noticed(monkeypatch):
    (model, stock), ids, gain = pair("cpu", "gpt2", torch.float32, num_hidden_layers=1), tokens(1, 5), [1.0]

    def check():
        assert_close(model(ids).logits, stock(ids).logits, 1e-5)

    check()
    monkeypatch.setattr(torch.nn.functional, "layer_norm", lambda x, *_: x)
    check()
    monkeypatch.undo()
    for one in (model, stock):
        one.transformer.h[0].mlp.act.__class__ = torch.nn.Tanh
    check()
    for one in (model, stock):
        del one.transformer.h[0].mlp.act
        one.transformer.h[0].mlp.act = lambda x: x * gain[0]
    check()
    gain[0] = 0.0
    check()


@torch.no_grad()
def test_a_model_that_counts_its_keys_gets_no_spare_slots():
    sizes = dict(vocab_size=200, hidden_size=32, num_heads=2, num_layers=1, bos_token_id=None, eos_token_id=None)
    config = transformers.GPTNeoConfig(**sizes, attention_types=[[["local"], 1]], window_size=3, initializer_range=0.3)
    stock = transformers.GPTNeoForCausalLM(config).eval()
    model, ids = accelerate(copy.deepcopy(stock)), tokens(1, 7)
    assert_close(*(logits_of(one, ids, [6, 1])[1] for one in (model, stock)), 1e-5)
    assert "spare slots" in report(model).left["forward"]


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_that_is_causal_only_with_or_without_a_mask(is_causal):
    kind, sizes = transformers.BertModel, dict(hidden_size=32, num_attention_heads=2, num_hidden_layers=1)
    stock = kind(kind.config_class(**sizes, intermediate_size=32, is_decoder=not is_causal)).half().eval()
    stock.encoder.layer[0].attention.self.is_causal = is_causal
    stock.encoder.layer[0].attention.self.value.weight.data *= 50
    model, ids = accelerate(copy.deepcopy(stock)), torch.arange(6)[None]
    with torch.no_grad(), emmy.options(device="cpu"):
        ours, theirs = (one(ids, attention_mask=torch.ones_like(ids), use_cache=False)[0] for one in (model, stock))
    assert_close(ours, theirs, 3e-3)
    assert "whether transformers builds a mask" in report(model).left["forward"]


@torch.no_grad()
def test_attention_weights_show_no_spare_slots():
    model = pair("cpu", "llama", num_hidden_layers=1, attn_implementation="eager")[0]
    how = dict(max_new_tokens=2, output_attentions=True, return_dict_in_generate=True)
    assert [step[0].shape[-1] for step in model.generate(tokens(1, 6), **how).attentions] == [6, 7]


@torch.no_grad()
def test_the_report_follows_each_call_and_change(launches):
    (model, stock), ids = pair("cpu"), tokens(1, 5)

    def verdict(run=lambda: model(ids)):
        launches.clear()
        run()
        entries = report(model)
        assert ("forward" in entries.replaced) == bool(launches) != ("forward" in entries.left)
        return entries.left.get("forward")

    assert verdict() is None
    assert "autocast" in verdict(torch.autocast("cpu")(lambda: model(ids)))
    assert "gradients" in verdict(torch.enable_grad()(lambda: model(ids)))
    assert "cache" in verdict(lambda: logits_of(model, ids, [5], cache=transformers.StaticCache(model.config, 8)))
    assert "transformed" in verdict(lambda: torch.vmap(lambda _: model(ids).logits)(ids))
    assert "lm_head" in report(model).left
    assert verdict() is None and not report(model).left
    assert "float64" in verdict(model.double)
    assert "float64" in verdict()
    model.half()
    assert verdict() is None
    model.config.is_causal = stock.config.is_causal = False
    assert verdict() is None
    assert_as_accurate(model, stock, lambda one: [one(ids).logits])


@torch.no_grad()
def test_a_changed_epsilon_is_noticed(launches):
    def run(model):
        before = logits_of(model, tokens(1, 5), [5])
        for module in model.modules():
            vars(module).update({name: 0.5 for name in ("eps", "variance_epsilon") if name in vars(module)})
        return before + logits_of(model, tokens(1, 5), [5])

    assert_as_accurate(*pair("cpu"), run)
    assert launches == [5, 5]


@torch.no_grad()
def test_embeddings_labels_and_tuples(place, launches):
    model, stock = pair(place)
    ids = tokens(2, 5, place)
    embedded = stock.model.embed_tokens(ids)
    before = embedded.clone()
    loss, logits = model(inputs_embeds=embedded, labels=ids, use_cache=False, return_dict=False)
    assert loss.item() == pytest.approx(stock(ids, labels=ids).loss.item(), rel=2e-3)
    assert torch.equal(embedded, before)
    assert_close(model(ids, logits_to_keep=2).logits, logits[:, -2:], 1e-3)
    assert launches == [5, 5]


@torch.no_grad()
def test_hidden_states_are_fused_once_transformers_has_set_its_hooks(launches):
    model, stock = pair("cpu", "llama")
    for _ in range(2):
        assert_as_accurate(model, stock, lambda one: one(tokens(1, 5), output_hidden_states=True).hidden_states[1:])
    assert launches == [5]


def test_hooks_and_gradients_go_through_the_layers(place, launches):
    model, _ = pair(place, "llama")
    ids, called = tokens(1, 5, place), []
    assert model(ids).logits.requires_grad
    with torch.no_grad():
        with model.model.layers[1].mlp.register_forward_hook(lambda *_: called.append(True)):
            model(ids)
        assert called and not launches
        model(ids)
    assert launches == [5]


@torch.no_grad()
def test_the_model_may_change_between_steps(place):
    ids = tokens(1, 10, place)

    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        results = logits_of(model, ids, [4, 1, 1, 1], cache=cache)
        attention = model.model.layers[0].self_attn
        attention.k_proj.weight.data = attention.k_proj.weight.flip(0)
        attention.o_proj.weight.mul_(-1)
        results += logits_of(model, ids[:, 7:], [1, 1, 1], cache=cache)
        attention.scaling, model.config.final_logit_softcapping = 0.5, 1.0
        return results + logits_of(model, ids, [1], cache=cache)

    assert_as_accurate(*pair(place), run)


def test_freed_weights_are_noticed_before_any_launch_and_are_not_held():
    model, _ = pair("cpu")
    logits_of(model, tokens(1, 6), [5, 1])
    watch, storage = (
        forward._states[model][0].watch,
        weakref.ref(model.model.layers[0].self_attn.q_proj.weight.untyped_storage()),
    )
    gc.collect()
    assert not watch.losses
    model.bfloat16()
    assert watch.losses and storage() is None


@torch.no_grad()
def test_a_cache_does_not_keep_its_model():
    model, _ = pair("cpu")
    cache, weight = transformers.DynamicCache(config=model.config), weakref.ref(model.lm_head.weight)
    logits_of(model, tokens(1, 6), [5, 1], cache=cache)
    del model
    gc.collect()
    assert weight() is None and cache in forward._runs


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))], ids=["copy", "pickle"]
)
def test_a_copy_runs_on_its_own_weights(launches, duplicate):
    model, _ = pair("cpu")
    twin, ids = duplicate(model), tokens(1, 5)
    before = logits_of(model, ids, [5])
    torch.nn.init.zeros_(twin.model.norm.weight)
    assert not logits_of(twin, ids, [5])[0].any()
    assert torch.equal(logits_of(model, ids, [5])[0], before[0])
    assert launches == [5, 5, 5]


def test_no_second_copy_and_a_whole_checkpoint(tmp_path):
    def stored_bytes(model):
        return sum(
            {one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in model.parameters()}.values()
        )

    model, stock = pair("cpu")
    assert stored_bytes(model) == stored_bytes(stock)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert all(one.untyped_storage().nbytes() == one.nbytes for one in restore(model).parameters())


def test_a_second_thread_decodes_beside_the_first(place):
    model, ids = pair(place, "llama")[0], [tokens(2, length, place) for length in (5, 7)]

    def run(own):
        with emmy.options(device=place):
            return model.generate(own, max_new_tokens=6, do_sample=False).tolist()

    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(run, ids))
    assert together == list(map(run, ids)) and not report(model).left


def test_threads_that_miss_together_share_one_pass(monkeypatch):
    """A second pass would take the first one's place, under the thread that is about to run it."""
    model, ids, recorded = pair("cpu", "llama")[0], tokens(1, 5, "cpu"), []
    lock, both, real = threading.RLock(), threading.Barrier(2, timeout=60), forward._recorded

    class Together:
        def __enter__(self):
            both.wait()
            lock.acquire()

        def __exit__(self, *_):
            lock.release()

    monkeypatch.setattr(forward, "_recording", Together())
    monkeypatch.setattr(forward, "_recorded", lambda *given: recorded.append(real(*given)) or recorded[-1])
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(torch.no_grad()(lambda _: model(ids).logits), range(2))
    assert len(recorded) == 1 and torch.equal(first, second) and not report(model).left


def test_sampling_with_padding_draws_the_same_tokens(place):
    ids = tokens(3, 6, place)
    mask = (torch.arange(6, device=place) >= torch.arange(3, device=place)[:, None]).long()
    results = []
    for model in pair(place, "llama"):
        torch.manual_seed(0)
        results.append(model.generate(ids, attention_mask=mask, max_new_tokens=5, do_sample=True, top_k=0).tolist())
    assert results[0] == results[1]


@pytest.mark.parametrize("rows", [1, 70], ids=["few tokens", "many tokens"])
def test_experts_are_routed_by_kernels(place, launches, rows):
    model, stock = pair(place, "experts")
    assert_as_accurate(model, stock, lambda one: logits_of(one, tokens(2, rows + 1, place), [rows, 1]))
    assert launches == [rows, 1] and not report(model).left


@torch.no_grad()
def test_a_new_prompt_records_and_compiles_nothing(monkeypatch):
    model = pair("cpu", "llama")[0]
    model.generate(tokens(2, 19), max_new_tokens=2)
    monkeypatch.setattr(forward, "Pass", None)
    monkeypatch.setattr(tracing, "trace", None)
    model.generate(tokens(2, 23), max_new_tokens=2)
    assert not report(model).left
