"""Layer, group and instance normalization, with no root or division, and with no square that could leave FP16's range.

For c = x - mean(x) and any s > 0:        c / sqrt(mean(c^2) + eps) = u / sqrt(v),  u = s c,  v = mean(u^2) + s^2 eps

s is roughly the reciprocal of c's magnitude, which puts v in a known range whatever finite numbers FP16 holds in x.
Over that range a piecewise-linear fit gives 1 / sqrt(v) to one part in 1000, and a Newton step to two in a million.
The fit is convex: a sum of Relus with positive weights, between two 1x1 convolutions, so nothing in it cancels.

It takes some 25 layers, so only the norms that the frontend has marked are written so.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.ops import RESHAPES
from dla_toolkit.compiler.ir.query import attribute, axis_of, dims, is_for_dla, operand, size
from dla_toolkit.compiler.rewrites.builders import SPATIAL_AXES, has_fixed_parameters, is_image, parameter
from dla_toolkit.compiler.rewrites.dla.layout import CHANNELS_FIRST, CHANNELS_LAST, from_nchw, to_nchw
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, plain_producer, require, rewrite
from dla_toolkit.compiler.rules import limits
from dla_toolkit.types import Array

_REMEDY = "write it in FP16 with means, products and a piecewise-linear fit, which is right to 2 parts in a million"
_LARGEST = float(limits.FP16_RANGE.high)
_PEAK = 64.0
"""About the most that u can be, so that FP16 holds its square."""
_MOST_GAIN = 16.0
_KNOT_RATIO = 1.15
"""Between knots so far apart, a chord of 1 / sqrt(v) lies at most 0.0018 too high. Half of that is taken off."""
_ROUNDING_MARGIN = 1.5


class _PiecewiseLinear(NamedTuple):
    """A falling, convex function through these points. It is constant after the last."""

    knots: Array
    values: Array

    def layers(self, rewriter: Rewriter, x: ir.Value, largest: float) -> ir.Value:
        """The function of an x of one channel, from 0 to `largest`."""
        knots, slopes = self.knots[1:], np.append(np.diff(self.values) / np.diff(self.knots), 0)
        gains = 2.0 ** np.floor(np.log2(np.minimum(1 / knots, _LARGEST / 2 / largest)))
        weights = np.diff(slopes) / gains
        require(weights.max() <= _LARGEST, "its variance spans more than FP16 can hold")
        ramps = rewriter.add("Relu", rewriter.convolve(x, -gains.reshape(-1, 1, 1, 1), bias=gains * knots))
        return rewriter.convolve(ramps, weights.reshape(1, -1, 1, 1), bias=self.values[-1:])


@rewrite(_REMEDY, "LayerNormalization")
def layer_norm(rewriter: Rewriter, node: ir.Node) -> Replacement:
    x = operand(node)
    if not is_for_dla(node) or not has_fixed_parameters(node) or len(dims(x)) not in CHANNELS_LAST:
        return None
    over_pixels = axis_of(node) < len(dims(x)) - 1
    require(not over_pixels or axis_of(node) == 1, "it spans neither the last axis alone nor all of a sample")
    axis_map = (CHANNELS_FIRST if over_pixels else CHANNELS_LAST)[len(dims(x))]
    y = from_nchw(rewriter, _normalized(rewriter, node, to_nchw(rewriter, x, axis_map), 1, over_pixels), axis_map)
    for op_type, numbers in zip(("Mul", "Add"), node.inputs[1:], strict=False):
        y = y if numbers is None else rewriter.add(op_type, y, numbers)
    return y


@rewrite(_REMEDY, "InstanceNormalization")
def instance_norm(rewriter: Rewriter, node: ir.Node) -> Replacement:
    """Instance normalization, and PyTorch's group normalization, which reshapes each group into one channel."""
    x = operand(node)
    if not is_for_dla(node) or not has_fixed_parameters(node) or len(dims(x)) not in (3, 4, 5):
        return None
    batch, groups = dims(x)[:2]
    image = operand(shuffle) if (shuffle := plain_producer(x, *RESHAPES)) else x
    if not is_image(image) or dims(image)[0] != batch or dims(image)[1] % groups:
        height, width = (1, *dims(x)[2:])[-2:]
        image = rewriter.reshape(x, (batch, size(x) // (batch * height * width), height, width))
    gain, shift = (parameter(node, index).repeat(dims(image)[1] // groups) for index in (1, 2))
    y = rewriter.scale_shift(_normalized(rewriter, node, image, groups, over_pixels=True), gain, shift)
    return rewriter.reshape(y, dims(x))


def _normalized(rewriter: Rewriter, node: ir.Node, x: ir.Value, groups: int, over_pixels: bool) -> ir.Value:
    """x with each group of channels normalized: at each pixel, or over all of them."""
    batch, channels, height, width = dims(x)
    members = np.repeat(np.eye(groups), each := channels // groups, axis=1)[:, :, None, None]

    def statistic(y: ir.Value, over_image: str = "ReduceMean") -> ir.Value:
        y = rewriter.add(over_image, y, axes=SPATIAL_AXES) if over_pixels else y
        return y if each == 1 else rewriter.convolve(y, members / each)

    def spread(y: ir.Value) -> ir.Value:
        return y if each == 1 else rewriter.convolve(y, members.swapaxes(0, 1))

    def one_channel(y: ir.Value) -> ir.Value:
        """The groups side by side, so that the same few weights serve them all."""
        return rewriter.reshape(y, (batch, 1, 1, groups)) if groups > 1 else y

    def times(y: ir.Value, factors: ir.Value) -> ir.Value:
        return rewriter.add(
            "Mul", y, spread(rewriter.reshape(factors, (batch, groups, 1, 1)) if groups > 1 else factors)
        )

    epsilon = attribute(node, "epsilon")
    coarse, low, high = _coarse_scale(each, height * width if over_pixels else 1, epsilon)
    centred = rewriter.add("Sub", x, spread(statistic(x)))
    s = coarse.layers(rewriter, one_channel(statistic(rewriter.add("Abs", centred), "ReduceMax")), _LARGEST)
    u, guard = times(centred, s), rewriter.scale_shift(s, math.sqrt(epsilon))
    v = rewriter.add("Add", one_channel(statistic(rewriter.add("Mul", u, u))), rewriter.add("Mul", guard, guard))
    return times(u, _inverse_root(rewriter, v, low, high))


def _coarse_scale(channels: int, pixels: int, epsilon: float) -> tuple[_PiecewiseLinear, float, float]:
    """s as a function of m, the mean over a group's channels of the largest |c| in each; and the bounds of v.

    No |c| is above m times the channels, and the variance lies between m^2 / pixels and m^2 times the channels.
    """
    gain = min(_PEAK / channels, _MOST_GAIN)
    floor = max(math.sqrt(epsilon), math.sqrt(gain) / 128)  # A steeper start would need weights beyond FP16.
    knots = np.append(0, np.geomspace(floor, max(_LARGEST * gain / _PEAK, 2 * floor), limits.CHANNEL_GRID))
    line = _PiecewiseLinear(knots, gain / (knots + floor))
    m = np.append(0, np.geomspace(floor / 1024, _LARGEST, 1024))
    squares = np.interp(m, *line) ** 2
    low = (squares * (m**2 / pixels + epsilon)).min() / _ROUNDING_MARGIN
    high = (squares * (np.minimum(m**2 * channels, _LARGEST**2) + epsilon)).max() * _ROUNDING_MARGIN
    require(
        low >= limits.FP16_SMALLEST_NORMAL,
        "its groups are too large, or its epsilon too small, for FP16 to hold the variance",
    )
    return line, float(low), float(high)


def _inverse_root(rewriter: Rewriter, v: ir.Value, low: float, high: float) -> ir.Value:
    blocks = math.ceil(math.log(high / low, _KNOT_RATIO) / limits.CHANNEL_GRID)
    knots = np.geomspace(low, high, blocks * limits.CHANNEL_GRID + 1)
    excess = 3 / 32 * math.log(knots[1] / knots[0]) ** 2
    root = _PiecewiseLinear(knots, (1 - excess / 2) / np.sqrt(knots)).layers(rewriter, v, high)
    nearly_one = rewriter.add("Mul", rewriter.add("Mul", v, root), root)
    return rewriter.add("Mul", root, rewriter.scale_shift(nearly_one, -0.5, 1.5))
