"""A task's figure for a float model and another, on the same samples: by labels, or else by their agreement."""

from collections.abc import Sequence
from typing import Any

from dla_toolkit.loadable.task import TaskSpec
from dla_toolkit.tasks.metrics.classes import ClassificationTally, SemanticTally
from dla_toolkit.tasks.metrics.detection import DetectionTally
from dla_toolkit.tasks.metrics.tally import Score, TaskTally
from dla_toolkit.tasks.metrics.tensors import DenseTally, EmbeddingTally

__all__ = ["DetectionTally", "Score", "TaskTally", "tally_for"]


def tally_for(task: TaskSpec | None, *, outputs: Sequence[str] = ()) -> TaskTally[Any]:
    """An empty tally. With no task, it compares `outputs`, or else all that it is given, as plain tensors."""
    if task is None or task.kind == "dense":
        return DenseTally(task.outputs if task else outputs)
    if task.is_detector:
        return DetectionTally(task)
    if task.kind == "embed":
        return EmbeddingTally(task)
    return ClassificationTally(task) if task.kind == "classify" else SemanticTally(task)
