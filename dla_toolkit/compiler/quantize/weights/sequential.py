"""Rounds the convolutions' weights in running order, each on the inputs that the INT8 layers before it really give.

Bias correction follows Nagel et al., 2019 (see equalization/factors.py), with means from data. Layer-wise
reconstruction aims at the float model's results, as in Nagel et al., 2020, "Up or Down? Adaptive Rounding for
Post-Training Quantization"; ours solves least squares before the activation, on the errors that it lets through, where
they descend a gradient after it. Positions are drawn by their importance to the task.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.progress import track
from dla_toolkit.compiler.execute.plan import Key, Step, map_samples, steps_of
from dla_toolkit.compiler.execute.session import LoadedStep, node_session
from dla_toolkit.compiler.ir.ops import CONVOLUTIONS
from dla_toolkit.compiler.ir.query import attribute, constant, dims, name_of, operand, optional_input, window
from dla_toolkit.compiler.numerics.int8_model import int8_policy, result_of
from dla_toolkit.compiler.numerics.qdq_insert import Weights, nearest_weights, output_axis, round_tensor
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.quantize.bounds import relevant_interval
from dla_toolkit.compiler.quantize.calibration.observers import channel_rows
from dla_toolkit.compiler.quantize.equalization.factors import bias_of
from dla_toolkit.compiler.quantize.weights import dead_channels
from dla_toolkit.compiler.quantize.weights.gptq import gptq_weights
from dla_toolkit.loadable.manifest import WeightMethod
from dla_toolkit.types import Array, Feeds

_POSITIONS_PER_INPUT = 16
_LEAST_POSITIONS, _MOST_POSITIONS = 8192, 16384
_MOST_PATCH_VALUES = 1 << 26
_EVEN_SHARE = 0.25  # Of the fit, spread over all positions whatever their importance.
_RARELY_PASSING = 0.01  # A channel that passes less than this share of its results keeps most of its bias.
_GATE_STEEPNESS = 7.0
_SPARSE_SHARE = 0.25
# On smaller maps, what is learnt from a few dozen pictures does not carry over. That is less so where
# the results are maps too, since each place then has something of its own to show.
_LEAST_MAP_TO_FIT, _LEAST_MAP_TO_FIT_FOR_MAPS = 28 * 28, 7 * 7


class FitData(NamedTuple):
    """The samples that weights are fitted on, and what the task reads of them."""

    samples: Sequence[Feeds] = ()
    reads_maps: bool = False
    importance: Mapping[str, Sequence[Array]] = {}
    """By a layer's name, a map of its result's positions for each sample."""


class Rounded(NamedTuple):
    """A convolution's INT8 weights, and the bias that goes with them."""

    weights: Weights
    bias: Array | None

    def bounded(self, node: ir.Node, scales: Mapping[ir.Value, float]) -> "Rounded":
        """The layer with scales and a bias that DLA's fixed point can hold. This must follow any change of bias."""
        axis, input_scale = output_axis(node), scales[operand(node)]
        weights = dead_channels.with_bounded_scales(self.weights, axis, self.bias, input_scale)
        if self.bias is None:
            return Rounded(weights, None)
        if output_scale := scales.get(node.outputs[0]) or scales.get(result_of(node)):
            weights = dead_channels.with_whole_multipliers(weights, axis, self.bias, input_scale, output_scale)
        return Rounded(weights, dead_channels.nearest_stored_bias(self.bias, weights, input_scale))

    def moved(self, offsets: Array | None) -> "Rounded":
        """The layer with these offsets added to its bias."""
        return self if offsets is None else Rounded(self.weights, offsets + (0 if self.bias is None else self.bias))

    def constants(self) -> dict[int, Array]:
        return {1: self.weights.real} if self.bias is None else {1: self.weights.real, 2: self.bias}


def int8_convolutions(part: DlaGraph) -> list[ir.Node]:
    return [
        node
        for node in part.model.graph
        if node.op_type in CONVOLUTIONS and int8_policy(part).is_int8(node) and constant(node.inputs[1]) is not None
    ]


def is_reconstructible(node: ir.Node, reads_maps: bool) -> bool:
    """Whether the layer can be fitted to the float model's results.

    On a small map only the bias is fitted, and only if no activation follows: one would ignore most places.
    """
    if node.op_type != "Conv" or np.mean(np.asarray(constant(node.inputs[1])) == 0) >= _SPARSE_SHARE:
        return False
    is_linear = bool(np.isinf(relevant_interval(node.outputs[0])).all())
    return _is_large(node, reads_maps) or (is_linear and _map_size(node) > 1)


def _is_large(node: ir.Node, reads_maps: bool) -> bool:
    return _map_size(node) >= (_LEAST_MAP_TO_FIT_FOR_MAPS if reads_maps else _LEAST_MAP_TO_FIT)


def _map_size(node: ir.Node) -> int:
    return math.prod(dims(node.outputs[0])[2:])


def round_to_nearest(node: ir.Node) -> Rounded:
    weights = nearest_weights(np.asarray(constant(node.inputs[1])), output_axis(node))
    return Rounded(weights, constant(optional_input(node, 2)))


def round_all(
    plan: Plan,
    scales: Mapping[ir.Value, float],
    method: WeightMethod,
    data: FitData,
    dithers: Mapping[ir.Node, Array],
) -> dict[ir.Node, Rounded]:
    """Rounds every INT8 convolution. Unlike a PlanRunner it takes all samples through one step before the next."""
    wanted = {node for part in plan.dla_graphs for node in int8_convolutions(part)}
    if method == "nearest":
        return {node: round_to_nearest(node).moved(dithers.get(node)).bounded(node, scales) for node in wanted}
    fitted = {node for node in wanted if method == "reconstruction" and is_reconstructible(node, data.reads_maps)}
    steps = steps_of(plan, by_layer=True)
    last_reader = {key: step for step in steps for key in (*step.outputs, *step.inputs)}
    exact: dict[Key, list[Array]] = {name: [feeds[name] for feeds in data.samples] for name in data.samples[0]}
    actual = dict(exact)
    rounded: dict[ir.Node, Rounded] = {}
    for step in track(steps, "Rounding weights"):
        load = functools.cache(step.load)
        if fitted <= rounded.keys():
            exact.clear()
        else:
            _advance(step, load(), exact, {})
            _forget(step, last_reader, exact)
        if step.node and step.node in wanted:
            source = operand(step.node)
            targets = exact[step.outputs[0]] if step.node in fitted else None
            layer = round_layer(step.node, actual[source], targets, scales[source], data)
            rounded[step.node] = layer.moved(dithers.get(step.node)).bounded(step.node, scales)
        if len(rounded) == len(wanted):
            break
        run = node_session(step.node, rounded[step.node].constants()) if step.node and step.node in rounded else load()
        _advance(step, run, actual, dict(scales.items()))
        _forget(step, last_reader, actual)
    return rounded


def _advance(step: Step, run: LoadedStep, tensors: dict[Key, list[Array]], scales: Mapping[Key, float]) -> None:
    def one(inputs: Sequence[Array]) -> list[Array]:
        pairs = zip(step.outputs, run(inputs), strict=True)
        return [round_tensor(result, scales[key]) if key in scales else result for key, result in pairs]

    results = map_samples(one, zip(*(tensors[key] for key in step.inputs), strict=True))
    tensors.update((key, [result[index] for result in results]) for index, key in enumerate(step.outputs))


def _forget(step: Step, last_reader: Mapping[Key, Step], tensors: dict[Key, list[Array]]) -> None:
    for key in step.inputs:
        if last_reader[key] is step:
            del tensors[key]


def round_layer(
    node: ir.Node,
    inputs: Sequence[Array],
    targets: Sequence[Array] | None,
    input_scale: float,
    data: FitData,
) -> Rounded:
    """The weights and bias with which `inputs` give results nearest to `targets`, or else to the float layer's."""
    weights, nearest, bias = np.asarray(constant(node.inputs[1])), round_to_nearest(node), bias_of(node)
    rows = zip(nearest.weights.codes, np.broadcast_to(nearest.weights.scales, weights.shape), weights, strict=True)
    if all(np.allclose(codes * scales, row, rtol=1e-6, atol=0) for codes, scales, row in rows):
        return nearest  # Layers that only move or average values stay exact, and so do weights from QAT.
    if node.op_type != "Conv" or weights.ndim != 4:
        run = node_session(node, {1: weights - nearest.weights.real, 2: np.zeros_like(bias)})
        return Rounded(nearest.weights, bias + channel_rows(run([np.mean(inputs, axis=0)])[0]).mean(axis=1))
    groups = attribute(node, "group")
    matrix = weights.reshape(groups, len(weights) // groups, -1)
    places, shares = _random_places(node, len(inputs), data)
    patches = _patches(node, inputs, places).reshape(groups, matrix.shape[2], -1)
    residual = np.zeros((*matrix.shape[:2], patches.shape[2]), np.float32)
    mean_patch, effective = (patches @ shares)[..., None], 1 / float(shares @ shares)
    roots, offset = np.sqrt(shares * np.float32(effective)), np.zeros((*matrix.shape[:2], 1), np.float32)
    if targets:
        wanted = np.hstack([channel_rows(target)[:, at] for target, at in zip(targets, places, strict=True)])
        errors = wanted - bias[:, None] - (matrix @ patches).reshape(wanted.shape)
        passing = _passing(node, np.maximum(wanted, wanted - errors)).reshape(residual.shape)
        errors, seen = errors.reshape(residual.shape), (passing @ shares)[..., None] + _RARELY_PASSING
        offset = ((errors * passing) @ shares)[..., None] / seen
        if _is_large(node, data.reads_maps):
            residual = (errors - offset) * passing * roots
    patches -= mean_patch
    result = gptq_weights(weights, patches * roots, residual, input_scale, effective, is_fit=bool(targets))
    change = result.real.reshape(matrix.shape)
    change -= matrix
    if targets:
        offset -= (((change @ patches) * passing) @ shares)[..., None] / seen
    return Rounded(result, bias + (offset - change @ mean_patch).ravel())


def _passing(node: ir.Node, results: Array) -> Array:
    """The share of an error in each of the layer's results that its activation lets through."""
    lows = relevant_interval(node.outputs[0])[0]
    if not np.isfinite(lows).all() or any(reader.op_type == "Add" for reader in node.outputs[0].consumers()):
        return np.ones_like(results)
    if not lows.any():
        return np.asarray(results > 0, np.float32)
    return np.asarray(0.5 + 0.5 * np.tanh(results * (_GATE_STEEPNESS / np.maximum(-lows, 1e-12))), np.float32)


def _random_places(node: ir.Node, samples: int, data: FitData) -> tuple[list[Array], Array]:
    """Some positions of the output in each sample, drawn by importance, and each one's share in the fit."""
    batch, _, height, width = dims(node.outputs[0])
    inputs, available = math.prod(dims(node.inputs[1])[1:]), batch * height * width
    wanted = np.clip(_POSITIONS_PER_INPUT * inputs, _LEAST_POSITIONS, _MOST_POSITIONS)
    wanted = min(wanted, _MOST_PATCH_VALUES // (inputs * attribute(node, "group")))
    shares = np.full((samples, available), 1 / (samples * available))
    importance = data.importance.get(name_of(node))
    if importance and (maps := np.array(importance[:samples], np.float64)).any():
        shares = _EVEN_SHARE * shares + (1 - _EVEN_SHARE) * maps / maps.sum()
    chances = np.minimum(shares * wanted, 1)
    is_drawn = np.random.default_rng(0).random(shares.shape) < chances
    drawn = (shares / chances)[is_drawn]
    return list(map(np.flatnonzero, is_drawn)), np.asarray(drawn / drawn.sum(), np.float32)


def _patches(node: ir.Node, inputs: Sequence[Array], places: Sequence[Array]) -> Array:
    """What the kernel sees at each place: channels x taps x places."""
    geometry = window(node)
    batch, _, height, width = dims(node.outputs[0])
    patches = np.empty((inputs[0].shape[1], math.prod(geometry.kernel), sum(map(len, places))), np.float32)
    padding = (0, 0), (0, 0), geometry.pads[0::2], geometry.pads[1::2]
    down, across = np.indices(geometry.kernel).reshape(2, -1, 1) * np.reshape(geometry.dilations, (2, 1, 1))
    for x, at, end in zip(inputs, places, np.cumsum(list(map(len, places))), strict=True):
        item, row, column = np.unravel_index(at, (batch, height, width))
        x = np.pad(x, padding) if any(geometry.pads) else x
        taps = item, row * geometry.strides[0] + down, column * geometry.strides[1] + across
        flat = np.ravel_multi_index(taps, (batch, *x.shape[2:]))
        patches[..., end - len(at) : end] = channel_rows(x).take(flat, axis=1)
    return patches
