"""Copies into Concats. A layer writes straight into its place if that starts at an atom, and has no other reader.

A dense convolution can read its channels in any order, ignore some, and add others up:

conv(concat(x, x + y), [u, v]) = conv(concat(x, y), [u + v, v])        concat(conv(x, u), conv(x, v)) = conv(x, [u; v])
concat(x, y, z) = concat(concat(x, y), z)                              f(concat(x, y)) = concat(f(x), f(y))
"""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.axes import end_to_end
from dla_toolkit.compiler.ir.query import activations, attributes, constant, dims, made_by, operand, sole_consumer
from dla_toolkit.compiler.numerics.int8_model import fused_activation
from dla_toolkit.compiler.rewrites.builders import bias_of, by_channel, parameter, windows_of
from dla_toolkit.compiler.rewrites.speed.layers import Activated, Move, is_by_position, is_dense, joins_channels, reread
from dla_toolkit.compiler.rewrites.speed.tuner import Swaps, Tuner, speedup
from dla_toolkit.compiler.timing.layers import channels_in_an_atom


def _only_convolutions_read(concat: ir.Node) -> bool:
    joined = concat.outputs[0]
    return joins_channels(concat) and not joined.is_graph_output() and all(map(is_dense, joined.consumers()))


def _rejoin(tuner: Tuner, concat: ir.Node, parts: Sequence[ir.Value], moves: Sequence[Move]) -> Swaps:
    tuner.place, joined = concat, concat.outputs[0]
    return reread(tuner, joined.consumers(), tuner.holds(tuner.concat(parts), joined), moves)


@speedup("let the convolution after the Concat do the sum", "Concat")
def sum_in_weights(tuner: Tuner, node: ir.Node) -> Swaps | None:
    if not _only_convolutions_read(node):
        return None
    parts = activations(node)
    starts = [start for start, _ in end_to_end(parts)]
    for at, part in reversed(list(enumerate(parts))):
        add = made_by(part, "Add")
        if add is None or len(part.uses()) > 1 or not is_by_position(add):
            continue
        for shared, other in itertools.permutations(activations(add)):
            # A convolution does the Add after it for next to nothing.
            if shared in parts and not made_by(other, "Conv"):
                moves = [
                    Move(0, 0, dims(node.outputs[0])[1]),
                    Move(starts[at], starts[parts.index(shared)], dims(part)[1]),
                ]
                return _rejoin(tuner, node, [*parts[:at], other, *parts[at + 1 :]], moves)
    return None


@speedup("start each of the Concat's inputs at a whole block of channels, to save copies", "Concat")
def align_concat(tuner: Tuner, node: ir.Node) -> Swaps | None:
    """Fill each part's last atom with repeats of its channels. Zeros would be dead channels to the quantizer."""
    parts, atom = activations(node), channels_in_an_atom(tuner.precision(node))
    if not _only_convolutions_read(node) or not any(dims(part)[1] % atom for part in parts[:-1]):
        return None
    ragged = [at for at, part in enumerate(parts) if dims(part)[1] % atom]
    makers = {at: made for at in ragged if sole_consumer(parts[at]) and (made := Activated.making(parts[at]))}
    last, *others = [at for at in ragged if at not in makers] or ragged[-1:]
    if others:
        return None
    order, filled = sorted(range(len(parts)), key=lambda at: at == last), list(parts)
    for at in (at for at in makers if at != last):
        channels = dims(parts[at])[1]
        filled[at] = makers[at].take(tuner, np.arange(channels + -channels % atom) % channels)
    new, old = [filled[at] for at in order], end_to_end(parts)
    moves = [Move(old[at][0], start, dims(parts[at])[1]) for at, (start, _) in zip(order, end_to_end(new), strict=True)]
    return _rejoin(tuner, node, new, moves)


@speedup("join it with the convolution beside it", "Concat")
def join_siblings(tuner: Tuner, node: ir.Node) -> Swaps | None:
    """Join convolutions that share an INT8 scale already. A last Concat may yet go to FP16, so it is left alone."""
    parts = activations(node) if joins_channels(node) and tuner.precedes_work(node) else []
    makers = {part: Activated.making(part) for part in parts if len(part.uses()) == 1 and sole_consumer(part)}
    runs = [list(run) for _, run in itertools.groupby(parts, lambda part: _kind(makers.get(part)) or object())]
    if len(runs) == len(parts):
        return None
    joined = [run[0] if len(run) == 1 else _as_one(tuner, [*filter(None, map(makers.get, run))]) for run in runs]
    return {node.outputs[0]: tuner.concat(joined)}


def _kind(made: Activated | None) -> object:
    """A key that is equal for layers that differ only in their numbers for each channel."""
    if made is None:
        return None
    steps = {node.outputs[0]: at for at, node in enumerate((made.conv, *made.activation))}

    def inputs(node: ir.Node) -> list[object]:
        given = node.inputs[:1] if by_channel(node) else filter(None, node.inputs)
        return [steps[x] if x in steps else np.asarray(constant(x)).tolist() for x in given]

    activation = [(node.op_type, attributes(node), inputs(node)) for node in made.activation]
    return operand(made.conv), windows_of(made.conv), activation


def _as_one(tuner: Tuner, siblings: list[Activated]) -> ir.Value:
    convs, copies = [made.conv for made in siblings], {}
    weights, bias = np.concatenate([parameter(conv, 1) for conv in convs]), np.concatenate([*map(bias_of, convs)])
    y = tuner.holds(tuner.copy_of(convs[0], operand(convs[0]), weights, bias), *(conv.outputs[0] for conv in convs))
    copies[convs[0].outputs[0]] = y
    for nodes in zip(*(made.activation for made in siblings), strict=True):
        numbers = (np.concatenate(each) for each in zip(*map(by_channel, nodes), strict=True))
        y = tuner.copy_of(nodes[0], *(copies[x] for x in activations(nodes[0])), *numbers)
        copies[nodes[0].outputs[0]] = tuner.holds(y, *(node.outputs[0] for node in nodes))
    return y


@speedup("extend the Concat before it, in place of copying each input again", "Concat")
def extend_concat(tuner: Tuner, node: ir.Node) -> Swaps | None:
    """Reuse the Concat before, where this one has its inputs and one more, as in DenseNet."""
    parts = activations(node)
    if len(parts) < 3 or not joins_channels(node):
        return None
    other = _concat_behind(parts[-1])
    if other is None or not joins_channels(other) or _leaves(other) != parts[:-1]:
        return None
    return {node.outputs[0]: tuner.concat([other.outputs[0], parts[-1]])}


def _leaves(concat: ir.Node) -> list[ir.Value]:
    """A Concat's inputs, with those of any Concat that is its first in that one's place."""
    first, *rest = activations(concat)
    while (inner := first.producer()) and joins_channels(inner):
        first, *rest = *activations(inner), *rest
    return [first, *rest]


def _concat_behind(value: ir.Value) -> ir.Node | None:
    """The nearest one along first inputs."""
    while (node := value.producer()) and node.op_type != "Concat":
        value = operand(node)
    return node


@speedup("apply it to each of the Concat's inputs, which it then copies into place", "BatchNormalization")
def scale_before_concat(tuner: Tuner, node: ir.Node) -> Swaps | None:
    joined = operand(node)
    concat, activation = joined.producer(), fused_activation(node.outputs[0])
    if concat is None or not joins_channels(concat) or joined.is_graph_output():
        return None
    later = [reader for reader in joined.consumers() if reader is not node]
    if not all(map(joins_channels, later)):
        return None
    parts, scaled = activations(concat), []
    for part, (start, stop) in zip(parts, end_to_end(parts), strict=True):
        y = tuner.like(node, part, *(numbers[start:stop] for numbers in by_channel(node)))
        scaled.append(tuner.like(activation, y) if activation else y)
    swaps = {(activation or node).outputs[0]: tuner.concat(scaled)}
    for reader in later:
        tuner.place = reader
        flat = [part for x in activations(reader) for part in (parts if x is joined else [x])]
        swaps[reader.outputs[0]] = tuner.concat(flat)
    return swaps
