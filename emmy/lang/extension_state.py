"""The state of objects that are written in C, which have no attributes to show it in."""

import contextlib
import contextvars
import ctypes
import functools
import gc
import io
import itertools
import math
import os
import queue
import random
import sys
import weakref
import zlib
from collections.abc import Iterator
from types import CellType, FunctionType, GeneratorType
from typing import Any

import numpy as np

CACHE = type(functools.cache(len))
LARGEST_WATCHED_BUFFER = 1 << 24  # bytes
_IS_MADE_AT_RUN_TIME, _IS_IMMUTABLE = 1 << 9, 1 << 8  # in a type's __flags__
# Their objects are either seen through elsewhere, or constant, or give nothing back to a kernel.
_UNDERSTOOD = sys.stdlib_module_names | {"emmy", "numpy", "ml_dtypes", "torch", "cupy"}


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def is_written_in_python(kind: type) -> bool:
    """Such a class keeps all its own state in attributes. An extension's type has room for more than its slots."""
    if kind.__flags__ & (_IS_MADE_AT_RUN_TIME | _IS_IMMUTABLE) != _IS_MADE_AT_RUN_TIME:
        return False
    return "__slots__" in vars(kind) or kind.__basicsize__ <= (kind.__base__ or object).__basicsize__ + 16


def state_of(thing: Any) -> list[Any] | None:
    """Values that change whenever the object does. None if it offers no way to tell."""
    package = package_of(type(thing).__module__)
    if isinstance(thing, random.Random):
        return None if isinstance(thing, random.SystemRandom) else [random.Random.getstate(thing)[1]]
    if package == "numpy" and type(thing).__module__.startswith("numpy.random"):
        return _numpy_generator_state(thing)
    if package == "torch":
        return _torch_state(thing)
    if isinstance(thing, np.nditer):
        with contextlib.suppress(ValueError):  # it has ended
            return [thing.iterindex]
    if isinstance(thing, weakref.ref):
        return [weakref.ref.__call__(thing)]
    if isinstance(thing, CellType):
        return gc.get_referents(thing)
    if isinstance(thing, contextvars.ContextVar):
        return [thing.get(None)]
    if isinstance(thing, queue.SimpleQueue):
        return [thing.qsize()]
    if isinstance(thing, io.IOBase):
        return _file_state(thing)
    if package in ("_hashlib", "_blake2", "_md5", "_sha1", "_sha2", "_sha3") and hasattr(thing, "digest_size"):
        return [thing.digest() if thing.digest_size else thing.digest(16)]
    with contextlib.suppress(Exception), memoryview(thing) as buffer:  # most objects are no buffer
        position = [thing.tell()] if package == "mmap" else []
        return [zlib.crc32(buffer.tobytes()), *position] if buffer.nbytes <= LARGEST_WATCHED_BUFFER else position
    return _pickled_state(thing) if _is_foreign(type(thing)) else []


def cache_entries(cached: Any) -> list[tuple[Any, Any]]:
    """The arguments and results that `functools.lru_cache` holds, which only the garbage collector can list."""
    _, *held = gc.get_referents(cached)  # its own type comes first
    info = cached.cache_info()
    if info.maxsize is None:
        return list(held[0].items())
    # A bounded cache lists each of its links as arguments, result and the link's type, in the order of their use.
    held = [each for each in held if not (isinstance(each, type) and each.__name__ == "_lru_list_elem")]
    entries = list(zip(held[::2], held[1::2], strict=False))[: info.currsize]
    return sorted(entries, key=lambda entry: id(entry[0]))


def iterator_position(iterator: Iterator[Any]) -> Any:
    """An iterator of Python's own has no other way to show it than the fields of its C struct."""
    header = object.__basicsize__
    return ctypes.string_at(id(iterator) + header, type(iterator).__basicsize__ - header)


def hides_state(thing: Any) -> bool:
    """Whether to use it at all may be to change it unseen."""
    if isinstance(thing, Iterator) and not isinstance(thing, GeneratorType | io.IOBase | itertools.repeat):
        return not any(isinstance(vars(base).get("__next__"), FunctionType) for base in type(thing).__mro__)
    return not isinstance(thing, np.ndarray) and not callable(thing) and state_of(thing) is None


def shared_state(module: Any, names: frozenset[str]) -> Any:
    """What a library's functions of these names keep for the whole process, or None."""
    if module is random:
        return random.getstate()[1]
    if module is os and "environ" in names:
        return tuple(os.environ.items())
    if module is np.__dict__.get("random") or (module is np and "random" in names):
        return tuple(_numpy_generator_state(np.random.rand.__self__) or ())  # type: ignore[attr-defined]
    if module.__name__ == "torch" and any(name.startswith(("rand", "normal", "bernoulli")) for name in names):
        return bytes(module.get_rng_state().tolist())
    return None


def _is_foreign(kind: type) -> bool:
    return any(
        package_of(base.__module__) not in _UNDERSTOOD for base in kind.__mro__ if not is_written_in_python(base)
    )


def _numpy_generator_state(thing: Any) -> list[Any] | None:
    if isinstance(thing, np.random.RandomState):
        return _pickled_state(thing.get_state(legacy=False))
    return _pickled_state(getattr(getattr(thing, "bit_generator", thing), "state", None))


def _torch_state(thing: Any) -> list[Any]:
    if type(thing).__name__ == "Generator":
        return [bytes(thing.get_state().tolist())]
    with contextlib.suppress(AttributeError, RuntimeError):
        return [thing._version]  # a tensor counts its writes, unless it was made in inference mode
    return []


def _file_state(file: io.IOBase) -> list[Any] | None:
    """Where the next read would start. A log, which is only written or stays at its end, gives nothing back."""
    if file.closed or not file.readable() or file in (sys.stdout, sys.stderr):
        return []
    try:
        position = file.tell()
    except OSError:
        return None
    return [None if file.writable() and position >= _length(file) else position]


def _length(file: io.IOBase) -> float:
    if isinstance(file, io.StringIO | io.BytesIO):
        return len(file.getvalue())
    try:
        return os.fstat(file.fileno()).st_size
    except OSError:
        return math.inf


def _pickled_state(thing: Any) -> list[Any] | None:
    import pickle

    try:
        return [pickle.dumps(thing)]  # only ever compared
    except Exception:  # whatever the extension raises
        return None
