"""What a node does to the axes of a tensor with a static shape: which it moves, reduces or splits."""

import itertools
import math
from collections.abc import Iterable

import onnx_ir as ir

from dla_toolkit.compiler.ir.ops import GLOBAL_POOLS, RESHAPES
from dla_toolkit.compiler.ir.query import attribute, constant, dims, optional_input, static_shape
from dla_toolkit.types import Array, Shape


def permutation(transpose: ir.Node) -> tuple[int, ...]:
    stated = transpose.attributes.get_ints("perm")
    return tuple(stated or reversed(range(len(dims(transpose.inputs[0])))))


def keeps_flat_order(node: ir.Node) -> bool:
    """Whether it is any kind of Reshape, or a Transpose that moves only dimensions of 1."""
    if node.op_type != "Transpose":
        return node.op_type in RESHAPES
    shape = static_shape(node.inputs[0])
    if shape is None:
        return False
    moved = [axis for axis in permutation(node) if shape[axis] != 1]
    return moved == sorted(moved)


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length != 1]


def axis_sources(shuffle: ir.Node) -> dict[int, int] | None:
    """For an axis of the result, the input's axis that it is. None if the shuffle merges or splits axes."""
    if shuffle.op_type == "Transpose":
        return dict(enumerate(permutation(shuffle)))
    before, after = dims(shuffle.inputs[0]), dims(shuffle.outputs[0])
    if [before[axis] for axis in long_axes(before)] != [after[axis] for axis in long_axes(after)]:
        return None
    return dict(zip(long_axes(after), long_axes(before), strict=True))


def same_axis(shape: Shape, axis: int, reshaped: Shape) -> int | None:
    """The axis of another shape of the same tensor along which the same numbers lie."""
    wanted = math.prod(shape[:axis]), shape[axis]
    return next((at for at, length in enumerate(reshaped) if (math.prod(reshaped[:at]), length) == wanted), None)


def reduced_axes(node: ir.Node) -> list[int]:
    rank = len(dims(node.inputs[0]))
    if node.op_type in GLOBAL_POOLS:
        return list(range(2, rank))
    given = constant(optional_input(node, 1))
    axes = attribute(node, "axes") if given is None else given.tolist()
    if not axes:
        return [] if attribute(node, "noop_with_empty_axes") else list(range(rank))
    return sorted(axis % rank for axis in axes)


def end_to_end(parts: Iterable[ir.Value], axis: int = 1) -> list[tuple[int, int]]:
    """Where each part starts and stops along the axis, as the inputs of a Concat or the outputs of a Split."""
    return list(itertools.pairwise(itertools.accumulate((dims(part)[axis] for part in parts), initial=0)))


def aligned_shape(shape: Shape, rank: int) -> Shape:
    """The shape with leading axes of 1 up to that rank, as broadcasting reads it."""
    return (1,) * (rank - len(shape)) + shape


def with_rank(numbers: Array, rank: int) -> Array:
    return numbers.reshape(aligned_shape(numbers.shape, rank))
