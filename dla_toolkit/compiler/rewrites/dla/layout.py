"""Layout normalization: puts layers of rank up to 4, in any order of axes, on NCHW: f(x) = back(f'(to_nchw(x))).

Convolutions and pools fix which axis is which. That knowledge spreads to the layers that do not care, each of those
is wrapped in shuffles, and the shuffles of neighbours cancel.

A product with a constant matrix is a 1x1 convolution over the axis that is summed. A sequence is an image one row high.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir import ops, query
from dla_toolkit.compiler.ir.axes import axis_sources, long_axes, reduced_axes
from dla_toolkit.compiler.rewrites import builders
from dla_toolkit.compiler.rewrites.dla.reductions import reduce_over
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewrite, Rewriter, is_plain, rewrite
from dla_toolkit.types import Array

AxisMap = tuple[int, ...]
"""For each axis of a tensor, the axis of NCHW that it is."""
_Known = dict[int, int]
_Item = TypeVar("_Item")

CHANNELS_FIRST: dict[int, AxisMap] = {0: (), 1: (1,), 2: (0, 1), 3: (0, 1, 3), 4: (0, 1, 2, 3)}
CHANNELS_LAST: dict[int, AxisMap] = {1: (1,), 2: (0, 1), 3: (0, 3, 1), 4: (0, 2, 3, 1)}

_BROADCASTING = (*ops.ARITHMETIC, "PRelu", "Concat")
_ANY_LAYOUT = (
    *ops.POINTWISE,
    *_BROADCASTING,
    *ops.REDUCTIONS,
    *ops.SLICES,
    "Softmax",
    "Gather",
    "Pad",
    "Resize",
    "Expand",
    "Tile",
)
_AS_CONVOLUTION = "write it as a convolution"


def to_nchw(rewriter: Rewriter, x: ir.Value, axis_map: AxisMap) -> ir.Value:
    """The value as an NCHW tensor. One of lower rank lines up from the right, as in broadcasting."""
    shape = spread(query.dims(x), axis_map[len(axis_map) - len(query.dims(x)) :], 1)
    order = _order(axis_map)
    in_order, back = [shape[axis] for axis in order], np.argsort(order).tolist()
    if (numbers := query.constant(x)) is not None:
        return rewriter.constant(numbers.reshape(in_order).transpose(back), f"{x.name}_nchw")
    return rewriter.transpose(rewriter.reshape(x, in_order), back)


def from_nchw(rewriter: Rewriter, y: ir.Value, axis_map: AxisMap) -> ir.Value:
    return rewriter.reshape(rewriter.transpose(y, _order(axis_map)), [query.dims(y)[axis] for axis in axis_map])


def spread(items: Sequence[_Item], axis_map: AxisMap, fill: _Item) -> list[_Item]:
    """One item for each axis of NCHW, from one for each axis of a tensor."""
    placed = dict(zip(axis_map, items, strict=True))
    return [placed.get(axis, fill) for axis in range(4)]


def _order(axis_map: AxisMap) -> list[int]:
    """The axis map with the absent axes put in where they disturb it least."""
    order = list(axis_map)
    for axis in (3, 2, 1, 0):
        if axis not in order:
            follows = order.index(axis + 1) if axis + 1 in order else len(order)
            order.insert(follows if axis else 0, axis)
    return order


def layout_normalization(graph: ir.Graph) -> Rewrite:
    """The rewrite that puts each layer of this graph, as it stands, on NCHW."""
    axis_maps = _AxisMaps(graph).of_node

    def normalize(rewriter: Rewriter, node: ir.Node) -> Replacement:
        axis_map = axis_maps.get(node)
        if axis_map is None or (axis_map == CHANNELS_FIRST[4] and all(map(builders.is_image, _data(node)))):
            return None
        return [from_nchw(rewriter, y, axis_map) for y in _on_nchw(rewriter, node, axis_map)]

    return Rewrite("compute it on four dimensions, channels first", _ANY_LAYOUT, normalize)


def _on_nchw(rewriter: Rewriter, node: ir.Node, axis_map: AxisMap) -> Sequence[ir.Value]:
    kind = node.op_type
    inputs = [to_nchw(rewriter, value, axis_map) for value in _data(node, with_constants=True)]
    x = inputs[0]
    if kind in ops.REDUCTIONS:
        return [reduce_over(rewriter, kind, x, [axis_map[axis] for axis in reduced_axes(node)])]
    if kind == "Slice":
        return [rewriter.slice(x, spread(query.slice_ranges(node), axis_map, range(1)))]
    if kind == "Pad":
        before, after = builders.parameter(node, 1).reshape(2, -1).tolist()
        return [rewriter.copy_of(node, x, spread(before, axis_map, 0) + spread(after, axis_map, 0))]
    if kind == "Tile":
        return [rewriter.copy_of(node, x, spread(builders.parameter(node, 1).tolist(), axis_map, 1))]
    shape = spread(query.dims(node.outputs[0]), axis_map, 1)
    if kind == "Expand":
        return [rewriter.copy_of(node, x, shape)]
    if kind == "Resize":
        scales = query.constant(query.optional_input(node, 2))
        if scales is None or not scales.size:
            return [rewriter.copy_of(node, x, None, None, shape)]
        return [rewriter.copy_of(node, x, None, np.array(spread(scales.tolist(), axis_map, 1.0)), None)]
    axis = axis_map[query.axis_of(node)] if kind in ops.BY_AXIS else None
    return rewriter.copy_node(node, *inputs, axis=axis).outputs


def _data(node: ir.Node, *, with_constants: bool = False) -> list[ir.Value]:
    if node.op_type not in _BROADCASTING:
        return [query.operand(node)]
    return list(filter(None, node.inputs)) if with_constants else query.activations(node)


def _takes_any_layout(node: ir.Node) -> bool:
    if node.op_type not in _ANY_LAYOUT or len(query.dims(node.outputs[0])) > 4:
        return False
    if node.op_type in _BROADCASTING:
        return True
    crops = query.attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    keeps_rank = node.op_type == "Expand" or len(query.dims(node.inputs[0])) == len(query.dims(node.outputs[0]))
    return builders.has_fixed_parameters(node) and keeps_rank and not crops


def _suits(node: ir.Node, axis_map: AxisMap) -> bool:
    """Whether the node can take that layout. A Resize must work on rows and columns."""
    if node.op_type != "Resize":
        return True
    lengths = zip(axis_map, query.dims(node.inputs[0]), query.dims(node.outputs[0]), strict=True)
    return all(before == after for axis, before, after in lengths if axis not in builders.SPATIAL_AXES)


class _AxisMaps:
    """Spreads what is known of each value's axes: downstream, upstream, then from inputs and flattened images."""

    def __init__(self, graph: ir.Graph) -> None:
        self.of_node: dict[ir.Node, AxisMap] = {}
        self._of_value: dict[ir.Value, _Known] = {}
        nodes = [node for node in graph if is_plain(node)]
        for node in (*nodes, *reversed(nodes)):
            self._visit(node)
        for value in graph.inputs:
            if value.shape is not None and len(value.shape) in CHANNELS_FIRST:
                self._of_value.setdefault(value, dict(enumerate(CHANNELS_FIRST[len(value.shape)])))
        for node in nodes:
            self._visit(node)
        for node in nodes:
            self._assume_channels_first(node)
            # Sequences are joined by a detector's head, which is the host's.
            if node.op_type not in ops.SLICE_OR_CONCAT or len(query.dims(node.outputs[0])) == 2:
                self._visit(node)

    def _assume_channels_first(self, node: ir.Node) -> None:
        """Take a flattened image for channels first, if no later layer has told anything about it."""
        x, y = query.operand(node), node.outputs[0]
        is_placed = x in self._of_value or len(query.dims(x)) == 4
        if (
            node.op_type in ops.SHUFFLES
            and is_placed
            and len(query.dims(y)) in (2, 3)
            and query.dims(x)[:1] == query.dims(y)[:1]
        ):
            self._visit(node)
            self._of_value.setdefault(y, dict(enumerate(CHANNELS_FIRST[len(query.dims(y))])))

    def _visit(self, node: ir.Node) -> None:
        if node in self.of_node:
            return
        if node.op_type in ops.SHUFFLES:
            self._cross(node)
        elif node.op_type in ops.NCHW_ONLY and len(query.dims(node.inputs[0])) == 4:
            self._settle(node, CHANNELS_FIRST[4])
        elif _takes_any_layout(node) and (axis_map := self._choose(node)) is not None and _suits(node, axis_map):
            self._settle(node, axis_map)

    def _cross(self, shuffle: ir.Node) -> None:
        sources = axis_sources(shuffle)
        x, y = query.operand(shuffle), shuffle.outputs[0]
        if sources is not None and x in self._of_value and y not in self._of_value:
            known = self._of_value[x]
            self._of_value[y] = {axis: known[source] for axis, source in sources.items() if source in known}
        elif sources is not None and y in self._of_value and x not in self._of_value:
            known = self._of_value[y]
            self._of_value[x] = {source: known[axis] for axis, source in sources.items() if axis in known}

    def _choose(self, node: ir.Node) -> AxisMap | None:
        """Follow the first neighbour that knows every axis that matters. The other axes take what is left, in order."""
        rank = len(query.dims(node.outputs[0]))
        values = [*node.outputs, *sorted(_data(node), key=query.size, reverse=True)]
        needed = {axis + rank - len(query.dims(value)) for value in values for axis in long_axes(query.dims(value))}
        for value in filter(self._of_value.__contains__, values):
            known = {axis + rank - len(query.dims(value)): place for axis, place in self._of_value[value].items()}
            if needed <= known.keys():
                free = iter(place for place in range(4) if place not in known.values())
                return tuple(known[axis] if axis in known else next(free) for axis in range(rank))
        return None

    def _settle(self, node: ir.Node, axis_map: AxisMap) -> None:
        self.of_node[node] = axis_map
        for value in (*_data(node), *node.outputs):
            self._of_value.setdefault(value, dict(enumerate(axis_map[len(axis_map) - len(query.dims(value)) :])))


@rewrite(_AS_CONVOLUTION, "Gemm")
def gemm_as_conv(rewriter: Rewriter, node: ir.Node) -> Replacement:
    x, addend = query.operand(node), query.optional_input(node, 2)
    if query.is_constant(x) or not query.is_constant(node.inputs[1]):
        return None
    rows = builders.parameter(node, 1) if query.attribute(node, "transB") else builders.parameter(node, 1).T
    alpha, beta, numbers = query.attribute(node, "alpha"), query.attribute(node, "beta"), query.constant(addend)
    is_bias = numbers is not None and numbers.shape[:-1] in ((), (1,))
    bias = np.broadcast_to(beta * numbers, (1, len(rows)))[0].copy() if numbers is not None and is_bias else None
    x = rewriter.transpose(x, (1, 0)) if query.attribute(node, "transA") else x
    y = _multiply(rewriter, x, rows if alpha == 1 else alpha * rows, CHANNELS_LAST[2], bias)
    if addend is None or is_bias:
        return y
    return rewriter.add("Add", y, rewriter.add("Mul", addend, beta) if numbers is None else beta * numbers)


@rewrite(_AS_CONVOLUTION, "MatMul")
def matmul_as_conv(rewriter: Rewriter, node: ir.Node) -> Replacement:
    left, right = query.operand(node, 0), query.operand(node, 1)
    if query.is_constant(right) and not query.is_constant(left) and len(query.dims(left)) in CHANNELS_LAST:
        x, axis_map, matrix = left, CHANNELS_LAST[len(query.dims(left))], builders.parameter(node, 1)
        rows = matrix[None] if matrix.ndim == 1 else matrix.swapaxes(-1, -2)
    elif query.is_constant(left) and not query.is_constant(right) and len(query.dims(right)) == 3:
        x, axis_map, rows = right, CHANNELS_FIRST[3], np.atleast_2d(builders.parameter(node, 0))
    else:
        return None
    if any(length != 1 for length in rows.shape[:-2]):
        return None
    return rewriter.reshape(
        _multiply(rewriter, x, rows.reshape(rows.shape[-2:]), axis_map), query.dims(node.outputs[0])
    )


def _multiply(rewriter: Rewriter, x: ir.Value, rows: Array, axis_map: AxisMap, bias: Array | None = None) -> ir.Value:
    y = rewriter.convolve(to_nchw(rewriter, x, axis_map), rows[:, :, None, None], bias=bias)
    return from_nchw(rewriter, y, axis_map)


@rewrite("compute it on an image one row high", *ops.NCHW_ONLY)
def sequence_as_image(rewriter: Rewriter, node: ir.Node) -> Replacement:
    rank = len(query.dims(node.inputs[0]))
    if rank not in (2, 3) or not builders.has_fixed_parameters(node):
        return None
    x = to_nchw(rewriter, query.operand(node), CHANNELS_FIRST[rank])
    if node.op_type not in ops.WINDOWED:
        return from_nchw(rewriter, rewriter.copy_of(node, x), CHANNELS_FIRST[rank])
    changed = {
        **builders.window_attributes([builders.AxisWindow(), *builders.windows_of(node)]),
        "ceil_mode": query.attribute(node, "ceil_mode") or None,
    }
    if node.op_type == "ConvTranspose" and any(extra := builders.output_padding_of(node)):
        changed["output_padding"] = (0, *extra)
    weights = [builders.parameter(node, 1)[:, :, None]] if node.op_type.startswith("Conv") else []
    return from_nchw(rewriter, rewriter.copy_of(node, x, *weights, **changed), CHANNELS_FIRST[rank])
