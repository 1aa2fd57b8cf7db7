"""How `bench` prints."""

import json
from typing import Any

from dla_toolkit._util.text import bytes_text, device_text, plural
from dla_toolkit.bench.benchmark import BenchReport, Conditions
from dla_toolkit.cli.output import print_table, print_text


def print_report(report: BenchReport) -> None:
    conditions, summary = report.conditions, report.summary
    for average in report.average_latencies_ms or ():
        print_text(f"Average on {conditions.settings.avg_runs} runs: latency {average:.6g} ms")
    if conditions.note:  # On the virtual DLA this is the answer, and the throughput is not.
        print_text(conditions.note)
    rates = {"Throughput": report.throughput}
    if len(conditions.cores) > 1:
        rates |= {f"  core {core}": rate for core, rate in report.throughput_by_core.items()}
    for label, rate in rates.items():
        print_text(f"{label}: {rate.submissions_per_s:.1f} qps, {rate.images_per_s:.1f} images/s")
    stages = {
        "Latency": summary.latency_ms,
        "Packing": summary.packing_ms,
        "Enqueue": summary.enqueue_ms,
        "Queue wait": summary.queue_wait_ms,
        "Running (simulated)" if conditions.note else "Running": summary.running_ms,
        "  of it, host parts": report.host_parts_ms,
        "Unpacking": summary.unpacking_ms,
    }
    print_table(
        ["ms", "min", "max", "mean", "median", *(f"{p}%" for p in summary.latency_ms.percentiles)],
        [
            [label, *(f"{value:.3f}" for value in (t.min, t.max, t.mean, t.median, *t.percentiles.values()))]
            for label, t in stages.items()
            if t
        ],
    )
    memory = f"host {bytes_text(report.memory.peak_host)}, device {bytes_text(report.memory.device)}"
    print_text(f"{summary.submissions} submissions in {summary.walltime_s:.4g} s. Peak memory: {memory}.")
    if energy := report.energy:
        print_text(
            f"Energy: {energy.millijoules_per_submission:.3g} mJ a submission above idle "
            f"({energy.running_w:.3g} W against {energy.idle_w:.3g} W on {energy.rail}, which feeds the CPU too)."
        )
    print_text(_conditions_text(conditions))


def print_dump(kind: str, document: Any) -> None:
    if kind == "output":
        for tensor in document:
            print_text(f"{tensor['name']}: ({tensor['dimensions']})")
            print_text(" ".join(f"{value:.6g}" for value in tensor["values"]))
    elif kind == "layer_info":
        print_text(json.dumps(document, indent=2))
    elif rows := [row for row in document if "count" not in row]:
        cells = [[f"{value:.6g}" if isinstance(value, float) else value for value in row.values()] for row in rows]
        print_table(list(rows[0]), cells)
    print_text("")


def _conditions_text(conditions: Conditions) -> str:
    details = [
        conditions.precision and conditions.precision.upper(),
        f"batch {conditions.batch}",
        plural(conditions.settings.streams or 1, "stream"),
        conditions.board,
        conditions.l4t and f"L4T {conditions.l4t}",
        conditions.tensorrt and f"TensorRT {conditions.tensorrt}",
        conditions.power_mode and f"power mode {conditions.power_mode}",
        conditions.dla_clock_mhz and f"DLA at {conditions.dla_clock_mhz:.0f} MHz",
        conditions.host,
    ]
    device = device_text(conditions.device, " and ".join(map(str, conditions.cores)), conditions.mode)
    return f"{conditions.loadable} on {device}: {', '.join(str(detail) for detail in details if detail)}."
