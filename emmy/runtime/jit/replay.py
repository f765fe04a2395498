"""Launch replay: runs a host function for each layout of its arguments, and then only repeats its launches.

Choosing tiles and checking arguments takes the host longer than a short prompt's kernels take the GPU. A CUDA graph
would be tied to addresses; a recording is not, so all the layers of a model share one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from emmy.errors import EmmyError, Function, entry_point
from emmy.lang.host.guard import NEVER_HOLDS, Guard
from emmy.runtime.arrays.dispatch import view
from emmy.runtime.cuda.launching import Ready
from emmy.runtime.jit.devices import RECORDER
from emmy.runtime.jit.options import scope, situation
from emmy.runtime.jit.pass_keys import PassWatch
from emmy.runtime.jit.recording import Capture, Recording, Unrepeatable, current_capture
from emmy.runtime.jit.warm import describe_call, is_array
from emmy.runtime.memo import Memo

_MOST_PLACEMENTS = 4  # recordings of one layout, which differ in alignment or overlap
_CALLS_BEFORE_A_RETRY = 256


@entry_point
def replayed(function: Function, *, after: int = 3) -> Function:
    """Makes an entry point whose warm calls on GPU arrays skip its Python, and only allocate and launch.

    What it launches must follow from its arguments and the options alone, and all that it does with memory must be
    `emmy.view`, `emmy.empty` and kernels. Work done by PyTorch, or a changed global, a kernel's too, would be missed.
    A recording costs several calls, so `after` calls that are alike run as they are before one is made.
    """
    if not callable(function):
        raise EmmyError(f"emmy.replayed takes a function, not {function!r}.")
    if type(after) is not int or after < 0:
        raise EmmyError(f"after={after!r} is not valid: use an integer, zero or more.")
    history = _History(function, after)
    recordings, prepared = history.recordings, history.prepared

    @functools.wraps(function)
    def call(*given: Any, **keywords: Any) -> Any:
        try:
            values = (*keywords.values(), *given) if keywords else given  # an epilogue then ends the look at once
            facts = [situation(), *keywords]
            # An enclosing recording must see each launch.
            if current_capture() or (addresses := describe_call(values, facts)) is None:
                return function(*given, **keywords)
            for recording in recordings.get(key := tuple(facts), ()):
                if recording.passes.holds() and (results := recording.replay(values, addresses, prepared)):
                    return results[0]
            return history.run(key, values, given, keywords)
        except EmmyError as error:
            error.for_user()
            raise

    return cast(Function, call)


class _History:
    """What one function has been called with. It holds no array."""

    def __init__(self, function: Callable[..., Any], after: int) -> None:
        self.recordings: Memo[Any, Sequence[Recording]] = Memo(1024)
        self.prepared: Memo[Any, list[Ready]] = Memo(4096)
        self._function, self._after = function, after
        self._waits: Memo[int, int] = Memo(4096)  # calls until the next recording, by the key's hash
        self._passes: PassWatch | Guard = NEVER_HOLDS

    def run(self, key: Any, values: Sequence[Any], given: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """For a call that no recording serves."""
        if wait := self._waits.get(mark := hash(key), self._after):
            self._waits.remember(mark, wait - 1)
            return self._function(*given, **keywords)
        kept = [recording for recording in self.recordings.get(key, ()) if recording.passes.holds()]
        if RECORDER in dict(scope.get()) or len(kept) >= _MOST_PLACEMENTS:
            return self._function(*given, **keywords)
        try:
            arrays = {at: view(value) for at, value in enumerate(values) if is_array(value)}
        except EmmyError:  # left to the function, which knows the argument's name
            arrays = {}
        if not arrays or any(array.ordinal is None for array in arrays.values()):
            self._waits.remember(mark, _CALLS_BEFORE_A_RETRY)
            return self._function(*given, **keywords)
        if not (passes := self._passes).holds():
            passes = self._passes = PassWatch()
        capture = Capture()
        with capture.running():
            result = self._function(*given, **keywords)
        try:
            self.recordings.remember(key, [*kept, Recording(values, arrays, capture, result, passes)])
            self._waits.pop(mark, None)
        except Unrepeatable:
            self._waits.remember(mark, _CALLS_BEFORE_A_RETRY)
        return result
