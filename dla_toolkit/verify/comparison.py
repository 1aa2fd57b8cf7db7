"""One tensor's results against its references, and the verdict. docs/verifying.md gives the thresholds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dla_toolkit.data.examples import Example, Examples, on_grid, saturated
from dla_toolkit.loadable.manifest import DlaPart, Manifest
from dla_toolkit.measure import (
    POOR_DB,
    WORST_SAMPLE_DB,
    ErrorMeter,
    SampleErrors,
    is_newly_not_finite,
    plain_sqnr_db,
    profile,
    profile_db,
)
from dla_toolkit.types import Array, Feeds

Judgement = Literal["pass", "fail", "not judged"]

_MARGIN_DB = 12.0  # Under what the simulation reached, for other data and for a device that rounds otherwise.
_HIGHEST_BAR_DB = 30.0
_INT8_DATA_BAR_DB = 15.0, 20.0  # The highest bar and the margin. Fresh data passes the calibrated ranges.
_FP16_DATA_BAR_DB = 20.0, _MARGIN_DB  # A head that was silent in the build has a figure that no real signal reaches.
_LOWEST_SIMULATION_BAR_DB = 3.0  # A constant output measures 0 dB at best.
_SLICE_ALLOWANCE_DB = 10.0  # The worst of many slices is worse than their average by chance alone.
_LOWEST_SLICE_BAR_DB = 1.0  # A zeroed slice measures 0 dB at best.
_UNKNOWN_RANGE_STEPS = 8  # An INT8 tensor's working range, where the build recorded none.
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


@dataclass(frozen=True)
class Standard:
    """What a tensor is held to: what its build recorded, or as much of that as can be told without."""

    is_int8: bool = False
    step: float = 0.0
    working_range: float = 0.0
    follows_selection: bool = False
    built_db: float | None = None
    """The simulation's median on the user's samples."""
    example_db: float | None = None
    example_slice_db: float | None = None
    """The simulation's figures on the stored examples."""
    is_known_sound: bool = False
    """Whether the build was judged as it was made, so that its simulation may set a low bar."""
    is_inner: bool = False
    """Whether it only leads to what the user reads, and so may be as poor as it was in a sound build."""
    saturates: bool = False
    """Whether its references are clipped to its INT8 range, as those of every inner tensor are."""

    @classmethod
    def of(
        cls, name: str, manifest: Manifest | None, examples: Examples | None, scales: Mapping[str, float | None] = {}
    ) -> "Standard":
        """`scales` are those of the inputs and outputs of a loadable with no manifest."""
        steps = _steps(manifest) if manifest else scales
        step = steps.get(name) or 0.0
        is_int8 = manifest.build.precision == "int8" if manifest else any(scales.values())
        figures = (examples.simulated_db.get(name), examples.simulated_slice_db.get(name)) if examples else (None, None)
        if manifest and manifest.accuracy and (built := manifest.accuracy.tensors.get(name)):
            built_db = None if manifest.accuracy.is_synthetic and is_int8 else built.median_db
            return cls(
                is_int8,
                step,
                built.working_range,
                built.role == "selected",
                built_db,
                *figures,
                is_known_sound=True,
                is_inner=built.role == "inner" and not manifest.accuracy.fault,
                saturates=built.role == "inner",
            )
        spec = next((spec for spec in (manifest.interface.outputs if manifest else ()) if spec.name == name), None)
        is_discrete = spec is not None and (None in spec.shape or np.dtype(spec.dtype).kind != "f")
        selected = name not in steps and (is_discrete or (examples is not None and figures[0] is None))
        return cls(is_int8, step, _UNKNOWN_RANGE_STEPS * step, selected, figures[0], *figures)

    def bar_on_data(self) -> float:
        """For the median of the user's samples."""
        highest, margin = _INT8_DATA_BAR_DB if self.is_int8 else _FP16_DATA_BAR_DB
        lowest = -math.inf if self.is_inner else POOR_DB
        if self.built_db is None:
            return lowest if self.is_int8 else _HIGHEST_BAR_DB
        return max(lowest, min(highest, self.built_db - margin))

    def bar_on_worst_sample(self) -> float:
        return -math.inf if self.is_inner else WORST_SAMPLE_DB["int8" if self.is_int8 else "fp16"]


def _steps(manifest: Manifest) -> dict[str, float | None]:
    return {b.name: b.scale for part in manifest.parts if isinstance(part, DlaPart) for b in part.outputs}


class Comparison:
    """One tensor's errors over all cases, between the device, the float model and any simulation.

    `required_db` is the user's own bar. `on_examples` says that the cases are the stored ones, whose simulation was
    measured at build time.
    """

    def __init__(
        self, name: str, standard: Standard, required_db: float | None = None, *, on_examples: bool = False
    ) -> None:
        self._name, self._standard, self._asked_db = name, standard, required_db
        self._on_examples = on_examples and standard.example_db is not None
        self._device = SampleErrors(standard.working_range)
        self._simulation, self._between = ErrorMeter(standard.working_range), ErrorMeter(standard.working_range)
        self._has_simulation = self._is_thinned = self._is_not_finite = False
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
        if self._standard.saturates:
            wanted = saturated(wanted, self._standard.step)
        is_stored = simulated is not None and wanted.shape == simulated.shape != result.shape
        self._is_thinned |= is_stored
        self._device.add(wanted, on_grid(result, wanted.shape) if is_stored else result)
        if simulated is not None:
            self._has_simulation = True
            self._simulation.add(on_grid(wanted, simulated.shape), simulated)
            self._between.add(simulated, on_grid(result, simulated.shape))
        if (stored := case.profiles.get(self._name)) is not None:
            found = profile_db(stored, profile(result), self._standard.working_range, self._standard.step * 1.01)
            self._profile_db = min(self._profile_db, found)

    def result(self) -> TensorResult:
        verdict, explanation = self._judge()
        pooled = self._device.pooled
        return TensorResult(
            name=self._name,
            verdict=verdict,
            explanation=explanation,
            required_db=None if self._standard.follows_selection else self._bar(),
            sqnr_db=pooled.sqnr_db,
            worst_sample_db=self._device.worst_db,
            worst_slice_db=pooled.worst_slice_db,
            plain_sqnr_db=pooled.plain_sqnr_db,
            max_error=pooled.max_error,
            simulation_sqnr_db=self._simulation.sqnr_db if self._has_simulation else None,
            device_vs_simulation_db=self._between.sqnr_db if self._has_simulation else None,
        )

    def _compare_models(self, built: Array, given: Array) -> None:
        """Two float results show a fault that INT8's rounding hides. Those of a retrained model differ everywhere."""
        meter = ErrorMeter(min(self._standard.working_range, _SAME_MODEL_RANGE))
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
        if self._standard.follows_selection:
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

    def _bar(self) -> float:
        """For the device against the float model."""
        standard = self._standard
        if self._asked_db is not None:
            return self._asked_db
        if not self._on_examples or standard.example_db is None:
            return standard.bar_on_data()
        # A sound build may be poor on noise. What matters there is that the device is no worse than the simulation.
        lowest = -math.inf if standard.is_known_sound and not self._is_other_model else POOR_DB
        return max(lowest, min(_HIGHEST_BAR_DB, standard.example_db - _MARGIN_DB))

    def _against_simulation(self) -> str:
        """The device may stray from the simulation somewhat further than that strays from the float model."""
        standard, between = self._standard, self._between
        whole, by_slice = self._simulation.sqnr_db, self._simulation.worst_slice_db
        if self._on_examples:  # Thinned results may have missed the largest errors.
            whole, by_slice = _least(whole, standard.example_db), _least(by_slice, standard.example_slice_db)
        if self._profile_db < _slice_bar(by_slice):
            return _BAD_SLICE
        if between.max_error <= standard.step * 1.01:
            return ""
        bar = max(_LOWEST_SIMULATION_BAR_DB, min(_HIGHEST_BAR_DB, whole - _MARGIN_DB))
        if between.sqnr_db < bar:
            return f"they agree to {between.sqnr_db:.1f} dB, where {bar:.1f} dB are due"
        return _BAD_SLICE if between.worst_slice_db < _slice_bar(by_slice) else ""

    def _against_float_model(self) -> str:
        standard, pooled, bar = self._standard, self._device.pooled, self._bar()
        is_asked = self._asked_db is not None
        if self._is_thinned and not is_asked:
            return ""  # The simulation's figures are of whole tensors, and it has been compared already.
        if (is_asked or self._on_examples) and pooled.sqnr_db < bar:
            return "it is not exactly equal" if bar == math.inf else f"it is under {bar:.1f} dB"
        if not self._on_examples and (
            shortfall := self._device.shortfall(bar, min(bar, standard.bar_on_worst_sample()))
        ):
            return shortfall
        if self._on_examples and standard.example_slice_db is not None:
            slice_bar = _slice_bar(standard.example_slice_db)
        elif standard.is_int8 and standard.example_db is not None and not self._on_examples:
            return ""  # One lost detection ruins a slice. The stored examples show a fault of the device's.
        else:
            slice_bar = max(bar - _SLICE_ALLOWANCE_DB, min(bar, _LOWEST_SLICE_BAR_DB))
        return _BAD_SLICE if pooled.worst_slice_db < slice_bar else ""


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


def _slice_bar(simulated_db: float) -> float:
    lowest = min(_LOWEST_SLICE_BAR_DB, simulated_db - _MARGIN_DB / 2)
    return max(lowest, min(_HIGHEST_BAR_DB - _SLICE_ALLOWANCE_DB, simulated_db - _MARGIN_DB))


def _least(figure: float, other: float | None) -> float:
    return figure if other is None else min(figure, other)
