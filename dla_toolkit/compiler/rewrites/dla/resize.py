"""Resampling of rows and columns: Resize in any form, broadcasts, and any other fixed linear map.

What counts for a Resize is where each result lies in the input, not how the attributes spell it. From those positions,
each axis proves to be a repeat, an even pick, an average of pairs, DLA's own linear upsampling, or just a matrix.

Broadcasts are made explicit, since DLA is sure only of equal shapes. Along H and W, repeating a number is a nearest
Resize. Along channels it is a 1x1 convolution with weights of 1.

Transposed so that the rows are its channels, an image is multiplied by a matrix in a 1x1 convolution. Transposes are
slow on DLA, so this is the last resort, and only for a layer that stands between convolutions.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit.compiler.ir.query import activations, attribute, constant, dims, operand, optional_input
from dla_toolkit.compiler.rewrites import builders
from dla_toolkit.compiler.rewrites.driver import Decline, Replacement, Rewriter, require, rewrite
from dla_toolkit.compiler.rules import judge, limits
from dla_toolkit.types import Array, Shape

_HALF = np.float32(0.5)
_ROUNDING = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - _HALF),
    "round_prefer_ceil": lambda at: np.floor(at + _HALF),
}
_FORM_RULES = {rule.code for rule in limits.RULES if rule.layers == "Resize"}
_BAND_INPUTS = 32
"""A result reads only a few neighbours, so a large matrix is applied in bands that read about this many each."""
_MOST_WEIGHTS = 1 << 24


class _Steps(NamedTuple):
    """What is done to one axis, in this order."""

    kept: range
    repeats: int = 1
    linear: int = 1
    averaged: int = 1


def resizes_image(node: ir.Node) -> bool:
    """Whether the Resize takes all of its input, and changes only the rows and columns."""
    scales = constant(optional_input(node, 2))
    return (
        dims(node.inputs[0])[:2] == dims(node.outputs[0])[:2]
        and (scales is None or bool(np.all(scales[:2] == 1)))
        and attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize"
    )


def _positions(node: ir.Node, axis: int) -> Array:
    """Where each result lies along the input's axis, in float32 as ONNX Runtime has it."""
    length, outputs = dims(node.inputs[0])[axis], dims(node.outputs[0])[axis]
    scales = constant(optional_input(node, 2))
    scale = np.float32(outputs / length if scales is None or not scales.size else scales[axis])
    at: Array = np.arange(outputs, dtype=np.float32)
    mode = attribute(node, "coordinate_transformation_mode")
    is_copy = dims(node.inputs[0]) == dims(node.outputs[0])  # Whatever its scales, as in PyTorch too.
    if is_copy or scale == 1 or (outputs == 1 and mode in ("align_corners", "pytorch_half_pixel")):
        return at
    if mode == "align_corners":
        return at * np.float32(length - 1) / np.float32(outputs - 1)
    if mode == "asymmetric":
        return at / scale
    if mode in ("half_pixel", "pytorch_half_pixel"):
        return (at + _HALF) / scale - _HALF
    if mode == "tf_half_pixel_for_nn":
        return (at + _HALF) / scale
    raise Decline(f"its coordinates are {mode}")


def _rounded_positions(node: ir.Node, axis: int) -> Array:
    at = _positions(node, axis)
    return _ROUNDING[attribute(node, "nearest_mode")](at) if attribute(node, "mode") == "nearest" else at  # type: ignore[operator]


def interpolation_matrix(node: ir.Node, axis: int) -> Array:
    """The weight of each input position (columns) in each result (rows)."""
    at, length = _rounded_positions(node, axis), dims(node.inputs[0])[axis]
    cubic, a = attribute(node, "mode") == "cubic", attribute(node, "cubic_coeff_a")
    matrix = np.zeros((len(at), length), np.float32)
    for tap in (-1, 0, 1, 2) if cubic else (0, 1):
        index = np.floor(at) + tap
        d = np.abs(at - index)
        weight = (
            np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)) if cubic else 1 - d
        )
        if cubic and attribute(node, "exclude_outside"):
            weight = weight * ((index >= 0) & (index < length))
        matrix += weight[:, None] * selection_matrix(np.clip(index, 0, length - 1), length)
    return matrix / matrix.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]


def _steps(node: ir.Node, axis: int) -> _Steps | None:
    length, unclipped = dims(node.inputs[0])[axis], _rounded_positions(node, axis)
    if attribute(node, "mode") == "cubic" and length > 1 and np.any(unclipped % 1):
        return None
    at = np.clip(unclipped, 0, length - 1)
    outputs = np.arange(len(at))
    if np.all(at % 1 == _HALF) and (kept := builders.as_range(np.floor(at))):
        return _Steps(kept, averaged=2)
    if np.any(at % 1):
        factor = len(at) // length
        centred = np.clip((outputs + 0.5) / max(factor, 1) - 0.5, 0, length - 1)
        native = len(at) == factor * length and factor in limits.RESIZE_LINEAR and np.allclose(at, centred, 1e-6, 1e-6)
        return _Steps(range(len(at)), linear=factor) if native else None
    if kept := builders.as_range(at):
        return _Steps(kept)
    factor = builders.next_product(len(at), limits.RESIZE_NEAREST) if length == 1 else ceil_div(len(at), length)
    for skipped in range(factor if builders.next_product(factor, limits.RESIZE_NEAREST) == factor else 0):
        if np.array_equal(at, (outputs + skipped) // factor):
            return _Steps(range(skipped, skipped + len(at)), repeats=factor)
    return None


@rewrite("write it with whole scales in a mode that DLA has, or as a matrix product", "Resize")
def resize_by_positions(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not builders.is_fixed_2d(node) or not any(
        finding.rule in _FORM_RULES for finding in judge(node, rewriter.target)
    ):
        return None
    x = operand(node)
    require(resizes_image(node), "it crops, or resizes the batch or the channels")
    rows, columns = (_steps(node, axis) for axis in builders.SPATIAL_AXES)
    if rows is None or columns is None:
        require(rewriter.precedes_work(node), "DLA cannot interpolate so, and no convolution follows it")
        return multiply_axes(rewriter, node, x, [interpolation_matrix(node, axis) for axis in builders.SPATIAL_AXES])
    y = repeat(rewriter, x, [rows.repeats, columns.repeats])
    if max(rows.linear, columns.linear) > 1:
        factors = np.array([1, 1, rows.linear, columns.linear], np.float32)
        y = rewriter.add("Resize", y, None, factors, mode="linear", coordinate_transformation_mode="half_pixel")
    return _pick_averages(rewriter, y, rows, columns)


def _pick_averages(rewriter: Rewriter, x: ir.Value, *axes: _Steps) -> ir.Value:
    if all(steps.averaged == 1 for steps in axes):
        return rewriter.pick(x, *(steps.kept for steps in axes))
    x = rewriter.pick(x, *(range(steps.kept[0], steps.kept[-1] + steps.averaged) for steps in axes))
    return rewriter.pool("AveragePool", x, [builders.AxisWindow(steps.averaged, steps.kept.step) for steps in axes])


def repeat(rewriter: Rewriter, x: ir.Value, factors: list[int]) -> ir.Value:
    """Nearest upsampling by whole factors for H and W, in as many steps as the limit asks for.

    The largest step comes last, so that the tensors before it are small.
    """
    if max(factors) == 1:
        return x
    steps = [builders.largest_factor(factor, limits.RESIZE_NEAREST) for factor in factors]
    require(max(steps) > 1, f"a factor of {max(factors)} cannot be reached in steps")
    x = repeat(rewriter, x, [factor // step for factor, step in zip(factors, steps, strict=True)])
    modes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return rewriter.add("Resize", x, None, np.array([1, 1, *steps], np.float32), **modes)


def expand(rewriter: Rewriter, x: ir.Value, shape: Shape) -> ir.Value:
    require(dims(x)[0] == shape[0], "it broadcasts across the batch")
    if dims(x)[1] != shape[1]:
        x = rewriter.convolve(x, np.ones((shape[1], 1, 1, 1)))
    factors = [
        builders.next_product(shape[axis] // dims(x)[axis], limits.RESIZE_NEAREST) for axis in builders.SPATIAL_AXES
    ]
    return rewriter.crop(repeat(rewriter, x, factors), {axis: (0, shape[axis]) for axis in builders.SPATIAL_AXES})


@rewrite("enlarge the smaller operand to the other's shape", "Add", "Sub", "Mul", "Max")
def equalize_shapes(rewriter: Rewriter, node: ir.Node) -> Replacement:
    operands, shape = activations(node), dims(node.outputs[0])
    if len(operands) != len(node.inputs) or not all(map(builders.is_image, operands)):
        return None
    if all(dims(value) == shape for value in operands):
        return None
    return rewriter.copy_of(node, *(expand(rewriter, value, shape) for value in operands))


@rewrite("write it as a Resize or a convolution", "Expand", "Tile")
def expand_explicitly(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not builders.is_fixed_2d(node):
        return None
    x, shape = operand(node), dims(node.outputs[0])
    if dims(x)[1] > 1:
        x = rewriter.concat([x] * (shape[1] // dims(x)[1]))
    require(all(dims(x)[axis] in (1, shape[axis]) for axis in builders.SPATIAL_AXES), "it tiles rows or columns")
    return expand(rewriter, x, shape)


def selection_matrix(indices: Array | range, length: int) -> Array:
    require(length * len(indices) <= _MOST_WEIGHTS, "it is too large to write as a matrix product")
    return np.equal.outer(indices, np.arange(length)).astype(np.float32)


def multiply_axes(rewriter: Rewriter, node: ir.Node, x: ir.Value, matrices: list[Array]) -> ir.Value:
    """x with its height and its width each multiplied by a matrix.

    `matrices` are for H and for W, each with a row for each position of the result.
    """
    require(rewriter.precedes_work(node), "no convolution follows it, so the host does it better")
    order = [0, 1, 2, 3]
    for axis, matrix in zip(builders.SPATIAL_AXES, matrices, strict=True):
        if not np.array_equal(matrix, np.eye(len(matrix))):
            swap = [0, axis, *(1 if other == axis else other for other in builders.SPATIAL_AXES)]
            x = _multiply_channels(rewriter, _moved(rewriter, x, swap), matrix)
            order = [order[position] for position in swap]
    return _moved(rewriter, x, np.argsort(order).tolist())


def reach(band: Array) -> tuple[int, int]:
    """From the first to past the last input that these rows of a matrix read."""
    read = np.flatnonzero(band.any(axis=0))
    return int(read[0]), int(read[-1]) + 1


def _multiply_channels(rewriter: Rewriter, x: ir.Value, matrix: Array) -> ir.Value:
    bands = np.array_split(matrix, max(1, min(matrix.shape) // _BAND_INPUTS))
    parts = []
    for band in bands:
        start, stop = reach(band) if len(bands) > 1 else (0, matrix.shape[1])
        parts.append(rewriter.convolve(rewriter.crop(x, {1: (start, stop)}), band[:, start:stop, None, None]))
    return rewriter.concat(parts)


def _moved(rewriter: Rewriter, x: ir.Value, order: list[int]) -> ir.Value:
    long = [axis for axis in order if dims(x)[axis] > 1]
    if long == sorted(long):
        return rewriter.reshape(x, [dims(x)[axis] for axis in order])
    return rewriter.transpose(x, order)
