"""Opens Python objects up into named parts, so that a change to any of them can be seen."""

import contextlib
import functools
import gc
import operator
import re
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from emmy.lang.bytecode import bytecode_of
from emmy.lang.extension_state import (
    CACHE,
    LARGEST_WATCHED_BUFFER,
    cache_entries,
    iterator_position,
    package_of,
    shared_state,
    state_of,
)
from emmy.lang.traced import Traced

ATOMS = (type(None), bool, int, float, complex, str, bytes, range, np.generic)
# Their functions keep nothing of a kernel's in globals.
_LIBRARIES = sys.stdlib_module_names | {"emmy", "numpy", "torch", "cupy", "pytest", "_pytest", "IPython", "tqdm"}
# Their objects change as they are used, and give nothing back to a kernel.
_SERVICES = {"emmy", "numpy", "logging", "threading", "io", "_io", "_pytest", "ipykernel", "IPython"}
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_FEW_ITEMS = 64
_INSTALLED = re.compile(r"\b(site|dist)-packages\b")

# A part's key says how to write it: ("name", x) is x, ("attribute", x) is .x, ("item", x) is [x], ("state", _) is bare.
# So is ("cached", _), which may also come and go.
Key = tuple[str, Any]
Parts = dict[Key, Any]


@dataclass(eq=False)
class Globals:
    """The globals and imports that one function mentions, and the attributes that it mentions of their modules."""

    code: CodeType
    namespace: dict[str, Any] = field(repr=False)
    nearer: dict[str, Any] = field(repr=False)  # its locals, or its closure, which may hold modules too

    def parts(self) -> Parts:
        code = bytecode_of(self.code)
        mentioned = self.namespace.keys() if "globals" in code.global_names else code.global_names
        values = {name: self.namespace[name] for name in sorted(mentioned & self.namespace.keys())}
        parts: Parts = {("name", name): value for name, value in values.items()}
        imported = {name: sys.modules.get(name) for name in code.imported_names}
        for name, value in (imported | values | self.nearer).items():
            parts.update(_module_parts(name, value, code.attribute_names, depth=3))
        return parts


def _module_parts(path: str, module: Any, names: frozenset[str], depth: int) -> Iterator[tuple[Key, Any]]:
    if not isinstance(module, ModuleType) or not depth:
        return
    if (state := shared_state(module, names)) is not None:
        yield ("name", path), state
        return
    is_library = package_of(module.__name__) in _LIBRARIES
    for name in sorted(names & vars(module).keys()):
        value = vars(module)[name]
        if not is_library or isinstance(value, ATOMS):
            yield ("name", f"{path}.{name}"), value
        if not is_library:
            yield from _module_parts(f"{path}.{name}", value, names, depth - 1)


class Items(list[Any]):
    """A copy of a long sequence that holds nothing to look into. It is one part, so that comparing it is quick."""


class _InstalledGlobals(Globals):
    """Those of a function in an installed package, less other modules' code, which leads on to thousands more."""

    def parts(self) -> Parts:
        home = self.namespace.get("__name__")
        return {key: x for key, x in super().parts().items() if not callable(x) or _module_of(x) == home}


def _module_of(function: Any) -> str:
    return (function if isinstance(function, FunctionType | type | CACHE) else type(function)).__module__


def globals_of(thing: Any) -> Globals | None:
    if not isinstance(thing, FunctionType) or package_of(thing.__globals__.get("__name__")) in _LIBRARIES:
        return None
    is_installed = _INSTALLED.search(thing.__code__.co_filename) and "emmy" not in thing.__globals__
    closure = {name: x for (_, name), x in _closure(thing).items()}
    return (_InstalledGlobals if is_installed else Globals)(thing.__code__, thing.__globals__, closure)


def parts_of(thing: Any) -> Parts:
    """Everything that `thing` holds, read without running any of the user's Python."""
    if isinstance(thing, Globals):
        return thing.parts()
    if isinstance(thing, Traced | ModuleType | Items):
        return {}
    if isinstance(thing, type):
        return _class_parts(thing)
    if isinstance(thing, FunctionType) and globals_of(thing) is None:
        # A library's decorator: the function that it wraps matters, and its caches do not.
        inner = [each for each in _closure(thing).values() if isinstance(each, FunctionType)]
        return _states(getattr(thing, "__wrapped__", None), *inner)
    parts = _contents(thing)
    if package_of(type(thing).__module__) not in _SERVICES:
        parts.update(_attributes(thing))
    return parts


def _class_parts(cls: type) -> Parts:
    if package_of(cls.__module__) in _LIBRARIES and not _is_from_exec(cls):
        return {}
    # Python itself adds caches to a class, such as __slotnames__ and __annotations__.
    own = {name: x for name, x in vars(cls).items() if not name.startswith("__") or callable(x) or isinstance(x, ATOMS)}
    own.pop("_value2member_map_", None)  # an enum.Flag's, of combinations
    return {("attribute", name): value for name, value in own.items()} | _states(*cls.__bases__)


def _is_from_exec(cls: type) -> bool:
    return cls.__module__ == "builtins" and any(isinstance(value, FunctionType) for value in vars(cls).values())


def _states(*things: Any) -> Parts:
    return {("state", number): thing for number, thing in enumerate(things)}


def _contents(thing: Any) -> Parts:
    if isinstance(thing, list | tuple | deque):
        return _sequence_parts(thing)
    if isinstance(thing, dict):
        order = Items(OrderedDict.keys(thing) if isinstance(thing, OrderedDict) else dict.keys(thing))
        return {("item", key): item for key, item in dict.items(thing)} | {("state", "order"): order}
    if isinstance(thing, set):
        return {("state", item): None for item in thing}
    if isinstance(thing, np.ndarray):
        if thing.dtype == object:
            return _states(*thing.flat)
        return _states(thing.tobytes()) if thing.nbytes <= LARGEST_WATCHED_BUFFER else {}
    if isinstance(thing, CACHE) and package_of(getattr(thing, "__module__", None)) not in _LIBRARIES:
        return {("cached", id(result)): result for _, result in cache_entries(thing) if not isinstance(result, ATOMS)}
    if isinstance(thing, np.flatiter):
        return _states(thing.index, thing.base)
    if isinstance(thing, FunctionType):
        return _closure(thing) | _states(thing.__defaults__, thing.__kwdefaults__)
    for wrapper, names in _WRAPPERS.items():
        if isinstance(thing, wrapper):
            return _states(*(getattr(thing, name) for name in names))
    if isinstance(thing, Iterator) and package_of(type(thing).__module__) in ("builtins", "itertools"):
        return _iterator_state(thing)
    return _states(*state_of(thing) or ())


def _sequence_parts(items: Collection[Any]) -> Parts:
    if len(items) > _FEW_ITEMS and all(issubclass(kind, (*ATOMS, Traced)) for kind in set(map(type, items))):
        return {("state", "items"): Items(items)}
    return {("item", position): item for position, item in enumerate(items)}


def _closure(function: FunctionType) -> Parts:
    parts = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is still empty
            parts["name", name] = cell.cell_contents
    return parts


def _iterator_state(iterator: Iterator[Any]) -> Parts:
    if isinstance(iterator, GeneratorType):
        if iterator.gi_frame is None or iterator.gi_running:
            return {}
        inner = [each for each in gc.get_referents(iterator) if isinstance(each, Iterator)]
        return _states(iterator.gi_frame.f_lasti, *iterator.gi_frame.f_locals.values(), *inner)
    return _states(iterator_position(iterator), operator.length_hint(iterator), *gc.get_referents(iterator))


def _attributes(thing: Any) -> Parts:
    cls = type(thing)
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        keeper: Any = threading.local if isinstance(thing, threading.local) else object
        found.update(keeper.__getattribute__(thing, "__dict__"))
    for base in cls.__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(member, MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # the slot is still empty
                    found[name] = member.__get__(thing)
    parts: Parts = {
        ("cached" if isinstance(getattr(cls, name, None), functools.cached_property) else "attribute", name): value
        for name, value in found.items()
    }
    return parts | {("state", "class"): cls}
