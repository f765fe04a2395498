"""Finds the trace for a call, making it only where the signature is new or the function's world has changed."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from emmy.lang.host.guard import Guard
from emmy.lang.trace import ArraySpec, Spec, trace
from emmy.runtime.jit.arguments import Argument, Parameters, facts_of
from emmy.runtime.jit.choice import Choice, open_constants
from emmy.runtime.jit.devices import Options
from emmy.runtime.jit.options import Block
from emmy.runtime.jit.pass_keys import passes_key
from emmy.runtime.jit.programs import Trace
from emmy.runtime.jit.signature import specs_of
from emmy.runtime.memo import Memo

if TYPE_CHECKING:
    from emmy.runtime.jit.choosing import Memory

Axes = tuple[tuple[int, int], ...]  # an argument's index, and one of its axes


def _signature(world: Hashable, options: Options, specs: Sequence[Spec]) -> Hashable:
    return world, options, passes_key(), *[spec.type if isinstance(spec, ArraySpec) else spec for spec in specs]


class Traces:
    """Those of one kernel."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        # Only a trace tells which lengths are static, so a signature first leads to the sets of axes seen so far.
        self._static_axes: Memo[Hashable, frozenset[Axes]] = Memo(512)
        self._traces: Memo[Hashable, Trace] = Memo(512)
        self._searches: Memo[Hashable, Memory] = Memo(256)

    def choose(
        self,
        guard: Guard,
        arguments: Sequence[Argument],
        constants: dict[str, Any],
        options: Options,
        requests: Mapping[str, Any],
        count: int = 1,
    ) -> list[Choice]:
        """The best few values for what the call leaves open."""
        from emmy.runtime.jit.choosing import Memory, Search

        def traced(sizes: dict[str, int], more: dict[str, Any]) -> Trace:
            return self.find(guard, arguments, constants | sizes, replace(options, **more), {**requests, **more})[0]

        specs, facts = specs_of(arguments), facts_of(arguments)
        signature = _signature((guard.key, guard.constants_key(constants)), options, specs)
        known = self._searches.get(signature)
        axes = {axis for it in list(known.traces.values()) for axis in it.static_axes} if known else ()
        key = signature, *[facts[index][axis] for index, axis in sorted(axes)]
        memory = self._searches.get(key) or Memory()
        if (ranking := memory.rankings.get((*facts, count))) is None:
            search = Search(open_constants(self._parameters.function, constants), requests, traced, arguments, memory)
            ranking = memory.rankings.remember((*facts, count), search.best(count))
            axes = {axis for it in list(memory.traces.values()) for axis in it.static_axes}
            self._searches.remember((signature, *[facts[index][axis] for index, axis in sorted(axes)]), memory)
            self._searches.remember(signature, memory)
        return ranking

    def find(
        self,
        guard: Guard,
        arguments: Sequence[Argument],
        constants: dict[str, Any],
        options: Options,
        requests: Mapping[str, Any],
    ) -> tuple[Trace, bool]:
        """The trace, and whether it serves for as long as the guard holds."""
        specs = specs_of(arguments)
        shapes = [getattr(spec, "lengths", ()) for spec in specs if spec is not None]
        world = guard.key, guard.constants_key(constants)
        signature = _signature(world, options, specs)

        def with_lengths(axes: Axes) -> Hashable:
            return signature, axes, *[shapes[index][axis] for index, axis in axes]

        known_axes = self._static_axes.get(signature, frozenset())
        for axes in known_axes:
            if known := self._traces.get(with_lengths(axes)):
                return known, True

        function = self._parameters.function
        self._parameters.match(arguments, constants)
        with Block(requests):  # so that emmy.target() in the body sees the kernel's own defaults
            made = Trace(trace(function, specs, constants), options.settings)
        # A body that changes what it reads, as a counter does, would do something else the next time.
        now = guard if guard.holds() else Guard(function)
        if None in world or (now.key, now.constants_key(constants)) != world:
            return made, False
        self._static_axes.remember(signature, known_axes | {made.static_axes})
        return self._traces.remember(with_lengths(made.static_axes), made), True
