"""What a simulated launch did, for each line of the kernel."""

from collections import defaultdict
from dataclasses import astuple, dataclass, field
from pathlib import Path

from emmy.errors import Location

_HEADINGS = ("line", "global read", "global written", "shared read", "shared written", "conflicts", "mma", "source")


@dataclass
class Counts:
    """Traffic is in bytes. A bank conflict is one extra pass through shared memory."""

    global_read: int = 0
    global_written: int = 0
    shared_read: int = 0
    shared_written: int = 0
    bank_conflicts: int = 0
    tensor_core_instructions: int = 0  # one for each warp's `mma`, and each warpgroup's `wgmma`


@dataclass
class Report:
    """`lines` has the key None for the compiler's own code."""

    lines: dict[Location | None, Counts] = field(default_factory=lambda: defaultdict(Counts))

    @property
    def total(self) -> Counts:
        return Counts(*map(sum, zip(*map(astuple, self.lines.values()), strict=True)))

    def __str__(self) -> str:
        def row(label: str, counts: Counts, source: str = "") -> tuple[str, ...]:
            return label, *(f"{count:,}" if count else "-" for count in astuple(counts)), source

        rows: list[tuple[str, ...]] = [_HEADINGS]
        for location in sorted(filter(None, self.lines)):
            rows.append(row(f"{Path(location.file).name}:{location.line}", self.lines[location], location.source))
        if None in self.lines:
            rows.append(row("(no line)", self.lines[None]))
        rows.append(row("total", self.total))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join([label.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), source]).rstrip()
            for label, *numbers, source in rows
        )
