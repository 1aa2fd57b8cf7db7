"""Seeded inputs: noise with structure at several scales, as photographs have. Networks average white noise away.

Stored examples hold a `Pattern`, not its values, so what a pattern gives must never change. It therefore comes from a
hash function and whole numbers: NumPy does not promise its random streams across releases.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dla_toolkit.data import images
from dla_toolkit.data.resizing import ImageShape
from dla_toolkit.loadable.manifest import Interface, Tensor
from dla_toolkit.types import Array, Feeds, Shape

_LAYERS = ((None, 1), (16, 2), (4, 2))
"""The most cells along each axis, and the weight, of each layer of noise."""
_HALF_WIDTH = 2.9
"""How many standard deviations the noise reaches either side of its mean."""
_INT8_PEAK = 96  # In codes. Real data seldom comes near the end of its range.


class Pattern(NamedTuple):
    """Noise for each input between its `bounds`, an array of the lowest and the highest value, which broadcast.

    A `contrast` above 1 drives much of it to those bounds.
    """

    seed: int
    contrast: float
    bounds: Mapping[str, Array]

    def feeds(self, interface: Interface) -> dict[str, Array]:
        feeds = {}
        for index, tensor in enumerate(interface.inputs):
            noise = _layered_noise(tuple(size or 1 for size in tensor.shape), f"{self.seed}/{index}")
            low, high = self.bounds[tensor.name]
            values = low + (high - low) * np.clip(0.5 + (noise - 0.5) * np.float32(self.contrast), 0, 1)
            feeds[tensor.name] = np.asarray(values if "float" in tensor.dtype else np.rint(values), tensor.dtype)
        return feeds


def example_inputs(interface: Interface, count: int, seed: int = 0) -> list[dict[str, Array]]:
    """Inputs for when the user gives none: pixels if the model takes those, and otherwise of unit variance."""
    bounds = input_bounds(interface)
    return [Pattern(seed << 16 | index, 1.0, bounds).feeds(interface) for index in range(count)]


def input_bounds(
    interface: Interface, samples: Sequence[Feeds] = (), scales: Mapping[str, float | None] = {}
) -> dict[str, Array]:
    """Bounds within which noise resembles real inputs: by the preprocessing, else the samples, else INT8 `scales`."""

    def bounds(tensor: Tensor) -> Array | tuple[float, float]:
        if tensor.test_value is not None:
            return tensor.test_value, tensor.test_value
        is_real = "float" in tensor.dtype
        if is_real and interface.preprocess and tensor == interface.inputs[0]:
            image = ImageShape.of(tensor)
            black_and_white = np.array([0, 255], np.uint8).repeat(image.channels).reshape(2, 1, 1, -1)
            return images.normalize(black_and_white, image.frame_kind, interface.preprocess, image)
        if samples:
            return _rough_bounds([feeds[tensor.name] for feeds in samples])
        if is_real:
            peak = _INT8_PEAK * (scales.get(tensor.name) or 0) or _HALF_WIDTH
            return -peak, peak
        return (0, 255) if tensor.dtype == "uint8" else (0, 1)  # Valid as masks and as indices.

    return {tensor.name: np.asarray(bounds(tensor), np.float32) for tensor in interface.inputs}


def _rough_bounds(arrays: Sequence[Array]) -> tuple[float, float]:
    """The arrays' usual range as two round numbers, which tell nothing of any sample. Infinities are left out."""
    if not (arrays := [finite for array in arrays if (finite := array[np.isfinite(array)]).size]):
        return -_HALF_WIDTH, _HALF_WIDTH
    mean = float(np.mean([array.mean(dtype=np.float64) for array in arrays]))
    reach = _HALF_WIDTH * math.sqrt(np.mean([np.mean(np.square(array - np.float64(mean))) for array in arrays]))
    low = max(mean - reach, min(float(array.min()) for array in arrays))
    high = min(mean + reach, max(float(array.max()) for array in arrays))
    if not 0 < high - low < math.inf:
        return (low, high) if low == high else (-_HALF_WIDTH, _HALF_WIDTH)
    grid = 2.0 ** math.floor(math.log2((high - low) / 8))
    return math.ceil(low / grid) * grid, math.floor(high / grid) * grid


def _layered_noise(shape: Shape, key: str) -> Array:
    """Noise from 0 to 1, summed from layers of several cell sizes."""
    total = np.zeros(shape, np.int32)
    for cells, weight in _LAYERS:
        sides = [min(size, cells or size) for size in shape]
        content = hashlib.shake_128(f"{key}/{weight}/{cells}".encode()).digest(2 * math.prod(sides))
        layer = np.frombuffer(content, "<u2").reshape(sides)
        for axis, size in enumerate(shape):
            layer = layer if sides[axis] == size else layer.take(np.arange(size) * sides[axis] // size, axis)
        total += weight * layer.astype(np.int32)
    return np.asarray(total.astype(np.float32) / np.float32(0xFFFF * sum(weight for _, weight in _LAYERS)))
