"""The patterns that keep layers off the DLA, each with what it costs a split model."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from dla_toolkit.compiler import cost
from dla_toolkit.compiler.ir import ops, query
from dla_toolkit.compiler.partition.partitioner import CandidateSubgraph, Partitioning
from dla_toolkit.compiler.partition.subgraphs import Nodes, boundary_of
from dla_toolkit.compiler.rules import Finding, limits
from dla_toolkit.loadable.layout import Precision

_FAMILIAR = {limits.MATMUL.code: "attention", limits.FP16_SQUARES.code: "normalization"}
_MOST_OPERATORS = 4


@dataclass(frozen=True)
class Obstacle:
    """One pattern of refused layers, with all the places where it occurs."""

    pattern: str
    reason: str
    remedy: str
    nodes: list[str]
    """The first refused node of each place."""
    cuts: int
    """The host parts between two loadables that hold it. Each takes one more of a core's slots."""
    host_ms: float
    """Its share of the estimated time that its host parts take on one of Orin's CPU cores, with their crossings."""


class _Place(NamedTuple):
    """One occurrence of a pattern, in the host part with this index."""

    part: int
    refused: list[Finding]
    host_ms: float
    is_last: bool
    """Whether no loadable waits for it."""


def find_obstacles(partitioning: Partitioning, precision: Precision) -> list[Obstacle]:
    """The costliest first. Whatever occurs only after the loadables, as a detector's decoding does, counts as one."""
    places = list(_places(partitioning, precision))
    inner = {_pattern(place.refused) for place in places if not place.is_last} | set(_FAMILIAR.values())
    groups = collections.defaultdict(list)
    for place in places:
        groups[name if (name := _pattern(place.refused)) in inner else None].append(place)
    found = []
    for pattern, alike in groups.items():
        refused = [finding for place in alike for finding in place.refused]
        mains = [_main(place.refused) for place in alike] if pattern else [_main(refused)]
        found.append(
            Obstacle(
                pattern=pattern or f"the last layers ({_pattern(refused)})",
                reason=mains[0].limit,
                remedy=mains[0].action or mains[0].remedy,
                nodes=[finding.node for finding in mains],
                cuts=len({place.part for place in alike if place.part and not place.is_last}),
                host_ms=sum(place.host_ms for place in alike),
            )
        )
    return sorted(found, key=lambda obstacle: -obstacle.host_ms)


def _places(partitioning: Partitioning, precision: Precision) -> Iterator[_Place]:
    findings = collections.defaultdict(list)
    for finding in partitioning.blockers:
        findings[finding.node].append(finding)
    awaited: set[ir.Node] = set()
    for part in reversed(partitioning.parts):
        on_dla = isinstance(part, CandidateSubgraph)
        for node in reversed(part.nodes if isinstance(part, CandidateSubgraph) else part):
            awaited.update(node.predecessors() if on_dla or node in awaited else ())
    for index, part in enumerate(partitioning.parts):
        if not isinstance(part, CandidateSubgraph):
            groups = _groups(part, findings)
            own = [_host_ms(group) for group, _ in groups]
            # They share the crossing, and the layers that are too few for a loadable of their own.
            shared = _host_ms(part) - sum(own) + cost.CROSSING_MS * (0 < index < len(partitioning.parts) - 1)
            shared += cost.packing(filter(query.static_shape, itertools.chain(*boundary_of(part))), precision)
            for (group, refused), ms in zip(groups, own, strict=True):
                yield _Place(index, refused, ms + shared / len(groups), awaited.isdisjoint(group))


def _groups(part: Nodes, findings: Mapping[str, list[Finding]]) -> list[tuple[list[ir.Node], list[Finding]]]:
    """The places: refused nodes and their surroundings, as far as the next trained layer or residual sum."""

    def refused(nodes: Iterable[ir.Node]) -> list[Finding]:
        return [finding for node in nodes for finding in findings.get(query.origins(node)[0], ())]

    def separates(node: ir.Node) -> bool:
        is_residual = node.op_type == "Add" and len(query.activations(node)) == 2
        return (node.op_type in ops.TRAINED or is_residual) and not refused([node])

    groups = query.connected_components([node for node in part if not separates(node)], query.activations)
    return [(group, found) for group in groups if (found := refused(group))]


def _main(refused: Sequence[Finding]) -> Finding:
    """The reshapes around a refused layer are often refused too, and are not the cause."""
    return min(refused, key=lambda finding: (finding.rule not in _FAMILIAR, finding.op in ops.PACKING))


def _pattern(refused: Sequence[Finding]) -> str:
    if name := _FAMILIAR.get(_main(refused).rule):
        return name
    operators = list(dict.fromkeys(finding.op for finding in refused))
    return " + ".join(operators[:_MOST_OPERATORS] + ["..."] * (len(operators) > _MOST_OPERATORS))


def _host_ms(nodes: Iterable[ir.Node]) -> float:
    def is_static(node: ir.Node) -> bool:
        return all(query.static_shape(value) is not None for value in (*filter(None, node.inputs), *node.outputs))

    return cost.host(filter(is_static, nodes))
