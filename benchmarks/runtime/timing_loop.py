"""What `bench` itself costs, and how true its times are."""

import statistics
import time

import dla_toolkit
from benchmarks.timing import duration, table
from dla_toolkit import virtual
from dla_toolkit.bench.loop import run_loop
from dla_toolkit.bench.settings import Settings
from dla_toolkit.bench.workloads import input_arrays, open_workload

ROUNDS = 600
SUBMITS = 25


def loop_cost(loadable: dla_toolkit.Loadable, *, arithmetic: bool) -> list[str]:
    """Short bursts on one context: between two contexts, where the threads happen to run outweighs the loop."""
    settings = Settings(expose_transfers=True)
    bare, timed = [], []
    with virtual.configured(arithmetic=arithmetic), dla_toolkit.Context(loadable, depth=1) as context:
        a, b = input_arrays(context, None)
        with open_workload(context, (a, b), settings, None) as workload:
            for _ in range(ROUNDS):
                context.submit(a, b)
                start = time.perf_counter()
                for _ in range(SUBMITS):
                    context.submit(a, b)
                bare.append((time.perf_counter() - start) / SUBMITS)
                # From the second submission's start to the last one's, by the loop's own records.
                (lane,) = run_loop([workload], settings, 0, SUBMITS + 2)
                timed.append((lane.parts[-1][0] - lane.parts[1][0]) / SUBMITS)
    ratio = statistics.median(ours / plain for ours, plain in zip(timed, bare, strict=True))
    times = (duration(statistics.median(values)) for values in (bare, timed))
    return ["on" if arithmetic else "off", *times, f"{ratio - 1:+.1%}"]


def task_time(loadable: dla_toolkit.Loadable, seconds: float, label: str, **settings: object) -> list[str]:
    virtual.clear_history()
    with virtual.configured(arithmetic=False, task_time_s=seconds):
        reported = dla_toolkit.bench_loadable(loadable, duration_s=0.5, **settings).report.summary.running_ms.median
    recorded = 1000 * statistics.median(task.end - task.start for task in virtual.task_records())
    return [duration(seconds), label, f"{recorded:.3f} ms", f"{reported:.3f} ms", f"{reported / recorded - 1:+.1%}"]


def report() -> str:
    loadable = dla_toolkit.build_loadable(target="virtual")
    costs = [loop_cost(loadable, arithmetic=arithmetic) for arithmetic in (True, False)]
    ways = {"default": {}, "both cores, 2 streams": {"core": "all", "streams": 2}, "serial": {"expose_transfers": True}}
    truth = [task_time(loadable, s, label, **settings) for s in (1e-3, 5e-3) for label, settings in ways.items()]
    return f"""## The timing loop

The loop of `bench --expose-transfers` on the sample against a bare loop of `submit`, in turns on one context; medians
of the times and of each turn's ratio. Target: under 5% more.

{table(["Virtual arithmetic", "submit", "In bench", "Difference"], costs)}

The median running time that `bench` reports against the virtual DLA's own record. Target: within 5%.

{table(["Task set to", "Run", "Recorded", "Reported", "Difference"], truth)}
"""
