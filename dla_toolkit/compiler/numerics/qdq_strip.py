"""Takes the Q/DQ nodes out of a model from QAT or another PTQ tool, and keeps their scales."""

import logging
import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from dla_toolkit._util.text import names_text
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.intervals import Interval
from dla_toolkit.compiler.ir.ops import INTEGER_OPERATORS, MOVES_CODES, QDQ
from dla_toolkit.compiler.ir.query import attribute, name_of, operand, optional_input, sole_consumer
from dla_toolkit.compiler.numerics.implied_clips import ImpliedClips
from dla_toolkit.compiler.numerics.int8_model import MAX_CODE
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.precision_policy import PrecisionPolicy
from dla_toolkit.errors import InputError
from dla_toolkit.types import Array

log = logging.getLogger(__name__)

_CODE_LIMITS = {"int8": (-128, 127), "uint8": (0, 255), "int16": (-32768, 32767), "uint16": (0, 65535)}


class _Grid(NamedTuple):
    """The real values that a QuantizeLinear can express, and the symmetric INT8 scale that covers them."""

    ends: Interval
    scale: float
    is_native: bool


def strip_qdq(model: ir.Model, options: ModelOptions | None = None, *, announce: bool = False) -> dict[str, float]:
    """Makes the model a float one, in place. Returns the symmetric INT8 scale of each activation that was quantized.

    With a build's `options`, each range's saturation stays as a Clip unless that build has it anyway. Without them all
    saturation goes, which suits only our own Q/DQ models.
    """
    _refuse_integer_operators(model.graph)
    if not any(node.op_type in QDQ for node in model.graph):
        return {}
    editor = Editor(model)
    for node in model.graph:
        if node.op_type == "DequantizeLinear" and (weights := _evaluate(node.outputs[0])) is not None:
            editor.place = node
            editor.replace(node.outputs[0], editor.constant(weights, f"{name_of(node.outputs[0])}/float"))
    RemoveUnusedNodesPass()(model)
    found: list[tuple[ir.Value, _Grid]] = []
    clips = ImpliedClips(model, editor)
    for node in model.graph:
        if node.op_type == "QuantizeLinear":
            grid, value = _grid(node), operand(node)
            if options and 0 < grid.scale < math.inf and not _is_picture(value, options):
                value = clips.mark(node, grid.ends, grid.scale)
            found.append((value, grid))
            _bypass(editor, node.outputs[0], value)
        elif node.op_type == "DequantizeLinear":
            raise InputError(
                f"Tensor {name_of(operand(node))!r} arrives as integers. Export the model with float inputs, and "
                "with a QuantizeLinear before each DequantizeLinear."
            )
    RemoveUnusedNodesPass()(model)
    if options:
        clips.settle(PrecisionPolicy.from_options(options))
    grids: dict[ir.Value, list[_Grid]] = {}
    for value, grid in found:
        for holder in clips.holders(value):
            grids.setdefault(holder, []).append(grid)
    if announce:
        _notice_changes(grids, clips.costly)
    return {name_of(value): max(grid.scale for grid in found) for value, found in grids.items()}


def _is_picture(value: ir.Value, options: ModelOptions) -> bool:
    """Whether the value is a picture input, which ends at black and white and must go straight to its convolution."""
    asked = options.io_format("input")
    takes_pixels = options.preprocessing() is not None or (asked is not None and asked.format == "dla_hwc4")
    return takes_pixels and value.graph is not None and value in value.graph.inputs[:1]


def _refuse_integer_operators(graph: ir.Graph) -> None:
    for node in graph:
        if node.op_type.startswith("QLinear") or node.op_type in INTEGER_OPERATORS:
            raise InputError(
                f"Node {name_of(node)!r} is a {node.op_type}: the model was quantized into integer operators, which "
                "DLA's compiler does not take. Give the float model, or quantize it statically into Q/DQ nodes "
                "(in ONNX Runtime, quantize_static with quant_format=QuantFormat.QDQ)."
            )


def _evaluate(value: ir.Value | None) -> Array | None:
    """A constant's numbers, through the few operators that exporters put between it and its layer."""
    if value is None:
        return None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return tensor.numpy()
    node = value.producer()
    if node is None or node.op_type not in ("Identity", "Cast", "Clip", *QDQ):
        return None
    numbers = _evaluate(node.inputs[0])
    if numbers is None or node.op_type == "Identity":
        return numbers
    if node.op_type == "Cast":
        return numbers.astype(ir.DataType(attribute(node, "to")).numpy())
    if node.op_type == "Clip":
        clipped: Array = np.clip(numbers, _evaluate(optional_input(node, 1)), _evaluate(optional_input(node, 2)))
        return clipped
    scale, zero = _parameters(node)
    along_axis = np.ones(numbers.ndim, int)
    if scale.size > 1:
        along_axis[attribute(node, "axis", 1)] = -1
    offset = zero.astype(np.float32).reshape(along_axis if zero.size > 1 else ())
    if node.op_type == "DequantizeLinear":
        steps = numbers.astype(np.float32) - offset
        return np.asarray(steps * _usable(node, scale.reshape(along_axis), steps), scale.dtype)
    codes = np.rint(numbers / _usable(node, scale.reshape(along_axis), numbers)) + offset
    return np.asarray(np.clip(codes, *_limits(node, zero)), zero.dtype)


def _usable(node: ir.Node, scale: Array, numbers: Array) -> Array:
    """A constant's scale. That of a pruned channel, which is all zero, is not needed and may be anything."""
    is_bad = (scale == 0) | ~np.isfinite(scale)
    if is_bad.any() and (is_bad & (numbers != 0)).any():
        raise InputError(
            f"An INT8 scale of tensor {name_of(operand(node))!r} is zero, NaN or infinite (in "
            f"{name_of(operand(node, 1))!r}). Quantize the model again, or give the float model."
        )
    return np.where(is_bad, np.ones_like(scale), scale)


def _parameters(node: ir.Node) -> tuple[Array, Array]:
    """The scale and the zero point, whose type is that of the codes."""
    scale, zero = _evaluate(node.inputs[1]), _evaluate(optional_input(node, 2))
    if optional_input(node, 2) is None:
        zero = np.zeros((), ir.DataType(attribute(node, "output_dtype") or ir.DataType.UINT8).numpy())
    if scale is None or zero is None or attribute(node, "block_size"):
        raise InputError(
            f"Node {name_of(node)!r} needs a constant scale and zero point, for the tensor or for each channel. "
            "Export with constant folding and without blocks, or give the float model."
        )
    return scale, zero


def _limits(node: ir.Node, zero: Array) -> tuple[int, int]:
    if zero.dtype.name not in _CODE_LIMITS:
        raise InputError(f"Node {name_of(node)!r} quantizes to {zero.dtype}, but DLA has INT8. Give the float model.")
    return _CODE_LIMITS[zero.dtype.name]


def _grid(quantize: ir.Node) -> _Grid:
    scale, zero = _parameters(quantize)
    first, last = (limit - zero.astype(np.float64) for limit in _code_limits(quantize, zero))
    with np.errstate(invalid="ignore"):
        ends = Interval(float(np.min(first * scale)), float(np.max(last * scale)))
    if np.all((first >= -MAX_CODE - 1) & (last <= MAX_CODE + 1)):
        return _Grid(ends, float(scale.max()), scale.size == 1)
    return _Grid(ends, float(np.float32(ends.peak / MAX_CODE)), False)


def _code_limits(quantize: ir.Node, zero: Array) -> tuple[float, float]:
    """The first and last code: those of the type, unless a Clip narrows them, as it does for fewer than 8 bits."""
    first, last = map(float, _limits(quantize, zero))
    node = quantize
    while reader := sole_consumer(node.outputs[0], "Cast", "Clip"):
        node = reader
        if node.op_type == "Clip":
            low, high = (_evaluate(optional_input(node, index)) for index in (1, 2))
            first = first if low is None else max(first, low.item())
            last = last if high is None else min(last, high.item())
    return first, last


def _bypass(editor: Editor, codes: ir.Value, real: ir.Value) -> None:
    """Lets `real` stand for the codes, as far as the DequantizeLinear nodes that they reach."""
    if codes.is_graph_output():
        raise InputError(f"Output {name_of(codes)!r} holds INT8 codes. Export the model with float outputs.")
    for reader in codes.consumers():
        result = reader.outputs[0]
        if reader.op_type == "DequantizeLinear":
            _join(editor, reader, real)
        elif reader.op_type in ("Cast", "Clip"):
            _bypass(editor, result, real)
        elif reader.op_type in MOVES_CODES:
            reader.replace_input_with(0, real)
            result.type = real.type
            _bypass(editor, result, result)
        else:
            raise InputError(f"Node {name_of(reader)!r} computes on INT8 codes. Give a Q/DQ model or the float one.")


def _join(editor: Editor, dequantize: ir.Node, real: ir.Value) -> None:
    result = dequantize.outputs[0]
    if result.is_graph_output():
        if real.producer() is None or real.is_graph_output():
            editor.place = dequantize
            real = editor.add("Identity", real)
        editor.swap_names(real, result)
        real.type, real.shape = result.type, result.shape
    result.replace_all_uses_with(real, replace_graph_outputs=True)
    editor.graph.remove(dequantize, safe=True)


def _notice_changes(grids: dict[ir.Value, list[_Grid]], costly_clips: list[ir.Value]) -> None:
    if costly_clips:
        log.warning(
            "%s saturate where INT8 on DLA would not, so each gets a Clip, which takes several layers. Symmetric "
            "ranges, equal at each Add and Concat, need none, and neither does the float model with calibration data.",
            names_text(map(name_of, costly_clips), 3),
        )
    if widened := [name_of(value) for value, found in grids.items() if not all(grid.is_native for grid in found)]:
        log.warning(
            "DLA has one symmetric scale for each activation, and no zero points. %s now have the symmetric range "
            "that covers theirs, in steps up to twice as coarse.",
            names_text(widened, 3),
        )
    if unequal := [name_of(value) for value, found in grids.items() if len({grid.scale for grid in found}) > 1]:
        log.info(
            "The model quantizes %s with several scales; DLA stores each once, at the largest.", names_text(unequal)
        )
