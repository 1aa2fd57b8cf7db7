"""The clips that Q/DQ ranges imply.

A QuantizeLinear saturates at both ends of its range, and models rely on that: ONNX Runtime drops a Relu or Clip whose
work the range does, and QAT trains with it. Nothing in the file tells such a range from one that is never reached.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from dla_toolkit.compiler.ir import ops, query
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.intervals import UNBOUNDED, Interval, result_interval
from dla_toolkit.compiler.numerics.int8_model import MAX_CODE, neighbours, tensors
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.precision_policy import PrecisionPolicy

_FREE_TOPS = Interval(1.0, 127.0)  # A Clip from 0 to such a top is one activation on DLA, as a Relu is.
_WIDEST_TIE = 2.0
_ROUNDING_LAYERS = (*ops.TRAINED, *ops.ELEMENTWISE, *ops.POOLS, "Concat")
_SELF_GATED_FLOORS = {"Sigmoid": -0.2785, "HardSwish": -0.375}


class _Range(NamedTuple):
    ends: Interval
    scale: float


class ImpliedClips:
    """Marks each range with an Identity while the Q/DQ nodes go, and then turns each mark into a Clip or nothing."""

    def __init__(self, model: ir.Model, editor: Editor) -> None:
        self._model, self._editor = model, editor
        self._marks: dict[ir.Value, _Range] = {}
        self._holders: dict[ir.Value, list[ir.Value]] = {}
        self.costly: list[ir.Value] = []
        """The results of the Clips that are more than one activation on DLA."""

    def mark(self, quantize: ir.Node, ends: Interval, scale: float) -> ir.Value:
        """Marks a QuantizeLinear's range, and returns what the readers of its codes are to read."""
        self._editor.place = quantize
        marked = self._editor.add("Identity", query.operand(quantize))
        self._marks[marked] = _Range(ends, scale)
        return marked

    def holders(self, marked: ir.Value) -> list[ir.Value]:
        """The tensors that take a mark's scale. A Clip's input may saturate as its result does, unless it is shared."""
        return [value for value in self._holders.get(marked, [marked]) if value.graph is not None]

    def settle(self, policy: PrecisionPolicy) -> None:
        widest, known = self._widest_tied_scales(), dict[ir.Value, Interval]()
        for node in list(self._model.graph):
            result = node.outputs[0]
            if result not in self._marks:
                known[result] = _interval(node, known)
                continue
            source, (ends, scale) = query.operand(node), self._marks[result]
            layers = (*neighbours(source), *result.consumers())
            is_rounded = any(layer.op_type in _ROUNDING_LAYERS and policy.is_int8(layer) for layer in layers)
            saturates_at = scale * MAX_CODE if is_rounded and widest[result] <= _WIDEST_TIE * scale else math.inf
            before, is_private = known.get(source, UNBOUNDED), query.sole_consumer(source) is node
            clipped = self._replace(node, _needed(ends, before, saturates_at, scale, result))
            after = Interval(max(before.low, ends.low), min(before.high, ends.high))
            known[clipped] = after if clipped is not source or is_private else before

    def _replace(self, mark: ir.Node, bounds: Interval) -> ir.Value:
        editor, source, marked = self._editor, query.operand(mark), mark.outputs[0]
        editor.place = mark
        source.type, source.shape = source.type or marked.type, source.shape if marked.shape is None else marked.shape
        if bounds == UNBOUNDED:
            start = len(editor.added)
            editor.replace(marked, source)
            editor.remove(mark)
            self._holders[marked] = [source, *(node.outputs[0] for node in editor.added[start:])]
            return source
        is_private = query.sole_consumer(source) is mark
        relu = query.made_by(source, "Relu") if is_private and bounds.low == 0 else None
        clipped = _add_clip(editor, query.operand(relu) if relu else source, bounds)
        clipped.type, clipped.shape = marked.type, marked.shape
        editor.replace(marked, clipped)
        if is_private and source.producer() and not clipped.is_graph_output():
            editor.swap_names(source, clipped)  # ONNX Runtime leaves the dropped layer's name on the tensor before it.
        editor.prune(mark)
        self._holders[marked] = [clipped, source] if is_private else [clipped]
        if negation := query.made_by(clipped, "Neg"):
            self._holders[marked].append(query.operand(negation))
        if bounds.low != 0 or not (_is_free(bounds.high) or math.isinf(bounds.high)):
            self.costly.append(clipped)
        return clipped

    def _widest_tied_scales(self) -> dict[ir.Value, float]:
        """The widest scale that each mark is tied to, around a pool or Concat or among an ElementWise's inputs."""
        sets = query.DisjointSets()
        for node in self._model.graph:
            if node.op_type in (*ops.POOLS, "Concat") or node.outputs[0] in self._marks:
                sets.join(*query.activations(node), node.outputs[0])
            elif node.op_type in ops.ELEMENTWISE and node.op_type != "Mul":  # A gate is rescaled to meet the range.
                sets.join(*query.activations(node))
        groups = sets.groups(self._marks)
        return {value: max(self._marks[each].scale for each in group) for group in groups for value in group}


def _is_free(top: float) -> bool:
    return _FREE_TOPS.low <= top <= _FREE_TOPS.high


def _needed(ends: Interval, before: Interval, saturates_at: float, step: float, marked: ir.Value) -> Interval:
    """The bounds to clip at. An end is not needed if, to within a step, values stop there anyway."""
    slack = 1.01 * step
    is_rectified = not marked.is_graph_output() and all(reader.op_type == "Relu" for reader in marked.consumers())
    needs_low = max(before.low, -saturates_at) < ends.low - slack and not (is_rectified and ends.low <= 0)
    needs_high = min(before.high, saturates_at) > ends.high + slack
    if not needs_low and not needs_high:
        return UNBOUNDED
    low = ends.low if needs_low else 0.0 if before.low >= 0 or is_rectified else -math.inf
    whole = round(ends.high)  # ReLU6's range comes out a little off 6.
    high = float(whole) if math.isclose(ends.high, whole, rel_tol=1e-5) else ends.high
    return Interval(low, high if needs_high or _is_free(high) else math.inf)


def _interval(node: ir.Node, known: Mapping[ir.Value, Interval]) -> Interval:
    if node.op_type in ops.TRAINED:  # The worst case of a trained layer is far beyond any range, and slow to find.
        return UNBOUNDED
    found = result_interval(node, lambda value: known.get(value, UNBOUNDED))
    kind = node.op_type
    if kind == "Mul":
        pairs = (node.inputs, node.inputs[::-1])
        is_silu = any((gate := query.made_by(one, "Sigmoid")) and gate.inputs[0] is other for one, other in pairs)
        kind = "Sigmoid" if is_silu else kind
    return Interval(max(found.low, _SELF_GATED_FLOORS.get(kind, -math.inf)), found.high)


def with_saturation(plan: Plan, scales: Mapping[str, float]) -> Plan:
    """A float plan whose DLA parts clip where INT8 at these scales would. That is what a Q/DQ model means."""

    def clipped(part: DlaGraph) -> DlaGraph:
        model = part.model.clone()
        editor = Editor(model)
        for value in tensors(model.graph):
            if 0 < (scale := scales.get(query.name_of(value), 0)) < math.inf:
                ends = Interval(-(MAX_CODE + 1) * scale, MAX_CODE * scale)
                editor.insert_after(value, functools.partial(_add_clip, editor, bounds=ends))
        return dataclasses.replace(part, model=model)

    return dataclasses.replace(plan, parts=[clipped(p) if isinstance(p, DlaGraph) else p for p in plan.parts])


def _add_clip(editor: Editor, value: ir.Value, bounds: Interval) -> ir.Value:
    if bounds.low < bounds.high == 0:
        # The negations fold into convolutions, and the tensor between them keeps its name and scale.
        return editor.add("Neg", _add_clip(editor, editor.add("Neg", value), Interval(0.0, -bounds.low)))
    if bounds == Interval(0.0):
        return editor.add("Relu", value)
    return editor.add_clip(value, *(float(end) if math.isfinite(end) else None for end in bounds))
