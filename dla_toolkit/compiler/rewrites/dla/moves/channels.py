"""Slices and Gathers in forms that DLA lacks. Those of channels are held as Gather until they vanish into weights.

A Gather moves down through layers that treat channels alike, and a convolution reads it by reordering its weights:
conv(x[:, p], w) = conv(x, w[:, argsort(p)]). What is left is slices joined, or a one-hot 1x1 convolution.

Evenly spaced rows are a Slice and a strided pool of one number. Channels at a step are a Gather.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler import cost
from dla_toolkit.compiler.ir.axes import end_to_end
from dla_toolkit.compiler.ir.ops import POINTWISE, SLICES, WINDOW_POOLS
from dla_toolkit.compiler.ir.query import (
    activations,
    attribute,
    axis_of,
    dims,
    made_by,
    operand,
    slice_ranges,
    sole_consumer,
)
from dla_toolkit.compiler.rewrites.builders import (
    SPATIAL_AXES,
    as_range,
    bias_of,
    by_channel,
    has_fixed_parameters,
    is_fixed_2d,
    is_image,
    parameter,
)
from dla_toolkit.compiler.rewrites.dla.resize import multiply_axes, selection_matrix
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, is_plain, plain_producer, require, rewrite
from dla_toolkit.types import Array

_FOLD = "fold the reordering of channels into the weights of convolutions"


def _indices(gather: ir.Node | None) -> Array | None:
    """What a Gather of an image's channels takes."""
    if gather is None or not is_plain(gather) or not is_fixed_2d(gather) or axis_of(gather) != 1:
        return None
    indices: Array = parameter(gather, 1).astype(np.int64) % dims(gather.inputs[0])[1]
    return indices


def _gathered(value: ir.Value) -> tuple[ir.Value, Array] | None:
    gather = made_by(value, "Gather")
    indices = _indices(gather)
    return None if gather is None or indices is None else (operand(gather), indices)


def _permuted(value: ir.Value) -> tuple[ir.Value, Array] | None:
    found = _gathered(value)
    return found if found and np.array_equal(np.sort(found[1]), np.arange(dims(found[0])[1])) else None


def gather(rewriter: Rewriter, x: ir.Value, indices: Array) -> ir.Value:
    return x if np.array_equal(indices, np.arange(dims(x)[1])) else rewriter.add("Gather", x, indices, axis=1)


@rewrite(_FOLD, "Gather", "Slice", "Split")
def select_from_gather(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_fixed_2d(node) or not (found := _gathered(operand(node))):
        return None
    x, indices = found
    if node.op_type == "Slice":
        batch, channels, *image = slice_ranges(node)
        return gather(rewriter, rewriter.slice(x, [batch, range(dims(x)[1]), *image]), indices[channels])
    if axis_of(node) != 1:
        return None
    if node.op_type == "Gather":
        return gather(rewriter, x, indices[parameter(node, 1)])
    parts = [indices[start:stop] for start, stop in end_to_end(node.outputs)]
    return [gather(rewriter, x, part) for part in parts] if all(map(len, parts)) else None


@rewrite(_FOLD, "Concat")
def gather_after_concat(rewriter: Rewriter, node: ir.Node) -> Replacement:
    parts = activations(node)
    if not is_image(node.outputs[0]) or axis_of(node) != 1 or len(parts) != len(node.inputs):
        return None
    found = [_gathered(part) for part in parts]
    if not any(found):
        return None
    pairs = [pair or (part, np.arange(dims(part)[1])) for pair, part in zip(found, parts, strict=True)]
    sources = list(dict.fromkeys(source for source, _ in pairs))
    starts = {source: start for source, (start, _) in zip(sources, end_to_end(sources), strict=True)}
    indices = np.concatenate([starts[source] + taken for source, taken in pairs])
    return gather(rewriter, rewriter.concat(sources), indices)


@rewrite(_FOLD, *POINTWISE, *WINDOW_POOLS, "BatchNormalization")
def gather_after_layer(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_fixed_2d(node) or not sole_consumer(operand(node)) or not (found := _permuted(operand(node))):
        return None
    x, indices = found
    y = rewriter.copy_of(node, x, *(numbers[np.argsort(indices)] for numbers in by_channel(node)))
    return gather(rewriter, y, indices)


@rewrite(_FOLD, "Gather")
def fold_into_previous_conv(rewriter: Rewriter, node: ir.Node) -> Replacement:
    x, indices = operand(node), _indices(node)
    return None if indices is None or not sole_consumer(x) else take_from_previous_conv(rewriter, x, indices)


def _previous_conv(x: ir.Value) -> tuple[ir.Node, ir.Node] | None:
    """The Conv and the layer that made x, if that is the Conv or its activation."""
    layer = plain_producer(x, "Conv", *POINTWISE)
    if layer is None or not is_fixed_2d(layer):
        return None
    conv = layer if layer.op_type == "Conv" else made_by(layer.inputs[0], "Conv")
    if conv is None or not is_fixed_2d(conv) or attribute(conv, "group") > 1:
        return None
    return (conv, layer) if conv is layer or sole_consumer(conv.outputs[0]) else None


def take_from_previous_conv(rewriter: Rewriter, x: ir.Value, indices: Array) -> ir.Value | None:
    """These channels of x, computed anew, if a Conv and at most an activation made it."""
    if (found := _previous_conv(x)) is None:
        return None
    conv, layer = found
    y = rewriter.copy_of(conv, operand(conv), parameter(conv, 1)[indices], bias_of(conv)[indices])
    return y if layer is conv else rewriter.copy_of(layer, y)


@rewrite("take its channels with a convolution", "Gather")
def scattered_by_conv(rewriter: Rewriter, node: ir.Node) -> Replacement:
    """Take scattered channels where they are: through a series of channel shuffles their runs would multiply."""
    x, indices = operand(node), _indices(node)
    if indices is None or len(taken := np.unique(indices)) == dims(x)[1]:
        return None
    if any(reader.op_type in ("Gather", *SLICES) for reader in node.successors()):
        return None
    return None if _slices_beat_conv(rewriter, x, taken) else take_by_conv(rewriter, x, indices)


@rewrite("slice out the channels that it takes", "Gather")
def narrow_gather(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if (indices := _indices(node)) is None:
        return None
    taken, order = np.unique(indices, return_inverse=True)
    if len(taken) == dims(node.inputs[0])[1]:
        return None
    sliced = _by_slices(rewriter, operand(node), taken)
    return take_by_conv(rewriter, operand(node), indices) if sliced is None else gather(rewriter, sliced, order)


@rewrite(_FOLD, "Conv")
def fold_into_next_conv(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_fixed_2d(node) or not (found := _permuted(operand(node))):
        return None
    (x, indices), groups, weights = found, attribute(node, "group"), parameter(node, 1)
    if weights.shape[1] == 1 and groups > 1:
        outputs = np.arange(len(weights)).reshape(groups, -1)
        rows = outputs[np.argsort(indices)].ravel()
        return gather(rewriter, rewriter.copy_of(node, x, weights[rows], bias_of(node)[rows]), np.argsort(rows))
    # A group must get its own channels, but in any order.
    order = np.argsort(indices.reshape(groups, -1))
    sliced = _by_slices(rewriter, x, np.sort(indices.reshape(groups, -1)).ravel())
    if sliced is None:
        return None
    if sole_consumer(operand(node)):
        rewriter.record_alias(operand(node), sliced, same_order=False)
    by_group = weights.reshape(groups, -1, *weights.shape[1:])
    reordered = np.concatenate([kernels[:, within] for kernels, within in zip(by_group, order, strict=True)])
    return rewriter.copy_of(node, sliced, reordered)


@rewrite("write it with slices, or as a one-hot convolution", "Gather")
def gather_explicitly(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if (indices := _indices(node)) is None:
        return None
    sliced = _by_slices(rewriter, operand(node), indices)
    return take_by_conv(rewriter, operand(node), indices) if sliced is None else sliced


def take_by_conv(rewriter: Rewriter, x: ir.Value, indices: Array) -> ir.Value:
    """These channels of x, by a one-hot convolution: of the blocks that hold them, or of all x if that is no slower."""

    def one_hot(source: ir.Value, taken: Array) -> ir.Value:
        weights = np.equal.outer(taken, np.arange(dims(source)[1])).astype(np.float32)
        return rewriter.convolve(source, weights[:, :, None, None])

    start, whole = len(rewriter.added), one_hot(x, indices)
    first, end = rewriter.on_grid(x, int(indices.min()), int(indices.max()) + 1)
    if end - first == dims(x)[1]:
        return whole
    part = one_hot(rewriter.crop(x, {1: (first, end)}), indices - first)
    conv, *sliced = rewriter.added[start:]
    return whole if rewriter.fits(conv) and cost.is_faster([conv], sliced, rewriter.target.policy) else part


def _pieces(x: ir.Value, indices: Array) -> Iterator[tuple[ir.Value, tuple[int, int]]]:
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return (piece for run in runs for piece in pieces_before_concat(x, int(run[0]), int(run[-1]) + 1))


def _slices_beat_conv(rewriter: Rewriter, x: ir.Value, indices: Array) -> bool:
    """Whether slices take these channels sooner than one convolution does.

    A piece that cuts through a block of channels takes a one-hot convolution, unless a Conv can make it.
    """

    def ms(source: ir.Value, result: ir.Value) -> float:
        return cost.layers(_nodes_between(source, result), rewriter.target.policy)

    if np.all(np.diff(indices) == 1):
        return True
    left = ms(x, take_by_conv(rewriter, x, indices))
    for source, bounds in _pieces(x, indices):
        if rewriter.on_grid(source, *bounds) != bounds and not _previous_conv(source):
            left -= ms(source, take_by_conv(rewriter, source, np.arange(*bounds)))
        left -= 2 * ms(source, rewriter.crop(source, {1: bounds}))  # The Concat copies it again.
        if left < 0:
            return False
    return True


def _nodes_between(x: ir.Value, result: ir.Value) -> list[ir.Node]:
    node = result.producer()
    return [] if result is x or node is None else [*_nodes_between(x, operand(node)), node]


def _by_slices(rewriter: Rewriter, x: ir.Value, indices: Array) -> ir.Value | None:
    """These channels of x as joined slices, or None where one convolution would be faster."""
    if np.array_equal(indices, np.arange(dims(x)[1])):
        return x
    if not _slices_beat_conv(rewriter, x, indices):
        return None
    return rewriter.concat([rewriter.crop(source, {1: bounds}) for source, bounds in _pieces(x, indices)])


def pieces_before_concat(x: ir.Value, start: int, stop: int) -> Iterator[tuple[ir.Value, tuple[int, int]]]:
    """Where a run of channels was before it was joined to others, so that the Concat is not needed."""
    waiting = [(x, start, stop)]
    while waiting:
        x, start, stop = waiting.pop()
        concat = plain_producer(x, "Concat")
        parts = activations(concat) if concat and axis_of(concat) == 1 else []
        if concat is None or len(parts) != len(concat.inputs):
            yield x, (start, stop)
            continue
        for part, (first, end) in zip(parts[::-1], end_to_end(parts)[::-1], strict=True):
            if first < stop and start < end:
                waiting.append((part, max(start, first) - first, min(stop, end) - first))


@rewrite("remove it, since it changes nothing", "Concat", "Split", "Slice")
def drop_no_op(rewriter: Rewriter, node: ir.Node) -> Replacement:
    x = operand(node)
    if dims(x) != dims(node.outputs[0]) or len(node.outputs) > 1:
        return None
    if node.op_type == "Slice" and (
        not has_fixed_parameters(node) or any(r != range(len(r)) for r in slice_ranges(node))
    ):
        return None
    return x


@rewrite("write it as a Slice", "Gather")
def gather_as_slice(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not has_fixed_parameters(node):
        return None
    x, axis = operand(node), axis_of(node)
    indices = parameter(node, 1).astype(np.int64).ravel() % dims(x)[axis]
    if kept := as_range(indices):
        y = rewriter.slice(x, [kept if at == axis else range(length) for at, length in enumerate(dims(x))])
    elif parameter(node, 1).ndim != 1:
        y = rewriter.copy_of(node, x, indices)
    else:
        return None
    return rewriter.reshape(y, dims(node.outputs[0]))


@rewrite("take its steps with a pool or a convolution", "Slice")
def slice_without_steps(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_fixed_2d(node) or all(kept.step == 1 for kept in slice_ranges(node)):
        return None
    x = operand(node)
    batch, channels, *image = (kept if len(kept) > 1 else range(kept[0], kept[0] + 1) for kept in slice_ranges(node))
    require(batch == range(dims(x)[0]), "it slices the batch")
    if channels.step == 1:
        x, channels = rewriter.crop(x, {1: (channels.start, channels.stop)}), range(len(channels))
    if all(kept.step > 0 for kept in image):
        y = rewriter.pick(x, *image)
    else:
        matrices = [selection_matrix(kept, length) for kept, length in zip(image, dims(x)[2:], strict=True)]
        y = multiply_axes(rewriter, node, x, matrices)
    return gather(rewriter, y, np.array(channels))


@rewrite("write it as a matrix product", "Gather")
def gather_rows_or_columns(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_fixed_2d(node) or axis_of(node) not in SPATIAL_AXES:
        return None
    shape = dims(node.inputs[0])
    taken = [parameter(node, 1) % shape[axis] if axis == axis_of(node) else range(shape[axis]) for axis in SPATIAL_AXES]
    return multiply_axes(rewriter, node, operand(node), list(map(selection_matrix, taken, shape[2:])))
