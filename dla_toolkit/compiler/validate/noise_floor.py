"""A model's noise floor by perturbation, as in Monte Carlo arithmetic: how far float32's own rounding moves it."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir import ops
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.ops import PRODUCTS, SUMMING, UNIT_RANGE
from dla_toolkit.compiler.ir.query import constant, name_of
from dla_toolkit.types import Array, Shape

_OFFSETS = 1 << 16
_AXES_AS_INPUT = 18


class Perturbation:
    """Changes a model to multiply its weights, its sums and the tensors `also` by factors within `noise` of 1.

    Only tensors in `shapes` change. Their factors are new inputs of the model, which `feeds` draws afresh.
    """

    def __init__(self, model: ir.Model, shapes: Mapping[str, Shape], also: Collection[str], noise: float) -> None:
        self._editor, self._noise, self._opset = Editor(model), noise, model.opset_imports[""]
        self._random = np.random.default_rng(0)
        self._inputs: dict[str, Shape] = {}
        for node in list(model.graph):
            name = name_of(node.outputs[0])
            if name in shapes and (node.op_type in (*SUMMING, *UNIT_RANGE) or name in also):
                self._perturb(node, shapes[name])
        self._pool = self._factors((_OFFSETS + max(map(math.prod, self._inputs.values()), default=0),))

    def feeds(self) -> dict[str, Array]:
        starts = self._random.integers(_OFFSETS, size=len(self._inputs))
        placed = zip(self._inputs.items(), starts, strict=True)
        return {name: self._pool[start : start + math.prod(shape)].reshape(shape) for (name, shape), start in placed}

    def _factors(self, shape: Shape) -> Array:
        return 1 + np.float32(self._noise) * (2 * self._random.random(shape, np.float32) - 1)

    def _perturb(self, node: ir.Node, shape: Shape) -> None:
        editor = self._editor
        # Noise in the weights shows what is lost where large terms cancel.
        if node.op_type in PRODUCTS and (weights := constant(node.inputs[1])) is not None:
            editor.set_input(node, 1, weights * self._factors(weights.shape))
        factor = ir.val(editor.fresh_name("noise"), ir.DataType.FLOAT, shape)
        editor.graph.inputs.append(factor)
        self._inputs[name_of(factor)] = shape

        def perturbed(result: ir.Value) -> ir.Value:
            # The error of a Sigmoid or Softmax does not shrink with its result, which is 0.5 plus something.
            if node.op_type in UNIT_RANGE:
                return editor.add("Add", result, editor.add("Sub", factor, 1.0))
            return editor.add("Mul", self._in_float64(node, shape) if node.op_type in ops.LONG_SUMS else result, factor)

        editor.insert_after(node.outputs[0], perturbed, take_name=True)

    def _in_float64(self, node: ir.Node, shape: Shape) -> ir.Value:
        """The node's sum without its roundings, which over a large map of like values pile up beyond any `noise`."""
        editor = self._editor
        wide = editor.add("Cast", node.inputs[0], to=ir.DataType.DOUBLE)
        if node.op_type != "GlobalAveragePool":
            total = editor.add_node(node.op_type, [wide, *node.inputs[1:]], node.attributes).outputs[0]
        elif self._opset < _AXES_AS_INPUT:
            total = editor.add("ReduceMean", wide, axes=list(range(2, len(shape))))
        else:
            total = editor.add("ReduceMean", wide, list(range(2, len(shape))))
        return editor.add("Cast", total, to=ir.DataType.FLOAT)
