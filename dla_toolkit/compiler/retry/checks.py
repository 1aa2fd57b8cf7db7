"""Holds a plan whose layers have second forms to what its first form was held to."""

import dataclasses
import logging
from collections.abc import Sequence

from msgspec.structs import replace

from dla_toolkit._util.options import option
from dla_toolkit.compiler.numerics.simulate import simulated
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.prepared import Prepared
from dla_toolkit.compiler.retry.open_part import OpenPart
from dla_toolkit.compiler.validate.accuracy import AccuracyMeter, noise_bounds, require_sound, results_of
from dla_toolkit.compiler.validate.golden import with_simulation_of
from dla_toolkit.data.synthetic import Pattern
from dla_toolkit.errors import MismatchError
from dla_toolkit.loadable.manifest import Int8Record
from dla_toolkit.measure import plain_sqnr_db
from dla_toolkit.types import Feeds

log = logging.getLogger(__name__)

_EQUIVALENT_DB = 60.0
_GATE_MARGIN_DB = 1.0


def require_equivalent(first: Plan, second: Plan) -> None:
    """Raise unless each changed part gives in float32 what its first form does, on the inputs that reach it."""
    before, after = _in_float(first), _in_float(second)
    names = {binding.name for part in before.dla_graphs for binding in part.inputs + part.outputs}
    (tensors,) = results_of(before, [Pattern(0, 1.0, noise_bounds(first, ())).feeds(first.interface)], names)
    for old, new, part in zip(first.dla_graphs, second.dla_graphs, after.dla_graphs, strict=True):
        if old.model is new.model:
            continue
        feeds, outputs = {b.name: tensors[b.name] for b in part.inputs}, [b.name for b in part.outputs]
        for name, result in results_of(dataclasses.replace(after, parts=[part]), [feeds], outputs)[0].items():
            if not (found := plain_sqnr_db(tensors[name], result)) >= _EQUIVALENT_DB:
                raise MismatchError(
                    f"The second form that TensorRT built is not equivalent to the first: {name!r} has an SQNR of "
                    f"{found:.1f} dB in float32. Nothing was written. Please report this."
                )


def held_to_targets(
    record: Int8Record, float_plan: Plan, plan: Plan, held_out: Sequence[Feeds], options: ModelOptions
) -> Int8Record:
    """The record with this plan's score. Raises MismatchError if the plan misses `min_sqnr` or `min_metric`."""
    # FP16 builds need not wait for the quantizer to load.
    from dla_toolkit.compiler.quantize.evaluation import Evaluator, score
    from dla_toolkit.compiler.quantize.mixed_precision.search import has_accuracy_target, measure_targets

    if has_accuracy_target(options):
        is_reached, figures = measure_targets(plan, options, Evaluator(float_plan, held_out))
        if not is_reached and not options.accept_loss:
            raise MismatchError(
                f"In the second form that TensorRT built, {figures}. Nothing was written. Keep more layers in FP16 "
                f"with {option('layer_precision', 'PATTERN:fp16')}, or give {option('accept_loss', True)}."
            )
        log.log(logging.INFO if is_reached else logging.WARNING, "In the second form, %s.", figures)
    if not options.metric:
        return record
    return replace(record, scores={**record.scores, "int8": score(options.metric, simulated(plan))})


def simulated_again(prepared: Prepared, plan: Plan) -> Prepared:
    """A prepared folder with the new plan, which must pass the simulation.

    There is no float model, so the first form stands in, without the rounding of tensors. The stored examples keep the
    float model's results, and get the new plan's simulation.
    """
    meter = AccuracyMeter(_in_float(prepared.plan), plan, ())
    # Synthetic inputs may not suit the model, so only what the second form itself spoils counts.
    if (found := meter.measure(plan)).fault and not meter.measure(prepared.plan, _GATE_MARGIN_DB).fault:
        require_sound(found, prepared.options)
    if prepared.options.min_sqnr is not None:
        message = "%s was met by the first form. A prepared folder has no data on which to measure the second."
        log.warning(message, option("min_sqnr", prepared.options.min_sqnr))
    examples = with_simulation_of(plan, prepared.examples) if prepared.examples else None
    return dataclasses.replace(prepared, plan=plan, examples=examples)


def _in_float(plan: Plan) -> Plan:
    parts = [OpenPart.of(part).part if isinstance(part, DlaGraph) else part for part in plan.parts]
    return dataclasses.replace(plan, parts=parts)
