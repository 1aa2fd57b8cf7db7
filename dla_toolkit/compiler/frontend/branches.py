"""An If on a run-time value, of which one branch does not suit the model's fixed shapes.

Such a model is valid for as long as that branch is not taken, as a speech model is that has a branch for each sample
rate. The branch becomes one that fails when it runs, and our own test inputs are given values that avoid it.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.execute.session import node_session
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.query import activations, bodies, constant, dims, name_of, operand, static_shape
from dla_toolkit.types import Array

BRANCHES = ("else_branch", "then_branch")
"""By the condition's value."""
_NEEDED_CONDITION = "dla_toolkit.needed_condition"
_MOST_TRIALS = 256


def close_branch(editor: Editor, node: ir.Node, name: str) -> None:
    """Replace that branch by one that gives the other's types, and fails under a name that says why."""
    unsuited, other = (node.attributes[key].as_graph() for key in sorted(BRANCHES, key=name.__ne__))
    unsuited.outputs.clear()
    for inner in unsuited.all_nodes():
        inner.resize_inputs(0)
    editor.graph, editor.place = ir.Graph([], [], nodes=[], name=name), None
    # An index out of range, which hangs on the condition so that ONNX Runtime does not fold it when it loads.
    index = editor.add("Add", editor.add("Cast", operand(node), to=ir.DataType.INT64), np.array(1, np.int64))
    failing = editor.add("Gather", np.zeros(1, np.float32), editor.add("Reshape", index, np.zeros(0, np.int64)))
    editor.rename(editor.added[-1], f"{name_of(node)}/{name} does not suit the shapes that the model was built for")
    for value in other.outputs:
        shape = np.array([side if isinstance(side, int) else 1 for side in value.shape or ()], np.int64)
        editor.graph.outputs.append(editor.add("Expand", editor.add("Cast", failing, to=int(value.dtype or 1)), shape))
    node.attributes[name] = ir.AttrGraph(name, editor.graph)
    node.meta[_NEEDED_CONDITION] = not BRANCHES.index(name)


def runnable_values(graph: ir.Graph) -> dict[str, float]:
    """A number for each input that decides such an If, with which the model runs. Empty if we find none."""
    needed = {operand(node): node.meta[_NEEDED_CONDITION] for node in graph if _NEEDED_CONDITION in node.meta}
    wanted, nodes = set(needed), list[ir.Node]()
    for node in reversed(graph) if needed else ():
        if wanted.intersection(node.outputs):
            nodes.insert(0, node)
            wanted.update(activations(node))
    inputs = [value for value in graph.inputs if value in wanted]
    if not inputs or any(bodies(node) or node.domain for node in nodes) or None in map(static_shape, wanted):
        return {}
    steps = [(node, node_session(node)) for node in nodes]
    for numbers in itertools.islice(itertools.product(_candidates(nodes), repeat=len(inputs)), _MOST_TRIALS):
        known: dict[ir.Value, Array] = {
            value: np.full(dims(value), number).astype((value.dtype or ir.DataType.FLOAT).numpy())
            for value, number in zip(inputs, numbers, strict=True)
        }
        for node, run in steps:
            known.update(zip(node.outputs, run([known[v] for v in dict.fromkeys(activations(node))]), strict=True))
        if all(bool(known[condition]) == value for condition, value in needed.items()):
            return dict(zip(map(name_of, inputs), numbers, strict=True))
    return {}


def _candidates(nodes: list[ir.Node]) -> Iterator[float]:
    """The constants that the inputs may be compared with, and their neighbours."""
    arrays = (constant(value) for node in nodes for value in node.inputs)
    numbers = [float(array.item()) for array in arrays if array is not None and array.size == 1]
    yield from dict.fromkeys(number + step for step in (0, 1, -1) for number in (*numbers, 0.0))
