"""Chooses the gain and offset of each channel of the outputs that the host rescales."""

from collections.abc import Iterator, Mapping

import numpy as np

from dla_toolkit.compiler.numerics.int8_model import MAX_CODE
from dla_toolkit.compiler.quantize.bounds import SIGMOID_REACH
from dla_toolkit.compiler.quantize.calibration.observers import ChannelStats
from dla_toolkit.loadable.manifest import OutputRescaling
from dla_toolkit.types import Array

OUTPUT_SCALE = SIGMOID_REACH / MAX_CODE
"""The scale of every rescaled output. Logits need no gain at it."""

_HEADROOM = 1.25
_LEAST_REACH = 4.0  # Of a Sigmoid's channel: a probability of 0.98.
_WORTH_THE_HOSTS_TIME = 0.01  # Of all the noise.


def output_rescalings(
    outputs: Mapping[str, Array],
    stats: Mapping[str, ChannelStats],
    sensitivity: Mapping[str, Array],
    noise: Mapping[str, float],
) -> Iterator[tuple[str, OutputRescaling]]:
    """The rescalings of outputs that are worth their cost.

    `outputs` tells which channels Sigmoids read, and `noise` is each tensor's without rescaling.
    """
    for name, is_logit in outputs.items():
        if name not in noise:
            continue
        # A channel that was quiet may be that of a class which the data lacks, so only logits get ranges of their own.
        lows, highs = -stats[name].depths, stats[name].heights
        low, high = lows[~is_logit].min(initial=0), highs[~is_logit].max(initial=0)
        of_logits = np.clip(_HEADROOM * stats[name].peaks, _LEAST_REACH, SIGMOID_REACH)
        reach = np.where(is_logit, of_logits, _HEADROOM * (high - low) / 2 or SIGMOID_REACH)
        saved = noise[name] - float(sensitivity[name] @ np.square(reach / MAX_CODE) / 12)
        if saved > _WORTH_THE_HOSTS_TIME * sum(noise.values()):
            gains, offsets = np.array([reach / SIGMOID_REACH, ~is_logit * (high + low) / 2], np.float32).tolist()
            yield name, OutputRescaling(gains=tuple(gains), offsets=tuple(offsets))
