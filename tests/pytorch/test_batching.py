"""transformers' continuous batching on Emmy's paged attention."""

import copy
import gc
import pickle
import weakref
from collections import defaultdict

import pytest
import torch
import transformers
from small_models import build, cache_argument, layer_by_layer, tokens
from transformers.generation.continuous_batching.model_runner import ModelRunner

import emmy
from emmy.torch import accelerate, batching, paged_steps, report, restore
from emmy.torch.capture.calls import PagedCall

pytestmark = pytest.mark.filterwarnings("ignore")
pytest.importorskip("psutil")

PAGE = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
ROWS = tokens(4, 30).tolist()
# In steps of 16 tokens: prompts that are cut in two, beside sequences that decode. The last shares two pages.
PROMPTS = [ROWS[0][:21], ROWS[1][:3], ROWS[2][:1], ROWS[3][:26], ROWS[0][:9] + ROWS[1][:2]]
NEW = 4
SMALL = dict(
    vocab_size=200, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, head_dim=16,
    num_key_value_heads=2, sliding_window=8, initializer_range=0.1, bos_token_id=None, eos_token_id=None,
)  # fmt: skip


def start(model, **changes):
    settings = {
        PAGE: 4,
        "num_blocks": 128,
        "max_batch_tokens": 16,
        "max_requests_per_batch": 8,
        "return_logprobs": True,
    }
    generation = transformers.GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1)
    return model.init_continuous_batching(generation, transformers.ContinuousBatchingConfig(**settings | changes))


def serve(manager, prompts=PROMPTS, keep=False):
    """All are queued before the engine starts, so that its steps are the same in every run."""
    manager.background_thread_status.clear()  # or one that has stopped would drop them
    names = [manager.add_request(prompt) for prompt in prompts]
    manager.start()
    manager.stop(keep_for_next_session=keep)  # which first finishes them
    results = [manager.get_result(timeout=0) for _ in names]
    assert [result.error for result in results] == [None] * len(names)
    return sorted(results, key=lambda result: names.index(result.request_id))


@torch.no_grad()
def assert_right(results, stock):
    """Each token is an FP32 run's choice, and has its log-probability, to twice the stock model's worst error."""
    exact, ours, stocks, gaps = copy.deepcopy(stock).float(), [], [], []
    for result in results:
        assert len(result.generated_tokens) == NEW
        ids = torch.tensor([result.prompt_ids + result.generated_tokens], device=stock.device)
        wanted, theirs = (it(ids).logits[0, -NEW - 1 : -1].float().log_softmax(1).cpu() for it in (exact, stock))
        chosen = wanted[range(NEW), result.generated_tokens]
        ours.append((torch.tensor(result.logprobs) - chosen).abs().max())
        gaps.append((wanted.amax(1) - chosen).max())
        stocks.append((theirs - wanted).abs().max())
    assert max(ours) <= 2 * max(stocks) and max(gaps) <= 2 * max(stocks)


@pytest.fixture
def kinds(monkeypatch):
    """Those of the steps that ran. The cache starts full of NaN, as `torch.empty` may leave it."""
    seen, caches, split = set(), weakref.WeakSet(), paged_steps.split

    def watched(arguments):
        step, rest = split(arguments)
        if arguments["cache"] not in caches:
            caches.add(arguments["cache"])
            for layer in step.layers.values():
                layer.keys.fill_(torch.nan), layer.values.fill_(torch.nan)
        at = step.groups[0].places
        seen.add("decode" if at.owners is None else "prompts" if at.table is None else "mixed")
        return step, rest

    monkeypatch.setattr(paged_steps, "split", watched)
    return seen


@pytest.fixture
def padded(monkeypatch):
    """The engine pads its steps, as it does for CUDA graphs. Each graph's key must then stand for one launch."""
    launches, compute = defaultdict(set), ModelRunner.compute_batch

    def checked(runner, model, arguments):
        with batching._Reads() as reads:
            call = PagedCall(*paged_steps.split(arguments))
        assert not reads.has_seen_one
        io = runner.inputs_and_outputs
        launches[io._get_graph_key(), io.use_block_table].add((call.key, call.lengths))
        compute(runner, model, arguments)

    monkeypatch.setattr(ModelRunner, "compute_batch", checked)
    monkeypatch.setattr(ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), raising=False)
    yield dict(q_padding_interval_size=8, kv_padding_interval_size=32)
    assert launches and all(len(found) == 1 for found in launches.values())


def test_layer_by_layer(place, kinds):
    stock = build("llama", place=place, num_hidden_layers=1)
    model = accelerate(copy.deepcopy(stock))
    with layer_by_layer():
        assert_right(serve(start(model)), stock)
        assert report(model).replaced["generate_batch"] == "paged attention" and "forward" in report(model).left
    assert kinds == {"prompts", "mixed", "decode"} and model.config._attn_implementation == "sdpa"


@pytest.mark.long
@pytest.mark.parametrize(("name", "dtype"), [("llama", "bfloat16"), ("mistral", "float16"), ("experts", "float16")])
def test_every_step_is_fused(place, kinds, launches, name, dtype):
    """On a GPU, this also has the engine's CUDA graphs and its overlapped steps."""
    stock = build(name, getattr(torch, dtype), place)
    model = accelerate(copy.deepcopy(stock))
    manager = start(model)
    assert_right(serve(manager), stock)
    assert "mixed" in kinds and not report(model).left
    assert manager.continuous_batching_config.cuda_graph_booleans[1] == (place == "cuda")
    assert place == "cuda" or sum(launches[-manager.current_batch :]) >= sum(map(len, PROMPTS[:4])) + 5 * (NEW - 1)


def windows_and_caps():
    config = transformers.Gemma2Config(**SMALL, attn_logit_softcapping=0.5, query_pre_attn_scalar=4)
    return transformers.Gemma2ForCausalLM._from_config(config, attn_implementation="eager")


def windows_and_sinks():
    model = transformers.GptOssForCausalLM(
        transformers.GptOssConfig(**SMALL, num_local_experts=2, num_experts_per_tok=2)
    )
    for layer in model.model.layers:
        torch.nn.init.normal_(layer.self_attn.sinks, 1.0)
    return model


@pytest.mark.long
@pytest.mark.parametrize(
    "make", [lambda: build("llama"), windows_and_caps, windows_and_sinks], ids=["plain", "caps", "sinks"]
)
def test_padded_steps(kinds, padded, make):
    torch.manual_seed(0)
    stock = make().half().eval()
    model = accelerate(copy.deepcopy(stock))
    assert_right(serve(start(model, **padded, use_cuda_graph=False)), stock)
    assert "mixed" in kinds and "forward" in report(model).replaced


def test_a_sequence_that_outgrows_the_table(kinds, unfused):
    stock = build("llama", num_hidden_layers=1)
    assert_right(serve(start(accelerate(copy.deepcopy(stock)), max_blocks_per_request=2), [ROWS[0][:7]]), stock)
    assert kinds == {"prompts", "decode"}


def with_a_new_argument(model):
    attention = model.model.layers[1].self_attn
    attention.register_forward_pre_hook(lambda _, args, given: (args, given | {"novelty": 1}), with_kwargs=True)
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: build("llama", torch.float32), "it is torch.float32"),
        (lambda: build("llama", head_dim=12), "heads have size 12"),
        (lambda: build("llama", attn_implementation="paged|eager"), "it asks for 'paged|eager'"),
        (lambda: with_a_new_argument(build("llama")), "`novelty`"),
    ],
    ids=["f32", "heads", "eager", "argument"],
)
def test_what_emmy_does_not_know_gets_the_stock_engine(make, reason):
    stock, model = make(), accelerate(make())
    ours, theirs = start(model), start(stock)
    assert reason in report(model).left["generate_batch"]
    assert ours.continuous_batching_config == theirs.continuous_batching_config
    assert model.config._attn_implementation == stock.config._attn_implementation


@pytest.mark.long
def test_a_kept_manager_serves_again_and_goes_with_restore(unfused):
    stock = build("llama", num_hidden_layers=1)
    model = accelerate(copy.deepcopy(stock))
    serve(manager := start(model), PROMPTS[1:3], keep=True)
    assert model.config._attn_implementation == "sdpa" and start(model) is manager
    assert_right(serve(manager, PROMPTS[1:3], keep=True), stock)
    assert vars(restore(model)).keys() == vars(stock).keys()  # it builds no mask, which the stock attention needs
    serve(manager := start(model), PROMPTS[1:3], keep=True)
    assert start(accelerate(model)) is manager and "kept from before" in report(model).left["generate_batch"]


def test_an_ordinary_call_while_the_engine_is_on(unfused):
    stock = build("llama", num_hidden_layers=1)
    start(model := accelerate(copy.deepcopy(stock)))
    with torch.no_grad():
        if cache_argument(model, None) != {"cache": None}:
            with pytest.raises(emmy.EmmyError, match="Stop the manager"):
                model(tokens(2, 5))
        else:
            torch.testing.assert_close(model(tokens(2, 5)).logits, stock(tokens(2, 5)).logits, atol=5e-3, rtol=0)


def test_a_copy_starts_its_own_engine_and_no_model_is_kept_alive():
    model = accelerate(build("llama"))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert start(other).model is other and model.config._attn_implementation == "sdpa"
    method, reference = model.init_continuous_batching, weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()
    with pytest.raises(emmy.EmmyError, match="outlived"):
        method()


@pytest.mark.parametrize(
    ("rope", "reads"), [({"rope_type": "default"}, False), ({"rope_type": "dynamic", "factor": 2.0}, True)]
)
def test_the_trial_finds_what_would_break_a_cuda_graph(rope, reads):
    model = accelerate(build("llama", rope_parameters=rope | {"rope_theta": 1e4}))
    with batching._renamed(model):
        assert batching._try_out(model) == reads


def test_batch_invariance_is_refused():
    model = emmy.torch.accelerate(build("llama"), batch_invariant=True)
    with pytest.raises(emmy.EmmyError, match="batch_invariant=True cannot hold"):
        model.init_continuous_batching()
