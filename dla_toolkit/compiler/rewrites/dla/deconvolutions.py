"""Transposed convolutions beyond DLA's limits, as convolutions or as plainer ones.

DLA has ConvTranspose only unpadded, undilated and in one group. At stride 1 it is a Conv with the kernel flipped.
Otherwise its pads crop the result, so they are a Slice; output_padding and dilation are zeros in the kernel; and
groups are blocks on the diagonal of a dense kernel. A stride of f * s is a stride of s that gives each of f phases
channels of its own, and then a one-hot ConvTranspose that interleaves them.
"""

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
    output_padding_of,
    parameter,
    window_attributes,
    windows_of,
)
from dla_toolkit.compiler.rewrites.dla.convolutions import axis_windows, even_parts
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, require, rewrite
from dla_toolkit.compiler.rules import judge, limits
from dla_toolkit.types import Array

_DENSE_CHANNELS = 32
"""Groups are packed into dense kernels about this wide: DLA multiplies that many channels at once anyway."""
_TRANSPOSED_SIZES = {limit.code for limit in (limits.DECONV_KERNEL, limits.DECONV_STRIDE, limits.DECONV_SQUARE)}


def _net_windows(node: ir.Node) -> list[AxisWindow]:
    """The windows, with `after` as what is cropped from the full result: negative where output_padding adds."""
    return [
        s._replace(after=s.after - extra) for s, extra in zip(windows_of(node), output_padding_of(node), strict=True)
    ]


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
    """Shorten the kernel and stride of one that is unpadded, undilated and in one group."""
    broken = {finding.rule for finding in judge(node, rewriter.target)} if is_fixed_2d(node) else set()
    if broken.isdisjoint(_TRANSPOSED_SIZES) or attribute(node, "group") > 1:
        return None
    axis, window = max(axis_windows(node), key=lambda entry: max(entry[1].kernel, entry[1].stride))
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
