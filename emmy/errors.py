"""The one exception that Emmy raises, and the place in the user's source that it points at."""

import linecache
from typing import NamedTuple


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def source(self) -> str:
        """The line's text, for messages only. Empty where there is no file, as in a REPL."""
        return linecache.getline(self.file, self.line).strip()


class EmmyError(Exception):
    """A mistake that the caller can fix. The message names the cause and the fix."""

    def __init__(self, message: str, location: Location | None = None, *, array: str | None = None) -> None:
        super().__init__(message, location)
        self.message = message
        self.location = location
        self.array = array  # an argument whose strides are to blame; a pass knows only its signature

    def __str__(self) -> str:
        if self.location is None:
            return self.message
        source = self.location.source
        return f"{self.location}: {self.message}" + (f"\n    {source}" if source else "")
