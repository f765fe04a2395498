"""Time seven whole models beside eager PyTorch and torch.compile, on random weights."""

import argparse
import os
from typing import Any

from emmy.bench.harness import files, runner
from emmy.bench.harness.report import summarize
from emmy.bench.harness.turns import Facts, Job, in_turn, require_transformers
from emmy.bench.models.catalogue import BACKEND, EAGER, EMMY, MAIN_PROMPTS, PEERS, Case, cases
from emmy.errors import EmmyError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out all that needs Dynamo, which takes minutes"
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), metavar="N", help="cases that compile at once")
    runner.add_arguments(parser, timeout=900)


def run(args: argparse.Namespace) -> int:
    require_transformers()
    if args.jobs < 1:
        raise EmmyError("--jobs must be 1 or more.")
    every = cases()
    chosen = sorted(runner.select(every, args.only), key=lambda name: name.startswith("Gemma"))
    baseline = files.load(args.baseline, "models", ("facts", "results")) if args.baseline else None
    names = (EAGER, EMMY) if baseline or args.no_compile else (*PEERS, BACKEND, EMMY)
    results: dict[str, Facts] = {}
    record: dict[str, Any] = {"benchmark": "models", "results": results}
    files.save(args.json, record)
    print("Building and compiling the models, which takes minutes", flush=True)
    jobs = {name: Job((every[name], names), {"TORCHINDUCTOR_COMPILE_THREADS": "1"}) for name in chosen}
    for facts, name, result in in_turn("emmy.bench.models.runs", jobs, args.timeout, args.jobs):
        if not results:
            record["facts"] = facts
            print(", ".join(f"{key} {value}" for key, value in facts.items()))
            if baseline:
                files.accept_baseline(args.baseline, baseline["facts"], {"card": facts["card"]})
        if baseline and "ms" in result:
            earlier = baseline["results"].get(name, {}).get("ms", {})
            result["ms"] = {peer: earlier[peer] for peer in PEERS if peer in earlier} | result["ms"]
        results[name] = result
        files.save(args.json, record)
        print(f"{name:28}{_describe(result)}", flush=True)
    print(_summary({every[name]: result for name, result in results.items() if not _failure(result)}))
    return int(any(map(_failure, results.values())))


def _failure(result: Facts) -> str | None:
    errors = result.get("errors", {})
    wrong = [name for name in (EMMY, BACKEND) if name in errors and not errors[name] <= 2 * errors[EAGER]]
    if wrong:
        return f"{wrong[0]} is {errors[wrong[0]]:.2e} from an FP32 run, and {EAGER} {errors[EAGER]:.2e}"
    return result.get("failure") or result.get("failures", {}).get(BACKEND)


def _speedup(result: Facts, name: str) -> float | None:
    peers = [result["ms"][peer] for peer in PEERS if peer in result["ms"]]
    return min(peers) / result["ms"][name] if peers and name in result["ms"] else None


def _describe(result: Facts) -> str:
    if failure := _failure(result):
        return f"failed. {failure}"
    cells = []
    for name, milliseconds in result["ms"].items():
        speedup = None if name in PEERS else _speedup(result, name)
        cells.append(f"{name} {milliseconds:.2f}" + (f" ({speedup:.2f}×)" if speedup else ""))
    cells += [f"{name} failed ({why})" for name, why in result["failures"].items()]
    if "copy rate" in result:
        rate = 1000 * result["weights"] / result["ms"][EMMY]
        cells.append(f"weights at {rate / 1e12:.2f} TB/s, {rate / result['copy rate']:.0%} of a copy's rate")
    peaks, errors = result["bytes"], result["errors"]
    return (
        f"ms: {', '.join(cells)}; {result['share']:.1%} in Emmy's kernels; "
        f"{peaks[EMMY] / peaks[EAGER]:.3f}× the memory and {errors[EMMY] / errors[EAGER]:.2f}× the error of {EAGER}"
    )


def _summary(results: dict[Case, Facts]) -> str:
    groups = {
        "Prefill at 512 and 2048, and the encoders": lambda case: case.task == "encoder" or case.size in MAIN_PROMPTS,
        "Every prompt and encoder": lambda case: case.task in ("prefill", "encoder"),
        "A token through generate": lambda case: case.task == "generate",
    }
    lines = [""]
    for title, belongs in groups.items():
        for name in (EMMY, BACKEND):
            speedups = {case.name: _speedup(result, name) for case, result in results.items() if belongs(case)}
            if known := {case: speedup for case, speedup in speedups.items() if speedup}:
                mean, worst, case, count = summarize(known)
                lines.append(
                    f"{title}, {name}: geometric mean {mean:.2f}× over {count} cases, worst {worst:.2f}× ({case})"
                )
    return "\n".join(lines)
