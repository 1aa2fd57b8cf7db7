"""Imported scales: those of a calibration cache or a Q/DQ model (from QAT or PTQ), and what follows from them."""

import logging
import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text
from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.ops import COMMUTES_WITH_SATURATION, CONVOLUTIONS, NO_LARGER
from dla_toolkit.compiler.numerics import int8_model
from dla_toolkit.compiler.numerics.int8_model import MAX_CODE
from dla_toolkit.compiler.numerics.qdq_insert import output_axis
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.quantize.bounds import bound, gate_of
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.calibration_cache import read_cache
from dla_toolkit.loadable.manifest import check_scale
from dla_toolkit.types import Array

log = logging.getLogger(__name__)

_TENSORRT_OWN_NAMES = "(Unnamed Layer"
_ENOUGH_IN_COMMON = 0.5


def cached_scales(plan: Plan, options: ModelOptions, imported: Mapping[str, float]) -> dict[str, float]:
    """The cache's scales by the plan's tensor names, not yet judged. A Q/DQ model's own, `imported`, displace them."""
    if options.calibration_cache is None:
        return {}
    cache = read_cache(options.calibration_cache)
    found = by_present_name(plan, cache)
    _check_same_model(plan, options, cache, found, imported)
    return {name: scale for name, scale in found.items() if name not in imported}


def by_present_name(plan: Plan, scales: Mapping[str, float]) -> dict[str, float]:
    moved = {kept: scales[gone] for gone, kept in {**plan.reordered, **plan.aliases}.items() if gone in scales}
    known = {**moved, **scales}
    found = {new: [known[old] for old in olds if old in known] for new, olds in plan.sources.items()}
    return {**{new: max(each) for new, each in found.items() if each}, **known}


def _check_same_model(
    plan: Plan,
    options: ModelOptions,
    cache: Mapping[str, float],
    found: Mapping[str, float],
    imported: Mapping[str, float],
) -> None:
    known = {query.name_of(value) for part in plan.parts for value in int8_model.tensors(part.model.graph)}
    known.update(plan.aliases, plan.reordered, *plan.sources.values())
    entries = [name for name in cache if not name.startswith(_TENSORRT_OWN_NAMES)]
    # prepare's cache also lists rescaled tensors, under the original's name and a suffix.
    foreign = [name for name in entries if name not in known and name.rpartition("/")[0] not in known]
    is_foreign = len(foreign) >= len(entries) * (1 - _ENOUGH_IN_COMMON)
    needed, missing = [], []
    for part in plan.dla_graphs:
        stated = {value: 1.0 for value in int8_model.tensors(part.model.graph) if query.name_of(value) in found}
        derived = _with_derived(part.model.graph, stated) if stated else {}
        needed += int8_model.stored_as_int8(part)
        missing += [query.name_of(value) for value in int8_model.stored_as_int8(part) if value not in derived]
    has_more = options.calibration_data is not None or imported
    if len(missing) > len(needed) * (1 - _ENOUGH_IN_COMMON) and (is_foreign or not has_more):
        raise InputError(
            f"The calibration cache {options.calibration_cache} has no scale for tensor {names_text(missing, 3)}, of "
            f"the {len(needed)} that need one. It seems to be another model's, or another export's: its own tensors "
            f"are {names_text(cache, 3) or 'none'}. Give this model's cache, or {option('calibration_data')} instead."
        )
    if is_foreign and not options.outputs:  # Its ranges are judged later, whatever the names say.
        log.info("Most tensors of the calibration cache are not in this model: %s.", names_text(foreign, 3))


def usable_scales(part: DlaGraph, imported: Mapping[str, float]) -> tuple[dict[str, float], dict[str, float]]:
    """The imported scales of a part's tensors, and those that follow from them. A bad one that is needed is refused."""
    graph, needed = part.model.graph, set(int8_model.stored_as_int8(part))
    stated = {}
    for value in int8_model.tensors(graph):
        scale = imported.get(query.name_of(value))
        if scale is None or (scale == int8_model.FUSE_SCALE and int8_model.fusable_add(value)):
            continue
        if value in needed:
            check_scale(query.name_of(value), scale)
        if 0 < scale < math.inf:
            stated[value] = min(scale, bound(value) / MAX_CODE) if _is_gate(value) else scale
    complete = _with_derived(graph, stated)
    wanted = int8_model.needs_scale(graph)
    return (
        {query.name_of(value): stated[value] for value in wanted if value in stated},
        {query.name_of(value): complete[value] for value in wanted if value in complete and value not in stated},
    )


def _is_gate(value: ir.Value) -> bool:
    """Whether the value is a Mul's gate. A cache gives one the range of what it gates, which is far too coarse."""
    product = query.sole_consumer(value, "Mul")
    return product is not None and gate_of(product) is value


def _with_derived(graph: ir.Graph, stated: Mapping[ir.Value, float]) -> dict[ir.Value, float]:
    """Adds scales that cannot clip what the stated ones would keep. An output never gets one."""
    scales = dict(stated)
    for derive in (_from_reader, _from_producer, _from_add, _from_producer):
        for value in int8_model.tensors(graph) if derive is _from_producer else reversed(int8_model.tensors(graph)):
            if value not in scales and not value.is_graph_output() and 0 < (scale := derive(value, scales)) < math.inf:
                scales[value] = scale
    return scales


def _from_reader(value: ir.Value, scales: Mapping[ir.Value, float]) -> float:
    reader = query.sole_consumer(value, *COMMUTES_WITH_SATURATION)
    return max(scales.get(result, math.inf) for result in reader.outputs) if reader else math.inf


def _from_add(value: ir.Value, scales: Mapping[ir.Value, float]) -> float:
    """The scale of a convolution's result before an Add, which QAT tools omit. It is the sum less the other input."""
    add = int8_model.fusable_add(value)
    if add is None:
        return math.inf
    other = next(each for each in query.activations(add) if each is not value)
    total, rest = (scales.get(each, math.inf) for each in (int8_model.result_of(add), other))
    source = other.producer()
    is_rectified = (
        int8_model.result_of(add) is not add.outputs[0] and source is not None and source.op_type in ("Relu", "Clip")
    )
    return total if is_rectified else total + rest


def _from_producer(value: ir.Value, scales: Mapping[ir.Value, float]) -> float:
    node = value.producer()
    if node is None:
        return math.inf
    inputs = [scales.get(each, math.inf) for each in query.activations(node)]
    is_whole = len(inputs) == len(node.inputs)
    scale = math.inf
    if node.op_type in NO_LARGER and (is_whole or node.op_type not in ("Concat", "Max", "Min")):
        scale = max(inputs)
    elif node.op_type in ("Add", "Sub") and is_whole:
        scale = sum(inputs)
    elif gate := gate_of(node):
        scale = bound(gate) * scales.get(next(each for each in query.activations(node) if each is not gate), math.inf)
    elif node.op_type in (*CONVOLUTIONS, "BatchNormalization", "LeakyRelu"):
        scale = inputs[0] * _exact_growth(node)
    return min(scale, bound(value) / MAX_CODE)


def worst_case_scale(value: ir.Value, scales: Mapping[str, float]) -> float:
    """A scale that no input within the ranges before the value can exceed. It suits one that the data left all zero."""
    maker = value.producer()
    if maker is None or value.is_graph_output():
        return math.inf
    node = int8_model.layer_nodes(maker)[0]
    scale = sum(scales.get(query.name_of(each), math.inf) for each in query.activations(node))
    weights, bias = query.constant(query.optional_input(node, 1)), query.constant(query.optional_input(node, 2))
    if node.op_type in CONVOLUTIONS and weights is not None:
        scale = scale * _largest_sum(node, np.abs(weights)) + (0 if bias is None else np.abs(bias).max() / MAX_CODE)
    elif node.op_type not in (*NO_LARGER, "Add", "Sub"):
        scale = math.inf
    return float(min(scale, bound(value) / MAX_CODE))


def _exact_growth(node: ir.Node) -> float:
    """The most by which a layer that only moves, averages or scales values enlarges them. Any other gets infinity."""
    if node.op_type == "LeakyRelu":
        return float(max(1, abs(query.attribute(node, "alpha"))))
    if node.op_type == "BatchNormalization":
        scale, shift = query.scale_and_shift(node)
        return math.inf if shift.any() else float(np.abs(scale).max())
    weights, bias = query.constant(query.operand(node, 1)), query.constant(query.optional_input(node, 2))
    if weights is None or weights.min() < 0 or (bias is not None and bias.any()):
        return math.inf
    return _largest_sum(node, weights)


def _largest_sum(convolution: ir.Node, weights: Array) -> float:
    rows = np.moveaxis(weights, output_axis(convolution), 0)
    return float(rows.reshape(len(rows), -1).sum(axis=1).max()) or 1.0
