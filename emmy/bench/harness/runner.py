"""Runs a table of cases: the flags that all timed benchmarks take, the worker process, and the printing."""

import argparse
import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from emmy.bench.harness import files
from emmy.bench.harness.measure import Setup, machine, measure
from emmy.bench.harness.report import Report, Row
from emmy.bench.harness.worker import Lost, Worker
from emmy.errors import EmmyError

BEST = "Best"  # as a column: the fastest peer in each case
MOST_LOST_CASES = 3


def has_words(name: str, words: str) -> bool:
    return set(words.split()) <= set(name.split())


class Benchmark(NamedTuple):
    name: str
    cases: Mapping[str, Callable[[], Setup]]
    columns: Sequence[str]  # speed-ups are over the first
    peers: Collection[str]  # the contenders that Emmy is compared with
    settings: Mapping[str, Any] = {}
    footer: Callable[[Report], str] | None = Report.footer
    matches: Callable[[str, str], bool] = has_words  # a case's name and an item of --only


# From a command's flags to its table. The worker calls it again, so a case need not be picklable.
Definition = Callable[[argparse.Namespace], Benchmark]


def add_arguments(parser: argparse.ArgumentParser, timeout: float = 90, only: Sequence[str] | None = None) -> None:
    metavar = None if only else "WORDS"
    parser.add_argument("--only", nargs="+", choices=only, metavar=metavar, help="the cases named by any of these")
    parser.add_argument("--baseline", type=Path, metavar="FILE", help="take the peers' times from an earlier --json")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, after each case")
    parser.add_argument(
        "--timeout", type=float, default=timeout, metavar="SECONDS", help="for one case (default %(default)s)"
    )


def select(
    names: Collection[str], only: Sequence[str] | None, matches: Callable[[str, str], bool] = has_words
) -> list[str]:
    if unmatched := [item for item in only or () if not any(matches(name, item) for name in names)]:
        raise EmmyError(f"--only matches none of the cases with {unmatched[0]!r}: {'; '.join(names)}.")
    return [name for name in names if not only or any(matches(name, item) for item in only)]


def run(define: Definition, args: argparse.Namespace, environment: Mapping[str, str] | None = None) -> int:
    """Measures each case in a worker process, and prints and saves its row at once. Returns the exit status."""
    benchmark = define(args)
    cases = select(benchmark.cases, args.only, benchmark.matches)
    baseline = files.load(args.baseline, benchmark.name, ("machine", "settings", "rows")) if args.baseline else None
    with contextlib.closing(Worker(args.timeout, environment)) as worker:
        report = Report(benchmark.name, _start(worker), dict(benchmark.settings), benchmark.columns, cases)
        earlier = {}
        if baseline:
            must_match = {"card": report.machine["card"], **benchmark.settings}
            files.accept_baseline(args.baseline, baseline["machine"] | baseline["settings"], must_match)
            report.settings["baseline"] = str(args.baseline)
            earlier = {row["case"]: row["microseconds"] for row in baseline["rows"]}
        files.save(args.json, report.record())
        print(report.header(), flush=True)
        lost = 0
        for case in cases:
            try:
                row = worker.call(_measure, define, args, case)
            except (Lost, EmmyError) as error:
                row, lost = Row(case, failures={"The case": str(error)}), lost + 1
            _add_peers(row, benchmark, earlier.get(case, {}))
            report.rows.append(row)
            files.save(args.json, report.record())
            print(report.row(row), flush=True)
            if lost == MOST_LOST_CASES:
                print(f"Stopped after {lost} cases that crashed or timed out.")
                break
    if benchmark.footer:
        print(benchmark.footer(report))
    return int(any(row.failures for row in report.rows))


def _start(worker: Worker) -> dict[str, Any]:
    try:
        return worker.call(machine, patience=5)  # a first import of PyTorch reads gigabytes
    except Lost as error:
        raise EmmyError(f"the benchmark could not start: {error}") from None


def _measure(define: Definition, args: argparse.Namespace, case: str) -> Row:
    benchmark = define(args)
    return measure(case, benchmark.cases[case](), skipped=benchmark.peers if args.baseline else ())


def _add_peers(row: Row, benchmark: Benchmark, earlier: Mapping[str, float]) -> None:
    """Adds their times from a baseline, and the best of their times."""
    row.microseconds |= {peer: earlier[peer] for peer in benchmark.peers if peer in earlier}
    times = [row.microseconds[peer] for peer in benchmark.peers if peer in row.microseconds]
    if times and BEST in benchmark.columns:
        row.microseconds[BEST] = min(times)
