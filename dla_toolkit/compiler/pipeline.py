"""The compiler's stages, in order. `check`, `prepare` and `build-loadable` each run a prefix of STAGES."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from dla_toolkit._util import files
from dla_toolkit.compiler import io_formats, sample, verdict
from dla_toolkit.compiler.backends.base import Backend, compile_plan
from dla_toolkit.compiler.backends.tensorrt import BuilderError
from dla_toolkit.compiler.frontend import Loaded, ModelSource, load_model
from dla_toolkit.compiler.headroom.guard import RangeGuard
from dla_toolkit.compiler.heads import detectors, recognition, rescaled
from dla_toolkit.compiler.ir.query import static_shape
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.partition import assembly
from dla_toolkit.compiler.partition.partitioner import Partitioner, Partitioning
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.compiler.prepared import Prepared, StageRecords
from dla_toolkit.compiler.report import CheckReport, FitRecord
from dla_toolkit.compiler.retry import checks, host
from dla_toolkit.compiler.retry.build import Built, RetryingBuild
from dla_toolkit.compiler.rules import Target, limits
from dla_toolkit.compiler.validate import accuracy, equivalence, golden
from dla_toolkit.errors import DoesNotFitError
from dla_toolkit.loadable.bundle import Loadable
from dla_toolkit.types import Feeds

if TYPE_CHECKING:
    from dla_toolkit.compiler.quantize.quantizer import Quantized, Quantizer


@dataclass(eq=False, repr=False)
class BuildSamples:
    """The inputs that one stage leaves for later ones."""

    held_out: Sequence[Feeds] = ()
    """The user's samples that are kept for measuring the build."""
    judged: Sequence[Feeds] = ()
    """The user's samples on which the build was judged. A second form is judged on the same."""
    noise: Sequence[Feeds] = ()
    """With no data, inputs that the build is sound on, if it is not on the usual noise."""

    @property
    def for_examples(self) -> Sequence[Feeds]:
        return self.held_out or self.noise


@dataclass(eq=False, repr=False)
class Compilation:
    """One model on its way through the stages: what was asked, then what each stage has made, in their order."""

    source: ModelSource | None
    """None is the built-in sample."""
    options: ModelOptions
    as_is: bool = False
    backend: Backend | None = None
    machines_jetpack: str | None = None
    """That of the backend's machine. It stays out of the options, so that the command that builds again pins none."""
    output: Path | None = None
    """Where the loadable is to go. A bug report goes beside it."""

    loaded: Loaded = field(init=False)
    imported_scales: dict[str, float] = field(init=False, default_factory=dict)
    partitioning: Partitioning = field(init=False)
    report: CheckReport = field(init=False)
    original: equivalence.OriginalTensors = field(init=False)
    sped_up: set[str] = field(init=False, default_factory=set)
    float_plan: Plan = field(init=False)
    plan: Plan = field(init=False)
    quantizer: "Quantizer | None" = field(init=False, default=None)
    samples: BuildSamples = field(init=False, default_factory=BuildSamples)
    peaks: dict[str, float] = field(init=False, default_factory=dict)
    recipes: bytes | None = field(init=False, default=None)
    records: StageRecords = field(init=False, default_factory=StageRecords)
    prepared: Prepared = field(init=False)
    loadable: Loadable = field(init=False)

    @property
    def target(self) -> Target:
        return Target.of(self.options_for_machine)

    @property
    def options_for_machine(self) -> ModelOptions:
        return dataclasses.replace(self.options, jetpack=self.options.jetpack or self.machines_jetpack)

    @property
    def may_be_refused(self) -> bool:
        """Whether a TensorRT will judge the plan, so that it may yet need a second form."""
        return self.backend is not None and self.backend.describe().tensorrt is not None


StageFunction = Callable[[Compilation], None]


def load(job: Compilation) -> None:
    """Read the model, and bring it to one opset, float32 and static shapes."""
    assert job.source is not None
    keep_qdq = job.as_is and limits.QDQ.holds_for(job.target, job.options.precision)
    job.loaded = load_model(job.source, job.options, keep_qdq=keep_qdq)
    job.imported_scales = job.loaded.imported_scales
    equivalence.check_batch(job.source, job.options, job.loaded)


def recognize_task(job: Compilation) -> None:
    """Find out what the model is for, and how to read its outputs."""
    job.loaded.interface = replace(job.loaded.interface, task=recognition.recognize(job.loaded, job.options.task))


def partition(job: Compilation) -> None:
    """Rewrite the graph for DLA, and cut it around what the rules still refuse."""
    graph, partitioner = job.loaded.model.graph, Partitioner(job.loaded, job.options, job.target, as_is=job.as_is)
    is_static = len(graph) > 0 and all(static_shape(value) for value in graph.outputs)
    is_unchecked = job.options.no_check and not job.options.allow_host and is_static
    decoding = detectors.decoding_nodes(job.loaded.model, job.loaded.interface.task)
    job.partitioning = partitioner.as_one_loadable() if is_unchecked else partitioner.partition(decoding)


def judge(job: Compilation) -> None:
    """Give the verdict. A format that an input cannot have is refused here too, so that `check` tells of it."""
    job.report = verdict.summarize(job.loaded, job.partitioning, job.options, job.target)
    if job.report:
        predicted_plan(job)


def predicted_plan(job: Compilation) -> Plan:
    """The DLA parts of a judged model with their I/O precisions. It raises if an input cannot have its format."""
    parts = [subgraph.as_graph() for subgraph in job.partitioning.subgraphs]
    return io_formats.set_io_precisions(Plan(job.loaded.interface, [*parts], job.report.jetpack), job.options)


def assemble(job: Compilation) -> None:
    """Stop if the verdict is no. Otherwise make the float32 plan."""
    verdict.require_fit(job.report, job.options)
    job.float_plan = assembly.assemble_plan(job.loaded, job.partitioning, job.target)
    job.original = equivalence.OriginalTensors.of(job.loaded.model.graph, job.partitioning.approximations)
    job.records = replace(job.records, fit=FitRecord.of(job.report))
    job.sped_up = {name for each in job.partitioning.subgraphs if each.rewritten for name in each.rewritten.sped_up}
    del job.loaded, job.partitioning  # With them go the weights that the rewrites replaced.


def check_equivalence(job: Compilation) -> None:
    """Compare the plan with the user's file, which is read afresh."""
    assert job.source is not None
    assembly.make_weights_contiguous(job.float_plan)  # From here on, the plan is run many times.
    record = equivalence.check_equivalence(job.source, job.options, job.float_plan, job.original)
    job.records = replace(job.records, equivalence=record)
    assembly.restore_float16_io(job.float_plan)


def set_io_precisions(job: Compilation) -> None:
    """Make each loadable's inputs and outputs FP16 or INT8."""
    job.plan = job.float_plan = io_formats.set_io_precisions(job.float_plan, job.options)
    io_formats.check_pictures(job.float_plan)


def quantize(job: Compilation) -> None:
    """In INT8, choose the scales and put them into the plan as Q/DQ nodes."""
    options = job.options
    if options.precision != "int8":
        return
    if job.source is None and options.calibration_data is None and options.calibration_cache is None:
        job.plan = sample.with_own_scales(job.float_plan)
        return
    from dla_toolkit.compiler.quantize.quantizer import Quantizer  # Other builds need not wait for it to load.

    job.quantizer = Quantizer(job.float_plan, options, job.imported_scales)
    _take(job, job.quantizer.run())


def _take(job: Compilation, quantized: "Quantized") -> None:
    job.plan, job.recipes, job.samples.held_out = quantized.plan, quantized.recipes, quantized.held_out
    job.records, job.peaks = replace(job.records, int8=quantized.record), quantized.peaks


def guard_range(job: Compilation) -> None:
    """With data, keep each FP16 tensor in range: rescale it, or run the stages again with its layers on the host."""
    if job.source is None or job.options.calibration_data is None:
        return
    guard = RangeGuard(job.options)
    while True:
        if job.records.int8:
            guard.measure_int8(job.float_plan, job.plan, job.peaks, job.records.int8.samples)
        else:
            job.plan = job.float_plan = guard.measure_fp16(job.float_plan)
            job.samples.held_out = guard.kept_samples
        if not guard.move_to_host():
            break
        job.options = guard.options
        try:
            run(job, until=quantize)
        except DoesNotFitError as error:
            raise guard.refusal() from error
    job.records = replace(job.records, headroom=guard.conclude())


def simulate(job: Compilation) -> None:
    """Measure the plan against the float one. Mend a broken INT8 build with FP16 layers, or else stop."""
    if job.source is None:
        return
    samples = job.samples.judged or job.samples.held_out
    if job.quantizer:
        job.float_plan, samples = job.quantizer.reference, job.quantizer.kept_samples
    truth = (
        functools.partial(equivalence.true_results, job.source, job.options) if job.original.approximations else None
    )
    meter = accuracy.AccuracyMeter(job.float_plan, job.plan, samples, truth=truth)
    job.samples.judged = meter.samples if samples else ()
    found, quantizer, job.quantizer = meter.measure(job.plan), job.quantizer, None
    if found.fault and quantizer and not job.options.accept_loss and (mended := quantizer.mend(meter.remaining_fault)):
        _take(job, mended)
        guard = RangeGuard(job.options)  # More layers are in FP16 now.
        guard.measure_int8(job.float_plan, job.plan, job.peaks, mended.record.samples)
        job.records = replace(job.records, headroom=guard.conclude() or job.records.headroom)
        found = meter.measure(job.plan)
    if found.fault and not samples:
        again, noise = accuracy.on_positive_noise(job.float_plan, job.plan, truth)
        if not again.fault:
            found, job.samples.noise = again, noise
    accuracy.require_sound(found, job.options)
    job.records = replace(job.records, accuracy=found)
    if quantizer and job.records.int8:
        job.records = replace(job.records, int8=quantizer.with_figure(job.records.int8, job.plan))


def choose_formats(job: Compilation) -> None:
    """Give each of those inputs and outputs its memory format."""
    job.plan = io_formats.choose_formats(job.plan, job.options)
    io_formats.announce_formats(job.plan)


def locate_head(job: Compilation) -> None:
    """Say where a detector's head lies in the loadables' outputs, now that their scaling is final."""
    job.plan = rescaled.with_final_head(job.plan)


def store_examples(job: Compilation) -> None:
    """Compute the golden outputs for `verify`. The model is then prepared."""
    name = examples = None
    if job.records.accuracy:
        name = Path(job.source).name if files.is_path(job.source) else "MODEL"
        found = golden.golden_outputs(
            job.float_plan,
            job.plan,
            job.samples.for_examples,
            job.records.accuracy.working_ranges,
            store_samples=job.options.store_examples and bool(job.samples.held_out),
        )
        examples = found.to_bytes() if found else None
    file = job.source if files.is_path(job.source) else None
    job.prepared = Prepared(job.plan, job.options, name, examples, job.records, job.recipes, model_file=file)
    if not job.may_be_refused:
        del job.float_plan


def compile_parts(job: Compilation) -> None:
    """Have the backend compile each DLA part, in a second form if need be. Only this stage needs the board."""
    assert job.backend is not None
    built = Built(job.prepared, [], [])
    if job.may_be_refused:
        built = RetryingBuild(job.prepared, job.backend, functools.partial(_simulate_again, job), job.output).run()
    prepared = built.prepared
    job.loadable = compile_plan(
        prepared.plan,
        prepared.options,
        job.backend,
        model_name=prepared.model_name,
        arguments=prepared.arguments,
        examples=prepared.examples,
        accuracy=prepared.records.accuracy,
        int8=prepared.records.int8,
        recipes=prepared.recipes,
        compiled=built.loadables,
        workarounds=built.workarounds,
    )


def _simulate_again(job: Compilation, plan: Plan) -> Prepared:
    if job.source is None:
        return checks.simulated_again(job.prepared, plan)
    job.plan = plan
    simulate(job)
    if job.records.int8:
        int8 = checks.held_to_targets(job.records.int8, job.float_plan, plan, job.samples.held_out, job.options)
        job.records = replace(job.records, int8=int8)
    store_examples(job)
    return job.prepared


STAGES: tuple[StageFunction, ...] = (
    load,
    recognize_task,
    partition,
    judge,  # `check` ends here.
    assemble,
    check_equivalence,
    set_io_precisions,  # The built-in sample, which is a plan already, starts here.
    quantize,
    guard_range,
    simulate,
    choose_formats,
    locate_head,
    store_examples,  # `prepare` ends here.
    compile_parts,  # A prepared folder starts here.
)


def run(job: Compilation, *, until: StageFunction = STAGES[-1]) -> Compilation:
    """Run the stages up to and including `until`."""
    first = STAGES[0]
    if job.source is None:
        first, job.float_plan = set_io_precisions, sample.sample_plan(job.options_for_machine)
    for stage in STAGES[STAGES.index(first) : STAGES.index(until) + 1]:
        stage(job)
    return job


def build(
    source: ModelSource | None, options: ModelOptions, backend: Backend, jetpack: str | None, output: Path | None
) -> Loadable:
    """Run every stage, and again with other options if those can avoid the layers that TensorRT refuses."""

    def once(options: ModelOptions) -> Loadable:
        job = Compilation(source, options, backend=backend, machines_jetpack=jetpack, output=output)
        try:
            return run(job).loadable
        except BuilderError as error:
            error.is_sped_up = not job.sped_up.isdisjoint(error.nodes)
            raise

    return (
        host.build_around_refusals(once, options)
        if source is not None and backend.describe().tensorrt
        else once(options)
    )


def resume(prepared: Prepared, backend: Backend, output: Path | None = None) -> Compilation:
    """Run the stages that `prepare` left."""
    job = Compilation(None, prepared.options, backend=backend, output=output)
    job.prepared = without_unasked_samples(prepared)
    for stage in STAGES[STAGES.index(store_examples) + 1 :]:
        stage(job)
    return job


def without_unasked_samples(prepared: Prepared) -> Prepared:
    """The prepared model without the calibration samples that release 0.1.0 stored as its examples."""
    holds_samples = not prepared.records.accuracy and prepared.options.calibration_data is not None
    if prepared.examples and holds_samples and not prepared.options.store_examples:
        prepared.examples = golden.without_samples(prepared.plan, prepared.examples)
    return prepared
