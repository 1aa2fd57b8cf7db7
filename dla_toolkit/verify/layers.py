"""`verify --layers`: where an INT8 build's error comes from, and which tensors clip. All of it is simulated."""

import collections
import math
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from string import Template
from typing import Any

from dla_toolkit._util.options import flag, option
from dla_toolkit._util.progress import quiet
from dla_toolkit._util.text import decibels_text, html_text, plural, shape_text
from dla_toolkit.compiler import pipeline
from dla_toolkit.compiler.estimating import stored_layers
from dla_toolkit.compiler.frontend.pytorch import exported_for
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.compiler.quantize.evaluation import ABLATION_SAMPLES
from dla_toolkit.compiler.quantize.explain import HISTOGRAM_REACH, Explanation, LayerRow, explain
from dla_toolkit.compiler.quantize.recipe import suit
from dla_toolkit.compiler.timing.modules import choose_hardware
from dla_toolkit.compiler.timing.report import estimate_of
from dla_toolkit.data.examples import Examples
from dla_toolkit.data.samples import read_samples
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.bundle import Loadable, LoadableSource
from dla_toolkit.loadable.manifest import RecipeFile
from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.loadable.storage import FOLDER_RECIPES
from dla_toolkit.runtime.run_files import with_preprocess
from dla_toolkit.types import Feeds

_PLOT_WIDTH, _PLOT_HEIGHT, _MARGIN = 1000, 180, 52
_SPARK_WIDTH, _SPARK_HEIGHT = 144, 22
_BAR_WIDTH = 72
_LABELLED = 3
_NOISE_CONTRAST = 0.5


def explain_layers(
    loadable: LoadableSource, model: Any, data: Any = None, *, preprocess: Preprocess | str | None = None
) -> "LayerReport":
    """Rank an INT8 build's layers by the error that each alone causes in what the task reads, and count clipping.

    `model` is the ONNX model that it was built from. `data` takes the forms that calibration data takes; without it,
    synthetic inputs or any stored samples are used. `preprocess` is for pictures, if the build was given none.
    """
    opened = Loadable.open(loadable)
    if opened.manifest is None or opened.manifest.int8 is None:
        raise InputError(
            f"Only INT8 builds of an ONNX model, with a manifest, are explained; {opened.name} is not one."
        )
    if model is None:
        raise InputError(f"Explaining layers needs the ONNX model that it was built from. Give {option('model')}.")
    if not (content := opened.recipes()):
        raise InputError(f"The {FOLDER_RECIPES} that was written with {opened.name} is missing. Copy it too.")
    stored = RecipeFile.from_bytes(content)
    options = ModelOptions.from_stored({**stored.options, "jetpack": opened.manifest.build.jetpack}, opened.name)
    model = exported_for(model, opened)
    for speedups in (options.speedups, False):  # Earlier releases had none, and no option to say so.
        with quiet():
            job = pipeline.Compilation(model, replace(options, speedups=speedups))
            plan = pipeline.run(job, until=pipeline.set_io_precisions).float_plan
        if suit(stored.recipes, plan):
            break
    plan.interface = with_preprocess(plan.interface, preprocess)
    samples, inputs = _samples(opened, plan, data)
    ranges = opened.manifest.accuracy.working_ranges if opened.manifest.accuracy else {}
    found = explain(plan, job.options, stored.recipes, opened.manifest.int8.weights, samples, ranges)
    shares = _time_shares(opened)
    found = replace(found, layers=[replace(row, time_share=shares.get(row.name)) for row in found.layers])
    return LayerReport(**vars(found), loadable=opened.name, inputs=inputs)


def _time_shares(loadable: Loadable) -> dict[str, float]:
    shares: dict[str, float] = collections.defaultdict(float)
    if loadable.manifest and (layers := stored_layers(loadable)):
        for layer in estimate_of(layers, choose_hardware(), loadable.manifest.build.jetpack).layers:
            shares[layer.name] += layer.share
    return shares


def _samples(loadable: Loadable, plan: Plan, data: Any) -> tuple[Iterable[Feeds], str]:
    """The inputs, and what the report calls them."""
    if data is not None:
        return read_samples(data, plan.interface), "your data"
    if not (stored := loadable.examples()):
        raise InputError(f"No examples are stored beside {loadable.name}. Give {option('data')}.")
    examples = Examples.from_bytes(stored, plan.interface).items
    if not (pattern := examples[0].pattern):
        return [example.inputs for example in examples], "the stored examples"
    # Noise as strong as real data passes ranges that real data does not, and its clipping would lead the ranking.
    faint = (pattern._replace(seed=seed, contrast=_NOISE_CONTRAST) for seed in range(ABLATION_SAMPLES))
    return [each.feeds(plan.interface) for each in faint], f"synthetic inputs, for want of {option('data')}"


@dataclass(frozen=True)
class LayerReport(Explanation):
    """The result of `explain_layers`, as data, as tables and as one HTML page."""

    loadable: str
    inputs: str
    device: str = "simulation"

    @property
    def worst(self) -> LayerRow | None:
        """The worst layer that can be kept in FP16."""
        return next((row for row in self.layers if row.pins), None)

    def pins_option(self) -> str:
        """The worst layer's pins as an option to paste into a shell."""
        escaped = (re.sub(r"([,\\\s])", r"\\\1", name) for name in (self.worst.pins if self.worst else ()))
        return f"{flag('layer_precision')} {shlex.quote(','.join(f'{name}:fp16' for name in escaped))}"

    def tables(self) -> list[tuple[str, Sequence[str], list[Sequence[str]]]]:
        layers: list[Sequence[str]] = [
            (
                row.name,
                row.operators,
                row.precision,
                f"{row.error_share:.1%}",
                *map(decibels_text, (row.sqnr_db, row.weights_sqnr_db, row.result_sqnr_db)),
                "" if row.time_share is None else f"{row.time_share:.1%}",
                "" if row.pins_ms is None else f"{row.pins_ms:+.3f} ms",
            )
            for row in self.layers
        ]
        tensors: list[Sequence[str]] = [
            (
                row.name,
                shape_text(row.shape),
                f"{row.scale:.4g}{' (rescaled)' if row.is_rescaled else ''}",
                f"{row.peak_over_range:.2f}",
                f"{100 * row.clipped_fraction:.2g}%" if row.clipped_fraction else "none",
            )
            for row in self.tensors
        ]
        return [
            (
                f"Layers by their own error, simulated on {plural(self.samples_for_errors, 'sample')} of {self.inputs}",
                (
                    "layer",
                    "operators",
                    "precision",
                    "share of error",
                    "SQNR alone",
                    "from weights",
                    "from output",
                    "est. time",
                    "FP16 adds",
                ),
                layers,
            ),
            (
                f"Activations by clipping, simulated on {plural(self.samples, 'sample')} of {self.inputs}",
                ("tensor", "shape", "scale", "peak / range", "clipped"),
                tensors,
            ),
        ]

    def html(self) -> str:
        """A page that needs no other file and runs no script."""
        layers, tensors = self.tables()
        template = Template(resources.files(__package__).joinpath("layers_page.html").read_text("utf-8"))
        outputs = [(name, decibels_text(db)) for name, db in self.outputs.items()]
        return template.substitute(
            loadable=html_text(self.loadable),
            outputs=_table(("output", "SQNR"), outputs, "", [""] * len(outputs)),
            pins=html_text(self.pins_option()),
            plot=_plot(sorted(self.layers, key=lambda row: row.position)),
            layers_title=html_text(layers[0]),
            layers=_table(*layers[1:], "error", (_share_bar(row.error_share) for row in self.layers)),
            tensors_title=html_text(tensors[0]),
            tensors=_table(*tensors[1:], "values", (_histogram(row.histogram) for row in self.tensors)),
        )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], drawn: str, drawings: Iterable[str]) -> str:
    head = "".join(f"<th>{html_text(title)}</th>" for title in header)
    body = (
        "<tr>" + "".join(f"<td>{html_text(cell)}</td>" for cell in row) + f"<td>{drawing}</td></tr>"
        for row, drawing in zip(rows, drawings, strict=True)
    )
    return f"<table><thead><tr>{head}<th>{drawn}</th></tr></thead><tbody>\n" + "\n".join(body) + "\n</tbody></table>"


def _rectangle(kind: str, x: float, y: float, width: float, height: float, title: str = "") -> str:
    tip = f"<title>{html_text(title)}</title>" if title else ""
    return f'<rect class="{kind}" x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}">{tip}</rect>'


def _share_bar(share: float) -> str:
    return f'<svg width="{_BAR_WIDTH}" height="10">{_rectangle("result", 0, 0, share * _BAR_WIDTH, 10)}</svg>'


def _histogram(counts: Sequence[int]) -> str:
    width, margin = _SPARK_WIDTH / len(counts), len(counts) * (1 - 1 / HISTOGRAM_REACH) / 2
    shapes = [_rectangle("range", margin * width, 0, _SPARK_WIDTH / HISTOGRAM_REACH, _SPARK_HEIGHT)]
    for index, count in enumerate(counts):
        if count:
            height = _SPARK_HEIGHT * math.log1p(count) / math.log1p(max(counts))
            kind = "result" if margin <= index + 0.5 < len(counts) - margin else "clipped"
            shapes.append(_rectangle(kind, index * width, _SPARK_HEIGHT - height, width, height))
    return f'<svg width="{_SPARK_WIDTH}" height="{_SPARK_HEIGHT}">{"".join(shapes)}</svg>'


def _plot(rows: Sequence[LayerRow]) -> str:
    """Each layer's share of the error, in running order, with the weights' part on top of the result's."""
    top = max(row.error_share for row in rows) or 1
    width = (_PLOT_WIDTH - _MARGIN) / len(rows)
    shapes = []
    for fraction in (0, 0.5, 1):
        y = _PLOT_HEIGHT * (1 - fraction)
        shapes.append(_rectangle("range", _MARGIN, y, _PLOT_WIDTH - _MARGIN, 1))
        shapes.append(f'<text x="{_MARGIN - 6}" y="{y + 4}" text-anchor="end">{top * fraction:.0%}</text>')
    for index, row in enumerate(rows):
        x, height = _MARGIN + index * width, _PLOT_HEIGHT * row.error_share / top
        tip = f"{row.name}: {row.error_share:.1%}"
        shapes.append(_rectangle("result", x, _PLOT_HEIGHT - height, width * 0.85, height, tip))
        if row.sqnr_db is not None and row.weights_sqnr_db is not None:
            own = height * 10 ** ((row.sqnr_db - row.weights_sqnr_db) / 10)
            shapes.append(_rectangle("weights", x, _PLOT_HEIGHT - height, width * 0.85, own, tip))
    for rank, row in enumerate(sorted(rows, key=lambda row: -row.error_share)[:_LABELLED]):
        x = _MARGIN + (rows.index(row) + 0.5) * width
        y, is_left = _PLOT_HEIGHT * (1 - row.error_share / top), x < _PLOT_WIDTH / 2
        place = f'x="{x + (width + 4) * (1 if is_left else -1):.1f}" y="{max(y + 10, 10 + 14 * rank):.1f}"'
        shapes.append(f'<text {place} text-anchor="{"start" if is_left else "end"}">{html_text(row.name[-60:])}</text>')
    for x, anchor, row in ((_MARGIN, "start", rows[0]), (_PLOT_WIDTH, "end", rows[-1])):
        shapes.append(
            f'<text x="{x}" y="{_PLOT_HEIGHT + 18}" text-anchor="{anchor}">{html_text(row.name[-60:])}</text>'
        )
    box = f"0 -10 {_PLOT_WIDTH} {_PLOT_HEIGHT + 34}"
    return f'<svg viewBox="{box}" role="img" aria-label="Share of the error by layer">{"".join(shapes)}</svg>'
