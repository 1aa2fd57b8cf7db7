"""Chooses whether a model's layer, group and instance normalizations are for the DLA, and makes each one node if so.

The host does a norm about as fast, and in float32. But each one there cuts the model, and a core holds 16 loadables.
As one node, a norm can never be cut so that only its squares, which FP16 cannot hold, are left on the DLA.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.ops import NORMS
from dla_toolkit.compiler.ir.query import (
    activations,
    attribute,
    constant,
    dims,
    made_by,
    mark_for_dla,
    name_of,
    operand,
    origins,
    set_origins,
    static_shape,
)
from dla_toolkit.types import Shape

_FEWEST = 8
"""With so many on the host, two such models would no longer fit one core."""
_AROUND_LAST_AXIS = {3: (0, 2, 1), 4: (0, 2, 3, 1)}


class _SpeltOut(NamedTuple):
    """`last` gives (x - mean(x)) / sqrt(variance(x) + epsilon) over the axes."""

    last: ir.Node
    x: ir.Value
    axes: Shape
    epsilon: float


def choose_norms(model: ir.Model) -> None:
    """If the canonical model has many norms, mark each for the DLA, fusing those that are spelt out."""
    whole = [node for node in model.graph if node.op_type in NORMS and not node.domain]
    spelt_out = list(filter(None, map(_spelt_out, model.graph)))
    if len(whole) + len(spelt_out) >= _FEWEST:
        editor = Editor(model)
        # From the end, so that a norm's input is still in the graph even if it is another's result.
        for node in (*whole, *(_fused(editor, norm) for norm in reversed(spelt_out))):
            mark_for_dla(node)


def _spelt_out(last: ir.Node) -> _SpeltOut | None:
    if last.op_type not in ("Div", "Mul") or last.domain or len(activations(last)) != 2:
        return None
    if last.op_type == "Div":
        return _of(last, operand(last, 0), operand(last, 1))
    for centred, factor in (last.inputs, last.inputs[::-1]):
        inverse = made_by(factor, "Reciprocal", "Div")
        if centred and inverse and (inverse.op_type == "Reciprocal" or _number(inverse.inputs[0]) == 1):
            return _of(last, centred, operand(inverse, len(inverse.inputs) - 1))
    return None


def _of(last: ir.Node, centred: ir.Value, deviation: ir.Value) -> _SpeltOut | None:
    root = made_by(deviation, "Sqrt")
    guarded = made_by(root.inputs[0], "Add") if root else None
    if guarded is None or len(activations(guarded)) != 1:
        return None
    epsilon = next((number for value in guarded.inputs if (number := _number(value))), 0.0)
    variance = made_by(activations(guarded)[0], "ReduceMean")
    square = made_by(variance.inputs[0], "Pow", "Mul") if variance else None
    if variance is None or square is None or epsilon <= 0:
        return None
    is_square = _number(square.inputs[1]) == 2 if square.op_type == "Pow" else square.inputs[0] is square.inputs[1]
    found = _centring(centred)
    if not is_square or found is None or found != _centring(operand(square)) or found[1] != _axes(variance):
        return None
    x, axes = found
    rank = len(dims(x))
    has_operator = axes in ((rank - 1,), tuple(range(2, rank))) or (axes == (1,) and rank in _AROUND_LAST_AXIS)
    return _SpeltOut(last, x, axes, epsilon) if has_operator and static_shape(last.outputs[0]) == dims(x) else None


def _centring(value: ir.Value) -> tuple[ir.Value, Shape] | None:
    """The x and the axes of a value that is x - mean(x)."""
    less = made_by(value, "Sub")
    mean = made_by(less.inputs[1], "ReduceMean") if less else None
    if less is None or mean is None or mean.inputs[0] is not less.inputs[0] or not (axes := _axes(mean)):
        return None
    return (operand(mean), axes) if operand(mean).dtype == ir.DataType.FLOAT else None


def _axes(mean: ir.Node) -> Shape:
    """The axes of a ReduceMean. Empty unless it keeps the dimensions of a static shape."""
    shape = static_shape(mean.inputs[0])
    if not shape or mean.version or not attribute(mean, "keepdims"):
        return ()
    return tuple(sorted(axis % len(shape) for axis in attribute(mean, "axes", ())))


def _number(value: ir.Value | None) -> float | None:
    numbers = constant(value)
    return float(numbers.item()) if numbers is not None and numbers.size == 1 else None


def _fused(editor: Editor, norm: _SpeltOut) -> ir.Node:
    last, x, axes, epsilon = norm
    editor.place, editor.added, is_last_axis = last, [], axes == (len(dims(x)) - 1,)
    ones = np.ones(dims(x)[-1 if is_last_axis else 1], np.float32)
    if is_last_axis:
        y = editor.add("LayerNormalization", x, ones, epsilon=epsilon)
    elif axes == (1,):
        order = _AROUND_LAST_AXIS[len(dims(x))]
        y = editor.add("LayerNormalization", editor.add("Transpose", x, perm=order), ones, epsilon=epsilon)
        y = editor.add("Transpose", y, perm=np.argsort(order).tolist())
    else:
        y = editor.add("InstanceNormalization", x, ones, 0 * ones, epsilon=epsilon)
    editor.replace(last.outputs[0], y)
    names = [name for node in editor.prune(last) for name in origins(node)]
    for node in editor.added:
        set_origins(node, (name_of(node), *names))
    return next(node for node in editor.added if node.op_type in NORMS)
