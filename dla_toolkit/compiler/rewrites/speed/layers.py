"""What the speed rewrites share: convolutions with their activations, and other weights for a tensor's readers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.ops import POINTWISE
from dla_toolkit.compiler.ir.query import activations, attribute, axis_of, dims, operand
from dla_toolkit.compiler.rewrites.builders import bias_of, by_channel, is_fixed_2d, parameter
from dla_toolkit.compiler.rewrites.speed.tuner import Swaps, Tuner
from dla_toolkit.types import Array

BY_POSITION = (*POINTWISE, "BatchNormalization", "Add", "Sub", "Mul", "Max")
"""Each number of their result comes from those at the same place in their inputs, unless they broadcast."""
_LONGEST_ACTIVATION = 4


def is_dense(node: ir.Node) -> bool:
    """Whether it is a convolution in which each kernel reads every channel."""
    return node.op_type == "Conv" and is_fixed_2d(node) and attribute(node, "group") == 1


def is_by_position(node: ir.Node) -> bool:
    return node.op_type in BY_POSITION and all(dims(x) == dims(node.outputs[0]) for x in activations(node))


def joins_channels(node: ir.Node) -> bool:
    return node.op_type == "Concat" and axis_of(node) == 1


class Activated(NamedTuple):
    """A dense convolution and the layers of its activation, in running order. Only the last result is used outside."""

    conv: ir.Node
    activation: tuple[ir.Node, ...]

    @classmethod
    def making(cls, value: ir.Value) -> "Activated | None":
        found: list[ir.Node] = []
        waiting = [value]
        while len(found) <= _LONGEST_ACTIVATION:
            ready = (v for v in waiting if v is value or (not v.is_graph_output() and set(v.consumers()) <= set(found)))
            if (last := next(ready, None)) is None or (node := last.producer()) is None:
                return None
            waiting = [each for each in waiting if each is not last]
            if not is_by_position(node):
                return cls(node, tuple(reversed(found))) if is_dense(node) and not waiting else None
            found.append(node)
            waiting += activations(node)
        return None

    def take(self, tuner: Tuner, indices: Array) -> ir.Value:
        """These channels of the result, computed anew."""
        conv = self.conv
        y = tuner.like(conv, operand(conv), parameter(conv, 1)[indices], bias_of(conv)[indices])
        copies = {conv.outputs[0]: y}
        for node in self.activation:
            inputs = (copies[x] for x in activations(node))
            y = copies[node.outputs[0]] = tuner.like(node, *inputs, *(each[indices] for each in by_channel(node)))
        return y


class Move(NamedTuple):
    """So many channels that were read at `old` are now to be read at `new`."""

    old: int
    new: int
    channels: int


def reread(tuner: Tuner, readers: Sequence[ir.Node], x: ir.Value, moves: Sequence[Move]) -> Swaps:
    """The dense convolutions again, reading x. Weights that move to one place add up, and any others are zero."""
    swaps = {}
    for conv in readers:
        old = parameter(conv, 1)
        new = np.zeros((len(old), dims(x)[1], *old.shape[2:]), np.float32)
        for move in moves:
            new[:, move.new : move.new + move.channels] += old[:, move.old : move.old + move.channels]
        swaps[conv.outputs[0]] = tuner.like(conv, x, new)
    return swaps
