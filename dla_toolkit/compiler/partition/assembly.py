"""Turns a partitioned graph into a plan, and fits each host part's inputs and outputs to its neighbours'."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from dla_toolkit.compiler.frontend import Loaded
from dla_toolkit.compiler.frontend.opsets import raise_opset
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.query import large_weights, name_of
from dla_toolkit.compiler.partition.partitioner import CandidateSubgraph, Partitioning
from dla_toolkit.compiler.partition.subgraphs import cut
from dla_toolkit.compiler.plan import DlaGraph, HostGraph, Plan, plain_binding
from dla_toolkit.compiler.rewrites.host import rewrite_for_host
from dla_toolkit.compiler.rules import Target
from dla_toolkit.loadable.manifest import NCHW_AXES, Binding

_Conversion = Callable[[Editor, ir.Value], ir.Value]


def assemble_plan(loaded: Loaded, partitioning: Partitioning, target: Target) -> Plan:
    """Cut out the host parts, rewrite them for the CPU, and join them to the DLA parts."""
    plan = Plan(loaded.interface, [], target.jetpack, dict(loaded.aliases))
    for source in partitioning.parts:
        if isinstance(source, CandidateSubgraph):
            plan.parts.append(source.as_graph())
            if source.rewritten:
                _follow(plan, source.rewritten.aliases, source.rewritten.reordered)
                plan.sources.update(source.rewritten.sources)
            _follow(plan, source.boundary.aliases, source.boundary.reordered)
        else:
            plan.parts.append(HostGraph(cut(loaded.model, source)))
    hosts = [part for part in plan.parts if isinstance(part, HostGraph)]
    _match_boundaries(plan, hosts)
    for host in hosts:
        rewrite_for_host(host.model)
    for part in plan.parts:
        raise_opset(part.model)
    return plan


def make_weights_contiguous(plan: Plan) -> None:
    """Put large weights in C order. The rewrites leave transposed views, which every session would have to copy."""
    for part in plan.parts:
        for value, numbers in large_weights(part.model.graph).items():
            value.const_value = ir.Tensor(numbers, name=value.name)


def _follow(plan: Plan, aliases: Mapping[str, str], reordered: Mapping[str, str]) -> None:
    """Add a step's renamings, so that every name still leads straight to a tensor that exists."""
    moved = {**reordered, **aliases}
    for gone, kept in list(plan.aliases.items()):
        if kept in reordered:
            plan.reordered[gone] = plan.aliases.pop(gone)
    plan.aliases = {**{gone: moved.get(kept, kept) for gone, kept in plan.aliases.items()}, **aliases}
    plan.reordered = {**{gone: moved.get(kept, kept) for gone, kept in plan.reordered.items()}, **reordered}


def _match_boundaries(plan: Plan, hosts: list[HostGraph]) -> None:
    """Let the host do the reshaping where it meets a loadable, so that both ONNX files have the same tensor."""
    outer = {tensor.name for tensor in plan.interface.inputs + plan.interface.outputs}
    uses = collections.Counter(b.name for graph in plan.dla_graphs for b in graph.inputs + graph.outputs)

    def match(editor: Editor, binding: Binding, value: ir.Value) -> Binding:
        name, is_same = binding.name, binding.is_nchw
        if is_same or name in outer or uses[name] > 1:
            return binding
        editor.rename(value, f"{name}/nchw")
        readers = [host.model for host in hosts if name in map(name_of, host.model.graph.inputs)]
        if value.is_graph_output():
            for model in readers:
                tensor = ir.val(value.name, ir.DataType.FLOAT, binding.nchw)
                _convert_input(model, name, tensor, functools.partial(_from_nchw, binding))
        else:
            maker = next(host.model for host in hosts if name in map(name_of, host.model.graph.outputs))
            _convert_output(maker, name, name_of(value), functools.partial(_to_nchw, binding), keep=bool(readers))
        renamed = {name: name_of(value)}
        _follow(plan, *((renamed, {}) if binding.axes == NCHW_AXES else ({}, renamed)))
        return plain_binding(name_of(value), binding.nchw)

    for graph in plan.dla_graphs:
        match_here = functools.partial(match, Editor(graph.model))
        graph.inputs = tuple(map(match_here, graph.inputs, graph.model.graph.inputs))
        graph.outputs = tuple(map(match_here, graph.outputs, graph.model.graph.outputs))


def restore_float16_io(plan: Plan) -> None:
    """Give a half-precision model its float16 inputs and outputs back. Their rounding is not to be compared."""
    halves = {tensor.name for tensor in plan.interface.inputs + plan.interface.outputs if tensor.dtype == "float16"}

    def narrowed(bindings: Iterable[Binding]) -> tuple[Binding, ...]:
        return tuple(replace(b, dtype="float16") if b.name in halves else b for b in bindings)

    for index, part in enumerate(plan.parts):
        if isinstance(part, DlaGraph):
            plan.parts[index] = dataclasses.replace(part, inputs=narrowed(part.inputs), outputs=narrowed(part.outputs))
            continue
        for value in [value for value in part.model.graph.inputs if value.name in halves]:
            half = ir.val(value.name, ir.DataType.FLOAT16, value.shape)
            _convert_input(part.model, str(value.name), half, _cast_to(ir.DataType.FLOAT))
        for name in [name for name in map(name_of, part.model.graph.outputs) if name in halves]:
            _convert_output(part.model, name, name, _cast_to(ir.DataType.FLOAT16))


def _convert_input(model: ir.Model, name: str, new: ir.Value, conversion: _Conversion) -> None:
    """Let the model take `new`, and compute from it the input that it took as `name`."""
    editor, inputs = Editor(model), model.graph.inputs
    editor.place = model.graph[0]
    old = next(value for value in inputs if value.name == name)
    inputs[inputs.index(old)] = new
    converted = conversion(editor, new)
    old.replace_all_uses_with(converted)
    if new.name != name:
        editor.move_name(old, converted)


def _convert_output(model: ir.Model, name: str, new_name: str, conversion: _Conversion, *, keep: bool = False) -> None:
    """Let the model return, as `new_name`, a conversion of its output `name`: instead of it, or with `keep` as well."""
    editor, outputs = Editor(model), model.graph.outputs
    old = next(value for value in outputs if value.name == name)
    new = conversion(editor, old)
    if new_name == name:
        editor.rename(old)
    editor.set_name(new, new_name)
    if keep:
        outputs.append(new)
    else:
        outputs[outputs.index(old)] = new


def _from_nchw(binding: Binding, editor: Editor, value: ir.Value) -> ir.Value:
    ordered = value if binding.axes == NCHW_AXES else editor.add("Transpose", value, perm=binding.axes)
    return editor.add("Reshape", ordered, binding.shape)


def _to_nchw(binding: Binding, editor: Editor, value: ir.Value) -> ir.Value:
    shaped = editor.add("Reshape", value, [binding.nchw[axis] for axis in binding.axes])
    moves = np.argsort(binding.axes).tolist()
    return shaped if binding.axes == NCHW_AXES else editor.add("Transpose", shaped, perm=moves)


def _cast_to(dtype: ir.DataType) -> _Conversion:
    return lambda editor, value: editor.add("Cast", value, to=int(dtype))
