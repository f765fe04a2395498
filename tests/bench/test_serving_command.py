"""`emmy bench serving` from end to end, on a tiny model and a pretend GPU."""

import json

import pytest

from emmy.bench.harness import runner
from emmy.bench.serving import command, workload
from emmy.bench.serving.workload import DEFAULT, EMMY, EMMY_WITHOUT_GRAPHS, GRAPHS, PADDED
from emmy.cli import main
from emmy.errors import EmmyError

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("psutil")

from emmy.bench.harness import weights  # noqa: E402
from emmy.bench.serving import runs  # noqa: E402

TINY = dict(hidden_size=64, intermediate_size=64, num_attention_heads=2, vocab_size=100)
FLAGS = ["bench", "serving", "--depth", "1", "--requests", "3", "--new-tokens", "3", "--rounds", "2"]


@pytest.fixture(autouse=True)
def tiny(pretend_gpu, monkeypatch):
    monkeypatch.setattr(runs, "LLAMA", TINY)
    monkeypatch.setattr(workload, "SHORTEST", 2)
    monkeypatch.setattr(workload, "LONGEST", 12)
    monkeypatch.setattr(weights, "DEVICE", "cpu")
    monkeypatch.setattr(command, "Worker", runner.Worker)
    monkeypatch.setattr(runs, "machine", lambda: {"card": "a pretend card"})


@pytest.mark.long
def test_every_contender_is_checked_and_timed(tmp_path, capsys):
    assert main([*FLAGS, "--json", str(tmp_path / "saved.json")]) == 0
    results = json.loads((tmp_path / "saved.json").read_text())["results"]
    assert {name: len(it["rounds"]) for name, it in results.items()} == dict.fromkeys(
        (EMMY, DEFAULT, GRAPHS, PADDED), 2
    )
    assert results[DEFAULT]["engine"]["masks"] and not results[EMMY]["engine"]["masks"]
    assert all(0 < it["prompts"] < it["last token"] < it["seconds"] for it in results[EMMY]["rounds"])
    assert f"× {PADDED}" in capsys.readouterr().out


@pytest.mark.parametrize(("broken", "status", "own"), [(GRAPHS, 0, EMMY), (EMMY, 1, EMMY_WITHOUT_GRAPHS)])
def test_a_failure_costs_only_its_contender(monkeypatch, capsys, broken, status, own):
    calls = []

    def measure(name):
        calls.append(name)
        if name == broken and calls.count(name) > 1:
            raise EmmyError("it broke")
        return {"seconds": {DEFAULT: 6, GRAPHS: 6, PADDED: 3}.get(name, 2)}

    monkeypatch.setattr(runs, "enter", lambda name: {"engine": {"masks": False}})
    monkeypatch.setattr(runs, "measure", measure)
    assert main(FLAGS) == status
    printed = capsys.readouterr().out
    assert f"{broken} failed. it broke" in printed and f"{own}: 3.00× {DEFAULT}\n{own}: 1.50× {PADDED}" in printed
    assert calls[-2:] == [GRAPHS if broken == EMMY else DEFAULT, PADDED]


def test_wrong_tokens_are_refused():
    race = runs.Race(workload.Workload(1, 3, 3))
    answers, _ = race._padded(race.stock)()
    race._check(answers)
    with pytest.raises(EmmyError, match="short of an FP32 run"):
        race._check(answers[1:] + answers[:1])


def test_the_size_is_the_published_one():
    with torch.device("meta"):
        model = runs.transformers.LlamaForCausalLM(runs.transformers.LlamaConfig(**workload.LLAMA))
    assert round(model.num_parameters() / 1e9, 2) == 8.03
