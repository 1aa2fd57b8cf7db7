"""Streams, events and graphs."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dla_toolkit.errors import DeviceTimeoutError, InputError
from dla_toolkit.runtime.cuda.driver import NOT_READY, Device, Resource, api, call, error_for, library

StreamLike = Any
"""Our Stream, a stream of PyTorch, CuPy or cuda-python, or a handle as an integer."""

LEGACY_STREAM = 1
DEFAULT_TIMEOUT_S = 30.0

_NON_BLOCKING = 1
_BLOCKING_SYNC = 1
_DISABLE_TIMING = 2
_LONGEST_NAP_S = 0.001
_LONGEST_SLEEP_S = 3600

_captures: dict[int, "Graph"] = {}


class Event(Resource):
    """A point in a stream. With `blocking`, native code that waits for it sleeps instead of spinning."""

    def __init__(self, *, timing: bool = False, blocking: bool = True, device: Device | int | None = None) -> None:
        super().__init__(device)
        self.timing = timing
        flags = (0 if timing else _DISABLE_TIMING) | (_BLOCKING_SYNC if blocking else 0)
        self._acquire("cuEventCreate", flags, release="cuEventDestroy_v2")

    def record(self, stream: StreamLike) -> "Event":
        self.device.call("cuEventRecord", self.handle, stream_handle(stream))
        return self

    def is_done(self) -> bool:
        return _is_done(self.device, "cuEventQuery", self.handle)

    def synchronize(self, timeout_s: float = DEFAULT_TIMEOUT_S, *, spin: bool = False) -> None:
        _wait(self, timeout_s, spin)

    def seconds_since(self, start: "Event", timeout_s: float = DEFAULT_TIMEOUT_S) -> float:
        """The GPU's time between two recorded events. Waits for both."""
        if not (self.timing and start.timing):
            raise InputError("Only events made with timing=True have a time.")
        start.synchronize(timeout_s)
        self.synchronize(timeout_s)
        return float(self.device.call("cuEventElapsedTime", start.handle, self.handle)) / 1000


class Graph(Resource):
    """Work recorded by `Stream.capture`. It replays on the same addresses, so the memory must outlive it."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.kept: list[object] = []

    def launch(self, stream: StreamLike) -> None:
        self.device.call("cuGraphLaunch", self.handle, stream_handle(stream))

    def close(self) -> None:
        super().close()
        self.kept = []


class Stream(Resource):
    """A stream that does not synchronise with the default one."""

    def __init__(self, device: Device | int | None = None) -> None:
        super().__init__(device)
        self._acquire("cuStreamCreate", _NON_BLOCKING, release="cuStreamDestroy_v2")

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def wait(self, event: Event) -> None:
        """Make later work on this stream wait for the event. The caller does not wait."""
        self.device.call("cuStreamWaitEvent", self.handle, event.handle, 0)

    def sleep(self, seconds: float) -> None:
        """Delay later work on this stream, using neither CPU nor GPU. The driver may run sleeps one at a time."""
        if not 0 <= seconds <= _LONGEST_SLEEP_S:
            raise InputError(f"A stream sleeps for 0 to {_LONGEST_SLEEP_S} seconds, not {seconds}.")
        # Not through cuda-python, whose callbacks hold the GIL. The callback is libc's usleep itself.
        stream, microseconds = ctypes.c_void_p(self.handle), ctypes.c_void_p(round(seconds * 1e6))
        _call_directly(self.device, "cuLaunchHostFunc", stream, ctypes.CDLL(None).usleep, microseconds)

    def is_done(self) -> bool:
        return _is_done(self.device, "cuStreamQuery", self.handle)

    def synchronize(self, timeout_s: float = DEFAULT_TIMEOUT_S, *, spin: bool = False) -> None:
        _wait(self, timeout_s, spin)

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        """Record the block's work on this stream instead of running it. cuDLA refuses to be recorded."""
        handle, graph = self.handle, Graph(self.device)
        # Relaxed, or memory that the garbage collector frees meanwhile would spoil the capture.
        self.device.call("cuStreamBeginCapture", handle, api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        _captures[handle] = graph
        try:
            yield graph
        finally:
            del _captures[handle]
            with self.device:
                status, recorded = api().cuStreamEndCapture(handle)
                if not status:
                    try:
                        graph._acquire("cuGraphInstantiate", recorded, 0, release="cuGraphExecDestroy")
                    finally:
                        call("cuGraphDestroy", recorded)
        if status:
            raise error_for("cuStreamEndCapture", int(status))


def stream_handle(stream: StreamLike) -> int:
    """Any library's stream as a handle. The default stream, 0, becomes LEGACY_STREAM, as DLPack wants it."""
    if isinstance(stream, Stream):
        return stream.handle
    if isinstance(stream, int) and stream >= 0:
        return stream or LEGACY_STREAM
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1] or LEGACY_STREAM
    for name in ("cuda_stream", "ptr"):  # PyTorch and CuPy, as JetPack 6 has them.
        if isinstance(handle := getattr(stream, name, None), int):
            return handle or LEGACY_STREAM
    if type(stream).__name__ in ("CUstream", "cudaStream_t"):
        return int(stream) or LEGACY_STREAM
    raise InputError(f"{stream!r} is not a CUDA stream. Give one of dla_toolkit.cuda, PyTorch or CuPy, or its handle.")


def is_capturing(device: Device, stream: int) -> bool:
    # Not through cuda-python: when the call fails, 12.8 raises ValueError over the value that was never set.
    capture_status = ctypes.c_int()
    _call_directly(device, "cuStreamIsCapturing", ctypes.c_void_p(stream), ctypes.byref(capture_status))
    return bool(capture_status.value)


def graph_under_capture(stream: int) -> Graph | None:
    return _captures.get(stream)


def _call_directly(device: Device, name: str, *arguments: object) -> None:
    with device:
        status = getattr(library(), name)(*arguments)
    if status:
        raise error_for(name, status)


def _is_done(device: Device, query: str, handle: int) -> bool:
    driver = api()
    # In CUDA's default mode, a query would spoil any graph that PyTorch is capturing on another thread.
    _, mode = driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    with device:
        (status,) = getattr(driver, query)(handle)
    driver.cuThreadExchangeStreamCaptureMode(mode)
    if status and status != NOT_READY:
        raise error_for(query, int(status))
    return not status


def _wait(work: Event | Stream, timeout_s: float, spin: bool) -> None:
    # The driver's own waits have no deadline and ignore Ctrl-C. Naps that grow with the wait keep it an eighth late.
    start = time.monotonic()
    while not work.is_done():
        waited = time.monotonic() - start
        if waited > timeout_s:
            raise DeviceTimeoutError(
                f"The work queued on the GPU did not finish in {timeout_s:g} s. Raise timeout_s if it is that slow."
            )
        if not spin:
            time.sleep(min(waited / 8, _LONGEST_NAP_S))
