"""Changes an onnx-ir graph while keeping its order, shapes and names sound."""

import collections
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.axes import keeps_flat_order
from dla_toolkit.compiler.ir.ops import SHUFFLES
from dla_toolkit.compiler.ir.query import OPSET, name_of, operand, origins, set_origins, static_shape
from dla_toolkit.compiler.ir.shape_inference import infer_outputs
from dla_toolkit.types import Array

Operand = ir.Value | Array | Sequence[int] | float | None
"""What is not a value becomes an initializer: floats as float32, Python's whole numbers as int64."""


USERS_NAMES = "dla_toolkit.users_names"
"""In a graph's `meta`: the tensors of the whole model. A part must not give their names to tensors of its own."""
_CLIP_TAKES_INPUTS = 11


class Editor:
    """The one way to change a graph. It adds nodes with fresh names and inferred shapes, swaps values, and prunes.

    A value bears a name that the graph had at the start only while it holds that tensor's numbers in the same flat
    order. Where such a name goes away, `aliases` or `reordered` tells which value stands for it.
    """

    def __init__(self, model: ir.Model) -> None:
        self.graph = model.graph
        self.place: ir.Node | None = None
        """New nodes go before this one and are named after it. If None, they go last."""
        self.added: list[ir.Node] = []
        """The nodes added so far, in order."""
        self._opset = model.opset_imports.get("", OPSET)
        values = [*self.graph.inputs, *(value for node in self.graph for value in node.outputs)]
        self._first_names = {name_of(value) for value in values}
        self._taken = self._first_names | set(self.graph.initializers) | {name_of(node) for node in self.graph}
        self._reserved: Container[str] = self.graph.meta.get(USERS_NAMES, ())
        self._counts: collections.Counter[str] = collections.Counter()
        self._aliases: dict[ir.Value, dict[str, bool]] = {}

    @property
    def aliases(self) -> dict[str, str]:
        """For a name that went away, the value that holds the same numbers in the same order."""
        return self._living_aliases(same_order=True)

    @property
    def reordered(self) -> dict[str, str]:
        """For a name that went away, the value that holds the same numbers in another order."""
        return self._living_aliases(same_order=False)

    def fresh_name(self, hint: str) -> str:
        name = hint
        while name in self._taken or name in self._reserved:
            self._counts[hint] += 1
            name = f"{hint}_{self._counts[hint]}"
        self._taken.add(name)
        return name

    def constant(self, numbers: Array | Sequence[int] | float, hint: str = "constant") -> ir.Value:
        array = np.asarray(numbers)
        if array.dtype == np.float64:
            array = array.astype(np.float32 if array.size or isinstance(numbers, np.ndarray) else np.int64)
        return self.initializer(ir.Tensor(array), hint)

    def initializer(self, tensor: ir.TensorProtocol, hint: str) -> ir.Value:
        """Add a tensor as an initializer. Unlike `constant`, this keeps its type."""
        tensor.name = self.fresh_name(hint)
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def add(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Add a node with one output, and return that."""
        return self.add_node(op_type, inputs, attributes).outputs[0]

    def add_clip(self, x: ir.Value, low: float | None, high: float | None) -> ir.Value:
        """Add a Clip in the form of the graph's opset, which in the user's own model may be an old one."""
        if self.graph.opset_imports.get("", OPSET) >= _CLIP_TAKES_INPUTS:
            return self.add("Clip", x, low, high)
        return self.add("Clip", x, **{name: end for name, end in (("min", low), ("max", high)) if end is not None})

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[Operand],
        attributes: Mapping[str, Any],
        outputs: int = 1,
        version: int | None = None,
    ) -> ir.Node:
        """Add a node. `version` is for an operator that is newer than the model's opset."""
        name = self.fresh_name(f"{origins(self.place)[0]}/{op_type}" if self.place else op_type)
        values = [self._value(item, f"{name}_input{index}") for index, item in enumerate(inputs)]
        while values and values[-1] is None:
            values.pop()
        results = [ir.Value(name=self.fresh_name(f"{name}_output")) for _ in range(outputs)]
        node = ir.node(op_type, values, _as_attributes(attributes), outputs=results, name=name, version=version)
        infer_outputs(node, node.version or self._opset)
        if self.place:
            set_origins(node, origins(self.place))
            self.graph.insert_before(self.place, node)
        else:
            self.graph.append(node)
        self.added.append(node)
        return node

    def insert_after(
        self, value: ir.Value, build: Callable[[ir.Value], ir.Value], *, take_name: bool = False
    ) -> ir.Value:
        """Put the nodes that `build` adds between a value and its readers, and return their result.

        They are named after the value's producer, or an input's first reader. The result swaps names with the value if
        that is an output, or with `take_name`.
        """
        uses, start = list(value.uses()), len(self.added)
        self.place = value.producer() or (uses[0].node if uses else None)
        result = build(value)
        self.move_after(value, self.added[start:])
        for reader, index in uses:
            reader.replace_input_with(index, result)
        if take_name or value.is_graph_output():
            self.swap_names(value, result)
        if value.is_graph_output():
            self.graph.outputs[self.graph.outputs.index(value)] = result
        return result

    def move_after(self, value: ir.Value, nodes: Sequence[ir.Node]) -> None:
        """Put these nodes of the graph, in their order, as early as they can read the value."""
        if producer := value.producer():
            self.graph.insert_after(producer, nodes)
        elif first := next((node for node in self.graph if node not in nodes), None):
            self.graph.insert_before(first, nodes)

    def set_input(self, node: ir.Node, index: int, item: Operand, hint: str | None = None) -> None:
        """Give the node another input. An old constant, which other nodes may share, goes only if it is then unused."""
        node.resize_inputs(max(len(node.inputs), index + 1))
        old = node.inputs[index]
        node.replace_input_with(index, self._value(item, hint or f"{name_of(node)}/input{index}"))
        if old is not None:
            self._drop_if_unused(old)

    def rename(self, item: ir.Value | ir.Node, hint: str | None = None) -> str:
        """Give a value or node a fresh name, by default one like its own. Returns the name that it had."""
        name = name_of(item)
        item.name = self.fresh_name(hint or name)
        return name

    def set_name(self, value: ir.Value, name: str) -> None:
        """Give a value exactly this name, by which another part or a runtime knows it. It must be free."""
        value.name = name
        self._taken.add(name)

    def swap_names(self, one: ir.Value | ir.Node, other: ir.Value | ir.Node) -> None:
        one.name, other.name = other.name, one.name

    def move_name(self, old: ir.Value, new: ir.Value) -> None:
        """Give `new` the name of `old`, which gets a fresh one like it."""
        new.name = self.rename(old)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Let `new`, which holds the same numbers in the same shape, take the place of `old`. Then `prune`."""
        assert static_shape(old) in (None, static_shape(new)), (old, new)
        if old.is_graph_output() and (new.is_graph_output() or new.producer() is None):
            new = self.add("Identity", new)
        if old.is_graph_output():
            if name_of(new) in self._first_names:
                self._aliases.setdefault(new, {})[name_of(new)] = True
            self.rename(new)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.record_alias(old, new)

    def record_alias(self, old: ir.Value, new: ir.Value, *, same_order: bool = True) -> None:
        """Note that `old` is going away, and that `new` holds its numbers."""
        names = self._aliases.pop(old, {})
        if name_of(old) in self._first_names:
            if same_order and name_of(new) not in self._first_names and new.producer() is not None:
                self.swap_names(old, new)
            else:
                names[name_of(old)] = True
        self._aliases.setdefault(new, {}).update({name: same and same_order for name, same in names.items()})

    def remove(self, node: ir.Node) -> None:
        """Remove a node that nothing uses, and the constants that only it used."""
        inputs = [value for value in node.inputs if value is not None]
        self.graph.remove(node, safe=True)
        for value in inputs:
            self._drop_if_unused(value)

    def prune(self, node: ir.Node) -> list[ir.Node]:
        """Remove the node if nothing uses it, then whatever only it used. Returns the nodes removed."""
        removed, waiting = [], [node]
        while waiting:
            node = waiting.pop()
            if node.graph is None or any(value.uses() or value.is_graph_output() for value in node.outputs):
                continue
            if node.op_type in SHUFFLES:
                self.record_alias(node.outputs[0], operand(node), same_order=keeps_flat_order(node))
            waiting += filter(None, (value.producer() for value in node.inputs if value is not None))
            self.remove(node)
            removed.append(node)
        return removed

    def _value(self, item: Operand, hint: str) -> ir.Value | None:
        return item if item is None or isinstance(item, ir.Value) else self.constant(item, hint)

    def _drop_if_unused(self, value: ir.Value) -> None:
        if value.is_initializer() and value.graph is not None and not value.uses() and not value.is_graph_output():
            del value.graph.initializers[name_of(value)]

    def _living_aliases(self, *, same_order: bool) -> dict[str, str]:
        living = ((value, names) for value, names in self._aliases.items() if value.graph is self.graph)
        return {name: name_of(value) for value, names in living for name, same in names.items() if same == same_order}


def _as_attributes(given: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes with lists of integers typed: onnx-ir takes longer over one than over the rest of a node."""
    return {
        name: ir.AttrInt64s(name, value)
        if isinstance(value, list | tuple) and value and all(type(each) is int for each in value)
        else value
        for name, value in given.items()
    }
