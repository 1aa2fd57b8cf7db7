"""Tracing: what a chain of layers that only move numbers does, found by sending each number's position through it."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.axes import end_to_end, permutation
from dla_toolkit.compiler.ir.ops import PERMUTATIONS, RESHAPES, SLICE_OR_CONCAT
from dla_toolkit.compiler.ir.query import attribute, axis_of, dims, operand, size, slice_index
from dla_toolkit.compiler.rewrites.builders import has_fixed_parameters, parameter
from dla_toolkit.compiler.rewrites.driver import plain_producer
from dla_toolkit.types import Array

MOVERS = (*PERMUTATIONS, *SLICE_OR_CONCAT, "Gather", "Expand", "Tile")
"""Each number of their result is one of their inputs'."""
_MOST_TRACED = 1 << 28
"""Tracing takes 4 bytes for each number, a few times over. A larger tensor is near DLA's own limit of 1 GiB."""
_COMPARED_AT_ONCE = 1 << 20


def mover(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The value's producer, if it is one of these operators (default: `MOVERS`) and can be traced."""
    node = plain_producer(value, *(op_types or MOVERS))
    if node is None or not (node.op_type == "Concat" or has_fixed_parameters(node)):
        return None
    return node if max(size(value), sum(map(size, moved_inputs(node)))) <= _MOST_TRACED else None


def moved_inputs(node: ir.Node) -> list[ir.Value]:
    return list(filter(None, node.inputs)) if node.op_type == "Concat" else [operand(node)]


def positions(value: ir.Value, sources: Sequence[ir.Value]) -> Array | None:
    """For each number of the value, its place among the sources', flattened one after another. None if it has none."""
    known, start = {}, 0
    for source in sources:
        known[source] = np.arange(start, start + size(source), dtype=np.int32).reshape(dims(source))
        start += size(source)
    waiting = [value]
    while value not in known:
        if (node := mover(waiting[-1])) is None:
            return None
        if unknown := [part for part in moved_inputs(node) if part not in known]:
            waiting.append(unknown[0])
        else:
            result = waiting.pop()
            known[result] = _moved(node, result, [known[part] for part in moved_inputs(node)])
    return known[value]


def takes_channels(result: Array, source: Array, channels: Array) -> bool:
    """Whether `result` equals `source[:, channels]`, which is never made whole."""
    step = max(1, _COMPARED_AT_ONCE // result[:, 0].size)
    chunks = (slice(start, start + step) for start in range(0, len(channels), step))
    return all(np.array_equal(source[:, channels[chunk]], result[:, chunk]) for chunk in chunks)


def _moved(node: ir.Node, result: ir.Value, parts: list[Array]) -> Array:
    x, shape = parts[0], dims(result)
    if node.op_type == "Concat":
        return np.concatenate(parts, axis_of(node))
    if node.op_type == "Slice":
        return x[slice_index(node)]
    if node.op_type == "Split":
        start, stop = end_to_end(node.outputs, axis_of(node))[node.outputs.index(result)]
        return np.split(x, [start, stop], axis_of(node))[1]
    if node.op_type == "Gather":
        return x.take(parameter(node, 1), axis_of(node))
    if node.op_type == "Expand":
        return np.broadcast_to(x, shape)
    if node.op_type == "Tile":
        return np.tile(x, parameter(node, 1))
    if node.op_type in RESHAPES:
        return x.reshape(shape)
    if node.op_type == "Transpose":
        return x.transpose(permutation(node))
    side, (n, c, h, w) = attribute(node, "blocksize"), x.shape
    if node.op_type == "SpaceToDepth":
        return x.reshape(n, c, h // side, side, w // side, side).transpose(0, 3, 5, 1, 2, 4).reshape(shape)
    if attribute(node, "mode") == "DCR":
        return x.reshape(n, side, side, -1, h, w).transpose(0, 3, 4, 1, 5, 2).reshape(shape)
    return x.reshape(n, -1, side, side, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(shape)
