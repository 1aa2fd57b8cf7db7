"""Small questions about an onnx-ir graph, which all of the compiler shares. editor.py changes graphs."""

import functools
import gc
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import onnx
import onnx_ir as ir

from dla_toolkit.compiler.ir.ops import CONVOLUTIONS, DISCONTINUOUS, PRODUCTS, RECURRENT
from dla_toolkit.types import Array, Shape

OPSET = 17

_Key = TypeVar("_Key", bound=Hashable)

_WHOLE = frozenset([int])
_LARGE = 1 << 18
_WORTH_COLLECTING = 1 << 24
_WEIGHT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT8)
_ORIGINS = "dla_toolkit.origins"
_FOR_DLA = "dla_toolkit.for_dla"


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None


def constant(value: ir.Value | None) -> Array | None:
    """An initializer's numbers, not to be written to. This may copy them: ask `is_constant` or `dims` where enough."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def max_abs(numbers: Array) -> float:
    """The largest magnitude among the numbers, found without a copy of them."""
    return float(max(numbers.max(initial=0), -numbers.min(initial=0)))


def static_shape(value: ir.Value | None) -> Shape | None:
    """The value's shape, or None if the value is absent or any dimension is unknown."""
    if value is None:
        return None
    tensor = value.const_value
    shape = value.shape if tensor is None else tensor.shape
    # Several times quicker than onnx-ir's own check, and the compiler asks nothing more often.
    return cast(Shape, sides) if shape is not None and _WHOLE.issuperset(map(type, sides := shape.dims)) else None


def dims(value: ir.Value | None) -> Shape:
    """The shape of a value that is known to have a static one."""
    shape = static_shape(value)
    assert shape is not None, value
    return shape


def size(value: ir.Value) -> int:
    return math.prod(dims(value))


def large_weights(graph: ir.Graph) -> dict[ir.Value, Array]:
    """The initializers that are worth keeping out of protobuf's hands, each with its numbers in C order."""
    large = (value for value in graph.initializers.values() if value.dtype in _WEIGHT_TYPES and size(value) >= _LARGE)
    return {value: np.ascontiguousarray(constant(value)) for value in large}


def free_dead_copies(graph: ir.Graph) -> None:
    """Collect garbage before a large model's weights are copied: graphs are cyclic, so earlier copies linger."""
    if sum(map(size, graph.initializers.values())) >= _WORTH_COLLECTING:
        gc.collect()


def name_of(item: ir.Value | ir.Node) -> str:
    """The name, which whatever is in a graph has, though onnx-ir's types allow None."""
    return item.name or ""


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    assert value is not None, node
    return value


def activations(node: ir.Node) -> list[ir.Value]:
    """The inputs that are neither absent nor constant."""
    return [value for value in node.inputs if value is not None and value.const_value is None]


def has_constant_parameters(node: ir.Node) -> bool:
    """Whether every input but the first is constant or absent."""
    return all(value is None or is_constant(value) for value in node.inputs[1:])


def values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    """The graph's inputs and its nodes' results."""
    return {name_of(value): value for value in (*graph.inputs, *(v for node in graph for v in node.outputs))}


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the outer values that its subgraphs use."""
    values = [value for value in node.inputs if value is not None]
    for body in bodies(node):
        values += [value for inner in body for value in reads(inner) if value.graph is not body]
    return values


def bodies(node: ir.Node) -> list[ir.Graph]:
    return [entry.value for entry in node.attributes.values() if entry.type == ir.AttributeType.GRAPH]


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The value's producer, if it is one of these operators."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types and not node.domain else None


def behind(value: ir.Value, *op_types: str) -> ir.Value:
    """The value before any run of these operators, for as long as each has one computed input."""
    while (node := made_by(value, *op_types)) and len(computed := activations(node)) == 1:
        value = computed[0]
    return value


def sole_consumer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The one node that reads the value, if it is no output and that node is one of these operators (default: any)."""
    consumers = value.consumers()
    if len(consumers) != 1 or value.is_graph_output():
        return None
    return consumers[0] if not op_types or consumers[0].op_type in op_types else None


def private_producer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The value's producer, if it is one of these operators and only one node needs the value."""
    return made_by(value, *op_types) if sole_consumer(value) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """The attribute's value, else ONNX's default for it, else `default`. Lists come as tuples."""
    found = node.attributes.get(name)
    value = _schema_defaults(node.op_type, node.domain).get(name, default) if found is None else found.value
    return tuple(value) if isinstance(value, list) else value


def attributes(node: ir.Node) -> dict[str, Any]:
    """The attributes that the node states, as keywords for `Editor.add`."""
    return {name: attribute(node, name) for name in node.attributes}


def axis_of(node: ir.Node) -> int:
    """The `axis` attribute, counted from the front of the first input."""
    axis: int = attribute(node, "axis")
    return axis + len(operand(node).shape or ()) if axis < 0 else axis


@functools.cache
def _schema_defaults(op_type: str, domain: str) -> dict[str, Any]:
    if not onnx.defs.has(op_type, OPSET, domain):
        return {}
    stated = onnx.defs.get_schema(op_type, OPSET, domain).attributes
    return {
        name: ir.serde.deserialize_attribute(entry.default_value).value
        for name, entry in stated.items()
        if entry.default_value.type
    }


class Window(NamedTuple):
    """The geometry of a Conv, ConvTranspose or pool. `pads` is ONNX's: every axis's start, then every axis's end."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Shape

    @property
    def spans(self) -> Shape:
        """How many input positions the dilated kernel covers."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    def as_attributes(self) -> dict[str, Any]:
        dilations = {"dilations": self.dilations} if max(self.dilations) > 1 else {}
        return {"kernel_shape": self.kernel, "strides": self.strides, "pads": self.pads, **dilations}


def _stated_window(node: ir.Node) -> Window:
    kernel = attribute(node, "kernel_shape") or dims(node.inputs[1])[2:]
    ones = (1,) * len(kernel)
    return Window(
        kernel,
        attribute(node, "strides") or ones,
        attribute(node, "dilations") or ones,
        attribute(node, "pads") or (0,) * (2 * len(kernel)),
    )


def may_drop_last_window(node: ir.Node) -> bool:
    """Whether it is a pool whose last ceil_mode window can start past the input, where no runtime computes it."""
    if not attribute(node, "ceil_mode"):
        return False
    stated = _stated_window(node)
    axes = zip(stated.strides, stated.spans, stated.pads[len(stated.kernel) :], strict=True)
    return any(stride + after > span for stride, span, after in axes)


def same_padding_is_negative(node: ir.Node) -> bool:
    """Whether ONNX's formula for SAME padding can go under 0, which runtimes then treat in different ways."""
    if not attribute(node, "auto_pad", "").startswith("SAME"):
        return False
    stated = _stated_window(node)
    extra = attribute(node, "output_padding") or (0,) * len(stated.kernel)
    return any(stride > span + more for stride, span, more in zip(stated.strides, stated.spans, extra, strict=True))


def window(node: ir.Node) -> Window:
    """The node's geometry, with defaults filled in and `auto_pad` or `output_shape` turned into pads.

    It needs static shapes. SAME padding is never negative, as in TensorFlow, whose term it is.
    """
    stated, mode = _stated_window(node), attribute(node, "auto_pad")
    if not mode.startswith("SAME") and "output_shape" not in node.attributes:
        return stated
    wide, narrow = dims(node.inputs[0])[2:], dims(node.outputs[0])[2:]
    if node.op_type == "ConvTranspose":
        extra = attribute(node, "output_padding") or (0,) * len(stated.kernel)
        wide, narrow = tuple(w - e for w, e in zip(narrow, extra, strict=True)), wide
    totals = [
        max(0, (n - 1) * s + span - w) for w, n, s, span in zip(wide, narrow, stated.strides, stated.spans, strict=True)
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return stated._replace(pads=tuple(less + more if mode == "SAME_UPPER" else more + less))


def scale_and_shift(batch_norm: ir.Node) -> tuple[Array, Array]:
    """The two numbers for each channel that a BatchNormalization with constant parameters comes to."""
    gain, bias, mean, variance = (np.asarray(constant(value), np.float64) for value in batch_norm.inputs[1:5])
    scale = gain / np.sqrt(variance + attribute(batch_norm, "epsilon"))
    return scale, bias - mean * scale


def folded_batch_norm(batch_norm: ir.Node) -> tuple[Array, Array, Array, Array]:
    """A BatchNormalization's four parameters with the statistics folded in, for an epsilon of 0.

    A variance often lies beyond FP16.
    """
    scale, shift = scale_and_shift(batch_norm)
    return scale, shift, np.zeros_like(scale), np.ones_like(scale)


def clip_bounds(clip: ir.Node) -> tuple[float, float]:
    """The bounds of a Clip with constant parameters. An absent one is infinite."""
    low, high = (constant(optional_input(clip, index)) for index in (1, 2))
    return -math.inf if low is None else float(low.item()), math.inf if high is None else float(high.item())


def slice_ranges(node: ir.Node) -> list[range]:
    """What a Slice with constant parameters keeps of each axis."""
    shape = dims(node.inputs[0])
    starts, stops = (np.asarray(constant(value)) for value in node.inputs[1:3])
    axes, steps = (constant(optional_input(node, index)) for index in (3, 4))
    kept = [range(length) for length in shape]
    for at, axis in enumerate(range(len(starts)) if axes is None else axes):
        start = max(int(starts[at]), -shape[axis])
        kept[axis] = kept[axis][start : int(stops[at]) : 1 if steps is None else int(steps[at])]
    return kept


def slice_index(node: ir.Node) -> tuple[slice, ...]:
    """`slice_ranges` as a NumPy index."""
    return tuple(slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step) for kept in slice_ranges(node))


def macs(node: ir.Node) -> int:
    """Multiply-accumulates of a convolution, matrix product or recurrent layer; else, and for unknown shapes, 0."""
    if node.op_type in RECURRENT:
        data, *matrices = map(static_shape, node.inputs[:3])
        return math.prod(data[:2]) * sum(math.prod(each or (0,)) for each in matrices) if data else 0
    if node.op_type == "Einsum" and len(node.inputs) == 2:
        return _einsum_macs(node)
    if node.op_type not in PRODUCTS:
        return 0
    data, weights, result = map(static_shape, (node.inputs[0], node.inputs[1], node.outputs[0]))
    if data is None or weights is None or result is None:
        return 0
    if node.op_type in CONVOLUTIONS:
        return math.prod(result if node.op_type == "Conv" else data) * math.prod(weights[1:])
    return math.prod(result) * data[0 if attribute(node, "transA") else -1]


def _einsum_macs(node: ir.Node) -> int:
    """An Einsum's multiply-accumulates: one for each value of the result and of the indices that are summed."""
    operands, _, kept = attribute(node, "equation").replace(" ", "").partition("->")
    first, second = operands.split(",")
    data, result = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    if data is None or result is None:
        return 0
    leading, _, trailing = first.partition("...")
    sizes = dict(zip(leading, data, strict=False)) | dict(zip(trailing[::-1], data[::-1], strict=False))
    return math.prod(result) * math.prod(size for index, size in sizes.items() if index in second and index not in kept)


def total_macs(nodes: Iterable[ir.Node]) -> int:
    return sum(map(macs, nodes))


def origins(node: ir.Node) -> tuple[str, ...]:
    """The names of the user's nodes that this one stands for. The first is the one to call it by."""
    found: tuple[str, ...] = node.meta.get(_ORIGINS) or (name_of(node),)
    return found


def set_origins(node: ir.Node, names: Iterable[str]) -> None:
    node.meta[_ORIGINS] = tuple(dict.fromkeys(names))


def mark_for_dla(norm: ir.Node) -> None:
    norm.meta[_FOR_DLA] = True


def is_for_dla(norm: ir.Node) -> bool:
    """Whether the frontend has chosen to have this normalization rewritten, and not left to the host."""
    return _FOR_DLA in norm.meta


def is_discontinuous(node: ir.Node) -> bool:
    """Whether a near tie in its input may fall either way. That is so wherever real numbers become integers."""
    if node.op_type in DISCONTINUOUS:
        return True
    results = (value for value in node.outputs if value.name and not isinstance(value.type, ir.SequenceType))
    return not all(map(is_real, results)) and any(map(is_real, activations(node)))


def is_real(value: ir.Value) -> bool:
    """Whether its type is known, and a floating-point one."""
    return value.dtype is not None and value.dtype.is_floating_point()


def downstream(nodes: Iterable[ir.Node], is_start: Callable[[ir.Node], bool]) -> set[str]:
    """The results of the starting nodes, and all that depend on them. They go by name, so nodes may span parts."""
    found: set[str] = set()
    for node in nodes:
        if is_start(node) or not found.isdisjoint(map(name_of, reads(node))):
            found.update(value.name for value in node.outputs if value.name)
    return found


def after_discontinuity(nodes: Iterable[ir.Node]) -> set[str]:
    """The tensors at or downstream of a discontinuous node."""
    return downstream(nodes, is_discontinuous)


class DisjointSets:
    """Union-find, for connected components. A key that was never joined is in a set of its own."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def find(self, key: Hashable) -> Hashable:
        """The member that stands for the key's set."""
        parents = self._parents
        while key in parents:
            parent = parents[key]
            parents[key] = parents.get(parent, parent)  # This shortens the way for the next search.
            key = parent
        return key

    def join(self, *keys: Hashable) -> None:
        """Merge the keys' sets. What stood for the first stands for all."""
        roots = list(map(self.find, keys))
        self._parents.update({root: roots[0] for root in roots if root != roots[0]})

    def groups(self, keys: Iterable[_Key]) -> list[list[_Key]]:
        """These keys, in their order, set by set."""
        found: dict[Hashable, list[_Key]] = {}
        for key in keys:
            found.setdefault(self.find(key), []).append(key)
        return list(found.values())


def connected_components(
    nodes: Sequence[ir.Node], inputs: Callable[[ir.Node], Iterable[ir.Value]]
) -> list[list[ir.Node]]:
    """The nodes, in order, grouped by whether a chain of shared tensors links them. Of those read, `inputs` count."""
    sets = DisjointSets()
    for node in nodes:
        sets.join(*inputs(node), node, *node.outputs)
    return sets.groups(nodes)
