"""The `emmy` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import emmy
from emmy.bench import attention, demo, error, examples, gemm, gemma, kernels
from emmy.errors import EmmyError
from emmy.evaluation import command as evaluation
from emmy.runtime import cache, driver


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII terminal must not cost the results of a long run
        sys.stdout.reconfigure(errors="replace")
    args = _parser().parse_args(argv)
    try:
        return args.run(args) or 0
    except EmmyError as failure:
        print(f"emmy: {failure}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="emmy", description="A Python language and compiler for GPU tile kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="Print the card, driver, target and cache.").set_defaults(run=_info)
    _add(commands, "demo", demo)
    _add(commands, "eval", evaluation)
    benchmarks = commands.add_parser("bench", help="Measure speed or accuracy.")
    benchmark = benchmarks.add_subparsers(required=True, metavar="BENCHMARK")
    _add(benchmark, "gemm", gemm)
    _add(benchmark, "attention", attention)
    _add(benchmark, "gemma", gemma)
    _add(benchmark, "kernels", kernels)
    _add(benchmark, "examples", examples)
    _add(benchmark, "error", error)
    return parser


def _add(commands: Any, name: str, module: ModuleType) -> None:
    summary = (module.__doc__ or "").partition("\n")[0]
    parser = commands.add_parser(name, help=summary, description=summary)
    module.add_arguments(parser)
    parser.set_defaults(run=module.run)


def _info(_: argparse.Namespace) -> None:
    cards, options = driver.cards(), emmy.current_options()
    target = options.target
    facts = {
        "card": "; ".join(card.name for card in cards) or f"none: {driver.why_no_card()}",
        "driver": "CUDA {}.{}".format(*driver.version()) if cards else "none",
        "device": options.device,
        "target": f"{target.name}: {target.card}, {target.sms} SMs, {target.shared_bytes} bytes of shared memory",
        "cache": _describe_cache(),
    }
    for name, fact in facts.items():
        print(f"{name:8}{fact}")


def _describe_cache() -> str:
    try:
        folder = cache.location()
    except RuntimeError:
        return "none: there is no home folder, and EMMY_CACHE_DIR is not set"
    sizes = [status.st_size for _, status in cache.entries(folder)]
    return f"{folder}: {len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB"
