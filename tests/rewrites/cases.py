"""A family of tiny models for each rewrite. `tiny_model(name)` gives one of them, the same every time.

A case builds its model in a `Tiny`, choosing shapes and attributes with `pick`. With the first of every choice, it
needs all the rewrites that it names.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dla_toolkit.compiler.ir.query import dims
from dla_toolkit.compiler.rewrites.dla import (
    constants,
    convolutions,
    deconvolutions,
    elementwise,
    layout,
    padding,
    pools,
    reductions,
    resize,
    scales,
)
from dla_toolkit.compiler.rewrites.dla.moves import blocks, channels, picks, shuffles, slices
from tests.tiny import Tiny

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


class Case(NamedTuple):
    build: Callable
    rewrites: tuple


CASES: dict[str, Case] = {}


def case(*rewrites, cases=CASES):
    def register(build):
        cases[build.__name__] = Case(build, rewrites)
        return build

    return register


def first(*options):
    return options[0]


def build(entry, pick=first):
    net = Tiny()
    outputs = entry.build(net, pick)
    return net.model(*outputs) if isinstance(outputs, list | tuple) else net.model(outputs)


def tiny_model(name):
    return build(CASES[name])


def image(net, pick, channels=None):
    return net.input(pick(1, 2), channels or pick(4, 1, 3), pick(6, 1, 5), pick(8, 1, 7))


def pads_below(pick, kernel):
    return [pick(side // 2, 0, side - 1) for side in (*kernel, *kernel)]


@case(layout.gemm_as_conv, reductions.reduce_by_pooling, shuffles.merge_shuffles)
def classifier_head(net, pick):
    x = net.Flatten(net.GlobalAveragePool(image(net, pick)))
    batch, width = dims(x)
    flipped = pick(1, 0)
    weights = net.weights(5, width) if flipped else net.weights(width, 5)
    addend = pick(net.weights(5), None, net.weights(1, 5), 0.5)
    y = net.Gemm(x, weights, addend, transB=flipped, alpha=pick(1.0, 0.5), beta=pick(1.0, 2.0))
    y = net.Gemm(net.Relu(net.batch_norm(y)), net.weights(5, 3), pick(None, net.MatMul(x, net.weights(width, 3))))
    return net.Softmax(net.Reshape(y, [batch, 3]), axis=pick(1, -1))


@case(
    blocks.fold_into_next_conv,
    layout.matmul_as_conv,
    shuffles.hoist_above_reshape,
    scales.fold_into_previous_conv,
)
def flatten_then_dense(net, pick):
    x = net.conv(net.input(pick(1, 2), 2, pick(7, 1, 40), pick(7, 3, 35)), 3)
    x = net.Relu(net.Flatten(net.Transpose(x, perm=pick((0, 1, 2, 3), TO_NHWC))))
    return net.Add(net.MatMul(x, net.weights(dims(x)[1], 4)), net.weights(4))


@case(blocks.move_by_conv)
def flatten_and_join(net, pick):
    x = net.input(pick(1, 2), 3, pick(2, 3), pick(2, 1))
    joined = net.Concat(net.Flatten(net.conv(x, 2)), net.Flatten(net.GlobalMaxPool(x)), axis=1)
    return net.MatMul(joined, net.weights(dims(joined)[1], 4))


@case(layout.matmul_as_conv)
def dense_on_tokens(net, pick):
    x = net.input(*pick((1, 5, 4), (4,), (3, 4), (2, 5, 4), (1, 3, 5, 4)))
    y = net.Tanh(net.Add(net.MatMul(x, net.weights(4, 6)), net.weights(6)))
    return net.Add(x, net.MatMul(y, net.weights(6, 4)))


@case(layout.sequence_as_image, layout.matmul_as_conv)
def sequence(net, pick):
    x = net.input(pick(1, 2), 3, pick(20, 9))
    y = net.conv(x, 4, 3, pads=[pick(1, 0, 4), 1], strides=[pick(1, 2)], dilations=[pick(1, 2)])
    y = net.MaxPool(net.Relu(net.batch_norm(y)), kernel_shape=[2], strides=[2], ceil_mode=pick(0, 1))
    y = net.ConvTranspose(net.Concat(y, net.Sigmoid(y), axis=1), net.weights(8, 2, 3), strides=[2], output_padding=[1])
    return net.MatMul(net.weights(3, 2), y), net.GlobalAveragePool(y)


@case(reductions.keep_dimensions, resize.equalize_shapes, elementwise.hard_sigmoid)
def squeeze_excitation(net, pick):
    x = net.conv(net.input(pick(1, 2), 3, pick(14, 37, 1), pick(14, 5, 67)), 4)
    y = net.Relu(net.Gemm(net.ReduceMean(x, axes=pick((2, 3), (-1, -2)), keepdims=0), net.weights(2, 4), transB=1))
    gate = net.HardSigmoid(net.MatMul(y, net.weights(2, 4)), alpha=pick(1 / 6, 0.2), beta=pick(0.5, 0.25))
    return net.Mul(x, net.Unsqueeze(gate, [2, 3]))


@case(shuffles.merge_shuffles)
def channels_last(net, pick):
    def conv(x, count, **attributes):
        return net.Transpose(net.conv(net.Transpose(x, perm=TO_NCHW), count, **attributes), perm=TO_NHWC)

    x = net.input(pick(1, 2), pick(6, 5), pick(8, 3), pick(3, 1))
    x = net.Pad(net.Sub(x, net.weights(dims(x)[3])), [0, 0, 0, 0, 0, 1, 1, 0])
    y = net.PRelu(conv(x, 4, kernel=3, strides=[pick(2, 1)] * 2), net.weights(1, 1, 4))
    gate = net.Reshape(net.ReduceMean(y, axes=[1, 2], keepdims=0), [dims(y)[0], 1, 1, 4])
    left, right = net.split(net.Mul(y, net.Sigmoid(conv(gate, 4))), [1, 3], axis=pick(3, -1))
    y = net.Concat(net.Slice(right, [1], [99], [3]), left, axis=3)
    y = net.Resize(y, None, np.array([1.0, 2, 3, 1]), mode=pick("nearest", "linear"))
    return net.Softmax(conv(y, 5), axis=-1)


@case(shuffles.hoist_above_reshape)
def flattened_softmax(net, pick):
    x = net.Transpose(net.conv(image(net, pick), 5), perm=TO_NHWC)
    return net.Reshape(net.Softmax(net.Reshape(x, [math.prod(dims(x)[:3]), 5]), axis=1), dims(x))


@case(elementwise.spelt_out_softmax)
def softmax_from_exp(net, pick):
    x, axis = image(net, pick), pick(1, 2, -1)
    power = net.Exp(net.Sub(x, net.ReduceMax(x, axes=[axis])))
    return net.Div(power, net.ReduceSum(power, [axis]))


@case(reductions.reduce_by_pooling, pools.chain_pools)
def reductions_of_any_size(net, pick):
    x = net.input(pick(1, 2), pick(5, 1, 2), pick(56, 1, 11, 13, 97), pick(19, 8, 64, 9))
    axes = pick((2, 3), (1,), (2,), (3,), (1, 2, 3))
    reduce = pick(net.ReduceMean, net.ReduceMax, net.ReduceMin, lambda x, axes: net.ReduceSum(x, axes))
    return net.Tanh(net.Mul(reduce(x, axes=axes), 0.1)), net.GlobalMaxPool(x), net.GlobalAveragePool(x)


@case(reductions.reduce_stack, elementwise.two_at_a_time)
def stacked_sum(net, pick):
    x, axis = image(net, pick), pick(4, 0, 1)
    stack = net.Concat(*(net.Unsqueeze(net.conv(x, 2), [axis]) for _ in range(pick(3, 2))), axis=axis)
    return pick(net.ReduceMean, net.ReduceMax)(stack, axes=[axis], keepdims=0)


@case(reductions.reduce_stack)
def split_attention(net, pick):
    x = net.Relu(net.conv(image(net, pick), 8))
    (batch, _, height, width), groups = dims(x), pick(1, 2)
    stack = net.Reshape(x, [batch, 2, 4, height, width])
    logits = net.conv(net.GlobalAveragePool(net.ReduceSum(stack, [1], keepdims=0)), 8)
    if pick(True, False):
        logits = net.Transpose(net.Reshape(logits, [batch, groups, 2, -1]), perm=[0, 2, 1, 3])
    else:
        logits = net.Reshape(logits, [batch, 2, 4, 1, 1])
    shares = net.Reshape(net.Reshape(net.Softmax(logits, axis=1), [batch, -1]), [batch, 2, 4, 1, 1])
    weighted = net.Mul(net.Tanh(net.Mul(stack, net.weights(2, 1, 1, 1))) if pick(False, True) else stack, shares)
    return net.ReduceSum(weighted, [1], keepdims=0)


@case(elementwise.two_at_a_time, elementwise.bound_by_clip_or_max)
def many_operands(net, pick):
    x = image(net, pick)
    parts = [net.conv(x, 3) for _ in range(pick(3, 1, 2))] + pick([], [0.5])
    return net.Abs(pick(net.Min, net.Max, net.Sum, net.Mean)(*parts))


@case(scales.constant_as_scale, scales.merge_scales)
def constant_chain(net, pick):
    x = image(net, pick)
    for _ in range(pick(3, 1, 2)):
        numbers = net.random.uniform(0.5, 2, pick((dims(x)[1], 1, 1), (), (1,), (1, dims(x)[1], 1, 1)))
        numbers = np.asarray(numbers)
        step = pick("Div", "Mul", "Add", "Sub", "from", "Neg")
        x = net.Neg(x) if step == "Neg" else net.Sub(numbers, x) if step == "from" else getattr(net, step)(x, numbers)
    return net.conv(x, 2, 3, pads=[1] * 4)


@case(scales.constant_as_scale, constants.constant_from_weights)
def constant_by_position(net, pick):
    x = image(net, pick)
    shape = pick(dims(x)[2:], dims(x)[1:], dims(x)[3:])
    return pick(net.Div, net.Sub, net.Add, net.Mul)(x, net.random.uniform(0.5, 2, shape))


@case(constants.constant_from_weights)
def constant_of_many_tiles(net, pick):
    x = net.input(pick(1, 2), pick(2, 1, 20), *pick((23, 45), (1, 500), (22, 22), (67, 3)))
    shape = pick(dims(x)[1:], dims(x)[2:], (dims(x)[1], 1, 1), (dims(x)[2], 1))
    operands = [x, net.random.uniform(-2, 2, shape)][:: pick(1, -1)]
    return pick(net.Add, net.Max, net.Min, net.Sub)(*operands)


@case(constants.constant_from_weights)
def coordinates_as_channels(net, pick):
    x = image(net, pick)
    batch, _, height, width = dims(x)
    grid = np.stack(np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)))
    extra = np.tile(pick(grid, grid[:1], 0 * grid, grid[:, :1, :1] + 0 * grid), (batch, 1, 1, 1))
    return net.conv(net.Concat(*pick((x, extra), (extra, x, extra)), axis=1), 2)


@case(elementwise.prelu)
def prelu(net, pick):
    x = net.conv(image(net, pick), 3)
    shape = pick((3, 1, 1), (1,), dims(x)[1:])
    return net.PRelu(x, net.random.uniform(*pick((0, 0.5), (-1, 1), (-3, 3)), shape))


@case(slices.int32_indices)
def slice_as_exported(net, pick):
    x, last = net.input(1, 32, 6, 7), pick(2**63 - 1, 99, -1)
    indices = pick(
        ([-16, 1], [2**63 - 1, last], [1, -1]), ([0, 0, 2], [9, 32, last]), ([0, 0, 2], [1, 32, 3], None, [1] * 3)
    )
    return net.Slice(x, *(None if each is None else np.array(each, np.int64) for each in indices))


@case(slices.split_as_slices, slices.slice_at_the_source)
def narrow_slices_of_a_convolution(net, pick):
    x = net.input(pick(1, 2), 20, 3, 4)
    y = net.Relu(net.conv(x, 20, pick(1, 3), pads=[0] * 4)) if pick(True, False) else net.conv(x, 20)
    if dims(y) == dims(x) and pick(False, True):
        y = net.Concat(*pick((x, y), (y, x)), axis=1)
    first = pick(1, 17, 19, min(20, dims(y)[1] - 1))
    return list(net.split(y, [first, dims(y)[1] - first]))


@case(slices.widen_slice)
def narrow_slice_before_a_convolution(net, pick):
    x = net.Slice(net.input(1, 40, 5, 6), [pick(3, 16, 17), 0], [pick(19, 33), pick(6, 4)], [1, 3])
    return (
        net.conv(x, 2, 3)
        if pick(True, False)
        else net.ConvTranspose(x, net.weights(dims(x)[1], 2, 2, 2), strides=[2, 2])
    )


@case(slices.slice_by_conv)
def narrow_slice_by_itself(net, pick):
    return net.Slice(
        net.input(pick(1, 2), 300, 2, pick(3, 5)), [pick(1, 17, 32), pick(0, 1)], [pick(290, 33), 2], [1, 2]
    )


@case(shuffles.separate_softmax)
def softmax_before_a_concat(net, pick):
    x = net.input(pick(1, 2), pick(3, 16), pick(4, 2), 5)
    y = net.Softmax(x, axis=pick(1, 3))
    return net.Concat(y, net.Relu(x), axis=1) if pick(True, False) else net.Slice(y, [1], [99], [2])


@case(pools.explicit_padding)
def dilation_of_no_effect(net, pick):
    return net.MaxPool(net.input(pick(1, 2), 3, 5, 4), kernel_shape=[1, pick(2, 1)], dilations=[2, 1], strides=[2, 1])


@case(scales.fold_into_previous_conv, scales.fold_into_next_conv)
def scales_round_a_convolution(net, pick):
    x, group = image(net, pick, 4), pick(1, 2, 4)
    x = net.Mul(x, net.random.uniform(1, 2, (4, 1, 1)))
    if pick(True, False):
        return net.batch_norm(net.Add(net.conv(x, 8, 3, group=group, pads=[1] * 4), net.weights(1, 8, 1, 1)))
    return net.batch_norm(net.ConvTranspose(x, net.weights(4, 2, 2, 2), group=group, strides=[2, 2]))


@case(scales.raise_subnormal_weights)
def subnormal_weights(net, pick):
    x = image(net, pick)
    return net.Conv(x, net.weights(4, dims(x)[1], 1, 1) * pick(1e-5, 1e-6, 1e-8))


@case(scales.split_extreme_scale)
def extreme_scale(net, pick):
    return net.Div(net.Tanh(net.Mul(net.Tanh(image(net, pick)), 1e-3)), pick(1e-6, 1e-5, 1e5))


@case(elementwise.hard_swish, elementwise.hard_sigmoid)
def hard_swish(net, pick):
    x = net.conv(net.HardSwish(image(net, pick)), 3)
    gate = net.HardSigmoid(x, alpha=pick(1 / 6, 0.2, 0.001, -0.5), beta=pick(0.5, 0.1))
    return net.conv(net.Mul(*pick((x, gate), (gate, x))), 2)


@case(scales.constant_as_scale, scales.scale_before_clip)
def paddle_idioms(net, pick):
    x = net.Add(net.Conv(image(net, pick, 3), net.weights(4, 3, 1, 1)), net.weights(1, 4, 1, 1))
    gate = net.Clip(net.Add(x, [3.0]), 0.0, 6.0)
    x = net.Div(net.Mul(pick(x, gate), gate) if pick(True, False) else gate, [pick(6.0, 2.0, 7.0, -6.0)])
    return net.Identity(net.Softmax(net.Add(net.MatMul(net.Flatten(x), net.weights(math.prod(dims(x)[1:]), 3)), [1.0])))


@case(elementwise.clip_from_zero)
def clip(net, pick):
    bounds = pick((-1.0, 1.0), (0.0, None), (None, 0.5), (0.25, 0.75), (0.0, 300.0), (-2.0, -0.5), (None, 0.0))
    return net.Clip(net.Mul(image(net, pick), pick(1.0, 200.0)), *bounds)


@case(elementwise.whole_power)
def power(net, pick):
    return net.Pow(net.Abs(image(net, pick)), pick(2.0, 1.0, 3.0, 2))


@case(resize.equalize_shapes)
def operand_of_lower_rank(net, pick):
    x = net.conv(image(net, pick), 3)
    gate = net.Reshape(net.GlobalAveragePool(x), [3, 1, 1]) if dims(x)[0] == 1 else net.GlobalAveragePool(x)
    return pick(net.Mul, net.Sub)(x, gate)


@case(resize.equalize_shapes, resize.expand_explicitly)
def broadcasts(net, pick):
    shape = (pick(1, 2), 3, pick(6, 37, 64), pick(5, 1, 74))
    x, y = (net.input(shape[0], *(pick(1, side) for side in shape[1:])) for _ in range(2))
    z = pick(net.Add, net.Sub, net.Mul, net.Max, net.Min)(net.input(*shape), x)
    return net.Add(net.Tile(z, [1, 2, 1, 1]), net.Tile(net.Expand(y, shape), [1, 2, 1, 1]))


def _pool_attributes(pick, kernels, strides):
    kernel = [pick(*kernels), pick(*kernels)]
    return {"kernel_shape": kernel, "strides": [pick(*strides), pick(*strides)], "pads": pads_below(pick, kernel)}


@case(pools.chain_pools)
def large_max_pool(net, pick):
    x = net.input(1, 2, pick(40, 33, 53), pick(36, 45))
    return net.MaxPool(x, **_pool_attributes(pick, (9, 3, 13, 16, 20, 33), (1, 2, 4, 16, 20, 11)))


@case(pools.large_average_as_conv)
def large_average_pool(net, pick):
    x = net.input(1, 2, pick(40, 33, 53), pick(36, 45))
    return net.AveragePool(x, count_include_pad=1, **_pool_attributes(pick, (9, 3, 11, 16, 33), (1, 2, 4, 16, 11)))


@case(pools.share_pools)
def pyramid_pooling(net, pick):
    x = net.conv(image(net, pick), 2) if pick(True, False) else image(net, pick)
    pooled = [net.MaxPool(x, kernel_shape=[side] * 2, pads=[side // 2] * 4) for side in pick((5, 9, 13), (13, 9, 5))]
    return net.Concat(x, *pooled, axis=1)


@case(pools.explicit_padding)
def ceil_mode_and_uncounted_padding(net, pick):
    x = net.input(1, 2, pick(12, 11, 16), pick(12, 13))
    kernel = pick(3, 2, 4, 10)
    stated = {"kernel_shape": [kernel] * 2, "strides": [pick(2, 1)] * 2, "pads": [pick(0, kernel // 3)] * 4}
    average = net.AveragePool(x, ceil_mode=pick(1, 0), **stated)
    return net.MaxPool(x, ceil_mode=1, **stated), average


@case(resize.resize_by_positions)
def nearest_resize(net, pick):
    x = net.input(1, 2, pick(4, 1, 12), pick(6, 1, 12))
    modes = pick(
        ("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("pytorch_half_pixel", "round_prefer_ceil")
    )
    sizes = [max(1, int(side * pick(2, 1, 3, 64, 0.5))) for side in dims(x)[2:]]
    y = net.Resize(x, None, None, [1, 2, *sizes], coordinate_transformation_mode=modes[0], nearest_mode=modes[1])
    return net.Abs(y)


@case(resize.resize_by_positions)
def linear_resize(net, pick):
    x = net.input(1, 2, pick(4, 1, 12), pick(8, 1, 12))
    sizes = [max(1, int(side * pick(2, 1, 3, 4, 0.5, 0.25))) for side in dims(x)[2:]]
    return net.Abs(net.Resize(x, None, None, [1, 2, *sizes], mode="linear"))


@case(resize.resize_by_positions, shuffles.separate_from_slice_or_concat)
def any_resize_between_convolutions(net, pick):
    x = net.input(pick(1, 2), 2, pick(4, 1, 7, 70), pick(5, 2, 13, 110))
    scales = np.array([1, 1, pick(8, 1, 1.5, 2.25), pick(2, 0.6, 1.93)], np.float32)
    sizes = [*dims(x)[:2], *(int(side * scale) for side, scale in zip(dims(x)[2:], scales[2:], strict=True))]
    y = net.Resize(
        x,
        None,
        *pick((None, sizes), (scales,)),
        mode=pick("linear", "nearest", "cubic"),
        coordinate_transformation_mode=pick("align_corners", "half_pixel", "asymmetric", "pytorch_half_pixel"),
        nearest_mode=pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
    )
    return net.conv(net.Concat(y, net.Relu(y), axis=1), 2)


@case(resize.resize_by_positions)
def odd_sized_pyramid(net, pick):
    x = net.input(1, 2, pick(13, 7), pick(10, 4))
    sizes = [1, 2, *(2 * side - pick(1, 0) for side in dims(x)[2:])]
    return net.Resize(x, None, None, sizes, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@case(shuffles.separate_from_slice_or_concat)
def reshape_next_to_a_join(net, pick):
    x = net.conv(net.input(1, 2, 2, pick(4, 1024)), pick(32, 256))
    left, right = net.split(net.Reshape(x, [1, dims(x)[1], 1, -1]), [16, dims(x)[1] - 16])
    return net.conv(net.Concat(net.Relu(left), right, axis=1), 2)


@case(padding.merge_padding)
def pad_before_a_window(net, pick):
    x = net.Relu(image(net, pick)) if pick(True, False) else image(net, pick)
    x = net.Pad(x, [0, 0, pick(1, 2, 5), pick(0, 1), 0, 0, pick(1, 3), 2])
    stated = {"strides": [pick(1, 2)] * 2, "pads": [pick(0, 1)] * 4}
    if (kind := pick("Conv", "MaxPool", "AveragePool")) == "Conv":
        return net.conv(x, 2, 3, **stated)
    return getattr(net, kind)(
        x, kernel_shape=[3, 3], **stated, **({"count_include_pad": 1} if kind != "MaxPool" else {})
    )


@case(padding.pad_by_conv)
def pad_alone(net, pick):
    x = net.input(pick(1, 2), 3, 5, 4)
    amounts = [(0, pick(0, 2, -1), pick(1, 0, 40, -1), pick(1, 0, 33, -1)) for _ in range(2)]
    return net.Abs(net.Pad(x, [*amounts[0], *amounts[1]], pick(None, 0.0, 0.5)))


@case(padding.pad_by_conv)
def reflected_pad(net, pick):
    amounts = [0, 0, pick(1, 0, 3), pick(1, 2), 0, 0, pick(1, 2), pick(1, 0)]
    return net.conv(net.Pad(net.input(pick(1, 2), 2, 5, 4), amounts, mode=pick("reflect", "edge")), 2, 3)


@case(padding.concat_as_sum)
def concat_of_rows(net, pick):
    x, axis = image(net, pick), pick(2, 3)
    return net.conv(net.Concat(x, net.ReduceMean(x, axes=[axis]), net.Relu(x), axis=axis), 2)


@case(convolutions.pad_first)
def overpadded_convolution(net, pick):
    x = net.input(1, 4, 9, 10)
    pads = [pick(4, 0, 1, 35) for _ in range(4)]
    return net.conv(x, 4, pick(3, 1), group=pick(1, 2), dilations=[pick(4, 1)] * 2, pads=pads)


@case(convolutions.shorten_stride)
def long_stride(net, pick):
    x = net.input(1, 4, pick(32, 47, 17), pick(48, 33))
    kernel, strides = (pick(16, 1, 3, 17), pick(16, 11)), [pick(16, 9, 11, 2, 32), pick(16, 14, 1)]
    return net.conv(x, 4, kernel, group=pick(1, 2, 4), strides=strides, pads=pads_below(pick, kernel))


@case(convolutions.split_kernel)
def large_kernel_or_dilation(net, pick):
    x = net.input(1, 2, pick(52, 75), pick(40, 37))
    (kernel, dilation), stride = pick(((51, 5), (1, 1)), ((3, 3), (36, 36)), ((33, 35), (1, 1))), pick(1, 2)
    pads = [(side - 1) * step // 2 + pick(0, 1) for side, step in zip(kernel * 2, dilation * 2, strict=True)]
    return net.conv(x, 2, kernel, group=pick(1, 2), dilations=dilation, strides=[stride] * 2, pads=pads)


@case(convolutions.split_for_buffer)
def buffer_overflow(net, pick):
    count, width, kernel = pick((512, 160, 3), (320, 1400, 1), (3, 2100, 9), (96, 500, 7))
    group = pick(1, 2, count) if count > 3 else 1
    x = net.input(1, count, 3, width)
    return net.conv(x, 2 if group < count else count, (kernel, 1), group=group, pads=[kernel // 2, 0] * 2)


@case(convolutions.pad_first)
def same_padding(net, pick):
    x = net.input(1, 2, pick(9, 8), pick(10, 7))
    stated = {"auto_pad": pick("SAME_UPPER", "SAME_LOWER"), "strides": [pick(2, 1)] * 2}
    y = net.batch_norm(net.conv(x, 2, pick(3, 2, 4), **stated))
    return net.conv(net.MaxPool(y, kernel_shape=[pick(3, 10)] * 2, **stated), 2, pads=[1] * 4)


@case(deconvolutions.unpad_and_slice, deconvolutions.ungroup)
def deconvolution(net, pick):
    count, group = pick((4, 2), (4, 1), (40, 40))
    kernel, stride = (pick(4, 3, 2), pick(4, 1)), pick(2, 3)
    stated = {"pads": pads_below(pick, kernel), "output_padding": [pick(1, 0), pick(0, 1)], "group": group}
    weights, bias = net.weights(count, 2, *kernel), pick(net.weights(2 * group), None)
    x = net.input(pick(1, 2), count, 5, 6)
    return net.ConvTranspose(x, weights, bias, strides=[stride] * 2, dilations=[pick(1, 2)] * 2, **stated)


@case(deconvolutions.unstrided_as_conv)
def unstrided_deconvolution(net, pick):
    kernel, group = (pick(3, 2), pick(3, 5)), pick(1, 2)
    stated = {"pads": pads_below(pick, kernel), "dilations": [pick(1, 2)] * 2, "group": group}
    return net.ConvTranspose(net.input(1, 4, 7, 8), net.weights(4, 3, *kernel), net.weights(3 * group), **stated)


def _space_to_depth(net, pick, x, side):
    n, c, h, w = dims(x)
    spelling = pick("focus", "operator", "unshuffle")
    if spelling == "operator":
        return net.SpaceToDepth(x, blocksize=side)
    if spelling == "unshuffle":
        y = net.Transpose(net.Reshape(x, [n, c, h // side, side, w // side, side]), perm=[0, 1, 3, 5, 2, 4])
        return net.Reshape(y, [n, -1, h // side, w // side])
    rows = [net.Slice(x, [row], [h], [2], [side]) for row in range(side)]
    return net.Concat(*(net.Slice(row, [at], [w], [3], [side]) for at in range(side) for row in rows), axis=1)


@case(blocks.fold_into_next_conv)
def focus_then_convolution(net, pick):
    y = _space_to_depth(net, pick, net.input(pick(1, 2), pick(3, 1), 12, 18), pick(2, 3))
    return net.conv(y, 4, 3, pads=[pick(1, 0)] * 4, strides=[pick(1, 2)] * 2)


@case(blocks.move_by_conv)
def space_to_depth(net, pick):
    return _space_to_depth(net, pick, net.input(pick(1, 2), pick(3, 1), 12, 6), pick(2, 3))


@case(blocks.move_by_conv)
def depth_to_space(net, pick):
    side, count, kernel = pick(2, 3), pick(2, 1), pick(0, 3, 1, 2)
    x = net.input(pick(1, 2), count * side**2, pick(4, 1), pick(5, 1))
    if kernel:
        weights, bias = net.weights(dims(x)[1], dims(x)[1], kernel, kernel), pick(net.weights(dims(x)[1]), None)
        x = net.Conv(x, weights, bias, auto_pad="SAME_UPPER")
    if mode := pick("CRD", "DCR", None):
        return net.DepthToSpace(x, blocksize=side, mode=mode)
    n, _, h, w = dims(x)
    y = net.Transpose(net.Reshape(x, [n, count, side, side, h, w]), perm=[0, 1, 4, 2, 5, 3])
    return net.Reshape(y, [n, count, h * side, w * side])


@case(layout.gemm_as_conv)
def dense_then_unflatten(net, pick):
    batch, rows = pick(1, 2), pick(4, 1)
    y = net.Gemm(net.input(batch, 5), net.weights(5, 6 * rows), net.weights(6 * rows))
    return net.conv(net.Relu(net.Reshape(y, [batch, 2, rows, 3])), 2)


def shuffle(net, x, groups):
    n, c, h, w = dims(x)
    return net.Reshape(net.Transpose(net.Reshape(x, [n, groups, c // groups, h, w]), perm=[0, 2, 1, 3, 4]), dims(x))


@case(
    picks.pick_channels,
    channels.select_from_gather,
    channels.gather_after_concat,
    channels.narrow_gather,
    channels.fold_into_next_conv,
)
def shuffle_units(net, pick):
    half = pick(384, 6, 5, 16)
    x = image(net, pick, 2 * half)
    x = shuffle(net, net.Concat(net.conv(x, half), net.conv(x, half), axis=1) if pick(True, False) else x, 2)
    for _ in range(pick(3, 1, 6)):
        halves = (
            net.split(x, [half, half]) if pick(True, False) else [net.Slice(x, [a], [a + half], [1]) for a in (0, half)]
        )
        x = shuffle(net, net.Concat(halves[0], net.Relu(net.conv(halves[1], half)), axis=1), 2)
    return net.conv(x, 3), net.conv(net.conv(x, 2 * half * pick(1, 2), group=2 * half), 3)


@case(channels.scattered_by_conv)
def scattered_channels(net, pick):
    x = image(net, pick, pick(48, 10))
    even, odd = (net.Gather(x, np.arange(at, dims(x)[1], 2), axis=1) for at in (0, 1))
    return net.Concat(even, net.Relu(net.conv(odd, 5)), axis=1)


@case(channels.gather_after_layer, channels.fold_into_next_conv)
def shuffle_between_groups(net, pick):
    groups, count = pick((3, 864), (3, 144), (3, 12), (2, 12))
    x = shuffle(net, net.conv(image(net, pick, 12), count, group=groups), groups)
    return net.conv(net.conv(net.Relu(net.batch_norm(x)), count, group=count), 12, group=groups)


@case(channels.fold_into_previous_conv, channels.gather_explicitly)
def gather_channels(net, pick):
    x = image(net, pick, 8)
    indices = pick([7, 5, 3, 1, 6, 4, 2, 0], [2, 1, 0], [0, 0, -1], [4, 5, 6, 7, 0, 1, 2, 3])
    return net.Gather(x, indices, axis=1), net.Gather(net.Relu(net.conv(x, 8)), indices, axis=pick(1, -3))


@case(channels.gather_as_slice, channels.drop_no_op)
def one_channel_at_a_time(net, pick):
    x = image(net, pick, 3)
    planes = [net.Add(net.Unsqueeze(net.Gather(x, at, axis=1), [1]), 0.5) for at in pick((0, 1, 2), (-1,))]
    return net.conv(net.Slice(net.Concat(*planes, axis=1), [0], [99], [2]), 2)


@case(channels.slice_without_steps, channels.gather_rows_or_columns)
def stepped_slice(net, pick):
    x, axes = net.input(pick(1, 2), 6, 20, 9), pick([2, 3], [1], [1, 2], [-1])
    start, stop, step = pick((1, 99, 2), (0, -1, 3), (-1, -99, -1), (5, 0, -2), (0, 99, 18))
    y = net.Slice(x, [start] * len(axes), [stop] * len(axes), axes, [step] * len(axes))
    return net.conv(y, 2), net.conv(net.Gather(x, [3, 0, -1], axis=pick(2, 3)), 2)
