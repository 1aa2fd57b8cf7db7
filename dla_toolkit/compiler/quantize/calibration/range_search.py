"""Max and MSE calibration: chooses each tensor's range, and each channel's CLE factor with it.

MSE calibration follows Nagel et al., 2021, "A White Paper on Neural Network Quantization". Ours weighs each channel's
rounding and clipping error by its sensitivity, and adds the risk that unseen data goes beyond the range. Risk is priced
as a share of the total noise, so the few tensors that make most of it get tight ranges, and the rest get headroom.
"""

import functools
import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.text import names_text
from dla_toolkit.compiler.ir.query import dims, made_by, name_of, size
from dla_toolkit.compiler.numerics.int8_model import FUSE_SCALE, needs_scale, stored_as_int8
from dla_toolkit.compiler.numerics.qdq_strip import MAX_CODE
from dla_toolkit.compiler.plan import DlaGraph
from dla_toolkit.compiler.precision_policy import PrecisionPolicy
from dla_toolkit.compiler.quantize.bounds import bound, relevant_interval
from dla_toolkit.compiler.quantize.calibration.imported_scales import usable_scales, worst_case_scale
from dla_toolkit.compiler.quantize.calibration.observers import BIN_CENTRES, ChannelStats
from dla_toolkit.compiler.quantize.calibration.output_ranges import OUTPUT_SCALE, output_rescalings
from dla_toolkit.compiler.quantize.calibration.sensitivity import Sensitivity
from dla_toolkit.compiler.quantize.equalization.factors import (
    FIXED,
    STEPS_PER_OCTAVE,
    can_be_shifted,
    channel_classes,
    from_levels,
)
from dla_toolkit.compiler.quantize.equalization.mul_inputs import range_groups
from dla_toolkit.compiler.quantize.equalization.restructure import gate_scales, restructurable, restructured
from dla_toolkit.compiler.quantize.equalization.splitting import Copies, in_effect
from dla_toolkit.compiler.rules import Target, verdict
from dla_toolkit.loadable.manifest import CalibrationMethod, OutputRescaling, Recipe
from dla_toolkit.types import Array

log = logging.getLogger(__name__)

_FACTOR_LEVELS = np.array(sorted(range(-4 * STEPS_PER_OCTAVE, 9 * STEPS_PER_OCTAVE), key=abs))
_RANGE_MOVES = np.array(sorted(range(-3 * STEPS_PER_OCTAVE, 3 * STEPS_PER_OCTAVE + 1), key=abs))
_TABLE_LEVELS = np.arange(-13 * STEPS_PER_OCTAVE, 9 * STEPS_PER_OCTAVE)  # From the tensor's peak.
_ROUNDS = 6
_HALF_A_BIN, _CROWDED_BIN = 1.0625, 0.05
_OUTPUT_HEADROOM = 1.1
_LEAST_SENSITIVITY = 0.01  # Of the tensor's mean. A saturated channel has no gradient, and yet matters.
_RISK_POWER = 4
_AMPLE_HEADROOM = 2.0
_VALUES_FOR_HALF_TRUST = 144  # From this many values of a channel, its peak may be out by a factor of two.

_FACTOR_RISK, _SPARING_FACTOR_RISK = 0.05, 4.0
_PLAIN_METHODS = ("imported", "max")
_WORTH_SHIFTING = 0.5
_UNUSED_SCALE = 1e-12


class Caution(NamedTuple):
    """How dearly the search counts clipping: what it has seen, against noise, and the risk of more on unseen data."""

    clipping_weight: float
    risk_price: float


CAUTIOUS = Caution(3.0, 0.25)
"""A classifier pools its maps, which averages the noise away but not the clipping, since that errs on one side."""
TIGHT = Caution(1.0, 0.05)
"""For maps, once there are samples enough to know their peaks."""


def _level_above(magnitude: float) -> int:
    return math.ceil(math.log2(magnitude) * STEPS_PER_OCTAVE)


class RangeCosts:
    """One tensor's noise and risk of clipping, with a row for each channel and a column for each range."""

    def __init__(
        self, value: ir.Value, stats: ChannelStats, found: Sensitivity, caution: Caution, factor_risk: float
    ) -> None:
        """`factor_risk` is for each octave below the tensor's peak: a channel that was quiet may not stay so."""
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
        self.noise = sensitivity[:, None] * (ranges / MAX_CODE) ** 2 / 12 + caution.clipping_weight * clipped
        self.likely = _likely_peaks(value, stats)
        risk = np.maximum(self.likely[:, None] / ranges, 1 / _AMPLE_HEADROOM) ** _RISK_POWER
        risk += factor_risk * np.log2(np.maximum(self.peak / ranges, 1))
        limit = np.minimum(bound(value), np.abs(relevant_interval(value)).max(axis=0))
        self.risk = np.where(ranges < limit, risk, 0) / len(risk)
        self._row_starts = np.arange(len(risk))[:, None] * len(_TABLE_LEVELS)

    def at(self, levels: Array, price: float) -> Array:
        """`levels` has a row for each channel."""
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
    groups: list[list[ir.Value]], classes: Mapping[ir.Value, Array], costs: Mapping[str, RangeCosts], risk_price: float
) -> RangeChoice:
    """Improves the factors for given ranges, and the ranges for given factors, in turn."""
    tables = {value: costs[name_of(value)] for group in groups for value in group if name_of(value) in costs}
    groups = [members for group in groups if (members := [value for value in group if value in tables])]
    factors = np.zeros(max(numbers.max() for numbers in classes.values()) + 1, int)
    levels: dict[ir.Value, int] = {}
    for group in groups:
        levels.update(dict.fromkeys(group, _level_above(max(tables[value].peak for value in group))))

    def cost(value: ir.Value, moves: Array, price: float) -> Array:
        return tables[value].at(levels[value] - factors[classes[value], None] + moves, price)

    def noise() -> dict[str, Array]:
        return {name_of(value): cost(value, _RANGE_MOVES[:1], 0)[:, 0] for value in tables}

    for _ in range(_ROUNDS):
        before = factors, dict(levels)
        price = risk_price * sum(each.sum() for each in noise().values()) / max(len(tables), 1)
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
    """An output's largest values are its answers, so they are never clipped. No range exceeds a Clip's bound."""
    for value in group:
        if value.is_graph_output():
            level = max(level, _level_above(tables[value].peak * _OUTPUT_HEADROOM))
    largest = max(map(bound, group))
    return min(level, _level_above(largest)) if math.isfinite(largest) else level


class RangeSelector:
    """Chooses the activation scales and CLE factors of one float part. Without data, `stats` is empty."""

    def __init__(
        self, part: DlaGraph, imported: Mapping[str, float], stats: Mapping[str, ChannelStats], jetpack: str, fuse: bool
    ) -> None:
        self._part, self._stats, self._jetpack, self._fuse = part, stats, jetpack, fuse
        self.stated, self._derived = usable_scales(part, imported) if imported else ({}, {})
        self._sensitivity, self._caution = Sensitivity(), CAUTIOUS
        self._rescalings: dict[str, OutputRescaling] = {}
        self._costs: dict[float, dict[str, RangeCosts]] = {}

    def weigh(self, sensitivity: Sensitivity, caution: Caution) -> None:
        """Prepare to choose by error, from the stats as they are now."""
        self._sensitivity, self._caution, self._costs = sensitivity, caution, {}

    def plain_scales(self) -> dict[str, float]:
        """Imported scales; for the rest, max calibration, or less if an imported scale bounds it."""
        seen = {name: float(stats.peaks.max()) / MAX_CODE for name, stats in self._stats.items()}
        seen = {name: _not_by_accident(scale) for name, scale in seen.items() if scale > 0}
        least = {name: min(scale, seen.get(name, math.inf)) for name, scale in self._derived.items()}
        scales = {**seen, **least, **self.stated}
        for group in range_groups(self._part, self._fuse) if self._stats else ():
            if any(name_of(value) in scales for value in group):  # What stayed zero takes the range that it is tied to.
                scales = {**dict.fromkeys(map(name_of, group), _UNUSED_SCALE), **scales}
        for value in needs_scale(self._part.model.graph) if self._stats else ():
            if name_of(value) not in scales and math.isfinite(scale := worst_case_scale(value, scales)):
                scales[name_of(value)] = scale
        return scales

    def consider_outputs(self, outputs: Mapping[str, Array], method: CalibrationMethod) -> None:
        """Settle which of these outputs are rescaled. They tell which of their channels Sigmoids read."""
        own = {binding.name: outputs[binding.name] for binding in self._part.outputs if binding.name in outputs}
        self._rescalings = {}
        noise = {name: float(each.sum()) for name, each in self.noise(self._part, method).items()} if own else {}
        self._rescalings = dict(output_rescalings(own, self._stats, self._sensitivity.noise, noise))

    def recipe(self, part: DlaGraph, layers: Sequence[str], copies: Copies, method: CalibrationMethod) -> Recipe:
        """`part` is this one, with the layers, inputs and outputs that stay in FP16. `layers` are restructured."""
        changed, is_plain = restructured(part, layers), method in _PLAIN_METHODS
        choice = RangeChoice({}, {}, {}) if is_plain else self._choose(changed, method)
        rescalings = {} if is_plain else self._rescalings
        stored = stored_as_int8(changed, fuse_conv_add=self._fuse)
        scales = (
            self.plain_scales() | choice.scales | gate_scales(changed, layers) | dict.fromkeys(rescalings, OUTPUT_SCALE)
        )
        return Recipe(
            fp16_layers=part.fp16_layers,
            fp16_io=tuple(binding.name for binding in part.inputs + part.outputs if binding.precision == "fp16"),
            restructured_layers=tuple(layers),
            factor_levels={name: levels.astype(np.int8).tobytes() for name, levels in choice.factor_levels.items()},
            scales={name_of(value): scales[name_of(value)] for value in stored},
            activation_shifts=dict(self._activation_shifts(stored, choice)) if "cle" in method else {},
            fuse_conv_add=self._fuse,
            fp16_gates=False,
            output_rescalings=rescalings,
            channel_copies=in_effect(changed, copies),
        )

    def noise(self, part: DlaGraph, method: CalibrationMethod) -> dict[str, Array]:
        """The loss that is predicted from rounding each channel of the tensors that this variant of the part stores."""
        stored = stored_as_int8(part, fuse_conv_add=self._fuse)
        if method in _PLAIN_METHODS:
            scales, found = self.true_scales(method), self._sensitivity.noise
            return {name: found[name] * scales[name] ** 2 / 12 for name in map(name_of, stored) if name in found}
        choice = self._choose(part, method)
        for name, share in self._activation_shifts(stored, choice) if "cle" in method else ():
            choice.noise[name] *= ((1 + share) / 2) ** 2
        exact = {*self._rescalings, *(name_of(value) for value in stored if made_by(value, "Concat", "MaxPool"))}
        return {name: noise for name, noise in choice.noise.items() if name not in exact}

    @functools.cached_property
    def legal_restructurings(self) -> set[str]:
        """The layers that can be restructured within DLA's limits."""
        found, target = restructurable(self._part), Target(self._jetpack, PrecisionPolicy("int8"))
        nodes = restructured(self._part, found).model.graph
        return {name_of(node) for node in nodes if name_of(node) in found and verdict(node, target) == "yes"}

    def true_scales(self, method: CalibrationMethod) -> dict[str, float]:
        """The scales that suit the part as it is, with no factors."""
        scales = self.plain_scales()
        if method not in _PLAIN_METHODS:
            scales.update(self._choose(self._part, "mse").scales)
        for names in self._tied_names(scales):
            scales.update(dict.fromkeys(names, float(np.float32(max(map(scales.__getitem__, names))))))
        return scales

    def notice_ties(self) -> None:
        scales = self.plain_scales()
        raised = [
            name
            for names in self._tied_names(scales)
            for name in names
            if name in self.stated and scales[name] < max(map(scales.__getitem__, names)) * (1 - 1e-6)
        ]
        if raised:
            log.info(
                "DLA needs equal ranges around pools, Concats and ElementWise layers. The given scales are unequal "
                "there, so %s take the largest of their group.",
                names_text(raised),
            )

    def _tied_names(self, scaled: Collection[str]) -> list[list[str]]:
        groups = ([name_of(v) for v in group if name_of(v) in scaled] for group in range_groups(self._part, self._fuse))
        return [names for names in groups if names]

    def _choose(self, part: DlaGraph, method: CalibrationMethod) -> RangeChoice:
        classes = channel_classes(part)
        if method == "mse":
            classes = {value: np.full_like(numbers, FIXED) for value, numbers in classes.items()}
        factor_risk = _SPARING_FACTOR_RISK if method == "sparing cle" else _FACTOR_RISK
        if factor_risk not in self._costs:
            self._costs[factor_risk] = {
                name_of(value): RangeCosts(value, stats, self._sensitivity, self._caution, factor_risk)
                for value in needs_scale(self._part.model.graph)
                if (stats := self._stats[name_of(value)]).peaks.any()
            }
        return choose_ranges(
            range_groups(part, self._fuse), classes, self._costs[factor_risk], self._caution.risk_price
        )

    def _activation_shifts(self, stored: Sequence[ir.Value], choice: RangeChoice) -> Iterator[tuple[str, float]]:
        """A symmetric range wastes half its codes on a tensor that is never negative, unless the tensor is shifted."""
        for name in (name_of(value) for value in stored if can_be_shifted(value) and name_of(value) in choice.scales):
            depth = np.max(self._stats[name].depths * from_levels(choice.factor_levels.get(name, 0)))
            if (share := float(2 * depth / (MAX_CODE * choice.scales[name]))) < _WORTH_SHIFTING:
                yield name, share


def _not_by_accident(scale: float) -> float:
    return float(np.nextafter(np.float32(scale), np.float32(2))) if np.float32(scale) == FUSE_SCALE else scale
