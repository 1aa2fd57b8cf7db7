"""Cases, as in cases.py, of tensors that DLA cannot hold for their rank, batch or size."""

import numpy as np

from dla_toolkit.compiler.ir.query import dims
from dla_toolkit.compiler.rewrites.dla.ranks import picks, space_to_batch
from tests.rewrites.cases import TO_NCHW, TO_NHWC, case


def even_and_odd(net, pick, x):
    """ShuffleNetV2's two halves, as its authors and their followers wrote them."""
    n, c, h, w = dims(x)
    spelling = pick("gather", "split", "unbind", "channels last")
    if spelling == "channels last":
        pairs = net.Reshape(net.Transpose(x, perm=TO_NHWC), [n, h, w, c // 2, 2])
        return [net.Transpose(net.Gather(pairs, at, axis=4), perm=TO_NCHW) for at in (0, -1)]
    if spelling == "unbind":
        return [net.Squeeze(half, [2]) for half in net.split(net.Reshape(x, [n, c // 2, 2, h, w]), [1, 1], axis=2)]
    swapped = net.Transpose(net.Reshape(x, [n * c // 2, 2, h * w]), perm=[1, 0, 2])
    if spelling == "split":
        return net.split(net.Reshape(swapped, [2 * n, c // 2, h, w]), [n, n], axis=0)
    halves = net.Reshape(swapped, [2, n, c // 2, h, w])
    return [net.Gather(halves, at, axis=0) for at in (0, 1)]


@case(picks.pick_channels)
def even_and_odd_channels(net, pick):
    half = pick(6, 2, 16)
    x = net.conv(net.input(pick(1, 2), 3, *pick((5, 3), (4, 4), (2, 2), (1, 1))), 2 * half)
    for _ in range(pick(2, 1, 3)):
        kept, changed = even_and_odd(net, pick, x)
        x = net.Concat(kept, net.Relu(net.conv(changed, half)), axis=1)
    return net.conv(x, 3)


@case(picks.pick_channels)
def interleaved_channels(net, pick):
    n, h, w = pick((1, 3, 5), (2, 4, 4))
    x = net.input(n, 4, h, w)
    parts = [net.Unsqueeze(part, [2]) for part in (net.conv(x, 4), x, net.Relu(x))[: pick(2, 3)]]
    stacked = net.Concat(*parts, axis=2) if pick(True, False) else net.Expand(parts[0], [n, 4, 3, h, w])
    return net.conv(net.Reshape(stacked, [n, -1, h, w]), 3)


@case(picks.pick_channels)
def shuffle_at_channels_last_edges(net, pick):
    def shuffled(x):
        return net.Reshape(net.Transpose(net.Reshape(x, [*dims(x)[:3], 2, -1]), perm=[0, 1, 2, 4, 3]), dims(x))

    x = net.Transpose(shuffled(net.input(pick(1, 2), 3, pick(5, 6), 6)), perm=TO_NCHW)
    return shuffled(net.Transpose(net.conv(x, 8), perm=TO_NHWC))


def to_batch(net, x, rows, columns, by_depth):
    n, h, w, c = dims(x)
    if by_depth:
        return net.Transpose(net.SpaceToDepth(net.Transpose(x, perm=[3, 0, 1, 2]), blocksize=rows), perm=[1, 2, 3, 0])
    blocks = net.Reshape(x, [n, h // rows, rows, w // columns, columns, c])
    return net.Reshape(net.Transpose(blocks, perm=[2, 4, 0, 1, 3, 5]), [-1, h // rows, w // columns, c])


def to_space(net, x, rows, columns, by_depth):
    _, h, w, c = dims(x)
    if by_depth:
        return net.Transpose(net.DepthToSpace(net.Transpose(x, perm=[3, 0, 1, 2]), blocksize=rows), perm=[1, 2, 3, 0])
    blocks = net.Transpose(net.Reshape(x, [rows, columns, -1, h, w, c]), perm=[2, 3, 0, 4, 1, 5])
    return net.Reshape(blocks, [-1, h * rows, w * columns, c])


@case(space_to_batch.dilate)
def atrous_convolution(net, pick):
    """As tf2onnx writes tf.nn.atrous_conv2d and Keras's dilated layers."""
    rows, columns = pick((2, 2), (4, 4), (3, 2), (1, 6))
    by_depth = rows == columns and pick(True, False)
    x = net.input(pick(1, 2), pick(8, 7), pick(10, 8), 4)
    x = net.Transpose(net.conv(net.Transpose(x, perm=TO_NCHW), 4), perm=TO_NHWC) if pick(True, False) else x
    _, h, w, _ = dims(x)
    y = net.Pad(x, [0, rows, columns, 0, 0, rows + -h % rows, columns + -w % columns, 0])
    y = to_batch(net, y, rows, columns, by_depth)
    y = net.Transpose(net.conv(net.Transpose(y, perm=TO_NCHW), 4, 3, group=pick(1, 4)), perm=TO_NHWC)
    if pick(False, True):
        y = net.Relu(net.Add(y, net.weights(4)))
        y = net.Add(y, net.Transpose(net.conv(net.Transpose(y, perm=TO_NCHW), 4, 3, pads=[1] * 4), perm=TO_NHWC))
    y = net.Slice(to_space(net, y, rows, columns, by_depth), [0, 0], [h, w], [1, 2])
    return net.Relu(net.Add(y, np.float32(0.5)))
