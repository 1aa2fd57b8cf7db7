"""Convolutions beyond DLA's limits, cut into ones within them.

A convolution is a sum over input channels and over taps, so either can be split and the parts added. Groups are
independent, so they can be split and joined. A stride of f * s is a stride of s over blocks of f moved into channels.

DLA has ConvTranspose only unpadded, undilated and in one group. At stride 1 it is a Conv with the kernel flipped.
Otherwise its pads crop the result, so they are a Slice; output_padding and dilation are zeros in the kernel; and
groups are blocks on the diagonal of a dense kernel. A stride of f * s is a stride of s that gives each of f phases
channels of its own, and then a one-hot ConvTranspose that interleaves them.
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
from dla_toolkit.compiler.rules import cbuf_banks, judge, limits
from dla_toolkit.types import Array

_CHANNEL_ATOM = 32
"""DLA stores channels in groups of 16 (FP16) or 32 (INT8), so parts cut there need no shifting."""
_MOST_PARTS = 256
_DENSE_CHANNELS = 32
"""Groups are packed into dense kernels about this wide: DLA multiplies that many channels at once anyway."""

_TRANSPOSED_SIZES = {limit.code for limit in (limits.DECONV_KERNEL, limits.DECONV_STRIDE, limits.DECONV_SQUARE)}


def _axes(node: ir.Node) -> Iterator[tuple[int, AxisWindow]]:
    return zip(SPATIAL_AXES, windows_of(node), strict=True) if is_fixed_2d(node) else iter(())


@rewrite("move blocks of the image into channels, to shorten its stride", "Conv")
def shorten_stride(rewriter: Rewriter, node: ir.Node) -> Replacement:
    for axis, window in _axes(node):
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
    for axis, window in _axes(node):
        if window.dilation not in limits.CONV_DILATION:
            return _sum_of_taps(rewriter, node, axis, 1)
        if window.kernel not in limits.CONV_KERNEL:
            return _sum_of_taps(rewriter, node, axis, limits.CONV_KERNEL.high)
    return None


def _sum_of_taps(rewriter: Rewriter, node: ir.Node, axis: int, most_taps: int) -> ir.Value:
    """Each part computes only the results for which its taps reach the image, and is then padded."""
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
    for axis, window in _axes(node):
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


def _net_windows(node: ir.Node) -> list[AxisWindow]:
    """With `after` as what is cropped from the full result: negative where output_padding goes beyond it."""
    axes = zip(windows_of(node), dims(node.inputs[0])[2:], dims(node.outputs[0])[2:], strict=True)
    return [s._replace(after=(length - 1) * s.stride + s.span - s.before - outputs) for s, length, outputs in axes]


@rewrite("write it as a convolution with the kernel flipped", "ConvTranspose")
def unstrided_as_conv(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_fixed_2d(node) or any(window.stride > 1 for window in windows_of(node)) or rewriter.fits(node):
        return None
    windows = [s._replace(before=s.span - 1 - s.before, after=s.span - 1 - s.after) for s in _net_windows(node)]
    if any(min(window.before, window.after) < 0 for window in windows):
        return None
    weights = parameter(node, 1)
    grouped = weights.reshape(attribute(node, "group"), -1, *weights.shape[1:]).swapaxes(1, 2)
    flipped = grouped.reshape(-1, *grouped.shape[2:])[:, :, ::-1, ::-1]
    return rewriter.convolve(operand(node), flipped, windows, constant(optional_input(node, 2)))


@rewrite("compute it unpadded, and slice off the border", "ConvTranspose")
def unpad_and_slice(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_fixed_2d(node):
        return None
    windows, weights = _net_windows(node), parameter(node, 1)
    if not any(s.before or s.after or s.dilation > 1 for s in windows) and not any(
        attribute(node, "output_padding", ())
    ):
        return None
    rows, columns = windows
    plain = [AxisWindow(window.span + max(0, -window.after), window.stride) for window in windows]
    spaced = np.zeros((*weights.shape[:2], plain[0].kernel, plain[1].kernel), np.float32)
    spaced[:, :, : rows.span : rows.dilation, : columns.span : columns.dilation] = weights
    y = rewriter.copy_of(node, operand(node), spaced, **window_attributes(plain))
    shape = dims(node.outputs[0])
    return rewriter.crop(y, {a: (s.before, s.before + shape[a]) for a, s in zip(SPATIAL_AXES, windows, strict=True)})


@rewrite("write its groups as dense kernels", "ConvTranspose")
def ungroup(rewriter: Rewriter, node: ir.Node) -> Replacement:
    groups = attribute(node, "group")
    if groups == 1 or not is_fixed_2d(node):
        return None
    weights, bias = parameter(node, 1), bias_of(node).reshape(groups, -1)
    grouped = weights.reshape(groups, -1, *weights.shape[1:])
    inputs = grouped.shape[1]
    parts, together = [], max(1, _DENSE_CHANNELS // inputs)
    for first in range(0, groups, together):
        end = min(groups, first + together)
        x = rewriter.crop(operand(node), {1: (first * inputs, end * inputs)})
        parts.append(rewriter.copy_of(node, x, _block_diagonal(grouped[first:end]), bias[first:end].ravel(), group=1))
    return rewriter.concat(parts)


@rewrite("write it in two steps, or in parts, with smaller kernels and strides", "ConvTranspose")
def shorten_transposed(rewriter: Rewriter, node: ir.Node) -> Replacement:
    """Once it is unpadded, undilated and in one group."""
    broken = {finding.rule for finding in judge(node, rewriter.target)} if is_fixed_2d(node) else set()
    if broken.isdisjoint(_TRANSPOSED_SIZES) or attribute(node, "group") > 1:
        return None
    axis, window = max(_axes(node), key=lambda entry: max(entry[1].kernel, entry[1].stride))
    if window.stride > 1 and dims(node.inputs[0])[axis] == 1:
        stated = window_attributes(along(axis, window._replace(stride=1), windows_of(node)))
        return rewriter.copy_of(node, operand(node), **stated)
    phases = next((count for count in range(2, limits.DECONV_STRIDE.high + 1) if window.stride % count == 0), 0)
    if phases:
        return _by_phases(rewriter, node, axis, phases)
    require(window.stride == 1, f"its stride of {window.stride} has no factor that fits")
    x, length, parts = operand(node), dims(node.outputs[0])[axis], []
    for first, end in even_parts(window.kernel, limits.DECONV_SQUARE.low - 1):
        stated = window_attributes(along(axis, AxisWindow(end - first), windows_of(node)))
        y = rewriter.copy_of(node, x, parameter(node, 1).take(range(first, end), axis), None, **stated)
        parts.append(rewriter.zero_pad(y, {axis: (first, length - first - dims(y)[axis])}))
    return rewriter.scale_shift(rewriter.combine("Add", parts), shift=bias_of(node))


def _by_phases(rewriter: Rewriter, node: ir.Node, axis: int, phases: int) -> ir.Value:
    weights, windows = np.moveaxis(parameter(node, 1), axis, -1), windows_of(node)
    inputs, outputs, across, kernel = weights.shape
    short = AxisWindow(ceil_div(kernel, phases), windows[axis - 2].stride // phases)
    taps = np.pad(weights, [(0, 0)] * 3 + [(0, -kernel % phases)]).reshape(inputs, outputs, across, -1, phases)
    taps = np.moveaxis(taps.transpose(0, 1, 4, 2, 3).reshape(inputs, outputs * phases, across, -1), -1, axis)
    y = rewriter.copy_of(node, operand(node), taps, None, **window_attributes(along(axis, short, windows)))
    one_hot = np.expand_dims(np.eye(outputs * phases).reshape(-1, outputs, phases), 5 - axis)
    y = rewriter.copy_of(node, y, one_hot, bias_of(node), **window_attributes(along(axis, AxisWindow(phases, phases))))
    return rewriter.crop(y, {axis: (0, dims(node.outputs[0])[axis])})


def _block_diagonal(grouped: Array) -> Array:
    groups, inputs, outputs, *kernel = grouped.shape
    dense = np.zeros((groups, inputs, groups, outputs, *kernel), np.float32)
    dense[range(groups), :, range(groups)] = grouped
    return dense.reshape(groups * inputs, groups * outputs, *kernel)
