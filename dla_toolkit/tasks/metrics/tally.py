"""What every task's metrics share: a `TaskTally` takes pairs of results, and gives a `Score`."""

import builtins
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from dla_toolkit.loadable.placement import Placement
from dla_toolkit.tasks.metrics import bootstrap
from dla_toolkit.tasks.metrics.bootstrap import RESAMPLES, ConfidenceInterval, Statistic
from dla_toolkit.types import Array, Feeds

AGREEMENT = "agreement"
FEWEST_SAMPLES = 30
"""With fewer, the bootstrap's interval is too narrow, and may have no width at all."""

R = TypeVar("R")


@dataclass(frozen=True)
class Score:
    """A metric, from 0 to 100, of the float model and of the other. `interval` holds `difference` with 95% chance."""

    metric: str
    float: builtins.float
    other: builtins.float
    difference: builtins.float
    interval: ConfidenceInterval
    samples: int

    @property
    def loss(self) -> builtins.float:
        return -self.difference


class PairedMetric(NamedTuple):
    """A figure by name, as a statistic of each model."""

    name: str
    of_float: Statistic
    of_other: Statistic


class ClassScore(NamedTuple):
    """The first metric on one class, and how many labels that rests on."""

    class_id: int
    labels: int
    float: builtins.float
    other: builtins.float


class TaskTally(ABC, Generic[R]):
    """The running account from which a task's metrics are computed.

    Keeps a few numbers for each sample, and never the outputs themselves. Give all samples labels, or none.
    """

    def __init__(self) -> None:
        self.samples = 0
        self.is_labelled = False

    @abstractmethod
    def read(self, outputs: Feeds, placements: Sequence[Placement] | None = None) -> list[R]:
        """A batch's outputs by name, as a result for each sample, which can be kept and added many times.

        With `placements` there is one result for each, in its frame's pixels, as labels are.
        """

    def add(self, of_float: Sequence[R], of_other: Sequence[R], labels: Sequence[Any] | None = None) -> list[float]:
        """Counts a batch, and says how much each of its samples changed."""
        self.is_labelled = labels is not None
        self.samples += len(of_float)
        samples = zip(of_float, of_other, [None] * len(of_float) if labels is None else labels, strict=True)
        return [self._add(*sample) for sample in samples]

    def score(self, resamples: int = RESAMPLES) -> Score:
        """The task's figure. With no resamples, its interval has no width."""
        return self._scored(self._metrics()[0], resamples)

    def scores(self, resamples: int = RESAMPLES) -> list[Score]:
        """The task's figure, and then the others."""
        return [self._scored(metric, resamples) for metric in self._metrics()]

    def class_scores(self) -> list[ClassScore]:
        return []

    @property
    def has_too_few(self) -> bool:
        """Whether even the interval cannot be trusted."""
        return self.samples < FEWEST_SAMPLES

    @property
    def is_silent(self) -> bool:
        """Whether the float model found nothing at all, so that there was nothing to lose."""
        return False

    @abstractmethod
    def _add(self, of_float: R, of_other: R, label: Any) -> float: ...

    @abstractmethod
    def _agreement(self) -> Statistic:
        """The agreement, from 0 to 100, where the other model gives what the float one does."""

    def _by_labels(self) -> list[PairedMetric]:
        return []

    def _besides(self) -> list[PairedMetric]:
        return []

    def _metrics(self) -> list[PairedMetric]:
        by_labels = self._by_labels() if self.is_labelled else []
        return [*by_labels, PairedMetric(AGREEMENT, perfect, self._agreement()), *self._besides()]

    def _scored(self, metric: PairedMetric, resamples: int) -> Score:
        name, of_float, of_other = metric
        first, second = bootstrap.on_all(of_float, self.samples), bootstrap.on_all(of_other, self.samples)
        span = second - first, second - first
        if resamples:
            span = bootstrap.interval(lambda weights: of_other(weights) - of_float(weights), self.samples, resamples)
        return Score(name, first, second, second - first, span, self.samples)


def perfect(weights: Array) -> Array:
    return np.full(len(weights), 100.0)


def percentage(values: Any) -> Statistic:
    """The mean over the samples, in percent."""
    column = np.asarray(values, np.float64)
    return lambda weights: 100 * (weights @ column) / weights.sum(axis=1)


def as_agreement(of_other: Array, of_float: Array, usual_score: float) -> Array:
    """Agreement, from the score that each model is expected to have if the float model's beliefs are true.

    A model that scores 40 loses 0.4 points for each 1% of that score. So the share that is kept is raised to the power
    of the task's usual score, which gives that slope near 100, and still gives 0 where nothing is kept.
    """
    return np.asarray(100 * np.clip(bootstrap.ratio(of_other, of_float, 1.0), 0, 1) ** (usual_score / 100))
