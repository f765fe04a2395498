"""Warnings, which point at the user's line as errors do."""

import warnings

from emmy.errors import caller


def warn(message: str) -> None:
    warnings.warn_explicit(message, UserWarning, *(caller() or ("emmy", 0)))
