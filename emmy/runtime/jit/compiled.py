"""A compiled kernel, for people to look into."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from emmy.backend.line_info import locations_by_line
from emmy.errors import EmmyError, Location, entry_point
from emmy.ir.printer import format_program
from emmy.ir.program import Program
from emmy.runtime.jit import export
from emmy.runtime.jit.interface import Interface
from emmy.runtime.jit.pass_keys import installed
from emmy.runtime.jit.programs import Variant

if TYPE_CHECKING:
    from emmy.display.subject import Registers


class CompiledKernel:
    """One kernel for one signature: `.ptx`, `.shared_bytes`, `.threads`, `.ir()` and `.explain()`."""

    def __init__(
        self, variant: Variant, cache_dir: str | None, remarks: list[str], interface: Interface, facts: Sequence[Any]
    ) -> None:
        binary = variant.binary(cache_dir)
        self._variant, self._remarks, self._interface, self._facts = variant, remarks, interface, facts
        self.name = variant.traced.name
        self.target = variant.settings.target
        self.ptx = binary.ptx
        self.launch = binary.launch
        self.shared_bytes = binary.launch.shared_bytes
        self.threads = binary.launch.threads
        self.notes = variant.notes(binary)

    def __repr__(self) -> str:
        return (
            f"<{self.name} for {self.target.name}: {self.threads} threads, {self.shared_bytes} bytes of shared memory>"
        )

    def _repr_html_(self) -> str:
        from emmy.display import page

        return page(self)._repr_html_()

    @property
    def stages(self) -> list[str]:
        """The names that `ir` takes, in order."""
        return ["trace", *dict(installed()), "lower"]

    @property
    def ptx_locations(self) -> list[Location | None]:
        """For each line of `.ptx`, the Python line that it came from: `.file`, `.line` and `.source`."""
        return locations_by_line(self.ptx, self._variant.locations)

    @entry_point
    def ir(self, after: str | None = None, *, locations: bool = False) -> str:
        """The program as text after a pass; by default the scheduled program, just before it is lowered."""
        return format_program(self.program(after), locations=locations)

    @entry_point
    def program(self, after: str | None = None) -> Program:
        """A copy of the program that `ir` prints."""
        after = after or self.stages[-2]
        if after not in self.stages:
            raise EmmyError(f"there is no pass {after!r}: use one of {', '.join(self.stages)}.")
        return (self._variant.scheduled[0] if after == self.stages[-2] else self._variant.after(after)).clone()

    def registers(self) -> Registers | None:
        """For each thread, `.used` and `.local_bytes`, and their `.source`. None with neither a GPU nor ptxas."""
        from emmy.runtime.cuda.registers import registers_of

        return registers_of(self.ptx, self.launch, self._variant.digest, self.target.arch)

    @entry_point
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the PTX, with a description of its launch, for `emmy.load_kernel`."""
        export.save(path, self.name, self.ptx, self.launch, self._interface)

    def explain(self) -> str:
        """The estimated time of this call, what was chosen for each load and product, and how to mend what is slow."""
        from emmy.passes.cost.advice import advise

        estimate, advice = advise(self._variant.workload, self._facts, self.target, self._variant.split_plan)
        lines, notes = [f"{self.name}: {estimate}", repr(self)[1:-1]], list(dict.fromkeys([*self.notes, *advice]))
        lines += [f"  {text}" for text in (*self._remarks, *(note.text for note in notes if note.location is None))]
        for location in sorted({note.location for note in notes if note.location is not None}):
            lines.append(f"{location}: {location.source}".rstrip())
            lines += [f"  {note.text}" for note in notes if note.location == location]
        return "\n".join(lines)
