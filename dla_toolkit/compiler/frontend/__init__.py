"""From whatever people export to one form: opset 17, float32, static shapes, and constants as initializers."""

import logging
from dataclasses import dataclass
from typing import cast, get_args

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from dla_toolkit._util.options import option, option_name
from dla_toolkit.compiler.frontend import io_tensors
from dla_toolkit.compiler.frontend.baked_sizes import EXPORT_AT_SHAPE, refuse_baked_sizes
from dla_toolkit.compiler.frontend.branches import runnable_values
from dla_toolkit.compiler.frontend.canonicalize import canonicalize
from dla_toolkit.compiler.frontend.fused import unfuse
from dla_toolkit.compiler.frontend.norms import choose_norms
from dla_toolkit.compiler.frontend.reading import ModelSource, read_model
from dla_toolkit.compiler.ir.editor import USERS_NAMES
from dla_toolkit.compiler.ir.ops import PACKING
from dla_toolkit.compiler.ir.query import constant, name_of, sole_consumer
from dla_toolkit.compiler.numerics.qdq_strip import strip_qdq
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import DtypeName, Interface, Tensor
from dla_toolkit.loadable.preprocess import PRESETS
from dla_toolkit.tasks.plain import with_implied_preprocess

__all__ = ["Loaded", "ModelSource", "load_model"]

log = logging.getLogger(__name__)


@dataclass
class Loaded:
    """A model in the compiler's form. `model` lists each output once, and is float32 where `interface` is float16."""

    model: ir.Model
    interface: Interface
    aliases: dict[str, str]
    imported_scales: dict[str, float]
    operators: dict[str, str]
    """Each node's operator, as the file has it."""
    exported_batches: dict[str, int]
    """For each input whose fixed batch the options have changed, the one in the file."""


def load_model(source: ModelSource, options: ModelOptions, *, keep_qdq: bool = False) -> Loaded:
    model = read_model(source)
    graph = model.graph
    outputs = io_tensors.find_tensors(graph, options.outputs) if options.outputs else list(graph.outputs)
    declared = [(name_of(value), value.dtype, value.shape) for value in outputs]
    io_tensors.set_outputs(model, outputs)
    refuse_baked_sizes(model, options.shape)
    batches = io_tensors.changed_batches(graph, options.shape)
    exported_batch = _batch(graph.inputs[0].shape) if graph.inputs else None
    for notice in io_tensors.fix_input_shapes(model, options.shape):
        log.warning("%s", notice)
    inputs = tuple(_describe(value, value.dtype) for value in graph.inputs)
    operators = {name_of(node): node.op_type for node in graph.all_nodes()}
    graph.meta[USERS_NAMES] = {value.name for node in graph for value in (*node.inputs, *node.outputs) if value}
    io_tensors.widen(model)
    scales = {} if keep_qdq else strip_qdq(model, options, announce=options.precision == "int8")
    if scales and options.precision != "int8":
        int8 = option("precision", "int8")
        log.warning("The model has Q/DQ nodes, but the precision is FP16. Give %s to use their scales.", int8)
    unfuse(model)
    aliases = canonicalize(model, EXPORT_AT_SHAPE if options.shape else "Export the model again.")
    if not options.exact:
        choose_norms(model)
    results = {name_of(value): value for value in graph.outputs}
    for name, _, shape in declared:
        _reconcile(results[name], shape, exported_batch, _batch(graph.inputs[0].shape) if graph.inputs else None)
    values = runnable_values(graph)
    interface = Interface(
        inputs=tuple(replace(tensor, test_value=values.get(tensor.name)) for tensor in inputs),
        outputs=tuple(_describe(results[name], dtype) for name, dtype, _ in declared),
        preprocess=options.preprocessing(),
        image_input=options.image_input,
        metadata=dict(model.metadata_props),
    )
    interface = _with_implied_preprocess(interface, options, graph.inputs[0] if graph.inputs else None)
    if interface.image_input and not interface.preprocess:
        raise InputError(
            f"{option_name('image_input')} needs to know how pixels are scaled: give {option('preprocess')}, "
            f"or {option('mean')} and {option('std')}.",
            option="image_input",
        )
    return Loaded(model, interface, aliases, scales, operators, batches)


def _with_implied_preprocess(interface: Interface, options: ModelOptions, picture: ir.Value | None) -> Interface:
    """The interface with the preprocessing that the metadata implies, unless the options state one.

    A white level describes the user's files, so alone it does not displace what the model's metadata says.
    """
    if options.states_preprocessing:
        return interface
    implied = with_implied_preprocess(replace(interface, preprocess=None))
    if not (implied.preprocess and picture):
        return interface
    std = PRESETS["raw"].std if _is_divided_by_255(picture) else implied.preprocess.std
    return replace(implied, preprocess=replace(implied.preprocess, std=std, white_level=options.white_level))


def _is_divided_by_255(picture: ir.Value) -> bool:
    """Whether the graph scales its own pixels. People add that step, and leave the metadata as it was."""
    while moved := sole_consumer(picture, *PACKING):
        picture = moved.outputs[0]
    node = sole_consumer(picture, "Mul", "Div")
    numbers = [each for each in map(constant, node.inputs) if each is not None] if node else []
    return bool(node and numbers and np.allclose(numbers[0], 255 if node.op_type == "Div" else 1 / 255, rtol=0.01))


def _batch(shape: ir.Shape | None) -> int | None:
    return shape[0] if shape is not None and len(shape) > 1 and isinstance(shape[0], int) and shape[0] > 0 else None


def _reconcile(output: ir.Value, declared: ir.Shape | None, exported_batch: int | None, batch: int | None) -> None:
    """Refuse an output that has kept the exported batch, and give one of unknown rank its declared rank."""
    if exported_batch and batch != exported_batch == _batch(declared) == _batch(output.shape):
        raise InputError(f"Output {output.name!r} keeps its batch of {exported_batch}, not {batch}. {EXPORT_AT_SHAPE}")
    if output.shape is None and declared is not None:
        output.shape = ir.Shape([None] * len(declared))


def _describe(value: ir.Value, declared_type: ir.DataType | None) -> Tensor:
    """The manifest's entry for an input or output. The declared type counts where we widened it, or inferred none."""
    dtype = declared_type if declared_type and value.dtype in (None, io_tensors.widened(declared_type)) else value.dtype
    dtype = ir.DataType.FLOAT if dtype in (None, ir.DataType.BFLOAT16) else dtype
    is_tensor = value.type is None or isinstance(value.type, ir.TensorType)
    if not dtype or not is_tensor or dtype.numpy().name not in get_args(DtypeName):
        raise InputError(f"{value.name!r} is a {value.type}. A model's inputs and outputs must be tensors of numbers.")
    shape = (None,) if value.shape is None else tuple(side if isinstance(side, int) else None for side in value.shape)
    return Tensor(name=name_of(value), shape=shape, dtype=cast(DtypeName, dtype.numpy().name))
