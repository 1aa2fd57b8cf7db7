"""The equivalence check: compares a plan with its model in float32, and names the first tensor that differs.

Tensors inside are compared as well as the outputs, since a network can wash an error out on its way. A tensor must
reach 80 dB, unless that lies under the original's own noise floor. It tests one or two inputs, and so proves nothing.

Where activations are approximated, that holds for the original with the same approximations. The simulation is then
measured against the true original, so that its figures hold their error too.
"""

import functools
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit._util.options import option
from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.execute.session import OrtSession
from dla_toolkit.compiler.frontend import Loaded, ModelSource, io_tensors
from dla_toolkit.compiler.frontend.baked_sizes import EXPORT_AT_SHAPE
from dla_toolkit.compiler.frontend.opsets import IR_VERSION, raise_opset
from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.ops import RANDOM
from dla_toolkit.compiler.numerics.qdq_strip import strip_qdq
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.compiler.rewrites.driver import Approximation
from dla_toolkit.compiler.rules.layers import RUNTIME_DOMAINS
from dla_toolkit.compiler.validate.noise_floor import Perturbation
from dla_toolkit.compiler.validate.reference import BySample, original_model
from dla_toolkit.data.synthetic import example_inputs
from dla_toolkit.errors import InputError, MismatchError
from dla_toolkit.loadable.manifest import Record
from dla_toolkit.measure import sqnr_db
from dla_toolkit.types import Array, Feeds, Shape

log = logging.getLogger(__name__)

REQUIRED_DB = 80.0

_NOISE = 2.0**-21
_NOISE_MARGIN_DB = 12.0
_TIE_NOISE = 2.0**-15
_TIE_TRIALS = 4
_TIE_SHARE = 1e-3
_TIE_MARGIN = 4
_PROBES = 32
_PROBE_VALUES = 1 << 17
_ALL_PROBES_VALUES = 1 << 27
_SMALL_INPUT_VALUES = 1 << 16
_WIDE_INPUT_GAIN = 4
_BATCH_DB = 60.0  # ONNX Runtime sums in another order for another batch.
_BATCH_TIE_SHARE = 0.02
_LEAST_SAMPLE_GAIN = 0.25
_OUR_FAULT = "Nothing was written. This is a fault in dla_toolkit: please report it, with the model."


@dataclass(frozen=True)
class OriginalTensors:
    """What the check needs to know of the original's computed tensors."""

    sizes: dict[str, int]
    """In running order; 0 where the size depends on the data."""
    real: dict[str, Shape]
    """Those of type float32 and static shape."""
    before_jumps: set[str]
    """The inputs of discontinuous operators, such as ArgMax, TopK and NMS."""
    after_jumps: set[str]
    """What follows from those, where a near tie may fall either way."""
    approximations: Sequence[Approximation]
    loaded: ir.Graph | None
    """Kept with approximations. It stands for the original if that has no place for one of them."""

    @classmethod
    def of(cls, graph: ir.Graph, approximations: Sequence[Approximation] = ()) -> "OriginalTensors":
        found = cls({}, {}, set(), query.after_discontinuity(graph), approximations, graph if approximations else None)
        random = set[ir.Value]()
        for node in graph:
            if node.op_type in RANDOM or random.intersection(query.reads(node)):
                random.update(node.outputs)
                continue
            if query.is_discontinuous(node) and found.after_jumps.isdisjoint(map(query.name_of, query.reads(node))):
                found.before_jumps.update(map(query.name_of, query.activations(node)))
            for value in (v for v in node.outputs if v.name and not isinstance(v.type, ir.SequenceType)):
                found.sizes[query.name_of(value)] = math.prod(query.static_shape(value) or (0,))
                if value.dtype == ir.DataType.FLOAT and query.static_shape(value) is not None:
                    found.real[query.name_of(value)] = query.dims(value)
        return found


class EquivalenceRecord(Record, frozen=True):
    """How many tensors were compared, the worst output's figure, and the tensors that only their own noise excuses."""

    tensors: int
    outputs_db: float | None
    """Stored as null where the outputs are equal."""
    within_noise: list[str]


def check_equivalence(
    source: ModelSource, options: ModelOptions, plan: Plan, tensors: OriginalTensors
) -> EquivalenceRecord:
    """Raise MismatchError, or return the worst figure for the record."""
    check = _EquivalenceCheck(source, options, plan, tensors)
    scores, failures = check.compare(check.some_probes())
    if failures:
        name, reason = next(iter((check.compare(check.all_probes())[1] or failures).items()))
        raise MismatchError(
            f"The rewritten model differs from the original, first at tensor {name!r}: {reason}. {_OUR_FAULT} "
            f"Cutting the model before that tensor with {option('outputs')} avoids it."
        )
    outputs = [scores[tensor.name] for tensor in plan.interface.outputs if tensor.name in scores]
    worst = min(outputs, default=math.inf)
    figure = "exactly" if worst == math.inf else f"to {worst:.0f} dB" if worst >= REQUIRED_DB else "to its own noise"
    apart = ", its approximations apart" * bool(tensors.approximations)
    log.info("In float32 it equals the original %s%s, with %d tensors compared.", figure, apart, len(scores))
    return EquivalenceRecord(len(scores), worst, [name for name in scores if scores[name] < REQUIRED_DB])


def true_results(
    source: ModelSource, options: ModelOptions, samples: Sequence[Feeds], approximate: Sequence[Feeds]
) -> list[dict[str, Array]]:
    """A float plan's results on the samples, with the original's own in place of all that it has too."""
    run = OrtSession(_in_float32(original_model(source, options), options), approximate[0])
    return [
        {name: true[name].reshape(array.shape).astype(array.dtype) if _is_like(true.get(name), array) else array
         for name, array in results.items()}
        for true, results in zip(map(run, samples), approximate, strict=True)
    ]  # fmt: skip


def _is_like(true: Array | None, array: Array) -> bool:
    return true is not None and true.size == array.size


def check_batch(source: ModelSource, options: ModelOptions, loaded: Loaded) -> None:
    """Raise InputError unless a model whose batch was changed gives each sample what the untouched model gives it."""
    graph, batches = loaded.model.graph, loaded.exported_batches
    if not batches or any(node.domain not in RUNTIME_DOMAINS for node in graph):
        return
    (feeds,) = example_inputs(loaded.interface, 1)
    for name in (name for name in batches if feeds[name].dtype.kind == "f"):
        # Like samples would hide a statistic that is taken over all of them.
        gains = np.linspace(1, _LEAST_SAMPLE_GAIN, len(feeds[name]), dtype=feeds[name].dtype)
        feeds[name] = (feeds[name].T * gains).T
    run = OrtSession(_in_float32(original_model(source, options), options))
    actual = run(feeds)
    if any(np.isnan(array).any() for array in actual.values() if array.dtype.kind == "f"):
        actual = run(feeds := dict(_map_reals(feeds, np.abs)))
    expected = BySample(source, options, batches, functools.partial(_in_float32, options=options))(feeds, actual)
    tensors = OriginalTensors.of(graph)
    for name in (name for name in expected if name in tensors.sizes):
        if name in tensors.after_jumps:
            is_same = _changed_share([expected], [actual], name) <= _BATCH_TIE_SHARE
        else:
            is_same = _decibels([expected], [actual], name) >= _BATCH_DB
        if not is_same:
            changed, old = next(iter(batches.items()))
            raise InputError(
                f"With a batch of {options.shape[changed][0]}, output {name!r} is not what the model gives for each "
                f"sample: its layers hold the exported batch of {old}, or mix the samples. {EXPORT_AT_SHAPE}",
                option="shape",
            )


def _in_float32(model: ir.Model, options: ModelOptions) -> ir.Model:
    io_tensors.widen(model)
    strip_qdq(model, options)
    return model


def _has_places(graph: ir.Graph, approximations: Sequence[Approximation]) -> bool:
    """Whether the graph has the node of every approximation.

    Loading may have taken an activation out of a branch or a fused operator, or named its result after a copy.
    """
    values = query.values_by_name(graph)
    makers = {name: query.name_of(node) for name, value in values.items() if (node := value.producer())}
    return all(each.source in values and makers.get(each.result) == each.nodes[0] for each in approximations)


def _approximate(model: ir.Model, approximations: Sequence[Approximation]) -> None:
    values, editor = query.values_by_name(model.graph), Editor(model)
    for each in reversed(approximations):
        old = values[each.result]
        editor.place = old.producer()
        new = each.build(editor, values[each.source])
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        editor.move_name(old, new)
    if approximations:
        model.graph.sort()  # A source may go by the name of a later copy of it.


class _EquivalenceCheck:
    def __init__(self, source: ModelSource, options: ModelOptions, plan: Plan, tensors: OriginalTensors) -> None:
        self._source, self._options, self._plan, self._tensors = source, options, plan, tensors
        self._boundaries = {query.name_of(value) for part in plan.parts for value in part.model.graph.outputs}
        inner = {query.name_of(value) for node in plan.nodes for value in node.outputs}
        self._alias = {name: name if name in inner else plan.aliases.get(name, "") for name in tensors.sizes}
        self._shared = [name for name, kept in self._alias.items() if kept in inner]

    def some_probes(self) -> list[str]:
        """The parts' outputs, what a jump depends on, and a spread of small tensors inside."""
        small = [name for name in self._shared if 0 < self._tensors.sizes[name] <= _PROBE_VALUES]
        spread = {*small[:: ceil_div(len(small), _PROBES) or 1], *self._tensors.before_jumps}
        return [name for name in self._shared if name in spread or self._alias[name] in self._boundaries]

    def all_probes(self) -> list[str]:
        totals = np.cumsum([self._tensors.sizes[name] for name in self._shared])
        chosen = {*self._shared[: np.searchsorted(totals, _ALL_PROBES_VALUES)], *self.some_probes()}
        return [name for name in self._shared if name in chosen]

    def compare(self, names: Sequence[str]) -> tuple[dict[str, float], dict[str, str]]:
        """Each tensor's figure in dB, and in running order what is wrong with those that fail."""
        inputs, expected = self._expected(names)
        actual = self._actual(names, inputs)
        scores = {name: _decibels(expected, actual, name) for name in names if name in expected[0]}
        low = [name for name, score in scores.items() if score < REQUIRED_DB]
        failures = {}
        if smooth := [name for name in low if name not in self._tensors.after_jumps]:
            noisy = self._perturbed(smooth, inputs, _NOISE, 1)
            for name in smooth:
                if scores[name] < (
                    floor := min(REQUIRED_DB, _noise_db(expected, actual, noisy, name) - _NOISE_MARGIN_DB)
                ):
                    failures[name] = f"{scores[name]:.1f} dB, where {floor:.1f} dB are due"
        if jumpy := [name for name in low if name in self._tensors.after_jumps]:
            noisy = self._perturbed(jumpy, inputs, _TIE_NOISE, _TIE_TRIALS)
            for name in jumpy:
                share = _changed_share(expected, actual, name)
                if share > _TIE_SHARE + _TIE_MARGIN * _changed_share(expected * _TIE_TRIALS, noisy, name):
                    failures[name] = f"{share:.1%} of its values differ, more than ties explain"
        return scores, {name: failures[name] for name in names if name in failures}

    def _original(self) -> ir.Model:
        model = _in_float32(original_model(self._source, self._options), self._options)
        approximations, loaded = self._tensors.approximations, self._tensors.loaded
        if loaded is not None and not _has_places(model.graph, approximations):
            raise_opset(model := ir.Model(loaded.clone(), ir_version=IR_VERSION))
        _approximate(model, approximations)
        return model

    def _expected(self, names: Sequence[str]) -> tuple[list[Feeds], list[Feeds]]:
        """The test inputs, and the original's results on them.

        A small model gets a second, larger input, which reaches the bounds of its clips.
        """
        is_small = sum(math.prod(filter(None, t.shape)) for t in self._plan.interface.inputs) <= _SMALL_INPUT_VALUES
        examples = example_inputs(self._plan.interface, 1 + is_small)
        inputs = [
            _map_reals(feeds, functools.partial(np.multiply, _WIDE_INPUT_GAIN**index))
            for index, feeds in enumerate(examples)
        ]
        run = OrtSession(self._original(), names)
        expected: list[Feeds] = list(map(run, inputs))
        if any(np.isnan(array).any() for found in expected for array in found.values() if array.dtype.kind == "f"):
            inputs = [_map_reals(feeds, np.abs) for feeds in inputs]  # A logarithm or a root needs positive inputs.
            expected = list(map(run, inputs))
        return inputs, expected

    def _actual(self, names: Sequence[str], inputs: Sequence[Feeds]) -> list[Feeds]:
        try:
            results = list(map(PlanRunner(self._plan, {self._alias[name] for name in names}), inputs))
        except InputError as error:
            raise MismatchError(
                f"The original runs, but the rewritten model does not. {error}\n{_OUR_FAULT}"
            ) from error
        return [{name: found[self._alias[name]] for name in names} for found in results]

    def _perturbed(self, names: Sequence[str], inputs: Sequence[Feeds], noise: float, trials: int) -> list[Feeds]:
        model = self._original()
        perturbation = Perturbation(model, self._tensors.real, {*names, *self._tensors.before_jumps}, noise)
        run = OrtSession(model, names)
        return [run({**feeds, **perturbation.feeds()}) for _ in range(trials) for feeds in inputs]


def _map_reals(feeds: Feeds, change: Callable[[Array], Array]) -> Feeds:
    """The feeds with their float arrays changed. float16 becomes float32 on the way, as the plan's inputs still are."""
    return {
        name: np.asarray(change(array), np.promote_types(array.dtype, np.float32)) if array.dtype.kind == "f" else array
        for name, array in feeds.items()
    }


def _pairs(expected: Iterable[Feeds], actual: Iterable[Feeds], name: str) -> Iterable[tuple[Array, Array | None]]:
    """Each sample's tensor from both sides, in one shape, or with None if the sizes differ.

    What the original leaves undefined is left out.
    """
    for wanted, got in zip((found[name] for found in expected), (found[name] for found in actual), strict=True):
        if wanted.size != got.size:
            yield wanted, None
        elif wanted.dtype.kind == "f" and not (finite := np.isfinite(wanted)).all():
            yield np.where(finite, wanted, 0), np.where(finite, got.reshape(wanted.shape), 0)
        else:
            yield wanted, got.reshape(wanted.shape)


def _decibels(expected: Iterable[Feeds], actual: Iterable[Feeds], name: str) -> float:
    return min(
        -math.inf if got is None else math.inf if np.array_equal(wanted, got) else sqnr_db(wanted, got)
        for wanted, got in _pairs(expected, actual, name)
    )


def _noise_db(expected: Sequence[Feeds], actual: Sequence[Feeds], noisy: Sequence[Feeds], name: str) -> float:
    """The SQNR of the perturbed original.

    The measure groups channels by the zeros that both results share, so the noisy one gets the actual one's.
    """
    alike = []
    for (wanted, got), moved in zip(_pairs(expected, actual, name), (found[name] for found in noisy), strict=True):
        if got is not None and moved.shape == wanted.shape:
            moved = np.where((wanted == 0) & (got == 0), 0, np.where(moved == 0, np.finfo(np.float32).tiny, moved))
        alike.append({name: moved})
    return _decibels(expected, alike, name)


def _changed_share(expected: Iterable[Feeds], actual: Iterable[Feeds], name: str) -> float:
    def share(wanted: Array, got: Array | None) -> float:
        if got is None or not wanted.size:
            return float(got is None)
        if wanted.dtype.kind != "f":
            return float(np.mean(wanted != got))
        return float(np.mean(~np.isclose(got, wanted, rtol=1e-3, atol=1e-5 * np.abs(wanted).max())))

    return max(share(*pair) for pair in _pairs(expected, actual, name))
