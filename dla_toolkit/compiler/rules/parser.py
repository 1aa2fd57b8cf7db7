"""The layers that TensorRT's ONNX parser makes of each node. TensorRT judges those layers, and never sees the node.

DLA has no Constant, Cast or Shape layer, so a standalone build fails on the first. A node's first matching row counts.

The table was read in onnx/onnx-tensorrt, at ee0b139 (TensorRT 8.6), 62bdde2 (10.3), 9c69a24 (10.7) and 5ab48c5 (11.0).
"""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from dla_toolkit.compiler.ir import ops, query
from dla_toolkit.compiler.rules import limits
from dla_toolkit.compiler.rules.rule import Rule
from dla_toolkit.compiler.rules.target import Version

_WITH_INT64 = (9,)
_INDEX_ARITHMETIC = ("Constant", "Cast", "ElementWise")


@dataclass(frozen=True)
class Lowering:
    """One way in which the parser imports some operators, for TensorRT from `since` up to `before`.

    The last of `layers` gives the node's result. With none, the parser fails. `rule` is the one that such a node
    breaks, and `source` is the parser's function that says so.
    """

    operators: tuple[str, ...]
    layers: tuple[str, ...]
    source: str
    condition: str = ""
    applies: Callable[[ir.Node], object] = lambda node: True
    rule: Rule | None = None
    since: Version = ()
    before: Version | None = None


def lowering_of(node: ir.Node, tensorrt: Version) -> Lowering | None:
    """The first row that matches a node with static shapes. None for an operator that DLA never runs."""
    for row in _BY_OPERATOR.get(node.op_type, ()):
        if row.since <= tensorrt and (row.before is None or tensorrt < row.before) and row.applies(node):
            return row
    return None


def has_static_indices(node: ir.Node) -> bool:
    """Whether every release makes one plain Slice layer of this Slice."""
    return _has_int32_indices(node) and not _lacks_axes(node)


def _has_int32_indices(node: ir.Node) -> bool:
    """Whether all of a Slice's indices are INT32. The parser asks only `starts`, and reads the others alike."""
    return all(value and query.is_constant(value) and value.dtype == ir.DataType.INT32 for value in node.inputs[1:])


def _lacks_axes(node: ir.Node) -> bool:
    is_short = query.size(query.operand(node, 1)) < len(query.dims(node.inputs[0]))
    return None in node.inputs or (len(node.inputs) < 4 and is_short)


def _has_constant(node: ir.Node) -> bool:
    return any(map(query.is_constant, node.inputs))


def _has_mixed_types(node: ir.Node) -> bool:
    return len({value.dtype for value in node.inputs if value is not None}) > 1


def _pads_output(node: ir.Node) -> bool:
    """Whether `output_padding` or `output_shape` asks for more than the pads at the end take away."""
    window = query.window(node)
    sides = zip(query.dims(node.inputs[0])[2:], query.dims(node.outputs[0])[2:], strict=True)
    return any(
        result > (length - 1) * stride + span - before
        for (length, result), stride, span, before in zip(
            sides, window.strides, window.spans, window.pads, strict=False
        )
    )


def _fills_non_zero(node: ir.Node) -> bool:
    fill = query.constant(query.optional_input(node, 2))
    return query.attribute(node, "mode") == "constant" and fill is not None and bool(fill.any())


def _has_empty_sizes(node: ir.Node) -> bool:
    sizes = query.optional_input(node, 3)
    return sizes is not None and not query.size(sizes)


# fmt: off
LOWERINGS = (
    Lowering(("Conv",), ("Convolution",), "Conv"),
    Lowering(
        ("ConvTranspose",), ("Deconvolution", "Constant", "ElementWise", "Slice"), "ConvTranspose",
        "output padding beyond its pads", _pads_output, limits.DECONV_OUTPUT_PADDING),
    Lowering(("ConvTranspose",), ("Deconvolution",), "ConvTranspose"),
    Lowering(
        ops.WINDOW_POOLS, (), "poolingHelper, poolingCheckHelper", "a dilation above 1",
        lambda node: max(query.window(node).dilations) > 1, limits.POOL_DILATION),
    Lowering(ops.WINDOW_POOLS, ("Pooling",), "poolingHelper"),
    Lowering(("GlobalMaxPool",), ("Reduce",), "globalPoolingHelper"),
    Lowering(("Relu", "LeakyRelu", "Sigmoid", "Tanh"), ("Activation",), "activationHelper"),
    Lowering(
        ("Clip",), ("Constant", "Shuffle", "ElementWise", "ElementWise"), "elementwiseClipHelper",
        "an empty input for a bound", lambda node: None in node.inputs, limits.CLIP_EMPTY_BOUND),
    Lowering(("Clip",), ("Activation",), "Clip"),
    Lowering(("PRelu",), ("Constant", "Shuffle", "ParametricReLU"), "PRelu", rule=limits.PRELU),
    Lowering(("Abs", "Sin", "Cos"), ("Unary",), "unaryHelper"),
    Lowering(
        ("BatchNormalization",), ("Constant", "Cast", "ElementWise"), "batchnormFallback",
        "parameters of another type than its input", _has_mixed_types, limits.CONSTANT_OPERAND, since=(11,)),
    Lowering(("BatchNormalization",), ("Scale",), "scaleHelper"),
    Lowering(
        ops.ELEMENTWISE, ("Constant", "ElementWise"), "elementwiseHelper, convertToTensor", "a constant operand",
        _has_constant, limits.CONSTANT_OPERAND),
    Lowering(
        ("Sum", "Max", "Min"), ("Identity",), "elementwiseHelper", "one operand", lambda node: len(node.inputs) == 1,
        limits.PASS_THROUGH),
    Lowering(ops.ELEMENTWISE, ("ElementWise",), "elementwiseHelper, once for each operand after the first"),
    Lowering(("Cast",), ("Cast",), "Cast; DLA takes it only straight after a comparison"),
    Lowering(
        ("Concat",), ("Constant", "Concatenation"), "Concat, convertToTensor", "a constant input", _has_constant,
        limits.CONCAT_CONSTANT),
    Lowering(("Concat",), ("Concatenation",), "Concat"),
    Lowering(("Slice",), ("Slice",), "staticSliceImporter", "INT32 indices", _has_int32_indices, since=_WITH_INT64),
    Lowering(
        ("Slice",), (), "Slice", "an empty input, or no `axes` for fewer than all", _lacks_axes, limits.SLICE_INDICES),
    Lowering(("Slice",), ("Slice",), "Slice", before=_WITH_INT64),
    Lowering(
        ("Slice",), (*_INDEX_ARITHMETIC, "Slice"), "Slice", "INT64 indices", rule=limits.SLICE_INDICES,
        since=_WITH_INT64),
    Lowering(("Split",), ("Slice",), "Split, once for each output"),
    Lowering(("Pad",), ("Constant", "ElementWise", "Slice"), "Pad", rule=limits.PAD, before=(10, 4)),
    Lowering(
        ("Pad",), ("Constant", "Slice"), "Pad", "a fill other than 0", _fills_non_zero, limits.PAD_MODE, since=(10, 4)),
    Lowering(("Pad",), ("Slice",), "Pad", since=(10, 4)),
    Lowering(("Reshape", "Transpose"), ("Shuffle",), "Reshape, transposeTensor"),
    Lowering(("Resize",), (), "Resize", "an empty tensor for `sizes`", _has_empty_sizes, limits.RESIZE_SIZES),
    Lowering(("Resize",), ("Resize",), "Resize"),
    Lowering(("Softmax",), ("SoftMax", "Shuffle"), "Softmax"),
    Lowering(("LRN",), ("LRN",), "LRN"),
    Lowering(("QuantizeLinear",), ("Constant", "Quantize"), "QuantDequantLinearHelper", rule=limits.QDQ, before=(11,)),
    Lowering(
        ("DequantizeLinear",), ("Constant", "Dequantize"), "QuantDequantLinearHelper", rule=limits.QDQ, before=(11,)),
    Lowering(
        ("QuantizeLinear",), ("Constant", "Quantize"), "QuantDequantLinearHelper; the builder fuses both away",
        since=(11,)),
    Lowering(
        ("DequantizeLinear",), ("Constant", "Dequantize"), "QuantDequantLinearHelper; the builder fuses both away",
        since=(11,)),
)
# fmt: on

_BY_OPERATOR = {
    op_type: [row for row in LOWERINGS if op_type in row.operators]
    for op_type in {op_type for row in LOWERINGS for op_type in row.operators}
}
