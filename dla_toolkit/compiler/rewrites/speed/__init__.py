"""Exact rewrites that make a part that fits faster. docs/rewrites.md lists them, and says how one is chosen."""

import dataclasses

import onnx_ir as ir

from dla_toolkit.compiler.ir.query import origins
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.rewrites.driver import Rewritten
from dla_toolkit.compiler.rewrites.speed import concats, linear, outputs, pixels, slices
from dla_toolkit.compiler.rewrites.speed.tuner import Speedup, Tuner
from dla_toolkit.compiler.rules import Target

PASSES: tuple[tuple[Speedup, ...], ...] = (
    (linear.merge_branches, linear.merge_consecutive, linear.merge_selection),
    (concats.sum_in_weights, concats.join_siblings, concats.extend_concat),
    (pixels.in_squares,),
    (pixels.in_pairs,),
    (slices.read_whole, slices.split_convolution),
    (concats.align_concat, concats.scale_before_concat),
)
"""Each entry is one pass, and its rewrites compete for each node."""
_NEW_WEIGHTS = (linear.merge_branches, linear.merge_consecutive, linear.merge_selection, concats.sum_in_weights)


def rewrite_for_speed(model: ir.Model, target: Target, options: ModelOptions, *, is_quantized: bool) -> Rewritten:
    """Rewrite in place a part that the rules accept. Its inputs and outputs keep their names and shapes.

    A model that `is_quantized` already was tuned for its weights' steps, and may rely on a tensor's saturation.
    """
    tuner, before = Tuner(model, target, options), set(model.graph)
    for speedups in PASSES:
        tuner.tune([entry for entry in speedups if not (is_quantized and entry in _NEW_WEIGHTS)])
    asked = options.io_format("output")
    is_equalized = options.repair and options.calibration_cache is None and not is_quantized
    if asked and asked.precision == "fp16" and is_equalized:
        for output in list(model.graph.outputs):
            outputs.scale_into_fp16(tuner, output)
    sped_up = frozenset(name for node in model.graph if node not in before for name in origins(node))
    return dataclasses.replace(tuner.result(), sources=tuner.sources, sped_up=sped_up)
