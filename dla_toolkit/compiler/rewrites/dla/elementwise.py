"""Activations and arithmetic that DLA lacks, from those that it has.

HardSigmoid(x) = Clip(a x + b, 0, 1)            HardSwish(x) = x Clip(x / 6 + 1 / 2, 0, 1)
Clip(x, -l, h) = Clip(x, 0, h) - Clip(-x, 0, l)      Min(x, y) = -Max(-x, -y)
PRelu(x, s) = Relu(x) - s Relu(-x), which is Max(x, s x) if no s is above 1

Arithmetic with constants is, by channel, x * gain + shift. Those compose, and fold into convolutions:

conv(x, w, b) * gain + shift = conv(x, w * gain, b * gain + shift)        conv(x * gain, w, b) = conv(x, w * gain, b)
"""

import math

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.rewrites.builders import bias_of, has_fixed_parameters, is_fixed_2d, is_image, parameter
from dla_toolkit.compiler.rewrites.dla.pools import reduced_axes
from dla_toolkit.compiler.rewrites.dla.resize import expand
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, is_plain, require, rewrite
from dla_toolkit.compiler.rules import limits
from dla_toolkit.types import Array

_MOST_POWER = 4
_SMALLEST_SAFE_PEAK = 2.0**-8
"""FP16's normal numbers end at 2**-14, so weights that peak above this lose next to nothing at the small end."""
_GLANCE = 64
"""So many weights show of most layers that they are large enough."""
_MOST_GAIN_RATIO = 2.0
"""Unequal gains folded into a kernel cost its smaller weights INT8 steps: at most one bit, with this."""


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
    require(_peak(slope) in limits.FP16_RANGE, "its slope is beyond FP16's range")
    if not np.ptp(slope):
        return rewriter.add("LeakyRelu", x, alpha=float(slope.flat[0]))
    if _peak(slope) <= 1:  # With a slope below -1 too this is exact, but s x might overflow where it is not wanted.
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
    """No number is moved further from 0 on the way, so small ones keep their precision."""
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
    if (less := query.made_by(x, "Sub")) and (top := query.made_by(less.inputs[1], "ReduceMax")) and is_plain(top):
        same = top.inputs[0] is less.inputs[0] and query.attribute(top, "keepdims") and reduced_axes(top) == axes
        x = query.operand(less) if same else x
    return rewriter.add("Softmax", x, axis=axes[0])


def is_scale_shift(node: ir.Node) -> bool:
    return is_plain(node) and is_fixed_2d(node) and not query.attribute(node, "training_mode")


def _private(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The value's producer, if nothing else needs what it gives."""
    node = query.private_producer(value, *op_types)
    return node if node is not None and is_scale_shift(node) else None


def _peak(numbers: Array) -> float:
    return float(max(numbers.max(), -numbers.min()))


def _is_extreme(gain: Array) -> bool:
    return limits.FP16_RANGE.high < _peak(gain) < np.inf or 0 < _peak(gain) < limits.FP16_SMALLEST_NORMAL


def suits_fp16(before: Array, after: Array) -> bool:
    return min(_peak(before), _SMALLEST_SAFE_PEAK) <= _peak(after) <= limits.FP16_RANGE.high


@rewrite("write it as a scale and shift", "Add", "Sub", "Mul", "Div", "Neg")
def constant_as_scale(rewriter: Rewriter, node: ir.Node) -> Replacement:
    result, computed = node.outputs[0], query.activations(node)
    if len(computed) != 1 or not is_image(result) or not is_image(computed[0]):
        return None
    x, leads = computed[0], node.inputs[0] is computed[0]
    if node.op_type == "Neg":
        return rewriter.scale_shift(x, -1.0)
    require(leads or node.op_type != "Div", "it divides by a computed tensor")
    numbers = parameter(node, 1 if leads else 0).astype(np.float64)
    numbers = numbers.reshape((1,) * (4 - numbers.ndim) + numbers.shape)
    require(np.isfinite(numbers).all() and (node.op_type != "Div" or numbers.all()), "its constant is 0 or not finite")
    scales = node.op_type in ("Mul", "Div")
    require(scales or _peak(numbers) in limits.FP16_RANGE, "its constant is beyond FP16's range")
    if node.op_type == "Div":
        numbers = 1 / numbers
    elif node.op_type == "Sub":
        x, numbers = (x, -numbers) if leads else (rewriter.scale_shift(x, -1.0), numbers)
    x = expand(rewriter, x, query.dims(result))
    by_channel = numbers[:1, :, :1, :1]
    if np.all(numbers == by_channel):
        return rewriter.scale_shift(x, **{"gain" if scales else "shift": by_channel.ravel()})
    # One that differs by position is left to `constant_from_weights`, as an Add or a Mul.
    if node.op_type in ("Add", "Mul") and x is computed[0]:
        return None
    return rewriter.add("Mul" if scales else "Add", x, numbers)


@rewrite("merge it with the scale and shift before it", "BatchNormalization")
def merge_scales(rewriter: Rewriter, node: ir.Node) -> Replacement:
    first = _private(query.operand(node), "BatchNormalization")
    if first is None or not is_scale_shift(node):
        return None
    (first_gain, first_shift), (gain, shift) = query.scale_and_shift(first), query.scale_and_shift(node)
    gain, shift = first_gain * gain, first_shift * gain + shift
    if _is_extreme(gain) or _peak(shift) not in limits.FP16_RANGE:
        return None
    return rewriter.scale_shift(query.operand(first), gain, shift)


@rewrite("fold it into the convolution before it", "BatchNormalization")
def fold_into_previous_conv(rewriter: Rewriter, node: ir.Node) -> Replacement:
    conv = _private(query.operand(node), "Conv", "ConvTranspose")
    if conv is None or not is_scale_shift(node):
        return None
    (gain, shift), weights = query.scale_and_shift(node), parameter(conv, 1)
    bias = bias_of(conv) * gain + shift
    if _peak(bias) not in limits.FP16_RANGE:
        return None
    if np.all(gain == 1):
        return rewriter.copy_of(conv, query.operand(conv), conv.inputs[1], bias)
    scaled = _scaled(weights, gain, query.attribute(conv, "group"), first_axis=conv.op_type == "Conv")
    return rewriter.copy_of(conv, query.operand(conv), scaled, bias) if suits_fp16(weights, scaled) else None


@rewrite("merge it with the scale before the Clip", "BatchNormalization")
def scale_before_clip(rewriter: Rewriter, node: ir.Node) -> Replacement:
    """Clip(x, 0, t) g = Clip(x g, 0, t g), alone or as a factor, which is how some exporters end a HardSwish."""
    x = query.operand(node)
    product = query.private_producer(x, "Mul")
    factors = list(filter(None, product.inputs)) if product else [x]
    clip = next(filter(None, (_private(factor, "Clip") for factor in dict.fromkeys(factors))), None)
    if clip is None or not is_scale_shift(node) or not _private(query.operand(clip), "BatchNormalization", "Conv"):
        return None
    (gain, shift), (low, high) = query.scale_and_shift(node), query.clip_bounds(clip)
    if shift.any() or np.ptp(gain) or low != 0 or factors.count(clip.outputs[0]) > 1:
        return None
    if not 0 < gain[0] < 1 or (top := float(np.float32(high * gain[0]))) not in limits.CLIP_MAX:
        return None
    gate = rewriter.copy_of(clip, rewriter.scale_shift(query.operand(clip), gain), 0.0, top)
    return rewriter.copy_of(product, *(gate if f is clip.outputs[0] else f for f in factors)) if product else gate


@rewrite("fold the scale into the convolution after it", "Conv", "ConvTranspose")
def fold_into_next_conv(rewriter: Rewriter, node: ir.Node) -> Replacement:
    norm = _private(query.operand(node), "BatchNormalization")
    if norm is None or not is_fixed_2d(node):
        return None
    # A shift stays: padding would get it too, and centred numbers quantize better.
    gain, shift = query.scale_and_shift(norm)
    if shift.any() or _peak(gain) > _MOST_GAIN_RATIO * np.abs(gain).min():
        return None
    weights = parameter(node, 1)
    scaled = _scaled(weights, gain, query.attribute(node, "group"), first_axis=node.op_type != "Conv")
    return rewriter.copy_of(node, query.operand(norm), scaled) if suits_fp16(weights, scaled) else None


def _scaled(weights: Array, gain: Array, groups: int, *, first_axis: bool) -> Array:
    """The gains belong to the channels that the weights' first axis counts, or else to those on the other side."""
    shape = (groups, -1, 1, 1, 1) if first_axis else (groups, 1, -1, 1, 1)
    grouped = weights.reshape(groups, -1, *weights.shape[1:])
    scaled: Array = grouped * gain.astype(np.float32).reshape(shape)
    return scaled.reshape(weights.shape)


@rewrite("scale in two steps, each within FP16's range", "BatchNormalization")
def split_extreme_scale(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not is_scale_shift(node):
        return None
    gain, shift = query.scale_and_shift(node)
    if not _is_extreme(gain):
        return None
    step = 2.0 ** round(np.log2(_peak(gain)) / 2)
    return rewriter.scale_shift(rewriter.scale_shift(query.operand(node), gain / step), step, shift)


@rewrite("scale its weights up into FP16's range, and its result down", "Conv", "ConvTranspose")
def raise_subnormal_weights(rewriter: Rewriter, node: ir.Node) -> Replacement:
    """The weights of one result then sum to at most 1, so nothing that FP16 holds can make it overflow."""
    if not is_fixed_2d(node) or rewriter.target.policy.of(node) != "fp16":
        return None
    weights = parameter(node, 1)
    normal = limits.FP16_SMALLEST_NORMAL
    if _peak(weights.ravel()[:_GLANCE]) >= normal or not 0 < _peak(weights) < normal:
        return None
    sums = np.abs(weights).sum(axis=(1 if node.op_type == "Conv" else 0, 2, 3), dtype=np.float64)
    gain, bias = 2.0 ** math.floor(-math.log2(sums.max())), bias_of(node)
    if not 1 < gain < limits.FP16_RANGE.high**2 or _peak(bias) not in limits.FP16_RANGE:
        return None
    return rewriter.scale_shift(rewriter.copy_of(node, query.operand(node), weights * gain, bias * 0), 1 / gain, bias)
