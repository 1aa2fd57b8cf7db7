"""`verify --layers`: where an INT8 build's error comes from, and which tensors clip. All of it is simulated."""

import collections
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dla_toolkit._util.options import flag, option
from dla_toolkit._util.progress import quiet
from dla_toolkit._util.text import decibels_text, plural, shape_text
from dla_toolkit.compiler import pipeline
from dla_toolkit.compiler.estimating import stored_layers
from dla_toolkit.compiler.frontend.pytorch import exported_for
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.compiler.quantize.evaluation import ABLATION_SAMPLES
from dla_toolkit.compiler.quantize.explain import Explanation, LayerRow, explain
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
from dla_toolkit.verify.layers_page import TitledTable, layers_page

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

    def tables(self) -> list[TitledTable]:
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
        """The report as a page that needs no other file and runs no script."""
        return layers_page(self, self.loadable, self.pins_option(), self.tables())
