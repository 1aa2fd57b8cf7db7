"""The decoders: from a model's outputs, or a head's cells, to results in the pixels of the model's input."""

import functools
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from dla_toolkit._util.values import checked
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.task import Head, SelectionRule, TaskSpec
from dla_toolkit.tasks.boxes import envelopes, nms, to_xyxy
from dla_toolkit.tasks.cells import FUNCTIONS, Cells, HeadDecoder
from dla_toolkit.tasks.results import Classification, Detections, MapView, Masks, Segmentation, softmax
from dla_toolkit.types import Array

_MOST_CANDIDATES = 30_000
"""Only the best go to NMS, which bounds its time at a threshold near 0."""

_Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Count = Annotated[int, msgspec.Meta(ge=1)]

_head_decoder = functools.lru_cache(maxsize=8)(HeadDecoder)


class Columns(NamedTuple):
    """Where a row of a detector's output has each thing. If the graph selects, the scores are confidence, class."""

    boxes: slice
    objectness: int | None
    scores: slice
    extras: slice

    @classmethod
    def of(cls, task: TaskSpec) -> "Columns":
        start = 4 + task.objectness
        stop = start + (2 if task.selects else task.classes)
        return cls(slice(0, 4), 4 if task.objectness else None, slice(start, stop), slice(stop, None))


def users_rule(confidence: Any, iou: Any, max_detections: Any = 300) -> SelectionRule:
    """The rule that these keywords of a user ask for."""
    return SelectionRule(
        confidence=checked("confidence", confidence, _Fraction),
        iou=checked("iou", iou, _Fraction),
        limit=checked("max_detections", max_detections, _Count),
    )


def check_decoder(decoder: Any) -> None:
    if not (decoder is None or callable(decoder)):
        raise InputError(f"decode is a function of the model's outputs; got {decoder!r:.80}.", option="decode")


def decode(
    task: TaskSpec,
    outputs: Mapping[str, Array],
    *,
    confidence: float = 0.25,
    iou: float = 0.7,
    limit: int = 300,
    multi_label: bool = False,
) -> list[Any]:
    """A result for each picture of the batch: Detections, a Classification or a Segmentation, or else its array."""
    output = np.asarray(outputs[task.outputs[0]])
    if not task.is_detector:
        return decode_plain(task, output, task.class_names)
    table = table_of(task, outputs)
    prototypes = outputs[task.outputs[1]] if task.kind == "segment" else [None] * len(table)
    decoder = TableDecoder(task, SelectionRule(confidence=confidence, iou=iou, limit=limit, multi_label=multi_label))
    return [decoder.from_rows(*each) for each in zip(table, prototypes, strict=True)]


def decode_plain(task: TaskSpec, output: Array, names: Mapping[int, str]) -> list[Any]:
    """`decode` for a task that is no detector's, from its one output."""
    if task.kind == "classify":
        rows = output.reshape(len(output), -1).astype(np.float32)
        return [Classification(_probabilities(task, row), names, row) for row in rows]
    return [_segmentation(task, each, names) for each in output] if task.kind == "semantic" else list(output)


def select(found: Detections, rule: SelectionRule) -> Detections:
    """The detections that the rule keeps. The candidates may be in any order."""
    found = found[np.argsort(-found.confidence, kind="stable")[: np.count_nonzero(found.confidence > rule.confidence)]]
    boxes = found.xyxy if found.xywhr is None else found.xywhr
    return found[slice(rule.limit) if rule.iou is None else nms(boxes, found.class_id, rule.iou, rule.limit)]


def table_of(task: TaskSpec, outputs: Mapping[str, Array]) -> Array:
    """A detector's output as (batch, rows, columns)."""
    table = np.asarray(outputs[task.outputs[0]], np.float32)
    if task.numbered_rows:  # The other pictures' rows get no confidence.
        is_own = table[:, :1] == np.arange(task.numbered_rows)[:, None, None]
        table = table[:, [1, 2, 3, 4, 6, 5]] * is_own
    return table if task.channels_last else table.transpose(0, 2, 1)


def candidates(task: TaskSpec, outputs: Mapping[str, Array]) -> tuple[Array, Array]:
    """Every cell before any threshold: its box as (batch, cells, 4), and its confidences as (batch, cells, classes).

    Boxes are xyxy, or if oriented xywh. The graph must not select by itself.
    """
    table, columns = table_of(task, outputs), Columns.of(task)
    boxes = np.stack([_boxes(task, np.arange(len(rows)), rows[:, columns.boxes]) for rows in table])
    scores = table[..., columns.scores]
    return boxes, scores if columns.objectness is None else scores * table[..., columns.objectness, None]


class TableDecoder:
    """Makes Detections of a detector's own output. What a graph has thinned by itself is only thresholded."""

    def __init__(self, task: TaskSpec, selection: SelectionRule) -> None:
        self._task, self._names, self._columns = task, task.class_names, Columns.of(task)
        iou = selection.iou if task.keeps_every_cell else None
        for_rows = SelectionRule(confidence=selection.confidence, iou=iou, limit=selection.limit)
        self._selection = for_rows if task.selects else selection

    def from_rows(self, rows: Array, prototypes: Array | None) -> Detections:
        columns, least = self._columns, self._selection.confidence
        if self._task.selects:
            confidence, class_id = rows[:, columns.scores].T
            cells = np.flatnonzero(confidence > least)
            cells = cells[np.argsort(-confidence[cells], kind="stable")[:_MOST_CANDIDATES]]
            class_id, confidence = class_id[cells].astype(np.intp), confidence[cells]
        else:
            best = rows[:, columns.scores].max(axis=1) if columns.objectness is None else rows[:, columns.objectness]
            passing = np.flatnonzero(best > least)
            picked, class_id, confidence = self._pick(rows[passing], columns, FUNCTIONS["identity"])
            cells = passing[picked]
        boxes = _boxes(self._task, cells, rows[cells, columns.boxes])
        return self._select(boxes, confidence, class_id, rows[cells, columns.extras], prototypes)

    def _pick(
        self, values: Array, columns: Columns | HeadDecoder, probability: Callable[[Array], Array]
    ) -> tuple[Array, Array, Array]:
        """The candidates, best first: each one's row, class and confidence."""
        scores, least = values[:, columns.scores], self._selection.confidence
        objectness = None if columns.objectness is None else probability(values[:, columns.objectness])
        if self._selection.multi_label:
            every = probability(scores) if objectness is None else probability(scores) * objectness[:, None]
            rows, class_id = np.nonzero(every > least)
            confidence = every[rows, class_id]
        else:
            rows, class_id = np.arange(len(scores)), scores.argmax(axis=1)
            confidence = probability(scores[rows, class_id])
            confidence = confidence if objectness is None else confidence * objectness
        most = self._selection.limit if self._selection.iou is None else _MOST_CANDIDATES
        order = (-confidence).argsort(kind="stable")[: min(most, np.count_nonzero(confidence > least))]
        return rows[order], class_id[order], confidence[order]

    def _select(
        self, boxes: Array, confidence: Array, class_id: Array, extras: Array, prototypes: Array | None
    ) -> Detections:
        task, iou, limit = self._task, self._selection.iou, self._selection.limit
        if task.kind == "obb":
            boxes = np.concatenate([boxes, extras], axis=1)
        kept = slice(limit) if iou is None else nms(boxes, class_id, iou, limit)
        boxes, found = boxes[kept], (confidence[kept], class_id[kept], self._names)
        if task.kind == "obb":
            return Detections(envelopes(boxes), *found, xywhr=boxes)
        if task.keypoint_shape:
            return Detections(boxes, *found, keypoints=extras[kept].reshape(-1, *task.keypoint_shape))
        if prototypes is None:
            return Detections(boxes, *found)
        masks = Masks(extras[kept], np.asarray(prototypes, np.float32), MapView(task.input_size))
        return Detections(boxes, *found, masks=masks)


class CellDecoder(TableDecoder):
    """Makes the same Detections from a head's raw cells, of which it needs only those over its `gate`."""

    def __init__(self, task: TaskSpec, head: Head, selection: SelectionRule) -> None:
        super().__init__(task, selection)
        if (own := task.selection) and not task.keeps_every_cell:
            least, limit = max(own.confidence, selection.confidence), min(own.limit, selection.limit)
            self._selection = SelectionRule(confidence=least, iou=own.iou, limit=limit, multi_label=own.multi_label)
        self.head = _head_decoder(head, task.kind, task.keypoint_shape)
        self.gate = self.head.gate(self._selection.confidence)

    def from_cells(self, cells: Cells, prototypes: Array | None) -> Detections:
        head = self.head
        rows, class_id, confidence = self._pick(cells.values, head, head.probability)
        boxes, extras = head.decode(cells.number[rows], cells.values[rows, head.boxes], cells.values[rows, head.extras])
        return self._select(boxes, confidence, class_id, extras, prototypes)

    def from_tensors(self, tensors: Mapping[str, Array], image: int, prototypes: Array | None) -> Detections:
        """The detections of one picture, from the head's float NCHW tensors."""
        return self.from_cells(self.head.read(tensors, image, self.gate), prototypes)


def _boxes(task: TaskSpec, cells: Array, boxes: Array) -> Array:
    if task.boxes == "raw" and task.head:
        return _head_decoder(task.head, task.kind, None).decode(cells, boxes, boxes[:, :0])[0]
    if task.boxes == "fractions":
        return to_xyxy(boxes * np.array(task.input_size * 2, np.float32))
    return to_xyxy(boxes) if task.boxes == "xywh" and task.kind != "obb" else boxes


def _probabilities(task: TaskSpec, scores: Array) -> Array:
    scores = _against_background(task, scores)
    return softmax(scores) if task.scores == "logits" else scores


def _against_background(task: TaskSpec, scores: Array) -> Array:
    """The scores with at least two classes. A lone score is that of class 1, against class 0."""
    if len(scores) > 1:
        return scores
    return np.concatenate([np.zeros_like(scores) if task.scores == "logits" else 1 - scores, scores])


def _segmentation(task: TaskSpec, output: Array, names: Mapping[int, str]) -> Segmentation:
    if task.scores == "labels":
        scores = output if output.ndim == 2 else output[..., 0] if task.channels_last else output[0]
    else:
        planes = output[None] if output.ndim == 2 else np.moveaxis(output, -1, 0) if task.channels_last else output
        scores = _against_background(task, np.asarray(planes, np.float32))
    return Segmentation(scores, MapView(task.input_size), names, task.scores == "logits")
