"""CUDA for the runtime and for users, on cuda-python, which loads on first use. Public as dla_toolkit.cuda."""

from dla_toolkit.runtime.cuda.driver import Device, DeviceInfo, Versions, device_count, error_for, profiling, versions
from dla_toolkit.runtime.cuda.gpu_array import GpuArray
from dla_toolkit.runtime.cuda.memory import (
    DeviceBuffer,
    GrowableBuffer,
    ManagedBuffer,
    MirroredBuffer,
    PinnedBuffer,
)
from dla_toolkit.runtime.cuda.packing import GraphStream, pack, unpack
from dla_toolkit.runtime.cuda.streams import Event, Graph, Stream

__all__ = [
    "Device",
    "DeviceBuffer",
    "DeviceInfo",
    "Event",
    "GpuArray",
    "Graph",
    "GraphStream",
    "GrowableBuffer",
    "ManagedBuffer",
    "MirroredBuffer",
    "PinnedBuffer",
    "Stream",
    "Versions",
    "device_count",
    "error_for",
    "pack",
    "profiling",
    "unpack",
    "versions",
]
