"""Measures the simulated DLA against the float model, sample by sample, and says whether the build is broken."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from typing import Literal

import numpy as np

from dla_toolkit._util.arithmetic import two_digits
from dla_toolkit._util.options import option
from dla_toolkit._util.text import plural
from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.ir.ops import QDQ
from dla_toolkit.compiler.ir.query import total_macs
from dla_toolkit.compiler.numerics.simulate import simulated
from dla_toolkit.compiler.numerics.working_range import after_selection, decisive_tensors, least_working_ranges
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.data.examples import saturated
from dla_toolkit.data.synthetic import Pattern, input_bounds
from dla_toolkit.errors import MismatchError
from dla_toolkit.loadable.manifest import Accuracy, TensorAccuracy
from dla_toolkit.measure import POOR_DB, WORST_SAMPLE_DB, SampleErrors, is_newly_not_finite
from dla_toolkit.types import Array, Feeds

log = logging.getLogger(__name__)

_SAMPLES = (8, 64)
_MACS_FOR_ALL_SAMPLES = 2e9  # A small model can afford more of them.
_MEND_MARGIN_DB = 6.0
_PROBABILITY_STEPS = 4  # The least working range of a probability that is stored as INT8.
_SYNTHETIC_SAMPLES = 2
_LEAST_POSITIVE_SHARE = 1 / 16
_MOST_DB = 200.0  # JSON has no infinity.

Truth = Callable[[Sequence[Feeds], Sequence[Feeds]], list[dict[str, Array]]]
"""For a float plan that holds approximations: from samples and its results on them, the true original's."""


class AccuracyMeter:
    """The float plan's results on a few samples, or else on synthetic inputs, against which plans are measured."""

    def __init__(
        self,
        float_plan: Plan,
        plan: Plan,
        samples: Sequence[Feeds],
        bounds: Feeds | None = None,
        truth: Truth | None = None,
    ) -> None:
        is_int8 = any(node.op_type in QDQ for node in plan.dla_nodes)
        self._is_synthetic, self._precision = not samples, "int8" if is_int8 else "fp16"
        self._least, self._selected = least_working_ranges(float_plan), after_selection(float_plan)
        self._decisive = decisive_tensors(float_plan)
        macs = sum(total_macs(part.model.graph) for part in float_plan.parts)
        self.samples = samples[: int(np.clip(_MACS_FOR_ALL_SAMPLES / (macs + 1), *_SAMPLES))] or [
            Pattern(seed, 1.0, bounds or noise_bounds(plan, ())).feeds(plan.interface)
            for seed in range(_SYNTHETIC_SAMPLES)
        ]
        self.expected = results_of(float_plan, self.samples, self._least)
        if truth:
            self.expected = truth(self.samples, self.expected)

    def measure(self, plan: Plan, margin_db: float = 0.0) -> Accuracy:
        results = results_of(simulated(plan), self.samples, self._least)
        steps = {binding.name: binding.scale or 0.0 for part in plan.dla_graphs for binding in part.outputs}
        # Noise excites a network otherwise than the data that its INT8 ranges were made for.
        judges_error = not (self._is_synthetic and self._precision == "int8")
        thresholds = POOR_DB + margin_db, WORST_SAMPLE_DB[self._precision] + margin_db
        tensors, faults = {}, list[str]()
        for name, least in self._least.items():
            least = max(least, _PROBABILITY_STEPS * steps.get(name, 0.0)) if least else 0.0
            pairs = [(wanted[name], got[name]) for wanted, got in zip(self.expected, results, strict=True)]
            errors, role = SampleErrors(least), self._role(name)
            for wanted, got in pairs:
                errors.add(saturated(wanted, steps.get(name, 0.0)) if role == "inner" else wanted, got)
            if any(is_newly_not_finite(*pair) for pair in pairs):
                faults.insert(0, f"{name!r} has NaN or infinite values where the float model has none")
            elif judges_error and role == "decisive" and (fault := errors.shortfall(*thresholds)):
                faults.append(f"{name!r} is far from the float model's: {fault}")
            tensors[name] = TensorAccuracy(
                working_range=two_digits(least if self._is_synthetic else errors.working_range),
                median_db=_stored(errors.median_db),
                worst_db=_stored(errors.worst_db),
                role=role,
            )
        return Accuracy(
            samples=len(self.samples), is_synthetic=self._is_synthetic, tensors=tensors, fault=next(iter(faults), None)
        )

    def _role(self, name: str) -> Literal["decisive", "inner", "selected"]:
        return "decisive" if name in self._decisive else "selected" if name in self._selected else "inner"

    def remaining_fault(self, plan: Plan) -> str | None:
        """What keeps a mended plan from passing. It needs a margin, since it is fitted to these samples."""
        return self.measure(plan, _MEND_MARGIN_DB).fault


def on_positive_noise(float_plan: Plan, plan: Plan, truth: Truth | None = None) -> tuple[Accuracy, list[Feeds]]:
    """The accuracy on positive noise, and that noise.

    For a build with no data that fails on signed noise. A Log, a root or a division may need pixels' signs.
    """
    interface, bounds = plan.interface, noise_bounds(plan, ())
    for tensor in interface.inputs[bool(interface.preprocess) :]:
        if "float" in tensor.dtype:
            bounds[tensor.name] = bounds[tensor.name][1] * np.array([_LEAST_POSITIVE_SHARE, 1], np.float32)
    meter = AccuracyMeter(float_plan, plan, (), bounds, truth)
    return meter.measure(plan), list(meter.samples)


def results_of(plan: Plan, samples: Sequence[Feeds], names: Collection[str]) -> list[dict[str, Array]]:
    """The plan's tensors `names` for each sample. Its sessions hold a copy of the weights, so they are not kept."""
    with np.errstate(over="ignore"):
        return [{name: tensors[name] for name in names} for tensors in map(PlanRunner(plan, names), samples)]


def noise_bounds(plan: Plan, samples: Sequence[Feeds]) -> dict[str, Array]:
    """Bounds for synthetic inputs. With nothing else to go by, an INT8 input's range tells what it expects."""
    scales = {binding.name: binding.scale for part in plan.dla_graphs for binding in part.inputs}
    return input_bounds(plan.interface, samples, scales)


def require_sound(accuracy: Accuracy, options: ModelOptions) -> None:
    """Raise MismatchError if the build is broken and the user has not accepted that. Otherwise log its figures."""
    inputs = _inputs_text(accuracy)
    if accuracy.fault and not options.accept_loss:
        cure = (
            f"Check the calibration data and the preprocessing, keep layers in FP16 with {option('min_sqnr', 20)}, or "
            f"build with {option('precision', 'fp16')}."
            if options.precision == "int8"
            else f"FP16 holds three digits, from 6e-5 to 65504. Give real inputs with {option('calibration_data')}, "
            f"or run the layers at fault on the host with {option('layer_precision', 'PATTERN:fp32')}."
        )
        raise MismatchError(
            f"The build is broken. Simulated on {inputs}, {accuracy.fault}. Nothing was written. {cure} "
            f"To have it as it is, give {option('accept_loss', True)}.",
        )
    decisive = {name: tensor for name, tensor in accuracy.tensors.items() if tensor.role == "decisive"}
    for rank, (name, tensor) in enumerate(sorted(decisive.items(), key=lambda item: item[1].median_db)):
        level = logging.DEBUG if rank else logging.INFO  # The worst speaks for all.
        if tensor.worst_db == _MOST_DB:
            log.log(level, "Simulated on %s, %r equals the float model's.", inputs, name)
        else:
            message = "Simulated on %s, %r has a median SQNR of %.1f dB against the float model, and %.1f dB at worst."
            log.log(level, message, inputs, name, tensor.median_db, tensor.worst_db)
    if accuracy.fault:
        log.warning("The build is broken, as %s allows: %s.", option("accept_loss", True), accuracy.fault)


def _inputs_text(accuracy: Accuracy) -> str:
    return (
        plural(accuracy.samples, "synthetic input") if accuracy.is_synthetic else f"{accuracy.samples} of your samples"
    )


def _stored(ratio_db: float) -> float:
    return round(max(-_MOST_DB, min(_MOST_DB, -math.inf if math.isnan(ratio_db) else ratio_db)), 1)
