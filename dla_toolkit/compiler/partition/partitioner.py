"""The partitioner: rewrites the graph, asks the rules, and cuts around what they refuse, until every DLA part fits.

Cuts are made in the graph as it was loaded. So parts meet at the user's own tensors, and the host gets layers as they
were exported, not as they were bent towards DLA.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text
from dla_toolkit.compiler.frontend import Loaded
from dla_toolkit.compiler.ir.ops import PACKING
from dla_toolkit.compiler.ir.query import (
    bodies,
    name_of,
    origins,
    static_shape,
    total_macs,
)
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.partition.bindings import Boundary
from dla_toolkit.compiler.partition.fp16_range import HostLayers, beyond_fp16
from dla_toolkit.compiler.partition.int8_ranges import decoding_around, norms_and_sources, unlike_concats
from dla_toolkit.compiler.partition.subgraphs import Nodes, Partition, assign, components_of, cut, with_last
from dla_toolkit.compiler.plan import DlaGraph
from dla_toolkit.compiler.precision_policy import matches
from dla_toolkit.compiler.rewrites.dla import Rewritten, rewrite_for_dla
from dla_toolkit.compiler.rewrites.dla.activations import find_activations
from dla_toolkit.compiler.rewrites.driver import Approximation
from dla_toolkit.compiler.rewrites.speed import rewrite_for_speed
from dla_toolkit.compiler.rules import Finding, Target, judge, limits
from dla_toolkit.compiler.rules.whole import judge_whole
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.calibration_cache import read_cache

_ROUNDS_BETWEEN_SURVEYS = 3
_ABOUT_RANGES = (limits.FP16_RANGE.code, limits.INT8_RANGES.code)


@dataclass
class CandidateSubgraph:
    """Some of the loaded nodes, made into a loadable. `blockers` and `doubts` are about single layers."""

    nodes: Nodes
    boundary: Boundary
    rewritten: Rewritten | None
    target: Target
    blockers: list[Finding]
    doubts: list[Finding]
    overall: list[Finding]

    @property
    def graph(self) -> ir.Graph:
        return self.boundary.model.graph

    @property
    def fits(self) -> bool:
        return not self.blockers

    @property
    def culprits(self) -> Nodes:
        """The loaded nodes behind the blockers. Never none of them unless it fits, so that the search ends."""
        names = {finding.node for finding in self.blockers}
        return () if self.fits else tuple(node for node in self.nodes if origins(node)[0] in names) or self.nodes

    def as_graph(self) -> DlaGraph:
        inputs, outputs = map(self.boundary.bindings, (self.graph.inputs, self.graph.outputs))
        return DlaGraph(self.boundary.model, inputs, outputs, tuple(sorted(self.target.policy.fp16_layers)))


@dataclass
class Partitioning:
    """A model in parts that run in order, on DLA or (bare nodes) on the host. `blockers` say why there are several."""

    parts: list[CandidateSubgraph | Nodes]
    blockers: list[Finding]

    @property
    def subgraphs(self) -> list[CandidateSubgraph]:
        return [part for part in self.parts if isinstance(part, CandidateSubgraph)]

    @property
    def approximations(self) -> list[Approximation]:
        return [each for part in self.subgraphs if part.rewritten for each in part.rewritten.approximations]


class Partitioner:
    """Decides which of a loaded model's nodes go into which loadable, by trying candidate subgraphs on the rules."""

    def __init__(
        self,
        loaded: Loaded,
        options: ModelOptions,
        target: Target,
        *,
        as_is: bool = False,
    ) -> None:
        self._loaded, self._options, self._target, self._as_is = loaded, options, target, as_is
        self._graph = loaded.model.graph
        self._spellings = [] if as_is else find_activations(self._graph)

    def partition(self, decoding: Sequence[ir.Node] = ()) -> Partitioning:
        """The model in parts that all fit.

        A model that needs the host at all has a detector's `decoding` there: few of its cells need it done.
        """
        refused = {node for node in self._graph if not _has_fixed_form(node)}
        blockers = [finding for node in self._graph if node in refused for finding in self._why_not(node)]
        # All the rest is tried once as a whole, so that every blocker is listed, whatever ends up on the host.
        rest = tuple(node for node in self._graph if node not in refused)
        subgraphs = {rest: self._try(rest)} if rest else {}
        in_fp32 = self._in_fp32()
        refused |= in_fp32.nodes
        blockers += in_fp32.findings
        if not refused and all(subgraph.fits for subgraph in subgraphs.values()):
            return self._finish(list(subgraphs.values()), blockers)
        refused.update(decoding)
        rounds = 0
        while True:
            blockers += [finding for subgraph in subgraphs.values() for finding in subgraph.blockers]
            refused.update(node for subgraph in subgraphs.values() for node in subgraph.culprits)
            subgraphs = {nodes: subgraph for nodes, subgraph in subgraphs.items() if subgraph.fits}
            partitions = with_last(self._assign(refused), decoding)
            subgraphs = {nodes: subgraphs.get(nodes) or self._try(nodes) for nodes, on_dla in partitions if on_dla}
            if all(subgraph.fits for subgraph in subgraphs.values()):
                return self._finish([subgraphs.get(nodes, nodes) for nodes, _ in partitions], blockers)
            if (rounds := rounds + 1) % _ROUNDS_BETWEEN_SURVEYS == 0:
                # As each block fails, its twin takes its place. Trying all that could come next ends that in one round.
                others = (nodes for nodes, on_dla in assign(self._graph, refused, None) if on_dla)
                subgraphs |= {nodes: self._try(nodes) for nodes in others if nodes not in subgraphs}

    @functools.cached_property
    def _scaled_inputs(self) -> set[str]:
        """The inputs of activations that imported scales may name. A cache that `prepare` wrote names few of them."""
        cache, names = self._options.calibration_cache, {name_of(each.source) for each in self._spellings}
        if self._loaded.imported_scales or not names:
            return names
        return set() if cache is None else {self._loaded.aliases.get(name, name) for name in read_cache(cache)}

    def _assign(self, refused: set[ir.Node]) -> list[Partition]:
        """The partitions around the refused nodes.

        An activation stays whole: its inner tensors need not suit FP16. Those that go to the host join `refused`.
        """
        while True:
            partitions = assign(self._graph, refused, self._target.policy)
            place = {node: index for index, (nodes, _) in enumerate(partitions) for node in nodes}
            torn = (each.nodes for each in self._spellings if len({place[node] for node in each.nodes}) > 1)
            if not (more := set(itertools.chain(*torn)) - refused):
                return partitions
            refused |= more

    def as_one_loadable(self) -> Partitioning:
        """The whole model as one part, whatever the rules say, for TensorRT to judge. Its outputs must be static."""
        subgraph = self._try(tuple(self._graph), rewrite=all(map(_has_fixed_form, self._graph)))
        subgraph.boundary.force()
        # TensorRT is no judge of ranges: it would take such layers, and compute them wrongly.
        wrong = [finding for finding in subgraph.blockers if finding.rule in _ABOUT_RANGES]
        return Partitioning([subgraph], self._in_fp32().findings + wrong)

    def _in_fp32(self) -> HostLayers:
        """The layers that DLA could run, but must not: for the range of their numbers, or because the user says so."""
        nodes, findings = beyond_fp16(self._graph, self._options, self._spellings)
        pinned = self._pinned_to_host()
        findings += [limits.FP32_LAYER.finding(node, "pinned to fp32") for node in pinned]
        return HostLayers(nodes.union(pinned), list(map(self._in_users_words, findings)))

    def _pinned_to_host(self) -> list[ir.Node]:
        policy = self._target.policy
        for pattern, precision in policy.patterns:
            if precision == "fp32" and not any(matches(node, pattern) for node in self._graph):
                raise InputError(
                    f"{option('layer_precision', pattern)} matches no layer. It takes the model's node names, with * "
                    f"and ? as wildcards. The layers are {names_text(map(name_of, self._graph), 3)}.",
                    option="layer_precision",
                )
        return list(filter(policy.is_fp32, self._graph)) if policy.patterns else []

    def _why_not(self, node: ir.Node) -> list[Finding]:
        refusals = [finding for finding in judge(node, self._target) if finding.verdict == "no"]
        refusals = refusals or [limits.STATIC_SHAPE.finding(node, "one of its tensors is empty or has no fixed shape")]
        return [self._in_users_words(finding) for finding in refusals]

    def _finish(self, parts: Sequence[CandidateSubgraph | Nodes], blockers: list[Finding]) -> Partitioning:
        finished: list[CandidateSubgraph | Nodes] = []
        for part in parts:
            finished += self._by_batch(part, blockers) if isinstance(part, CandidateSubgraph) else [part]
        order = {origins(node)[0]: index for index, node in enumerate(self._graph)}
        return Partitioning(finished, sorted(dict.fromkeys(blockers), key=lambda finding: order.get(finding.node, 0)))

    def _by_batch(self, subgraph: CandidateSubgraph, blockers: list[Finding]) -> list[CandidateSubgraph]:
        """The subgraph, or its components if they differ in batch size. That counts as a blocker."""
        mixed = [finding for finding in subgraph.overall if finding.rule == limits.ONE_BATCH.code]
        apart = [self._try(tuple(component)) for component in components_of(subgraph.nodes)] if mixed else []
        if len(apart) < 2 or not all(component.fits for component in apart):
            return [subgraph]
        blockers += mixed
        return apart

    def _try(self, nodes: Nodes, *, rewrite: bool = True) -> CandidateSubgraph:
        model = cut(self._loaded.model, nodes)
        boundary, rewritten = Boundary(model), None
        if rewrite and not self._as_is:
            options = self._options
            rewritten = rewrite_for_dla(
                model,
                self._target,
                average_by_conv=options.average_by_conv,
                exact=options.exact,
                kept=self._scaled_inputs,
            )
            boundary.absorb()
        target, findings = self._guard_ranges(nodes, model.graph)
        knock_on: list[Finding] = []
        for node in model.graph:
            # A reshape that the rewrites put between a layer and a refused one is no fault of that layer's.
            is_added = node.op_type in PACKING and self._loaded.operators.get(origins(node)[0]) not in PACKING
            (knock_on if is_added else findings).extend(judge(node, target))
        blockers = [f for f in findings if f.verdict == "no"] or [f for f in knock_on if f.verdict == "no"]
        doubts = [finding for finding in findings + knock_on if finding.verdict == "uncertain"]
        if rewritten and not blockers and self._options.speedups:
            is_quantized = bool(self._loaded.imported_scales)
            rewritten = rewritten.then(rewrite_for_speed(model, target, self._options, is_quantized=is_quantized))
            doubts = doubts and [finding for node in model.graph for finding in judge(node, target)]
        overall = [] if blockers else judge_whole(model.graph, target, self._options)
        worded = ([self._in_users_words(f, rewritten) for f in group] for group in (blockers, doubts, overall))
        return CandidateSubgraph(nodes, boundary, rewritten, target, *worded)

    def _guard_ranges(self, nodes: Nodes, graph: ir.Graph) -> tuple[Target, list[Finding]]:
        """The target with the layers that must stay in FP16, and the findings for those that cannot.

        In INT8, a last Concat of unlike ranges stays in FP16, unless the user wants INT8 outputs. So does a norm.
        """
        is_int8, asked = self._target.precision == "int8", self._options.io_format("output")
        concats, refusals = unlike_concats(nodes) if is_int8 else {}, []
        pinned = norms_and_sources(nodes)
        if asked and asked.precision == "int8":
            found = {node: f"one input may be {ratio:.0f} times as large as another" for node, ratio in concats.items()}
            refusals = [limits.INT8_RANGES.finding(node, text) for node, text in found.items()]
        elif concats:
            pinned |= decoding_around(list(concats), nodes)
        names = {origins(node)[0] for node in pinned} if is_int8 else set()
        layers = frozenset(name_of(node) for node in graph if origins(node)[0] in names)
        return Target(self._target.jetpack, dataclasses.replace(self._target.policy, fp16_layers=layers)), refusals

    def _in_users_words(self, finding: Finding, rewritten: Rewritten | None = None) -> Finding:
        reason = rewritten.declined.get(finding.node) if rewritten else None
        action = f"We do not rewrite it: {reason.rstrip('.')}." if reason else ""
        return dataclasses.replace(finding, op=self._loaded.operators.get(finding.node, finding.op), action=action)


def _has_fixed_form(node: ir.Node) -> bool:
    """Whether the rewrites can reason about it."""
    values = (*filter(None, node.inputs), *(value for value in node.outputs if value.name))
    shapes = [static_shape(value) if isinstance(value.type, ir.TensorType) else None for value in values]
    return not node.domain and not bodies(node) and all(shape is not None and 0 not in shape for shape in shapes)


def dla_mac_fraction(partitioning: Partitioning, graph: ir.Graph) -> float:
    """The DLA's share of the original's multiply-accumulates. For a model that has none, of its layers."""
    on_dla = [node for subgraph in partitioning.subgraphs for node in subgraph.nodes]
    return total_macs(on_dla) / total if (total := total_macs(graph)) else len(on_dla) / max(len(graph), 1)
