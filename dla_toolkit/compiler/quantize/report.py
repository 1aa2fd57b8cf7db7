"""What an INT8 build chose, for the log and for the calibration cache."""

import logging
from collections.abc import Mapping, Sequence

from dla_toolkit._util.text import names_text
from dla_toolkit.compiler import cost
from dla_toolkit.compiler.ir.query import name_of, origins
from dla_toolkit.compiler.numerics.int8_model import int8_policy, with_unstored_scales
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.compiler.quantize.recipe import QuantizedCandidate
from dla_toolkit.loadable.manifest import Int8Record

log = logging.getLogger(__name__)


def fp16_layer_names(candidate: QuantizedCandidate) -> list[str]:
    """The user's nodes that stay in FP16, but for those that only restructuring put there."""
    chosen = {name for recipe in candidate.recipes for name in recipe.fp16_layers}
    layers = (node for part in candidate.rescaled.dla_graphs for node in part.model.graph)
    return list(dict.fromkeys(origins(node)[0] for node in layers if name_of(node) in chosen))


def fp16_work_fraction(plan: Plan) -> float:
    layers = [(node, int8_policy(part).of(node)) for part in plan.dla_graphs for node in part.model.graph]
    in_fp16 = sum(cost.layer(node, precision) for node, precision in layers if precision == "fp16")
    return in_fp16 / sum(cost.layer(node, precision) for node, precision in layers)


def calibration_cache(
    plan: Plan, candidate: QuantizedCandidate, true_scales: Sequence[Mapping[str, float]]
) -> dict[str, float]:
    """Scales for the float `plan` and for the prepared parts alike: a rescaled tensor has a name of its own."""
    cache: dict[str, float] = {}
    rescaled = [(part, candidate.scales_of(part)) for part in candidate.rescaled.dla_graphs]
    for part, scales in (*zip(plan.dla_graphs, true_scales, strict=True), *rescaled):
        cache.update(with_unstored_scales(part.model, scales, int8_policy(part)))
    moved = {**plan.reordered, **plan.aliases}
    # The tensors from before the rewrites for time too, for a build in which other options keep them.
    before = sorted((cache[new], old) for new, olds in plan.sources.items() if new in cache for old in olds)
    cache = {**{old: scale for scale, old in before}, **cache}
    return {**{gone: cache[kept] for gone, kept in moved.items() if kept in cache}, **cache}


def announce(record: Int8Record) -> None:
    data = f" from {record.samples} sample(s)" if record.samples else ""
    log.info("INT8%s. Calibration: %s. Weights: %s.", data, record.calibration, record.weights)
    if layers := record.restructured_layers:
        log.info("Restructured for equalization (pools as convolutions, SiLUs in FP16): %s.", names_text(layers, 3))
    if layers := record.fp16_layers:
        share = record.fp16_work_fraction
        log.info("%d layer(s) stay in FP16, with %.1f%% of the work: %s.", len(layers), 100 * share, names_text(layers))
    if scores := record.scores:
        log.info("Your metric: %.4g in float, %.4g in simulated INT8.", scores["float"], scores["int8"])
