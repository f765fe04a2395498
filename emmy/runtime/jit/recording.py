"""One run of a host function, as allocations and launches that can be repeated at other addresses."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from emmy.ir.types import u8
from emmy.lang.host.guard import Guard
from emmy.runtime.arrays.dispatch import Made, allocations, view
from emmy.runtime.arrays.overlap import alias_groups
from emmy.runtime.arrays.views import View
from emmy.runtime.cuda.launching import Plan, Ready
from emmy.runtime.jit import warm
from emmy.runtime.jit.arguments import Scalar, describe
from emmy.runtime.jit.pass_keys import PassWatch
from emmy.runtime.jit.signature import MAX_ALIGNMENT
from emmy.runtime.memo import Memo

_SCRATCH_ALIGNMENT = 512


class Unrepeatable(Exception):
    """The run did something that its launches do not tell."""


class Captured(NamedTuple):
    plan: Plan
    arguments: Sequence[Any]  # a View or a Scalar each


class Capture:
    def __init__(self) -> None:
        self.launches: list[Captured] = []
        self.made: list[Made] = []
        self.is_final = True  # not where a later call would launch something better

    def add(self, plan: Plan, values: Sequence[Any]) -> None:
        """A kernel's arguments, as they were given or described."""
        described = [value if isinstance(value, View | Scalar) else describe(value, "") for value in values]
        self.launches.append(Captured(plan, [argument for argument in described if argument is not None]))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token, other = _capture.set(self), allocations.set(self.made)
        try:
            yield
        finally:
            allocations.reset(other)
            _capture.reset(token)


_capture: ContextVar[Capture | None] = ContextVar("emmy.capture", default=None)
current_capture = _capture.get


class Recording:
    """It holds no array. An address is an offset from a source: an argument, a result, or last the scratch memory."""

    def __init__(
        self, values: Sequence[Any], arrays: dict[int, View], capture: Capture, result: Any, passes: PassWatch | Guard
    ) -> None:
        """`arrays` has a view of each of the `values` that is an array, by position."""
        if not capture.is_final:
            raise Unrepeatable
        self.passes, self._returns_tuple = passes, type(result) is tuple
        returned = result if self._returns_tuple else (result,)
        identities = set(map(id, returned))
        made = [one for one in capture.made if one.device.startswith("cuda:")]
        results = [one for one in made if id(one.array) in identities]
        self._returned = _indices_of(returned, [None, *values, *(one.array for one in results)])
        self._returns_first = not self._returns_tuple and self._returned == [1 + len(values)]

        sources = [*arrays.values(), *(view(one.array) for one in results)]
        origins: dict[int, tuple[int, int]] = {}
        for source, array in enumerate(sources):
            origins.setdefault(id(array.base), (source, array.address))
        # A launch tells only its array's base, so arguments that share one must stay as far apart as they are.
        self._ties = [(origins[id(array.base)][0], source) for source, array in enumerate(arrays.values())]
        self._ties = [(first, other) for first, other in self._ties if first != other]
        temporaries = {id(view(one.array).base): one for one in made if id(one.array) not in identities}
        places, scratch_bytes = _plan_scratch(capture.launches, origins, temporaries)
        origins |= {identity: (len(sources), origin) for identity, origin in places.items()}

        wanted = [(one.library, one.shape, one.dtype, one.device) for one in results]
        homes = {(temporaries[identity].library, temporaries[identity].device) for identity in places}
        if len(homes) > 1:
            raise Unrepeatable
        wanted += [(library, (scratch_bytes,), u8, device) for library, device in homes]
        self._allocators = [
            (library.allocator(shape, dtype, at), library.address) for library, shape, dtype, at in wanted
        ]
        self._holds_elements = [0 not in shape for _, shape, _, _ in wanted]

        def source_of(argument: View | Scalar) -> tuple[int | None, Any]:
            if isinstance(argument, Scalar):
                return None, argument.value
            source, origin = origins[id(argument.base)]
            return source, argument.address - origin

        self._steps = [(plan, [*map(source_of, arguments)]) for plan, arguments in capture.launches]
        written = {id(arguments[at].base) for plan, arguments in capture.launches for at in plan.conditions.written}
        self._written = [source for source, array in enumerate(arrays.values()) if id(array.base) in written]
        self._outputs = [
            (at, warm.marker_of(values[at], array)) for at, array in arrays.items() if id(array.base) in written
        ]
        self._bounds = [array.bounds() for array in arrays.values()]
        self._memory_checks: list[tuple[int, int, Callable[[Any, int], bool]]] = [
            (source, at, array.library.lasting.lacks_memory)
            for source, (at, array) in enumerate(arrays.items())
            if array.size and not isinstance(values[at], View)
        ]
        self._placement = self._placement_at([array.address for array in arrays.values()])

    def _placement_at(self, addresses: Sequence[int]) -> Any:
        """What the function and the kernels' signatures may have taken from the addresses."""
        pairs = self._ties
        if self._written:
            spans = [(addresses[at] + low, addresses[at] + high, at) for at, (low, high) in enumerate(self._bounds)]
            # Where spans meet, the distance decides whether elements do.
            pairs = pairs + [(first, other) for first, *rest in alias_groups(spans, self._written) for other in rest]
        distances = [(first, other, addresses[other] - addresses[first]) for first, other in pairs]
        return [address % MAX_ALIGNMENT for address in addresses], distances

    def replay(self, values: Sequence[Any], addresses: list[int], prepared: Memo[Any, list[Ready]]) -> Sequence[Any]:
        """A sequence that starts with the function's result. Empty, with nothing done, where the arrays do not fit."""
        made, sources = [], [*addresses]
        for allocate, address_of in self._allocators:
            made.append(array := allocate())
            try:
                sources.append(address_of(array))
            except RuntimeError:  # under a mode of PyTorch's that allocates no plain tensor
                return ()
        if (launches := prepared.get(key := (self, *sources))) is not None:
            for launch in launches:
                launch.launch()
        elif self._fits(values, addresses, sources):
            launches = []
            for plan, places in self._steps:  # the GPU starts while the later ones are prepared
                launches.append(plan.prepare([n if source is None else sources[source] + n for source, n in places]))
                launches[-1].launch()
            prepared.remember(key, launches)
        else:
            return ()
        for position, mark_written in self._outputs:
            mark_written(values[position])
        if self._returns_first:
            return made
        known = None, *values, *made
        return (tuple([known[at] for at in self._returned]) if self._returns_tuple else known[self._returned[0]],)

    def _fits(self, values: Sequence[Any], addresses: list[int], sources: list[int]) -> bool:
        for source, position, lacks_memory in self._memory_checks:
            if lacks_memory(values[position], addresses[source]):
                return False
        if 0 in sources and (0, True) in zip(sources[len(addresses) :], self._holds_elements, strict=True):
            return False
        return self._placement_at(addresses) == self._placement


def _indices_of(returned: Sequence[Any], known: Sequence[Any]) -> list[int]:
    indices = []
    for one in returned:
        found = [0] if one is None else [index for index, other in enumerate(known) if other is one]
        if len(found) != 1:  # of an array that was passed twice, nothing tells which parameter is meant
            raise Unrepeatable
        indices += found
    return indices


def _plan_scratch(
    launches: list[Captured], others: dict[int, Any], temporaries: dict[int, Made]
) -> tuple[dict[int, int], int]:
    """For each temporary, the address that the scratch memory would have had; and that memory's size.

    Temporaries share bytes where their lives do not meet.
    """
    lives: dict[int, tuple[View, int, int]] = {}
    for step, (_, arguments) in enumerate(launches):
        for argument in arguments:
            if isinstance(argument, View) and (identity := id(argument.base)) not in others:
                if identity not in temporaries:  # such as a global array
                    raise Unrepeatable
                temporary, first, _ = lives.get(identity) or (view(temporaries[identity].array), step, step)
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
