"""Linear layers that are one convolution: branches that are added, as in RepVGG, and layers with nothing between them.

conv(x, u) + conv(x, v) = conv(x, u + v)        conv(conv(x, u), v) = conv(x, v u), if either has one tap

A scale, an average pool and the tensor itself count as depthwise convolutions.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.query import activations, attribute, dims, made_by, operand, scale_and_shift, sole_consumer
from dla_toolkit.compiler.rewrites.builders import AxisWindow, bias_of, parameter, windows_of
from dla_toolkit.compiler.rewrites.dla.scales import suits_fp16
from dla_toolkit.compiler.rewrites.speed.layers import is_by_position
from dla_toolkit.compiler.rewrites.speed.tuner import Swaps, Tuner, speedup
from dla_toolkit.types import Array

_ONE_TAP = [AxisWindow(), AxisWindow()]
_MOST_GROWTH, _FEW_WEIGHTS = 4, 1 << 16
"""Beyond these the one layer has too many weights to win, and they are not worth computing to find that out."""
_MORE_THAN_A_START_MS = 0.006
"""A product of weights rounds otherwise than its factors. To save only the start of a layer is not worth that."""


class Linear(NamedTuple):
    """A layer as a convolution."""

    x: ir.Value
    weights: Array
    bias: Array
    windows: list[AxisWindow]

    @classmethod
    def of(cls, node: ir.Node) -> "Linear":
        x, channels = operand(node), dims(node.outputs[0])[1]
        if node.op_type == "Conv":
            return cls(x, parameter(node, 1), bias_of(node), windows_of(node))
        if node.op_type == "BatchNormalization":
            gain, shift = scale_and_shift(node)
            return cls(x, gain.reshape(-1, 1, 1, 1), shift, _ONE_TAP)
        rows, columns = windows = windows_of(node)
        taps = np.full((channels, 1, rows.kernel, columns.kernel), 1 / (rows.kernel * columns.kernel))
        return cls(x, taps, np.zeros(channels), windows)

    @classmethod
    def identity(cls, x: ir.Value) -> "Linear":
        return cls(x, np.ones((dims(x)[1], 1, 1, 1)), np.zeros(dims(x)[1]), _ONE_TAP)

    @property
    def groups(self) -> int:
        return int(dims(self.x)[1] // self.weights.shape[1])

    def in_groups(self, groups: int) -> Array:
        """The weights for fewer groups, with zeros between the present ones."""
        if (joined := self.groups // groups) == 1:
            return self.weights
        kernels, depth, *taps = self.weights.shape
        wide = np.zeros((kernels, joined, depth, *taps), np.float32)
        wide[np.arange(kernels), np.arange(kernels) // (kernels // self.groups) % joined] = self.weights
        return wide.reshape(kernels, -1, *taps)


def _private(value: ir.Value, *op_types: str) -> Linear | None:
    """The linear layer that makes the value, if it has one reader."""
    node = made_by(value, *op_types)
    is_private = sole_consumer(value) and len(value.uses()) == 1
    return Linear.of(node) if node and is_private and not attribute(node, "ceil_mode") else None


def _is_modest(shape: tuple[int, ...], first: Linear, second: Linear) -> bool:
    return bool(math.prod(shape) <= _FEW_WEIGHTS + _MOST_GROWTH * (first.weights.size + second.weights.size))


def _convolve(tuner: Tuner, merged: Linear, smallest: Array) -> ir.Value | None:
    if not suits_fp16(smallest, merged.weights):
        return None
    return tuner.convolve(merged.x, merged.weights, merged.windows, merged.bias)


@speedup("merge the branches into one convolution", "Add")
def merge_branches(tuner: Tuner, node: ir.Node) -> Swaps | None:
    if not is_by_position(node) or not any(made_by(x, "Conv") for x in activations(node)):
        return None
    left, right = activations(node)
    first, second = (_private(x, "Conv", "BatchNormalization", "AveragePool") for x in (left, right))
    # A bare 1 among its weights would coarsen an INT8 kernel, which does that Add for next to nothing.
    if tuner.precision(node) == "fp16":
        first = Linear.identity(left) if second and second.x is left else first
        second = Linear.identity(right) if first and first.x is right else second
    if first is None or second is None or first.x is not second.x:
        return None
    pairs = list(zip(first.windows, second.windows, strict=True))
    if any(one.stride != other.stride for one, other in pairs):
        return None
    windows, groups = [_union(*pair) for pair in pairs], math.gcd(first.groups, second.groups)
    shape = (len(first.weights), dims(first.x)[1] // groups, *(each.kernel for each in windows))
    if not _is_modest(shape, first, second):
        return None
    weights = np.zeros(shape, np.float32)
    for branch in (first, second):
        rows, columns = (_taps_within(*pair) for pair in zip(branch.windows, windows, strict=True))
        weights[:, :, rows[:, None], columns] += branch.in_groups(groups)
    y = _convolve(tuner, Linear(first.x, weights, first.bias + second.bias, windows), first.weights)
    return {node.outputs[0]: y} if y else None


def _offsets(window: AxisWindow) -> Array:
    return np.arange(window.kernel) * window.dilation - window.before


def _union(one: AxisWindow, other: AxisWindow) -> AxisWindow:
    """The least window that has the taps of both, and as many results as the first."""
    offsets = np.concatenate([_offsets(one), _offsets(other)])
    low, high = int(offsets.min()), int(offsets.max())
    dilation = int(np.gcd.reduce(offsets - low)) or 1
    return AxisWindow(
        (high - low) // dilation + 1, one.stride, dilation, -low, one.after + high - int(_offsets(one)[-1])
    )


def _taps_within(window: AxisWindow, union: AxisWindow) -> Array:
    return np.asarray((_offsets(window) + union.before) // union.dilation)


@speedup("let the convolution after it take the channels, with zero weights for the others", "Conv")
def merge_selection(tuner: Tuner, node: ir.Node) -> Swaps | None:
    """Merge a one-hot convolution into the next, whose kernels keep their weights."""
    first = _private(operand(node), "Conv")
    if first is None or first.windows != _ONE_TAP or np.count_nonzero(first.weights[0]) != 1:
        return None
    is_one_hot = np.count_nonzero(first.weights) == len(first.weights) == np.count_nonzero(first.weights == 1)
    return _product(tuner, first, node) if is_one_hot else None


@speedup("merge it with the convolution next to it", "Conv", least_ms=_MORE_THAN_A_START_MS)
def merge_consecutive(tuner: Tuner, node: ir.Node) -> Swaps | None:
    first = _private(operand(node), "Conv")
    return _product(tuner, first, node) if first else None


def _product(tuner: Tuner, first: Linear, node: ir.Node) -> Swaps | None:
    second = Linear.of(node)
    is_padded = any(each.before or each.after for each in second.windows)
    if second.windows != _ONE_TAP and (first.windows != _ONE_TAP or (is_padded and first.bias.any())):
        return None
    windows = first.windows if second.windows == _ONE_TAP else second.windows
    groups, taps = math.gcd(first.groups, second.groups), [each.kernel for each in windows]
    kernels, middle, depth = (dims(x)[1] // groups for x in (node.outputs[0], second.x, first.x))
    if not _is_modest((groups, kernels, depth, *taps), first, second):
        return None
    outer = second.in_groups(groups).reshape(groups, kernels, middle, -1)
    if first.groups == dims(first.x)[1] == len(first.weights):
        product = outer * first.weights.reshape(groups, 1, middle, -1)
    elif _is_modest((groups, middle, depth, *first.weights.shape[2:]), first, second):
        inner = first.in_groups(groups).reshape(groups, 1, middle, -1)
        product = (outer.transpose(0, 3, 1, 2) @ inner).reshape(groups, outer.shape[3], kernels, depth, -1)
        product = product.transpose(0, 2, 3, 1, 4)
    else:
        return None
    bias = second.bias + (outer.sum(axis=3) @ first.bias.reshape(groups, middle, 1)).ravel()
    merged = Linear(first.x, product.reshape(groups * kernels, depth, *taps), bias, windows)
    y = _convolve(tuner, merged, second.weights)
    return {node.outputs[0]: y} if y else None
