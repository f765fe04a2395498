import json
import re

import pytest

import emmy
from emmy.bench.attention import command as attention
from emmy.bench.attention import contenders
from emmy.bench.attention.contenders import CASES, Case
from emmy.bench.harness.report import Report, Row
from emmy.cli import main

SMALL = [Case(1, 2, 1, 128, 520, 520), Case(1, 4, 2, 64, 90, 90, window=20), Case(2, 4, 1, 512, 1, 70)]


@pytest.fixture
def bench(pretend_gpu, tmp_path, monkeypatch):
    """On a CPU, PyTorch has a flash kernel with no window argument, and refuses the other back ends."""
    monkeypatch.setattr(attention, "CASES", SMALL)
    with_mask = lambda case, copies: contenders._by_back_end("FLASH_ATTENTION", case, copies)  # noqa: E731
    monkeypatch.setitem(attention.PEERS, "Flash", with_mask)

    def run(*flags):
        path = tmp_path / "results.json"
        return main(["bench", "attention", *flags, "--json", str(path)]), json.loads(path.read_text())["rows"]

    return run


def test_the_attention_set():
    assert len(set(map(str, CASES))) == 21
    counts = [sum(map(row.covers, CASES)) for row in attention.COMPARISONS]
    assert counts == [4, 4, 2, 3, 1, 1, 3, 2, 2, 1, 3, 2, 4, 3, 1, 1, 0]
    assert all(case.heads == case.kv_heads for case in CASES if case.is_training)


def test_every_column_checks_out_and_a_refusal_is_no_failure(bench, capsys):
    status, rows = bench()
    assert (status, [row["failures"] for row in rows]) == (0, [{}] * 3)
    assert [set(row["microseconds"]) - {"Best", "Flash", "Emmy"} for row in rows] == [
        {"textbook", "sm_120"},
        *[set()] * 2,
    ]
    assert all(0 < row["errors"]["Emmy"] <= 2 * row["errors"]["Flash"] for row in rows)
    assert re.search(r"The textbook kernel +Flash .* 1 of 1", capsys.readouterr().out)


def test_training_segments_and_pages_check_out(bench, monkeypatch):
    packed = Case(2, 2, 2, 16, 70, 70, document=30)
    monkeypatch.setattr(attention, "CASES", [packed._replace(is_training=True), packed, Case(2, 2, 1, 16, 1, 40)])
    status, rows = bench("--variants", "segments", "pages")
    assert (status, [row["failures"] for row in rows]) == (0, [{}] * 3)
    assert [set(row["errors"]) - {"Flash"} for row in rows] == [{"Emmy"}, {"Emmy", "segments"}, {"Emmy", "pages"}]
    assert 0 < rows[0]["errors"]["Emmy"] <= 2 * rows[0]["errors"]["Flash"]


def test_a_backward_pass_alone_and_an_encoder_check_out(bench, monkeypatch):
    backward = Case(1, 2, 2, 16, 70, 70, is_training=True, is_backward_alone=True)
    monkeypatch.setattr(attention, "MODEL_CASES", [backward, Case(2, 2, 2, 40, 50, 50, model="ViT", sees_all=True)])
    status, rows = bench("--set", "models")
    assert (status, [row["failures"] for row in rows]) == (0, [{}] * 2)
    assert all(0 < row["errors"]["Emmy"] <= 2 * row["errors"]["Flash"] for row in rows)


def test_one_unwritten_row_is_not_timed(bench, monkeypatch):
    whole = emmy.ops.attention

    def all_but_one_row(q, k, v, out, **options):
        result = whole(q, k, v, **options)
        out[:, :, :7], out[:, :, 8:] = result[:, :, :7], result[:, :, 8:]
        return out

    monkeypatch.setattr(emmy.ops, "attention", all_but_one_row)
    monkeypatch.setattr(attention, "CHECKED_ROWS", 0)
    status, (row,) = bench("--only", "window d64", "--peers")
    assert (status, row["microseconds"]) == (1, {})
    assert "never written" in row["failures"]["Emmy"]


def test_the_summary_says_how_many_cases_it_has():
    cases = [case for case in CASES if case.dim == 512 and case.causal and not case.is_training]
    times = [{"Best": 8, "Emmy": 1}, {"Best": 2, "Emmy": 1}, {"Best": 1}]
    report = Report("attention", {}, {}, [], [], [Row(str(case), row) for case, row in zip(cases, times, strict=True)])
    assert re.search(r"Dim 512 prefill +Best +4.00× +2.00× +2 of 3$", attention.summary(report))


def test_words_that_name_no_case(capsys):
    assert main(["bench", "attention", "--only", "decode d64"]) == 1
    assert "matches none" in capsys.readouterr().err
