"""Fake quantization to INT8: rounds tensors and weights as DLA does, and writes that into a model as Q/DQ nodes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.query import name_of
from dla_toolkit.compiler.numerics.int8_model import MAX_CODE
from dla_toolkit.types import Array

_EMPTY_CHANNEL_PEAK = 1e-20


class Weights(NamedTuple):
    """INT8 codes and a scale for each output channel, shaped to multiply them.

    Each channel that is not all zero has a code of 127 or -127 and none of -128. So TensorRT, which derives its own
    scales from the largest weights, arrives at the same codes.
    """

    codes: Array
    scales: Array

    @property
    def real(self) -> Array:
        return np.asarray(self.codes * self.scales, np.float32)


def output_axis(convolution: ir.Node) -> int:
    return int(convolution.op_type == "ConvTranspose")


def weight_scales(weights: Array, axis: int) -> Array:
    others = tuple(other for other in range(weights.ndim) if other != axis)
    peaks = np.maximum(
        weights.max(others, keepdims=True, initial=_EMPTY_CHANNEL_PEAK), -weights.min(others, keepdims=True)
    )
    return np.asarray(peaks, np.float32) / np.float32(MAX_CODE)


def nearest_weights(weights: Array, axis: int) -> Weights:
    scales = weight_scales(weights, axis)
    codes = weights / scales
    return Weights(np.rint(codes, out=codes).astype(np.int8), scales)


def round_tensor(values: Array, scale: float) -> Array:
    """What a Q/DQ pair gives: ties go to even, and values out of range saturate."""
    codes = np.asarray(values / np.float32(scale))  # Dividing an array of rank 0 gives a scalar.
    np.clip(np.rint(codes, out=codes), -MAX_CODE - 1, MAX_CODE, out=codes)
    codes *= np.float32(scale)
    return codes


def insert_qdq(model: ir.Model, scales: Mapping[str, float], weights: Mapping[str, Weights] | None = None) -> None:
    """Rounds each tensor that `scales` names, and gives each convolution that `weights` names its INT8 weights.

    Inputs and outputs keep their names, and `strip_qdq` gives the same scales back.
    """
    editor, graph = Editor(model), model.graph
    zero = editor.constant(np.zeros((), np.int8), "zero_point")
    for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
        if name_of(value) in scales:
            _round_value(editor, value, scales[name_of(value)], zero)
    for node in graph:
        if weights and name_of(node) in weights:
            editor.place = node
            codes, steps = weights[name_of(node)]
            zeros = np.zeros(steps.size, np.int8)
            editor.set_input(
                node, 1, editor.add("DequantizeLinear", codes, steps.ravel(), zeros, axis=output_axis(node))
            )
    if not zero.uses():
        del graph.initializers[name_of(zero)]
    graph.sort()


def _round_value(editor: Editor, value: ir.Value, scale: float, zero: ir.Value) -> None:
    def pair(value: ir.Value) -> ir.Value:
        step = editor.constant(scale, f"{name_of(value)}/scale")
        codes = editor.add("QuantizeLinear", value, step, zero)
        rounded = editor.add("DequantizeLinear", codes, step, zero)
        editor.rename(codes, f"{name_of(value)}/codes")
        editor.rename(rounded, f"{name_of(value)}/{'unrounded' if value.is_graph_output() else 'rounded'}")
        return rounded

    editor.insert_after(value, pair)
