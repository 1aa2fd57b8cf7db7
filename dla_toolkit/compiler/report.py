"""What `check` answers, as data and as text."""

import collections
import dataclasses
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass

from dla_toolkit._util.arithmetic import two_digits
from dla_toolkit._util.options import option
from dla_toolkit._util.text import bytes_text, names_text, plural
from dla_toolkit.compiler import cost
from dla_toolkit.compiler.frontend import Loaded
from dla_toolkit.compiler.ir.query import origins, size, total_macs
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.partition.obstacles import Obstacle, find_obstacles
from dla_toolkit.compiler.partition.partitioner import CandidateSubgraph, Partitioning, dla_mac_fraction
from dla_toolkit.compiler.partition.subgraphs import boundary_of
from dla_toolkit.compiler.rules import Finding, Target, Verdict, limits, worst
from dla_toolkit.compiler.rules.findings import findings_text, nodes_text
from dla_toolkit.compiler.rules.layers import is_approximate
from dla_toolkit.compiler.rules.whole import estimate_memory
from dla_toolkit.compiler.timing.report import TimeRange
from dla_toolkit.errors import DoesNotFitError
from dla_toolkit.loadable.layout import ELEMENT_BYTES, Precision
from dla_toolkit.loadable.manifest import Record

log = logging.getLogger(__name__)

PREDICTION = "This is a prediction from NVIDIA's documents and users' logs. Only a build on the board decides."

_HEAVY_MACS = 10**9
_POOR_SHARE = 0.9
_MANY_LOADABLES = limits.LOADABLES.high // 4
_WORTH_NAMING = 0.2
"""Of the time of the costliest pattern."""
_MOST_LISTED = 4
_MOST_FINDING_LINES = 11
_NOT_ON_HOST = (limits.CUSTOM_OPERATOR.code, limits.ONE_BATCH.code)


@dataclass(frozen=True)
class AppliedRewrite:
    """One kind of exact rewrite in a report, with the user's nodes that it changes."""

    what: str
    ops: list[str]
    nodes: list[str]


@dataclass(frozen=True)
class AppliedApproximation:
    """One function that is approximated, in so many `places`, by layers that take an estimated `ms` in all."""

    function: str
    bound: float
    """The most by which a result is off, for any input, before the DLA's own rounding."""
    precision: Precision
    places: int
    nodes: list[str]
    ms: float

    @property
    def line(self) -> str:
        error = f"off by at most {self.bound:.2g} for any input, which is under {self.precision.upper()}'s rounding"
        return f"{self.function} in {plural(self.places, 'place')}: {error}. Its layers take about {_ms(self.ms)}."


@dataclass(frozen=True, kw_only=True)
class CheckReport:
    """The prediction of whether a model fits. It is true unless the verdict is no.

    Where `needs_host` is set, the figures are those of the split, allowed or not.
    """

    verdict: Verdict
    dla_mac_fraction: float
    loadables: int
    findings: list[Finding]
    needs_host: bool
    host_allowed: bool
    fits_with_host: bool
    """Whether the verdict is other than no where the host is allowed."""
    poor_split: bool
    """Whether it takes over a quarter of a core's slots, or leaves over a tenth of the work to the host."""
    obstacles: list[Obstacle]
    host_parts: int
    host_layers: int
    crossing_bytes: int
    """Between the DLA and the host parts, for each run."""
    macs: int
    weight_bytes: int
    tensor_bytes: int
    rewrites: list[AppliedRewrite]
    approximations: list[AppliedApproximation]
    added_macs: int
    added_layers: int
    notes: list[str]
    as_is: bool
    target: str
    jetpack: str
    precision: Precision
    prediction: str = PREDICTION
    time: TimeRange | None = None
    """The estimate, for a model that fits after our rewrites, with the host if need be."""

    def __bool__(self) -> bool:
        return self.verdict != "no"

    def __str__(self) -> str:
        return self.text()

    def text(self, *, verbose: bool = False) -> str:
        """The answer on one screen or, with `verbose`, with every finding and rewrite."""
        blocks = [list(self._opening()), [f"{label:<11}{text}" for label, text in self._figures()]]
        if self.approximations:
            blocks.append(["Approximate rewrites:", *(f"  {each.line}" for each in self.approximations)])
        if verbose:
            return _joined([*blocks, *self._finding_blocks(self.findings), self._rewrite_block(), self.notes])
        # Where the host takes the refused layers, their patterns say enough.
        is_cured = self.needs_host and self.fits_with_host and not self.as_is
        shown = [finding for finding in self.findings if not is_cured or finding.verdict != "no"]
        if others := [each for each in self.obstacles if is_cured and each not in self._causes]:
            blocks.append(_shortened(["On the host:", *(f"  {_obstacle_line(each)}" for each in others)], _MOST_LISTED))
        blocks += [_shortened(block, _MOST_FINDING_LINES) for block in self._finding_blocks(shown)]
        return _joined([*blocks, self.notes])

    def _opening(self) -> Iterator[str]:
        basis, allow_host = f"For {self.target}. {self.prediction}", option("allow_host", True)
        lacks_option = self.needs_host and self.fits_with_host and not self.host_allowed
        if not (lacks_option or (self and self.poor_split)):
            yield f"Verdict: {self.verdict}. {self.answer}"
            yield from self.cause_lines
            yield basis
            return
        fits = "May fit" if any(finding.verdict == "uncertain" for finding in self.findings) else "Fits"
        fits += " as it is" * self.as_is
        yield f"{fits}{f' with {allow_host}' * lacks_option}{', but poorly' * self.poor_split}: {self._split}."
        yield from self.cause_lines
        yield from [f"Without {allow_host} the verdict is no."] * lacks_option
        yield basis

    @property
    def _causes(self) -> list[Obstacle]:
        if not self.poor_split:
            return []
        # Too many loadables are no fault of a slow decoding.
        found = [each for each in self.obstacles if each.cuts or self.loadables <= _MANY_LOADABLES]
        return [each for each in found[:2] if each.host_ms >= _WORTH_NAMING * found[0].host_ms]

    @property
    def cause_lines(self) -> list[str]:
        """For a poor split, the one or two patterns behind it, and the slots that it takes."""
        lines = []
        for each in self._causes:
            lines += [
                f"  Cause: {_obstacle_line(each)}",
                f"    {each.reason[0].upper()}{each.reason[1:]}. {each.remedy}",
            ]
        slots = f"  The split takes {self.loadables} of a core's {limits.LOADABLES.high} slots for loadables."
        return lines + [slots] * (self.poor_split and self.loadables > 1)

    def _finding_blocks(self, findings: list[Finding]) -> Iterator[list[str]]:
        refusal_heading = "Left to the host:" if self and self.needs_host else "Refused:"
        for heading, verdict in ((refusal_heading, "no"), ("Uncertain:", "uncertain")):
            if grouped := findings_text(finding for finding in findings if finding.verdict == verdict):
                yield [heading, *grouped.split("\n")]

    def _rewrite_block(self) -> list[str]:
        lines = [f"  {', '.join(each.ops)}: {each.what} {nodes_text(each.nodes)}" for each in self.rewrites]
        return ["Exact rewrites:", *lines] if lines else []

    @property
    def _split(self) -> str:
        parts = f"{plural(self.loadables, 'loadable')} and {plural(self.host_parts, 'host part')}"
        return f"{parts}, with {self._share} of its multiply-accumulates on DLA"

    @property
    def answer(self) -> str:
        is_changed = self.rewrites or self.approximations or self.needs_host
        how = "after our rewrites" if is_changed and not self.as_is else "as it is"
        split, allow_host = self._split, option("allow_host", True)
        if any(finding.rule == limits.CUSTOM_OPERATOR.code for finding in self.findings):
            return f"The model has a custom operator, so it does not fit even with {allow_host}."
        if not self.loadables:
            return f"None of the model can run on DLA, so {allow_host} does not help."
        if _has_next_to_nothing(self):
            what = "of the model as it is " * self.as_is
            return f"Next to nothing {what}would run on DLA, even with {allow_host}: {self._share} of the work."
        if self.needs_host and not self.host_allowed:
            return f"The model does not fit one loadable {how}. With {allow_host} it becomes {split}."
        if not self:
            return "The model does not fit."
        fits = "may fit" if self.verdict == "uncertain" else "fits"
        return f"The model {fits} as {split}." if self.needs_host else f"The model {fits} one loadable {how}."

    @property
    def _share(self) -> str:
        """Rounded down, so that 100% means all."""
        return f"{math.floor(self.dla_mac_fraction * 10_000) / 100:g}%"

    def _figures(self) -> Iterator[tuple[str, str]]:
        yield "Work", f"{self.macs:,} multiply-accumulates, {self._share} on DLA"
        if self.time:
            yield "Time", self.time.line
        yield "Loadables", str(self.loadables)
        yield "Memory", f"about {bytes_text(self.weight_bytes)} of weights, {bytes_text(self.tensor_bytes)} of tensors"
        if self.host_parts:
            yield "Host", f"{plural(self.host_layers, 'layer')}; {bytes_text(self.crossing_bytes)} cross in each run"
        if self.rewrites or self.approximations:
            share = self.added_macs / max(self.macs, 1)
            yield "Rewrites", f"{self.added_macs:+,} multiply-accumulates ({share:+.2%}), {self.added_layers:+} layers"


def _has_next_to_nothing(report: CheckReport) -> bool:
    return any(finding.rule == limits.LITTLE_ON_DLA.code for finding in report.findings)


def _obstacle_line(obstacle: Obstacle) -> str:
    places = f"in {len(obstacle.nodes)} places, first " * (len(obstacle.nodes) > 1) + f"at {obstacle.nodes[0]!r}"
    slots = f" and {plural(obstacle.cuts, 'more loadable')}" * bool(obstacle.cuts)
    return f"{obstacle.pattern} {places}: about {_ms(obstacle.host_ms)} of CPU time{slots}."


def _ms(ms: float) -> str:
    return f"{two_digits(ms):g} ms"


def _shortened(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most + 1 else [*lines[:most], f"  ... and {plural(len(lines) - most, 'more line')}."]


def _joined(blocks: list[list[str]]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks if block)


class FitRecord(Record, frozen=True, kw_only=True):
    """The part of a report that a prepared folder keeps."""

    verdict: Verdict
    dla_mac_fraction: float
    macs: int
    added_macs: int
    added_layers: int
    crossing_bytes: int
    rewrites: dict[str, list[str]]
    uncertain_rules: list[str]
    refused: dict[str, str]
    approximations: list[AppliedApproximation] = []

    @classmethod
    def of(cls, report: CheckReport) -> "FitRecord":
        figures = ("verdict", "dla_mac_fraction", "macs", "added_macs", "added_layers", "crossing_bytes")
        return cls(
            **{name: getattr(report, name) for name in figures},
            rewrites={rewrite.what: rewrite.nodes for rewrite in report.rewrites},
            approximations=report.approximations,
            uncertain_rules=sorted({finding.rule for finding in report.findings if finding.verdict == "uncertain"}),
            refused={finding.node: finding.rule for finding in report.findings if finding.verdict == "no"},
        )


def summarize(loaded: Loaded, partitioning: Partitioning, options: ModelOptions, target: Target) -> CheckReport:
    """The report on a partitioned model."""
    graph, subgraphs = loaded.model.graph, partitioning.subgraphs
    hosts = [part for part in partitioning.parts if not isinstance(part, CandidateSubgraph)]
    remaining = [
        finding for subgraph in subgraphs for finding in (*subgraph.blockers, *subgraph.overall, *subgraph.doubts)
    ]
    if not subgraphs and not partitioning.blockers:
        remaining.append(limits.NO_LAYERS.finding(None, "no layer can run on DLA"))
    elif len(subgraphs) > limits.LOADABLES.high:
        remaining.append(limits.LOADABLES.finding(None, f"{len(subgraphs)} loadables"))
    fraction = dla_mac_fraction(partitioning, graph)
    if subgraphs and fraction * 100 < limits.LITTLE_ON_DLA.low:
        remaining.insert(0, limits.LITTLE_ON_DLA.finding(None, f"{fraction:.1%} on DLA"))
    needs_host = bool(partitioning.blockers)
    on_host = (
        "It runs on the host." if options.allow_host else f"With {option('allow_host', True)} it runs on the host."
    )
    hosted = [
        finding
        if finding.rule in _NOT_ON_HOST or not subgraphs
        else dataclasses.replace(finding, action=f"{finding.action} {on_host}".lstrip())
        for finding in partitioning.blockers
    ]
    remaining += [finding for finding in hosted if finding.rule == limits.CUSTOM_OPERATOR.code]
    memories = [estimate_memory(subgraph.graph, subgraph.target) for subgraph in subgraphs if subgraph.fits]
    rewritten = [subgraph.rewritten for subgraph in subgraphs if subgraph.rewritten]
    applied = collections.defaultdict(list)
    approximated = {node for each in partitioning.approximations for node in each.nodes}
    for node, remedies in (item for result in rewritten for item in result.applied.items()):
        for remedy in remedies if node not in approximated else ():
            applied[remedy].append(node)
    with_host = worst(finding.verdict for finding in remaining) if subgraphs else "no"
    return CheckReport(
        verdict="no" if needs_host and not options.allow_host else with_host,
        dla_mac_fraction=fraction,
        loadables=len(subgraphs),
        findings=list(dict.fromkeys(hosted + remaining)),
        needs_host=needs_host,
        host_allowed=options.allow_host,
        fits_with_host=with_host != "no",
        poor_split=bool(subgraphs and hosts) and (len(subgraphs) > _MANY_LOADABLES or fraction < _POOR_SHARE),
        obstacles=find_obstacles(partitioning, target.precision),
        host_parts=len(hosts),
        host_layers=sum(map(len, hosts)),
        crossing_bytes=_crossing_values(partitioning) * ELEMENT_BYTES[target.precision],
        macs=total_macs(graph),
        weight_bytes=sum(estimate.weights for estimate in memories),
        tensor_bytes=max((estimate.tensors for estimate in memories), default=0),
        rewrites=[AppliedRewrite(what, _operators(loaded, nodes), nodes) for what, nodes in applied.items()],
        approximations=_approximations(subgraphs),
        added_macs=sum(result.added_macs for result in rewritten),
        added_layers=sum(len(subgraph.graph) - len(subgraph.nodes) for subgraph in subgraphs),
        notes=list(_notes(subgraphs, target)),
        as_is=False,
        target=str(target),
        jetpack=target.jetpack,
        precision=target.precision,
    )


def _approximations(subgraphs: list[CandidateSubgraph]) -> list[AppliedApproximation]:
    places = collections.defaultdict(list)
    for each in Partitioning([*subgraphs], []).approximations:
        places[each.function, each.precision].append(each)
    found = []
    for (function, precision), alike in places.items():
        nodes = [node for each in alike for node in each.nodes]
        ms = sum(_time_of(set(nodes), subgraph) for subgraph in subgraphs if subgraph.fits)
        found.append(
            AppliedApproximation(function, max(each.bound for each in alike), precision, len(alike), nodes, ms)
        )
    return found


def _time_of(nodes: set[str], subgraph: CandidateSubgraph) -> float:
    """What the layers for these of the user's nodes add to a loadable's time."""
    rest = [layer for layer in subgraph.graph if origins(layer)[0] not in nodes]
    return cost.layers(list(subgraph.graph), subgraph.target.policy) - cost.layers(rest, subgraph.target.policy)


def _operators(loaded: Loaded, nodes: list[str]) -> list[str]:
    return list(dict.fromkeys(loaded.operators[node] for node in nodes if node in loaded.operators))


def _crossing_values(partitioning: Partitioning) -> int:
    """What the loadables read and write, other than the model's own inputs and outputs."""
    total = 0
    for subgraph in partitioning.subgraphs:
        (inputs, outputs), own = boundary_of(subgraph.nodes), set(subgraph.nodes)
        total += sum(size(value) for value in inputs if not value.is_graph_input())
        total += sum(size(value) for value in outputs if not own.issuperset(value.consumers()))
    return total


def _notes(subgraphs: list[CandidateSubgraph], target: Target) -> Iterator[str]:
    layers = [node for subgraph in subgraphs if subgraph.fits for node in subgraph.graph]
    if approximate := [origins(node)[0] for node in layers if is_approximate(node)]:
        yield f"DLA approximates a Softmax over a map ({names_text(approximate, 3)}). Run verify on the board."
    if pinned := [origins(n)[0] for t in subgraphs for n in t.graph if n.name in t.target.policy.fp16_layers]:
        names = names_text(dict.fromkeys(reversed(pinned)), 3)
        yield f"The last layers stay in FP16, since they join values that cannot share an INT8 scale: {names}."
    if target.precision == "fp16" and total_macs(layers) >= _HEAVY_MACS:
        int8 = option("precision", "int8")
        yield f"Orin's DLA is built for INT8: convolutions can be over ten times slower in FP16. Try {int8}."


def with_our_remedies(findings: list[Finding], cured: Partitioning) -> Iterator[Finding]:
    """For the findings on a model as it is, say what `prepare` and `build-loadable` would do about each."""
    on_dla = {origins(node)[0] for subgraph in cured.subgraphs for node in subgraph.nodes}
    left = {finding.node for subgraph in cured.subgraphs for finding in (*subgraph.doubts, *subgraph.overall)}
    applied = {node: what for t in cured.subgraphs if t.rewritten for node, what in t.rewritten.applied.items()}
    for each in cured.approximations:
        applied.update(dict.fromkeys(each.nodes, (f"approximate {each.function} to within {each.bound:.2g}",)))
    we_will = f"Without {option('as_is', True)}, we will"
    for finding in findings:
        if finding.rule == limits.QDQ.code:
            yield dataclasses.replace(finding, action=f"{we_will} remove them and keep their scales.")
        elif finding.node in on_dla and finding.node not in left:
            what = ", and ".join(applied.get(finding.node, ("merge it with its neighbours, or into the packing",)))
            yield dataclasses.replace(finding, action=f"{we_will} {what}.")
        else:
            yield finding


def require_fit(report: CheckReport, options: ModelOptions) -> None:
    """Raise DoesNotFitError, which lists every blocker, or else log what the user should know."""
    refusals = findings_text(finding for finding in report.findings if finding.verdict == "no")
    answer = "\n".join([report.answer, *report.cause_lines])
    has_custom = any(finding.rule == limits.CUSTOM_OPERATOR.code for finding in report.findings)
    is_overruled = options.no_check and report.loadables and (options.allow_host or not report.needs_host)
    if has_custom or not (report or is_overruled):
        raise DoesNotFitError(f"{answer}\n{refusals}\nThis is a prediction for {report.target}.")
    if not report and not _has_next_to_nothing(report):
        log.warning("The rules refuse these, and %s leaves them to TensorRT:\n%s", option("no_check", True), refusals)
    else:
        log.log(logging.WARNING if report.poor_split else logging.INFO, "%s", answer)
    for approximation in report.approximations:
        log.info("We approximate %s", approximation.line)
    if doubts := findings_text(finding for finding in report.findings if finding.verdict == "uncertain"):
        log.warning("It is uncertain whether TensorRT takes these:\n%s", doubts)
    for note in report.notes:
        log.info("%s", note)
