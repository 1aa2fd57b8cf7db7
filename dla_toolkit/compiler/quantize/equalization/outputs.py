"""Output rescaling: gives each channel of a loadable's output its own gain and offset, which the host undoes.

One range for a whole head is set by the logits of classes that are hopeless, and leaves the boxes a few coarse steps.
Only outputs that a host part alone reads are rescaled, so whoever reads the model's own outputs sees no change.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from dla_toolkit.compiler.execute.session import node_session
from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.ops import SHUFFLES, SLICE_OR_CONCAT
from dla_toolkit.compiler.plan import DlaGraph, HostGraph, Plan
from dla_toolkit.compiler.quantize.equalization.factors import RESCALED, absorbs_factors, bias_of
from dla_toolkit.loadable.manifest import Binding, OutputRescaling
from dla_toolkit.types import Array


def host_only_outputs(plan: Plan) -> dict[str, Array]:
    """The outputs that can be rescaled, and for each of their channels whether Sigmoids alone read it."""
    found = {}
    for part in plan.dla_graphs:
        for binding, value in zip(part.outputs, part.model.graph.outputs, strict=True):
            maker, source = query.made_by(value, "Conv"), _host_input(plan, binding.name)
            is_plain = (
                binding.dtype == "float32"
                and _along_channels(binding, np.arange(binding.nchw[1])).size <= binding.nchw[1]
            )
            if maker and absorbs_factors(maker) and not value.uses() and source and is_plain:
                found[binding.name] = _read_by_sigmoids(source, binding)
    return found


def _host_input(plan: Plan, name: str) -> ir.Value | None:
    """The tensor as its one reader has it, if that is a host part."""
    readers = [(part, value) for part in plan.parts for value in part.model.graph.inputs if value.name == name]
    if len(readers) != 1 or name in (tensor.name for tensor in plan.interface.outputs):
        return None
    ((part, value),) = readers
    return value if isinstance(part, HostGraph) and not value.is_graph_output() else None


def _read_by_sigmoids(source: ir.Value, binding: Binding) -> Array:
    """Which channels Sigmoids alone read, found by following their numbers through layers that only move values."""
    channels = binding.nchw[1]
    numbers = np.broadcast_to(np.arange(1, channels + 1, dtype=np.float32).reshape(-1, 1, 1), binding.nchw)
    labels, is_other = {source: np.ascontiguousarray(binding.from_nchw(numbers))}, np.zeros(channels + 1, bool)
    assert source.graph is not None
    for node in source.graph:
        read = [value for value in query.reads(node) if value in labels]
        if read and _only_moves(node):
            data = dict.fromkeys(query.activations(node))
            arrays = [labels[value] if value in labels else np.zeros(query.dims(value), np.float32) for value in data]
            labels.update(zip(node.outputs, node_session(node)(arrays), strict=True))
        elif node.op_type != "Sigmoid":
            for value in read:
                is_other[labels[value].astype(int)] = True
    for value in (value for value in labels if value.is_graph_output()):
        is_other[labels[value].astype(int)] = True
    return ~is_other[1:]


def _only_moves(node: ir.Node) -> bool:
    data = query.activations(node)
    is_fixed = all(value.dtype == ir.DataType.FLOAT and query.static_shape(value) for value in data)
    joins_constants = node.op_type == "Concat" and len(data) < len(node.inputs)
    return node.op_type in (*SHUFFLES, *SLICE_OR_CONCAT) and is_fixed and not joins_constants


def _along_channels(binding: Binding, numbers: Array) -> Array:
    """A number for each channel, in the least shape that broadcasts to the binding's array."""
    array = binding.from_nchw(np.broadcast_to(np.reshape(numbers, (-1, 1, 1)), binding.nchw))
    for axis in range(array.ndim):
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return np.asarray(array, np.float32)


def with_rescaled_outputs(plan: Plan, rescalings: Sequence[Mapping[str, OutputRescaling]]) -> Plan:
    """An equivalent float plan, given the rescalings of each DLA part. Those outputs' names now end in RESCALED."""
    return dataclasses.replace(plan, parts=list(_rescaled_parts(plan, iter(rescalings))))


def _rescaled_parts(plan: Plan, rescalings: Iterator[Mapping[str, OutputRescaling]]) -> Iterator[DlaGraph | HostGraph]:
    pending: dict[str, tuple[Binding, OutputRescaling]] = {}
    for part in plan.parts:
        if isinstance(part, DlaGraph):
            own = next(rescalings)
            pending.update(
                {binding.name: (binding, own[binding.name]) for binding in part.outputs if binding.name in own}
            )
            yield _rescaled(part, own) if own else part
        elif any(value.name in pending for value in part.model.graph.inputs):
            yield _undoing(part, pending)
        else:
            yield part


def _rescaled(part: DlaGraph, rescalings: Mapping[str, OutputRescaling]) -> DlaGraph:
    model = part.model.clone()
    editor = Editor(model)
    for value in model.graph.outputs:
        if (found := rescalings.get(query.name_of(value))) and (maker := value.producer()):
            gains = np.array(found.gains, np.float32)
            editor.set_input(maker, 1, np.asarray(query.constant(maker.inputs[1])) / gains.reshape(-1, 1, 1, 1))
            editor.set_input(maker, 2, (bias_of(maker) - np.array(found.offsets)) / gains)
            editor.set_name(value, query.name_of(value) + RESCALED)
    outputs = tuple(replace(b, name=b.name + RESCALED) if b.name in rescalings else b for b in part.outputs)
    return dataclasses.replace(part, model=model, outputs=outputs)


def _undoing(part: HostGraph, rescalings: Mapping[str, tuple[Binding, OutputRescaling]]) -> HostGraph:
    model = part.model.clone()
    editor = Editor(model)
    for index, value in enumerate(model.graph.inputs):
        if (name := query.name_of(value)) in rescalings:
            binding, found = rescalings[name]
            editor.place = model.graph[0]
            model.graph.inputs[index] = result = ir.val(name + RESCALED, ir.DataType.FLOAT, binding.shape)
            if set(found.gains) != {1} or not any(found.offsets):
                result = editor.add("Mul", result, _along_channels(binding, np.array(found.gains)))
            if any(found.offsets):
                result = editor.add("Add", result, _along_channels(binding, np.array(found.offsets)))
            value.replace_all_uses_with(result)
            editor.move_name(value, result)
    return HostGraph(model)
