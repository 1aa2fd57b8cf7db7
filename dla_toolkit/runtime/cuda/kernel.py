"""Compiles the kernels with NVRTC, once for each geometry.h, and launches them."""

import ctypes
import functools
from collections.abc import Sequence
from importlib import import_module, resources
from typing import Any, NamedTuple

import numpy as np

from dla_toolkit.errors import MachineError
from dla_toolkit.loadable.layout import Layout
from dla_toolkit.loadable.preprocess import Normalization
from dla_toolkit.runtime.cuda.driver import Device

THREADS = 256
WIDEST_ACCESS = 16


_HEADERS = "intrinsics.cuh", "values.cuh"

_PARAMETER_TYPES = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_float, ctypes.c_void_p, ctypes.c_void_p)


def constants(kind: str, **values: int) -> str:
    return f"constexpr {kind} {', '.join(f'k{name} = {value:d}' for name, value in values.items())};"


def _limits(low: float, high: float) -> str:
    largest = float(np.finfo(np.float32).max)
    return f"constexpr float kLow = {_float(max(low, -largest))}, kHigh = {_float(min(high, largest))};"


def _float(value: float) -> str:
    return f"{float(np.float32(value)).hex()}f"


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
