"""Fake quantization to FP16. ONNX Runtime computes an FP16 graph in float32, so it is told where to round."""

import dataclasses

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.ops import EXACT, QDQ
from dla_toolkit.compiler.numerics.int8_model import int8_policy
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.precision_policy import PrecisionPolicy


def simulated(plan: Plan) -> Plan:
    """The plan with every rounding that the virtual DLA applies."""
    parts = [dataclasses.replace(p, model=simulate_fp16(p)) if isinstance(p, DlaGraph) else p for p in plan.parts]
    return dataclasses.replace(plan, parts=parts)


def simulate_fp16(graph: DlaGraph) -> ir.Model:
    """A float32 copy of the part that rounds to FP16 the weights, inputs and outputs of each layer that runs in FP16.

    Q/DQ nodes already round where the DLA stores INT8. Inputs and outputs keep their names.
    """
    query.free_dead_copies(graph.model.graph)
    model = graph.model.clone()
    editor = Editor(model)
    policy = int8_policy(graph) if any(node.op_type in QDQ for node in model.graph) else PrecisionPolicy("fp16")
    layers = [node for node in model.graph if node.op_type not in QDQ and not policy.is_int8(node)]
    io = zip([*model.graph.inputs, *model.graph.outputs], graph.inputs + graph.outputs, strict=True)
    stored = {value for value, binding in io if binding.precision == "fp16"}
    for node in layers:
        stored.update(query.activations(node), node.outputs)
        _round_weights(editor, node)
    rounded: set[ir.Value] = set()
    for value in [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]:
        # A Relu commutes with rounding, and ONNX Runtime is quicker with it next to its convolution.
        relu = query.sole_consumer(value, "Relu")
        if value in stored and value.dtype in (ir.DataType.FLOAT, None) and not (relu and relu.outputs[0] in stored):
            rounded.add(value if _is_rounded_already(value, rounded) else _round(editor, value))
    return model


def _is_rounded_already(value: ir.Value, rounded: set[ir.Value]) -> bool:
    producer = query.made_by(value, *EXACT)
    return producer is not None and rounded.issuperset(query.activations(producer))


def _round(editor: Editor, value: ir.Value) -> ir.Value:
    def casts(value: ir.Value) -> ir.Value:
        return editor.add("Cast", editor.add("Cast", value, to=ir.DataType.FLOAT16), to=ir.DataType.FLOAT)

    return editor.insert_after(value, casts)


def _round_weights(editor: Editor, node: ir.Node) -> None:
    """Stores the node's weights as FP16, which halves the file. ONNX Runtime widens them once, as it loads."""
    editor.place = node
    weights = {index: query.constant(value) for index, value in enumerate(node.inputs)}
    if node.op_type == "BatchNormalization":
        weights = dict(enumerate(query.folded_batch_norm(node), start=1))
        node.attributes["epsilon"] = ir.AttrFloat32("epsilon", 0.0)
    for index, array in weights.items():
        if array is not None and array.dtype.kind == "f" and node.op_type != "Resize":
            with np.errstate(over="ignore"):
                halves = editor.constant(array.astype(np.float16), f"{node.name}/fp16")
            editor.set_input(node, index, editor.add("Cast", halves, to=ir.DataType.FLOAT))
