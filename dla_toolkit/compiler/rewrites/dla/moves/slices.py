"""Slices in the form that is surest to build: with INT32 indices, and cutting channels only at multiples of 16.

Channels off that grid are taken where they are made or read, by the first of these that applies:

concat(x, y)[:, a:b] = concat(x[:, a:], y[:, : b - len(x)])         f(conv(x, w))[:, a:b] = f(conv(x, w[a:b]))
conv(x[:, a:b], w) = conv(x[:, A:B], w with zeros round it), for A and B on the grid         a one-hot 1x1 convolution
"""

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.axes import end_to_end
from dla_toolkit.compiler.ir.ops import SLICES
from dla_toolkit.compiler.ir.query import attribute, dims, made_by, operand, slice_ranges, sole_consumer
from dla_toolkit.compiler.rewrites.builders import SPATIAL_AXES, has_fixed_parameters, is_fixed_2d, parameter
from dla_toolkit.compiler.rewrites.dla.moves.channels import pieces_before_concat, take_by_conv, take_from_previous_conv
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, is_plain, require, rewrite
from dla_toolkit.compiler.rules import cbuf_banks, limits
from dla_toolkit.compiler.rules.layers import cuts_off_grid
from dla_toolkit.compiler.rules.parser import has_static_indices

_BANDS = (128, 64, 32, 16)
"""How many channels one one-hot convolution takes: the most that fits the buffer. Its work grows with the square."""
_BY_CONV = "take its channels with a convolution"


@rewrite("give it INT32 indices", "Slice")
def int32_indices(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not has_fixed_parameters(node) or has_static_indices(node):
        return None
    return rewriter.copy_of(node, operand(node), *rewriter.slice_indices(operand(node), slice_ranges(node)))


@rewrite(_BY_CONV, "Split")
def split_as_slices(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_fixed_2d(node) or not cuts_off_grid(node) or not all(dims(part)[1] for part in node.outputs):
        return None
    return [rewriter.crop(operand(node), {1: bounds}) for bounds in end_to_end(node.outputs)]


def _off_grid(node: ir.Node | None) -> dict[int, tuple[int, int]] | None:
    """The bounds of C, H and W, for a Slice that has no other fault than where it cuts channels."""
    if node is None or not is_plain(node) or not is_fixed_2d(node) or not cuts_off_grid(node):
        return None
    batch, *others = slice_ranges(node)
    if batch != range(dims(node.inputs[0])[0]) or any(kept.step != 1 for kept in others):
        return None
    return {axis: (kept.start, kept.stop) for axis, kept in enumerate(others, 1)}


@rewrite(_BY_CONV, "Slice")
def slice_at_the_source(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if (bounds := _off_grid(node)) is None:
        return None
    x, image = operand(node), {axis: bounds[axis] for axis in SPATIAL_AXES}
    pieces = list(pieces_before_concat(x, *bounds[1]))
    if pieces[0][0] is not x:
        parts = [rewriter.crop(source, {1: channels, **image}) for source, channels in pieces]
        # An output needs a layer of its own.
        return None if node.outputs[0].is_graph_output() and parts == [pieces[0][0]] else rewriter.concat(parts)
    if x.is_graph_output() or any(reader.op_type not in SLICES for reader in x.consumers()):
        return None  # All its channels are still needed, and these would be computed twice.
    taken = take_from_previous_conv(rewriter, x, np.arange(*bounds[1]))
    return None if taken is None else rewriter.crop(taken, image)


@rewrite("let it read whole blocks of channels, with zero weights for the extra ones", "Conv", "ConvTranspose")
def widen_slice(rewriter: Rewriter, node: ir.Node) -> Replacement:
    narrow = made_by(node.inputs[0], "Slice")
    if narrow is None or not is_fixed_2d(node) or attribute(node, "group") > 1 or not sole_consumer(operand(node)):
        return None
    if (bounds := _off_grid(narrow)) is None:
        return None
    (start, stop), (first, end) = bounds[1], rewriter.on_grid(operand(narrow), *bounds[1])
    zeros = [(0, 0)] * 4
    zeros[node.op_type == "Conv"] = (start - first, end - stop)
    wide = rewriter.crop(operand(narrow), {**bounds, 1: (first, end)})
    copy = rewriter.copy_node(node, wide, np.pad(parameter(node, 1), zeros))
    return copy.outputs[0] if rewriter.fits(copy) else None


@rewrite(_BY_CONV, "Slice")
def slice_by_conv(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if (bounds := _off_grid(node)) is None:
        return None
    x, (start, stop) = rewriter.crop(operand(node), {axis: bounds[axis] for axis in SPATIAL_AXES}), bounds[1]
    precision = rewriter.target.policy.of(node)

    def fits(band: int) -> bool:
        read = min(band + limits.CHANNEL_GRID, dims(x)[1])
        return cbuf_banks(read, (1, 1), dims(x)[3], 1, precision) < limits.CBUF_BANKS.high

    band = next(filter(fits, _BANDS), 0)
    require(band, "it is too wide for a convolution")
    taken = np.split(np.arange(start, stop), range(band, stop - start, band))
    return rewriter.concat([take_by_conv(rewriter, x, indices) for indices in taken])
