"""The switches, faults and records of the virtual DLA. All of them hold for the whole process.

with virtual.configured(arithmetic=False, task_time_s=0.001):
    virtual.fail_task("timeout", after=3)
    ...
"""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from dla_toolkit.errors import InputError, MachineError
from dla_toolkit.onnx_session import silence_telemetry
from dla_toolkit.system import online_cores, own_library
from dla_toolkit.system.problems import require_onnx_runtime

CLOCK_MHZ = 1000
"""The clock at which the virtual DLA's layer statistics add up to a task's own time."""
ENVIRONMENT_VARIABLE = "DLA_TOOLKIT_VIRTUAL"
"""Holds a JSON object of the switches that a process starts with."""

_LIBRARY = "libdla_virtual.so"
_TASK_FAULTS = {"hardware": 0x40000005, "timeout": 0x40000006, "hang": 0xFFFFFFFF, "late_signal": 0xFFFFFFFE}
_ALWAYS = 2**64 - 1
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class Switches(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How the virtual DLA runs. Those that describe a loadable apply as it is loaded."""

    arithmetic: bool = True
    """If False, a task neither reads nor writes its tensors."""
    task_time_s: _Seconds = 0.0
    """A task takes at least this long. One that would outlast its handle's timeout fails with EngineTimeout."""
    resume_time_s: _Seconds = 0.0
    """Added to a task that starts after half a second of idleness."""
    paused: bool = False
    """Tasks queue up, but none starts."""
    corrupt_outputs: bool = False
    """Flips a high bit in the first value of a task's first output, and reports nothing."""
    cores: Literal[0, 1, 2] = 2
    poses_as_real: bool = False
    """Also loads a virtual loadable that was stamped with the real identifier, to rehearse a whole board."""

    # The rest stand for what only an Orin can tell. Each offers the plausible answers.
    batch_stride_slot: Literal["fifth", "fourth", "size", "none"] = "fifth"
    """Which stride, if any, is the batch's. With "size", the fifth holds the whole size."""
    blocked_first_stride: Literal["element", "pixel"] = "element"
    """Blocked formats are CHW16 and CHW32."""
    blocked_plane_stride: Literal["group", "zero"] = "group"
    blocked_format: Literal[3, 1, 0] = 3
    """Their format code."""
    hwc4_channels: Literal["logical", "padded"] = "logical"
    """Whether `c` counts the padding."""
    blocked_channels: Literal["logical", "padded"] = "logical"
    reported_batch: Literal["whole", "one"] = "whole"
    """Whether `n` shows the batch."""
    row_alignment: Literal[64, 32, 128] = 64
    """In bytes, for dla_linear and dla_hwc4. The next four add padding that TensorRT's formulas do not show."""
    blocked_row_alignment: Literal[32, 64] = 32
    plane_alignment: Literal[1, 256] = 1
    batch_alignment: Literal[1, 4096] = 1
    size_alignment: Literal[1, 4096] = 1
    input_padding: Literal["ignored", "poisons"] = "ignored"
    """Whether padding that is not zero spoils the result."""
    output_padding: Literal["junk", "untouched"] = "junk"

    name_suffix: Literal["'", "", "''"] = "'"
    long_names: Literal["cut", "unterminated", "refused"] = "cut"
    """Those above 80 characters."""
    tensor_order: Literal["file", "model", "rotated"] = "file"

    registers: Literal["device", "any"] = "device"
    """Which CUDA memory can be registered."""
    registers_interior: bool = False
    registered_pointer: Literal["opaque", "same"] = "opaque"
    """Whether cuDLA's pointer is CUDA's."""
    repeat_register_status: Literal[11, 0] = 11
    accepts_null_stream: bool = False
    needs_current_context: bool = True

    version: Literal[1_005_000, 1_004_000] = 1_005_000
    device_version: Literal[2, 0x20000] = 2
    borrows_loadable: bool = False
    """Whether the loadable's bytes must outlive the load."""
    failed_load_spoils_handle: bool = True
    """Whether a failed load counts as the handle's one load."""

    missing_core_status: Literal[1, 7, 8] = 1
    handle_limit_status: Literal[2, 3, 7] = 2
    """For a 17th handle."""
    full_queue_status: Literal[7, 2, 0] = 7
    """For a 33rd outstanding task. 0 blocks instead."""
    bad_loadable_status: Literal[7, 1, 12] = 7
    bad_task_status: Literal[1, 7] = 1
    """For a wrong count of tensors, or a buffer that is too small."""

    error_lifetime: Literal["latest", "until_read", "sticky"] = "latest"
    """How long cudlaGetLastError remembers a failure."""
    errors_on_other_calls: bool = False
    """Whether other calls return that failure too."""
    failed_task_signals: bool = True
    """If False, a failed task hangs."""
    failed_outputs: Literal["untouched", "junk"] = "untouched"
    fault_poisons_cuda: bool = True
    """If False, a hybrid fault on the CUDA double stays on its handle, as beside a real GPU."""

    needs_wait_events: bool = True
    """Whether a standalone task needs a start fence."""
    sync_points: bool = True
    """If False, only deterministic semaphores can be allocated."""
    needs_clear_end_fence: bool = False
    fills_deterministic_fence: bool = False
    modes_coexist: bool = True
    """Whether one process can use both run modes."""
    cpu_cache_needs_flush: bool = False
    """Whether cached NvSci buffers are stale until flushed."""

    statistics: bool = True
    csv_columns: Literal["basic", "extended"] = "basic"
    csv_length_counts_nul: bool = False


class TaskRecord(NamedTuple):
    """One task as the virtual DLA saw it, in seconds of time.perf_counter.

    A task that was waiting starts the moment that the one before it ends.
    """

    core: int
    status: int
    submitted: float
    start: float
    end: float


def library_path() -> Path:
    """The shared library that exports cuDLA and NvSci, ready to be opened."""
    return _control().path


def switches() -> Switches:
    return _control().switches


def configure(**changes: Any) -> None:
    """Set some of `Switches` until further notice."""
    _control().apply(_changed(switches(), changes))


@contextmanager
def configured(**changes: Any) -> Iterator[None]:
    """Set some of `Switches` for a block. Leaving it restores them all, and clears any faults."""
    before = switches()
    configure(**changes)
    try:
        yield
    finally:
        clear_faults()
        _control().apply(before)


def fail_call(name: str, status: int, *, after: int = 0, count: int | None = 1) -> None:
    """Let `after` calls of a cuDLA or NvSci function pass, then fail `count` of them (None: all) with `status`."""
    if not name.startswith(("cudla", "NvSci")) or not hasattr(_control().library, name):
        raise InputError(f"The virtual DLA has no cuDLA or NvSci function {name!r}.")
    _add_fault(name, None, status, after, count)


def fail_task(
    kind: Literal["hardware", "timeout", "hang", "late_signal"] | int = "hardware",
    *,
    after: int = 0,
    count: int | None = 1,
    core: int | None = None,
) -> None:
    """Let `after` tasks start, on one core or on any, then fail `count` of them (None: all).

    `kind` may be a status. A task that hangs holds its core until `clear_faults`, and then ends with EngineTimeout.
    With "late_signal" it succeeds, but until then only cudlaGetLastError shows that: not its fence or stream.
    """
    if isinstance(kind, str) and kind not in _TASK_FAULTS:
        raise InputError(f"A task's fault is one of {', '.join(_TASK_FAULTS)}, or a status; got {kind!r}.")
    _add_fault("", core, _TASK_FAULTS[kind] if isinstance(kind, str) else kind, after, count)


def clear_faults() -> None:
    _control().library.dlaVirtualClearFaults()


def live_objects() -> dict[str, int]:
    """How many handles, buffers, fences, pending tasks and so on exist now. Empty when nothing has leaked."""
    return {name: count for name, count in _counts("live").items() if count}


def calls() -> dict[str, int]:
    """How often each function was called."""
    return _counts("calls")


def violations() -> list[str]:
    """The uses so far that the real libraries would answer with a crash or with undefined behaviour."""
    return _report("violations").splitlines()


def last_refusal() -> str:
    """Why the virtual DLA last refused a call or failed a task."""
    return _report("refusal")


def task_records() -> list[TaskRecord]:
    """The virtual DLA's own record of its last 65,536 tasks, in the order that they ended."""
    read = _control().library.dlaVirtualTaskRecords
    rows = (ctypes.c_int64 * len(TaskRecord._fields) * read(None, 0))()
    count = read(rows, len(rows))
    return [TaskRecord(core, status, *(time / 1e9 for time in times)) for core, status, *times in rows[:count]]


def clear_history() -> None:
    """Forget calls, violations, the last refusal and task records."""
    _control().library.dlaVirtualClearHistory()


class _Control:
    def __init__(self, path: Path, switches: Switches) -> None:
        self.path = path
        self.library = library = ctypes.CDLL(str(path))
        library.dlaVirtualSet.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        library.dlaVirtualAddFault.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_uint32, *[ctypes.c_uint64] * 2]
        library.dlaVirtualTaskRecords.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        library.dlaVirtualReport.restype = ctypes.c_char_p
        if onnx_runtime := online_cores.onnx_runtime_file("libonnxruntime.so*"):
            silence_telemetry()
            if not online_cores.preload(onnx_runtime):
                require_onnx_runtime()
            library.dlaVirtualSetOnnxRuntime(bytes(onnx_runtime))
        self.apply(switches)

    def apply(self, switches: Switches) -> None:
        texts = [str(item).encode() for pair in msgspec.structs.asdict(switches).items() for item in pair]
        if self.library.dlaVirtualSet((ctypes.c_char_p * len(texts))(*texts), len(texts)):
            raise MachineError(f"{_LIBRARY} is from another release. Reinstall dla_toolkit, or run `make native`.")
        self.switches = switches


@functools.cache
def _control() -> _Control:
    return _Control(own_library(_LIBRARY), _switches_from_environment())


def _switches_from_environment() -> Switches:
    try:
        return msgspec.json.decode(os.environ.get(ENVIRONMENT_VARIABLE) or "{}", type=Switches)
    except msgspec.DecodeError as error:
        raise InputError(
            f"{ENVIRONMENT_VARIABLE} must be a JSON object of the virtual DLA's switches: {error}."
        ) from error


def _changed(current: Switches, changes: dict[str, Any]) -> Switches:
    try:
        return msgspec.convert({**msgspec.structs.asdict(current), **changes}, Switches)
    except msgspec.ValidationError as error:
        raise InputError(f"Bad switch for the virtual DLA: {error}.") from error


def _add_fault(call: str, core: int | None, status: int, after: int, count: int | None) -> None:
    if status <= 0 or after < 0 or (count is not None and count < 0):
        raise InputError("A fault needs a status above 0, and `after` and `count` of at least 0.")
    add = _control().library.dlaVirtualAddFault
    add(call.encode(), -1 if core is None else core, status, after, _ALWAYS if count is None else count)


def _report(topic: str) -> str:
    text: bytes = _control().library.dlaVirtualReport(topic.encode())
    return text.decode(errors="replace")


def _counts(topic: str) -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, _report(topic).splitlines())}
