"""Explains an INT8 build from its recipes: the error that each layer causes, and the clipping in each tensor."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.progress import track
from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.ir.query import dims, name_of, origins
from dla_toolkit.compiler.numerics.int8_model import int8_policy, layer_nodes
from dla_toolkit.compiler.numerics.qdq_strip import MAX_CODE
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.quantize.bounds import relevant_interval
from dla_toolkit.compiler.quantize.calibration.observers import channel_rows, sample_capacity
from dla_toolkit.compiler.quantize.evaluation import ABLATION_SAMPLES, Evaluator, ablate_layers
from dla_toolkit.compiler.quantize.recipe import QuantizedCandidate, original_name, suit
from dla_toolkit.compiler.quantize.report import work_of
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import Recipe, WeightMethod
from dla_toolkit.measure import decibels
from dla_toolkit.types import Array, Feeds

HISTOGRAM_BINS = 48
HISTOGRAM_REACH = 1.5
"""A histogram covers this many ranges either side of zero. Its outer bins also hold all that lies beyond."""

_MOST_SAMPLES_FOR_WEIGHTS = 24
_HISTOGRAM_VALUES = 4096  # From each sample.


@dataclass(frozen=True)
class LayerRow:
    """One layer's error. Each SQNR is the worst output's when only that is rounded, and None if it changes nothing."""

    name: str
    position: int
    operators: str
    precision: str
    error_share: float
    sqnr_db: float | None
    weights_sqnr_db: float | None
    result_sqnr_db: float | None
    work_share: float
    time_share: float | None = None
    """Of the estimated time. None if the layer is fused into another, or the loadable does not tell."""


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
    plan: Plan, recipes: list[Recipe], weights: WeightMethod, data: Iterable[Feeds], ranges: Mapping[str, float]
) -> Explanation:
    """Quantizes the float `plan` again as the recipes say, and measures it on `data` against the working `ranges`."""
    if not suit(recipes, plan):
        raise InputError(
            "The loadable was built from another model than this, or by another release of dla_toolkit. "
            "Give the model that it was built from, or build it again."
        )
    candidate = QuantizedCandidate.of(plan, recipes)
    clipping = _Clipping(candidate)
    samples = clipping.watching(track(data, "Counting clipped values"))
    kept = list(itertools.islice(samples, min(sample_capacity(plan), ABLATION_SAMPLES + _MOST_SAMPLES_FOR_WEIGHTS)))
    count = len(kept) + sum(1 for _ in samples)
    probed, others = kept[:ABLATION_SAMPLES], kept[ABLATION_SAMPLES:]
    # Recipes hold no weights, so they are rounded again, as far as possible on other samples than judge them.
    candidate = candidate.with_weights("nearest" if weights == "nearest" else "gptq", others or probed)
    outputs = Evaluator(plan, probed, ranges).errors_db(candidate.as_plan())
    return Explanation(count, len(probed), outputs, _layer_rows(candidate, probed, ranges), clipping.rows())


class _Clipping:
    """Counts the values beyond each range, but for those that no later layer can tell from the range's end."""

    def __init__(self, candidate: QuantizedCandidate) -> None:
        self._plan, self._scales = candidate.rescaled, candidate.scales
        self._values, self._clipped = collections.Counter[ir.Value](), collections.Counter[ir.Value]()
        self._peaks = dict.fromkeys(self._scales, 0.0)
        self._histograms = {value: np.zeros(HISTOGRAM_BINS, int) for value in self._scales}

    def watching(self, samples: Iterable[Feeds]) -> Iterator[Feeds]:
        runner = PlanRunner(self._plan, by_layer=True)
        limits = {value: relevant_interval(value) for value in self._scales}
        for feeds in samples:
            tensors = runner.run(feeds)
            for value, scale in self._scales.items():
                self._add(value, np.clip(channel_rows(tensors[value]), *limits[value]).ravel() / np.float32(scale))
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


def _layer_rows(candidate: QuantizedCandidate, samples: Sequence[Feeds], ranges: Mapping[str, float]) -> list[LayerRow]:
    """One for each of the user's nodes, which is what `layer_precision` takes, and one for each input."""
    members: dict[str, list[tuple[DlaGraph, ir.Node]]] = {}
    for part in candidate.rescaled.dla_graphs:
        members.update({name_of(value): [] for value in part.model.graph.inputs if name_of(value) not in members})
        for node in part.model.graph:
            members.setdefault(_layer_name(node), []).append((part, node))
    from_weights, from_results = dict.fromkeys(members, 0.0), dict.fromkeys(members, 0.0)
    for source, noise in ablate_layers(candidate, samples, ranges).items():
        if isinstance(source, ir.Node):
            from_weights[_layer_name(source)] += noise
        else:
            from_results[_layer_name(maker) if (maker := source.producer()) else name_of(source)] += noise
    all_noise = sum(from_weights.values()) + sum(from_results.values())
    work = {name: sum(work_of(node) for _, node in nodes) for name, nodes in members.items()}
    all_work = sum(work.values())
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
            work_share=work[name] / all_work,
        )
        for position, (name, nodes) in enumerate(members.items())
    ]
    return sorted(rows, key=lambda row: -row.error_share)


def _layer_name(node: ir.Node) -> str:
    return origins(layer_nodes(node)[0])[0]


def _decibels(noise: float) -> float | None:
    return decibels(noise) if noise else None
