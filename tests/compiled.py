"""Runs a function through the back end, and holds its results to PyTorch's."""

import torch
from torch.utils import _pytree as pytree

from emmy.torch.backend import compile_graph
from emmy.torch.options import Request


def compiled(function, **how):
    """The function compiled, and the list that its programs join as they are made."""
    programs = []
    torch._dynamo.reset()

    def backend(graph, examples):
        return compile_graph(graph, examples, Request(""), lambda program: programs.append(program) or program)

    return torch.compile(function, backend=backend, **how), programs


def fallbacks_of(programs):
    return {name: reason for program in programs for name, reason in program.fallbacks.items()}


def mapped(function, tree):
    return pytree.tree_map_only(torch.Tensor, function, tree)


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def in_f64(tree):
    return mapped(lambda x: x.double() if x.is_floating_point() else x.clone(), tree)


def assert_as_good(ours, stock, exact):
    """Integers are equal. A float result is at most twice as far from FP64's as PyTorch's own, plus one rounding."""
    sizes = [x.nan_to_num(0, 0, 0).abs().mean() for x in pytree.tree_leaves(exact) if is_float(x) and x.numel()]
    typical = sorted(map(float, sizes))[(len(sizes) - 1) // 2] if sizes else 0  # a sum may cancel to far less
    for number, results in enumerate(zip(*map(pytree.tree_leaves, (ours, stock, exact)), strict=True)):
        if not isinstance(results[1], torch.Tensor):
            assert results[0] == results[1]
            continue
        mine, theirs, wanted = (x.detach().cpu() for x in results)
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype), f"result {number}"
        if not theirs.is_floating_point():
            assert torch.equal(mine, theirs) or torch.equal(mine, wanted), f"result {number}: {mine}, not {theirs}"
            continue
        limits, rounded = torch.finfo(theirs.dtype), wanted.to(theirs.dtype)
        is_finite = mine.isfinite() & theirs.isfinite() & rounded.isfinite()
        agrees = [(mine == other) | (mine.isnan() & other.isnan()) for other in (theirs, rounded)]
        is_right = is_finite | agrees[0] | agrees[1] | (mine.isfinite() & (theirs.isfinite() | rounded.isfinite()))
        assert is_right.all(), f"result {number}: {mine}, not {theirs}"
        error, stock_error = ((x.double() - wanted)[is_finite].norm() for x in (mine, theirs))
        rounding = limits.eps * max(wanted[is_finite].double().norm(), typical) + limits.tiny
        assert error <= 2 * stock_error + rounding, (
            f"result {number}: off by {error:.3g}, and PyTorch by {stock_error:.3g}"
        )
