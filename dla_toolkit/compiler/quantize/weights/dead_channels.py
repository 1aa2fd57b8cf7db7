"""Bounds each channel's weight scale from below, so that a dead channel cannot ruin its layer's biases.

The open NVDLA compiler stores a bias in units of the accumulator, `input_scale * weight_scale`, as 16 bits with one
shift for the whole layer. Tiny weights beside an ordinary bias drive that shift to its limit of 16, which wipes out
every other bias. Whether Orin's compiler does the same is unknown.
"""

import math

import numpy as np

from dla_toolkit.compiler.numerics.int8_model import MAX_CODE
from dla_toolkit.compiler.numerics.qdq_insert import Weights
from dla_toolkit.types import Array

_MOST_BIAS_UNITS = 2**21 * 0.999  # This caps the shift at 6, with a margin for the compiler's float32.
_LEAST_SHARE = 2.0**-24  # Of the layer's largest scale, for an all-zero channel with no bias.
_EMPTY_LAYER_SCALE = 2.0**-30
_BITS = 15  # Without the sign.
_MOST_LOST_CODES = 0.05
_FLOAT_MARGIN = 1 + 1e-5
_HARMLESS_SHIFT = 1


def with_bounded_scales(weights: Weights, axis: int, bias: Array | None, input_scale: float) -> Weights:
    """The weights with dead channels' scales raised, which changes each result by less than 0.8% of its bias."""
    scales = weights.scales.ravel()
    is_empty = ~np.moveaxis(weights.codes, axis, 0).reshape(len(scales), -1).any(axis=1)
    least = np.where(is_empty, scales[~is_empty].max(initial=0) * _LEAST_SHARE or _EMPTY_LAYER_SCALE, 0)
    if bias is not None:
        least = np.maximum(least, _by_scale(bias, scales) / (input_scale * _MOST_BIAS_UNITS))
    return _lifted(weights, axis, is_empty | (scales < least), least)


def with_whole_multipliers(
    weights: Weights, axis: int, bias: Array, input_scale: float, output_scale: float
) -> Weights:
    """The weights with each weak channel's scale raised until its multiplier is a whole number, where that shows.

    A layer's multipliers are 16 bits with one shift too, and are truncated, which shrinks a weak channel's bias.
    """
    scales = weights.scales.ravel().astype(np.float64)
    places = _BITS - 1 - math.floor(math.log2(scales.max() * input_scale / output_scale))
    unit = output_scale / input_scale * 2.0**-places
    multipliers = scales / unit
    lost_codes = _by_scale(bias, scales) / output_scale * (multipliers % 1) / multipliers
    return _lifted(weights, axis, lost_codes > _MOST_LOST_CODES, np.ceil(multipliers) * unit * _FLOAT_MARGIN)


def _by_scale(bias: Array, scales: Array) -> Array:
    """The largest magnitude for each scale. The groups of a ConvTranspose share theirs."""
    return np.asarray(np.abs(bias).reshape(-1, len(scales)).max(axis=0))


def _lifted(weights: Weights, axis: int, chosen: Array, larger: Array) -> Weights:
    """The weights with `larger` scales in the `chosen` channels.

    TensorRT takes each scale from the channel's largest weight, so that weight gets code 127.
    """
    if not (lifted := np.flatnonzero(chosen)).size:
        return weights
    rows = np.moveaxis(weights.codes, axis, 0)
    flat = rows.reshape(len(rows), -1)
    codes, scales = flat.copy(), weights.scales.flatten()
    codes[lifted] = np.rint(flat[lifted] * (scales[lifted] / larger[lifted])[:, None])
    scales[lifted] = larger[lifted]
    taps = lifted, np.abs(flat[lifted]).argmax(axis=1)
    codes[taps] = np.where(flat[taps] < 0, -MAX_CODE, MAX_CODE)
    restored = np.ascontiguousarray(np.moveaxis(codes.reshape(rows.shape), 0, axis))
    return Weights(restored, scales.reshape(weights.scales.shape))


def nearest_stored_bias(bias: Array, weights: Weights, input_scale: float) -> Array:
    """The nearest bias that the shift leaves exact. It rounds any other down, and that error adds up over layers."""
    units = input_scale * np.resize(weights.scales, len(bias)).astype(np.float64)
    shift = math.ceil(math.log2(max(np.abs(bias / units).max(), 1))) - _BITS
    if shift <= _HARMLESS_SHIFT:
        return bias
    steps, most = units * 2**shift, 2**_BITS - 1
    return np.asarray(np.clip(np.rint(bias / steps), -most, most) * steps, np.float32)
