"""`emmy serve`, which is `transformers serve`, on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from small_models import VOCABULARY, build, tokens

import emmy
from emmy.cli import main

# The model may be loaded in a further process, which imports this script too.
SCRIPT = """
import sys
from pathlib import Path

from emmy.cli import main
from emmy.torch.programs import Program


def noted(program, *inputs, run=Program.__call__):
    if "attend_to_pages(" in program.source:
        with Path(__file__).with_name("steps").open("a") as file:
            print(inputs[0].shape[1], file=file)
    return run(program, *inputs)


Program.__call__ = noted
if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
"""
NEW = 5
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def text_of(ids):
    return " ".join(f"w{token}" for token in ids)


def save(model, folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder)
    model.save_pretrained(folder)


@contextlib.contextmanager
def server(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "serve.py").write_text(SCRIPT)
    flags = (
        f"--continuous-batching --device cpu --host 127.0.0.1 --port {port} --cb-num-blocks 8 --cb-max-batch-tokens 32"
    )
    environment = {"HF_HUB_OFFLINE": "1", "EMMY_DEVICE": "cpu", "PYTHONPATH": str(Path(emmy.__file__).parents[1])}
    command = [sys.executable, folder / "serve.py", "serve", folder / "model", *flags.split()]
    process = subprocess.Popen(command, env=os.environ | environment, start_new_session=True)
    try:
        address, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 300
        while True:
            assert process.poll() is None and time.monotonic() < deadline, "the server did not start"
            with contextlib.suppress(OSError), fetch(f"{address}/health", timeout=5):
                break
            time.sleep(0.2)
        yield address
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the session that was started above
        process.wait()


@pytest.mark.long
def test_concurrent_requests_get_the_stock_models_tokens(tmp_path):
    for name in ("accelerate", "fastapi", "uvicorn", "openai"):
        pytest.importorskip(name)
    save(stock := build("llama"), tmp_path / "model")
    prompts = [row[:length] for row, length in zip(tokens(4, 30).tolist(), (21, 3, 30, 13), strict=True)]
    wanted = [stock.generate(torch.tensor([it]), max_new_tokens=NEW, do_sample=False)[0, -NEW:] for it in prompts]

    def complete(prompt):
        body = dict(model=str(tmp_path / "model"), prompt=text_of(prompt), max_tokens=NEW, temperature=0)
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{address}/v1/completions", json.dumps(body).encode(), headers)
        with fetch(request, timeout=600) as answer:
            return json.load(answer)["choices"][0]["text"].strip()

    with server(tmp_path) as address, ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(complete, prompts)) == [text_of(it.tolist()) for it in wanted]
    steps = [int(line) for line in (tmp_path / "steps").read_text().split()]
    assert sum(steps) == sum(map(len, prompts)) + len(prompts) * (NEW - 1)  # every token went through fused kernels
    assert len(steps) < len(prompts) * NEW  # and requests shared steps


def test_a_missing_package_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "--port", "0"]) == 1
    assert "pip install '.[torch,serve]'" in capsys.readouterr().err


def test_every_flag_goes_to_transformers(monkeypatch, capsys):
    for name in ("accelerate", "fastapi", "uvicorn", "openai"):
        pytest.importorskip(name)
    monkeypatch.setattr("emmy.torch.server.accelerate_what_is_served", lambda: None)
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    assert "Usage: emmy serve" in (printed := capsys.readouterr().out) and "--port" in printed
