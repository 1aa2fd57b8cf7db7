"""A model's first input, when it is a picture: which of a caller's arguments are frames, and what becomes of them."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dla_toolkit._native import ResizedFrames
from dla_toolkit._util.options import option
from dla_toolkit._util.text import plural
from dla_toolkit.data.frame import Frame, shape_of
from dla_toolkit.data.images import normalize
from dla_toolkit.data.resizing import Fitting, ImageShape, input_tables
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import NCHW_AXES, NHWC_AXES, Binding, Interface, Tensor
from dla_toolkit.loadable.preprocess import FRAME_CHANNELS, FrameKind, Preprocess
from dla_toolkit.runtime.arrays import fits
from dla_toolkit.types import Array, Shape


class FrameInput:
    """An input that takes Frames and, if it has a `kind`, bare uint8 arrays of that kind.

    A bare array of exactly `shape` is taken as fitted already, so it is only normalized.
    """

    def __init__(self, tensor: Tensor, kind: FrameKind | None, preprocess: Preprocess) -> None:
        self.tensor, self.kind, self._preprocess = tensor, kind, preprocess
        self._image = image = ImageShape.of(tensor)
        self.fitting, self._batch = Fitting(preprocess, image), math.prod(size or 1 for size in tensor.shape[:-3])
        self.shape = (self._batch, image.height, image.width, FRAME_CHANNELS[kind]) if kind else None
        self.normalization = preprocess.normalization(kind or image.frame_kind, image.channels)

    @classmethod
    def of(cls, interface: Interface) -> "FrameInput | None":
        if not (interface.preprocess and interface.inputs):
            return None
        return cls(interface.inputs[0], interface.image_input, interface.preprocess)

    def frames_in(self, given: Any) -> Sequence[Frame]:
        """The frames that make one batch, or none if `given` is something else."""
        frames: Sequence[Frame] = ()
        if is_frames(given):
            frames = (given,) if isinstance(given, Frame) else given
            if not all(isinstance(each, Frame) for each in frames):
                raise InputError(f"Input {self.tensor.name!r} got Frames mixed with other things. Give only Frames.")
        elif self.kind and is_uint8(given) and self._is_unfitted(shape_of(given)):
            frames = (Frame(given, self.kind),)
        if frames and (count := sum([frame.batch for frame in frames])) != self._batch:
            raise InputError(
                f"Input {self.tensor.name!r} takes {plural(self._batch, 'frame')} at a time; got {count}. The batch "
                f"size is fixed at build time: submit one batch at a time, or build with {option('shape')}."
            )
        return frames

    def packs_into(self, binding: Binding) -> bool:
        """Whether the DLA's tensor is the normalized picture itself, so that packing can do the normalizing."""
        image = self._image
        axes = NHWC_AXES if image.channels_last else NCHW_AXES
        return (
            binding.name == self.tensor.name
            and bool(self.kind or "float" in self.tensor.dtype)
            and binding.nchw == (self._batch, image.channels, image.height, image.width)
            and (binding.axes == axes or (image.channels == 1 and binding.axes in (NCHW_AXES, NHWC_AXES)))
        )

    def normalized(self, frames: Array | ResizedFrames) -> Array:
        """The model's own input, for a part that cannot take frames."""
        if isinstance(frames, ResizedFrames):
            values = self.fitting.look_up(frames, self._tables)
        else:
            values = normalize(frames, self.kind or self._image.frame_kind, self._preprocess, self._image)
        return values.reshape([size or -1 for size in self.tensor.shape]).astype(self.tensor.dtype, copy=False)

    @cached_property
    def _tables(self) -> Array:
        return input_tables(self.tensor, self._preprocess).astype(np.dtype(self.tensor.dtype))

    def _is_unfitted(self, shape: Shape) -> bool:
        """Whether a bare array is of its kind, but not of its size."""
        assert self.shape
        if self.kind == "grey" and (len(shape) < 3 or shape[-1] not in (1, 3, 4)):
            shape = (*shape, 1)
        is_fitted = fits(self.shape, shape) or (self.kind == "grey" and shape == self.shape[:-1])
        return len(shape) in (3, 4) and shape[-1] == self.shape[-1] and not is_fitted


def is_frames(given: Any) -> bool:
    """Whether it is a Frame, or a list of them."""
    return isinstance(given[0] if isinstance(given, list | tuple) and given else given, Frame)


def is_uint8(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return bool(array.dtype.char == "B")
    if hasattr(array, "dtype"):
        return str(array.dtype).endswith("uint8")  # Also "torch.uint8".
    return bool(getattr(array, "__cuda_array_interface__", {}).get("typestr") == "|u1")


def arrays_in(given: Any) -> Sequence[Any]:
    """The arrays of a Frame or of a list of them, or else `given` itself."""
    if isinstance(given, Frame):
        return given.arrays
    return [array for each in given for array in arrays_in(each)] if is_frames(given) else (given,)
