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
# These take long where a kernel names a large package or model, and are no sign of a loop that never ends.
_OVERHEAD = {"importlib._bootstrap", "emmy.lang.rebinding"}
_SHARE_OF_OVERHEAD = 0.1


class OutOfTime(BaseException):
    """Not an Exception, so that a kernel's own `except Exception` lets it pass."""


@contextlib.contextmanager
def cpu_time_limit(allowed_seconds: Callable[[], float]) -> Iterator[None]:
    """Raises OutOfTime in the block, once this thread has spent that long in it."""
    thread, done = threading.get_ident(), threading.Event()
    clock = _clock_of(thread)

    def watch(before: float) -> None:
        spent = 0.0
        while not done.wait(_TICK):
            now = clock()
            spent += (now - before) * (_SHARE_OF_OVERHEAD if _is_in_overhead(thread) else 1)
            before = now
            if spent > allowed_seconds():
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


def _is_in_overhead(thread: int) -> bool:
    """Whether it is importing, or comparing Python's state. Frames outside the block are not its concern."""
    frame = sys._current_frames().get(thread)
    while frame is not None and (module := frame.f_globals.get("__name__")) != "emmy.lang.trace":
        if module in _OVERHEAD:
            return True
        frame = frame.f_back
    return False


def _clock_of(thread: int) -> Callable[[], float]:
    if hasattr(time, "pthread_getcpuclockid"):
        return functools.partial(time.clock_gettime, time.pthread_getcpuclockid(thread))
    return time.process_time
