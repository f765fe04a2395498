"""`emmy generate`, and `emmy eval` on quantised checkpoints."""

import io
import json
import math
import re
import shutil
import sys

import pytest
import tokenizers
import torch
import transformers
from checkpoints import save_gguf, save_grouped, save_tokenizer
from small_models import VOCABULARY, build

import emmy
import emmy.torch
from emmy.cli import main


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A GPTQ checkpoint, and a plain model of its weights."""
    folder = tmp_path_factory.mktemp("gptq")
    save_tokenizer(folder)
    return folder, save_grouped(build("llama", num_hidden_layers=1, max_position_embeddings=16), folder, "gptq")


def generate(*arguments):
    return main(["generate", *map(str, arguments), "--device", "cpu"])


def greedy(model, prompt, count):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


def printed(capsys):
    output = capsys.readouterr()
    return [int(word[1:]) for word in output.out.split()], output.err


@pytest.mark.parametrize(
    ("words", "prompt"),
    [
        (["-"], [4, 9, 12, 5]),
        pytest.param(["w9 w12", "--system", "w7"], [3, 7, 4, 9, 12, 5], marks=pytest.mark.long),
        pytest.param(["w9 w12", "--raw"], [1, 9, 12], marks=pytest.mark.long),
    ],
)
def test_the_models_own_answer_is_printed_as_it_comes(saved, capsys, monkeypatch, launches, words, prompt):
    class Screen(io.StringIO):
        def flush(self):
            shown[len(launches)] = [int(word[1:]) for word in self.getvalue().split()]

    shown = {}
    monkeypatch.setattr(sys, "stdout", Screen())
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffw9 w12\r\n"))
    assert generate(saved[0], *words, "--max-tokens", 3) == 0
    assert shown[3] == greedy(saved[1], prompt, 3) and shown[2][0] == shown[3][0]
    notes = capsys.readouterr().err
    assert f"Stopped at --max-tokens.\nPrompt: {len(prompt)} tokens in" in notes
    assert re.search(r"Answer: 3 tokens in .* tokens a second.*\nPeak memory: \d+\.\d\d GB on the host", notes)


@pytest.mark.long
def test_it_stops_at_an_end_token_or_the_contexts_end(saved, tmp_path, capsys):
    folder = shutil.copytree(saved[0], tmp_path / "model")
    transformers.AutoConfig.from_pretrained(saved[0], max_position_embeddings=6).save_pretrained(folder)
    assert generate(folder, "w9 w12") == 0
    answer, notes = printed(capsys)
    assert len(answer) == 2 and "Stopped at the end of the context." in notes
    transformers.GenerationConfig(eos_token_id=[199, answer[0]]).save_pretrained(folder)
    assert generate(folder, "w9 w12") == 0
    notes = printed(capsys)[1]
    assert "Stopped" not in notes and "Answer" not in notes and "Prompt: 4 tokens" in notes


@pytest.mark.long
def test_sampling_follows_its_seed(saved, capsys):
    answers = []
    for seed in (1, 1, 2):
        assert generate(saved[0], "w9 w12", "--max-tokens", 2, "--temperature", 2, "--seed", seed) == 0
        answers.append(printed(capsys)[0])
    assert answers[0] == answers[1] != answers[2]


@pytest.mark.long
def test_quantising_while_loading(tmp_path, capsys):
    (model := build("llama", num_hidden_layers=1)).save_pretrained(tmp_path)
    save_tokenizer(tmp_path, template=None)
    before = greedy(model, [1, 9, 12], 4)
    with emmy.options(device="cpu"):
        wanted = greedy(emmy.torch.quantize(model, "int4", group=64), [1, 9, 12], 4)
    assert generate(tmp_path, "w9 w12", "--max-tokens", 4, "--quantize", "int4", "--group", 64) == 0
    assert printed(capsys)[0] == wanted != before


@pytest.mark.long
def test_a_gguf_file_brings_its_tokenizer_and_template(tmp_path, capsys):
    learner, marks = tokenizers.ByteLevelBPETokenizer(), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    learner.train_from_iterator(["tiles of tiles"] * 2, 270, special_tokens=marks, show_progress=False)
    template = "<|im_start|>{{ messages[0].content }}<|im_end|>"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=learner._tokenizer, eos_token=marks[0], chat_template=template
    )
    original = build("llama", num_hidden_layers=1, vocab_size=len(tokenizer))
    plain = save_gguf(original, path := tmp_path / "m.gguf", "llama", lambda _: "Q4_0", tokenizer=tokenizer)
    assert generate(path, "of tiles", "--max-tokens", 3, "--dtype", "f16") == 0
    assert capsys.readouterr().out == tokenizer.decode(greedy(plain, [1, *tokenizer.encode("of tiles"), 2], 3)) + "\n"
    assert emmy.torch.load(path, device="cpu").generation_config.eos_token_id == [0, 2]
    (text := tmp_path / "text.txt").write_text("tiles of tiles")
    assert main(["eval", str(path), str(text), "--device", "cpu", "--modes", "stock"]) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "the prompt is empty"),
        (["w\udcff"], "not valid UTF-8"),
        (["w9 " * 14], "the prompt has 16 tokens, and the model's context holds 16"),
        (["w9", "--max-tokens", 0], "--max-tokens must be"),
        (["w9", "--temperature", "nan"], "--temperature must be"),
        (["w9", "--seed", -1], "--seed must be"),
        (["w9", "--raw", "--system", "w2"], "--system needs the chat template"),
        (["w9", "--quantize", "int4"], "quantised already"),
    ],
)
def test_a_mistake_is_named(saved, capsys, arguments, message):
    assert generate(saved[0], *arguments) == 1
    output = capsys.readouterr()
    assert message in output.err and not output.out


def test_a_missing_tokenizer_or_a_template_that_refuses(tmp_path, capsys):
    build("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    assert generate(tmp_path, "w9") == 1 and "has no tokenizer" in capsys.readouterr().err
    save_tokenizer(tmp_path, "{{ raise_exception('no system role') }}")
    assert generate(tmp_path, "w9") == 1 and "template failed: no system role" in capsys.readouterr().err


def test_eval_scores_a_quantised_checkpoint_and_stock_is_pytorchs(saved, tmp_path, monkeypatch):
    ids = torch.randint(2, VOCABULARY, (12,), generator=torch.Generator().manual_seed(0)).tolist()
    (text := tmp_path / "text.txt").write_text(" ".join(f"w{token}" for token in ids))
    with torch.no_grad():
        exact = math.exp(saved[1](row := torch.tensor([[1, *ids]]), labels=row).loss)

    def scored(*modes):
        flags = ["--device", "cpu", "--json", str(tmp_path / "out.json"), "--modes", *modes]
        assert main(["eval", str(saved[0]), str(text), *flags]) == 0
        return [row["perplexity"]["value"] for row in json.loads((tmp_path / "out.json").read_text())["modes"].values()]

    assert scored("fp32") == pytest.approx([exact], rel=2e-3)
    monkeypatch.setattr(emmy.torch.QuantizedLinear, "forward", None)
    assert scored("stock") == pytest.approx([exact], rel=2e-3)
