"""The `emmy` command."""

import argparse
import importlib
import io
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import emmy
from emmy.errors import EmmyError
from emmy.runtime.cuda import driver
from emmy.runtime.jit import cache
from emmy.runtime.tuning import winners

# Each command's module, which has `add_arguments(parser)` and `run(args)`, and its line of help.
COMMANDS = {
    "selftest": (
        "emmy.selftest.command",
        "Check each kind of instruction and pipeline on this GPU against the CPU, and print a report.",
    ),
    "demo": ("emmy.bench.demo", "Run a Gemma 4 12B projection in each accumulation mode, for its error and speed."),
    "generate": ("emmy.generation", "Stream a model's answer to a prompt, and print its speed and peak memory."),
    "serve": ("emmy.serving", "Run `transformers serve`, with every model that it loads accelerated."),
    "eval": (
        "emmy.evaluation.command",
        "Measure a causal model's perplexity and last-word accuracy, under stock PyTorch and under each accumulation.",
    ),
}
BENCHMARKS = {
    "gemm": ("emmy.bench.gemm", "Time models' projections beside cuBLAS and a tuned Triton matmul."),
    "attention": ("emmy.bench.attention.command", "Time attention beside each of PyTorch's back ends."),
    "gemma": ("emmy.bench.gemma.command", "Time Gemma 4 12B beside eager PyTorch and torch.compile."),
    "models": ("emmy.bench.models.command", "Time seven whole models beside eager PyTorch and torch.compile."),
    "training": ("emmy.bench.training.command", "Time a training step of Llama 3.2 1B beside torch.compile."),
    "serving": ("emmy.bench.serving.command", "Time generate_batch on Llama 8B beside the stock model."),
    "kernels": ("emmy.bench.kernels", "Time hand-written kernels, other layouts, launch overhead and a cold compile."),
    "examples": ("emmy.bench.examples.command", "Time the examples beside the best that PyTorch offers."),
    "first-try": ("emmy.bench.first_try.command", "Time kernels as a newcomer first writes them, beside PyTorch."),
    "low-precision": ("emmy.bench.low_precision.command", "Time FP8, INT8 and int4 products, and a quantised model."),
    "gradients": ("emmy.bench.gradients.command", "Time derived backward passes beside torch.compile's."),
    "error": ("emmy.bench.error", "Measure each accumulation mode's error against FP64 as K grows."),
    "soak": ("emmy.bench.soak.command", "Check for memory leaks, and for results that differ from run to run."),
    "compile": ("emmy.bench.compile_time", "Measure how compile time and memory grow with a kernel's size."),
}


class _LazyParser(argparse.ArgumentParser):
    """Imports a command's module only once the command line has named that command."""

    module: str | None = None

    def parse_known_args(self, *args: Any, **keywords: Any) -> Any:
        if self.module:
            command = importlib.import_module(self.module)
            command.add_arguments(self)
            self.set_defaults(run=command.run)
        return super().parse_known_args(*args, **keywords)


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
    parser = _LazyParser(prog="emmy", description="A Python language and compiler for GPU tile kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="Print the card, driver, target and cache.").set_defaults(run=_info)
    caches = commands.add_parser("cache", help="List or clear the compiled kernels and the tunings.")
    caches.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    caches.add_argument("--kernels", action="store_true", help="The compiled kernels; `clear` takes these by default.")
    caches.add_argument("--tunings", action="store_true", help="Autotuning's winners, which `clear` otherwise keeps.")
    caches.set_defaults(run=_cache)
    _add(commands, COMMANDS)
    benchmarks = commands.add_parser("bench", help="Measure speed or accuracy.")
    _add(benchmarks.add_subparsers(required=True, metavar="BENCHMARK"), BENCHMARKS)
    return parser


def _add(commands: Any, table: dict[str, tuple[str, str]]) -> None:
    for name, (module, summary) in table.items():
        commands.add_parser(name, help=summary, description=summary).module = module


def _info(_: argparse.Namespace) -> None:
    cards = driver.cards()
    facts = {
        "emmy": emmy.__version__,
        "card": "; ".join(card.name for card in cards) or f"none: {driver.why_no_card()}",
        "driver": "CUDA {}.{}".format(*driver.version()) if cards else "none",
        "cache": _describe_cache(),
    }
    for name, fact in facts.items():  # first, since they explain why the rest may fail
        print(f"{name:8}{fact}")
    options, target = emmy.current_options(), emmy.target()
    print(f"device  {options.device}")
    print(f"target  {target.name}: {target.card}, {target.sms} SMs, {target.shared_bytes} bytes of shared memory")


def _describe_cache() -> str:
    try:
        folder = _cache_folder()
    except EmmyError as failure:
        return f"none: {failure}"
    sizes = [status.st_size for path, status in cache.entries(folder) if path.suffix == ".kernel"]
    tunings = sum(len(winners.read(path)) for path in winners.files(folder))
    return f"{folder}: {len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB, {tunings} tunings"


def _cache_folder() -> Path:
    try:
        return cache.location()
    except RuntimeError:
        raise EmmyError("there is no home folder, and EMMY_CACHE_DIR is not set") from None


def _cache(args: argparse.Namespace) -> None:
    folder, is_filtered = _cache_folder(), args.kernels or args.tunings
    wants_tunings = args.tunings or (args.action == "list" and not is_filtered)
    kernels = cache.entries(folder) if args.kernels or not is_filtered else []
    tunings = winners.files(folder) if wants_tunings else []
    if args.action == "clear":
        for path in [*(path for path, _ in kernels), *tunings]:
            try:
                path.unlink(missing_ok=True)
            except OSError as problem:
                raise EmmyError(f"{path} cannot be removed: {problem.strerror}.") from None
    else:
        for path, status in kernels:
            if path.suffix == ".kernel":
                used = time.strftime("%Y-%m-%d %H:%M", time.localtime(status.st_mtime))
                print(f"kernel  {used}  {status.st_size / 1e3:6.0f} kB  {_describe_kernel(cache.read(path))}")
        for path in tunings:
            for body in winners.read(path).values():
                print(f"tuning  {path.name.partition('.')[0]}  {winners.summary(body)}")
    print(_describe_cache())


def _describe_kernel(entry: dict[str, Any] | None) -> str:
    target = entry and re.search(r"^\.target (\w+)", entry["ptx"], re.MULTILINE)
    return f"{entry['launch']['entry'].removeprefix('emmy_')} for {target[1]}" if entry and target else "unreadable"
