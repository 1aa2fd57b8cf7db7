"""Metrics of outputs that are read as they are: embeddings, dense maps, and those of heads that we do not know."""

from collections.abc import Sequence

import numpy as np

from dla_toolkit.loadable.placement import Placement
from dla_toolkit.loadable.task import TaskSpec
from dla_toolkit.tasks.decoding import decode
from dla_toolkit.tasks.metrics.bootstrap import Statistic, ratio
from dla_toolkit.tasks.metrics.tally import PairedMetric, TaskTally, percentage, perfect
from dla_toolkit.types import Array, Feeds

_QUERIES_AT_ONCE = 512


class EmbeddingTally(TaskTally[Array]):
    """Agreement is 100 times the mean cosine. With labels, rank-1 asks if a sample's nearest is of its class."""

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


class DenseTally(TaskTally[Feeds]):
    """Agreement is 100 less the mean error in percent of the float output's range, for the worst of the outputs.

    Of whole numbers, which are labels or indices, it is the percentage that are equal.
    """

    def __init__(self, outputs: Sequence[str] = ()) -> None:
        super().__init__()
        self._outputs = outputs
        self._errors: list[list[tuple[float, float]]] = []

    def read(self, outputs: Feeds, placements: Sequence[Placement] | None = None) -> list[Feeds]:
        """Nothing says which axis is the batch's, so a batch is one sample."""
        self._outputs = self._outputs or list(outputs)
        return [{name: outputs[name] for name in self._outputs}]

    def _add(self, of_float: Feeds, of_other: Feeds, label: None) -> float:
        self._outputs = self._outputs or list(of_float)
        self._errors.append([_error_and_range(of_float[name], of_other[name]) for name in self._outputs])
        return max(error / (reach or 1) for error, reach in self._errors[-1])

    def _by_output(self, weights: Array) -> Array:
        errors, ranges = np.array(self._errors).transpose(2, 0, 1)
        return np.asarray(100 * np.maximum(1 - ratio(weights @ errors, weights @ ranges), 0))

    def _agreement(self) -> Statistic:
        return lambda weights: self._by_output(weights).min(axis=1)

    def _besides(self) -> list[PairedMetric]:
        def of_output(index: int) -> Statistic:
            return lambda weights: self._by_output(weights)[:, index]

        each = [
            PairedMetric(f"agreement of {name}", perfect, of_output(index)) for index, name in enumerate(self._outputs)
        ]
        return each if len(each) > 1 else []


def _error_and_range(wanted: Array, got: Array) -> tuple[float, float]:
    if wanted.shape != got.shape:
        return 1.0, 1.0
    if not wanted.size or wanted.dtype.kind != "f":
        return (float(np.mean(wanted != got)), 1.0) if wanted.size else (0.0, 0.0)
    finite = np.isfinite(wanted)
    if not finite.all():
        return _error_and_range(wanted[finite], got[finite])
    error = float(np.abs(got.astype(np.float32) - wanted).mean(dtype=np.float64))
    # A single value has no range but its size.
    reach = float(wanted.max()) - float(wanted.min()) or float(np.abs(wanted).max()) or error
    return (error, reach) if np.isfinite(error) else (1.0, 1.0)
