"""How kernels/packing.cu divides a tensor among threads, as the geometry.h that it is compiled with."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.layout import ELEMENT_BYTES, Layout
from dla_toolkit.loadable.preprocess import Normalization
from dla_toolkit.runtime.cuda.kernel import THREADS, WIDEST_ACCESS, constants, values_header

WARP = 32
SECTOR_BYTES = 32

ELEMENT_TYPES = {
    "float16": "Half",
    "float32": "float",
    "float64": "double",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
}

Runs = tuple[tuple[int, int], ...]


class KernelSpec(NamedTuple):
    """All that a kernel depends on. The array is `tensor.transpose(axes).reshape(shape)`; strides are bytes."""

    pack: bool
    layout: Layout
    normalization: Normalization | None
    axes: tuple[int, ...]
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    array_misalignment: int
    buffer_misalignment: int
    limits: tuple[float, float] | None = None  # Given, it counts unusual values. Those beyond the limits are far.


class Tiling(NamedTuple):
    """What one thread converts."""

    pixels: int
    channels: int
    planes_together: int = 1


class Geometry:
    """How a kernel's threads divide its tensor. `header()` is geometry.h, and `blocks` the size of the grid."""

    def __init__(self, spec: KernelSpec) -> None:
        layout = spec.layout
        self.spec = spec
        self.element = np.dtype(spec.dtype).itemsize
        self.stored = ELEMENT_BYTES[layout.precision]
        self.n, self.c, self.h, self.w = layout.shape
        self.lanes = layout.lanes
        self.planes = ceil_div(self.c, self.lanes)
        self.row_pixels = layout.row_stride // (self.lanes * self.stored)
        self.strides, self.runs = _nchw_strides(spec)
        if layout.row_stride == self.w * self.lanes * self.stored and self._rows_adjoin():
            self.h, self.w, self.row_pixels = 1, self.h * self.w, self.h * self.w
        self._check_alignment()
        self.realigns = self._should_realign()
        self.tiling = self.choose_tiling()
        covered = self.row_pixels if spec.pack else (ceil_div(self.w, WARP) + 1) * WARP if self.realigns else self.w
        self.tiles_per_row = ceil_div(covered, self.tiling.pixels)
        self.tiles = self.n * self.planes * self.h * self.tiles_per_row * self.lanes // self.tiling.channels
        self.blocks = ceil_div(self.tiles, THREADS)

    def choose_tiling(self) -> Tiling:
        """The tile of one thread, as was fastest on an H100. All aim at wide accesses that fill whole sectors."""
        if self.realigns:
            return Tiling(1, self.lanes)
        channels = min(self.lanes, WIDEST_ACCESS // self.stored)
        pixels = WIDEST_ACCESS // (self.stored * channels)
        if abs(self.strides[1]) < abs(self.strides[3]) or self.w == 1:
            return self._channels_last_tiling(pixels, channels)
        alignment = self._run_alignment(3) if self._adjoin(3) else self.element
        if self.lanes == 1:
            widest = WIDEST_ACCESS * (2 if self.spec.pack else 1) // self.element
            pixels = min(pixels, widest if alignment == WIDEST_ACCESS else 4)
        elif pixels == 1 and alignment > self.element and (self.element == 2 or (self.spec.pack and self.stored == 1)):
            pixels = 2
        return Tiling(pixels, channels)

    def _channels_last_tiling(self, pixels: int, channels: int) -> Tiling:
        if self.spec.pack:
            together = max(count for count in range(1, WIDEST_ACCESS // self.stored + 1) if self.planes % count == 0)
            return Tiling(pixels, min(channels, 8), together)
        widest = WIDEST_ACCESS // self.element if self._run_alignment(1) == WIDEST_ACCESS else 4
        return Tiling(pixels, min(channels, widest), self.planes)

    def _should_realign(self) -> bool:
        """Whether to use the unpacking kernel for long rows that start in the middle of a sector."""
        straddles = self.strides[1] % SECTOR_BYTES or (self.h > 1 and self.strides[2] % SECTOR_BYTES)
        suits = self.lanes > 4 and self.w >= 8 * WARP and self._adjoin(3)
        return bool(straddles and suits and not self.spec.pack)

    def header(self) -> str:
        spec, layout, tiling = self.spec, self.spec.layout, self.tiling
        along_pixels = tiling.pixels > 1 and self._adjoin(3)
        along_channels = not along_pixels and tiling.channels > 1 and self._adjoin(1) and not spec.normalization
        lines = [
            f"#define PACK {spec.pack:d}",
            f"#define REALIGN {self.realigns:d}",
            f"#define ELEMENT {ELEMENT_TYPES[spec.dtype]}",
            values_header(layout, spec.normalization or Normalization((0,), (1.0,), (0.0,)), spec.limits),
            f"using Index = unsigned{' long long' if layout.size >= 1 << 31 else ''};",
            constants("Index", C=self.c, H=self.h, W=self.w, Lanes=self.lanes, Planes=self.planes),
            constants("Index", Tiles=self.tiles, TilesPerRow=self.tiles_per_row, RowPixels=self.row_pixels),
            constants("int", PlanesTogether=tiling.planes_together),
            constants("int", Pixels=tiling.pixels, Channels=tiling.channels, Warp=WARP),
            constants("long long", **{f"Stride{name}": step for name, step in zip("NCHW", self.strides, strict=True)}),
            constants("int", RunAlignment=self._run_alignment(3 if along_pixels else 1)),
            constants("int", BufferAlignment=self._buffer_alignment()),
            constants("bool", Frame=bool(spec.normalization), RunsOfPixels=along_pixels, RunsOfChannels=along_channels),
            _array_offset(self.runs),
        ]
        return "\n".join(lines) + "\n"

    def _check_alignment(self) -> None:
        # No library's kernels take such arrays. Ours could go byte by byte, but CUDA 13.0 miscompiles that for FP16.
        array_alignment = _alignment(self.spec.array_misalignment, *(stride for _, stride in _runs(self.spec)))
        if array_alignment < self.element or self._buffer_alignment() < self.stored:
            raise InputError("On the GPU, each value's address must be a multiple of its size. Copy the array first.")

    def _buffer_alignment(self) -> int:
        layout = self.spec.layout
        row_stride = layout.row_stride if self.h > 1 else 0
        return _alignment(self.spec.buffer_misalignment, row_stride, layout.plane_stride, layout.batch_stride)

    def _rows_adjoin(self) -> bool:
        if self.w == 1:
            self.strides[3] = self.strides[2]
        return self.h == 1 or self.strides[2] == self.w * self.strides[3]

    def _adjoin(self, axis: int) -> bool:
        """Whether neighbours along that axis are neighbours in the array's memory."""
        return not self.runs and self.strides[axis] == self.element

    def _run_alignment(self, axis: int) -> int:
        steps = (stride for other, stride in enumerate(self.strides) if other != axis and (other != 2 or self.h > 1))
        return _alignment(self.spec.array_misalignment, *steps)


def _runs(spec: KernelSpec) -> Runs:
    """The array's (length, stride) pairs, innermost first, with those that continue one another joined."""
    runs: list[tuple[int, int]] = []
    for length, stride in zip(reversed(spec.shape), reversed(spec.strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * length, runs[-1][1])
        elif length > 1:
            runs.append((length, stride))
    return tuple(runs)


def _nchw_strides(spec: KernelSpec) -> tuple[list[int], Runs]:
    """The array's N, C, H, W strides in bytes. If none can express the reshape: in elements, with runs."""
    n, _, h, w = spec.layout.shape
    lengths = (n, math.prod(spec.shape) // (n * h * w), h, w)  # A frame has its own number of channels.
    runs = _runs(spec)
    if (strides := _split(runs, lengths, spec.axes)) is not None:
        return strides, ()
    return _split(((math.prod(lengths), 1),), lengths, spec.axes) or [], runs


def _split(runs: Runs, lengths: Sequence[int], axes: Sequence[int]) -> list[int] | None:
    strides, remaining = [0] * 4, iter(runs)
    left, stride = 1, 0
    for axis in reversed(axes):
        if lengths[axis] == 1:
            continue
        if left == 1:
            left, stride = next(remaining)
        if left % lengths[axis]:
            return None
        strides[axis] = stride
        left, stride = left // lengths[axis], stride * lengths[axis]
    return strides


def _alignment(*offsets: int) -> int:
    return math.gcd(WIDEST_ACCESS, *offsets)


def _array_offset(runs: Runs) -> str:
    terms = [
        f"i / {math.prod(inner for inner, _ in runs[:index])} % {length} * {stride}"
        for index, (length, stride) in enumerate(runs)
    ]
    return f"DEVICE long long array_offset(long long i) {{ return {' + '.join(terms) or 'i'}; }}"
