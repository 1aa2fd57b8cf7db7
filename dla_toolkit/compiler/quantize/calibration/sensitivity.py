"""Sensitivity: how much an error in each channel, and at each place, of each tensor adds to the objective's loss.

It is the Gauss-Newton diagonal, estimated with random signs after Hutchinson, 1989, "A Stochastic Estimator of the
Trace of the Influence Matrix for Laplacian Smoothing Splines". Ours probes the outputs, so it needs no labels.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.progress import track
from dla_toolkit.compiler.execute.plan import Key, PlanRunner
from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.numerics.int8_model import MAX_CODE, needs_scale
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.quantize.calibration.observers import BIN_CENTRES, bins_of, channel_rows
from dla_toolkit.compiler.quantize.objective.gradients import load_backward
from dla_toolkit.compiler.quantize.objective.loss import Objective
from dla_toolkit.types import Array, Feeds

_SAMPLES_FOR_EVEN_WEIGHTS = 8
_LEAST_PEAK = 1e-12
_CLIPPED_SHARE = 0.25  # Of a channel's peak in one sample. Lower values are many, and no good range clips them.


@dataclass
class Sensitivity:
    """How much one DLA part's rounding errors matter, by tensor name. The losses are means over the samples."""

    noise: dict[str, Array] = field(default_factory=dict)
    """For each channel, the loss from noise of unit power. Zeros do not count: they are stored exactly."""
    clipping: dict[str, Array] = field(default_factory=dict)
    """For each channel, the loss from clipping it at each of BIN_CENTRES. The errors at one object add up."""
    places: dict[str, list[Array]] = field(default_factory=dict)
    """By a convolution's name, for each sample, how much each position of its result matters."""


def sensitivities(plan: Plan, objective: Objective, samples: Sequence[Feeds]) -> list[Sensitivity]:
    """Each DLA part's sensitivity. Where only a few cells are read, each sample tells little, so all are used."""
    return _measured([node for node in plan.nodes if node in objective.differentiated], plan, objective, samples)


def importance_of(
    layers: Collection[ir.Node], plan: Plan, objective: Objective, samples: Sequence[Feeds]
) -> dict[str, list[Array]]:
    """The `places` of a few late layers, for which the gradients need not go further back."""
    nodes, reached = [], set[str]()
    for node in plan.nodes:
        if node in layers or not reached.isdisjoint(map(query.name_of, query.activations(node))):
            reached.update(map(query.name_of, node.outputs))
            nodes.append(node)
    found = _measured([node for node in nodes if node in objective.differentiated], plan, objective, samples)
    return {name: maps for each in found for name, maps in each.places.items()}


def _measured(
    nodes: Sequence[ir.Node], plan: Plan, objective: Objective, samples: Sequence[Feeds]
) -> list[Sensitivity]:
    values = (value for node in nodes for value in (*query.activations(node), *node.outputs))
    runner = PlanRunner(plan, [*objective.names, *map(query.name_of, values)])  # Not all have a gradient behind them.
    backward = _BackwardPass(plan, nodes)
    random = np.random.default_rng(0)
    if not objective.is_sparse:
        samples = [samples[index] for index in random.permutation(len(samples))[:_SAMPLES_FOR_EVEN_WEIGHTS]]
    for feeds in track(samples, "Weighing tensors"):
        tensors = runner.run(feeds)
        weights = objective.weights(runner.by_name(tensors))
        probes = {name: w * (2 * random.integers(2, size=w.shape, dtype=np.int8) - 1) for name, w in weights.items()}
        backward.add(tensors, probes, is_sparse=objective.is_sparse)
    for found in backward.found:
        for totals in (found.noise, found.clipping):
            totals.update({name: total / len(samples) for name, total in totals.items()})
    return backward.found


class _BackwardPass:
    """Carries probes back through every part, and adds up what they show."""

    def __init__(self, plan: Plan, nodes: Sequence[ir.Node]) -> None:
        self._plan, self._backwards = plan, {node: load_backward(node) for node in nodes}
        self._stored = {value for part in plan.dla_graphs for value in needs_scale(part.model.graph)}
        self.found = [Sensitivity() for _ in plan.dla_graphs]

    def add(self, tensors: Mapping[Key, Array], probes: Mapping[str, Array], *, is_sparse: bool) -> None:
        """Carries one sample's probes back. A gradient is keyed by value inside a DLA part, and elsewhere by name."""
        gradients: dict[Key, Array] = dict(probes.items())
        found = reversed(self.found)
        for part in reversed(self._plan.parts):
            if isinstance(part, DlaGraph):
                self._through_dla(part, tensors, gradients, next(found), is_sparse)
            else:
                self._through_host(part.model.graph, tensors, gradients)

    def _through_host(self, graph: ir.Graph, tensors: Mapping[Key, Array], gradients: dict[Key, Array]) -> None:
        for node in (node for node in reversed(graph) if node in self._backwards):
            values = (*query.activations(node), *node.outputs)
            forward = {value: tensors[value if value in tensors else query.name_of(value)] for value in values}
            arriving = [_taken(gradients, query.name_of(value), forward[value]) for value in node.outputs]
            for value, share in self._shares(node, arriving, forward):
                _accumulate(gradients, query.name_of(value), np.nan_to_num(share, posinf=0, neginf=0))

    def _through_dla(
        self,
        part: DlaGraph,
        tensors: Mapping[Key, Array],
        gradients: dict[Key, Array],
        found: Sensitivity,
        is_sparse: bool,
    ) -> None:
        graph, forward = part.model.graph, {key: x for key, x in tensors.items() if isinstance(key, ir.Value)}

        def finish(value: ir.Value) -> Array:
            gradient = _taken(gradients, value, forward[value])
            if value in self._stored:
                _record(found, query.name_of(value), channel_rows(forward[value]), channel_rows(gradient), is_sparse)
            return gradient

        for binding, value in zip(part.outputs, graph.outputs, strict=True):
            if binding.name in gradients:
                gradients[value] = binding.to_nchw(gradients.pop(binding.name))
        for node in (node for node in reversed(graph) if node in self._backwards):
            arriving = list(map(finish, node.outputs))
            if is_sparse and node.op_type == "Conv":
                rows = channel_rows(arriving[0])
                found.places.setdefault(query.name_of(node), []).append(np.einsum("cp,cp->p", rows, rows))
            for value, share in self._shares(node, arriving, forward):
                _accumulate(gradients, value, share)
        for binding, value in zip(part.inputs, graph.inputs, strict=True):
            _accumulate(gradients, binding.name, binding.from_nchw(finish(value)))

    def _shares(
        self, node: ir.Node, arriving: list[Array], forward: Mapping[ir.Value, Array]
    ) -> list[tuple[ir.Value, Array]]:
        gradient = np.concatenate(arriving, query.axis_of(node)) if node.op_type == "Split" else arriving[0]
        with np.errstate(all="ignore"):
            shares = self._backwards[node](np.asarray(gradient, np.float32, order="C"), forward)
        return list(zip(query.activations(node), shares, strict=True))


def _taken(gradients: dict[Key, Array], key: Key, like: Array) -> Array:
    return gradients.pop(key) if key in gradients else np.zeros(like.shape, np.float32)


def _accumulate(gradients: dict[Key, Array], key: Key, share: Array) -> None:
    gradients[key] = gradients[key] + share if key in gradients else share


def _record(found: Sensitivity, name: str, rows: Array, gradient: Array, is_sparse: bool) -> None:
    inwards = np.sign(rows)
    inwards *= gradient
    power = np.einsum("cp,cp->c", inwards, inwards).astype(np.float64)
    found.noise[name] = found.noise.get(name, 0) + power
    if is_sparse:
        _record_coherent(found, name, rows, inwards, power)


def _record_coherent(found: Sensitivity, name: str, rows: Array, inwards: Array, power: Array) -> None:
    """Records the errors that add up: an object's values are clipped together, and a smooth map's are rounded alike.

    `inwards` is the gradient by each value's magnitude.
    """
    magnitudes, peaks = np.abs(rows), rows.max(axis=1, keepdims=True)
    large = np.flatnonzero(magnitudes > _CLIPPED_SHARE * peaks)
    bins = large // rows.shape[1] * len(BIN_CENTRES) + bins_of(rows.take(large))
    sums = np.bincount(bins, inwards.take(large), len(rows) * len(BIN_CENTRES)).reshape(len(rows), -1)
    beyond = np.cumsum(sums[:, :0:-1], axis=1, dtype=np.float32)
    clipped = np.cumsum(beyond * np.diff(BIN_CENTRES)[::-1], axis=1)[:, ::-1]
    found.clipping[name] = found.clipping.get(name, 0) + np.pad(clipped**2, [(0, 0), (0, 1)])
    if (peak := float(peaks.max())) > _LEAST_PEAK:
        magnitudes *= np.float32(MAX_CODE / peak)
        magnitudes -= np.rint(magnitudes)
        # One probe says little, so what it shows is averaged with white noise.
        found.noise[name] += (12 * np.einsum("cp,cp->c", magnitudes, inwards).astype(np.float64) ** 2 - power) / 2
