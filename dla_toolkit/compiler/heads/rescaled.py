"""Follows a head's tensors back through the gains and offsets with which the last host part undoes their rescaling."""

import dataclasses

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from dla_toolkit.compiler.ir.query import activations, constant, dims, made_by, name_of, static_shape, values_by_name
from dla_toolkit.compiler.plan import HostGraph, Plan
from dla_toolkit.loadable.task import ChannelRun, Head


def with_final_head(plan: Plan) -> Plan:
    """The plan with its task's `dla_head` in the tensors that the last host part now takes, or with none."""
    task, tail = plan.interface.task, plan.parts[-1]
    if not (task and task.head) or (task.selects and not task.selection):
        return plan
    head = _followed(task.head, tail.model.graph) if isinstance(tail, HostGraph) else None
    return dataclasses.replace(plan, interface=replace(plan.interface, task=replace(task, dla_head=head)))


def _followed(head: Head, graph: ir.Graph) -> Head | None:
    values = values_by_name(graph)
    runs = {run: _at_input(run, values.get(run.tensor)) for level in head.levels for run in level.runs}
    if not all(runs.values()):
        return None
    fields = ("boxes", "objectness", "scores", "extras")
    levels = (replace(level, **{name: runs.get(getattr(level, name)) for name in fields}) for level in head.levels)
    return replace(head, levels=tuple(levels))


def _at_input(run: ChannelRun, value: ir.Value | None) -> ChannelRun | None:
    if value is None or value.is_graph_input():
        return None if value is None else run
    shape = dims(value)
    gains, offsets = np.ones((1, shape[1], 1, 1)), np.zeros((1, shape[1], 1, 1))
    while (node := made_by(value, "Mul", "Add")) and len(computed := activations(node)) == 1:
        numbers = np.asarray(constant(node.inputs[node.inputs[0] is computed[0]]))
        if np.broadcast_shapes(numbers.shape, gains.shape) != gains.shape:
            return None
        gains, offsets = (gains * numbers, offsets) if node.op_type == "Mul" else (gains, offsets + gains * numbers)
        value = computed[0]
    if not value.is_graph_input() or static_shape(value) != shape or gains.min() <= 0:
        return None
    own_gains, own_offsets = (tuple(each.ravel()[run.start : run.stop].tolist()) for each in (gains, offsets))
    return replace(run, tensor=name_of(value), gains=own_gains, offsets=own_offsets)
