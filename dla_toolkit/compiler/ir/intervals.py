"""Interval analysis: bounds that a tensor's values cannot pass, worked out from the graph without running it.

The bounds are sound for real arithmetic, and leave rounding out. An operator that is not known here has none.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir import ops
from dla_toolkit.compiler.ir.query import attribute, constant, has_constant_parameters, optional_input, scale_and_shift
from dla_toolkit.types import Array


class Interval(NamedTuple):
    """The least and the greatest that any element of a tensor can be. Either may be infinite."""

    low: float = -math.inf
    high: float = math.inf

    @property
    def peak(self) -> float:
        """The largest magnitude."""
        return max(-self.low, self.high)


UNBOUNDED = Interval()
_ZERO = Interval(0.0, 0.0)
_DEEPEST = 64

Known = Callable[[ir.Value], Interval]


def intervals(nodes: Iterable[ir.Node], seeds: Mapping[ir.Value, Interval]) -> dict[ir.Value, Interval]:
    """The interval of every result of these nodes, which are in running order.

    A seed is taken as true of its tensor, be that an input or a result. An input with no seed is unbounded.
    """
    found = dict(seeds)
    for node in nodes:
        result = result_interval(node, lambda value: found.get(value, UNBOUNDED))
        for index, value in enumerate(node.outputs):
            found.setdefault(value, result if index == 0 or node.op_type == "Split" else UNBOUNDED)
    return found


def interval_of(value: ir.Value, through: Collection[str] = (), depth: int = _DEEPEST) -> Interval:
    """What the value's producer guarantees. Only the operators in `through` are asked what their inputs can be."""
    node = value.producer()
    if node is None or (value.index() and node.op_type != "Split"):
        return UNBOUNDED
    if node.op_type in through and depth:
        return result_interval(node, lambda source: interval_of(source, through, depth - 1))
    return result_interval(node)


def result_interval(node: ir.Node, known: Known = lambda value: UNBOUNDED) -> Interval:
    """The interval of the node's first result, given those of the computed tensors that it reads."""

    def of(index: int, absent: Interval = UNBOUNDED) -> Interval:
        if (value := optional_input(node, index)) is None:
            return absent
        tensor = ir.convenience.get_const_tensor(value)
        return known(value) if tensor is None else _span(tensor.numpy())

    kind = "" if node.domain else node.op_type
    if kind in _OF_MANY:
        return functools.reduce(_OF_MANY[kind], map(of, range(len(node.inputs))))
    if kind in _OF_ONE:
        return _OF_ONE[kind](of(0))
    if kind in ops.TRAINED:
        return _trained(node, of(0))
    if kind == "Clip":
        floor, ceiling = of(1, Interval(-math.inf, -math.inf)), of(2, Interval(math.inf, math.inf))
        return _minimum(_maximum(of(0), floor), ceiling)
    if kind in ("LeakyRelu", "PRelu"):
        slope = of(1) if kind == "PRelu" else _span(np.array(attribute(node, "alpha")))
        return _hull(_maximum(of(0), _ZERO), _multiply(_minimum(of(0), _ZERO), slope))
    if kind == "Pow" and of(1) == (2, 2):
        return _multiply(_magnitude(of(0)), _magnitude(of(0)))
    if kind == "Pad":
        return _hull(of(0), of(2, _ZERO))
    if kind == "Resize" and attribute(node, "mode") != "cubic":  # A cubic overshoots.
        crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return UNBOUNDED if crops else of(0)
    return UNBOUNDED


def _span(numbers: Array) -> Interval:
    if not numbers.size or numbers.dtype.kind not in "fiu" or np.isnan(numbers).any():
        return UNBOUNDED
    return Interval(float(numbers.min()), float(numbers.max()))


def _hull(x: Interval, y: Interval) -> Interval:
    return Interval(min(x.low, y.low), max(x.high, y.high))


def _maximum(x: Interval, y: Interval) -> Interval:
    return Interval(*map(max, x, y))


def _minimum(x: Interval, y: Interval) -> Interval:
    return Interval(*map(min, x, y))


def _negate(x: Interval) -> Interval:
    return Interval(-x.high, -x.low)


def _magnitude(x: Interval) -> Interval:
    return Interval(max(x.low, -x.high, 0.0), x.peak)


def _add(x: Interval, y: Interval) -> Interval:
    low, high = x.low + y.low, x.high + y.high
    return UNBOUNDED if math.isnan(low) or math.isnan(high) else Interval(low, high)


def _multiply(x: Interval, y: Interval) -> Interval:
    corners = [a * b if a and b else 0.0 for a in x for b in y]  # An infinite bound stands for finite numbers.
    return Interval(min(corners), max(corners))


def _reciprocal(x: Interval) -> Interval:
    return UNBOUNDED if x.low <= 0 <= x.high else Interval(1 / x.high, 1 / x.low)


def _rising(function: Callable[[Array], Array]) -> Callable[[Interval], Interval]:
    def apply(x: Interval) -> Interval:
        with np.errstate(over="ignore"):
            return _span(function(np.array(x, np.float64)))

    return apply


def _trained(node: ir.Node, x: Interval) -> Interval:
    """The interval of a convolution, matrix product or BatchNormalization.

    Each result is a bias, plus some positive and some negative weights times numbers of `x`.
    """
    if x == UNBOUNDED or not has_constant_parameters(node):
        return UNBOUNDED
    weights, bias = np.asarray(constant(node.inputs[1])), constant(optional_input(node, 2))
    if node.op_type == "BatchNormalization":
        if attribute(node, "training_mode"):
            return UNBOUNDED
        scale, bias = scale_and_shift(node)
        rows = scale[:, None]
    elif node.op_type in ops.CONVOLUTIONS:
        groups = attribute(node, "group")
        by_group = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        by_group = by_group if node.op_type == "Conv" else by_group.swapaxes(1, 2)
        rows, x = by_group.reshape(groups * by_group.shape[1], -1), _hull(x, _ZERO)  # Padding is read as zeros.
    else:
        columns = weights if weights.ndim < 2 or attribute(node, "transB") else weights.swapaxes(-1, -2)
        rows = columns.reshape(-1, columns.shape[-1]) * attribute(node, "alpha", 1.0)
        bias = None if bias is None else bias * attribute(node, "beta")
    up, down = (side(rows, 0).sum(axis=1, dtype=np.float64) for side in (np.maximum, np.minimum))

    def extreme(under_up: float, under_down: float) -> Array:
        terms = up * np.where(up, under_up, 0) + down * np.where(down, under_down, 0)
        return np.asarray(terms if bias is None else terms + bias)

    return Interval(_span(extreme(x.low, x.high)).low, _span(extreme(x.high, x.low)).high)


_OF_ONE: dict[str, Callable[[Interval], Interval]] = {
    **dict.fromkeys((*ops.PERMUTATIONS, *ops.SLICES, *ops.SHRINKING), lambda x: x),
    **dict.fromkeys(("Gather", "Expand", "Tile", "ReduceMin"), lambda x: x),
    **dict.fromkeys(ops.UNIT_RANGE, lambda x: Interval(0.0, 1.0)),
    **dict.fromkeys(("Sin", "Cos"), lambda x: Interval(-1.0, 1.0)),
    # These come near 0 from either side, or count their padding.
    **dict.fromkeys(("HardSwish", "Gelu", "AveragePool"), lambda x: _hull(x, _ZERO)),
    "Relu": lambda x: _maximum(x, _ZERO),
    "Abs": _magnitude,
    "Neg": _negate,
    "Tanh": _rising(np.tanh),
    "Exp": _rising(np.exp),
}
_OF_MANY: dict[str, Callable[[Interval, Interval], Interval]] = {
    **dict.fromkeys(("Add", "Sum"), _add),
    **dict.fromkeys(("Concat", "Mean"), _hull),
    "Sub": lambda x, y: _add(x, _negate(y)),
    "Mul": _multiply,
    "Div": lambda x, y: _multiply(x, _reciprocal(y)),
    "Max": _maximum,
    "Min": _minimum,
}
