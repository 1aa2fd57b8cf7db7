"""Convolutions beyond DLA's limits, cut into ones within them.

A convolution is a sum over input channels and over taps, so either can be split and the parts added. Groups are
independent, so they can be split and joined. A stride of f * s is a stride of s over blocks of f moved into channels.
"""

import bisect
import itertools
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit.compiler.ir.query import attribute, constant, dims, operand, optional_input
from dla_toolkit.compiler.rewrites.builders import (
    SPATIAL_AXES,
    AxisWindow,
    along,
    bias_of,
    is_fixed_2d,
    largest_factor,
    parameter,
    window_attributes,
    windows_of,
)
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, require, rewrite
from dla_toolkit.compiler.rules import cbuf_banks, limits

_CHANNEL_ATOM = 32
"""DLA stores channels in groups of 16 (FP16) or 32 (INT8), so parts cut there need no shifting."""
_MOST_PARTS = 256


def axis_windows(node: ir.Node) -> Iterator[tuple[int, AxisWindow]]:
    """H and W, each with its window. Nothing unless the node is a 2-D layer with constant parameters."""
    return zip(SPATIAL_AXES, windows_of(node), strict=True) if is_fixed_2d(node) else iter(())


@rewrite("move blocks of the image into channels, to shorten its stride", "Conv")
def shorten_stride(rewriter: Rewriter, node: ir.Node) -> Replacement:
    for axis, window in axis_windows(node):
        if window.stride not in limits.CONV_STRIDE:
            if dims(node.outputs[0])[axis] == 1:
                return _sum_of_taps(rewriter, node, axis, window.kernel)
            return _with_shorter_stride(rewriter, node, axis, window)
    return None


def _with_shorter_stride(rewriter: Rewriter, node: ir.Node, axis: int, window: AxisWindow) -> ir.Value:
    x, weights, windows = operand(node), parameter(node, 1), windows_of(node)
    stride = largest_factor(window.stride, limits.CONV_STRIDE)
    block = window.stride // stride
    is_cheap = weights.shape[1] == 1 or window.kernel == 1
    if is_cheap or window.dilation > 1:  # Compute too many, and drop the rest.
        y = rewriter.copy_of(node, x, **window_attributes(along(axis, window._replace(stride=stride), windows)))
        return rewriter.pool("MaxPool", y, along(axis, AxisWindow(stride=block)))
    first, second = window.in_blocks(block, dims(x)[axis])
    phases = np.expand_dims(np.tile(np.eye(block), (dims(x)[1], 1)), (1, 5 - axis))
    x = rewriter.convolve(x, phases, along(axis, first))
    taps = np.pad(np.moveaxis(weights, axis, -1), [(0, 0)] * 3 + [(0, second.kernel * block - window.kernel)])
    taps = taps.reshape(*taps.shape[:3], second.kernel, block).transpose(0, 1, 4, 2, 3)
    taps = np.moveaxis(taps.reshape(len(taps), -1, *taps.shape[3:]), -1, axis)
    return rewriter.copy_of(node, x, taps, **window_attributes(along(axis, second, windows)))


@rewrite("split its kernel, and add the parts", "Conv")
def split_kernel(rewriter: Rewriter, node: ir.Node) -> Replacement:
    for axis, window in axis_windows(node):
        if window.dilation not in limits.CONV_DILATION:
            return _sum_of_taps(rewriter, node, axis, 1)
        if window.kernel not in limits.CONV_KERNEL:
            return _sum_of_taps(rewriter, node, axis, limits.CONV_KERNEL.high)
    return None


def _sum_of_taps(rewriter: Rewriter, node: ir.Node, axis: int, most_taps: int) -> ir.Value:
    """The convolution as a sum of ones with at most so many taps along the axis.

    Each part computes only the results for which its taps reach the image, and is then padded.
    """
    x, weights, windows = operand(node), parameter(node, 1), windows_of(node)
    whole, length, outputs = windows[axis - 2], dims(x)[axis], dims(node.outputs[0])[axis]
    parts, bias = [], constant(optional_input(node, 2))
    for first_tap, end_tap in even_parts(whole.kernel, most_taps):
        window = AxisWindow(end_tap - first_tap, whole.stride, whole.dilation if end_tap - first_tap > 1 else 1)
        lead = whole.before - first_tap * whole.dilation
        first = max(0, -((window.span - 1 - lead) // window.stride))
        end = min(outputs, (length - 1 + lead) // window.stride + 1)
        if first >= end:
            continue
        start, stop = first * window.stride - lead, (end - 1) * window.stride - lead + window.span
        window = window._replace(before=max(0, -start), after=max(0, stop - length))
        window = window._replace(stride=1) if end - first == 1 else window
        covers = end - first == outputs
        taps = weights.take(range(first_tap, end_tap), axis)
        piece = rewriter.crop(x, {axis: (max(0, start), min(length, stop))})
        y = rewriter.convolve(piece, taps, along(axis, window, windows), bias if covers else None)
        parts.append(rewriter.zero_pad(y, {axis: (first, outputs - end)}))
        bias = None if covers else bias
    require(parts, "its kernel meets only padding")
    return rewriter.scale_shift(rewriter.combine("Add", parts), shift=0.0 if bias is None else bias)


def even_parts(count: int, most: int, unit: int = 1) -> list[tuple[int, int]]:
    """As few ranges as can be, of about one size, that start on multiples of `unit`."""
    units = ceil_div(count, unit)
    parts = ceil_div(units, most // unit)
    require(parts <= _MOST_PARTS, f"it would take {parts} parts")
    return list(itertools.pairwise(min(count, unit * (units * part // parts)) for part in range(parts + 1)))


@rewrite("pad its input first", "Conv")
def pad_first(rewriter: Rewriter, node: ir.Node) -> Replacement:
    excess, windows = {}, []
    for axis, window in axis_windows(node):
        most = min(window.kernel - 1, limits.CONV_PAD.high)
        excess[axis] = max(0, window.before - most), max(0, window.after - most)
        windows.append(window._replace(before=min(window.before, most), after=min(window.after, most)))
    if not any(map(any, excess.values())):
        return None
    return rewriter.copy_of(node, rewriter.zero_pad(operand(node), excess), **window_attributes(windows))


@rewrite("split it into parts that fit the convolution buffer", "Conv")
def split_for_buffer(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_fixed_2d(node):
        return None
    (rows, columns), (_, channels, _, width) = windows_of(node), dims(node.inputs[0])
    precision = rewriter.target.policy.of(node)

    def fits(count: int, height: int = rows.kernel, dilation: int = rows.dilation) -> bool:
        return cbuf_banks(count, (height, columns.kernel), width, dilation, precision) < limits.CBUF_BANKS.high

    if fits(channels) or max(channels, width) not in limits.DIMENSION:
        return None
    most = bisect.bisect_left(range(1, channels), True, key=lambda count: not fits(count))
    if most >= min(channels, _CHANNEL_ATOM // 2):
        return _split_channels(rewriter, node, most)
    # Parts of a padded kernel are padded again, which takes two rows.
    require(rows.kernel > 1 and fits(1, 2 if rows.before or rows.after else 1, 1), "its input is too wide")
    height = next((count for count in range(rows.kernel - 1, 1, -1) if fits(min(channels, _CHANNEL_ATOM), count)), 1)
    return _sum_of_taps(rewriter, node, 2, height)


def _split_channels(rewriter: Rewriter, node: ir.Node, most: int) -> ir.Value:
    x, weights, windows, groups = operand(node), parameter(node, 1), windows_of(node), attribute(node, "group")
    per_group = weights.shape[1]
    if groups == 1:
        parts, bias = [], constant(optional_input(node, 2))
        for first, end in even_parts(per_group, most, _unit(most)):
            piece = rewriter.crop(x, {1: (first, end)})
            parts.append(rewriter.convolve(piece, weights[:, first:end], windows, None if first else bias))
        return rewriter.combine("Add", parts)
    parts, outputs, most_groups = [], len(weights) // groups, max(1, most // per_group)
    for first, end in even_parts(groups, most_groups, _unit(most_groups, per_group)):
        piece = rewriter.crop(x, {1: (first * per_group, end * per_group)})
        kept = slice(first * outputs, end * outputs)
        parts.append(rewriter.convolve(piece, weights[kept], windows, bias_of(node)[kept]))
    return rewriter.concat(parts)


def _unit(most: int, channels_each: int = 1) -> int:
    """The count, up to `most`, at whose multiples the channels are best cut."""
    units = (atom // math.gcd(atom, channels_each) for atom in (_CHANNEL_ATOM, limits.CHANNEL_GRID, 1))
    return next(unit for unit in units if unit <= most)
