"""What an INT8 build chose, for the log and for the calibration cache."""

import logging
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text, plural
from dla_toolkit.compiler.ir.query import macs, name_of, origins, size
from dla_toolkit.compiler.numerics.int8_model import int8_policy, with_unstored_scales
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.compiler.quantize.recipe import QuantizedCandidate
from dla_toolkit.loadable.manifest import Int8Record
from dla_toolkit.loadable.task import TaskSpec

log = logging.getLogger(__name__)

_UNITS = {
    "classify": "points of top-1",
    "semantic": "points of mIoU",
    "embed": "hundredths of cosine",
    "dense": "percent of the outputs' range",
}


def fp16_layer_names(candidate: QuantizedCandidate) -> list[str]:
    """The user's nodes that stay in FP16, but for those that only restructuring put there."""
    chosen = {name for recipe in candidate.recipes for name in recipe.fp16_layers}
    layers = candidate.rescaled.dla_nodes
    return list(dict.fromkeys(origins(node)[0] for node in layers if name_of(node) in chosen))


def _work_of(node: ir.Node) -> int:
    """A layer's multiply-accumulates, or one for each result if it has none. It is recorded, and decides nothing."""
    return macs(node) or sum(map(size, node.outputs))


def fp16_work_fraction(plan: Plan) -> float:
    layers = [(_work_of(node), int8_policy(part).of(node)) for part in plan.dla_graphs for node in part.model.graph]
    return sum(work for work, precision in layers if precision == "fp16") / sum(work for work, _ in layers)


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
    """Logs what was chosen, and what it costs."""
    data = f" from {plural(record.samples, 'sample')}" if record.samples else ""
    log.info("INT8%s. Calibration: %s. Weights: %s.", data, record.calibration, record.weights)
    if layers := record.restructured_layers:
        log.info("Restructured for equalization (pools as convolutions, SiLUs as gates): %s.", names_text(layers, 3))
    if record.split_layers:
        log.info(
            "These layers store their most sensitive channels more than once: %s.", names_text(record.split_layers, 3)
        )
    if layers := record.fp16_layers:
        log.info("These layers stay in FP16: %s.", names_text(layers))
    if record.ms and record.plain_ms and (record.restructured_layers or record.split_layers or record.fp16_layers):
        more = round(100 * (record.ms / record.plain_ms - 1))
        log.info("That takes an estimated %.3g ms, %+d%% beside plain INT8.", record.ms, more)
    if record.trade:
        log.info("%s", _trade_table(record))
    if scores := record.scores:
        log.info("Your metric: %.4g in float, %.4g in simulated INT8.", scores["float"], scores["int8"])


def _trade_table(record: Int8Record) -> str:
    rows = (
        f"{point.ms:12.3g}  {point.drop:11.2f}  {point.restructured_layers:12}  {point.split_layers:5}  "
        f"{point.fp16_layers:7}" + "  chosen" * (point.ms == record.ms)
        for point in record.trade
    )
    return "\n".join(["The builds that were tried:", "Estimated ms  Points lost  Restructured  Split  In FP16", *rows])


def announce_figure(record: Int8Record, task: TaskSpec | None, most_drop: float | None) -> None:
    """Logs what the task loses, and what that figure cannot cover. An INT8 build with data ends with this."""
    if not (figure := record.figure):
        return
    samples = plural(figure.samples, "held-out sample" if figure.is_held_out else "calibration sample")
    if figure.found == 0:
        log.warning(
            "The float model finds nothing in %s, so what INT8 loses is unknown. Check the data and the preprocessing.",
            samples,
        )
    else:
        unit = _UNITS.get(task.kind if task else "dense", "points of mAP")
        low, high = figure.interval
        line = f"On {samples}, INT8 loses about {figure.drop:.2f} {unit} ({low:.2f} to {high:.2f})"
        if figure.found:
            line += (
                f", and {figure.lost} of {figure.found} detections; confidences shift by {figure.confidence_shift:+.3f}"
            )
        log.info("%s.", line)
    if most_drop is not None and (figure.has_too_few or figure.interval[1] > most_drop):
        log.warning(
            "Those are too few to tell that %s holds. Give more data, or run evaluate.", option("max_drop", most_drop)
        )
    for names, kind in ((record.silent_classes, "classes"), (record.silent_outputs, "outputs")):
        if names:
            log.info("The calibration data never excited these %s, which may lose more: %s.", kind, names_text(names))
