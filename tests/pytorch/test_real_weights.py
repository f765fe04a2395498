"""Published checkpoints give the stock answers on the CPU device. They come from the Hugging Face hub: 1.6 GB."""

import copy

import pytest
import torch
import transformers

import emmy
import emmy.torch
from emmy.testing import compare

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]
SENTENCES = ["The capital of France is", "A tile kernel multiplies two matrices by cutting them into"]


def loaded(kind, name, **how):
    try:
        return kind.from_pretrained(name, **how)
    except OSError as error:
        pytest.skip(f"{name} could not be fetched: {error}")


def padded(name):
    tokenizer = loaded(transformers.AutoTokenizer, name, padding_side="right" if "bert" in name else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(SENTENCES, return_tensors="pt", padding=True)


def assert_stock_answers(stock, run):
    """`run` gives logits, through `accelerate` and through the back end. The choices are the FP64 model's."""
    model, compiled = emmy.torch.accelerate(copy.deepcopy(stock)), torch.compile(stock, backend="emmy")
    with torch.no_grad(), emmy.options(device="cpu"):
        theirs, exact = run(stock), run(copy.deepcopy(stock).double())
        for ours in (run(model), run(compiled)):
            assert compare(ours, exact).relative <= 2 * compare(theirs, exact).relative
            assert torch.equal(ours[-1].argmax(), exact[-1].argmax())
    assert not emmy.torch.report(model).left
    return model


@pytest.mark.parametrize(
    ("name", "dtype"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16"), ("openai-community/gpt2", "float16")]
)
def test_language_models(name, dtype):
    stock, batch = loaded(transformers.AutoModelForCausalLM, name, dtype=dtype), padded(name)
    shown = batch.attention_mask.bool()
    model = assert_stock_answers(stock, lambda one: one(**batch, use_cache=False).logits[shown])
    with emmy.options(device="cpu"):
        ours, theirs = (one.generate(**batch, max_new_tokens=5, do_sample=False) for one in (model, stock))
    assert ours.tolist() == theirs.tolist() and not emmy.torch.report(model).left


def test_bert():
    name = "google-bert/bert-base-uncased"
    stock, batch = loaded(transformers.AutoModelForMaskedLM, name, dtype="float16"), padded(name)
    assert_stock_answers(stock, lambda one: one(**batch).logits[batch.attention_mask.bool()])


def test_vit():
    stock = loaded(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224", dtype="float16")
    wave = torch.linspace(0, 40, 224).sin()
    picture = (wave[:, None] * wave * torch.tensor([1.0, -1.0, 0.5])[:, None, None])[None].half()
    assert_stock_answers(stock, lambda one: one(picture.to(one.dtype)).logits)
