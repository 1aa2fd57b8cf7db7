"""Polygons and run lengths as masks, with the very pixels that COCO's tools give them."""

from collections.abc import Sequence

import numpy as np

from dla_toolkit.tasks.results import MaskPatch
from dla_toolkit.types import Array

_FINER = 5  # COCO traces an outline on a grid this much finer than the pixels.


def polygon_mask(polygons: Sequence[Array], size: tuple[int, int]) -> MaskPatch:
    """The union of polygons, each of (x, y) rows, in a picture of (width, height)."""
    crossings = [found for polygon in polygons if (found := _crossings(polygon, size)).size]
    if not crossings:
        return MaskPatch(0, 0, np.zeros((0, 0), bool))
    (left, top), (right, bottom) = np.vstack(crossings).min(axis=0), np.vstack(crossings).max(axis=0)
    mask = np.zeros((bottom - top + 1, right - left + 1), bool)
    for found in crossings:
        flips = np.zeros(mask.shape, np.uint8)
        np.bitwise_xor.at(flips, (found[:, 1] - top, found[:, 0] - left), 1)
        mask |= np.bitwise_xor.accumulate(flips, axis=0).view(bool)
    return MaskPatch(int(left), int(top), mask[:-1])  # The last row lies below every crossing.


def _crossings(polygon: Array, size: tuple[int, int]) -> Array:
    """Where the outline passes the middle of a column of pixels: that column, and the first row below."""
    starts = np.trunc(polygon * _FINER + 0.5).astype(np.int64)
    ends = np.roll(starts, -1, axis=0)
    lengths, along = np.abs(ends - starts).max(axis=1), np.abs(ends - starts).argmax(axis=1)
    backwards = np.take_along_axis(starts > ends, along[:, None], axis=1)
    low, high = np.where(backwards, ends, starts), np.where(backwards, starts, ends)
    edge = np.repeat(np.arange(len(starts)), lengths + 1)
    step = np.arange(len(edge)) - (np.cumsum(lengths + 1) - lengths - 1)[edge]
    step = np.where(backwards[edge, 0], lengths[edge] - step, step)
    traced = low[edge] + ((high - low) / np.maximum(lengths, 1)[:, None])[edge] * step[:, None]
    x, y = np.where(along[edge, None] == [0, 1], traced, np.trunc(traced + 0.5)).astype(np.int64).T
    column, offset = np.divmod(np.where(x[1:] < x[:-1], x[1:], x[1:] - 1), _FINER)
    kept = (x[1:] != x[:-1]) & (offset == _FINER // 2) & (column >= 0) & (column < size[0])
    row = np.clip(-((_FINER // 2 - np.minimum(y[1:], y[:-1])) // _FINER), 0, size[1])
    return np.column_stack([column[kept], row[kept]])


def run_length_mask(counts: Sequence[int] | str, size: tuple[int, int]) -> MaskPatch:
    """The mask of runs that go down the columns and start outside it. Raises ValueError unless they fill `size`."""
    runs = _unpacked(counts) if isinstance(counts, str) else counts
    if sum(runs) != size[0] * size[1] or min(runs) < 0:
        raise ValueError(f"its run lengths do not add up to a picture of {size[0]}x{size[1]}")
    mask = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(size).T
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if not rows.size:
        return MaskPatch(0, 0, mask[:0, :0])
    return MaskPatch(int(columns[0]), int(rows[0]), mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].copy())


def _unpacked(text: str) -> list[int]:
    """The runs of COCO's compressed form.

    A character holds five bits and says if more follow. From the fourth, a run is relative to the last but one.
    """
    runs: list[int] = []
    value = shift = 0
    for character in text:
        code = ord(character) - ord("0")
        value, shift = value | (code & 0x1F) << shift, shift + 5
        if not code & 0x20:
            signed = value - (1 << shift if code & 0x10 else 0)
            runs.append(signed + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
