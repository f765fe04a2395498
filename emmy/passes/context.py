"""What a pass is given besides the program."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from emmy.errors import Location
from emmy.hardware.targets import Target
from emmy.ir.program import Program
from emmy.settings import Settings


class Note(NamedTuple):
    """One line of `.explain()`."""

    location: Location | None
    text: str


@dataclass
class Context:
    settings: Settings
    notes: list[Note] = field(default_factory=list)
    pipeline: Mapping[str, Callable[[Program, Context], None]] = field(default_factory=dict)  # for a rehearsal

    @property
    def target(self) -> Target:
        return self.settings.target

    def note(self, location: Location | None, text: str) -> None:
        if (location, text) not in self.notes:
            self.notes.append(Note(location, text))
