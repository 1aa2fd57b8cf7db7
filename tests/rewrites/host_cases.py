"""Host tails as people export them, in the manner of cases.py."""

import functools

import numpy as np

from dla_toolkit.compiler.ir.query import dims
from dla_toolkit.compiler.rewrites.host import attention, decoding, upsampling
from tests.rewrites import cases

HOST_CASES: dict[str, cases.Case] = {}
case = functools.partial(cases.case, cases=HOST_CASES)


@case(decoding.slice_from_parts, decoding.fuse_dfl)
def histogram_boxes(net, pick):
    batch, bins, classes, sides = pick(1, 2), pick(16, 17), pick(5, 1), pick((8, 4, 2), (5,))
    maps = [[net.input(batch, count, side, side) for count in (4 * bins, classes)] for side in sides]
    joined = net.Concat(
        *(net.Reshape(net.Concat(*pair, axis=1), [batch, 4 * bins + classes, -1]) for pair in maps), axis=2
    )
    if pick(True, False):
        boxes, scores = net.split(joined, [4 * bins, classes])
    else:
        boxes, scores = net.Slice(joined, [0], [4 * bins], [1]), net.Slice(joined, [4 * bins], [999], [-2])
    boxes, steps = net.Reshape(boxes, [batch, 4, bins, -1]), np.arange(bins, dtype=np.float32)
    boxes = net.Mul(boxes, 40.0) if pick(False, True) else boxes  # Beyond what Exp can take.
    form = pick("Conv", "MatMul", "ReduceSum")
    if form == "Conv":
        shares = net.Transpose(net.Softmax(net.Transpose(boxes, perm=[0, 3, 1, 2]), axis=3), perm=[0, 3, 2, 1])
        means = net.Conv(shares, steps.reshape(1, -1, 1, 1), pick(None, [0.5]))
    else:
        shares = net.Softmax(net.Transpose(boxes, perm=pick([0, 1, 3, 2], [0, 3, 1, 2])), axis=-1)
        means = net.MatMul(shares, steps) if form == "MatMul" else net.ReduceSum(net.Mul(shares, steps), [-1])
    return net.Concat(net.Reshape(means, [batch, 4, -1]), net.Sigmoid(scores), axis=1)


@case(decoding.postpone_transpose)
def anchor_boxes(net, pick):
    batch, side, classes = pick(1, 2), pick(4, 5), pick(4, 1)
    return decode_anchors(net, net.input(batch, 3 * (5 + classes), side, side), by_split=pick(True, False))


def decode_anchors(net, x, *, by_split=True):
    batch, channels, side, _ = dims(x)
    y = net.Sigmoid(net.Transpose(net.Reshape(x, [batch, 3, -1, side, side]), perm=[0, 1, 3, 4, 2]))
    cuts = ((0, 2), (2, 4), (4, channels // 3))
    slices = (net.Slice(y, [start], [stop], [4]) for start, stop in cuts)
    centre, extent, scores = net.split(y, [stop - start for start, stop in cuts], 4) if by_split else slices
    centre = net.Mul(net.Add(net.Mul(centre, 2.0), net.weights(1, 3, side, side, 2)), 8.0)
    extent = net.Mul(net.Pow(net.Mul(extent, 2.0), 2.0), net.weights(3, 1, 1, 2))
    return net.Reshape(net.Concat(centre, extent, scores, axis=4), [batch, -1, channels // 3])


def _enlarged(net, pick, modes):
    x = net.input(pick(1, 2), pick(5, 2, 21), pick(8, 1, 13), pick(12, 1, 40))
    sizes = [*dims(x)[:2], pick(64, 97, 50), pick(288, 192, 171)]
    coordinates = pick("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel")
    # With most classes held back, some are left out of the contest.
    x = net.Add(x, pick(0.0, 12.0) * net.weights(dims(x)[1], 1, 1))
    return net.Resize(x, None, None, sizes, mode=pick(*modes), coordinate_transformation_mode=coordinates)


@case(upsampling.resize_by_products)
def enlarged_scores(net, pick):
    return _enlarged(net, pick, ("linear", "cubic"))


@case(upsampling.argmax_of_resize, upsampling.skip_softmax, decoding.argmax_before_transpose)
def label_map(net, pick):
    y, axis = _enlarged(net, pick, ("linear", "cubic", "nearest")), pick(3, 1)
    y = net.Transpose(y, perm=cases.TO_NHWC) if axis == 3 else y
    return net.ArgMax(net.Softmax(y, axis=axis) if pick(True, False) else y, axis=axis, keepdims=pick(0, 1))


@case(attention.tile_attention)
def self_attention(net, pick):
    heads, rows, columns = pick(((1, 2), 9, 9), ((3,), 420, 430), ((), 601, 900), ((2, 1), 5, 1))
    queries, keys = net.input(*heads, rows, 4), net.input(*heads, 4, columns)
    scores = net.MatMul(queries, keys)
    scores = pick(lambda: net.Mul(0.5, scores), lambda: net.Div(scores, 3.0), lambda: scores)()
    scores = net.Add(scores, net.weights(*dims(scores))) if pick(False, True) else scores
    shares, last = net.Softmax(scores, axis=pick(-1, -1, -2)), len(heads)
    if pick(True, False):
        return net.MatMul(net.input(*heads, 6, columns), net.Transpose(shares, perm=[*range(last), last + 1, last]))
    return net.MatMul(shares, net.input(*heads, columns, 6))
