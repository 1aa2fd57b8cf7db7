"""Metrics of detectors, with or without masks, keypoints or angles: mAP, agreement, and what changes in use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit._util.options import option
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.placement import Placement
from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.loadable.task import SelectionRule, TaskSpec
from dla_toolkit.tasks import boxes
from dla_toolkit.tasks.decoding import decode, select
from dla_toolkit.tasks.metrics import bootstrap
from dla_toolkit.tasks.metrics.average_precision import CocoCurves, Matches, expected_area, match
from dla_toolkit.tasks.metrics.bootstrap import RESAMPLES, ConfidenceInterval, Statistic, ratio
from dla_toolkit.tasks.metrics.overlap import Objects, OverlapKind, overlaps
from dla_toolkit.tasks.metrics.tally import FEWEST_SAMPLES, ClassScore, PairedMetric, TaskTally, as_agreement
from dla_toolkit.tasks.results import Detections
from dla_toolkit.types import Array, Feeds

IN_USE = SelectionRule(confidence=0.25, iou=0.7)
UsersDecoder = Callable[[Any], Detections]
"""As `Predictor` takes it: from one picture's outputs to its candidates, in the input's pixels."""

GEOMETRY: dict[str, OverlapKind] = {"detect": "box", "segment": "mask", "pose": "keypoints", "obb": "corners"}

_METRIC: dict[OverlapKind, str] = {"box": "mAP", "mask": "mask mAP", "keypoints": "pose mAP", "corners": "oriented mAP"}
_MOST_OF_A_CLASS = {"keypoints": 20}  # In one picture. Otherwise COCO counts 100.
_LEAST_FOR_MAP = 0.001
_MOST_CANDIDATES: dict[OverlapKind, int] = {"box": 500, "corners": 200, "mask": 200, "keypoints": 200}
_LEAST_COMPARED = 0.02
# Fewer are believed than are compared, so that one that wavers about these limits is still there.
_LEAST_BELIEVED = 0.05
_BELIEVED_SHARE = 0.6
# These two are fitted to the mAP that YOLOv5n and YOLOX-nano lose to INT8, noisy weights and moved boxes.
_COST_OF_ERROR = 2
_USUAL_MAP = 30
_SAME_OBJECT = 0.5
_VISIBLE = 0.5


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
    """Of the detections of both models at the working threshold, with a row for each."""

    picture: Array
    class_id: Array
    found: Array
    lost: Array
    gained: Array
    paired: Array
    shift: Array


class DetectorResult(NamedTuple):
    """What a detector gave for one picture, selected in three ways."""

    found: Objects
    """As a program would, with one class for a box, but down to a low confidence."""
    candidates: Objects
    """The best before NMS."""
    validated: Objects | None
    """As validation does, for mAP."""


class DetectionTally(TaskTally[DetectorResult]):
    """Labels are `Objects`, and are scored as COCO does, by boxes and by whatever else both sides have.

    Agreement rests on expected AP. Each candidate of the float model is taken to be a hit with the chance that its
    confidence states, so that, as with labels, a doubtful one matters little and only the ranking counts. After NMS,
    every swap of two near-equal candidates would count as a loss, which labels show that it is not.
    """

    def __init__(self, task: TaskSpec, rule: SelectionRule = IN_USE, decoder: UsersDecoder | None = None) -> None:
        super().__init__()
        self._iou, self._decoder = rule.iou or 0.0, decoder
        self._task, self._confidence, self._geometry = task, rule.confidence, GEOMETRY[task.kind]
        self._outline: OverlapKind = "corners" if task.kind == "obb" else "box"
        self._least = min(_LEAST_COMPARED, rule.confidence)
        self._chances: tuple[list[tuple[Array, Array]], ...] = [], []
        self._outcomes: list[_Outcomes] = []
        self._matches: dict[OverlapKind, list[tuple[Matches, Matches, Array]]] = {}

    def in_use(self, outputs: Feeds) -> Detections:
        """What a program would get for the first picture."""
        return self._detect(outputs, self._confidence, self._iou, multi_label=False)[0]

    def _detect(
        self, outputs: Feeds, confidence: float, iou: float, limit: int = IN_USE.limit, multi_label: bool = True
    ) -> list[Detections]:
        if self._decoder is None:
            return decode(self._task, outputs, confidence=confidence, iou=iou, limit=limit, multi_label=multi_label)
        arrays = tuple(np.array(outputs[name]) for name in self._task.outputs)  # It may work in place.
        found = self._decoder(arrays[0] if len(arrays) == 1 else arrays)
        if not isinstance(found, Detections):
            raise InputError(f"{option('decode')} must give Detections, not {type(found).__name__}.", option="decode")
        if {"pose": found.keypoints, "obb": found.xywhr, "segment": found.masks}.get(self._task.kind, found) is None:
            raise InputError(f"{option('decode')} gave only boxes, which is too little for {self._task.kind}.")
        return [select(found.checked(), SelectionRule(confidence=confidence, iou=iou, limit=limit))]

    def read(self, outputs: Feeds, placements: Sequence[Placement] | None = None) -> list[DetectorResult]:
        detect = partial(self._detect, outputs, iou=self._iou)
        candidates = detect(confidence=self._least, iou=1.0, limit=_MOST_CANDIDATES[self._geometry])
        if self._geometry == "mask":  # At half the size they are still finer than the prototypes.
            width, height = self._task.input_size
            half = Placement.of(Preprocess(), (ceil_div(width, 2), ceil_div(height, 2)), (width, height))
            candidates = [each.in_frame(half) for each in candidates]
        found = [replace(each, masks=None) for each in detect(confidence=self._least, multi_label=False)]
        if not placements:
            return [
                DetectorResult(_as_objects(a), _as_objects(b), None) for a, b in zip(found, candidates, strict=True)
            ]
        rows = zip(found, candidates, detect(confidence=_LEAST_FOR_MAP), placements, strict=False)
        return [DetectorResult(*map(_as_objects, (a, b, c.in_frame(placement)))) for a, b, c, placement in rows]

    def _add(self, of_float: DetectorResult, of_other: DetectorResult, label: Objects | None) -> float:
        first, second = of_float.validated, of_other.validated
        if label is not None:
            assert first is not None
            assert second is not None
            has_shapes = {"mask": label.masks, "keypoints": label.keypoints, "corners": label.corners}
            own: list[OverlapKind] = [self._geometry] if has_shapes.get(self._geometry) is not None else []
            for geometry in own if own == ["corners"] else [*own, "box"]:
                self._matches.setdefault(geometry, []).append(_against_labels(first, second, label, geometry))
        self._outcomes.append(outcomes := self._follow(self._compared(of_float.found), self._compared(of_other.found)))
        self._believe(self._compared(of_float.candidates), self._compared(of_other.candidates))
        # Against the root of their number, or the most crowded pictures would always seem to change most.
        change = np.abs(outcomes.shift) + self._confidence * (outcomes.lost + outcomes.gained)
        return float(change.sum() / np.sqrt(len(change) + 1))

    def _believe(self, first: Objects, second: Objects) -> None:
        overlap = overlaps(second, first, self._geometry)
        if first.masks is not None and second.masks is not None:  # An empty mask overlaps nothing, not even its twin.
            empty = np.outer([not m.pixels.any() for m in second.masks], [not m.pixels.any() for m in first.masks])
            overlap = np.where(empty, overlaps(second, first, "box"), overlap)
        belief = np.where(first.confidence >= min(_LEAST_BELIEVED, self._confidence), first.confidence, 0.0)
        belief[int(_BELIEVED_SHARE * _MOST_CANDIDATES[self._geometry]) :] = 0
        self._chances[0].append((first.confidence, belief))
        self._chances[1].append((second.confidence, _assigned(belief * _quality(overlap, self._geometry))[1]))

    def _compared(self, found: Objects) -> Objects:
        """A box with no area would not overlap even its twin."""
        has_area = (found.xyxy[:, 2:] > found.xyxy[:, :2]).all(axis=1)
        return found.take(np.flatnonzero(has_area & (found.confidence >= self._least)))

    def lost_and_gained(self, of_float: Detections, of_other: Detections) -> tuple[Array, Array]:
        """The boxes that only the float model has at the working threshold, and those that only the other has."""
        first, second = (self._compared(_as_objects(replace(each, masks=None))) for each in (of_float, of_other))
        before, _, lost, gained = self._pair(first, second)
        return first.xyxy[before[lost]], second.xyxy[gained]

    def _pair(self, first: Objects, second: Objects) -> tuple[Array, Array, Array, Array]:
        """The float model's rows in use, the other's row for each or -1, which are lost, and the rows gained."""
        overlap = overlaps(second, first, self._outline)
        before, after = (np.flatnonzero(each.confidence > self._confidence) for each in (first, second))
        same = np.where(overlap >= _SAME_OBJECT, overlap, 0)[:, before].T
        partner = _assigned(same[:, after])[0]
        lost, gained = partner < 0, np.setdiff1d(after, after[partner[partner >= 0]])
        partner[~lost] = after[partner[~lost]]
        same[:, after] = 0  # One that is lost has often just sunk below the threshold, which is a shift too.
        partner[lost] = _assigned(same[lost])[0]
        return before, partner, lost, gained

    def _follow(self, first: Objects, second: Objects) -> _Outcomes:
        before, partner, lost, gained = self._pair(first, second)
        shift = np.where(partner >= 0, np.append(second.confidence, 0)[partner] - first.confidence[before], 0)
        found, lost, paired, shift = (
            np.append(column, np.zeros(len(gained))) for column in (np.ones(len(before)), lost, partner >= 0, shift)
        )
        class_id = np.append(first.class_id[before], second.class_id[gained])
        return _Outcomes(np.full(len(class_id), len(self._outcomes)), class_id, found, lost, 1 - found, paired, shift)

    def changes(self, resamples: int = RESAMPLES) -> Changes:
        """The detections lost and gained at the working threshold, and the shift in confidence."""
        outcomes = _Outcomes(*map(np.concatenate, zip(*self._outcomes, strict=True)))

        def span(part: Array, whole: Array) -> ConfidenceInterval:
            parts, wholes = (np.bincount(outcomes.picture, column, self.samples) for column in (part, whole))
            return bootstrap.interval(lambda weights: ratio(weights @ parts, weights @ wholes), self.samples, resamples)

        def totals(rows: Array | slice) -> tuple[int, int, int, float]:
            found, lost, gained, paired, shift = (column[rows].sum() for column in outcomes[2:])
            return int(found), int(lost), int(gained), float(shift / max(paired, 1))

        names = self._task.class_names
        classes = [
            ClassChange(number, names.get(number, str(number)), *totals(outcomes.class_id == number))
            for number in np.unique(outcomes.class_id).tolist()
        ]
        classes.sort(key=lambda each: -each.harm)
        spans = span(100 * outcomes.lost, outcomes.found), span(100 * outcomes.gained, outcomes.found)
        return Changes(self._confidence, *totals(slice(None)), *spans, span(outcomes.shift, outcomes.paired), classes)

    @property
    def _found(self) -> int:
        return int(sum(outcomes.found.sum() for outcomes in self._outcomes))

    @property
    def has_too_few(self) -> bool:
        return super().has_too_few or self._found < FEWEST_SAMPLES

    @property
    def is_silent(self) -> bool:
        return not self._found

    def class_scores(self) -> list[ClassScore]:
        if not self._matches:
            return []
        pictures = next(iter(self._matches.values()))
        curves, labels = _curves(pictures), np.bincount(np.concatenate([labelled for *_, labelled in pictures]))
        first, second = (100 * each.by_class(np.ones((1, self.samples)))[0][:, 0] for each in curves)
        rows = zip(curves[0].classes, first.tolist(), second.tolist(), strict=True)
        return [ClassScore(number, int(labels[number]), *scores) for number, *scores in rows]

    def _agreement(self) -> Statistic:
        of_float, of_other = map(expected_area, self._chances)
        return lambda weights: as_agreement(weights @ of_other, weights @ of_float, _USUAL_MAP)

    def _by_labels(self) -> list[PairedMetric]:
        curves = {_METRIC[geometry]: _curves(pictures) for geometry, pictures in self._matches.items()}
        (name, pair), *_ = curves.items()
        metrics = [PairedMetric(name, *(each.mean for each in pair))]
        metrics += [PairedMetric(f"{name}50", *(partial(each.mean, levels=slice(1)) for each in pair))]
        return metrics + [PairedMetric("box mAP", *(each.mean for each in pair)) for pair in list(curves.values())[1:]]


def _as_objects(found: Detections) -> Objects:
    keypoints = found.keypoints
    if keypoints is not None:
        seen = keypoints[..., 2:] >= _VISIBLE if keypoints.shape[-1] > 2 else np.ones_like(keypoints[..., :1], bool)
        keypoints = np.concatenate([keypoints[..., :2], seen | ~seen.any(axis=1, keepdims=True)], axis=-1)
    masks = list(found.mask_patches()) if found.masks else None
    corners = None if found.xywhr is None else boxes.corners(found.xywhr)
    return Objects(found.xyxy, found.class_id.astype(np.int32), found.confidence, masks, keypoints, corners)


def _quality(overlap: Array, geometry: OverlapKind) -> Array:
    """The share of a candidate's hits that is left to one that overlaps it so much.

    An error adds to the float model's own as independent ones do, so its cost goes by its square. OKS has that already.
    """
    quality, is_same = np.zeros_like(overlap), overlap >= _SAME_OBJECT
    quality[is_same] = 1 - _COST_OF_ERROR * (1 - overlap[is_same]) ** (1 if geometry == "keypoints" else 2)
    return quality


def _assigned(worth: Array) -> tuple[Array, Array]:
    """Each row in turn takes the free column that is worth most to it. Gives those columns, or -1, and their worth."""
    columns, gained, is_free = np.full(len(worth), -1), np.zeros(len(worth)), np.ones(worth.shape[1])
    for row in np.flatnonzero(worth.any(axis=1)):
        column = (offers := worth[row] * is_free).argmax()
        if offers[column] > 0:
            columns[row], gained[row], is_free[column] = column, offers[column], 0
    return columns, gained


def _against_labels(
    first: Objects, second: Objects, labels: Objects, geometry: OverlapKind
) -> tuple[Matches, Matches, Array]:
    ignored = labels.crowds
    if geometry == "keypoints" and labels.keypoints is not None:
        ignored = ignored | ~(labels.keypoints[..., 2] > 0).any(axis=1)

    def matched(found: Objects) -> Matches:
        place = np.tril(found.class_id[:, None] == found.class_id).sum(axis=1)
        found = found.take(np.flatnonzero(place <= _MOST_OF_A_CLASS.get(geometry, 100)))
        return Matches(
            found.class_id, found.confidence, match(overlaps(found, labels, geometry), ignored, labels.crowds)
        )

    return matched(first), matched(second), labels.class_id[~ignored]


def _curves(pictures: Sequence[tuple[Matches, Matches, Array]]) -> tuple[CocoCurves, CocoCurves]:
    first, second, labelled = zip(*pictures, strict=True)
    return CocoCurves(first, labelled), CocoCurves(second, labelled)
