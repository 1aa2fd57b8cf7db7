"""Moves of blocks of pixels into channels and back: Flatten, SpaceToDepth, Focus and DepthToSpace.

They are found by tracing, however they were exported. Such a move is a convolution whose kernel and stride are the
block and whose weights are one-hot, so next to a real convolution it only rearranges the weights.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.ops import PERMUTATIONS, SHUFFLES
from dla_toolkit.compiler.ir.query import (
    attribute,
    dims,
    operand,
    size,
    slice_ranges,
    sole_consumer,
)
from dla_toolkit.compiler.rewrites.builders import (
    AxisWindow,
    bias_of,
    is_fixed_2d,
    is_image,
    parameter,
    window_attributes,
    windows_of,
)
from dla_toolkit.compiler.rewrites.dla.moves.shuffles import can_stay
from dla_toolkit.compiler.rewrites.dla.moves.tracing import mover, positions, takes_channels
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, plain_producer, require, rewrite
from dla_toolkit.compiler.rules import limits
from dla_toolkit.types import Array, Shape

_MOST_ONE_HOT_WEIGHTS = 1 << 24


class _Move(NamedTuple):
    """Channel k of the deep tensor is entry `places[k]` of a block of the wide one, flattened as (C, rows, columns)."""

    source: ir.Value
    block: tuple[int, int]
    places: Array
    deepens: bool

    @property
    def windows(self) -> list[AxisWindow]:
        """The block as windows. One that is the whole image needs no stride."""
        shape = dims(self.source)[2:]
        single = [length == (side if self.deepens else 1) for length, side in zip(shape, self.block, strict=True)]
        return [AxisWindow(side, 1 if alone else side) for side, alone in zip(self.block, single, strict=True)]


def _sources(value: ir.Value) -> Iterator[ir.Value]:
    """The images that the value may be a rearrangement of, nearest first."""
    while node := mover(value, *PERMUTATIONS, "Concat"):
        value = operand(node)
        if node.op_type == "Concat":
            if not (cut := mover(value, "Slice")) or all(kept.step == 1 for kept in slice_ranges(cut)):
                return
            while cut := mover(value, "Slice"):
                value = operand(cut)
                yield value
        elif is_image(value):
            yield value


def _in_blocks(wide: Array, deep: Shape) -> Array:
    """The wide array with each block moved into channels, in the order of `_Move.places`."""
    n, c, h, w = wide.shape
    return wide.reshape(n, c, deep[2], h // deep[2], deep[3], w // deep[3]).transpose(0, 1, 3, 5, 2, 4).reshape(deep)


def _move_to(value: ir.Value) -> _Move | None:
    """The move that gives this image, from as far back as there is one."""
    for source in reversed(list(_sources(value)) if is_image(value) else []):
        deepens = dims(value)[1] >= dims(source)[1]
        wide, deep = (dims(source), dims(value)) if deepens else (dims(value), dims(source))
        if len(wide) != 4 or len(deep) != 4 or size(source) != size(value):
            continue
        if wide[0] != deep[0] or wide[2] % deep[2] or wide[3] % deep[3]:
            continue
        if (actual := positions(value, [source])) is None:
            continue
        in_source = np.arange(actual.size, dtype=np.int32).reshape(dims(source))
        blocks, channels = (_in_blocks(in_source, deep), actual) if deepens else (_in_blocks(actual, deep), in_source)
        places = np.empty(deep[1], np.int64)
        places[np.argsort(channels[0, :, 0, 0])] = np.argsort(blocks[0, :, 0, 0])
        if takes_channels(channels, blocks, places):
            return _Move(source, (wide[2] // deep[2], wide[3] // deep[3]), places, deepens)
    return None


def _is_part_of_longer_move(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(
        reader.op_type in SHUFFLES and (_move_to(reader.outputs[0]) or _is_part_of_longer_move(reader.outputs[0]))
        for reader in value.consumers()
    )


def _blocked(weights: Array, move: _Move) -> Array:
    """A kernel over the deep tensor's channels (axis 1), as one over the wide tensor."""
    in_order = np.array_equal(move.places, np.arange(len(move.places)))
    weights = weights if in_order else weights[:, np.argsort(move.places)]
    count, _, rows, columns = weights.shape
    blocks = weights.reshape(count, -1, *move.block, rows, columns).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(count, -1, rows * move.block[0], columns * move.block[1])


def _is_dense_conv(node: ir.Node) -> bool:
    return is_fixed_2d(node) and attribute(node, "group") == 1 and all(s.dilation == 1 for s in windows_of(node))


@rewrite("fold the rearrangement into the kernel of the convolution after it", "Conv")
def fold_into_next_conv(rewriter: Rewriter, node: ir.Node) -> Replacement:
    move = _move_to(operand(node)) if _is_dense_conv(node) else None
    if move is None or not move.deepens:
        return None
    windows = []
    for s, side, length in zip(windows_of(node), move.block, dims(move.source)[2:], strict=True):
        window = AxisWindow(s.kernel * side, s.stride * side, 1, s.before * side, s.after * side)
        windows.append(window._replace(stride=1) if window.kernel == length + window.before + window.after else window)
    return rewriter.copy_of(node, move.source, _blocked(parameter(node, 1), move), **window_attributes(windows))


@rewrite("write the rearrangement as a convolution", *PERMUTATIONS, "Concat")
def move_by_conv(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if node.op_type in SHUFFLES and can_stay(rewriter, node):
        return None
    move = _move_to(node.outputs[0])
    if move is None or move.block == (1, 1) or _is_part_of_longer_move(node.outputs[0]):
        return None
    if not move.deepens:
        return _widen(rewriter, move) if max(move.block) < limits.DECONV_SQUARE.low else None
    taps = math.prod(move.block)
    if np.array_equal(move.places, np.arange(len(move.places))):  # Each channel's blocks stay together: groups do.
        kernel = np.tile(_one_hot(np.arange(taps), dims(move.source)[1]), (dims(move.source)[1], 1))
    else:
        kernel = _one_hot(move.places)
    return rewriter.convolve(move.source, kernel.reshape(len(kernel), -1, *move.block), move.windows)


def _one_hot(places: Array, copies: int = 1) -> Array:
    require(copies * len(places) ** 2 <= _MOST_ONE_HOT_WEIGHTS, "it is too large to write as a convolution")
    return np.eye(len(places), dtype=np.float32)[places]


def _widen(rewriter: Rewriter, move: _Move) -> ir.Value:
    conv = plain_producer(move.source, "Conv")
    if conv is not None and sole_consumer(move.source) and _is_dense_conv(conv):
        windows = [
            AxisWindow(
                s.kernel * side, block.stride, 1, (s.kernel - 1 - s.before) * side, (s.kernel - 1 - s.after) * side
            )
            for s, side, block in zip(windows_of(conv), move.block, move.windows, strict=True)
        ]
        same_size = dims(conv.inputs[0])[2:] == dims(move.source)[2:] and all(s.stride == 1 for s in windows_of(conv))
        if same_size and all(_is_usable(window, side) for window, side in zip(windows, move.block, strict=True)):
            return _widen_with(rewriter, conv, move, windows)
    kernel = _one_hot(move.places).reshape(len(move.places), -1, *move.block)
    return _deconvolve(rewriter, move.source, kernel, move.windows)


def _is_usable(window: AxisWindow, side: int) -> bool:
    small = window.kernel < limits.DECONV_SQUARE.low
    return small and (window.stride == side or window.kernel == side)


def _widen_with(rewriter: Rewriter, conv: ir.Node, move: _Move, windows: list[AxisWindow]) -> ir.Value:
    """The convolution and the move as one ConvTranspose, which has one bias for a whole block."""
    kernel = _blocked(parameter(conv, 1).swapaxes(0, 1)[:, :, ::-1, ::-1], move)
    bias = bias_of(conv)[np.argsort(move.places)].reshape(-1, *move.block)
    x = operand(conv)
    if np.all(bias == bias[:, :1, :1]):
        return rewriter.scale_shift(_deconvolve(rewriter, x, kernel, windows), shift=bias[:, 0, 0])
    # Otherwise the bias is the weight of one more channel, which holds ones.
    margins = [
        (window.before, window.kernel - window.before - side) for window, side in zip(windows, move.block, strict=True)
    ]
    kernel = np.concatenate([kernel, np.pad(bias, [(0, 0), *margins])[None]])
    ones = rewriter.convolve(x, np.zeros((1, dims(x)[1], 1, 1)), bias=np.ones(1))
    return _deconvolve(rewriter, rewriter.add("Concat", x, ones, axis=1), kernel, windows)


def _deconvolve(rewriter: Rewriter, x: ir.Value, kernel: Array, windows: list[AxisWindow]) -> ir.Value:
    stated = {name: value for name, value in window_attributes(windows).items() if value is not None}
    return rewriter.add("ConvTranspose", x, kernel, **stated)
