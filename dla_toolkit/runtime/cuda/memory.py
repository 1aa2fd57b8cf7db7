"""Buffers of bytes that the GPU can reach: device, pinned and managed memory. They start as zeros."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dla_toolkit.errors import InputError
from dla_toolkit.runtime.cuda.driver import Closing, Device, Resource
from dla_toolkit.runtime.cuda.streams import Stream, StreamLike, stream_handle

_PORTABLE_AND_MAPPED = 3
_ATTACH_GLOBAL = 1
_ATTACH_HOST = 2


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
        return array_interface(self.address, (self.nbytes,))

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
        return as_ndarray(self._live(), array_interface(self.address, (self.nbytes,)))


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


def as_ndarray(owner: object, interface: dict[str, Any]) -> NDArray[Any]:
    """The memory that an array interface describes, as an array that keeps its `owner` alive."""
    return np.asarray(SimpleNamespace(owner=owner, __array_interface__=interface))


def array_interface(address: int, shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> dict[str, Any]:
    """The description of an array that NumPy's and CUDA's array interfaces share."""
    return {"version": 3, "shape": shape, "typestr": np.dtype(dtype).str, "data": (address, False), "strides": None}
