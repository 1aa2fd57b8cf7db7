"""How much an error in each value of a model's results matters.

A probability's error is weighed by its Fisher information, which is large where it is in doubt. Whatever else a cell
predicts, such as a box, matters as far as that cell fires. So a background that nobody reads counts for little.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from dla_toolkit.loadable.task import TaskSpec
from dla_toolkit.tasks.decoding import Columns, candidates, table_of
from dla_toolkit.types import Array

_FAINT = 0.05  # Probabilities below this matter less and less.
_BACKGROUND_SHARE = 0.05  # Of a picture's firing, spread over all its cells.
_FEW_CELLS = 5.0  # Added to a picture's firing, so that one with a lone doubtful object does not weigh the most.
_LOGIT_POWER = 16.0  # The signal that a logit carries, which makes its error a share.
_EDGE_WEIGHT = 16.0  # With it, an error of 1/8 of a box's side in all four edges is as bad as one of 1 in a logit.
_LEAST_SIDE = 8.0
_NUDGE = 1 / 64
_LEAST_CELLS = 64
_LEAST_POSITIONS_FOR_OWN_POWER = 16


class Weighting(Protocol):
    """The tensors in which some cells matter more than others."""

    @property
    def names(self) -> Collection[str]: ...

    def weights(self, results: Mapping[str, Array]) -> dict[str, Array]:
        """The factor on each value's error, for one sample's float results."""


def weighting_for(
    task: TaskSpec | None,
    seen: Sequence[Mapping[str, Array]],
    later: Iterable[Mapping[str, Array]],
    probabilities: Collection[str],
) -> Weighting:
    """The weighting of errors that suits the task.

    `seen` has a few samples' real results, and `later` gives the others'. The graph shows that the tensors in
    `probabilities` hold some.
    """
    if task and task.is_detector and not task.selects and task.outputs[0] in seen[0]:
        return _Detector(task)
    return _UnknownHead(seen, later, probabilities)


def even_weights(values: Array, working_range: float) -> Array:
    """Weights by which every tensor counts alike, and a map's small channels, on its second axis, are not drowned."""
    table = np.atleast_2d(values)
    rows = np.moveaxis(table, 1, 0).reshape(table.shape[1], -1).astype(np.float64)
    power = np.asarray(max(rows.var() or np.mean(rows**2) or 1.0, working_range**2))
    if rows.shape[1] >= _LEAST_POSITIONS_FOR_OWN_POWER:
        power = np.sqrt(power * (rows.var(axis=1) + power * 1e-6)).reshape(-1, *[1] * (table.ndim - 2))
    return np.broadcast_to((power * values.size) ** -0.5, table.shape).astype(np.float32).reshape(values.shape)


def _information(probabilities: Array) -> Array:
    held = np.clip(probabilities, 0, 1)
    return np.asarray(1 / ((held + _FAINT) * (1 + _FAINT - held)))


def _firing(confidence: Array) -> Array:
    """How much each of a batch's cells fires, from the confidence of its best class."""
    firing = confidence**2 / (np.abs(confidence) + _FAINT)
    return np.asarray(firing + _BACKGROUND_SHARE * (firing.sum() + 1) / firing.size)


def _spread(columns: Array) -> Array:
    """The power of each column's changes from cell to cell. Unlike its variance, it holds no coordinates."""
    power = np.square(2 * np.abs(np.diff(columns, axis=1)).mean(axis=(0, 1)))
    return np.asarray(power + 0.01 * power.mean() + np.finfo(np.float32).tiny ** 0.5)


class _Detector:
    """A recognised detector. Its scores are products with any objectness, and its boxes are read by their overlap."""

    def __init__(self, task: TaskSpec) -> None:
        self._task, self._columns, self.names = task, Columns.of(task), task.outputs[:1]

    def weights(self, results: Mapping[str, Array]) -> dict[str, Array]:
        task, columns, table = self._task, self._columns, table_of(self._task, results)
        boxes, scores = candidates(task, results)
        firing, squares = _firing(scores.max(axis=2, keepdims=True)), np.empty_like(table)
        squares[..., columns.scores] = information = _information(scores)
        if columns.objectness is not None:
            squares[..., columns.scores] *= table[..., columns.objectness, None] ** 2
            squares[..., columns.objectness] = (information * table[..., columns.scores] ** 2).sum(axis=2)
        sides = np.maximum(boxes[..., 2:] - (0 if task.kind == "obb" else boxes[..., :2]), _LEAST_SIDE)
        for column in range(4):
            moves = (self._nudged_boxes(table, column) - boxes) / (_NUDGE * np.tile(sides, 2))
            squares[..., column] = _EDGE_WEIGHT * firing[..., 0] * np.nan_to_num(np.square(moves).sum(axis=2), posinf=0)
        if (extras := table[..., columns.extras]).size:
            squares[..., columns.extras] = firing * self._extra_weights(extras, sides)
        weights = np.sqrt(squares / (_LOGIT_POWER * (firing.sum() + _FEW_CELLS)))
        return {task.outputs[0]: weights if task.channels_last else weights.transpose(0, 2, 1)}

    def _nudged_boxes(self, table: Array, column: int) -> Array:
        """The boxes after a small change in one column. The decoder gives them, however they are coded."""
        rows = table[..., : self._columns.scores.start + 1].copy()
        rows[..., column] += _NUDGE
        return candidates(
            self._task, {self._task.outputs[0]: rows if self._task.channels_last else rows.swapaxes(1, 2)}
        )[0]

    def _extra_weights(self, extras: Array, sides: Array) -> Array:
        """The squared weights of the further columns. Keypoints count as the box, masks or an angle as one logit."""
        weights = np.broadcast_to(1 / (extras.shape[2] * _spread(extras)), extras.shape).copy()
        if shape := self._task.keypoint_shape:
            points = weights.reshape(*extras.shape[:2], *shape)
            points[..., :2] = (2 * _EDGE_WEIGHT / shape[0] / sides.prod(axis=2))[..., None, None]
        return weights


class _UnknownHead:
    """Any maps or tables with probabilities in them. A channel whose probabilities are mostly faint marks objects."""

    def __init__(
        self, seen: Sequence[Mapping[str, Array]], later: Iterable[Mapping[str, Array]], probabilities: Collection[str]
    ) -> None:
        self._axes = {name: axis for name, x in seen[0].items() if (axis := channel_axis(x.shape)) is not None}
        self._is_probability, self._marks = {}, {}
        cells = {}
        for name in self._axes:
            table = np.concatenate([self._table(name, results[name]) for results in seen])
            cells[name] = table.shape[1]
            is_probability = (name in probabilities) & (table.min(axis=(0, 1)) >= 0) & (table.max(axis=(0, 1)) <= 1)
            self._is_probability[name] = is_probability
            self._marks[name] = is_probability & (table.mean(axis=(0, 1)) < _FAINT)
        if any(map(np.any, self._marks.values())) and not any(map(self._fires, itertools.chain(seen, later))):
            # Channels that are always silent must not decide where the others matter.
            self._marks = {name: np.zeros_like(marks) for name, marks in self._marks.items()}
        marked = {cells[name] for name, marks in self._marks.items() if marks.any()}
        self.names = [name for name in self._axes if self._is_probability[name].any() or cells[name] in marked]

    def _fires(self, results: Mapping[str, Array]) -> bool:
        return any((self._table(name, results[name])[..., marks] > _FAINT).any() for name, marks in self._marks.items())

    def _table(self, name: str, values: Array) -> Array:
        """The values as batch x cells x channels."""
        moved = np.moveaxis(np.asarray(values, np.float32), self._axes[name], -1)
        return moved.reshape(len(moved) if moved.ndim > 2 else 1, -1, moved.shape[-1])

    def weights(self, results: Mapping[str, Array]) -> dict[str, Array]:
        tables = {name: self._table(name, results[name]) for name in self.names}
        best: dict[tuple[int, ...], Array] = {}
        for name, table in tables.items():
            if self._marks[name].any():
                own = table[..., self._marks[name]].max(axis=2, keepdims=True)
                best[table.shape[:2]] = np.maximum(best.get(table.shape[:2], own), own)
        firing = {grid: _firing(confidence) for grid, confidence in best.items()}
        weights, mass = {}, sum(each.sum() for each in firing.values()) + _FEW_CELLS
        for name, table in tables.items():
            is_probability, cells = self._is_probability[name], firing.get(table.shape[:2])
            squares = np.where(
                is_probability, _information(table), 1 / (max((~is_probability).sum(), 1) * _spread(table))
            )
            if cells is None:
                squares /= (table * (1 - table))[..., is_probability].sum() + _BACKGROUND_SHARE * math.prod(
                    table.shape[:2]
                )
            else:
                squares *= np.where(self._marks[name], 1, cells) / mass
            moved = np.moveaxis(results[name], self._axes[name], -1).shape
            weights[name] = np.moveaxis(
                np.sqrt(squares / _LOGIT_POWER, dtype=np.float32).reshape(moved), -1, self._axes[name]
            )
        return weights


def channel_axis(shape: Sequence[int]) -> int | None:
    """The axis of the channels: the second or the last, the shorter unless a map is square. None with few cells."""
    if len(shape) < 3:
        return None
    if len(shape) == 4 and (shape[2] == shape[3]) != (shape[1] == shape[2]):
        axis = 1 if shape[2] == shape[3] else 3
    else:
        axis = len(shape) - 1 if len(shape) > 4 or shape[-1] < shape[1] else 1
    return axis if math.prod(shape[1:]) >= _LEAST_CELLS * shape[axis] else None
