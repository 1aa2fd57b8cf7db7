"""Judges INT8 plans by the task: their agreement with the float model, and what the calibration data never excited."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.numerics.simulate import simulated
from dla_toolkit.compiler.numerics.working_range import decisive_tensors, least_working_ranges
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.loadable.manifest import TaskFigure
from dla_toolkit.tasks.decoding import decode
from dla_toolkit.tasks.metrics import DetectionTally, TaskTally, tally_for
from dla_toolkit.tasks.metrics.detection import IN_USE
from dla_toolkit.types import Feeds

_RESAMPLES = 200
_SAMPLES_FOR_EACH_CLASS = 2  # A picture has one class, so with fewer it is no news that a classifier's are missing.


class TaskJudge:
    """Measures plans against the float one on the same samples, as `evaluate` does without labels."""

    def __init__(self, float_plan: Plan, samples: Sequence[Feeds], *, is_held_out: bool) -> None:
        self._task, self._samples, self._is_held_out = float_plan.interface.task, samples, is_held_out
        self._names = self._task.outputs if self._task else decisive_tensors(float_plan)
        self._expected = self._results(float_plan, self._tally())

    def figure(self, plan: Plan) -> TaskFigure:
        tally = self._tally()
        for pair in zip(self._expected, self._results(simulated(plan), tally), strict=True):
            tally.add(*pair)
        score = tally.score(_RESAMPLES)
        changes = tally.changes(0) if isinstance(tally, DetectionTally) else None
        return TaskFigure(
            samples=score.samples,
            is_held_out=self._is_held_out,
            has_too_few=tally.has_too_few,
            drop=_points(score.loss),
            interval=(_points(-score.interval[1]), _points(-score.interval[0])),
            found=changes.found if changes else None,
            lost=changes.lost if changes else None,
            confidence_shift=round(changes.confidence_shift, 4) if changes else None,
        )

    def _tally(self) -> TaskTally[Any]:
        return tally_for(self._task, outputs=self._names)

    def _results(self, plan: Plan, tally: TaskTally[Any]) -> list[list[Any]]:
        with np.errstate(all="ignore"):
            return [tally.read(tensors) for tensors in map(PlanRunner(plan, self._names), self._samples)]


def _points(value: float) -> float:
    return round(float(np.nan_to_num(value, nan=100.0)), 3) + 0.0


class Excitation:
    """Watches the float plan's results for classes that no sample shows, and for outputs of scores that none raises."""

    def __init__(self, plan: Plan) -> None:
        self._task, self._count = plan.interface.task, 0
        self._has_classes = bool(self._task and self._task.classes and self._task.kind not in ("embed", "dense"))
        self._seen: set[int] = set()
        least = least_working_ranges(plan)
        scores = (tensor.name for tensor in plan.interface.outputs if least[tensor.name])
        self._quiet = [] if self._has_classes else list(scores)

    def add(self, results: Feeds) -> None:
        self._quiet = [name for name in self._quiet if np.abs(results[name]).max(initial=0) < IN_USE.confidence]
        if self._task and self._has_classes:
            for found in decode(self._task, results, confidence=IN_USE.confidence):
                self._seen.update(np.unique(found.class_id).tolist())
                self._count += 1

    @property
    def silent_classes(self) -> tuple[str, ...]:
        task = self._task
        if not (task and self._has_classes and self._count):
            return ()
        if task.kind == "classify" and self._count < _SAMPLES_FOR_EACH_CLASS * task.classes:
            return ()
        if task.classes == 1 and not task.is_detector:  # One score is that of class 1, against the background.
            return () if 1 in self._seen else (task.class_names[0],)
        return tuple(name for number, name in task.class_names.items() if number not in self._seen)

    @property
    def silent_outputs(self) -> tuple[str, ...]:
        return tuple(self._quiet)
