"""The kernels, compiled by NVRTC for each geometry, and how kernels/packing.cu divides a tensor among threads."""

import ctypes
import functools
import math
from collections.abc import Sequence
from importlib import import_module, resources
from typing import Any, NamedTuple

import numpy as np

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit.errors import InputError, MachineError
from dla_toolkit.loadable.layout import ELEMENT_BYTES, Layout
from dla_toolkit.loadable.preprocess import Normalization
from dla_toolkit.runtime.cuda.driver import Device

THREADS = 256
WARP = 32
SECTOR_BYTES = 32
WIDEST_ACCESS = 16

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

_HEADERS = "intrinsics.cuh", "values.cuh"

Runs = tuple[tuple[int, int], ...]
_PARAMETER_TYPES = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_float, ctypes.c_void_p, ctypes.c_void_p)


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


def constants(kind: str, **values: int) -> str:
    return f"constexpr {kind} {', '.join(f'k{name} = {value:d}' for name, value in values.items())};"


def _limits(low: float, high: float) -> str:
    largest = float(np.finfo(np.float32).max)
    return f"constexpr float kLow = {_float(max(low, -largest))}, kHigh = {_float(min(high, largest))};"


def _float(value: float) -> str:
    return f"{float(np.float32(value)).hex()}f"


def _array_offset(runs: Runs) -> str:
    terms = [
        f"i / {math.prod(inner for inner, _ in runs[:index])} % {length} * {stride}"
        for index, (length, stride) in enumerate(runs)
    ]
    return f"DEVICE long long array_offset(long long i) {{ return {' + '.join(terms) or 'i'}; }}"


def table(kind: str, name: str, values: Sequence[float]) -> str:
    """A function from an index to one of the values, which the compiler folds away."""
    *first, last = (_float(value) if kind == "float" else str(value) for value in values)
    choices = "".join(f"i == {index} ? {value} : " for index, value in enumerate(first))
    return f"DEVICE {kind} {name}(int i) {{ return {choices}{last}; }}"


def values_header(layout: Layout, normalization: Normalization, limits: tuple[float, float] | None) -> str:
    """The part of geometry.h that every kernel has."""
    lines = [
        f"#define STORED {'Half' if layout.precision == 'fp16' else 'signed char'}",
        constants("int", Threads=THREADS),
        constants("long long", RowStride=layout.row_stride, PlaneStride=layout.plane_stride),
        constants("long long", BatchStride=layout.batch_stride),
        constants("bool", Checked=limits is not None),
        _limits(*limits or (0, 0)),
        table("int", "source_channel", normalization.source_channel),
        table("float", "gain", normalization.gain),
        table("float", "bias", normalization.bias),
    ]
    return "\n".join(lines)


class Kernel:
    """One of kernels/, compiled with a geometry.h and loaded on one device."""

    def __init__(self, device: Device, name: str, geometry: str, blocks: int) -> None:
        self.device = device
        self.configuration = (_load(device.index, name, geometry), blocks, 1, 1, THREADS, 1, 1, 0)


class _Frames(ctypes.Structure):
    _fields_ = (("words", ctypes.c_int64 * 21),)


class Launch(NamedTuple):
    """A kernel with its arguments.

    `factor` is the scale or its inverse. `counts` and `flag` are addresses in a task's Counters. `frames` has the
    fields of its namesake in kernels/resizing.cu.
    """

    kernel: Kernel
    array: int
    buffer: int
    factor: float
    counts: int = 0
    flag: int = 0
    frames: tuple[int, ...] = ()

    def placed(self, buffer: int, counts: int = 0, flag: int = 0) -> "Launch":
        """The same launch on a real buffer, for one that was planned for a buffer at address 0."""
        return Launch(self.kernel, self.array, self.buffer + buffer, self.factor, counts, flag, self.frames)

    def queue(self, stream: int) -> None:
        values: tuple[Any, ...] = self[1:-1]
        parameters = (
            ((*values, _Frames(self.frames)), (*_PARAMETER_TYPES, None)) if self.frames else (values, _PARAMETER_TYPES)
        )
        self.kernel.device.call("cuLaunchKernel", *self.kernel.configuration, stream, parameters, 0)


def source(name: str) -> bytes:
    return resources.files(__package__).joinpath("kernels").joinpath(name).read_bytes()


def compile_kernel(name: str, geometry: str, capability: tuple[int, int]) -> bytes:
    """Machine code for a GPU of that compute capability. It takes no GPU."""
    headers = {b"geometry.h": geometry.encode(), **{each.encode(): source(each) for each in _HEADERS}}
    # A fused multiply-add would round a frame's normalization otherwise than the CPU does.
    options = [b"--gpu-architecture=sm_%d%d" % capability, b"--std=c++17", b"--fmad=false"]
    program = _call(
        "nvrtcCreateProgram", source(name), name.encode(), len(headers), list(headers.values()), list(headers)
    )
    try:
        (status,) = _nvrtc().nvrtcCompileProgram(program, len(options), options)
        if status:
            log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise MachineError(f"NVRTC could not compile {name} ({status.name}). Is it as new as this GPU?\n{log}")
        return _read(program, "CUBIN")
    finally:
        _call("nvrtcDestroyProgram", program)


@functools.cache
def _load(device_index: int, name: str, geometry: str) -> Any:
    # Modules stay loaded: queued work and graphs may refer to them, and each takes a few kilobytes.
    device = Device(device_index)
    module = device.call("cuModuleLoadData", compile_kernel(name, geometry, device.info().compute_capability))
    return device.call("cuModuleGetFunction", module, b"run")


@functools.cache
def _nvrtc() -> Any:
    try:
        nvrtc = import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise MachineError(
            "GPU arrays need NVRTC, of the same CUDA generation as cuda-python, and it did not load. On a Jetson, "
            "install JetPack's cuda-nvrtc package; elsewhere, pip's nvidia-cuda-nvrtc (nvidia-cuda-nvrtc-cu12 for "
            "CUDA 12). Or pass NumPy arrays."
        ) from error
    return nvrtc


def _call(name: str, *arguments: object) -> Any:
    status, *values = getattr(_nvrtc(), name)(*arguments)
    if status:
        raise MachineError(f"{name} failed with {status.name}.")
    return values[0] if values else None


def _read(program: Any, what: str) -> bytes:
    content = bytes(bytearray(_call(f"nvrtcGet{what}Size", program)))  # cuda-python fills a bytes object in place.
    _call(f"nvrtcGet{what}", program, content)
    return content
