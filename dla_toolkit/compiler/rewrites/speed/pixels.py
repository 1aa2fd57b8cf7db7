"""Narrow layers on large maps, where neighbouring pixels can be channels (space to depth).

A convolution works on 64 channels and 64 kernels at once (32 in FP16), and a pixel's channels fill whole atoms. So a
map of 16 channels costs as many steps as one of 64, and in INT8 as many bytes as one of 32. With each block of 2x2
pixels held as one pixel of four times the channels, the same work takes fewer of both.

No layer is added. The convolution that makes such a map computes the whole block at twice its stride, those that follow
work on blocks, and one with an even stride reads blocks and gives pixels. Channel c at place p of the block is channel
c * places + p, so that whatever works on channels keeps its form. Each kernel keeps its weights, among more zeros.
"""

import functools
import graphlib
import itertools
import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit.compiler.ir.query import activations, dims, operand
from dla_toolkit.compiler.rewrites.builders import AxisWindow, by_channel, window_attributes, windows_of
from dla_toolkit.compiler.rewrites.speed.layers import is_by_position, joins_channels
from dla_toolkit.compiler.rewrites.speed.linear import Linear
from dla_toolkit.compiler.rewrites.speed.slices import channels_taken
from dla_toolkit.compiler.rewrites.speed.tuner import Swaps, Tuner, speedup
from dla_toolkit.compiler.timing.layers import CHANNELS_IN_A_STEP
from dla_toolkit.types import Array

Block = tuple[int, int]

_PIXEL = (1, 1)
_MOST_STEPS = 8
"""A map that would be wider than so many steps loses more to the zeros among its weights than narrow ones can gain."""
_LEAST_SHARE = 0.1
"""DLA has a mode for narrow layers whose gain is not published, so a small estimated gain may be none."""


def _in_blocks(block: Block, tuner: Tuner, node: ir.Node) -> Swaps | None:
    step, places = CHANNELS_IN_A_STEP[tuner.precision(node)], math.prod(block)
    if dims(node.outputs[0])[1] * places > step or node.outputs[0] in tuner.seen:
        return None
    maps, layers = _region(node.outputs[0], block)
    tuner.seen.update(maps)
    if not layers or max(dims(x)[1] for x in maps) * places > _MOST_STEPS * step:
        return None
    held: dict[ir.Value, ir.Value] = {}
    for layer in _in_running_order(layers):
        held.update(_on_blocks(tuner, layer, held, block, layer.outputs[0] in maps))
        if any(x in held and dims(held[x])[2:] != _sides(x, block if x in maps else _PIXEL) for x in layer.outputs):
            return None
    return {old: new for old, new in held.items() if old not in maps}


def _sides(x: ir.Value, block: Block) -> tuple[int, ...]:
    return tuple(side // length for side, length in zip(dims(x)[2:], block, strict=True))


def _region(seed: ir.Value, block: Block) -> tuple[set[ir.Value], list[ir.Node]]:
    """The maps that must be held in blocks if this one is, and the layers at them. No layers, if any cannot be."""
    maps, layers, waiting, is_possible = set(), dict[ir.Node, None](), [seed], True
    while waiting:
        if (x := waiting.pop()) in maps:
            continue
        maps.add(x)
        maker, is_whole = x.producer(), not any(side % length for side, length in zip(dims(x)[2:], block, strict=True))
        is_possible &= maker is not None and is_whole and not x.is_graph_output()
        for node in filter(None, (maker, *x.consumers())):
            layers[node] = None
            if node.op_type == "Conv":
                if any(each.stride % length for each, length in zip(windows_of(node), block, strict=True)):
                    waiting += node.outputs
            elif is_by_position(node) or joins_channels(node) or channels_taken(node):
                waiting += [*activations(node), *node.outputs]
            else:
                is_possible = False
    return maps, list(layers) if is_possible else []


def _in_running_order(layers: list[ir.Node]) -> list[ir.Node]:
    members = set(layers)
    before = {node: [each for each in node.predecessors() if each in members] for node in layers}
    return list(graphlib.TopologicalSorter(before).static_order())


def _on_blocks(
    tuner: Tuner, node: ir.Node, held: Mapping[ir.Value, ir.Value], block: Block, gives_blocks: bool
) -> dict[ir.Value, ir.Value]:
    x, places = operand(node), math.prod(block)
    inputs = [held.get(each, each) for each in activations(node)]
    if node.op_type == "Conv":
        reads = block if dims(inputs[0]) != dims(x) else _PIXEL
        return {node.outputs[0]: _convolution(tuner, node, inputs[0], reads, block if gives_blocks else _PIXEL)}
    if pieces := channels_taken(node):
        tuner.place = node
        bounds = {piece: {1: (kept.start * places, kept.stop * places)} for piece, kept in pieces.items()}
        return {piece: tuner.holds(tuner.crop(inputs[0], bounds[piece]), piece) for piece in pieces}
    return {node.outputs[0]: tuner.like(node, *inputs, *(np.repeat(each, places) for each in by_channel(node)))}


def _convolution(tuner: Tuner, conv: ir.Node, x: ir.Value, reads: Block, gives: Block) -> ir.Value:
    layer = Linear.of(conv)
    old, lengths = layer.in_groups(1), zip(dims(x)[2:], _sides(conv.outputs[0], gives), strict=True)
    axes = [_axis(*each) for each in zip(layer.windows, reads, gives, lengths, strict=True)]
    (rows, row_taps), (columns, column_taps) = axes
    new = np.zeros((len(old), *gives, old.shape[1], *reads, rows.kernel, columns.kernel), np.float32)
    for (i, u), (j, v) in itertools.product(np.ndindex(row_taps.shape), np.ndindex(column_taps.shape)):
        (row, p), (column, q) = divmod(row_taps[i, u], reads[0]), divmod(column_taps[j, v], reads[1])
        new[:, i, j, :, p, q, row, column] = old[:, :, u, v]
    bias = np.repeat(layer.bias, math.prod(gives))
    weights = new.reshape(len(bias), -1, rows.kernel, columns.kernel)
    return tuner.like(conv, x, weights, bias, group=1, **window_attributes([rows, columns]))


def _axis(window: AxisWindow, reads: int, gives: int, lengths: tuple[int, int]) -> tuple[AxisWindow, Array]:
    """The window over blocks; and for each result in a block and each old tap, the pixel within that window."""
    before, stride = ceil_div(window.before, reads), window.stride * gives // reads
    pixels = np.add.outer(np.arange(gives) * window.stride, np.arange(window.kernel) * window.dilation)
    pixels += before * reads - window.before
    kernel, (inputs, outputs) = int(pixels.max()) // reads + 1, lengths
    return AxisWindow(kernel, stride, 1, before, max(0, (outputs - 1) * stride + kernel - before - inputs)), pixels


_IN_BLOCKS = speedup("hold neighbouring pixels as channels, to fill DLA's blocks", "Conv", least_share=_LEAST_SHARE)
in_squares = _IN_BLOCKS(functools.partial(_in_blocks, (2, 2)))
in_pairs = _IN_BLOCKS(functools.partial(_in_blocks, (1, 2)))
