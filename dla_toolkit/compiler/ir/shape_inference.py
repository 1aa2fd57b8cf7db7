"""Infers the types and shapes of one node's outputs."""

import copy

import numpy as np
import onnx
import onnx_ir as ir

from dla_toolkit.compiler.ir.ops import ARITHMETIC, QDQ, TRAINED, WINDOW_POOLS
from dla_toolkit.compiler.ir.query import (
    attribute,
    attributes,
    constant,
    name_of,
    operand,
    optional_input,
    reads,
    static_shape,
)

_SHAPE_DATA_ITEMS = 64
_VALUES_DO_NOT_SHAPE = frozenset((*TRAINED, *ARITHMETIC, *QDQ, "Clip", "PRelu"))
_POOLS_AS_THEY_RUN = 22
"""Earlier opsets infer a last ceil_mode window that starts in the padding, which no runtime computes."""
_MOST_REMEMBERED = 4096
_PLAIN_ATTRIBUTES = frozenset(ir.AttributeType[kind] for kind in ("INT", "INTS", "FLOAT", "FLOATS", "STRING"))

_Inferred = tuple[ir.TypeProtocol | None, ir.Shape | None]
_inferred: dict[tuple[object, ...] | None, list[_Inferred | None]] = {}


def infer_outputs(node: ir.Node, opset: int) -> None:
    """Set the outputs' types and shapes, if the inputs' types are known. ONNX raises for a misfit.

    A network repeats its layers, and asking ONNX takes several times as long as making a node. So answers are cached.
    """
    if any(value.type is None for value in reads(node)):
        return
    if node.op_type in (*WINDOW_POOLS, "LpPool"):
        opset = max(opset, _POOLS_AS_THEY_RUN)
    question = _inference_key(node, opset)
    if (answers := _inferred.get(question)) is None:
        answers = _ask_onnx(node, opset)
        if len(_inferred) >= _MOST_REMEMBERED:
            _inferred.clear()
        if question is not None:
            _inferred[question] = answers
    for value, answer in zip(node.outputs, answers, strict=True):
        if answer is not None:
            kind, value.shape = answer  # The shape is frozen, and so can be shared.
            value.type = copy.copy(kind) or value.type


def _shape_data(node: ir.Node) -> dict[ir.Value, ir.TensorProtocol]:
    """The constant inputs whose values may decide the outputs' shapes."""
    if node.op_type in _VALUES_DO_NOT_SHAPE:
        return {}
    most = max(_SHAPE_DATA_ITEMS, len(node.outputs))  # A Split has a size for each output.
    return {v: v.const_value for v in reads(node) if v.const_value is not None and v.const_value.size <= most}


def _inference_key(node: ir.Node, opset: int) -> tuple[object, ...] | None:
    """All that inference depends on. None for a node with symbolic shapes, sequences, subgraphs or tensors."""
    stated, data = attributes(node), _shape_data(node)
    if any(entry.type not in _PLAIN_ATTRIBUTES for entry in node.attributes.values()):
        return None
    inputs = [v and (type(v.type), v.dtype, static_shape(v), v in data and data[v].tobytes()) for v in node.inputs]
    if any(each and (each[0] is not ir.TensorType or each[2] is None) for each in inputs):
        return None
    return node.op_type, opset, tuple(inputs), tuple(stated.items()), tuple(bool(v.name) for v in node.outputs)


def _ask_onnx(node: ir.Node, opset: int) -> list[_Inferred | None]:
    types = {name_of(value): ir.serde.serialize_value(value).type for value in reads(node)}
    data = {name_of(value): ir.serde.serialize_tensor(tensor) for value, tensor in _shape_data(node).items()}
    schema, opsets = onnx.defs.get_schema(node.op_type, opset), [onnx.helper.make_opsetid("", opset)]
    inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data, None, opsets)
    if sides := _resized_by_scales(node):
        return [(operand(node).type, ir.Shape(sides, frozen=True))]
    return [
        (ir.serde.deserialize_type_proto_for_type(found), ir.serde.deserialize_type_proto_for_shape(found))
        if (found := inferred.get(name_of(value)))
        else None
        for value in node.outputs
    ]


def _resized_by_scales(node: ir.Node) -> list[int] | None:
    """The shape that runtimes give a Resize by scales. They multiply in float32, so 640 * 0.7 is 448, and not 447."""
    if node.op_type != "Resize" or attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    shape, scales = static_shape(node.inputs[0]), constant(optional_input(node, 2))
    if shape is None or scales is None or len(scales) != len(shape) or "axes" in node.attributes:
        return None
    return [side if scale == 1 else int(np.float32(side) * scale) for side, scale in zip(shape, scales, strict=True)]
