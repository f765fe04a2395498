"""Keeps a traced kernel from outliving the values that its Python code read.

A snapshot walks everything that a function can reach: globals, closures, defaults, helpers, and what their attributes
and items hold. It gives a `key`, equal for two walks that found equal values, and `holds()`, a quick test that nothing
has been rebound since. Where the walk meets something it cannot see into, there is no key, and the caller traces again.
"""

from __future__ import annotations

import builtins
import enum
import functools
import itertools
import operator
import struct
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from emmy.errors import PACKAGE
from emmy.ir.types import DType
from emmy.lang.extension_state import CACHE, cache_entries, is_written_in_python
from emmy.runtime.memo import Memo
from emmy.runtime.reads import Read, Step, reads_of

MAX_VALUES = 2000  # past this, tracing is no slower than walking
MAX_DEPTH = 48
MAX_ARRAY_BYTES = 1 << 16

# The values of these types equal one another only where they mean the same.
ATOMS = frozenset({int, bool, str, bytes, DType, types.NoneType, types.EllipsisType, types.CodeType})
ATOMS |= {types.NotImplementedType}
# The code of these packages does not change, and what it returns depends only on what it is given.
_PURE_PACKAGES = frozenset(
    "abc builtins cmath collections contextlib copy dataclasses emmy enum fractions functools itertools math "  # noqa: SIM905
    "ml_dtypes numbers numpy operator struct types typing".split()
)
_IMPURE = frozenset(
    "__import__ eval exec globals input open random load loadtxt genfromtxt fromfile memmap".split()  # noqa: SIM905
)
_SEQUENCES = (list, deque, set, frozenset)
_MAPPINGS = (dict, types.MappingProxyType)
# Built-in bases that keep no state but what the walk reads.
_TRANSPARENT = (object, tuple, *_SEQUENCES, *_MAPPINGS, OrderedDict, defaultdict, types.SimpleNamespace)
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    range: ("start", "stop", "step"),
}
_INERT = {"member_descriptor", "getset_descriptor", "method_descriptor", "wrapper_descriptor", "_tuplegetter", "ufunc"}
_INERT |= {"_ArrayFunctionDispatcher", "_abc_data"}
_MISSING = object()
_INT = frozenset({int})
_float_bits = struct.Struct("d").pack  # tells 0.0 from -0.0, and a NaN equals itself


class _Opaque(Exception):
    """The walk met something whose state it cannot see."""


class Snapshot:
    def __init__(self, value: Any, beside: Snapshot | None = None) -> None:
        """The key also tells which objects are the very ones that `beside` met, since the code may ask with `is`."""
        self._readers: list[Callable[[], Any]] = []
        self._expected: list[Any] = []
        self._seen: dict[int, tuple[int, Any]] = {}
        self._visits = self._depth = 0
        self._beside = beside._seen if beside else {}
        self.key: Hashable | None = None
        self.obstacle = ""  # what kept the walk from giving a key
        try:
            self.key = self._key(value)
        except _Opaque as obstacle:
            self.obstacle = str(obstacle)
            self._readers, self._expected = [bool], [True]  # never holds
            self._seen.clear()

    def holds(self) -> bool:
        try:
            return all(map(operator.is_, map(operator.call, self._readers), self._expected))
        except Exception:  # the user's own property or __getitem__; the next walk will meet it too
            return False

    def _watch(self, read: Callable[..., Any], *arguments: Any) -> Any:
        reader = functools.partial(read, *arguments)
        try:
            value = reader()
        except Exception:
            raise _Opaque("a value that raises when it is read") from None
        self._readers.append(reader)
        self._expected.append(value)
        return value

    def _watch_equal(self, read: Callable[..., Any], *arguments: Any) -> Any:
        value = read(*arguments)
        self._watch(lambda: read(*arguments) == value)
        return value

    def _key(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind in ATOMS or value is _MISSING:
            return kind, value
        if kind is float:
            return kind, _float_bits(value)
        if id(value) in self._seen:
            return "seen", self._seen[id(value)][0]
        self._visits += 1
        if self._visits + len(self._readers) > MAX_VALUES or self._depth > MAX_DEPTH:
            raise _Opaque(f"more than {MAX_VALUES} values, or values nested more than {MAX_DEPTH} deep")
        self._seen[id(value)] = len(self._seen), value
        self._depth += 1
        key = self._function(value) if kind is types.FunctionType else self._other(value, kind)
        self._depth -= 1
        return (key, self._beside[id(value)][0]) if id(value) in self._beside else key

    def _other(self, value: Any, kind: type) -> Hashable:
        if isinstance(value, tuple) and len(value) <= MAX_VALUES and not is_written_in_python(kind):
            return kind, *map(self._key, value)
        if kind in _PARTS:
            return kind, *[self._key(getattr(value, name)) for name in _PARTS[kind]]
        if kind is CACHE:
            return self._cache(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, np.generic | complex) and not isinstance(value, np.void):
            return kind, np.asarray(value).tobytes()
        if kind is np.ndarray and value.nbytes <= MAX_ARRAY_BYTES and not value.dtype.hasobject:
            return kind, self._watch_equal(lambda: (value.dtype, value.shape, value.tobytes()))
        if kind is np.ufunc and value.__name__.endswith("(vectorized)"):
            raise _Opaque(f"the function {value.__name__}")
        if (
            isinstance(value, np.dtype)
            or kind.__name__ in _INERT
            or (kind.__module__, kind.__name__) == ("torch", "dtype")
        ):
            return kind, value
        if isinstance(value, enum.Enum):
            own = [name for name in vars(value) if not name.startswith("_")]
            attributes = [self._key(self._watch(getattr, value, name, _MISSING)) for name in own]
            return kind, value.name, self._key(value.value), self._methods(kind), *attributes
        if isinstance(value, types.ModuleType):
            if not _is_pure(value.__name__):
                raise _Opaque(f"the module {value.__name__}")
            return value
        if kind is types.BuiltinFunctionType:
            return self._builtin(value)
        return self._instance(value, kind)

    def _builtin(self, function: Any) -> Hashable:
        owner = function.__self__
        if owner is not None and not isinstance(owner, types.ModuleType):
            return function.__name__, self._key(owner)
        if not _is_pure(function.__module__) or function.__name__ in _IMPURE:
            raise _Opaque(f"the function {function.__name__}")
        return function

    def _cache(self, cached: Any) -> Hashable:
        """What it has stored counts too: a result may be changed in place, or outlast what it was made from."""
        key = self._key(cached.__wrapped__)
        if _is_pure(getattr(cached, "__module__", None)):
            return key
        self._watch_items(lambda _: [*itertools.chain.from_iterable(cache_entries(cached))], cached)
        entries = cache_entries(cached)
        fixed = frozenset([(hash(arguments), repr(result)) for arguments, result in entries if _is_fixed(result)])
        return key, _era_of(cached, fixed), *[self._key(entry) for entry in entries if not _is_fixed(entry[1])]

    def _function(self, function: Any) -> Hashable:
        if str(function.__module__).startswith("emmy.lang.") and function.__code__.co_filename.startswith(PACKAGE):
            return function
        code = self._watch(getattr, function, "__code__")
        key = [code, self._key(self._watch(getattr, function, "__defaults__"))]
        keyword_defaults = self._watch(getattr, function, "__kwdefaults__") or {}
        key += [(name, self._key(self._watch(keyword_defaults.get, name, _MISSING))) for name in keyword_defaults]
        if self._watch(len, function.__dict__):
            key.append(self._key(function.__dict__))
        trusted = _is_pure(function.__globals__.get("__name__"))
        if trusted and function.__name__ in _IMPURE and not function.__globals__["__name__"].startswith("emmy"):
            raise _Opaque(f"the function {function.__name__}")
        for read in reads_of(code):
            if read.source == "closure" or not trusted:
                key.append(self._read(function, read))
        return tuple(key)

    def _read(self, function: Any, read: Read) -> Hashable:
        if read.source == "import":
            if not _is_pure(read.name) or (read.name != "emmy" and _IMPURE.intersection(function.__code__.co_names)):
                raise _Opaque(f"the module {read.name}, imported inside a function")
            return None
        if read.source == "closure":
            value = self._watch(_cell_contents, function.__closure__[function.__code__.co_freevars.index(read.name)])
        else:
            value = self._watch(function.__globals__.get, read.name, _MISSING)
            if value is _MISSING:
                value = self._watch(function.__builtins__.get, read.name, _MISSING)
        return self._follow(value, read.steps)

    def _follow(self, value: Any, steps: tuple[Step, ...]) -> Hashable:
        """Only what the steps lead to counts: the rest of a module, a model or a table may change freely."""
        for kind, name in steps:
            if kind == "item" and type(value) in (dict, list, tuple):
                value = self._watch(_item, value, name)
            elif kind == "item":
                break
            elif isinstance(value, types.ModuleType) and _is_pure(value.__name__) and value is not builtins:
                if name in _IMPURE and not value.__name__.startswith("emmy"):
                    raise _Opaque(f"{value.__name__}.{name}")
                return value
            elif type(value) in (list, set) and name in ("append", "add"):
                return name  # a log that is only written
            elif type(value) in ATOMS or isinstance(getattr(type(value), name, None), _METHODS):
                break  # a method may read all of its object
            else:
                value = self._watch(getattr, value, name, _MISSING)
        return self._key(value)

    def _class(self, kind: type) -> Hashable:
        if not _is_pure(kind.__module__) and not is_written_in_python(kind):
            raise _Opaque(f"the class {kind.__qualname__}")
        if issubclass(kind, enum.Enum):
            return kind, self._methods(kind)
        key: list[Hashable] = [kind]
        for base in filter(_is_users_class, (*kind.__mro__, *type(kind).__mro__)):
            for name in self._watch_equal(tuple, vars(base)):
                is_code = isinstance(vars(base)[name], _CODE) and name != "__repr__"
                if is_code or not name.startswith("__") or not name.endswith("__"):
                    key.append((name, self._key(self._watch(vars(base).get, name))))
        return tuple(key)

    def _methods(self, kind: type) -> Hashable:
        names = [name for name, value in vars(kind).items() if isinstance(value, types.FunctionType | property)]
        return tuple([self._key(self._watch(vars(kind).get, name)) for name in names if not name.startswith("_")])

    def _instance(self, value: Any, kind: type) -> Hashable:
        if not all(base in _TRANSPARENT or is_written_in_python(base) for base in kind.__mro__):
            raise _Opaque(f"a {kind.__qualname__}")
        key = [self._key(kind)]
        if isinstance(value, (tuple, *_SEQUENCES, *_MAPPINGS)):
            if len(value) > MAX_VALUES:
                raise _Opaque(f"a {kind.__qualname__} of more than {MAX_VALUES} items")
            key += map(self._key, self._watch_items(_items, value))
        if isinstance(value, defaultdict):
            key.append(self._key(self._watch(getattr, value, "default_factory")))
        if kind.__dictoffset__:
            key.append(self._key(self._watch(object.__getattribute__, value, "__dict__")))
        for base in filter(is_written_in_python, kind.__mro__):
            slots = [name for name, slot in vars(base).items() if isinstance(slot, types.MemberDescriptorType)]
            key += [self._key(self._watch(getattr, value, name, _MISSING)) for name in slots]
        return tuple(key)

    def _watch_items(self, read: Callable[[Any], list[Any]], container: Any) -> list[Any]:
        items = read(container)

        def unchanged() -> bool:
            now = read(container)
            return len(now) == len(items) and all(map(operator.is_, now, items))

        self._watch(unchanged)
        return items


_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_CODE = (types.FunctionType, staticmethod, classmethod)


_eras: Memo[Any, tuple[frozenset[Hashable], object]] = Memo(256)


def _era_of(cached: Any, entries: frozenset[Hashable]) -> object:
    """A token that lasts for as long as the cache only gains entries, as it does when the host calls it too."""
    known = _eras.get(cached)
    era = known[1] if known and known[0] <= entries else object()
    _eras.remember(cached, (entries, era))
    return era


def _is_fixed(value: Any) -> bool:
    return all(map(_is_fixed, value)) if type(value) is tuple else type(value) in ATOMS or type(value) is float


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, _MAPPINGS) else list(container)


def _item(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except (LookupError, TypeError):
        return _MISSING


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


@functools.lru_cache(maxsize=1024)
def _is_pure(module: str | None) -> bool:
    package, _, inner = (module or "").lstrip("_").partition(".")
    return package in _PURE_PACKAGES and not (package == "numpy" and inner.startswith("random"))


def _is_users_class(kind: type) -> bool:
    """One made by `exec` or `make_dataclass` claims to come from a module of Python's, which does not have it."""
    is_librarys = _is_pure(kind.__module__) and (
        kind.__module__.startswith("emmy.") or getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    )
    return is_written_in_python(kind) and not is_librarys


@functools.lru_cache(maxsize=256)
def _is_plain_record(kind: type) -> bool:
    """A named tuple of the library's, whose methods do not change and which holds nothing but its items."""
    return issubclass(kind, tuple) and _is_pure(kind.__module__) and kind.__dictoffset__ == 0


def constants_key(constants: dict[str, Any], beside: Snapshot | None = None) -> Hashable | None:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0, and is the same for equal functions. None if one is opaque.

    `beside` is the snapshot of the function that gets them.
    """
    key: list[Any] = [*constants]
    others: tuple[Any, ...] = ()
    for value in constants.values():
        kind: Any = type(value)
        if kind in ATOMS or (kind is tuple and _INT.issuperset(map(type, value))):
            key += kind, value
        elif kind is float:
            key += kind, _float_bits(value)
        elif _is_plain_record(kind) and ATOMS.issuperset(kinds := tuple(map(type, value))):
            key += kind, (kinds, value)
        else:
            key.append(Snapshot)
            others += (value,)
    if not others:
        return tuple(key)
    walked = Snapshot(others, beside).key  # in one walk, which tells whether two are the same object
    return None if walked is None else (*key, walked)


NEVER_HOLDS = Snapshot(iter(()))  # an iterator hides its state
