"""The smooth activations, and for each the forms that DLA's layers can compute.

Most coefficients are minimax fits. In an activation's closest form, every layer stays within FP16's range for every
FP16 input. No form magnifies a Sigmoid's or Tanh's own error more than 16 times.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.types import Array

ROUNDING = {"fp16": 2.0**-11, "int8": 2.0**-5}
"""Half a step: of FP16 from 1 to 2, and of INT8 on a range of 8, which is usual for an activation's input."""

_TANH_GELU = (2 * math.sqrt(2 / math.pi), 0.044715)
_SATURATES = 10.0
_SOFTSIGN_GAINS = (0.960789, 0.353676, 0.119863, 0.0347967, 0.00764978, 0.000841603)
_SOFTSIGN_STEEP_GAINS = (22.4742, 89.1631)
_SOFTSIGN_WEIGHTS = (0.30629, 0.293716, 0.162221, 0.063719, 0.018911, 0.003644, 0.133544, 0.017955)


class Formula(NamedTuple):
    """Layers that compute an activation to within `bound`, for any input."""

    bound: float
    build: Callable[[Editor, ir.Value], ir.Value]
    gate_gain: float | None = None
    """If set, the activation is x * build(gate_gain * x)."""


class Activation(NamedTuple):
    """A function of one number, with its forms, the cheapest first."""

    name: str
    true: Callable[[Array], Array]
    forms: tuple[Formula, ...]


def scaled(editor: Editor, x: ir.Value, gain: float, shift: float = 0.0) -> ir.Value:
    """`gain * x + shift`, at any rank. Later rewrites make one Scale layer of it, or fold it away."""
    x = x if gain == 1 else editor.add("Mul", x, float(gain))
    return editor.add("Add", x, float(shift)) if shift else x


def _sigmoid(editor: Editor, x: ir.Value, gain: float = 1.0, shift: float = 0.0) -> ir.Value:
    return editor.add("Sigmoid", scaled(editor, x, gain, shift))


def _odd_cubic(editor: Editor, x: ir.Value, linear: float, cubic: float) -> ir.Value:
    return editor.add("Mul", x, scaled(editor, editor.add("Mul", x, x), cubic, linear))


def _gelu_gate(editor: Editor, z: ir.Value) -> ir.Value:
    """GELU's gate.

    The logit of the normal distribution is nearly a cubic. Tanh bounds it in one pass, where a Clip takes three.
    """
    return _sigmoid(editor, _odd_cubic(editor, editor.add("Tanh", z), 15.948574, 79.550194))


def _tanh_gelu_gate(editor: Editor, x: ir.Value) -> ir.Value:
    """1 + tanh(u) = 2 Sigmoid(2 u). The Clip keeps the cube within FP16's range."""
    gain, cubic = _TANH_GELU
    near = editor.add_clip(x, -_SATURATES, _SATURATES)
    return _sigmoid(editor, _odd_cubic(editor, near, gain, gain * cubic))


def _erf(editor: Editor, x: ir.Value) -> ir.Value:
    return editor.add("Tanh", _odd_cubic(editor, editor.add("Tanh", scaled(editor, x, 0.14)), 8.057789, 40.77955))


def _mish_gate(editor: Editor, x: ir.Value) -> ir.Value:
    """tanh(softplus(x)) = Sigmoid(x + softplus(x - log 2)), and the gate is 1 before that softplus grows large."""
    root = _sigmoid(editor, x, 0.56325, -0.95485)
    return _sigmoid(editor, editor.add("Add", x, scaled(editor, editor.add("Mul", root, root), 5.26209)))


def _rough_mish_gate(editor: Editor, x: ir.Value) -> ir.Value:
    gate = _sigmoid(editor, x, 1.0491, -0.57086)
    return editor.add("Mul", gate, scaled(editor, gate, -1.03125, 2.03125))


def _softplus(editor: Editor, x: ir.Value) -> ir.Value:
    """Relu(x) + log(1 + exp(-|x|))."""
    bump = scaled(editor, _sigmoid(editor, editor.add("Abs", x), -0.984339, -0.964663), 2.510438)
    return editor.add("Add", editor.add("Relu", x), bump)


def _negative_expm1(editor: Editor, x: ir.Value) -> ir.Value:
    """exp(-u) - 1 = -tanh(u / 2) (1 + exp(-u)), with u = Relu(-x). It is exactly 0 from 0 up."""
    half = editor.add_clip(scaled(editor, x, -0.527424), 0.0, _SATURATES)
    rest = scaled(editor, _sigmoid(editor, half, -1.112609 / 0.527424, -2.5), -11.721894, -1.0)
    return editor.add("Mul", editor.add("Tanh", half), rest)


def _rough_negative_expm1(editor: Editor, x: ir.Value) -> ir.Value:
    """exp(min(x, 0)) - 1, from the tail of a Sigmoid, which is an exponential."""
    tail = _sigmoid(editor, editor.add("Relu", scaled(editor, x, -1.0)), -1.05636, -2.5)
    return scaled(editor, tail, 1 + math.exp(2.5), -1.0)


def _softsign(editor: Editor, x: ir.Value) -> ir.Value:
    """Softsign as a sum of Tanhs.

    It nears 1 so slowly that it takes a Tanh for every octave or two. Gains above 1 act on a bounded term.
    """
    terms = [editor.add("Tanh", scaled(editor, x, gain)) for gain in _SOFTSIGN_GAINS]
    terms += [editor.add("Tanh", scaled(editor, terms[2], gain)) for gain in _SOFTSIGN_STEEP_GAINS]
    weighted = (scaled(editor, term, weight) for term, weight in zip(terms, _SOFTSIGN_WEIGHTS, strict=True))
    return functools.reduce(functools.partial(editor.add, "Add"), weighted)


def erf(x: Array) -> Array:
    return np.asarray(np.vectorize(math.erf, otypes=[float])(x))


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-softplus(-x)))


def softplus(x: Array) -> Array:
    return np.asarray(np.logaddexp(0, x))


_NEAR_SILU = Formula(0.021, _sigmoid, 1.702)
"""A gain of 1.77 has a lower bound, but errs more near 0, where most values lie."""

GELU = Activation(
    "GELU", lambda x: x * (1 + erf(x / math.sqrt(2))) / 2, (_NEAR_SILU, Formula(0.000032, _gelu_gate, 0.1))
)
TANH_GELU = Activation(
    "GELU",
    lambda x: x * sigmoid(_TANH_GELU[0] * (x + _TANH_GELU[1] * x**3)),
    (_NEAR_SILU, Formula(0.0, _tanh_gelu_gate, 1.0)),
)
MISH = Activation(
    "Mish",
    lambda x: x * np.tanh(softplus(x)),
    (Formula(0.0047, _rough_mish_gate, 1.0), Formula(0.00027, _mish_gate, 1.0)),
)
SILU = Activation("SiLU", lambda x: x * sigmoid(x), (Formula(0.0, _sigmoid, 1.0),))
SOFTPLUS = Activation("Softplus", softplus, (Formula(0.00041, _softplus),))
ELU = Activation(
    "ELU",
    lambda x: np.expm1(np.minimum(x, 0)),
    (Formula(0.0058, _rough_negative_expm1), Formula(0.00024, _negative_expm1)),
)
"""Its curved half. ELU, SELU and CELU each add a multiple of Relu(x)."""
ERF = Activation("Erf", erf, (Formula(0.000073, _erf),))
SOFTSIGN = Activation("Softsign", lambda x: x / (1 + np.abs(x)), (Formula(0.0003, _softsign),))

ACTIVATIONS = (GELU, TANH_GELU, MISH, SILU, SOFTPLUS, ELU, ERF, SOFTSIGN)
