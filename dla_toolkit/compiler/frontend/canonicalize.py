"""Canonicalization: one sweep in running order converts each node, infers its shapes, and folds it or spells it out.

Shapes feed constants and constants feed shapes, so separate passes would have to repeat until nothing changes.
"""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit._util.text import shape_text
from dla_toolkit.compiler.execute.session import node_session
from dla_toolkit.compiler.frontend.branches import BRANCHES, close_branch
from dla_toolkit.compiler.frontend.node_checks import infer_checked
from dla_toolkit.compiler.frontend.opsets import IR_VERSION, convert, set_attributes
from dla_toolkit.compiler.frontend.reading import MAX_WEIGHT_BYTES, root_cause
from dla_toolkit.compiler.ir.axes import permutation
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.ops import RANDOM, RESHAPES, WINDOWED
from dla_toolkit.compiler.ir.query import (
    OPSET,
    attribute,
    axis_of,
    bodies,
    constant,
    dims,
    is_constant,
    made_by,
    may_drop_last_window,
    name_of,
    operand,
    optional_input,
    static_shape,
    window,
)
from dla_toolkit.errors import InputError
from dla_toolkit.types import Array

log = logging.getLogger(__name__)

CUSTOM_DOMAIN = "unknown"
"""Given to an operator that poses as standard, as TensorRT's plugins do."""
# A session costs a millisecond, and shape arithmetic has hundreds of these.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, lambda node, data, *_: data.reshape(dims(node.outputs[0]))),
    "Add": lambda node, left, right: left + right,
    "Sub": lambda node, left, right: left - right,
    "Mul": lambda node, left, right: left * right,
    "Cast": lambda node, data: data.astype(node.outputs[0].dtype.numpy()),
    "Concat": lambda node, *pieces: np.concatenate(pieces, attribute(node, "axis")),
    "Constant": lambda node: ir.convenience.get_const_tensor(node.outputs[0]).numpy(),  # type: ignore[union-attr]
    "Gather": lambda node, data, indices: np.take(data, indices, attribute(node, "axis")),
    "Transpose": lambda node, data: np.ascontiguousarray(data.transpose(permutation(node))),
}


def canonicalize(model: ir.Model, cure: str) -> dict[str, str]:
    """Change the model in place, and return its aliases. `cure` ends the message about a node that fails."""
    sweep = _Sweep(model, cure)
    sweep.run(model.graph)
    _give_weights_a_node(sweep.editor, model.graph)
    RemoveUnusedNodesPass()(model)
    _name_skipped_outputs(sweep.editor, model.graph)
    return {gone: kept for gone, kept in sweep.editor.aliases.items() if kept not in model.graph.initializers}


class _Sweep:
    def __init__(self, model: ir.Model, cure: str) -> None:
        self._model, self._cure = model, cure
        self._opset = model.opset_imports[""]
        model.opset_imports[""], model.ir_version = OPSET, IR_VERSION
        self._folded_bytes = 0.0
        self.editor = Editor(model)

    def run(self, graph: ir.Graph) -> None:
        for node in graph:
            self.editor.graph, self.editor.place = graph, node
            if not node.domain and not onnx.defs.has(node.op_type, self._opset):
                node.domain = CUSTOM_DOMAIN
                self._model.opset_imports[CUSTOM_DOMAIN] = 1
            if node.domain:
                continue
            node.version = None
            try:
                self._visit(node)
            except MemoryError:
                raise
            except Exception as error:  # ONNX, ONNX Runtime and NumPy each have their own errors for a malformed node.
                if isinstance(error, InputError) and bodies(node):
                    raise
                found = [shape_text(shape) for shape in map(static_shape, node.inputs) if shape is not None]
                raise InputError(
                    f"Node {name_of(node)!r} ({node.op_type}) cannot run on inputs of {', '.join(found) or 'any shape'}"
                    f": {root_cause(error)}. {self._cure}"
                ) from error

    def _visit(self, node: ir.Node) -> None:
        graph = self.editor.graph
        if node.op_type == "If" and is_constant(node.inputs[0]):
            self._take_branch(node)
            return
        if node.op_type == "If":
            self._run_branches(node)
        else:
            for body in bodies(node):
                for value in body.inputs[2:] if node.op_type == "Loop" else ():
                    value.shape = None  # What a loop carries may change shape.
                self.run(body)
        self.editor.graph, self.editor.place = graph, node
        if (replacement := convert(self.editor, node, self._opset)) is not None:
            self._replace(node, [replacement])
            return
        self._spell_out_inputs(node)
        infer_checked(node)
        if _is_foldable(node):
            self._fold(node)
        elif (same := self._unchanged_input(node)) is not None:
            self._replace(node, [same])
        elif static_shape(optional_input(node, 0)) is not None and static_shape(node.outputs[0]) is not None:
            self._spell_out_geometry(node)

    def _run_branches(self, node: ir.Node) -> None:
        errors = {}
        for name in BRANCHES:
            try:
                self.run(node.attributes[name].as_graph())
            except InputError as error:
                errors[name] = error
        for name, reason in errors.items():
            if len(errors) == len(BRANCHES):
                raise reason
            log.warning("The model will fail if %r takes its %s. %s", name_of(node), name, reason)
            close_branch(self.editor, node, name)

    def _replace(self, node: ir.Node, values: list[ir.Value]) -> None:
        for old, new in zip(node.outputs, values, strict=False):
            if old.is_graph_output() and new.graph is not node.graph:
                new = self.editor.add("Identity", new)  # A subgraph cannot return an outer value.
            old.shape = None
            self.editor.replace(old, new)
        self.editor.remove(node)

    def _fold(self, node: ir.Node) -> None:
        made, given = (sum(map(_bytes, values)) for values in (node.outputs, filter(is_constant, node.inputs)))
        self._folded_bytes += max(0, made - given)
        if self._folded_bytes > MAX_WEIGHT_BYTES:
            raise ValueError(f"the model's computed constants pass the limit of {MAX_WEIGHT_BYTES:,} bytes")
        results = zip(node.outputs, _evaluate(node), strict=True)
        values = [self.editor.initializer(ir.tensor(result), f"{value.name}/folded") for value, result in results]
        self._replace(node, values)

    def _unchanged_input(self, node: ir.Node) -> ir.Value | None:
        if node.op_type == "Dropout":
            training = constant(optional_input(node, 2))
            has_mask = any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:])
            return None if has_mask or (training is not None and training.any()) else node.inputs[0]
        if node.op_type == "SequenceAt":
            return self._element(node)
        is_same_type = node.op_type == "Cast" and operand(node).dtype == node.outputs[0].dtype is not None
        return node.inputs[0] if node.op_type == "Identity" or is_same_type else None

    def _element(self, node: ir.Node) -> ir.Value | None:
        """The tensor that a SequenceAt takes, if known.

        PyTorch writes `chunk` and `split` as a sequence, from which it then takes each piece.
        """
        source, position = made_by(node.inputs[0], "SequenceConstruct", "SplitToSequence"), constant(node.inputs[1])
        if source is None or position is None:
            return None
        if source.op_type == "SequenceConstruct":
            return source.inputs[int(position.item())]
        shape, split = static_shape(source.inputs[0]), constant(optional_input(source, 1))
        if shape is None or split is None:
            return None
        axis = axis_of(source)
        starts = [0, *split.cumsum()[:-1].tolist()] if split.ndim else range(0, shape[axis], split.item())
        index = position.item() % len(starts)
        end = starts[index + 1] if index + 1 < len(starts) else shape[axis]
        return self.editor.add("Slice", source.inputs[0], [starts[index]], [end], [axis])

    def _take_branch(self, node: ir.Node) -> None:
        """Replace an If whose condition is constant by its branch, which the sweep comes to next."""
        condition = constant(node.inputs[0])
        branch = node.attributes["then_branch" if condition else "else_branch"].as_graph()
        nodes, results, weights = list(branch), list(branch.outputs), list(branch.initializers.values())
        for body in bodies(node):
            body.outputs.clear()
            for unused in () if body is branch else body.all_nodes():
                unused.resize_inputs(0)
        branch.initializers.clear()
        branch.remove(nodes)
        for value in (*weights, *(value for inner in nodes for value in inner.outputs if value.name)):
            self.editor.rename(value)
        for value in weights:
            self.editor.graph.register_initializer(value)
        for old, result in zip(node.outputs, results, strict=True):
            nodes.append(ir.node("Identity", [result], outputs=[ir.Value(name=self.editor.rename(old, "unused"))]))
            old.replace_all_uses_with(nodes[-1].outputs[0], replace_graph_outputs=True)
        self.editor.graph.insert_after(node, nodes)
        self.editor.remove(node)

    def _spell_out_inputs(self, node: ir.Node) -> None:
        shape = static_shape(optional_input(node, 0))
        if node.op_type == "Split" and optional_input(node, 1) is None and shape is not None:
            length, count = shape[axis_of(node)], len(node.outputs)
            size = ceil_div(length, count)
            self.editor.set_input(node, 1, [*[size] * (count - 1), length - size * (count - 1)])
        elif node.op_type == "CastLike" and (dtype := operand(node, 1).dtype) is not None:
            node.op_type = "Cast"
            node.resize_inputs(1)
            set_attributes(node, to=int(dtype))
        elif node.op_type == "Resize":
            for index, value in enumerate(node.inputs[1:], 1):
                if static_shape(value) == (0,):
                    self.editor.set_input(node, index, None)

    def _spell_out_geometry(self, node: ir.Node) -> None:
        if node.op_type == "Reshape":
            result, stated = dims(node.outputs[0]), constant(node.inputs[1])
            if 0 not in result and (stated is None or tuple(stated) != result):
                self.editor.set_input(node, 1, result)
        elif node.op_type in WINDOWED and not node.version and all(static_shape(value) for value in node.inputs[1:2]):
            geometry = window(node)
            set_attributes(node, kernel_shape=geometry.kernel)
            if attribute(node, "auto_pad") != "NOTSET" and node.op_type != "ConvTranspose":
                set_attributes(node, pads=geometry.pads)
                del node.attributes["auto_pad"]
        if may_drop_last_window(node) and attribute(node, "auto_pad") == "NOTSET":
            self._spell_out_last_window(node)

    def _spell_out_last_window(self, node: ir.Node) -> None:
        """Restate a pool whose last ceil_mode window is dropped, so that opset 17 too infers its true shape."""
        geometry, sides = window(node), np.array(dims(node.inputs[0])[2:])
        (before, after), steps = np.reshape(geometry.pads, (2, -1)), np.array(dims(node.outputs[0])[2:]) - 1
        unread = before + sides + after - geometry.spans - steps * geometry.strides
        if unread.max() <= 0:
            return
        if unread.min() >= 0:
            del node.attributes["ceil_mode"]
        elif not any(value.name for value in node.outputs[1:]):  # A crop would change a MaxPool's indices.
            # Another axis needs ceil_mode, so this one loses the padding and the values that no window reads.
            padding = np.clip(unread, 0, after)
            set_attributes(node, pads=[*before.tolist(), *(after - padding).tolist()])
            if (axes := np.flatnonzero(unread > padding)).size:
                ends = (sides - unread + padding)[axes]
                self.editor.set_input(node, 0, self.editor.add("Slice", node.inputs[0], 0 * axes, ends, axes + 2))


def _give_weights_a_node(editor: Editor, graph: ir.Graph) -> None:
    """Put an Identity before each output that is a weight, since parts are made of nodes."""
    editor.graph, editor.place = graph, None
    for index, value in enumerate(graph.outputs):
        if is_constant(value):
            graph.outputs[index] = editor.add("Identity", value)
            editor.move_name(value, graph.outputs[index])


def _name_skipped_outputs(editor: Editor, graph: ir.Graph) -> None:
    """Name each optional output that is left out before another, as of a GRU: tensors go by name."""
    for node in graph:
        last = max((index for index, value in enumerate(node.outputs) if value.name), default=0)
        node.resize_outputs(last + 1)
        for value in node.outputs:
            if not value.name:
                editor.rename(value, f"{name_of(node)}/unused")


def _bytes(value: ir.Value | None) -> float:
    shape = static_shape(value)
    if value is None or shape is None or value.dtype in (None, ir.DataType.STRING):
        return 0
    return math.prod(shape) * (value.dtype or ir.DataType.FLOAT).itemsize


def _is_foldable(node: ir.Node) -> bool:
    """Whether its result does not depend on the model's inputs."""
    if node.op_type in ("Shape", "Size"):
        return static_shape(node.inputs[0]) is not None
    return (
        all(value is None or is_constant(value) for value in node.inputs)
        and all(isinstance(value.type, ir.TensorType) for value in node.outputs)
        and node.op_type not in RANDOM
        and not bodies(node)
    )


def _evaluate(node: ir.Node) -> list[Array]:
    if node.op_type == "Shape":
        return [np.array(dims(node.inputs[0])[attribute(node, "start") : attribute(node, "end")], np.int64)]
    if node.op_type == "Size":
        return [np.array(math.prod(dims(node.inputs[0])), np.int64)]
    if node.op_type in _IN_NUMPY and static_shape(node.outputs[0]) is not None:
        with np.errstate(all="ignore"):
            return [np.asarray(_IN_NUMPY[node.op_type](node, *map(constant, node.inputs)))]
    return list(node_session(node)([]))
