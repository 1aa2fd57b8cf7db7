"""Takes the reshapes, transposes and casts off a loadable's inputs and outputs: packing does them at no cost."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import onnx_ir as ir

from dla_toolkit.compiler.ir.axes import keeps_flat_order, permutation
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.ops import PACKING
from dla_toolkit.compiler.ir.query import dims, name_of, operand, sole_consumer
from dla_toolkit.loadable.layout import Nchw
from dla_toolkit.loadable.manifest import NCHW_AXES, NHWC_AXES, Binding, DtypeName
from dla_toolkit.types import Shape

_REAL = (ir.DataType.FLOAT, ir.DataType.DOUBLE)


class _Array(NamedTuple):
    """An input or output as the rest of the program sees it."""

    shape: Shape
    dtype: ir.DataType | None
    axes: Nchw = NCHW_AXES


@dataclass
class Boundary:
    """A subgraph's inputs and outputs, which keep their names while `absorb` moves them inwards."""

    model: ir.Model
    aliases: dict[str, str] = field(default_factory=dict)
    reordered: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._graph = self.model.graph
        self._arrays = {name_of(v): _Array(dims(v), v.dtype) for v in (*self._graph.inputs, *self._graph.outputs)}

    def absorb(self) -> None:
        editor = Editor(self.model)
        for index in range(len(self._graph.outputs)):
            self._absorb_output(editor, index)
        self._graph.inputs[:] = [value for value in self._graph.inputs if value.uses()]
        for index in range(len(self._graph.inputs)):
            self._absorb_input(editor, index)

    def force(self) -> None:
        """Make every input and output a float NCHW tensor, by layers that the rules refuse."""
        editor = Editor(self.model)
        for index, value in enumerate(self._graph.inputs):
            if not _is_tensor(value):
                editor.place = self._graph[0]
                self._graph.inputs[index] = tensor = ir.val(editor.rename(value), ir.DataType.FLOAT, _padded(value))
                typed = tensor if value.dtype == tensor.dtype else editor.add("Cast", tensor, to=int(value.dtype or 0))
                value.replace_all_uses_with(editor.add("Reshape", typed, dims(value)))
        editor.place = None
        for index, value in enumerate(self._graph.outputs):
            if not _is_tensor(value):
                real = value if value.dtype == ir.DataType.FLOAT else editor.add("Cast", value, to=ir.DataType.FLOAT)
                self._graph.outputs[index] = editor.add("Reshape", real, _padded(value))
                editor.move_name(value, self._graph.outputs[index])

    def bindings(self, values: Iterable[ir.Value]) -> tuple[Binding, ...]:
        arrays = ((value, self._arrays[name_of(value)]) for value in values)
        return tuple(
            Binding(
                name=name_of(value),
                shape=shape,
                dtype=cast(DtypeName, (dtype or ir.DataType.FLOAT).numpy().name),
                nchw=cast(Nchw, dims(value)),
                axes=axes,
            )
            for value, (shape, dtype, axes) in arrays
        )

    def _absorb_output(self, editor: Editor, index: int) -> None:
        output, chain = self._graph.outputs[index], []
        value, best = output, None
        while (node := value.producer()) and _is_packing(node) and (node.op_type != "Cast" or _is_real(node.inputs[0])):
            chain.append(node)
            value = operand(node)
            if _is_tensor(value) and value.producer() and (axes := _axes(value, chain[::-1], inwards=False)):
                best = value, axes, chain[:]
        best = best or _through_a_reshape(editor, chain)
        if best is None:
            return
        tensor, axes, chain = best
        name, editor.place = name_of(output), chain[0]
        if tensor.is_graph_output():
            tensor = editor.add("MaxPool", tensor, kernel_shape=(1, 1))  # Each output needs a layer of its own.
        self._graph.outputs[index] = tensor
        self._move(name, axes, [tensor, *(node.outputs[0] for node in chain[1:])])
        editor.move_name(output, tensor)
        editor.prune(chain[0])

    def _absorb_input(self, editor: Editor, index: int) -> None:
        source = self._graph.inputs[index]
        chains = _chains_from(source)
        if len({_packed_form(chain) for chain in chains}) != 1 or _packed_form(chains[0]) is None:
            chains = [_longest_shared_chain(source)]
        if not chains[0] or (form := _packed_form(chains[0])) is None:
            return
        name = editor.rename(source)
        self._graph.inputs[index] = tensor = ir.val(name, ir.DataType.FLOAT, form[0])
        for chain in chains:
            self._move(name, form[1], [node.outputs[0] for node in chain])
            chain[-1].outputs[0].replace_all_uses_with(tensor)
            editor.prune(chain[-1])

    def _move(self, name: str, axes: Nchw, passed: Sequence[ir.Value]) -> None:
        self._arrays[name] = self._arrays[name]._replace(axes=axes)
        (self.aliases if axes == NCHW_AXES else self.reordered).update({name_of(value): name for value in passed})


def _through_a_reshape(editor: Editor, chain: list[ir.Node]) -> tuple[ir.Value, Nchw, list[ir.Node]] | None:
    """The tensor and axes for an output whose transpose splits an axis, as anchors from channels.

    The DLA reshapes, and packing transposes. The chain starts at the output. Axes that stay side by side merge, which
    must leave four.
    """
    moving = [node for node in chain if node.op_type == "Transpose" and not keeps_flat_order(node)]
    if len(moving) != 1 or not _is_tensor(source := operand(chain[-1])) or source.producer() is None:
        return None
    shape, order = dims(moving[0].inputs[0]), permutation(moving[0])
    starts = [axis for before, axis in zip((None, *order), order, strict=False) if axis < 2 or before != axis - 1]
    if len(starts) != 4:
        return None
    bounds = [*sorted(starts), len(shape)]
    editor.place = moving[0]
    tensor = editor.add("Reshape", source, [math.prod(shape[start:end]) for start, end in itertools.pairwise(bounds)])
    return tensor, cast(Nchw, tuple(map(bounds.index, starts))), chain


def _is_real(value: ir.Value | None) -> bool:
    return value is not None and value.dtype in _REAL


def _is_tensor(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT and len(dims(value)) == 4


def _padded(value: ir.Value) -> Shape:
    shape = dims(value)
    return (*shape, 1, 1, 1, 1)[:4] if len(shape) <= 4 else (*shape[:3], math.prod(shape[3:]))


def _is_packing(node: ir.Node) -> bool:
    is_lossless = node.op_type != "Cast" or _is_real(node.outputs[0])
    return node.op_type in PACKING and is_lossless


def _chains_from(source: ir.Value) -> list[list[ir.Node]]:
    """Every way through packing nodes from an input to a tensor that something else reads."""
    found, waiting = [], [(source, list[ir.Node]())]
    while waiting:
        value, chain = waiting.pop()
        onward = [node for node in value.consumers() if _is_packing(node)]
        if len(onward) < len(value.consumers()) or value.is_graph_output():
            found.append(chain)
        waiting += [(node.outputs[0], [*chain, node]) for node in onward]
    return found


def _longest_shared_chain(source: ir.Value) -> list[ir.Node]:
    chain: list[ir.Node] = []
    while (node := sole_consumer(chain[-1].outputs[0] if chain else source)) and _is_packing(node):
        chain.append(node)
    while chain and _packed_form(chain) is None:
        chain.pop()
    return chain


def _packed_form(chain: Sequence[ir.Node]) -> tuple[Shape, Nchw] | None:
    """The tensor at the end of a chain from an input, if packing can make it."""
    if not chain or not _is_tensor(end := chain[-1].outputs[0]) or end.is_graph_output():
        return None
    axes = _axes(end, chain[::-1], inwards=True)
    return None if axes is None else (dims(end), axes)


def _axes(tensor: ir.Value, chain: Sequence[ir.Node], *, inwards: bool) -> Nchw | None:
    """The one transpose of the tensor that gives the array's flat order, if any. The chain starts at the tensor."""
    nchw = dims(tensor)
    order = [axis for axis in NCHW_AXES if nchw[axis] > 1]
    for node in chain:
        if node.op_type != "Transpose" or keeps_flat_order(node):
            continue
        moves, sides = _merged(node)
        groups = _group(order, nchw, tuple(sides[axis] for axis in moves) if inwards else sides)
        if groups is None:
            return None
        order = [axis for at in range(len(moves)) for axis in groups[moves.index(at) if inwards else moves[at]]]
    for usual in (NCHW_AXES, NHWC_AXES):
        if [axis for axis in usual if axis in order] == order:
            return usual
    return cast(Nchw, (*(axis for axis in NCHW_AXES if axis not in order), *order))


def _merged(transpose: ir.Node) -> tuple[list[int], Shape]:
    """A Transpose's permutation and input shape, with the axes that stay side by side as one."""
    shape, order = dims(transpose.inputs[0]), permutation(transpose)
    starts = [axis for before, axis in zip((None, *order), order, strict=False) if before != axis - 1]
    bounds = [*sorted(starts), len(shape)]
    return list(map(bounds.index, starts)), tuple(math.prod(shape[a:b]) for a, b in itertools.pairwise(bounds))


def _group(order: Sequence[int], nchw: Shape, shape: Shape) -> list[list[int]] | None:
    """Which of the tensor's axes make up each side of `shape`. None if a side cuts through an axis."""
    axes, groups = iter(order), []
    for side in shape:
        group, length = [], 1
        while length < side:
            group.append(next(axes))
            length *= nchw[group[-1]]
        if length != side:
            return None
        groups.append(group)
    return groups
