"""Golden outputs: the float plan's and the simulation's results on two inputs, which are stored for `verify`.

What is deployed holds none of the user's data unless they ask for that, so the inputs are synthetic by default.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from dla_toolkit.compiler.numerics.simulate import simulated
from dla_toolkit.compiler.numerics.working_range import after_selection, compared_tensors, decisive_tensors
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.compiler.validate.accuracy import noise_bounds, results_of
from dla_toolkit.data.examples import Example, Examples, on_grid, saturated, subsampled
from dla_toolkit.data.synthetic import Pattern
from dla_toolkit.measure import compare, is_newly_not_finite, profile
from dla_toolkit.types import Array, Feeds

log = logging.getLogger(__name__)

_CONTRASTS = ((1.0, 3.0), (0.25, 0.05))
"""Stark blocks wake a detector's heads. The faint pair is for a model that overflows on noise alone."""
_STORED_VALUES = 1 << 14  # Of one example's results together.
_LEAST_STORED_VALUES = 1 << 11  # Of each.


def golden_outputs(
    float_plan: Plan, plan: Plan, samples: Sequence[Feeds], ranges: Mapping[str, float], *, store_samples: bool = False
) -> Examples | None:
    """The examples, or None if no input gives finite results. `ranges` are the tensors' working ranges."""
    names = compared_tensors(plan)
    for items in _candidates(plan, samples, store_samples=store_samples):
        inputs = [example.inputs for example in items]
        expected, results = results_of(float_plan, inputs, names), results_of(simulated(plan), inputs, names)
        for example, wanted, got in zip(items, expected, results, strict=True):
            example.expected, example.simulated = wanted, got
        if items := [example for example in items if not _overflows(example)]:
            break
    else:
        return None
    decisive = decisive_tensors(float_plan)
    inner = {b.name: b.scale or 0.0 for part in plan.dla_graphs for b in part.outputs if b.name not in decisive}
    references = [{name: saturated(x, inner.get(name, 0.0)) for name, x in each.expected.items()} for each in items]
    meters = compare(references, (example.simulated for example in items), ranges)
    selected = after_selection(float_plan)
    judged = {name: meter for name, meter in meters.items() if name not in selected}
    for example in items:
        whole = example.simulated
        example.expected, example.simulated = _subsampled(example.expected), _subsampled(whole)
        example.profiles = {
            name: profile(whole[name]) for name in judged if example.simulated[name].size < whole[name].size
        }
    return Examples(
        items,
        {name: meter.sqnr_db for name, meter in judged.items()},
        {name: meter.worst_slice_db for name, meter in judged.items()},
    )


def with_simulation_of(plan: Plan, stored: bytes) -> bytes:
    """The stored examples with this plan's simulated results, subsampled and profiled as the earlier ones were."""
    examples = Examples.from_bytes(stored, plan.interface)
    results = results_of(simulated(plan), [example.inputs for example in examples.items], compared_tensors(plan))
    for example, whole in zip(examples.items, results, strict=True):
        example.simulated = {name: on_grid(whole[name], old.shape) for name, old in example.simulated.items()}
        example.profiles = {name: profile(whole[name]) for name in example.profiles}
    return examples.to_bytes()


def without_samples(plan: Plan, stored: bytes) -> bytes | None:
    """Synthetic examples in place of the user's samples, which a folder prepared by release 0.1.0 holds unasked.

    Such a folder has no float model if it is INT8, so the plan stands in for one, and the old figures for its error.
    """
    old = Examples.from_bytes(stored, plan.interface)
    if not (new := golden_outputs(plan, plan, [example.inputs for example in old.items], {})):
        return None
    return Examples(new.items, old.simulated_db, {}).to_bytes()


def _candidates(plan: Plan, samples: Sequence[Feeds], *, store_samples: bool) -> Iterator[list[Example]]:
    if store_samples and (kept := samples[: len(_CONTRASTS[0])]):
        log.info("%d of your samples will be stored with the output, for verify.", len(kept))
        yield [Example(feeds, {}) for feeds in kept]
    bounds = noise_bounds(plan, samples)
    for contrasts in _CONTRASTS:
        patterns = (Pattern(seed, contrast, bounds) for seed, contrast in enumerate(contrasts))
        yield [Example(pattern.feeds(plan.interface), {}, pattern=pattern) for pattern in patterns]


def _overflows(example: Example) -> bool:
    """Whether one result is finite where the other is not."""
    pairs = ((example.expected[name], got) for name, got in example.simulated.items())
    return any(is_newly_not_finite(*pair) or is_newly_not_finite(*pair[::-1]) for pair in pairs)


def _subsampled(results: Mapping[str, Array]) -> dict[str, Array]:
    most = max(_STORED_VALUES // len(results), _LEAST_STORED_VALUES)
    return {name: subsampled(np.asarray(array), most) for name, array in results.items()}
