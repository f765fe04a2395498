"""The bounded dictionary behind every cache in memory."""

import contextlib
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Memo(dict[K, V]):
    """Forgets its older half when full. It takes no lock, so a look-up costs what a dict's does and a fork is safe."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def remember(self, key: K, value: V) -> V:
        if len(self) >= self.limit:
            with contextlib.suppress(RuntimeError):  # another thread is writing; the next call will trim
                for old in list(self)[: len(self) - self.limit // 2]:
                    self.pop(old, None)
        self[key] = value
        return value
