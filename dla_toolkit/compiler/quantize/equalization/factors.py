"""Cross-layer equalization (CLE): which channels can be stored multiplied by a factor, and how layers absorb that.

Where y = Wx + b, and x and y are stored as gx and hy, the layer becomes (hW/g)x + hb. It follows Nagel et al., 2019,
"Data-Free Quantization Through Weight Equalization and Bias Correction", which equalizes two layers' weights.
DLA's weights have a scale for each channel already, so ours equalizes activations, from data, and along residual paths.
"""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.ops import CONVOLUTIONS, KEEPS_FACTOR, SHARES_FACTOR
from dla_toolkit.compiler.numerics.int8_model import fused_activation, int8_policy, neighbours, tensors
from dla_toolkit.compiler.plan import DlaGraph
from dla_toolkit.compiler.quantize.bounds import gate_of
from dla_toolkit.types import Array

STEPS_PER_OCTAVE = 8
"""Ranges and factors are whole powers of the eighth root of two. Their exponents are called levels."""
RESCALED = "/rescaled"
"""Ends the name of a tensor that is stored multiplied by factors, so that no scale for it is taken for the original."""
FIXED = 0
"""The class of the channels that must keep their true values."""
ChannelPairs = tuple[Array, Array]
"""Pairs of channels that belong to one class."""


def channel_classes(
    part: DlaGraph, links_of: Callable[[ir.Node, Mapping[ir.Value, Array], bool], Iterator[ChannelPairs]] | None = None
) -> dict[ir.Value, Array]:
    """A number for each channel of each tensor, the same for those that are linked: by default, by a shared factor."""
    graph = part.model.graph
    slots, count = {}, 1
    for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
        slots[value] = np.arange(count, count + query.dims(value)[1])
        count += query.dims(value)[1]
    links = [fixed(slots[value]) for value in (*graph.inputs, *graph.outputs)]
    for node in graph:
        links += (links_of or _links)(node, slots, int8_policy(part).is_int8(node))
    first, second = (np.concatenate(side) for side in zip(*links, strict=True))
    classes = np.arange(count)
    while np.any(classes[first] != classes[second]):
        least = np.minimum(classes[first], classes[second])
        np.minimum.at(classes, np.concatenate([first, second]), np.tile(least, 2))
        classes = classes[classes]
    return {value: classes[slots[value]] for value in tensors(graph)}


def class_count(classes: Mapping[ir.Value, Array]) -> int:
    """The length of an array that these classes index."""
    return int(max(numbers.max() for numbers in classes.values())) + 1


def fixed(channels: Array) -> ChannelPairs:
    return channels, np.full_like(channels, FIXED)


def _links(node: ir.Node, slots: Mapping[ir.Value, Array], in_int8: bool) -> Iterator[ChannelPairs]:
    if absorbs_factors(node):
        return
    data, result = query.activations(node), slots[node.outputs[0]]
    whole = len(data) == len(node.inputs)
    gate = gate_of(node)
    carried = []
    # A factor above 1 lowers a Clip's bound, but only to where INT8 saturates anyway.
    if node.op_type in KEEPS_FACTOR or (node.op_type == "Clip" and in_int8 and fused_activation(data[0])):
        carried = data[:1]
    elif (node.op_type in SHARES_FACTOR and whole) or gate:
        carried = [value for value in data if value is not gate]
    if carried and all(len(slots[value]) == len(result) for value in carried):
        yield from ((slots[value], result) for value in carried)
        yield from (fixed(slots[value]) for value in data if value not in carried)
    elif node.op_type == "Concat" and whole and query.axis_of(node) == 1:
        yield np.concatenate([slots[value] for value in data]), result
    elif node.op_type == "Split" and query.axis_of(node) == 1:
        yield slots[data[0]], np.concatenate([slots[value] for value in node.outputs])
    elif node.op_type == "Slice":
        yield slots[query.operand(node)][query.slice_index(node)[1]], result
    else:
        yield from (fixed(slots[value]) for value in (*data, *node.outputs))


def absorbs_factors(node: ir.Node) -> bool:
    """Whether the layer's constants can make up for any factors on its input and output."""
    if node.op_type not in (*CONVOLUTIONS, "BatchNormalization"):
        return False
    grouped_transpose = node.op_type == "ConvTranspose" and query.attribute(node, "group") > 1
    return not grouped_transpose and query.has_constant_parameters(node)


def bias_of(convolution: ir.Node) -> Array:
    """The convolution's bias, or zeros if it has none."""
    bias = query.constant(query.optional_input(convolution, 2))
    return np.zeros(query.dims(convolution.outputs[0])[1], np.float32) if bias is None else bias


def rescale(editor: Editor, factors: Mapping[ir.Value, Array]) -> None:
    """Multiplies tensors by these factors, through the constants of the layers around them.

    `factors` has one for each channel, or one for all. The caller has made them consistent for the other layers.
    """
    for node in editor.graph:
        ends = query.operand(node), node.outputs[0]
        if not absorbs_factors(node) or not any(value in factors for value in ends):
            continue
        before, after = (np.broadcast_to(factors.get(value, 1.0), query.dims(value)[1]) for value in ends)
        if node.op_type == "BatchNormalization":
            scale, offset = query.scale_and_shift(node)
            constants = scale * after / before, offset * after, np.zeros_like(scale), np.ones_like(scale)
            node.attributes["epsilon"] = ir.AttrFloat32("epsilon", 0.0)
            for index, numbers in enumerate(constants, 1):
                editor.set_input(node, index, numbers)
            continue
        editor.set_input(node, 1, _rescaled_weights(node, before, after))
        if (bias := query.constant(query.optional_input(node, 2))) is not None:
            editor.set_input(node, 2, bias * after)


def _rescaled_weights(convolution: ir.Node, before: Array, after: Array) -> Array:
    weights = np.asarray(query.constant(convolution.inputs[1]))
    groups = query.attribute(convolution, "group")
    factors = (after.reshape(groups, -1, 1) / before.reshape(groups, 1, -1)).reshape(len(after), -1)
    factors = factors.T if convolution.op_type == "ConvTranspose" else factors
    return np.asarray(weights * factors.astype(np.float32).reshape(*factors.shape, *[1] * (weights.ndim - 2)))


def can_be_shifted(value: ir.Value) -> bool:
    """Whether biases can make up for an offset: the value lies between convolutions, and no padding is added to it."""
    layers = [query.made_by(value, "Conv"), *value.consumers()]
    if value.is_graph_output() or not all(node and node.op_type == "Conv" and absorbs_factors(node) for node in layers):
        return False
    return not any(any(query.window(reader).pads) for reader in value.consumers())


def shift(editor: Editor, value: ir.Value, offset: float) -> None:
    """Stores the value with `offset` added."""
    for node in neighbours(value):
        weights = np.asarray(query.constant(node.inputs[1]))
        response = np.ones(len(weights)) if node is value.producer() else -weights.sum(axis=(1, 2, 3), dtype=np.float64)
        editor.set_input(node, 2, bias_of(node) + offset * response)


def scale_layer(editor: Editor, value: ir.Value) -> ir.Node:
    """A layer that changes nothing until it is given factors to absorb."""
    ones, zeros = np.ones(query.dims(value)[1], np.float32), np.zeros(query.dims(value)[1], np.float32)
    return editor.add_node("BatchNormalization", [value, ones, zeros, zeros, ones], {"epsilon": 0.0})


def from_levels(levels: Array | int) -> Array:
    return np.exp2(np.asarray(levels, np.float64) / STEPS_PER_OCTAVE)
