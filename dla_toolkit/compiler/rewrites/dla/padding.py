"""Pad, which DLA lacks, and Concat along rows or columns, which is a sum of padded parts.

Zeros merge into the padding of the next convolution or pool. Otherwise they come from a depthwise convolution whose
kernel is a single 1: its own padding shifts the image into a larger frame. Negative pads are a Slice.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.axes import end_to_end
from dla_toolkit.compiler.ir.intervals import interval_of
from dla_toolkit.compiler.ir.ops import WINDOW_POOLS
from dla_toolkit.compiler.ir.query import (
    activations,
    attribute,
    axis_of,
    constant,
    dims,
    operand,
    optional_input,
)
from dla_toolkit.compiler.rewrites import builders
from dla_toolkit.compiler.rewrites.dla.resize import multiply_axes, selection_matrix
from dla_toolkit.compiler.rewrites.driver import (
    Decline,
    Replacement,
    Rewriter,
    plain_producer,
    require,
    rewrite,
)
from dla_toolkit.compiler.rules import cbuf_banks, limits
from dla_toolkit.types import Array

_MOST_TAPS_AT_ONCE = 9
"""Beyond this, rows and columns are padded by separate convolutions."""
_MOST_JOINED_LENGTH = 256


def _amounts(pad: ir.Node) -> Array:
    """A Pad's amounts, with a row for each axis: before, after."""
    return builders.parameter(pad, 1).reshape(2, -1).T


def _fill(pad: ir.Node) -> float | None:
    """The number that a Pad fills in, or None if it repeats its input."""
    if attribute(pad, "mode") != "constant":
        return None
    value = constant(optional_input(pad, 2))
    return 0.0 if value is None or not value.size else float(value.item())


@rewrite("merge the padding into the layer after it", "Conv", *WINDOW_POOLS)
def merge_padding(rewriter: Rewriter, node: ir.Node) -> Replacement:
    pad = plain_producer(node.inputs[0], "Pad")
    if pad is None or not builders.is_fixed_2d(pad) or not builders.is_fixed_2d(node):
        return None
    amounts, fill, windows = _amounts(pad), _fill(pad), builders.windows_of(node)
    if fill is None or amounts[:2].any() or amounts.min() < 0 or attribute(node, "ceil_mode"):
        return None
    changed = {}
    if node.op_type == "MaxPool":
        harmless = fill < -limits.FP16_RANGE.high or (fill <= 0 and interval_of(operand(pad), WINDOW_POOLS).low >= 0)
    elif node.op_type == "AveragePool":
        harmless = fill == 0 and (attribute(node, "count_include_pad") or not any(s.before or s.after for s in windows))
        changed["count_include_pad"] = 1
    else:
        harmless = fill == 0
    wider = [
        window._replace(before=window.before + before, after=window.after + after)
        for window, (before, after) in zip(windows, amounts[2:].tolist(), strict=True)
    ]
    if not harmless or any(max(window.before, window.after) >= window.kernel for window in wider):
        return None
    return rewriter.copy_of(node, operand(pad), **builders.window_attributes(wider), **changed)


@rewrite("pad with a convolution", "Pad")
def pad_by_conv(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not builders.is_fixed_2d(node):
        return None
    x, amounts, fill = operand(node), _amounts(node), _fill(node)
    require(not amounts[0].any(), "it pads the batch")
    taken, added = -np.minimum(amounts, 0), np.maximum(amounts, 0).tolist()
    require(np.all(taken.sum(axis=1) < dims(x)), "it crops the whole input away")
    x = rewriter.crop(x, {axis: (int(cut[0]), dims(x)[axis] - int(cut[1])) for axis, cut in enumerate(taken)})
    if not np.any(added):
        return x
    if fill is None:
        require(not any(added[1]), "it repeats channels")
        return multiply_axes(
            rewriter, node, x, [_border_matrix(node, dims(x)[a], added[a]) for a in builders.SPATIAL_AXES]
        )
    # x - fill must keep x's precision in FP16.
    require(abs(fill) <= 1, f"it fills with {fill:g}")
    y = _pad_rows_and_columns(rewriter, node, rewriter.scale_shift(x, shift=-fill), *added[2:])
    return rewriter.scale_shift(_pad_channels(rewriter, y, *added[1]), shift=fill)


def _border_matrix(pad: ir.Node, length: int, amounts: list[int]) -> Array:
    if (mode := attribute(pad, "mode")) not in ("reflect", "edge"):
        raise Decline(f"its mode is {mode}")
    return selection_matrix(np.pad(np.arange(length), amounts, mode), length)


def _pad_channels(rewriter: Rewriter, x: ir.Value, before: int, after: int) -> ir.Value:
    def zeros(count: int) -> list[ir.Value]:
        return [rewriter.convolve(rewriter.crop(x, {1: (0, 1)}), np.zeros((count, 1, 1, 1)))] if count else []

    return rewriter.concat([*zeros(before), x, *zeros(after)])


def _pad_rows_and_columns(
    rewriter: Rewriter, node: ir.Node, x: ir.Value, rows: list[int], columns: list[int]
) -> ir.Value:
    if 1 < (sum(rows) + 1) * (sum(columns) + 1) <= _MOST_TAPS_AT_ONCE:
        return _shift(rewriter, x, rows, columns)
    for axis, (before, after) in zip(builders.SPATIAL_AXES, (rows, columns), strict=True):
        most = (_tallest_kernel(rewriter, node, x) if axis == 2 else limits.CONV_KERNEL.high) - 1
        while before or after:
            step = min(before, most), min(after, most - min(before, most))
            x = _shift(rewriter, x, *((step, (0, 0)) if axis == 2 else ((0, 0), step)))
            before, after = before - step[0], after - step[1]
    return x


def _tallest_kernel(rewriter: Rewriter, node: ir.Node, x: ir.Value) -> int:
    """The height of the tallest kernel that fits the convolution buffer, and at least 2."""
    _, channels, _, width = dims(x)
    precision = rewriter.target.policy.of(node)
    heights = range(limits.CONV_KERNEL.high, 2, -1)
    return next((h for h in heights if cbuf_banks(channels, (h, 1), width, 1, precision) < limits.CBUF_BANKS.high), 2)


def _shift(rewriter: Rewriter, x: ir.Value, rows: Sequence[int], columns: Sequence[int]) -> ir.Value:
    windows = [builders.AxisWindow(sum(pads) + 1, before=sum(pads), after=sum(pads)) for pads in (rows, columns)]
    taps = np.zeros([window.kernel for window in windows])
    taps[rows[1], columns[1]] = 1
    return rewriter.depthwise(x, taps, windows)


@rewrite("pad each part to the whole size, and add them", "Concat")
def concat_as_sum(rewriter: Rewriter, node: ir.Node) -> Replacement:
    axis, parts = axis_of(node), activations(node)
    if not builders.is_image(node.outputs[0]) or axis not in builders.SPATIAL_AXES or len(parts) != len(node.inputs):
        return None
    require(rewriter.precedes_work(node), "no convolution follows it, so the host does it better")
    length = dims(node.outputs[0])[axis]
    require(length <= _MOST_JOINED_LENGTH, "it is too long to write as a sum of padded parts")
    places = zip(parts, end_to_end(parts, axis), strict=True)
    return rewriter.combine(
        "Add", [rewriter.zero_pad(x, {axis: (start, length - stop)}) for x, (start, stop) in places]
    )
