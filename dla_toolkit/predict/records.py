"""Results as plain values, for JSON."""

from typing import Any

import numpy as np

from dla_toolkit.tasks.results import UNSEEN, Classification, Detections, MaskPatch, Segmentation
from dla_toolkit.types import Array

_CLASSES_LISTED = 5


def as_record(found: Any) -> dict[str, list[Any]]:
    """A result as plain values: `detections`, `classes` with the main one first, or an embedding's `values`."""
    if isinstance(found, Detections):
        return {"detections": _detections(found)}
    if isinstance(found, Classification):
        key, numbers, values = "confidence", found.top(_CLASSES_LISTED), found.probabilities
    elif isinstance(found, Segmentation):
        seen = found.class_id[found.class_id != UNSEEN]
        key, values = "share", np.bincount(seen) / seen.size
        numbers = np.argsort(-values, kind="stable")[: np.count_nonzero(values)]
    else:
        return {"values": found.ravel().tolist()}
    rows = zip(numbers.tolist(), _rounded(values[numbers], 4), strict=True)
    return {"classes": [{"class_id": n, "name": found.names.get(n, str(n)), key: value} for n, value in rows]}


def _detections(found: Detections) -> list[dict[str, Any]]:
    columns = {
        "class_id": found.class_id.tolist(),
        "name": found.class_name,
        "confidence": _rounded(found.confidence, 4),
        "xyxy": _rounded(found.xyxy, 2),
    }
    if found.xywhr is not None:
        columns["xywhr"] = _rounded(found.xywhr, 4)
    if found.keypoints is not None:
        columns["keypoints"] = _rounded(found.keypoints, 3)
    if found.masks:
        columns["mask"] = [_run_lengths(patch, *found.masks.view.size) for patch in found.mask_patches()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _run_lengths(patch: MaskPatch, width: int, height: int) -> dict[str, list[int]]:
    """A mask in COCO's uncompressed form: the lengths of the runs of 0 and of 1 in turn, down each column."""
    rows, columns = patch.pixels.shape
    strip = np.zeros((columns, height), bool)
    strip[:, patch.top : patch.top + rows] = patch.pixels.T
    edges = np.flatnonzero(np.diff(strip.ravel(), prepend=False, append=False)) + patch.left * height
    return {"size": [height, width], "counts": np.diff(edges, prepend=0, append=width * height).tolist()}


def _rounded(values: Array, decimals: int) -> list[Any]:
    rounded: list[Any] = values.astype(np.float64).round(decimals).tolist()
    return rounded
