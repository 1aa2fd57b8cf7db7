"""Bounds that the graph alone gives a tensor: how large it can be, and which of its values matter."""

import math

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.intervals import UNBOUNDED, interval_of
from dla_toolkit.compiler.ir.ops import BOUNDED
from dla_toolkit.compiler.numerics.int8_model import fused_activation, silu_input
from dla_toolkit.types import Array

SIGMOID_REACH = 8.0
# Beyond these, the function changes by less than a quarter of an INT8 step of its usual range.
_SATURATES = {"Sigmoid": (-SIGMOID_REACH, SIGMOID_REACH), "Tanh": (-4.0, 4.0)}
_SILU_FLOOR = -7.0


def bounded_source(value: ir.Value) -> ir.Node | None:
    """The layer with a bounded result from which the value comes, at most resized."""
    while resize := query.made_by(value, "Resize"):
        value = query.operand(resize)
    return query.made_by(value, *BOUNDED)


def bound(value: ir.Value) -> float:
    """The largest magnitude that the value can have."""
    return interval_of(value, through=("Resize",)).peak if bounded_source(value) else math.inf


def gate_of(product: ir.Node) -> ir.Value | None:
    """The bounded input of a Mul of two tensors. Of two such, the smaller."""
    operands = query.activations(product)
    if product.op_type != "Mul" or len(set(operands)) != 2:
        return None
    gate = min(operands, key=bound)
    return gate if math.isfinite(bound(gate)) else None


def relevant_interval(value: ir.Value) -> tuple[Array, Array]:
    """The limits, one row for each channel, at which the value can saturate with no change to what its readers give."""
    intervals = [_relevant_to(reader, value) for reader in value.consumers()]
    lows, highs = np.zeros((2, query.dims(value)[1], 1), np.float32)
    for low, high in [UNBOUNDED] if value.is_graph_output() else intervals:
        np.minimum(lows, np.reshape(low, (-1, 1)), out=lows)
        np.maximum(highs, np.reshape(high, (-1, 1)), out=highs)
    return lows, highs


def _relevant_to(reader: ir.Node, value: ir.Value) -> tuple[Array | float, Array | float]:
    result = reader.outputs[0]
    if reader.op_type in _SATURATES:
        return (_SILU_FLOOR, 0.0) if silu_input(result) else _SATURATES[reader.op_type]
    if reader.op_type == "Clip":
        return query.clip_bounds(reader)
    if reader.op_type == "Relu" or _is_gated_by_itself(value, reader):
        return 0.0, math.inf
    if reader.op_type == "Add" and fused_activation(result) and len(set(query.activations(reader))) == 2:
        # The inputs share a range, so once one saturates below, the sum is not positive either way.
        return 0.0, math.inf
    if query.sole_consumer(result, "Sigmoid") and _is_rising_diagonal(reader):
        slopes = np.asarray(query.constant(reader.inputs[1])).sum(axis=(1, 2, 3))
        return -SIGMOID_REACH / slopes, SIGMOID_REACH / slopes
    if _is_rising_ramp(reader) and (gate := query.sole_consumer(result, "Clip", "Sigmoid")):
        scale, shift = query.scale_and_shift(reader)
        low, high = _relevant_to(gate, result)
        return (low - shift) / scale, (high - shift) / scale
    return UNBOUNDED


def _is_rising_ramp(node: ir.Node | None) -> bool:
    return (
        node is not None and node.op_type == "BatchNormalization" and bool(np.all(query.scale_and_shift(node)[0] > 0))
    )


def _is_gated_by_itself(value: ir.Value, product: ir.Node) -> bool:
    """Whether the product is a SiLU or HardSwish of the value, whose gate is zero where that is very negative."""
    gate = gate_of(product)
    source = query.made_by(gate, "Sigmoid", "Clip")
    if source is None or gate is value or (source.op_type == "Clip" and query.clip_bounds(source)[0] != 0):
        return False
    ramp = query.operand(source).producer()
    return query.operand(source) is value or (
        ramp is not None and query.operand(ramp) is value and (_is_rising_ramp(ramp) or _is_rising_diagonal(ramp))
    )


def diagonal_of(node: ir.Node) -> Array | None:
    """The factor on each channel, if the node is a convolution that only scales its channels."""
    weights = query.constant(node.inputs[1]) if node.op_type == "Conv" else None
    if weights is None or weights.shape[2:] != (1, 1) or query.dims(node.inputs[0]) != query.dims(node.outputs[0]):
        return None
    rows = np.arange(len(weights))
    diagonal = weights[rows, rows % weights.shape[1], 0, 0]
    return diagonal if np.count_nonzero(weights) == np.count_nonzero(diagonal) else None


def _is_rising_diagonal(node: ir.Node) -> bool:
    return (diagonal := diagonal_of(node)) is not None and bool(np.all(diagonal > 0))
