"""Time FP8, INT8 and int4 products on Gemma 4 12B's layers, and the quantised model beside the f16 one."""

import argparse
import functools
import json
from typing import Any

from emmy.bench.harness import files, runner
from emmy.bench.harness.report import Report, summarize
from emmy.bench.harness.turns import Job, in_turn, require_transformers
from emmy.bench.harness.workloads import PROJECTIONS, gemm_set
from emmy.bench.low_precision.products import EMMY, FAMILIES, PEER
from emmy.errors import EmmyError

LAYERS = [layer for layer in PROJECTIONS if layer != "head"]
MODEL_TOKENS = {"model int4 decode": 2048, "model fp8 prefill": 2048, "model int4 memory": 8192}
_PATTERN = 6  # Gemma's layers repeat after so many
_MODEL_PATIENCE = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", nargs="+", choices=LAYERS, metavar="LAYER", help=f"of {', '.join(LAYERS)}")
    parser.add_argument("--tokens", nargs="+", type=int, metavar="M", help="for the products, in place of their own")
    parser.add_argument("--depth", type=int, default=48, metavar="N", help="the model's layers (default %(default)s)")
    runner.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.depth < 1 or args.depth % _PATTERN:
        raise EmmyError(f"--depth must be a multiple of {_PATTERN}, to end on a global layer, not {args.depth}.")
    chosen = runner.select([*define(args).cases, *MODEL_TOKENS], args.only)
    models, products = ([name for name in chosen if (name in MODEL_TOKENS) is wanted] for wanted in (True, False))
    if models:
        require_transformers()
    status = runner.run(define, argparse.Namespace(**vars(args) | {"only": products})) if products else 0
    record = json.loads(args.json.read_text()) if args.json and products else {"benchmark": "low-precision"}
    record["model"] = results = {}
    files.save(args.json, record)
    for name in models:  # one at a time, since each fills much of the card
        jobs = {name: Job((args.depth, MODEL_TOKENS[name]))}
        for facts, _, result in in_turn("emmy.bench.low_precision.runs", jobs, _MODEL_PATIENCE * args.timeout):
            results[name] = facts | result
        files.save(args.json, record)
        print(_describe(name, results[name]), flush=True)
    return status or int(any("failure" in result for result in results.values()))


def define(args: argparse.Namespace) -> runner.Benchmark:
    if args.tokens and min(args.tokens) < 1:
        raise EmmyError(f"--tokens must be 1 or more, not {min(args.tokens)}.")
    cases = {
        f"{name} {case}": functools.partial(family.set_up, case)
        for name, family in FAMILIES.items()
        for case in gemm_set(args.layers or family.layers or LAYERS, args.tokens or family.tokens)
    }
    return runner.Benchmark("low-precision", cases, [PEER, EMMY], [PEER], footer=_footer)


def _footer(report: Report) -> str:
    lines = [""]
    for name, family in FAMILIES.items():
        speedups = {row.case: report.speedup(row, EMMY) for row in report.rows if row.case.startswith(f"{name} ")}
        if known := {case: speedup for case, speedup in speedups.items() if speedup}:
            mean, worst, case, count = summarize(known)
            lines.append(
                f"{name} against {family.peer}: geometric mean {mean:.2f}× over {count} cases, "
                f"worst {worst:.2f}× ({case.removeprefix(name).strip()})"
            )
    return "\n".join(lines)


def _describe(name: str, result: dict[str, Any]) -> str:
    if "failure" in result:
        return f"{name} failed. {result['failure']}"
    title = f"{name}, {result['layers']} layers and {result['tokens']} tokens on {result['card']}"
    if "bytes" in result:
        return f"{title}: a peak of {result['bytes'] / 1e9:.2f} GB, with {result['reserved bytes'] / 1e9:.2f} reserved"
    ours, plain = result["ms"]["quantised"], result["ms"]["f16"]
    return f"{title}: {ours:.2f} ms, and {plain:.2f} in f16 ({plain / ours:.2f}×)"
