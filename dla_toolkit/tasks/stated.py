"""A detector that its user or its exporter vouches for, read by the shape of its output as YOLOs lay theirs out."""

import ast
import logging
import math
from collections.abc import Mapping

from msgspec.structs import replace

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit.loadable.manifest import Interface
from dla_toolkit.loadable.task import DETECTORS, TaskKind, TaskSpec, stated_names
from dla_toolkit.tasks.plain import is_detr, picture_size

log = logging.getLogger(__name__)

_PYRAMIDS = ((8, 16, 32), (16, 32), (4, 8, 16, 32), (8, 16, 32, 64))
_ANCHORS = 3


def stated_detector(asked: TaskKind | None, interface: Interface) -> TaskSpec | None:
    """The detector that the user or the metadata says the model is.

    None if nobody vouches for one, or the outputs have no such shape.
    """
    metadata = interface.metadata
    # These have trained layers or a selection after their last convolutions, which hides the head from probing.
    is_hidden = _states_selection(metadata) or is_detr(metadata) or metadata.get("head", "").startswith("World")
    exported = next((kind for kind in DETECTORS if is_hidden and kind == metadata.get("task")), None)
    task = _by_shape(kind, interface) if (kind := asked or exported) else None
    if task and kind != exported:
        log.warning("The graph does not confirm the head, so its output is read as a YOLO's. Check a few results.")
    return task


def _by_shape(kind: TaskKind, interface: Interface) -> TaskSpec | None:
    """The task whose layout the first output has, or None. A grid's number of cells tells the layouts apart."""
    (table, *others), size, classes = interface.outputs, picture_size(interface), len(stated_names(interface.metadata))
    if not size or len(table.shape) != 3:
        return None
    try:
        points, sides = map(int, ast.literal_eval(interface.metadata["kpt_shape"])) if kind == "pose" else (0, 0)
        extras = (others[0].shape[1] or 0) if kind == "segment" else 1 if kind == "obb" else points * sides
    except (LookupError, ValueError, SyntaxError, TypeError):
        return None
    task = TaskSpec(
        kind=kind,
        outputs=tuple(tensor.name for tensor in interface.outputs[: 1 + (kind == "segment")]),
        input_size=size,
        keypoint_shape=(points, sides) if points else None,
    )
    cells = [sum(math.prod(ceil_div(side, stride) for side in size) for stride in strides) for strides in _PYRAMIDS]
    rows, columns = (side or 0 for side in table.shape[1:])
    if is_detr(interface.metadata):  # Older releases give each class's score, which with two classes looks the same.
        found = replace(task, classes=classes, channels_last=True, boxes="fractions", selects=True)
        return found if (kind, columns) == ("detect", 6) and classes != 2 else None
    if columns == 6 + extras and rows in cells and not _states_selection(interface.metadata):
        return None  # A row for every cell: two classes, or a best score and its class, and boxes of either form.
    if columns in cells:
        room = rows - 4 - extras
    elif rows / _ANCHORS in cells:
        task, room = replace(task, channels_last=True, objectness=True), columns - 5 - extras
    elif columns == 6 + extras:
        return replace(
            task, classes=classes, channels_last=True, boxes="xywh" if kind == "obb" else "xyxy", selects=True
        )
    else:
        return None
    fits = classes in (0, room) or (kind == "detect" and classes < room)  # Then the rest are extras, left unread.
    return replace(task, classes=classes or room) if fits and room > 0 else None


def _states_selection(metadata: Mapping[str, str]) -> bool:
    """Whether an export by Ultralytics says that it ends with its own selection."""
    return metadata.get("end2end") == "True" or "'nms': True" in metadata.get("args", "")
