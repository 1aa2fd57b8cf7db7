"""Finds smooth activations by what they compute, so that every exporter's spelling is found.

A spelling is a closed group of pointwise nodes with one computed input, one result, and single numbers for constants.
It is evaluated in float64 over FP16's range, and compared with each activation at the scales that it holds.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir import ops, query
from dla_toolkit.compiler.rewrites.dla.activations import forms
from dla_toolkit.compiler.rewrites.dla.activations.forms import Activation
from dla_toolkit.types import Array

_MOST_NODES = 24
_MOST_CURVED = 8
_SAME = 2e-6
"""What constants in float32 leave between a spelling and its function."""
_ALIKE = 6e-5
"""Likewise for constants in FP16, or typed with four decimals."""
_MUST_BE_FINITE = 32.0
"""Beyond this a spelling's Exp may overflow, which says nothing about what was meant."""
_POSITIVE = np.concatenate([np.arange(1, 160) / 13, 2.0 ** np.arange(-8, 17)])
_PROBES = np.concatenate([-_POSITIVE, [0.0], _POSITIVE])


def _elu(x: Array, alpha: float, width: float = 1.0) -> Array:
    return np.asarray(np.maximum(x, 0) + alpha * forms.ELU.true(x / width))


_PLAIN: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Where": np.where,
    "Not": np.logical_not,
    "Abs": np.abs,
    "Reciprocal": np.reciprocal,
    "Tanh": np.tanh,
    "Exp": np.exp,
    "Log": np.log,
    "Erf": forms.erf,
    "Sigmoid": forms.sigmoid,
    "Softplus": forms.softplus,
    "Mish": forms.MISH.true,
    "Softsign": forms.SOFTSIGN.true,
    "Relu": lambda x: np.maximum(x, 0),
    "Sum": lambda *terms: functools.reduce(operator.add, terms),
    "Max": lambda *terms: functools.reduce(np.maximum, terms),
    "Min": lambda *terms: functools.reduce(np.minimum, terms),
}
_WITH_NODE: dict[str, Callable[[ir.Node, Array], Array]] = {
    "Clip": lambda node, x: np.clip(x, *query.clip_bounds(node)),
    "Cast": lambda node, x: (x != 0) if node.outputs[0].dtype == ir.DataType.BOOL else x,
    "Elu": lambda node, x: _elu(x, query.attribute(node, "alpha")),
    "Celu": lambda node, x: _elu(x, query.attribute(node, "alpha"), query.attribute(node, "alpha")),
    "Selu": lambda node, x: query.attribute(node, "gamma") * _elu(x, query.attribute(node, "alpha")),
    "Gelu": lambda node, x: (forms.TANH_GELU if query.attribute(node, "approximate") == "tanh" else forms.GELU).true(x),
    "Swish": lambda node, x: x * forms.sigmoid(query.attribute(node, "alpha", 1.0) * x),
}
_CURVED = {*ops.SMOOTH, "Log", "Tanh", "Abs", "Gelu", "Swish"}
"""Every spelling holds one of these, or the Sigmoid of a product."""
_AFFINE = ("Add", "Sub", "Mul", "Div", "Neg")


class Match(NamedTuple):
    """A function, as `gain * activation(width * x) + slope * Relu(x) + shift`, to within `deviation * gain`."""

    activation: Activation
    width: float
    gain: float
    slope: float
    shift: float
    deviation: float


class Spelling(NamedTuple):
    """Nodes, in running order, that compute an activation of `source`."""

    nodes: tuple[ir.Node, ...]
    source: ir.Value
    match: Match

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]


def find_activations(graph: ir.Graph) -> list[Spelling]:
    """The graph's activations, in running order. Where one holds another, as GELU holds Erf, only the larger counts."""
    if not any(map(_is_curved, graph)):
        return []
    dominators, curved = _dominators(graph), dict[ir.Node, None]()
    for node in graph:
        if node.outputs[0] in dominators and (_is_curved(node) or not curved.keys().isdisjoint(node.predecessors())):
            curved[node] = None
    found, taken = [], set[ir.Node]()
    order = {node: index for index, node in enumerate(graph)}
    for last in reversed(curved):
        if last not in taken and last.outputs[0].dtype == ir.DataType.FLOAT:
            for source, members in _closed_groups(last, dominators):
                nodes = tuple(sorted(members, key=order.__getitem__))
                match = _identify(nodes, source) if any(map(_is_curved, nodes)) else None
                # A last factor is part of the spelling only if it completes it, as the half does a GELU.
                if match and (not is_affine(last) or (abs(match.gain) == 1 and not match.shift)):
                    found.append(Spelling(nodes, source, match))
                    taken.update(nodes)
                    break
    return found[::-1]


def is_affine(node: ir.Node) -> bool:
    """Whether it only scales or shifts one tensor."""
    divides = node.op_type == "Div" and not query.is_constant(node.inputs[1])
    return node.op_type in _AFFINE and len(query.activations(node)) == 1 and not divides


def _is_curved(node: ir.Node) -> bool:
    return node.op_type in _CURVED or (node.op_type == "Sigmoid" and bool(query.made_by(node.inputs[0], "Mul")))


def _is_pointwise(node: ir.Node) -> bool:
    if node.domain or not (node.op_type in _PLAIN or node.op_type in _WITH_NODE):
        return False
    computed, result = query.activations(node), node.outputs[0]
    shape = query.static_shape(result)
    return (
        bool(computed and shape)
        and (node.op_type in _PLAIN or computed == [node.inputs[0]])
        and all(v.dtype in (ir.DataType.FLOAT, ir.DataType.BOOL) for v in (*computed, result))
        and all(query.static_shape(value) == shape for value in computed)
        and all(query.size(value) == 1 for value in node.inputs if value and query.is_constant(value))
    )


def _dominators(graph: ir.Graph) -> dict[ir.Value, ir.Value]:
    """For each result of a pointwise node, the nearest tensor of which alone it is a function, if there is one."""
    nearest: dict[ir.Value, ir.Value] = {}
    for node in filter(_is_pointwise, graph):
        first, *others = ([value, *_ancestors(value, nearest)] for value in query.activations(node))
        if common := next((value for value in first if all(value in other for other in others)), None):
            nearest[node.outputs[0]] = common
    return nearest


def _ancestors(value: ir.Value, dominators: dict[ir.Value, ir.Value]) -> Iterator[ir.Value]:
    for _ in range(_MOST_NODES):
        if value not in dominators:
            return
        yield (value := dominators[value])


def _closed_groups(last: ir.Node, dominators: dict[ir.Value, ir.Value]) -> Iterator[tuple[ir.Value, set[ir.Node]]]:
    """Each source with the nodes from there to `last`, if nothing else reads their tensors. Smallest first."""
    members, waiting = set[ir.Node](), [last.outputs[0]]
    for source in _ancestors(last.outputs[0], dominators):
        while waiting:
            value = waiting.pop()
            if value is not source and (node := value.producer()) and node not in members:
                members.add(node)
                waiting += query.activations(node)
        inner = (node.outputs[0] for node in members if node is not last)
        if len(members) > _MOST_NODES or sum(node.op_type in _CURVED for node in members) > _MOST_CURVED:
            return
        if source.dtype == ir.DataType.FLOAT and all(
            members.issuperset(value.consumers()) and not value.is_graph_output() for value in inner
        ):
            yield source, members
        waiting = [source]


@np.errstate(all="ignore")
def _identify(nodes: tuple[ir.Node, ...], source: ir.Value) -> Match | None:
    numbers: dict[ir.Value, Array] = {source: _PROBES}
    scales = [1.0]
    for node in nodes:
        given = {v: np.float64(c.item()) for v in node.inputs if v and (c := query.constant(v)) is not None}
        if node.op_type in _PLAIN:
            result = _PLAIN[node.op_type](*({**numbers, **given}[value] for value in filter(None, node.inputs)))
        else:
            result = _WITH_NODE[node.op_type](node, numbers[query.operand(node)])
        numbers[node.outputs[0]] = np.asarray(result, np.float64)
        scales += map(float, given.values() if node.op_type in ("Mul", "Div") else ())
        scales += [query.attribute(node, "alpha", 1.0)]
    return _best_match(numbers[nodes[-1].outputs[0]].tobytes(), tuple(dict.fromkeys(filter(None, scales))))


@functools.lru_cache(256)
def _best_match(values: bytes, scales: tuple[float, ...]) -> Match | None:
    """The first activation that fits a function's values. It is cached, since a model repeats its activation."""
    y = np.frombuffer(values)
    kept = np.isfinite(y)
    if not kept[np.abs(_PROBES) <= _MUST_BE_FINITE].all():
        return None
    widths = dict.fromkeys(sign * scale**power for scale in scales for power in (1, -1) for sign in (1, -1))
    fits = (_fit(each, width, _PROBES[kept], y[kept]) for width in widths for each in forms.ACTIVATIONS)
    return next(filter(None, fits), None)


def _fit(activation: Activation, width: float, x: Array, y: Array) -> Match | None:
    """The least-squares match, if it is close. Far from 0 errors count in proportion, as in floating point."""
    if not 1 / _MUST_BE_FINITE <= abs(width) <= _MUST_BE_FINITE or (width < 0 and activation is not forms.SOFTPLUS):
        return None
    columns = np.stack([activation.true(width * x), np.maximum(x, 0) * (activation is forms.ELU), np.ones_like(x)], 1)
    weights = 1 / np.maximum(1, np.abs(columns[:, 0]) + columns[:, 1])
    solution = np.linalg.lstsq(columns * weights[:, None], y * weights, rcond=None)[0]
    # Whole numbers come out whole, and so need no layer.
    solution = np.where(np.abs(solution - solution.round()) < _ALIKE * abs(solution[0]), solution.round(), solution)
    gain, slope, shift = map(float, solution)
    error = float(np.abs((columns @ solution - y) * weights).max())
    if not error < _ALIKE * abs(gain) or abs(gain) < _ALIKE:
        return None
    return Match(activation, width, gain, slope, shift, error / abs(gain) * (error > _SAME * abs(gain)))
