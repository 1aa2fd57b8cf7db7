"""Thousands of samples, rows or columns that a layer treats one by one, regrouped to fit: f(x) = back(f(regroup(x))).

Pillars on the batch axis become the rows of a few images, too many rows are shared among a batch, and a long sequence
becomes several rows. Each layer is wrapped in shuffles, those of neighbours cancel, and the outer ones are packing.
"""

import onnx_ir as ir

from dla_toolkit.compiler.ir import ops, query
from dla_toolkit.compiler.ir.query import activations, axis_of, dims
from dla_toolkit.compiler.rewrites.builders import (
    SPATIAL_AXES,
    AxisWindow,
    is_fixed_2d,
    is_image,
    largest_factor,
    parameter,
    windows_of,
)
from dla_toolkit.compiler.rewrites.dla.moves.shuffles import is_packing
from dla_toolkit.compiler.rewrites.dla.reductions import GLOBAL_REDUCTIONS, reduce_over
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, is_plain, require, rewrite
from dla_toolkit.compiler.rules import limits
from dla_toolkit.types import Shape

_ROWS, _COLUMNS = 2, 3
_REMEDY = "regroup its samples, rows or columns into images that suit DLA"
_MOST_SAMPLES = 256
"""More are no pictures, and the time that DLA takes to start each would outweigh its work."""
_PILLARS = "dla_toolkit.pillars"
_ROWS_FIRST = (0, 2, 1, 3)
_LAYERS = (
    *(*ops.CONVOLUTIONS, *ops.WINDOW_POOLS, *ops.POINTWISE, *ops.DLA_ARITHMETIC, *ops.BY_AXIS),
    *("BatchNormalization", "LRN", "Slice", "Resize", "Pad"),
)


@rewrite(_REMEDY, *_LAYERS)
def regroup(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not all(map(is_image, (*activations(node), *node.outputs))):
        return None
    batch, _, height, width = dims(node.outputs[0])
    is_too_large = batch not in limits.BATCH or height not in limits.DIMENSION
    if (is_too_large or _are_pillars(rewriter.graph, batch)) and _is_alike_along(node, 0, _ROWS):
        rows = largest_factor(batch * height, limits.DIMENSION)
        require(batch * height // rows in limits.BATCH, f"{batch * height} rows cannot be shared evenly among a batch")
        layer = _on(rewriter, node, {x: _with_rows(rewriter, x, rows) for x in activations(node)})
        return [_with_rows(rewriter, y, height) for y in layer.outputs]
    if width not in limits.DIMENSION and _is_alike_along(node, _ROWS, _COLUMNS):
        layer = _on(rewriter, node, {x: _with_shorter_rows(rewriter, x) for x in activations(node)})
        return [rewriter.reshape(y, dims(old)) for y, old in zip(layer.outputs, node.outputs, strict=True)]
    return None


@rewrite(_REMEDY, *ops.REDUCTIONS, *ops.GLOBAL_POOLS)
def reduce_regrouped(rewriter: Rewriter, node: ir.Node) -> Replacement:
    """Fold a long row before a reduction of the whole image, such as the points of a cloud."""
    x = query.operand(node)
    if not is_fixed_2d(node) or dims(x)[3] in limits.DIMENSION or dims(node.outputs[0]) != (*dims(x)[:2], 1, 1):
        return None
    kind = GLOBAL_REDUCTIONS.get(node.op_type, node.op_type)
    return reduce_over(rewriter, kind, _with_shorter_rows(rewriter, x), SPATIAL_AXES)


def _are_pillars(graph: ir.Graph, batch: int) -> bool:
    """Whether a batch that DLA could take, one sample at a time, is so large that all its layers had better regroup."""
    if batch <= _MOST_SAMPLES:
        return False
    if batch not in (known := graph.meta.setdefault(_PILLARS, {})):
        layers = [node for node in graph if (query.static_shape(node.outputs[0]) or ())[:1] == (batch,)]
        known[batch] = all(
            is_packing(node) if node.op_type in ops.SHUFFLES else _takes_pillars(node) for node in layers
        )
    return bool(known[batch])


def _takes_pillars(node: ir.Node) -> bool:
    is_known = node.op_type in _LAYERS and is_plain(node) and all(map(is_image, (*activations(node), *node.outputs)))
    return is_known and dims(node.outputs[0])[_ROWS] == 1 and _is_alike_along(node, 0, _ROWS)


def _with_shorter_rows(rewriter: Rewriter, x: ir.Value) -> ir.Value:
    batch, channels, height, width = dims(x)
    columns = largest_factor(width, limits.DIMENSION)
    require(height * width // columns in limits.DIMENSION, f"{width} columns cannot be shared evenly among rows")
    return rewriter.reshape(x, (batch, channels, height * width // columns, columns))


def _with_rows(rewriter: Rewriter, x: ir.Value, rows: int) -> ir.Value:
    """The same rows in the same order, so many to a sample."""
    batch, channels, height, width = dims(x)
    listed = rewriter.reshape(rewriter.transpose(x, _ROWS_FIRST), (batch * height // rows, rows, channels, width))
    return rewriter.transpose(listed, _ROWS_FIRST)


def _on(rewriter: Rewriter, node: ir.Node, regrouped: dict[ir.Value, ir.Value]) -> ir.Node:
    inputs = [regrouped.get(value, value) if value else None for value in node.inputs]
    if node.op_type != "Slice":
        return rewriter.copy_node(node, *inputs)
    x = regrouped[query.operand(node)]
    kept = [
        range(new) if part == range(old) else part
        for part, old, new in zip(query.slice_ranges(node), dims(node.inputs[0]), dims(x), strict=True)
    ]
    return rewriter.copy_node(node, x, *rewriter.slice_indices(x, kept))


def _is_alike_along(node: ir.Node, *axes: int) -> bool:
    """Whether each result depends only on the inputs at its own place along these axes, and everywhere in one way."""

    def sides(value: ir.Value) -> Shape:
        return tuple(dims(value)[axis] for axis in axes)

    if any(sides(value) != sides(node.outputs[0]) for value in activations(node)):
        return False
    if node.op_type in (*ops.DLA_ARITHMETIC, "Concat") and len(activations(node)) < len(node.inputs):
        return False
    if node.op_type not in (*ops.DLA_ARITHMETIC, "Concat") and len(activations(node)) > 1:
        return False
    if node.op_type in ops.BY_AXIS:
        return axis_of(node) not in axes
    if node.op_type in ops.WINDOWED:
        return all(windows_of(node)[axis - 2] == AxisWindow() for axis in axes if axis)
    if node.op_type == "Slice":
        return all(query.slice_ranges(node)[axis].step == 1 for axis in axes)
    if node.op_type == "Pad":
        return not parameter(node, 1).reshape(2, -1)[:, axes].any()
    if node.op_type == "Resize":
        scales = query.constant(query.optional_input(node, 2))
        return scales is not None and all(scales[axis] == 1 for axis in axes) and not query.optional_input(node, 1)
    return True
