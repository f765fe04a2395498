"""The manual's lm-evaluation-harness command, on a local task of GSM8K's kind. nox's session "harness" runs it."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import save_grouped, save_tokenizer
from small_models import build

pytest.importorskip("lm_eval")
ROOT = Path(__file__).parents[2]
MANUAL = ROOT / "docs/quantization.md"
QUESTIONS = [[5, 9, 12], [40, 7], [8, 21, 34, 55], [3, 3, 100]]


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


@pytest.mark.parametrize("mode", ["fp32", "hybrid", "fp16"])
def test_the_documented_command(tmp_path, monkeypatch, mode):
    """Three of the four answers are the greedy ones of the dequantised model."""
    plain = save_grouped(build("llama"), tmp_path / "model", "gptq")
    save_tokenizer(tmp_path / "model")
    with (tmp_path / "sums.jsonl").open("w") as file:
        for number, question in enumerate(QUESTIONS):
            answer = plain.generate(torch.tensor([[1, 4, *question, 5]]), max_new_tokens=2, do_sample=False)[0, -2:]
            print(
                json.dumps({"question": words(question), "answer": words(answer.tolist()[: 1 + bool(number)])}),
                file=file,
            )
    task = {
        "task": "sums", "dataset_path": "json", "test_split": "train", "output_type": "generate_until",
        "dataset_kwargs": {"data_files": str(tmp_path / "sums.jsonl"), "cache_dir": str(tmp_path / "cache")},
        "doc_to_text": "{{question}}", "doc_to_target": "{{answer}}", "metric_list": [{"metric": "exact_match"}],
        "generation_kwargs": {"until": ["Question:"], "do_sample": False, "max_gen_toks": 2},
    }  # fmt: skip
    (tmp_path / "sums.yaml").write_text(json.dumps(task))
    command = re.search(
        r"python -m (emmy\.evaluation\.harness.*?)\ndone", MANUAL.read_text(encoding="utf-8"), re.DOTALL
    )[1]
    command = re.sub(r"google/[\w-]+", "model", command).replace("gsm8k", "sums").replace("$mode", mode)
    arguments = [*shlex.split(command.replace("\\\n", "")), "--include_path", ".", "--device", "cpu"]
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run([sys.executable, "-m", *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (saved,) = (json.loads(path.read_text()) for path in tmp_path.rglob("results_*.json"))
    assert saved["results"]["sums"]["exact_match,none"] == 0.75
    assert "Replaced fused kernels" in saved["config"]["emmy_report"] and "Left" not in saved["config"]["emmy_report"]
    assert saved["config"]["emmy_options"]["accumulate"] == mode
