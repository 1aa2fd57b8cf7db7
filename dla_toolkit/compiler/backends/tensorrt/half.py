"""Retypes a float32 model as FP16 throughout, with no Cast: a standalone loadable can hold no float32 layer."""

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.options import option
from dla_toolkit.compiler.backends.tensorrt.process import NetworkRefusedError
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.ops import QDQ
from dla_toolkit.compiler.ir.query import attribute, constant, folded_batch_norm, max_abs, name_of, operand, origins
from dla_toolkit.types import Array

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_LIMITS = np.finfo(np.float16)


def convert_to_fp16(model: ir.Model) -> None:
    editor = Editor(model)
    for node in model.graph:
        for index, numbers in _fp16_constants(node).items():
            editor.set_input(node, index, numbers, f"{name_of(operand(node, index))}/fp16")
        if node.op_type == "Cast" and attribute(node, "to") == _FLOAT:
            node.attributes["to"] = ir.AttrInt64("to", _HALF)
        if node.op_type == "BatchNormalization":
            node.attributes["epsilon"] = ir.AttrFloat32("epsilon", 0.0)
    for value in [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]:
        if value.dtype == _FLOAT:
            value.type = ir.TensorType(_HALF)


def _fp16_constants(node: ir.Node) -> dict[int, Array]:
    """The node's new constants, by input."""
    found = {index: numbers for index, value in enumerate(node.inputs) if (numbers := constant(value)) is not None}
    floats = {index: numbers for index, numbers in found.items() if numbers.dtype == np.float32}
    if node.op_type == "Resize":
        return {}  # ONNX wants float32 scales whatever the data's type.
    if node.op_type in QDQ:
        return _with_fp16_scale(node, found)
    if node.op_type == "Clip":
        floats = {index: np.clip(bound, _LIMITS.min, _LIMITS.max) for index, bound in floats.items()}
    if node.op_type == "BatchNormalization":
        floats = dict(enumerate(folded_batch_norm(node), start=1))
    return {index: _to_fp16(node, numbers) for index, numbers in floats.items()}


def _with_fp16_scale(node: ir.Node, constants: dict[int, Array]) -> dict[int, Array]:
    """A Q/DQ node's constants with an FP16 scale.

    FP16 holds a scale under 6e-5 with few digits. Such a one is rounded up, and weights are coded anew to suit.
    """
    scale = constants[1]
    half = _to_fp16(node, scale)
    is_coarse = np.abs(half - scale) > scale * (float(_LIMITS.eps) / 2)
    half = np.where(is_coarse & (half < scale), np.nextafter(half, _LIMITS.max), half).astype(np.float16)
    if 0 in constants:
        along_axis = [-1 if axis == attribute(node, "axis") else 1 for axis in range(constants[0].ndim)]
        return {0: np.rint(constants[0] * (scale / half).reshape(along_axis)).astype(np.int8), 1: half}
    if is_coarse.any() and (operand(node).is_graph_input() or node.outputs[0].is_graph_output()):
        raise NetworkRefusedError(
            f"TensorRT 11 takes INT8 scales as FP16, which cannot hold {float(scale):g}, the scale of an input or "
            "output. Scale that tensor up in the model, or give it an FP16 format."
        )
    return {1: half}


def _to_fp16(node: ir.Node, numbers: Array) -> Array:
    if (peak := max_abs(numbers)) > float(_LIMITS.max):
        raise NetworkRefusedError(
            f"Node {origins(node)[0]!r} has a constant of {peak:g}, beyond FP16's largest, "
            f"{float(_LIMITS.max):g}. Rescale the layer, or cut the model before it with {option('outputs')}."
        )
    return np.asarray(numbers, np.float16)
