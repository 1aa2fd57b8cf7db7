"""Other libraries' GPU arrays, put to use on one stream: after the work that makes them, and alive until ours ends."""

import functools
import sys
import threading
from collections import deque
from types import SimpleNamespace
from typing import Any

from dla_toolkit.errors import DeviceError, InputError
from dla_toolkit.packing import check_writable, is_gpu_array, type_name
from dla_toolkit.runtime.cuda.driver import INVALID_VALUE, Device, api, call
from dla_toolkit.runtime.cuda.gpu_array import (
    NO_SYNCHRONIZATION,
    GpuArray,
    GpuView,
    dlpack_view_of,
)
from dla_toolkit.runtime.cuda.streams import (
    LEGACY_STREAM,
    Event,
    StreamLike,
    graph_under_capture,
    is_capturing,
    stream_handle,
)

_UNREADABLE = (BufferError, KeyError, RuntimeError, TypeError, ValueError)

_in_use: dict[int, deque[tuple[Event, list[object]]]] = {}  # By stream.
_in_use_lock = threading.Lock()


class ArrayLibrary:
    """Any library that speaks DLPack or the CUDA array interface. Its results are GpuArrays."""

    frees_in_stream_order = False

    def device_index(self, array: Any) -> int:
        if hasattr(array, "__dlpack_device__"):
            return int(array.__dlpack_device__()[1])
        attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        try:
            return int(call("cuPointerGetAttribute", attribute, array.__cuda_array_interface__["data"][0]))
        except DeviceError as error:
            if error.status != INVALID_VALUE:
                raise
            raise ValueError("it is empty, or its address is not one of CUDA's.") from error

    def current_stream(self, device: Device) -> int:
        return LEGACY_STREAM

    def view(self, array: Any, stream: int, current: int) -> tuple[GpuView, int | None]:
        """The array's memory, and the stream that `stream` has yet to wait for before it uses that memory."""
        if hasattr(array, "__dlpack__"):
            return dlpack_view_of(array.__dlpack__(stream=stream)), None
        return _view_by_interface(array)

    def empty(self, shape: tuple[int, ...], dtype: str, device: Device, stream: int, current: int) -> Any:
        return GpuArray(shape, dtype, device)


class _Torch(ArrayLibrary):
    # Its two protocols each cost more than a kernel launch, and refuse a tensor that requires a gradient.
    frees_in_stream_order = True

    def __init__(self, torch: Any) -> None:
        self._torch = torch

    def device_index(self, array: Any) -> int:
        return int(array.get_device())

    def current_stream(self, device: Device) -> int:
        return self._torch.cuda.current_stream(device.index).cuda_stream or LEGACY_STREAM

    def view(self, array: Any, stream: int, current: int) -> tuple[GpuView, int | None]:
        if array.is_neg():
            raise ValueError("its negation is pending; call resolve_neg().")
        size = array.element_size()
        strides = tuple([step * size for step in array.stride()])
        dtype = str(array.dtype).removeprefix("torch.")
        return GpuView(array.data_ptr(), tuple(array.shape), strides, dtype, array), current

    def empty(self, shape: tuple[int, ...], dtype: str, device: Device, stream: int, current: int) -> Any:
        torch = self._torch
        if stream == current:
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device.index)
        default = torch.cuda.default_stream(device.index)
        with torch.cuda.stream(default if stream == LEGACY_STREAM else torch.cuda.ExternalStream(stream, device.index)):
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device.index)


class _CuPy(ArrayLibrary):
    frees_in_stream_order = True

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def device_index(self, array: Any) -> int:
        return int(array.device.id)

    def current_stream(self, device: Device) -> int:
        return self._cupy.cuda.get_current_stream(device.index).ptr or LEGACY_STREAM

    def view(self, array: Any, stream: int, current: int) -> tuple[GpuView, int | None]:
        return _view_by_interface(array)[0], current

    def empty(self, shape: tuple[int, ...], dtype: str, device: Device, stream: int, current: int) -> Any:
        cupy = self._cupy
        with cupy.cuda.Device(device.index):
            if stream == current:
                return cupy.empty(shape, dtype)
            with self._wrapped(stream, device):
                return cupy.empty(shape, dtype)

    def _wrapped(self, stream: int, device: Device) -> Any:
        streams = self._cupy.cuda
        if hasattr(streams.Stream, "from_external"):
            return streams.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
        return streams.ExternalStream(stream, device.index)  # CuPy 13, the last for JetPack 6's NumPy 1.


@functools.cache
def library_of(kind: type) -> ArrayLibrary:
    """The library that an array type belongs to. Imports nothing: whoever has an array of a library has imported it."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and issubclass(kind, torch.Tensor):
        return _Torch(torch)
    if cupy and issubclass(kind, cupy.ndarray):
        return _CuPy(cupy)
    return ArrayLibrary()


def _view_by_interface(array: Any) -> tuple[GpuView, int | None]:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ValueError("it has a mask.")
    address, read_only = interface["data"]
    strides = None if interface.get("strides") is None else tuple(interface["strides"])
    view = GpuView(address, tuple(interface["shape"]), strides, type_name(interface["typestr"]), array, read_only)
    return view, interface.get("stream")


class StreamWork:
    """One call's work. It runs on `stream`, or on the current stream of the library that `first` belongs to."""

    def __init__(self, first: Any, what: str, stream: StreamLike | None) -> None:
        self._library, index = _locate(first, what)
        self.device = Device.of(index)
        self._current = self._library.current_stream(self.device)
        self.stream = self._current if stream is None else stream_handle(stream)
        self._capturing: bool | None = None
        self._waited_for = {self.stream, None}
        self._owners: list[object] = [stream]
        self._written: list[GpuArray] = []
        self._needs_keeping = False

    @property
    def is_capturing(self) -> bool:
        if self._capturing is None:
            self._capturing = is_capturing(self.device, self.stream)
        return self._capturing

    def read(self, array: Any, what: str) -> GpuView:
        library, index = _locate(array, what)
        self._needs_keeping |= not library.frees_in_stream_order
        # A graph cannot wait for work outside itself.
        stream = NO_SYNCHRONIZATION if not library.frees_in_stream_order and self.is_capturing else self.stream
        current = self._current if library is self._library else library.current_stream(self.device)
        try:
            view, producer = library.view(array, stream, current)
        except _UNREADABLE as error:
            raise InputError(f"{what} cannot be read as a GPU array: {error}") from error
        if index != self.device.index:
            raise InputError(f"{what} is on CUDA device {index}, but the other arrays are on {self.device.index}.")
        if producer not in self._waited_for:
            self._wait_for(producer)
        self._owners.append(view.owner)
        return view

    def write(self, array: Any, what: str) -> GpuView:
        view = self.read(array, what)
        check_writable(what, not view.read_only, view.shape, view.strides or (), 1)  # Kernels check the alignment.
        if isinstance(array, GpuArray):
            self._written.append(array)
        return view

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        """A new array of the caller's library, which its allocator ties to this stream."""
        return self._library.empty(shape, dtype, self.device, self.stream, self._current)

    def end(self) -> None:
        """Keeps the arrays alive until the queued work ends, unless their own allocator orders their reuse after it."""
        if graph := graph_under_capture(self.stream):
            graph.kept.extend(self._owners[1:])
        elif self._needs_keeping and not self.is_capturing:
            self.mark()

    def mark(self) -> Event:
        """An event after the work queued so far. The arrays are kept until it has passed."""
        event = Event(device=self.device).record(self.stream)
        for array in self._written:
            array.written = event
        release_finished()
        with _in_use_lock:
            _in_use.setdefault(self.stream, deque()).append((event, self._owners))
        return event

    def _wait_for(self, producer: StreamLike) -> None:
        self._waited_for.add(producer)
        self._needs_keeping = True
        if not self.is_capturing:
            with Event(device=self.device) as made:
                self.device.call("cuStreamWaitEvent", self.stream, made.record(producer).handle, 0)


def release_finished() -> None:
    finished = []  # Holds the arrays past the lock, since freeing one may wait for the GPU.
    with _in_use_lock:
        for stream, entries in list(_in_use.items()):
            while entries and entries[0][0].is_done():
                finished.append(entries.popleft())
            if not entries:
                del _in_use[stream]


def _locate(array: Any, what: str) -> tuple[ArrayLibrary, int]:
    """A GPU array's library, and its device's number."""
    if not is_gpu_array(array):
        raise InputError(
            f"{what} is a {type(array).__name__} that is not on the GPU. One call takes GPU arrays or host arrays, "
            "not both: move it over first."
        )
    library = library_of(type(array))  # type: ignore[arg-type]
    try:
        return library, library.device_index(array)
    except _UNREADABLE as error:
        raise InputError(f"{what} cannot be read as a GPU array: {error}") from error
