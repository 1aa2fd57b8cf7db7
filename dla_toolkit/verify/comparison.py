"""One tensor's results against its references, and the verdict."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dla_toolkit.data.examples import Example, on_grid, saturated
from dla_toolkit.measure import (
    POOR_DB,
    ErrorMeter,
    SampleErrors,
    is_newly_not_finite,
    plain_sqnr_db,
    profile,
    profile_db,
)
from dla_toolkit.types import Array, Feeds
from dla_toolkit.verify.thresholds import Baseline, simulation_threshold, slice_threshold, slice_threshold_within

Judgement = Literal["pass", "fail", "not judged"]

_SAME_MODEL_DB = 40.0
_SAME_MODEL_RANGE = 1e-3  # Above float32's noise in a silent Sigmoid, and under any score that is read.
_SAME_VALUE_RTOL = 1e-4
_BAD_SLICE = "one class, channel, row or column is far worse than the rest"


@dataclass(frozen=True)
class TensorResult:
    """The verdict on one tensor. Its ratios are SQNR in dB, and +inf (null in JSON) for equal results."""

    name: str
    verdict: Judgement
    explanation: str
    required_db: float | None
    sqnr_db: float
    worst_sample_db: float
    worst_slice_db: float
    plain_sqnr_db: float
    max_error: float
    simulation_sqnr_db: float | None
    """The simulation against the float model: the loss to rounding."""
    device_vs_simulation_db: float | None


class Comparison:
    """One tensor's errors over all cases, between the device, the float model and any simulation.

    `required_db` is the user's own threshold. `on_examples` says that the cases are the stored ones, whose simulation
    was measured at build time.
    """

    def __init__(
        self, name: str, baseline: Baseline, required_db: float | None = None, *, on_examples: bool = False
    ) -> None:
        self._name, self._baseline, self._asked_db = name, baseline, required_db
        self._on_examples = on_examples and baseline.example_db is not None
        self._device = SampleErrors(baseline.working_range)
        self._simulation, self._between = ErrorMeter(baseline.working_range), ErrorMeter(baseline.working_range)
        self._has_simulation = self._is_subsampled = self._is_not_finite = False
        self._is_other_model = self._is_edited_model = False
        self._profile_db = math.inf

    def add(self, device: Feeds, case: Example) -> None:
        result, wanted = device[self._name], case.expected[self._name]
        built, simulated = case.expected_at_build.get(self._name), case.simulated.get(self._name)
        if wanted.size == result.size:
            wanted = wanted.reshape(result.shape)  # A tensor between parts may have gained dimensions.
        self._is_not_finite |= is_newly_not_finite(wanted, result)
        if built is not None:
            self._compare_models(built, on_grid(wanted, built.shape))
        if self._baseline.saturates:
            wanted = saturated(wanted, self._baseline.step)
        is_stored = simulated is not None and wanted.shape == simulated.shape != result.shape
        self._is_subsampled |= is_stored
        self._device.add(wanted, on_grid(result, wanted.shape) if is_stored else result)
        if simulated is not None:
            self._has_simulation = True
            self._simulation.add(on_grid(wanted, simulated.shape), simulated)
            self._between.add(simulated, on_grid(result, simulated.shape))
        if (stored := case.profiles.get(self._name)) is not None:
            found = profile_db(stored, profile(result), self._baseline.working_range, self._baseline.step * 1.01)
            self._profile_db = min(self._profile_db, found)

    def result(self) -> TensorResult:
        verdict, explanation = self._judge()
        pooled = self._device.pooled
        return TensorResult(
            name=self._name,
            verdict=verdict,
            explanation=explanation,
            required_db=None if self._baseline.follows_selection else self._required_db(),
            sqnr_db=pooled.sqnr_db,
            worst_sample_db=self._device.worst_db,
            worst_slice_db=pooled.worst_slice_db,
            plain_sqnr_db=pooled.plain_sqnr_db,
            max_error=pooled.max_error,
            simulation_sqnr_db=self._simulation.sqnr_db if self._has_simulation else None,
            device_vs_simulation_db=self._between.sqnr_db if self._has_simulation else None,
        )

    def _compare_models(self, built: Array, given: Array) -> None:
        """Notes whether the float model given is another than the one that was built.

        Two float results show a fault that INT8's rounding hides. Those of a retrained model differ everywhere.
        """
        meter = ErrorMeter(min(self._baseline.working_range, _SAME_MODEL_RANGE))
        meter.add(built, given)
        if built.shape == given.shape and meter.worst_slice_db <= _SAME_MODEL_DB:
            alive = built != 0
            self._is_other_model = True
            self._is_edited_model |= 2 * np.isclose(given[alive], built[alive], _SAME_VALUE_RTOL, 0).sum() > alive.sum()

    def _judge(self) -> tuple[Judgement, str]:
        if self._is_not_finite:
            is_devices = self._has_simulation and self._simulation.max_error < math.inf
            cause = "; the simulation has none, so the device differs from it" * is_devices
            return "fail", f"it has a NaN or infinity that the reference lacks{cause}"
        if self._baseline.follows_selection:
            return (
                "not judged",
                "it follows a selection, such as NMS or ArgMax, so the DLA's outputs are judged instead",
            )
        if self._device.pooled.max_error == math.inf:
            return "fail", "it has the wrong size, or lacks a NaN or infinity that the reference has"
        if self._has_simulation and (shortfall := self._against_simulation()):
            return "fail", f"the device differs from the simulation: {shortfall}"
        if shortfall := self._against_float_model():
            cause = "; the simulation fails too, so the cause is rounding or another model"
            return "fail", shortfall + cause * self._has_simulation
        if self._is_edited_model:
            return (
                "fail",
                "the model given is not the one that was built: some of its values differ, and the rest do not",
            )
        return "pass", ""

    def _required_db(self) -> float:
        """The threshold for the device against the float model."""
        if self._asked_db is not None:
            return self._asked_db
        return self._baseline.on_examples(self._is_other_model) if self._on_examples else self._baseline.on_data()

    def _against_simulation(self) -> str:
        """How the device misses its thresholds against the simulation, or nothing.

        It may stray somewhat further from the simulation than that does from the float model.
        """
        baseline, between = self._baseline, self._between
        whole, by_slice = self._simulation.sqnr_db, self._simulation.worst_slice_db
        if self._on_examples:  # Subsampled results may have missed the largest errors.
            whole, by_slice = _least(whole, baseline.example_db), _least(by_slice, baseline.example_slice_db)
        if self._profile_db < slice_threshold(by_slice):
            return _BAD_SLICE
        if between.max_error <= baseline.step * 1.01:
            return ""
        threshold = simulation_threshold(whole)
        if between.sqnr_db < threshold:
            return f"they agree to {between.sqnr_db:.1f} dB, where {threshold:.1f} dB are due"
        return _BAD_SLICE if between.worst_slice_db < slice_threshold(by_slice) else ""

    def _against_float_model(self) -> str:
        baseline, pooled, threshold = self._baseline, self._device.pooled, self._required_db()
        is_asked = self._asked_db is not None
        if self._is_subsampled and not is_asked:
            return ""  # The simulation's figures are of whole tensors, and it has been compared already.
        if (is_asked or self._on_examples) and pooled.sqnr_db < threshold:
            return "it is not exactly equal" if threshold == math.inf else f"it is under {threshold:.1f} dB"
        if not self._on_examples and (
            shortfall := self._device.shortfall(threshold, min(threshold, baseline.on_worst_sample()))
        ):
            return shortfall
        if self._on_examples and baseline.example_slice_db is not None:
            slice_db = slice_threshold(baseline.example_slice_db)
        elif baseline.is_int8 and baseline.example_db is not None and not self._on_examples:
            return ""  # One lost detection ruins a slice. The stored examples show a fault of the device's.
        else:
            slice_db = slice_threshold_within(threshold)
        return _BAD_SLICE if pooled.worst_slice_db < slice_db else ""


class InputRounding:
    """What an INT8 input's step leaves of the user's data.

    Data far smaller than the calibration data gives outputs whose errors are all small beside their working ranges.
    """

    def __init__(self, name: str, step: float) -> None:
        self._name, self._step, self._meter, self._is_kept = name, step, ErrorMeter(), False

    def add(self, inputs: Feeds) -> None:
        values = inputs[self._name]
        if not self._is_kept and np.any(values):
            rounded = np.rint(values / self._step) * self._step
            self._is_kept = plain_sqnr_db(values, rounded) >= POOR_DB
            self._meter.add(values, rounded)

    def failure(self) -> TensorResult | None:
        if self._is_kept or not (meter := self._meter).max_error:
            return None
        return TensorResult(
            name=self._name,
            verdict="fail",
            explanation=f"its INT8 step of {self._step:.3g} rounds all of your data away, so the model was calibrated "
            "on far larger values",
            required_db=POOR_DB,
            sqnr_db=meter.plain_sqnr_db,
            worst_sample_db=meter.plain_sqnr_db,
            worst_slice_db=meter.worst_slice_db,
            plain_sqnr_db=meter.plain_sqnr_db,
            max_error=meter.max_error,
            simulation_sqnr_db=None,
            device_vs_simulation_db=None,
        )


def _least(figure: float, other: float | None) -> float:
    return figure if other is None else min(figure, other)
