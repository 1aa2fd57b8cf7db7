"""Pools beyond DLA's limits.

Blocks that the window and the stride share are pooled first: 56 = 8 x 7. Maxima overlap freely: 9 = 5 then 5. An
average is also a depthwise convolution. ceil_mode is padding at the end. An average that leaves out its padding is
one that counts it, times window / count.
"""

import functools
import math

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit.compiler.ir.ops import WINDOW_POOLS
from dla_toolkit.compiler.ir.query import attribute, dims, operand
from dla_toolkit.compiler.rewrites.builders import (
    SPATIAL_AXES,
    AxisWindow,
    along,
    is_fixed_2d,
    largest_factor,
    next_product,
    windows_of,
)
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, is_plain, require, rewrite
from dla_toolkit.compiler.rules import limits
from dla_toolkit.types import Array

_PROVEN_CHAIN_WINDOW = 5
"""Chains of 5x5 pools are known to build, and the 5, 9 and 13 of a pyramid then share their first links."""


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
    """Whether it has neither ceil_mode nor dilation, as after `explicit_padding`."""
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
    """The window as two in a row. The first is within the limits, and of one number if nothing can be done."""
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
