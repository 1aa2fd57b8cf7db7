"""The paired bootstrap: how much a difference between two models would vary on other samples of the same kind.

A statistic is a function of weights, with a row for each resample and a column for each sample, which say how often
that sample was drawn. Nothing is decoded or matched again, and both models always see the same draw.
"""

from collections.abc import Callable

import numpy as np

from dla_toolkit.types import Array

RESAMPLES = 400
_DRAWS_AT_ONCE = 1 << 16  # Bounds the memory of a statistic, which may hold a value for each resample and detection.
_LEAST_AT_ONCE = 40

Statistic = Callable[[Array], Array]
ConfidenceInterval = tuple[float, float]


def on_all(statistic: Statistic, samples: int) -> float:
    """The statistic with every sample counted once."""
    return float(statistic(np.ones((1, samples)))[0])


def interval(statistic: Statistic, samples: int, resamples: int = RESAMPLES) -> ConfidenceInterval:
    """The 95% percentile interval, widened if need be to hold the statistic itself. It is the same on every run."""
    random, centre = np.random.default_rng(0), on_all(statistic, samples)
    values = [np.array([centre])]
    at_once = max(_DRAWS_AT_ONCE // samples, _LEAST_AT_ONCE)
    for start in range(0, resamples, at_once):
        drawn = random.integers(0, samples, (min(at_once, resamples - start), samples))
        values.append(statistic(np.array([np.bincount(row, minlength=samples) for row in drawn], np.float64)))
    low, high = np.percentile(np.concatenate(values), [2.5, 97.5])
    return min(float(low), centre), max(float(high), centre)


def ratio(part: Array, whole: Array, if_empty: float = 0.0) -> Array:
    """`part / whole`, and `if_empty` where a resample drew nothing to divide by."""
    quotient: Array = np.divide(part, whole, out=np.full(np.broadcast(part, whole).shape, if_empty), where=whole > 0)
    return quotient
