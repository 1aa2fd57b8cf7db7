"""3-D convolutions and the layers round them, computed frame by frame: a volume N x C x D x H x W is D images.

conv3d(x, w)[:, :, d] is the sum over the depth taps t of conv2d(x[:, :, d s + t - p], w[:, :, t]), which is one Conv
of those frames joined along the channels. So no multiply-accumulate is added, but each frame has its own weights.
A pool or reduction works on each frame, and then across frames.

Between layers a volume is a stack, a Concat of its frames, which the next layer takes apart again. Only a stack that
something else reads is built, as an image of C x D channels.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir import ops, query
from dla_toolkit.compiler.ir.axes import aligned_shape, permutation, reduced_axes, with_rank
from dla_toolkit.compiler.ir.query import attribute, axis_of, constant, dims, operand, optional_input
from dla_toolkit.compiler.rewrites.builders import (
    AxisWindow,
    has_fixed_parameters,
    output_padding_of,
    parameter,
    window_attributes,
    windows_of,
)
from dla_toolkit.compiler.rewrites.dla.moves.channels import gather
from dla_toolkit.compiler.rewrites.dla.moves.shuffles import merge_shuffles
from dla_toolkit.compiler.rewrites.dla.reductions import ACROSS_TENSORS, GLOBAL_REDUCTIONS, reduce_over
from dla_toolkit.compiler.rewrites.dla.resize import interpolation_matrix, resizes_image
from dla_toolkit.compiler.rewrites.driver import (
    Replacement,
    Rewrite,
    Rewriter,
    is_plain,
    plain_producer,
    require,
    rewrite,
)
from dla_toolkit.compiler.rules import limits
from dla_toolkit.types import Shape

_DEPTH = 2
_TO_NDHWC = (0, 2, 3, 4, 1)
_MOST_FRAMES = 128
_IS_STACK = "dla_toolkit.is_stack"
_REMEDY = "compute it frame by frame, in two dimensions"
_ANCHORS = (*ops.CONVOLUTIONS, *ops.POOLS, "BatchNormalization")
"""They say which axis is the depth. Other tensors of rank 5, as in a detector's head, are no volumes."""
_ALIKE = (*ops.POINTWISE, *ops.SMOOTH)

Frames = list[ir.Value]


def _flat(items: Sequence[int]) -> list[int]:
    """The items of a volume's axes, without the depth's."""
    return [*items[:_DEPTH], *items[_DEPTH + 1 :]]


def _image_axis(axis: int) -> int:
    return axis - (axis > _DEPTH)


class _Frames:
    """Takes the volumes of one graph apart, each only once."""

    def __init__(self, graph: ir.Graph) -> None:
        self._nodes = _volume_layers(graph)
        self._taken: dict[ir.Value, Frames] = {}

    def lower(self, rewriter: Rewriter, node: ir.Node) -> Replacement:
        if node not in self._nodes:
            return None
        depth = max(dims(value)[_DEPTH] for value in (*node.outputs, operand(node)) if len(dims(value)) == 5)
        require(depth <= _MOST_FRAMES, f"it has more than {_MOST_FRAMES} frames")
        if node.op_type in (*ops.ARITHMETIC, "PRelu", "Concat"):
            inputs = [self._of(rewriter, value) for value in filter(None, node.inputs)]
            return _stack(rewriter, _combine(rewriter, node, inputs))
        frames = self._of(rewriter, operand(node))
        if node.op_type == "Split":
            return [_stack(rewriter, part) for part in _split(rewriter, node, frames)]
        result = _stack(rewriter, _LOWERINGS[node.op_type](rewriter, node, frames))
        return rewriter.reshape(result, dims(node.outputs[0]))

    def _of(self, rewriter: Rewriter, x: ir.Value) -> Frames:
        """The value's frames. One of lower rank lines up from the right, as in broadcasting."""
        shape = aligned_shape(dims(x), 5)
        if (stack := x.producer()) and _IS_STACK in stack.meta and len(dims(x)) == 5:
            return _frames_in(stack)
        if (numbers := constant(x)) is not None:
            return [rewriter.constant(frame, f"{x.name}_frame") for frame in np.moveaxis(numbers.reshape(shape), 2, 0)]
        if x not in self._taken or any(frame.graph is None or not frame.uses() for frame in self._taken[x]):
            self._taken[x] = _take_apart(rewriter, x, shape)
        return self._taken[x]


@rewrite("compute it on the volume with its channels first", *_ALIKE, *ops.ARITHMETIC, *ops.REDUCTIONS, "Concat")
def channels_first(rewriter: Rewriter, node: ir.Node) -> Replacement:
    """Put on NCDHW a layer that TensorFlow leaves on NDHWC. The transposes of neighbours then cancel."""
    computed = query.activations(node)
    transposes = [plain_producer(value, "Transpose") for value in computed]
    if not all(each and permutation(each) == _TO_NDHWC for each in transposes):
        return None
    volumes = {value: operand(each) for value, each in zip(computed, transposes, strict=True) if each}
    if node.op_type in (*ops.ARITHMETIC, "Concat"):
        for value in filter(None, node.inputs):
            if (numbers := constant(value)) is not None:
                volumes[value] = rewriter.constant(np.moveaxis(with_rank(numbers, 5), -1, 1), f"{value.name}_ncdhw")
        axis = _TO_NDHWC[axis_of(node)] if node.op_type == "Concat" else None
        y = rewriter.copy_of(node, *(volumes[value] for value in filter(None, node.inputs)), axis=axis)
    elif not has_fixed_parameters(node):
        return None
    elif node.op_type in ops.REDUCTIONS:
        y = reduce_over(rewriter, node.op_type, volumes[operand(node)], [_TO_NDHWC[a] for a in reduced_axes(node)])
    else:
        y = rewriter.copy_of(node, volumes[operand(node)])
    return rewriter.reshape(rewriter.transpose(y, _TO_NDHWC), dims(node.outputs[0]))


def frame_by_frame(graph: ir.Graph) -> Rewrite:
    """The rewrite that lowers each layer on a volume of this graph, as it stands."""
    return Rewrite(_REMEDY, (*_LOWERINGS, *ops.ARITHMETIC, "PRelu", "Concat", "Split"), _Frames(graph).lower)


def _volume_layers(graph: ir.Graph) -> set[ir.Node]:
    waiting = [node for node in graph if node.op_type in _ANCHORS and _can_lower(node)]
    found = set(waiting)
    while waiting:
        node = waiting.pop()
        volumes = [value for value in (*query.activations(node), *node.outputs) if len(dims(value)) == 5]
        near = {other for value in volumes for other in (value.producer(), *value.consumers()) if other}
        new = [other for other in near - found if _can_lower(other)]
        found.update(new)
        waiting += new
    return found


def _can_lower(node: ir.Node) -> bool:
    if not is_plain(node) or any(0 in dims(value) for value in node.outputs if value.uses()):
        return False
    if node.op_type in (*ops.ARITHMETIC, "PRelu", "Concat"):
        return len(dims(node.outputs[0])) == 5
    is_known = node.op_type in (*_LOWERINGS, "Split") and not attribute(node, "training_mode")
    return is_known and len(dims(node.inputs[0])) == 5 and has_fixed_parameters(node)


def _take_apart(rewriter: Rewriter, x: ir.Value, shape: Shape) -> Frames:
    """The frames of x, cut from an image that packing can make: one below another, or else in the channels."""
    n, channels, depth, height, width = shape
    if depth * height in limits.DIMENSION:
        tall = rewriter.reshape(x, (n, channels, depth * height, width))
        return [rewriter.crop(tall, {2: (at * height, (at + 1) * height)}) for at in range(depth)]
    deep, windows = rewriter.reshape(x, (n, channels * depth, height, width)), np.eye(depth)[:, None, :, None, None]
    return [rewriter.convolve(deep, np.tile(window, (channels, 1, 1, 1))) for window in windows]


def _stack(rewriter: Rewriter, frames: Frames) -> ir.Value:
    n, channels, height, width = dims(frames[0])
    stack = rewriter.add("Concat", *(rewriter.reshape(f, (n, channels, 1, height, width)) for f in frames), axis=_DEPTH)
    rewriter.added[-1].meta[_IS_STACK] = True
    return stack


def _frames_in(stack: ir.Node) -> Frames:
    return [operand(reshape) for part in stack.inputs if part and (reshape := part.producer())]


@rewrite("cancel it against the transpose before it", "Transpose")
def cancel_transposes(rewriter: Rewriter, node: ir.Node) -> Replacement:
    return merge_shuffles.apply(rewriter, node) if len(dims(node.outputs[0])) == 5 else None


@rewrite(_REMEDY, "Concat")
def join_frames(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if _IS_STACK not in node.meta:
        return None
    frames = _frames_in(node)
    channels, blocks = dims(frames[0])[1], []
    # A reordering costs the square of its channels, so it is done in blocks.
    step = limits.CHANNEL_GRID if len(frames) > 1 else channels
    for first in range(0, channels, step):
        joined = rewriter.concat([rewriter.crop(frame, {1: (first, min(first + step, channels))}) for frame in frames])
        blocks.append(gather(rewriter, joined, np.arange(dims(joined)[1]).reshape(len(frames), -1).T.ravel()))
    return rewriter.reshape(rewriter.concat(blocks), dims(node.outputs[0]))


def _alike(rewriter: Rewriter, node: ir.Node, frames: Frames) -> Frames:
    return [rewriter.copy_of(node, frame) for frame in frames]


def _combine(rewriter: Rewriter, node: ir.Node, inputs: list[Frames]) -> Frames:
    if node.op_type == "Concat" and axis_of(node) == _DEPTH:
        require(len(query.activations(node)) == len(inputs), "it joins constant frames")
        return [frame for frames in inputs for frame in frames]
    axis = _image_axis(axis_of(node)) if node.op_type == "Concat" else None
    depth = dims(node.outputs[0])[_DEPTH]
    return [rewriter.copy_of(node, *(each[at % len(each)] for each in inputs), axis=axis) for at in range(depth)]


def _split(rewriter: Rewriter, node: ir.Node, frames: Frames) -> list[Frames]:
    if axis_of(node) == _DEPTH:
        left = iter(frames)
        return [[next(left) for _ in range(dims(part)[_DEPTH])] for part in node.outputs]
    parts = [rewriter.copy_node(node, frame, axis=_image_axis(axis_of(node))).outputs for frame in frames]
    return list(map(list, zip(*parts, strict=True)))


def _slice(rewriter: Rewriter, node: ir.Node, frames: Frames) -> Frames:
    batch, channels, depth, *image = query.slice_ranges(node)
    return [rewriter.slice(frames[at], [batch, channels, *image]) for at in depth]


def _softmax(rewriter: Rewriter, node: ir.Node, frames: Frames) -> Frames:
    require(axis_of(node) != _DEPTH, "it works across frames")
    return [rewriter.copy_of(node, frame, axis=_image_axis(axis_of(node))) for frame in frames]


def _pad(rewriter: Rewriter, node: ir.Node, frames: Frames) -> Frames:
    before, after = parameter(node, 1).reshape(2, -1).tolist()
    if any(pads := _flat(before) + _flat(after)):
        frames = [rewriter.copy_of(node, frame, pads) for frame in frames]
    frames = frames[max(0, -before[_DEPTH]) : len(frames) + min(0, after[_DEPTH])]
    added = max(0, before[_DEPTH]), max(0, after[_DEPTH])
    require(frames, "it crops the whole input away")
    if attribute(node, "mode") != "constant":
        return [frames[at] for at in np.pad(np.arange(len(frames)), added, attribute(node, "mode"))]
    fill = constant(optional_input(node, 2))
    filled = rewriter.scale_shift(frames[0], 0.0, float(fill.item()) if fill is not None and fill.size else 0.0)
    return [*[filled] * added[0], *frames, *[filled] * added[1]]


def _taps(node: ir.Node, depth: int) -> list[dict[int, int]]:
    """For each frame of a window's result, the frame that each depth tap reads. Those in the padding are left out."""
    kernel, stride, dilation, before, _ = windows_of(node)[0]
    found: list[dict[int, int]] = [{} for _ in range(dims(node.outputs[0])[_DEPTH])]
    is_transposed = node.op_type == "ConvTranspose"
    for narrow in range(depth if is_transposed else len(found)):
        for tap in range(kernel):
            wide = narrow * stride + tap * dilation - before
            result, source = (wide, narrow) if is_transposed else (narrow, wide)
            if 0 <= result < len(found) and 0 <= source < depth:
                found[result][tap] = source
    return found


def _convolve(rewriter: Rewriter, node: ir.Node, frames: Frames) -> Frames:
    weights, bias, stated = parameter(node, 1), optional_input(node, 2), window_attributes(windows_of(node)[1:])
    if node.op_type == "ConvTranspose" and any(extra := output_padding_of(node)[1:]):
        stated["output_padding"] = extra

    @functools.cache
    def kernel(*taps: int) -> ir.Value:
        joined = [weights[:, :, tap] for tap in taps] or [np.zeros_like(weights[:, :, 0])]
        return rewriter.constant(np.concatenate(joined, int(node.op_type == "Conv")), f"{node.name}_weights")

    def convolved(taps: dict[int, int], with_bias: bool) -> ir.Value:
        x = rewriter.concat([frames[at] for at in taps.values()] or frames[:1])
        return rewriter.copy_of(node, x, kernel(*taps), bias if with_bias else None, **stated)

    results = []
    for taps in _taps(node, len(frames)):
        # Joining would mix up the groups.
        pieces = [taps] if attribute(node, "group") == 1 or not taps else [{tap: at} for tap, at in taps.items()]
        results.append(rewriter.combine("Add", [convolved(piece, piece is pieces[0]) for piece in pieces]))
    return results


def _pool(rewriter: Rewriter, node: ir.Node, frames: Frames) -> Frames:
    depth, *image = windows_of(node)
    if any(window != AxisWindow() for window in image):
        stated = {**window_attributes(image), "ceil_mode": attribute(node, "ceil_mode") or None}
        frames = [rewriter.copy_of(node, frame, **stated) for frame in frames]
    every = _taps(node, len(frames))
    require(all(every), "one of its windows holds only padding")
    if node.op_type == "MaxPool":
        return [rewriter.combine("Max", [frames[at] for at in taps.values()]) for taps in every]
    counted = attribute(node, "count_include_pad")
    overhangs = len(every) > depth.outputs(len(frames))
    require(not (counted and overhangs), "with ceil_mode and count_include_pad, runtimes disagree on its last window")
    shares = [1 / (depth.kernel if counted else len(taps)) for taps in every]
    terms = ([(frames[at], share) for at in taps.values()] for taps, share in zip(every, shares, strict=True))
    return [_weighted_sum(rewriter, each) for each in terms]


def _weighted_sum(rewriter: Rewriter, terms: Sequence[tuple[ir.Value, float]]) -> ir.Value:
    """The frames times their shares, added. They are scaled first, since their sum may not fit FP16."""
    return rewriter.combine("Add", [rewriter.scale_shift(frame, share) for frame, share in terms])


def _reduce(rewriter: Rewriter, node: ir.Node, frames: Frames) -> Frames:
    kind, axes = GLOBAL_REDUCTIONS.get(node.op_type, node.op_type), reduced_axes(node)
    frames = [reduce_over(rewriter, kind, f, [_image_axis(axis) for axis in axes if axis != _DEPTH]) for f in frames]
    return [rewriter.add(ACROSS_TENSORS[kind], *frames)] if _DEPTH in axes else frames


def _resize(rewriter: Rewriter, node: ir.Node, frames: Frames) -> Frames:
    require(resizes_image(node), "it crops, or resizes the batch or the channels")
    scales, shape = constant(optional_input(node, 2)), _flat(dims(node.outputs[0]))
    given = (None, shape) if scales is None else (np.delete(scales, _DEPTH), None)
    if list(dims(frames[0])) != shape:
        frames = [rewriter.copy_of(node, frame, None, *given) for frame in frames]
    else:
        require(scales is None or np.all(scales[_DEPTH + 1 :] == 1), "it resamples frames that keep their size")
    rows = interpolation_matrix(node, _DEPTH)
    return [_weighted_sum(rewriter, [(frames[at], float(row[at])) for at in np.flatnonzero(row)]) for row in rows]


_LOWERINGS: dict[str, Callable[[Rewriter, ir.Node, Frames], Frames]] = {
    **dict.fromkeys((*_ALIKE, "BatchNormalization"), _alike),
    **dict.fromkeys(ops.CONVOLUTIONS, _convolve),
    **dict.fromkeys(ops.WINDOW_POOLS, _pool),
    **dict.fromkeys((*ops.REDUCTIONS, *ops.GLOBAL_POOLS), _reduce),
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "Softmax": _softmax,
}
