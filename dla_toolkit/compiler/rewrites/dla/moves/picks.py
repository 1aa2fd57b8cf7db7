"""Chains of reshapes, transposes, gathers, splits and joins, through any rank, that only pick or permute channels.

Such a chain is one Gather of the channels of the images that it starts from, which `channels.py` then takes away.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.query import dims, size
from dla_toolkit.compiler.rewrites.builders import is_image
from dla_toolkit.compiler.rewrites.dla.moves.channels import gather
from dla_toolkit.compiler.rewrites.dla.moves.tracing import MOVERS, moved_inputs, mover, positions, takes_channels
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewriter, rewrite
from dla_toolkit.types import Array, Shape

_AS_IT_IS, _FROM_NHWC = (0, 1, 2, 3), (0, 3, 1, 2)
_LONGEST_CHAIN = 128
"""In tensors. It keeps the search linear in the graph's size."""
_MOST_LOOKALIKES = 2
"""A tensor inside a chain may have the shape of its ends by chance, as NHWC has where C, H and W are equal."""


class _Image(NamedTuple):
    """A value, with the transpose that makes it NCHW."""

    value: ir.Value
    order: Shape

    @property
    def pixels(self) -> Shape:
        """N, H and W."""
        return tuple(dims(self.value)[self.order[axis]] for axis in (0, 2, 3))


@rewrite("recognize it as a choice or reordering of channels", *MOVERS)
def pick_channels(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not all(is_image(value) and size(value) for value in node.outputs) or not mover(node.outputs[0]):
        return None
    picked = []
    for value in node.outputs:
        if (found := _picked(rewriter, node, value)) is None:
            return None
        picked.append(found)
    return picked


def _readings(value: ir.Value) -> list[_Image]:
    """The layouts that the value may have. All but the graph's inputs and outputs are NCHW by now."""
    orders = (_AS_IT_IS, _FROM_NHWC) if value.is_graph_input() or value.is_graph_output() else (_AS_IT_IS,)
    return [_Image(value, order) for order in orders if is_image(value) and not value.is_initializer()]


def _picked(rewriter: Rewriter, node: ir.Node, value: ir.Value) -> ir.Value | None:
    for result in _readings(value):
        for lookalikes in range(_MOST_LOOKALIKES + 1):
            sources, inner = _chain(node, result.pixels, lookalikes)
            if not sources or not (inner or node.op_type == "Transpose"):
                break
            if not inner:  # The Transpose's input is NHWC, and only looks like an image with these pixels.
                continue
            # A transpose at the edge is packing, and would only be written again.
            is_packing = any(image.order != _AS_IT_IS for image in (result, *sources)) and all(
                is_image(passed) and dims(passed)[0] == result.pixels[0] for passed in inner
            )
            if not is_packing and (channels := _channels(result, sources)) is not None:
                joined = rewriter.concat([rewriter.transpose(*source) for source in sources])
                return rewriter.transpose(gather(rewriter, joined, channels), np.argsort(result.order).tolist())
    return None


def _chain(node: ir.Node, pixels: Shape, lookalikes: int) -> tuple[list[_Image], list[ir.Value]]:
    """The images with these pixels behind a node, past so many nearer ones, and the tensors on the way to them."""
    sources, inner, seen = list[_Image](), list[ir.Value](), set[ir.Value]()
    waiting = [(value, lookalikes) for value in reversed(moved_inputs(node))]
    while waiting:
        value, to_pass = waiting.pop()
        if value in seen:
            continue
        seen.add(value)
        image, behind = next((image for image in _readings(value) if image.pixels == pixels), None), mover(value)
        if image and not (to_pass and behind):
            sources.append(image)
        elif behind and len(inner) < _LONGEST_CHAIN:
            inner.append(value)
            waiting += [(part, to_pass - bool(image)) for part in reversed(moved_inputs(behind))]
        else:
            return [], []
    return sources, inner


def _channels(result: _Image, sources: list[_Image]) -> Array | None:
    """For each channel of the result, the one of the joined sources that it is, if every pixel stays in its place."""
    traced = positions(result.value, [source.value for source in sources])
    assert traced is not None, result
    actual = traced.transpose(result.order)
    starts = itertools.accumulate((size(source.value) for source in sources), initial=0)
    shapes = [dims(source.value) for source in sources]
    images = [
        np.arange(start, start + math.prod(shape), dtype=np.int32).reshape(shape).transpose(source.order)
        for source, shape, start in zip(sources, shapes, starts, strict=False)
    ]
    joined = images[0] if len(images) == 1 else np.concatenate(images, axis=1)
    channels = np.minimum(np.searchsorted(joined[0, :, 0, 0], actual[0, :, 0, 0]), joined.shape[1] - 1)
    return channels if takes_channels(actual, joined, channels) else None
