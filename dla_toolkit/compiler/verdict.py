"""Makes the report on a partitioned model, and stops a build whose verdict is no."""

import collections
import dataclasses
import logging
from collections.abc import Iterator

from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text
from dla_toolkit.compiler import cost
from dla_toolkit.compiler.frontend import Loaded
from dla_toolkit.compiler.ir.query import origins, size, total_macs
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.partition.obstacles import find_obstacles
from dla_toolkit.compiler.partition.partitioner import CandidateSubgraph, Partitioning, dla_mac_fraction
from dla_toolkit.compiler.partition.subgraphs import boundary_of
from dla_toolkit.compiler.report import MANY_LOADABLES, AppliedApproximation, AppliedRewrite, CheckReport
from dla_toolkit.compiler.rules import Finding, Target, limits, worst
from dla_toolkit.compiler.rules.findings import findings_text
from dla_toolkit.compiler.rules.layers import is_approximate
from dla_toolkit.compiler.rules.whole import estimate_memory
from dla_toolkit.errors import DoesNotFitError
from dla_toolkit.loadable.layout import ELEMENT_BYTES

log = logging.getLogger(__name__)

_HEAVY_MACS = 10**9
_POOR_SHARE = 0.9
_NOT_ON_HOST = (limits.CUSTOM_OPERATOR.code, limits.ONE_BATCH.code)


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
        poor_split=bool(subgraphs and hosts) and (len(subgraphs) > MANY_LOADABLES or fraction < _POOR_SHARE),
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
        lines = [answer, refusals, f"This is a prediction for {report.target}."]
        if report.fits_with_host and not report.poor_split:
            lines.append(f"To build it, add {option('allow_host', True)}.")
        raise DoesNotFitError("\n".join(lines))
    if not report and not report.has_next_to_nothing:
        log.warning("The rules refuse these, and %s leaves them to TensorRT:\n%s", option("no_check", True), refusals)
    else:
        log.log(logging.WARNING if report.poor_split else logging.INFO, "%s", answer)
    for approximation in report.approximations:
        log.info("We approximate %s", approximation.line)
    if doubts := findings_text(finding for finding in report.findings if finding.verdict == "uncertain"):
        log.warning("It is uncertain whether TensorRT takes these:\n%s", doubts)
    for note in report.notes:
        log.info("%s", note)
