"""Fine-tuning through `accelerate` and the back end follows the stock model."""

import copy

import pytest
import torch
import transformers
from compiled import compiled, fallbacks_of
from small_models import build, tokens

import emmy
import emmy.torch
from emmy.testing import assert_close, compare

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def backward_calls(monkeypatch):
    calls, real = [], emmy.ops.attention_backward
    monkeypatch.setattr(emmy.ops, "attention_backward", lambda *args, **how: calls.append(1) or real(*args, **how))
    return calls


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "k_proj", "v_proj"], r=8)
    config._register_custom_module({emmy.torch.QuantizedLinear: peft.tuners.lora.Linear})
    return peft.get_peft_model(model, config)


def losses_of(model, batches, forward=None, rate=3e-3):
    optimizer, losses = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], rate), []
    for batch in batches:
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = (model if forward is None else forward)(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def padded_batch(place):
    ids = tokens(2, 12, place)
    mask = torch.arange(12, device=place) < ids.new_tensor([[12], [7]])
    return dict(input_ids=ids, attention_mask=mask.long(), labels=ids.where(mask, -100))


@pytest.mark.parametrize("way", ["accelerate", "back end"])
@pytest.mark.parametrize("kind", ["full", "LoRA"])
# Or Dynamo would leave transformers' checkpointed layers to eager mode, under any back end.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_autocast_and_checkpoints(place, backward_calls, way, kind):
    stock = build("llama", torch.float32, place).train()
    stock.gradient_checkpointing_enable()
    stock = with_lora(stock) if kind == "LoRA" else stock
    model, batches = copy.deepcopy(stock), [padded_batch(place)] * 6
    forward, programs = (emmy.torch.accelerate(model), []) if way == "accelerate" else compiled(model)
    ours, theirs = losses_of(model, batches, forward), losses_of(stock, batches)
    assert theirs[-1] < theirs[0] - 0.2
    assert_close(ours, theirs, 1e-2)
    assert len(backward_calls) == 2 * 6 and not [name for name in fallbacks_of(programs) if "attention" in name]


def test_lora_on_int4_weights(place, backward_calls):
    """The stock model has the same weights, expanded."""
    stock = build("llama", torch.bfloat16, place).train()
    model = emmy.torch.quantize(copy.deepcopy(stock), "int4", group=32)
    for name, layer in model.named_modules():
        if isinstance(layer, emmy.torch.QuantizedLinear):
            stock.get_submodule(name).weight.data = layer.weight
    model, batches = emmy.torch.accelerate(with_lora(model)), [padded_batch(place)] * 6
    assert_close(losses_of(model, batches), losses_of(with_lora(stock), batches), 1e-2)
    assert len(backward_calls) == 2 * 6


def test_the_trainer(place, backward_calls, tmp_path):
    stock, curves = with_lora(build("llama", torch.float32, place)), []
    for model in (emmy.torch.accelerate(copy.deepcopy(stock)), stock):
        how = dict(max_steps=4, per_device_train_batch_size=2, learning_rate=3e-3, logging_steps=1, bf16=True)
        arguments = transformers.TrainingArguments(tmp_path, **how, save_strategy="no", use_cpu=place == "cpu")
        rows = [dict(input_ids=row, labels=row) for row in tokens(2, 12)]
        (trainer := transformers.Trainer(model, arguments, train_dataset=rows)).train()
        curves.append(torch.tensor([[it["loss"], it["grad_norm"]] for it in trainer.state.log_history[:4]]))
    assert_close(*curves, 1e-2)
    assert len(backward_calls) == 2 * 4


def test_fifty_steps_of_lora_on_a_published_layer(place, backward_calls):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} could not be fetched: {error}")
    del stock.model.layers[1:]
    stock.resize_token_embeddings(2048)  # the whole head would take most of the time
    ids = torch.tensor(tokenizer(emmy.ops.attention.__doc__).input_ids, device=place)
    batches = [dict(input_ids=row[None], labels=row[None]) for row in ids[ids < 2048][:80].view(5, 16)] * 10
    stock = with_lora(stock.to(place).train())
    ours, theirs = (losses_of(it, batches, rate=1e-3) for it in (emmy.torch.accelerate(copy.deepcopy(stock)), stock))
    assert theirs[-5:].mean() < 0.9 * theirs[:5].mean() and len(backward_calls) == 50
    assert_close(ours, theirs, 2e-2)


def train_one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, ids = emmy.torch.accelerate(build("llama", torch.bfloat16).train(), device="cpu"), tokens(2, 12)[rank, None]
    shared = torch.nn.parallel.DistributedDataParallel(model)
    shared(ids, labels=ids, use_cache=False).loss.backward()
    assert "attention" in emmy.torch.report(model).replaced
    torch.save(gradients_of(model), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def gradients_of(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def test_two_processes_share_their_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if torch.backends.mps.is_built() else "lo")
    torch.multiprocessing.spawn(train_one_rank, (tmp_path,), nprocs=2)
    (first, second), ids = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2)), tokens(2, 12)
    stock, exact = build("llama", torch.bfloat16), build("llama", torch.bfloat16).float()
    for model in (stock, exact):
        model(ids, labels=ids, use_cache=False).loss.backward()
    assert torch.equal(first, second)
    assert (
        compare(first, gradients_of(exact)).relative <= 2 * compare(gradients_of(stock), gradients_of(exact)).relative
    )
