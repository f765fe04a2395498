"""Holds the gradients of random kernels to PyTorch's autograd: `python -m fuzz.gradients FIRST STOP DEVICE`."""

import contextlib
import inspect
import math
import random
import re
import sys
from collections import Counter
from unittest import mock

import numpy as np
import torch
from fuzz.autograd import Run, Unjudged
from fuzz.kernels import write_kernel
from fuzz.memory import Array, Buffer
from fuzz.reference_tiles import FLOATS, convert

import emmy
from emmy.ir.ops import Dot
from emmy.runtime.jit.gradients import calls
from emmy.selftest.arrays import read

_ROUNDING = {"f32": 2.0**-15, "f16": 2.0**-8, "bf16": 2.0**-5}  # some units in the last place, for a whole pass
_REFUSALS = "overwritten in place|old values|has no gradient|has no bound|only the data bound|bits have none"
_TOO_LARGE = "bytes of shared memory|too large for the card|passes the limit"
_KEPT_OPTIONS = ("target", "transport")  # the reference sums products as FP32 does


def _real_valued(array, seed):
    buffer = Buffer(array, seed)
    if array.dtype in FLOATS:
        values = np.random.default_rng(seed).uniform(*array.values, array.shape)
        buffer._elements(buffer.initial)[...] = convert(values, array.dtype)
    return buffer


def judge(case, device):
    """The verdict: "passed", or why there is none. It raises AssertionError for a wrong gradient."""
    function, options = case.function(), {key: it for key, it in case.options.items() if key in _KEPT_OPTIONS}
    names = list(inspect.signature(function).parameters)
    given = [case.arguments[it] if isinstance(it := case.arguments[name], str) else it for name in names]
    if any(isinstance(it, str) for it in case.arguments.values()):
        return "shares an array"
    buffers = {n: _real_valued(it, n) for n, it in enumerate(given) if isinstance(it, Array)}
    kernel = emmy.kernel(function)
    with emmy.options(device=device, **options), contextlib.ExitStack() as stack:
        values = [stack.enter_context(buffers[n].on(device)) if n in buffers else it for n, it in enumerate(given)]
        try:
            trace = kernel._prepared(tuple(values), {})[0].trace
            floats = [n for n in buffers if given[n].dtype in FLOATS]
            inputs, outputs = ([n for n in floats if (n in trace.written) is wanted] for wanted in (False, True))
            if not inputs or not outputs:
                return "nothing to differentiate"
            seeds = {n: _real_valued(Array(given[n].dtype, given[n].shape, values=(-1, 1)), 99 + n) for n in outputs}
            cotangents = {names[n]: stack.enter_context(it.on(device)) for n, it in seeds.items()}
            found = emmy.vjp(kernel, *values, cotangents=cotangents, wrt=(wrt := [names[n] for n in inputs]))
            with mock.patch.object(calls, "_MOST_SAVED", math.inf):
                saved = calls.run_and_save(kernel, tuple(values), {}, wrt, list(cotangents))
            if saved:
                found += (*saved[0].gradients(values, list(cotangents.values()), saved[1]),)
        except emmy.EmmyError as error:
            if kind := re.search(f"{_REFUSALS}|{_TOO_LARGE}", error.message):
                return f"refused: {kind[0]}"
            raise
        found = [read(emmy.view(it)).astype(np.float64) for it in found]

    parameters = trace.program.parameters
    try:
        run = Run(
            trace.program,
            [buffers[n]._elements(buffers[n].initial) if n in buffers else it for n, it in enumerate(given)],
        )
    except Unjudged:
        return "no one answer"
    total = sum((run.tensor(parameters[n]) * torch.tensor(it._elements(it.initial))).sum() for n, it in seeds.items())
    exact = torch.autograd.grad(total, [run.leaves[parameters[n]] for n in inputs], materialize_grads=True)
    if not (all(it.isfinite().all() for it in (total, *exact)) and run.largest_gradient < 2**14):
        return "not finite"
    dtypes = {value.dtype.name for op in trace.program.body.walk() for value in op.results} & {*FLOATS}
    dtypes |= {"bf16" for dot in trace.program.ops(Dot) if dot.x.dtype.format}
    passes = 2 if saved else 1  # recomputed, and then resumed
    for n, result, wanted in zip(inputs * passes, found, [it.numpy() for it in exact] * passes, strict=True):
        scale = max(run.largest_gradient, abs(wanted).max(initial=0))
        error = abs(result - wanted).max(initial=0)
        limit = scale * max(_ROUNDING[dtype] for dtype in {*dtypes, given[n].dtype})
        assert error <= limit, f"the gradient of `{names[n]}` is off by {error}, where its size is {scale}"
    return "passed" if any(it.any() for it in exact) else "all zero"


def campaign(seeds, device, most=None):
    """The verdicts' counts, and the seeds that failed. It stops once `most` have passed."""
    verdicts, failed = Counter(), {}
    for seed in seeds:
        try:
            verdicts[judge(write_kernel(random.Random(seed)), device)] += 1
        except Exception as error:
            failed[seed] = repr(error)[:300]
        if verdicts["passed"] == most:
            break
    return verdicts, failed


if __name__ == "__main__":
    counts, failures = campaign(range(int(sys.argv[1]), int(sys.argv[2])), sys.argv[3])
    print(*(f"{seed}: {error}" for seed, error in failures.items()), dict(counts), sep="\n")
    sys.exit(bool(failures))
