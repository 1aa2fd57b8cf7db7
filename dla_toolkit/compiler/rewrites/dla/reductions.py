"""Reductions and global pools, from pools, convolutions and elementwise layers.

Reductions over H and W are pools as large as the image, which are then cut to size. Over channels, a mean or sum is a
1x1 convolution, and a maximum is that of two overlapping halves, repeated. min(x) = -max(-x). A sum is taken as a mean
and scaled last, so nothing on the way is larger than the input or the result.

Split attention and weighted feature fusion stack tensors along a short axis, and then reduce over it.
Such a tensor, often of rank 5, is a few tensors side by side. Each is computed by itself, and they are combined as
the reduction would. A Softmax across two of them is Sigmoid(a - b) and Sigmoid(b - a).
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.axes import aligned_shape, permutation, reduced_axes, same_axis
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.ops import ARITHMETIC, POINTWISE, REDUCTIONS, RESHAPES, SHUFFLES
from dla_toolkit.compiler.ir.query import attribute, axis_of, constant, dims, made_by, operand
from dla_toolkit.compiler.rewrites.builders import (
    SPATIAL_AXES,
    AxisWindow,
    has_fixed_parameters,
    is_fixed_2d,
    is_image,
)
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, plain_producer, require, rewrite

GLOBAL_REDUCTIONS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
ACROSS_TENSORS = {"ReduceMean": "Mean", "ReduceSum": "Sum", "ReduceMax": "Max", "ReduceMin": "Min"}
_MOST_STACKED = 8
_DEEPEST = 8


def reduce_over(editor: Editor, op_type: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    """A reduction over these axes that keeps the rank."""
    if not axes:
        return x
    return editor.add(op_type, x, axes) if op_type == "ReduceSum" else editor.add(op_type, x, axes=axes)


@rewrite("keep its dimensions", *REDUCTIONS)
def keep_dimensions(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if attribute(node, "keepdims") or not has_fixed_parameters(node):
        return None
    kept = reduce_over(rewriter, node.op_type, operand(node), reduced_axes(node))
    return rewriter.reshape(kept, dims(node.outputs[0]))


@rewrite("write it with pools, or over channels with a convolution", *REDUCTIONS, *GLOBAL_REDUCTIONS)
def reduce_by_pooling(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_fixed_2d(node):
        return None
    x, kind = operand(node), GLOBAL_REDUCTIONS.get(node.op_type, node.op_type)
    lengths = {axis: dims(x)[axis] for axis in reduced_axes(node) if dims(x)[axis] > 1}
    require(0 not in lengths, "it reduces across the batch")
    windows = [AxisWindow(lengths.get(axis, 1)) for axis in SPATIAL_AXES]
    if kind in ("ReduceMax", "ReduceMin"):
        sign = 1.0 if kind == "ReduceMax" else -1.0
        y = rewriter.pool("MaxPool", rewriter.scale_shift(x, sign), windows)
        return rewriter.scale_shift(_largest_channel(rewriter, y) if 1 in lengths else y, sign)
    y = rewriter.pool("AveragePool", x, windows)
    if 1 in lengths:
        y = rewriter.convolve(y, np.full((1, lengths[1], 1, 1), 1 / lengths[1]))
    return rewriter.scale_shift(y, math.prod(lengths.values()) if kind == "ReduceSum" else 1)


def _largest_channel(rewriter: Rewriter, x: ir.Value) -> ir.Value:
    while (channels := dims(x)[1]) > 1:
        half = (channels + 1) // 2
        x = rewriter.add("Max", rewriter.crop(x, {1: (0, half)}), rewriter.crop(x, {1: (channels - half, channels)}))
    return x


class _NotAStack(Exception):
    pass


@rewrite("compute the stacked tensors one by one, and combine them", *REDUCTIONS)
def reduce_stack(rewriter: Rewriter, node: ir.Node) -> Replacement:
    x = operand(node)
    if not has_fixed_parameters(node) or len(axes := reduced_axes(node)) != 1 or len(dims(x)) != 5:
        return None
    if dims(x)[axes[0]] > _MOST_STACKED:
        return None
    try:
        members = [_member(rewriter, x, axes[0], index, _DEEPEST) for index in range(dims(x)[axes[0]])]
    except _NotAStack:
        return None
    return rewriter.reshape(rewriter.add(ACROSS_TENSORS[node.op_type], *members), dims(node.outputs[0]))


def _member(rewriter: Rewriter, x: ir.Value, axis: int, index: int, depth: int) -> ir.Value:
    """x at that index of the axis, without the axis."""
    shape = dims(x)
    rest = shape[:axis] + shape[axis + 1 :]
    if (numbers := constant(x)) is not None:
        return rewriter.constant(numbers.take(min(index, shape[axis] - 1), axis), f"{x.name}_layer")
    if shape[axis] == 1:
        return rewriter.reshape(x, rest)
    node = plain_producer(x, "Concat", "Softmax", *SHUFFLES, *POINTWISE, *ARITHMETIC)
    if node is not None and depth:
        return rewriter.reshape(_through(rewriter, node, axis, index, depth - 1), rest)
    raise _NotAStack


def _through(rewriter: Rewriter, node: ir.Node, axis: int, index: int, depth: int) -> ir.Value:
    inputs, shape = list(filter(None, node.inputs)), dims(node.outputs[0])
    if node.op_type in RESHAPES:
        return _through_reshape(rewriter, node, axis, index, depth)
    if node.op_type == "Transpose":
        order = permutation(node)
        member = _member(rewriter, inputs[0], order[axis], index, depth)
        return rewriter.transpose(member, [at - (at > order[axis]) for at in order if at != order[axis]])
    if node.op_type == "Concat" and axis_of(node) == axis:
        part, within = [(part, at) for part in inputs for at in range(dims(part)[axis])][index]
        return _member(rewriter, part, axis, within, depth)
    if node.op_type == "Softmax" and axis_of(node) == axis and shape[axis] == 2:
        mine, other = (_as_image(rewriter, _member(rewriter, inputs[0], axis, at, depth)) for at in (index, 1 - index))
        return rewriter.add("Sigmoid", rewriter.add("Sub", mine, other))
    if node.op_type in POINTWISE and has_fixed_parameters(node):
        return rewriter.copy_of(node, _member(rewriter, inputs[0], axis, index, depth))
    if node.op_type in ARITHMETIC:
        inputs = [_of_rank(rewriter, value, len(shape)) for value in inputs]
        return rewriter.copy_of(node, *(_member(rewriter, value, axis, index, depth) for value in inputs))
    raise _NotAStack


def _as_image(rewriter: Rewriter, x: ir.Value) -> ir.Value:
    return x if is_image(x) else rewriter.reshape(x, (*dims(x)[:1], math.prod(dims(x)[1:]), 1, 1))


def _of_rank(rewriter: Rewriter, x: ir.Value, rank: int) -> ir.Value:
    shape, numbers = aligned_shape(dims(x), rank), constant(x)
    return rewriter.reshape(x, shape) if numbers is None else rewriter.constant(numbers.reshape(shape))


def _through_reshape(rewriter: Rewriter, node: ir.Node, axis: int, index: int, depth: int) -> ir.Value:
    source, shape = operand(node), dims(node.outputs[0])
    inner = same_axis(shape, axis, dims(source))
    if inner is not None and (made_by(source, "Softmax", "Transpose") or not is_image(source)):
        return _member(rewriter, source, inner, index, depth)
    if not axis or not is_image(source) or dims(source)[0] != shape[0]:
        raise _NotAStack
    channels, outer = dims(source)[1], math.prod(shape[1:axis])
    if channels % (outer * shape[axis]):
        raise _NotAStack
    return rewriter.add("Gather", source, np.arange(channels).reshape(outer, shape[axis], -1)[:, index].ravel(), axis=1)
