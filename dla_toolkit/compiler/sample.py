"""The built-in sample: output = inputA + inputB, each 1x32x32x32."""

import dataclasses

import onnx_ir as ir
from msgspec.structs import replace

from dla_toolkit.compiler.numerics.qdq_insert import insert_qdq
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.rules import Target
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import Binding, Interface, Tensor

SHAPE = (1, 32, 32, 32)
INPUTS = ("inputA", "inputB")
OUTPUT = "output"
SCALE = 1.0  # Whole numbers then add exactly.


def sample_plan(options: ModelOptions) -> Plan:
    if options.shape or options.outputs or options.preprocessing() or options.image_input:
        raise InputError("The built-in sample takes no shapes, outputs or preprocessing. Give an ONNX model.")
    *inputs, output = (ir.val(name, ir.DataType.FLOAT, SHAPE) for name in (*INPUTS, OUTPUT))
    layer = ir.node("Add", inputs, outputs=[output], name="sum")
    graph = ir.Graph(inputs, [output], nodes=[layer], opset_imports={"": 17}, name="elementwise_sum")
    tensors = [Tensor(name=name, shape=SHAPE, dtype="float16") for name in (*INPUTS, OUTPUT)]
    bindings = [Binding(name=tensor.name, shape=SHAPE, dtype=tensor.dtype, nchw=SHAPE) for tensor in tensors]
    return Plan(
        Interface(inputs=tuple(tensors[:-1]), outputs=(tensors[-1],)),
        [DlaGraph(ir.Model(graph, ir_version=8), tuple(bindings[:-1]), (bindings[-1],))],
        Target.of(options).jetpack,
    )


def with_own_scales(plan: Plan) -> Plan:
    (graph,) = plan.dla_graphs
    model = graph.model.clone()
    bindings = [replace(b, scale=SCALE) if b.precision == "int8" else b for b in graph.inputs + graph.outputs]
    fp16_layers = () if bindings[-1].scale else ("sum",)
    insert_qdq(model, {binding.name: SCALE for binding in bindings if binding.scale or not fp16_layers})
    part = DlaGraph(model, tuple(bindings[:-1]), (bindings[-1],), fp16_layers)
    return dataclasses.replace(plan, parts=[part])
