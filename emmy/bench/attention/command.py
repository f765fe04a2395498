"""Time attention beside each of PyTorch's back ends, and compare their errors."""

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from emmy import testing
from emmy.bench.attention.contenders import (
    CASES,
    MODEL_CASES,
    PEERS,
    Case,
    by_blocks,
    by_library,
    by_pages,
    by_segments,
    by_textbook,
    exact_gradients,
    exact_rows,
    refuses,
    training_by_library,
    training_by_peer,
)
from emmy.bench.harness import runner
from emmy.bench.harness.measure import Contender, Reference, Setup
from emmy.bench.harness.report import Report, summarize
from emmy.bench.harness.runner import BEST
from emmy.bench.harness.tensors import TOLERANCES, normal

EMMY = "Emmy"
CHECKED_ROWS = 64  # of each head
LONG_CASE = 4096  # queries; from here a call takes milliseconds, and two make a steady time


class Variant(NamedTuple):
    """A further column of Emmy's."""

    runs: Callable[[Case], bool]
    contender: Callable[..., Contender]


def _plain(case: Case) -> bool:
    return case.causal and not (case.window or case.document or case.is_training or case.model)


def _long(case: Case, *dims: int) -> bool:
    return _plain(case) and case.keys > 512 and case.dim in dims


def _packed(case: Case) -> bool:
    return case.document is not None and not case.is_training


def _trains(case: Case, *dims: int) -> bool:
    return case.is_training and case.document is None and case.dim in dims


VARIANTS = {
    "textbook": Variant(lambda case: _long(case, 128), by_textbook),
    "sm_120": Variant(lambda case: _long(case, 128, 256), functools.partial(by_library, options={"target": "sm_120"})),
    "blocks": Variant(_packed, by_blocks),
    "segments": Variant(_packed, by_segments),
    "pages": Variant(lambda case: case.queries == 1, by_pages),
    "hybrid": Variant(lambda case: True, functools.partial(by_library, options={"accumulate": "hybrid"})),
}


class Comparison(NamedTuple):
    title: str
    covers: Callable[[Case], bool]
    peer: str = BEST
    contender: str = EMMY


COMPARISONS = [
    Comparison("Long causal, dims 64 to 256", lambda case: _long(case, 64, 128, 256), "cuDNN"),
    Comparison("Long causal, dims 64 to 256", lambda case: _long(case, 64, 128, 256), "Flash"),
    Comparison("Window", lambda case: case.window is not None),
    Comparison("Dim 512 prefill", lambda case: case.dim == 512 and _plain(case)),
    Comparison("Dim 512 decode, batch 1", lambda case: case.dim == 512 and not case.causal and case.batch == 1),
    Comparison("Dim 512 decode, batch 16", lambda case: case.dim == 512 and not case.causal and case.batch > 1),
    Comparison("Dim 256 decode, and 512 tokens", lambda case: case.dim == 256 and case.queries <= 512),
    Comparison("Packed, from the mask", VARIANTS["blocks"].runs, "Flex"),
    Comparison("Packed, from its blocks", VARIANTS["blocks"].runs, "Flex", "blocks"),
    Comparison("The textbook kernel", VARIANTS["textbook"].runs, "Flash", "textbook"),
    Comparison("The sm_120 schedule", VARIANTS["sm_120"].runs, "Flash", "sm_120"),
    Comparison("Packed, from its segments", _packed, "Flex", "segments"),
    Comparison("Decode from pages of 16", VARIANTS["pages"].runs, EMMY, "pages"),
    Comparison("Backward, dims 64 to 256", lambda case: _trains(case, 64, 128, 256), "cuDNN"),
    Comparison("Backward, dim 512", lambda case: _trains(case, 512)),
    Comparison("Training, packed", lambda case: case.is_training and case.document is not None, "Flex"),
    Comparison("Models' shapes", lambda case: case.model is not None),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--set", choices=("main", "models"), default="main", help="or the shapes of real models")
    parser.add_argument("--dtype", choices=("f16", "bf16"), default="f16")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["Flash", "cuDNN", "Efficient"])
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=["textbook", "sm_120"])
    runner.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return runner.run(define, args)


def define(args: argparse.Namespace) -> runner.Benchmark:
    listed = MODEL_CASES if args.set == "models" else CASES
    cases = {str(case): functools.partial(set_up, case, args.dtype, args.peers, args.variants) for case in listed}
    columns = [BEST, *args.peers, EMMY, *args.variants]
    return runner.Benchmark("attention", cases, columns, args.peers, {"dtype": args.dtype}, _footer)


def set_up(case: Case, dtype: str, peers: Sequence[str], variants: Sequence[str]) -> Setup:
    copies = _cold_operands(case, dtype)
    timer = functools.partial(testing.race, calls=2 if case.queries >= LONG_CASE else 8)
    if case.is_training:
        return _set_up_training(case, dtype, peers, copies)._replace(timer=timer)
    out = copies[0][0].clone()
    rows = _checked_rows(case, out.device)
    reference = Reference(exact_rows(case, copies[0], rows), TOLERANCES[dtype], np.s_[:, :, rows])
    contenders = {name: peer for name in peers if not refuses(peer := PEERS[name](case, copies))}
    contenders[EMMY] = by_library(case, copies, out, {})
    contenders |= {name: VARIANTS[name].contender(case, copies, out) for name in variants if VARIANTS[name].runs(case)}
    return Setup(contenders, range(len(copies)), reference, out, timer=timer)


def _set_up_training(case: Case, dtype: str, peers: Sequence[str], copies: Sequence[Any]) -> Setup:
    """A gradient is rounded twice as often as the result, and gets twice its tolerance."""
    grad, copies = copies[0][2].flip(2, 3), copies[:1] if case.is_backward_alone else copies
    reference = Reference(exact_gradients(case, copies[0], grad), 2 * TOLERANCES[dtype], np.s_[:1, :1])
    contenders = {name: peer for name in peers if not refuses(peer := training_by_peer(name, case, copies, grad))}
    return Setup(contenders | {EMMY: training_by_library(case, copies, grad)}, range(len(copies)), reference)


def _cold_operands(case: Case, dtype: str) -> list[list[Any]]:
    """Copies of q, k and v, each three in one allocation, so that they count together towards filling L2."""
    shapes = [(case.batch, case.heads, case.queries, case.dim), *[(case.batch, case.kv_heads, case.keys, case.dim)] * 2]
    sizes = [math.prod(shape) for shape in shapes]
    copies = testing.cold_copies(normal(sum(sizes), dtype=dtype))
    return [[part.view(shape) for part, shape in zip(copy.split(sizes), shapes, strict=True)] for copy in copies]


def _checked_rows(case: Case, device: Any) -> Any:
    """The first query, the last, and a sample of the others."""
    sample = np.random.default_rng(0).permutation(case.queries)[:CHECKED_ROWS]
    return testing.torch_on_gpu().as_tensor(np.union1d(sample, [0, case.queries - 1]), device=device)


def _footer(report: Report) -> str:
    return f"\n{errors_table(report)}\n\n{summary(report)}"


def errors_table(report: Report) -> str:
    names, width = report.contenders[1:], max(map(len, report.cases))
    lines = [
        "Errors against FP64, and Emmy's as a multiple of the smallest of PyTorch's.\n",
        " " * width + "".join(name.rjust(16) for name in names),
    ]
    for row in report.rows:
        least = min((error for name, error in row.errors.items() if name in PEERS), default=None)
        cells = {
            name: f"{error:.1e}" + (f" {error / least:4.2f}×" if least and name not in PEERS else "")
            for name, error in row.errors.items()
        }
        lines.append(row.case.ljust(width) + "".join(cells.get(name, "-").rjust(16) for name in names))
    return "\n".join(lines)


def summary(report: Report) -> str:
    lines = [f"{'Speed-up':32}{'over':8}{'geometric mean':>14}{'worst':>9}{'cases':>9}"]
    for title, covers, peer, contender in COMPARISONS:
        covered = [str(case) for case in (*CASES, *MODEL_CASES) if covers(case)]
        times = {row.case: row.microseconds for row in report.rows if row.case in covered}
        if speedups := {case: row[peer] / row[contender] for case, row in times.items() if {peer, contender} <= {*row}}:
            mean, worst, _, count = summarize(speedups)
            lines.append(f"{title:32}{peer:8}{mean:13.2f}×{worst:8.2f}×{f'{count} of {len(covered)}':>9}")
    return "\n".join(lines)
