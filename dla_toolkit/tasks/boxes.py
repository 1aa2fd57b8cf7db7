"""Boxes: their forms, their overlap, and non-maximum suppression (NMS)."""

import numpy as np

from dla_toolkit.types import Array

_BLOCK = 128
"""NMS compares this many boxes at a time with each other, which keeps its matrices in the cache."""
_WINDOW = 512
"""And it looks this far ahead for those that their survivors suppress."""
_IS_WORSE = np.triu(np.ones((_BLOCK, _BLOCK), bool), 1)
_TINY = 1e-7
_CORNER_SIGNS = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]], np.float32)


def to_xyxy(xywh: Array) -> Array:
    """Left, top, right and bottom, from the centre and the size."""
    centres, halves = xywh[..., :2], xywh[..., 2:4] * 0.5
    return np.concatenate([centres - halves, centres + halves], axis=-1)


def corners(xywhr: Array) -> Array:
    """The four corners of each oriented box, as (n, 4, 2)."""
    cos, sin = np.cos(xywhr[:, 4:]), np.sin(xywhr[:, 4:])
    along, across = (_CORNER_SIGNS[:, axis] * xywhr[:, 2 + axis, None] / 2 for axis in (0, 1))
    points: Array = np.stack([along * cos - across * sin, along * sin + across * cos], axis=-1) + xywhr[:, None, :2]
    return points


def envelopes(xywhr: Array) -> Array:
    """The upright box around each oriented one."""
    points = corners(xywhr)
    return np.concatenate([points.min(axis=1), points.max(axis=1)], axis=1)


def box_iou(a: Array, b: Array) -> Array:
    """The intersection over union of each box of `a` with each of `b`."""
    a, b = _planes(a), _planes(b)
    shared = np.maximum(_intersections(a, b), 0)
    iou: Array = shared / np.maximum(_area(a)[:, None] + _area(b) - shared, _TINY)
    return iou


def _planes(boxes: Array) -> Array:
    return np.ascontiguousarray(boxes.T)


def _area(planes: Array) -> Array:
    area: Array = (planes[2] - planes[0]) * (planes[3] - planes[1])
    return area


def _intersections(a: Array, b: Array) -> Array:
    """The area that each box of `a` shares with each of `b`. Where there is none, it may be below 0."""
    sides = np.minimum(a[2:, :, None], b[2:, None])
    sides -= np.maximum(a[:2, :, None], b[:2, None])
    shared: Array = np.maximum(sides[0], np.zeros(sides.shape[1:], sides.dtype), out=sides[0])  # A scalar is slower.
    shared *= sides[1]
    return shared


def probiou(a: Array, b: Array) -> Array:
    """ProbIoU of each oriented box of `a` with each of `b`: one less the Hellinger distance of their Gaussians.

    See Murrugarra-Llerena et al., "Gaussian Bounding Boxes and Probabilistic Intersection-over-Union" (2021).
    """
    (ax, ay, *of_a, a_root), (bx, by, *of_b, b_root) = _gaussians(a)[:, :, None], _gaussians(b)[:, None]
    xx, yy, xy = ((one + other) / 2 for one, other in zip(of_a, of_b, strict=True))
    dx, dy, determinant = ax - bx, ay - by, np.maximum(xx * yy - xy * xy, _TINY)
    apart = (yy * dx * dx + xx * dy * dy - 2 * xy * dx * dy) / (8 * determinant)
    coefficient = np.exp(-np.clip(apart, 0, 50)) * np.sqrt(a_root * b_root / determinant)
    iou: Array = 1 - np.sqrt(np.maximum(1 - coefficient, 0))
    return iou


def _gaussians(xywhr: Array) -> Array:
    """The mean, the covariance and the root of its determinant, for an even density over each box."""
    x, y, width, height, angle = xywhr.T.astype(np.float64)
    along, across, cos, sin = width**2 / 12, height**2 / 12, np.cos(angle), np.sin(angle)
    xx, yy = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    return np.stack([x, y, xx, yy, (along - across) * cos * sin, np.abs(width * height) / 12])


def nms(boxes: Array, class_id: Array, iou: float, limit: int) -> Array:
    """The indices of the first `limit` boxes that no better one of their class suppresses. The boxes come best first.

    Upright boxes (xyxy) get greedy NMS. Oriented ones (xywhr) get Fast NMS by ProbIoU, as their models are scored:
    there a box that is suppressed still suppresses others.
    """
    return (_greedy_nms if boxes.shape[1] == 4 else _fast_nms)(boxes, class_id.astype(np.int32), iou, limit)[:limit]


def _greedy_nms(boxes: Array, class_id: Array, iou: float, limit: int) -> Array:
    planes = _planes(boxes)
    shares = _area(planes) * (iou / (1 + iou))  # IoU > t where the intersection exceeds t / (1 + t) of both areas.

    def overlapping(rows: Array | slice, columns: Array | slice) -> Array:
        a, b = (planes[:, each] if isinstance(each, slice) else planes.take(each, axis=1) for each in (rows, columns))
        over: Array = _intersections(a, b) > shares[rows][:, None] + shares[columns]
        over &= class_id[rows][:, None] == class_id[columns]
        return over

    kept = _survivors(overlapping(slice(_BLOCK), slice(_BLOCK)))
    for start in range(_BLOCK, len(boxes), _WINDOW):
        waiting, newly_kept = np.arange(start, min(start + _WINDOW, len(boxes))), kept
        while len(kept) < limit and len(waiting := waiting[~_any(overlapping(newly_kept, waiting))]):
            block, waiting = waiting[:_BLOCK], waiting[_BLOCK:]
            newly_kept = block[_survivors(overlapping(block, block))]
            kept = np.concatenate([kept, newly_kept])
    return kept


def _survivors(over: Array) -> Array:
    """Cluster-NMS (Zheng et al.): in each round only the last one's survivors suppress, which settles on greedy NMS."""
    over &= _IS_WORSE[: len(over), : len(over)]
    survives = ~_any(over)
    while (again := ~_any(over.compress(survives, axis=0))).tobytes() != survives.tobytes():
        survives = again
    return survives.nonzero()[0]


def _fast_nms(boxes: Array, class_id: Array, iou: float, limit: int) -> Array:
    kept = np.zeros(0, np.intp)
    for start in range(0, len(boxes), _BLOCK):
        if len(kept) < limit:
            block, better = slice(start, start + _BLOCK), slice(start + _BLOCK)
            over = (probiou(boxes[better], boxes[block]) >= iou) & (class_id[better, None] == class_id[block])
            kept = np.concatenate([kept, start + np.flatnonzero(~_any(np.triu(over, 1 - start)))])
    return kept


def _any(over: Array) -> Array:
    in_column: Array = np.logical_or.reduce(over)
    return in_column
