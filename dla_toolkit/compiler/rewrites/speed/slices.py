"""Slices of channels, each of which is a copy.

f(conv(x, w))[:, a:b] = f(conv(x, w[a:b]))        conv(x[:, a:b], w) = conv(x, w with zeros round it)
concat(x[:, :a], x[:, a:], y) = concat(x, y)
"""

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.axes import end_to_end
from dla_toolkit.compiler.ir.ops import SLICES
from dla_toolkit.compiler.ir.query import activations, axis_of, dims, operand, slice_ranges
from dla_toolkit.compiler.rewrites.speed.layers import Activated, Move, is_dense, joins_channels, reread
from dla_toolkit.compiler.rewrites.speed.tuner import Swaps, Tuner, speedup


def channels_taken(node: ir.Node) -> dict[ir.Value, range]:
    """What each used result holds, if the node is a Slice or Split of channels alone."""
    if node.op_type not in SLICES:
        return {}
    if node.op_type == "Slice":
        is_of_channels = dims(node.outputs[0])[2:] == dims(node.inputs[0])[2:]
        return {node.outputs[0]: slice_ranges(node)[1]} if is_of_channels else {}
    parts = zip(node.outputs, end_to_end(node.outputs), strict=True) if axis_of(node) == 1 else ()
    return {part: range(*bounds) for part, bounds in parts if part.uses() or part.is_graph_output()}


def _pieces(x: ir.Value) -> dict[ir.Value, range]:
    """The slices of x, in the order of their channels."""
    found = (piece for reader in x.consumers() for piece in channels_taken(reader).items())
    return dict(sorted(found, key=lambda piece: piece[1].start))


@speedup("compute each part with a convolution of its own, to save copies", *SLICES)
def split_convolution(tuner: Tuner, node: ir.Node) -> Swaps | None:
    x = operand(node)
    if x.is_graph_output() or not all(map(channels_taken, x.consumers())) or not (made := Activated.making(x)):
        return None
    return {piece: made.take(tuner, np.array(kept)) for piece, kept in _pieces(x).items()}


@speedup("let its readers read the whole tensor, to save copies", *SLICES)
def read_whole(tuner: Tuner, node: ir.Node) -> Swaps | None:
    x, swaps = operand(node), dict[ir.Value, ir.Value]()
    pieces = _pieces(x)
    order = list(pieces)
    is_cover = [channel for kept in pieces.values() for channel in kept] == list(range(dims(x)[1]))

    def place_in(concat: ir.Node) -> int | None:
        parts = activations(concat) if is_cover and joins_channels(concat) else []
        return next((at for at in range(len(parts)) if parts[at : at + len(order)] == order), None)

    places = {reader: place_in(reader) for piece in pieces for reader in piece.consumers()}
    for piece, kept in pieces.items():
        if all(is_dense(reader) or places[reader] is not None for reader in piece.consumers()):
            swaps.update(reread(tuner, [*filter(is_dense, piece.consumers())], x, [Move(0, kept.start, len(kept))]))
    for concat, at in places.items():
        if at is not None:
            parts, tuner.place = activations(concat), concat
            if len(parts) == len(order):
                return None
            swaps[concat.outputs[0]] = tuner.concat([*parts[:at], x, *parts[at + len(order) :]])
    return swaps
