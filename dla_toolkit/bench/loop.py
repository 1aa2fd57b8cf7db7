"""The one timing loop, and its raw timestamps as spans by stage and as trtexec's records."""

import gc
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import numpy as np

from dla_toolkit.bench.settings import Settings
from dla_toolkit.bench.statistics import Column, Records
from dla_toolkit.runtime.future import HostTimes, TaskTimes

Timestamps = Sequence[Sequence[float]]
"""The timestamps of one submission, part by part."""
TaskStage = Literal["pack", "enqueue", "queue", "run", "unpack", "host"]

_STAMPS_OF: dict[TaskStage, tuple[str, str]] = {
    "pack": ("pack_start", "pack_end"),
    "enqueue": ("pack_end", "submitted"),
    "queue": ("submitted", "started"),
    "run": ("started", "completed"),
    "unpack": ("unpack_start", "unpack_end"),
    "host": ("start", "end"),
}


@dataclass(frozen=True)
class Workload:
    """One submission, in two forms: `run` waits for it, and `start` returns a future with a `timeline`."""

    core: int
    run: Callable[[], Timestamps]
    start: Callable[[], Any]


@dataclass(frozen=True)
class Lane:
    """What one thread recorded: each submission's timestamps, end to end. Copying them as they come would show."""

    core: int
    parts: Timestamps


def run_loop(workloads: Sequence[Workload], settings: Settings, seconds: float, iterations: int) -> list[Lane]:
    """Runs each workload for at least that long and that often, on `settings.threads` threads."""
    stop = threading.Event()
    deadline, share = time.perf_counter() + seconds, math.ceil(iterations / settings.threads)
    lanes = [workload for workload in workloads for _ in range(settings.threads)]

    def drive(workload: Workload) -> Lane:
        try:
            return _drive(workload, settings, deadline, share, stop)
        except BaseException:
            stop.set()
            raise

    was_collecting = gc.isenabled()
    gc.disable()  # A collection would pass for a slow submission.
    try:
        if len(lanes) == 1:
            return [drive(lanes[0])]
        with ThreadPoolExecutor(len(lanes)) as threads:
            try:
                return list(threads.map(drive, lanes))
            finally:
                stop.set()
    finally:
        if was_collecting:
            gc.enable()


def _drive(workload: Workload, settings: Settings, deadline: float, count: int, stop: threading.Event) -> Lane:
    parts: list[Sequence[float]] = []
    now, is_stopped = time.perf_counter, stop.is_set
    window = _Window(workload.start, settings.window)
    submit = workload.run if settings.window == 1 or settings.idle_ms else window
    idle_s = settings.idle_ms / 1000
    while (count > 0 or now() < deadline) and not is_stopped():
        count -= 1
        parts += submit()
        if idle_s:
            time.sleep(idle_s)
    parts += window.drain()
    return Lane(workload.core, parts)


class _Window:
    """Starts a submission and, once `size` are in flight, waits for the oldest."""

    def __init__(self, start: Callable[[], Any], size: int) -> None:
        self._start, self._size = start, size
        self._futures: deque[Any] = deque()

    def __call__(self) -> Timestamps:
        self._futures.append(self._start())
        return self._finish_oldest() if len(self._futures) >= self._size else ()

    def drain(self) -> Timestamps:
        return [part for _ in range(len(self._futures)) for part in self._finish_oldest()]

    def _finish_oldest(self) -> Timestamps:
        future = self._futures.popleft()
        future.result()
        timeline: Timestamps = future.timeline
        return timeline


@dataclass(frozen=True)
class Span:
    """One stage of one part, for every submission. Milliseconds from the start of the run."""

    part: int
    stage: TaskStage
    start: Column
    end: Column


@dataclass(frozen=True)
class Times:
    """Submissions in the order in which they began."""

    cores: Column
    spans: list[Span]

    @classmethod
    def of(cls, lanes: Sequence[Lane], parts: Sequence[type[TaskTimes | HostTimes]], origin_s: float) -> "Times":
        fields = [(index, name) for index, part in enumerate(parts) for name in part._fields]
        tables = [np.fromiter(chain.from_iterable(lane.parts), float).reshape(-1, len(fields)) for lane in lanes]
        cores = np.concatenate([np.full(len(table), lane.core) for lane, table in zip(lanes, tables, strict=True)])
        stamps = (np.concatenate(tables) - origin_s) * 1000
        order = np.argsort(stamps[:, 0], kind="stable")
        column = dict(zip(fields, stamps[order].T, strict=True))
        spans = [
            Span(index, stage, column[index, start], np.maximum(column[index, end], column[index, start]))
            for index in range(len(parts))
            for stage, (start, end) in _STAMPS_OF.items()
            if (index, start) in column
        ]
        return cls(cores[order], spans)

    def total(self, *stages: TaskStage) -> Column:
        """Each submission's time in those stages, over all its parts."""
        return sum((span.end - span.start for span in self.spans if span.stage in stages), np.zeros(len(self.cores)))

    def records(self) -> Records:
        """trtexec's columns. Packing and unpacking stand for its two copies, and host parts count as compute."""
        first = {span.stage: span for span in reversed(self.spans)}
        last = {span.stage: span for span in self.spans}
        packing, compute, unpacking = self.total("pack"), self.total("run", "host"), self.total("unpack")
        return {
            "startEnqMs": first["enqueue"].start,
            "endEnqMs": first["enqueue"].end,
            "startH2dMs": self.spans[0].start,
            "endH2dMs": first["pack"].end,
            "startComputeMs": first["run"].start,
            "endComputeMs": last["run"].end,
            "startD2hMs": last["unpack"].start,
            "endD2hMs": self.spans[-1].end,
            "h2dMs": packing,
            "computeMs": compute,
            "d2hMs": unpacking,
            "latencyMs": packing + compute + unpacking,
        }
