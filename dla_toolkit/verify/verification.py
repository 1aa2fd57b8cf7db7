"""`verify`: does this device compute what was built, and is nothing broken?"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from dla_toolkit._util import files
from dla_toolkit._util.options import option
from dla_toolkit._util.progress import track
from dla_toolkit._util.values import Decibels, check_metric, checked
from dla_toolkit.data.examples import Example, Examples
from dla_toolkit.data.samples import as_submit, read_samples
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.bundle import Loadable, LoadableSource
from dla_toolkit.loadable.manifest import DlaPart, Interface
from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.runtime.context import Context
from dla_toolkit.runtime.options import BY_NAME, ContextOptions
from dla_toolkit.runtime.run_files import interface_of
from dla_toolkit.verify import references
from dla_toolkit.verify.comparison import Comparison, InputRounding, TensorResult
from dla_toolkit.verify.references import RunModel
from dla_toolkit.verify.thresholds import Baseline

if TYPE_CHECKING:
    from dla_toolkit.remote.client import RemoteSource

_STORED = "the stored examples"
_DATA = "your data"


@dataclass(frozen=True)
class Check:
    """One set of inputs against one reference."""

    reference: str
    inputs: str
    samples: int
    tensors: list[TensorResult]


@dataclass(frozen=True)
class Verification:
    """The result of `verify`, true if it passed.

    `scores` has the user's metric for "float", "simulation" and "loadable", as far as each was available.
    """

    passed: bool
    device: str
    core: int
    mode: str
    checks: list[Check]
    scores: dict[str, float] = field(default_factory=dict)
    build_fault: str | None = None
    """What is broken in a build that was made with `accept_loss`. It fails, unless the caller sets a threshold."""
    outputs: list[str] = field(default_factory=list)
    """The model's own. The checks' other tensors lie inside it."""

    def __bool__(self) -> bool:
        return self.passed


def verify_loadable(
    loadable: LoadableSource,
    model: Any = None,
    *,
    data: Any = None,
    prepared: files.StrPath | None = None,
    metric: Callable[[Callable[..., Any]], float] | None = None,
    min_sqnr: float | None = None,
    preprocess: Preprocess | str | None = None,
    remote: "RemoteSource | None" = None,
    **context_options: Unpack[ContextOptions],
) -> Verification:
    """Compare with NumPy (the sample), the examples stored at build time, or `model` in ONNX Runtime.

    `data` takes the forms that calibration data takes. `prepared`, the folder that the loadable was built from, adds
    the simulation of that data. `metric` is given a function like `Context.submit`, and returns a score.
    With `remote`, it all runs on that machine.
    """
    check_metric(metric)
    min_sqnr = checked("min_sqnr", min_sqnr, Decibels | None)
    if data is not None and model is None:
        raise InputError(f"Verifying on your data needs the float model to compare with. Give {option('model')}.")
    if model is not None:
        from dla_toolkit.compiler.frontend.pytorch import exported_for  # The stored examples need no compiler.

        loadable = Loadable.open(loadable)
        model = exported_for(model, loadable)
    if remote is not None:
        from dla_toolkit.verify.remote import verify_on

        given = {"model": model, "data": data, "prepared": prepared, "metric": metric, "preprocess": preprocess}
        return verify_on(remote, loadable, min_sqnr=min_sqnr, **given, **context_options)
    with Context(loadable, **BY_NAME | context_options) as context:
        interface = interface_of(context, preprocess)
        stored = context.loadable.examples()
        verifier = _Verifier(context, interface, Examples.from_bytes(stored, interface) if stored else None, min_sqnr)
        float_model = None if model is None else references.open_float_model(model, context, interface)
        simulation = None if prepared is None else references.open_simulation(prepared, interface)
        checks = list(verifier.checks(float_model, simulation, data))
        scores = {}
        if metric:
            runners = {"float": float_model, "simulation": simulation}
            scores = {name: float(metric(as_submit(run, interface))) for name, run in runners.items() if run}
            scores["loadable"] = float(metric(context.submit))
        manifest = context.loadable.manifest
        fault = manifest.accuracy.fault if manifest and manifest.accuracy and min_sqnr is None else None
        passed = not fault and all(tensor.verdict != "fail" for check in checks for tensor in check.tensors)
        outputs = [tensor.name for tensor in interface.outputs]
        return Verification(passed, context.device, context.core, context.mode, checks, scores, fault, outputs)


@dataclass
class _Verifier:
    context: Context
    interface: Interface
    examples: Examples | None
    min_sqnr: float | None

    def checks(self, model: RunModel | None, simulation: RunModel | None, data: Any) -> Iterator[Check]:
        required_db = self.min_sqnr
        if model and data is not None:
            cases = references.model_cases(track(read_samples(data, self.interface), "Verifying"), model, simulation)
            yield self._check("ONNX Runtime", _DATA, cases, required_db)
            required_db = None  # It was meant for the data, not for noise.
        if model and self.examples:
            cases = (
                replace(e, expected={**e.expected, **model(e.inputs)}, expected_at_build=e.expected)
                for e in self.examples.items
            )
            yield self._check("ONNX Runtime", _STORED, cases, required_db)
        elif model and data is None:
            cases = references.model_cases(references.synthetic_inputs(self.context, self.interface), model, simulation)
            yield self._check("ONNX Runtime", "synthetic inputs", cases, required_db)
        elif not model and self.examples:
            yield self._check("the float model's stored results", _STORED, self.examples.items, required_db)
        elif not model and references.is_sample(self.context):
            cases, own_db = references.sample_cases(self.context)
            yield self._check("NumPy", "random whole numbers", cases, own_db or required_db)
        elif not model:
            raise InputError(
                f"There is nothing to compare {self.context.loadable.name} with: no examples are stored beside it. "
                f"Give {option('model', 'MODEL.onnx')}."
            )

    def _baseline(self, name: str) -> Baseline:
        scales = {spec.name: spec.scale for spec in (*self.context.inputs, *self.context.outputs)}
        return Baseline.of(name, self.context.loadable.manifest, self.examples, scales)

    def _roundings(self) -> list[InputRounding]:
        """A check for each INT8 input but a picture, which may be dark, and whose scaling is checked as it is read."""
        manifest = self.context.loadable.manifest
        names = [tensor.name for tensor in self.interface.inputs[bool(self.interface.preprocess) :]]
        parts = (part for part in (manifest.parts if manifest else ()) if isinstance(part, DlaPart))
        steps = {binding.name: binding.scale for part in parts for binding in part.inputs}
        return [InputRounding(name, step) for name in names if (step := steps.get(name))]

    def _check(self, reference: str, inputs: str, cases: Iterable[Example], required_db: float | None) -> Check:
        comparisons: list[Comparison] = []
        samples = 0
        # The DLA's outputs may be poor to no harm, so where a selection hides the result, its inputs are judged.
        hidden = references.selected_from(self.context) if inputs == _DATA else []
        trace, roundings = references.open_trace(self.context, hidden), self._roundings() if inputs == _DATA else []
        for case in cases:
            results = trace(case.inputs)  # It refuses no values, so that they are judged here.
            if not samples:
                names = [*references.dla_outputs(self.context), *(name for name in hidden if name in results)]
                names += [tensor.name for tensor in self.interface.outputs]
                comparisons = [
                    Comparison(name, self._baseline(name), required_db, on_examples=inputs == _STORED)
                    for name in dict.fromkeys(names)
                    if name in case.expected
                ]
            for comparison in comparisons:
                comparison.add(results, case)
            for rounding in roundings:
                rounding.add(case.inputs)
            samples += 1
        if not comparisons:
            raise InputError(f"None of the loadable's outputs is among {reference}. Build it again.")
        lost = filter(None, (rounding.failure() for rounding in roundings))
        return Check(reference, inputs, samples, [*lost, *(comparison.result() for comparison in comparisons)])
