"""Time the examples beside the best that PyTorch offers."""

import argparse

from emmy.bench.examples.cases import CASES
from emmy.bench.harness import examples, runner

add_arguments = examples.add_arguments


def run(args: argparse.Namespace) -> int:
    return runner.run(define, args)


def define(args: argparse.Namespace) -> runner.Benchmark:
    return examples.benchmark("examples", CASES, args)
