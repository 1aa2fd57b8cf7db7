"""GPU memory: buffers of bytes, which start as zeros; GpuArray; and DLPack capsules, read and made through ctypes."""

import ctypes
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dla_toolkit.errors import InputError
from dla_toolkit.packing import DLPACK_CUDA, as_array
from dla_toolkit.runtime.cuda.driver import Closing, Device, Resource
from dla_toolkit.runtime.cuda.streams import DEFAULT_TIMEOUT_S, Event, Stream, StreamLike, stream_handle

_PORTABLE_AND_MAPPED = 3
_ATTACH_GLOBAL = 1
_ATTACH_HOST = 2
NO_SYNCHRONIZATION = -1

_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Buffer(Resource):
    """Memory that the GPU can reach at `address`. PyTorch and CuPy see it as an array of uint8."""

    def __init__(self, nbytes: int, device: Device | int | None) -> None:
        if not isinstance(nbytes, int | np.integer) or not 0 < nbytes < 1 << 63:
            raise InputError(f"A buffer's size is a positive number of bytes, not {nbytes!r}.")
        super().__init__(device)
        self.nbytes = int(nbytes)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.nbytes:,} bytes on CUDA device {self.device.index}>"

    @property
    def address(self) -> int:
        return self.handle

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return _array_interface(self.address, (self.nbytes,))

    def copy_from(self, source: "Buffer", stream: StreamLike) -> None:
        """Queue a copy of all of `source` to the start of this buffer."""
        if source.nbytes > self.nbytes:
            raise InputError(f"{source!r} does not fit in {self!r}.")
        self.device.call("cuMemcpyAsync", self.address, source.address, source.nbytes, stream_handle(stream))

    def _zero_on_device(self) -> None:
        # On the default stream this would wait for others' work, and yet not be ordered with our streams.
        with Stream(self.device) as stream:
            self.device.call("cuMemsetD8Async", self.address, 0, self.nbytes, stream.handle)
            stream.synchronize()


class DeviceBuffer(Buffer):
    """What cudaMalloc gives: the one kind that is known to register with cuDLA."""

    def __init__(self, nbytes: int, device: Device | int | None = None, *, zeroed: bool = True) -> None:
        super().__init__(nbytes, device)
        self._acquire("cuMemAlloc", self.nbytes, release="cuMemFree_v2")
        if zeroed:
            self._zero_on_device()


class _HostVisibleBuffer(Buffer):
    @property
    def host(self) -> NDArray[np.uint8]:
        """The memory as an array, which keeps it allocated even past `close()`."""
        return np.asarray(_Exposed(self._live(), _array_interface(self.address, (self.nbytes,))))


class PinnedBuffer(_HostVisibleBuffer):
    """Page-locked host memory, which copies asynchronously and which kernels can reach at the same address."""

    def __init__(self, nbytes: int, device: Device | int | None = None) -> None:
        super().__init__(nbytes, device)
        self._acquire("cuMemHostAlloc", self.nbytes, _PORTABLE_AND_MAPPED, release="cuMemFreeHost")
        self.host.fill(0)


class ManagedBuffer(_HostVisibleBuffer):
    """Memory that the driver moves between host and GPU. On Orin the host may touch it beside a running kernel,
    anyone's, only after `to_host`."""

    def __init__(self, nbytes: int, device: Device | int | None = None) -> None:
        super().__init__(nbytes, device)
        self._acquire("cuMemAllocManaged", self.nbytes, _ATTACH_GLOBAL, release="cuMemFree_v2")
        self._zero_on_device()

    def to_device(self, stream: StreamLike) -> None:
        self.device.call("cuStreamAttachMemAsync", stream_handle(stream), self.address, 0, _ATTACH_GLOBAL)

    def to_host(self, stream: StreamLike) -> None:
        self.device.call("cuStreamAttachMemAsync", stream_handle(stream), self.address, 0, _ATTACH_HOST)


class MirroredBuffer(Closing):
    """The same bytes for host and GPU: pinned and device memory (discrete), or one managed buffer (unified).

    Call `to_device` before the GPU uses it, and `to_host` and a wait before the host does, whichever the kind.
    """

    def __init__(
        self, nbytes: int, kind: Literal["discrete", "unified"] = "discrete", device: Device | int | None = None
    ) -> None:
        self._on_host: _HostVisibleBuffer
        self.on_device: Buffer
        if kind == "discrete":
            self._on_host, self.on_device = PinnedBuffer(nbytes, device), DeviceBuffer(nbytes, device)
        elif kind == "unified":
            self._on_host = self.on_device = ManagedBuffer(nbytes, device)
            with Stream(device) as stream:
                self.to_host(stream)
                stream.synchronize()
        else:
            raise InputError(f"A mirrored buffer is 'discrete' or 'unified', not {kind!r}.")
        self.kind = kind
        self.nbytes = self._on_host.nbytes

    @property
    def host(self) -> NDArray[np.uint8]:
        return self._on_host.host

    @property
    def device_address(self) -> int:
        return self.on_device.address

    def to_device(self, stream: StreamLike) -> None:
        if isinstance(self.on_device, ManagedBuffer):
            self.on_device.to_device(stream)
        else:
            self.on_device.copy_from(self._on_host, stream)

    def to_host(self, stream: StreamLike) -> None:
        if isinstance(self._on_host, ManagedBuffer):
            self._on_host.to_host(stream)
        else:
            self._on_host.copy_from(self.on_device, stream)

    def close(self) -> None:
        self._on_host.close()
        self.on_device.close()


B = TypeVar("B", bound=Buffer | MirroredBuffer)


class GrowableBuffer(Closing, Generic[B]):
    """A buffer for outputs whose size is known only late, such as `GrowableBuffer(MirroredBuffer)`."""

    def __init__(self, allocate: Callable[[int], B]) -> None:
        self._allocate = allocate
        self.buffer: B | None = None

    def reserve(self, nbytes: int) -> B:
        """A buffer of at least that size. Growing does not keep the contents, and at least doubles the size."""
        if self.buffer is None:
            self.buffer = self._allocate(max(nbytes, 1))
        elif nbytes > self.buffer.nbytes:
            self.buffer = self._allocate(max(nbytes, 2 * self.buffer.nbytes))
        return self.buffer

    def close(self) -> None:
        if self.buffer:
            self.buffer.close()
        self.buffer = None


class _Exposed:
    """Lets NumPy describe memory, and keep its owner alive."""

    def __init__(self, owner: object, interface: dict[str, object]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def _array_interface(address: int, shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> dict[str, Any]:
    """The description of an array that NumPy's and CUDA's array interfaces share."""
    return {"version": 3, "shape": shape, "typestr": np.dtype(dtype).str, "data": (address, False), "strides": None}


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
        return _array_interface(self.buffer.address, self.shape, self.dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.device.index

    def __dlpack__(self, *, stream: int | None = None, copy: bool | None = None, **wishes: object) -> object:
        if copy or wishes.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError("A GpuArray is shared as it is, never copied or moved. Use to_host() for a copy.")
        self.order_before(stream or 0)
        return dlpack_export(self, _array_interface(self.buffer.address, self.shape, self.dtype), self.device.index)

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
    capsule = np.asarray(_Exposed(owner, interface)).__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = DLPACK_CUDA, device_index
    return capsule


def _tensor_in(capsule: object) -> _DLTensor:
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
