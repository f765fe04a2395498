import codecs
import json
import math

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from small_models import VOCABULARY, build

from emmy.cli import main
from emmy.evaluation import samples
from emmy.evaluation.estimates import Scores, accuracy, perplexity
from emmy.evaluation.files import Line

PASSAGES = ["w5 w9 w12 w40 w7", "w3 w3 w100", "w8 w21 w34 w55 w89 w144 w2"]
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in PASSAGES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose token n is the word "wn", and whose texts start with token 1."""
    path = tmp_path_factory.mktemp("model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w1", split_special_tokens=True)
    tokenizer.save_pretrained(path)
    build("llama").save_pretrained(path)
    return path


@pytest.fixture
def evaluate(folder, tmp_path):
    def run(content, *flags, name="passages.jsonl"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        out = tmp_path / "out.json"
        status = main(["eval", str(folder), str(tmp_path / name), "--device", "cpu", "--json", str(out), *flags])
        return None if status else json.loads(out.read_text())

    return run


@torch.no_grad()
def exact_perplexity(rows):
    model = build("llama").float()
    losses = [model(ids := torch.tensor([row]), labels=ids).loss.item() * (len(row) - 1) for row in rows]
    return math.exp(sum(losses) / sum(len(row) - 1 for row in rows))


def ids_of(text):
    return [int(word[1:]) for word in text.split()]


def test_every_mode_gives_the_models_own_loss(evaluate, capsys):
    modes = evaluate(JSONL)["modes"]
    values = {mode: row["perplexity"]["value"] for mode, row in modes.items()}
    exact = exact_perplexity([[1, *ids_of(text)] for text in PASSAGES])
    assert values == pytest.approx(dict.fromkeys(["stock", "fp32", "hybrid", "fp16"], exact), rel=2e-3)
    assert len(set(values.values())) == 4
    assert modes["hybrid"]["perplexity difference"]["value"] == values["hybrid"] - values["fp32"]
    printed = capsys.readouterr()
    assert "accuracy difference" in printed.out and "hybrid: 100%" in printed.err


def test_running_text_is_cut_into_windows(evaluate):
    result = evaluate("\r\n\r\n".join(PASSAGES), "--modes", "stock", "--context", "9", name="book.txt")
    stream = ids_of(" ".join(PASSAGES))
    assert (result["windows"], result["tokens"]) == (2, 15)
    exact = exact_perplexity([[1, *stream[:8]], [1, *stream[8:]]])
    assert result["modes"]["stock"]["perplexity"]["value"] == pytest.approx(exact, rel=2e-3)


def test_the_last_word_is_right_when_greedy_decoding_gives_it(evaluate):
    word = build("llama").generate(torch.tensor([[1, 5, 9]]), max_new_tokens=1)[0, -1].item()
    lines = [f"w5 w9 w{word}", *[f"w5 w9 w{word - 1}"] * 3]
    result = evaluate("\n".join(lines), "--modes", "stock", "--lines", name="lines.txt")
    assert result["modes"]["stock"]["accuracy"] == {"value": 25, "error": 25}


def test_a_last_word_of_several_tokens_in_a_long_passage(folder):
    sample = samples.passage(Line("here", "w2 w3 w4\nw5-w6 "), transformers.AutoTokenizer.from_pretrained(folder), 6)
    assert sample == ([1, 3, 4, 5, 0, 6], 3)


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + JSONL.replace("\n", "\r\n").encode(),
        "\n" + JSONL.replace("\n", "\n \n").rstrip(),
        JSONL.encode("utf-16"),
    ],
    ids=["bom and crlf", "blank lines", "utf-16"],
)
def test_files_as_editors_save_them(evaluate, content):
    assert evaluate(content, "--modes", "stock") == evaluate(JSONL, "--modes", "stock")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "w1 w2"', "not JSON"),
        (b'["w1 w2"]', "not a JSON object"),
        (b'{"body": "w1 w2"}', "no field 'text' among ['body']"),
        (b'{"text": null}', "'text' is null"),
        (b'{"text": "w1"}', "a passage needs two words"),
        (b'{"text": "caf\xe9 w1"}', "not valid UTF-8"),
    ],
)
def test_a_bad_line_is_named(evaluate, capsys, line, message):
    assert evaluate(JSONL.encode() + b"\r\n" + line) is None
    assert f"passages.jsonl, line 5: {message}" in capsys.readouterr().err


def test_standard_errors_match_the_spread_of_repeated_experiments():
    random, runs = np.random.default_rng(0), []
    for _ in range(400):
        counts = random.integers(20, 200, 100)
        loss = counts * random.normal(3, 0.3, 100)
        first = Scores(loss, counts, random.random(100) < 0.3)
        second = first._replace(loss=loss + random.normal(0, 0.5, 100))
        statistics = perplexity(first), accuracy(first), perplexity(second).minus(perplexity(first))
        runs.append([statistic.estimate() for statistic in statistics])
    values, errors = np.moveaxis(runs, 2, 0)
    assert errors.mean(0) == pytest.approx(values.std(0), rel=0.1)
