"""Arithmetic with constants, which is by channel x * gain + shift. Those compose, and fold into convolutions.

conv(x, w, b) * gain + shift = conv(x, w * gain, b * gain + shift)        conv(x * gain, w, b) = conv(x, w * gain, b)
"""

import math

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.axes import with_rank
from dla_toolkit.compiler.ir.query import max_abs
from dla_toolkit.compiler.rewrites.builders import bias_of, is_fixed_2d, is_image, parameter
from dla_toolkit.compiler.rewrites.dla.resize import expand
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, is_plain, require, rewrite
from dla_toolkit.compiler.rules import limits
from dla_toolkit.types import Array

_SMALLEST_SAFE_PEAK = 2.0**-8
"""FP16's normal numbers end at 2**-14, so weights that peak above this lose next to nothing at the small end."""
_GLANCE = 64
"""So many weights show of most layers that they are large enough."""
_MOST_GAIN_RATIO = 2.0
"""Unequal gains folded into a kernel cost its smaller weights INT8 steps: at most one bit, with this."""


def _is_scale_shift(node: ir.Node) -> bool:
    return is_plain(node) and is_fixed_2d(node) and not query.attribute(node, "training_mode")


def _private(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The value's producer, if nothing else needs what it gives."""
    node = query.private_producer(value, *op_types)
    return node if node is not None and _is_scale_shift(node) else None


def _is_extreme(gain: Array) -> bool:
    return limits.FP16_RANGE.high < max_abs(gain) < np.inf or 0 < max_abs(gain) < limits.FP16_SMALLEST_NORMAL


def suits_fp16(before: Array, after: Array) -> bool:
    return min(max_abs(before), _SMALLEST_SAFE_PEAK) <= max_abs(after) <= limits.FP16_RANGE.high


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
    numbers = with_rank(numbers, 4)
    require(np.isfinite(numbers).all() and (node.op_type != "Div" or numbers.all()), "its constant is 0 or not finite")
    scales = node.op_type in ("Mul", "Div")
    require(scales or max_abs(numbers) in limits.FP16_RANGE, "its constant is beyond FP16's range")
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
    if first is None or not _is_scale_shift(node):
        return None
    (first_gain, first_shift), (gain, shift) = query.scale_and_shift(first), query.scale_and_shift(node)
    gain, shift = first_gain * gain, first_shift * gain + shift
    if _is_extreme(gain) or max_abs(shift) not in limits.FP16_RANGE:
        return None
    return rewriter.scale_shift(query.operand(first), gain, shift)


@rewrite("fold it into the convolution before it", "BatchNormalization")
def fold_into_previous_conv(rewriter: Rewriter, node: ir.Node) -> Replacement:
    conv = _private(query.operand(node), "Conv", "ConvTranspose")
    if conv is None or not _is_scale_shift(node):
        return None
    (gain, shift), weights = query.scale_and_shift(node), parameter(conv, 1)
    bias = bias_of(conv) * gain + shift
    if max_abs(bias) not in limits.FP16_RANGE:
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
    if clip is None or not _is_scale_shift(node) or not _private(query.operand(clip), "BatchNormalization", "Conv"):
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
    if shift.any() or max_abs(gain) > _MOST_GAIN_RATIO * np.abs(gain).min():
        return None
    weights = parameter(node, 1)
    scaled = _scaled(weights, gain, query.attribute(node, "group"), first_axis=node.op_type != "Conv")
    return rewriter.copy_of(node, query.operand(norm), scaled) if suits_fp16(weights, scaled) else None


def _scaled(weights: Array, gain: Array, groups: int, *, first_axis: bool) -> Array:
    """The weights times a gain for each channel that their first axis counts, or else for each on the other side."""
    shape = (groups, -1, 1, 1, 1) if first_axis else (groups, 1, -1, 1, 1)
    grouped = weights.reshape(groups, -1, *weights.shape[1:])
    scaled: Array = grouped * gain.astype(np.float32).reshape(shape)
    return scaled.reshape(weights.shape)


@rewrite("scale in two steps, each within FP16's range", "BatchNormalization")
def split_extreme_scale(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not _is_scale_shift(node):
        return None
    gain, shift = query.scale_and_shift(node)
    if not _is_extreme(gain):
        return None
    step = 2.0 ** round(np.log2(max_abs(gain)) / 2)
    return rewriter.scale_shift(rewriter.scale_shift(query.operand(node), gain / step), step, shift)


@rewrite("scale its weights up into FP16's range, and its result down", "Conv", "ConvTranspose")
def raise_subnormal_weights(rewriter: Rewriter, node: ir.Node) -> Replacement:
    """The weights of one result then sum to at most 1, so nothing that FP16 holds can make it overflow."""
    if not is_fixed_2d(node) or rewriter.target.policy.of(node) != "fp16":
        return None
    weights = parameter(node, 1)
    normal = limits.FP16_SMALLEST_NORMAL
    if max_abs(weights.ravel()[:_GLANCE]) >= normal or not 0 < max_abs(weights) < normal:
        return None
    sums = np.abs(weights).sum(axis=(1 if node.op_type == "Conv" else 0, 2, 3), dtype=np.float64)
    gain, bias = 2.0 ** math.floor(-math.log2(sums.max())), bias_of(node)
    if not 1 < gain < limits.FP16_RANGE.high**2 or max_abs(bias) not in limits.FP16_RANGE:
        return None
    return rewriter.scale_shift(rewriter.copy_of(node, query.operand(node), weights * gain, bias * 0), 1 / gain, bias)
