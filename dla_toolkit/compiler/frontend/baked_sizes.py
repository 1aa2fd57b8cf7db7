"""Finds the heights and widths that an exporter wrote into a model, which make it wrong at any other input size.

No run can show that, since the untouched model takes only its own size. So each layer's shapes are compared at both.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.text import shape_text
from dla_toolkit.compiler.frontend import io_tensors
from dla_toolkit.compiler.frontend.canonicalize import canonicalize
from dla_toolkit.compiler.ir import ops, query
from dla_toolkit.compiler.ir.query import dims, is_constant, name_of, optional_input, static_shape
from dla_toolkit.compiler.numerics.qdq_strip import strip_qdq
from dla_toolkit.errors import InputError
from dla_toolkit.types import Shape

EXPORT_AT_SHAPE = "Export the model at this shape, or with dynamic axes."

Shapes = Mapping[str, Sequence[int]]


def nodes_at(model: ir.Model, shapes: Shapes) -> dict[str, ir.Node]:
    """By name, the nodes of a canonical copy of a model as read, which have their shapes for these inputs."""
    model = model.clone()
    io_tensors.fix_input_shapes(model, shapes)
    io_tensors.widen(model)
    strip_qdq(model)
    canonicalize(model, EXPORT_AT_SHAPE if shapes else "Export the model again.")
    return {name_of(node): node for node in model.graph}


def refuse_baked_sizes(model: ir.Model, shapes: Shapes) -> None:
    """Raise InputError if `shapes` change more than the batch of a model as read, and a layer holds the old size."""
    exported = {name: list(shape) for name, shape in shapes.items()}
    for value in model.graph.inputs:
        stated, sizes = io_tensors.declared_shape(value) or (), exported.get(name_of(value), [])
        if len(stated) == len(sizes):
            sizes[1:] = [side or size for side, size in zip(stated[1:], sizes[1:], strict=True)]
    if all(list(shapes[name]) == sizes for name, sizes in exported.items()):
        return
    after, before = nodes_at(model, shapes), nodes_at(model, exported)
    for node in model.graph:
        old, new = before.get(name_of(node)), after.get(name_of(node))
        if old is None or new is None or node.domain or not node.inputs:
            continue
        found = [static_shape(value) for each in (old, new) for value in (each.inputs[0], each.outputs[0])]
        has_fixed_parameters = query.has_constant_parameters(node)
        if None not in found and found[0] != found[2] and (fault := _fault(old, new, has_fixed_parameters)):
            raise InputError(
                f"Node {name_of(node)!r} ({node.op_type}) was exported for an input of "
                f"{shape_text(dims(old.inputs[0]))}, and would now get {shape_text(dims(new.inputs[0]))}: {fault}. "
                f"{EXPORT_AT_SHAPE}",
                option="shape",
            )


def _fault(old: ir.Node, new: ir.Node, has_fixed_parameters: bool) -> str | None:
    """What is wrong with a layer whose input has changed shape."""
    was, now = (dims(node.outputs[0]) for node in (old, new))
    if new.op_type in ("Reshape", "Flatten") and was == now and _meets_table(new):
        return "the weights or grids after it count positions in the old order"
    if not has_fixed_parameters:
        return None
    if new.op_type == "Reshape" and not _regroups_alike(old, new):
        return f"its fixed target of {shape_text(now)} would mix rows, channels or samples"
    if new.op_type == "Resize" and optional_input(new, 3) is not None and not _resizes_input(new):
        return f"it would still resize to {shape_text(was)}"
    if new.op_type in ops.WINDOW_POOLS and _is_global(old) and not _is_global(new):
        return f"its window of {shape_text(query.window(new).kernel)} covered the whole map, and no longer does"
    if new.op_type in ("Conv", *ops.WINDOW_POOLS) and _lost_same_padding(old, new):
        return f"its pads {list(query.window(new).pads)} are SAME padding only for the old size"
    if new.op_type == "Slice" and (axis := _lost_end(old, new)) is not None:
        return f"its fixed bounds reached the end of axis {axis}, and no longer do"
    return None


def _regroups_alike(old: ir.Node, new: ir.Node) -> bool:
    """Whether a Reshape still merges and splits the same axes: a -1 in the wrong place takes up any change."""

    def cuts(node: ir.Node) -> dict[tuple[int, int], int]:
        """The places where both shapes can be cut, each with the count of elements before it."""
        counts = (list(enumerate(np.cumprod(dims(value)))) for value in (node.inputs[0], node.outputs[0]))
        return {(i, j): left for (i, left), (j, right) in itertools.product(*counts) if left == right}

    was, now = cuts(old), cuts(new)
    keeps_batch = (0, 0) not in was or (0, 0) in now
    return keeps_batch and set(was.values()) == {count for cut, count in was.items() if cut in now}


def _meets_table(node: ir.Node) -> bool:
    """Whether a later layer has a constant as long as an axis that this one made, such as a detector's anchors."""
    made = {side for side in dims(node.outputs[0])[1:] if side > 1} - set(dims(node.inputs[0])[:2])
    reached = {node}
    for later in node.graph or ():
        if not reached.isdisjoint(later.predecessors()):
            reached.add(later)
            tables: list[Shape] = [dims(value) for value in later.inputs if is_constant(value)]
            if later.op_type == "Concat" and (joined := static_shape(later.outputs[0])):
                made.add(joined[query.axis_of(later)])
            if later.op_type in (*ops.ARITHMETIC, *ops.MATRIX_PRODUCTS) and not made.isdisjoint(
                itertools.chain(*tables)
            ):
                return True
    return False


def _resizes_input(node: ir.Node) -> bool:
    """Whether the node resizes the model's own input, as one does that is meant for any size."""
    value = query.behind(query.operand(node), *ops.PACKING)
    return value.is_graph_input() and len(value.consumers()) == 1


def _is_global(pool: ir.Node) -> bool:
    window = query.window(pool)
    return window.kernel == dims(pool.inputs[0])[2:] and math.prod(dims(pool.outputs[0])[2:]) == 1


def _lost_same_padding(old: ir.Node, new: ir.Node) -> bool:
    """Whether the pads were SAME padding for the old size, and are not for the new.

    Converters from TensorFlow write SAME padding as numbers. Only uneven ones are known to be meant so.
    """

    def is_same(node: ir.Node) -> bool:
        window = query.window(node)
        sides = zip(dims(node.inputs[0])[2:], window.strides, window.spans, strict=True)
        totals = [max(0, span - (length - 1) % stride - 1) for length, stride, span in sides]
        return list(window.pads) == [total // 2 for total in totals] + [total - total // 2 for total in totals]

    pads = query.window(old).pads
    return pads[: len(pads) // 2] != pads[len(pads) // 2 :] and is_same(old) and not is_same(new)


def _lost_end(old: ir.Node, new: ir.Node) -> int | None:
    lengths = zip(dims(old.inputs[0]), dims(new.inputs[0]), strict=True)
    for axis, (was, now, (before, after)) in enumerate(zip(*map(query.slice_ranges, (old, new)), lengths, strict=True)):
        if was and was.step > 0 and was[-1] + was.step >= before and (not now or now[-1] + now.step < after):
            return axis
    return None
