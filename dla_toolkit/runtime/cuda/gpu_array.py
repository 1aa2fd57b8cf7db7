"""GpuArray, and the DLPack capsules through which libraries share GPU arrays."""

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dla_toolkit.errors import InputError
from dla_toolkit.packing import DLPACK_CUDA, as_array
from dla_toolkit.runtime.cuda.driver import Device
from dla_toolkit.runtime.cuda.memory import DeviceBuffer, PinnedBuffer, array_interface, as_ndarray
from dla_toolkit.runtime.cuda.streams import DEFAULT_TIMEOUT_S, Event, Stream, stream_handle

NO_SYNCHRONIZATION = -1

_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class GpuArray:
    """An array on the GPU, in C order and unset at first. DLPack and the array interface share it without a copy."""

    def __init__(self, shape: Sequence[int], dtype: DTypeLike, device: Device | int | None = None) -> None:
        try:
            self.shape, self.dtype = tuple(map(operator.index, shape)), np.dtype(dtype)
        except TypeError as error:
            raise InputError(f"A GpuArray takes a shape of whole numbers and a NumPy dtype: {error}") from error
        if self.dtype.kind not in "fiu" or not self.dtype.isnative or min(self.shape, default=1) < 1:
            raise InputError(f"A GpuArray holds at least one real number; got shape {self.shape} of {self.dtype}.")
        self.buffer = DeviceBuffer(math.prod(self.shape) * self.dtype.itemsize, device, zeroed=False)
        self.device = self.buffer.device
        self.written: Event | None = None

    @classmethod
    def from_host(cls, array: ArrayLike, device: Device | int | None = None) -> "GpuArray":
        values = as_array(array, "The array")
        result = cls(values.shape, values.dtype.newbyteorder("="), device)
        with PinnedBuffer(result.buffer.nbytes, result.device) as staging, Stream(result.device) as stream:
            staging.host.view(result.dtype).reshape(result.shape)[...] = values
            result.buffer.copy_from(staging, stream)
            stream.synchronize()
        return result

    def to_host(self, timeout_s: float = DEFAULT_TIMEOUT_S) -> NDArray[Any]:
        """A NumPy copy, once the work that writes this array has finished."""
        self._wait(timeout_s)
        with PinnedBuffer(self.buffer.nbytes, self.device) as staging, Stream(self.device) as stream:
            staging.copy_from(self.buffer, stream)
            stream.synchronize(timeout_s)
            return staging.host.view(self.dtype).reshape(self.shape).copy()

    def __repr__(self) -> str:
        return f"<GpuArray {self.shape} of {self.dtype} on CUDA device {self.device.index}>"

    def order_before(self, stream: int) -> None:
        if self.written and stream != NO_SYNCHRONIZATION:
            self.device.call("cuStreamWaitEvent", stream_handle(stream), self.written.handle, 0)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # Waits here, since some consumers ignore the interface's stream. DLPack orders without waiting.
        self._wait(DEFAULT_TIMEOUT_S)
        return array_interface(self.buffer.address, self.shape, self.dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.device.index

    def __dlpack__(self, *, stream: int | None = None, copy: bool | None = None, **wishes: object) -> object:
        if copy or wishes.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError("A GpuArray is shared as it is, never copied or moved. Use to_host() for a copy.")
        self.order_before(stream or 0)
        return dlpack_export(self, array_interface(self.buffer.address, self.shape, self.dtype), self.device.index)

    def _wait(self, timeout_s: float) -> None:
        if self.written:
            self.written.synchronize(timeout_s)


class GpuView(NamedTuple):
    """Where an array's values are, for as long as `owner` lives. Strides are bytes, or None for C order."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: str
    owner: object
    read_only: bool = False


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def dlpack_view_of(capsule: object) -> GpuView:
    """The memory in a DLPack capsule. That stays unconsumed, so its own destructor tells the producer."""
    tensor = _tensor_in(capsule)
    strides = tuple(step * tensor.bits // 8 for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    name = _TYPE_NAMES.get(tensor.type_code, "unknown")
    dtype = f"{name}{tensor.bits}" if tensor.lanes == 1 else f"{name}{tensor.bits}x{tensor.lanes}"
    return GpuView(tensor.data + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim]), strides, dtype, capsule)


def dlpack_export(owner: object, interface: dict[str, Any], device_index: int) -> object:
    """A capsule for GPU memory. NumPy makes it, never reading the memory, so that its deleter is not Python code."""
    capsule = as_ndarray(owner, interface).__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = DLPACK_CUDA, device_index
    return capsule


def _tensor_in(capsule: object) -> _DLTensor:
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
