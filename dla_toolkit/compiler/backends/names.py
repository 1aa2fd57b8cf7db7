"""Names for a loadable's tensors that cuDLA reports whole and unambiguously."""

import dataclasses
import re

from msgspec.structs import replace

from dla_toolkit.compiler.plan import DlaGraph
from dla_toolkit.loadable.manifest import Binding

# cuDLA has room for 80 characters, and the DLA compiler may append an apostrophe.
_SAFE_NAME = re.compile(r"[A-Za-z0-9_./:-]{1,72}")


def with_device_names(graph: DlaGraph) -> DlaGraph:
    """The same graph, with `device_name` set on each binding whose own name is too long or odd."""
    taken = {value.name for node in graph.model.graph for value in (*node.inputs, *node.outputs) if value}

    def named(binding: Binding, fallback: str) -> Binding:
        if _SAFE_NAME.fullmatch(binding.name):
            return binding
        while fallback in taken:
            fallback += "_"
        return replace(binding, device_name=fallback)

    return dataclasses.replace(
        graph,
        inputs=tuple(named(binding, f"dla_input_{index}") for index, binding in enumerate(graph.inputs)),
        outputs=tuple(named(binding, f"dla_output_{index}") for index, binding in enumerate(graph.outputs)),
    )


def as_the_device_sees_it(graph: DlaGraph) -> DlaGraph:
    """The part for a backend, in which tensors and bindings go by their device names."""
    if not any(binding.device_name for binding in graph.inputs + graph.outputs):
        return graph
    model = graph.model.clone()
    for value, binding in zip((*model.graph.inputs, *model.graph.outputs), graph.inputs + graph.outputs, strict=True):
        value.name = binding.device_name or binding.name
    inputs, outputs = (
        tuple(replace(binding, name=binding.device_name or binding.name, device_name="") for binding in side)
        for side in (graph.inputs, graph.outputs)
    )
    return DlaGraph(model, inputs, outputs, graph.fp16_layers)
