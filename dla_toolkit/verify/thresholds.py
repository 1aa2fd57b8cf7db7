"""The pass thresholds, each a margin under what the build's simulation reached. docs/verifying.md lists them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dla_toolkit.data.examples import Examples
from dla_toolkit.loadable.manifest import DlaPart, Manifest
from dla_toolkit.measure import POOR_DB, WORST_SAMPLE_DB

_MARGIN_DB = 12.0  # For other data, and for a device that rounds otherwise.
_HIGHEST_DB = 30.0
_INT8_DATA_DB = 15.0, 20.0  # The highest threshold and the margin. Fresh data passes the calibrated ranges.
_FP16_DATA_DB = 20.0, _MARGIN_DB  # A head that was silent in the build has a figure that no real signal reaches.
_LOWEST_SIMULATION_DB = 3.0  # A constant output measures 0 dB at best.
_SLICE_ALLOWANCE_DB = 10.0  # The worst of many slices is worse than their average by chance alone.
_LOWEST_SLICE_DB = 1.0  # A zeroed slice measures 0 dB at best.
_UNKNOWN_RANGE_STEPS = 8  # An INT8 tensor's working range, where the build recorded none.


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """What a build recorded of one tensor, or as much of that as can be told without a record."""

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
    """Whether the build was judged as it was made, so that its simulation may set a low threshold."""
    is_inner: bool = False
    """Whether it only leads to what the user reads, and so may be as poor as it was in a sound build."""
    saturates: bool = False
    """Whether its references are clipped to its INT8 range, as those of every inner tensor are."""

    @classmethod
    def of(
        cls, name: str, manifest: Manifest | None, examples: Examples | None, scales: Mapping[str, float | None] = {}
    ) -> "Baseline":
        """The baseline of a tensor. `scales` are those of the inputs and outputs of a loadable with no manifest."""
        steps = _steps(manifest) if manifest else scales
        known = cls(
            is_int8=manifest.build.precision == "int8" if manifest else any(scales.values()),
            step=steps.get(name) or 0.0,
            example_db=examples.simulated_db.get(name) if examples else None,
            example_slice_db=examples.simulated_slice_db.get(name) if examples else None,
        )
        if manifest and manifest.accuracy and (built := manifest.accuracy.tensors.get(name)):
            return replace(
                known,
                working_range=built.working_range,
                follows_selection=built.role == "selected",
                built_db=None if manifest.accuracy.is_synthetic and known.is_int8 else built.median_db,
                is_known_sound=True,
                is_inner=built.role == "inner" and not manifest.accuracy.fault,
                saturates=built.role == "inner",
            )
        spec = next((spec for spec in (manifest.interface.outputs if manifest else ()) if spec.name == name), None)
        is_discrete = spec is not None and (None in spec.shape or np.dtype(spec.dtype).kind != "f")
        was_not_judged = examples is not None and known.example_db is None
        return replace(
            known,
            working_range=_UNKNOWN_RANGE_STEPS * known.step,
            follows_selection=name not in steps and (is_discrete or was_not_judged),
            built_db=known.example_db,
        )

    def on_data(self) -> float:
        """The threshold for the median of the user's samples."""
        highest, margin = _INT8_DATA_DB if self.is_int8 else _FP16_DATA_DB
        lowest = -math.inf if self.is_inner else POOR_DB
        if self.built_db is None:
            return lowest if self.is_int8 else _HIGHEST_DB
        return max(lowest, min(highest, self.built_db - margin))

    def on_worst_sample(self) -> float:
        return -math.inf if self.is_inner else WORST_SAMPLE_DB["int8" if self.is_int8 else "fp16"]

    def on_examples(self, is_other_model: bool) -> float:
        """The threshold for the stored examples. A sound build may be poor on noise, if the device is no worse."""
        assert self.example_db is not None
        lowest = -math.inf if self.is_known_sound and not is_other_model else POOR_DB
        return max(lowest, min(_HIGHEST_DB, self.example_db - _MARGIN_DB))


def simulation_threshold(simulated_db: float) -> float:
    """The threshold for the device against the simulation, given that one's SQNR against the float model."""
    return max(_LOWEST_SIMULATION_DB, min(_HIGHEST_DB, simulated_db - _MARGIN_DB))


def slice_threshold(simulated_db: float) -> float:
    """The threshold for the worst channel, row or column, given the simulation's worst."""
    lowest = min(_LOWEST_SLICE_DB, simulated_db - _MARGIN_DB / 2)
    return max(lowest, min(_HIGHEST_DB - _SLICE_ALLOWANCE_DB, simulated_db - _MARGIN_DB))


def slice_threshold_within(whole_db: float) -> float:
    """The threshold for the worst channel, row or column, given only that for the whole tensor."""
    return max(whole_db - _SLICE_ALLOWANCE_DB, min(whole_db, _LOWEST_SLICE_DB))


def _steps(manifest: Manifest) -> dict[str, float | None]:
    return {b.name: b.scale for part in manifest.parts if isinstance(part, DlaPart) for b in part.outputs}
