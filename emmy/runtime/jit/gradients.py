"""`emmy.vjp`: derives a kernel's backward kernels, finds them their memory, and launches them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from emmy import lang
from emmy.errors import EmmyError, entry_point
from emmy.ir.core import Value
from emmy.ir.layout import power_of_two_above
from emmy.ir.ops import Dot, For, Reduce
from emmy.ir.types import bf16, f16, f32
from emmy.lang import Array
from emmy.lang.gradients.kernels import Part, backward_kernels
from emmy.lang.gradients.memory import Need
from emmy.lang.gradients.plan import Plan, Route
from emmy.lang.gradients.sizes import Sizes
from emmy.lang.tile import operand
from emmy.lang.tracer import current
from emmy.runtime.arrays.dispatch import empty, view
from emmy.runtime.arrays.views import View
from emmy.runtime.jit.arguments import common_device, facts_of
from emmy.runtime.jit.calls import Call
from emmy.runtime.jit.compiled import CompiledKernel
from emmy.runtime.jit.kernel import Kernel, kernel
from emmy.runtime.jit.programs import Variant
from emmy.runtime.memo import Memo

_INHERITED = (
    "device",
    "target",
    "accumulate",
    "promote_every",
    "f32_products",
    "transport",
    "batch_invariant",
    "cache_dir",
)
_BLOCKS_FOR_EACH_SM, _WARPS_FOR_EACH_SM = 2, 8
_FOR_EACH_WARP = 1024  # elements
_EQUAL_SIZES = 128, 64
_MOST_PARTIAL_SUMS = 1 << 26  # elements, of one load's shares
_RUN, _SUMMED_RUN, _LAYERS_AT_ONCE = 4096, 256, 16
_NARROW_RUN, _MANY_LAYERS = 32, 64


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
    defaults = {name: value for name, value in forward.defaults.items() if name in _INHERITED}
    if call.has_work and call.trace.program.grid:
        job = _Job(values, seeds, {position: view(it) for position, it in results.items()}, defaults)
        may_choose = call.choice and call.choice.constants and not call.options.batch_invariant
        if may_choose and job.backward(call).plan.exchanges:
            call = _with_best_tiles(call, job, lambda tiles: forward._prepared(given, constants | tiles)[0])
        for launched, arguments in job.backward(call).launches(call, job):
            launched(*arguments)
    else:
        for result in results.values():
            kernel(_clear, **defaults)(_flat(view(result)))
    return results[inputs[0]] if isinstance(wrt, str) else tuple(results[position] for position in inputs)


class _Job(NamedTuple):
    """What one call of `vjp` has beside the forward call. Cotangents and results go by their parameters' positions."""

    values: Sequence[Any]
    seeds: Mapping[int, View]
    results: Mapping[int, View]
    defaults: dict[str, Any]

    def key(self, call: Call) -> Hashable:
        dtypes = frozenset((position, seed.dtype) for position, seed in self.seeds.items())
        return call.trace.variant, frozenset(self.results), dtypes, frozenset(self.defaults.items())

    def backward(self, call: Call) -> _Backward:
        key = self.key(call)
        return _derived.get(key) or _derived.remember(key, _Backward(call.trace.variant, self))


def _with_best_tiles(call: Call, job: _Job, prepare: Callable[[dict[str, int]], Call]) -> Call:
    """An exchange of loops makes a step's depth a side of the sum, so the forward call's own sizes seldom suit it."""

    def microseconds(tiles: dict[str, int]) -> float:
        try:
            other = prepare(tiles)
            launches = job.backward(other).launches(other, job)
            return sum(it.choose(*arguments).microseconds for it, arguments in launches if isinstance(it, _Derived))
        except EmmyError:
            return math.inf

    assert call.choice is not None
    own, key = call.choice.constants, (job.key(call), *facts_of(call.arguments))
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


class _Derived(Kernel):
    """One whose program is written already, so that it reads no Python."""

    def __init__(self, part: Part, defaults: dict[str, Any]) -> None:
        def replay(*arguments: Any) -> None:
            values = [it._value if isinstance(it, Array) else operand(it) for it in arguments]
            mapping: dict[Any, Any] = dict(zip(part.program.parameters, values, strict=True))
            for value, own in mapping.items():
                own.name = value.name
            current().region.ops += [op.clone(mapping) for op in part.program.body.ops]

        replay.__name__ = part.program.name
        super().__init__(replay, defaults | _warps_for(part))
        self.part, self._watched = part, _clear

    def _compiled(self, call: Call, constants: dict[str, Any]) -> CompiledKernel:
        compiled, pairs = super()._compiled(call, constants), zip(self.part.needs, call.arguments, strict=True)
        size = sum(it.size * it.dtype.bytes for need, it in pairs if need.kind == "tape")
        compiled._remarks += [*self.part.remarks, f"It uses {size:,} bytes of workspace for values that it keeps."]
        return compiled


def _warps_for(part: Part) -> dict[str, int]:
    """A loop of reductions mostly waits at barriers. Blocks of fewer warps leave room for others to run meanwhile."""
    program = part.program
    if program.ops(Dot) or not any(loop.holds(Reduce) for loop in program.ops(For)):
        return {}
    largest = max(value.type.size for op in program.body.walk() for value in op.results if value.is_register_tile)
    return {"warps": power_of_two_above(-(-largest // _FOR_EACH_WARP))} if largest <= 4 * _FOR_EACH_WARP else {}


class _Backward:
    def __init__(self, variant: Variant, job: _Job) -> None:
        from emmy.passes import Context, simplify

        program = variant.traced.clone()
        simplify(program, Context(variant.settings))  # which merges equal loads
        self.parameters = parameters = program.parameters
        outputs, defaults = {parameters[position]: seed.dtype for position, seed in job.seeds.items()}, job.defaults
        self.plan = plan = Plan(program, [parameters[position] for position in job.results], outputs)
        needs = {it: Need("cotangent", it, f32 if it in plan.overwritten else dtype) for it, dtype in outputs.items()}
        self.kernels = [_Derived(part, defaults) for part in backward_kernels(plan, needs)]
        self.clear, self.copy, self.sum_layers = (kernel(it, **defaults) for it in (_clear, _copy, _sum_layers))
        self.sum_many_layers = kernel(_sum_many_layers, **defaults)
        self.layouts: Memo[Hashable, _Layout] = Memo(256)

    def launches(self, call: Call, job: _Job) -> Iterator[tuple[Kernel, Sequence[Any]]]:
        """In order, with their arguments."""
        facts, parameters, (values, seeds, results, _) = facts_of(call.arguments), self.parameters, job
        key = *facts, call.options.target.sms
        layout = self.layouts.get(key) or self.layouts.remember(key, _Layout(self, facts, call.options.target.sms))
        like = next(it for it in call.arguments if isinstance(it, View))
        held: dict[tuple[str, Hashable], Any] = {
            ("argument", it): value for it, value in zip(parameters, values, strict=True)
        }
        held |= layout.scalars | {
            ("tape", it.of): empty(shape, it.dtype, like=like) for it, shape in layout.tapes.items()
        }
        for position, seed in seeds.items():
            if parameters[position] in self.plan.overwritten:  # the backward pass uses it up
                yield self.copy, (seed[None], (seed := view(empty(seed.shape, f32, like=like)))[None])
            held["cotangent", parameters[position]] = seed
        for position, result in results.items():
            layers = layout.layers.get(array := parameters[position])
            held["gradient", array] = view(empty((layers, *result.shape), f32, like=like)) if layers else result
            if layers or array not in layout.filled:
                yield self.clear, [_flat(held["gradient", array])]
        for derived in self.kernels:
            yield derived, [held[need.kind, need.of] for need in derived.part.needs]
        for position, result in results.items():
            if layers := layout.layers.get(parameters[position]):
                partial_sums = held["gradient", parameters[position]].reshape(layers, result.size)
                summing = self.sum_layers if layers < _MANY_LAYERS else self.sum_many_layers
                yield summing, (partial_sums, _flat(result))


class _Layout:
    """The workspace and the scalars for one set of lengths."""

    def __init__(self, backward: _Backward, facts: Sequence[Any], sms: int) -> None:
        plan = backward.plan
        sizes, needs = Sizes(plan, facts), {need for derived in backward.kernels for need in derived.part.needs}
        steps, shared = (math.prod(map(sizes.steps_along, axes)) for axes in (plan.grid.starts, plan.shared))
        largest = max(
            (math.prod(sizes.given[it.array]) for it, route in plan.routes.items() if route is Route.SHARES), default=1
        )
        warps = backward.kernels[0].defaults.get("warps", _WARPS_FOR_EACH_SM) if backward.kernels else 1
        wanted = -(-max(_BLOCKS_FOR_EACH_SM, _WARPS_FOR_EACH_SM // warps) * sms * shared // steps)
        shares = max(1, min(shared, wanted, _MOST_PARTIAL_SUMS // max(largest, 1)))
        self.scalars: dict[tuple[str, Hashable], Any] = {("shares", None): shares}
        self.scalars |= {("steps", it.of): sizes.most_steps(it.of) for it in needs if isinstance(it.of, For)}
        self.tapes = {
            it: (steps, sizes.most_steps(it.loop) if it.loop else 1, *it.shape) for it in needs if it.kind == "tape"
        }
        self.layers: dict[Value, int] = {}
        for load, route in plan.routes.items():
            if not plan.is_direct(load.array):
                first = self.scalars["layer", load] = self.layers.get(load.array, 0)
                self.layers[load.array] = first + (shares if route is Route.SHARES else 1)
        self.filled = {load.array for load in plan.routes if plan.is_direct(load.array) and sizes.is_filled(load.array)}


def _flat(array: View) -> View:
    flat = array.reshape(array.size)
    assert flat is not None
    return flat


def _clear(out: Array) -> None:
    for run in lang.grid(out.shape[0], tile=_RUN):
        out[run] = 0


def _copy(source: Array, out: Array) -> None:
    for index in lang.grid(out.shape, tile=(*[None] * (out.ndim - 1), _SUMMED_RUN)):
        out[index] = source[index]


def _sum_layers(layers: Array, out: Array, *, RUN: int = _SUMMED_RUN, AT_ONCE: int = _LAYERS_AT_ONCE) -> None:
    """In a fixed order. Reducing each tile of layers would leave that to its layout, and so to the device."""
    for run in lang.grid(out.shape[0], tile=RUN):
        total = lang.zeros(RUN, f32)
        for first in lang.range(0, layers.shape[0], AT_ONCE):
            for layer in [layers[first + number, run] for number in range(AT_ONCE)]:
                total += layer
        out[run] = total


def _sum_many_layers(layers: Array, out: Array) -> None:
    """The same sums, in more blocks that each wait for memory less often."""
    _sum_layers(layers, out, RUN=_NARROW_RUN, AT_ONCE=_MANY_LAYERS)


_derived: Memo[Hashable, _Backward] = Memo(128)
_best_tiles: Memo[Hashable, dict[str, int]] = Memo(1024)
