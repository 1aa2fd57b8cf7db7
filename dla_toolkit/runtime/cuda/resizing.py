"""Frames on the GPU to a packed input, bit for bit as on the host, by kernels/resizing.cu."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit.data.frame import Frame
from dla_toolkit.data.resizing import Fitting, ResizeSpec, source_planes
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.layout import ELEMENT_BYTES, Layout
from dla_toolkit.loadable.preprocess import Normalization
from dla_toolkit.runtime.cuda.driver import Device
from dla_toolkit.runtime.cuda.gpu_array import GpuView
from dla_toolkit.runtime.cuda.kernel import THREADS, WIDEST_ACCESS, Kernel, Launch, constants, table, values_header
from dla_toolkit.runtime.cuda.packing import footprint
from dla_toolkit.types import Array

_MANY_PIXELS = 1 << 20


class PlaneForm(NamedTuple):
    """What a kernel is compiled for. `word_bytes` is a pixel's size if that is an aligned word, or else 1."""

    pixel_stride: int
    channel_stride: int
    word_bytes: int = 1

    @classmethod
    def of(cls, plane: Array, place: Sequence[int]) -> "PlaneForm":
        """The form of a plane. `place` is its address, and its strides between images and between rows."""
        size, (pixel_stride, channel_stride) = plane.shape[3], plane.strides[2:]
        is_word = size in (2, 4) and channel_stride == 1 and math.gcd(size, pixel_stride, *place) == size
        return cls(pixel_stride, channel_stride, size if is_word else 1)


class GpuResizer:
    """The converter of frames for one tensor. Its kernels depend on a frame's format, but not on its size."""

    def __init__(
        self,
        fitting: Fitting,
        layout: Layout,
        scale: float | None,
        normalization: Normalization,
        limits: tuple[float, float] | None = None,
    ) -> None:
        self._fitting, self._layout, self._factor = fitting, layout, 1 / (scale or 1)
        self._values = values_header(layout, normalization, limits)
        self._kernels: dict[tuple[object, ...], Kernel] = {}

    def pack(self, device: Device, frame: Frame, arrays: Sequence[GpuView], buffer: int) -> Launch:
        """The launch that packs a frame from its `arrays`. Its first image goes to `buffer`, which is aligned."""
        spec, seen = self._fitting.spec(frame), [footprint(array) for array in arrays]
        if not frame.is_viewable(seen):
            raise InputError("On the GPU, one array of I420 must be contiguous. Give its three planes, or a copy.")
        planes = source_planes(frame, frame.split(seen))
        if planes[0].shape[:3] != (frame.batch, frame.height, frame.width):
            raise InputError(f"The arrays of {frame} have changed their shape.")
        places = [(plane.ctypes.data, *plane.strides[:2]) for plane in planes]
        forms = tuple([PlaneForm.of(plane, place) for plane, place in zip(planes, places, strict=True)])
        key = device.index, spec[2:], forms, frame.batch
        if key not in self._kernels:
            self._kernels[key] = Kernel(device, "resizing.cu", *self.geometry(spec, forms, frame.batch))
        arguments = (*spec.x[:-1], *spec.y[:-1], *chain(*places))
        return Launch(self._kernels[key], 0, buffer, self._factor, frames=arguments)

    def geometry(self, spec: ResizeSpec, forms: Sequence[PlaneForm], batch: int) -> tuple[str, int]:
        """geometry.h, and the size of the grid. The kernel takes each channel as a source of its own."""
        layout, sources = self._layout, [source for source in spec.sources for _ in source.channels]
        _, channels, height, width = layout.shape
        row_pixels = layout.row_stride // (layout.lanes * ELEMENT_BYTES[layout.precision])
        # A thread's rows share its work along x. These counts were the fastest on an H200.
        rows = 1 if spec.antialias else 4 if batch * height * width >= _MANY_PIXELS else 2
        planes = ceil_div(channels, layout.lanes)
        blocks = ceil_div(ceil_div(height, rows) * row_pixels, THREADS)
        alignment = math.gcd(WIDEST_ACCESS, layout.row_stride, layout.plane_stride, layout.batch_stride)
        offsets = [c * forms[source.plane].channel_stride for source in spec.sources for c in source.channels]
        lines = [
            self._values,
            constants("int", C=channels, H=height, W=width, Lanes=layout.lanes, Planes=planes),
            constants("int", RowPixels=row_pixels, Rows=rows, BlocksPerImage=blocks),
            constants("int", Sources=len(sources), BufferAlignment=alignment),
            constants("bool", Antialias=spec.antialias, Mixed=bool(spec.mixes)),
            *(
                table("int", name, [getattr(each, name) for each in sources])
                for name in ("plane", "x_shift", "y_shift")
            ),
            table("int", "word_bytes", [forms[source.plane].word_bytes for source in sources]),
            table("long long", "pixel_stride", [forms[source.plane].pixel_stride for source in sources]),
            table("long long", "channel_offset", offsets),
            table("int", "mix", [term for mix in spec.mixes for term in mix] or [0]),
            table("int", "padding", spec.padding),
        ]
        return "\n".join(lines) + "\n", batch * blocks
