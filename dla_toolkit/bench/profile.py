"""Per-layer times, from the CSV that cuDLA makes of its statistics buffers."""

import csv
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dla_toolkit.errors import DeviceError

_COLUMNS = ("layer_name", "start_ms", "end_ms")


class LayerSpan(NamedTuple):
    """When one layer ran, in milliseconds from the start of the task. Layers can overlap."""

    name: str
    start_ms: float
    end_ms: float


@dataclass(frozen=True)
class LayerTime:
    """One layer's time over all the profiled runs."""

    name: str
    total_ms: float
    average_ms: float
    median_ms: float
    percentage: float


@dataclass(frozen=True)
class Profile:
    """The layers' times. `last_run` has the layers of each DLA part as they ran once, for the timeline."""

    runs: int
    clock_mhz: int
    layers: list[LayerTime]
    last_run: list[list[LayerSpan]]


def parse_layers(text: str) -> list[LayerSpan]:
    """The layers in cuDLA's CSV text."""
    return list(map(LayerSpan._make, _rows(text)))


def _rows(text: str) -> list[tuple[str, float, float]]:
    """Each layer's name, start and end. Columns are found by name, since later releases add some."""
    try:
        rows = csv.reader(text.rstrip("\0").strip().splitlines(), quotechar="'", skipinitialspace=True)
        name, start, end = map(next(rows, _COLUMNS).index, _COLUMNS)
        return [(row[name], float(row[start]), float(row[end])) for row in rows if row]
    except (IndexError, ValueError, csv.Error) as error:
        raise DeviceError(f"cuDLA's layer statistics are in a form that we do not know: {text[:200]!r}") from error


class Profiler:
    """Gathers the statistics of one run after another."""

    def __init__(self, clock_mhz: int) -> None:
        self.clock_mhz = clock_mhz
        self._runs: list[Sequence[str]] = []

    def add(self, csv_of_each_part: Sequence[str]) -> None:
        self._runs.append(csv_of_each_part)

    def clear(self) -> None:
        self._runs.clear()

    def profile(self) -> Profile:
        times: dict[str, list[float]] = defaultdict(list)
        for run in self._runs:
            for name, duration in _durations(run).items():
                times[name].append(duration)
        total = sum(map(sum, times.values())) or 1.0
        layers = [
            LayerTime(name, sum(values), statistics.fmean(values), statistics.median(values), 100 * sum(values) / total)
            for name, values in times.items()
        ]
        last_run = [parse_layers(text) for run in self._runs[-1:] for text in run]
        return Profile(len(self._runs), self.clock_mhz, layers, last_run)


def _durations(run: Sequence[str]) -> dict[str, float]:
    """Each layer's time in one run. A layer may be several hardware operations of the same name."""
    durations: dict[str, float] = defaultdict(float)
    for text in run:
        for name, start_ms, end_ms in _rows(text):
            durations[name] += end_ms - start_ms
    return durations
