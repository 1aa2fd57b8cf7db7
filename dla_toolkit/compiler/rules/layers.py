"""Judges one node, with its neighbours, against the limits."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit._util.text import shape_text
from dla_toolkit.compiler.ir import ops, query
from dla_toolkit.compiler.ir.axes import end_to_end, permutation
from dla_toolkit.compiler.rules import limits
from dla_toolkit.compiler.rules.parser import lowering_of
from dla_toolkit.compiler.rules.rule import Finding, Verdict, Violation, worst
from dla_toolkit.compiler.rules.target import Target, Version
from dla_toolkit.loadable.layout import ELEMENT_BYTES, HWC4_CHANNELS, Precision

RUNTIME_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
"""ONNX Runtime has these operators. Any other is custom."""
_MANY_OPERANDS = (*ops.ELEMENTWISE, "Concat")
_LATE = ("Div", "Pow", "Greater", "Less", "Sin", "Cos", "GlobalMaxPool")
_WITH_WEIGHTS = (*ops.CONVOLUTIONS, "PRelu", *ops.DLA_ARITHMETIC)
_BANK_BYTES = 32768
_ATOM_BYTES = 32
_ATOMS_PER_ENTRY = 4
_ENTRIES_PER_BANK = 256


def verdict(node: ir.Node, target: Target) -> Verdict:
    return worst(finding.verdict for finding in judge(node, target))


def judge(node: ir.Node, target: Target) -> list[Finding]:
    """Every rule that the node breaks. Where one says no, the uncertain ones are beside the point."""
    precision = target.policy.of(node)
    violations = _violations(node, precision, target.tensorrt)
    broken = [violation for violation in violations if violation.rule.holds_for(target, precision)]
    answer = worst(rule.verdict for rule, _ in broken)
    return [rule.finding(node, found) for rule, found in dict.fromkeys(broken) if rule.verdict == answer]


def _violations(node: ir.Node, precision: Precision, tensorrt: Version) -> Iterator[Violation]:
    if node.domain not in RUNTIME_DOMAINS:
        yield Violation(limits.CUSTOM_OPERATOR, f"custom operator {node.domain}::{node.op_type}")
    elif node.domain:
        yield Violation(limits.OPERATOR, f"{node.domain}::{node.op_type}")
    elif node.op_type in ops.CONTROL_FLOW:
        yield Violation(limits.CONTROL_FLOW, f"control flow ({node.op_type})")
    elif node.op_type in ops.QDQ:
        yield Violation(limits.QDQ, node.op_type)
    elif node.op_type == "Identity":
        yield Violation(limits.PASS_THROUGH, f"output {node.outputs[0].name!r} is a constant or a copy")
    elif node.op_type in ops.MATRIX_PRODUCTS:
        dense = query.is_constant(node.inputs[1])
        yield Violation(limits.DENSE, node.op_type) if dense else Violation(limits.MATMUL, "the right side is computed")
    elif node.version or (node.op_type not in _CHECKS and not _is_cast_of_comparison(node)):
        yield Violation(limits.OPERATOR, node.op_type + (f" of opset {node.version}" if node.version else ""))
    elif malformed := next(_form(node), None):
        yield malformed
        yield from _sizes(node) if malformed.rule is limits.RANK else ()
    else:
        yield from _sizes(node)
        yield from _fp16_range(node)
        if (lowering := lowering_of(node, tensorrt)) and lowering.rule:
            yield Violation(lowering.rule, lowering.condition or node.op_type)
        if node.op_type in _LATE:
            yield from (Violation(rule, node.op_type) for rule in (limits.LATE_OPERATOR, limits.UNPROVEN_OPERATOR))
        yield from _CHECKS.get(node.op_type, _unlimited)(node, precision)


def _is_cast_of_comparison(node: ir.Node) -> bool:
    return node.op_type == "Cast" and query.made_by(node.inputs[0], *ops.COMPARISONS) is not None


def _tensors(node: ir.Node) -> list[ir.Value]:
    """What the DLA would read and write as feature maps."""
    read = query.activations(node) if node.op_type in _MANY_OPERANDS else query.activations(node)[:1]
    return [*read, node.outputs[0], *(value for value in node.outputs[1:] if value.uses() or value.is_graph_output())]


def _form(node: ir.Node) -> Iterator[Violation]:
    """The violations of what the other checks take for granted: static float tensors of rank 4."""
    tensors = _tensors(node)
    if any(query.static_shape(value) is None for value in tensors):
        yield Violation(limits.STATIC_SHAPE, "its shape is not known before it runs")
    for value in tensors:
        if value.dtype != ir.DataType.FLOAT and not query.made_by(value, *ops.COMPARISONS):
            yield Violation(limits.DATA_TYPE, f"a tensor of type {str(value.dtype).lower()}")
    if node.op_type not in (*ops.COMPARISONS, "Cast") and any(
        query.made_by(value, *ops.COMPARISONS) for value in tensors
    ):
        yield Violation(limits.DATA_TYPE, "a tensor of type bool")
    for value in tensors:
        if len(query.dims(value)) != 4:
            yield Violation(limits.RANK, f"a tensor of shape {shape_text(query.dims(value))}")
    if node.op_type not in _MANY_OPERANDS and query.activations(node) != [node.inputs[0]]:
        yield Violation(limits.CONSTANT_PARAMETERS, "a parameter is computed at run time")


def _sizes(node: ir.Node) -> Iterator[Violation]:
    for shape in dict.fromkeys(map(query.dims, _tensors(node))):
        yield from limits.DIMENSION.check("a dimension of", max(shape[-3:], default=1))
        yield from limits.BATCH.check("batch", math.prod(shape[:-3]))
        yield from limits.XAVIER_BATCH.check("batch", math.prod(shape[:-3]))


def _fp16_range(node: ir.Node) -> Iterator[Violation]:
    for numbers in map(query.constant, node.inputs if node.op_type in _WITH_WEIGHTS else ()):
        if numbers is not None and (peak := query.max_abs(numbers)) > limits.FP16_RANGE.high:
            yield Violation(limits.FP16_RANGE, f"a constant of magnitude {peak:.3g}")


def _unlimited(node: ir.Node, precision: Precision) -> Iterator[Violation]:
    yield from ()


def _clip(node: ir.Node, precision: Precision) -> Iterator[Violation]:
    low, high = query.clip_bounds(node)
    if low != 0 or high not in limits.CLIP_MAX:
        yield Violation(limits.CLIP_MAX, f"bounds {low} and {high}")


def _batch_norm(node: ir.Node, precision: Precision) -> Iterator[Violation]:
    if query.attribute(node, "training_mode"):
        yield Violation(limits.TRAINING_MODE, "training_mode=1")


def _arithmetic(node: ir.Node, precision: Precision) -> Iterator[Violation]:
    result = query.dims(node.outputs[0])
    shapes = [query.dims(value) for value in query.activations(node)]
    for shape in shapes:
        if shape != result:
            per_channel = result in shapes and shape[0] == result[0] and shape[2:] == (1, 1)
            found = f"{shape_text(shape)} is broadcast to {shape_text(result)}"
            yield Violation(limits.CHANNEL_BROADCAST if per_channel else limits.BROADCAST, found)
    if node.op_type == "Min":
        yield Violation(limits.MIN, "Min")
    if node.op_type in ("Div", "Pow"):
        yield Violation(limits.FP16_DIV_POW, node.op_type)


def _comparison(node: ir.Node, precision: Precision) -> Iterator[Violation]:
    yield from _arithmetic(node, precision)
    if node.op_type == "Equal":
        yield Violation(limits.FP16_EQUAL, "Equal in FP16")
    result = node.outputs[0]
    casts = (reader.op_type == "Cast" and reader.outputs[0].dtype == ir.DataType.FLOAT for reader in result.consumers())
    if result.is_graph_output() or not all(casts):
        yield Violation(limits.COMPARISON_CAST, "a result of type bool")


def _concat(node: ir.Node, precision: Precision) -> Iterator[Violation]:
    if query.axis_of(node) != 1:
        yield Violation(limits.CONCAT_AXIS, f"axis {query.axis_of(node)} ({'NCHW'[query.axis_of(node)]} of NCHW)")
    if len(node.inputs) < 2:
        yield Violation(limits.CONCAT_INPUTS, "one input")


def _slice(node: ir.Node, precision: Precision) -> Iterator[Violation]:
    yield Violation(limits.XAVIER_LAYER, node.op_type)
    before, after = query.dims(node.inputs[0])[0], query.dims(node.outputs[0])[0]
    if before != after:
        yield Violation(limits.SLICE_BATCH, f"batch {before} becomes {after}")
    steps = query.constant(query.optional_input(node, 4))
    if steps is not None and np.any(steps != 1):
        yield Violation(limits.SLICE_STEP, f"steps {steps.tolist()}")
    if cuts := cuts_off_grid(node):
        yield Violation(limits.SLICE_GRID, f"a cut at channel {cuts[0]}")


def cuts_off_grid(node: ir.Node) -> list[int]:
    """Where a Slice or Split of an image cuts through one of the blocks of channels that DLA stores together."""
    if node.op_type == "Slice":
        kept = query.slice_ranges(node)[1]
        cuts = [min(kept, default=0), max(kept, default=-1) + 1]
    else:
        cuts = [stop for _, stop in end_to_end(node.outputs)] if query.axis_of(node) == 1 else []
    return [cut for cut in cuts if cut % limits.CHANNEL_GRID and cut != query.dims(node.inputs[0])[1]]


def _pad(node: ir.Node, precision: Precision) -> Iterator[Violation]:
    mode, fill = query.attribute(node, "mode"), query.constant(query.optional_input(node, 2))
    if mode == "constant" and (fill is None or not fill.any()):
        yield Violation(limits.PAD_FILL, "Pad")
    elif mode != "constant":
        yield Violation(limits.PAD_MODE, f"mode {mode}")


def _shuffle(node: ir.Node, precision: Precision) -> Iterator[Violation]:
    yield Violation(limits.XAVIER_LAYER, node.op_type)
    before, after = query.dims(node.inputs[0]), query.dims(node.outputs[0])
    if before[0] != after[0] or (node.op_type == "Transpose" and permutation(node)[0]):
        yield Violation(limits.SHUFFLE_BATCH, f"{shape_text(before)} becomes {shape_text(after)}")
    for neighbour in (*node.predecessors(), *node.successors()):
        if neighbour.op_type in ops.SLICE_OR_CONCAT:
            found = f"{node.op_type} next to a {neighbour.op_type}"
            yield from (Violation(rule, found) for rule in (limits.SHUFFLE_NEIGHBOUR, limits.SHUFFLE_NEIGHBOUR_11))


def _resize(node: ir.Node, precision: Precision) -> Iterator[Violation]:
    mode = query.attribute(node, "mode")
    modes = (mode, query.attribute(node, "coordinate_transformation_mode"), query.attribute(node, "nearest_mode"))
    modes_that_count = modes if mode == "nearest" else modes[:2]
    if modes_that_count not in limits.RESIZE_MODES:
        yield Violation(limits.RESIZE_MODE, "/".join(modes_that_count))
    scales = query.constant(query.optional_input(node, 2))
    if scales is None or not scales.size:
        yield Violation(limits.RESIZE_SIZES, "it is given by sizes")
        scales = np.divide(query.dims(node.outputs[0]), query.dims(node.inputs[0]))
    if np.any(scales[:2] != 1) or np.any(scales % 1):
        yield Violation(limits.RESIZE_SCALES, f"scales {', '.join(f'{scale:.4g}' for scale in scales)}")
    elif mode != "cubic":
        limit = limits.RESIZE_NEAREST if mode == "nearest" else limits.RESIZE_LINEAR
        yield from limit.check("factors", *map(int, scales[2:]))


def _softmax(node: ir.Node, precision: Precision) -> Iterator[Violation]:
    yield Violation(limits.SOFTMAX_XAVIER, "Softmax")
    shape, axis = query.dims(node.inputs[0]), query.axis_of(node)
    if axis == 0:
        yield Violation(limits.SOFTMAX_AXIS, "axis 0")
    if shape[0] > 1 or is_approximate(node):
        yield Violation(limits.SOFTMAX_VECTOR, f"shape {shape_text(shape)}")
    if is_approximate(node):
        yield from limits.SOFTMAX_LENGTH.check("length", shape[axis])
    for reader in node.successors():
        if reader.op_type in ops.SLICE_OR_CONCAT:
            yield Violation(limits.SOFTMAX_NEIGHBOUR, f"Softmax before a {reader.op_type}")


def is_approximate(node: ir.Node) -> bool:
    """Whether it is a Softmax over a map. DLA computes one exactly only along a lone vector."""
    return node.op_type == "Softmax" and any(
        side > 1 for axis, side in enumerate(query.dims(node.inputs[0])) if axis not in (0, query.axis_of(node))
    )


def _lrn(node: ir.Node, precision: Precision) -> Iterator[Violation]:
    if (size := query.attribute(node, "size")) not in limits.LRN_SIZES:
        yield Violation(limits.LRN_SIZE, f"size {size}")


def cbuf_banks(channels: int, kernel: Sequence[int], width: int, dilation_h: int, precision: Precision) -> int:
    """NVIDIA's estimate of the buffer that a Conv needs: one kernel, and the input rows under it."""
    pixel_bytes = channels * ELEMENT_BYTES[precision]
    weight_banks = ceil_div(pixel_bytes * kernel[0] * kernel[1], _BANK_BYTES)
    row_entries = ceil_div(ceil_div(pixel_bytes, _ATOM_BYTES) * width, _ATOMS_PER_ENTRY)
    return weight_banks + ceil_div(row_entries * ((kernel[0] - 1) * dilation_h + 1), _ENTRIES_PER_BANK)


def _conv(node: ir.Node, precision: Precision) -> Iterator[Violation]:
    kernel, strides, dilations, pads = query.window(node)
    yield from limits.CONV_KERNEL.check("kernel", *kernel)
    yield from limits.CONV_STRIDE.check("stride", *strides)
    yield from limits.CONV_DILATION.check("dilation", *dilations)
    yield from limits.CONV_PAD.check("pad", max(pads))
    if any(pad >= side for pad, side in zip(pads, kernel * 2, strict=True)):
        yield Violation(limits.CONV_PAD_KERNEL, f"pads {list(pads)} on kernel {shape_text(kernel)}")

    _, channels, _, width = query.dims(node.inputs[0])
    groups = query.attribute(node, "group")
    banks = cbuf_banks(channels, kernel, width, dilations[0], precision)
    group_banks = cbuf_banks(channels // groups, kernel, width, dilations[0], precision)
    if banks >= limits.CBUF_BANKS.high:
        uncertain = limits.CBUF_FULL if banks == limits.CBUF_BANKS.high else limits.CBUF_GROUPS
        rule = uncertain if group_banks in limits.CBUF_BANKS else limits.CBUF_BANKS
        yield Violation(rule, f"{banks} banks (kernel {shape_text(kernel)} on {channels} channels, {width} wide)")


def why_not_hwc4(channels: int, readers: Sequence[ir.Node]) -> str | None:
    """The reason, if any, why an input that these layers read cannot be dla_hwc4."""
    if channels not in HWC4_CHANNELS:
        return f"it has {channels} channels, not 1, 3 or 4"
    if len(readers) != 1 or readers[0].op_type != "Conv":
        return "its one reader must be a convolution"
    if query.attribute(readers[0], "group") not in limits.HWC4_GROUPS:
        return "its convolution has too many groups"
    return "its convolution is dilated" if max(query.attribute(readers[0], "dilations") or (1,)) > 1 else None


def _conv_transpose(node: ir.Node, precision: Precision) -> Iterator[Violation]:
    kernel, strides, dilations, pads = query.window(node)
    for limit, what, sides in ((limits.DECONV_KERNEL, "kernel", kernel), (limits.DECONV_STRIDE, "stride", strides)):
        if not (min(sides) == 1 and max(sides) in limits.DECONV_LONG_SIDES):
            yield from limit.check(what, *sides)
        if sides[0] == sides[1] and sides[0] in limits.DECONV_SQUARE:
            yield Violation(limits.DECONV_SQUARE, f"{what} {shape_text(sides)}")
    if any(pads):
        yield Violation(limits.DECONV_PAD if max(strides) > 1 else limits.DECONV_PAD_STRIDE_1, f"pads {list(pads)}")
    if (groups := query.attribute(node, "group")) > 1:
        yield Violation(limits.DECONV_GROUP, f"{groups} groups")
    if max(dilations) > 1:
        yield Violation(limits.DECONV_DILATION, f"dilation {shape_text(dilations)}")


def _pool(node: ir.Node, precision: Precision) -> Iterator[Violation]:
    kernel, strides, _, pads = query.window(node)
    yield from limits.POOL_WINDOW.check("window", *kernel)
    yield from limits.POOL_STRIDE.check("stride", *strides)
    yield from limits.POOL_PAD.check("pad", max(pads))
    if node.op_type == "AveragePool" and any(pads) and not query.attribute(node, "count_include_pad"):
        yield Violation(limits.POOL_COUNT_PAD, f"pads {list(pads)} with count_include_pad=0")
    if query.attribute(node, "ceil_mode"):
        yield Violation(limits.POOL_CEIL_MODE, "ceil_mode=1")


_CHECKS: dict[str, Callable[[ir.Node, Precision], Iterator[Violation]]] = {
    **dict.fromkeys(("Relu", "LeakyRelu", "Sigmoid", "Tanh", "PRelu", "Abs", *_LATE), _unlimited),
    **dict.fromkeys(ops.DLA_ARITHMETIC, _arithmetic),
    **dict.fromkeys(ops.COMPARISONS, _comparison),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _pool,
    "AveragePool": _pool,
    "Clip": _clip,
    "BatchNormalization": _batch_norm,
    "Concat": _concat,
    "Slice": _slice,
    "Split": _slice,
    "Pad": _pad,
    "Reshape": _shuffle,
    "Transpose": _shuffle,
    "Resize": _resize,
    "Softmax": _softmax,
    "LRN": _lrn,
}
OPERATORS = tuple(sorted(_CHECKS))
"""Those that can run on DLA, within their rules."""
