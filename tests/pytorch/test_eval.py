import codecs
import gzip
import json
import math

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from small_models import VOCABULARY, build

import emmy
from emmy.cli import main
from emmy.evaluation import loading, samples, scoring
from emmy.evaluation.estimates import Scores, accuracy, perplexity
from emmy.evaluation.formats import Line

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


def test_a_compressed_table_with_empty_passages(evaluate, capsys):
    table = "id;body\n" + "".join(f"{number};{text}\n" for number, text in enumerate(["", *PASSAGES, " "]))
    result = evaluate(gzip.compress(table.encode()), "--modes", "stock", "--field", "body", name="table.csv.gz")
    assert "Skipped 2 empty passages" in capsys.readouterr().out
    assert result == evaluate(JSONL, "--modes", "stock") | {"skipped": 2}


def test_the_results_never_overwrite_the_text(evaluate, tmp_path):
    assert evaluate(JSONL, name="out.json") is None
    assert (tmp_path / "out.json").read_text() == JSONL


def tiny(kind, **changes):
    sizes = dict(vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    return transformers.AutoConfig.for_model(kind, **sizes | changes)


BART = dict(decoder_layers=1, decoder_attention_heads=2, encoder_ffn_dim=32, decoder_ffn_dim=32)


@pytest.mark.parametrize(
    ("auto", "kind", "changes", "dtype", "message"),
    [
        ("ForMaskedLM", "bert", {}, "f16", "bidirectional"),
        ("", "bert", {}, "bf16", "bidirectional"),
        ("ForMaskedLM", "roberta", {}, "f32", "bidirectional"),
        (
            "ForCausalLM",
            "gemma3_text",
            dict(num_key_value_heads=1, use_bidirectional_attention=True),
            "f16",
            "bidirect",
        ),
        ("ForMaskedLM", "distilbert", {}, "f16", "not a causal language model: .*distilbert"),
        ("ForSeq2SeqLM", "t5", {}, "f16", "encoder-decoder"),
        ("ForSeq2SeqLM", "bart", BART, "f16", "encoder-decoder"),
        ("ForSequenceClassification", "llama", dict(intermediate_size=32), "f16", "lm_head.weight, and they would be"),
    ],
)
def test_another_kind_of_model_is_refused(tmp_path, auto, kind, changes, dtype, message):
    torch.manual_seed(0)
    getattr(transformers, f"AutoModel{auto}").from_config(tiny(kind, **changes)).save_pretrained(tmp_path)
    with pytest.raises(emmy.EmmyError, match=message):
        loading.load(str(tmp_path), dtype, on_gpu=False)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("bert", dict(is_decoder=True)), ("mixtral", dict(num_key_value_heads=1, intermediate_size=32)), ("mamba", {})],
)
def test_a_causal_model_is_known_by_what_it_does(kind, changes):
    model = transformers.AutoModelForCausalLM.from_config(tiny(kind, **changes)).eval()
    assert not any(loading.sees_later_tokens(model.to(dtype)) for dtype in loading.DTYPES.values())


def drawn(*lengths):
    random = np.random.default_rng(0)
    return [samples.Sample(random.integers(8, VOCABULARY, length).tolist(), 1) for length in lengths]


@pytest.mark.parametrize("name", ["gemma", "multimodal gemma", "gpt2", "opt"])
def test_logits_in_pieces_give_the_same_scores(monkeypatch, name):
    opt = transformers.OPTForCausalLM(tiny("opt", ffn_dim=32, word_embed_proj_dim=16))
    model, chosen = opt.eval() if name == "opt" else build(name, torch.float32), drawn(30, 21, 2, 2, 2, 2, 2, 2, 2, 2)
    whole, rows, runs = scoring.score(model, chosen, 64, ""), [], []
    model.get_output_embeddings().register_forward_hook(lambda _, inputs, out: rows.append(out[..., 0].numel()))
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, out: runs.append(out.shape[:2]))
    monkeypatch.setattr(scoring, "MOST_LOGITS", 7 * VOCABULARY)
    pieces = scoring.score(model, chosen, 64, "")
    np.testing.assert_allclose(pieces.loss, whole.loss, rtol=1e-6)
    assert max(rows) == 7 and runs == [(2, 29), (7, 1), (1, 1)]


@pytest.mark.parametrize("name", ["gpt2", pytest.param("multimodal gemma", marks=pytest.mark.long)])
def test_a_model_stays_fused_in_pieces(folder, tmp_path, monkeypatch, launches, name):
    def measured():
        flags = ["--device", "cpu", "--modes", "fp32", "--json", str(tmp_path / "out.json")]
        assert main(["eval", "gemma", str(tmp_path / "book.txt"), *flags]) == 0
        return json.loads((tmp_path / "out.json").read_text())["modes"]["fp32"]["perplexity"]["value"]

    (tmp_path / "book.txt").write_text(" ".join(f"w{token}" for token in drawn(25)[0].tokens))
    model, rows, judge = build(name), [], scoring._judge
    monkeypatch.setattr(loading, "load", lambda *_: (model, transformers.AutoTokenizer.from_pretrained(folder)))
    monkeypatch.setattr(scoring, "_judge", lambda logits, wanted: rows.append(logits.shape[1]) or judge(logits, wanted))
    whole = measured()
    monkeypatch.setattr(scoring, "MOST_LOGITS", 12 * VOCABULARY)
    assert measured() == pytest.approx(whole, rel=1e-3)
    assert rows == [25, 12, 12, 1] and launches == [25, 25]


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
