"""Which tensors DLA stores as INT8, and which of them must share a range."""

from collections.abc import Collection, Iterable, Mapping

import onnx_ir as ir
from msgspec.structs import replace

from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.ops import DLA_POOLS, ELEMENTWISE, TAKES_ACTIVATION
from dla_toolkit.compiler.plan import DlaGraph
from dla_toolkit.compiler.precision_policy import PrecisionPolicy
from dla_toolkit.loadable.layout import BLOCKED_FORMAT
from dla_toolkit.loadable.manifest import Binding

MAX_CODE = 127
FUSE_SCALE = 1.0
"""The scale that, on a convolution's output that feeds an Add, tells DLA's compiler to fuse the two."""


def int8_policy(part: DlaGraph) -> PrecisionPolicy:
    """The precision of each of the part's layers in an INT8 build."""
    return PrecisionPolicy("int8", fp16_layers=part.fp16_layers)


def tensors(graph: ir.Graph) -> list[ir.Value]:
    """The activations, in running order."""
    made = (value for node in graph for value in node.outputs if value.uses() or value.is_graph_output())
    return [value for value in (*graph.inputs, *made) if value.dtype == ir.DataType.FLOAT]


def fused_activation(value: ir.Value) -> ir.Node | None:
    """The Relu or clipped Relu that is applied before the value is stored.

    Whether DLA really fuses it does not matter: rounding before it, at the same scale, gives the same codes.
    """
    reader = query.sole_consumer(value, "Relu", "Clip")
    if reader is None or not query.made_by(value, *TAKES_ACTIVATION):
        return None
    return reader if reader.op_type == "Relu" or query.constant(query.optional_input(reader, 1)) == 0 else None


def result_of(node: ir.Node) -> ir.Value:
    """The node's output, after any fused activation."""
    activation = fused_activation(node.outputs[0])
    return (activation or node).outputs[0]


def silu_input(value: ir.Value) -> ir.Value | None:
    """The x of x * Sigmoid(x), if the value is that Sigmoid's output."""
    sigmoid, product = query.made_by(value, "Sigmoid"), query.sole_consumer(value, "Mul")
    return query.operand(sigmoid) if sigmoid and product and query.operand(sigmoid) in product.inputs else None


def needs_scale(graph: ir.Graph) -> list[ir.Value]:
    """The tensors that are stored as INT8 if all layers are."""
    return [value for value in tensors(graph) if not fused_activation(value) and not silu_input(value)]


def fusable_add(value: ir.Value) -> ir.Node | None:
    """The Add that could take this convolution's result unrounded. Of two convolutions only the first can fuse."""
    add = query.sole_consumer(value, "Add")
    if add is None or len(set(query.activations(add))) != 2:
        return None
    return add if value is next((v for v in add.inputs if v and query.private_producer(v, "Conv")), None) else None


def layer_nodes(node: ir.Node) -> list[ir.Node]:
    """The node and the activation that is fused with it, which have one precision."""
    first = query.operand(node).producer() if fused_activation(query.operand(node)) else node
    assert first is not None
    return [first, *filter(None, [fused_activation(first.outputs[0])])]


def neighbours(value: ir.Value) -> list[ir.Node]:
    producer = value.producer()
    return [*([producer] if producer else []), *value.consumers()]


def stored_as_int8(part: DlaGraph, *, fuse_conv_add: bool = False) -> list[ir.Value]:
    """What an INT8 layer reads or writes, and the INT8 inputs and outputs."""
    io = {binding.name for binding in part.inputs + part.outputs if binding.precision == "int8"}

    def is_stored(value: ir.Value) -> bool:
        in_int8 = [int8_policy(part).is_int8(node) for node in neighbours(value)]
        if silu_input(value) or (all(in_int8) and (fused_activation(value) or (fuse_conv_add and fusable_add(value)))):
            return False
        return query.name_of(value) in io or any(in_int8)

    return list(filter(is_stored, tensors(part.model.graph)))


def tied_groups(part: DlaGraph, stored: Iterable[ir.Value]) -> list[list[ir.Value]]:
    """The stored tensors, in groups that DLA gives one range."""
    sets, stored = query.DisjointSets(), dict.fromkeys(stored)
    for node in filter(int8_policy(part).is_int8, part.model.graph):
        tied = query.activations(node) if node.op_type in (*ELEMENTWISE, *DLA_POOLS, "Concat") else []
        tied += [node.outputs[0]] if node.op_type in (*DLA_POOLS, "Concat") else []
        sets.join(*(value for value in tied if value in stored))
    return sets.groups(stored)


def with_unstored_scales(model: ir.Model, scales: Mapping[str, float], policy: PrecisionPolicy) -> dict[str, float]:
    """The scales, with those that TensorRT wants for tensors that an INT8 layer never stores.

    `model` and `scales` are as `strip_qdq` left them.
    """
    complete = dict(scales)
    for value in reversed(tensors(model.graph)):
        if query.name_of(value) in scales or not any(map(policy.is_int8, neighbours(value))):
            continue
        activation = fused_activation(value)
        source = activation.outputs[0] if activation else silu_input(value)
        if source and query.name_of(source) in scales:
            complete[query.name_of(value)] = scales[query.name_of(source)]
        elif fusable_add(value):
            complete[query.name_of(value)] = FUSE_SCALE
    for split in (node for node in model.graph if node.op_type == "Split" and policy.is_int8(node)):
        if scale := complete.get(query.name_of(query.operand(split))):  # Each piece is a layer, even an unused one.
            for piece in split.outputs:
                complete.setdefault(query.name_of(piece), scale)
    return complete


def with_fp16(part: DlaGraph, layers: Iterable[str], io: Collection[str]) -> DlaGraph:
    """The part with these layers, inputs and outputs in FP16 too."""

    def bound(bindings: tuple[Binding, ...]) -> tuple[Binding, ...]:
        """The bindings with those named in FP16. One that is FP16 already keeps its format, perhaps the user's."""
        return tuple(
            replace(b, precision="fp16", format=BLOCKED_FORMAT["fp16"]) if b.name in io and b.precision == "int8" else b
            for b in bindings
        )

    wanted = {*part.fp16_layers, *layers}
    names = tuple(query.name_of(node) for node in part.model.graph if query.name_of(node) in wanted)
    return DlaGraph(part.model, bound(part.inputs), bound(part.outputs), names)
