"""The statistics of a timed run, defined as trtexec defines them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.float64]
Records = Mapping[str, Column]
"""One column for each key of trtexec's --exportTimes, with a row for each submission."""

UNSTABLE_VARIATION = 0.01


@dataclass(frozen=True)
class Distribution:
    """The spread of one stage's times, in milliseconds."""

    min: float
    max: float
    mean: float
    median: float
    percentiles: dict[str, float]

    @classmethod
    def of(cls, values: Column, percentiles: Sequence[float]) -> "Distribution":
        ordered = np.sort(values)
        chosen = {f"{p:g}": float(ordered[percentile_index(p, len(ordered))]) for p in percentiles}
        return cls(float(ordered[0]), float(ordered[-1]), float(ordered.mean()), float(np.median(ordered)), chosen)


@dataclass(frozen=True)
class Summary:
    """A run's statistics. Latency is packing + running + unpacking, with no queue wait, as trtexec's is."""

    submissions: int
    walltime_s: float
    throughput_qps: float
    total_running_s: float
    running_variation: float
    latency_ms: Distribution
    enqueue_ms: Distribution
    packing_ms: Distribution
    queue_wait_ms: Distribution
    running_ms: Distribution
    unpacking_ms: Distribution


def percentile_index(percentile: float, count: int) -> int:
    """Where a percentile lies among sorted samples.

    No interpolation, and in float32: float64 would pick other samples than trtexec does.
    """
    excluded = (np.float32(1) - np.float32(percentile) / np.float32(100)) * np.float32(count)
    return max(count - 1 - int(excluded), 0)


def throughput_qps(records: Records) -> float:
    return len(records["latencyMs"]) / _walltime_s(records)


def summarize(records: Records, percentiles: Sequence[float]) -> Summary:
    running = records["computeMs"]
    return Summary(
        submissions=len(running),
        walltime_s=_walltime_s(records),
        throughput_qps=throughput_qps(records),
        total_running_s=float(running.sum()) / 1000,
        running_variation=float(running.std() / running.mean()) if running.any() else 0.0,
        latency_ms=Distribution.of(records["latencyMs"], percentiles),
        enqueue_ms=Distribution.of(records["endEnqMs"] - records["startEnqMs"], percentiles),
        packing_ms=Distribution.of(records["h2dMs"], percentiles),
        queue_wait_ms=Distribution.of(np.maximum(records["startComputeMs"] - records["endEnqMs"], 0), percentiles),
        running_ms=Distribution.of(running, percentiles),
        unpacking_ms=Distribution.of(records["d2hMs"], percentiles),
    )


def averages(values: Column, runs: int) -> list[float]:
    """The mean of each whole group of `runs` values in a row."""
    return [float(mean) for mean in values[: len(values) // runs * runs].reshape(-1, runs).mean(axis=1)]


def _walltime_s(records: Records) -> float:
    return float(records["endD2hMs"].max() - records["startH2dMs"].min()) / 1000
