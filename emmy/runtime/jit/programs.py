"""One trace of a kernel, and each later form of it. Nothing is made, or even imported, before it is needed."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from emmy.backend.line_info import with_locations
from emmy.errors import Location
from emmy.hardware.targets import UNCONFIRMED
from emmy.ir.core import Value
from emmy.ir.formula import Formula, formula_of
from emmy.ir.launch import Launch
from emmy.ir.ops import Check as CheckOp
from emmy.ir.ops import Dot, Elementwise, Read
from emmy.ir.printer import format_program
from emmy.ir.program import Program
from emmy.ir.types import FP8, ArrayType
from emmy.runtime.conditions import Check, Conditions, Grid
from emmy.runtime.jit import cache
from emmy.runtime.jit.pass_keys import PassesKey, passes_key
from emmy.runtime.memo import Memo
from emmy.settings import Settings

if TYPE_CHECKING:
    from emmy.passes.context import Note
    from emmy.passes.cost.workload import Workload
    from emmy.passes.numerics.splitting import SplitPlan


class Trace(Conditions):
    """A traced program, and what the host needs from it."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self.program, self.settings = program, settings
        parameters, grid = program.parameters, program.grid
        super().__init__(
            [str(parameter.name) for parameter in parameters],
            sorted(parameters.index(array) for array in program.written_arrays()),
            [Check(self._formula(op.condition), op.message, op.location) for op in program.ops(CheckOp)],
            Grid([self._formula(extent) for extent in grid.extents], grid.steps, grid.location) if grid else Grid(),
        )
        self.static_axes = tuple(
            (index, axis)
            for index, parameter in enumerate(parameters)
            if isinstance(parameter.type, ArrayType)
            for axis, length in enumerate(parameter.type.shape)
            if length is not None
        )
        self.variant = self._variant()

    def _formula(self, value: Value) -> Formula:
        formula = formula_of(self.program, value)
        assert formula is not None, "the tracer admits only checks and grids that the host can work out"
        return formula

    @property
    def read(self) -> set[int]:
        return {self.program.parameters.index(op.array) for op in self.program.ops(Read)}

    def _variant(self) -> Variant:
        # Overlap among arrays that are only read changes no code.
        written_groups = {self.program.parameters[index].type.alias_group for index in self.written}
        for index, parameter in enumerate(self.program.parameters):
            if isinstance(parameter.type, ArrayType) and parameter.type.alias_group not in written_groups:
                parameter.type = replace(parameter.type, alias_group=index)
        # Kernels that must be traced on every call, or are defined again and again, meet their earlier work here.
        passes = passes_key()
        key = format_program(self.program, locations=True), self.settings, passes
        return _variants.get(key) or _variants.remember(key, Variant(self.program, self.settings, passes))


class Binary(NamedTuple):
    """All that a launch needs, and all that the disk cache holds."""

    ptx: str
    launch: Launch
    notes: list[tuple[int | None, str]]  # with an index into the variant's locations, since a kernel's lines can move


class Variant:
    """A traced program for one whole signature."""

    def __init__(self, traced: Program, settings: Settings, passes: PassesKey) -> None:
        self.traced, self.settings, self.passes = traced, settings, passes

    @cached_property
    def tile_program(self) -> Program:
        """Of a kernel that the GPU would accept."""
        from emmy.backend.lower import may_pass_parameter_limit

        if may_pass_parameter_limit(self.scheduled[0]):
            _ = self.lowered
        return self.arithmetic

    @cached_property
    def arithmetic(self) -> Program:
        from emmy.passes import fix_arithmetic

        return fix_arithmetic(self.traced, self.settings)

    @cached_property
    def unconfirmed(self) -> frozenset[str]:
        """The target's unconfirmed capabilities that it may use."""
        used = set()
        for op in self.traced.ops(Dot, Elementwise):
            is_fp8 = any(value.dtype in FP8 for value in (*op.operands, op.result))
            if is_fp8 and op.kind in ("dot", "cast"):
                used.add("fp8_conversions")
            if isinstance(op, Dot) and (is_fp8 or op.scales):
                used |= {"block_scales"} if op.scales else {"fp8_mma", "block_scales"}
            elif isinstance(op, Dot) and op.x.dtype.is_integer:
                used.add("int8_products")
        return self.settings.target.capabilities & UNCONFIRMED & used

    @cached_property
    def outline(self) -> Workload:
        """For the cost model to scale to other tile sizes."""
        from emmy.passes import fix_arithmetic
        from emmy.passes.cost.workload import workload_of

        return workload_of(fix_arithmetic(self.traced, self.settings, rehearses=False), self.settings.target)

    @cached_property
    def split_plan(self) -> SplitPlan | str:
        """Or the reason why it has none."""
        from emmy.passes.numerics.splitting import SplitPlan, Unsplittable

        try:
            return SplitPlan(self.traced)
        except Unsplittable as refusal:
            return str(refusal)

    @cached_property
    def workload(self) -> Workload:
        """The later passes rewrite loops, and decide nothing that the cost model cannot foresee."""
        from emmy.passes.cost.workload import workload_of
        from emmy.passes.size import refuse_long_kernel

        refuse_long_kernel(self.traced, self.settings)
        return workload_of(self.after("allocate_shared"), self.settings.target)

    @cached_property
    def scheduled(self) -> tuple[Program, list[Note]]:
        from emmy.passes import schedule

        return schedule(self.traced, self.settings)

    @cached_property
    def lowered(self) -> tuple[Program, Launch]:
        from emmy.backend.lower import lower

        return lower(self.scheduled[0].clone(), self.settings)

    @cached_property
    def locations(self) -> tuple[Location, ...]:
        """The source lines, in the order of their first use."""
        return tuple(dict.fromkeys(op.location for op in self.traced.body.walk() if op.location))

    @cached_property
    def digest(self) -> str:
        """It covers which operations share a line, but not where the lines are."""
        settings = json.dumps(asdict(self.settings), default=sorted)
        numbers = self._location_numbers()
        lines = str([numbers.get(op.location) for op in self.traced.body.walk()])
        return cache.digest(format_program(self.traced), lines, settings, *self.passes.parts)

    def _location_numbers(self) -> dict[Location | None, int]:
        return {location: number for number, location in enumerate(self.locations)}

    def binary(self, folder: str | None) -> Binary:
        """Its PTX points at the lines where the kernel is now."""
        binary = self.find_binary(folder) or self.keep_binary(folder, self.build())
        return binary._replace(ptx=with_locations(binary.ptx, self.locations))

    def find_binary(self, folder: str | None) -> Binary | None:
        if known := _binaries.get((self.digest, folder)):
            return known
        if entry := cache.load(folder, self.digest):
            binary = Binary(entry["ptx"], Launch.from_json(entry["launch"]), entry["notes"])
            return _binaries.remember((self.digest, folder), binary)
        return None

    def keep_binary(self, folder: str | None, binary: Binary) -> Binary:
        if self.passes.is_portable:
            cache.store(folder, self.digest, {**binary._asdict(), "launch": binary.launch.to_json()})
        return _binaries.remember((self.digest, folder), binary)

    def build(self) -> Binary:
        from emmy.backend.ptx import to_ptx

        thread_program, launch = self.lowered
        numbers = self._location_numbers()
        notes = [(numbers.get(note.location), note.text) for note in self.scheduled[1]]
        return Binary(to_ptx(thread_program, launch, self.settings.target, self.locations), launch, notes)

    def after(self, stage: str) -> Program:
        """The program after a pass, or at either end: "trace" or "lower"."""
        from emmy.passes import SCHEDULE_PASSES, TILE_PASSES, Context, run_passes

        if stage == "lower":
            return self.lowered[0]
        program = self.traced.clone()
        if stage != "trace":
            for name in run_passes(program, Context(self.settings), TILE_PASSES | SCHEDULE_PASSES):
                if name == stage:
                    break
        return program

    def notes(self, binary: Binary) -> list[Note]:
        from emmy.passes.context import Note

        return [Note(None if number is None else self.locations[number], text) for number, text in binary.notes]


_variants: Memo[Any, Variant] = Memo(256)
_binaries: Memo[tuple[str, str | None], Binary] = Memo(1024)
