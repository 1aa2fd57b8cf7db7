"""Cases, as in cases.py, of tensors that DLA cannot hold for their rank, batch or size."""

import numpy as np

from dla_toolkit.compiler.ir.query import dims, mark_for_dla
from dla_toolkit.compiler.rewrites.dla import deconvolutions, norms
from dla_toolkit.compiler.rewrites.dla.moves import picks
from dla_toolkit.compiler.rewrites.dla.ranks import rows, space_to_batch, volumes, wide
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


def volume(net, pick):
    return net.input(pick(1, 2), pick(4, 2, 18), pick(4, 3, 6), pick(5, 4), pick(6, 4))


@case(volumes.join_frames)
def volume_convolutions(net, pick):
    depth = pick(3, 1, 2)
    pads = [pick(depth // 2, 0, depth), 1, 0, pick(depth // 2, 0), 1, 2]
    y = net.conv(volume(net, pick), 4, (depth, 3, 3), pads=pads, strides=[pick(1, 2), pick(1, 2), 1], group=pick(1, 2))
    y = net.Relu(net.batch_norm(y))
    y = net.Add(y, net.conv(y, 4, (3, 1, 1), pads=[2, 0, 0] * 2, dilations=[2, 1, 1]))
    y = net.Mul(y, net.Sigmoid(net.conv(net.GlobalAveragePool(y), 4)))
    return net.conv(net.PRelu(y, net.weights(4, 1, 1, 1)), pick(3, 20))


@case(volumes.join_frames)
def volume_pools_and_classifier(net, pick):
    y = net.conv(net.Sub(volume(net, pick), np.float32(0.5)), 4)
    window = {"kernel_shape": [pick(2, 3, 1), 2, 2], "strides": [pick(2, 1), 2, 2]}
    padded = {"pads": [int(window["kernel_shape"][0] > 1), 0, 0] * 2}
    kind = pick("MaxPool", "AveragePool")
    extra = pick({}, padded, {"ceil_mode": 1}, {**padded, "count_include_pad": 1} if kind == "AveragePool" else {})
    if "ceil_mode" in extra:  # Else opset 17 infers a last window past the input, which loading a model corrects.
        window["strides"][0] = min(window["strides"][0], window["kernel_shape"][0])
    y = getattr(net, kind)(y, **window, **extra)
    y = pick(net.GlobalAveragePool, net.GlobalMaxPool, net.Relu, lambda y: net.ReduceMean(y, axes=[2], keepdims=0))(y)
    y = net.Flatten(y)
    return net.Gemm(y, net.weights(3, dims(y)[1]), transB=1)


@case(volumes.join_frames)
def volume_decoder(net, pick):
    x = volume(net, pick)
    skip = net.conv(x, 4)
    low = net.conv(net.Pad(skip, [0, 0, 1, 0, 0, 0, 0, 1, 1, 0], mode="constant"), 4, 2, strides=[2, 2, 2])
    if pick(True, False):
        kernel, pad, more = pick((2, 0, 0), (3, 1, 1), (4, 1, 0), (1, 0, 1))
        stated = {"strides": [2] * 3, "pads": [pad] * 6, "output_padding": [more] * 3}
        high = net.ConvTranspose(low, net.weights(4, 2, *[kernel] * 3), net.weights(2), **stated)
    else:
        high = net.Resize(low, None, np.array([1, 1, 2, 2, 2], np.float32), mode=pick("nearest", "linear"))
    joined = net.Concat(net.Slice(high, [0, 0, 0], list(dims(x)[2:]), [2, 3, 4]), skip, axis=1)
    first, second = net.split(joined, [1, dims(x)[2] - 1], axis=2)
    return net.Softmax(net.conv(net.Concat(second, first, axis=2), 3), axis=1)


@case(volumes.channels_first, volumes.cancel_transposes)
def volume_with_channels_last(net, pick):
    def conv(x, channels):
        y = net.conv(net.Transpose(x, perm=[0, 4, 1, 2, 3]), channels, 3, pads=[1] * 6)
        return net.Add(net.Transpose(y, perm=[0, 2, 3, 4, 1]), net.weights(channels))

    y = net.Relu(conv(net.input(pick(1, 2), pick(3, 1), 4, 5, 3), 4))
    y = net.Add(y, conv(y, 4)) if pick(True, False) else net.Concat(y, conv(y, 2), axis=-1)
    return net.MatMul(net.ReduceMean(conv(y, 4), axes=[1, 2, 3], keepdims=0), net.weights(4, 2))


@case(rows.regroup)
def pillars(net, pick):
    count = pick(4100, 8200, 9000, 300)
    y = net.Transpose(net.MatMul(net.input(count, 3, 2), net.weights(2, 4)), perm=[0, 2, 1])
    y = net.Relu(net.Transpose(net.batch_norm(y), perm=[0, 2, 1]))
    if pick(False, True):
        top = net.Tile(net.ReduceMax(y, axes=[1]), [1, 3, 1])
        y = net.MatMul(net.Concat(y, top, axis=2), net.weights(8, 2))
    return net.ReduceMax(y, axes=[1], keepdims=pick(1, 0))


@case(rows.regroup)
def long_rows_or_columns(net, pick):
    x = net.input(*pick((1, 2, 8200, 3), (1, 2, 1, 9000), (2, 2, 2, 8194)))
    y = net.Relu(net.conv(x, 4))
    y = net.MaxPool(y, kernel_shape=[1, 3]) if dims(x)[3] == 3 else net.Softmax(y, axis=1)
    return net.Add(net.conv(y, 4), y)


@case(rows.reduce_regrouped)
def point_cloud(net, pick):
    y = net.Relu(net.conv(net.input(pick(1, 2), 3, pick(9000, 16384)), 4))
    return net.MatMul(pick(net.ReduceMax, net.ReduceMean)(y, axes=[2], keepdims=0), net.weights(4, 2))


@case(wide.convolve_in_pieces, wide.layer_in_pieces, wide.slice_of_pieces, wide.join_pieces)
def wide_dense_layers(net, pick):
    def dense(x, count):
        return net.Gemm(x, net.weights(count, dims(x)[1]), net.weights(count), transB=1)

    hidden = net.Relu(dense(net.input(pick(1, 2), pick(10000, 4, 3 * 3001)), 4))
    hidden = dense(hidden, pick(8200, 8209, 17000))
    hidden = net.Mul(net.batch_norm(net.HardSwish(hidden)), net.Sigmoid(hidden))
    y = net.Add(dense(hidden, 4), dense(net.Slice(hidden, [4000], [4200], [1]), 4))
    return net.Relu(dense(y, pick(9000, 21843, 3)))


@case(wide.join_pieces)
def dense_layer_to_image_and_back(net, pick):
    n, (c, side) = pick(1, 2), pick((160, 8), (200, 7), (3, 60))
    y = net.Relu(net.MatMul(net.input(n, 4), net.weights(4, c * side * side)))
    image = net.conv(net.Reshape(y, [n, c, side, side]), c, group=c)
    joined = net.Concat(net.Flatten(image), net.input(n, 5), axis=1)
    return net.MatMul(joined, net.weights(2, dims(joined)[1]).T)


@case(deconvolutions.shorten_transposed)
def wide_transposed_convolution(net, pick):
    kernel, strides = pick(
        ((64, 64), (32, 32)), ((32, 32), (16, 16)), ((23, 23), (23, 23)), ((1, 80), (1, 40)), ((3, 70), (2, 1)),
        ((37, 2), (5, 2)), ((25, 25), (1, 2)), ((2, 2), (48, 3)),
    )  # fmt: skip
    groups, pad = pick(1, 2), pick(0, 1) * (min(kernel) > 2)
    x = net.input(pick(1, 2), 2, pick(3, 1), pick(2, 1))
    weights, bias = net.weights(2, 2 // groups, *kernel), net.weights(2)
    return net.ConvTranspose(x, weights, bias, strides=strides, group=groups, pads=[pad] * 4)


@case(norms.layer_norm, norms.instance_norm)
def normalizations(net, pick):
    def marked(y):
        mark_for_dla(y.producer())
        return y

    x = net.conv(net.input(pick(1, 2), 3, pick(5, 11), 4), 8)
    y = net.Reshape(x, [0, pick(2, 1, 8), -1]) if pick(True, False) else x
    y = marked(net.InstanceNormalization(y, net.weights(dims(y)[1]), net.weights(dims(y)[1]), epsilon=pick(1e-5, 1e-3)))
    y = net.Transpose(net.conv(net.Reshape(y, dims(x)), 6), perm=TO_NHWC)
    y = marked(net.LayerNormalization(y, net.weights(6), pick(net.weights(6), None), epsilon=pick(1e-6, 1e-5)))
    return net.MatMul(y, net.weights(6, 2))
