"""Streams data through the float plan, and finds the largest magnitude of each tensor that the DLA stores in FP16."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.progress import track
from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.ir.query import name_of
from dla_toolkit.compiler.numerics.int8_model import int8_policy, neighbours, tensors
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.rules import limits
from dla_toolkit.data.samples import Samples
from dla_toolkit.errors import InputError
from dla_toolkit.types import Feeds

LARGEST = float(limits.FP16_RANGE.high)
SAFE_PEAK = LARGEST / 2
"""Data that is still to come will pass the peaks of a sample of it."""

_KEPT_SAMPLES = 8
_SATURATING = ("Sigmoid", "Tanh", "Relu", "Clip")
"""Where infinity goes into one of these, the result is right, or else is as large itself."""


class Peak(NamedTuple):
    """A tensor's largest magnitude, and the name of the sample that gave it, if that is known."""

    magnitude: float = 0.0
    sample: str = ""


@dataclass
class Scan:
    """The peaks by tensor name, and a few of the samples by theirs: the most extreme, then some spread evenly."""

    peaks: dict[str, Peak] = field(default_factory=dict)
    kept: list[tuple[str, Feeds]] = field(default_factory=list)

    def add(self, plan: Plan, samples: Iterable[tuple[str, Feeds]]) -> None:
        """Take the peaks of these samples, which are read once and in constant memory."""
        watched = [value for part in plan.dla_graphs for value in _can_overflow(part)]
        run = PlanRunner(plan, list(map(name_of, watched))).run
        spread: list[tuple[str, Feeds]] = []
        extreme, highest, stride = [], -1.0, 1
        for index, (label, feeds) in enumerate(samples):
            for name in (name for name, array in feeds.items() if np.isnan(array).any()):
                raise InputError(f"Input {name!r} holds NaN in {label}.", option="calibration_data")
            with np.errstate(over="ignore"):
                results = run(feeds)
            for value in watched:
                array = results.pop(value)
                magnitude = float(np.maximum(array.max(), -array.min()))
                magnitude = math.inf if math.isnan(magnitude) else magnitude
                if magnitude > self.peaks.setdefault(name_of(value), Peak()).magnitude:
                    self.peaks[name_of(value)] = Peak(magnitude, label)
                if magnitude > highest:
                    extreme, highest = [(label, feeds)], magnitude
            if index % stride == 0:
                spread.append((label, feeds))
                if len(spread) == 2 * _KEPT_SAMPLES:
                    spread, stride = spread[::2], 2 * stride
        others = [sample for sample in spread if sample[1] is not extreme[0][1]]
        chosen = np.linspace(0, len(others) - 1, min(len(others), _KEPT_SAMPLES - 1)).round().astype(int)
        self.kept = extreme + [others[index] for index in chosen]


def named(samples: Samples) -> Iterator[tuple[str, Feeds]]:
    for index, feeds in enumerate(track(samples, "Measuring ranges")):
        names = samples.batch_names(index)
        yield names[0] if len(names) == 1 else f"the batch from {names[0]} to {names[-1]}", feeds


def _can_overflow(part: DlaGraph) -> list[ir.Value]:
    return [
        value
        for value in tensors(part.model.graph)
        if value.is_graph_output() or any(reader.op_type not in _SATURATING for reader in value.consumers())
    ]


def fp16_tensors(float_plan: Plan, int8_plan: Plan | None = None) -> list[ir.Value]:
    """The float plan's tensors that must fit FP16. In an INT8 build, those at its FP16 layers, inputs and outputs."""
    if int8_plan is None:
        return [value for part in float_plan.dla_graphs for value in _can_overflow(part)]
    found = []
    for part, quantized in zip(float_plan.dla_graphs, int8_plan.dla_graphs, strict=True):
        io = {binding.name for binding in quantized.inputs + quantized.outputs if binding.precision == "fp16"}
        is_int8 = int8_policy(quantized).is_int8
        for value in _can_overflow(part):
            layers = (node for node in neighbours(value) if node.op_type not in ("Sigmoid", "Tanh"))
            if value.name in io or not all(map(is_int8, layers)):
                found.append(value)
    return found
