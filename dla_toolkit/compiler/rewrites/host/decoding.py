"""A detector's decoding, without needless copies and awkward layouts.

A slice of a Concat is some of its parts, and needs no copy.

A Transpose can wait until after the layers that follow it: f(transpose(x)) = transpose(f'(x)). A decoder that first
moves its channels last then splits, broadcasts and concatenates rows of two or three numbers. With the channels still
first, the same layers work on whole planes.

The decoding of distribution focal loss (DFL): a detector reads each side of a box as a weighted sum of a Softmax.

    sum(w softmax(x)) = (w . e) / (1 . e), with e = exp(x - max(x))

ONNX Runtime's Softmax wants its axis last, and is slow on short rows. This form needs no transposes, runs along the
long axis, and divides once for each result. Where x is a Concat of scales, each is done by itself, with no copy.
"""

import math

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.axes import aligned_shape, end_to_end, permutation, reduced_axes, same_axis, with_rank
from dla_toolkit.compiler.ir.ops import ARITHMETIC, POINTWISE, RESHAPES, SLICES
from dla_toolkit.compiler.ir.query import (
    activations,
    axis_of,
    behind,
    constant,
    dims,
    operand,
    optional_input,
    slice_ranges,
    sole_consumer,
)
from dla_toolkit.compiler.rewrites.builders import AxisWindow, has_fixed_parameters, parameter, windows_of
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, plain_producer, rewrite
from dla_toolkit.types import Array

_DEEPEST = 8
_LEAST_ROW = 16
"""Shorter rows are too short for vector arithmetic to pay."""


@rewrite("take the parts from before they were joined", "Slice", "Split")
def slice_from_parts(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not has_fixed_parameters(node):
        return None
    x = operand(node)
    if node.op_type == "Split":
        axis = axis_of(node)
        wanted = [range(*bounds) for bounds in end_to_end(node.outputs, axis)]
    else:
        cuts = {axis: kept for axis, kept in enumerate(slice_ranges(node)) if kept != range(dims(x)[axis])}
        if len(cuts) != 1:
            return None
        [(axis, kept)] = cuts.items()
        wanted = [kept]
    return _all([_whole_parts(rewriter, x, axis, kept) if kept and kept.step == 1 else None for kept in wanted])


def _all(values: list[ir.Value | None]) -> list[ir.Value] | None:
    found = [value for value in values if value is not None]
    return found if len(found) == len(values) else None


def _whole_parts(rewriter: Rewriter, x: ir.Value, axis: int, kept: range, depth: int = 0) -> ir.Value | None:
    """That range of an axis, if it is made of whole earlier tensors."""
    shape = dims(x)
    if kept == range(shape[axis]):
        return x
    node = plain_producer(x, "Concat", *RESHAPES)
    if node is None or depth > _DEEPEST:
        return None
    if node.op_type in RESHAPES:
        inner = same_axis(shape, axis, dims(node.inputs[0]))
        part = None if inner is None else _whole_parts(rewriter, operand(node), inner, kept, depth + 1)
        return None if part is None else rewriter.reshape(part, [*shape[:axis], len(kept), *shape[axis + 1 :]])
    taken, start = [], 0
    for part in filter(None, node.inputs):
        within = range(max(kept.start - start, 0), min(kept.stop - start, dims(part)[axis]))
        if within:
            taken.append(_whole_parts(rewriter, part, axis, within, depth + 1))
        start += dims(part)[axis] if axis_of(node) == axis else 0
    parts = _all(taken)
    return None if parts is None else rewriter.concat(parts, axis_of(node))


def _shared_order(node: ir.Node) -> tuple[int, ...] | None:
    """The permutation that every computed input has just had, if it moved the last axis."""
    orders = set()
    for value in activations(node):
        shuffle = plain_producer(value, "Transpose")
        only_cut = all(reader.op_type in SLICES for reader in value.consumers()) and not value.is_graph_output()
        if shuffle is None or not (sole_consumer(value) or only_cut) or len(dims(value)) != len(dims(node.outputs[0])):
            return None
        orders.add(permutation(shuffle))
    order = orders.pop() if len(orders) == 1 else None
    return order if order and order[-1] != len(order) - 1 else None


def _before(rewriter: Rewriter, value: ir.Value, order: tuple[int, ...]) -> ir.Value:
    if (numbers := constant(value)) is None:
        shuffle = value.producer()
        assert shuffle is not None
        return operand(shuffle)
    full = with_rank(numbers, len(order))
    return value if numbers.size == 1 else rewriter.constant(full.transpose(np.argsort(order)), f"{value.name}_moved")


@rewrite("compute it before the Transpose", *POINTWISE, "Exp", *ARITHMETIC, *SLICES, "Concat")
def postpone_transpose(rewriter: Rewriter, node: ir.Node) -> Replacement:
    many = node.op_type in (*ARITHMETIC, "Concat")
    if not (many or has_fixed_parameters(node)) or (order := _shared_order(node)) is None:
        return None
    inputs = [_before(rewriter, value, order) for value in filter(None, node.inputs if many else node.inputs[:1])]
    if node.op_type == "Slice":
        kept = slice_ranges(node)
        return rewriter.transpose(rewriter.slice(inputs[0], [kept[at] for at in np.argsort(order)]), order)
    axis = order[axis_of(node)] if node.op_type in ("Split", "Concat") else None
    return [rewriter.transpose(y, order) for y in rewriter.copy_node(node, *inputs, axis=axis).outputs]


@rewrite("compute it before the Transpose", "ArgMax")
def argmax_before_transpose(rewriter: Rewriter, node: ir.Node) -> Replacement:
    shuffle = plain_producer(operand(node), "Transpose")
    if shuffle is None or not sole_consumer(operand(node)):
        return None
    order = permutation(shuffle)
    labels = rewriter.copy_of(node, operand(shuffle), axis=order[axis_of(node)], keepdims=1)
    return rewriter.reshape(rewriter.transpose(labels, order), dims(node.outputs[0]))


def _weighted_sum(node: ir.Node) -> tuple[ir.Value, int, Array] | None:
    """The tensor, the axis that is summed, and the weights."""
    if not has_fixed_parameters(node):
        return None
    x = operand(node)
    if node.op_type == "Conv":
        weights, bias = parameter(node, 1), constant(optional_input(node, 2))
        plain = len(weights) == 1 and all(window == AxisWindow() for window in windows_of(node))
        return (x, 1, weights.ravel() + (0 if bias is None else bias)) if plain else None
    if node.op_type == "MatMul":
        weights = parameter(node, 1)
        return (x, len(dims(x)) - 1, weights.ravel()) if weights.size == dims(x)[-1] else None
    product, axes = plain_producer(x, "Mul"), reduced_axes(node)
    if product is None or len(axes) != 1 or len(computed := activations(product)) != 1:
        return None
    weights = parameter(product, 1 if product.inputs[0] is computed[0] else 0)
    lengths = aligned_shape(weights.shape, len(dims(x)))
    fits = dims(computed[0]) == dims(x) and weights.size == lengths[axes[0]] == dims(x)[axes[0]]
    return (computed[0], axes[0], weights.ravel()) if fits and sole_consumer(x) else None


def _untransposed(x: ir.Value, order: list[int]) -> tuple[ir.Value, list[int]]:
    """The value before any transposes. `order` gives axes of x, and comes back as axes of that value."""
    while (shuffle := plain_producer(x, "Transpose")) and sole_consumer(x):
        x, order = operand(shuffle), [permutation(shuffle)[axis] for axis in order]
    return x, order


def _scales(x: ir.Value, row: int) -> list[ir.Value]:
    """The tensors that were joined to make x's rows, which are that long."""
    source = behind(x, *RESHAPES)
    concat = plain_producer(source, "Concat")
    if concat is None or math.prod(dims(source)[axis_of(concat) :]) != row:
        return [x]
    return [part for part in filter(None, concat.inputs) if 0 not in dims(part)]


@rewrite("compute the Softmax and its weighted sum together, with no transposes", "Conv", "MatMul", "ReduceSum")
def fuse_dfl(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if (found := _weighted_sum(node)) is None:
        return None
    summed, axis, weights = found
    shares, order = _untransposed(summed, list(range(len(dims(summed)))))
    softmax = plain_producer(shares, "Softmax")
    if softmax is None or not sole_consumer(shares) or axis_of(softmax) != order[axis]:
        return None
    x, order = _untransposed(operand(softmax), order)
    shape, axis = dims(x), order[axis]
    outer, row = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if row < _LEAST_ROW:
        return None
    both = np.stack([weights, np.ones_like(weights)])
    sums = []
    for part in _scales(x, row):
        part = rewriter.add("Reshape", part, [outer, shape[axis], -1])
        powers = rewriter.add("Exp", rewriter.add("Sub", part, rewriter.add("ReduceMax", part, axes=[1])))
        sums.append(rewriter.add("MatMul", both, powers))
    halves = rewriter.add_node("Split", [rewriter.concat(sums, 2), [1, 1]], {"axis": 1}, outputs=2)
    y = rewriter.reshape(rewriter.add("Div", *halves.outputs), [*shape[:axis], 1, *shape[axis + 1 :]])
    return rewriter.reshape(rewriter.transpose(y, order), dims(node.outputs[0]))
