"""Sets a model's inputs and outputs as the options say, and widens half-precision models."""

import difflib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text, shape_text
from dla_toolkit.compiler.frontend.reading import set_constant
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.ops import NCHW_ONLY
from dla_toolkit.compiler.ir.query import attribute, constant, name_of, optional_input, values_by_name
from dla_toolkit.errors import InputError

MAX_INPUT_ELEMENTS = 1 << 40
_SHAPE_INPUT = {"Reshape": 1, "Resize": 3}
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def declared_shape(value: ir.Value) -> tuple[int | None, ...] | None:
    """The shape with None for each open dimension, which exporters write as a name, as nothing, as -1 or as 0."""
    if value.shape is None:
        return None
    return tuple(side if isinstance(side, int) and side > 0 else None for side in value.shape)


def fix_input_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """Give every input a static shape, and forget the shapes that the file states inside. Returns notices."""
    inputs = {name_of(value): value for value in model.graph.inputs}
    for name in shapes.keys() - inputs.keys():
        raise InputError(f"{option('shape')} names {name!r}, but the model's inputs are {names_text(inputs, 20)}.")
    symbols: dict[object, int] = {}
    for name, shape in shapes.items():
        stated = inputs[name].shape
        if stated is not None and len(stated) != len(shape):
            found = shape_text(declared_shape(inputs[name]) or ())
            raise InputError(
                f"{option('shape')} gives {name!r} {len(shape)} dimensions, but it has {len(stated)}: {found}."
            )
        named = zip(stated or (), shape, strict=False)
        symbols.update({side.value: int(size) for side, size in named if not isinstance(side, int)})
    notices: list[str] = []
    changes = {inputs[name]: (old, int(shapes[name][0])) for name, old in changed_batches(model.graph, shapes).items()}
    for change in dict.fromkeys(changes.values()):
        _change_batch(Editor(model), {value for value in changes if changes[value] == change}, *change)
    for name, value in inputs.items():
        if not isinstance(value.type, ir.TensorType):
            raise InputError(f"Input {name!r} is not a tensor. Export the model with tensors as inputs.")
        fixed = _given(value, shapes[name], notices) if name in shapes else _completed(value, symbols, notices)
        if np.prod(fixed, dtype=np.float64) > MAX_INPUT_ELEMENTS:
            raise InputError(f"Input {name!r} is {shape_text(fixed)}; the limit is {MAX_INPUT_ELEMENTS:,} values.")
        value.shape = ir.Shape(fixed)
    for node in model.graph.all_nodes():
        for value in () if node.domain and not shapes else node.outputs:
            value.shape = None
    return notices


def changed_batches(graph: ir.Graph, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The exported batch of each input to which `shapes` give another. An open batch goes along with a fixed one."""
    stated = {name_of(v): (declared_shape(v) or (None,))[0] for v in graph.inputs if shapes.get(name_of(v))}
    changed = {name: old for name, old in stated.items() if old and old != shapes[name][0]}
    by_new = {shapes[name][0]: old for name, old in changed.items()}
    return changed | {
        name: by_new[new] for name, old in stated.items() if not old and (new := shapes[name][0]) in by_new
    }


def _change_batch(editor: Editor, sources: set[ir.Value], old: int, new: int) -> None:
    """Change the batch in the shapes that follow these inputs.

    Exporters write a fixed batch into the target of each Reshape and the sizes of each Resize that follow.

    While the samples lie one after another, the first axis grows with the batch, even if it has merged with others.
    This is a guess at the model's meaning, which `equivalence.check_batch` then tests.
    """
    reached, batch_first = set(sources), set(sources)
    for node in editor.graph:
        if reached.isdisjoint(node.inputs):
            continue
        reached.update(node.outputs)
        moves_batch = node.op_type == "Transpose" and (attribute(node, "perm") or (1,))[0] != 0
        stays_first = not batch_first.isdisjoint(node.inputs) and not moves_batch and node.op_type != "Shape"
        if stays_first or node.op_type in NCHW_ONLY:
            batch_first.update(node.outputs)
        index = _SHAPE_INPUT.get(node.op_type, 0)
        sizes = constant(optional_input(node, index)) if index and "axes" not in node.attributes else None
        if sizes is None or sizes.ndim != 1 or not sizes.size or sizes[0] < 1 or sizes[0] % old:
            continue
        if node.inputs[0] in batch_first or (sizes.size > 1 and sizes[0] == old):
            grown = np.array([sizes[0] // old * new, *sizes[1:]], np.int64)
            editor.set_input(node, index, grown, f"{node.name}/sizes_for_batch_{new}")
            batch_first.update(node.outputs)


def _given(value: ir.Value, shape: Sequence[int], notices: list[str]) -> list[int]:
    stated = declared_shape(value) or ()
    if any(side not in (None, size) for side, size in zip(stated[1:], shape[1:], strict=False)):
        notices.append(
            f"Input {value.name!r} was exported as {shape_text(stated)} and is now {shape_text(shape)}. "
            "No layer was found to hold the old size. Other numbers that the exporter worked out stay as they are."
        )
    return [int(size) for size in shape]


def _completed(value: ir.Value, symbols: Mapping[object, int], notices: list[str]) -> list[int]:
    """The input's shape with its open dimensions filled in. One that is fixed on one input is fixed on all."""
    name, stated = name_of(value), declared_shape(value)
    if stated is None or value.shape is None:
        raise InputError(f"Input {name!r} has no shape. Give one, as in {option('shape', name + ':1x3x224x224')}.")
    names = [
        None if isinstance(side, int) or side.value in (None, "", "?", "-1") else side.value for side in value.shape
    ]
    sides = [side or (symbols.get(symbol) if symbol else None) for side, symbol in zip(stated, names, strict=True)]
    if None in sides[1:]:
        example = option("shape", f"{name}:{shape_text([sides[0] or 1, *(side or 224 for side in sides[1:])])}")
        found = " x ".join(str(side or symbol or "?") for side, symbol in zip(sides, names, strict=True))
        raise InputError(f"Input {name!r} is {found}, but DLA needs static shapes. Add, say, {example}.")
    if None in sides:
        notices.append(f"Input {name!r} has a symbolic batch, which is now 1. {option('shape')} sets another.")
    return [side or 1 for side in sides]


def find_tensors(graph: ir.Graph, names: Iterable[str]) -> list[ir.Value]:
    values = values_by_name(graph)
    values.pop("", None)
    names = list(names)
    for name in names:
        if name not in values:
            near = [name_of(node.outputs[0]) for node in graph if node.name == name]
            hint = "".join(f" Did you mean {n!r}?" for n in near or difflib.get_close_matches(name, values, 1))
            raise InputError(f"The model computes no tensor {name!r}.{hint}")
    return [values[name] for name in names]


def set_outputs(model: ir.Model, outputs: Sequence[ir.Value]) -> None:
    """Make these the model's outputs, each listed once, and remove whatever they do not need."""
    model.graph.outputs[:] = list(dict.fromkeys(outputs))
    RemoveUnusedNodesPass()(model)


def widened(dtype: ir.DataType) -> ir.DataType:
    return ir.DataType.FLOAT if dtype in _HALVES else dtype


def widen(model: ir.Model) -> None:
    """Make half-precision weights, casts, inputs and outputs float32. The weights' values do not change."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.dtype in _HALVES and value.const_value is not None:
                set_constant(value, _as_float32(value.const_value))
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            if isinstance(value.type, ir.TensorType) and value.dtype in _HALVES:
                value.type = ir.TensorType(ir.DataType.FLOAT)
        for node in graph:
            for name, entry in list(node.attributes.items()):
                if name in ("to", "dtype") and entry.type == ir.AttributeType.INT and entry.value in _HALVES:
                    node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
                elif entry.type == ir.AttributeType.TENSOR and entry.value.dtype in _HALVES:
                    node.attributes[name] = ir.AttrTensor(name, _as_float32(entry.value))


def _as_float32(tensor: ir.TensorProtocol) -> ir.Tensor:  # type: ignore[type-arg]
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)
