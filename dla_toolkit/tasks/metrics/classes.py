"""Metrics of models that choose a class, for a picture or for each pixel: top-1, mIoU and their agreement."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dla_toolkit.loadable.placement import Placement
from dla_toolkit.loadable.task import TaskSpec
from dla_toolkit.tasks.decoding import decode
from dla_toolkit.tasks.metrics.bootstrap import Statistic, ratio
from dla_toolkit.tasks.metrics.tally import ClassScore, PairedMetric, TaskTally, as_agreement, percentage, perfect
from dla_toolkit.tasks.results import UNSEEN, Classification, Segmentation
from dla_toolkit.types import Array, Feeds

_USUAL_TOP_1 = 100  # Label smoothing leaves a model less sure than it is right, so less would hide some of a loss.
_USUAL_MIOU = 70
_MOST_PIXELS = 128 * 128
"""Agreement reads a larger map on an even grid, so that the float model's probabilities are small enough to keep."""


class _Choice(NamedTuple):
    label: int
    is_same: bool
    expected: tuple[float, float]
    is_first: tuple[bool, ...]
    is_in_five: tuple[bool, ...]


class ClassificationTally(TaskTally[Classification]):
    """The tally of a classifier, whose labels are class numbers.

    Agreement rests on the float model's probability of the class that each model chooses. So a swap of two classes that
    it thought as likely costs nothing, as with labels it costs nothing on average.
    """

    def __init__(self, task: TaskSpec) -> None:
        super().__init__()
        self._task = task
        self._choices: list[_Choice] = []

    def read(self, outputs: Feeds, placements: Sequence[Placement] | None = None) -> list[Classification]:
        results = decode(self._task, outputs)
        return results[: len(placements or results)]

    def _add(self, of_float: Classification, of_other: Classification, label: int) -> float:
        pair, belief = (of_float, of_other), of_float.probabilities
        # Above chance, so that a model that is never sure still shows when it is broken.
        first, second = (float(belief[each.class_id] - belief.mean()) for each in pair)
        hits = (tuple(label in each.top(count).tolist() for each in pair) for count in (1, 5))
        is_same = of_float.class_id == of_other.class_id
        self._choices.append(_Choice(label, is_same, (first, second), *hits))
        return (not is_same) + float(np.abs(belief - of_other.probabilities).max())

    def _agreement(self) -> Statistic:
        of_float, of_other = np.array([each.expected for each in self._choices]).T
        return lambda weights: as_agreement(weights @ of_other, weights @ of_float, _USUAL_TOP_1)

    def _by_labels(self) -> list[PairedMetric]:
        *_, is_first, is_in_five = zip(*self._choices, strict=True)
        columns = {"top-1": is_first} | ({"top-5": is_in_five} if self._task.classes > 5 else {})
        return [PairedMetric(name, *map(percentage, np.transpose(column))) for name, column in columns.items()]

    def _besides(self) -> list[PairedMetric]:
        return [PairedMetric("same class", perfect, percentage([each.is_same for each in self._choices]))]

    def class_scores(self) -> list[ClassScore]:
        if not self.is_labelled:
            return []
        labels, hits = np.array([c.label for c in self._choices]), np.array([c.is_first for c in self._choices])
        groups = ((number, hits[labels == number]) for number in np.unique(labels).tolist())
        return [ClassScore(number, len(group), *(100 * group.mean(axis=0)).tolist()) for number, group in groups]


class PixelClasses(NamedTuple):
    """A semantic model's choices and probabilities on a grid, and its class for each pixel of a labelled frame."""

    chosen: Array
    probabilities: Array | None
    in_frame: Array | None


class SemanticTally(TaskTally[PixelClasses]):
    """The tally of a semantic segmentation model.

    A label is a class for each pixel of the frame, and negative where none counts. Nor does what a crop hides.

    Agreement rests on expected mIoU, with the float model's probabilities in the place of labels.
    """

    def __init__(self, task: TaskSpec) -> None:
        super().__init__()
        self._task, self._classes = task, max(task.classes, 2)
        self._same: list[float] = []
        # For each picture and model, each class's intersection and union.
        self._expected: list[list[Array]] = []
        self._labelled: list[list[Array]] = []

    def read(self, outputs: Feeds, placements: Sequence[Placement] | None = None) -> list[PixelClasses]:
        results = decode(self._task, outputs)
        if not placements:
            return [_on_grid(each, None) for each in results]
        return [_on_grid(each, each.in_frame(at).class_id) for each, at in zip(results, placements, strict=False)]

    def _add(self, of_float: PixelClasses, of_other: PixelClasses, label: Array | None) -> float:
        pair, belief = (of_float, of_other), of_float.probabilities
        if belief is None:
            self._expected.append([self._counts(each.chosen, of_float.chosen) for each in pair])
        else:
            self._expected.append([_expected_counts(each.chosen, belief) for each in pair])
        if label is not None:
            self._labelled.append([self._counts(np.asarray(each.in_frame), label) for each in pair])
        self._same.append(float(np.mean(of_float.chosen == of_other.chosen)))
        return 1 - self._same[-1]

    def _counts(self, chosen: Array, label: Array) -> Array:
        counted = (label >= 0) & (chosen > UNSEEN)
        chosen, label = chosen[counted], label[counted]
        self._classes = max(self._classes, int(chosen.max(initial=0)) + 1, int(label.max(initial=0)) + 1)
        shared, own, other = (np.bincount(v, minlength=self._classes) for v in (label[label == chosen], chosen, label))
        return np.array([shared, own + other - shared, other])

    def _table(self, pictures: list[list[Array]]) -> Array:
        """The counts by model, quantity, picture and class. A model of class numbers may show a new one at any time."""
        table = np.zeros((len(pictures), 2, 3, max(each.shape[1] for pair in pictures for each in pair)))
        for row, pair in zip(table, pictures, strict=True):
            for cell, counts in zip(row, pair, strict=True):
                cell[:, : counts.shape[1]] = counts
        return np.ascontiguousarray(table.transpose(1, 2, 0, 3))

    def _agreement(self) -> Statistic:
        first, second = map(_mean_iou, self._table(self._expected))
        return lambda weights: as_agreement(second(weights), first(weights), _USUAL_MIOU)

    def _by_labels(self) -> list[PairedMetric]:
        table = self._table(self._labelled)
        return [
            PairedMetric("mIoU", *map(_mean_iou, table)),
            PairedMetric("pixel accuracy", *map(_pixel_accuracy, table)),
        ]

    def _besides(self) -> list[PairedMetric]:
        return [PairedMetric("same class", perfect, percentage(self._same))]

    @property
    def is_silent(self) -> bool:
        shared = self._table(self._expected)[0, 0].sum(axis=0)
        return bool(np.count_nonzero(shared) < 2)

    def class_scores(self) -> list[ClassScore]:
        if not self.is_labelled:
            return []
        table = self._table(self._labelled)
        scores, pictures = 100 * ratio(*table.sum(axis=2).transpose(1, 0, 2)[:2]), np.count_nonzero(table[0, 2], axis=0)
        return [ClassScore(n, int(pictures[n]), *scores[:, n].tolist()) for n in np.flatnonzero(pictures).tolist()]


def _on_grid(result: Segmentation, in_frame: Array | None) -> PixelClasses:
    step = math.ceil(math.sqrt(math.prod(result.scores.shape[-2:]) / _MOST_PIXELS))
    subsampled = Segmentation(result.scores[..., ::step, ::step], result.view, are_logits=result.are_logits)
    if subsampled.probabilities is None:
        return PixelClasses(subsampled.scores.astype(np.int16).ravel(), None, in_frame)
    probabilities = np.array(subsampled.probabilities).reshape(len(subsampled.scores), -1)
    return PixelClasses(probabilities.argmax(axis=0).astype(np.int16), probabilities, in_frame)


def _expected_counts(chosen: Array, belief: Array) -> Array:
    shared = np.bincount(chosen, belief[chosen, np.arange(len(chosen))], len(belief))
    own, other = np.bincount(chosen, minlength=len(belief)), belief.sum(axis=1, dtype=np.float64)
    return np.array([shared, own + other - shared, other])


def _mean_iou(counts: Array) -> Statistic:
    """mIoU over the classes that the labels show, so that both models are judged on the same ones."""
    shared, union, labelled = counts

    def statistic(weights: Array) -> Array:
        return 100 * ratio(ratio(weights @ shared, weights @ union).sum(axis=1), (weights @ labelled > 0).sum(axis=1))

    return statistic


def _pixel_accuracy(counts: Array) -> Statistic:
    right, _, pixels = counts.sum(axis=2)
    return lambda weights: 100 * ratio(weights @ right, weights @ pixels)
