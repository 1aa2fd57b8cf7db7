"""FP16 outputs of an INT8 loadable. The layer that writes one runs in FP16, where a convolution is far slower.

So a scale of 1 writes it, and the convolution stays in INT8. Equalization can then give each channel an INT8 range of
its own, which that scale undoes. It favours the large channels, so boxes in pixels beside scores keep their FP16 layer.
"""

import functools

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler import cost
from dla_toolkit.compiler.ir.query import dims, name_of, origins, set_origins
from dla_toolkit.compiler.numerics.int8_model import layer_nodes
from dla_toolkit.compiler.precision_policy import PrecisionPolicy
from dla_toolkit.compiler.rewrites.builders import bias_of, parameter
from dla_toolkit.compiler.rewrites.speed.tuner import Tuner
from dla_toolkit.compiler.timing.layers import layers_of
from dla_toolkit.loadable.layout import Precision
from dla_toolkit.types import Array

_REMEDY = "keep it in INT8, and let a scale write the FP16 output"
_UNLIKE_RATIO = 32.0


def scale_into_fp16(tuner: Tuner, output: ir.Value) -> None:
    """Puts the scale after the output's convolution, if that wins."""
    layer = layer_nodes(maker) if (maker := output.producer()) else []
    if not layer or layer[0].op_type != "Conv" or tuner.precision(layer[0]) != "int8" or output.uses():
        return
    kernels = parameter(layer[0], 1).reshape(dims(output)[1], -1)
    gains = np.linalg.norm(kernels, axis=1) + np.abs(bias_of(layer[0]))
    if gains.max() > _UNLIKE_RATIO * gains.min():
        return
    tuner.place = None
    _unit_scale(tuner, output)
    scale_ms = _ms(tuner.added[-1:], "fp16")
    tuner.prune(tuner.added[-1])
    if cost.wins(_ms(layer, "int8") + scale_ms, _ms(layer, "fp16")):
        tuner.insert_after(output, functools.partial(_unit_scale, tuner))
        # It stands for none of the user's layers: a report that named the convolution would say that it is FP16.
        set_origins(tuner.added[-1], [name_of(tuner.added[-1])])
        tuner.note(origins(layer[0]), _REMEDY)


def _unit_scale(tuner: Tuner, x: ir.Value) -> ir.Value:
    ones = np.ones(dims(x)[1], np.float32)
    return tuner.add("BatchNormalization", x, ones, ones * 0, ones * 0, ones, epsilon=0.0)


def _ms(nodes: list[ir.Node], precision: Precision) -> Array:
    return cost.plausible_ms(layers_of(nodes, PrecisionPolicy(precision)))
