"""How much two sets of objects overlap, pair by pair: IoU of boxes, masks or oriented boxes, or OKS of keypoints."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dla_toolkit.tasks.metrics.bootstrap import ratio
from dla_toolkit.tasks.results import MaskPatch
from dla_toolkit.types import Array

OverlapKind = Literal["box", "mask", "keypoints", "corners"]

# How far annotators differ on each of COCO's keypoints, relative to a person's size.
_COCO_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
BODY_SHARE_OF_BOX = 0.53
"""Stands in for the area of a mask where keypoints come with only a box."""
SAME_OBJECT = 0.5
"""The least overlap at which two models' detections are of one object."""


@dataclass(frozen=True)
class Objects:
    """One picture's detections or labels, with a row for each.

    `keypoints` is (objects, points, 3), whose last value is above 0 if the point counts. `corners` is (objects, 4, 2).
    Only labels have `crowd`, and an `area` for OKS.
    """

    xyxy: Array
    class_id: Array
    confidence: Array
    masks: list[MaskPatch] | None = None
    keypoints: Array | None = None
    corners: Array | None = None
    crowd: Array | None = None
    area: Array | None = None

    def __len__(self) -> int:
        return len(self.class_id)

    def take(self, rows: Array) -> "Objects":
        arrays = {name: column[rows] for name, column in vars(self).items() if isinstance(column, np.ndarray)}
        return Objects(**arrays, masks=self.masks and [self.masks[row] for row in rows])

    @property
    def crowds(self) -> Array:
        return np.zeros(len(self), bool) if self.crowd is None else self.crowd


def overlaps(found: Objects, wanted: Objects, geometry: OverlapKind) -> Array:
    """The overlap of each of `found` with each of `wanted`, and 0 between classes.

    Against a crowd, it is the share of the object inside it.
    """
    result = np.zeros((len(found), len(wanted)))
    may_meet = found.class_id[:, None] == wanted.class_id
    if geometry == "box":  # Most pairs lie apart, which is far quicker to see for all than to work out for some.
        (left, top, right, bottom), others = found.xyxy.T[..., None], np.ascontiguousarray(wanted.xyxy.T)
        may_meet &= (left < others[2]) & (top < others[3]) & (right > others[0]) & (bottom > others[1])
    rows, columns = np.divmod(np.flatnonzero(may_meet), len(wanted) or 1)
    if not rows.size:
        return result
    if geometry == "keypoints":
        result[rows, columns] = _keypoint_similarity(found, wanted, rows, columns)
        return result
    shared, own, other = {"box": _boxes, "mask": _masks, "corners": _quadrilaterals}[geometry](
        found, wanted, rows, columns
    )
    result[rows, columns] = ratio(shared, np.where(wanted.crowds[columns], own, own + other - shared))
    return result


def assign(worth: Array) -> tuple[Array, Array]:
    """Greedy assignment: each row in turn takes its best free column. Gives those columns, or -1, and their worth."""
    columns, gained, is_free = np.full(len(worth), -1), np.zeros(len(worth)), np.ones(worth.shape[1])
    for row in np.flatnonzero(worth.any(axis=1)):
        column = (offers := worth[row] * is_free).argmax()
        if offers[column] > 0:
            columns[row], gained[row], is_free[column] = column, offers[column], 0
    return columns, gained


def _shared_area(first: Array, second: Array) -> Array:
    """The area in which boxes meet. Here a box is a column, which is several times faster than a row."""
    sides = np.minimum(first[2:], second[2:])
    sides -= np.maximum(first[:2], second[:2])
    return np.asarray(sides[0] * sides[1] * (sides > 0).all(axis=0))


def _box_area(boxes: Array) -> Array:
    return _shared_area(boxes, boxes)


def _boxes(found: Objects, wanted: Objects, rows: Array, columns: Array) -> tuple[Array, Array, Array]:
    first, second = (np.ascontiguousarray(each.xyxy.T, np.float64) for each in (found, wanted))
    shared = _shared_area(first.take(rows, axis=1), second.take(columns, axis=1))
    return shared, _box_area(first)[rows], _box_area(second)[columns]


def _masks(found: Objects, wanted: Objects, rows: Array, columns: Array) -> tuple[Array, Array, Array]:
    assert found.masks is not None
    assert wanted.masks is not None
    first, second = (np.array(list(map(_extent, masks))) for masks in (found.masks, wanted.masks))
    own, other = (np.array([np.count_nonzero(mask.pixels) for mask in masks]) for masks in (found.masks, wanted.masks))
    first, second = first[rows], second[columns]
    shared = _shared_area(first.T, second.T)
    common = np.hstack([np.maximum(first[:, :2], second[:, :2]), np.minimum(first[:, 2:], second[:, 2:])])
    for pair in np.flatnonzero(shared):
        one, another = found.masks[rows[pair]], wanted.masks[columns[pair]]
        shared[pair] = np.count_nonzero(_within(one, *common[pair]) & _within(another, *common[pair]))
    return shared, own[rows], other[columns]


def _extent(mask: MaskPatch) -> tuple[int, int, int, int]:
    return mask.left, mask.top, mask.left + mask.pixels.shape[1], mask.top + mask.pixels.shape[0]


def _within(mask: MaskPatch, left: int, top: int, right: int, bottom: int) -> Array:
    return mask.pixels[top - mask.top : bottom - mask.top, left - mask.left : right - mask.left]


def _quadrilaterals(found: Objects, wanted: Objects, rows: Array, columns: Array) -> tuple[Array, Array, Array]:
    assert found.corners is not None
    assert wanted.corners is not None
    first, second = found.corners[rows].astype(np.float64), wanted.corners[columns].astype(np.float64)
    shared = _shared_area(*(np.hstack([each.min(axis=1), each.max(axis=1)]).T for each in (first, second)))
    near = np.flatnonzero(shared)
    shared[near] = np.abs(_signed_area(_clipped(second[near], first[near])))
    return shared, np.abs(_signed_area(first)), np.abs(_signed_area(second))


def _cross(first: Array, second: Array) -> Array:
    return np.asarray(first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0])


def _signed_area(polygons: Array) -> Array:
    return np.asarray(_cross(polygons, np.roll(polygons, -1, axis=1)).sum(axis=1) / 2)


def _clipped(polygons: Array, convex: Array) -> Array:
    """Each polygon cut to a convex one, by Sutherland and Hodgman's clipping.

    So that all pairs keep one shape, a corner that is cut off is moved onto the cutting line, where it adds no area.
    """
    turn = np.sign(_signed_area(convex))[:, None]
    for side in range(convex.shape[1]):
        start = convex[:, side, None]
        inside = turn * _cross(convex[:, (side + 1) % convex.shape[1], None] - start, polygons - start)
        following, next_inside = np.roll(polygons, -1, axis=1), np.roll(inside, -1, axis=1)
        crosses = (inside < 0) != (next_inside < 0)
        crossing = polygons + (following - polygons) * ratio(np.abs(inside), np.abs(inside - next_inside))[..., None]
        kept = np.where(inside[..., None] < 0, start, polygons)
        pairs = np.stack([kept, np.where(crosses[..., None], crossing, kept)], axis=2)
        polygons = pairs.reshape(len(polygons), 2 * polygons.shape[1], 2)
    return polygons


def _keypoint_similarity(found: Objects, wanted: Objects, rows: Array, columns: Array) -> Array:
    assert found.keypoints is not None
    assert wanted.keypoints is not None
    points, labelled, boxes = found.keypoints[rows, :, :2], wanted.keypoints[columns], wanted.xyxy[columns]
    area = BODY_SHARE_OF_BOX * _box_area(boxes.T) if wanted.area is None else wanted.area[columns]
    count = points.shape[1]
    sigmas = _COCO_SIGMAS if count == len(_COCO_SIGMAS) else np.full(count, 1 / count)
    counts = labelled[..., 2] > 0
    is_blank = np.count_nonzero(counts, axis=1) == 0
    # With no point labelled, COCO measures the distance to a box of three times the size.
    low, high = boxes[:, None, :2], boxes[:, None, 2:]
    beyond = np.maximum(2 * low - high - points, 0) + np.maximum(points - (2 * high - low), 0)
    distance = np.square(np.where(is_blank[:, None, None], beyond, points - labelled[..., :2])).sum(axis=2)
    closeness = np.exp(-distance / (8 * sigmas**2) / (area[:, None] + np.spacing(1)))
    counts[is_blank] = True
    return np.asarray((closeness * counts).sum(axis=1) / counts.sum(axis=1))
