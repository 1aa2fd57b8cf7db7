"""What a model found in one picture: detections, a class, or a class for each pixel.

A decoder gives them in the pixels of the model's input, and `in_frame` moves them to the frame's.
"""

import collections
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dla_toolkit.errors import InputError
from dla_toolkit.loadable.placement import Placement
from dla_toolkit.tasks.boxes import envelopes
from dla_toolkit.types import Array

UNSEEN = -1
"""The class of a pixel that a crop or a region of interest kept from the model."""
_BAND_ROWS = 64


class MapView(NamedTuple):
    """How a picture sees a map that covers the model's input, such as prototypes or class scores."""

    input_size: tuple[int, int]
    placement: Placement | None = None
    """None if the picture is the input."""

    @property
    def size(self) -> tuple[int, int]:
        return self.placement.frame_size if self.placement else self.input_size

    def positions(self, axis: int, start: int, stop: int, length: int) -> Array:
        """Where the middles of these columns (axis 0) or rows (axis 1) fall, in a map of that many."""
        middles = np.arange(start + 0.5, stop)
        if at := self.placement:
            middles = middles * (at.scale_x, at.scale_y)[axis] + (at.offset_x, at.offset_y)[axis]
        return middles * (length / self.input_size[axis])


class MaskPatch(NamedTuple):
    """The part of a mask that lies in its box."""

    left: int
    top: int
    pixels: Array


@dataclass(frozen=True, eq=False)
class Masks:
    """Instance masks that are not yet drawn: each is where its mix of the `prototypes` is positive."""

    coefficients: Array
    prototypes: Array
    view: MapView

    def patches(self, xyxy: Array, whole: Array | None = None) -> Iterator[MaskPatch]:
        """Each mask within its box. Given `whole` pictures to draw in, the patches are parts of those."""
        count, height, width = self.prototypes.shape
        bounds = np.clip(np.ceil(xyxy), 0, self.view.size * 2).astype(int).tolist()
        for index, ((left, top, right, bottom), mix) in enumerate(zip(bounds, self.coefficients, strict=True)):
            if right <= left or bottom <= top:
                yield MaskPatch(left, top, np.zeros((0, 0), bool))
                continue
            columns, across = _interpolation(self.view.positions(0, left, right, width), width)
            rows, down = _interpolation(self.view.positions(1, top, bottom, height), height)
            logits = (mix @ self.prototypes[:, rows, columns].reshape(count, -1)).reshape(len(down), len(across))
            wide, shape = logits @ across, (bottom - top, right - left)
            pixels = np.empty(shape, bool) if whole is None else whole[index, top:bottom, left:right]
            for start in range(0, len(pixels), _BAND_ROWS):  # A band reads few rows, and stays in the cache.
                weights = down[:, start : start + _BAND_ROWS]
                read = slice((weights[:, 0] > 0).argmax(), len(weights) - (weights[::-1, -1] > 0).argmax())
                np.greater(weights[read].T @ wide[read], 0, out=pixels[start : start + _BAND_ROWS])
            yield MaskPatch(left, top, pixels)


def _interpolation(positions: Array, length: int) -> tuple[slice, Array]:
    """The cells that linear interpolation at these rising positions reads, and the weight of each at each."""
    centred = np.minimum(np.maximum(positions - 0.5, 0), length - 1).astype(np.float32)
    start, stop = int(centred[0]), math.ceil(centred[-1]) + 1
    return slice(start, stop), np.maximum(1 - np.abs(np.arange(start, stop, dtype=np.float32)[:, None] - centred), 0)


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """The objects in a picture, best first. Index it as an array: `found[found.class_id == 0]`."""

    xyxy: Array
    """Left, top, right and bottom. For an oriented box, of the upright one around it."""
    confidence: Array
    class_id: Array
    names: Mapping[int, str] = field(default_factory=dict)
    keypoints: Array | None = None
    """For each object and point: x, y, and a confidence if the model gives one."""
    xywhr: Array | None = None
    """Oriented boxes: the centre, the size, and the clockwise angle in radians."""
    masks: Masks | None = None

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, index: Any) -> "Detections":
        kept = np.atleast_1d(np.arange(len(self))[index])
        keypoints, xywhr = (None if each is None else each[kept] for each in (self.keypoints, self.xywhr))
        masks = self.masks and replace(self.masks, coefficients=self.masks.coefficients[kept])
        return Detections(
            self.xyxy[kept], self.confidence[kept], self.class_id[kept], self.names, keypoints, xywhr, masks
        )

    def __repr__(self) -> str:
        found = zip(self.class_name, self.confidence.tolist(), strict=True)
        return f"<Detections: {', '.join(f'{name} {confidence:.2f}' for name, confidence in found) or 'none'}>"

    @property
    def class_name(self) -> list[str]:
        return [self.names.get(number, str(number)) for number in self.class_id.tolist()]

    @cached_property
    def mask(self) -> Array | None:
        """For each object, whether each pixel of the picture is of it. It is drawn when first asked for."""
        if self.masks is None:
            return None
        whole = np.zeros((len(self), *self.masks.view.size[::-1]), bool)
        collections.deque(self.masks.patches(self.xyxy, whole), maxlen=0)
        return whole

    def mask_patches(self) -> Iterator[MaskPatch]:
        """The masks within their boxes, which takes far less memory than `mask`."""
        return self.masks.patches(self.xyxy) if self.masks else iter(())

    def in_frame(self, placement: Placement) -> "Detections":
        """The detections in the frame's pixels. Upright boxes are clipped to what the model saw."""
        keypoints, xywhr, masks = self.keypoints, self.xywhr, self.masks
        if keypoints is not None:
            keypoints = keypoints.copy()
            keypoints[..., :2] = placement.to_frame(keypoints[..., :2])
        if xywhr is not None:
            xywhr = _oriented_in_frame(xywhr, placement)
        if masks is not None:
            masks = Masks(masks.coefficients, masks.prototypes, MapView(masks.view.input_size, placement))
        xyxy = placement.to_frame(self.xyxy, clip=True) if xywhr is None else envelopes(xywhr)
        return Detections(xyxy, self.confidence, self.class_id, self.names, keypoints, xywhr, masks)

    def checked(self) -> "Detections":
        """The detections with arrays of our types, for those that a user made from lists or tensors."""
        xyxy, confidence = (np.asarray(each, np.float32) for each in (self.xyxy, self.confidence))
        class_id, count = np.asarray(self.class_id).astype(np.intp), confidence.size
        if (confidence.shape, class_id.shape) != ((count,), (count,)) or xyxy.shape not in ((count, 4), (4 * count,)):
            shapes = f"{xyxy.shape}, {confidence.shape} and {class_id.shape}"
            raise InputError(
                f"Detections need an xyxy of (n, 4), a confidence of (n,) and a class_id of (n,): {shapes}."
            )
        keypoints, xywhr = (
            None if each is None else np.asarray(each, np.float32) for each in (self.keypoints, self.xywhr)
        )
        names = self.names if isinstance(self.names, Mapping) else dict(enumerate(self.names))
        return Detections(xyxy.reshape(-1, 4), confidence, class_id, names, keypoints, xywhr, self.masks)


def _oriented_in_frame(xywhr: Array, placement: Placement) -> Array:
    """Oriented boxes in the frame. A stretch would skew one, so it keeps its width's direction and its area."""
    along = np.cos(xywhr[:, 4]) / placement.scale_x, np.sin(xywhr[:, 4]) / placement.scale_y
    growth = np.hypot(*along)
    width, height = xywhr[:, 2] * growth, xywhr[:, 3] / (growth * placement.scale_x * placement.scale_y)
    return np.column_stack([placement.to_frame(xywhr[:, :2]), width, height, np.arctan2(along[1], along[0])])


@dataclass(frozen=True, eq=False, repr=False)
class Classification:
    """A picture's probability of being of each class."""

    probabilities: Array
    names: Mapping[int, str] = field(default_factory=dict)
    scores: Array | None = None
    """The model's own output, before any Softmax of ours."""

    @property
    def class_id(self) -> int:
        return int(self.probabilities.argmax())

    @property
    def class_name(self) -> str:
        return self.names.get(self.class_id, str(self.class_id))

    @property
    def confidence(self) -> float:
        return float(self.probabilities.max())

    def top(self, count: int = 5) -> Array:
        """The likeliest classes, best first."""
        return np.argsort(-self.probabilities, kind="stable")[:count]

    def __repr__(self) -> str:
        return f"<Classification: {self.class_name} {self.confidence:.2f}>"

    def in_frame(self, placement: Placement) -> "Classification":
        return self


@dataclass(frozen=True, eq=False, repr=False)
class Segmentation:
    """A class for each pixel. `scores` is the model's own map: (classes, H, W), or its class numbers as (H, W)."""

    scores: Array
    view: MapView
    names: Mapping[int, str] = field(default_factory=dict)
    are_logits: bool = False

    @cached_property
    def class_id(self) -> Array:
        """For each pixel of the picture, the class of the map's nearest cell, or UNSEEN."""
        best = self.scores if self.scores.ndim == 2 else _best_classes(self.scores)
        (columns, seen_columns), (rows, seen_rows) = self._nearest(0), self._nearest(1)
        labels: Array = best.astype(np.int16).take(columns, axis=1).take(rows, axis=0)
        labels[~seen_rows], labels[:, ~seen_columns] = UNSEEN, UNSEEN
        return labels

    @cached_property
    def probabilities(self) -> Array | None:
        """Each class's probability, at the size of the model's own map. None if the model gives only class numbers."""
        if self.scores.ndim == 2:
            return None
        return softmax(self.scores) if self.are_logits else self.scores

    def __repr__(self) -> str:
        return "<Segmentation: {}x{}>".format(*self.view.size)

    def in_frame(self, placement: Placement) -> "Segmentation":
        return replace(self, view=MapView(self.view.input_size, placement))

    def _nearest(self, axis: int) -> tuple[Array, Array]:
        length, side, at = self.scores.shape[-1 - axis], self.view.size[axis], self.view.placement
        cells = np.floor(self.view.positions(axis, 0, side, length)).astype(np.intp)
        seen = (cells >= 0) & (cells < length)
        if at:
            seen[: at.region[axis]] = seen[at.region[axis + 2] :] = False
        return cells.clip(0, length - 1), seen


def _best_classes(scores: Array) -> Array:
    """Each pixel's best class. NumPy's argmax is several times slower along a first axis."""
    most, best = scores.max(axis=0), np.zeros(scores.shape[1:], np.int16)
    for number in range(len(scores) - 1, -1, -1):
        np.copyto(best, number, where=scores[number] == most)
    return best


def softmax(logits: Array) -> Array:
    """Softmax along the first axis."""
    powers: Array = np.exp(logits - logits.max(axis=0))
    powers /= powers.sum(axis=0)
    return powers


Prediction = Detections | Classification | Segmentation
