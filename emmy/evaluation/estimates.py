"""Perplexity and accuracy with standard errors. A sample is the unit, since its tokens are not independent."""

import math
from typing import NamedTuple

import numpy as np


class Scores(NamedTuple):
    """One entry for each sample."""

    loss: np.ndarray  # the summed negative log-likelihood
    tokens: np.ndarray
    correct: np.ndarray  # whether greedy decoding gives the whole last word


class Estimate(NamedTuple):
    value: float
    error: float  # NaN for a single sample


class Statistic(NamedTuple):
    """A value, and each sample's first-order share of its deviation. Subtracting two pairs their samples."""

    value: float
    influence: np.ndarray

    def minus(self, other: "Statistic") -> "Statistic":
        return Statistic(self.value - other.value, self.influence - other.influence)

    def estimate(self) -> Estimate:
        count = len(self.influence)
        return Estimate(self.value, float(self.influence.std(ddof=1)) / math.sqrt(count) if count > 1 else math.nan)


def perplexity(scores: Scores) -> Statistic:
    with np.errstate(over="ignore", invalid="ignore"):  # a model that overflows gets inf or nan, and says so
        mean_loss = scores.loss.sum() / scores.tokens.sum()
        value = float(np.exp(mean_loss))
        return Statistic(value, value * (scores.loss - mean_loss * scores.tokens) / scores.tokens.mean())


def accuracy(scores: Scores) -> Statistic:
    """In per cent."""
    percent = 100.0 * scores.correct
    return Statistic(float(percent.mean()), percent - percent.mean())
