"""TensorFlow's dilated convolution: BatchToSpace(conv(SpaceToBatch(x, b)), b) = conv(x) with b times the dilation.

SpaceToBatch makes a sample of each phase of the image: the pixels whose positions are equal modulo the block. Exporters
spell it with SpaceToDepth between transposes, or through rank 6, so it is known by tracing.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.axes import aligned_shape, axis_sources, long_axes
from dla_toolkit.compiler.ir.ops import ARITHMETIC, PERMUTATIONS, POINTWISE, SHUFFLES
from dla_toolkit.compiler.ir.query import activations, dims, is_constant, operand, size
from dla_toolkit.compiler.rewrites.builders import has_fixed_parameters, is_image, window_attributes, windows_of
from dla_toolkit.compiler.rewrites.dla.moves.tracing import mover, positions
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, plain_producer, rewrite
from dla_toolkit.types import Array, Shape

_BETWEEN = ("Conv", "BatchNormalization", "PRelu", *POINTWISE, *ARITHMETIC, *SHUFFLES)
_DEEPEST = 48
"""The most layers that may lie in a row between the two moves."""


class _Phases(NamedTuple):
    """How a batched tensor holds a whole one."""

    blocks: Shape
    """For each axis. The batch's is 1."""
    samples: Array
    """The sample that holds each phase of each whole image, in the flat order of (N, *blocks)."""


class _Whole(NamedTuple):
    """A value that, reshaped and then transposed, is a batched tensor with its phases interleaved."""

    shape: Shape
    order: Shape
    phases: _Phases


@rewrite("write SpaceToBatch and BatchToSpace as a dilation", *PERMUTATIONS)
def dilate(rewriter: Rewriter, node: ir.Node) -> Replacement:
    result = node.outputs[0]
    batched = [result, *_permuted_from(result)][-1]
    if len(dims(batched)) not in (3, 4) or dims(batched)[0] == 1 or not _is_worth_tracing(batched):
        return None
    for whole in _interleavings(result, batched, inwards=False):
        unbatcher = _Unbatcher(rewriter)
        if (y := unbatcher.whole(batched, whole.phases, _DEEPEST)) is not None and unbatcher.has_dilated:
            return rewriter.reshape(rewriter.transpose(y, np.argsort(whole.order).tolist()), dims(result))
    return None


def _is_worth_tracing(batched: ir.Value) -> bool:
    """Whether a layer's window, and before it a move into the batch, lie not far behind."""
    x, has_window = batched, False
    for _ in range(_DEEPEST):
        node = plain_producer(x, *_BETWEEN, *PERMUTATIONS)
        if node is None or not activations(node):
            break
        has_window |= node.op_type == "Conv" and any(window.kernel > 1 for window in windows_of(node))
        x = activations(node)[0]
        if has_window and node.op_type in PERMUTATIONS and dims(x)[:1] != dims(batched)[:1]:
            return True
    return False


def _permuted_from(value: ir.Value) -> Iterator[ir.Value]:
    while node := mover(value, *PERMUTATIONS):
        value = operand(node)
        yield value


def _interleavings(value: ir.Value, batched: ir.Value, *, inwards: bool) -> Iterator[_Whole]:
    """Each way in which the value, with its axes in any order, is the batched tensor's phases put together."""
    small, long = dims(batched), [side for side in dims(value) if side > 1]
    if len(dims(value)) > 4 or len(long) > len(small):
        return
    shape, places = (*[1] * (len(small) - len(long)), *long), None
    orders = {
        tuple(a if shape[a] > 1 else -1 for a in order): order for order in itertools.permutations(range(len(shape)))
    }
    for order in orders.values():
        wide = [shape[axis] for axis in order]
        if wide[0] >= small[0] or any(length % part for length, part in zip(wide[1:], small[1:], strict=True)):
            continue
        places = _places(value, batched, inwards=inwards) if places is None else places
        if phases := _phases(places.reshape(shape).transpose(order), small):
            yield _Whole(shape, order, phases)


def _places(value: ir.Value, batched: ir.Value, *, inwards: bool) -> Array:
    """Where each number of the value lies in the batched tensor."""
    traced = positions(batched, [value]) if inwards else positions(value, [batched])
    assert traced is not None, value
    if not inwards:
        return traced
    inverse = np.empty(traced.size, np.int32)
    inverse[traced.ravel()] = np.arange(traced.size)
    return inverse


def _phases(places: Array, small: Shape) -> _Phases | None:
    blocks = (1, *(length // part for length, part in zip(places.shape[1:], small[1:], strict=True)))
    split = places.reshape(len(places), *itertools.chain(*zip(small[1:], blocks[1:], strict=True)))
    by_phase = split.transpose(*range(0, split.ndim, 2), *range(1, split.ndim, 2)).reshape(small[0], -1)
    each = by_phase.shape[1]
    if not np.array_equal(by_phase, by_phase[:, :1] + np.arange(each, dtype=np.int32)):
        return None
    return _Phases(blocks, by_phase[:, 0] // each)


class _Unbatcher:
    """Builds, for a batched tensor, the whole one that it holds."""

    def __init__(self, rewriter: Rewriter) -> None:
        self.has_dilated = False
        """Until it has, the moves may be any transposes of a batch."""
        self._rewriter = rewriter
        self._built: dict[tuple[ir.Value, Shape], ir.Value | None] = {}

    def whole(self, x: ir.Value, phases: _Phases, depth: int) -> ir.Value | None:
        key = x, phases.blocks
        if key not in self._built:
            self._built[key] = self._before_the_move(x, phases) or (
                self._layer(x, phases, depth - 1) if depth else None
            )
        return self._built[key]

    def _before_the_move(self, x: ir.Value, phases: _Phases) -> ir.Value | None:
        for source in _permuted_from(x):
            for shape, order, found in _interleavings(source, x, inwards=True):
                if found.blocks == phases.blocks and np.array_equal(found.samples, phases.samples):
                    return self._rewriter.transpose(self._rewriter.reshape(source, shape), order)
        return None

    def _layer(self, x: ir.Value, phases: _Phases, depth: int) -> ir.Value | None:
        node = plain_producer(x, *_BETWEEN)
        if node is None:
            return None
        if node.op_type in SHUFFLES:
            return self._shuffle(node, phases, depth)
        if not _treats_phases_alike(node, phases.blocks):
            return None
        inputs = [v if v is None or is_constant(v) else self.whole(v, phases, depth) for v in node.inputs]
        if any(new is None and old is not None for old, new in zip(node.inputs, inputs, strict=True)):
            return None
        if node.op_type != "Conv":
            return self._rewriter.copy_of(node, *inputs)
        windows = [
            s._replace(
                dilation=s.dilation * block if s.kernel > 1 else 1, before=s.before * block, after=s.after * block
            )
            for s, block in zip(windows_of(node), phases.blocks[2:], strict=True)
        ]
        self.has_dilated |= any(new.span > old.span for new, old in zip(windows, windows_of(node), strict=True))
        return self._rewriter.copy_of(node, *inputs, **window_attributes(windows))

    def _shuffle(self, node: ir.Node, phases: _Phases, depth: int) -> ir.Value | None:
        """The whole result of a shuffle that only moves axes, as between NHWC and NCHW."""
        x, sources = operand(node), axis_sources(node)
        blocked = long_axes(phases.blocks)
        if sources is None or sources.get(0) != 0 or not sources.keys() >= set(blocked):
            return None
        inner = {sources[axis]: phases.blocks[axis] for axis in blocked}
        blocks = tuple(inner.get(axis, 1) for axis in range(len(dims(x))))
        samples = phases.samples.reshape(-1, *inner.values()).transpose(0, *np.argsort(list(inner)) + 1).ravel()
        if (y := self.whole(x, _Phases(blocks, samples), depth)) is None:
            return None
        if node.op_type == "Transpose":
            return self._rewriter.copy_of(node, y)
        sides = [side * block for side, block in zip(dims(node.outputs[0])[1:], phases.blocks[1:], strict=True)]
        return self._rewriter.reshape(y, (size(y) // math.prod(sides), *sides))


def _treats_phases_alike(node: ir.Node, blocks: Shape) -> bool:
    """Whether the layer treats all phases alike and each by itself, so that it can work on the whole tensor."""
    if node.op_type in (*ARITHMETIC, "PRelu"):
        shape = dims(node.outputs[0])
        constants = [aligned_shape(dims(v), len(shape)) for v in node.inputs if is_constant(v)]
        is_uniform = all(sides[axis] == 1 for sides in constants for axis in (0, *long_axes(blocks)))
        return is_uniform and all(dims(value) == shape for value in activations(node))
    if not has_fixed_parameters(node) or (node.op_type not in POINTWISE and blocks[1] > 1):
        return False
    if node.op_type != "Conv":
        return True
    return is_image(node.outputs[0]) and all(
        window.stride == 1 or block == 1 for window, block in zip(windows_of(node), blocks[2:], strict=True)
    )
