"""Prices each proposed rewrite in the graph where it would stand, and makes those that win."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from dla_toolkit.compiler import cost
from dla_toolkit.compiler.ir.editor import Operand
from dla_toolkit.compiler.ir.ops import SHUFFLES
from dla_toolkit.compiler.ir.query import activations, dims, made_by, name_of, origins, set_origins
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import plain_binding
from dla_toolkit.compiler.rewrites.driver import Rewriter, is_plain
from dla_toolkit.compiler.rules import Target
from dla_toolkit.compiler.rules.layers import why_not_hwc4
from dla_toolkit.compiler.timing.layers import layers_of
from dla_toolkit.loadable.layout import Precision
from dla_toolkit.loadable.manifest import Binding
from dla_toolkit.types import Array

Swaps = Mapping[ir.Value, ir.Value]
"""For some of the graph's tensors, new ones that hold the same numbers."""
Propose = Callable[["Tuner", ir.Node], Swaps | None]
_Rewire = Callable[[ir.Node, int, ir.Value | None], None]

_MOST_USES_THAT_MATTER = 4
"""A tensor with more readers is still shared after any one rewrite, so the Concats among them copy it either way."""


class Speedup(NamedTuple):
    """A function that proposes other layers for those around a node, with the operators that it is for."""

    remedy: str
    """Completes "We will ..."."""
    op_types: tuple[str, ...]
    propose: Propose
    least_share: float
    """What it must save of the time of the layers concerned."""
    least_ms: float


def speedup(remedy: str, *op_types: str, least_share: float = 0, least_ms: float = 0) -> Callable[[Propose], Speedup]:
    """Declares a speed rewrite. It sees only nodes of these types, and only adds nodes."""
    return lambda propose: Speedup(remedy, op_types, propose, least_share, least_ms)


class Tuner(Rewriter):
    """The rewriter of a part that fits already. Its changes fit too, and win across the plausible parameters."""

    def __init__(self, model: ir.Model, target: Target, options: ModelOptions) -> None:
        super().__init__(model, target)
        self.seen: set[object] = set()
        """For a rewrite to note what it need not look at again in this pass."""
        self._options = options
        self._sources: dict[ir.Value, set[str]] = {}

    @property
    def sources(self) -> dict[str, tuple[str, ...]]:
        """For each new tensor, the tensors from before whose numbers it holds, or some of them."""
        living = ((value, names) for value, names in self._sources.items() if names and value.graph is self.graph)
        return {name_of(value): tuple(sorted(names)) for value, names in living}

    def precision(self, node: ir.Node) -> Precision:
        return self.target.policy.of(node)

    def like(self, node: ir.Node, *inputs: Operand, **changed: Any) -> ir.Value:
        """`copy_of`, just before the node. Its result is to hold the node's numbers, or some of them."""
        self.place = node
        return self.holds(self.copy_of(node, *inputs, **changed), node.outputs[0])

    def holds(self, new: ir.Value, *olds: ir.Value) -> ir.Value:
        """Note that the new tensor's numbers come from these, so that their imported scales can serve for it."""
        names = self._sources.setdefault(new, set())
        for old in olds:
            names.update(self._sources.get(old, ()), {name_of(old)} & self._first_names)
        return new

    def tune(self, speedups: Sequence[Speedup]) -> None:
        """Offer each node, in running order, to the rewrites. Of those that win there, make the best."""
        self.seen.clear()
        op_types = {op_type for entry in speedups for op_type in entry.op_types}
        for node in [node for node in self.graph if node.op_type in op_types]:
            if node.graph is not None and is_plain(node):
                self._make_best([entry for entry in speedups if node.op_type in entry.op_types], node)

    def _make_best(self, offers: list[Speedup], node: ir.Node) -> None:
        best, most = None, 0.0
        for entry in offers:
            swaps = self._proposal(entry, node)
            if swaps and (gain := self._gain(entry, swaps)) > most:
                if entry is offers[-1]:
                    self._make(entry, swaps)
                    return
                best, most = entry, gain
            for added in reversed(self.added):
                self.prune(added)
        if best and (swaps := self._proposal(best, node)):
            self._make(best, swaps)

    def _proposal(self, entry: Speedup, node: ir.Node) -> Swaps | None:
        self.place, self.added, self._copies = node, [], []
        swaps = entry.propose(self, node)
        return swaps if swaps and all(dims(old) == dims(new) for old, new in swaps.items()) else None

    def _gain(self, entry: Speedup, swaps: Swaps) -> float:
        """The milliseconds that the swaps save: 0 unless the new layers are allowed, and win."""
        with _rewiring() as rewire:
            for old, new in swaps.items():
                for reader, index in tuple(old.uses()):
                    rewire(reader, index, new)
            gone = _detach_unused(swaps, rewire)
            read = [value for values in (*gone.values(), *map(activations, self.added)) for value in values]
            before, after = _neighbours(read, swaps.values(), {*gone, *self.added})
            new_ms = self._ms([*before, *self.added, *after])
            # The rules refuse some layers for what they are next to.
            beside = (node for added in self.added for node in (*added.predecessors(), *added.successors()))
            judged = {*self.added, *(node for node in beside if node.op_type in (*SHUFFLES, "Softmax"))}
            is_allowed = self._keeps_precisions(gone) and all(map(self.fits, judged))
            pixels = self._pixel_inputs(read)
        with _rewiring() as rewire:
            for node in self.added:
                _detach(node, rewire)
            is_allowed = is_allowed and self._pixel_inputs(read).keys() <= pixels.keys()
            old_ms = self._ms([*before, *gone, *after])
        return self.worth(entry, old_ms, new_ms) if is_allowed else 0.0

    def worth(self, entry: Speedup, old_ms: Array, new_ms: Array) -> float:
        """What a rewrite saves as fitted, if it wins."""
        gain = float(old_ms[0] - new_ms[0])
        return gain if cost.wins(new_ms, old_ms) and gain >= max(entry.least_share * old_ms[0], entry.least_ms) else 0.0

    def _ms(self, nodes: list[ir.Node]) -> Array:
        pixels = self._pixel_inputs(value for node in nodes for value in activations(node))
        return cost.plausible_ms(layers_of(nodes, self.target.policy, bindings=pixels, sparse=self._options.sparse))

    def _pixel_inputs(self, values: Iterable[ir.Value]) -> dict[ir.Value, Binding]:
        """The bindings of those values that can be dla_hwc4 inputs."""
        return {
            x: plain_binding(name_of(x), dims(x), precision=self.precision(x.consumers()[0]), format="dla_hwc4")
            for x in values
            if x.is_graph_input() and not why_not_hwc4(dims(x)[1], x.consumers())
        }

    def _keeps_precisions(self, gone: Mapping[ir.Node, list[ir.Value]]) -> bool:
        """Whether the old and new layers have one precision, which nothing but the user's patterns has set."""
        precisions = set(map(self.precision, (*gone, *self.added)))
        asked = (self._options.io_format("input"), self._options.io_format("output"))
        for form, ends in zip(asked, (self.graph.inputs, self.graph.outputs), strict=True):
            if form and any(value in ends for node in gone for value in (*gone[node], *node.outputs)):
                precisions.add(form.precision)
        return len(precisions) == 1 and not any(name_of(node) in self.target.policy.fp16_layers for node in gone)

    def _make(self, entry: Speedup, swaps: Swaps) -> None:
        makers = [node for old in swaps if (node := old.producer())]
        for old, new in swaps.items():
            self.replace(old, self.holds(new, old))
        names = [name for maker in makers for node in self.prune(maker) for name in origins(node)]
        self.note(names, entry.remedy)
        # A pattern that named a layer which is gone must still name one.
        named = {name for node in self.added for name in origins(node)}
        set_origins(self.added[-1], (*origins(self.added[-1]), *(name for name in names if name not in named)))
        self.hand_over_names()


@contextlib.contextmanager
def _rewiring() -> Iterator[_Rewire]:
    """Changes of nodes' inputs, which are undone at the end."""
    undo = []

    def rewire(node: ir.Node, index: int, value: ir.Value | None) -> None:
        undo.append((node, index, node.inputs[index]))
        node.replace_input_with(index, value)

    try:
        yield rewire
    finally:
        for node, index, value in reversed(undo):
            node.replace_input_with(index, value)


def _detach(node: ir.Node, rewire: _Rewire) -> list[ir.Value]:
    """Disconnect the node from the tensors that it reads, and return those."""
    read = activations(node)
    for index, value in enumerate(node.inputs):
        if value in read:
            rewire(node, index, None)
    return read


def _detach_unused(swaps: Swaps, rewire: _Rewire) -> dict[ir.Node, list[ir.Value]]:
    """The nodes that the swaps leave unused, in running order, each with what it read."""
    gone: dict[ir.Node, list[ir.Value]] = {}
    waiting = list(swaps)
    while waiting:
        node = waiting.pop().producer()
        if node is None or node in gone:
            continue
        if not any(value.uses() or (value.is_graph_output() and value not in swaps) for value in node.outputs):
            gone[node] = _detach(node, rewire)
            waiting += gone[node]
    return dict(reversed(gone.items()))


def _neighbours(
    read: list[ir.Value], made: Iterable[ir.Value], changed: set[ir.Node]
) -> tuple[list[ir.Node], list[ir.Node]]:
    """The nodes before and after the changed ones whose fusion or copying may change with them."""
    before = dict.fromkeys(node for value in read if (node := made_by(value, "Conv")) and node not in changed)
    sharing = (node for value in read if len(value.uses()) <= _MOST_USES_THAT_MATTER for node in value.consumers())
    after = [*(node for value in made for node in value.consumers()), *(n for n in sharing if n.op_type == "Concat")]
    return list(before), [node for node in dict.fromkeys(after) if node not in changed and node not in before]
