"""A model's task: what `--task` says, else its metadata, else the last layers of its graph."""

import logging
import math
from typing import Literal

import onnx_ir as ir

from dla_toolkit._util.options import option
from dla_toolkit.compiler.frontend import Loaded
from dla_toolkit.compiler.heads.detectors import find_detector
from dla_toolkit.compiler.ir.ops import GLOBAL_POOLS, MATRIX_PRODUCTS, PACKING, UNIT_RANGE
from dla_toolkit.compiler.ir.query import axis_of, behind, dims, made_by, name_of, static_shape
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.task import DETECTORS, Curve, TaskKind, TaskSpec
from dla_toolkit.tasks.plain import IMAGENET_CLASSES, picture_size, plain_task, stated_kind, with_names
from dla_toolkit.tasks.probing import UnlikeHeadError
from dla_toolkit.tasks.stated import stated_detector

log = logging.getLogger(__name__)

_POOLS = (*GLOBAL_POOLS, "AveragePool", "ReduceMean")


def recognize(loaded: Loaded, asked: TaskKind | None = None) -> TaskSpec | None:
    """The model's task and how to read its outputs, or None if the head is not known."""
    interface, graph = loaded.interface, loaded.model.graph
    size = picture_size(interface)
    if size and asked in (None, *DETECTORS) and (task := _detector(loaded, size, asked)):
        if asked not in (None, task.kind):
            message = f"The model's head is for {task.kind}, not {asked}. Drop {option('task', asked)}."
            raise InputError(message, option="task")
        is_yolox = task.head and task.head.sizes == Curve(function="exp")
        if is_yolox and interface.preprocess and not interface.preprocess.keeps_levels:
            advice = option("preprocess", "yolox")
            log.warning("This is YOLOX's head. Its released models take BGR from 0 to 255, which is %s.", advice)
        return with_names(task, interface.metadata)
    if asked in DETECTORS:
        raise InputError(
            f"The model's head is not one that we can decode for {asked}: those are YOLOv5's to YOLO26's and YOLOX's, "
            f"with their outputs as exported. Drop {option('task', asked)}, and give Predictor a decode function.",
            option="task",
        )
    output = next(value for value in graph.outputs if value.name == interface.outputs[0].name)
    kind = asked or (size and (stated_kind(interface.metadata) or _kind_of(output, graph)))
    if not kind:
        return None
    task = plain_task(kind, interface, _scores_of(output), _labels_count(output))
    if task is None and asked:
        raise InputError(f"Output {name_of(output)!r}, of shape {output.shape}, cannot be for {asked}.", option="task")
    return task and with_names(task, interface.metadata)


def _detector(loaded: Loaded, size: tuple[int, int], asked: TaskKind | None) -> TaskSpec | None:
    """The user's or the exporter's word counts where the graph shows no head, and never against one that it shows."""
    try:
        return find_detector(loaded.model, size) or stated_detector(asked, loaded.interface)
    except UnlikeHeadError:
        return None


def _kind_of(output: ir.Value, graph: ir.Graph) -> TaskKind | None:
    shape = static_shape(output)
    if not shape or len(graph.inputs) > 1 or any(static_shape(value) != shape for value in graph.outputs):
        return None
    last = behind(output, *PACKING)
    sides = sum(side > 1 for side in shape[1:])
    if sides == 1 and len(shape) in (2, 4):
        return _vector_kind(last, max(shape[1:]))
    if sides < 2 or len(shape) not in (3, 4):
        return None
    scores = behind(last, *PACKING, "Resize")
    if choice := made_by(scores, "ArgMax", "Softmax", "LogSoftmax"):
        # It must choose among a map's channels, and not among its pixels, as for a heat map.
        options = static_shape(choice.inputs[0])
        pixels = math.prod(options) // options[axis_of(choice)] if options else 0
        is_map = len(shape) == 4 or choice.op_type == "ArgMax"
        return "semantic" if is_map and options and options[axis_of(choice)] < pixels else None
    # Enlarged scores. Depth has one channel, and a restored picture has three.
    terms = total.inputs if (total := made_by(scores, "Add")) else [scores]
    is_enlarged = made_by(last, "Resize") and all(made_by(term, "Conv") for term in terms) and len(shape) == 4
    return "semantic" if is_enlarged and dims(scores)[1] not in (1, 3) else None


def _vector_kind(last: ir.Value, length: int) -> TaskKind | None:
    if made_by(last, "Softmax", "LogSoftmax", "Sigmoid"):
        return "classify"
    if made_by(behind(last, *PACKING, "Add"), *MATRIX_PRODUCTS, "Conv"):
        return "classify"
    if made_by(last, *_POOLS):  # Features, unless as in SqueezeNet the classifier comes before the pool.
        return "classify" if length in IMAGENET_CLASSES else "embed"
    divisor = node.inputs[1] if (node := made_by(last, "Div")) else None
    is_normalized = divisor and made_by(behind(divisor, "Expand", "Clip", "Max", "Add"), "ReduceL2", "Sqrt", "Pow")
    return "embed" if is_normalized or made_by(last, "LpNormalization") else None


def _scores_of(output: ir.Value) -> Literal["probabilities", "logits"]:
    return "probabilities" if made_by(behind(output, *PACKING, "Resize"), *UNIT_RANGE) else "logits"


def _labels_count(output: ir.Value) -> int | None:
    """How many classes there are, if the graph ends by choosing one."""
    last = behind(output, *PACKING, "Resize")
    if node := made_by(last, "ArgMax"):
        return dims(node.inputs[0])[axis_of(node)] if static_shape(node.inputs[0]) else None
    return 2 if made_by(last, "Greater") else None
