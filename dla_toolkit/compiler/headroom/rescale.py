"""Stores tensors that are too large or too small for FP16 times a power of two, which changes no result.

The weights before and after make up for it, as in cross-layer equalization, whose channel classes this uses.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.headroom.scan import LARGEST, SAFE_PEAK, Peak
from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.query import name_of
from dla_toolkit.compiler.numerics.int8_model import with_fp16
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.quantize.equalization.factors import FIXED, absorbs_factors, channel_classes, rescale
from dla_toolkit.types import Array

_SMALL_PEAK = 2.0**-12
"""Under this, most of a tensor is subnormal in FP16."""
_SHRUNK_PEAK = 2.0**13
_GROWN_PEAK = 2.0**-4
"""Both leave room for other data, and move the weights no further than that needs."""
_SMALLEST_WEIGHTS = 2.0**-16


class Rescaled(NamedTuple):
    """A plan that computes the same, its tensors' peaks, and the names that the rescaled ones had."""

    plan: Plan
    peaks: dict[str, Peak]
    names: list[str]


def rescale_for_fp16(plan: Plan, peaks: Mapping[str, Peak]) -> Rescaled:
    """A rescaled copy of the plan. A loadable's inputs and outputs, and what a Sigmoid or Clip reads, stay."""
    result = Rescaled(dataclasses.replace(plan, parts=list(plan.parts)), dict(peaks), [])
    if all(_factor(peak.magnitude) == 1 for peak in peaks.values()):
        return result
    for index, part in enumerate(plan.parts):
        if isinstance(part, DlaGraph):
            result.plan.parts[index] = _rescale_part(part, result)
    for renamings in ("aliases", "reordered"):
        kept = {gone: name for gone, name in getattr(plan, renamings).items() if name not in result.names}
        setattr(result.plan, renamings, kept)
    return result


def _factor(peak: float) -> float:
    if not (SAFE_PEAK < peak < math.inf or 0 < peak < _SMALL_PEAK):
        return 1.0
    return 2.0 ** math.floor(math.log2((_SHRUNK_PEAK if peak > 1 else _GROWN_PEAK) / peak))


def _rescale_part(part: DlaGraph, result: Rescaled) -> DlaGraph:
    part = dataclasses.replace(part, model=part.model.clone())
    graph = part.model.graph
    classes = channel_classes(with_fp16(part, map(name_of, graph), ()))
    class_peaks = np.zeros(1 + max(found.max() for found in classes.values()))
    for value, found in classes.items():
        np.maximum.at(class_peaks, found, result.peaks.get(name_of(value), Peak()).magnitude)
    by_class = np.array(list(map(_factor, class_peaks)))
    by_class[FIXED] = 1.0
    while spoilt := _spoilt_by({value: by_class[found] for value, found in classes.items()}, graph):
        by_class[np.concatenate([classes[value] for value in spoilt])] = 1.0
    factors = {value: by_class[found] for value, found in classes.items() if np.any(by_class[found] != 1)}
    editor = Editor(part.model)
    rescale(editor, factors)
    for value, factor in factors.items():
        # A tensor keeps its name only while it keeps its values.
        result.names.append(name := editor.rename(value, f"{value.name}/rescaled"))
        if peak := result.peaks.get(name):
            result.peaks[name_of(value)] = peak._replace(magnitude=peak.magnitude * float(factor.max()))
    return part


def _spoilt_by(factors: Mapping[ir.Value, Array], graph: ir.Graph) -> list[ir.Value]:
    """The tensors whose factors would take some layer's weights or bias out of FP16's range."""
    spoilt = []
    for node in filter(absorbs_factors, graph):
        ends = [query.operand(node), node.outputs[0]]
        before, after = (factors[value] for value in ends)
        if changed := [value for value in ends if np.any(factors[value] != 1)]:
            is_norm = node.op_type == "BatchNormalization"
            constants = (query.constant(query.optional_input(node, index)) for index in (1, 2))
            weights, bias = (
                0.0 if numbers is None else query.max_abs(numbers)
                for numbers in (query.scale_and_shift(node) if is_norm else constants)
            )
            largest = weights * after.max() / before.min()
            if max(largest, bias * after.max()) > LARGEST or largest < min(weights, _SMALLEST_WEIGHTS):
                spoilt += changed
    return spoilt
