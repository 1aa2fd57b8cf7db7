"""Metrics of detectors, with or without masks, keypoints or angles: mAP, agreement, and what changes in use."""

from collections.abc import Callable, Sequence
from dataclasses import replace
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
from dla_toolkit.tasks.metrics.average_precision import CocoCurves, Matches, expected_area, match
from dla_toolkit.tasks.metrics.bootstrap import RESAMPLES, Statistic
from dla_toolkit.tasks.metrics.changes import Changes, ChangeTally
from dla_toolkit.tasks.metrics.overlap import SAME_OBJECT, Objects, OverlapKind, assign, overlaps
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
_VISIBLE = 0.5


class DetectorResult(NamedTuple):
    """What a detector gave for one picture, selected in three ways."""

    found: Objects
    """As a program would, with one class for a box, but down to a low confidence."""
    candidates: Objects
    """The best before NMS."""
    validated: Objects | None
    """As validation does, for mAP."""


class DetectionTally(TaskTally[DetectorResult]):
    """The tally of a detector, whose labels are `Objects`. They are scored as COCO does, by all that both sides have.

    Agreement rests on expected AP. Each candidate of the float model is taken to be a hit with the chance that its
    confidence states, so that, as with labels, a doubtful one matters little and only the ranking counts. After NMS,
    every swap of two near-equal candidates would count as a loss, which labels show that it is not.
    """

    def __init__(self, task: TaskSpec, rule: SelectionRule = IN_USE, decoder: UsersDecoder | None = None) -> None:
        super().__init__()
        self._iou, self._decoder = rule.iou or 0.0, decoder
        self._task, self._confidence, self._geometry = task, rule.confidence, GEOMETRY[task.kind]
        self._least = min(_LEAST_COMPARED, rule.confidence)
        self._chances: tuple[list[tuple[Array, Array]], ...] = [], []
        self._changes = ChangeTally(rule.confidence, "corners" if task.kind == "obb" else "box")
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
        self._add_chances(self._compared(of_float.candidates), self._compared(of_other.candidates))
        return self._changes.add(self._compared(of_float.found), self._compared(of_other.found))

    def _add_chances(self, first: Objects, second: Objects) -> None:
        overlap = overlaps(second, first, self._geometry)
        if first.masks is not None and second.masks is not None:  # An empty mask overlaps nothing, not even its twin.
            empty = np.outer([not m.pixels.any() for m in second.masks], [not m.pixels.any() for m in first.masks])
            overlap = np.where(empty, overlaps(second, first, "box"), overlap)
        belief = np.where(first.confidence >= min(_LEAST_BELIEVED, self._confidence), first.confidence, 0.0)
        belief[int(_BELIEVED_SHARE * _MOST_CANDIDATES[self._geometry]) :] = 0
        self._chances[0].append((first.confidence, belief))
        self._chances[1].append((second.confidence, assign(belief * _quality(overlap, self._geometry))[1]))

    def _compared(self, found: Objects) -> Objects:
        """The detections that are compared. A box with no area is left out: it would not overlap even its twin."""
        has_area = (found.xyxy[:, 2:] > found.xyxy[:, :2]).all(axis=1)
        return found.take(np.flatnonzero(has_area & (found.confidence >= self._least)))

    def lost_and_gained(self, of_float: Detections, of_other: Detections) -> tuple[Array, Array]:
        """The boxes that only the float model has at the working threshold, and those that only the other has."""
        first, second = (self._compared(_as_objects(replace(each, masks=None))) for each in (of_float, of_other))
        return self._changes.lost_and_gained(first, second)

    def changes(self, resamples: int = RESAMPLES) -> Changes:
        """The detections lost and gained at the working threshold, and the shift in confidence."""
        return self._changes.totals(self._task.class_names, resamples)

    @property
    def has_too_few(self) -> bool:
        return super().has_too_few or self._changes.found < FEWEST_SAMPLES

    @property
    def is_silent(self) -> bool:
        return not self._changes.found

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
    quality, is_same = np.zeros_like(overlap), overlap >= SAME_OBJECT
    quality[is_same] = 1 - _COST_OF_ERROR * (1 - overlap[is_same]) ** (1 if geometry == "keypoints" else 2)
    return quality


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
