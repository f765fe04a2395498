"""Time the derived backward passes of plain forward kernels, beside torch.compile's."""

import argparse
import functools
import inspect
from typing import Any

import numpy as np

import emmy
from emmy import testing
from emmy.bench.gradients.cases import CASES, ROW_CASES, Case, Layer
from emmy.bench.harness import runner
from emmy.bench.harness.autograd import backward_of
from emmy.bench.harness.measure import Reference, Setup
from emmy.bench.harness.report import Report, summarize
from emmy.bench.harness.tensors import TOLERANCES, normal

PEER, EMMY, VJP = "Peer", "Emmy", "vjp alone"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-compile", action="store_true", help="leave the peer eager, which starts much sooner")
    runner.add_arguments(parser, timeout=600)


def run(args: argparse.Namespace) -> int:
    return runner.run(define, args)


def define(args: argparse.Namespace) -> runner.Benchmark:
    cases = {case.name: functools.partial(set_up, case, not args.no_compile) for case in CASES}
    settings = {"torch.compile": "left out" if args.no_compile else "included"}
    return runner.Benchmark("gradients", cases, [PEER, EMMY, VJP], [PEER], settings, _footer)


def set_up(case: Case, is_compiled: bool) -> Setup:
    """A gradient is rounded twice as often as the result, and gets twice its tolerance."""
    torch, layer = testing.torch_on_gpu(), case.build(*case.sizes)
    arrays, wrt = layer.inputs.values(), [name for name in layer.inputs if name not in layer.fixed]
    out = layer.function(*arrays)
    grad = normal(*out.shape, seed=len(arrays)).to(out.dtype)
    part: Any = np.s_[-1:] if layer.is_batched else ...
    wide = [x[part].double() if x.is_floating_point() else x[part] for x in arrays]
    fixed = [number for number, name in enumerate(layer.inputs) if name in layer.fixed]
    exact = backward_of(layer.function, wide, grad[part].double(), fixed)(None)

    peer = layer.peer or (torch.compile(layer.function, dynamic=False) if is_compiled else layer.function)
    contenders = {
        PEER: backward_of(peer, [*arrays], grad, fixed),
        EMMY: backward_of(_operator(layer, out), [*arrays], grad, fixed),
        VJP: lambda _: emmy.vjp(layer.kernel, *arrays, out, cotangents={"out": grad}, wrt=wrt),
    }
    timer = functools.partial(testing.race, calls=2)
    return Setup(contenders, [None], Reference(exact, 2 * TOLERANCES["bf16"], part), timer=timer)


def _operator(layer: Layer, out: Any) -> Any:
    from emmy.torch import register

    def outputs(*inputs: Any) -> Any:
        return out.new_empty(out.shape)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in layer.inputs]
    outputs.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return register(f"emmy_bench::{layer.kernel.__name__}", layer.kernel, outputs)


def _footer(report: Report) -> str:
    names = {case.name for case in ROW_CASES}
    known = {row.case: it for row in report.rows if row.case in names and (it := report.speedup(row, EMMY))}
    if not known:
        return ""
    mean, worst, case, count = summarize(known)
    return f"\nKernels of rows: geometric mean {mean:.2f}× over {count} cases, worst {worst:.2f}× ({case})"
