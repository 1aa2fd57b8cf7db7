"""Channel splitting: stores a sensitive channel several times over, and lets its readers average the copies.

Each copy's bias is moved by another fraction of a step, so that the copies round differently and their mean has finer
steps than any of them. The DLA stores channels in atoms of 32, so a narrow tensor has room for copies at no cost.
Zhao et al., 2019, "Improving Neural Network Quantization without Retraining using Outlier Channel Splitting", copy
channels to halve their values. Equalization has dealt with the large values here, so ours copies them for precision.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.ops import ALWAYS_FP16, DLA_ARITHMETIC, KEEPS_FACTOR
from dla_toolkit.compiler.numerics.int8_model import int8_policy, result_of
from dla_toolkit.compiler.plan import DlaGraph
from dla_toolkit.compiler.quantize.bounds import diagonal_of
from dla_toolkit.compiler.quantize.equalization.factors import (
    FIXED,
    ChannelPairs,
    absorbs_factors,
    channel_classes,
    class_count,
    fixed,
)
from dla_toolkit.compiler.quantize.equalization.restructure import diagonal_weights
from dla_toolkit.compiler.timing.layers import channels_in_an_atom
from dla_toolkit.types import Array

Copies = Mapping[str, bytes]
"""By a convolution's name, how often each of its output channels is stored."""

_BY_CHANNEL = (*KEEPS_FACTOR, *DLA_ARITHMETIC, "Clip", "Sigmoid", "Tanh", "BatchNormalization")
_MOST_COPIES = 8
# Copies that round at random divide the noise by their number, and evenly spread ones by nearly its square.
_SHARES_AT_RANDOM = 1 / np.maximum(np.arange(_MOST_COPIES + 1), 1)
_SHARES_IF_SPREAD = _SHARES_AT_RANDOM**1.75


def _is_dense(node: ir.Node) -> bool:
    return node.op_type == "Conv" and absorbs_factors(node) and query.attribute(node, "group") == 1


def _is_depthwise(node: ir.Node) -> bool:
    return node.op_type == "Conv" and absorbs_factors(node) and query.dims(node.inputs[1])[1] == 1


def _links(node: ir.Node, slots: Mapping[ir.Value, Array], in_int8: bool) -> Iterator[ChannelPairs]:
    """The channels that must have the same copies. Any layer but a dense convolution can at most pass copies on."""
    data, result = query.activations(node), slots[node.outputs[0]]
    if in_int8 and _is_dense(node):
        return
    is_by_channel = node.op_type in _BY_CHANNEL or _is_depthwise(node) or diagonal_of(node) is not None
    is_cheap = in_int8 or node.op_type in ALWAYS_FP16
    if is_cheap and is_by_channel and all(len(slots[value]) == len(result) for value in data):
        yield from ((slots[value], result) for value in data)
    elif in_int8 and node.op_type == "Concat" and len(data) == len(node.inputs) and query.axis_of(node) == 1:
        yield np.concatenate([slots[value] for value in data]), result
    else:
        yield from (fixed(slots[value]) for value in (*data, *node.outputs))


class Splits:
    """The copies of every channel of a part. They reach from the convolutions that make them to the next dense ones."""

    def __init__(self, part: DlaGraph, copies: Copies) -> None:
        self._part, self._classes = part, channel_classes(part, _links)
        self._layers = {query.name_of(node): node.outputs[0] for node in part.model.graph if _is_dense(node)}
        self._counts = np.ones(class_count(self._classes), np.uint8)
        for name, counts in copies.items():
            np.maximum.at(self._counts, self._classes[self._layers[name]], np.frombuffer(counts, np.uint8))
        self._counts[FIXED] = 1

    @staticmethod
    def suit(part: DlaGraph, copies: Copies) -> bool:
        """Whether a build can have chosen these copies for the part."""
        channels = {query.name_of(n): query.dims(n.outputs[0])[1] for n in part.model.graph if _is_dense(n)}
        return all(
            len(counts) == channels.get(name) and min(counts) >= 1 and max(counts) <= _MOST_COPIES
            for name, counts in copies.items()
        )

    def is_split(self, layer: str) -> bool:
        """Whether the convolution makes any copies. It cannot once an FP16 layer is among those that they reach."""
        return bool(self._counts[self._classes[self._layers[layer]]].max() > 1)

    def noise(self, unsplit: Mapping[str, Array]) -> dict[str, float]:
        """Each tensor's noise with these copies, from that of each channel without any."""
        return self._noise(unsplit, self._classes, self._counts)

    def _noise(self, unsplit: Mapping[str, Array], values: Iterable[ir.Value], counts: Array) -> dict[str, float]:
        return {
            name: float(unsplit[name] @ _noise_shares(value)[counts[self._classes[value]]])
            for value in values
            if (name := query.name_of(value)) in unsplit
        }

    def further(self, unsplit: Mapping[str, Array], least: float) -> Iterator[tuple[Copies, dict[str, float]]]:
        """More copies that fill whole atoms, with the noise that they remove from each tensor, if that is `least`."""
        now, atom = self.noise(unsplit), channels_in_an_atom("int8")
        by_count = np.zeros((len(self._counts), _MOST_COPIES + 1))
        for value in (value for value in self._classes if query.name_of(value) in now):
            np.add.at(by_count, self._classes[value], np.outer(unsplit[query.name_of(value)], _noise_shares(value)))
        by_count[FIXED] = 0
        for name, made in self._layers.items():
            own = self._classes[made]
            if by_count[own, self._counts[own]].sum() > least:
                is_own = np.isin(np.arange(len(self._counts)), own[own != FIXED])
                reached = [value for value, numbers in self._classes.items() if is_own[numbers].any()]
                gaps = {-int(self._counts[self._classes[value]].sum()) % atom for value in reached}
                for extra in sorted({*gaps, *(gap + atom for gap in gaps)} - {0}):
                    counts = self._counts.copy()
                    counts[own] = _with_more(counts[own], by_count[own], extra)
                    removed = {each: now[each] - left for each, left in self._noise(unsplit, reached, counts).items()}
                    if sum(removed.values()) > least:
                        yield {name: counts[own].tobytes()}, removed
            by_count[own] = 0  # Convolutions that are added together have the same copies.

    def apply(self, editor: Editor) -> dict[ir.Value, Array]:
        """Changes the part's own graph. Returns the count of each old channel, for the tensors that grew."""
        counts = {value: self._counts[numbers].astype(int) for value, numbers in self._classes.items()}
        counts = {value: each for value, each in counts.items() if each.max() > 1}
        for node in self._part.model.graph:
            before, after = counts.get(query.operand(node)), counts.get(node.outputs[0])
            if node.op_type == "Conv" and (before is not None or after is not None):
                _split_convolution(editor, node, before, after)
            elif after is not None:
                _split_constants(editor, node, after)
        for value, each in counts.items():
            batch, _, *image = query.dims(value)
            value.shape = ir.Shape([batch, int(each.sum()), *image])
        return counts


def _noise_shares(value: ir.Value) -> Array:
    """The share of the tensor's noise that is left, by the number of copies."""
    while passing := query.made_by(value, "Relu", "Clip", "Resize"):
        value = query.operand(passing)
    maker = query.made_by(value, "Conv")
    return _SHARES_IF_SPREAD if maker and not _is_gated(maker) else _SHARES_AT_RANDOM


def _is_gated(convolution: ir.Node) -> bool:
    return any(reader.op_type in ("Mul", "Sigmoid") for reader in convolution.outputs[0].consumers())


def _with_more(counts: Array, by_count: Array, extra: int) -> Array:
    """The counts with up to `extra` further copies, each given to the channel whose noise it lowers most."""
    gains = np.where(np.arange(_MOST_COPIES) >= counts[:, None], -np.diff(by_count), 0)
    best = np.argsort(-gains, axis=None)[: min(extra, np.count_nonzero(gains > 0))]
    return np.asarray(counts + np.bincount(best // _MOST_COPIES, minlength=len(counts)))


def _split_convolution(editor: Editor, node: ir.Node, before: Array | None, after: Array | None) -> None:
    weights, bias = np.asarray(query.constant(node.inputs[1])), query.constant(query.optional_input(node, 2))
    if _is_dense(node):
        if before is not None:
            weights = np.repeat(weights / before[:, None, None].astype(np.float32), before, 1)
        weights = weights if after is None else np.repeat(weights, after, 0)
    else:
        assert after is not None
        diagonal = None if _is_depthwise(node) else diagonal_of(node)
        weights = np.repeat(weights, after, 0) if diagonal is None else diagonal_weights(np.repeat(diagonal, after))
        node.attributes["group"] = ir.AttrInt64("group", len(weights) // weights.shape[1])
    editor.set_input(node, 1, weights)
    if bias is not None and after is not None:
        editor.set_input(node, 2, np.repeat(bias, after))


def _split_constants(editor: Editor, node: ir.Node, counts: Array) -> None:
    axis = -1 if node.op_type == "BatchNormalization" else -3
    for index, numbers in enumerate(map(query.constant, node.inputs)):
        if numbers is None:
            continue
        if node.op_type == "Resize" and index == 3 and len(numbers) == 4:
            editor.set_input(node, index, [int(numbers[0]), int(counts.sum()), *map(int, numbers[2:])])
        elif numbers.ndim >= -axis and numbers.shape[axis] == len(counts):
            editor.set_input(node, index, np.repeat(numbers, counts, axis))


def in_effect(part: DlaGraph, copies: Copies) -> dict[str, bytes]:
    """The copies without those that the part's FP16 layers cancel."""
    splits = Splits(part, copies) if copies else None
    return {name: counts for name, counts in copies.items() if splits and splits.is_split(name)}


def with_copies(part: DlaGraph, copies: Copies) -> DlaGraph:
    """A copy of the part with its channels split."""
    if copies:
        part = dataclasses.replace(part, model=part.model.clone())
        Splits(part, copies).apply(Editor(part.model))
    return part


def dithers(part: DlaGraph, counts: Mapping[ir.Value, Array], scales: Mapping[ir.Value, float]) -> dict[ir.Node, Array]:
    """What each convolution adds to its bias so that a channel's copies are spread evenly over one step.

    Before a gate they lie a whole step further apart, or its flat parts would bring them together again.
    """
    found = {}
    for node in filter(int8_policy(part).is_int8, part.model.graph):
        if node.op_type == "Conv" and node.outputs[0] in counts and result_of(node) in scales:
            whole = _is_gated(node)
            steps = [(np.arange(count) - (count - 1) / 2) * (whole + 1 / count) for count in counts[node.outputs[0]]]
            found[node] = np.asarray(np.concatenate(steps) * scales[result_of(node)], np.float32)
    return found
