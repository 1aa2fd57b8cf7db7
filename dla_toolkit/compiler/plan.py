"""A model on its way to a loadable: ONNX parts in running order, joined by tensor name."""

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from dla_toolkit._util.hashing import sha256
from dla_toolkit.compiler.ir.ops import QDQ
from dla_toolkit.loadable.manifest import Binding, DlaPart, HostPart, Interface
from dla_toolkit.types import Shape


@dataclass
class DlaGraph:
    """A future loadable. Its inputs and outputs are float32 NCHW, named and ordered as its bindings are.

    In INT8 it has a QuantizeLinear and DequantizeLinear pair on every tensor that the DLA stores as INT8, inputs and
    outputs included, and INT8 weights behind a DequantizeLinear. `fp16_layers` names the nodes that then stay in FP16.
    """

    model: ir.Model
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    fp16_layers: tuple[str, ...] = ()

    @property
    def is_quantized(self) -> bool:
        return any(node.op_type in QDQ for node in self.model.graph)


@dataclass
class HostGraph:
    """A part that runs in ONNX Runtime, on the plan's arrays as they are."""

    model: ir.Model


@dataclass
class Plan:
    """A whole model as parts in running order.

    A tensor that has a name of the original model holds that tensor's values, if not its shape.
    """

    interface: Interface
    parts: list[DlaGraph | HostGraph]
    jetpack: str
    aliases: dict[str, str] = field(default_factory=dict)
    """For an original tensor that a rewrite removed, the tensor that holds the same values."""
    reordered: dict[str, str] = field(default_factory=dict)
    """Likewise, where the values are in another order: good for ranges only."""
    sources: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For a tensor that a speed rewrite made, the earlier ones whose values it holds, or some: for ranges too."""

    @property
    def dla_graphs(self) -> list[DlaGraph]:
        return [part for part in self.parts if isinstance(part, DlaGraph)]

    @property
    def nodes(self) -> list[ir.Node]:
        """The nodes of all parts, in running order."""
        return [node for part in self.parts for node in part.model.graph]

    @property
    def dla_nodes(self) -> list[ir.Node]:
        return [node for part in self.dla_graphs for node in part.model.graph]


def plain_binding(name: str, nchw: Shape, **fields: Any) -> Binding:
    """The binding of a float32 array that has the DLA tensor's own shape."""
    n, c, h, w = nchw
    return Binding(name=name, shape=nchw, dtype="float32", nchw=(n, c, h, w), **fields)


def describe(part: DlaGraph | HostGraph, file: str, content: bytes) -> DlaPart | HostPart:
    """The part's entry in a manifest or plan.json, where it is stored as `file`."""
    digest = sha256(content)
    if isinstance(part, DlaGraph):
        return DlaPart(file=file, sha256=digest, inputs=part.inputs, outputs=part.outputs)
    inputs, outputs = (tuple(str(v.name) for v in side) for side in (part.model.graph.inputs, part.model.graph.outputs))
    return HostPart(file=file, sha256=digest, inputs=inputs, outputs=outputs)


def part_stem(index: int, part: DlaGraph | HostGraph) -> str:
    return f"{index:02}-{'dla' if isinstance(part, DlaGraph) else 'host'}"
