"""A backward pass as kernels, and the memory that they need for one set of lengths."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from emmy.ir.core import Value
from emmy.ir.layout import power_of_two_above
from emmy.ir.ops import Dot, For, Reduce
from emmy.ir.program import Program
from emmy.ir.types import DType, f32
from emmy.lang import Array
from emmy.lang.gradients.kernels import Part, backward_kernels
from emmy.lang.gradients.memory import Need
from emmy.lang.gradients.plan import Plan, Route
from emmy.lang.gradients.sizes import Sizes
from emmy.lang.tile import operand
from emmy.lang.tracer import current
from emmy.runtime.arrays.dispatch import empty, view
from emmy.runtime.arrays.views import View
from emmy.runtime.jit.arguments import facts_of
from emmy.runtime.jit.calls import Call
from emmy.runtime.jit.choice import auto
from emmy.runtime.jit.compiled import CompiledKernel
from emmy.runtime.jit.gradients import layers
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
_MOST_PARTIAL_SUMS = 1 << 26  # elements, of one load's shares
_LINE_BYTES = 128
LARGEST_SIDE = 128  # of a square of saved sums, beside which an SM still has room to work on them


class Job(NamedTuple):
    """The arrays of one backward pass. Cotangents and results go by their parameters' positions."""

    values: Sequence[Any]
    seeds: Mapping[int, View]
    results: Mapping[int, View]


def inherited(forward: Kernel) -> dict[str, Any]:
    return {name: value for name, value in forward.defaults.items() if name in _INHERITED}


class Derived(Kernel):
    """One whose program is written already, so that it reads no Python."""

    def __init__(self, part: Part, defaults: dict[str, Any]) -> None:
        def fixed(*arguments: Any) -> None:
            _replay(part.program, arguments)

        def resized(*arguments: Any, ROWS: int = auto, COLUMNS: int = auto, DEPTH: int = auto) -> None:
            assert part.resized is not None
            _replay(part.resized((ROWS, COLUMNS, DEPTH)), arguments)

        function = resized if part.resized else fixed
        function.__name__ = part.program.name
        super().__init__(function, defaults)
        self.part, self._watched = part, layers.clear

    def _compiled(self, call: Call, constants: dict[str, Any]) -> CompiledKernel:
        compiled, pairs = super()._compiled(call, constants), zip(self.part.needs, call.arguments, strict=True)
        size = sum(it.size * it.dtype.bytes for need, it in pairs if need.kind == "tape")
        compiled._remarks += [*self.part.remarks, f"It uses {size:,} bytes of workspace for values that it keeps."]
        return compiled


def _replay(program: Program, arguments: Sequence[Any]) -> None:
    values = [it._value if isinstance(it, Array) else operand(it) for it in arguments]
    mapping: dict[Any, Any] = dict(zip(program.parameters, values, strict=True))
    for value, own in mapping.items():
        own.name = value.name
    current().region.ops += [op.clone(mapping) for op in program.body.ops]


def _warps_for(part: Part) -> dict[str, int]:
    """A loop of reductions mostly waits at barriers. Blocks of fewer warps leave room for others to run meanwhile."""
    program = part.program
    if program.ops(Dot):
        return {}
    if any(math.prod(need.shape) > LARGEST_SIDE**2 for need in part.needs):  # only so few have the registers for it
        return {"warps": _WARPS_FOR_EACH_SM}
    if not any(loop.holds(Reduce) for loop in program.ops(For)):
        return {}
    largest = max(value.type.size for op in program.body.walk() for value in op.results if value.is_register_tile)
    return {"warps": power_of_two_above(-(-largest // _FOR_EACH_WARP))} if largest <= 4 * _FOR_EACH_WARP else {}


def backward_for(
    call: Call,
    inputs: Collection[int],
    seeds: Mapping[int, DType],
    defaults: dict[str, Any],
    saving: dict[str, Any] | None = None,
) -> Backward:
    """`saving` has the options of a forward kernel that saves."""
    variant, options = call.trace.variant, [it if it is None else frozenset(it.items()) for it in (defaults, saving)]
    key = variant, frozenset(inputs), frozenset(seeds.items()), *options
    return _derived.get(key) or _derived.remember(key, Backward(variant, inputs, seeds, defaults, saving))


class Backward:
    def __init__(
        self,
        variant: Variant,
        inputs: Collection[int],
        seeds: Mapping[int, DType],
        defaults: dict[str, Any],
        saving: dict[str, Any] | None,
    ) -> None:
        from emmy.passes import Context, simplify

        program = variant.traced.clone()
        simplify(program, Context(variant.settings))  # which merges equal loads
        self.parameters = parameters = program.parameters
        outputs = {parameters[position]: dtype for position, dtype in seeds.items()}
        self.plan = plan = Plan(program, [parameters[position] for position in inputs], outputs)
        needs = {it: Need("cotangent", it, f32 if it in plan.overwritten else dtype) for it, dtype in outputs.items()}
        parts = backward_kernels(plan, needs, saves=saving is not None)
        self.forward = Derived(parts.pop(0), saving) if saving is not None and parts else None
        self.kernels = [Derived(part, defaults | _warps_for(part)) for part in parts]
        self.clear, self.copy, self.sum_layers, self.sum_many_layers = (
            kernel(it, **defaults) for it in (layers.clear, layers.copy, layers.sum_layers, layers.sum_many_layers)
        )
        self._workspaces: Memo[Hashable, Workspace] = Memo(256)

    def workspace(self, call: Call) -> Workspace:
        facts, sms = facts_of(call.arguments), call.options.target.sms
        key = *facts, sms
        return self._workspaces.get(key) or self._workspaces.remember(key, Workspace(self, facts, sms))


class Workspace:
    """The shapes of the tapes and of the partial sums, and the scalars that go with them."""

    def __init__(self, backward: Backward, facts: Sequence[Any], sms: int) -> None:
        self.backward, plan = backward, backward.plan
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
        self.tapes = {it: sizes.shape_of(it) for it in needs if it.kind == "tape"}
        self.saved = [it for it in backward.forward.part.needs if it.kind == "tape"] if backward.forward else []
        self.saved_bytes = sum(math.prod(self.tapes[it]) * it.dtype.bytes for it in self.saved)
        self.layers: dict[Value, int] = {}
        for load, route in plan.routes.items():
            if not plan.is_direct(load.array):
                first = self.scalars["layer", load] = self.layers.get(load.array, 0)
                self.layers[load.array] = first + (shares if route is Route.SHARES else 1)
        self.filled = {load.array for load in plan.routes if plan.is_direct(load.array) and sizes.is_filled(load.array)}

    def save(self, values: Sequence[Any], like: View) -> list[Any]:
        """Runs the forward kernel, and gives its tapes."""
        forward, tapes = self.backward.forward, [empty(self.tapes[it], it.dtype, like=like) for it in self.saved]
        assert forward is not None
        held = self._held(values, tapes)
        forward(*(held[need.kind, need.of] for need in forward.part.needs))
        return tapes

    def launches(self, job: Job, saved: Sequence[Any] = ()) -> Iterator[tuple[Kernel, Sequence[Any]]]:
        """In order, with their arguments."""
        backward, (values, seeds, results) = self.backward, job
        parameters, held = backward.parameters, self._held(values, saved)
        for tape in (it for it in self.tapes if it not in self.saved):
            held["tape", tape.of] = _tape(tape, self.tapes[tape], like=next(iter(results.values())))
        for position, seed in seeds.items():
            if parameters[position] in backward.plan.overwritten:  # the backward pass uses it up
                yield backward.copy, (seed[None], (seed := view(empty(seed.shape, f32, like=seed)))[None])
            held["cotangent", parameters[position]] = seed
        for position, result in results.items():
            count = self.layers.get(array := parameters[position])
            held["gradient", array] = view(empty((count, *result.shape), f32, like=result)) if count else result
            if count or array not in self.filled:
                yield backward.clear, [flat(held["gradient", array])]
        for derived in backward.kernels:
            yield derived, [held[need.kind, need.of] for need in derived.part.needs]
        for position, result in results.items():
            if count := self.layers.get(parameters[position]):
                partial_sums = held["gradient", parameters[position]].reshape(count, result.size)
                summing = backward.sum_layers if count < layers.MANY_LAYERS else backward.sum_many_layers
                yield summing, (partial_sums, flat(result))

    def _held(self, values: Sequence[Any], saved: Sequence[Any]) -> dict[tuple[str, Hashable], Any]:
        arguments = {("argument", it): value for it, value in zip(self.backward.parameters, values, strict=True)}
        return self.scalars | arguments | {("tape", it.of): tape for it, tape in zip(self.saved, saved, strict=True)}


def _tape(need: Need, shape: tuple[int, ...], like: View) -> Any:
    """One with `sides` has each row start on a cache line, for TMA."""
    if not need.sides:
        return empty(shape, need.dtype, like=like)
    pitch = shape[-1] + -shape[-1] % need.dtype.count_in(_LINE_BYTES)
    return view(empty((*shape[:-1], pitch), need.dtype, like=like))[..., : shape[-1]]


def flat(array: View) -> View:
    line = array.reshape(array.size)
    assert line is not None
    return line


_derived: Memo[Hashable, Backward] = Memo(128)
