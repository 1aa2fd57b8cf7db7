"""YOLO's labels: a text file for each picture, with a line for each object, in fractions of the upright picture."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dla_toolkit._util import files
from dla_toolkit._util.text import plural
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.task import TaskSpec
from dla_toolkit.tasks.boxes import to_xyxy
from dla_toolkit.tasks.labels.data_yaml import DataYaml
from dla_toolkit.tasks.labels.masks import polygon_mask
from dla_toolkit.tasks.labels.pairing import Labels, absolute, class_numbers, files_of, read_names
from dla_toolkit.tasks.metrics.overlap import Objects
from dla_toolkit.types import Array

log = logging.getLogger(__name__)

_OVERHANG = 0.5  # A corner may lie outside the picture, but one this far out is not in fractions.
_SHAPES = {"segment": "polygon", "pose": "keypoints", "obb": "four corners"}


class _Line(NamedTuple):
    where: str
    class_id: int
    xyxy: Array
    points: Array | None
    """The polygon, corners or keypoints, if the task reads them."""


def read_yolo(source: Path | DataYaml, pictures: Sequence[Path], task: TaskSpec) -> Labels:
    """Labels from YOLO's text files.

    A picture with no file has no objects. Every line is checked here, before any picture is run.
    """
    about: DataYaml | None
    if isinstance(source, DataYaml):
        origin, about = source.file, source
        paths = [path if path.is_file() else None for path in map(label_file, pictures)]
        if not any(paths):
            raise InputError(f"No picture of {origin} has labels: {pictures[0]} has no {label_file(pictures[0])}.")
    else:
        origin, about, paths = source, _data_yaml_near(source), files_of(pictures, source, [".txt"])
    listed = next(filter(None, paths)).parent / "classes.txt"
    named = about.names if about and about.names else read_names(listed) if listed.is_file() else {}
    numbers = class_numbers(named, task, origin, are_indices=True) if named else {}
    parser = _Parser(task, named, numbers, (about and about.keypoint_shape) or task.keypoint_shape)
    lines = [parser.read(path) if path else [] for path in paths]
    if missing := paths.count(None):
        log.info("Taking %s with no label file to show no objects.", plural(missing, "picture"))
    has_points = _check_shapes([line for each in lines for line in each], task, origin)
    names = {number: named[label] for label, number in numbers.items()}
    return Labels(list(pictures), lambda index, size: _objects(lines[index], size, task, has_points), names)


def label_file(picture: Path) -> Path:
    """A picture's label file: under labels in the place of the last folder named images, or else beside it."""
    head, found, tail = absolute(picture).with_suffix(".txt").as_posix().rpartition("/images/")
    return Path(f"{head}/labels/{tail}" if found else tail)


def _data_yaml_near(folder: Path) -> DataYaml | None:
    """The data.yaml of a folder of labels. Those lie in labels/val or valid/labels, two folders below it."""
    places = [absolute(folder), *absolute(folder).parents][:3]
    found = (place / name for place in places for name in ("data.yaml", "dataset.yaml"))
    if path := next((path for path in found if path.is_file()), None):
        log.info("The labels' classes are named by %s.", path)
    return DataYaml.read(path) if path else None


class _Parser(NamedTuple):
    task: TaskSpec
    named: Mapping[int, str]
    numbers: Mapping[int, int]
    keypoint_shape: tuple[int, int] | None

    def read(self, path: Path) -> list[_Line]:
        lines: dict[tuple[float, ...], _Line | None] = {}  # By value, since training drops repeated lines too.
        for number, text in enumerate(files.read_text(path, "label file").splitlines(), 1):
            if words := text.split():
                try:
                    values = _numbers(words)
                    lines[values] = self._line(f"{path}, line {number}", values[0], np.array(values[1:]))
                except ValueError as error:
                    raise InputError(f"{path}, line {number}: {error}.", option="labels") from None
        return list(filter(None, lines.values()))

    def _line(self, where: str, label: float, values: Array) -> _Line | None:
        xyxy, points = self._shape(values)
        class_id = self.numbers.get(int(label)) if self.named else int(label)
        if not label.is_integer() or label < 0:
            raise ValueError(f"it starts with {label:g}, which is not a class's number")
        if self.named and label not in self.named:
            raise ValueError(f"class {label:g} is not among the data set's {len(self.named)} names")
        if class_id is not None and class_id >= self.task.classes > 0:
            raise ValueError(f"it has class {label:g}, but the model's classes are 0 to {self.task.classes - 1}")
        return None if class_id is None else _Line(where, class_id, xyxy, points)

    def _shape(self, values: Array) -> tuple[Array, Array | None]:
        kind, rest = self.task.kind, values[4:]
        count, depth = self.keypoint_shape or (len(rest) // 3, 3)
        has_keypoints = len(rest) == count * depth > 0 and (
            self.keypoint_shape is not None or (count > 1 and np.isin(rest[2::3], (0, 1, 2)).all())
        )
        if len(values) == 4 or has_keypoints:
            xyxy = to_xyxy(_fractions(values[:4]))
            if (values[2:4] < 0).any():
                raise ValueError("its width or height is negative")
            if not (has_keypoints and kind == "pose"):
                return xyxy, None
            points = rest.reshape(count, depth)
            seen = points[:, 2] > 0 if depth == 3 else (points >= 0).all(axis=1) & points.any(axis=1)
            _fractions(points[seen, :2])
            return xyxy, np.column_stack([points[:, :2], seen])
        if kind == "pose":
            raise ValueError(f"it has {len(values) + 1} values, not a class, a box and {count} keypoints of {depth}")
        if len(values) < 6 or len(values) % 2 or (kind == "obb" and len(values) != 8):
            hint = "; saved predictions end with a confidence, and labels do not" if len(values) == 5 else ""
            form = "four corners" if kind == "obb" else "a box's centre and size, or a polygon's corners"
            raise ValueError(f"it has {plural(len(values) + 1, 'value')}, not a class and then {form}{hint}")
        points = _fractions(values).reshape(-1, 2)
        return np.hstack([points.min(axis=0), points.max(axis=0)]), points if kind in _SHAPES else None


def _numbers(words: Sequence[str]) -> tuple[float, ...]:
    with suppress(ValueError):
        if all(map(math.isfinite, values := tuple(map(float, words)))):
            return values
    if len(words) > 1:
        return tuple(value for word in words for value in _numbers([word]))  # To name the word.
    raise ValueError(f"{words[0][:40]!r} is not a number. Write numbers with a decimal point, and spaces between them")


def _fractions(values: Array) -> Array:
    if (outside := values[np.abs(values - 0.5) > 0.5 + _OVERHANG]).size:
        raise ValueError(
            f"{outside[0]:g} is not a fraction of the picture. If these are pixels, divide by its width and height"
        )
    return values


def _check_shapes(lines: Sequence[_Line], task: TaskSpec, origin: Path) -> bool:
    """Whether the labels have the task's shapes, and not boxes alone. A mixture is refused."""
    if not lines:
        raise InputError(f"The labels {origin} show no object of the model's classes in these pictures.")
    bare = [line for line in lines if line.points is None]
    if bare and (len(bare) < len(lines) or task.kind == "obb"):
        raise InputError(f"{bare[0].where}: it has a box, and no {_SHAPES[task.kind]} as this model's labels need.")
    first = lines[0].points
    if first is not None and task.keypoint_shape and len(first) != task.keypoint_shape[0]:
        raise InputError(f"{lines[0].where}: it has {len(first)} keypoints, and the model {task.keypoint_shape[0]}.")
    return not bare


def _objects(lines: Sequence[_Line], size: tuple[int, int], task: TaskSpec, has_points: bool) -> Objects:
    points = [line.points * (*size, 1)[: line.points.shape[1]] for line in lines if line.points is not None]
    kind = task.kind if has_points else "detect"
    return Objects(
        np.reshape([line.xyxy for line in lines], (-1, 4)) * (size * 2),
        np.array([line.class_id for line in lines], np.int32),
        np.ones(len(lines)),
        masks=[polygon_mask([each], size) for each in points] if kind == "segment" else None,
        keypoints=np.reshape(points, (len(lines), -1 if lines else 0, 3)) if kind == "pose" else None,
        corners=np.reshape(points, (-1, 4, 2)) if kind == "obb" else None,
    )
