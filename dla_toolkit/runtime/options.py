"""How a Context runs, checked before anything is opened. docs/runtime.md describes each option."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict, get_args

from msgspec import Meta

from dla_toolkit._util.files import StrPath
from dla_toolkit._util.values import check_choice, from_keywords
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.calibration_cache import read_cache
from dla_toolkit.loadable.descriptor import Scales, TensorOrder
from dla_toolkit.types import DeviceName, RunMode

log = logging.getLogger(__name__)

MemoryKind = Literal["managed", "pinned", "cached"]

DEFAULT_MODE: dict[DeviceName, RunMode] = {"dla": "hybrid", "virtual": "standalone"}
MAX_DEPTH = 32
_MEMORY_KINDS = {"hybrid": ("managed", "pinned"), "standalone": ("cached",)}


class PoolOptions(TypedDict, total=False):
    """The keywords of Context but `core`, for type checkers."""

    mode: RunMode | Literal["auto"]
    device: DeviceName | Literal["auto"]
    timeout_s: float
    scales: Scales | StrPath | None
    tensor_order: TensorOrder
    check_values: bool
    depth: int
    overlap: bool | None
    spin: bool
    memory: MemoryKind | None
    statistics: bool
    host_threads: int
    cuda_device: int | None


class ContextOptions(PoolOptions, total=False):
    """The keywords of Context, for type checkers."""

    core: int


BY_NAME: ContextOptions = {"tensor_order": "cudla"}
"""For code that pairs arrays with `Context.inputs` and `outputs`, and so needs no manifest to tell their order."""


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """A Context's options, with its device and run mode settled."""

    device: DeviceName
    mode: RunMode
    core: int = 0
    timeout_s: Annotated[float, Meta(gt=0, le=1_000_000)] = 30.0
    tensor_order: tuple[str, ...] | Literal["cudla"] = ()
    check_values: bool = True
    depth: Annotated[int, Meta(ge=1, le=MAX_DEPTH)] = 4
    overlap: bool = False
    spin: bool = False
    statistics: bool = False
    host_threads: Annotated[int, Meta(ge=1, le=1024)] = 1
    memory: MemoryKind | None = None
    cuda_device: Any = None  # cuda.Device.of checks it.
    scales: Any = None  # By tensor name. Each is checked as it is used.

    @classmethod
    def of(cls, given: Mapping[str, Any], device: DeviceName) -> "RunOptions":
        check_choice("mode", mode := given.get("mode", "auto"), ("auto", *get_args(RunMode)))
        mode = DEFAULT_MODE[device] if mode == "auto" else mode
        if given.get("memory") is not None:
            check_choice(f"In {mode} mode, memory", given["memory"], _MEMORY_KINDS[mode])
        if isinstance(core := given.get("core"), Sequence):
            raise InputError(f"core is one DLA core's number; got {core!r}. For several, use Pool.", option="core")
        if given.get("timeout_s", 0) is None:  # It would be taken for the default, not for "never".
            raise InputError("timeout_s must be a number: every wait has a deadline.", option="timeout_s")
        if given.get("overlap") is None:  # Only in standalone mode does it cost a second load.
            given = {**given, "overlap": mode == "hybrid"}
        if given.get("memory") == "managed":
            log.warning("NVIDIA rules out managed memory for the DLA, so pinned memory is used in its place.")
            given = {**given, "memory": "pinned"}
        scales = {} if (scales := given.get("scales")) is None else scales
        scales = scales if isinstance(scales, Mapping) else read_cache(scales)
        return from_keywords(cls, {**given, "device": device, "mode": mode, "scales": scales})
