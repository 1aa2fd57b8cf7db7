"""Applies rewrites to a graph, and keeps the record of what they did."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import onnx_ir as ir

from dla_toolkit.compiler.ir.editor import Editor, Operand
from dla_toolkit.compiler.ir.ops import SHUFFLES
from dla_toolkit.compiler.ir.query import (
    attributes,
    macs,
    made_by,
    name_of,
    origins,
    set_origins,
    static_shape,
    total_macs,
)
from dla_toolkit.compiler.rewrites.builders import Builder
from dla_toolkit.compiler.rules import Target, verdict
from dla_toolkit.loadable.layout import Precision

Replacement = ir.Value | Sequence[ir.Value] | None
"""What stands for the node's outputs, or None where the rewrite does not apply."""
Apply = Callable[["Rewriter", ir.Node], Replacement]

_NEWER_OPERATORS_UNDERSTOOD = ("Gelu",)


class Decline(Exception):
    """The node is of the rewrite's kind, but has no exact replacement. The message tells the user why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Decline(reason)


class Rewrite(NamedTuple):
    """A function that replaces one node, with the operators that it is for."""

    remedy: str
    """Completes "We will ..."."""
    op_types: tuple[str, ...]
    apply: Apply


def rewrite(remedy: str, *op_types: str) -> Callable[[Apply], Rewrite]:
    """Declares a rewrite. It sees only nodes of these types whose shapes are static, and only adds nodes."""
    return lambda apply: Rewrite(remedy, op_types, apply)


class Approximation(NamedTuple):
    """The record of a function that was replaced by one that is off by at most `bound`."""

    function: str
    bound: float
    precision: Precision
    """The one whose rounding it had to stay under."""
    nodes: tuple[str, ...]
    source: str
    result: str
    build: Callable[[Editor, ir.Value], ir.Value]
    """Adds the same approximation to any graph."""


@dataclass(frozen=True)
class Rewritten:
    """The record of what the rewrites did. Nodes and tensors go by the user's names."""

    applied: dict[str, tuple[str, ...]]
    declined: dict[str, str]
    aliases: dict[str, str]
    reordered: dict[str, str]
    added_macs: int
    approximations: list[Approximation]
    sources: dict[str, tuple[str, ...]] = field(default_factory=dict, kw_only=True)
    sped_up: frozenset[str] = field(default=frozenset(), kw_only=True)
    """The nodes that the layers made by speed rewrites stand for."""

    def then(self, later: "Rewritten") -> "Rewritten":
        """The record of both, where `later` began with the result of this."""
        applied = {name: self.applied.get(name, ()) + remedies for name, remedies in later.applied.items()}
        aliases, reordered = (
            {gone: later.aliases.get(kept, kept) for gone, kept in each.items()}
            for each in (self.aliases, self.reordered)
        )
        return replace(
            self,
            applied={**self.applied, **applied},
            aliases={**aliases, **later.aliases},
            reordered=reordered,
            added_macs=self.added_macs + later.added_macs,
            sources=later.sources,
            sped_up=later.sped_up,
        )


class Rewriter(Builder):
    """The editor that rewrites work with. It offers them nodes, swaps in their results, and keeps the record."""

    def __init__(self, model: ir.Model, target: Target | None = None) -> None:
        super().__init__(model)
        self.target = target or Target()
        self.approximations: list[Approximation] = []
        self._applied: dict[str, dict[str, None]] = {}
        self._declined: dict[str, str] = {}
        self._copies: list[tuple[ir.Node, ir.Node]] = []
        self._first_macs = total_macs(self.graph)
        self._is_plain = functools.cache(is_plain)
        self._before_work = _nodes_before_work(self.graph)

    def fits(self, node: ir.Node) -> bool:
        return verdict(node, self.target) == "yes"

    def precedes_work(self, node: ir.Node) -> bool:
        """Whether a convolution or matrix product depends on it. If not, the host beats a costly rewrite."""
        return origins(node)[0] in self._before_work

    def copy_of(self, node: ir.Node, *inputs: Operand, **changed: Any) -> ir.Value:
        return self.copy_node(node, *inputs, **changed).outputs[0]

    def copy_node(self, node: ir.Node, *inputs: Operand, **changed: Any) -> ir.Node:
        """The node again, with these as its first inputs. An attribute changed to None is dropped."""
        stated = {name: value for name, value in {**attributes(node), **changed}.items() if value is not None}
        operands = [*inputs, *node.inputs[len(inputs) :]]
        copy = self.add_node(node.op_type, operands, stated, len(node.outputs), node.version)
        set_origins(copy, origins(node) + origins(copy))
        self._copies.append((node, copy))
        return copy

    def sweep(self, rewrites: Sequence[Rewrite]) -> None:
        """Offer each node, in running order, to the rewrites, and then whatever the first that applies has added."""
        by_type: dict[str, list[Rewrite]] = {}
        for entry in rewrites:
            for op_type in entry.op_types:
                by_type.setdefault(op_type, []).append(entry)
        waiting = list(reversed(self.graph))
        while waiting:
            node = waiting.pop()
            offers = by_type.get(node.op_type, ())
            if offers and node.graph is not None and self._is_plain(node) and any(self.offer(o, node) for o in offers):
                waiting.extend(reversed(self.added))

    def result(self) -> Rewritten:
        applied = {name: tuple(remedies) for name, remedies in self._applied.items()}
        added_macs = total_macs(self.graph) - self._first_macs
        return Rewritten(applied, self._declined, self.aliases, self.reordered, added_macs, self.approximations)

    def offer(self, entry: Rewrite, node: ir.Node) -> bool:
        """Whether the rewrite replaced the node."""
        self.place, self.added, self._copies = node, [], []
        try:
            replacement = entry.apply(self, node)
        except Decline as reason:
            self._declined.setdefault(origins(node)[0], str(reason))
            replacement = None
        if replacement is not None:
            values = [replacement] if isinstance(replacement, ir.Value) else replacement
            for old, new in zip(node.outputs, values, strict=False):
                self.replace(old, new)
            self._record(entry, self.prune(node))
        for added in reversed(self.added):
            self.prune(added)
        return replacement is not None

    def _record(self, entry: Rewrite, removed: list[ir.Node]) -> None:
        # The reshapes that we put round a layer come and go, and are no news about that layer.
        users = [node for node in removed if node.op_type not in SHUFFLES or name_of(node) in origins(node)]
        names = [name for node in users for name in origins(node)]
        self.note(names, entry.remedy)
        if self.added:
            set_origins(self.added[-1], (*origins(self.added[-1]), *names))
        self.hand_over_names()

    def note(self, names: Sequence[str], remedy: str) -> None:
        """Record what was done to these nodes of the user's."""
        for name in names:
            self._applied.setdefault(name, {})[remedy] = None

    def hand_over_names(self) -> None:
        """Give each copy the name of its original, if that is gone."""
        for original, copy in self._copies:
            if original.graph is None:
                self.swap_names(original, copy)


def is_plain(node: ir.Node) -> bool:
    """Whether it is a standard operator on real numbers, with static shapes and nothing empty in its result."""
    if node.domain or (node.version and node.op_type not in _NEWER_OPERATORS_UNDERSTOOD):
        return False
    data = node.inputs[0] if node.inputs else None
    if data is None or data.dtype != ir.DataType.FLOAT:
        return False
    results = node.outputs if node.op_type == "Split" else node.outputs[:1]
    if any(value.uses() or value.is_graph_output() for value in node.outputs[len(results) :]):
        return False
    shapes = [static_shape(value) for value in (*results, *node.inputs) if value is not None]
    return None not in shapes and 0 not in (shapes[0] or ())


def plain_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The value's producer, if it is one of these operators and `is_plain`."""
    node = made_by(value, *op_types)
    return node if node is not None and is_plain(node) else None


def _nodes_before_work(graph: ir.Graph) -> set[str]:
    found: set[ir.Node] = set()
    for node in reversed(graph):
        if node in found or macs(node):
            found.update(node.predecessors())
    return {origins(node)[0] for node in found}
