"""The fused operators that ONNX Runtime's optimizer saves, written again with the standard ones that they stand for."""

import math

import onnx
import onnx_ir as ir

from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.query import attributes, operand, optional_input

_DOMAIN = "com.microsoft"
_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"), "Clip": ("min", "max")}
"""What a FusedConv's `activation_params` are, in their order."""


def unfuse(model: ir.Model) -> None:
    """Replace the fused operators of a float32 model, in place. Each node's result keeps its name."""
    nodes = list(filter(_has_spelling, model.graph))
    if not nodes or any(value.dtype == ir.DataType.DOUBLE for value in model.graph.inputs):
        return
    editor = Editor(model)
    for node in nodes:
        editor.place = node
        node.outputs[0].shape = None  # The file may state it, where ours is inferred later.
        editor.replace(node.outputs[0], _SPELLINGS[node.op_type](editor, node))
        editor.remove(node)
    if not any(node.domain == _DOMAIN for node in model.graph.all_nodes()):
        model.opset_imports.pop(_DOMAIN, None)


def _has_spelling(node: ir.Node) -> bool:
    """Whether standard operators can stand for it. ONNX Runtime also fuses some that the standard has dropped."""
    is_known = node.domain == _DOMAIN and node.op_type in _SPELLINGS
    return is_known and onnx.defs.has(node.attributes.get_string("activation") or "Identity")


def _gelu(editor: Editor, node: ir.Node) -> ir.Value:
    x = operand(node)
    if bias := optional_input(node, 1):
        x = editor.add("Add", x, bias)
    if node.op_type == "FastGelu":
        cubic = editor.add("Add", x, editor.add("Mul", editor.add("Pow", x, 3.0), 0.044715))
        curve = editor.add("Tanh", editor.add("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = editor.add("Erf", editor.add("Div", x, math.sqrt(2)))
    return editor.add("Mul", editor.add("Mul", x, editor.add("Add", curve, 1.0)), 0.5)


def _quick_gelu(editor: Editor, node: ir.Node) -> ir.Value:
    """x * Sigmoid(alpha * x). With an alpha of 1, this is how every SiLU is saved."""
    x, alpha = operand(node), node.attributes.get_float("alpha", 1.702)
    return editor.add("Mul", x, editor.add("Sigmoid", x if alpha == 1 else editor.add("Mul", x, alpha)))


def _layer_and_activation(editor: Editor, node: ir.Node) -> ir.Value:
    own = {name: value for name, value in attributes(node).items() if not name.startswith("activation")}
    stated = {name.partition("_")[2]: value for name, value in attributes(node).items() if name not in own}
    y = editor.add(node.op_type.removeprefix("Fused"), *node.inputs[:3], **own)
    if summand := optional_input(node, 3):
        y = editor.add("Add", y, summand)
    if not (activation := stated.pop("", None)):
        return y
    stated.update(zip(_PARAMETERS.get(activation, ()), stated.pop("params", ()), strict=False))
    if activation == "Clip":
        return editor.add_clip(y, stated["min"], stated["max"])
    return editor.add(activation, y, **stated)


_SPELLINGS = {
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), _gelu),
    "QuickGelu": _quick_gelu,
    **dict.fromkeys(("FusedConv", "FusedGemm"), _layer_and_activation),
}
