"""Mul input range matching: gives both inputs the one range that DLA requires, and keeps the smaller one's precision.

A gate lies in 0..1 and what it gates may reach 100. So each region of the graph that must be scaled as a whole gets one
factor, which the convolutions around it absorb. In logarithms this is linear: a product's factor is the sum of its
inputs', and the inputs' scaled ranges are equal. A scale layer is added only where there is no solution.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.ops import DLA_MOVES, KEEPS_FACTOR, SHARES_FACTOR
from dla_toolkit.compiler.ir.query import DisjointSets, activations, clip_bounds, is_constant, name_of
from dla_toolkit.compiler.numerics.int8_model import int8_policy, result_of, silu_input, stored_as_int8, tied_groups
from dla_toolkit.compiler.plan import DlaGraph
from dla_toolkit.compiler.quantize.bounds import bounded_source, gate_of
from dla_toolkit.compiler.quantize.equalization.factors import absorbs_factors
from dla_toolkit.compiler.rules import limits

_CLOSE_ENOUGH = math.log(1.25)
_WORTH_A_LAYER = math.log(2)
_TOLERANCE = 1e-6


class MulFactors(NamedTuple):
    """The factor that each tensor's readers see. Those in `cuts` are made at another, and need a scale layer."""

    factors: dict[ir.Value, float]
    cuts: dict[ir.Value, float]


def balanced_products(part: DlaGraph) -> list[ir.Node]:
    return [
        node
        for node in part.model.graph
        if _is_product(node) and int8_policy(part).is_int8(node) and not any(map(silu_input, activations(node)))
    ]


def balance(part: DlaGraph, scales: Mapping[ir.Value, float]) -> MulFactors:
    """Solves for factors that give both inputs of each Mul one range. `scales` are as if Muls tied nothing."""
    solution = MulFactors({}, {})
    gaps: dict[ir.Node, float] = {}
    for product in balanced_products(part):
        first, second = activations(product)
        gap = math.log(scales[first] / scales[second])
        gate = gate_of(product)
        source = bounded_source(gate) if gate else None
        places = [*(source.outputs if source else ()), result_of(product)] if abs(gap) > _WORTH_A_LAYER else []
        for extra in itertools.chain(*(itertools.combinations(places, n) for n in range(len(places) + 1))):
            wanted = {**gaps, product: gap if abs(gap) > _CLOSE_ENOUGH else 0.0}
            if found := _solve(part.model.graph, wanted, {*solution.cuts, *extra}):
                solution, gaps = found, wanted
                break
    return solution


def _is_product(node: ir.Node) -> bool:
    return node.op_type == "Mul" and not any(map(is_constant, node.inputs))


class _Regions:
    """Sets of tensors that share a factor. A cut tensor is in two: as it is made, and as it is read."""

    def __init__(self, graph: ir.Graph, cuts: Collection[ir.Value]) -> None:
        self._cuts = cuts
        self._sets = DisjointSets()
        self._sets.join(None, *graph.inputs, *graph.outputs)
        for node in graph:
            if not absorbs_factors(node) and not _is_product(node):
                whole = node.op_type in (*SHARES_FACTOR, "Concat") and not any(map(is_constant, node.inputs))
                carries = whole or node.op_type in (*KEEPS_FACTOR, *DLA_MOVES, "Clip")
                self._sets.join(*activations(node), *map(self._made_key, node.outputs), *([] if carries else [None]))

    def read(self, key: object) -> object:
        """The region in which a value is read. None stands for the region that must keep its values."""
        return self._sets.find(key)

    def made(self, value: ir.Value) -> object:
        return self.read(self._made_key(value))

    def _made_key(self, value: ir.Value) -> object:
        return (value,) if value in self._cuts else value


def _solve(graph: ir.Graph, gaps: Mapping[ir.Node, float], cuts: Collection[ir.Value]) -> MulFactors | None:
    """The factors nearest to 1 that close the gaps, if there are any."""
    regions = _Regions(graph, cuts)
    equations: list[tuple[list[tuple[object, int]], float]] = [([(regions.read(None), 1)], 0.0)]
    for product in filter(_is_product, graph):
        first, second = map(regions.read, product.inputs)
        equations.append(([(first, 1), (second, 1), (regions.made(product.outputs[0]), -1)], 0.0))
        if product in gaps:
            equations.append(([(second, 1), (first, -1)], gaps[product]))
    unknowns = list(dict.fromkeys(region for terms, _ in equations for region, _ in terms))
    matrix, wanted = np.zeros((len(equations), len(unknowns))), np.array([total for _, total in equations])
    columns = {region: column for column, region in enumerate(unknowns)}
    for row, (terms, _) in enumerate(equations):
        for region, sign in terms:
            matrix[row, columns[region]] += sign
    logs = np.linalg.lstsq(matrix, wanted, rcond=None)[0]
    factors = {region: math.exp(log) for region, log in zip(unknowns, logs, strict=True) if abs(log) > _TOLERANCE}
    if np.abs(matrix @ logs - wanted).max() > _TOLERANCE:
        return None
    for node in graph:
        factor = factors.get(regions.made(node.outputs[0]))
        if factor and node.op_type == "Clip" and not _within_limits(clip_bounds(node)[1] * factor):
            return None
    values = (value for node in graph for value in node.outputs)
    return MulFactors(
        {value: factors[regions.read(value)] for value in values if regions.read(value) in factors},
        {value: factors.get(regions.made(value), 1.0) for value in cuts},
    )


def _within_limits(clip_bound: float) -> bool:
    return bool(limits.CLIP_MAX.low <= clip_bound <= limits.CLIP_MAX.high)


def range_groups(part: DlaGraph, fuse_conv_add: bool) -> list[list[ir.Value]]:
    """The stored tensors that share a range, but for the ties of products, which factors will satisfy."""
    untied = dataclasses.replace(part, fp16_layers=(*part.fp16_layers, *map(name_of, balanced_products(part))))
    return tied_groups(untied, stored_as_int8(part, fuse_conv_add=fuse_conv_add))
