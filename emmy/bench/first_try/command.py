"""Time kernels as a newcomer first writes them, beside the best that PyTorch offers."""

import argparse

from emmy.bench.first_try.cases import CASES, layers
from emmy.bench.harness import examples, runner
from emmy.bench.harness.report import Report, summarize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="draws each M of the layers (default %(default)s)")
    examples.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return runner.run(define, args)


def define(args: argparse.Namespace) -> runner.Benchmark:
    benchmark = examples.benchmark("first-try", [*CASES, *layers(args.seed)], args)
    return benchmark._replace(settings={**benchmark.settings, "seed": args.seed}, footer=_footer)


def _footer(report: Report) -> str:
    speedups = {row.case: report.speedup(row, examples.EMMY) for row in report.rows if row.case.startswith("layer")}
    lines = [examples.sweep_table(report)]
    if known := {case: speedup for case, speedup in speedups.items() if speedup}:
        mean, worst, case, count = summarize(known)
        lines.append(f"Layers: geometric mean {mean:.2f}× over {count} cases, worst {worst:.2f}× ({case})")
    return "\n".join(lines)
