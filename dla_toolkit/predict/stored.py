"""The task of a loadable whose manifest has none, as far as its host part, its metadata and one run can tell."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from dla_toolkit.loadable.bundle import Loadable
from dla_toolkit.loadable.manifest import HostPart
from dla_toolkit.loadable.task import DETECTORS, TaskKind, TaskSpec
from dla_toolkit.onnx_session import open_session
from dla_toolkit.tasks.plain import IMAGENET_CLASSES, picture_size, plain_task, stated_kind, with_names
from dla_toolkit.tasks.probing import UnlikeHeadError, identify
from dla_toolkit.tasks.stated import stated_detector
from dla_toolkit.types import Array


def find_task(loadable: Loadable, asked: TaskKind | None, traced: Mapping[str, Array]) -> TaskSpec | None:
    """The task of a loadable whose manifest has none.

    `traced` has the tensors between the parts, for any one picture.
    """
    assert loadable.manifest is not None
    interface = loadable.manifest.interface
    output = traced[interface.outputs[0].name]
    task = None
    if asked in (None, *DETECTORS):
        with suppress(UnlikeHeadError):
            task = _probed(loadable, traced) or stated_detector(asked, interface)
    is_imagenets = output.ndim == 2 and output.shape[1] in IMAGENET_CLASSES
    kind = asked or stated_kind(interface.metadata) or ("classify" if is_imagenets else None)
    if not task and kind and kind not in DETECTORS:
        task = plain_task(kind, interface, "probabilities" if _are_probabilities(output) else "logits")
    return with_names(task, interface.metadata) if task and asked in (None, task.kind) else None


def _are_probabilities(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def _probed(loadable: Loadable, traced: Mapping[str, Array]) -> TaskSpec | None:
    assert loadable.manifest is not None
    interface, tail = loadable.manifest.interface, loadable.manifest.parts[-1]
    name, size = interface.outputs[0].name, picture_size(interface)
    if not (size and isinstance(tail, HostPart) and name in tail.outputs):
        return None
    if any(traced[each].dtype != np.float32 for each in tail.inputs):
        return None
    session = open_session(loadable.contents[-1], threads=1)
    shapes, others = (
        {each: traced[each].shape for each in names} for names in (tail.inputs, (t.name for t in interface.outputs))
    )
    task = identify(lambda tensors: session.run([name], tensors)[0], shapes, name, size, others)
    if not (task and task.head):
        return None
    scores = [traced[level.scores.tensor][:, level.scores.start : level.scores.stop] for level in task.head.levels]
    if task.head.scores == "identity" and not all(map(_are_probabilities, scores)):
        return None
    return replace(task, dla_head=task.head)
