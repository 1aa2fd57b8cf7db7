"""How well the timing model predicts published times that it was not fitted to."""

import collections
import csv
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.estimates.networks import network
from dla_toolkit.compiler import pipeline
from dla_toolkit.compiler.estimating import predicted_layers
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.timing.fit import Measurement, fit
from dla_toolkit.compiler.timing.model import LEAST, MOST, Clocks, Parameters, WorkTable
from dla_toolkit.compiler.timing.report import RANGE_FACTOR

NOISE = 0.1


class Row(NamedTuple):
    """A published time. Those of one `case` differ in clocks and sparsity; those of a `group` are left out together."""

    group: str
    case: str
    precision: str
    macs: int
    measured: Measurement


Predictor = Callable[[Row], float]


@functools.cache
def compiled(name: str, batch: int, precision: str, fp16_layers: str, sparse: bool) -> tuple[WorkTable, int]:
    """As the sources built it: with blocked outputs, and without our rewrites for time."""
    options = ModelOptions(precision=precision, layer_precision=dict.fromkeys(fp16_layers.split(), "fp16"))
    output_format = "chw16" if fp16_layers or precision == "fp16" else "chw32"
    options = dataclasses.replace(options, output_format=output_format, sparse=sparse, speedups=False)
    job = pipeline.run(pipeline.Compilation(network(name, batch), options), until=pipeline.judge)
    return WorkTable(predicted_layers(job)), job.report.macs


def published() -> list[Row]:
    lines = list(csv.DictReader(Path(__file__).with_name("published.csv").read_text().splitlines()))
    pinned = [f" with `{line['fp16_layers']}` in FP16" * bool(line["fp16_layers"]) for line in lines]
    cases = [f"{line['network']}, {line['precision'].upper()}{pins}" for line, pins in zip(lines, pinned, strict=True)]
    rows = []
    for line, case in zip(lines, cases, strict=True):
        table, macs = compiled(
            line["network"], int(line["batch"]), line["precision"], line["fp16_layers"], line["sparse"] == "1"
        )
        clocks = Clocks(float(line["dla_mhz"]), float(line["dram_mhz"]))
        measured = Measurement(table, clocks, float(line["ms"]), 1 / cases.count(case))
        rows.append(Row(line["group"], case, line["precision"], macs, measured))
    return rows


def fitted(rows: Sequence[Row]) -> Parameters:
    return fit([row.measured for row in rows], NOISE)


def timing_model(rows: Sequence[Row]) -> Predictor:
    parameters = fitted(rows)
    return lambda row: row.measured.table.ms(row.measured.clocks, parameters)


def by_macs(rows: Sequence[Row]) -> Predictor:
    """A constant times the multiply-accumulates, over the clock."""
    logs = [np.log(row.measured.ms * row.measured.clocks.dla_mhz / row.macs) for row in rows]
    constant = np.exp(np.average(logs, weights=[row.measured.weight for row in rows]))
    return lambda row: constant * row.macs / row.measured.clocks.dla_mhz


def by_macs_and_precision(rows: Sequence[Row]) -> Predictor:
    each = {precision: by_macs([row for row in rows if row.precision == precision]) for precision in ("int8", "fp16")}
    return lambda row: each[row.precision](row)


def left_out(rows: Sequence[Row], learn: Callable[[Sequence[Row]], Predictor]) -> dict[str, np.ndarray]:
    """For each case, its predicted times over its published ones, when its whole group is kept from the fit."""
    groups = dict.fromkeys(row.group for row in rows)
    predictors = {group: learn([row for row in rows if row.group != group]) for group in groups}
    ratios = collections.defaultdict(list)
    for row in rows:
        ratios[row.case].append(predictors[row.group](row) / row.measured.ms)
    return {case: np.array(found) for case, found in ratios.items()}


def mean_error(ratios: dict[str, np.ndarray]) -> float:
    return float(np.mean([np.abs(found - 1).mean() for found in ratios.values()]))


def factors(ratios: dict[str, np.ndarray]) -> list[float]:
    """For each case, how many times too high or too low its worst prediction is."""
    return [float(np.exp(np.abs(np.log(found)).max())) for found in ratios.values()]


def report() -> str:
    rows = published()
    results = [left_out(rows, learn) for learn in (timing_model, by_macs, by_macs_and_precision)]

    def line(title: str, cell: Callable[[dict[str, np.ndarray]], str]) -> str:
        return f"| {title} | {' | '.join(map(cell, results))} |"

    def covered(ratios: dict[str, np.ndarray]) -> str:
        return f"{sum(factor <= RANGE_FACTOR for factor in factors(ratios))} of {len(ratios)}"

    parameters = zip(Parameters._fields, fitted(rows), LEAST, MOST, strict=True)
    return "\n".join(
        [
            "## Estimates of the DLA's time\n",
            f"The error on {len(rows)} published times, each predicted by a fit that saw neither its network nor a",
            "near relative. A line averages a network's power modes, dense and sparse; the worst is of one time.\n",
            "| Network | Timing model | MACs | MACs, with a rate for each precision |\n| --- | --- | --- | --- |",
            *(line(case, lambda ratios, case=case: f"{ratios[case].mean() - 1:+.0%}") for case in results[0]),
            line("**Mean absolute error**", lambda ratios: f"{mean_error(ratios):.1%}"),
            line("**Worst**", lambda ratios: f"{max(factors(ratios)):.2f}x"),
            line(f"**Wholly within {RANGE_FACTOR}x**", covered),
            "\n| Parameter | Fitted to all | Plausible range |\n| --- | --- | --- |",
            *(f"| `{name}` | {float(f'{x:.3g}'):g} | {low:g} to {high:g} |" for name, x, low, high in parameters),
        ]
    )
