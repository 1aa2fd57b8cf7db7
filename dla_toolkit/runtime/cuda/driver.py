"""CUDA's driver: loaded late, its statuses as errors, its devices, and handles that are given back without hanging."""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from queue import SimpleQueue
from typing import Any, TypeVar

from dla_toolkit.errors import DeviceError, InputError, MachineError
from dla_toolkit.system import version_numbers

INVALID_VALUE = 1
NOT_READY = 600

_INSTALL = "Install dla_toolkit's cuda12 extra on JetPack 6 (CUDA 12), or its cuda13 extra on JetPack 7 (CUDA 13)"
_RESTART = "CUDA is unusable in this process from now on: restart the process."
# CUDA keeps these for the life of the process, and returns them from every later call.
_PERMANENT = frozenset({214, 700, 702, 710, 714, 715, 716, 717, 718, 719, 911})
_ADVICE = {
    2: "The GPU is out of memory: close other contexts, or lower their depth.",
    100: "No GPU is visible: check CUDA_VISIBLE_DEVICES, and start a container with --runtime nvidia.",
    400: "A stream or event was destroyed, or belongs to another CUDA device.",
    900: "The stream is capturing a graph, which records only kernels and asynchronous copies.",
    901: "An earlier call, which a graph cannot record, spoiled the capture.",
    911: "A device beside the GPU, such as a DLA core, failed a task.",
}

_owner_pid: int | None = None
_WAIT_FOR_THE_GPU = ("cuMemFree_v2", "cuMemFreeHost")
_FREE_TIMEOUT_S = 1.0
_RELAXED_CAPTURE = 2
C = TypeVar("C", bound="Closing")


@dataclass(frozen=True)
class Versions:
    """CUDA's versions. `runtime` is the installed runtime library, which is not needed, or None."""

    driver: str
    runtime: str | None
    bindings: str


def versions() -> Versions:
    driver = _dotted(call("cuDriverGetVersion"))
    try:
        status, runtime = import_module("cuda.bindings.runtime").getLocalRuntimeVersion()
    except RuntimeError:  # How cuda-python reports a library that it cannot find.
        status, runtime = 1, 0
    return Versions(driver, None if status else _dotted(runtime), import_module("cuda.bindings").__version__)


def call(name: str, *arguments: object) -> Any:
    """Make a driver call, and give what it returns beside its status: nothing, a value or a list."""
    status, *values = getattr(api(), name)(*arguments)
    if status:
        raise error_for(name, int(status))
    return values[0] if len(values) == 1 else values


def error_for(name: str, status: int) -> DeviceError:
    """The error for a status that the driver call `name` returned, here or in native code."""
    try:
        label = api().CUresult(status).name
    except ValueError:
        label = "an unknown status"
    advice = [_ADVICE.get(status), _RESTART if status in _PERMANENT else None]
    message = " ".join([f"{name} failed with {label} ({status}).", *filter(None, advice)])
    return DeviceError(message, call=name, status=status, restart_required=status in _PERMANENT)


@functools.cache
def api() -> Any:
    """cuda.bindings.driver, initialised."""
    global _owner_pid
    if is_inherited():
        raise DeviceError(
            "This process was forked after its parent began to use CUDA, which does not survive a fork. "
            "Start worker processes with the 'spawn' method.",
            restart_required=True,
        )
    try:
        driver = import_module("cuda.bindings.driver")
    except ImportError as error:
        raise MachineError(
            f"Hybrid mode and GPU arrays need cuda-python, which did not import ({error}). {_INSTALL}. "
            'Or run without CUDA: mode="standalone".'
        ) from error
    _check_generation(driver)
    (status,) = driver.cuInit(0)
    if status:
        advice = _ADVICE.get(int(status), "Run `python -m dla_toolkit doctor`.")
        raise MachineError(f"CUDA did not start: cuInit failed with {status.name} ({int(status)}). {advice}")
    _owner_pid = os.getpid()
    return driver


os.register_at_fork(after_in_child=api.cache_clear)


def is_inherited() -> bool:
    """Whether CUDA was started by a process that this one was forked from."""
    return _owner_pid not in (None, os.getpid())


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise MachineError(
            f"There is no usable NVIDIA driver ({error}). Start a container with --runtime nvidia. "
            'On a machine with no NVIDIA GPU, use mode="standalone".'
        ) from error


def driver_version() -> str | None:
    """The driver's CUDA version, such as "12.6". It is asked without cuda-python, which may be what is wrong."""
    number = ctypes.c_int()
    library().cuDriverGetVersion(ctypes.byref(number))
    return _dotted(number.value) if number.value else None


def _check_generation(driver: Any) -> None:
    # cuda-python's own message for this mismatch names neither version.
    if (version := driver_version()) and version_numbers(version)[0] < driver.CUDA_VERSION // 1000:
        raise MachineError(
            f"This cuda-python is made for CUDA {_dotted(driver.CUDA_VERSION)}, but the driver is of CUDA "
            f"{version}. {_INSTALL}."
        )


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


@dataclass(frozen=True)
class DeviceInfo:
    """What a GPU is. An `integrated` one, like Orin's, shares its memory with the CPU."""

    index: int
    name: str
    compute_capability: tuple[int, int]
    multiprocessors: int
    clock_mhz: int
    memory_bytes: int
    memory_bus_bits: int
    l2_cache_bytes: int
    integrated: bool


class Device:
    """A GPU, by its primary context, which PyTorch, TensorRT and cuDLA use too. `with device:` makes it current."""

    def __init__(self, index: int = 0) -> None:
        count = device_count()
        if not isinstance(index, int) or not 0 <= index < count:
            raise InputError(f"There is no CUDA device {index!r}: this machine has {count}, numbered from 0.")
        self.index = index
        self.context = _primary_context(index)

    @staticmethod
    def of(device: "Device | int | None") -> "Device":
        """The device that an argument names. None means this thread's current one, or device 0 if it has none."""
        if isinstance(device, Device):
            return device
        if device is None:
            device = int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0
        return _device(device) if isinstance(device, int) else Device(device)

    def __repr__(self) -> str:
        return f"<CUDA device {self.index}>"

    def __enter__(self) -> "Device":
        call("cuCtxPushCurrent", self.context)
        return self

    def __exit__(self, *exception: object) -> None:
        api().cuCtxPopCurrent()

    def call(self, name: str, *arguments: object) -> Any:
        """Make a checked driver call on this device, from any thread."""
        with self:
            return call(name, *arguments)

    def make_current(self) -> None:
        """Choose this device for this thread from now on, as cudaSetDevice does."""
        call("cuCtxSetCurrent", self.context)

    def info(self) -> DeviceInfo:
        return DeviceInfo(
            index=self.index,
            name=call("cuDeviceGetName", 256, self.index).partition(b"\0")[0].decode(),
            compute_capability=(
                self._attribute("COMPUTE_CAPABILITY_MAJOR"),
                self._attribute("COMPUTE_CAPABILITY_MINOR"),
            ),
            multiprocessors=self._attribute("MULTIPROCESSOR_COUNT"),
            clock_mhz=self._attribute("CLOCK_RATE") // 1000,
            memory_bytes=call("cuDeviceTotalMem", self.index),
            memory_bus_bits=self._attribute("GLOBAL_MEMORY_BUS_WIDTH"),
            l2_cache_bytes=self._attribute("L2_CACHE_SIZE"),
            integrated=bool(self._attribute("INTEGRATED")),
        )

    def memory_in_use(self) -> int:
        """The bytes of GPU memory that all processes use. On Orin that includes the CPU's use."""
        free, total = self.call("cuMemGetInfo")
        return int(total - free)

    def _attribute(self, name: str) -> int:
        attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self.index))


def device_count() -> int:
    return int(call("cuDeviceGetCount"))


@contextmanager
def profiling(device: Device | int | None = None) -> Iterator[None]:
    """Marks the part of a run that Nsight records under `--capture-range=cudaProfilerApi`."""
    device = Device.of(device)
    device.call("cuProfilerStart")
    try:
        yield
    finally:
        device.call("cuProfilerStop")


@functools.cache
def _primary_context(index: int) -> int:
    # Never released: cuDLA's handles must not outlive it, and the order of teardown at exit is not ours to choose.
    return int(call("cuDevicePrimaryCtxRetain", index))


_device = functools.cache(Device)


class Owned:
    """A handle, given back by the driver's symbol `release` with its last reference. Not at exit or after a fork."""

    def __init__(self, device: Device, handle: int, release: str) -> None:
        self.handle = handle
        give_back = functools.partial(_release, device.context, handle, release)
        weakref.finalize(self, _freer().run, give_back, release in _WAIT_FOR_THE_GPU).atexit = False


class _Freer:
    """A thread that gives handles back, so that no caller hangs.

    Freeing memory waits for all work on the GPU, a task that hangs included, and meanwhile the driver destroys no event
    or stream either.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], None], threading.Lock]] = SimpleQueue()
        self._latest = self._overdue = threading.Lock()  # A job's lock is held until it is done.
        self._thread = threading.Thread(target=self._serve, name="cuda-free", daemon=True)
        self._thread.start()

    def run(self, give_back: Callable[[], None], waits_for_the_gpu: bool) -> None:
        # Only plain locks and a SimpleQueue, since the garbage collector calls this from anywhere.
        if is_inherited():
            return
        if not waits_for_the_gpu and not self._latest.locked():
            give_back()
            return
        pending = threading.Lock()
        pending.acquire()
        self._latest = pending
        self._jobs.put((give_back, pending))
        if waits_for_the_gpu and threading.current_thread() is not self._thread and not self._overdue.locked():
            if pending.acquire(timeout=_FREE_TIMEOUT_S):
                pending.release()
            else:
                self._overdue = pending

    def _serve(self) -> None:
        # So that freeing spoils no graph that another thread is capturing.
        library().cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
        while True:
            give_back, pending = self._jobs.get()
            give_back()
            pending.release()


_freer = functools.cache(_Freer)


def _release(context: int, handle: int, release: str) -> None:
    # Through ctypes, since cuda-python 12.8 keeps the GIL while a call waits. Unchecked, since these fail only once
    # CUDA has failed for good, which every other call reports.
    driver = library()
    driver.cuCtxPushCurrent_v2(ctypes.c_void_p(context))
    getattr(driver, release)(ctypes.c_void_p(handle))
    driver.cuCtxPopCurrent_v2(None)


class Closing:
    """Something that a `with` block closes."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: C) -> C:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Resource(Closing):
    """Holds one handle of one device until it is closed or collected."""

    def __init__(self, device: Device | int | None) -> None:
        self.device = Device.of(device)
        self._owned: Owned | None = None

    @property
    def handle(self) -> int:
        return self._live().handle

    def close(self) -> None:
        self._owned = None

    def _acquire(self, create: str, *arguments: object, release: str) -> None:
        self._owned = Owned(self.device, int(self.device.call(create, *arguments)), release)

    def _live(self) -> Owned:
        if self._owned is None:
            raise InputError(f"This {type(self).__name__} is not open. Make a new one.")
        return self._owned
