"""What becomes of a float model's detections at the working threshold: lost, gained, or shifted in confidence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dla_toolkit.tasks.metrics import bootstrap
from dla_toolkit.tasks.metrics.bootstrap import ConfidenceInterval, ratio
from dla_toolkit.tasks.metrics.overlap import SAME_OBJECT, Objects, OverlapKind, assign, overlaps
from dla_toolkit.types import Array


@dataclass(frozen=True)
class ClassChange:
    """What became of one class's detections at the working threshold. `found` are the float model's."""

    class_id: int
    name: str
    found: int
    lost: int
    gained: int
    confidence_shift: float

    @property
    def harm(self) -> float:
        """The loss against what chance might do, so that neither the commonest class nor a lone detection leads.

        A gain makes up for only half a loss, since it may be the same object in the wrong place.
        """
        return float((self.lost - self.gained / 2) / np.sqrt(self.found + 1))


@dataclass(frozen=True)
class Changes:
    """What became of the `found` detections that the float model has above `confidence`.

    The intervals of `lost` and `gained` are in percent of those. `classes` starts with those that lose most.
    """

    confidence: float
    found: int
    lost: int
    gained: int
    confidence_shift: float
    lost_interval: ConfidenceInterval
    gained_interval: ConfidenceInterval
    confidence_shift_interval: ConfidenceInterval
    classes: list[ClassChange]


class _Outcomes(NamedTuple):
    """What became of both models' detections at the working threshold, with a row for each."""

    picture: Array
    class_id: Array
    found: Array
    lost: Array
    gained: Array
    paired: Array
    shift: Array


class ChangeTally:
    """Pairs the float model's detections with another's, picture by picture. Both reach below `confidence`."""

    def __init__(self, confidence: float, geometry: OverlapKind) -> None:
        self._confidence, self._geometry = confidence, geometry
        self._outcomes: list[_Outcomes] = []
        self.found = 0
        """The float model's detections above the threshold."""

    def add(self, first: Objects, second: Objects) -> float:
        """Counts a picture, and says how much it changed."""
        before, partner, lost, gained = self._pair(first, second)
        shift = np.where(partner >= 0, np.append(second.confidence, 0)[partner] - first.confidence[before], 0)
        found, lost, paired, shift = (
            np.append(column, np.zeros(len(gained))) for column in (np.ones(len(before)), lost, partner >= 0, shift)
        )
        class_id = np.append(first.class_id[before], second.class_id[gained])
        picture = np.full(len(class_id), len(self._outcomes))
        self._outcomes.append(_Outcomes(picture, class_id, found, lost, 1 - found, paired, shift))
        self.found += len(before)
        # Against the root of their number, or the most crowded pictures would always seem to change most.
        change = np.abs(shift) + self._confidence * (lost + 1 - found)
        return float(change.sum() / np.sqrt(len(change) + 1))

    def lost_and_gained(self, first: Objects, second: Objects) -> tuple[Array, Array]:
        before, _, lost, gained = self._pair(first, second)
        return first.xyxy[before[lost]], second.xyxy[gained]

    def totals(self, names: Mapping[int, str], resamples: int) -> Changes:
        outcomes, pictures = _Outcomes(*map(np.concatenate, zip(*self._outcomes, strict=True))), len(self._outcomes)

        def span(part: Array, whole: Array) -> ConfidenceInterval:
            parts, wholes = (np.bincount(outcomes.picture, column, pictures) for column in (part, whole))
            return bootstrap.interval(lambda weights: ratio(weights @ parts, weights @ wholes), pictures, resamples)

        def sums(rows: Array | slice) -> tuple[int, int, int, float]:
            found, lost, gained, paired, shift = (column[rows].sum() for column in outcomes[2:])
            return int(found), int(lost), int(gained), float(shift / max(paired, 1))

        classes = [
            ClassChange(number, names.get(number, str(number)), *sums(outcomes.class_id == number))
            for number in np.unique(outcomes.class_id).tolist()
        ]
        classes.sort(key=lambda each: -each.harm)
        spans = span(100 * outcomes.lost, outcomes.found), span(100 * outcomes.gained, outcomes.found)
        return Changes(self._confidence, *sums(slice(None)), *spans, span(outcomes.shift, outcomes.paired), classes)

    def _pair(self, first: Objects, second: Objects) -> tuple[Array, Array, Array, Array]:
        """The float model's rows in use, the other's row for each or -1, which are lost, and the rows gained."""
        overlap = overlaps(second, first, self._geometry)
        before, after = (np.flatnonzero(each.confidence > self._confidence) for each in (first, second))
        same = np.where(overlap >= SAME_OBJECT, overlap, 0)[:, before].T
        partner = assign(same[:, after])[0]
        lost, gained = partner < 0, np.setdiff1d(after, after[partner[partner >= 0]])
        partner[~lost] = after[partner[~lost]]
        same[:, after] = 0  # One that is lost has often just sunk below the threshold, which is a shift too.
        partner[lost] = assign(same[lost])[0]
        return before, partner, lost, gained
