"""A DLA part's inputs and outputs for GPU arrays: what each must be, and the kernels that convert it.

Launches are planned for address 0, which is aligned as a slot's buffers are.
"""

from typing import Any, NamedTuple

import numpy as np

from dla_toolkit.data.frame import Frame
from dla_toolkit.errors import InputError
from dla_toolkit.packing import check_real_type
from dla_toolkit.runtime.arrays import (
    TensorSpec,
    check_frames,
    check_input,
    check_not_pixels,
    check_output,
    frame_error,
)
from dla_toolkit.runtime.cuda.geometry import ELEMENT_TYPES
from dla_toolkit.runtime.cuda.gpu_array import GpuView
from dla_toolkit.runtime.cuda.interop import StreamWork
from dla_toolkit.runtime.cuda.kernel import Launch
from dla_toolkit.runtime.cuda.packing import GpuPacker, download
from dla_toolkit.runtime.cuda.resizing import GpuResizer
from dla_toolkit.runtime.dla_module import BoundTensor
from dla_toolkit.runtime.frames import FrameInput, is_frames, is_uint8


class _GpuTensor:
    def __init__(self, bound: BoundTensor) -> None:
        self._bound, binding = bound, bound.binding
        self._model_spec = TensorSpec(binding.name, binding.shape, np.dtype(binding.dtype))
        self._limits = (bound.rule.low, bound.rule.high) if bound.rule else None
        self._packer = GpuPacker(bound.layout, binding.scale, bound.normalization, binding.axes, self._limits)


class Packing(NamedTuple):
    """What is read of one input, and the launches that pack it."""

    views: list[GpuView]
    launches: list[Launch]


class GpuInput(_GpuTensor):
    """An input of the model that goes straight to its first DLA part."""

    def __init__(self, spec: TensorSpec, bound: BoundTensor, frames: FrameInput | None, is_normalized: bool) -> None:
        super().__init__(bound)
        self._spec, self._frames, self._is_normalized = spec, frames, is_normalized
        self._what, self._resizer = f"Input {spec.name!r}", None
        if frames and bound.normalization:
            scale = bound.binding.scale
            self._resizer = GpuResizer(frames.fitting, bound.layout, scale, bound.normalization, self._limits)

    def can_pack(self, given: Any) -> bool:
        """Whether a kernel can pack it. None can if the model rearranges its pixels on their way to the DLA."""
        frames = self._frames
        return not (frames and not self._resizer and (is_frames(given) or (frames.kind and is_uint8(given))))

    def pack(self, work: StreamWork, given: Any) -> Packing:
        if self._frames and self._resizer and (frames := self._frames.frames_in(given)):
            packing, offset = Packing([], []), 0
            for frame in frames:
                views = [work.read(array, self._what) for array in frame.arrays]
                packing.views.extend(views)
                packing.launches.append(self._resizer.pack(work.device, frame, views, offset))
                offset += frame.batch * self._bound.layout.batch_stride
            return packing
        if is_frames(given):
            raise frame_error(self._what)
        view = work.read(given, self._what)
        self._check(view)
        return Packing([view], [self._packer.pack(work.device, view, 0)])

    def _check(self, view: GpuView) -> None:
        expected = self._model_spec.dtype
        if view.dtype == "uint8" and self._bound.frame_shape:
            return check_frames(self._spec, view.shape)
        if expected.kind != "f":
            if view.dtype not in ELEMENT_TYPES or not np.can_cast(view.dtype, expected):
                raise InputError(f"{self._what} takes {expected}, not {view.dtype}. Convert it.")
        else:
            if self._is_normalized:
                frames = self._spec if self._spec.dtype == np.uint8 else None
                check_not_pixels(self._model_spec, frames, view.dtype, view.shape)
            check_real_type(view.dtype, self._what)
        return check_input(self._model_spec, view.shape)


class GpuOutput(_GpuTensor):
    """An output of a model that is one DLA part."""

    def empty(self, work: StreamWork) -> Any:
        return work.empty(self._bound.binding.shape, self._bound.binding.dtype)

    def write(self, work: StreamWork, array: Any) -> GpuView:
        view = work.write(array, f"out for {self._model_spec.name!r}")
        check_output(self._model_spec, view.dtype, view.shape)
        return view

    def unpack(self, work: StreamWork, view: GpuView) -> Launch:
        return self._packer.unpack(work.device, view, 0)


def on_host(work: StreamWork, spec: TensorSpec, given: Any) -> Any:
    """A copy of an array, a Frame or a list of Frames, once the stream has come to it."""
    if isinstance(given, Frame):
        return given.with_arrays([on_host(work, spec, array) for array in given.arrays])
    if is_frames(given):
        return [on_host(work, spec, frame) for frame in given]
    return download(work, given, f"Input {spec.name!r}")
