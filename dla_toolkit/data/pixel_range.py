"""Refuses float arrays that the stated preprocessing could not have made from any picture."""

import numpy as np

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit.data.resizing import ImageShape
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import Interface, Tensor
from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.types import Array, Feeds

_WHITE = 255
_OVERSHOOT = 64  # In pixel levels. A cubic or Lanczos resize of floats passes black and white at sharp edges.
_FEWEST_LEVELS = 8
_GRID_TOLERANCE = 0.25  # In pixel levels. It covers arrays that were stored in FP16.
_PIXELS_FOR_GRID = 1024
_USUAL_SCALINGS = ((0.0, 1.0), (-1.0, 1.0))
_END_TOLERANCE = 0.03
_FAR_WIDER = 1.9


class PixelRangeCheck:
    """Follows the first input's values through a data set. Too large shows in one entry, too small only in all."""

    def __init__(self, tensor: Tensor, preprocess: Preprocess) -> None:
        self._name, self._preprocess, self._image = tensor.name, preprocess, ImageShape.of(tensor)
        _, gain, bias = preprocess.normalization(self._image.frame_kind, self._image.channels)
        self._step, self._black = np.array(gain), np.array(bias)
        self._white = self._black + _WHITE * self._step
        self._lows, self._highs = np.full(len(gain), np.inf), np.full(len(gain), -np.inf)
        self._off_grid = 0.0

    @classmethod
    def of(cls, interface: Interface) -> "PixelRangeCheck | None":
        """The check for an interface, or None if nothing says what its values should be."""
        if (
            interface.preprocess is None
            or interface.preprocess_is_implied
            or np.dtype(interface.inputs[0].dtype).kind != "f"
        ):
            return None
        return cls(interface.inputs[0], interface.preprocess)

    @property
    def peak(self) -> float:
        """The largest magnitude that a picture can give."""
        return float(np.abs([self._black, self._white]).max())

    def add(self, entry: Feeds, name: str) -> None:
        channels = np.moveaxis(entry[self._name], -1 if self._image.channels_last else -3, 0)
        rows = np.ascontiguousarray(channels).reshape(len(channels), -1)
        lows, highs = rows.min(axis=1), rows.max(axis=1)
        margin = _OVERSHOOT * self._step
        if np.any(lows < self._black - margin) or np.any(highs > self._white + margin):
            raise self._refusal(f"The values of {name}", lows, highs)
        self._lows, self._highs = np.minimum(self._lows, lows), np.maximum(self._highs, highs)
        levels = (rows[:, :: ceil_div(rows.shape[1], _PIXELS_FOR_GRID)].T - self._black) / self._step
        self._off_grid = max(self._off_grid, float(np.abs(levels - np.rint(levels)).max()))

    def finish(self) -> None:
        """Refuses a data set whose range is too small.

        Dark and flat pictures have a small range too, but their values are those of whole pixel levels.
        """
        levels = float(np.max((self._highs - self._lows) / self._step))
        is_made_of_pixels = self._off_grid <= _GRID_TOLERANCE * min(levels, 1)
        if not is_made_of_pixels and (0 < levels < _FEWEST_LEVELS or self._has_another_scaling()):
            raise self._refusal("The data's values", self._lows, self._highs)

    def _has_another_scaling(self) -> bool:
        """Whether the data ends just where a usual scaling does, although the stated one goes far beyond."""
        ends = self._lows.min(), self._highs.max()
        return any(
            np.allclose(ends, (low, high), rtol=0, atol=_END_TOLERANCE)
            and np.min(self._white - self._black) > _FAR_WIDER * (high - low)
            for low, high in _USUAL_SCALINGS
        )

    def _refusal(self, subject: str, lows: Array, highs: Array) -> InputError:
        return InputError(
            f"{subject} lie between {lows.min():.4g} and {highs.max():.4g}, but the preprocessing "
            f"({self._preprocess}) gives input {self._name!r} {self._black.min():.4g} for black and "
            f"{self._white.max():.4g} for white. Float arrays are taken as preprocessed already. Give the pictures "
            "themselves, or arrays that were scaled in that way, or correct the preprocessing."
        )
