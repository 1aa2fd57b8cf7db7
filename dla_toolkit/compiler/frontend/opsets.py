"""Brings nodes of any opset to the one that we compile, and back up where a host part holds a newer operator.

onnx.version_converter is of no use here: it works on whole models, cannot go down past Reduce or Split, and changes
what an old Resize computes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.query import OPSET, attribute, constant, operand, optional_input, static_shape

IR_VERSION = 8
NEWEST_IR_VERSION = 10
_WIDELY_RUN_OPSET = 22
"""The oldest ONNX Runtime that we support runs it. Later ones add operators and types, and change no meaning."""

_REDUCTIONS = tuple(
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
)
_CHANGED_MEANING = {"GridSample": 20, "DFT": 20}
_ONLY_FOR_NEW_TYPES = ("saturate", "round_mode")
_NEWER_CHOICES = {
    "Pad": ("mode", ("wrap",)),
    "Resize": ("coordinate_transformation_mode", ("half_pixel_symmetric",)),
    "ScatterND": ("reduction", ("max", "min")),
    "ScatterElements": ("reduction", ("max", "min")),
}
_ATTRIBUTES_THAT_BECAME_INPUTS = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "ReduceSum": (13, ("axes",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, ("axes",)),
    "Upsample": (9, ("scales",)),
}


def set_attributes(node: ir.Node, **values: Any) -> None:
    node.attributes.update({entry.name: entry for entry in ir.convenience.convert_attributes(values)})


def convert(editor: Editor, node: ir.Node, opset: int) -> ir.Value | None:
    """Change a node of `opset` in place, or return what replaces it. Without an older form, it gets a `version`."""
    if opset < OPSET:
        return _upgrade(editor, node, opset)
    if node.op_type == "Swish":
        data, alpha = operand(node), attribute(node, "alpha", 1.0)
        return editor.add("Mul", data, editor.add("Sigmoid", data if alpha == 1 else editor.add("Mul", data, alpha)))
    if opset > OPSET and not _downgrade(editor, node, opset):
        node.version = runnable_opset(node, opset)
    return None


def _upgrade(editor: Editor, node: ir.Node, opset: int) -> ir.Value | None:
    since, names = _ATTRIBUTES_THAT_BECAME_INPUTS.get(node.op_type, (0, ()))
    for index, name in enumerate(names if opset < since else (), 1):
        if (entry := node.attributes.pop(name, None)) is not None:
            editor.set_input(node, index, [entry.value] if name == "k" else entry.value)
    if node.op_type in ("Upsample", "Resize"):
        _upgrade_resize(editor, node, opset)
    elif node.op_type in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        return _upgrade_softmax(editor, node)
    elif node.op_type == "RoiAlign" and opset < 16:
        set_attributes(node, coordinate_transformation_mode="output_half_pixel")
    elif node.op_type == "Scatter":
        node.op_type = "ScatterElements"
    elif node.op_type == "BatchNormalization":
        node.attributes.pop("spatial", None)
        # Further outputs used to mean training mode, in which PyTorch standardizes the weights of an NFNet or BiT.
        if opset < 14 and any(value.name for value in node.outputs[1:]):
            set_attributes(node, training_mode=1)
            node.resize_outputs(3)
    elif node.op_type == "Dropout":
        node.attributes.pop("ratio", None)
    return None


def _upgrade_resize(editor: Editor, node: ir.Node, opset: int) -> None:
    if opset < 11:
        scales, numbers = node.inputs[1], constant(node.inputs[1])
        node.op_type = "Resize"
        editor.set_input(node, 2, scales)
        editor.set_input(node, 1, None)
        rounding = "ceil" if numbers is not None and numbers.min() < 1 else "floor"
        mode = "nearest" if attribute(node, "mode").lower() == "nearest" else "linear"
        set_attributes(node, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)
    elif attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        # Its coordinate is half_pixel's plus a half, so its floor is half_pixel's rounding upwards.
        if (attribute(node, "mode"), attribute(node, "nearest_mode")) != ("nearest", "floor"):
            raise ValueError("tf_half_pixel_for_nn is supported only with nearest and floor")
        set_attributes(node, coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil")


def _upgrade_softmax(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Upgrade a Softmax from before opset 13, which spanned every axis from `axis` on."""
    data, axis = operand(node), node.attributes.get_int("axis", 1)
    shape = static_shape(data)
    if shape is not None:
        spanned = [index for index in range(len(shape))[axis:] if shape[index] != 1]
        if len(spanned) <= 1:
            set_attributes(node, axis=spanned[0] if spanned else axis)
            return None
    flat = editor.add(node.op_type, editor.add("Flatten", data, axis=axis), axis=1)
    return editor.add("Reshape", flat, editor.add("Shape", data) if shape is None else shape)


def _downgrade(editor: Editor, node: ir.Node, opset: int) -> bool:
    """Whether the node is now valid in our opset. If not, it is still valid in its own."""
    if not _takes_types(node, OPSET) or opset >= _CHANGED_MEANING.get(node.op_type, opset + 1):
        return False
    name, choices = _NEWER_CHOICES.get(node.op_type, ("", ()))
    if choices and attribute(node, name) in choices:
        return False
    _drop_idle_attributes(node, opset, OPSET)
    if node.op_type in _DOWNGRADES and not _DOWNGRADES[node.op_type](editor, node):
        return False
    return _is_valid_in(node, OPSET)


def _takes_types(node: ir.Node, opset: int) -> bool:
    """Whether that opset has the operator, for these inputs."""
    if not onnx.defs.has(node.op_type, opset):
        return False
    stated = zip(node.inputs, onnx.defs.get_schema(node.op_type, opset).inputs, strict=False)
    return all(_type_text(value) in allowed.types for value, allowed in stated if value is not None and value.type)


def _type_text(value: ir.Value) -> str:
    """The value's type as ONNX's schemas write it."""
    tensor = f"tensor({str(value.dtype).lower()})"
    return f"seq({tensor})" if isinstance(value.type, ir.SequenceType) else tensor


def _is_valid_in(node: ir.Node, opset: int) -> bool:
    schema = onnx.defs.get_schema(node.op_type, opset)
    return len(node.inputs) <= schema.max_input and node.attributes.keys() <= schema.attributes.keys()


def _drop_idle_attributes(node: ir.Node, opset: int, older: int) -> None:
    """Remove the attributes that the older opset lacks, where they have no effect."""
    stated = onnx.defs.get_schema(node.op_type, opset).attributes
    for name in node.attributes.keys() - onnx.defs.get_schema(node.op_type, older).attributes.keys():
        default = stated[name].default_value
        is_default = default.type and ir.serde.deserialize_attribute(default).value == node.attributes[name].value
        if is_default or name in _ONLY_FOR_NEW_TYPES or (name == "dilations" and max(attribute(node, name)) == 1):
            del node.attributes[name]


def _downgrade_reduction(editor: Editor, node: ir.Node) -> bool:
    axes = constant(optional_input(node, 1))
    if axes is None and optional_input(node, 1) is not None:
        return False
    if axes is not None and axes.size:
        node.attributes.pop("noop_with_empty_axes", None)
        set_attributes(node, axes=axes.ravel().tolist())
    node.resize_inputs(1)
    return True


def _downgrade_split(editor: Editor, node: ir.Node) -> bool:
    """Drop `num_outputs` if the shape is static, since canonicalization then writes out the sizes."""
    if static_shape(node.inputs[0]) is not None:
        node.attributes.pop("num_outputs", None)
    return True


def _downgrade_pad(editor: Editor, node: ir.Node) -> bool:
    pads, axes, shape = constant(node.inputs[1]), constant(optional_input(node, 3)), operand(node).shape
    if pads is not None and axes is not None and shape is not None:
        every_axis = np.zeros((2, len(shape)), np.int64)
        every_axis[:, axes] = pads.reshape(2, -1)
        editor.set_input(node, 1, every_axis.ravel())
        node.resize_inputs(3)
    return True


def _downgrade_resize(editor: Editor, node: ir.Node) -> bool:
    axes, shape = attribute(node, "axes"), static_shape(node.inputs[0])
    index = 2 if optional_input(node, 3) is None else 3
    numbers, region = constant(node.inputs[index]), attribute(node, "coordinate_transformation_mode")
    if axes and shape and numbers is not None and region != "tf_crop_and_resize":
        if "keep_aspect_ratio_policy" in node.attributes:
            return False
        every_axis = np.array(shape if index == 3 else [1] * len(shape), numbers.dtype)
        every_axis[list(axes)] = numbers
        editor.set_input(node, index, every_axis)
        del node.attributes["axes"]
    return True


_DOWNGRADES: dict[str, Callable[[Editor, ir.Node], bool]] = {
    **dict.fromkeys(_REDUCTIONS, _downgrade_reduction),
    "Pad": _downgrade_pad,
    "Resize": _downgrade_resize,
    "Split": _downgrade_split,
}


def runnable_opset(node: ir.Node, opset: int) -> int:
    """The node's own opset, or an older one of the same meaning that more releases of ONNX Runtime run."""
    if opset > _WIDELY_RUN_OPSET and _takes_types(node, _WIDELY_RUN_OPSET):
        _drop_idle_attributes(node, opset, _WIDELY_RUN_OPSET)
        if _is_valid_in(node, _WIDELY_RUN_OPSET):
            return _WIDELY_RUN_OPSET
    return min(opset, max(_WIDELY_RUN_OPSET, onnx.defs.get_schema(node.op_type, opset).since_version))


def raise_opset(model: ir.Model) -> None:
    """Give the model the opset of its newest node, and bring the others up to it."""
    opset = max((node.version or OPSET for node in model.graph.all_nodes() if not node.domain), default=OPSET)
    if opset == OPSET:
        return
    editor = Editor(model)
    for node in model.graph.all_nodes():
        if node.op_type in _REDUCTIONS and (axes := node.attributes.pop("axes", None)):
            editor.set_input(node, 1, axes.value)
        elif node.op_type == "Split" and optional_input(node, 1) is None:
            set_attributes(node, num_outputs=len(node.outputs))
    model.opset_imports[""], model.ir_version = opset, NEWEST_IR_VERSION
