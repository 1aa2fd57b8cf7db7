"""Tensors of more than 8192 channels, as round a large dense layer, held as a Concat of pieces that is never built.

conv(x, w) = concat(conv(x, w[:k]), conv(x, w[k:]))        conv(concat(x, y), w) = conv(x, w[:, :k]) + conv(y, w[:, k:])

Any other layer works on each piece. Where the whole is needed, at an input, an output or a reshape, runs of channels
go into the rows, so that the numbers keep their flat order in a tensor that fits.
"""

import math

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit.compiler.ir import ops, query
from dla_toolkit.compiler.ir.axes import end_to_end
from dla_toolkit.compiler.ir.query import activations, attribute, dims, made_by, operand
from dla_toolkit.compiler.rewrites.builders import bias_of, by_channel, is_fixed_2d, is_image, parameter
from dla_toolkit.compiler.rewrites.dla.convolutions import even_parts
from dla_toolkit.compiler.rewrites.dla.moves.channels import pieces_before_concat
from dla_toolkit.compiler.rewrites.dla.moves.shuffles import copying_layer
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, is_plain, plain_producer, require, rewrite
from dla_toolkit.compiler.rules import limits
from dla_toolkit.types import Shape

_REMEDY = f"compute it in pieces of at most {limits.DIMENSION.high} channels"
_BY_CHANNEL = (*ops.POINTWISE, *ops.DLA_ARITHMETIC, *ops.WINDOW_POOLS, "BatchNormalization")


def _is_wide(value: ir.Value) -> bool:
    return is_image(value) and dims(value)[1] not in limits.DIMENSION


def _run(shape: Shape) -> int | None:
    """The fewest channels that must go into the rows together, if any number divides them and fits."""
    _, channels, height, _ = shape
    runs = range(ceil_div(channels, limits.DIMENSION.high), limits.DIMENSION.high // height + 1)
    return next((run for run in runs if channels % run == 0), None)


def _bounds(value: ir.Value) -> list[tuple[int, int]]:
    """The channels of each piece. They are the same for all tensors of one shape, so neighbours' pieces match."""
    run, most = _run(dims(value)) or 1, limits.DIMENSION.high
    unit = next(unit for unit in (math.lcm(run, 64), math.lcm(run, limits.CHANNEL_GRID), run) if unit <= most)
    return even_parts(dims(value)[1], most, unit)


def _piece(rewriter: Rewriter, x: ir.Value, start: int, stop: int) -> ir.Value:
    """These channels of a tensor, without reading the whole if it is wide."""
    if not _is_wide(x):
        return rewriter.crop(x, {1: (start, stop)})
    parts = [
        _from_rows(rewriter, source, *bounds) if _is_wide(source) else rewriter.crop(source, {1: bounds})
        for source, bounds in pieces_before_concat(x, start, stop)
    ]
    return rewriter.concat(parts)


def _from_rows(rewriter: Rewriter, x: ir.Value, start: int, stop: int) -> ir.Value:
    """These channels of a wide tensor that is an input, or a flattened image."""
    batch, channels, height, width = dims(x)
    source = operand(shuffle) if (shuffle := plain_producer(x, *ops.RESHAPES)) else x
    if is_image(source) and not _is_wide(source) and dims(source)[0] == batch and channels % dims(source)[1] == 0:
        run = channels // dims(source)[1]
    else:
        run = _run(dims(x)) or 0
        require(run, f"its {channels} channels have no factors that fit")
        source = rewriter.reshape(x, (batch, channels // run, run * height, width))
    first, end = rewriter.on_grid(source, start // run, ceil_div(stop, run))
    if (end - first) * run not in limits.DIMENSION:
        first, end = start // run, ceil_div(stop, run)
    if (end - first) * run not in limits.DIMENSION and end - first > 1:
        middle = (first + end) // 2 * run
        return rewriter.concat([_from_rows(rewriter, x, start, middle), _from_rows(rewriter, x, middle, stop)])
    require((end - first) * run in limits.DIMENSION, "one channel of the flattened image is too large")
    flat = rewriter.reshape(rewriter.crop(source, {1: (first, end)}), (batch, (end - first) * run, height, width))
    return rewriter.crop(flat, {1: (start - first * run, stop - first * run)})


@rewrite(_REMEDY, *ops.CONVOLUTIONS)
def convolve_in_pieces(rewriter: Rewriter, node: ir.Node) -> Replacement:
    x, y = operand(node), node.outputs[0]
    if not is_fixed_2d(node) or not (_is_wide(x) or _is_wide(y)):
        return None
    weights, bias, groups = parameter(node, 1), bias_of(node), attribute(node, "group")
    if groups > 1:
        return _by_groups(rewriter, node, groups)
    weights = weights if node.op_type == "Conv" else weights.swapaxes(0, 1)
    inputs = {bounds: _piece(rewriter, x, *bounds) for bounds in _bounds(x)}
    results = []
    for start, stop in _bounds(y):
        terms = []
        for (first, end), piece in inputs.items():
            kernel = weights[start:stop, first:end]
            kernel = kernel if node.op_type == "Conv" else kernel.swapaxes(0, 1)
            terms.append(rewriter.copy_of(node, piece, kernel, None if first else bias[start:stop]))
        results.append(rewriter.combine("Add", terms))
    return rewriter.concat(results)


def _by_groups(rewriter: Rewriter, node: ir.Node, groups: int) -> ir.Value:
    inputs, outputs = (dims(value)[1] // groups for value in (operand(node), node.outputs[0]))
    weights, bias = np.split(parameter(node, 1), groups), bias_of(node).reshape(groups, -1)
    most, parts = max(1, limits.DIMENSION.high // max(inputs, outputs)), []
    for first, end in even_parts(groups, most, min(most, limits.CHANNEL_GRID)):
        piece = _piece(rewriter, operand(node), first * inputs, end * inputs)
        kernel = np.concatenate(weights[first:end])
        parts.append(rewriter.copy_of(node, piece, kernel, bias[first:end].ravel(), group=end - first))
    return rewriter.concat(parts)


@rewrite(_REMEDY, *_BY_CHANNEL)
def layer_in_pieces(rewriter: Rewriter, node: ir.Node) -> Replacement:
    y, computed = node.outputs[0], activations(node)
    is_arithmetic = node.op_type in ops.DLA_ARITHMETIC
    if not all(map(_is_wide, (y, *computed))):
        return None
    if len(computed) != (len(node.inputs) if is_arithmetic else 1):
        return None
    pieces = []
    for start, stop in _bounds(y):
        inputs = [_piece(rewriter, x, start, stop) for x in computed]
        pieces.append(rewriter.copy_of(node, *inputs, *(numbers[start:stop] for numbers in by_channel(node))))
    return rewriter.concat(pieces)


@rewrite(_REMEDY, *ops.SLICES)
def slice_of_pieces(rewriter: Rewriter, node: ir.Node) -> Replacement:
    x = operand(node)
    if not is_fixed_2d(node) or not _is_wide(x):
        return None
    if node.op_type == "Split":
        return (
            [_piece(rewriter, x, *bounds) for bounds in end_to_end(node.outputs)] if query.axis_of(node) == 1 else None
        )
    batch, channels, *image = query.slice_ranges(node)
    if channels.step != 1 or len(channels) not in limits.DIMENSION:
        return None
    return rewriter.slice(_piece(rewriter, x, channels.start, channels.stop), [batch, range(len(channels)), *image])


@rewrite(_REMEDY, "Reshape", "Concat")
def join_pieces(rewriter: Rewriter, node: ir.Node) -> Replacement:
    """Join the pieces that are left, for a Reshape to an image that fits or for a Concat that is still read."""
    y = node.outputs[0]
    concat = made_by(operand(node), "Concat") if node.op_type == "Reshape" else node
    if concat is None or not is_plain(concat) or not _is_wide(x := concat.outputs[0]) or query.axis_of(concat) != 1:
        return None
    batch, channels, height, width = dims(x)
    if len(activations(concat)) < len(concat.inputs):
        return None
    if concat is not node:
        return _reshaped(rewriter, x, dims(y)) if _takes_whole_channels(y, x) else None
    readers = y.consumers()
    if not y.is_graph_output() and all(
        n.op_type == "Reshape" and _takes_whole_channels(n.outputs[0], x) for n in readers
    ):
        return None
    run = _run(dims(x)) or 0
    require(run, f"its {channels} channels have no factors that fit")
    return rewriter.reshape(_reshaped(rewriter, x, (batch, channels // run, run * height, width)), dims(y))


def _takes_whole_channels(image: ir.Value, wide: ir.Value) -> bool:
    if not is_image(image) or max(dims(image)[1:]) not in limits.DIMENSION or dims(image)[0] != dims(wide)[0]:
        return False
    return dims(wide)[1] % dims(image)[1] == 0 and dims(wide)[1] // dims(image)[1] in limits.DIMENSION


def _reshaped(rewriter: Rewriter, x: ir.Value, shape: Shape) -> ir.Value:
    batch, channels, *image = shape
    run, bounds = dims(x)[1] // channels, _bounds(x)
    if any(start % run for start, _ in bounds):
        bounds = even_parts(dims(x)[1], limits.DIMENSION.high, run)
    pieces = [rewriter.reshape(_piece(rewriter, x, a, b), (batch, (b - a) // run, *image)) for a, b in bounds]
    return rewriter.concat([copying_layer(rewriter, piece) for piece in pieces])
