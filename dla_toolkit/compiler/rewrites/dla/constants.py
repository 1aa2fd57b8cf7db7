"""Constant operands, computed from weights: the parser would make Constant layers of them, which DLA lacks.

One pixel of the other operand, times 0 plus 1, is a 1. A ConvTranspose of a 1 is its own kernel, so any small map can
be a kernel. A larger one is cut into tiles. A first ConvTranspose marks each tile's place in a channel of its own, and
a second, whose stride is the tile, draws each tile there. Along an axis on which the constant does not vary, it is
computed once and then enlarged like any other broadcast.
"""

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit.compiler.ir.axes import with_rank
from dla_toolkit.compiler.ir.query import activations, axis_of, constant, dims
from dla_toolkit.compiler.rewrites.builders import SPATIAL_AXES, is_image
from dla_toolkit.compiler.rewrites.dla.resize import expand
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, require, rewrite
from dla_toolkit.compiler.rules import limits
from dla_toolkit.types import Array

_LARGEST_TILE = limits.DECONV_SQUARE.low - 1
_MOST_MACS = 1 << 28


@rewrite("compute its constant from the weights of a ConvTranspose", "Add", "Mul", "Max", "Min", "Concat")
def constant_from_weights(rewriter: Rewriter, node: ir.Node) -> Replacement:
    computed, result = activations(node), node.outputs[0]
    if not 0 < len(computed) < len(node.inputs) or not all(map(is_image, [*computed, result])):
        return None
    is_concat = node.op_type == "Concat"
    if is_concat and axis_of(node) != 1:
        return None
    one, operands = _one(rewriter, computed[0]), []
    for value in filter(None, node.inputs):
        if (numbers := constant(value)) is not None:
            shape = dims(value) if is_concat else dims(result)
            value = expand(rewriter, _drawn(rewriter, one, _compact(numbers, shape[1])), shape)
        operands.append(value)
    return rewriter.copy_of(node, *operands)


def _one(rewriter: Rewriter, x: ir.Value) -> ir.Value:
    """Ones of shape N x 1 x 1 x 1. A Conv of zero weights and a bias would be shorter, but has no INT8 scale."""
    channels = min(dims(x)[1], limits.CHANNEL_GRID)
    pixel = rewriter.crop(x, {1: (0, channels), 2: (0, 1), 3: (0, 1)})
    return rewriter.convolve(rewriter.scale_shift(pixel, 0.0, 1.0), np.eye(1, channels)[:, :, None, None])


def _compact(numbers: Array, channels: int) -> Array:
    """The constant as C x H x W, with a side of 1 where nothing varies. A single number gets all the channels."""
    require(np.abs(numbers).max() in limits.FP16_RANGE, "its constant is beyond FP16's range")
    numbers = with_rank(numbers, 4)
    for axis in range(4):
        if np.all(numbers == (first := numbers.take([0], axis))):
            numbers = first
    require(len(numbers) == 1, "its constant differs across the batch")
    return np.broadcast_to(numbers[0], (channels, 1, 1)) if numbers.size == 1 else numbers[0]


def _drawn(rewriter: Rewriter, one: ir.Value, numbers: Array) -> ir.Value:
    channels, height, width = numbers.shape
    rows, columns = (ceil_div(side, _LARGEST_TILE) for side in (height, width))
    tile, count = [ceil_div(height, rows), ceil_div(width, columns)], rows * columns
    require(count * numbers.size <= _MOST_MACS, "its constant is too large to compute from weights")
    places = one if count == 1 else _drawn(rewriter, one, np.eye(count).reshape(count, rows, columns))
    padded = np.pad(numbers, [(0, 0), (0, rows * tile[0] - height), (0, columns * tile[1] - width)])
    tiles = padded.reshape(channels, rows, tile[0], columns, tile[1]).transpose(1, 3, 0, 2, 4)
    drawn = rewriter.add("ConvTranspose", places, tiles.reshape(count, channels, *tile), strides=tile)
    return rewriter.crop(drawn, {axis: (0, numbers.shape[axis - 1]) for axis in SPATIAL_AXES})
