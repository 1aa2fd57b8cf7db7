"""The mixed-precision search: keeps layers in FP16 until the build reaches `min_sqnr` or `min_metric`.

It follows Pandey et al., 2023, "A Practical Mixed Precision Algorithm for Post-Training Quantization": rank by the SQNR
of one rounding at a time, then bisect that list. Ours ranks by noise for time, and then drops what it can do without.
"""

import bisect
import functools
import logging
from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from dla_toolkit._util.options import option
from dla_toolkit._util.text import plural
from dla_toolkit.compiler import cost
from dla_toolkit.compiler.ir.query import name_of, total_macs
from dla_toolkit.compiler.numerics.int8_model import tensors
from dla_toolkit.compiler.numerics.simulate import simulated
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.compiler.quantize.evaluation import ABLATION_SAMPLES, Evaluator, ablate_layers, score
from dla_toolkit.compiler.quantize.mixed_precision.constraints import Fp16Constraints, Fp16Item, Fp16Set
from dla_toolkit.compiler.quantize.mixed_precision.upgrades import estimated_ms
from dla_toolkit.compiler.quantize.recipe import QuantizedCandidate, original_name
from dla_toolkit.errors import DoesNotFitError
from dla_toolkit.types import Feeds

log = logging.getLogger(__name__)

_LEAST_MS = 1e-5
_TRIALS = (12, 60)
_MACS_FOR_ALL_TRIALS = 2e10  # For each sample. Small models can afford a closer search.


def has_accuracy_target(options: ModelOptions) -> bool:
    return options.min_sqnr is not None or options.min_metric is not None


def measure_targets(plan: Plan, options: ModelOptions, evaluator: Evaluator) -> tuple[bool, str]:
    """Whether the plan's simulation reaches `min_sqnr` and `min_metric`, and the figures in words."""
    plan, reached = simulated(plan), []
    if options.min_sqnr is not None:
        reached.append(("the SQNR", min(evaluator.errors_db(plan).values()), options.min_sqnr))
    if options.metric and options.min_metric is not None:
        reached.append(("the metric", score(options.metric, plan), options.min_metric))
    figures = " and ".join(f"{what} is {got:.4g} (wanted: {wanted:g})" for what, got, wanted in reached)
    return all(got >= wanted for _, got, wanted in reached), figures


class MixedPrecisionSearch:
    """The search for FP16 layers. `quantize_with` makes the build anew for each set, on which all else depends.

    The goal is what the options ask for, and that `fault_of` finds nothing wrong with the plan.
    """

    def __init__(
        self,
        constraints: Fp16Constraints,
        evaluator: Evaluator,
        quantize_with: Callable[[Fp16Set], QuantizedCandidate],
        fault_of: Callable[[Plan], str | None] = lambda plan: None,
    ) -> None:
        self._constraints, self._evaluator, self._quantize_with = constraints, evaluator, quantize_with
        self._fault_of = fault_of
        self._outcome = ""
        self._last_good: tuple[Fp16Set, QuantizedCandidate] | None = None

    def meet(
        self, first: QuantizedCandidate, fp16: Fp16Set, samples: Sequence[Feeds]
    ) -> tuple[Fp16Set, QuantizedCandidate]:
        if self._is_enough(first):
            return fp16, first
        log.info("In INT8 %s. Looking for the layers to keep in FP16.", self._outcome)
        parts = self._constraints.plan.dla_graphs
        costs = {
            Fp16Item(index, name_of(node)): max(cost.layers([node], "fp16") - cost.layers([node], "int8"), _LEAST_MS)
            for index, part in enumerate(parts)
            for node in part.model.graph
        }
        order = by_value(self._choices(first, samples[:ABLATION_SAMPLES]), costs, fp16)
        macs = sum(total_macs(part.model.graph) for part in parts)
        most_trials = min(max(int(_MACS_FOR_ALL_TRIALS / (macs + 1)), _TRIALS[0]), _TRIALS[1])
        found = least_that_reaches(order, lambda more: bool(more) and self._reaches(fp16 | more), most_trials)
        if found is None:
            raise DoesNotFitError(
                f"Even with every layer in FP16 that can be, {self._outcome}. Ask for less, or let INT8 inputs and "
                "outputs become FP16."
            )
        is_built = self._last_good and self._last_good[0] == fp16 | found
        result = self._last_good[1] if self._last_good and is_built else self._quantize_with(fp16 | found)
        options = self._constraints.options
        if options.max_ms and (ms := estimated_ms(result.rescaled, options)) > options.max_ms:
            raise DoesNotFitError(
                f"The FP16 layers that reach your target take an estimated {ms:.3g} ms, more than "
                f"{option('max_ms', options.max_ms)} allows. Ask for less."
            )
        return fp16 | found, result

    def _choices(self, candidate: QuantizedCandidate, samples: Sequence[Feeds]) -> list[tuple[Fp16Set, float]]:
        parts = list(enumerate(zip(self._constraints.plan.dla_graphs, candidate.rescaled.dla_graphs, strict=True)))
        noise = {
            (source.graph, isinstance(source, ir.Node), original_name(source)): noise
            for source, noise in ablate_layers(candidate, samples).items()
        }
        choices = []
        for index, (part, rescaled) in parts:
            graph, own = part.model.graph, rescaled.model.graph
            choices += [(self._constraints.for_layer(index, n), noise.get((own, True, name_of(n)))) for n in graph]
            choices += [
                (self._constraints.for_tensor(index, v), noise.get((own, False, name_of(v)))) for v in tensors(graph)
            ]
        return [(fp16, share) for fp16, share in choices if fp16 and share is not None]

    def _reaches(self, fp16: Fp16Set) -> bool:
        candidate = self._quantize_with(fp16)
        is_enough = self._is_enough(candidate)
        log.info("With %s in FP16, %s.", plural(sum(not item.is_io for item in fp16), "layer"), self._outcome)
        if is_enough:
            self._last_good = fp16, candidate
        return is_enough

    def _is_enough(self, candidate: QuantizedCandidate) -> bool:
        plan = candidate.as_plan()
        if fault := self._fault_of(plan):
            self._outcome = fault
            return False
        is_reached, figures = measure_targets(plan, self._constraints.options, self._evaluator)
        self._outcome = figures or "it is sound"
        return is_reached


def by_value(
    choices: Sequence[tuple[Fp16Set, float]], costs: Mapping[Fp16Item, float], start: Fp16Set
) -> list[Fp16Set]:
    """Orders choices, each a set that removes one rounding and its noise, by noise removed for milliseconds added."""
    order, have = [], start
    while left := [(fp16 - have, noise) for fp16, noise in choices if not fp16 <= have]:
        removed = {fp16: sum(noise for others, noise in left if others <= fp16) for fp16, _ in left}
        values = {
            fp16: noise / (_LEAST_MS + sum(costs.get(item, 0) for item in fp16)) for fp16, noise in removed.items()
        }
        best = max(values, key=values.__getitem__)
        order.append(next(fp16 for fp16, _ in choices if fp16 - have == best))
        have |= best
    return order


def least_that_reaches(
    order: Sequence[Fp16Set], reaches: Callable[[Fp16Set], bool], most_trials: int
) -> Fp16Set | None:
    """The shortest start of `order` that is enough, less whatever it can do without. None if all is not enough.

    The last choice of the shortest start is needed. With it in hand, the same question is put to those before it.
    """
    tried = functools.cache(reaches)

    def shortest(needed: Fp16Set, count: int) -> int:
        if tried(needed):
            return 0
        return bisect.bisect_left(range(count), True, 1, key=lambda n: tried(needed.union(*order[:n])))

    needed: Fp16Set = frozenset()
    count = shortest(needed, len(order) + 1)
    if count > len(order):
        return None
    while count and tried.cache_info().misses < most_trials:
        needed |= order[count - 1]
        count = shortest(needed, count - 1)
    return needed.union(*order[:count])
