"""ONNX Runtime sessions for a model in memory, and for a single node."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.serialization import proto_without
from dla_toolkit.errors import InputError
from dla_toolkit.onnx_session import open_session
from dla_toolkit.types import Array

LoadedStep = Callable[[Sequence[Array]], Sequence[Array]]
"""A node or a part that is ready to run: a function from input arrays to output arrays."""

_IR_VERSION = 10
_FED_VALUES = 1 << 22  # Smaller weights stay in a node's model, where ONNX Runtime lays them out for speed.


class OrtSession:
    """An ONNX Runtime session that gives the model's outputs by name, and those of `extra_outputs` that it computes.

    Q/DQ nodes round as they say. Large weights are fed as inputs: stored in the model, they would be held five times
    over while it opens.
    """

    def __init__(self, model: ir.Model, extra_outputs: Iterable[str] = ()) -> None:
        graph, wanted = model.graph, set(extra_outputs)
        query.free_dead_copies(graph)
        weights = query.large_weights(graph)
        extra = [v for node in graph for v in node.outputs if v.name in wanted and not v.is_graph_output()]
        self._names = [query.name_of(value) for value in (*graph.outputs, *extra)]
        self._types = {query.name_of(value): (value.dtype or ir.DataType.FLOAT).numpy() for value in graph.inputs}
        self._weights = {query.name_of(value): numbers for value, numbers in weights.items()}
        proto = proto_without(model, weights)
        fed = (ir.val(value.name, value.dtype, numbers.shape) for value, numbers in weights.items())
        proto.graph.input.extend(map(ir.serde.serialize_value, fed))
        proto.graph.output.extend(map(ir.serde.serialize_value, extra))
        self._session = open_session(proto.SerializeToString(), exact_qdq=True, frugal=True)

    def __call__(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs by name. Feeds that the model does not take are ignored."""
        inputs = {name: np.asarray(feeds[name], dtype, order="C") for name, dtype in self._types.items()}
        try:
            return dict(zip(self._names, self._session.run(None, inputs | self._weights), strict=True))
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise InputError(f"ONNX Runtime cannot run the model: {error}") from error


def node_session(node: ir.Node, constants: Mapping[int, Array] | None = None) -> LoadedStep:
    """One node as a function of its distinct activations. `constants` replaces or adds inputs, by position."""
    numbers = {index: query.constant(value) for index, value in enumerate(node.inputs) if query.is_constant(value)}
    numbers.update(constants or {})
    proto = ir.serde.serialize_node(node)
    proto.input.extend([""] * (max(numbers, default=-1) + 1 - len(proto.input)))
    data = {query.name_of(value): ir.serde.serialize_value(value) for value in query.activations(node)}
    inputs, initializers, fed = list(data.values()), [], {}
    for index, array in numbers.items():
        proto.input[index] = name = f"{proto.output[0]}/constant{index}"
        array = np.asarray(array, order="C")
        if array.dtype == np.float32 and array.size >= _FED_VALUES:
            fed[name] = array
            inputs.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape))
        else:
            initializers.append(onnx.numpy_helper.from_array(array, name))
    outputs = [ir.serde.serialize_value(value) for value in node.outputs]
    graph = onnx.helper.make_graph([proto], "node", inputs, outputs, initializers)
    opsets = [onnx.helper.make_opsetid("", node.version or query.OPSET)]
    model = onnx.helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=opsets)
    session = open_session(model.SerializeToString(), threads=1)
    return lambda arrays: session.run(None, dict(zip(data, arrays, strict=True)) | fed)
