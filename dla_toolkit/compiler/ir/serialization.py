"""Turns a model into the bytes of an ONNX file, copying its weights once. Through protobuf they are copied three times.

A protobuf message is its fields one after another, in any order, so the weights can follow the rest of the graph.
"""

import copy
from collections.abc import Container

import numpy as np
import onnx
import onnx_ir as ir

from dla_toolkit.compiler.ir.query import free_dead_copies, large_weights

_Pieces = list[bytes | memoryview]
_LENGTH_DELIMITED = 2


def serialize(model: ir.Model) -> bytes:
    free_dead_copies(model.graph)
    weights, tensors = large_weights(model.graph), _Pieces()
    for value, numbers in weights.items():
        header = onnx.TensorProto(name=value.name, dims=numbers.shape, data_type=value.dtype).SerializeToString()
        data = _field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [numbers.reshape(-1).view(np.uint8).data])
        tensors += _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, [header, *data])
    proto = proto_without(model, weights)
    graph = _field(onnx.ModelProto.GRAPH_FIELD_NUMBER, [proto.graph.SerializeToString(), *tensors])
    proto.ClearField("graph")
    return b"".join([proto.SerializeToString(), *graph])


def proto_without(model: ir.Model, left_out: Container[ir.Value]) -> onnx.ModelProto:
    """The model as a protobuf that lacks these initializers. It is read through a view, which spares a clone."""
    graph, shell = model.graph, copy.copy(model)
    shell.graph = ir.GraphView(  # type: ignore[assignment]
        graph.inputs,
        graph.outputs,
        nodes=graph,
        initializers=[value for value in graph.initializers.values() if value not in left_out],
        opset_imports=graph.opset_imports,
        name=graph.name,
    )
    return ir.to_proto(shell)


def _field(number: int, content: _Pieces) -> _Pieces:
    return [_varint(number << 3 | _LENGTH_DELIMITED), _varint(sum(map(len, content))), *content]


def _varint(number: int) -> bytes:
    rest, low = divmod(number, 0x80)
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])
