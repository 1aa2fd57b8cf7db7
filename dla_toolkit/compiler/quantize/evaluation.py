"""Measures quantized plans against the float one: as a whole, by the user's metric, and one rounding at a time."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import onnx_ir as ir

from dla_toolkit._util.progress import track
from dla_toolkit.compiler.execute.plan import Key, PlanRunner, Step, map_samples
from dla_toolkit.compiler.execute.session import LoadedStep, node_session
from dla_toolkit.compiler.numerics.qdq_insert import round_tensor
from dla_toolkit.compiler.numerics.working_range import (
    after_selection,
    compared_tensors,
    decisive_tensors,
    least_working_ranges,
)
from dla_toolkit.compiler.options import Metric
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.compiler.quantize.equalization.factors import RESCALED
from dla_toolkit.compiler.quantize.recipe import QuantizedCandidate
from dla_toolkit.data.samples import as_submit
from dla_toolkit.errors import InputError
from dla_toolkit.measure import compare, decibels, noise_share
from dla_toolkit.types import Array, Feeds

ABLATION_SAMPLES = 4


class Evaluator:
    """Compares plans with the float one: the DLA parts' outputs, and the model's that follow no selection."""

    def __init__(self, float_plan: Plan, samples: Sequence[Feeds], recorded: Mapping[str, float] = {}) -> None:
        self._samples = samples
        self._from_dla = {binding.name for part in float_plan.dla_graphs for binding in part.outputs}
        self._ranges = _working_ranges(float_plan, recorded)
        self.expected = [
            {name: result[name] for name in self._ranges} for result in map(PlanRunner(float_plan), samples)
        ]

    def errors_db(self, plan: Plan) -> dict[str, float]:
        """The SQNR of each tensor, over all samples."""
        meters = compare(self.expected, map(PlanRunner(plan, self._ranges), self._samples), self._ranges)
        return {name: meter.sqnr_db for name, meter in meters.items()}

    def noise_db(self, plan: Plan) -> float:
        """One figure for choosing by: the noise of all DLA outputs together, in which the worst weighs most."""
        shares = [noise_share(db) for name, db in self.errors_db(plan).items() if name in self._from_dla]
        return decibels(sum(shares) / len(shares))


def score(metric: Metric, plan: Plan) -> float:
    result = metric(as_submit(PlanRunner(plan), plan.interface))
    try:
        return float(result)
    except (TypeError, ValueError) as error:
        raise InputError(f"The metric must return a number, higher being better; got {result!r}.") from error


def ablate_layers(candidate: QuantizedCandidate, samples: Sequence[Feeds]) -> dict[ir.Value | ir.Node, float]:
    """Layer ablation by the worst output's relative noise."""
    ranges = _working_ranges(candidate.rescaled, {})

    def noise(expected: Sequence[Feeds], actual: Sequence[Feeds]) -> float:
        return noise_share(min(meter.sqnr_db for meter in compare(expected, actual, ranges).values()))

    return ablate(candidate, samples, ranges, noise)


def ablate(
    candidate: QuantizedCandidate,
    samples: Sequence[Feeds],
    names: Collection[str],
    loss_of: Callable[[Sequence[Feeds], Sequence[Feeds]], float],
) -> dict[ir.Value | ir.Node, float]:
    """Layer ablation: the loss in the tensors `names` when only one tensor, or one node's weights, is rounded."""
    runner = PlanRunner(candidate.rescaled, names, by_layer=True)
    exact = [runner.run(feeds) for feeds in samples]
    expected = [{name: tensors[name] for name in names} for tensors in map(runner.by_name, exact)]

    def outputs(source: ir.Value | ir.Node, index: int) -> dict[str, Array]:
        def hook(step: Step, run: LoadedStep, inputs: Sequence[Array]) -> Sequence[Array]:
            if isinstance(source, ir.Node) and step.node is source:
                return node_session(source, candidate.rounded[source].constants())(inputs)
            if any(array is not exact[index][key] for key, array in zip(step.inputs, inputs, strict=True)):
                return run(inputs)
            unreached = ((key, exact[index][key]) for key in step.outputs)
            return [round_tensor(x, scales[key]) if key is source else x for key, x in unreached]

        tensors = runner(samples[index], hook)
        return {name: tensors[name] for name in names}

    def loss(source: ir.Value | ir.Node) -> float:
        return loss_of(expected, map_samples(functools.partial(outputs, source), range(len(samples))))

    scales: dict[Key, float] = dict(candidate.scales.items())
    made = (source for step in runner.loaded for source in (step.node, *step.outputs))
    sources = [s for s in made if isinstance(s, ir.Value | ir.Node) and (s in scales or s in candidate.rounded)]
    return {source: loss(source) for source in track(sources, "Measuring layers")}


def _working_ranges(plan: Plan, recorded: Mapping[str, float]) -> dict[str, float]:
    """The compared tensors' working ranges: those that a build `recorded`, or else the least that the graph allows."""
    skipped = after_selection(plan) - {binding.name for part in plan.dla_graphs for binding in part.outputs}
    least = least_working_ranges(plan)
    # A rescaled output saturates where nothing reads it.
    names = [name for name in compared_tensors(plan) if name not in skipped and not name.endswith(RESCALED)]
    return {name: recorded.get(name, least[name]) for name in names or decisive_tensors(plan)}
