"""Timing and tables that all benchmarks share."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

_SHORTEST_BURST_S = 0.002


def side_by_side(
    jobs: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 9,
    summary: Callable[[list[float]], float] = statistics.median,
    burst_s: float = _SHORTEST_BURST_S,
) -> dict[str, float]:
    """Seconds per call of each job. Jobs take turns in short warm bursts, so that a slow moment hits all alike."""
    calls = {name: max(1, round(burst_s / _burst(job, 1))) for name, job in jobs.items()}
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            times[name].append(_burst(job, calls[name]))
    return {name: summary(values) for name, values in times.items()}


def _burst(job: Callable[[], object], calls: int) -> float:
    job()
    start = time.perf_counter()
    for _ in range(calls):
        job()
    return (time.perf_counter() - start) / calls


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"
