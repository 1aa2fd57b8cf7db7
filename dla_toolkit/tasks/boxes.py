"""Boxes: their forms, their overlap, and non-maximum suppression (NMS)."""

import math

import numpy as np

from dla_toolkit.types import Array

_BLOCK = 128
"""NMS starts with this many boxes, and goes on in larger windows. Small steps keep its arrays in the cache."""
_WINDOW = 384
_CROWDED = 8  # Candidates for each box that is kept.
_CLASSES_APART = 1e7  # Pixels.
_TINY = 1e-7
_CORNER_SIGNS = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]], np.float32)


def to_xyxy(xywh: Array) -> Array:
    """Boxes as left, top, right and bottom, from their centres and sizes."""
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


def probiou(a: Array, b: Array) -> Array:
    """ProbIoU of oriented boxes, given as `gaussians` that broadcast: one less their Hellinger distance.

    See Murrugarra-Llerena et al., "Gaussian Bounding Boxes and Probabilistic Intersection-over-Union" (2021).
    """
    (ax, ay, *of_a, a_root), (bx, by, *of_b, b_root) = a, b
    xx, yy, xy = ((one + other) / 2 for one, other in zip(of_a, of_b, strict=True))
    dx, dy, determinant = ax - bx, ay - by, np.maximum(xx * yy - xy * xy, _TINY)
    apart = (yy * dx * dx + xx * dy * dy - 2 * xy * dx * dy) / (8 * determinant)
    coefficient = np.exp(-np.clip(apart, 0, 50)) * np.sqrt(a_root * b_root / determinant)
    iou: Array = 1 - np.sqrt(np.maximum(1 - coefficient, 0))
    return iou


def gaussians(xywhr: Array) -> Array:
    """The mean, the covariance and the root of its determinant, for an even density over each box, as rows."""
    x, y, width, height, angle = xywhr.T.astype(np.float64)
    along, across, cos, sin = width**2 / 12, height**2 / 12, np.cos(angle), np.sin(angle)
    xx, yy = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    return np.stack([x, y, xx, yy, (along - across) * cos * sin, np.abs(width * height) / 12])


def nms(boxes: Array, class_id: Array, iou: float, limit: int) -> Array:
    """The indices of the first `limit` boxes that no better one of their class suppresses. The boxes come best first.

    Upright boxes (xyxy) get greedy NMS. Oriented ones (xywhr) get Fast NMS by ProbIoU, as their models are scored:
    there a box that is suppressed still suppresses others.
    """
    if iou >= 1 or len(boxes) < 2:
        return np.arange(min(len(boxes), limit))
    return (_greedy_nms if boxes.shape[1] == 4 else _fast_nms)(boxes, class_id, iou, limit)[:limit]


def _greedy_nms(boxes: Array, class_id: Array, iou: float, limit: int) -> Array:
    planes = np.empty((6, len(boxes)), np.promote_types(boxes.dtype, np.float32))
    planes[:4], planes[5] = boxes.T, class_id
    # IoU > t where the intersection exceeds t / (1 + t) of both areas.
    planes[4] = (planes[2] - planes[0]) * (planes[3] - planes[1]) * (iou / (1 + iou))
    kept = _survivors(planes[:, :_BLOCK], iou)
    for start in range(_BLOCK, len(boxes), _WINDOW):
        if len(kept) >= limit:
            break
        window = np.arange(start, min(start + _WINDOW, len(boxes)))
        if _CROWDED * len(kept) < start:  # Most are twins of the few that are kept, and would make many pairs.
            over = _overlap(planes.take(kept, axis=1)[..., None], planes[:, None, start : start + _WINDOW])
            window = window[~over.any(axis=0)]
        if len(window):
            both = np.concatenate([kept, window])
            kept = both[_survivors(planes.take(both, axis=1), iou)]
    return kept


def _overlap(a: Array, b: Array) -> Array:
    """Whether boxes of one class pass the IoU. The first axis is left, top, right, bottom, share of area, class."""
    sides = np.minimum(a[2:4], b[2:4])
    sides -= np.maximum(a[:2], b[:2])
    over: Array = (sides[0] * sides[1] > a[4] + b[4]) & (sides[0] > 0) & (a[5] == b[5])
    return over


def _survivors(planes: Array, iou: float) -> Array:
    """The boxes that greedy NMS keeps, by Cluster-NMS (Zheng et al.): only the last round's survivors suppress."""
    better, worse = _overlapping_pairs(planes, iou)
    is_suppressed, suppressed = np.zeros(planes.shape[1], bool), worse
    is_suppressed[suppressed] = True
    while (again := worse.compress(~is_suppressed.take(better))).tobytes() != suppressed.tobytes():
        is_suppressed[suppressed], suppressed = False, again
        is_suppressed[suppressed] = True
    return (~is_suppressed).nonzero()[0]


def _overlapping_pairs(planes: Array, iou: float) -> tuple[Array, Array]:
    """The lower and the higher index of each pair that passes the IoU, by sweep and prune.

    Sorted by class and left edge, a box can pass it only with those that start within 1 - IoU of its width.
    """
    edges = planes[5].astype(np.float64) * _CLASSES_APART + planes[0]
    order = edges.argsort()
    edges, planes, places = edges.take(order), planes.take(order, axis=1), np.arange(1, len(order) + 1)
    counts = np.maximum(edges.searchsorted(edges + (planes[2] - planes[0]) * (1.0001 - iou)) - places, 0)
    ends = counts.cumsum()
    others = np.arange(ends[-1]) + (places + counts - ends).repeat(counts)
    passing = _overlap(planes.repeat(counts, axis=1), planes.take(others, axis=1))
    first, second = order.repeat(counts).compress(passing), order.take(others.compress(passing))
    return np.minimum(first, second), np.maximum(first, second)


def _fast_nms(boxes: Array, class_id: Array, iou: float, limit: int) -> Array:
    normal, kept = gaussians(boxes), np.zeros(0, np.intp)
    # Boxes reach that ProbIoU only if, along both axes, their centres are within the sum of these radii.
    most_apart = -math.log1p(-((1 - iou) ** 2)) if iou > _TINY else math.inf
    centres, radii = normal[:2].astype(np.float32), np.sqrt(4.01 * most_apart * (normal[2:4] + _TINY), dtype=np.float32)
    (left, top), (right, bottom) = centres - radii, centres + radii
    for start in range(0, len(boxes), _BLOCK):
        if len(kept) >= limit:
            break
        block, better = slice(start, start + _BLOCK), slice(start + _BLOCK)
        near = (class_id[block, None] == class_id[better]) & (left[block, None] <= right[better])
        near &= (right[block, None] >= left[better]) & (top[block, None] <= bottom[better])
        near &= bottom[block, None] >= top[better]
        near[:, start:] = np.tril(near[:, start:], -1)
        rows, columns = np.divmod(np.flatnonzero(near), near.shape[1])
        is_over = probiou(normal.take(start + rows, axis=1), normal.take(columns, axis=1)) >= iou
        kept = np.append(kept, start + np.flatnonzero(np.bincount(rows[is_over], minlength=len(near)) == 0))
    return kept
