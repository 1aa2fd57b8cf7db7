"""A family of models for each rewrite for time. The first of every choice is from a real network, where it wins."""

import functools
from unittest import mock

import numpy as np

from dla_toolkit.compiler.ir.query import dims
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.rewrites.dla import rewrite_for_dla
from dla_toolkit.compiler.rewrites.speed import PASSES, concats, linear, pixels, slices
from dla_toolkit.compiler.rewrites.speed.tuner import Tuner
from dla_toolkit.compiler.rules import Target
from tests.rewrites import cases

SPEED_CASES = {}
case = functools.partial(cases.case, cases=SPEED_CASES)


class Eager(Tuner):
    """Makes whatever is allowed, so that small models reach every rewrite."""

    def worth(self, entry, old_ms, new_ms):
        return 1.0


def tuned(original, tuner=Tuner, passes=PASSES, precision="int8", **options):
    """The model as it fits, a copy after the passes, and their tuner, whose `made` holds the rewrites that won."""
    options = ModelOptions(precision=precision, jetpack="6.2", **options)
    fitted, target = original.clone(), Target.of(options)
    rewrite_for_dla(fitted, target)
    tuner = tuner(model := fitted.clone(), target, options)
    with mock.patch.object(tuner, "_make", wraps=tuner._make) as make:
        for speedups in passes:
            tuner.tune(speedups)
    tuner.made = {call.args[0] for call in make.call_args_list}
    return fitted, model, tuner


class RealSize(tuple):
    """A real network's size of map, which a small case never picks."""


def small_case(name):
    def build(net, pick):
        return SPEED_CASES[name].build(net, lambda *options: pick(*options[isinstance(options[0], RealSize) :]))

    return SPEED_CASES[name]._replace(build=build)


def features(net, pick, channels, side):
    """As if from the layers before."""
    return net.Relu(net.conv(net.input(pick(1, 2), 32, *pick(RealSize([side, side]), (8, 12), (7, 10))), channels))


def silu(net, x):
    return net.Mul(x, net.Sigmoid(x))


def activation(net, pick):
    return pick(
        functools.partial(silu, net),
        net.Relu,
        lambda x: x,
        lambda x: net.Mul(x, net.Clip(net.batch_norm(x), 0.0, 1.0)),
        lambda x: net.LeakyRelu(x, alpha=0.1),
    )


def same(net, x, channels, kernel=3, **attributes):
    return net.conv(x, channels, kernel, pads=[kernel // 2] * 4, **attributes)


def halves(net, pick, x):
    half = dims(x)[1] // 2
    return net.split(x, [half, half]) if pick(0, 1) else [net.Slice(x, [at], [at + half], [1]) for at in (0, half)]


def cross_stage(net, pick, x, width, blocks, shortcut):
    """YOLOv8's C2f."""
    act = activation(net, pick)
    parts = [*halves(net, pick, act(net.conv(x, 2 * width)))]
    for _ in range(blocks):
        y = act(same(net, act(same(net, parts[-1], width)), width))
        parts.append(net.Add(*pick((parts[-1], y), (y, parts[-1]))) if shortcut else y)
    return act(net.conv(net.Concat(*parts, axis=1), 2 * width))


@case(slices.split_convolution, concats.sum_in_weights)
def split_and_sum(net, pick):
    return cross_stage(net, pick, features(net, pick, 128, 40), pick(64, 16, 48), pick(2, 1), shortcut=True)


@case(slices.read_whole)
def split_of_a_sum(net, pick):
    x = features(net, pick, pick(64, 32, 96), 40)
    left, right = halves(net, pick, net.Add(x, net.conv(x, dims(x)[1])))
    y = net.Relu(same(net, right, 32))
    joined = net.Concat(*pick((left, right, y), (y, left, right), (right, left, y)), axis=1)
    return [net.conv(joined, 64), *pick([], [left])]


@case(concats.align_concat)
def ragged_concat(net, pick):
    x = features(net, pick, 64, 40)
    parts = [activation(net, pick)(same(net, x, width, kernel)) for width, kernel in ((pick(58, 3), 1), (40, 3))]
    parts.insert(pick(0, 1, 2), net.MaxPool(net.conv(x, pick(24, 32)), kernel_shape=[3, 3], pads=[1] * 4))
    joined = net.Concat(*parts, axis=1)
    return [same(net, joined, 64, kernel) for kernel in pick([1], [1, 3])]


@case(concats.join_siblings)
def siblings(net, pick):
    x, act = features(net, pick, 128, 40), activation(net, pick)
    parts = [act(same(net, x, width)) for width in pick((32, 32), (4, 1, 7))]
    other = pick([], [x], [net.Clip(same(net, x, 8), 0.0, top) for top in (1.0, 2.0)])
    joined = net.Concat(*parts, *other, axis=1)
    return net.conv(net.MaxPool(joined, kernel_shape=[2, 2]), 32)


def dense_block(net, pick, x, layers):
    parts = [x]
    for _ in range(layers):
        y = net.conv(net.Relu(net.batch_norm(x)), 64)
        parts.append(same(net, net.Relu(y), 32))
        x = net.Concat(*parts, axis=1)
    return net.conv(pick(net.Relu, net.Tanh)(net.batch_norm(x)), 64)


@case(concats.extend_concat)
def growing_concats(net, pick):
    return dense_block(net, pick, features(net, pick, pick(256, 24), 14), pick(6, 3))


@case(concats.scale_before_concat)
def large_growing_concats(net, pick):
    return dense_block(net, pick, features(net, pick, pick(192, 24), 56), pick(2, 3))


@case(linear.merge_branches)
def branches(net, pick):
    """RepVGG's and MobileOne's, as they are trained."""
    x, stride = features(net, pick, 64, 28), [pick(1, 2)] * 2
    reach = pick(1, 2)
    y = net.conv(x, 64, 3, pick(1, 64, 4), pads=[reach] * 4, dilations=[reach] * 2, strides=stride)
    kernel = pick((1, 1), (1, 3), (5, 5))
    y = net.Add(y, net.conv(x, 64, kernel, pick(1, 64, 2), pads=[side // 2 for side in kernel * 2], strides=stride))
    average = functools.partial(net.AveragePool, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
    third = pick(net.batch_norm, average, lambda x: x)
    return net.Relu(net.Add(third(x), y) if stride == [1, 1] else y)


@case(linear.merge_consecutive)
def nothing_between(net, pick):
    x, group = features(net, pick, 32, 88), pick(1, 32, 4)
    form = pick("then 1x1", "1x1 first", "no bias")
    if form == "then 1x1":
        return net.conv(same(net, x, 64, group=pick(1, 32, 2), strides=[pick(1, 2), 1]), 64, group=group)
    y = net.Conv(x, net.weights(32, 32)[:, :, None, None]) if form == "no bias" else net.conv(x, 32, group=pick(1, 32))
    return net.conv(y, 64, (3, 2), group, pads=pick([0] * 4, [1, 0, 1, 1]), strides=[pick(1, 2), 1])


@case(linear.merge_selection)
def odd_channels(net, pick):
    x = features(net, pick, pick(128, 20), 14)
    one_hot = np.eye(dims(x)[1], dtype=np.float32)[1::2, :, None, None]
    return same(net, net.Conv(x, one_hot), 64, pick(1, 3))


def narrow_stage(net, pick, width):
    x = net.input(pick(1, 2), pick(3, 1, 5), *pick(RealSize([256, 256]), (16, 24), (12, 18)))
    kernel, pads = pick((3, [1] * 4), (3, [0, 0, 1, 1]), (6, [2] * 4), (2, [0] * 4))
    x = activation(net, pick)(net.conv(x, width, kernel, pads=pads, strides=[2, 2]))
    middle = pick("residual", "depthwise", "cross stage", "dilated")
    if middle == "cross stage":
        x = cross_stage(net, pick, x, 16, 1, pick(True, False))
    elif middle == "dilated":
        x = net.conv(x, width, 3, dilations=[2, 2], pads=[2] * 4)
    else:
        x = net.Add(x, net.Relu(same(net, x, width, group=1 if middle == "residual" else width)))
    return [same(net, x, 32, pick(3, 1, 5), strides=[stride] * 2) for stride in pick([2], [2, 4], [2, 1])]


@case(pixels.in_squares)
def stem_of_16(net, pick):
    return narrow_stage(net, pick, pick(16, 8, 3))


@case(pixels.in_pairs)
def stem_of_32(net, pick):
    return narrow_stage(net, pick, pick(32, 24, 12))
