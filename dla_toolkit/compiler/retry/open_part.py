"""A finished DLA part, opened so that it can be changed or cut, and closed again with the same INT8 scales."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.ops import CONVOLUTIONS
from dla_toolkit.compiler.ir.query import name_of
from dla_toolkit.compiler.numerics.int8_model import neighbours, stored_as_int8, tensors, with_unstored_scales
from dla_toolkit.compiler.numerics.qdq_insert import Weights, insert_qdq, nearest_weights, output_axis
from dla_toolkit.compiler.numerics.qdq_strip import strip_qdq
from dla_toolkit.compiler.partition.subgraphs import cut
from dla_toolkit.compiler.plan import DlaGraph, plain_binding
from dla_toolkit.compiler.precision_policy import PrecisionPolicy
from dla_toolkit.loadable.layout import BLOCKED_FORMAT, Precision
from dla_toolkit.loadable.manifest import Binding


@dataclasses.dataclass
class OpenPart:
    """A float copy of a part. What its Q/DQ nodes said is in `scales`, by tensor, and in `weights`, by layer."""

    part: DlaGraph
    precision: Precision
    fp16_layers: set[str]
    scales: dict[str, float]
    weights: dict[str, Weights]

    @classmethod
    def of(cls, part: DlaGraph) -> "OpenPart":
        model, weights = part.model.clone(), {}
        for node in model.graph:
            if node.op_type in CONVOLUTIONS and (source := query.made_by(node.inputs[1], "DequantizeLinear")):
                weights[name_of(node)] = Weights(*(np.asarray(query.constant(v)) for v in source.inputs[:2]))
        precision: Precision = "int8" if part.is_quantized else "fp16"
        scales = strip_qdq(model)
        return cls(dataclasses.replace(part, model=model), precision, set(part.fp16_layers), scales, weights)

    @property
    def graph(self) -> ir.Graph:
        return self.part.model.graph

    @property
    def policy(self) -> PrecisionPolicy:
        """The layers' precisions. It follows later changes of `fp16_layers`."""
        return PrecisionPolicy(self.precision, fp16_layers=self.fp16_layers)

    def closed(self) -> DlaGraph:
        """The finished part. A new tensor gets its source's scale, and a new convolution its nearest INT8 weights."""
        pinned = tuple(name for name in map(name_of, self.graph) if name in self.fp16_layers)
        part = dataclasses.replace(self.part, model=self.part.model.clone(), fp16_layers=pinned)
        if self.precision == "fp16":
            return part
        scales, weights = dict(self.scales), dict(self.weights)
        for value in stored_as_int8(part, fuse_conv_add=True):
            if name_of(value) not in scales and (producer := value.producer()):
                known = [scales[name] for name in map(name_of, query.activations(producer)) if name in scales]
                scales.update({name_of(value): known[0]} if known else {})
        for node in self.graph:
            if node.op_type in CONVOLUTIONS and self.policy.is_int8(node) and name_of(node) not in weights:
                weights[name_of(node)] = nearest_weights(np.asarray(query.constant(node.inputs[1])), output_axis(node))
        insert_qdq(part.model, scales, weights)
        return part

    def piece(self, nodes: Sequence[ir.Node]) -> "OpenPart | None":
        """These layers as a part of their own, or None if a loadable could not have their inputs and outputs."""
        model = cut(self.part.model, nodes)
        edges = (*model.graph.inputs, *model.graph.outputs)
        if not all(len(query.static_shape(v) or ()) == 4 and v.dtype == ir.DataType.FLOAT for v in edges):
            return None
        own = {binding.name: binding for binding in self.part.inputs + self.part.outputs}
        everywhere = with_unstored_scales(self.part.model, self.scales, self.policy)

        def bind(value: ir.Value) -> Binding:
            name, shape = name_of(value), query.dims(value)
            plain = plain_binding(name, shape)
            if name in everywhere and any(self.policy.of(layer) == "int8" for layer in neighbours(value)):
                plain = replace(plain, precision="int8", format=BLOCKED_FORMAT["int8"], scale=everywhere[name])
            return own.get(name, plain)

        part = DlaGraph(model, tuple(map(bind, model.graph.inputs)), tuple(map(bind, model.graph.outputs)))
        scales = {name: self.scales[name] for name in map(name_of, tensors(model.graph)) if name in self.scales}
        scales.update((binding.name, binding.scale) for binding in part.inputs + part.outputs if binding.scale)
        return OpenPart(part, self.precision, set(self.fp16_layers), scales, self.weights)
