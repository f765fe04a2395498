"""A table of functions, each beside a peer in PyTorch, and beside that peer under torch.compile."""

import argparse
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import emmy
from emmy import testing
from emmy.bench.harness import runner
from emmy.bench.harness.measure import Contender, Reference, Setup, Timer
from emmy.bench.harness.report import Report
from emmy.bench.harness.tensors import TOLERANCES, normal

PEER, COMPILED, EMMY = "Peer", "Compiled", "Emmy"
COLUMNS = runner.BEST, PEER, COMPILED, EMMY
OPTIONS = ("warps", "stages", "cluster", "split")


class Example(NamedTuple):
    inputs: Sequence[tuple[Any, ...]]  # used in turn, where one set would stay in L2
    ours: Callable[..., Any]
    peer: Callable[..., Any]
    exact: Any  # a tensor, or a tuple with one for each result
    tolerance: float = TOLERANCES["bf16"]
    compilable: bool = False  # the peer is made of operators that torch.compile could fuse or replace
    checked: Any = ...  # the part of each result that `exact` covers
    peer_gives: Any = None  # where the peer only sets the pace, and works out something else
    timer: Timer | None = None


class Case(NamedTuple):
    name: str
    build: Callable[..., Example]
    sizes: tuple[Any, ...]
    sweep: Sequence[dict[str, Any]] = ()  # the example's keywords, and options


def normals(*shapes: tuple[int, ...], dtype: str = "bf16") -> tuple[Any, ...]:
    return tuple(normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes))


def beside(array: Any, values: np.ndarray) -> Any:
    return testing.torch_on_gpu().as_tensor(values, device=array.device)


def fusable(inputs: tuple[Any, ...], example: Callable[..., Any], peer: Callable[..., Any]) -> Example:
    exact = peer(*(x.double() if x.is_floating_point() else x for x in inputs))
    return Example([inputs], example, peer, exact, compilable=True)


def each(**values: Sequence[Any]) -> list[dict[str, Any]]:
    return [dict(zip(values, choice, strict=True)) for choice in itertools.product(*values.values())]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes long to start")
    parser.add_argument("--sweep", action="store_true", help="also try other tiles, in the cases that list some")
    runner.add_arguments(parser)


def benchmark(name: str, listed: Sequence[Case], args: argparse.Namespace) -> runner.Benchmark:
    cases = {case.name: functools.partial(set_up, case, not args.no_compile, args.sweep) for case in listed}
    settings = {"torch.compile": "left out" if args.no_compile else "included"}
    return runner.Benchmark(name, cases, COLUMNS, [PEER, COMPILED], settings, sweep_table if args.sweep else None)


def set_up(case: Case, with_compiled: bool, with_sweep: bool) -> Setup:
    example = case.build(*case.sizes)
    contenders: dict[str, Contender] = {PEER: lambda inputs: example.peer(*inputs)}
    if with_compiled and example.compilable:
        torch = testing.torch_on_gpu()
        torch.compiler.reset()  # cases share their functions, and PyTorch compiles one only so many times
        compiled = torch.compile(example.peer, dynamic=False)
        contenders[COMPILED] = lambda inputs: compiled(*inputs)
    contenders[EMMY] = _configured(example.ours, {})
    for choice in case.sweep if with_sweep else ():
        contenders[" ".join(f"{key}={value}" for key, value in choice.items())] = _configured(example.ours, choice)
    reference = Reference(example.exact, example.tolerance, example.checked)
    overrides = {} if example.peer_gives is None else {PEER: reference._replace(exact=example.peer_gives)}
    timer = example.timer or functools.partial(testing.race, calls=4)
    return Setup(contenders, example.inputs, reference, overrides=overrides, timer=timer)


def _configured(example: Callable[..., Any], choice: dict[str, Any]) -> Contender:
    options = {key: value for key, value in choice.items() if key in OPTIONS}
    keywords = {key: value for key, value in choice.items() if key not in OPTIONS}

    def call(inputs: Any) -> Any:
        return example(*inputs, **keywords)

    return emmy.options(**options)(call) if options else call


def sweep_table(report: Report) -> str:
    lines = []
    for row in report.rows:
        if tried := [name for name in row.microseconds if name not in COLUMNS]:
            lines.append(f"\n{row.case}")
            for name in sorted({*tried, EMMY} & set(row.microseconds), key=row.microseconds.__getitem__):
                lines.append(f"{row.microseconds[name]:10.1f} {report.speedup(row, name) or math.nan:5.2f}×  {name}")
    return "\n".join(lines)
