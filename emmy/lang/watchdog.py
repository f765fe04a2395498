"""Stops Python that runs on and on while it traces nothing, as `while True: pass` does.

A trace function would slow every trace and displace debuggers, so a second thread watches this one's CPU time.
"""

import contextlib
import ctypes
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator

_TICK = 0.05  # seconds between looks at the clock
_MOST_EXCUSED = 15.0  # seconds


class OutOfTime(BaseException):
    """Not an Exception, so that a kernel's own `except Exception` lets it pass."""


@contextlib.contextmanager
def cpu_time_limit(allowed_seconds: Callable[[], float], is_excused: Callable[[], bool]) -> Iterator[None]:
    """Raises OutOfTime in the block, once this thread has spent that long in it.

    Up to a point, it leaves out the time that is excused or goes to imports, which a large model or package makes long.
    """
    thread, done = threading.get_ident(), threading.Event()
    clock = _clock_of(thread)

    def watch(start: float) -> None:
        before, modules, excused = start, len(sys.modules), 0.0
        while not done.wait(_TICK):
            now = clock()
            if is_excused() or len(sys.modules) > modules:
                excused += now - before
            before, modules = now, len(sys.modules)
            if now - start > allowed_seconds() + min(excused, _MOST_EXCUSED):
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(OutOfTime))
                return  # a second one could land outside the block

    watcher = threading.Thread(target=watch, args=[clock()], name="emmy watchdog", daemon=True)
    with contextlib.suppress(RuntimeError):  # no thread can start while the interpreter exits
        watcher.start()
    try:
        yield
    finally:
        done.set()
        if watcher.is_alive():
            watcher.join()


def _clock_of(thread: int) -> Callable[[], float]:
    if hasattr(time, "pthread_getcpuclockid"):
        return functools.partial(time.clock_gettime, time.pthread_getcpuclockid(thread))
    return time.process_time
