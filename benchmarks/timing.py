"""Timing and tables that all benchmarks share."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_SHORTEST_BURST_S = 0.002
# A child's peak memory starts from its parent's, so the parent must be small.
_LAUNCH = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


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


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def process_cost(arguments: Sequence[object]) -> Cost:
    """The cost of a fresh Python process with these arguments."""
    launcher = [sys.executable, "-S", "-c", _LAUNCH, sys.executable, *map(str, arguments)]
    done = subprocess.run(launcher, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    seconds, peak_kib = done.stdout.split()
    return Cost(float(seconds), int(peak_kib) << 10)


def least_costs(commands: Sequence[Sequence[object]], rounds: int) -> list[Cost]:
    """The least cost of each process. They take turns."""
    turns = [list(map(process_cost, commands)) for _ in range(rounds)]
    return [min(costs) for costs in zip(*turns, strict=True)]


def host_cpu_seconds() -> float:
    """The CPU time of all this process's threads, but for those that stand for the DLA's cores."""
    threads = [path for path in Path("/proc/self/task").iterdir() if (path / "comm").read_text() != "virtual-dla\n"]
    return sum(int((path / "schedstat").read_text().split()[0]) for path in threads) / 1e9


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"
