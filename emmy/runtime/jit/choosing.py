"""Chooses what a call leaves to the compiler: its `emmy.auto` constants, and then warps, stages, cluster and split.

The cost model rates the candidates, and nothing is run. A choice's arithmetic follows from the call alone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from emmy.errors import EmmyError
from emmy.ir.layout import power_of_two_above
from emmy.ir.ops import Bincount, Dot, For, Loop, Permute, Reduce
from emmy.passes.cost.sizes import sizes_of
from emmy.passes.cost.sketch import PROBE, Sketch, Unlike
from emmy.passes.cost.timing import arrangement_of, time_of
from emmy.passes.cost.workload import Workload
from emmy.runtime.arrays.views import View
from emmy.runtime.jit.arguments import Argument, facts_of
from emmy.runtime.jit.choice import Choice
from emmy.runtime.jit.programs import Trace
from emmy.runtime.memo import Memo
from emmy.settings import STREAM_K

_MOST_SCHEDULED = 24  # at about 15 ms each
_MOST_SKETCHED = 1500
_MOST_MISJUDGED, _ASTRAY = 200, 1.4  # sizes that the kernel refuses, or that take so many times their rough time
_WORTH_A_LOOK = 0.98  # of the best time so far, for a candidate's rough time
_TOO_CLOSE_TO_TELL, _WORTH_A_COMPILE, _WORTH_A_CHANGE = 1.005, 1.035, 1.1
_EXACT_FITS, _ROUND = 4, 16  # once so many tiles are compiled, the shapes evidently vary, and new sizes are round
_SIDE_UNIT, _LONGEST_EXACT = 8, 256
_BRIEF = 2.0  # µs, in which a kernel does little but start
_TIED = 1.02  # brief kernels this close keep one order, or every new length would bring another to the front
_PLAIN_SIZES, _LARGE_SIZES = (64, 128, 32, 16, 256, 8), [1 << power for power in range(9, 16)]


@dataclass(frozen=True)
class _Candidate:
    constants: tuple[tuple[str, int], ...]
    options: tuple[tuple[str, Any], ...] = ()


Tracing = Callable[[dict[str, int], dict[str, Any]], Trace]  # takes the open constants, and options


@dataclass
class Memory:
    """What the searches for one kernel and signature have found."""

    traces: dict[_Candidate, Trace] = field(default_factory=dict)
    unschedulable: set[_Candidate] = field(default_factory=set)
    arithmetic: dict[_Candidate, Hashable] = field(default_factory=dict)
    chosen: dict[_Candidate, None] = field(default_factory=dict)
    sketches: list[Sketch | None] = field(default_factory=list)  # at most one
    # By the rounded facts, so that the lengths in one run of eight share the work.
    orders: Memo[Hashable, tuple[np.ndarray, np.ndarray]] = field(default_factory=lambda: Memo(256))
    ratings: Memo[Hashable, Choice] = field(default_factory=lambda: Memo(8192))
    rankings: Memo[Hashable, list[Choice]] = field(default_factory=lambda: Memo(1024))


class Search:
    def __init__(
        self,
        names: Sequence[str],
        fixed: Mapping[str, Any],
        trace: Tracing,
        arguments: Sequence[Argument],
        memory: Memory,
    ) -> None:
        """`fixed` has the options that the user has set."""
        self.names, self.fixed, self.trace, self.memory = names, fixed, trace, memory
        self.arguments, self.facts = arguments, facts_of(arguments)
        self.rounded = tuple(self.facts)  # the facts that candidates are rated for
        self.rated: dict[_Candidate, Choice] = {}
        self.errors: list[EmmyError] = []
        self.untraceable: set[Hashable] = set()  # constants
        self.usual: _Candidate | None = None  # whose bits all must have

    def best(self, count: int) -> list[Choice]:
        """At most that many, best first, which all give the same bits. Raises the first error if none can run."""
        try:
            return self._best(count)
        finally:
            self.errors.clear()  # their tracebacks lead back here, and that cycle would hold every caller's arrays

    def _best(self, count: int) -> list[Choice]:
        rated, chosen = self.rated, self.memory.chosen
        if self.fixed.get("batch_invariant"):  # the first plain size that can run, which no length has chosen
            plain = (_Candidate(tuple((name, size) for name in self.names)) for size in (*_PLAIN_SIZES, *_LARGE_SIZES))
            self.usual = next(filter(self._rate, plain), None)
        tried, misjudged = 0, set[Hashable]()
        for candidate, rough in self._promising():
            if candidate.constants in misjudged or (len(misjudged) >= _MOST_MISJUDGED and rough < np.inf):
                continue
            best = min(map(self._time, rated), default=np.inf)
            # Where the kernel refuses the sketch's favourites, its order says little of the rest.
            is_beaten = rough >= (_ASTRAY if self.untraceable else _WORTH_A_LOOK) * best
            is_settled = len(rated) >= 2 * count - 1 and (is_beaten or best < _BRIEF)
            if is_settled or (tried >= _MOST_SCHEDULED and rated):
                break
            is_astray = self._rate(candidate) and self._time(candidate) > _ASTRAY * rough > 0
            tried += candidate.constants not in self.untraceable
            if is_astray or candidate.constants in self.untraceable:
                misjudged.add(candidate.constants)  # with any other split or cluster too
        if not rated:
            raise self.errors[0]
        winner = self._widened(min(rated, key=self._time), power_of_two_above, _TOO_CLOSE_TO_TELL)
        winner = self._refined(winner) if self._time(winner) > 2 * _BRIEF else winner
        own_time = self._time(winner)  # callers choose by it, so it must not follow from earlier calls
        winner = self._widened(winner, _round_size, _WORTH_A_CHANGE) if len(chosen) >= _EXACT_FITS else winner
        arithmetic, limit = self._arithmetic(winner), max(_WORTH_A_COMPILE * self._time(winner), _BRIEF)
        alike = (it for it in list(chosen) if self._arithmetic(it) == arithmetic and not _dwarfs(it, winner))
        kept = [it for it in alike if self._rate(it)]
        winner = min((it for it in kept if self._time(it) <= limit), key=self._time, default=winner)
        chosen[winner] = None
        others = sorted((it for it in rated if it != winner and self._arithmetic(it) == arithmetic), key=self._time)
        return [rated[winner]._replace(microseconds=own_time), *(rated[it] for it in others)][:count]

    def _time(self, candidate: _Candidate) -> float:
        return self.rated[candidate].microseconds

    def _widened(self, winner: _Candidate, rounded: Callable[[int], int], allowance: float) -> _Candidate:
        """A larger tile with the same bits, which serves more shapes."""
        other = _Candidate(tuple((name, rounded(size)) for name, size in winner.constants), winner.options)
        is_alike = self._rate(other) and self._arithmetic(other) == self._arithmetic(winner)
        return other if is_alike and self._time(other) <= allowance * self._time(winner) else winner

    def _refined(self, winner: _Candidate) -> _Candidate:
        """The passes' own warps and stages stay, unless others are clearly better."""
        workload = self.memory.traces[winner].variant.workload
        warps, stages = workload.program.schedule.warps, workload.stages
        for name, value in (("warps", warps // 2), ("warps", warps * 2), ("warps", warps * 4), ("stages", stages // 2)):
            if name not in self.fixed and 2 <= value <= 16:
                other = _Candidate(winner.constants, tuple({**dict(winner.options), name: value}.items()))
                if self._rate(other) and _WORTH_A_CHANGE * self._time(other) < self._time(winner):
                    winner = other
        return winner

    def _promising(self) -> Iterator[tuple[_Candidate, float]]:
        """Each with a time that it is unlikely to beat, in order."""
        if not self.memory.sketches:
            self.memory.sketches.append(self._sketch())
        if sketch := self.memory.sketches[0]:
            if self.names and any(phase.products for phase in sketch.workload.phases):
                self.rounded = _rounded_facts(self.arguments)
            for row, time in self._order(sketch):
                split, cluster = sketch.splits[row], tuple(sketch.clusters[row].tolist())
                options: dict[str, Any] = {"split": split} if split != 1 and "split" not in self.fixed else {}
                options |= {"cluster": cluster} if max(cluster, default=1) > 1 else {}
                constants = zip(self.names, map(int, sketch.constants[row]), strict=True)
                yield _Candidate(tuple(constants), tuple(options.items())), time
        for size in _PLAIN_SIZES if self.names else (1,):
            yield _Candidate(tuple((name, size) for name in self.names)), np.inf if sketch else 0
        for size in _LARGE_SIZES if self.names else ():  # where a check wants a whole row in one tile
            yield _Candidate(tuple((name, size) for name in self.names)), np.inf

    def _order(self, sketch: Sketch) -> Iterator[tuple[int, float]]:
        if (order := self.memory.orders.get(self.rounded)) is None:
            times = 1e6 * sketch.clocks(self.rounded) / sketch.target.clock_hz
            tie = _TIED * times.min() if times.size and times.min() < _BRIEF else 0
            rows = np.argsort(np.maximum(times, tie), kind="stable")[:_MOST_SKETCHED]
            order = self.memory.orders.remember(self.rounded, (rows.astype(np.int32), times[rows]))
        return zip(*order, strict=True)

    def _sketch(self) -> Sketch | None:
        """None where the kernel takes only some sizes."""
        with contextlib.suppress(EmmyError, Unlike):
            doubled = [{name: PROBE << (name == probed) for name in self.names} for probed in (None, *self.names)]
            traces = [self.trace(constants, {"split": 1} if "split" in self.fixed else {}) for constants in doubled]
            target = traces[0].settings.target
            probes = [it.variant.outline for it in traces]
            splits = None if target.has("clusters") and self._may_split(traces[0]) else (1,)
            splits = (self.fixed["split"],) if "split" in self.fixed else splits
            return Sketch(probes, target, splits, bool(self.names) and "cluster" not in self.fixed)
        return None

    def _may_split(self, trace: Trace) -> bool:
        """With a constant left open, the order of a product's sum is open too."""
        plan = trace.variant.split_plan
        return not isinstance(plan, str) and (plan.keeps_bits or bool(self.names))

    def _rate(self, candidate: _Candidate) -> bool:
        if self.rated and candidate in self.memory.unschedulable:  # its error is wanted only while none can run
            return False
        try:
            trace = self.memory.traces.get(candidate) or self._traced(candidate)
            trace.check(self.facts)
            workload, target = self._scheduled(candidate, trace), trace.settings.target
        except EmmyError as error:
            self.errors.append(error)
            return False
        self.memory.traces[candidate] = trace
        if self.usual and self._arithmetic(candidate) != self._arithmetic(self.usual):
            return False
        if (rating := self.memory.ratings.get((candidate, self.rounded))) is None:
            timing = time_of(workload, sizes_of(workload, self.rounded), arrangement_of(workload), target)
            microseconds = 1e6 * float(timing.clocks) / target.clock_hz
            rating = Choice(dict(candidate.constants), dict(candidate.options), microseconds, int(timing.blocks))
        self.rated[candidate] = self.memory.ratings.remember((candidate, self.rounded), rating)
        return True

    def _traced(self, candidate: _Candidate) -> Trace:
        try:
            return self.trace(dict(candidate.constants), dict(candidate.options))
        except EmmyError:
            self.untraceable.add(candidate.constants)
            raise

    def _scheduled(self, candidate: _Candidate, trace: Trace) -> Workload:
        try:
            return trace.variant.workload
        except EmmyError:
            self.memory.unschedulable.add(candidate)
            raise

    def _arithmetic(self, candidate: _Candidate) -> Hashable:
        known = self.memory.arithmetic
        if candidate not in known:
            known[candidate] = _arithmetic_of(candidate, self.memory.traces[candidate])
        return known[candidate]


def _round_size(size: int) -> int:
    return size + -size % _ROUND * (size > 2 * _ROUND)


def _dwarfs(candidate: _Candidate, other: _Candidate) -> bool:
    """The model is fitted to tiles that suit their arrays, and knows little of one that is mostly padding."""
    return any(size >= 4 * own for (_, size), (_, own) in zip(candidate.constants, other.constants, strict=True))


def _rounded_facts(arguments: Sequence[Argument]) -> tuple[Any, ...]:
    """The sides of a product's tiles are multiples of 8, so this keeps their number. Rows keep their bytes."""

    def rounded(view: View) -> tuple[int, ...]:
        axes = zip(view.shape, view.strides, strict=True)
        return tuple(n + -n % _SIDE_UNIT * (n > _LONGEST_EXACT and stride != 1) for n, stride in axes)

    return tuple(rounded(it) if isinstance(it, View) else it.value for it in arguments if it is not None)


def _arithmetic_of(candidate: _Candidate, trace: Trace) -> Hashable:
    """Equal for candidates that give the same bits. Tile sizes do not matter to a plain loop of products."""
    program, split = trace.variant.workload.program, trace.settings.split or 1
    with_sums = trace.program if trace.settings.batch_invariant else program  # a pass has written them out
    if any(op.result.dtype.is_float for op in with_sums.ops(Reduce, Permute, Bincount)):
        return candidate
    if split == STREAM_K:  # the sizes decide which sums are shared
        return split, candidate.constants
    loops = program.ops(Loop)
    is_plain = all(isinstance(it.last.op, Dot | Loop) for loop in loops for it in loop.carried)
    is_plain &= all(dot.accumulate == "fp32" or dot.promote_every for dot in program.ops(Dot))
    is_plain &= split == 1 and all(loop.operands[0].constant is not None for loop in loops)
    depths = [dot.k_range for dot in program.ops(Dot)]
    cores = frozenset(dot.instruction.arithmetic for dot in program.ops(Dot))  # some tiles of FP8 are widened
    return split, cores, None if is_plain else (*(loop.step.constant for loop in program.ops(For)), *depths)
