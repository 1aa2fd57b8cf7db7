"""Chooses the format and precision of each input and output of a loadable."""

import collections
import dataclasses
import logging
from collections.abc import Callable
from typing import Literal

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from dla_toolkit._util.options import option
from dla_toolkit._util.text import bytes_text, names_text
from dla_toolkit.compiler import cost
from dla_toolkit.compiler.ir.ops import QDQ
from dla_toolkit.compiler.numerics.int8_model import int8_policy
from dla_toolkit.compiler.options import IoFormat, ModelOptions
from dla_toolkit.compiler.plan import DlaGraph, HostGraph, Plan
from dla_toolkit.compiler.rules.layers import why_not_hwc4
from dla_toolkit.data.resizing import ImageShape
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.layout import BLOCKED_FORMAT, Format
from dla_toolkit.loadable.manifest import Binding

log = logging.getLogger(__name__)

Side = Literal["input", "output"]


def set_io_precisions(plan: Plan, options: ModelOptions) -> Plan:
    """Give each input and output the precision that the user asked for, else that of the layers next to it."""

    def choose(graph: DlaGraph, binding: Binding, side: Side) -> Binding:
        asked = asked_format(plan, options, binding, side)
        value = _value(graph, binding, side)
        layer = value.producer() if side == "output" else None
        stays_fp16 = layer is not None and int8_policy(graph).of(layer) == "fp16"
        precision = asked.precision if asked else "fp16" if stays_fp16 else options.precision
        chosen = replace(binding, precision=precision, format=BLOCKED_FORMAT[precision])
        if asked and asked.format == "dla_hwc4" and (reason := _why_not_hwc4(graph, chosen)):
            raise InputError(f"Input {binding.name!r} cannot be dla_hwc4: {reason}. Choose dla_linear, or no format.")
        return replace(chosen, format=asked.format) if asked else chosen

    return _map_bindings(plan, choose)


def choose_formats(plan: Plan, options: ModelOptions) -> Plan:
    """Give each input and output its format: dla_hwc4 where it is allowed, else the faster of the others.

    Precisions must be final. dla_hwc4 needs no reformatting and lets the first convolution fill its steps, so it wins
    under any parameters.
    """

    def choose(graph: DlaGraph, binding: Binding, side: Side) -> Binding:
        hwc4_refusal = _why_not_hwc4(graph, binding) if side == "input" else "it is an output"
        if asked := asked_format(plan, options, binding, side):
            if asked.format == "dla_hwc4" and hwc4_refusal:
                raise InputError(f"Input {binding.name!r} cannot be dla_hwc4: {hwc4_refusal}.")
            return binding
        if not hwc4_refusal:
            return replace(binding, format="dla_hwc4")
        formats: list[Format] = [BLOCKED_FORMAT[binding.precision], "dla_linear"]
        return min((replace(binding, format=each) for each in formats), key=cost.transfer)

    return _map_bindings(plan, choose)


def check_pictures(plan: Plan) -> None:
    """Refuse preprocessing that does not suit the first input: now, and not at the first picture."""
    interface, first = plan.interface, plan.interface.inputs[0]
    if not interface.preprocess:
        return
    image = ImageShape.of(first)
    interface.preprocess.normalization(interface.image_input or image.frame_kind, image.channels)
    log.info("Pictures become input %r by: %s.", first.name, interface.preprocess)
    if not interface.image_input:
        return
    hosts = (part.model.graph.inputs for part in plan.parts if isinstance(part, HostGraph))
    bindings = [binding for graph in plan.dla_graphs for binding in graph.inputs if binding.name == first.name]
    if (
        np.dtype(first.dtype).kind != "f"
        or first.name in (value.name for values in hosts for value in values)
        or any(binding.nchw[1:] != (image.channels, image.height, image.width) for binding in bindings)
    ):
        asked = option("image_input")
        raise InputError(f"{asked} needs a float input that goes straight to the DLA, and {first.name!r} is not.")


def announce_formats(plan: Plan) -> None:
    """Log a line for each side and format."""
    groups = collections.defaultdict(list)
    for graph in plan.dla_graphs:
        for side, bindings in (("Input", graph.inputs), ("Output", graph.outputs)):
            for binding in bindings:
                groups[side, f"{binding.precision}:{binding.format}"].append(binding)
    for (side, form), members in groups.items():
        names = names_text((each.name for each in members), len(members) if log.isEnabledFor(logging.DEBUG) else 3)
        subject = f"{side} {names} is" if len(members) == 1 else f"{side}s {names} are"
        log.info("%s %s, %s.", subject, form, bytes_text(sum(each.layout.size for each in members)))


def asked_format(plan: Plan, options: ModelOptions, binding: Binding, side: Side) -> IoFormat | None:
    """The format that the user asked for this binding, if any.

    The input format is about the model's inputs, where they reach a loadable at all.
    """
    names = {tensor.name for tensor in plan.interface.inputs}
    first = plan.dla_graphs[0].inputs
    is_asked_of = side == "output" or binding.name in names or binding.name in (b.name for b in first)
    return options.io_format(side) if is_asked_of else None


def _why_not_hwc4(graph: DlaGraph, binding: Binding) -> str | None:
    layers = _layers_reading(_value(graph, binding, "input"))
    if reason := why_not_hwc4(binding.nchw[1], layers):
        return reason
    if graph.is_quantized and int8_policy(graph).of(layers[0]) != binding.precision:
        return "its convolution runs in another precision"
    return None


def _layers_reading(value: ir.Value) -> list[ir.Node]:
    return [
        layer
        for node in value.consumers()
        for layer in (_layers_reading(node.outputs[0]) if node.op_type in QDQ else [node])
    ]


def _value(graph: DlaGraph, binding: Binding, side: Side) -> ir.Value:
    values = graph.model.graph.inputs if side == "input" else graph.model.graph.outputs
    return next(value for value in values if value.name == binding.name)


def _map_bindings(plan: Plan, choose: Callable[[DlaGraph, Binding, Side], Binding]) -> Plan:
    parts = [
        dataclasses.replace(
            part,
            inputs=tuple(choose(part, binding, "input") for binding in part.inputs),
            outputs=tuple(choose(part, binding, "output") for binding in part.outputs),
        )
        if isinstance(part, DlaGraph)
        else part
        for part in plan.parts
    ]
    return dataclasses.replace(plan, parts=parts)
