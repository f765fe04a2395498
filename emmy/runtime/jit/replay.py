"""Launch replay: runs a host function once for each layout of its arguments, and then only repeats its launches.

Choosing tiles and checking arguments takes the host longer than a short prompt's kernels take the GPU. A CUDA graph
would be tied to addresses; a recording is not, so all the layers of a model share one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from emmy.ir.types import u8
from emmy.runtime.arrays.dispatch import view
from emmy.runtime.arrays.overlap import alias_groups
from emmy.runtime.arrays.views import Library, View
from emmy.runtime.cuda.launching import Plan, Ready
from emmy.runtime.jit.arguments import Scalar
from emmy.runtime.jit.devices import RECORDER
from emmy.runtime.jit.options import Block, requested, situation
from emmy.runtime.jit.signature import MAX_ALIGNMENT
from emmy.runtime.jit.warm import DESCRIBERS, SCALAR_FACTS
from emmy.runtime.memo import Memo

CAPTURING = "capturing"  # in the scope while launches are captured, which keeps them out of the kernels' warm caches
_SCRATCH_ALIGNMENT = 512


class Captured(NamedTuple):
    plan: Plan
    arguments: Sequence[View | Scalar]


captured: ContextVar[list[Captured]] = ContextVar("emmy.captured")


class Replayed:
    """The function takes arrays and numbers by position. It returns None, an array that it made, or a tuple of those.

    All that it does with memory must be `emmy.empty`, and launches of kernels on `emmy.view`s of its arguments and of
    those arrays. Work done by PyTorch, or a kernel's changed global, would be missed.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._recordings: Memo[Any, _Recording] = Memo(256)

    def __call__(self, *given: Any) -> Any:
        try:
            described = [DESCRIBERS[type(value)](value) for value in given]
        except (KeyError, RuntimeError):  # an array with no quick description, or none yet
            return self._function(*given)
        key = situation(), *[entry[1:] if len(entry) > SCALAR_FACTS else entry for entry in described]
        if (recording := self._recordings.get(key)) is None:
            return self._record(key, given, [at for at, entry in enumerate(described) if len(entry) > SCALAR_FACTS])
        results = recording.replay(given, [described[position][0] for position in recording.positions])
        if results is None:
            return self._function(*given)
        return tuple(results) if recording.returns_tuple else results[0] if results else None

    def _record(self, key: Any, given: Sequence[Any], positions: list[int]) -> Any:
        arrays = [view(given[position]) for position in positions]
        is_repeatable = len({id(array.base) for array in arrays}) == len(arrays) and RECORDER not in requested({})
        if not (is_repeatable and arrays) or any(array.ordinal is None for array in arrays):
            return self._function(*given)
        launches: list[Captured] = []
        token = captured.set(launches)
        try:
            with Block({CAPTURING: True}):
                result = self._function(*given)
        finally:
            captured.reset(token)
        self._recordings.remember(key, _Recording(positions, arrays, launches, result))
        return result


class _Recording:
    """It holds no array. An address is an offset from a source: an argument, a result, or last the scratch memory."""

    def __init__(self, positions: list[int], arrays: list[View], launches: list[Captured], result: Any) -> None:
        self.positions, self.returns_tuple = positions, isinstance(result, tuple)
        self._library: Library = arrays[0].library.lasting
        self._device, self._bounds = arrays[0].device, [array.bounds() for array in arrays]
        results = [view(one) for one in (result if self.returns_tuple else [result]) if one is not None]
        self._results = [(one.shape, one.dtype) for one in results]
        origins = {id(one.base): (source, one.address) for source, one in enumerate([*arrays, *results])}
        places, self._scratch_bytes = _plan_scratch(launches, origins)
        origins |= {identity: (len(arrays) + len(results), origin) for identity, origin in places.items()}

        def source_of(argument: View | Scalar) -> tuple[int | None, Any]:
            if isinstance(argument, Scalar):
                return None, argument.value
            source, origin = origins[id(argument.base)]
            return source, argument.address - origin

        self._steps = [(plan, [*map(source_of, arguments)]) for plan, arguments in launches]
        written = {values[index][0] for plan, values in self._steps for index in plan.conditions.written}
        self._written = [source for source in range(len(arrays)) if source in written]
        self._placement = self._placement_at([array.address for array in arrays])
        self._ready: Memo[tuple[int, ...], list[Ready]] = Memo(512)

    def _placement_at(self, addresses: Sequence[int]) -> Any:
        """What the kernels' signatures took from the addresses."""
        pairs = enumerate(zip(addresses, self._bounds, strict=True))
        spans = [(at + low, at + high, source) for source, (at, (low, high)) in pairs]
        return [address % MAX_ALIGNMENT for address in addresses], self._written and alias_groups(spans, self._written)

    def replay(self, given: Sequence[Any], addresses: list[int]) -> list[Any] | None:
        """None, with nothing done, where the arrays are aligned or overlap otherwise than the recorded ones."""
        library, device = self._library, self._device
        made = [library.empty(shape, dtype, device) for shape, dtype in (*self._results, ((self._scratch_bytes,), u8))]
        sources = (*addresses, *map(library.address, made))
        if (launches := self._ready.get(sources)) is None:
            if self._placement_at(addresses) != self._placement:
                return None
            launches = []
            for plan, values in self._steps:  # the GPU starts while the later ones are prepared
                launches.append(plan.prepare([n if source is None else sources[source] + n for source, n in values]))
                launches[-1].launch()
            self._ready.remember(sources, launches)
        else:
            for launch in launches:
                launch.launch()
        for source in self._written:
            library.mark_written(given[self.positions[source]])
        return made[:-1]


def _plan_scratch(launches: list[Captured], others: dict[int, Any]) -> tuple[dict[int, int], int]:
    """For each temporary, the address that the scratch memory would have had; and that memory's size.

    Temporaries share bytes where their lives do not meet.
    """
    lives: dict[int, tuple[View, int, int]] = {}
    for step, (plan, arguments) in enumerate(launches):
        for index, argument in enumerate(arguments):
            if isinstance(argument, View) and (identity := id(argument.base)) not in others:
                is_known = identity in lives or index in plan.conditions.written or not argument.size
                assert is_known, "a replayed function may read only its arguments"
                temporary, first, _ = lives.get(identity) or (view(argument.base), step, step)
                lives[identity] = temporary, first, step
    placed: list[tuple[int, int, int]] = []  # each one's bytes, and its last step
    origins = {}
    for identity, (temporary, first, last) in lives.items():
        size, offset = -(-temporary.bounds()[1] // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT, 0
        for start, end, _ in sorted(other for other in placed if other[2] >= first):
            offset = max(offset, end) if start < offset + size else offset
        placed.append((offset, offset + size, last))
        origins[identity] = temporary.address - offset
    return origins, max((end for _, end, _ in placed), default=0)
