"""Activations and arithmetic that DLA lacks, from those that it has.

HardSigmoid(x) = Clip(a x + b, 0, 1)            HardSwish(x) = x Clip(x / 6 + 1 / 2, 0, 1)
Clip(x, -l, h) = Clip(x, 0, h) - Clip(-x, 0, l)      Min(x, y) = -Max(-x, -y)
PRelu(x, s) = Relu(x) - s Relu(-x), which is Max(x, s x) if no s is above 1
"""

import math

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.axes import reduced_axes
from dla_toolkit.compiler.ir.query import max_abs
from dla_toolkit.compiler.rewrites.builders import has_fixed_parameters, is_fixed_2d, is_image, parameter
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, plain_producer, require, rewrite
from dla_toolkit.compiler.rules import limits

_MOST_POWER = 4


@rewrite("write it with a scale, a Clip and a product", "HardSwish")
def hard_swish(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_fixed_2d(node):
        return None
    x = query.operand(node)
    return rewriter.add("Mul", x, _ramp(rewriter, rewriter.scale_shift(x, 1 / 6, 0.5), 1.0))


@rewrite("write it with a scale and a Clip", "HardSigmoid")
def hard_sigmoid(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_fixed_2d(node):
        return None
    return _ramp(
        rewriter,
        rewriter.scale_shift(query.operand(node), query.attribute(node, "alpha"), query.attribute(node, "beta")),
        1.0,
    )


@rewrite("write it as a LeakyRelu, or with scales", "PRelu")
def prelu(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_fixed_2d(node):
        return None
    x, slope = query.operand(node), parameter(node, 1)
    require(max_abs(slope) in limits.FP16_RANGE, "its slope is beyond FP16's range")
    if not np.ptp(slope):
        return rewriter.add("LeakyRelu", x, alpha=float(slope.flat[0]))
    if max_abs(slope) <= 1:  # With a slope below -1 too this is exact, but s x might overflow where it is not wanted.
        return rewriter.add("Max", x, rewriter.add("Mul", x, slope))
    negative = rewriter.add("Relu", rewriter.scale_shift(x, -1.0))
    return rewriter.add("Sub", rewriter.add("Relu", x), rewriter.add("Mul", negative, slope))


@rewrite("write it with clips that start at 0", "Clip")
def clip_from_zero(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_fixed_2d(node) or rewriter.fits(node):
        return None
    low, high = query.clip_bounds(node)
    return None if low == 0 and high in limits.CLIP_MAX else _clip(rewriter, query.operand(node), low, high)


def _clip(rewriter: Rewriter, x: ir.Value, low: float, high: float) -> ir.Value:
    """Clip(x, low, high) from clips that start at 0. No number moves further from 0, so small ones stay precise."""
    require(low < high, "its bounds leave no range")
    largest = limits.FP16_RANGE.high
    require(low < largest and high > -largest, "its bounds are beyond FP16's range")
    if low < -largest and high > largest:
        return x
    if low >= 0:
        return rewriter.scale_shift(_ramp(rewriter, rewriter.scale_shift(x, shift=-low), high - low), shift=low)
    negated = rewriter.scale_shift(x, -1.0)
    if high <= 0:
        return rewriter.scale_shift(_clip(rewriter, negated, -high, -low), -1.0)
    return rewriter.add("Sub", _ramp(rewriter, x, high), _ramp(rewriter, negated, -low))


def _ramp(rewriter: Rewriter, x: ir.Value, top: float) -> ir.Value:
    """Clip(x, 0, top) for any top, scaled into the allowed bounds by a power of two."""
    allowed = limits.CLIP_MAX
    if top > limits.FP16_RANGE.high:
        return rewriter.add("Relu", x)
    if top in allowed:
        return rewriter.add("Clip", x, 0.0, top)
    if top < allowed.low:
        require(allowed.low / top < limits.FP16_RANGE.high / 2, "its range is too narrow for FP16")
        x, gain = _ramp(rewriter, x, float(allowed.low)), 2.0 ** math.ceil(math.log2(allowed.low / top))
    else:
        gain = 2.0 ** math.floor(math.log2(allowed.high / top))
    return rewriter.scale_shift(rewriter.add("Clip", rewriter.scale_shift(x, gain), 0.0, top * gain), 1 / gain)


@rewrite("write it as a Clip, or with Max", "Max", "Min")
def bound_by_clip_or_max(rewriter: Rewriter, node: ir.Node) -> Replacement:
    computed = query.activations(node)
    if len(node.inputs) != 2 or not computed or not all(map(is_image, computed)) or not is_image(node.outputs[0]):
        return None
    if len(computed) == 2:
        if node.op_type == "Max":
            return None
        return rewriter.scale_shift(rewriter.add("Max", *(rewriter.scale_shift(x, -1.0) for x in computed)), -1.0)
    bound = parameter(node, 1 if node.inputs[0] is computed[0] else 0)
    if bound.size != 1:
        return None
    bounds = (bound.item(), math.inf) if node.op_type == "Max" else (-math.inf, bound.item())
    return _clip(rewriter, computed[0], *bounds)


@rewrite("combine its operands two at a time", "Sum", "Mean", "Max", "Min")
def two_at_a_time(rewriter: Rewriter, node: ir.Node) -> Replacement:
    parts = sorted(filter(None, node.inputs), key=ir.Value.is_initializer)
    if node.op_type in ("Max", "Min"):
        return None if len(parts) == 2 else rewriter.combine(node.op_type, parts)
    if node.op_type == "Mean":  # Scaled first, since the sum may not fit FP16.
        share = 1 / len(parts)
        scaled = ((part, query.constant(part)) for part in parts)
        parts = [rewriter.add("Mul", x, share) if c is None else rewriter.constant(c * share) for x, c in scaled]
    return rewriter.combine("Add", parts)


@rewrite("write it as a product", "Pow")
def whole_power(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_fixed_2d(node) or parameter(node, 1).size != 1:
        return None
    x, power = query.operand(node), parameter(node, 1).item()
    require(power in range(1, _MOST_POWER + 1), f"only whole powers up to {_MOST_POWER} are written as products")
    return rewriter.combine("Mul", [x] * int(power))


@rewrite("recognize it as a Softmax", "Div")
def spelt_out_softmax(rewriter: Rewriter, node: ir.Node) -> Replacement:
    """exp(x - max(x)) / sum(exp(x - max(x))), with or without the maximum."""
    power, total = query.made_by(node.inputs[0], "Exp"), query.made_by(node.inputs[1], "ReduceSum")
    if power is None or total is None or total.inputs[0] is not power.outputs[0] or not has_fixed_parameters(total):
        return None
    if not query.attribute(total, "keepdims") or len(axes := reduced_axes(total)) != 1:
        return None
    x = query.operand(power)
    if (less := query.made_by(x, "Sub")) and (top := plain_producer(less.inputs[1], "ReduceMax")):
        same = top.inputs[0] is less.inputs[0] and query.attribute(top, "keepdims") and reduced_axes(top) == axes
        x = query.operand(less) if same else x
    return rewriter.add("Softmax", x, axis=axes[0])
