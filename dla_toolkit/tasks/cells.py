"""A detector's head in NumPy: from the raw values of some cells to their boxes, scores and extras."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from dla_toolkit.loadable.task import ChannelRun, Curve, CurveName, Head, TaskKind
from dla_toolkit.tasks.boxes import to_xyxy
from dla_toolkit.types import Array

_LARGEST_EXPONENT = 30.0
"""A size that large is far outside any picture, and float32 still holds its box's area."""


def sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(np.minimum(-x, 80)))
    return result


FUNCTIONS: dict[CurveName, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "sigmoid": sigmoid,
    "exp": lambda x: np.exp(np.minimum(x, _LARGEST_EXPONENT)),
    "sigmoid_squared": lambda x: np.square(sigmoid(x)),
}


class Cells(NamedTuple):
    """Some cells of a head. `number` counts through its levels, row by row; `values` has a row for each."""

    number: Array
    values: Array


class HeadDecoder:
    """Decodes any cells of a head. `boxes`, `objectness`, `scores` and `extras` are columns of their values."""

    def __init__(self, head: Head, kind: TaskKind, keypoint_shape: tuple[int, int] | None = None) -> None:
        self.head, self._kind, self._keypoint_shape = head, kind, keypoint_shape
        first = head.levels[0]
        self.boxes = slice(0, first.boxes.count)
        self.objectness = self.boxes.stop if first.objectness else None
        start = self.boxes.stop + bool(first.objectness)
        self.scores, self.extras = slice(start, start + first.scores.count), slice(start + first.scores.count, None)
        self.probability = FUNCTIONS[head.scores]
        bins = first.boxes.count // 4
        self._bin_weights = np.stack([np.arange(bins), np.ones(bins)]).astype(np.float32)
        places = []
        for level in head.levels:
            y, x = np.indices((level.height, level.width)).reshape(2, -1)
            places.append(np.stack(np.broadcast_arrays(x, y, level.stride, *level.anchor or (0, 0)), axis=1))
        self._places = np.concatenate(places).astype(np.float32)

    def __len__(self) -> int:
        return len(self._places)

    def gate(self, confidence: float) -> float:
        """A raw objectness, or else score, that every cell above `confidence` exceeds."""
        if self.head.scores == "identity":
            return confidence
        lower = confidence * (1 - 1e-5)  # Rounding in the Sigmoid must not matter.
        return math.log(lower / (1 - lower)) if lower > 0 else -math.inf

    def read(self, tensors: Mapping[str, Array], image: int = 0, gate: float = -math.inf) -> Cells:
        """The cells over the gate, from float NCHW tensors."""

        def planes(run: ChannelRun) -> Array:
            stored = tensors[run.tensor][image, run.start : run.stop].reshape(run.count, -1)
            gains, offsets = np.array([run.gains, run.offsets], np.float32)[..., None]
            return stored * gains + offsets if run.gains else stored

        numbers, values, start = [], [], 0
        for level in self.head.levels:
            best = planes(level.objectness or level.scores).max(axis=0)
            passing = np.flatnonzero(best > gate)
            numbers.append(passing + start)
            values.append(np.concatenate([planes(run)[:, passing] for run in level.runs]).T)
            start += len(best)
        return Cells(np.concatenate(numbers), np.concatenate(values, dtype=np.float32))

    def decode(self, number: Array, boxes: Array, extras: Array) -> tuple[Array, Array]:
        """These cells' boxes, as xyxy or if oriented xywh, and their extras as the model's own output has them."""
        places, head = self._places.take(number, axis=0), self.head
        cell, stride = places[:, :2], places[:, 2:3]
        if self._keypoint_shape:
            points = extras.reshape(len(extras), *self._keypoint_shape).T.copy()  # With the cells last, rows are long.
            points[:2] = (_along(head.extras, points[:2]) + cell.T[:, None]) * stride.T
            points[2:] = sigmoid(points[2:])
            extras = points.T.reshape(extras.shape)
        elif self._kind == "obb":
            extras = _along(head.extras, extras)
        if head.centres and head.sizes:
            centres, sizes = _along(head.centres, boxes[:, :2]), _along(head.sizes, boxes[:, 2:])
            return to_xyxy(np.concatenate([(centres + cell) * stride, sizes * places[:, 3:]], axis=1)), extras
        distances, middle = self._distances(boxes), cell + 0.5
        before, after = distances[:, :2], distances[:, 2:]
        if self._kind != "obb":
            return np.concatenate([middle - before, middle + after], axis=1) * stride, extras
        (x, y), cos, sin = ((after - before) / 2).T, np.cos(extras[:, 0]), np.sin(extras[:, 0])
        centres = middle + np.stack([x * cos - y * sin, x * sin + y * cos], axis=1)
        return np.concatenate([centres, before + after], axis=1) * stride, extras

    def _distances(self, boxes: Array) -> Array:
        """Each side's distance, as the expected bin of its DFL. With the bins first, NumPy works along long rows."""
        bins = self._bin_weights.shape[1]
        if bins == 1:
            return boxes
        powers = boxes.reshape(-1, 4, bins).transpose(2, 0, 1).copy().reshape(bins, -1)
        powers -= powers.max(axis=0)
        np.exp(powers, out=powers)
        weighted, total = self._bin_weights @ powers
        distances: Array = (weighted / total).reshape(-1, 4)
        return distances


def _along(curve: Curve, x: Array) -> Array:
    return FUNCTIONS[curve.function](x) * curve.gain + curve.offset
