"""Reads and builds the few layers that rewrites are made of."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.query import Window, constant, dims, is_constant, optional_input
from dla_toolkit.compiler.rules.limits import CHANNEL_GRID
from dla_toolkit.compiler.rules.rule import Limit
from dla_toolkit.types import Array, Shape

SPATIAL_AXES = (2, 3)


class AxisWindow(NamedTuple):
    """How a window moves along one axis."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def outputs(self, length: int) -> int:
        return (length + self.before + self.after - self.span) // self.stride + 1

    def in_blocks(self, block: int, length: int) -> tuple["AxisWindow", "AxisWindow"]:
        """The same reach in two steps: whole blocks, then a window over those. `block` divides the stride."""
        kernel, stride, before = ceil_div(self.kernel, block), self.stride // block, self.before // block
        needed = (self.outputs(length) - 1) * stride + kernel - before
        first = AxisWindow(block, block, before=self.before % block)
        if first.outputs(length) < needed:
            first = first._replace(after=-(length + first.before) % block)
        return first, AxisWindow(kernel, stride, before=before, after=max(0, needed - first.outputs(length)))


_ONE_BY_ONE = (AxisWindow(), AxisWindow())


def windows_of(node: ir.Node) -> list[AxisWindow]:
    kernel, strides, dilations, pads = query.window(node)
    return [AxisWindow(*axis) for axis in zip(kernel, strides, dilations, pads, pads[len(kernel) :], strict=False)]


def output_padding_of(node: ir.Node) -> Shape:
    """What a ConvTranspose adds after its pads have cropped it, be that stated so or by `output_shape`."""
    axes = zip(windows_of(node), dims(node.inputs[0])[2:], dims(node.outputs[0])[2:], strict=True)
    return tuple(outputs - ((length - 1) * s.stride + s.span - s.before - s.after) for s, length, outputs in axes)


def window_attributes(windows: Sequence[AxisWindow]) -> dict[str, Shape | None]:
    """The windows as attributes for `copy_of`, with None for whatever else could describe them."""
    dropped = dict.fromkeys(("auto_pad", "ceil_mode", "dilations", "output_shape", "output_padding"))
    return {**dropped, **_window(windows).as_attributes()}


def _window(windows: Sequence[AxisWindow]) -> Window:
    kernel, strides, dilations, before, after = zip(*windows, strict=True)
    return Window(kernel, strides, dilations, before + after)


def along(axis: int, window: AxisWindow, others: Sequence[AxisWindow] = _ONE_BY_ONE) -> list[AxisWindow]:
    """The windows of H and W, with that of one of them (2 or 3) set."""
    return [window if axis == position else other for position, other in zip(SPATIAL_AXES, others, strict=True)]


def is_image(value: ir.Value | None) -> bool:
    return len(dims(value)) == 4


def has_fixed_parameters(node: ir.Node) -> bool:
    """Whether the first input is computed, and every other is constant or absent."""
    return not is_constant(node.inputs[0]) and query.has_constant_parameters(node)


def is_fixed_2d(node: ir.Node) -> bool:
    return has_fixed_parameters(node) and is_image(node.inputs[0]) and is_image(node.outputs[0])


def parameter(node: ir.Node, index: int) -> Array:
    """An input that is known to be constant."""
    numbers = constant(node.inputs[index])
    assert numbers is not None, node
    return numbers


def by_channel(node: ir.Node) -> list[Array]:
    """The parameters of which a pointwise layer has one for each channel: only a BatchNormalization has any."""
    return [parameter(node, index) for index in range(1, 5)] if node.op_type == "BatchNormalization" else []


def bias_of(conv: ir.Node) -> Array:
    bias = constant(optional_input(conv, 2))
    return np.zeros(dims(conv.outputs[0])[1], np.float32) if bias is None else bias


def largest_factor(number: int, limit: Limit) -> int:
    """The largest divisor within the limit: 1 if there is no other."""
    return next(factor for factor in range(min(number, limit.high), 0, -1) if number % factor == 0)


def next_product(number: int, limit: Limit) -> int:
    """The least number from this one up that is a product of factors within the limit."""

    def is_product(rest: int) -> bool:
        while (factor := largest_factor(rest, limit)) > 1:
            rest //= factor
        return rest == 1

    return next(filter(is_product, itertools.count(number)))


def _reach(kept: range, length: int) -> tuple[int, int]:
    return kept[0], min(length, kept[-1] + kept.step)


def as_range(indices: Array) -> range | None:
    """The indices as a range, if they rise evenly."""
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    kept = range(int(indices[0]), int(indices[-1]) + 1, max(step, 1))
    return kept if np.array_equal(kept, indices) else None


class Builder(Editor):
    """An editor that builds the layers that rewrites are made of. A method adds nothing where nothing is needed."""

    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        return x if dims(x) == tuple(shape) else self.add("Reshape", x, np.array(shape, np.int64))

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        return x if list(order) == sorted(order) else self.add("Transpose", x, perm=[int(axis) for axis in order])

    def crop(self, x: ir.Value, bounds: dict[int, tuple[int, int]]) -> ir.Value:
        """Keep from start to stop on each axis given."""
        return self.slice(x, [range(*bounds.get(axis, (0, length))) for axis, length in enumerate(dims(x))])

    def on_grid(self, x: ir.Value, start: int, stop: int) -> tuple[int, int]:
        """The bounds of the whole blocks of channels that hold these."""
        return start - start % CHANNEL_GRID, min(dims(x)[1], stop + -stop % CHANNEL_GRID)

    def concat(self, parts: Sequence[ir.Value], axis: int = 1) -> ir.Value:
        return parts[0] if len(parts) == 1 else self.add("Concat", *parts, axis=axis)

    def combine(self, op_type: str, parts: Sequence[ir.Value]) -> ir.Value:
        return functools.reduce(functools.partial(self.add, op_type), parts)

    def zero_pad(self, x: ir.Value, amounts: dict[int, tuple[int, int]]) -> ir.Value:
        pads = np.array([amounts.get(axis, (0, 0)) for axis in range(4)], np.int64)
        return self.add("Pad", x, pads.T.ravel()) if pads.any() else x

    def scale_shift(self, x: ir.Value, gain: Array | float = 1.0, shift: Array | float = 0.0) -> ir.Value:
        """x * gain + shift, each uniform or by channel, in the form that TensorRT always makes a Scale layer of."""
        if np.all(gain == 1) and not np.any(shift):
            return x
        ones = np.ones(dims(x)[1], np.float32)
        return self.add("BatchNormalization", x, ones * gain, ones * shift, ones * 0, ones, epsilon=0.0)

    def convolve(
        self, x: ir.Value, weights: Array, windows: Sequence[AxisWindow] = _ONE_BY_ONE, bias: Array | None = None
    ) -> ir.Value:
        """The number of groups follows from the weights."""
        group = dims(x)[1] // weights.shape[1]
        return self.add("Conv", x, weights, bias, group=group, **_window(windows).as_attributes())

    def depthwise(self, x: ir.Value, taps: Array, windows: Sequence[AxisWindow]) -> ir.Value:
        """The same taps for every channel."""
        kernel = taps.reshape([window.kernel for window in windows]).astype(np.float32)
        return self.convolve(x, np.tile(kernel, (dims(x)[1], 1, 1, 1)), windows)

    def pool(self, op_type: str, x: ir.Value, windows: Sequence[AxisWindow]) -> ir.Value:
        """A MaxPool, or an AveragePool that counts its padding."""
        windows = [
            window._replace(stride=1) if window.span == length + window.before + window.after else window
            for window, length in zip(windows, dims(x)[2:], strict=True)
        ]
        if all(window == AxisWindow() for window in windows):
            return x
        counted = {"count_include_pad": 1} if op_type == "AveragePool" else {}
        return self.add(op_type, x, **_window(windows).as_attributes(), **counted)

    def pick(self, x: ir.Value, rows: range, columns: range) -> ir.Value:
        """Evenly spaced rows and columns: a Slice, then a pool whose window is one number."""
        x = self.crop(x, {2: _reach(rows, dims(x)[2]), 3: _reach(columns, dims(x)[3])})
        return self.pool("MaxPool", x, [AxisWindow(stride=kept.step) for kept in (rows, columns)])

    def slice(self, x: ir.Value, kept: Sequence[range]) -> ir.Value:
        """The Slice that `slice_ranges` would read so."""
        is_whole = all(part == range(length) for part, length in zip(kept, dims(x), strict=True))
        return x if is_whole else self.add("Slice", x, *self.slice_indices(x, kept))

    def slice_indices(self, x: ir.Value, kept: Sequence[range]) -> list[Array]:
        """Starts, ends, axes and steps within the shape, as INT32: TensorRT 10 makes Constant layers of INT64 ones."""
        cut = [(axis, part) for axis, part in enumerate(kept) if part != range(dims(x)[axis])] or [(0, kept[0])]
        cut = [(axis, part if len(part) > 1 else range(part.start, part.start + len(part))) for axis, part in cut]
        # A stop of -1 means "past the start" to a range, but "the last" to ONNX.
        columns = [
            (part.start, part.stop if part.stop >= 0 else -dims(x)[axis] - 1, axis, part.step) for axis, part in cut
        ]
        return [np.array(column, np.int32) for column in zip(*columns, strict=True)]
