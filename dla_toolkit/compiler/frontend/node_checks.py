"""Infers a node's shapes, and refuses the misfits that ONNX's own inference lets pass."""

import math

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.text import plural, shape_text
from dla_toolkit.compiler.ir.ops import TRAINED, WINDOWED
from dla_toolkit.compiler.ir.query import (
    OPSET,
    attribute,
    constant,
    optional_input,
    reads,
    same_padding_is_negative,
    static_shape,
    window,
)
from dla_toolkit.compiler.ir.shape_inference import infer_outputs
from dla_toolkit.types import Shape


def infer_checked(node: ir.Node) -> None:
    """Set the types and shapes of the node's outputs. Raises for a misfit, even one that ONNX's inference lets pass."""
    if any(value.type is None for value in reads(node)):
        return
    if node.op_type in WINDOWED:
        _check_window(node)
    if node.op_type in TRAINED:
        _check_weights(node)
    infer_outputs(node, node.version or OPSET)
    _check_result(node)


def _check_window(node: ir.Node) -> None:
    for name, least in (("kernel_shape", 1), ("strides", 1), ("dilations", 1), ("pads", 0)):
        if min(attribute(node, name) or [least]) < least:
            raise ValueError(f"{name} is {list(attribute(node, name))}")
    data, weights = static_shape(node.inputs[0]), static_shape(optional_input(node, 1))
    if data is None or weights is None:
        return
    if node.op_type == "ConvTranspose":
        _check_transposed(node, data)
    groups, bias = attribute(node, "group"), static_shape(optional_input(node, 2))
    taken, given = (weights[0], weights[1] * groups)[:: -1 if node.op_type == "Conv" else 1]
    if len(data) != len(weights) or data[1] != taken or groups < 1 or weights[0] % groups or 0 in weights:
        raise ValueError(f"weights {shape_text(weights)} in {plural(groups, 'group')} do not suit the input")
    if bias not in (None, (given,)) or attribute(node, "kernel_shape", weights[2:]) != weights[2:]:
        raise ValueError(f"the bias or kernel_shape does not suit weights {shape_text(weights)}")


def _check_transposed(node: ir.Node, data: Shape) -> None:
    cure = "so it needs explicit pads and output_padding"
    if stated := attribute(node, "output_shape"):
        if any(after < before for after, before in zip(stated, data[2:], strict=False)):
            raise ValueError(f"ONNX takes no output_shape that is smaller than the input, {cure}")
    elif attribute(node, "auto_pad").startswith("SAME") and (
        same_padding_is_negative(node) or any(attribute(node, "output_padding", ()))
    ):
        raise ValueError(
            "with SAME padding, and output_padding or a stride larger than its kernel, ONNX and ONNX Runtime disagree "
            f"on the result's size, {cure}"
        )


def _check_weights(node: ir.Node) -> None:
    for value in node.inputs:
        with np.errstate(all="ignore"):
            if value is not None and (weights := constant(value)) is not None and not np.isfinite(weights.sum()):
                raise ValueError(f"{value.name!r} holds NaN or infinity")


def _check_result(node: ir.Node) -> None:
    before, after = static_shape(optional_input(node, 0)), static_shape(node.outputs[0])
    if before is None or after is None:
        return
    if min(after, default=1) < (node.op_type in WINDOWED):
        raise ValueError(f"the result would be {shape_text(after)}")
    if node.op_type in WINDOWED and _overhangs(node, before):
        raise ValueError("its window is larger than its padded input")
    slope = static_shape(node.inputs[1]) if node.op_type == "PRelu" else None
    if slope and np.broadcast_shapes(slope, before) != before:
        raise ValueError(f"a slope of {shape_text(slope)} does not suit the input")
    if node.op_type == "Reshape" and math.prod(before) != math.prod(after):
        raise ValueError(f"{shape_text(before)} cannot become {shape_text(after)}")
    weights = static_shape(node.inputs[1]) if node.op_type == "Gemm" else None
    if weights and before[not attribute(node, "transA")] != weights[bool(attribute(node, "transB"))]:
        raise ValueError(f"weights {shape_text(weights)} do not suit the input")


def _overhangs(node: ir.Node, data: Shape) -> bool:
    """Whether not even one window fits. ONNX rounds the negative count of its steps up to 0, and infers one result."""
    if node.op_type == "ConvTranspose" or attribute(node, "ceil_mode") or None in map(static_shape, node.inputs[:2]):
        return False
    geometry = window(node)
    padded = np.add(data[2:], np.reshape(geometry.pads, (2, -1)).sum(axis=0))
    return bool((padded < geometry.spans).any())
