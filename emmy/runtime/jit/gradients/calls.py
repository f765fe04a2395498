"""`emmy.vjp`, and a forward call that saves part of its work for the backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from emmy.errors import EmmyError, entry_point
from emmy.ir.core import Value
from emmy.ir.ops import For, Print, Write
from emmy.ir.program import Program
from emmy.ir.types import bf16, f16, f32
from emmy.runtime.arrays.dispatch import empty, view
from emmy.runtime.arrays.views import View
from emmy.runtime.jit.arguments import common_device, facts_of
from emmy.runtime.jit.calls import Call
from emmy.runtime.jit.gradients import layers
from emmy.runtime.jit.gradients.backward import (
    LARGEST_SIDE,
    Backward,
    Derived,
    Job,
    Workspace,
    backward_for,
    flat,
    inherited,
)
from emmy.runtime.jit.kernel import Kernel, kernel
from emmy.runtime.jit.options import requested
from emmy.runtime.memo import Memo

_EQUAL_SIZES = 128, 64
_MOST_SAVED = 2.0  # times the bytes of the call's inputs


@entry_point
def vjp(
    forward: Kernel, /, *given: Any, cotangents: Mapping[str, Any], wrt: str | Sequence[str], **constants: Any
) -> Any:
    """The gradients of a call of `forward` by the parameters that `wrt` names, as new arrays. It changes no array.

    `cotangents` has the gradient of each output that has one, by its parameter's name. Of the outputs themselves only
    the shapes and dtypes count. A single name for `wrt` gives its array bare.
    """
    if not isinstance(forward, Kernel):
        raise EmmyError(f"{forward!r} is not a kernel. Decorate it with @emmy.kernel.")
    call, values = forward._prepared(given, constants)
    names = [wrt] if isinstance(wrt, str) else list(wrt)
    if not isinstance(cotangents, Mapping):
        raise EmmyError("`cotangents` must be a dict from outputs' names to arrays, as in {'out': grad}.")
    inputs = tuple(_position(call, name, "wrt", is_written=False) for name in names)
    seeds = {
        _position(call, name, "cotangents", is_written=True): view(it, f"the cotangent of `{name}`")
        for name, it in cotangents.items()
        if it is not None
    }
    for position, seed in seeds.items():
        if seed.shape != call.arguments[position].shape or not seed.dtype.is_float:
            raise EmmyError(
                f"the cotangent of `{call.names[position]}` is {seed.dtype} of shape {seed.shape}. It must hold "
                f"floats, in the output's shape, {call.arguments[position].shape}."
            )
    common_device([*(it for it in call.arguments if isinstance(it, View)), *seeds.values()])
    results = {position: empty(call.arguments[position].shape, like=call.arguments[position]) for position in inputs}
    job = Job(values, seeds, {position: view(it) for position, it in results.items()})
    if call.has_work and call.trace.program.grid:

        def backward(call: Call) -> Backward:
            return backward_for(call, inputs, {at: seed.dtype for at, seed in seeds.items()}, inherited(forward))

        if _chooses_tiles(call, backward(call)):
            call = _with_best_tiles(call, job, backward, lambda tiles: forward._prepared(given, constants | tiles)[0])
        for launched, arguments in backward(call).workspace(call).launches(job):
            launched(*arguments)
    else:
        for result in job.results.values():
            kernel(layers.clear, **inherited(forward))(flat(result))
    return results[inputs[0]] if isinstance(wrt, str) else tuple(results[position] for position in inputs)


class Resumption(NamedTuple):
    """The backward pass of a call that has saved its tapes. It holds no array."""

    workspace: Workspace
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def gradients(self, given: Sequence[Any], cotangents: Sequence[Any], tapes: Sequence[Any]) -> list[Any]:
        values = [value for value in given if value is not None]
        results = {at: empty(values[at].shape, like=values[at]) for at in self.inputs}
        seeds = dict(zip(self.outputs, map(view, cotangents), strict=True))
        job = Job(values, seeds, {at: view(it) for at, it in results.items()})
        for launched, arguments in self.workspace.launches(job, tapes):
            launched(*arguments)
        return list(results.values())


def run_and_save(
    forward: Kernel, given: tuple[Any, ...], constants: dict[str, Any], wrt: Sequence[str], outputs: Sequence[str]
) -> tuple[Resumption, list[Any]] | None:
    """Runs the call so that its backward pass need not run its loops again, and gives the tapes for that.

    None where they would be over twice the size of the inputs, or no such kernel can be had. The plain call and `vjp`
    then do the work, or say why they cannot.
    """
    if type(forward) is not Kernel or requested(forward.defaults).get("tune"):
        return None
    try:
        call, values = forward._prepared(given, constants)
        if not (call.has_work and (sums := _saved_results(call.trace.program))):
            return None
        if call.choice and any(value.type.size > LARGEST_SIDE**2 for value in sums):  # the backward pass would spill
            smaller = {name: LARGEST_SIDE for name, size in call.choice.constants.items() if size >= LARGEST_SIDE}
            call, values = forward._prepared(given, constants | smaller)
        inputs = tuple(_position(call, name, "wrt", is_written=False) for name in wrt)
        seeds = {(at := _position(call, name, "cotangents", True)): call.arguments[at].dtype for name in outputs}
        own = forward.defaults | (call.choice.options if call.choice else {})
        backward = backward_for(call, inputs, seeds, inherited(forward), saving=own)
        read = [it for at, it in enumerate(call.arguments) if isinstance(it, View) and at not in call.trace.written]
        workspace, room = backward.workspace(call), _MOST_SAVED * sum(it.size * it.dtype.bytes for it in read)
        if _chooses_tiles(call, backward) or not 0 < workspace.saved_bytes <= room:
            return None
        return Resumption(workspace, inputs, tuple(seeds)), workspace.save(values, like=read[0])
    except EmmyError:
        return None


def _saved_results(program: Program) -> list[Value]:
    """Those of the grid's loops. An effect outside the grid rules saving out, as the plan may move it inside."""
    if not (grid := program.grid) or any(op.holds(Write, Print) for op in program.body.ops if op is not grid):
        return []
    return [value for loop in grid.body.own(For) for value in loop.results]


def _chooses_tiles(call: Call, backward: Backward) -> bool:
    """An exchange of loops makes a step's depth a side of the sum, so the forward call's own sizes seldom suit it."""
    is_open = call.choice and call.choice.constants and not call.options.batch_invariant
    return bool(is_open) and any(exchange.loop not in backward.plan.sums for exchange in backward.plan.exchanges)


def _with_best_tiles(
    call: Call, job: Job, backward: Callable[[Call], Backward], prepare: Callable[[dict[str, int]], Call]
) -> Call:
    def microseconds(tiles: dict[str, int]) -> float:
        try:
            other = prepare(tiles)
            launches = backward(other).workspace(other).launches(job)
            return sum(it.choose(*arguments).microseconds for it, arguments in launches if isinstance(it, Derived))
        except EmmyError:
            return math.inf

    assert call.choice is not None
    own, key = call.choice.constants, (backward(call), *facts_of(call.arguments))
    candidates = [own, *(dict.fromkeys(own, size) for size in _EQUAL_SIZES)]
    return prepare(_best_tiles.get(key) or _best_tiles.remember(key, min(candidates, key=microseconds)))


def _position(call: Call, name: str, role: str, is_written: bool) -> int:
    arrays = [own for own, it in zip(call.names, call.arguments, strict=True) if isinstance(it, View)]
    if name not in arrays:
        raise EmmyError(f"`{role}` names {name!r}, which is no array of this call. Its arrays are {', '.join(arrays)}.")
    position = call.names.index(name)
    if (dtype := call.arguments[position].dtype) not in (f16, bf16, f32):
        raise EmmyError(f"`{role}` names `{name}`, which holds {dtype}. Only f16, bf16 and f32 have gradients.")
    if is_written and position not in call.trace.written:
        raise EmmyError(f"`cotangents` names `{name}`, which the kernel does not write. Inputs go in `wrt`.")
    if not is_written and position in call.trace.written:
        raise EmmyError(f"`wrt` names `{name}`, which the kernel writes. Store the result in an array of its own.")
    return position


_best_tiles: Memo[Hashable, dict[str, int]] = Memo(1024)
