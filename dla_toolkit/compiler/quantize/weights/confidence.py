"""Removes the shift in confidence. Noise in the layers before a head lowers the logits of just the cells that fire.

On those cells the INT8 logits are regressed on the float ones, and the last convolution's scales and biases undo the
line that is found. Its codes stay as they are. The samples that the weights were fitted on show only half of the shift,
so the line is fitted on their mirror images, which are as good as unseen.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.ir.query import dims, made_by, name_of, sole_consumer
from dla_toolkit.compiler.numerics.qdq_insert import Weights
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.compiler.quantize.calibration.observers import channel_rows
from dla_toolkit.compiler.quantize.calibration.sensitivity import importance_of
from dla_toolkit.compiler.quantize.objective.loss import Objective
from dla_toolkit.compiler.quantize.weights.sequential import Rounded
from dla_toolkit.data.resizing import ImageShape
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import Interface
from dla_toolkit.tasks.cells import sigmoid
from dla_toolkit.types import Array, Feeds

_FIRING = (-3.0, 6.0)  # Logits. Higher ones may saturate.
_MOST_USUAL_LOGIT = -1.5  # Of a score. A box's logits lie about 0.
_FEWEST_CELLS = 32
_CELLS_FOR_HALF_TRUST = 64
_MOST_GAIN = 1.25


class Line(NamedTuple):
    """The correction of a head: in each channel, the true logit is `gains * logit + offsets`."""

    gains: Array
    offsets: Array

    def applied_to(self, layer: Rounded, stored_gains: Array | float) -> Rounded:
        """The layer with the correction folded in. The host multiplies its result by `stored_gains`."""
        scales = np.asarray(layer.weights.scales * self.gains.reshape(-1, 1, 1, 1), np.float32)
        bias = self.gains * (0 if layer.bias is None else layer.bias) + self.offsets / stored_gains
        return Rounded(Weights(layer.weights.codes, scales), np.asarray(bias, np.float32))


class _Cells(NamedTuple):
    """The logits of one sample that fire, and how much each matters."""

    channels: Array
    places: Array
    logits: Array
    weights: Array


class FiringCells:
    """Where the float plan's scores fire, by the name of the convolution's result that holds their logits.

    `host_logits` tells which channels of the DLA's outputs the host's Sigmoids read.
    """

    def __init__(
        self, plan: Plan, objective: Objective, host_logits: Mapping[str, Array], fitted: Sequence[Feeds]
    ) -> None:
        self._samples = samples = _mirrored(fitted, plan.interface)
        self._bindings = {binding.name: binding for part in plan.dla_graphs for binding in part.outputs}
        heads = list(_heads(plan, host_logits))
        self.layers = {name_of(value): name_of(node) for node, value, _ in heads}
        importance = importance_of([node for node, _, _ in heads], plan, objective, samples) if heads else {}
        self._cells: dict[str, list[_Cells]] = {name: [] for name in self.layers}
        means = {name: np.zeros(1) for name in self.layers}
        for index, logits in enumerate(self._logits(plan)):
            for node, value, is_logit in heads:
                rows = logits[name := name_of(value)]
                channels, places = at = np.nonzero(is_logit[:, None] & (rows > _FIRING[0]) & (rows < _FIRING[1]))
                weights = importance[name_of(node)][index][places] * sigmoid(rows[at])
                self._cells[name].append(_Cells(channels, places, rows[at], weights))
                means[name] = means[name] + rows.mean(axis=1) / len(samples)
        self._is_score = {name_of(v): is_logit & (means[name_of(v)] < _MOST_USUAL_LOGIT) for _, v, is_logit in heads}

    def lines(self, quantized: Plan) -> dict[str, Line]:
        """What corrects each head of this plan that has enough cells to tell."""
        got: dict[str, list[Array]] = {name: [] for name in self.layers}
        for index, logits in enumerate(self._logits(quantized)):
            for name, cells in self._cells.items():
                got[name].append(logits[name][cells[index].channels, cells[index].places])
        found = {
            name: _fit(
                _Cells(*map(np.concatenate, zip(*cells, strict=True))), np.concatenate(got[name]), self._is_score[name]
            )
            for name, cells in self._cells.items()
        }
        return {name: line for name, line in found.items() if line}

    def _logits(self, plan: Plan) -> Iterator[dict[str, Array]]:
        for tensors in map(PlanRunner(plan, self.layers), self._samples) if self.layers else ():
            maps = {
                n: self._bindings[n].to_nchw(tensors[n]) if n in self._bindings else tensors[n] for n in self.layers
            }
            yield {name: channel_rows(each) for name, each in maps.items()}


def _mirrored(samples: Sequence[Feeds], interface: Interface) -> list[Feeds]:
    """The samples with left and right swapped in each input that is a picture."""
    axes = {}
    for tensor in interface.inputs:
        with contextlib.suppress(InputError):
            axes[tensor.name] = -2 if ImageShape.of(tensor).channels_last else -1
    return [{name: np.flip(x, axes[name]) if name in axes else x for name, x in feeds.items()} for feeds in samples]


def _heads(plan: Plan, host_logits: Mapping[str, Array]) -> Iterator[tuple[ir.Node, ir.Value, Array]]:
    """The convolutions with channels that only Sigmoids read, and no convolution after those."""
    for node in plan.dla_nodes:
        value = node.outputs[0]
        if made_by(value, "Conv") and (reader := sole_consumer(value, "Sigmoid")) and _is_last(reader):
            yield node, value, np.ones(dims(value)[1], bool)
        elif name_of(value) in host_logits and host_logits[name_of(value)].any():
            yield node, value, host_logits[name_of(value)]


def _is_last(node: ir.Node) -> bool:
    return node.op_type != "Conv" and all(_is_last(reader) for value in node.outputs for reader in value.consumers())


def _fit(cells: _Cells, got: Array, is_score: Array) -> Line | None:
    """The line for one head, or None with too few cells.

    It has one slope. A channel's offset leaves the head's as far as that channel has cells of its own.
    """
    weights = np.where(is_score[cells.channels], cells.weights, 0).astype(np.float64)
    if not weights.any() or (count := weights.sum() ** 2 / (weights @ weights)) < _FEWEST_CELLS:
        return None
    weights *= count / weights.sum()
    (power, product), _ = np.cov(cells.logits, got, aweights=weights)
    gain = np.clip(power / product, 1 / _MOST_GAIN, _MOST_GAIN) if product > 0 else 1.0
    errors = cells.logits - gain * got
    offset = weights @ errors / count
    sums, counts = (np.bincount(cells.channels, each, len(is_score)) for each in (weights * (errors - offset), weights))
    return Line(np.where(is_score, gain, 1), np.where(is_score, offset + sums / (counts + _CELLS_FOR_HALF_TRUST), 0))
