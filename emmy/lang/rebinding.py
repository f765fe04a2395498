"""Refuses Python state that a traced loop or branch would get wrong.

A body is traced once, however often it runs. That is faithful if all the Python state that can still be read is the
same at the body's end as at its start: every step would then trace alike, and so would skipping the body. So a
`Snapshot` records what the user's frames can reach, and afterwards compares the part that is live. A temporary, which
is assigned again before anything reads it, is not live, and may change freely.
"""

import operator
from collections import deque
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from emmy.errors import EmmyError, Location
from emmy.lang.bytecode import bytecode_of
from emmy.lang.extension_state import hides_state
from emmy.lang.python_state import ATOMS, Globals, Items, Key, Parts, globals_of, parts_of
from emmy.lang.traced import Traced
from emmy.lang.tracer import Scope, current, error

_ABSENT = object()


class _Change(NamedTuple):
    path: str  # as the user would write it
    root: str  # the name that leads there from the user's frame
    key: Key
    old: Any
    new: Any


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    if isinstance(old, int | str | bytes):
        return bool(old == new)
    return isinstance(old, ATOMS) and repr(old) == repr(new)  # tells 0.0 from -0.0, and NaN is itself


def _is_spent(thing: Any) -> bool:
    """Whether it belongs to a region that has ended, so that any use of it is refused."""
    if isinstance(thing, tuple | list):
        return bool(thing) and all(isinstance(item, Traced) and item._scope.closed for item in thing)
    return isinstance(thing, Traced) and thing._scope.closed


def _is_harmless(key: Key, old: Any, new: Any) -> bool:
    if old is _ABSENT and key[0] == "name":  # nothing could have read it
        return True
    if key[0] == "cached" and (old is _ABSENT or new is _ABSENT):
        return True
    if isinstance(old, Items) and isinstance(new, Items):
        return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(_is_kept, old, new)))
    return _is_kept(old, new)


def _is_kept(old: Any, new: Any) -> bool:
    return _same(old, new) or (_is_spent(old) and _is_spent(new))


def _extend(path: str, key: Key) -> str:
    kind, name = key
    return {"name": str(name), "attribute": f"{path}.{name}", "item": f"{path}[{name!r}]"}.get(kind, path)


def _locals(frame: FrameType) -> Parts:
    return {("name", name): value for name, value in frame.f_locals.items()}


def _globals(frame: FrameType) -> Globals:
    modules = {name: value for name, value in frame.f_locals.items() if isinstance(value, ModuleType)}
    return Globals(frame.f_code, frame.f_globals, modules)


class Snapshot:
    def __init__(self, frames: list[FrameType]) -> None:
        self._frames = [(frame, _locals(frame), _globals(frame)) for frame in frames]
        # By identity. Each entry holds its object, so that no other can take its id.
        self._objects: dict[int, tuple[Any, Parts, Globals | None]] = {}
        with current().reading_state():
            self._record([thing for _, names, outer in self._frames for thing in (*names.values(), outer)])

    def _record(self, pending: list[Any]) -> None:
        while pending:
            thing = pending.pop()
            if id(thing) not in self._objects and not isinstance(thing, (*ATOMS, Traced)):
                parts, outer = parts_of(thing), globals_of(thing)
                self._objects[id(thing)] = thing, parts, outer
                pending += [*parts.values(), outer]

    def _changes(self) -> Iterator[_Change]:
        """Breadth first, so that each is found by its shortest path."""
        pending: deque[tuple[str, str, Parts, Parts]] = deque()
        seen: set[int] = set()

        def follow(thing: Any, path: str, root: str) -> None:
            # Not recursive: a closure that names itself is a cycle, and would keep the caller's arrays alive.
            while id(thing) in self._objects and id(thing) not in seen:
                seen.add(id(thing))
                _, parts, outer = self._objects[id(thing)]
                pending.append((path, root, parts, parts_of(thing)))
                thing = outer

        for frame, names, outer in self._frames:
            live = bytecode_of(frame.f_code).live_names(frame.f_lasti)
            before, after = (
                {key: x for key, x in parts.items() if key[1] in live} for parts in (names, _locals(frame))
            )
            pending.append(("", "", before, after))
            follow(outer, "", "")
        while pending:
            path, root, before, after = pending.popleft()
            for key in before | after:
                old, new = before.get(key, _ABSENT), after.get(key, _ABSENT)
                if not _is_harmless(key, old, new):
                    resized = old is _ABSENT or new is _ABSENT
                    yield _Change(path if resized and key[0] == "item" else _extend(path, key), root, key, old, new)
                elif id(old) in self._objects:
                    follow(old, _extend(path, key), root or str(key[1]).partition(".")[0])

    def compare(self, scope: Scope, body: range) -> None:
        """Call when `scope` has just ended. `body` is its offsets in the innermost frame."""
        with current().reading_state():
            change = next(self._changes(), None)
        if change is not None:
            code = bytecode_of(self._frames[0][0].f_code)
            name = str(change.key[1]).rpartition(".")[2] if change.key[0] in ("name", "attribute") else ""
            line = code.line_that_changes(name, change.root or change.path, body) or scope.location.line
            raise EmmyError(_explain(change, scope), Location(scope.location.file, line))
        self._refuse_hidden_state(scope, body)

    def _refuse_hidden_state(self, scope: Scope, body: range) -> None:
        """What cannot be compared is taken to have changed, if the body names it."""
        frame, names, _ = self._frames[0]
        for name, line in bytecode_of(frame.f_code).lines_that_read(body).items():
            thing = names.get(("name", name), frame.f_globals.get(name))
            is_same = frame.f_locals.get(name, frame.f_globals.get(name)) is thing
            if is_same and not isinstance(thing, (*ATOMS, Traced, ModuleType)) and hides_state(thing):
                raise EmmyError(
                    f"`{name}` is a {type(thing).__name__}, which may change unseen inside {scope}, whose body is "
                    "traced once. Take the values that you need from it before, or unroll with Python's range and if",
                    Location(scope.location.file, line or scope.location.line),
                )


def _explain(change: _Change, scope: Scope) -> str:
    path = change.path
    reason = "whether or not it runs" if scope.kind == "branch" else "however often it runs"
    cause = f"`{path}` is changed inside {scope}, whose body is traced once, {reason}."
    if scope.kind == "grid":
        return f"{cause} The grid's steps are independent: give the new value a name of its own, or set it before"
    if hasattr(type(change.old), "_cell"):
        return f"{cause} Write the variable in place: `{path}[...] = value`"
    if isinstance(change.old, Traced | int | float) and change.key[0] != "state":
        return (
            f"{cause} Make it a variable first, `{path} = emmy.var(...)`, and write it with `{path}[...] = value`; "
            "or, if it is only a temporary, give it a name of its own"
        )
    return f"{cause} Keep what changes in a variable from emmy.var or in an array, or unroll with Python's range and if"


def refuse_alias(variable: Traced) -> None:
    """Refuses a write that a second name for the variable, made to keep its old value, would see as well."""
    for depth, frame in enumerate(current().user_frames()):
        names = [name for name, value in frame.f_locals.items() if value is variable]
        if not names:
            continue
        code = bytecode_of(frame.f_code)
        names = [name for name in names if name not in code.loop_targets]  # `for v in (a, b): v += 1` means both
        written = code.written_name(frame.f_lasti) if depth == 0 else None
        for alias in reversed(names):
            is_second = len(names) > 1 or (written == "" and alias in code.fetched_names)
            if is_second and alias != written and alias in code.live_names(frame.f_lasti):
                original = written or next((name for name in names if name != alias), "v")
                raise error(
                    f"`{alias}` is another name for the variable that this line writes, so it changes too. To keep "
                    f"the old value, write `{alias} = {original}.copy()`; for a second variable, emmy.var({original})"
                )
