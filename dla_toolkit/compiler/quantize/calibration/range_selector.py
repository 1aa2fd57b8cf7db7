"""Makes a DLA part's recipe by a calibration method: from imported scales, from the peaks, or by the range search."""

import functools
import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.text import names_text
from dla_toolkit.compiler.ir.query import made_by, name_of
from dla_toolkit.compiler.numerics.int8_model import FUSE_SCALE, MAX_CODE, needs_scale, stored_as_int8
from dla_toolkit.compiler.plan import DlaGraph
from dla_toolkit.compiler.precision_policy import PrecisionPolicy
from dla_toolkit.compiler.quantize.calibration.imported_scales import usable_scales, worst_case_scale
from dla_toolkit.compiler.quantize.calibration.observers import ChannelStats
from dla_toolkit.compiler.quantize.calibration.output_ranges import OUTPUT_SCALE, output_rescalings
from dla_toolkit.compiler.quantize.calibration.range_search import (
    RangeChoice,
    RangeCosts,
    choose_ranges,
)
from dla_toolkit.compiler.quantize.calibration.sensitivity import Sensitivity
from dla_toolkit.compiler.quantize.equalization.factors import (
    FIXED,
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

_FACTOR_RISK, _SPARING_FACTOR_RISK = 0.05, 4.0
_PLAIN_METHODS = ("imported", "max")
_WORTH_SHIFTING = 0.5
_UNUSED_SCALE = 1e-12


class RangeSelector:
    """Chooses the activation scales and CLE factors of one float part. Without data, `stats` is empty."""

    def __init__(
        self, part: DlaGraph, imported: Mapping[str, float], stats: Mapping[str, ChannelStats], jetpack: str, fuse: bool
    ) -> None:
        self._part, self._stats, self._jetpack, self._fuse = part, stats, jetpack, fuse
        self.stated, self._derived = usable_scales(part, imported) if imported else ({}, {})
        self._sensitivity = Sensitivity()
        self._rescalings: dict[str, OutputRescaling] = {}
        self._costs: dict[float, dict[str, RangeCosts]] = {}

    def weigh(self, sensitivity: Sensitivity) -> None:
        """Prepares to choose by error, from the stats as they are now."""
        self._sensitivity, self._costs = sensitivity, {}

    def plain_scales(self) -> dict[str, float]:
        """The imported scales, and for other tensors max calibration's, or less where an imported one bounds them."""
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
        """Settles which of the `outputs` are rescaled. Each comes with a mask of the channels that Sigmoids read."""
        own = {binding.name: outputs[binding.name] for binding in self._part.outputs if binding.name in outputs}
        self._rescalings = {}
        noise = {name: float(each.sum()) for name, each in self.noise(self._part, method).items()} if own else {}
        self._rescalings = dict(output_rescalings(own, self._stats, self._sensitivity.noise, noise))

    def recipe(self, part: DlaGraph, layers: Sequence[str], copies: Copies, method: CalibrationMethod) -> Recipe:
        """The recipe for a variant of the part, which says what stays in FP16, with these `layers` restructured."""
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
        """Logs the imported scales that are raised because DLA ties them to larger ones."""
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
                name_of(value): RangeCosts(value, stats, self._sensitivity, factor_risk)
                for value in needs_scale(self._part.model.graph)
                if (stats := self._stats[name_of(value)]).peaks.any()
            }
        return choose_ranges(range_groups(part, self._fuse), classes, self._costs[factor_risk])

    def _activation_shifts(self, stored: Sequence[ir.Value], choice: RangeChoice) -> Iterator[tuple[str, float]]:
        """The tensors worth shifting, each with the share of its negative range to keep: twice what the data used.

        Unshifted, a tensor that is hardly ever negative wastes half the codes of a symmetric range.
        """
        for name in (name_of(value) for value in stored if can_be_shifted(value) and name_of(value) in choice.scales):
            depth = np.max(self._stats[name].depths * from_levels(choice.factor_levels.get(name, 0)))
            if (share := float(2 * depth / (MAX_CODE * choice.scales[name]))) < _WORTH_SHIFTING:
                yield name, share


def _not_by_accident(scale: float) -> float:
    return float(np.nextafter(np.float32(scale), np.float32(2))) if np.float32(scale) == FUSE_SCALE else scale
