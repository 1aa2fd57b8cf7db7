"""Finds, with no data, the layers whose numbers FP16 or INT8 cannot hold although the model's own tensors fit.

A norm is found by its arithmetic, not by its spelling. Each tensor has a degree: scale the features by g, and it scales
by g to that power. Features have degree 1 and normalized ones 0. A square has 2 and a reciprocal -1, and such tensors
leave FP16's range when features pass 256 or fall under 0.008. Layers joined by them are a chain, which stays whole.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir import ops, query
from dla_toolkit.compiler.ir.intervals import Interval, interval_of, intervals
from dla_toolkit.compiler.ir.query import activations, constant, made_by, operand
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.partition.integer_inputs import wide_integers
from dla_toolkit.compiler.rewrites.dla.activations import Spelling
from dla_toolkit.compiler.rules import Finding, limits
from dla_toolkit.types import Array

_LARGEST = limits.FP16_RANGE.high
# An INT8 step depends on the data, and is often over 0.1.
_LEAST_GUARD = {"fp16": limits.FP16_SMALLEST_NORMAL, "int8": 1.0}

_COPIES = (*ops.PERMUTATIONS, *ops.SLICES, "Cast", "Expand", "Tile", "Gather")
_SUMS = ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare")
_GUARDS = ("Add", "Sum", "Sub", "Max", "Min", "Clip")
_KEEPS_DEGREE = {
    *(*_COPIES, *_GUARDS, *ops.SHRINKING, *ops.REDUCTIONS, *ops.KEEPS_FACTOR),
    *("Concat", "Pad", "Mean", "Neg", "Where", "BatchNormalization"),
}
_CHANGES_DEGREE = ("Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Log")
_EXPRESSION_DEPTH = 3


class HostLayers(NamedTuple):
    """Layers that must run in float32, and the findings that say why."""

    nodes: set[ir.Node]
    findings: list[Finding]


def beyond_fp16(graph: ir.Graph, options: ModelOptions, spellings: Sequence[Spelling]) -> HostLayers:
    """The chains of a loaded graph that DLA would get wrong, in INT8 as in FP16.

    `spellings` are the activations that the rewrites replace whole, so that their inner tensors do not matter.
    """
    found = HostLayers(set(), [])
    chains = _Chains(graph, _LEAST_GUARD[options.precision], spellings)
    integers = wide_integers(graph, has_data=options.calibration_data is not None)
    for nodes, findings in (*chains, integers, *_large_constants(graph)):
        found.nodes.update(nodes)
        found.findings.extend(findings)
    return found


class _Chains:
    """The norms, variances and guarded divisions of a graph."""

    def __init__(self, graph: ir.Graph, least_guard: float, spellings: Sequence[Spelling]) -> None:
        self._graph, self._least_guard = graph, least_guard
        replaced = {node for spelling in spellings for node in spelling.nodes}
        self._activations = {spelling.nodes[-1] for spelling in spellings}
        self._poles = _leading_to_poles([node for node in graph if node not in replaced])
        self._degrees: dict[ir.Value, float] = {}
        """Only those outside 0 to 1."""
        self._causes: dict[ir.Node, Finding] = {}
        self._members: dict[ir.Node, None] = {}
        self._links = query.DisjointSets()
        for node in graph:
            if node in self._activations:
                self._visit_activation(node)
            elif not node.domain and node not in replaced:
                self._visit(node)

    def __iter__(self) -> Iterator[HostLayers]:
        for chain in self._links.groups(self._members):
            if self._is_fragile(chain):
                findings = [self._causes[node] for node in chain if node in self._causes]
                # A guard may also come before the power, as in generalized mean pooling.
                before = (made_by(value, *_GUARDS) for node in chain for value in activations(node))
                guards = [node for node in before if node and self._lost_guard(node)]
                yield HostLayers(_with_centring({*chain, *guards}), findings)

    @functools.cached_property
    def _intervals(self) -> dict[ir.Value, Interval]:
        return intervals(self._graph, {})

    def _visit_activation(self, last: ir.Node) -> None:
        """Flag an approximated activation before a division: its error is not in proportion to a small result."""
        if any(map(self._may_vanish, self._poles.get(last.outputs[0], ()))):
            self._causes[last] = limits.FP16_GUARD.finding(last, "the tail of its result")
            self._members[last] = None

    def _visit(self, node: ir.Node) -> None:
        result, operands = node.outputs[0], activations(node)
        sources = [source for value in operands if (source := value.producer()) in self._members]
        carried = [value for value in operands if value in self._degrees or value in self._poles]
        follows = any(value.producer() in self._members for value in carried) and (
            node.op_type in _KEEPS_DEGREE or node.op_type in _CHANGES_DEGREE or result in self._poles
        )
        # TensorFlow writes (x - mean) / deviation as x / deviation - mean / deviation, whose terms may be huge.
        follows |= node.op_type in ("Add", "Sub") and 0 < len(sources) == len(operands)
        degree = self._degree(node, operands)
        if not 0 <= degree <= 1:
            self._degrees.update(dict.fromkeys(node.outputs, degree))
        if cause := self._cause(node, is_first=result in self._degrees and not follows):
            self._causes[node] = cause
        if cause or follows:
            self._members[node] = None
            self._links.join(node, *sources)

    def _degree(self, node: ir.Node, operands: list[ir.Value]) -> float:
        kind, degrees = node.op_type, [self._degrees.get(value, 1.0) for value in operands]
        if not operands or node.outputs[0].dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
            return 1.0
        if kind == "Mul" and len(operands) == 2:
            ungated = [degree for degree, value in zip(degrees, operands, strict=True) if not _is_gate(value)]
            if _is_square(node):
                return sum(degrees)
            # Any other product of two features is a feature, unless a root or a division awaits it.
            return sum(ungated) if degrees != [1, 1] or node.outputs[0] in self._poles else 1.0
        if kind == "Div" and not query.is_constant(node.inputs[1]):
            return sum(degrees[:-1]) - degrees[-1]
        if kind == "Exp":
            return 1.0 if _starts_softmax(node) else 2.0
        power = {"Sqrt": 0.5, "Reciprocal": -1.0, "ReduceSumSquare": 2.0}.get(kind) or _exponent(node)
        if power is not None:
            return power * degrees[0]
        return max(degrees, key=lambda degree: abs(degree - 0.5)) if _keeps_degree(node) else 1.0

    def _cause(self, node: ir.Node, *, is_first: bool) -> Finding | None:
        result = node.outputs[0]
        if is_first:
            what = "reciprocal" if self._degrees[result] < 0 else "power" if node.op_type == "Exp" else "product"
            return limits.FP16_SQUARES.finding(node, f"a {'square' if _is_square(node) else what}")
        if result not in self._poles or result.dtype != ir.DataType.FLOAT:
            return None
        if node.op_type in _SUMS and node.inputs[0] not in self._degrees:
            return limits.FP16_SQUARES.finding(node, "a sum")
        if node.op_type in ops.SQUASHING and any(map(self._may_vanish, self._poles[result])):
            return limits.FP16_GUARD.finding(node, "the tail of its result")
        if node.op_type in _GUARDS and (guard := self._lost_guard(node)):
            return limits.FP16_GUARD.finding(node, f"a guard of {guard:.3g}")
        return None

    def _may_vanish(self, pole: ir.Node) -> bool:
        low, high = self._intervals[operand(pole, pole.op_type == "Div")]
        return pole.op_type != "Sqrt" and low < self._least_guard and high > -self._least_guard

    def _lost_guard(self, node: ir.Node) -> float | None:
        """A constant that keeps a number off 0, and that rounding would remove. It may be written as 1 - epsilon."""
        for numbers in map(constant, node.inputs):
            if numbers is not None and numbers.size:
                least = float(np.abs(numbers).min())
                if 0 < least < self._least_guard:
                    return least
                if 0 < abs(1 - least) < 1 / limits.FP16_LARGEST_EXACT:
                    return abs(1 - least)
        return None

    def _is_fragile(self, chain: list[ir.Node]) -> bool:
        """Whether the chain must run in float32.

        A square that is neither averaged nor divided by is an activation, and so one of the model's own tensors.
        """
        if len(chain) > 1 and any(map(_pole_operand, chain)):
            return True
        averaged = (operand(node) for node in chain if node.op_type in ops.AVERAGES)
        return any(value in self._degrees and self._intervals[value].peak > _LARGEST for value in averaged)


def _exponent(node: ir.Node) -> float | None:
    numbers = constant(node.inputs[1]) if node.op_type == "Pow" else None
    return float(numbers.flat[0]) if numbers is not None and numbers.size and np.ptp(numbers) == 0 else None


def _pole_operand(node: ir.Node) -> ir.Value | None:
    """The computed operand near whose 0 errors grow without limit: a divisor, or that of a root or a Log."""
    is_root = node.op_type == "Pow" and (_exponent(node) or 0) < 1
    if node.domain or not (is_root or node.op_type in ("Div", "Sqrt", "Log", "Reciprocal")):
        return None
    value = operand(node, node.op_type == "Div")
    return None if query.is_constant(value) else value


def _keeps_degree(node: ir.Node) -> bool:
    """Whether the node's result has the degree of its input.

    A convolution does so only straight after a square, where it is a sum over channels.
    """
    if node.op_type in ops.PRODUCTS:
        source = _root(operand(node)).producer()
        return source is not None and _is_square(source) and _reaches_root(node.outputs[0])
    return node.op_type in _KEEPS_DEGREE or _is_scaling(node)


def _reaches_root(value: ir.Value) -> bool:
    """Whether the value, at most guarded or scaled, goes into a root or a division."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        for reader in value.consumers():
            if _pole_operand(reader) is value:
                return True
            if len(activations(reader)) == 1 and _keeps_degree(reader):
                waiting.append(reader.outputs[0])
    return False


def _is_scaling(node: ir.Node) -> bool:
    return node.op_type in ("Mul", "Div") and len(activations(node)) == 1 and _pole_operand(node) is None


def _leading_to_poles(nodes: Sequence[ir.Node]) -> dict[ir.Value, set[ir.Node]]:
    """For each tensor that divisions, roots or logarithms take with its degree unchanged, those nodes."""
    found: dict[ir.Value, set[ir.Node]] = {}
    for node in reversed(nodes):
        if (value := _pole_operand(node)) is not None:
            found.setdefault(value, set()).add(node)
            if node.op_type == "Div" and made_by(_root(operand(node)), "ReduceSum"):  # As in a cosine similarity.
                found.setdefault(operand(node), set()).add(node)
        elif (poles := [pole for made in node.outputs for pole in found.get(made, ())]) and _keeps_degree(node):
            for source in activations(node):
                found.setdefault(source, set()).update(poles)
    return found


def _root(value: ir.Value) -> ir.Value:
    """The tensor of which this one is a reshaped copy."""
    return query.behind(value, *ops.PACKING)


def _is_gate(value: ir.Value) -> bool:
    return math.isfinite(interval_of(value, through=_COPIES).peak)


def _is_square(node: ir.Node) -> bool:
    if node.op_type == "Mul" and len(factors := activations(node)) == 2:
        return _expression(factors[0]) == _expression(factors[1])
    return node.op_type == "ReduceSumSquare" or _exponent(node) == 2


def _expression(value: ir.Value | None, depth: int = _EXPRESSION_DEPTH) -> Hashable:
    """A key that is equal for tensors of equal magnitude. Exporters often compute x - mean once for each factor."""
    if value is None or query.is_constant(value):
        return None
    node = made_by(value, *ops.PACKING, "Abs", "Neg", "Mul", "Div", "Sub", *ops.AVERAGES) if depth else None
    if node is None:
        return value
    sources = tuple(_expression(source, depth - 1) for source in activations(node))
    return sources[0] if len(sources) == 1 and node.op_type not in ops.AVERAGES else (node.op_type, sources)


def _starts_softmax(power: ir.Node) -> bool:
    """Whether the Exp starts a Softmax, which the rewrites make one layer of."""
    readers = power.outputs[0].consumers()
    return any(node.op_type == "Div" and made_by(node.inputs[1], "ReduceSum") in readers for node in readers)


def _with_centring(chain: set[ir.Node]) -> set[ir.Node]:
    """The chain with the means of its inputs, and their subtraction. A rounded mean would not cancel as it must."""

    def inputs() -> set[ir.Value]:
        return {value for node in chain for value in activations(node) if value.producer() not in chain}

    chain.update(filter(None, [query.private_producer(value, "Abs") for value in inputs()]))
    for value in inputs():
        less = made_by(_root(value), "Sub")
        if less is None or len(pair := activations(less)) != 2:
            continue
        if mean := _mean_of(pair[1], {_root(pair[0])}) or _mean_of(pair[0], {_root(pair[1])}):
            chain.update((less, *mean))
            while value is not less.outputs[0] and (shuffle := value.producer()):
                chain.add(shuffle)
                value = operand(shuffle)
    roots = set(map(_root, inputs()))
    return chain.union(*(_mean_of(value, roots) for value in inputs()))


def _mean_of(value: ir.Value, sources: set[ir.Value]) -> list[ir.Node]:
    """The nodes that compute the value as an average of one of `sources`, if it is one."""
    path: list[ir.Node] = []
    while (node := value.producer()) and (node.op_type in (*_COPIES, *ops.AVERAGES) or _is_scaling(node)):
        path.append(node)
        value = activations(node)[0]
        if node.op_type in ops.AVERAGES and _root(value) in sources:
            return path
    return []


def _large_constants(graph: ir.Graph) -> Iterator[HostLayers]:
    """The nodes that put a constant beyond FP16 into a tensor. Weights are judged once rewrites have scaled them."""
    for node in graph:
        numbers: list[Array | None] = []
        if node.op_type == "Concat" and node.outputs[0].dtype == ir.DataType.FLOAT:
            numbers = list(map(constant, node.inputs))
        elif node.op_type == "BatchNormalization" and all(map(query.is_constant, node.inputs[1:])):
            numbers = [query.scale_and_shift(node)[1]]
        peak = max((query.max_abs(array) for array in numbers if array is not None), default=0.0)
        if peak > _LARGEST:
            yield HostLayers({node}, [limits.FP16_RANGE.finding(node, f"a constant of magnitude {peak:.3g}")])
