"""What a model's interface alone says of its task: all of it for classifiers, segmenters and plain tensors."""

import math
from collections.abc import Mapping
from typing import Literal

import numpy as np
from msgspec.structs import replace

from dla_toolkit.data.resizing import ImageShape
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import Interface
from dla_toolkit.loadable.preprocess import PRESETS, Preprocess
from dla_toolkit.loadable.task import TaskKind, TaskSpec, stated_names

IMAGENET_CLASSES = (1000, 1001)
_STATED_KINDS: dict[str, TaskKind] = {"classify": "classify", "semantic": "semantic", "depth": "dense"}


def picture_size(interface: Interface) -> tuple[int, int] | None:
    """The width and height of the first input, if it is a batch of pictures."""
    try:
        shape = ImageShape.of(interface.inputs[0]) if interface.inputs else None
    except InputError:
        return None
    return (shape.width, shape.height) if shape and len(interface.inputs[0].shape) == 4 else None


def with_implied_preprocess(interface: Interface) -> Interface:
    """The interface with the preprocessing that an export by Ultralytics implies, unless the user has stated one."""
    metadata = interface.metadata
    is_ultralytics = metadata.get("author") == "Ultralytics" or {"stride", "names"} <= metadata.keys()
    if interface.preprocess or not is_ultralytics or not picture_size(interface):
        return interface
    first = interface.inputs[0]
    if np.dtype(first.dtype).kind != "f" or ImageShape.of(first).channels > 3:
        return interface
    if metadata.get("task") == "classify":
        preprocess = Preprocess(resize="crop")
    elif "task" not in metadata and len(interface.outputs[0].shape) == 2:
        return interface  # YOLOv5's classifiers normalize, and its metadata does not say how.
    elif is_detr(metadata):
        preprocess = replace(PRESETS["yolo"], resize="stretch")
    else:
        preprocess = PRESETS["yolo"]
    return replace(interface, preprocess=preprocess, preprocess_is_implied=True)


def is_detr(metadata: Mapping[str, str]) -> bool:
    """Whether it is Ultralytics' RT-DETR. Older releases name no head, but their description names the model."""
    model = metadata.get("head") or metadata.get("description", "").partition(" trained on ")[0]
    return "detr" in model.lower()


def stated_kind(metadata: Mapping[str, str]) -> TaskKind | None:
    """The task in an Ultralytics export's metadata, unless it is a detector's, whose head must show it."""
    return _STATED_KINDS.get(metadata.get("task", ""))


def with_names(task: TaskSpec, metadata: Mapping[str, str]) -> TaskSpec:
    """The task with the metadata's class names, if there is one for each class. A lone class gets a background."""
    names = stated_names(metadata)
    if len(names) == 1 and not task.is_detector:
        names = ("background", *names)
    return replace(task, names=names) if len(names) == task.classes else task


def plain_task(
    kind: TaskKind, interface: Interface, scores: Literal["probabilities", "logits"], labels: int | None = None
) -> TaskSpec | None:
    """A task that is no detector's, or None if the first output cannot be for it.

    `labels` is the number of classes, if that output holds their numbers and not their scores.
    """
    output, size = interface.outputs[0], picture_size(interface) or (0, 0)
    task, sides = TaskSpec(kind=kind, outputs=(output.name,), input_size=size), [n or 0 for n in output.shape[1:]]
    if kind in ("embed", "dense"):
        return task
    if kind == "classify":
        is_vector = math.prod(sides) == max(sides, default=0) > 0 and np.dtype(output.dtype).kind == "f"
        return replace(task, classes=max(2, *sides), scores=scores) if is_vector else None
    if len(sides) not in (2, 3) or not all(size) or not all(sides):
        return None
    channels_last = len(sides) == 3 and _skew(sides[:2], size) < _skew(sides[1:], size)
    channels = 1 if len(sides) == 2 else sides[2 if channels_last else 0]
    if labels or np.dtype(output.dtype).kind != "f":
        classes = labels or len(stated_names(interface.metadata))
        return replace(task, classes=classes, scores="labels", channels_last=channels_last) if channels == 1 else None
    return replace(task, classes=max(2, channels), scores=scores, channels_last=channels_last)


def _skew(sides: list[int], size: tuple[int, int]) -> float:
    """How far a map of this height and width is from the input's proportions."""
    return abs(math.log(sides[0] * size[0] / (sides[1] * size[1])))
