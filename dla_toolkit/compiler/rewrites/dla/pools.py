"""Pools beyond DLA's limits, global pools and reductions.

Blocks that the window and the stride share are pooled first: 56 = 8 x 7. Maxima overlap freely: 9 = 5 then 5. An
average is also a depthwise convolution. ceil_mode is padding at the end. An average that leaves out its padding is
one that counts it, times window / count.

Reductions over H and W are pools as large as the image, which are then cut to size. Over channels, a mean or sum is a
1x1 convolution, and a maximum is that of two overlapping halves, repeated. min(x) = -max(-x). A sum is taken as a mean
and scaled last, so nothing on the way is larger than the input or the result.

Split attention and weighted feature fusion stack tensors along a short axis, and then reduce over it.
Such a tensor, often of rank 5, is a few tensors side by side. Each is computed by itself, and they are combined as
the reduction would. A Softmax across two of them is Sigmoid(a - b) and Sigmoid(b - a).
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit.compiler.ir.editor import Editor, permutation
from dla_toolkit.compiler.ir.ops import ARITHMETIC, POINTWISE, REDUCTIONS, RESHAPES, SHUFFLES, WINDOW_POOLS
from dla_toolkit.compiler.ir.query import attribute, axis_of, constant, dims, made_by, operand, optional_input
from dla_toolkit.compiler.rewrites.builders import (
    SPATIAL_AXES,
    AxisWindow,
    along,
    has_fixed_parameters,
    is_fixed_2d,
    is_image,
    largest_factor,
    next_product,
    windows_of,
)
from dla_toolkit.compiler.rewrites.dla.shuffles import same_axis
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, is_plain, require, rewrite
from dla_toolkit.compiler.rules import limits
from dla_toolkit.types import Array

_PROVEN_CHAIN_WINDOW = 5
"""Chains of 5x5 pools are known to build, and the 5, 9 and 13 of a pyramid then share their first links."""
GLOBAL_REDUCTIONS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
ACROSS_TENSORS = {"ReduceMean": "Mean", "ReduceSum": "Sum", "ReduceMax": "Max", "ReduceMin": "Min"}
_MOST_LAYERS = 8
_DEEPEST = 8


@rewrite("make its padding explicit, and correct the averages at the border", *WINDOW_POOLS)
def explicit_padding(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_fixed_2d(node):
        return None
    x, stated = operand(node), windows_of(node)
    counted = node.op_type == "MaxPool" or attribute(node, "count_include_pad")
    require(all(window.dilation == 1 or window.kernel == 1 for window in stated), "its window is dilated")
    is_padded = any(window.before or window.after for window in stated)
    if not attribute(node, "ceil_mode") and (counted or not is_padded) and all(s.dilation == 1 for s in stated):
        return None
    axes = list(zip(stated, dims(x)[2:], dims(node.outputs[0])[2:], strict=True))
    windows = [_reaching(*axis) for axis in axes]
    require(all(window.after < window.kernel for window in windows), "its last window holds only padding")
    y = rewriter.pool(node.op_type, x, windows)
    if node.op_type == "MaxPool":
        return y
    if counted:
        overhangs = any(window.after > axis[0].after for window, axis in zip(windows, axes, strict=True))
        require(not overhangs, "with ceil_mode and count_include_pad, runtimes disagree on its last window")
        return y
    return rewriter.add("Mul", y, np.outer(*(axis[0].kernel / _counts(*axis) for axis in axes)))


def _reaching(window: AxisWindow, length: int, outputs: int) -> AxisWindow:
    needed = (outputs - 1) * window.stride + window.kernel - length - window.before
    return window._replace(dilation=1, after=max(window.after, needed))


def _counts(window: AxisWindow, length: int, outputs: int) -> Array:
    """How much of each window lies on the image."""
    starts = np.arange(outputs) * window.stride - window.before
    counts: Array = np.minimum(starts + window.kernel, length) - np.maximum(starts, 0)
    return counts


def _within_limits(window: AxisWindow) -> bool:
    return window.kernel in limits.POOL_WINDOW and window.stride in limits.POOL_STRIDE


def _is_plain_pool(node: ir.Node) -> bool:
    """As `explicit_padding` leaves it."""
    return is_fixed_2d(node) and not attribute(node, "ceil_mode") and all(s.dilation == 1 for s in windows_of(node))


@rewrite("write it as a chain of smaller pools", *WINDOW_POOLS)
def chain_pools(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not _is_plain_pool(node) or all(map(_within_limits, windows := windows_of(node))):
        return None
    x, steps, gain = operand(node), [], 1.0
    for window, length in zip(windows, dims(x)[2:], strict=True):
        if window.kernel == length and not window.before and window.outputs(length) == 1 and not _within_limits(window):
            padded = next_product(length, limits.POOL_WINDOW)
            window, gain = AxisWindow(padded, padded, after=padded - length), gain * padded / length
        steps.append(_two_steps(window, length, overlapping=node.op_type == "MaxPool"))
    first, second = zip(*steps, strict=True)
    if all(window == AxisWindow() for window in first):
        return None
    y = rewriter.pool(node.op_type, rewriter.pool(node.op_type, x, first), second)
    return y if node.op_type == "MaxPool" else rewriter.scale_shift(y, gain)


def _two_steps(window: AxisWindow, length: int, *, overlapping: bool) -> tuple[AxisWindow, AxisWindow]:
    """The first is within the limits. It is a window of one number where this axis can get no further."""
    if _within_limits(window):
        return window, AxisWindow()
    if (block := largest_factor(math.gcd(window.kernel, window.stride), limits.POOL_WINDOW)) > 1:
        return window.in_blocks(block, length)
    if overlapping and window.kernel not in limits.POOL_WINDOW:
        kernel = _PROVEN_CHAIN_WINDOW if window.stride == 1 else limits.POOL_WINDOW.high
        before, after = (ceil_div(pad * (kernel - 1), window.kernel - 1) for pad in (window.before, window.after))
        rest = AxisWindow(window.kernel - kernel + 1, window.stride, 1, window.before - before, window.after - after)
        return AxisWindow(kernel, before=before, after=after), rest
    if window.kernel in limits.POOL_WINDOW:
        step = largest_factor(window.stride, limits.POOL_STRIDE)
        return window._replace(stride=step), AxisWindow(stride=window.stride // step)
    return AxisWindow(), window


def _as_conv(rewriter: Rewriter, node: ir.Node, *, always: bool) -> Replacement:
    if not _is_plain_pool(node) or (not always and all(map(_within_limits, windows_of(node)))):
        return None
    y = operand(node)
    for axis, window in zip(SPATIAL_AXES, windows_of(node), strict=True):
        if window != AxisWindow():
            y = rewriter.depthwise(y, np.full(window.kernel, 1 / window.kernel), along(axis, window))
    return y


_AS_CONVOLUTION = rewrite("write it as a depthwise convolution", "AveragePool")
large_average_as_conv = _AS_CONVOLUTION(functools.partial(_as_conv, always=False))
every_average_as_conv = _AS_CONVOLUTION(functools.partial(_as_conv, always=True))


@rewrite("share the work of an equal pool", *WINDOW_POOLS)
def share_pools(rewriter: Rewriter, node: ir.Node) -> Replacement:
    for twin in operand(node).consumers():
        alike = twin is not node and twin.graph is node.graph and twin.op_type == node.op_type and is_plain(twin)
        if alike and windows_of(twin) == windows_of(node) and _options(twin) == _options(node):
            if any(pool.outputs[0].is_graph_output() for pool in (twin, node)):
                return None
            # Right after their input, the twin is ahead of every reader of either.
            rewriter.move_after(operand(node), [twin])
            return twin.outputs[0]
    return None


def _options(node: ir.Node) -> tuple[int, int]:
    return attribute(node, "ceil_mode"), attribute(node, "count_include_pad")


def reduced_axes(node: ir.Node) -> list[int]:
    rank = len(dims(node.inputs[0]))
    if node.op_type in GLOBAL_REDUCTIONS:
        return list(range(2, rank))
    given = constant(optional_input(node, 1))
    axes = attribute(node, "axes") if given is None else given.tolist()
    if not axes:
        return [] if attribute(node, "noop_with_empty_axes") else list(range(rank))
    return sorted(axis % rank for axis in axes)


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
    if dims(x)[axes[0]] > _MOST_LAYERS:
        return None
    try:
        layers = [_layer(rewriter, x, axes[0], index, _DEEPEST) for index in range(dims(x)[axes[0]])]
    except _NotAStack:
        return None
    return rewriter.reshape(rewriter.add(ACROSS_TENSORS[node.op_type], *layers), dims(node.outputs[0]))


def _layer(rewriter: Rewriter, x: ir.Value, axis: int, index: int, depth: int) -> ir.Value:
    """x at that index of the axis, without the axis."""
    shape = dims(x)
    rest = shape[:axis] + shape[axis + 1 :]
    if (numbers := constant(x)) is not None:
        return rewriter.constant(numbers.take(min(index, shape[axis] - 1), axis), f"{x.name}_layer")
    if shape[axis] == 1:
        return rewriter.reshape(x, rest)
    node = made_by(x, "Concat", "Softmax", *SHUFFLES, *POINTWISE, *ARITHMETIC)
    if node is not None and depth and is_plain(node):
        return rewriter.reshape(_through(rewriter, node, axis, index, depth - 1), rest)
    raise _NotAStack


def _through(rewriter: Rewriter, node: ir.Node, axis: int, index: int, depth: int) -> ir.Value:
    inputs, shape = list(filter(None, node.inputs)), dims(node.outputs[0])
    if node.op_type in RESHAPES:
        return _through_reshape(rewriter, node, axis, index, depth)
    if node.op_type == "Transpose":
        order = permutation(node)
        layer = _layer(rewriter, inputs[0], order[axis], index, depth)
        return rewriter.transpose(layer, [at - (at > order[axis]) for at in order if at != order[axis]])
    if node.op_type == "Concat" and axis_of(node) == axis:
        part, within = [(part, at) for part in inputs for at in range(dims(part)[axis])][index]
        return _layer(rewriter, part, axis, within, depth)
    if node.op_type == "Softmax" and axis_of(node) == axis and shape[axis] == 2:
        mine, other = (_as_image(rewriter, _layer(rewriter, inputs[0], axis, at, depth)) for at in (index, 1 - index))
        return rewriter.add("Sigmoid", rewriter.add("Sub", mine, other))
    if node.op_type in POINTWISE and has_fixed_parameters(node):
        return rewriter.copy_of(node, _layer(rewriter, inputs[0], axis, index, depth))
    if node.op_type in ARITHMETIC:
        inputs = [_of_rank(rewriter, value, len(shape)) for value in inputs]
        return rewriter.copy_of(node, *(_layer(rewriter, value, axis, index, depth) for value in inputs))
    raise _NotAStack


def _as_image(rewriter: Rewriter, x: ir.Value) -> ir.Value:
    return x if is_image(x) else rewriter.reshape(x, (*dims(x)[:1], math.prod(dims(x)[1:]), 1, 1))


def _of_rank(rewriter: Rewriter, x: ir.Value, rank: int) -> ir.Value:
    shape, numbers = (1,) * (rank - len(dims(x))) + dims(x), constant(x)
    return rewriter.reshape(x, shape) if numbers is None else rewriter.constant(numbers.reshape(shape))


def _through_reshape(rewriter: Rewriter, node: ir.Node, axis: int, index: int, depth: int) -> ir.Value:
    source, shape = operand(node), dims(node.outputs[0])
    inner = same_axis(shape, axis, dims(source))
    if inner is not None and (made_by(source, "Softmax", "Transpose") or not is_image(source)):
        return _layer(rewriter, source, inner, index, depth)
    if not axis or not is_image(source) or dims(source)[0] != shape[0]:
        raise _NotAStack
    channels, outer = dims(source)[1], math.prod(shape[1:axis])
    if channels % (outer * shape[axis]):
        raise _NotAStack
    return rewriter.add("Gather", source, np.arange(channels).reshape(outer, shape[axis], -1)[:, index].ravel(), axis=1)
