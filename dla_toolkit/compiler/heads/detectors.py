"""Detectors' heads: cuts the tail from the graph for probing, and reads any selection that the graph makes itself."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from dla_toolkit.compiler.execute.session import OrtSession
from dla_toolkit.compiler.ir.ops import CONVOLUTIONS, PRODUCTS, SHUFFLES
from dla_toolkit.compiler.ir.query import (
    after_discontinuity,
    behind,
    constant,
    dims,
    is_constant,
    made_by,
    name_of,
    operand,
    optional_input,
    reads,
    size,
    static_shape,
)
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.task import Head, SelectionRule, TaskSpec
from dla_toolkit.tasks.decoding import CellDecoder, decode
from dla_toolkit.tasks.probing import UnlikeHeadError, identify
from dla_toolkit.tasks.results import Detections
from dla_toolkit.types import Array

_OBJECTS_A_LEVEL = 24
_MOST_FIXED_WEIGHTS = 64
_NUMBERED_ROW = 7
_UNLIMITED = 1 << 20


class _Tail:
    """The nodes that make `output` of the last convolutions' results."""

    def __init__(self, model: ir.Model, output: ir.Value) -> None:
        found, seen, waiting = set(), set(), [output]
        while waiting:
            if (value := waiting.pop()) not in seen:
                seen.add(value)
                if not _is_prediction(value) and (node := value.producer()):
                    found.add(node)
                    waiting += reads(node)
        self.model, self.output, self.nodes = model, output, [node for node in model.graph if node in found]
        outside = dict.fromkeys(value for node in self.nodes for value in reads(node) if value.producer() not in found)
        self.inputs = [value for value in outside if not is_constant(value)]
        self._weights = [value for value in outside if is_constant(value)]

    def only_decodes(self) -> bool:
        """Whether it starts from feature maps, and has no trained layers, as a transformer's decoder would."""
        weights = (
            value for node in self.nodes if node.op_type in PRODUCTS for value in reads(node) if is_constant(value)
        )
        are_maps = all(len(static_shape(value) or ()) == 4 and not value.is_graph_input() for value in self.inputs)
        return bool(self.nodes) and are_maps and all(size(value) <= _MOST_FIXED_WEIGHTS for value in weights)

    def session(self) -> Callable[[Mapping[str, Array]], Array]:
        opsets = dict(self.model.opset_imports)
        view = ir.GraphView(
            self.inputs, [self.output], nodes=self.nodes, initializers=self._weights, opset_imports=opsets
        )
        session = OrtSession(ir.Model(view.clone(), ir_version=self.model.ir_version))
        return lambda tensors: session(tensors)[name_of(self.output)]


def find_detector(model: ir.Model, input_size: tuple[int, int]) -> TaskSpec | None:
    """The first output that is a known detector's, if any is. Raises UnlikeHeadError if it only looks so."""
    others = {name_of(value): static_shape(value) or () for value in model.graph.outputs}
    for output in model.graph.outputs:
        if len(output.shape or ()) != 3 and (output.shape or [0])[-1] != _NUMBERED_ROW:
            continue
        whole = _Tail(model, output)
        if not whole.only_decodes() or (table := _table_in(whole)) is None:
            continue
        tail = _Tail(model, table)
        shapes = {name_of(value): dims(value) for value in tail.inputs}
        with suppress(InputError):  # ONNX Runtime lacks one of its operators, which the build will say.
            if task := identify(tail.session(), shapes, name_of(output), input_size, others):
                return task if table is output else _with_selection(task, whole)
    return None


def decoding_nodes(model: ir.Model, task: TaskSpec | None) -> list[ir.Node]:
    """All that follows a recognized detector's head."""
    outputs = (value for value in model.graph.outputs if task and task.head and value.name == task.outputs[0])
    return [node for output in outputs for node in _Tail(model, output).nodes]


def _is_prediction(value: ir.Value) -> bool:
    """Whether a last convolution makes it, with any gain and offset. DFL's fixed convolution is not one."""
    conv = made_by(behind(value, "Mul", "Add", "BatchNormalization"), *CONVOLUTIONS)
    return conv is not None and not made_by(behind(operand(conv), *SHUFFLES), "Softmax")


def _table_in(tail: _Tail) -> ir.Value | None:
    """The output, or if the graph selects, the first tensor that has all of every cell."""
    selected = after_discontinuity(tail.nodes)
    if name_of(tail.output) not in selected:
        return tail.output if min((static_shape(tail.output) or ())[1:], default=0) > 4 else None
    origins = {value: {value} for value in tail.inputs}
    for node in tail.nodes:
        origins.update(dict.fromkeys(node.outputs, set().union(*(origins.get(value, ()) for value in reads(node)))))
        value = node.outputs[0]
        is_whole = node.op_type == "Concat" and len(origins[value]) == len(tail.inputs)
        if is_whole and value.name not in selected and len(static_shape(value) or ()) == 3 and _is_decoded(value, tail):
            return value
    return None


def _is_decoded(value: ir.Value, tail: _Tail) -> bool:
    """Whether a Sigmoid lies behind the value. Older heads join their raw levels first, and decode later."""
    return any(node.op_type == "Sigmoid" for node in _Tail(tail.model, value).nodes)


def _with_selection(table_task: TaskSpec, whole: _Tail) -> TaskSpec:
    """The task of a graph that selects, if its rows prove to be the box, confidence, class and extras of cells."""
    assert table_task.head is not None
    head, shape = table_task.head, static_shape(whole.output)
    extras = head.levels[0].extras
    task = replace(table_task, selects=True, channels_last=True, objectness=False)
    tensors = _scene(head, whole.inputs)
    rows = whole.session()(tensors)
    if rows.ndim == 2:
        task = replace(task, numbered_rows=dims(whole.inputs[0])[0])
    if rows.ndim not in (2, 3) or rows.shape[-1] != 6 + (rows.ndim == 2) + (extras.count if extras else 0):
        raise UnlikeHeadError
    outputs = {name: np.zeros((len(rows), 1, 1, 1)) for name in task.outputs} | {task.outputs[0]: rows}
    asked = SelectionRule(confidence=0.02, limit=shape[-2] if shape else _UNLIMITED)

    def ours(selection: SelectionRule) -> Detections:
        decoder = CellDecoder(replace(task, selection=selection), head, asked)
        return decoder.from_tensors(tensors, 0, np.zeros((1, 1, 1)) if task.kind == "segment" else None)

    every = ours(replace(asked, multi_label=True))
    for boxes in ("xywh",) if task.kind == "obb" else ("xyxy", "xywh"):
        task = replace(task, boxes=boxes)
        theirs = decode(task, outputs, confidence=asked.confidence, limit=asked.limit)[0]
        if len(theirs) and _among(theirs, every):
            break
    else:
        raise UnlikeHeadError
    keeps_every_cell = not any(node.op_type in ("TopK", "NonMaxSuppression") for node in whole.nodes)
    for selection in _selections(whole.nodes, asked.limit):
        if len(found := ours(selection)) == len(theirs) and _among(theirs, found):
            return replace(task, selection=selection, keeps_every_cell=keeps_every_cell)
    return replace(task, keeps_every_cell=keeps_every_cell)


def _scene(head: Head, inputs: Sequence[ir.Value]) -> dict[str, Array]:
    """Raw values for a few crowded objects of two classes, on which the ways of selecting differ."""
    random = np.random.default_rng(0)
    tensors = {name_of(value): random.normal(1, 0.2, dims(value)).astype(np.float32) for value in inputs}
    for level in head.levels:
        scores = tensors[level.scores.tensor][:, level.scores.start : level.scores.stop]
        scores[:] = -20
        crowd = scores[:, -2:, :4, : _OBJECTS_A_LEVEL // 4]
        crowd[:] = random.uniform(-3, 3, crowd.shape)
    return tensors


def _selections(nodes: Sequence[ir.Node], limit: int) -> Iterator[SelectionRule]:
    """The selections that these nodes may be making."""
    suppressions = [node for node in nodes if node.op_type == "NonMaxSuppression"]
    if not suppressions:
        yield from (SelectionRule(limit=limit, multi_label=multi_label) for multi_label in (True, False))
        return
    ious = [constant(optional_input(node, 3)) for node in suppressions]
    bounds = [constant(node.inputs[1]) for node in nodes if node.op_type == "Greater"]
    bounds += [constant(optional_input(node, 4)) for node in suppressions]
    counts = (constant(optional_input(node, 2)) for node in suppressions)
    limit = max(1, min([limit, *(int(count.item()) for count in counts if count is not None)]))
    for iou in {float(each.item()) for each in ious if each is not None}:
        for least in {float(each.item()) for each in bounds if each is not None and each.size == 1}:
            yield SelectionRule(confidence=least, iou=iou, limit=limit)


def _among(some: Detections, others: Detections) -> bool:
    def rows(found: Detections) -> Array:
        extras = found.masks.coefficients if found.masks else found.keypoints
        columns = [found.xyxy, found.confidence[:, None] * 100, found.class_id[:, None]]
        return np.hstack(columns if extras is None else [*columns, extras.reshape(len(found), -1)])

    matches: Array = np.isclose(rows(some)[:, None], rows(others), rtol=1e-4, atol=1e-2)
    return bool(np.all(np.any(np.all(matches, axis=2), axis=1)))
