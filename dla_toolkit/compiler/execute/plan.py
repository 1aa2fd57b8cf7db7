"""Runs a plan in ONNX Runtime as a list of steps, so that any tensor can be read or changed on the way."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.execute.session import LoadedStep, OrtSession, node_session
from dla_toolkit.compiler.ir.query import activations, name_of
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.loadable.manifest import Binding
from dla_toolkit.types import Array, Feeds

T = TypeVar("T")
Key = str | ir.Value
"""A tensor inside a part is known by its value, and an array between parts by its name."""


@dataclass(eq=False)
class Step:
    """A part, a DLA layer (then `node` is set), or the change of layout at a DLA part's input or output."""

    inputs: Sequence[Key]
    outputs: Sequence[Key]
    load: Callable[[], LoadedStep]
    node: ir.Node | None = None


Hook = Callable[[Step, LoadedStep, Sequence[Array]], Sequence[Array]]
"""Gives a step's outputs in its stead, from the step, its loaded form and its inputs."""


def steps_of(plan: Plan, extra_outputs: Collection[str] = (), *, by_layer: bool = False) -> list[Step]:
    """The steps in running order. A part that is one step gives its outputs, and those of `extra_outputs` in it."""
    steps = []
    for part in plan.parts:
        graph = part.model.graph
        made = (value for node in graph for value in node.outputs if not value.is_graph_output())
        extra = [value for value in made if value.name in extra_outputs]
        load = partial(_load_part, part.model, [name_of(value) for value in (*graph.outputs, *extra)])
        if not isinstance(part, DlaGraph):
            steps.append(Step([*map(name_of, graph.inputs)], [*map(name_of, graph.outputs), *extra], load))
            continue
        steps += [Step([b.name], [v], partial(_load_input, b)) for b, v in zip(part.inputs, graph.inputs, strict=True)]
        if by_layer:
            steps += [Step([*dict.fromkeys(activations(n))], n.outputs, partial(node_session, n), n) for n in graph]
        else:
            steps.append(Step(graph.inputs, [*graph.outputs, *extra], load))
        outputs = zip(part.outputs, graph.outputs, strict=True)
        steps += [Step([value], [binding.name], partial(_load_output, binding)) for binding, value in outputs]
    return steps


class PlanRunner:
    """A plan with all its steps loaded. Q/DQ nodes round; nothing else does."""

    def __init__(self, plan: Plan, extra_outputs: Collection[str] = (), *, by_layer: bool = False) -> None:
        self.loaded = {step: step.load() for step in steps_of(plan, set(extra_outputs), by_layer=by_layer)}

    def run(self, feeds: Feeds, hook: Hook | None = None) -> dict[Key, Array]:
        """Every tensor that passes between steps."""
        tensors: dict[Key, Array] = dict(feeds.items())
        for step, run in self.loaded.items():
            inputs = [tensors[key] for key in step.inputs]
            tensors.update(zip(step.outputs, hook(step, run, inputs) if hook else run(inputs), strict=True))
        return tensors

    def __call__(self, feeds: Feeds, hook: Hook | None = None) -> dict[str, Array]:
        """The tensors of `run`, by name."""
        return self.by_name(self.run(feeds, hook))

    @staticmethod
    def by_name(tensors: Mapping[Key, Array]) -> dict[str, Array]:
        """The tensors keyed by name. A part's input or output is the array between parts, not the DLA's NCHW tensor."""
        inner = {name_of(key): array for key, array in tensors.items() if isinstance(key, ir.Value)}
        return inner | {key: array for key, array in tensors.items() if isinstance(key, str)}


def map_samples(function: Callable[[Any], T], samples: Iterable[Any]) -> list[T]:
    """Maps over samples on all cores, since a node's session has one thread."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, samples))


def _load_part(model: ir.Model, outputs: Sequence[str]) -> LoadedStep:
    session, inputs = OrtSession(model, outputs), [name_of(value) for value in model.graph.inputs]
    return lambda arrays: [*map(session(dict(zip(inputs, arrays, strict=True))).__getitem__, outputs)]


def _load_input(binding: Binding) -> LoadedStep:
    def load(arrays: Sequence[Array]) -> list[Array]:
        values = np.asarray(binding.to_nchw(arrays[0]), np.float32, order="C")
        if binding.precision == "int8" and binding.scale:
            # Packing multiplies where QuantizeLinear divides. Near a tie they differ, and one code moves all after it.
            with np.errstate(over="ignore"):
                values = np.rint(values * np.float32(1 / binding.scale)) * np.float32(binding.scale)
        return [values]

    return load


def _load_output(binding: Binding) -> LoadedStep:
    return lambda arrays: [np.asarray(binding.from_nchw(arrays[0]), binding.dtype, order="C")]
