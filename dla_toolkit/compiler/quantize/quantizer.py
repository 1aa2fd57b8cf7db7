"""The quantizer: from a float plan to an INT8 one. It tries the methods, and keeps what measures best."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from dla_toolkit._util import files
from dla_toolkit._util.hashing import sha256
from dla_toolkit._util.options import option
from dla_toolkit.compiler import cost
from dla_toolkit.compiler.ir.query import name_of, static_shape
from dla_toolkit.compiler.numerics.implied_clips import with_saturation
from dla_toolkit.compiler.numerics.int8_model import stored_as_int8
from dla_toolkit.compiler.numerics.simulate import simulated
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.compiler.quantize import report
from dla_toolkit.compiler.quantize.assessment import Excitation, TaskJudge
from dla_toolkit.compiler.quantize.calibration.cache_fit import cache_misfit
from dla_toolkit.compiler.quantize.calibration.imported_scales import by_present_name, cached_scales
from dla_toolkit.compiler.quantize.calibration.observers import Observer, sample_capacity
from dla_toolkit.compiler.quantize.calibration.range_selector import RangeSelector
from dla_toolkit.compiler.quantize.calibration.sample_split import FEW_HELD_OUT, SampleSplit
from dla_toolkit.compiler.quantize.equalization.outputs import with_rescaled_outputs
from dla_toolkit.compiler.quantize.evaluation import Evaluator, score
from dla_toolkit.compiler.quantize.mixed_precision import constraints
from dla_toolkit.compiler.quantize.mixed_precision.search import MixedPrecisionSearch, has_accuracy_target
from dla_toolkit.compiler.quantize.mixed_precision.upgrades import Upgrades
from dla_toolkit.compiler.quantize.recipe import QuantizedCandidate, with_rounded_tensors
from dla_toolkit.compiler.quantize.repair import Repair
from dla_toolkit.compiler.quantize.trade import Quantization, Trade
from dla_toolkit.data.samples import read_samples
from dla_toolkit.data.synthetic import Pattern, input_bounds
from dla_toolkit.errors import DoesNotFitError, InputError
from dla_toolkit.loadable.manifest import CalibrationMethod, Int8Record, RecipeFile, TradePoint
from dla_toolkit.types import Feeds

log = logging.getLogger(__name__)

_NOISE_SAMPLES = 2
_POOR_CACHE_DB, _GOOD_CACHE_DB = 20.0, 30.0
_BIT_DB = 6.0


def _require_maps(plan: Plan) -> None:
    """Refuses a DLA tensor that is not a fixed NCHW map, which only `no_check` lets this far."""
    for value in (value for node in plan.dla_nodes for value in node.outputs):
        if len(static_shape(value) or ()) != 4:
            raise DoesNotFitError(
                f"Tensor {name_of(value)!r} does not have four fixed dimensions, which INT8 calibration needs even "
                f"with {option('no_check', True)}. Cut the model before it with {option('outputs')}, or give "
                f"{option('allow_host', True)}."
            )


class Quantized(NamedTuple):
    """An INT8 plan, what was chosen for it, its RecipeFile's content, and the samples held out to measure it."""

    plan: Plan
    record: Int8Record
    recipes: bytes
    held_out: list[Feeds]
    peaks: dict[str, float]
    """The largest magnitude that the data gave each observed tensor of the float plan."""


class Quantizer:
    """One run of PTQ on a float plan: calibration, equalization, weight rounding, then mixed precision.

    The float plan stays as it is. `imported_scales` are a Q/DQ model's, by original tensor name.
    """

    def __init__(self, plan: Plan, options: ModelOptions, imported_scales: Mapping[str, float]) -> None:
        _require_maps(plan)
        self._plan, self._options = plan, options
        self._constraints = constraints.Fp16Constraints(plan, options)
        self._fp16 = self._constraints.asked()
        self._from_model = by_present_name(plan, imported_scales)
        self._from_cache = cached_scales(plan, options, self._from_model)
        self._reference = with_saturation(plan, self._from_model) if self._from_model else plan
        self._has_data = options.calibration_data is not None
        self._check_sources()
        self._may_choose_ranges = self._has_data and options.repair and not self._from_model
        self._excitation = Excitation(plan)
        self._observer = Observer(plan, with_histograms=self._may_choose_ranges, listener=self._excitation.add)
        self._import({**self._from_cache, **self._from_model})
        self._samples = SampleSplit([], [])
        self._trade: tuple[TradePoint, ...] = ()

    def run(self) -> Quantized:
        if self._has_data:
            self._built = self._with_data()
        else:
            self._keep_unscaled_in_fp16()
            self._refuse_unsuited_cache()
            self._keep_ruined_outputs_in_fp16()
            start = self._start()
            self._built = Quantization(start, self._repair.build(start))
        return self._result()

    @property
    def reference(self) -> Plan:
        """The float plan that results are measured against, with its outputs rescaled as `run` chose."""
        return with_rescaled_outputs(
            self._reference, [each.output_rescalings for each in self._built.candidate.recipes]
        )

    @property
    def kept_samples(self) -> list[Feeds]:
        """The samples that `run` kept in memory, the held-out ones first."""
        return self._samples.held_out + self._samples.fitted

    def mend(self, fault_of: Callable[[Plan], str | None]) -> Quantized | None:
        """The result of `run` with FP16 layers that satisfy `fault_of`. None if there are none, or too slow ones."""
        if not self._has_data:
            return None
        try:
            built = self._search(self._built, Evaluator(self._reference, self._samples.choosing), fault_of)
        except DoesNotFitError:
            return None
        ms, fp16_ms = self._repair.ms(built.candidate), self._ms(Upgrades(self._constraints.everything()))
        if not self._options.max_ms and not cost.is_nearer_int8(ms, self._plain_ms, fp16_ms):
            log.info("That takes an estimated %.3g ms, and FP16 %.3g ms: too much to do unasked.", ms, fp16_ms)
            return None
        self._built = built
        return self._result()

    def with_figure(self, record: Int8Record, plan: Plan) -> Int8Record:
        """The record with what the task loses in the final `plan`. The figure is logged too."""
        if self._has_data:
            record = replace(record, figure=self._judge(self._samples.judging).figure(plan))
            report.announce_figure(record, plan.interface.task, self._options.max_drop)
        return record

    def _judge(self, samples: Sequence[Feeds]) -> TaskJudge:
        return TaskJudge(self._reference, samples, is_held_out=bool(self._samples.held_out))

    def _ms(self, upgrades: Upgrades) -> float:
        return upgrades.ms(self._plan, self._options)

    def _result(self) -> Quantized:
        (upgrades, candidate), options, repair = self._built, self._options, self._repair
        self._require_within_time(ms := repair.ms(candidate))
        result, method = candidate.as_plan(), repair.method_for(upgrades)
        cache = report.calibration_cache(self._plan, candidate, [each.true_scales(method) for each in self._selectors])
        recipes = files.to_json(
            RecipeFile(options=options.as_stored(), recipes=candidate.recipes, calibration_cache=cache)
        )
        plans = {"float": self._reference, "int8": simulated(result)} if options.metric else {}
        record = Int8Record(
            calibration=method,
            weights=repair.weights,
            samples=self._observer.count,
            held_out_samples=len(self._samples.held_out),
            trials=tuple(repair.trials),
            fp16_layers=report.fp16_layer_names(candidate),
            fp16_work_fraction=report.fp16_work_fraction(candidate.rescaled),
            restructured_layers=[name for recipe in candidate.recipes for name in recipe.restructured_layers],
            split_layers=tuple(name for recipe in candidate.recipes for name in recipe.channel_copies),
            scores={name: score(options.metric, plan) for name, plan in plans.items() if options.metric},
            recipes_sha256=sha256(recipes),
            ms=ms,
            plain_ms=self._plain_ms,
            trade=self._trade,
            silent_classes=self._excitation.silent_classes,
            silent_outputs=self._excitation.silent_outputs if self._has_data else (),
        )
        report.announce(record)
        return Quantized(result, record, recipes, self._samples.choosing, self._observer.peaks())

    def _check_sources(self) -> None:
        data = option("calibration_data")
        if not (self._has_data or self._from_cache or self._from_model):
            raise InputError(
                f"INT8 needs a scale for tensor {self._plan.interface.inputs[0].name!r} and every one after it. Give "
                f"{data} with real inputs (a few dozen or more), or {option('calibration_cache')}, or a Q/DQ model."
            )
        if not self._has_data and (has_accuracy_target(self._options) or self._options.max_drop is not None):
            raise InputError(f"The search for FP16 layers measures errors on real inputs. Give {data}.")

    def _import(self, scales: Mapping[str, float]) -> None:
        self._selectors = self._selectors_for(scales)
        self._method: CalibrationMethod = "imported" if scales else "max"

    def _selectors_for(self, scales: Mapping[str, float]) -> list[RangeSelector]:
        return [
            RangeSelector(
                constraints.with_fp16_set(part, index, self._fp16),
                scales,
                stats if self._has_data else {},
                self._plan.jetpack,
                self._options.fuse_conv_add,
            )
            for index, (part, stats) in enumerate(zip(self._plan.dla_graphs, self._observer.stats, strict=True))
        ]

    def _keep_ruined_outputs_in_fp16(self) -> None:
        """Keeps in FP16 the outputs that a cache's ranges would ruin, judged on noise. A Q/DQ model rounds its own."""
        if self._from_model:
            return
        bounds = input_bounds(self._plan.interface, scales=self._from_cache)
        noise = [Pattern(seed, 1.0, bounds).feeds(self._plan.interface) for seed in range(_NOISE_SAMPLES)]
        expected = Evaluator(self._plan, noise).expected
        self._fp16 = constraints.fp16_for_ruined_outputs(self._constraints, self._fp16, expected, is_noise=True)

    def _refuse_unsuited_cache(self) -> None:
        if not self._from_cache or self._options.accept_loss:
            return
        inputs = {tensor.name for tensor in self._plan.interface.inputs}
        used = inputs | {name for selector in self._selectors for name in selector.stated}
        scales = {name: scale for name, scale in self._from_cache.items() if name in used}
        scales.update({name: self._from_model[name] for name in inputs & self._from_model.keys()})
        if misfit := cache_misfit(self._reference, scales):
            raise InputError(
                f"The calibration cache {self._options.calibration_cache} does not suit this model: {misfit}. It may "
                f"have been made for other weights or another preprocessing. Give {option('calibration_data')}, with "
                f"which it is judged on real inputs, or {option('accept_loss', True)} to use it as it is.",
                option="calibration_cache",
            )

    def _drop_unsuited_cache(self, evaluator: Evaluator) -> None:
        """Calibrates from the data instead, if the cache's ranges are poor and plain max calibration is far better."""
        if not self._from_cache or self._options.accept_loss:
            return

        def noise_db(selectors: Sequence[RangeSelector]) -> float:
            scales = {}
            for index, (part, selector) in enumerate(zip(self._plan.dla_graphs, selectors, strict=True)):
                stored = stored_as_int8(constraints.with_fp16_set(part, index, self._fp16))
                own = selector.true_scales("max")
                scales.update({value: own[name_of(value)] for value in stored if name_of(value) in own})
            return evaluator.noise_db(with_rounded_tensors(self._plan, scales))

        if (cache_db := noise_db(self._selectors)) >= _GOOD_CACHE_DB:
            return
        data_db = noise_db(self._selectors_for(self._from_model))
        if data_db > cache_db + _BIT_DB * (1 if cache_db < _POOR_CACHE_DB else 2):
            log.warning(
                "The calibration cache %s is not used: on your data its ranges give %.1f dB, and the data's own give "
                "%.1f dB. It may have been made for other weights or another preprocessing. %s keeps it.",
                self._options.calibration_cache,
                cache_db,
                data_db,
                option("accept_loss", True),
            )
            self._import(self._from_model)

    def _with_data(self) -> Quantization:
        options, held_out = self._options, self._read_data()
        evaluator = Evaluator(self._reference, self._samples.choosing)
        self._drop_unsuited_cache(evaluator)
        chooses_ranges = self._may_choose_ranges and self._method != "imported"
        if not chooses_ranges:
            self._observer.add_all(held_out)
        self._keep_unscaled_in_fp16()
        self._fp16 = constraints.fp16_for_ruined_outputs(self._constraints, self._fp16, evaluator.expected)
        start = upgrades = self._start()
        repair = self._repair
        if chooses_ranges:
            most_ms = min(cost.MOST_TIME_FOR_ACCURACY * self._start_ms, options.max_ms or math.inf)
            upgrades = repair.choose_ranges(start, most_ms)
            self._observer.add_all(held_out)
            if len(held_out) <= FEW_HELD_OUT:  # With so little data, the ranges cannot do without any of it.
                repair.weigh()
        # A Q/DQ model was trained or tuned with its clipping, which a fit would try to undo.
        may_fit = bool(held_out) and not self._from_model
        built = Quantization(
            upgrades, repair.choose_weights(upgrades, may_fit=may_fit) if options.repair else repair.build(upgrades)
        )
        if options.max_drop is not None or (options.max_ms and not has_accuracy_target(options)):
            trade = Trade(repair, options, self._judge(self._samples.choosing), start, built)
            drop = options.max_drop
            built = trade.most_accurate() if drop is None else trade.fastest(drop, self._judge(self._samples.judging))
            self._trade = trade.points
        return self._search(built, evaluator) if has_accuracy_target(options) else built

    def _start(self) -> Upgrades:
        """Sets up the repair, and returns the upgrades that every build has: the layers that must be FP16."""
        start = Upgrades(self._fp16)
        self._repair = Repair(self._constraints, self._reference, self._selectors, self._samples, self._method)
        self._start_ms = self._repair.ms(self._repair.unrounded(start))
        # The scale layers that gates need are known only once there are ranges, and plain INT8 has them too.
        self._plain_ms = self._start_ms - (self._ms(start) - self._ms(Upgrades()))
        self._require_within_time(self._start_ms)
        return start

    def _require_within_time(self, ms: float) -> None:
        if self._options.max_ms and ms > self._options.max_ms:
            raise DoesNotFitError(
                f"The fastest INT8 build takes an estimated {ms:.3g} ms, more than "
                f"{option('max_ms', self._options.max_ms)} allows. Run estimate to see which layers take it."
            )

    def _search(
        self, first: Quantization, evaluator: Evaluator, fault_of: Callable[[Plan], str | None] = lambda _: None
    ) -> Quantization:
        def quantize_with(fp16: constraints.Fp16Set) -> QuantizedCandidate:
            return self._repair.build(first.upgrades._replace(fp16=fp16))

        search = MixedPrecisionSearch(self._constraints, evaluator, quantize_with, fault_of)
        fp16, candidate = search.meet(first.candidate, first.upgrades.fp16, self._samples.choosing)
        return Quantization(first.upgrades._replace(fp16=fp16), candidate)

    def _keep_unscaled_in_fp16(self) -> None:
        scaled = [selector.plain_scales() for selector in self._selectors]
        self._fp16 = constraints.fp16_for_unscaled(self._constraints, self._fp16, scaled)
        for selector in self._selectors:
            selector.notice_ties()

    def _read_data(self) -> list[Feeds]:
        """Reads the calibration data, and observes all of it but the held-out samples, which it returns."""
        options, capacity = self._options, sample_capacity(self._plan)
        confirms, samples = options.max_drop is not None, read_samples(options.calibration_data, self._plan.interface)
        if options.repair or confirms:
            kept = self._observer.add_all_but(samples, SampleSplit.most_kept(capacity, confirms=confirms))
            self._samples = SampleSplit.of(kept, capacity, confirms=confirms)
        else:
            self._samples = SampleSplit(self._observer.add_all_but(samples, FEW_HELD_OUT), [])
        self._observer.add_all(self._samples.fitted)
        return self._samples.held_out
