"""`bench`: times one loadable, watches the board meanwhile, and reports the figures with their conditions."""

import contextlib
import datetime
import logging
import platform
import resource
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace
from typing_extensions import Unpack

from dla_toolkit import __version__, system, virtual
from dla_toolkit._util.hashing import sha256
from dla_toolkit._util.options import option
from dla_toolkit._util.text import shape_text
from dla_toolkit._util.values import from_keywords
from dla_toolkit.bench import statistics
from dla_toolkit.bench.loop import Times, run_loop
from dla_toolkit.bench.profile import Profile, Profiler
from dla_toolkit.bench.settings import Settings, SettingsKeywords
from dla_toolkit.bench.statistics import Distribution, Summary
from dla_toolkit.bench.workloads import input_arrays, open_workload, timed_parts
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.bundle import Loadable, LoadableSource
from dla_toolkit.runtime import cuda
from dla_toolkit.runtime.arrays import TensorSpec, as_tuple
from dla_toolkit.runtime.context import Context
from dla_toolkit.runtime.pool import Pool
from dla_toolkit.types import Array

if TYPE_CHECKING:
    from dla_toolkit.remote.client import RemoteSource

VIRTUAL_NOTE = (
    "Ran on the virtual DLA. Packing, enqueueing, unpacking and host parts are this host's real costs. Running, queue "
    "wait and layer times are the simulation's and are not DLA times, so neither are latency and throughput."
)

_SAMPLE_PERIOD_S = 0.05
_IDLE_SAMPLES = 10
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Conditions:
    """What a figure was measured under: the loadable, the settings and the machine."""

    device: str
    note: str | None
    mode: str
    cores: list[int]
    loadable: str
    sha256: str
    precision: str | None
    batch: int
    inputs: dict[str, str]
    settings: Settings
    board: str | None
    l4t: str | None
    jetpack: str | None
    tensorrt: str | None
    power_mode: str | None
    dla_clock_mhz: float | None
    host: str
    toolkit: str
    date: str


@dataclass(frozen=True)
class Energy:
    """The energy drawn above idle. The rail feeds more than the DLA, so the CPU's share is included."""

    rail: str
    idle_w: float
    running_w: float
    millijoules_per_submission: float


@dataclass(frozen=True)
class MemoryUse:
    """A run's memory, in bytes. `device` is what was registered with cuDLA: I/O buffers and the loadables."""

    peak_host: int
    device: int


class BoardWatch:
    """Samples the power rail and the clock while its block runs. It reads nothing for the virtual DLA."""

    def __init__(self, context: Context) -> None:
        self._core, self._is_real = context.core, context.device != "virtual"
        self._rail = system.dla_power_rail() if self._is_real else None
        self._watts: list[float] = []
        self._clocks: list[int] = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._idle_w = self._measure_idle()

    def __enter__(self) -> "BoardWatch":
        if self._is_real:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        if self._is_real:
            self._thread.join()

    def clock_mhz(self) -> float | None:
        return median(self._clocks) / 1e6 if self._clocks else None

    def energy(self, throughput_qps: float) -> Energy | None:
        if not (self._rail and self._watts):
            return None
        running_w = fmean(self._watts)
        return Energy(self._rail.name, self._idle_w, running_w, 1000 * (running_w - self._idle_w) / throughput_qps)

    def _measure_idle(self) -> float:
        if not self._rail:
            return 0.0
        readings = []
        for _ in range(_IDLE_SAMPLES):
            time.sleep(_SAMPLE_PERIOD_S)
            readings.append(self._rail.watts())
        return median(readings)

    def _sample(self) -> None:
        while not self._stop.wait(_SAMPLE_PERIOD_S):
            if self._rail:
                self._watts.append(self._rail.watts())
            if clock := system.dla_clock_hz(self._core):
                self._clocks.append(clock)


def read_conditions(contexts: Sequence[Context], settings: Settings, clock_mhz: float | None) -> Conditions:
    context, board = contexts[0], system.read_board()
    loadable, first = context.loadable, context.inputs[0].shape
    build = loadable.manifest.build if loadable.manifest else None
    is_real = context.device != "virtual"
    return Conditions(
        device=context.device,
        note=None if is_real else VIRTUAL_NOTE,
        mode=context.mode,
        cores=[each.core for each in contexts],
        loadable=loadable.path.name if loadable.path else (build and build.model) or loadable.name,
        sha256=sha256(b"".join(loadable.contents)),
        precision=build.precision if build else None,
        batch=(first[0] or 1) if len(first) in (2, 4) else 1,
        inputs={spec.name: f"{shape_text(spec.shape)} {spec.format or 'host'}" for spec in context.inputs},
        settings=settings,
        board=board.model,
        l4t=board.l4t,
        jetpack=board.jetpack,
        tensorrt=build.tensorrt if build else None,
        power_mode=system.power_mode(),
        dla_clock_mhz=clock_mhz,
        host=f"{platform.machine()}, Python {platform.python_version()}",
        toolkit=__version__,
        date=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
    )


def read_memory(contexts: Sequence[Context]) -> MemoryUse:
    peak_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return MemoryUse(peak_host, sum(context.device_bytes for context in contexts))


@dataclass(frozen=True)
class Throughput:
    """The rate of a run, or of one core's share of it."""

    submissions_per_s: float
    images_per_s: float


@dataclass(frozen=True)
class BenchReport:
    """The figures of a run. `running_ms` in the summary includes a split model's host parts."""

    device: str
    conditions: Conditions
    summary: Summary
    throughput: Throughput
    throughput_by_core: dict[int, Throughput]
    host_parts_ms: Distribution | None
    average_latencies_ms: list[float] | None
    memory: MemoryUse
    energy: Energy | None


@dataclass(frozen=True, repr=False)
class Benchmark:
    """The report, with everything that the exports are made from."""

    report: BenchReport
    times: Times
    profile: Profile | None
    outputs: list[tuple[TensorSpec, Array]]
    loadable: Loadable

    def __repr__(self) -> str:
        return f"<Benchmark on {self.report.device}: {self.report.summary.submissions} submissions>"


def bench_loadable(
    loadable: LoadableSource,
    *,
    inputs: Any = None,
    remote: "RemoteSource | None" = None,
    **settings: Unpack[SettingsKeywords],
) -> Benchmark:
    """Time a loadable on `inputs` (any form of calibration data; its first sample) or on seeded random ones.

    With `remote`, on that machine.
    """
    return measure(Loadable.open(loadable), inputs, from_keywords(Settings, settings), remote)


def input_names(loadable: Loadable, settings: Settings) -> list[str]:
    with Context(
        loadable, mode=settings.mode, device=settings.device, scales=settings.scales, tensor_order="cudla"
    ) as context:
        return [spec.name for spec in context.inputs]


def measure(loadable: Loadable, inputs: Any, settings: Settings, remote: "RemoteSource | None" = None) -> Benchmark:
    if remote is not None:
        from dla_toolkit.bench.remote_benchmark import measure_on

        return measure_on(remote, loadable, inputs, settings)
    result = _run(loadable, inputs, settings)
    if settings.profile and settings.separate_profile_run:
        serial = {"streams": 1, "threads": 1, "core": result.report.conditions.cores[0], "duration_s": 0.0}
        profiled = _run(loadable, inputs, replace(settings, separate_profile_run=False, **serial))
        return Benchmark(result.report, result.times, profiled.profile, result.outputs, loadable)
    return result


def _run(loadable: Loadable, inputs: Any, settings: Settings) -> Benchmark:
    with _open_contexts(loadable, settings) as contexts, contextlib.ExitStack() as stack:
        first = contexts[0]
        arrays = input_arrays(first, inputs)
        watch = BoardWatch(first)
        origin_s = time.perf_counter()
        outputs = as_tuple(first.submit(*arrays))
        profiler = Profiler(_clock_mhz(first, settings)) if settings.profiles_while_timing else None
        workloads = [stack.enter_context(open_workload(each, arrays, settings, profiler)) for each in contexts]
        run_loop(workloads, settings, settings.warm_up_ms / 1000, iterations=1)
        if profiler:
            profiler.clear()
        with watch, cuda.profiling() if first.mode == "hybrid" else contextlib.nullcontext():
            lanes = run_loop(workloads, settings, settings.duration_s, settings.iterations)
        times = Times.of(lanes, timed_parts(loadable, settings), origin_s)
        report = _report(contexts, settings, times, watch)
    profile = profiler.profile() if profiler else None
    return Benchmark(report, times, profile, list(zip(first.outputs, outputs, strict=True)), loadable)


@contextlib.contextmanager
def _open_contexts(loadable: Loadable, settings: Settings) -> Iterator[list[Context]]:
    if settings.core == "all":
        with Pool(loadable, **settings.context_options()) as pool:
            yield list(pool.contexts)
    else:
        with Context(loadable, core=settings.core, **settings.context_options()) as context:
            yield [context]


def _clock_mhz(context: Context, settings: Settings) -> int:
    """The clock by which cuDLA's cycles become times. A wrong one would scale every layer's, so none is guessed."""
    if settings.clock_mhz or context.device == "virtual":
        return settings.clock_mhz or virtual.CLOCK_MHZ
    if clock_hz := system.dla_clock_hz(context.core):
        return round(clock_hz / 1e6)
    cap_hz = system.dla_clock_cap_hz(context.core)
    hint = f" (this power mode allows at most {cap_hz / 1e6:.0f})" if cap_hz else ""
    cure = f"Use sudo, or give {option('clock_mhz')}{hint}."
    raise InputError(f"Layer times need the DLA's clock, which only root can read. {cure}", option="clock_mhz")


def _report(contexts: list[Context], settings: Settings, times: Times, watch: BoardWatch) -> BenchReport:
    conditions = read_conditions(contexts, settings, watch.clock_mhz())
    records = times.records()
    summary = statistics.summarize(records, settings.percentiles)

    def throughput(core: int | None) -> Throughput:
        own = records if core is None else {key: column[times.cores == core] for key, column in records.items()}
        rate = statistics.throughput_qps(own)
        return Throughput(rate, rate * conditions.batch)

    if conditions.device != "virtual" and summary.running_variation > statistics.UNSTABLE_VARIATION:
        log.warning(
            "Running time varies by %.1f%%. Fix the clocks with jetson_clocks.", 100 * summary.running_variation
        )
    host_parts, latencies, runs = times.total("host"), records["latencyMs"], settings.avg_runs
    return BenchReport(
        device=conditions.device,
        conditions=conditions,
        summary=summary,
        throughput=throughput(None),
        throughput_by_core={core: throughput(core) for core in conditions.cores},
        host_parts_ms=Distribution.of(host_parts, settings.percentiles) if host_parts.any() else None,
        average_latencies_ms=statistics.averages(latencies, runs) if runs else None,
        memory=read_memory(contexts),
        energy=watch.energy(summary.throughput_qps),
    )
