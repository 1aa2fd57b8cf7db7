"""The repair: tries the calibration methods and the ways to round weights, and keeps what the objective likes best."""

import bisect
import functools
import logging
import math
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np

from dla_toolkit._util.progress import track
from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.compiler.quantize.calibration.observers import sample_capacity
from dla_toolkit.compiler.quantize.calibration.range_selector import RangeSelector
from dla_toolkit.compiler.quantize.calibration.sample_split import SampleSplit
from dla_toolkit.compiler.quantize.calibration.sensitivity import Sensitivity, sensitivities
from dla_toolkit.compiler.quantize.equalization.outputs import host_only_outputs
from dla_toolkit.compiler.quantize.mixed_precision.constraints import Fp16Constraints
from dla_toolkit.compiler.quantize.mixed_precision.upgrades import Ladder, Upgrades, estimated_ms
from dla_toolkit.compiler.quantize.objective.loss import Objective
from dla_toolkit.compiler.quantize.recipe import QuantizedCandidate
from dla_toolkit.compiler.quantize.weights.confidence import FiringCells
from dla_toolkit.compiler.quantize.weights.sequential import FitData, int8_convolutions, is_reconstructible
from dla_toolkit.loadable.manifest import CalibrationMethod, MethodTrial, WeightMethod
from dla_toolkit.measure import decibels
from dla_toolkit.types import Array, Feeds

log = logging.getLogger(__name__)

_UPGRADED: tuple[CalibrationMethod, ...] = ("cle+restructuring", "sparing cle")
# The biases of rounding, which reconstruction removes later, move a trial of ranges by this much on flat backgrounds.
_BIAS_MARGIN_DB = 3.0
_CLEAR_DB = 1.0  # Where reconstruction gains this much on maps, GPTQ alone is not worth its time.
_ENOUGH_MAPS = 24  # With so many samples, sparing quiet channels costs a detector more than it saves.
# The held-out samples resemble the fitted ones, so a method that leans more on those must win by a margin.
_RECONSTRUCTION_MARGIN_DB, _SPARING_MARGIN_DB = 1.0, 0.5


class Repair:
    """The methods for one float plan, which start as the plainest. Its results are measured against `reference`."""

    def __init__(
        self,
        constraints: Fp16Constraints,
        reference: Plan,
        selectors: Sequence[RangeSelector],
        samples: SampleSplit,
        method: CalibrationMethod,
    ) -> None:
        self._constraints, self._plan, self._reference = constraints, constraints.plan, reference
        self._selectors, self._samples = selectors, samples
        self.method, self._upgraded_method = method, method
        self.weights: WeightMethod = "nearest"
        self.trials: list[MethodTrial] = []
        self._is_weighed = False
        self._cells: FiringCells | None = None

    def unrounded(self, upgrades: Upgrades, method: CalibrationMethod | None = None) -> QuantizedCandidate:
        """The quantization with its weights still in float, by `method` or else the one chosen for the upgrades."""
        method = method or self.method_for(upgrades)
        parts = enumerate(zip(self._plan.dla_graphs, self._selectors, strict=True))
        recipes = [selector.recipe(*upgrades.of_part(part, index), method) for index, (part, selector) in parts]
        return QuantizedCandidate.of(self._plan, recipes)

    def method_for(self, upgrades: Upgrades) -> CalibrationMethod:
        """The calibration method for these upgrades. Restructured and split layers need one that equalizes."""
        return self._upgraded_method if upgrades.restructured or upgrades.copies else self.method

    def build(self, upgrades: Upgrades) -> QuantizedCandidate:
        """The whole quantization, by the methods chosen so far."""
        data = FitData() if self.weights == "nearest" else self._fit_data
        return self._finished(self.unrounded(upgrades).with_weights(self.weights, data))

    def ms(self, candidate: QuantizedCandidate) -> float:
        return estimated_ms(candidate.rescaled, self._constraints.options)

    def ladder(self) -> Ladder:
        if not self._is_weighed:
            self.weigh()
        return Ladder(self._constraints, self._selectors, self._upgraded_method)

    def weigh(self) -> None:
        """Lets the selectors choose by error, from the stats as they are now."""
        for selector, found in zip(self._selectors, self._sensitivities, strict=True):
            selector.weigh(found)
        self._is_weighed = True

    def choose_ranges(self, start: Upgrades, most_ms: float) -> Upgrades:
        """Settles the calibration method, and returns the upgrades within `most_ms` that go with it."""
        self.weigh()
        self._upgraded_method = _UPGRADED[0]
        if self._constraints.options.min_sqnr is None:  # That is about every value, even one that a Sigmoid flattens.
            outputs = {name: logits for name, logits in self._host_logits.items() if name not in self._objective.names}
            for selector in self._selectors:
                selector.consider_outputs(outputs, "cle")
        ladder = self.ladder()
        unforeseen_ms = self.ms(self.unrounded(start, "max")) - ladder.ms(start)
        rungs = ladder.rungs(start, most_ms - unforeseen_ms, is_asked=False)
        bought = self.last_within([start, *(rung.upgrades for rung in rungs)], most_ms)
        scores, tried = {}, []
        has_many_maps = self._objective.reads_maps and len(self._samples.fitted) >= _ENOUGH_MAPS
        skipped = ("imported", "sparing cle") if has_many_maps else ("imported",)
        for method in track([each for each in get_args(CalibrationMethod) if each not in skipped], "Choosing ranges"):
            candidate = self.unrounded(bought if method in _UPGRADED else start, method)
            if candidate.recipes not in tried and (method == "max" or self.ms(candidate) <= most_ms):
                tried.append(candidate.recipes)
                scores[method] = self._trial(candidate, method, "float")
        favoured = {_UPGRADED[0]: _BIAS_MARGIN_DB} if has_many_maps else {"sparing cle": _SPARING_MARGIN_DB}
        self.method = max(scores, key=lambda method: scores[method] + favoured.get(method, 0))
        if self.method in _UPGRADED:
            self._upgraded_method = self.method
        return bought if self.method in _UPGRADED else start

    def last_within(self, rising: Sequence[Upgrades], most_ms: float) -> Upgrades:
        """The last of these rungs that is within `most_ms` with its gates' scale layers, which the ladder omits."""

        @functools.cache
        def is_too_slow(index: int) -> bool:
            return self.ms(self.unrounded(rising[index], self._upgraded_method)) > most_ms

        if len(rising) == 1 or not is_too_slow(len(rising) - 1):
            return rising[-1]
        return rising[bisect.bisect_left(range(len(rising)), True, 1, key=is_too_slow) - 1]

    def choose_weights(self, upgrades: Upgrades, *, may_fit: bool) -> QuantizedCandidate:
        """Settles how weights are rounded. With `may_fit`, they may also make up for the activations' errors."""
        unrounded, reads_maps = self.unrounded(upgrades), self._objective.reads_maps
        best = unrounded.with_weights("nearest", self._fit_data)
        self.weights = "nearest"
        best_db = nearest_db = self._trial(best, self.method, "nearest")

        def keep_if_better(method: WeightMethod, margin_db: float) -> None:
            nonlocal best, best_db
            candidate = unrounded.with_weights(method, self._fit_data)
            if (score_db := self._trial(candidate, self.method, method) - margin_db) > best_db:
                best, best_db, self.weights = candidate, score_db, method

        layers = (node for part in unrounded.rescaled.dla_graphs for node in int8_convolutions(part))
        if may_fit and any(is_reconstructible(node, reads_maps) for node in layers):
            keep_if_better("reconstruction", 0.0 if reads_maps else _RECONSTRUCTION_MARGIN_DB)
        if not (reads_maps and best_db > nearest_db + _CLEAR_DB):
            keep_if_better("gptq", 0.0)
        if may_fit and self._objective.is_sparse:
            self._cells = FiringCells(self._plan, self._objective, self._host_logits, self._samples.fitted)
        return self._finished(best)

    def score_db(self, candidate: QuantizedCandidate) -> float:
        """The objective as an SQNR. Errors are averaged, not their squares, so that no one sample decides."""
        results = map(PlanRunner(candidate.as_plan(), self._objective.names), self._samples.choosing)
        return decibels(float(np.sqrt(self._objective.losses(self._expected, results)).mean() ** 2))

    def _finished(self, candidate: QuantizedCandidate) -> QuantizedCandidate:
        return candidate.without_confidence_shift(self._cells) if self._cells and self._cells.layers else candidate

    def _trial(
        self, candidate: QuantizedCandidate, ranges: CalibrationMethod, weights: WeightMethod | Literal["float"]
    ) -> float:
        score_db = self.score_db(candidate)
        log.debug("Calibration %s, weights %s: %.1f dB.", ranges, weights, score_db)
        sqnr_db = round(score_db, 2) if math.isfinite(score_db) else None
        self.trials.append(MethodTrial(calibration=ranges, weights=weights, sqnr_db=sqnr_db))
        return score_db

    @functools.cached_property
    def _objective(self) -> Objective:
        return Objective(self._plan, self._samples.fitted)

    @functools.cached_property
    def _expected(self) -> list[Feeds]:
        names = self._objective.names
        return [
            {name: each[name] for name in names}
            for each in map(PlanRunner(self._reference, names), self._samples.choosing)
        ]

    @functools.cached_property
    def _sensitivities(self) -> list[Sensitivity]:
        return sensitivities(self._plan, self._objective, self._samples.fitted)

    @functools.cached_property
    def _fit_data(self) -> FitData:
        found = self._sensitivities if self._objective.is_sparse else []
        importance = {name: maps for each in found for name, maps in each.places.items()}
        return FitData(self._samples.fitted[: sample_capacity(self._plan)], self._objective.reads_maps, importance)

    @functools.cached_property
    def _host_logits(self) -> dict[str, Array]:
        return host_only_outputs(self._plan)
