"""How a loadable is timed."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

import msgspec

from dla_toolkit._util.arithmetic import round_up
from dla_toolkit._util.files import StrPath
from dla_toolkit._util.options import option, option_name
from dla_toolkit.errors import InputError
from dla_toolkit.runtime.options import BY_NAME, MAX_DEPTH
from dla_toolkit.types import DeviceName, RunMode

_NotNegative = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_Positive = Annotated[int, msgspec.Meta(ge=1)]


class SettingsKeywords(TypedDict, total=False):
    """The fields of Settings, as callers may give them. None means the default."""

    warm_up_ms: float | None
    duration_s: float | None
    iterations: int | None
    idle_ms: float | None
    avg_runs: int | None
    percentiles: Sequence[float] | None
    streams: int | None
    threads: int | None
    core: int | Literal["all"] | None
    mode: Literal["auto", RunMode] | None
    device: Literal["auto", DeviceName] | None
    timeout_s: float | None
    scales: StrPath | Mapping[str, float] | None
    spin_wait: bool | None
    managed_memory: bool | None
    cuda_graph: bool | None
    data_transfers: bool | None
    expose_transfers: bool | None
    profile: bool | None
    separate_profile_run: bool | None
    clock_mhz: int | None


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How to time: for at least `duration_s` and `iterations` on each core. The defaults are trtexec's."""

    warm_up_ms: _NotNegative = 200.0
    duration_s: _NotNegative = 3.0
    iterations: _Positive = 10
    idle_ms: _NotNegative = 0.0
    avg_runs: _Positive | None = None
    percentiles: tuple[Annotated[float, msgspec.Meta(ge=0, le=100)], ...] = (90.0, 95.0, 99.0)
    streams: _Positive = 1
    threads: _Positive = 1
    core: Annotated[int, msgspec.Meta(ge=0)] | Literal["all"] = 0
    mode: Literal["auto", RunMode] = "auto"
    device: Literal["auto", DeviceName] = "auto"
    timeout_s: float = 30.0
    scales: str | dict[str, float] | None = None
    spin_wait: bool = False
    managed_memory: bool = False
    cuda_graph: bool = False
    data_transfers: bool = True
    expose_transfers: bool = False
    profile: bool = False
    separate_profile_run: bool = False
    clock_mhz: _Positive | None = None

    def __post_init__(self) -> None:
        if self.cuda_graph and not self.data_transfers:
            without = option("data_transfers", False)
            self._refuse("cuda_graph", f"captures the packing around a task, which {without} leaves out")
        if (self.cuda_graph or self.managed_memory) and self.mode == "standalone":
            both = f"{option_name('cuda_graph')} and {option_name('managed_memory')}"
            name = "cuda_graph" if self.cuda_graph else "managed_memory"
            raise InputError(f"{both} need CUDA, which standalone mode does not use.", option=name)
        # Every thread drives as many streams, and the report must say how many ran.
        msgspec.structs.force_setattr(self, "streams", round_up(self.streams, self.threads))
        if self.window * self.threads > MAX_DEPTH:
            self._refuse(
                "streams", f"and {option_name('threads')} ask for more tasks in flight than a core's {MAX_DEPTH}"
            )
        if self.profiles_while_timing and (self.streams > 1 or self.threads > 1):
            separate = option("separate_profile_run", True)
            raise InputError(f"Profiling several streams or threads needs {separate}.", option="profile")

    def _refuse(self, name: str, reason: str) -> None:
        raise InputError(f"{option_name(name)} {reason}.", option=name)

    @property
    def profiles_while_timing(self) -> bool:
        return self.profile and not self.separate_profile_run

    @property
    def window(self) -> int:
        """Submissions that each thread keeps in flight. As in trtexec, a stream packs one while another runs."""
        per_stream = 1 if self.expose_transfers or self.profiles_while_timing else 2
        return per_stream * self.streams // self.threads

    def context_options(self) -> dict[str, Any]:
        needs_cuda = self.cuda_graph or self.managed_memory
        return {
            **BY_NAME,
            "mode": "hybrid" if needs_cuda else self.mode,
            "device": self.device,
            "timeout_s": self.timeout_s,
            "scales": self.scales,
            "depth": self.window * self.threads,
            "spin": self.spin_wait,
            "memory": "managed" if self.managed_memory else None,
            "statistics": self.profiles_while_timing,
        }
