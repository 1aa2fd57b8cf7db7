"""Boxes: their forms, their overlap, and non-maximum suppression (NMS)."""

import numpy as np

from dla_toolkit.types import Array

_BLOCK = 128
"""NMS compares this many boxes at a time with each other, which keeps its matrices in the cache."""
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
    shared, both = _areas(a, b)
    iou: Array = shared / np.maximum(both - shared, _TINY)
    return iou


def _areas(a: Array, b: Array) -> tuple[Array, Array]:
    """Of each pair: the intersection, and the sum of the two."""
    a, b = a.T[:, :, None], np.ascontiguousarray(b.T)[:, None]
    sides = np.minimum(a[2:], b[2:])
    sides -= np.maximum(a[:2], b[:2])
    sides *= sides > 0
    return sides[0] * sides[1], (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])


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
    is_greedy = boxes.shape[1] == 4
    kept: list[int] = []
    for start in range(0, len(boxes), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(boxes)))
        if start:
            better = np.array(kept) if is_greedy else np.arange(start)
            block = block[~_overlapping(boxes, class_id, better, block, iou).any(axis=0)]
        rows = np.packbits(_overlapping(boxes, class_id, block, block, iou), axis=1, bitorder="little")
        content, step, suppressed = rows.tobytes(), rows.shape[1], 0
        for place, index in enumerate(block.tolist()):
            survives = not suppressed >> place & 1
            if survives:
                kept.append(index)
            if survives or not is_greedy:
                suppressed |= int.from_bytes(content[place * step : (place + 1) * step], "little")
        if len(kept) >= limit:
            break
    return np.array(kept[:limit], np.intp)


def _overlapping(boxes: Array, class_id: Array, rows: Array, columns: Array, iou: float) -> Array:
    over: Array = class_id[rows, None] == class_id[columns]
    if boxes.shape[1] == 4:
        shared, both = _areas(boxes[rows], boxes[columns])
        over &= shared > both * (iou / (1 + iou))
    else:
        over &= probiou(boxes[rows], boxes[columns]) >= iou
    return over
