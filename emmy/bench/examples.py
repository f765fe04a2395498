"""Time the examples beside the best that PyTorch offers."""

import argparse
import functools
import math
from collections.abc import Callable
from typing import Any

import emmy
from emmy import testing
from emmy.bench import harness
from emmy.bench.example_cases import CASES, Case, Setup
from emmy.bench.report import Report, Row
from emmy.errors import EmmyError

BEST, PEER, COMPILED, EMMY = COLUMNS = "Best", "Peer", "Compiled", "Emmy"
OPTIONS = ("warps", "stages", "cluster")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", metavar="WORDS", help="the cases named by any of these, as 'softmax 4096'")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes long to start")
    parser.add_argument("--sweep", action="store_true", help="also try other tiles, in the cases that list some")
    harness.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    wanted = [set(words.split()) for words in args.only or [""]]
    cases = [case for case in CASES if any(words <= set(case.name.split()) for words in wanted)]
    if not cases:
        raise EmmyError(f"--only matches none of the cases: {'; '.join(case.name for case in CASES)}.")
    measurements = {case.name: functools.partial(measure, case, not args.no_compile, args.sweep) for case in cases}
    settings = {"torch.compile": "left out" if args.no_compile else "included"}
    report = harness.run_cases("examples", measurements, COLUMNS, args, settings)
    if args.sweep:
        print(sweep_table(report))
    return harness.exit_status(report)


def measure(case: Case, with_compiled: bool, with_sweep: bool) -> Row:
    setup = case.build(*case.sizes)
    contenders: dict[str, Callable[[Any], Any]] = {PEER: lambda inputs: setup.peer(*inputs)}
    if with_compiled and setup.compilable:
        torch = testing.torch_on_gpu()
        torch.compiler.reset()  # cases share their functions, and PyTorch compiles one only so many times
        compiled = torch.compile(setup.peer, dynamic=False)
        contenders[COMPILED] = lambda inputs: compiled(*inputs)
    contenders[EMMY] = _configured(setup.example, {})
    for choice in case.sweep if with_sweep else ():
        contenders[" ".join(f"{key}={value}" for key, value in choice.items())] = _configured(setup.example, choice)

    row = harness.check_and_time(case.name, contenders, setup.inputs, functools.partial(_check, setup), calls=4)
    if times := [row.microseconds[name] for name in (PEER, COMPILED) if name in row.microseconds]:
        row.microseconds[BEST] = min(times)
    return row


def _configured(example: Callable[..., Any], choice: dict[str, Any]) -> Callable[[Any], Any]:
    options = {key: value for key, value in choice.items() if key in OPTIONS}
    keywords = {key: value for key, value in choice.items() if key not in OPTIONS}

    def call(inputs: Any) -> Any:
        with emmy.options(**options):
            return example(*inputs, **keywords)

    return call


def _check(setup: Setup, name: str, contender: Callable[[Any], Any]) -> float:
    results, errors = contender(setup.inputs[0]), []
    for result, exact in zip(results if isinstance(results, tuple) else [results], setup.exact, strict=True):
        if not result.isfinite().all():
            raise AssertionError("wrong result: some of it is not finite, or was never written")
        errors.append(testing.assert_close(result[setup.checked], exact, setup.tolerance).relative)
        result.fill_(math.nan)  # the next contender may be given this memory
    return max(errors)


def sweep_table(report: Report) -> str:
    lines = []
    for row in report.rows:
        if tried := [name for name in row.microseconds if name not in COLUMNS]:
            lines.append(f"\n{row.case}")
            for name in sorted({*tried, EMMY} & set(row.microseconds), key=row.microseconds.__getitem__):
                lines.append(f"{row.microseconds[name]:10.1f} {report.speedup(row, name) or math.nan:5.2f}×  {name}")
    return "\n".join(lines)
