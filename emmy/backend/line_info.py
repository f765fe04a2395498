"""Line information in PTX.

The compiler numbers the source lines that a kernel uses, and its PTX holds only those numbers. File names and lines are
filled in afterwards, so one compilation serves a kernel wherever its text has moved.
"""

import functools
import re
from collections.abc import Sequence

from emmy.errors import Location

_LOC = re.compile(r"^\t\.loc\t1 (\d+) 0\n", re.MULTILINE)
# LLVM's placeholder for a file, and the labels and sections that only a debugger's tables would use.
_SURPLUS = re.compile(r"^(\t\.file\t.*|\$L__(tmp|func_begin|func_end)\d+:|\t\.section\t\.debug_\w+\s*\{\s*\})\n", re.M)
_UNSPELLABLE = re.compile(r"[^ !#-~]")  # PTX's strings are ASCII, and have no escapes


def only_numbers(ptx: str) -> str:
    """LLVM's output, with nothing left of its debug information but `.loc 1 <number> 0`. Numbers start at 1."""
    return _SURPLUS.sub("", ptx)


@functools.lru_cache(maxsize=1024)
def with_locations(ptx: str, locations: tuple[Location, ...]) -> str:
    files = _files(locations)
    # What LLVM has merged from several lines has the number 0. It counts towards the line before it.
    directives = ["", *(f"\t.loc\t{files.index(file) + 1} {line} 0\n" for file, line in locations)]
    names = [f'\t.file\t{number} "{_UNSPELLABLE.sub("?", file)}"\n' for number, file in enumerate(files, 1)]
    return _LOC.sub(lambda found: directives[int(found[1])], ptx) + "".join(names)


def locations_by_line(ptx: str, locations: Sequence[Location]) -> list[Location | None]:
    """For each line of what `with_locations` returned, the source line that it came from."""
    files, (code, brace, rest) = _files(locations), ptx.rpartition("}\n\t.file\t1 ")
    found: list[Location | None] = []
    current = None
    for line in code.splitlines():
        if line.startswith("\t.loc\t"):
            file, number, _ = map(int, line.split()[1:])
            current = Location(files[file - 1], number)
        found.append(current)
    return found + [None] * len((brace + rest).splitlines())


def _files(locations: Sequence[Location]) -> list[str]:
    return list(dict.fromkeys(location.file for location in locations))
