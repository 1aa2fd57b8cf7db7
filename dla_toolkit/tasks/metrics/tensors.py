"""Metrics of outputs that are read as they are: embeddings, dense maps, and those of heads that we do not know."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dla_toolkit.loadable.placement import Placement
from dla_toolkit.loadable.task import TaskSpec
from dla_toolkit.tasks.decoding import decode
from dla_toolkit.tasks.metrics.bootstrap import Statistic, ratio
from dla_toolkit.tasks.metrics.tally import PairedMetric, TaskTally, percentage, perfect
from dla_toolkit.types import Array, Feeds

VARIANCE_KEPT = "variance kept"

_QUERIES_AT_ONCE = 512


class EmbeddingTally(TaskTally[Array]):
    """The tally of an embedding model.

    Agreement is 100 times the mean cosine. With labels, rank-1 asks if a sample's nearest is of its class.
    """

    def __init__(self, task: TaskSpec) -> None:
        super().__init__()
        self._task = task
        self._pairs: list[tuple[Array, Array]] = []
        self._labels: list[int] = []

    def read(self, outputs: Feeds, placements: Sequence[Placement] | None = None) -> list[Array]:
        vectors = [np.nan_to_num(np.ravel(each)).astype(np.float64) for each in decode(self._task, outputs)]
        units = [(each / (np.linalg.norm(each) or 1)).astype(np.float32) for each in vectors]
        return units[: len(placements or units)]

    def _add(self, of_float: Array, of_other: Array, label: int) -> float:
        self._pairs.append((of_float, of_other))
        self._labels.append(label)
        return 1 - _cosine(of_float, of_other)

    def _agreement(self) -> Statistic:
        return percentage([_cosine(*pair) for pair in self._pairs])

    def _by_labels(self) -> list[PairedMetric]:
        labels = np.array(self._labels)
        has_peer = (np.bincount(labels)[labels] > 1).astype(np.float64)

        def rank_1(nearest: Array) -> Statistic:
            return lambda weights: 100 * ratio(weights @ (has_peer * (labels[nearest] == labels)), weights @ has_peer)

        return [PairedMetric("rank-1", *map(rank_1, self._neighbours()))]

    def _besides(self) -> list[PairedMetric]:
        return [PairedMetric("same nearest neighbour", perfect, percentage(np.equal(*self._neighbours())))]

    def _neighbours(self) -> list[Array]:
        return [_nearest(np.array(vectors)) for vectors in zip(*self._pairs, strict=True)]


def _cosine(first: Array, second: Array) -> float:
    return 1.0 if np.array_equal(first, second) else min(float(first @ second), 1.0)


def _nearest(vectors: Array) -> Array:
    found = []
    for start in range(0, len(vectors), _QUERIES_AT_ONCE):
        similarity = vectors[start : start + _QUERIES_AT_ONCE] @ vectors.T
        np.fill_diagonal(similarity[:, start:], -np.inf)
        found.append(similarity.argmax(axis=1))
    return np.concatenate(found)


class _Errors(NamedTuple):
    """One output's errors on one sample: the mean and the float range, and the mean square and the float variance."""

    mean: float
    reach: float
    square: float
    variance: float


_ALL_WRONG = _Errors(1, 1, 1, 1)


class DenseTally(TaskTally[Feeds]):
    """The tally of plain tensors.

    Agreement is 100 less the mean error in percent of the float output's range, for the worst of the outputs. Of whole
    numbers, which are labels or indices, it is the percentage that are equal. An output that is mostly flat, such as a
    detector's scores, could be wiped out at little cost in that. The variance kept (R squared) shows it.
    """

    def __init__(self, outputs: Sequence[str] = ()) -> None:
        super().__init__()
        self._outputs = outputs
        self._errors: list[list[_Errors]] = []

    def read(self, outputs: Feeds, placements: Sequence[Placement] | None = None) -> list[Feeds]:
        """The outputs as one sample, since nothing says which axis is the batch's."""
        self._outputs = self._outputs or list(outputs)
        return [{name: outputs[name] for name in self._outputs}]

    def _add(self, of_float: Feeds, of_other: Feeds, label: None) -> float:
        self._outputs = self._outputs or list(of_float)
        self._errors.append([_errors(of_float[name], of_other[name]) for name in self._outputs])
        return max(each.mean / (each.reach or 1) for each in self._errors[-1])

    def _kept(self, error: str, scale: str) -> Statistic:
        """The percentage of `scale` that `error` leaves, with a column for each output."""
        errors, scales = (
            np.array([[getattr(e, name) for e in row] for row in self._errors]) for name in (error, scale)
        )
        return lambda weights: 100 * np.maximum(1 - ratio(weights @ errors, weights @ scales), 0)

    def _agreement(self) -> Statistic:
        by_output = self._kept("mean", "reach")
        return lambda weights: by_output(weights).min(axis=1)

    def _besides(self) -> list[PairedMetric]:
        by_output = self._kept("square", "variance")
        worst = int(by_output(np.ones((1, self.samples))).argmin())
        name = f"{VARIANCE_KEPT} in {self._outputs[worst]}" if len(self._outputs) > 1 else VARIANCE_KEPT
        return [PairedMetric(name, perfect, lambda weights: by_output(weights)[:, worst])]


def _errors(wanted: Array, got: Array) -> _Errors:
    if wanted.shape != got.shape:
        return _ALL_WRONG
    if not wanted.size or wanted.dtype.kind != "f":
        share = float(np.mean(wanted != got)) if wanted.size else 0.0
        return _Errors(share, 1, share, 1)
    finite = np.isfinite(wanted)
    if not finite.all():
        return _errors(wanted[finite], got[finite])
    error = np.abs(np.subtract(got, wanted, dtype=np.float64))
    mean, square = float(error.mean()), float(np.square(error).mean())
    # A single value has no range but its size.
    reach = float(wanted.max()) - float(wanted.min()) or float(np.abs(wanted).max()) or mean
    variance = float(wanted.var(dtype=np.float64)) or reach**2
    return _Errors(mean, reach, square, variance) if np.isfinite(square) else _ALL_WRONG
