"""MSE calibration: the search for each tensor's range, and for each channel's CLE factor with it.

The method follows Nagel et al., 2021, "A White Paper on Neural Network Quantization". Ours weighs each channel's
rounding and clipping error by its sensitivity, and adds the risk that unseen data goes beyond the range. Risk is priced
as a share of the total noise, so the few tensors that make most of it get tight ranges, and the rest get headroom.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.query import dims, name_of, size
from dla_toolkit.compiler.numerics.int8_model import MAX_CODE
from dla_toolkit.compiler.quantize.bounds import bound, relevant_interval
from dla_toolkit.compiler.quantize.calibration.observers import BIN_CENTRES, ChannelStats
from dla_toolkit.compiler.quantize.calibration.sensitivity import Sensitivity
from dla_toolkit.compiler.quantize.equalization.factors import (
    FIXED,
    STEPS_PER_OCTAVE,
    class_count,
    from_levels,
)
from dla_toolkit.types import Array

_FACTOR_LEVELS = np.array(sorted(range(-4 * STEPS_PER_OCTAVE, 9 * STEPS_PER_OCTAVE), key=abs))
_RANGE_MOVES = np.array(sorted(range(-3 * STEPS_PER_OCTAVE, 3 * STEPS_PER_OCTAVE + 1), key=abs))
_TABLE_LEVELS = np.arange(-13 * STEPS_PER_OCTAVE, 9 * STEPS_PER_OCTAVE)  # From the tensor's peak.
_ROUNDS = 6
_HALF_A_BIN, _CROWDED_BIN = 1.0625, 0.05
_OUTPUT_HEADROOM = 1.1
_LEAST_SENSITIVITY = 0.01  # Of the tensor's mean. A saturated channel has no gradient, and yet matters.
# Less caution lowers the noise on maps, but clips the peaks of unseen objects, which lowers their confidence.
_CLIPPING_WEIGHT = 3.0  # Clipped values come in clusters and err on one side, so their errors add up more than noise.
_RISK_PRICE = 0.25
_RISK_POWER = 4
_AMPLE_HEADROOM = 2.0
_VALUES_FOR_HALF_TRUST = 144  # From this many values of a channel, its peak may be out by a factor of two.


def _level_above(magnitude: float) -> int:
    return math.ceil(math.log2(magnitude) * STEPS_PER_OCTAVE)


class RangeCosts:
    """One tensor's noise and risk of clipping, with a row for each channel and a column for each range.

    `factor_risk` is added for each octave below the tensor's peak: a channel that was quiet may not stay so.
    """

    def __init__(self, value: ir.Value, stats: ChannelStats, found: Sensitivity, factor_risk: float) -> None:
        assert stats.counts is not None
        self.peak = float(stats.peaks.max())
        self._first = _level_above(self.peak) + _TABLE_LEVELS[0]
        ranges = from_levels(self._first + np.arange(len(_TABLE_LEVELS)))
        sensitivity = found.noise[name_of(value)]
        powers = np.maximum(stats.peaks, self.peak * 1e-6) ** 2
        usual = np.minimum(sensitivity.mean(), (sensitivity * powers).mean() / powers)
        sensitivity = sensitivity + _LEAST_SENSITIVITY * usual
        counts = stats.counts[:, 1:]
        # A flat background puts much of a channel into one bin, and perhaps at its upper edge.
        crowded = np.where(counts > _CROWDED_BIN * counts.sum(axis=1, keepdims=True), counts, 0)
        clipped = sum(
            part @ np.square(np.maximum(values[1:, None] - ranges, 0), dtype=np.float32)
            for part, values in ((counts - crowded, BIN_CENTRES), (crowded, BIN_CENTRES * _HALF_A_BIN))
        )
        clipped = np.where(ranges < stats.peaks[:, None], clipped / np.maximum(counts.sum(axis=1)[:, None], 1), 0)
        clipped = sensitivity[:, None] * clipped
        if (measured := found.clipping.get(name_of(value))) is not None:
            below = np.maximum(np.searchsorted(BIN_CENTRES, ranges) - 1, 0)
            clipped = np.maximum(clipped, np.where(ranges < stats.peaks[:, None], measured[:, below], 0))
        self.noise = sensitivity[:, None] * (ranges / MAX_CODE) ** 2 / 12 + _CLIPPING_WEIGHT * clipped
        self.likely = _likely_peaks(value, stats)
        risk = np.maximum(self.likely[:, None] / ranges, 1 / _AMPLE_HEADROOM) ** _RISK_POWER
        risk += factor_risk * np.log2(np.maximum(self.peak / ranges, 1))
        limit = np.minimum(bound(value), np.abs(relevant_interval(value)).max(axis=0))
        self.risk = np.where(ranges < limit, risk, 0) / len(risk)
        self._row_starts = np.arange(len(risk))[:, None] * len(_TABLE_LEVELS)

    def at(self, levels: Array, price: float) -> Array:
        """The noise plus the priced risk at these ranges, which have a row for each channel."""
        at = np.clip(levels - self._first, 0, len(_TABLE_LEVELS) - 1) + self._row_starts
        return np.asarray(self.noise.take(at) + price * self.risk.take(at))


def _likely_peaks(value: ir.Value, stats: ChannelStats) -> Array:
    """What each channel may reach on unseen data. The fewer values were seen, the more the other channels tell."""
    peaks = stats.usual_peaks
    if value.is_graph_output():
        return peaks
    doubt = math.sqrt(_VALUES_FOR_HALF_TRUST * dims(value)[1] / (stats.samples * size(value)))
    return np.asarray((peaks + min(1, doubt) * (peaks.max() - peaks)) * (1 + min(doubt, 2)))


@dataclass
class RangeChoice:
    """The search's result, by tensor name: factors as levels, scales after them, and each channel's noise."""

    factor_levels: dict[str, Array]
    scales: dict[str, float]
    noise: dict[str, Array]


def choose_ranges(
    groups: list[list[ir.Value]], classes: Mapping[ir.Value, Array], costs: Mapping[str, RangeCosts]
) -> RangeChoice:
    """Improves the factors for given ranges, and the ranges for given factors, in turn."""
    tables = {value: costs[name_of(value)] for group in groups for value in group if name_of(value) in costs}
    groups = [members for group in groups if (members := [value for value in group if value in tables])]
    factors = np.zeros(class_count(classes), int)
    levels: dict[ir.Value, int] = {}
    for group in groups:
        levels.update(dict.fromkeys(group, _level_above(max(tables[value].peak for value in group))))

    def cost(value: ir.Value, moves: Array, price: float) -> Array:
        return tables[value].at(levels[value] - factors[classes[value], None] + moves, price)

    def noise() -> dict[str, Array]:
        return {name_of(value): cost(value, _RANGE_MOVES[:1], 0)[:, 0] for value in tables}

    for _ in range(_ROUNDS):
        before = factors, dict(levels)
        price = _RISK_PRICE * sum(each.sum() for each in noise().values()) / max(len(tables), 1)
        factors = _best_factors(len(factors), classes, tables, levels, price)
        for group in groups:
            totals = sum(cost(value, _RANGE_MOVES, price).sum(axis=0) for value in group)
            level = levels[group[0]] + int(_RANGE_MOVES[np.argmin(totals)])
            levels.update(dict.fromkeys(group, _allowed_level(level, group, tables)))
        if levels == before[1] and np.array_equal(factors, before[0]):
            break
    scales = {
        name_of(value): min(float(from_levels(level)), bound(value)) / MAX_CODE for value, level in levels.items()
    }
    changed = {name_of(value): factors[numbers] for value, numbers in classes.items() if factors[numbers].any()}
    return RangeChoice(changed, scales, noise())


def _best_factors(
    count: int,
    classes: Mapping[ir.Value, Array],
    tables: Mapping[ir.Value, RangeCosts],
    levels: Mapping[ir.Value, int],
    price: float,
) -> Array:
    totals = np.zeros((count, len(_FACTOR_LEVELS)))
    for value, table in tables.items():
        if np.any(classes[value] != FIXED):
            totals[classes[value]] += table.at(levels[value] - _FACTOR_LEVELS[None], price)
    for value, numbers in classes.items():
        if math.isfinite(limit := bound(value)):
            # A factor below 1 would let values past the Clip. One above 1 lowers it, which the tables know of only as
            # far as the range ends there too.
            is_inside = value not in tables or levels[value] <= _level_above(limit)
            most = np.inf if is_inside else np.maximum(limit / np.maximum(tables[value].likely, limit / 512), 1)
            is_barred = (_FACTOR_LEVELS < 0) | (from_levels(_FACTOR_LEVELS) > np.reshape(most, (-1, 1)))
            totals[numbers] += np.where(is_barred, np.inf, 0)
    totals[FIXED, 1:] = np.inf
    return np.asarray(_FACTOR_LEVELS[totals.argmin(axis=1)])


def _allowed_level(level: int, group: list[ir.Value], tables: Mapping[ir.Value, RangeCosts]) -> int:
    """The nearest level that clips no output, whose largest values are its answers, and exceeds no Clip's bound."""
    for value in group:
        if value.is_graph_output():
            level = max(level, _level_above(tables[value].peak * _OUTPUT_HEADROOM))
    largest = max(map(bound, group))
    return min(level, _level_above(largest)) if math.isfinite(largest) else level
