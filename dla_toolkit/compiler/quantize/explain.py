"""Explains an INT8 build from its recipes: the error that each layer causes, and the clipping in each tensor."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.progress import track
from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.ir.query import dims, name_of, origins
from dla_toolkit.compiler.numerics.int8_model import MAX_CODE, int8_policy, layer_nodes
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.quantize.bounds import SIGMOID_REACH, relevant_interval
from dla_toolkit.compiler.quantize.calibration.observers import channel_rows, sample_capacity
from dla_toolkit.compiler.quantize.equalization.outputs import host_only_outputs
from dla_toolkit.compiler.quantize.evaluation import ABLATION_SAMPLES, Evaluator, ablate
from dla_toolkit.compiler.quantize.mixed_precision.constraints import Fp16Constraints, Fp16Item
from dla_toolkit.compiler.quantize.mixed_precision.upgrades import Upgrades
from dla_toolkit.compiler.quantize.objective.loss import Objective
from dla_toolkit.compiler.quantize.recipe import QuantizedCandidate, original_name, suit
from dla_toolkit.compiler.quantize.weights.sequential import FitData
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import Recipe, WeightMethod
from dla_toolkit.measure import decibels
from dla_toolkit.types import Array, Feeds

HISTOGRAM_BINS = 48
HISTOGRAM_REACH = 1.5
"""A histogram covers this many ranges either side of zero. Its outer bins also hold all that lies beyond."""

_MOST_SAMPLES_FOR_WEIGHTS = 24
_HISTOGRAM_VALUES = 4096  # From each sample.
_MOST_TIMED_PINS = 16


@dataclass(frozen=True)
class LayerRow:
    """One layer's error. Each SQNR is of what the task reads, with only that rounded, and None if nothing changes."""

    name: str
    position: int
    operators: str
    precision: str
    error_share: float
    sqnr_db: float | None
    weights_sqnr_db: float | None
    result_sqnr_db: float | None
    pins: tuple[str, ...] = ()
    """The layers to keep in FP16 so that this one adds no error. Only the worst layers have them, where that can be."""
    pins_ms: float | None = None
    """What the pins add to the estimated time."""
    time_share: float | None = None
    """The layer's share of the estimated time. None if it is fused into another, or the loadable does not tell."""


@dataclass(frozen=True)
class TensorRow:
    """A tensor that is stored as INT8. If it `is_rescaled`, the scale applies after the factors of its channels."""

    name: str
    shape: tuple[int, ...]
    scale: float
    is_rescaled: bool
    peak_over_range: float
    clipped_fraction: float
    histogram: list[int]


@dataclass(frozen=True)
class Explanation:
    """A build's `layers` by error, its `tensors` by clipping, and its `outputs`' SQNR with every rounding at once."""

    samples: int
    samples_for_errors: int
    outputs: dict[str, float]
    layers: list[LayerRow]
    tensors: list[TensorRow]


def explain(
    plan: Plan,
    options: ModelOptions,
    recipes: list[Recipe],
    weights: WeightMethod,
    data: Iterable[Feeds],
    ranges: Mapping[str, float],
) -> Explanation:
    """Quantizes the float `plan` again as the recipes say, and measures it on `data` against the working `ranges`."""
    if not suit(recipes, plan):
        raise InputError(
            "The loadable was built from another model than this, or by another release of dla_toolkit. "
            "Give the model that it was built from, or build it again."
        )
    candidate = QuantizedCandidate.of(plan, recipes)
    saturating = _sigmoid_limits(plan, recipes)
    clipping = _Clipping(candidate, saturating)
    samples = clipping.watching(track(data, "Counting clipped values"))
    kept = list(itertools.islice(samples, min(sample_capacity(plan), ABLATION_SAMPLES + _MOST_SAMPLES_FOR_WEIGHTS)))
    count = len(kept) + sum(1 for _ in samples)
    probed, others = kept[:ABLATION_SAMPLES], kept[ABLATION_SAMPLES:]
    # Recipes hold no weights, so they are rounded again, as far as possible on other samples than judge them.
    fitted = FitData(others or probed, Objective(plan, probed).reads_maps)
    candidate = candidate.with_weights(weights, fitted)
    errors = Evaluator(plan, probed, ranges).errors_db(candidate.as_plan())
    outputs = {name: ratio_db for name, ratio_db in errors.items() if name not in saturating}
    if weights == "reconstruction":  # Such weights undo earlier layers' errors, so alone they would seem to add some.
        candidate = candidate.with_weights("gptq", fitted)
    layers, pinning = _layer_rows(candidate, probed), _Pinning(plan, options, recipes)
    layers[:_MOST_TIMED_PINS] = map(pinning.with_pins, layers[:_MOST_TIMED_PINS])
    return Explanation(count, len(probed), outputs, layers, clipping.rows())


def _sigmoid_limits(plan: Plan, recipes: Sequence[Recipe]) -> dict[str, tuple[Array, Array]]:
    """For each output that the host rescales, the stored values beyond which its Sigmoids are flat, by channel."""
    limits, logits = {}, host_only_outputs(plan)
    for name, found in (item for recipe in recipes for item in recipe.output_rescalings.items()):
        reach = np.where(logits[name], SIGMOID_REACH, np.inf) * [[-1], [1]]
        low, high = ((reach - found.offsets) / found.gains).astype(np.float32)[..., None]
        limits[name] = low, high
    return limits


class _Clipping:
    """Counts the values beyond each range, but for those that no later layer can tell from the range's end."""

    def __init__(self, candidate: QuantizedCandidate, saturating: Mapping[str, tuple[Array, Array]]) -> None:
        self._plan, self._scales = candidate.rescaled, candidate.scales
        self._limits = {
            value: saturating.get(original_name(value)) or relevant_interval(value) for value in self._scales
        }
        self._values, self._clipped = collections.Counter[ir.Value](), collections.Counter[ir.Value]()
        self._peaks = dict.fromkeys(self._scales, 0.0)
        self._histograms = {value: np.zeros(HISTOGRAM_BINS, int) for value in self._scales}

    def watching(self, samples: Iterable[Feeds]) -> Iterator[Feeds]:
        runner = PlanRunner(self._plan, by_layer=True)
        for feeds in samples:
            tensors = runner.run(feeds)
            for value, scale in self._scales.items():
                relevant = np.clip(channel_rows(tensors[value]), *self._limits[value])
                self._add(value, relevant.ravel() / np.float32(scale))
            yield feeds

    def _add(self, value: ir.Value, codes: Array) -> None:
        if not np.isfinite(codes).all():
            raise InputError(f"Tensor {original_name(value)!r} has NaN or infinite values on this data.")
        self._values[value] += codes.size
        self._clipped[value] += int(np.count_nonzero((codes > MAX_CODE + 0.5) | (codes < -MAX_CODE - 1.5)))
        self._peaks[value] = max(self._peaks[value], float(np.abs(codes).max()) / MAX_CODE)
        some = codes[np.random.default_rng(self._values[value]).integers(codes.size, size=_HISTOGRAM_VALUES)] / MAX_CODE
        limits = -HISTOGRAM_REACH, HISTOGRAM_REACH
        self._histograms[value] += np.histogram(np.clip(some[some != 0], *limits), HISTOGRAM_BINS, limits)[0]

    def rows(self) -> list[TensorRow]:
        rows = [
            TensorRow(
                name=original_name(value),
                shape=dims(value),
                scale=scale,
                is_rescaled=original_name(value) != name_of(value),
                peak_over_range=self._peaks[value],
                clipped_fraction=self._clipped[value] / self._values[value],
                histogram=self._histograms[value].tolist(),
            )
            for value, scale in self._scales.items()
        ]
        return sorted(rows, key=lambda row: (-row.clipped_fraction, -row.peak_over_range))


class _Pinning:
    """Finds the layers that spare one its rounding, and estimates the build with them in FP16."""

    def __init__(self, plan: Plan, options: ModelOptions, recipes: Sequence[Recipe]) -> None:
        self._plan, self._options, self._constraints = plan, options, Fp16Constraints(plan, options)
        parts = list(enumerate(recipes))
        layers = (Fp16Item(index, name) for index, recipe in parts for name in recipe.fp16_layers)
        edges = (Fp16Item(index, name, is_io=True) for index, recipe in parts for name in recipe.fp16_io)
        restructured = ((index, name) for index, recipe in parts for name in recipe.restructured_layers)
        copies = ((index, *split) for index, recipe in parts for split in recipe.channel_copies.items())
        self._built = Upgrades(frozenset([*layers, *edges]), frozenset(restructured), frozenset(copies))
        self._built_ms = self._built.ms(plan, options)

    def with_pins(self, row: LayerRow) -> LayerRow:
        """The row with the layer and its readers as pins: its result is rounded unless they are all in FP16."""
        nodes = [(index, node) for index, part in enumerate(self._plan.dla_graphs) for node in part.model.graph]
        own = [node for _, node in nodes if _layer_name(node) == row.name]
        inputs = (value for part in self._plan.dla_graphs for value in part.model.graph.inputs)
        rounded = [output for node in own for output in node.outputs] or [v for v in inputs if v.name == row.name]
        readers = (reader for value in rounded for reader in value.consumers())
        pins = tuple(dict.fromkeys(origins(node)[0] for node in (*own, *readers)))
        needed = [self._constraints.for_layer(index, node) for index, node in nodes if origins(node)[0] in pins]
        pinned = self._built.joined(Upgrades(frozenset[Fp16Item]().union(*filter(None, needed))))
        if None in needed or pinned == self._built or not row.error_share:
            return row
        return replace(row, pins=pins, pins_ms=pinned.ms(self._plan, self._options) - self._built_ms)


def _losses(candidate: QuantizedCandidate, samples: Sequence[Feeds]) -> dict[ir.Value | ir.Node, float]:
    """What each rounding alone costs by the quantizer's objective, in which an output that nobody reads is cheap."""
    objective = Objective(candidate.rescaled, samples)
    return ablate(candidate, samples, objective.names, lambda *results: float(objective.losses(*results).mean()))


def _layer_rows(candidate: QuantizedCandidate, samples: Sequence[Feeds]) -> list[LayerRow]:
    """A row for each of the user's nodes, which is what `layer_precision` takes, and one for each input."""
    members: dict[str, list[tuple[DlaGraph, ir.Node]]] = {}
    for part in candidate.rescaled.dla_graphs:
        members.update({name_of(value): [] for value in part.model.graph.inputs if name_of(value) not in members})
        for node in part.model.graph:
            members.setdefault(_layer_name(node), []).append((part, node))
    from_weights, from_results = dict.fromkeys(members, 0.0), dict.fromkeys(members, 0.0)
    for source, noise in _losses(candidate, samples).items():
        if isinstance(source, ir.Node):
            from_weights[_layer_name(source)] += noise
        else:
            from_results[_layer_name(maker) if (maker := source.producer()) else name_of(source)] += noise
    all_noise = sum(from_weights.values()) + sum(from_results.values())
    rows = [
        LayerRow(
            name=name,
            position=position,
            operators="+".join(dict.fromkeys(node.op_type for _, node in nodes)) or "input",
            precision="fp16" if nodes and not any(int8_policy(part).is_int8(n) for part, n in nodes) else "int8",
            error_share=(from_weights[name] + from_results[name]) / (all_noise or 1),
            sqnr_db=_decibels(from_weights[name] + from_results[name]),
            weights_sqnr_db=_decibels(from_weights[name]),
            result_sqnr_db=_decibels(from_results[name]),
        )
        for position, (name, nodes) in enumerate(members.items())
    ]
    return sorted(rows, key=lambda row: -row.error_share)


def _layer_name(node: ir.Node) -> str:
    return origins(layer_nodes(node)[0])[0]


def _decibels(noise: float) -> float | None:
    return decibels(noise) if noise else None
