"""What a tuning found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from emmy.errors import EmmyError

Configuration = dict[str, Any]


class Trial(NamedTuple):
    configuration: Configuration
    microseconds: float | None = None  # None where it was not timed
    problem: str | None = None  # why it was skipped


@dataclass(frozen=True, repr=False)
class Tuning:
    """One trial for each configuration, in the order given. It prints as a table."""

    kernel: str
    card: str | None  # None where nothing was timed
    trials: list[Trial]

    @property
    def best(self) -> Trial:
        """The fastest, or with no times the first, of those that were not skipped."""
        return min((trial for trial in self.trials if trial.problem is None), key=lambda it: it.microseconds or 0)

    @property
    def winner(self) -> Configuration:
        return dict(self.best.configuration)

    def __repr__(self) -> str:
        width, best = max(len(label(trial.configuration)) for trial in self.trials), self.best
        lines = [f"{self.kernel} on {self.card}" if self.card else f"{self.kernel}, not timed"]
        for trial in sorted(self.trials, key=lambda it: (it.problem is not None, it.microseconds or 0)):
            outcome = "" if trial.microseconds is None else f"{trial.microseconds:9.1f} us"
            outcome = f"skipped: {trial.problem}" if trial.problem else outcome
            lines.append(f"{'*' if trial is best else ' '} {label(trial.configuration):{width}}  {outcome}".rstrip())
        return "\n".join(lines)


def label(configuration: Configuration) -> str:
    pairs = (f"{name}={getattr(value, '__name__', None) or repr(value)}" for name, value in configuration.items())
    return " ".join(pairs) or "the defaults"


def detached(error: EmmyError) -> EmmyError:
    """A copy to keep. The original's frames would keep the caller's arrays alive."""
    return EmmyError(error.message, error.location)
