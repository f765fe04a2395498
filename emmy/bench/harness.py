"""What the speed benchmarks share: check, then time, then report, one case after another."""

import argparse
import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import emmy
from emmy import testing
from emmy.bench.report import Report, Row
from emmy.bench.worker import Lost, Worker, describe
from emmy.errors import EmmyError

TORCH_DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}
# Two units in the last place of a 16-bit result. In f32 the rounding of each of the K additions dominates.
TOLERANCES = {"f16": 2e-3, "bf16": 1.6e-2, "f32": 3e-5}
UNPROMOTED_TOLERANCE = 3e-2  # accumulate="fp16"
MOST_LOST_CASES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, after each case")
    parser.add_argument("--timeout", type=float, default=90, metavar="SECONDS", help="for one case (default 90)")


def run_cases(
    benchmark: str,
    cases: Mapping[str, Callable[[], Row]],
    contenders: Sequence[str],
    args: argparse.Namespace,
    settings: dict[str, Any],
    environment: Mapping[str, str] | None = None,
) -> Report:
    """Measures each case in a worker process, and prints and saves its row at once."""
    with contextlib.closing(Worker(args.timeout, environment)) as worker:
        report = Report(benchmark, _start(worker), settings, contenders, list(cases))
        _save(report, args.json)
        print(report.header(), flush=True)
        lost = 0
        for name, measure in cases.items():
            try:
                row = worker.call(measure)
            except (Lost, EmmyError) as error:
                row, lost = Row(name, failures={"The case": str(error)}), lost + 1
            report.rows.append(row)
            _save(report, args.json)
            print(report.row(row), flush=True)
            if lost == MOST_LOST_CASES:
                print(f"Stopped, after {lost} cases that each cost a process.")
                break
    return report


def exit_status(report: Report) -> int:
    return int(any(row.failures for row in report.rows))


def check_and_time(
    case: str,
    contenders: Mapping[str, Callable[[Any], Any]],
    inputs: Sequence[Any],
    check: Callable[[str, Callable[[Any], Any]], float],
    calls: int = 8,
) -> Row:
    """Races the contenders that pass `check`, which returns an error against FP64 or raises."""
    row = Row(case)
    for name, contender in contenders.items():
        try:
            row.errors[name] = check(name, contender)
        except Exception as error:
            row.failures[name] = describe(error)
            _raise_if_context_is_lost(name, error)
    row.microseconds = testing.race({name: contenders[name] for name in row.errors}, inputs, calls=calls)
    return row


def checked_error(call: Callable[[], Any], out: Any, exact: Any, tolerance: float) -> float:
    """The relative error of what `call` returns. `out` starts as NaN, so that an unwritten element cannot pass."""
    out.fill_(math.nan)
    return testing.assert_close(call(), exact, tolerance).relative


def normal(*shape: int, dtype: str = "f16", seed: int = 0) -> Any:
    """N(0, 1) on the GPU. Zeros would hide wrong indexing, and draw less power than real data."""
    torch = testing.torch_on_gpu()
    generator = torch.Generator("cuda").manual_seed(seed)
    return torch.randn(shape, dtype=getattr(torch, TORCH_DTYPES[dtype]), device="cuda", generator=generator)


def exact_product(a: Any, b: Any) -> Any:
    """a @ b in FP64, in slices, since the head's weights would take 8 GB."""
    wide = a.double()
    return testing.torch_on_gpu().cat([wide @ part.double() for part in b.split(16384, dim=1)], dim=1)


def machine() -> dict[str, Any]:
    torch = testing.torch_on_gpu()
    if (device := emmy.current_options().device) != "cuda":
        raise EmmyError(f"the benchmarks run on a GPU, but Emmy's device is {device!r}. See `emmy info`.")
    facts = {"card": torch.cuda.get_device_name(), "PyTorch": str(torch.__version__), "CUDA": torch.version.cuda}
    with contextlib.suppress(metadata.PackageNotFoundError):
        facts["Triton"] = metadata.version("triton")
    return facts


def _start(worker: Worker) -> dict[str, Any]:
    try:
        return worker.call(machine, patience=5)  # a first import of PyTorch reads gigabytes
    except Lost as error:
        raise EmmyError(f"the benchmark could not start: {error}") from None


def _raise_if_context_is_lost(contender: str, cause: Exception) -> None:
    try:
        testing.torch_on_gpu().cuda.synchronize()
    except RuntimeError:
        raise RuntimeError(f"{contender} broke the GPU context. {describe(cause)}") from cause


def _save(report: Report, path: Path | None) -> None:
    if path is not None:
        try:
            path.write_text(report.to_json())
        except OSError as error:
            raise EmmyError(f"--json: cannot write {path}: {error.strerror}.") from None
