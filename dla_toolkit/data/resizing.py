"""The one way from a frame's pixels to a model's input: plans the work for native/resize, and for the GPU's kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dla_toolkit._native import ResizedFrames, Resizer
from dla_toolkit._util.text import shape_text
from dla_toolkit.data.frame import ColourMatrix, Frame
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import Tensor
from dla_toolkit.loadable.placement import Box, Placement
from dla_toolkit.loadable.preprocess import FrameKind, Preprocess
from dla_toolkit.types import Array

LETTERBOX_GREY = 114

_KIND_BY_CHANNELS: dict[int, FrameKind] = {1: "grey", 3: "rgb", 4: "rgba"}
_LUMA = {"bt601": (0.299, 0.587, 0.114), "bt709": (0.2126, 0.7152, 0.0722)}
_ONE_PIXEL = 1 << 32
_MIX_SHIFT = 6
_CACHED_PLANS = 32


@dataclass(frozen=True)
class ImageShape:
    """How a model's input holds one picture."""

    channels: int
    height: int
    width: int
    channels_last: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "ImageShape":
        sizes = [size or 0 for size in tensor.shape[-3:]]
        if len(tensor.shape) in (3, 4):
            if sizes[0] in _KIND_BY_CHANNELS:
                return cls(sizes[0], sizes[1], sizes[2], channels_last=False)
            if sizes[2] in _KIND_BY_CHANNELS:
                return cls(sizes[2], sizes[0], sizes[1], channels_last=True)
        raise InputError(
            f"Input {tensor.name!r} is {shape_text(tensor.shape)}, which is not a picture of 1, 3 or 4 channels. "
            "Give it arrays, with no preprocessing options."
        )

    @property
    def frame_kind(self) -> FrameKind:
        return _KIND_BY_CHANNELS[self.channels]


class Axis(NamedTuple):
    """How one axis of a frame maps to the input's. native/resize/resize.h gives this module's units."""

    first: int
    end: int
    centre: int
    step: int
    offset: int
    pixels: int
    size: int


class PlaneChannels(NamedTuple):
    """Channels of one plane that are resized together. A shift is 1 where two pixels share a sample."""

    plane: int
    channels: tuple[int, ...]
    x_shift: int = 0
    y_shift: int = 0


Mix = tuple[int, ...]
"""Three gains and a bias."""


class ResizeSpec(NamedTuple):
    """All that is done to frames of one format and region, but for normalizing."""

    x: Axis
    y: Axis
    antialias: bool
    sources: tuple[PlaneChannels, ...]
    mixes: tuple[Mix, ...]
    padding: tuple[int, ...] = (LETTERBOX_GREY,) * 3 + (255,)


_YUV_SOURCES = {
    "nv12": (PlaneChannels(0, (0,)), PlaneChannels(1, (0,), 1, 1), PlaneChannels(1, (1,), 1, 1)),
    "i420": (PlaneChannels(0, (0,)), PlaneChannels(1, (0,), 1, 1), PlaneChannels(2, (0,), 1, 1)),
    "yuyv": (PlaneChannels(0, (0,)), PlaneChannels(1, (0,), 1, 0), PlaneChannels(1, (1,), 1, 0)),
}


class Fitting:
    """Fits frames to one input by a preprocessing spec, and keeps its plans for the sizes that it last met."""

    def __init__(self, preprocess: Preprocess, image: ImageShape) -> None:
        self.preprocess, self.image = preprocess, image
        self._colours = (preprocess.channels + "a")[: image.channels] if image.channels > 1 else "y"
        self._spec = lru_cache(_CACHED_PLANS)(self._new_spec)
        self._resizer = lru_cache(_CACHED_PLANS)(self._new_resizer)

    def spec(self, frame: Frame) -> ResizeSpec:
        spec: ResizeSpec = self._spec(frame.format, frame.matrix, frame.full_range, frame.region)
        return spec

    def resized(self, frames: Sequence[Frame]) -> ResizedFrames:
        """Binds host frames to their resizers, ready for a packer or for `look_up`."""
        parts = []
        for frame in frames:
            planes = frame.planes
            if self.preprocess.antialias:  # Its vector kernel goes through all the bytes of a row.
                planes = tuple(p if max(map(abs, p.strides[2:])) <= 4 else np.ascontiguousarray(p) for p in planes)
            planes = source_planes(frame, planes)
            forms = tuple([plane.shape[1:] + plane.strides[2:] for plane in planes])
            parts.append((self._resizer(self.spec(frame), forms), planes))
        return ResizedFrames(parts)

    def look_up(self, frames: ResizedFrames, tables: Array) -> Array:
        """The frames in the input's axis order, with each level of channel c as `tables[c, level]`."""
        image, batch = self.image, len(frames)
        sides = image.height, image.width
        values = np.empty(
            (batch, *sides, image.channels) if image.channels_last else (batch, image.channels, *sides), tables.dtype
        )
        frames.look_up(tables, values.transpose(0, 3, 1, 2) if image.channels_last else values)
        return values

    def _new_resizer(self, spec: ResizeSpec, forms: tuple[tuple[int, ...], ...]) -> Resizer:
        return Resizer(*spec, forms)

    def _new_spec(self, format: str, matrix: ColourMatrix, full_range: bool, region: Box) -> ResizeSpec:
        size = self.image.width, self.image.height
        at = Placement.of(self.preprocess, region[2:], size, region)
        x = _axis(region[::2], at.target[::2], at.scale_x, at.offset_x, size[0])
        y = _axis(region[1::2], at.target[1::2], at.scale_y, at.offset_y, size[1])
        antialias = self.preprocess.antialias and max(x.step, y.step) > _ONE_PIXEL  # To enlarge, both filters are one.
        return ResizeSpec(x, y, antialias, *_conversion(format, matrix, full_range, self._colours))


def source_planes(frame: Frame, planes: tuple[Array, ...]) -> tuple[Array, ...]:
    """The planes that a ResizeSpec's sources count through: a frame's own and, for YUYV, a view of its chroma."""
    if frame.format != "yuyv":
        return planes
    return planes[0], planes[0][..., 1].reshape(frame.batch, frame.height, -1, 2)


def input_tables(tensor: Tensor, preprocess: Preprocess) -> Array:
    """For each channel of an input, the value that each of the 256 levels has in it."""
    image = ImageShape.of(tensor)
    levels = np.tile(np.arange(256, dtype=np.uint8), (image.channels, 1))
    if tensor.dtype == "uint8":
        if (preprocess.mean, preprocess.std) != ((0,), (1,)) and not preprocess.keeps_levels:
            raise InputError(
                f"Input {tensor.name!r} takes raw uint8 pixels, so a mean and std cannot apply. Drop them."
            )
        return levels
    _, gain, bias = preprocess.normalization(image.frame_kind, image.channels)
    return levels * np.array(gain, np.float32)[:, None] + np.array(bias, np.float32)[:, None]


def to_input(frame: Frame, tensor: Tensor, preprocess: Preprocess) -> Array:
    """A frame as a batch of a model's input: float32, or uint8 for a model that takes that."""
    fitting = _fitting(preprocess, ImageShape.of(tensor))
    return fitting.look_up(fitting.resized([frame]), input_tables(tensor, preprocess))


_fitting = lru_cache(4)(Fitting)


def _axis(region: tuple[int, ...], target: tuple[int, ...], scale: float, offset: float, size: int) -> Axis:
    centre, step = (round(pixels / scale * _ONE_PIXEL) for pixels in (target[0] + 0.5 - offset, 1))
    return Axis(region[0], region[1], centre, step, target[0], target[1] - target[0], size)


def _conversion(
    format: str, matrix: ColourMatrix, full_range: bool, colours: str
) -> tuple[tuple[PlaneChannels, ...], tuple[Mix, ...]]:
    """How to make `colours`, such as "bgr", or "y" for grey."""
    if "a" in colours and "a" not in format:
        raise InputError(f"{format} frames cannot feed an input with 4 channels.")
    if format == "grey":
        return (PlaneChannels(0, (0,)),), ()
    if format not in _YUV_SOURCES:
        if colours != "y":
            return (PlaneChannels(0, tuple(map(format.index, colours))),), ()
        return tuple(PlaneChannels(0, (format.index(colour),)) for colour in "rgb"), (_mix(_LUMA["bt601"], 128),)
    red, green, blue = _LUMA[matrix]
    luma, chroma, black = (1.0, 1.0, 0) if full_range else (255 / 219, 255 / 224, 16)
    to_red, to_blue = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma
    (y, u, v), bias = _YUV_SOURCES[format], (128 - black) * luma
    if colours == "y":
        return (y,), (_mix((luma, 0, 0), bias),)
    # The first colour's chroma comes first.
    (first, a, share_a), (last, b, share_b) = [(v, to_red, red), (u, to_blue, blue)][:: 1 if colours == "rgb" else -1]
    gains = (a, 0), (-a * share_a / green, -b * share_b / green), (0, b)
    return (y, first, last), tuple(_mix((luma, *each), bias) for each in gains)


def _mix(gains: Sequence[float], bias: float) -> Mix:
    """The fixed-point form of `level = sum(gain * (sample - 128)) + bias`."""
    return *(round(gain * (128 << _MIX_SHIFT)) for gain in gains), round((bias + 0.5) * (1 << _MIX_SHIFT))
