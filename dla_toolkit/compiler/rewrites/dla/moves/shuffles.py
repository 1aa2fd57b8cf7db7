"""Shuffles, as TensorRT calls reshapes and transposes.

A chain of shuffles is one permutation, and often none at all. A layer that treats every number alike, f, commutes
with them: f(reshape(x)) = reshape(f(x)).
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.axes import axis_sources, keeps_flat_order, long_axes, permutation, same_axis
from dla_toolkit.compiler.ir.ops import PERMUTATIONS, POINTWISE, RESHAPES, SHUFFLES, SLICE_OR_CONCAT
from dla_toolkit.compiler.ir.query import (
    axis_of,
    dims,
    made_by,
    operand,
    sole_consumer,
    static_shape,
)
from dla_toolkit.compiler.rewrites.builders import (
    AxisWindow,
    has_fixed_parameters,
    is_image,
)
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, plain_producer, rewrite
from dla_toolkit.compiler.rules import judge, limits, verdict

_NEIGHBOUR_RULES = {limits.SHUFFLE_NEIGHBOUR.code, limits.SHUFFLE_NEIGHBOUR_11.code}


def _ancestors(shuffle: ir.Node) -> Iterator[tuple[ir.Value, list[int]]]:
    """Values further and further back whose axes are only moved, each with its long axes in the result's order."""
    order = long_axes(dims(shuffle.outputs[0]))
    node: ir.Node | None = shuffle
    while node is not None and (sources := axis_sources(node)) is not None:
        order = [sources[axis] for axis in order]
        yield operand(node), order
        node = plain_producer(operand(node), *SHUFFLES)


@rewrite("cancel it against the reshapes and transposes next to it", *SHUFFLES)
def merge_shuffles(rewriter: Rewriter, node: ir.Node) -> Replacement:
    x, result = operand(node), node.outputs[0]
    if x.is_initializer() or (node.op_type == "Identity" and result.is_graph_output()):
        return None
    if keeps_flat_order(node):
        source = x
        while (
            dims(source) != dims(result)
            and (shuffle := plain_producer(source, *SHUFFLES))
            and keeps_flat_order(shuffle)
        ):
            if _ends_a_rearrangement(shuffle):
                break
            source = operand(shuffle)
        if source is not x or node.op_type != "Reshape" or dims(x) == dims(result):
            return rewriter.reshape(source, dims(result))
        return None
    for source, order in list(_ancestors(node))[1:]:
        if order == sorted(order):
            return rewriter.reshape(source, dims(result))
    if inner := plain_producer(x, "Transpose"):
        return rewriter.transpose(operand(inner), [permutation(inner)[axis] for axis in permutation(node)])
    return None


def _ends_a_rearrangement(shuffle: ir.Node) -> bool:
    """Whether it comes back to an image from a Transpose of higher rank, as a channel shuffle does."""
    x = operand(shuffle)
    return is_image(shuffle.outputs[0]) and len(dims(x)) > 4 and made_by(x, "Transpose") is not None


@rewrite("apply it before the reshape, on four dimensions", *POINTWISE, "Softmax")
def hoist_above_reshape(rewriter: Rewriter, node: ir.Node) -> Replacement:
    x = operand(node)
    shuffle = plain_producer(x, *RESHAPES)
    if shuffle is None or is_image(x) or not is_image(shuffle.inputs[0]):
        return None
    if len(dims(x)) < 4 and axis_sources(shuffle) is not None:
        return None  # Layout normalization takes it, and moves no numbers.
    if not sole_consumer(x) or not has_fixed_parameters(node):
        return None
    if node.op_type != "Softmax":
        return rewriter.reshape(rewriter.copy_of(node, operand(shuffle)), dims(x))
    axis = same_axis(dims(x), axis_of(node), dims(shuffle.inputs[0]))
    return rewriter.reshape(rewriter.copy_of(node, operand(shuffle), axis=axis), dims(x)) if axis else None


@rewrite("put a copying layer between it and the Slice or Concat next to it", "Reshape", "Transpose")
def separate_from_slice_or_concat(rewriter: Rewriter, node: ir.Node) -> Replacement:
    broken = {finding.rule for finding in judge(node, rewriter.target)}
    if not broken or not broken <= _NEIGHBOUR_RULES or is_packing(node):
        return None
    if any(verdict(layer, rewriter.target) == "no" for layer in _layers_round(node)):
        return None  # The host is about to have them, and does shuffles for nothing.
    follows, leads = (
        any(n.op_type in SLICE_OR_CONCAT for n in side) for side in (node.predecessors(), node.successors())
    )
    y = rewriter.copy_of(node, copying_layer(rewriter, operand(node)) if follows else operand(node))
    return copying_layer(rewriter, y) if leads else y


@rewrite("put a copying layer between it and the Slice or Concat after it", "Softmax")
def separate_softmax(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if {finding.rule for finding in judge(node, rewriter.target)} != {limits.SOFTMAX_NEIGHBOUR.code}:
        return None
    return copying_layer(rewriter, rewriter.copy_of(node, operand(node)))


def _layers_round(shuffle: ir.Node) -> set[ir.Node]:
    """The slices and concats that it reaches through those and shuffles alone, and the layers at their border."""
    found, waiting = {shuffle}, [shuffle]
    while waiting:
        node = waiting.pop()
        new = {*node.predecessors(), *node.successors()} - found
        found |= new
        waiting.extend(other for other in new if other.op_type in (*SHUFFLES, *SLICE_OR_CONCAT))
    return {node for node in found if node.op_type not in SHUFFLES}


def copying_layer(rewriter: Rewriter, x: ir.Value) -> ir.Value:
    y = rewriter.depthwise(x, np.ones(1), [AxisWindow(), AxisWindow()])
    conv = y.producer()
    return y if conv and rewriter.fits(conv) else rewriter.add("MaxPool", x, kernel_shape=[1, 1])


def _shuffles_up_to(shuffle: ir.Node) -> list[ir.Node]:
    """The chain that ends in this shuffle, from its start."""
    chain = [shuffle]
    while earlier := plain_producer(operand(chain[-1]), *SHUFFLES):
        chain.append(earlier)
    return chain[::-1]


def _is_inner(rewriter: Rewriter, shuffle: ir.Node) -> bool:
    """Whether the shuffle would be a layer of the loadable, and neither packing nor the host's."""
    return rewriter.precedes_work(shuffle) and not _is_input_packing(shuffle)


def is_packing(shuffle: ir.Node) -> bool:
    return _is_input_packing(shuffle) or _is_output_packing(shuffle)


def _is_input_packing(shuffle: ir.Node) -> bool:
    """Whether packing can do the shuffle. It gives an input one form, so all its readers must want that."""
    first = _shuffles_up_to(shuffle)[0]
    source, form = operand(first), (first.op_type, dims(first.outputs[0]))
    return source.is_graph_input() and all((n.op_type, static_shape(n.outputs[0])) == form for n in source.consumers())


def _is_output_packing(shuffle: ir.Node) -> bool:
    return all(reader.op_type in SHUFFLES and _is_output_packing(reader) for reader in shuffle.successors())


def can_stay(rewriter: Rewriter, shuffle: ir.Node) -> bool:
    """Whether the shuffle needs no convolution: it has rank 4 at most, and is packing or a layer that fits."""
    chain = _shuffles_up_to(shuffle)
    if any(len(dims(node.outputs[0])) > 4 for node in chain) or made_by(operand(chain[0]), *PERMUTATIONS):
        return False
    return not _is_inner(rewriter, shuffle) or all(map(rewriter.fits, chain))
