"""Average precision: COCO's against labels, and its expected value against a float model's beliefs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dla_toolkit.tasks.metrics.bootstrap import ratio
from dla_toolkit.types import Array

THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_HIT, _IGNORED = 1, 2  # A miss is 0.


class Matches(NamedTuple):
    """One picture's detections, each with its outcome at every IoU threshold."""

    class_id: Array
    confidence: Array
    outcomes: Array


def match(overlaps: Array, ignored: Array, crowd: Array) -> Array:
    """COCO's greedy matching, which gives each detection's outcome at every threshold.

    `overlaps` has a row for each detection, the most confident first, and a column for each label, and is 0 between
    classes. A label that counts is preferred, and a crowd can be matched many times.
    """
    rows, columns = np.nonzero(overlaps >= THRESHOLDS[0])
    near = overlaps[rows, columns]
    passed = (1 << np.searchsorted(THRESHOLDS, near, side="right")) - 1  # A set of thresholds is a bit for each.
    pairs = np.array([rows, columns, passed, ignored[columns], crowd[columns]]).T
    hits, excused, taken = [0] * len(overlaps), [0] * len(overlaps), [0] * overlaps.shape[1]
    for row, column, levels, is_ignored, is_crowd in pairs[
        np.lexsort((-columns, -near, ignored[columns], rows))
    ].tolist():
        free = levels & ~(hits[row] | excused[row] | taken[column])
        (excused if is_ignored else hits)[row] |= free
        taken[column] |= 0 if is_crowd else free
    is_hit, is_excused = np.array([hits, excused], np.int16)[..., None] >> np.arange(len(THRESHOLDS)) & 1
    return np.asarray(_HIT * is_hit + _IGNORED * is_excused, np.int8)


class CocoCurves:
    """Each class's detections over all pictures, ranked once so that any weighting of the pictures is quick to score.

    `labelled` has, for each picture, the classes of its labels that count.
    """

    def __init__(self, pictures: Sequence[Matches], labelled: Sequence[Array]) -> None:
        class_id, confidence, outcomes = (np.concatenate(column) for column in zip(*pictures, strict=True))
        picture = _picture_numbers([each.class_id for each in pictures])
        label_class, label_picture = np.concatenate(labelled), _picture_numbers(labelled)
        self.classes: list[int] = np.unique(label_class).tolist()
        ranked = np.argsort(-confidence, kind="stable")
        ranked_class = class_id[ranked]
        self._curves = []
        for number in self.classes:
            rows = ranked[ranked_class == number]
            levels = [(np.flatnonzero(level == _HIT), np.flatnonzero(level == _IGNORED)) for level in outcomes[rows].T]
            self._curves.append((label_picture[label_class == number], picture[rows], levels))

    def by_class(self, weights: Array, levels: slice = slice(None)) -> tuple[Array, Array]:
        """AP over these thresholds, and whether any label was drawn, each with a row for a class."""
        counts = np.ascontiguousarray(weights.T, np.int32)
        precisions, present = (np.zeros((len(self.classes), len(weights))) for _ in range(2))
        for index, (labels, pictures, outcomes) in enumerate(self._curves):
            total, drawn = counts[labels].sum(axis=0), counts[pictures]
            rank = drawn.cumsum(axis=0, dtype=np.int32)
            precisions[index] = np.mean([_area(drawn, rank, total, *level) for level in outcomes[levels]], axis=0)
            present[index] = total > 0
        return precisions, present

    def mean(self, weights: Array, levels: slice = slice(None)) -> Array:
        """mAP, from 0 to 100."""
        precisions, present = self.by_class(weights, levels)
        return 100 * ratio(precisions.sum(axis=0), present.sum(axis=0))


def _area(drawn: Array, rank: Array, total: Array, hits: Array, ignored: Array) -> Array:
    """AP: the mean over 101 recalls of the best precision at that recall or beyond. Only a hit can raise either."""
    found, seen = drawn[hits].cumsum(axis=0), rank[hits]
    if ignored.size:
        seen = seen - np.pad(drawn[ignored].cumsum(axis=0), ((1, 0), (0, 0)))[np.searchsorted(ignored, hits)]
    envelope = np.maximum.accumulate((found / np.maximum(seen, 1))[::-1], axis=0)[::-1]
    reached = np.searchsorted(_RECALLS, (found / np.maximum(total, 1)).T, side="right").T
    return np.asarray((np.diff(reached, axis=0, prepend=0) * envelope).sum(axis=0) / len(_RECALLS))


def expected_area(pictures: Sequence[tuple[Array, Array]]) -> Array:
    """The expected sum of the precision at every hit, which is AP times the number of objects, as each picture's share.

    `pictures` has the confidences of each one's detections, and their chances of being hits. All classes are in one
    ranking. A share is the derivative by the picture's weight, so a weighted sum scores a resample to first order.
    """
    confidence, chance = (np.concatenate(column) for column in zip(*pictures, strict=True))
    ranked = np.argsort(-confidence, kind="stable")
    chance, rank = chance[ranked].astype(np.float64), np.arange(1, len(ranked) + 1)
    precision = chance.cumsum() / rank
    helped, hindered = (np.cumsum(each[::-1])[::-1] for each in (chance / rank, chance * precision / rank))
    shares = chance * (precision + helped) - hindered
    return np.bincount(_picture_numbers([each for each, _ in pictures])[ranked], shares, len(pictures))


def _picture_numbers(pictures: Sequence[Array]) -> Array:
    return np.repeat(np.arange(len(pictures)), [len(each) for each in pictures])
