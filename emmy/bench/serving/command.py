"""Time `generate_batch` on Llama 8B with random weights, beside the stock model under several settings."""

import argparse
import importlib
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from emmy.bench.harness import files
from emmy.bench.harness.turns import Facts, require_transformers
from emmy.bench.harness.worker import Lost, Worker
from emmy.bench.serving.workload import COMPILED, DEFAULT, EMMY, EMMY_WITHOUT_GRAPHS, GRAPHS, PADDED, Workload
from emmy.errors import EmmyError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--depth", type=int, default=32, metavar="N", help="layers (default %(default)s)")
    parser.add_argument("--requests", type=int, default=64, metavar="N", help="default %(default)s")
    parser.add_argument("--new-tokens", type=int, default=128, metavar="N", help="for each (default %(default)s)")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="default %(default)s")
    parser.add_argument("--compile", action="store_true", help="add the engine's torch.compile, which takes minutes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, after each call")
    parser.add_argument(
        "--timeout", type=float, default=300, metavar="SECONDS", help="for one call (default %(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    require_transformers()
    if min(args.depth, args.requests, args.rounds, args.new_tokens - 1) < 1:
        raise EmmyError("--depth, --requests and --rounds must be 1 or more, and --new-tokens 2 or more.")
    workload, worker = Workload(args.depth, args.requests, args.new_tokens), Worker(args.timeout, {})
    names = [EMMY, DEFAULT, GRAPHS, PADDED, *[COMPILED] * args.compile]
    results: dict[str, Facts] = {}
    record = {"benchmark": "serving", "workload": workload._asdict(), "results": results}
    files.save(args.json, record)
    try:
        while names and (
            failed := _race(worker, workload, names, args.rounds, record, lambda: files.save(args.json, record))
        ):
            # The card's context may have gone with it, so the others start again.
            names = [
                EMMY_WITHOUT_GRAPHS if name == failed else name for name in names if name != failed or name == EMMY
            ]
    finally:
        worker.close()
        files.save(args.json, record)
    print(_summary(workload, results))
    return int("failure" in results[EMMY])


def _race(
    worker: Worker, workload: Workload, names: list[str], rounds: int, record: dict[str, Any], save: Callable[[], None]
) -> str | None:
    """The first contender to fail, if one does."""
    try:
        facts = worker.call(_in_worker, "build", workload)
    except Lost as error:
        raise EmmyError(f"the benchmark could not start: {error}") from None
    if "facts" not in record:
        print(", ".join(f"{key} {value}" for key, value in (facts | workload._asdict()).items()), flush=True)
    record["facts"], results = facts, record["results"]
    try:
        for name in names:
            results[name] = worker.call(_in_worker, "enter", name) | {"rounds": []}
            results[name]["second call"] = worker.call(_in_worker, "measure", name)
            print(f"{name} is checked and warm: {results[name]}", flush=True)
            save()
        for name in names * rounds:
            results[name]["rounds"].append(worker.call(_in_worker, "measure", name))
            save()
    except (Lost, EmmyError) as error:
        results[name] = {"failure": str(error)}
        print(f"{name} failed. {error}", flush=True)
        return name
    return None


def _in_worker(function: str, argument: Any) -> Facts:
    """By name, so that only the worker imports PyTorch."""
    return getattr(importlib.import_module("emmy.bench.serving.runs"), function)(argument)


def _summary(workload: Workload, results: dict[str, Facts]) -> str:
    lines, seconds = [""], {}
    for name, result in results.items():
        if "failure" in result:
            lines.append(f"{name:28}failed. {result['failure']}")
            continue
        middle = {key: statistics.median(it[key] for it in result["rounds"]) for key in result["rounds"][0]}
        seconds[name] = middle["seconds"]
        line = (
            f"{name:28}{seconds[name]:7.3f} s {workload.requests * workload.new_tokens / seconds[name]:7.0f} tokens/s"
        )
        if "step" in middle:
            line += f"; prompts done at {middle['prompts']:.3f} s, a step {1000 * middle['step']:.2f} ms"
            line += f", the last token at {middle['last token']:.3f} s"
        lines.append(line)
    best = min((name for name in (DEFAULT, GRAPHS, COMPILED) if name in seconds), key=seconds.__getitem__, default=None)
    for own in filter(seconds.__contains__, (EMMY, EMMY_WITHOUT_GRAPHS)):
        lines += [f"{own}: {seconds[peer] / seconds[own]:.2f}× {peer}" for peer in (best, PADDED) if peer in seconds]
    if best and results[best]["engine"]["masks"]:
        lines.append("The stock engine had masks and no FlashAttention, with which it is faster.")
    return "\n".join(lines)
