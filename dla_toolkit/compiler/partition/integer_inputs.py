"""Finds the layers after an integer input, such as a 16-bit sensor's, that need more of its numbers than FP16 keeps."""

import math

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir import ops, query
from dla_toolkit.compiler.ir.intervals import UNBOUNDED, Interval, result_interval
from dla_toolkit.compiler.ir.query import activations, constant
from dla_toolkit.compiler.rules import Finding, limits

_LARGEST = limits.FP16_RANGE.high
_CANCELS = ("Add", "Sum", "Sub", "BatchNormalization")


def wide_integers(graph: ir.Graph, *, has_data: bool) -> tuple[set[ir.Node], list[Finding]]:
    """The layers after an input of 16 bits or more, up to the last that needs more than FP16 keeps of its numbers.

    That is a layer that may read more than 65504, or one that subtracts or compares before any convolution.
    """
    ranges = {value: span for value in graph.inputs if (span := _integer_range(value)).peak > limits.FP16_LARGEST_EXACT}
    # A 16-bit sensor fills its range, so its size is followed through convolutions. No one fills 32 bits, and
    # there the data, if given, tells more than the type.
    is_16_bits = all(span.peak < 1 << 16 for span in ranges.values())
    follows_products = is_16_bits and not has_data
    estimated: set[ir.Value] = set()
    followed: list[ir.Node] = []
    causes: dict[ir.Node, str] = {}
    for node in graph if ranges else ():
        if not (known := [value for value in activations(node) if value in ranges]):
            continue
        result, reals = node.outputs[0], list(filter(query.is_real, known))
        followed.append(node)
        peak = max((ranges[value].peak for value in reals), default=0.0)
        if peak > _LARGEST and (is_16_bits or not has_data):
            causes[node] = f"its input may reach {peak:.6g}"
        elif reals and (node.op_type in _CANCELS or query.is_discontinuous(node)):
            causes[node] = "it subtracts or compares whole numbers past 2048"
        if node.op_type in ops.PRODUCTS or not estimated.isdisjoint(known):
            span = _likely_range(node, peak) if follows_products else UNBOUNDED
            estimated.update(node.outputs)
            span = span if span.peak > _LARGEST else UNBOUNDED
        elif node.op_type == "Cast":
            span = ranges[known[0]] if result.dtype != ir.DataType.BOOL else UNBOUNDED
        elif reals or _integer_range(result).peak > limits.FP16_LARGEST_EXACT:
            span = result_interval(node, lambda value: ranges.get(value, UNBOUNDED))
            span = span if reals or span.peak < math.inf else _integer_range(result)
        else:
            continue  # The integers were indices, or were compared as integers.
        if 0 < span.peak < math.inf:
            ranges.update(dict.fromkeys(node.outputs, span))
    nodes = set(causes)
    for node in reversed(followed):
        if not nodes.isdisjoint(node.successors()):
            nodes.add(node)
    return nodes, [limits.FP16_INTEGERS.finding(node, found) for node, found in causes.items()]


def _integer_range(value: ir.Value) -> Interval:
    """The range of the value's type, or just 0 if that is no integer."""
    if value.dtype is None or not value.dtype.is_integer():
        return Interval(0.0, 0.0)
    return Interval(float(value.dtype.min), float(value.dtype.max))


def _likely_range(node: ir.Node, peak: float) -> Interval:
    """The likely range of the result, for random signs: bounds on a stack of convolutions are too loose to use."""
    if node.op_type not in ops.TRAINED:
        return result_interval(node, lambda value: Interval(-peak, peak))
    if not query.has_constant_parameters(node):
        return UNBOUNDED
    if node.op_type == "BatchNormalization":
        gain = query.max_abs(query.scale_and_shift(node)[0])
    else:
        terms = query.macs(node) / math.prod(query.static_shape(node.outputs[0]) or (1,))
        gain = math.sqrt(terms * np.mean(np.square(np.asarray(constant(node.inputs[1])), dtype=np.float64)))
    return Interval(-gain * peak, gain * peak)
