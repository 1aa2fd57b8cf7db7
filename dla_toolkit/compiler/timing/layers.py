"""Groups a DLA part's nodes into hardware layers, and counts the work of each.

The DLA's compiler is closed, so the fusions are those that NVIDIA's manual allows and published times bear out.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.arithmetic import round_up
from dla_toolkit.compiler.ir import ops, query
from dla_toolkit.compiler.numerics.int8_model import fusable_add, fused_activation, silu_input
from dla_toolkit.compiler.numerics.qdq_strip import strip_qdq
from dla_toolkit.compiler.options import DEFAULT_POOL_BYTES, ModelOptions
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.precision_policy import PrecisionPolicy
from dla_toolkit.compiler.timing.model import HardwareLayer, Unit
from dla_toolkit.loadable.layout import ELEMENT_BYTES, Precision
from dla_toolkit.loadable.manifest import Binding

REFORMAT, CONVERT = "Reformat", "Convert"
"""In place of an operator: the passes that change a tensor's format, and its precision."""

_ATOM_BYTES = 32
_STEP = 64
"""The channels, and the kernels, that an INT8 convolution takes at once."""
_FP16_PIXELS, _FP16_STEP = 16, 32
CHANNELS_IN_A_STEP: Mapping[Precision, int] = {"int8": _STEP, "fp16": _FP16_STEP}
_SPARSE_BYTES = 5 / 8
_COPIES = (*ops.PERMUTATIONS, *ops.SLICE_OR_CONCAT, "Resize", "Pad")
_SCALES = ("BatchNormalization", "Add", "Sub", "Mul", "Div")
_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "PRelu", "Sigmoid", "Tanh")


def hardware_layers(plan: Plan, options: ModelOptions) -> list[HardwareLayer]:
    """The hardware layers of all the plan's loadables, in running order.

    The plan has its formats, and may be quantized or not.
    """
    options = options.for_loadables(len(plan.dla_graphs))
    return [layer for index, part in enumerate(plan.dla_graphs) for layer in _of_part(index, part, options)]


def layers_of(
    nodes: Sequence[ir.Node],
    policy: PrecisionPolicy,
    absent: Collection[ir.Node] = (),
    bindings: Mapping[ir.Value, Binding] = {},
    *,
    sparse: bool = False,
) -> list[HardwareLayer]:
    """The hardware layers of some nodes, in running order, as if the `absent` nodes were gone.

    They need not fit DLA yet.
    """
    return list(_Fuser(nodes, policy, bindings=bindings, sparse=sparse, absent=absent).layers())


def reformatting(binding: Binding, index: int = 0) -> list[HardwareLayer]:
    """The pass that an input or output takes for its format: the convolution pipes neither read nor write planes."""
    if binding.format != "dla_linear":
        return []
    size, batch = stored_bytes(binding.nchw, binding.precision), binding.nchw[0]
    dram = binding.layout.size + size
    return [HardwareLayer(index, REFORMAT, binding.precision, "copy", size, 0, dram, 0, batch, binding.name)]


def _of_part(index: int, part: DlaGraph, options: ModelOptions) -> Iterator[HardwareLayer]:
    model = part.model
    if part.is_quantized:
        strip_qdq(model := model.clone())
    graph, policy = model.graph, PrecisionPolicy(options.precision, fp16_layers=part.fp16_layers)
    bindings = dict(zip((*graph.inputs, *graph.outputs), part.inputs + part.outputs, strict=True))
    fuser = _Fuser(list(graph), policy, index, bindings, options.sram_bytes, sparse=options.sparse)
    for value in graph.inputs:
        yield from reformatting(bindings[value], index)
        yield from fuser.conversion(value)
    yield from fuser.layers()
    for binding in part.outputs:
        yield from reformatting(binding, index)


def channels_in_an_atom(precision: Precision) -> int:
    return _ATOM_BYTES // ELEMENT_BYTES[precision]


def stored_bytes(shape: Sequence[int], precision: Precision) -> int:
    """A tensor's size inside a loadable, where each pixel's channels fill whole atoms."""
    batch, channels, *image = (*shape, 1, 1)
    return batch * math.prod(image) * round_up(channels * ELEMENT_BYTES[precision], _ATOM_BYTES)


def unit_and_work(node: ir.Node, precision: Precision, *, from_pixels: bool = False) -> tuple[Unit, int]:
    """What a node asks of the hardware if nothing is fused. `from_pixels` is for the reader of a dla_hwc4 input."""
    if node.op_type in ops.CONVOLUTIONS:
        return _convolution(node, precision, from_pixels)
    if node.op_type in ops.MATRIX_PRODUCTS:  # As the 1x1 convolution that it becomes.
        *rows, kernels = query.static_shape(node.outputs[0]) or (1,)
        channels = query.macs(node) // max(math.prod(rows) * kernels, 1)
        if precision == "fp16":
            pixels = round_up(math.prod(rows), _FP16_PIXELS)
            return "fp16_conv", pixels * round_up(channels, _FP16_STEP) * round_up(kernels, _FP16_STEP)
        return "int8_conv", math.prod(rows) * round_up(channels, _STEP) * round_up(kernels, _STEP)
    if node.op_type == "Softmax":
        return "softmax", math.prod(_shape(node.outputs[0]))
    written = sum(stored_bytes(_shape(value), precision) for value in node.outputs)
    if node.op_type in _COPIES:
        return "copy", written
    return "pointwise", max([written, *(stored_bytes(_shape(value), precision) for value in query.activations(node))])


def _convolution(node: ir.Node, precision: Precision, from_pixels: bool) -> tuple[Unit, int]:
    source, result = _shape(node.inputs[0]), _shape(node.outputs[0])
    batch, _, *rows, width = result if node.op_type == "Conv" else source
    channels, kernels, groups = source[1], result[1], query.attribute(node, "group")
    kernel = _shape(node.inputs[1])[2:]
    lines, taps, is_depthwise = batch * math.prod(rows), math.prod(kernel), 1 < groups == channels
    if precision == "fp16":
        group = round_up(channels // groups, _FP16_STEP) * round_up(kernels // groups, _FP16_STEP)
        slots = round_up(kernels, _FP16_STEP) * _FP16_STEP if is_depthwise else groups * group
        return "fp16_conv", lines * round_up(width, _FP16_PIXELS) * taps * slots
    if is_depthwise:
        return "int8_depthwise", lines * width * taps * round_up(kernels, _ATOM_BYTES)
    if from_pixels:  # A row of the kernel is folded into channels, and up to four rows share a step.
        row = 4 * kernel[-1]
        rows_in_a_step = next((count for count in (4, 2) if count * row <= _STEP), 1)
        depth = math.ceil(kernel[0] / rows_in_a_step) * round_up(row, _STEP)
    else:
        depth = taps * round_up(channels // groups, _STEP)
    shares_steps = channels == kernels and channels // groups < _STEP
    breadth = round_up(kernels, _STEP) if shares_steps else groups * round_up(kernels // groups, _STEP)
    return "int8_conv", lines * width * depth * breadth


class _Fuser:
    """Nodes in running order, with what decides where and how their tensors are stored."""

    def __init__(
        self,
        nodes: Sequence[ir.Node],
        policy: PrecisionPolicy,
        index: int = 0,
        bindings: Mapping[ir.Value, Binding] = {},
        sram_bytes: int = DEFAULT_POOL_BYTES["sram"],
        *,
        sparse: bool = False,
        absent: Collection[ir.Node] = (),
    ) -> None:
        self._policy, self._index, self._bindings = policy, index, bindings
        self._sram_bytes, self._sparse, self._absent = sram_bytes, sparse, absent
        self._precisions: dict[ir.Node, Precision] = {}
        for node in nodes:  # A layer that always computes in FP16 stores its result as its input is stored.
            follows = node.op_type in ops.ALWAYS_FP16 and not query.is_constant(node.inputs[0])
            self._precisions[node] = self._precision_of(query.operand(node)) if follows else policy.of(node)

    def layers(self) -> Iterator[HardwareLayer]:
        fused: set[ir.Node] = set()
        for node in self._precisions:
            if node not in fused:
                nodes = self._fuse(node, fused)
                fused.update(nodes)
                yield from self._layer(nodes)
                for value in nodes[-1].outputs:
                    yield from self.conversion(value)

    def _fuse(self, first: ir.Node, taken: set[ir.Node]) -> list[ir.Node]:
        """The nodes of the hardware layer that starts here.

        An INT8 convolution takes in the scales, one Add and one activation after it. An FP16 one takes nothing.
        """
        nodes, precision = [first], self._precisions[first]

        def take(*more: ir.Node | None) -> bool:
            found = [node for node in more if node and node not in taken and self._precisions.get(node) == precision]
            nodes.extend(found if len(found) == len(more) else ())
            return len(found) == len(more)

        if first.op_type not in ops.CONVOLUTIONS:
            take(fused_activation(first.outputs[0]))
        elif precision == "int8":
            while take(_scale_after(nodes[-1].outputs[0])):
                pass
            take(fusable_add(first.outputs[0]))
            result = nodes[-1].outputs[0]
            if silu := _silu_after(result):
                take(*silu)
            else:
                take(query.sole_consumer(result, *_ACTIVATIONS))
        return nodes

    def _layer(self, nodes: list[ir.Node]) -> Iterator[HardwareLayer]:
        first, precision = nodes[0], self._precisions[nodes[0]]
        read = list(dict.fromkeys(v for node in nodes for v in query.activations(node) if v.producer() not in nodes))
        unit, work = unit_and_work(first, precision, from_pixels=any(map(self._is_pixels, read)))
        batch = _shape(first.outputs[0])[0]
        dram, results, weights, passes = sum(map(self._dram_bytes, (*read, *nodes[-1].outputs))), 0, 0, 1
        if first.op_type == "Concat":
            if not (copied := self._copied_inputs(first)):
                return
            work, passes = sum(map(self._bytes, copied)), len(copied)
            dram = sum(map(self._dram_bytes, copied)) + (work if self._dram_bytes(first.outputs[0]) else 0)
        elif first.op_type in ops.CONVOLUTIONS:
            # A SiLU goes through the pointwise unit again, and a deconvolution's pieces have to be interleaved.
            passes += (len(nodes) > 2 and bool(silu_input(nodes[-2].outputs[0]))) + (first.op_type == "ConvTranspose")
            results = passes * self._bytes(first.outputs[0]) if precision == "int8" else 0
            # In FP16 the weights are read again for each image.
            weights = math.prod(_shape(first.inputs[1])) * (2 * batch if precision == "fp16" else 1)
            if unit == "int8_conv" and self._sparse and _is_sparse(first):
                depth = _shape(first.inputs[1])[1]
                work = work * round_up(depth, 2 * _STEP) // (2 * round_up(depth, _STEP))
                weights = int(weights * _SPARSE_BYTES)
        else:
            passes = len(first.outputs)
            if first.op_type in ops.MATRIX_PRODUCTS:
                weights = math.prod(_shape(first.inputs[1])) * ELEMENT_BYTES[precision]
        operators, name = "+".join(node.op_type for node in nodes), query.origins(first)[0]
        yield HardwareLayer(self._index, operators, precision, unit, work, results, dram, weights, passes * batch, name)

    def _copied_inputs(self, concat: ir.Node) -> list[ir.Value]:
        """The inputs that a Concat has to copy. The others are written straight into their place."""
        inputs = [value for value in concat.inputs if value]
        element = ELEMENT_BYTES[self._precisions[concat]]
        if query.axis_of(concat) != 1 or any(_shape(value)[1] * element % _ATOM_BYTES for value in inputs[:-1]):
            return inputs
        return [v for v in inputs if not v.producer() or query.made_by(v, *ops.SLICES) or self._is_shared(v)]

    def _is_shared(self, value: ir.Value) -> bool:
        return value.is_graph_output() or sum(use.node not in self._absent for use in value.uses()) > 1

    def conversion(self, value: ir.Value) -> Iterator[HardwareLayer]:
        """The pass that takes the value down to INT8, if any. The units that work in FP16 can read either."""
        wanted = [self._precisions.get(node) for node in value.consumers()]
        wanted += [self._bindings[value].precision] if value.is_graph_output() and value in self._bindings else []
        if self._precision_of(value) == "fp16" and "int8" in wanted:
            dram, batch, name = self._dram_bytes(value) * 3 // 2, _shape(value)[0], query.name_of(value)
            yield HardwareLayer(self._index, CONVERT, "fp16", "pointwise", self._bytes(value), 0, dram, 0, batch, name)

    def _is_pixels(self, value: ir.Value) -> bool:
        return value in self._bindings and self._bindings[value].format == "dla_hwc4"

    def _precision_of(self, value: ir.Value) -> Precision:
        if producer := value.producer():
            return self._precisions.get(producer) or self._policy.of(producer)
        return self._bindings[value].precision if value in self._bindings else self._policy.default

    def _bytes(self, value: ir.Value) -> int:
        if self._is_pixels(value):
            return self._bindings[value].layout.size
        return stored_bytes(_shape(value), "fp16" if query.is_constant(value) else self._precision_of(value))

    def _dram_bytes(self, value: ir.Value) -> int:
        """The value's DRAM traffic. It stays in SRAM if one image of it leaves room there for another."""
        size = self._bytes(value)
        return size if value in self._bindings or 2 * size > _shape(value)[0] * self._sram_bytes else 0


def _scale_after(value: ir.Value) -> ir.Node | None:
    reader = query.sole_consumer(value, *_SCALES)
    return reader if reader and len(query.activations(reader)) == 1 else None


def _silu_after(value: ir.Value) -> list[ir.Node]:
    """The Sigmoid and the Mul, if they make a SiLU and nothing else needs the value."""
    readers = sorted(value.consumers(), key=lambda node: node.op_type != "Sigmoid")
    is_silu = len(readers) == 2 and silu_input(readers[0].outputs[0]) is value and not value.is_graph_output()
    return readers if is_silu else []


def _is_sparse(conv: ir.Node) -> bool:
    """Whether two in every four input channels are zero. It helps only beyond one step's channels."""
    weights = query.constant(conv.inputs[1])
    if conv.op_type != "Conv" or weights is None or weights.shape[1] <= _STEP:
        return False
    fours = np.add.reduceat(weights != 0, range(0, weights.shape[1], 4), axis=1, dtype=np.int8)
    return bool(fours.max() <= 2)


def _shape(value: ir.Value | None) -> tuple[int, ...]:
    """The shape, padded to four axes. Only a layer that the rules did not judge has fewer, or unknown ones."""
    shape = query.static_shape(value) or ()
    return (*shape, *[1] * (4 - len(shape)))
