"""Attention, softmax(Q K) V, in tiles whose scores stay in the cache.

Each head, and each row of Q, is independent of the others. Where the scores are the second product's right operand,
V P' = (P V')' transposes the small V in place of them.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.axes import permutation
from dla_toolkit.compiler.ir.query import dims, operand
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, plain_producer, rewrite
from dla_toolkit.types import Array

_TILE_SCORES = 1 << 19
"""2 MiB, the cache that four of Orin's cores share."""
_LEAST_ROWS = 192
"""K and V are packed anew for each tile, which must be worth that."""
_MOST_TILES = 64
_SWAP = (0, 2, 1)


class _Scores(NamedTuple):
    """queries @ keys * gain + bias."""

    queries: ir.Value
    keys: ir.Value
    gain: float = 1.0
    bias: Array | None = None


@rewrite("compute the attention in tiles that stay in the cache", "MatMul")
def tile_attention(rewriter: Rewriter, node: ir.Node) -> Replacement:
    left, right = operand(node, 0), operand(node, 1)
    swap, rank = _private(right, "Transpose"), len(dims(right))
    is_swapped = swap is not None and permutation(swap) == (*range(rank - 2), rank - 1, rank - 2)
    shares, values = (operand(swap), left) if swap and is_swapped else (left, right)
    softmax, shape = _private(shares, "Softmax"), dims(shares)
    if softmax is None or query.axis_of(softmax) != len(shape) - 1 or (scores := _scores(operand(softmax))) is None:
        return None
    operands = (scores.queries, scores.keys, values)
    if any(len(dims(each)) < 2 or dims(each)[:-2] != shape[:-2] for each in operands):
        return None
    heads, rows = _tiles(math.prod(shape[:-2]), *shape[-2:])
    # A tile that this made has a name of its own, and may be over the size if there are many.
    if (len(heads) * len(rows) == 1 and not is_swapped) or query.name_of(softmax) not in query.origins(softmax):
        return None
    queries, keys, values = (rewriter.reshape(each, (math.prod(shape[:-2]), *dims(each)[-2:])) for each in operands)
    queries = queries if scores.gain == 1 else rewriter.add("Mul", queries, scores.gain)
    values = rewriter.transpose(values, _SWAP) if is_swapped else values
    biases = None if scores.bias is None else np.broadcast_to(scores.bias, shape).reshape(-1, *shape[-2:])
    results = []
    for some in heads:
        own_keys, own_values = (rewriter.crop(each, {0: some}) for each in (keys, values))
        tiles = []
        for lines in rows:
            tile = rewriter.add("MatMul", rewriter.crop(queries, {0: some, 1: lines}), own_keys)
            tile = tile if biases is None else rewriter.add("Add", tile, biases[slice(*some), slice(*lines)].copy())
            tiles.append(rewriter.add("MatMul", rewriter.add("Softmax", tile, axis=-1), own_values))
        results.append(rewriter.concat(tiles, 1))
    result = rewriter.concat(results, 0)
    return rewriter.reshape(rewriter.transpose(result, _SWAP) if is_swapped else result, dims(node.outputs[0]))


def _private(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The value's producer, if nothing else needs what it gives."""
    return plain_producer(value, *op_types) if query.sole_consumer(value) else None


def _scores(value: ir.Value) -> _Scores | None:
    node = _private(value, "MatMul", "Mul", "Div", "Add")
    if node is None or node.op_type == "MatMul":
        return _Scores(operand(node, 0), operand(node, 1)) if node else None
    computed = query.activations(node)
    if len(computed) != 1 or dims(computed[0]) != dims(value) or (inner := _scores(computed[0])) is None:
        return None
    leads = node.inputs[0] is computed[0]
    numbers = np.asarray(query.constant(node.inputs[leads]))
    if inner.bias is not None:
        return None
    if node.op_type == "Add":  # One that the batch shares would be stored once for each.
        return inner._replace(bias=numbers) if numbers.size == query.size(value) else None
    if numbers.size != 1 or not numbers.all() or (node.op_type == "Div" and not leads):
        return None
    return inner._replace(gain=inner.gain * float(numbers.item()) ** (1 if node.op_type == "Mul" else -1))


def _tiles(heads: int, rows: int, columns: int) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """The bounds of the groups of heads, and of the groups of rows."""
    wanted = min(math.ceil(heads * rows * columns / _TILE_SCORES), _MOST_TILES)
    by_head = min(heads, wanted)
    return _bounds(heads, by_head), _bounds(rows, max(1, min(wanted // by_head, rows // _LEAST_ROWS)))


def _bounds(length: int, pieces: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise(length * index // pieces for index in range(pieces + 1)))
