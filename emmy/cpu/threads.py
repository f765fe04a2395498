"""Spreads independent pieces of work over the host's cores.

The threads live for one call only, so a forked child inherits no dead pool.
"""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

Item = TypeVar("Item")

_this_thread = threading.local()


def free_cores() -> int:
    """The cores that the caller may use: one, if it is itself a piece of shared work."""
    if getattr(_this_thread, "is_sharing", False):
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def for_each(work: Callable[[Item], None], items: Iterable[Item]) -> None:
    """Calls `work` on each item, in any order. After an exception or Ctrl-C no further item is begun."""
    rest = iter(items)
    first = list(islice(rest, free_cores()))
    pending = chain(first, rest)
    if len(first) <= 1:
        for item in pending:
            work(item)
        return

    taking, stopped = threading.Lock(), threading.Event()

    def take_part() -> None:
        _this_thread.is_sharing = True
        try:
            while not stopped.is_set():
                with taking:
                    taken = list(islice(pending, 1))
                if not taken:
                    return
                work(taken[0])
        finally:
            _this_thread.is_sharing = False
            stopped.set()

    with ThreadPoolExecutor(len(first) - 1, "emmy") as pool:
        others = [pool.submit(take_part) for _ in first[1:]]
        take_part()
    for other in others:
        other.result()
