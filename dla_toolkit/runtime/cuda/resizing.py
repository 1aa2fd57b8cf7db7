"""Frames on the GPU to a packed input, bit for bit as on the host, by kernels/resizing.cu."""

import math
from collections.abc import Sequence

from dla_toolkit.data.frame import Frame
from dla_toolkit.data.resizing import Fitting, ResizeSpec, source_planes
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.layout import Layout
from dla_toolkit.loadable.preprocess import Normalization
from dla_toolkit.runtime.cuda.driver import Device
from dla_toolkit.runtime.cuda.kernel import THREADS, WIDEST_ACCESS, Kernel, Launch, constants, table, values_header
from dla_toolkit.runtime.cuda.memory import GpuView
from dla_toolkit.runtime.cuda.packing import footprint

_MOST_SOURCES = 4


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
        self._row_pixels = layout.row_stride // (layout.lanes * (1 if scale else 2))
        self._blocks_per_image = -(-layout.shape[2] * self._row_pixels // THREADS)
        self._kernels: dict[tuple[object, ...], Kernel] = {}

    def pack(self, device: Device, frame: Frame, arrays: Sequence[GpuView], buffer: int) -> Launch:
        """`arrays` are the frame's own, and `buffer` is where its first image goes, aligned as a whole buffer's are."""
        spec, seen = self._fitting.spec(frame), [footprint(array) for array in arrays]
        if not frame.is_viewable(seen):
            raise InputError("On the GPU, one array of I420 must be contiguous. Give its three planes, or a copy.")
        planes = source_planes(frame, frame.split(seen))
        if planes[0].shape[:3] != (frame.batch, frame.height, frame.width):
            raise InputError(f"The arrays of {frame} have changed their shape.")
        sources: list[int] = []
        strides = []
        for source in spec.sources:
            plane = planes[source.plane]
            address, (image_stride, row_stride, pixel_stride, channel_stride) = plane.ctypes.data, plane.strides
            for channel in source.channels:
                sources += (address + channel * channel_stride, image_stride, row_stride)
                strides.append(pixel_stride)
        key = device.index, spec[2:], tuple(strides), frame.batch
        if key not in self._kernels:
            blocks = frame.batch * self._blocks_per_image
            self._kernels[key] = Kernel(device, "resizing.cu", self.header(spec, strides), blocks)
        unused = (0, 0, 0) * (_MOST_SOURCES - len(strides))
        return Launch(
            self._kernels[key], 0, buffer, self._factor, frames=(*spec.x[:-1], *spec.y[:-1], *sources, *unused)
        )

    def header(self, spec: ResizeSpec, pixel_strides: Sequence[int]) -> str:
        """geometry.h. The kernel takes each channel as a source of its own."""
        layout, sources = self._layout, [source for source in spec.sources for _ in source.channels]
        _, channels, height, width = layout.shape
        alignment = math.gcd(WIDEST_ACCESS, layout.row_stride, layout.plane_stride, layout.batch_stride)
        lines = [
            self._values,
            constants("int", C=channels, H=height, W=width, Lanes=layout.lanes, Planes=-(-channels // layout.lanes)),
            constants("int", RowPixels=self._row_pixels, BlocksPerImage=self._blocks_per_image),
            constants("int", Sources=len(sources), BufferAlignment=alignment),
            constants("bool", Antialias=spec.antialias, Mixed=bool(spec.mixes)),
            table("int", "x_shift", [source.x_shift for source in sources]),
            table("int", "y_shift", [source.y_shift for source in sources]),
            table("long long", "pixel_stride", pixel_strides),
            table("int", "mix", [term for mix in spec.mixes for term in mix] or [0]),
            table("int", "padding", spec.padding),
        ]
        return "\n".join(lines) + "\n"
