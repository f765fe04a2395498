"""Errors show the user's frames and none of the compiler's, unless EMMY_TRACEBACK=full."""

import os
import sys
from types import FrameType, TracebackType

import emmy.errors
from emmy.errors import EmmyError, Location

_PACKAGE = os.path.dirname(emmy.errors.__file__) + os.sep


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE) or frame.f_globals.get("__name__") == "functools"


def caller() -> Location | None:
    """The line that called into Emmy."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and _is_ours(frame):
        frame = frame.f_back
    return None if frame is None else Location(frame.f_code.co_filename, frame.f_lineno)


def for_user(error: EmmyError) -> EmmyError:
    """The error, made ready to be raised again at the public interface."""
    if error.location is None:
        error.location = caller()
        error.args = (error.message, error.location)
    if os.environ.get("EMMY_TRACEBACK") != "full":
        error.__suppress_context__ = True
        for each in filter(None, (error, error.__cause__)):
            each.__traceback__ = _users_part(each.__traceback__)
    return error


def detached(error: EmmyError) -> EmmyError:
    """A copy to keep. The original's frames would keep the caller's arrays alive."""
    return EmmyError(error.message, error.location)


def _users_part(entry: TracebackType | None) -> TracebackType | None:
    theirs = []
    while entry is not None:
        if not _is_ours(entry.tb_frame):
            theirs.append(entry)
        entry = entry.tb_next
    chain = None
    for kept in reversed(theirs):
        chain = TracebackType(chain, kept.tb_frame, kept.tb_lasti, kept.tb_lineno)
    return chain
