"""Orders a graph's nodes into as few DLA and host partitions as keep the heavy work on DLA, and cuts those out.

Each node gets a level, even on DLA and odd on the host, and no lower than the levels of the nodes that it reads.
"""

import collections
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from dla_toolkit.compiler import cost
from dla_toolkit.compiler.ir.editor import USERS_NAMES
from dla_toolkit.compiler.ir.ops import PACKING, PRODUCTS, SHRINKING, SLICE_OR_CONCAT
from dla_toolkit.compiler.ir.query import activations, connected_components, dims, is_constant, reads, total_macs
from dla_toolkit.compiler.precision_policy import PrecisionPolicy
from dla_toolkit.compiler.rules import limits

_STARTS_DECODING = (*PACKING, *SLICE_OR_CONCAT)
_LEAST_SHARE = 0.01
"""Of the multiply-accumulates, for a further loadable of a model that is too small to be judged by time."""

_Levels = dict[ir.Node, int]
Nodes = tuple[ir.Node, ...]


class Partition(NamedTuple):
    """Nodes that run together, as one loadable or one host part."""

    nodes: tuple[ir.Node, ...]
    on_dla: bool


def assign(graph: ir.Graph, refused: Collection[ir.Node], policy: PrecisionPolicy | None) -> list[Partition]:
    """The partitions in running order.

    The host gets the refused nodes and, given a `policy` to time them under, those not worth sending to the DLA.
    """
    sources = {node: [source for value in reads(node) if (source := value.producer())] for node in graph}
    readers: dict[ir.Node, list[ir.Node]] = {node: [] for node in graph}
    for node in graph:
        for source in sources[node]:
            readers[source].append(node)
    host, crossings = set(refused), policy and _Crossings(graph, policy)
    while True:
        levels = _earliest_levels(sources, host)
        _postpone(levels, readers)
        moved = _loose_ends(levels, sources, readers) or (crossings and crossings.not_worth_it(levels))
        if not moved:
            return [Partition(tuple(nodes), level % 2 == 0) for level, nodes in sorted(_by_level(levels).items())]
        host |= moved


def with_last(partitions: list[Partition], nodes: Sequence[ir.Node]) -> list[Partition]:
    """The partitions with these host nodes in the last part, unless an earlier part reads from them."""
    if not nodes or partitions[-1].on_dla:
        return partitions
    last = set(partitions[-1].nodes)
    for node in reversed(nodes):
        if all(last.issuperset(value.consumers()) for value in node.outputs):
            last.add(node)
    earlier = (Partition(tuple(node for node in each.nodes if node not in last), each.on_dla) for each in partitions)
    in_order = tuple(node for each in partitions for node in each.nodes if node in last)
    return [*(each for each in earlier if each.nodes), Partition(in_order, on_dla=False)]


def _by_level(levels: _Levels) -> dict[int, list[ir.Node]]:
    groups = collections.defaultdict(list)
    for node, level in levels.items():
        groups[level].append(node)
    return groups


def _dla_partitions(levels: _Levels) -> list[list[ir.Node]]:
    return [nodes for level, nodes in sorted(_by_level(levels).items()) if level % 2 == 0]


def components_of(partition: Sequence[ir.Node]) -> list[list[ir.Node]]:
    """The connected components of a partition: they take nothing from each other."""
    members = set(partition)
    return connected_components(
        partition, lambda node: (value for value in activations(node) if value.producer() in members)
    )


def _earliest_levels(sources: dict[ir.Node, list[ir.Node]], host: set[ir.Node]) -> _Levels:
    levels: _Levels = {}
    for node, before in sources.items():
        level = max((levels[source] for source in before), default=0)
        levels[node] = level + (level + (node in host)) % 2
    return levels


def _postpone(levels: _Levels, readers: dict[ir.Node, list[ir.Node]]) -> None:
    """Move each component that the host does not need yet to the latest loadable, so that an earlier one may go."""
    partitions = _dla_partitions(levels)
    for partition in reversed(partitions[:-1]):
        for component in components_of(partition):
            members = set(component)
            needed = (levels[reader] for node in component for reader in readers[node] if reader not in members)
            latest = min([levels[partitions[-1][0]], *needed])
            levels.update(dict.fromkeys(component, latest - latest % 2))


def tail(partition: Sequence[ir.Node]) -> list[ir.Node]:
    """The nodes of a partition that come after all its convolutions and pools."""
    feeding: set[ir.Node] = set()
    for node in reversed(partition):
        if node.op_type in (*PRODUCTS, *SHRINKING) or node in feeding:
            feeding.update((node, *node.predecessors()))
    return [node for node in partition if node not in feeding]


def _loose_ends(
    levels: _Levels, sources: dict[ir.Node, list[ir.Node]], readers: dict[ir.Node, list[ir.Node]]
) -> set[ir.Node]:
    """The nodes that the host next to them does better: reshaping, and the start of a decoding that it finishes.

    So a detector is cut at its last convolutions, where every tensor still has one range and suits INT8.
    """
    moved: set[ir.Node] = set()

    def on_host(node: ir.Node) -> bool:
        return node in moved or levels[node] % 2 == 1

    for partition in _dla_partitions(levels):
        moved.update(node for node in partition if node.op_type in PACKING and any(map(on_host, sources[node])))
        decoding: dict[ir.Node, None] = {}
        for node in tail(partition):
            if _starts_decoding(node) or any(source in decoding for source in sources[node]):
                decoding[node] = None
        for node in reversed(decoding):
            stays = any(levels[reader] == levels[node] and reader not in moved for reader in readers[node])
            if not stays and any(map(on_host, readers[node])):
                moved.add(node)
    return moved


def _starts_decoding(node: ir.Node) -> bool:
    grids = (value for value in node.inputs if is_constant(value) and math.prod(dims(value)[-2:]) > 1)
    return node.op_type in _STARTS_DECODING or (node.op_type in ("Add", "Sub", "Mul", "Div") and any(grids))


def boundary_of(nodes: Sequence[ir.Node]) -> tuple[list[ir.Value], list[ir.Value]]:
    """The tensors that these nodes take from outside, and those of theirs that the outside takes."""
    members = set(nodes)
    read = dict.fromkeys(value for node in nodes for value in reads(node))
    inputs = [value for value in read if not is_constant(value) and value.producer() not in members]
    made = (value for node in nodes for value in node.outputs)
    return inputs, [value for value in made if value.is_graph_output() or not members.issuperset(value.consumers())]


class _Crossings:
    """Weighs the DLA's partitions against the host, by the cost model."""

    def __init__(self, graph: ir.Graph, policy: PrecisionPolicy) -> None:
        self._policy, self._model_macs = policy, total_macs(graph)
        self._gain = functools.cache(self._gain_of)

    def not_worth_it(self, levels: _Levels) -> set[ir.Node]:
        """The nodes that had better move to the host.

        The heaviest component stays in any case: a model with no loadable is not ours to run.
        """
        partitions = [tuple(nodes) for nodes in _dla_partitions(levels)]
        components = [tuple(component) for partition in partitions for component in components_of(partition)]
        if not components:
            return set()
        heaviest = max(components, key=lambda component: (total_macs(component), len(component)))

        def nodes_of(groups: Iterable[Nodes]) -> set[ir.Node]:
            return {node for group in groups if heaviest[0] not in group for node in group}

        if self._gain(heaviest) > cost.CROSSING_MS:
            moved = (
                self._slow_edges(levels)
                or nodes_of(component for component in components if self._gain(component) < 0)
                or nodes_of(partition for partition in partitions if self._gain(partition) < cost.CROSSING_MS)
            )
        else:  # By time the host would get all of so small a model, which is not what its user asks for.
            moved = nodes_of(filter(self._is_light, components)) or nodes_of(
                each for each in partitions if total_macs(each) < _LEAST_SHARE * self._model_macs
            )
        if moved or len(partitions) in limits.LOADABLES:
            return moved
        ranked = sorted(partitions, key=lambda each: (heaviest[0] in each, cost.host(each)), reverse=True)
        return nodes_of(ranked[limits.LOADABLES.high :])

    def _is_light(self, nodes: Nodes) -> bool:
        return cost.host(node for node in nodes if node.op_type in PRODUCTS) < self._packing(nodes)

    def _packing(self, nodes: Nodes) -> float:
        return cost.packing(itertools.chain(*boundary_of(nodes)), self._policy.default)

    def _gain_of(self, nodes: Nodes) -> float:
        return cost.offload_gain(nodes, self._packing(nodes), self._policy)

    def _slow_edges(self, levels: _Levels) -> set[ir.Node]:
        """Layers next to the host that it does sooner under any parameters, such as a Softmax."""
        found = set()
        for node, level in levels.items():
            if level % 2 or node.op_type in PRODUCTS:
                continue
            read, written = activations(node), node.outputs
            for neighbours, outer, inner in ((node.predecessors(), read, written), (node.successors(), written, read)):
                if neighbours and all(levels[each] % 2 for each in neighbours):
                    # What another layer of the loadable reads has to cross in either case.
                    freed = [v for v in outer if all(r is node or levels[r] != level for r in v.consumers())]
                    more = cost.packing(freed, self._policy.default) - cost.packing(inner, self._policy.default)
                    if cost.offload_gain([node], more, self._policy) < 0:
                        found.add(node)
        return found


def cut(model: ir.Model, nodes: Sequence[ir.Node]) -> ir.Model:
    """These nodes as a model.

    A copy that shares only the weights' arrays. The model's own inputs and outputs come first, in its order.
    """
    graph = model.graph
    rank = {value: index for index, value in enumerate((*graph.inputs, *graph.outputs))}
    inputs, outputs = (sorted(side, key=lambda value: rank.get(value, len(rank))) for side in boundary_of(nodes))
    weights = dict.fromkeys(value for node in nodes for value in reads(node) if is_constant(value))
    domains = {"", *(node.domain for outer in nodes for node in ir.traversal.RecursiveGraphIterator([outer]))}  # type: ignore[arg-type]
    opsets = {domain: version for domain, version in model.opset_imports.items() if domain in domains}
    view = ir.GraphView(inputs, outputs, nodes=nodes, initializers=list(weights), opset_imports=opsets, name="part")
    part = view.clone()
    part.meta[USERS_NAMES] = graph.meta.get(USERS_NAMES, ())
    return ir.Model(part, ir_version=model.ir_version, producer_name="dla_toolkit")
