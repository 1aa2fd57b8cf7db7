"""A DLA part as each TensorRT wants it: with flags and ranges (8 and 10), or with types in the ONNX file (11)."""

import logging

import onnx
import onnx_ir as ir

from dla_toolkit.compiler.backends.tensorrt.half import convert_to_fp16
from dla_toolkit.compiler.backends.tensorrt.process import WeakTyping
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.query import made_by, name_of, operand, sole_consumer
from dla_toolkit.compiler.numerics.int8_model import (
    MAX_CODE,
    fused_activation,
    int8_policy,
    silu_input,
    tensors,
    with_unstored_scales,
)
from dla_toolkit.compiler.numerics.qdq_insert import insert_qdq
from dla_toolkit.compiler.numerics.qdq_strip import strip_qdq
from dla_toolkit.compiler.plan import DlaGraph

log = logging.getLogger(__name__)

_OPSET_OF_FP16_SCALES = 19
_IR_VERSION_OF_FP16_SCALES = 9


def weakly_typed(graph: DlaGraph) -> tuple[ir.Model, WeakTyping]:
    """The part for TensorRT 8 and 10: a model without Q/DQ nodes, and its ranges.

    The model stays float32. Its weights are already rounded, so TensorRT's own rounding of them changes nothing.
    """
    model = graph.model.clone()
    scales = strip_qdq(model)
    scales.update((io.name, io.scale) for io in graph.inputs + graph.outputs if io.scale)
    scales = with_unstored_scales(model, scales, int8_policy(graph)) if scales else {}
    return model, WeakTyping(
        int8=bool(scales),
        ranges={name: MAX_CODE * scale for name, scale in scales.items()},
        made_in_fp16={name_of(v): int8_policy(graph).of(n) == "fp16" for n in model.graph for v in n.outputs},
    )


def strongly_typed(graph: DlaGraph) -> ir.Model:
    model = graph.model.clone()
    if graph.is_quantized:
        log.warning(
            "INT8 on TensorRT 11 is experimental: NVIDIA does not say where a standalone loadable's Q/DQ nodes go. "
            "Check the result with `verify`."
        )
        insert_qdq(model, _unstored_scales(graph))
        model = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), _OPSET_OF_FP16_SCALES))
        model.ir_version = max(model.ir_version, _IR_VERSION_OF_FP16_SCALES)
        _expose_codes(model, {io.name for io in graph.inputs + graph.outputs if io.scale})
    convert_to_fp16(model)
    return model


def _unstored_scales(graph: DlaGraph) -> dict[str, float]:
    """Scales for the INT8 tensors that fusion keeps from being stored.

    Every tensor of an INT8 region needs a scale. Here each really rounds, so a Sigmoid's must suit 0 to 1.

    A convolution that is to fuse with its Add gets none: in a Q/DQ model, that is how one asks for it.
    """
    model = graph.model.clone()
    stored = strip_qdq(model)
    wanted = with_unstored_scales(model, stored, int8_policy(graph))
    return {
        name_of(value): 1 / MAX_CODE if silu_input(value) else wanted[name_of(value)]
        for value in tensors(model.graph)
        if name_of(value) in wanted and name_of(value) not in stored and (silu_input(value) or fused_activation(value))
    }


def _expose_codes(model: ir.Model, names: set[str]) -> None:
    """Make these inputs and outputs INT8, by dropping the outer half of their Q/DQ pairs."""
    editor, graph = Editor(model), model.graph
    for value in graph.inputs:
        if name_of(value) in names and (quantize := sole_consumer(value, "QuantizeLinear")):
            quantize.outputs[0].replace_all_uses_with(value)
            graph.remove(quantize, safe=True)
            value.type = ir.TensorType(ir.DataType.INT8)
    for index, value in enumerate(graph.outputs):
        if name_of(value) in names and (dequantize := made_by(value, "DequantizeLinear")):
            graph.outputs[index] = codes = operand(dequantize)
            editor.swap_names(codes, value)
            codes.type, codes.shape = ir.TensorType(ir.DataType.INT8), value.shape
            if not value.uses():
                graph.remove(dequantize, safe=True)
