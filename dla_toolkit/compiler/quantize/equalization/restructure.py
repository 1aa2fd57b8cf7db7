"""Restructuring: exact changes of layers that lift two of DLA's INT8 constraints, where those cause much error."""

import dataclasses
import math
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.query import attribute, dims, name_of, operand, window
from dla_toolkit.compiler.numerics.int8_model import MAX_CODE, fused_activation, int8_policy, silu_input
from dla_toolkit.compiler.plan import DlaGraph
from dla_toolkit.compiler.quantize.equalization.factors import scale_layer
from dla_toolkit.types import Array

_GROUP_SIZES = range(32, 0, -1)
_GATE_REACH = 6.0  # Beyond it, a Sigmoid rounds to its first code or its last.


def restructurable(part: DlaGraph) -> dict[str, list[str]]:
    """The layers that can be restructured, each with the tensors whose ranges would be less constrained."""
    layers = (node for node in part.model.graph if int8_policy(part).of(node) == "int8")
    return {name_of(node): list(map(name_of, values)) for node in layers if (values := _untied_tensors(node))}


def _untied_tensors(node: ir.Node) -> list[ir.Value]:
    result = node.outputs[0]
    if node.op_type == "AveragePool":
        counts_all = attribute(node, "count_include_pad") or not any(window(node).pads)
        return [result] if counts_all and not attribute(node, "ceil_mode") else []
    source = silu_input(result)
    product = result.consumers()[0].outputs[0] if source else None
    if not source or not product or fused_activation(product):
        return []
    return [] if source.is_graph_input() or source.is_graph_output() or product.is_graph_output() else [source, product]


def restructured(part: DlaGraph, layers: Collection[str], *, fp16_gates: bool = False) -> DlaGraph:
    """A copy in which the named average pools and Sigmoids are changed. Activations and layers keep their names."""
    if not layers:
        return part
    model, fp16_layers = part.model.clone(), list(part.fp16_layers)
    editor = Editor(model)
    for node in [node for node in model.graph if name_of(node) in layers and _untied_tensors(node)]:
        editor.place = node
        if node.op_type == "AveragePool":
            _pool_as_convolution(editor, node)
            continue
        (product,) = node.outputs[0].consumers()
        in_fp16 = fp16_gates or name_of(product) in part.fp16_layers
        added = _scale_before_sigmoid(editor, node, in_fp16=in_fp16)
        fp16_layers += map(name_of, (added, product) if in_fp16 else ())
    return dataclasses.replace(part, model=model, fp16_layers=tuple(dict.fromkeys(fp16_layers)))


def gate_scales(part: DlaGraph, layers: Collection[str]) -> dict[str, float]:
    """The scales of the tensors that the restructured `part` stores around its named Sigmoids, which need no data."""
    gates = [node for node in part.model.graph if name_of(node) in layers and node.op_type == "Sigmoid"]
    ranges = ((value, reach) for node in gates for value, reach in ((operand(node), _GATE_REACH), (node.outputs[0], 1)))
    return {name_of(value): reach / MAX_CODE for value, reach in ranges}


def _pool_as_convolution(editor: Editor, pool: ir.Node) -> None:
    """Replaces the pool with a convolution, whose far smaller averages need not have its input's range."""
    geometry, channels = window(pool), dims(pool.inputs[0])[1]
    weights = np.full((channels, 1, *geometry.kernel), 1 / math.prod(geometry.kernel), np.float32)
    convolution = editor.add_node("Conv", [operand(pool), weights], {"group": channels, **geometry.as_attributes()})
    pool.outputs[0].replace_all_uses_with(convolution.outputs[0], replace_graph_outputs=True)
    editor.graph.remove(pool, safe=True)
    editor.swap_names(convolution, pool)
    editor.swap_names(convolution.outputs[0], pool.outputs[0])


def diagonal_weights(factors: Array) -> Array:
    """The weights of a 1x1 convolution, in the largest groups that fit, that multiplies each channel by its factor."""
    size = next(size for size in _GROUP_SIZES if len(factors) % size == 0)
    return (np.tile(np.eye(size, dtype=np.float32), (len(factors) // size, 1)) * factors[:, None])[..., None, None]


def _scale_before_sigmoid(editor: Editor, sigmoid: ir.Node, *, in_fp16: bool) -> ir.Node:
    """Adds a layer that restores the true values for SiLU's Sigmoid, so that the channels can be equalized.

    That is no longer the SiLU that DLA is known to keep unrounded, so the Sigmoid is stored, as any gate is. In INT8
    the layer is a diagonal convolution, which takes the Sigmoid in, and in groups is faster than a depthwise one.
    """
    source, channels = operand(sigmoid), dims(sigmoid.inputs[0])[1]
    weights = diagonal_weights(np.ones(channels, np.float32))
    if in_fp16 or (size := weights.shape[1]) == 1:
        layer = scale_layer(editor, source)
    else:
        layer = editor.add_node("Conv", [source, weights], {"group": channels // size, "kernel_shape": (1, 1)})
    sigmoid.replace_input_with(0, layer.outputs[0])
    return layer
