"""Infers a node's shapes, and refuses the misfits that ONNX's own inference lets pass."""

import math

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.text import plural, shape_text
from dla_toolkit.compiler.ir.ops import CONVOLUTIONS, TRAINED, WINDOWED
from dla_toolkit.compiler.ir.query import (
    OPSET,
    attribute,
    constant,
    optional_input,
    reads,
    same_padding_is_negative,
    static_shape,
)
from dla_toolkit.compiler.ir.shape_inference import infer_outputs

_POOLS_AS_THEY_RUN = 22
"""Earlier opsets infer a last ceil_mode window that starts in the padding, which no runtime computes."""


def infer_checked(node: ir.Node) -> None:
    """Set the types and shapes of the node's outputs. Raises for a misfit, even one that ONNX's inference lets pass."""
    if any(value.type is None for value in reads(node)):
        return
    if node.op_type in WINDOWED:
        _check_window(node)
    if node.op_type in TRAINED:
        _check_weights(node)
    is_pool = node.op_type in WINDOWED and node.op_type not in CONVOLUTIONS
    infer_outputs(node, _POOLS_AS_THEY_RUN if is_pool else node.version or OPSET)
    _check_result(node)


def _check_window(node: ir.Node) -> None:
    for name, least in (("kernel_shape", 1), ("strides", 1), ("dilations", 1), ("pads", 0)):
        if min(attribute(node, name) or [least]) < least:
            raise ValueError(f"{name} is {list(attribute(node, name))}")
    data, weights = static_shape(node.inputs[0]), static_shape(optional_input(node, 1))
    if data is None or weights is None:
        return
    if node.op_type == "ConvTranspose" and "output_shape" not in node.attributes and same_padding_is_negative(node):
        raise ValueError(
            "with SAME padding and a stride larger than its kernel, ONNX and ONNX Runtime disagree on the result's "
            "size, so it needs explicit pads and output_padding"
        )
    groups, bias = attribute(node, "group"), static_shape(optional_input(node, 2))
    taken, given = (weights[0], weights[1] * groups)[:: -1 if node.op_type == "Conv" else 1]
    if len(data) != len(weights) or data[1] != taken or groups < 1 or weights[0] % groups or 0 in weights:
        raise ValueError(f"weights {shape_text(weights)} in {plural(groups, 'group')} do not suit the input")
    if bias not in (None, (given,)) or attribute(node, "kernel_shape", weights[2:]) != weights[2:]:
        raise ValueError(f"the bias or kernel_shape does not suit weights {shape_text(weights)}")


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
    if node.op_type == "Reshape" and math.prod(before) != math.prod(after):
        raise ValueError(f"{shape_text(before)} cannot become {shape_text(after)}")
    weights = static_shape(node.inputs[1]) if node.op_type == "Gemm" else None
    if weights and before[not attribute(node, "transA")] != weights[bool(attribute(node, "transB"))]:
        raise ValueError(f"weights {shape_text(weights)} do not suit the input")
