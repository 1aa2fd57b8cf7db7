"""The backward pass of each layer, in NumPy and ONNX Runtime."""

import functools
import itertools
import logging
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.execute.session import node_session
from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.axes import permutation, reduced_axes
from dla_toolkit.compiler.ir.ops import (
    COMPARISONS,
    CONVOLUTIONS,
    REDUCTIONS,
    RESHAPES,
    SHARES_FACTOR,
    SLICES,
    WINDOW_POOLS,
)
from dla_toolkit.types import Array

log = logging.getLogger(__name__)

APPROXIMATE = {"Pow", *COMPARISONS, "Sin", "Cos", "GlobalMaxPool", "LRN", "Pad", "Resize", *CONVOLUTIONS}
"""Rare layers whose gradient is only passed through, which suffices to steer choices. Of convolutions that means those
with computed weights, and of Resizes those by a fraction. A Resize by a whole number is taken for a nearest one."""

_LEAST_ROOT = 0.01

ForwardPass = Mapping[ir.Value, Array]
Backward = Callable[[Array, ForwardPass], list[Array]]
"""From the gradient of a layer's output, and the forward pass, to that of each of its activations."""

_SLOPES: dict[str, Callable[[ir.Node, Array, Array], Array]] = {
    "Relu": lambda node, x, y: y > 0,
    "Clip": lambda node, x, y: (y > query.clip_bounds(node)[0]) & (y < query.clip_bounds(node)[1]),
    "LeakyRelu": lambda node, x, y: np.where(x > 0, np.float32(1), np.float32(query.attribute(node, "alpha"))),
    "PRelu": lambda node, x, y: np.where(x > 0, np.float32(1), np.asarray(query.constant(node.inputs[1]))),
    "Sigmoid": lambda node, x, y: y * (1 - y),
    "Tanh": lambda node, x, y: 1 - y * y,
    "Exp": lambda node, x, y: y,
    "Neg": lambda node, x, y: np.asarray(-1, np.float32),
    "Sqrt": lambda node, x, y: 0.5 / np.maximum(y, _LEAST_ROOT),
    "Abs": lambda node, x, y: np.sign(x),
    "BatchNormalization": lambda node, x, y: query.scale_and_shift(node)[0].astype(np.float32)[:, None, None],
}


def has_gradient(node: ir.Node) -> bool:
    """Whether a host node's backward pass is known."""
    data = query.activations(node)
    if node.domain or not data or not all(map(_is_fixed_and_real, (*data, *node.outputs))):
        return False
    if node.op_type in (*SHARES_FACTOR, "Mul", "Div", "Concat"):
        return True
    if node.op_type == "MatMul":
        return all(len(query.dims(value)) > 1 for value in node.inputs)
    if data != [node.inputs[0]] or (len(node.outputs) > 1 and node.op_type != "Split"):
        return False
    if node.op_type in (*CONVOLUTIONS, *WINDOW_POOLS, "BatchNormalization"):
        return len(query.dims(data[0])) == 4
    if node.op_type == "Resize":
        return not np.any(np.mod(query.dims(node.outputs[0]), query.dims(data[0])))
    return node.op_type in (
        *_SLOPES,
        *RESHAPES,
        *SLICES,
        *REDUCTIONS,
        "GlobalAveragePool",
        "Transpose",
        "Softmax",
        "Pow",
    )


def _is_fixed_and_real(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT and 0 not in (query.static_shape(value) or (0,))


def load_backward(node: ir.Node) -> Backward:
    """The layer's backward pass. A Split's gradient arrives with its pieces joined."""
    if node.op_type in CONVOLUTIONS and len(query.activations(node)) == 1:
        return _convolution(node)
    if node.op_type in (*SHARES_FACTOR, "Mul", "Div", "MatMul"):
        return functools.partial(_arithmetic, node)
    if node.op_type in (*REDUCTIONS, "GlobalAveragePool"):
        return functools.partial(_reduction, node)
    if node.op_type in WINDOW_POOLS and len(query.dims(node.inputs[0])) == 4:
        return functools.partial(_pool, node)
    return functools.partial(_other, node)


def _convolution(node: ir.Node) -> Backward:
    """A convolution's backward pass. Each of Conv and ConvTranspose is the other's gradient."""
    geometry, shape = query.window(node), query.dims(node.inputs[0])
    is_conv = node.op_type == "Conv"
    source, result = (ir.Value(name=name, type=ir.TensorType(ir.DataType.FLOAT)) for name in ("source", "result"))
    weights = ir.Value(name="weights", const_value=query.operand(node, 1).const_value)
    unpadded = geometry._replace(pads=(0,) * len(geometry.pads)) if is_conv else geometry
    attributes = {**unpadded.as_attributes(), "group": query.attribute(node, "group")}
    run = node_session(ir.node("ConvTranspose" if is_conv else "Conv", [source, weights], attributes, outputs=[result]))
    starts = (0, 0, *(geometry.pads if is_conv else [0] * len(shape))[: len(shape) - 2])
    return lambda gradient, _: [_cut(run([gradient])[0], starts, shape)]


def _cut(array: Array, starts: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    piece = array[tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))]
    missing = np.subtract(shape, piece.shape)
    return np.pad(piece, [(0, count) for count in missing]) if missing.any() else piece


def _arithmetic(node: ir.Node, gradient: Array, tensors: ForwardPass) -> list[Array]:
    operands = [
        np.asarray(tensors[value] if value in tensors else query.constant(value)) for value in filter(None, node.inputs)
    ]
    results = []
    for index, x in enumerate(operands):
        if node.inputs[index] not in tensors:
            continue
        share = -gradient if node.op_type == "Sub" and index else gradient
        if node.op_type == "Mul":
            share = gradient * operands[1 - index]
        elif node.op_type == "Div":
            share = gradient / operands[1] * (-tensors[node.outputs[0]] if index else 1)
        elif node.op_type == "MatMul":
            share = operands[0].swapaxes(-1, -2) @ gradient if index else gradient @ operands[1].swapaxes(-1, -2)
        elif node.op_type in ("Max", "Min"):
            share = gradient * (x == tensors[node.outputs[0]])
        axes = tuple(axis for axis in range(-share.ndim, 0) if axis < -x.ndim or x.shape[axis] != share.shape[axis])
        results.append(share.sum(axis=axes).reshape(x.shape) if axes else share)
    return results


def _reduction(node: ir.Node, gradient: Array, tensors: ForwardPass) -> list[Array]:
    x, y = tensors[query.operand(node)], tensors[node.outputs[0]]
    axes = reduced_axes(node)
    kept = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    if node.op_type in ("ReduceMax", "ReduceMin"):
        is_chosen = x == y.reshape(kept)
        return [gradient.reshape(kept) * is_chosen / is_chosen.sum(tuple(axes), np.float32, keepdims=True)]
    return [np.broadcast_to(gradient.reshape(kept) * (1 if node.op_type == "ReduceSum" else y.size / x.size), x.shape)]


def _pool(node: ir.Node, gradient: Array, tensors: ForwardPass) -> list[Array]:
    geometry, x, y = query.window(node), tensors[query.operand(node)], tensors[node.outputs[0]]
    margins = [(pad, span + pad) for pad, span in zip(geometry.pads, geometry.spans, strict=False)]
    padded = np.pad(x, [(0, 0), (0, 0), *margins], constant_values=-np.inf)
    result, left = np.zeros_like(padded), gradient.copy()
    for tap in itertools.product(*map(range, geometry.kernel)):
        steps = zip(tap, geometry.dilations, geometry.strides, y.shape[2:], strict=True)
        rows, columns = (slice(k * gap, k * gap + stride * size, stride) for k, gap, stride, size in steps)
        share = (
            left * (padded[..., rows, columns] == y)
            if node.op_type == "MaxPool"
            else left / np.float32(np.prod(geometry.kernel))
        )
        result[..., rows, columns] += share
        if node.op_type == "MaxPool":
            left -= share
    return [_cut(result, (0, 0, *geometry.pads[:2]), x.shape)]


def _other(node: ir.Node, gradient: Array, tensors: ForwardPass) -> list[Array]:
    data = [tensors[value] for value in query.activations(node)]
    x, y = data[0], tensors[node.outputs[0]]
    if node.op_type in _SLOPES:
        return [gradient * _SLOPES[node.op_type](node, x, y)]
    if node.op_type == "Pow" and (power := query.constant(node.inputs[1])) is not None:
        return [gradient * np.float32(power) * np.divide(y, x, out=np.zeros_like(y), where=x != 0)]
    if node.op_type == "Softmax":
        return [y * (gradient - (gradient * y).sum(query.axis_of(node), keepdims=True))]
    if node.op_type == "Concat":
        ends = np.cumsum([query.dims(value)[query.axis_of(node)] for value in node.inputs])
        pieces = zip(node.inputs, np.split(gradient, ends[:-1], query.axis_of(node)), strict=True)
        return [piece for value, piece in pieces if value in tensors]
    if node.op_type == "Slice":
        result = np.zeros_like(x)
        result[query.slice_index(node)] = gradient
        return [result]
    if node.op_type == "Transpose":
        return [gradient.transpose(np.argsort(permutation(node)))]
    if node.op_type == "Resize" and not np.any(np.mod(y.shape, x.shape)):
        blocks = [count for size, large in zip(x.shape, y.shape, strict=True) for count in (size, large // size)]
        return [gradient.reshape(blocks).sum(axis=tuple(range(1, len(blocks), 2)))]
    if node.op_type in ("Split", *RESHAPES):
        return [gradient.reshape(x.shape)]
    if node.op_type not in APPROXIMATE:  # Only `no_check` lets such a layer this far.
        log.warning("Calibration has no gradient for %s, so the ranges before %r may be poor.", node.op_type, node.name)
    return [np.resize(gradient, array.shape) for array in data]
