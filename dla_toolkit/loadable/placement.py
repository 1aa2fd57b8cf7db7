"""Where a frame lies in a model's input, and the way back from the input to the frame."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.types import Array

Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels. The last two lie just outside."""


@dataclass(frozen=True)
class Placement:
    """A frame's place in a model's input: `input_x = frame_x * scale_x + offset_x`, and likewise y.

    The frame's `region` is resized to fill the input's `target`, or for a crop to overflow it. The rest of the input
    is padding. Coordinates are of pixels' edges, so the first pixel reaches from 0 to 1.
    """

    scale_x: float
    scale_y: float
    offset_x: float
    offset_y: float
    region: Box
    target: Box
    frame_size: tuple[int, int]

    @classmethod
    def of(
        cls, preprocess: Preprocess, frame_size: tuple[int, int], input_size: tuple[int, int], region: Box | None = None
    ) -> "Placement":
        """The placement that a preprocessing gives a frame, or the `region` of it. Sizes are (width, height)."""
        left, top, right, bottom = region = region or (0, 0, *frame_size)
        width, height, (input_width, input_height) = right - left, bottom - top, input_size
        scales, target = (input_width / width, input_height / height), (0, 0, *input_size)
        x: float = 0
        y: float = 0
        if preprocess.resize == "crop":
            scale = max(scales) / preprocess.crop_fraction
            scales, x, y = (scale, scale), (input_width - width * scale) / 2, (input_height - height * scale) / 2
        elif preprocess.resize != "stretch":
            across, down = (max(1, round(side * min(scales))) for side in (width, height))
            x, y = ((input_width - across) // 2, (input_height - down) // 2) if preprocess.is_centred else (0, 0)
            scales, target = (across / width, down / height), (x, y, x + across, y + down)
        return cls(*scales, x - left * scales[0], y - top * scales[1], region, target, frame_size)

    def to_frame(self, points: ArrayLike, *, clip: bool = False) -> Array:
        """Points of the input as points of the frame. The last axis is x, y, or several such pairs, as in xyxy boxes.

        With `clip`, they are kept within the region.
        """
        pairs, shape = _pairs(points)
        pairs -= np.array((self.offset_x, self.offset_y), pairs.dtype)
        pairs /= np.array((self.scale_x, self.scale_y), pairs.dtype)
        if clip:
            low, high = np.array(self.region, pairs.dtype).reshape(2, 2)
            np.minimum(np.maximum(pairs, low, out=pairs), high, out=pairs)
        return pairs.reshape(shape)

    def to_input(self, points: ArrayLike) -> Array:
        """Undoes `to_frame`."""
        pairs, shape = _pairs(points)
        pairs *= (self.scale_x, self.scale_y)
        pairs += (self.offset_x, self.offset_y)
        return pairs.reshape(shape)


def _pairs(points: ArrayLike) -> tuple[Array, tuple[int, ...]]:
    """A copy as rows of x, y, in float32 if they were, and the shape that they had."""
    array = np.asarray(points)
    return array.astype(np.promote_types(array.dtype, np.float32), order="C").reshape(-1, 2), array.shape
