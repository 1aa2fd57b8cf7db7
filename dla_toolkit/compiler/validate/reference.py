"""The user's own model in ONNX Runtime: what every other result is compared with."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction

import numpy as np
import onnx
import onnx_ir as ir

from dla_toolkit.compiler.execute.session import OrtSession
from dla_toolkit.compiler.frontend import io_tensors
from dla_toolkit.compiler.frontend.baked_sizes import nodes_at, refuse_baked_sizes
from dla_toolkit.compiler.frontend.opsets import NEWEST_IR_VERSION, runnable_opset, set_attributes
from dla_toolkit.compiler.frontend.reading import ModelSource, read_model
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.ops import WINDOWED
from dla_toolkit.compiler.ir.query import (
    attribute,
    may_drop_last_window,
    name_of,
    optional_input,
    same_padding_is_negative,
    static_shape,
)
from dla_toolkit.compiler.numerics.qdq_strip import strip_qdq
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.types import Array, Feeds, Shape

_FAULTY_AVERAGES = 19
"""From this opset, ONNX Runtime 1.23 (JetPack 6's) miscounts an AveragePool's padding unless all pads are equal."""


def original_model(source: ModelSource, options: ModelOptions) -> ir.Model:
    """The model with the options' shapes and outputs, and otherwise only as changed as ONNX Runtime needs it."""
    model = read_model(source)
    graph, opset = model.graph, model.opset_imports[""]
    io_tensors.set_outputs(model, io_tensors.find_tensors(graph, options.outputs) if options.outputs else graph.outputs)
    _spell_out_same_padding(model, options)
    _slice_after_short_pools(model, options)
    io_tensors.fix_input_shapes(model, options.shape)
    _hide_shapes_from_branches(model)
    known = (node for node in graph.all_nodes() if not node.domain and onnx.defs.has(node.op_type, opset))
    model.opset_imports[""] = max((runnable_opset(node, opset) for node in known), default=opset)
    model.ir_version = NEWEST_IR_VERSION
    if model.opset_imports[""] >= _FAULTY_AVERAGES:
        _pad_ahead_of_averages(model)
    return model


def open_original(
    source: ModelSource, options: ModelOptions, extra_outputs: Iterable[str] = ()
) -> Callable[[Feeds], Feeds]:
    """The model as a function. At another batch than the exported one, its outputs come from the untouched model.

    A Q/DQ model saturates at every range, whatever a build keeps of that. It does not round: that would count as the
    build's error.
    """

    def unrounded(model: ir.Model) -> ir.Model:
        if all(value.dtype != ir.DataType.FLOAT16 for value in model.graph.inputs):
            strip_qdq(model, ModelOptions())
        return model

    model = read_model(source)
    if options.outputs:
        io_tensors.set_outputs(model, io_tensors.find_tensors(model.graph, options.outputs))
    refuse_baked_sizes(model, options.shape)
    whole = OrtSession(unrounded(original_model(source, options)), extra_outputs)
    if not (batches := io_tensors.changed_batches(model.graph, options.shape)):
        return whole
    by_sample = BySample(source, options, batches, unrounded)
    return lambda feeds: {**(results := whole(feeds)), **by_sample(feeds, results)}


class BySample:
    """Runs the untouched model at its exported `batches`, as often as it takes to cover another batch."""

    def __init__(
        self,
        source: ModelSource,
        options: ModelOptions,
        batches: Mapping[str, int],
        adapt: Callable[[ir.Model], ir.Model] = lambda model: model,
    ) -> None:
        self._batches = batches
        shapes = {name: (batches.get(name, shape[0]), *shape[1:]) for name, shape in options.shape.items() if shape}
        self._session = OrtSession(adapt(original_model(source, dataclasses.replace(options, shape=shapes))))
        self._runs = max(Fraction(options.shape[name][0], old) for name, old in batches.items())

    def __call__(self, feeds: Feeds, whole: Feeds) -> Feeds:
        """The joined results. `whole` has those of the model with the new batch, whose shapes show each batch axis."""
        results = []
        for run in range(math.ceil(self._runs)):
            rows = {name: np.arange(run * old, (run + 1) * old) for name, old in self._batches.items()}
            results.append(self._session({**feeds, **{n: feeds[n].take(at, 0, mode="wrap") for n, at in rows.items()}}))
        return {name: self._joined([found[name] for found in results], whole[name].shape) for name in results[0]}

    def _joined(self, pieces: list[Array], shape: Shape) -> Array:
        if pieces[0].shape == shape and all(np.array_equal(piece, pieces[0]) for piece in pieces):
            return pieces[0]  # It does not depend on the input.
        is_ragged = len({piece.shape for piece in pieces}) > 1
        sides = zip(pieces[0].shape, shape, *(piece.shape for piece in pieces if is_ragged), strict=False)
        axis = next((axis for axis, found in enumerate(sides) if len(set(found)) > 1), 0)
        joined = np.concatenate([np.atleast_1d(piece) for piece in pieces], axis)
        return joined.take(np.arange(int(joined.shape[axis] * self._runs / len(pieces))), axis)


def _spell_out_same_padding(model: ir.Model, options: ModelOptions) -> None:
    """Replaces `auto_pad` by `pads` where a stride passes the kernel.

    There ONNX Runtime crops a Conv's input, against ONNX, and fails on a pool.
    """
    windows = (node for node in model.graph if node.op_type in WINDOWED and node.op_type != "ConvTranspose")
    faulty = [node for node in windows if not node.domain and _may_be_padded_wrongly(node)]
    shaped = nodes_at(model, options.shape) if faulty else {}
    for node in faulty:
        if (twin := shaped.get(name_of(node))) is not None and "auto_pad" not in twin.attributes:
            set_attributes(node, pads=attribute(twin, "pads"))
            del node.attributes["auto_pad"]


def _may_be_padded_wrongly(node: ir.Node) -> bool:
    """Whether its padding is SAME, and it is dilated or its stride may pass its kernel."""
    if not attribute(node, "auto_pad").startswith("SAME"):
        return False
    if max(attribute(node, "dilations") or (1,)) > 1:
        return True
    has_kernel = attribute(node, "kernel_shape") or static_shape(optional_input(node, 1))
    return max(attribute(node, "strides") or (1,)) > 1 and (not has_kernel or same_padding_is_negative(node))


def _slice_after_short_pools(model: ir.Model, options: ModelOptions) -> None:
    """Follows each pool that may drop its last window by a Slice that takes all of its result.

    Before opset 22, ONNX Runtime infers that window without computing it, and then refuses the layers that follow.
    """
    pools = [node for node in model.graph if not node.domain and may_drop_last_window(node)]
    if not pools:
        return
    shaped, editor = nodes_at(model, options.shape), Editor(model)

    def whole(pooled: ir.Value, sides: Shape) -> ir.Value:
        return editor.add("Slice", pooled, [0] * len(sides), sides, list(range(2, 2 + len(sides))))

    for node in pools:
        if (twin := shaped.get(name_of(node))) is not None and (shape := static_shape(twin.outputs[0])):
            for value in filter(lambda value: value.name, node.outputs):
                editor.insert_after(value, functools.partial(whole, sides=shape[2:]), take_name=True)
                editor.rename(value, f"{name_of(node)}/unsliced")  # Not the name of one of the plan's Slices.


def _hide_shapes_from_branches(model: ir.Model) -> None:
    """Makes the input shapes of a model with an If dynamic.

    ONNX Runtime would refuse a branch that does not suit the inputs' shapes, even if it is never taken.
    """
    if any(node.op_type == "If" for node in model.graph):
        for value in model.graph.inputs:
            value.shape = ir.Shape([None] * len(value.shape or ()))


def _pad_ahead_of_averages(model: ir.Model) -> None:
    editor = Editor(model)
    for node in model.graph:
        if node.op_type != "AveragePool" or node.domain or attribute(node, "ceil_mode"):
            continue
        if attribute(node, "count_include_pad") and len(set(pads := attribute(node, "pads", ()))) > 1:
            editor.place, rank = node, len(pads) // 2
            editor.set_input(node, 0, editor.add("Pad", node.inputs[0], [0, 0, *pads[:rank], 0, 0, *pads[rank:]]))
            del node.attributes["pads"]
