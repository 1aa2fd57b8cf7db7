"""Random graphs of many kinds of layer and rank. They need not fit DLA, but must come out equal, and not crash."""

import math

import numpy as np
import pytest

from dla_toolkit.compiler.ir.query import dims, size
from dla_toolkit.compiler.precision_policy import PrecisionPolicy
from dla_toolkit.compiler.rewrites.dla import rewrite_for_dla
from dla_toolkit.compiler.rules import Target
from tests.rewrites.cases import shuffle
from tests.rewrites.harness import assert_same_numbers, check_for_host
from tests.tiny import Tiny

MOST_VALUES = 4000


class Mixer:
    """Each `layer_` method gives a new value from x, or None if x does not suit it."""

    def __init__(self, seed):
        self.net = Tiny(seed)
        self.random = self.net.random
        self.values = [self.net.input(*self.pick((1, 4, 6, 4), (2, 4, 4, 2), (1, 4, 1, 1), (1, 6, 4), (2, 8)))]

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def axis(self, x):
        return int(self.random.integers(len(dims(x))))

    def model(self, layers):
        makers = [getattr(self, name) for name in dir(self) if name.startswith("layer_")]
        while len(self.values) <= layers:
            y = self.pick(*makers)(self.pick(*self.values[-3:], self.values[-1], self.values[-1]))
            if y is not None:
                self.values.append(y if size(y) <= MOST_VALUES else self.net.ReduceMean(y, axes=[-1]))
        return self.net.model(*(x for x in self.values[1:] if not x.uses() or self.random.random() < 0.1))

    def layer_pointwise(self, x):
        return getattr(self.net, self.pick("Relu", "Tanh", "HardSwish", "HardSigmoid", "Neg", "Atan", "Identity"))(x)

    def layer_constant(self, x):
        shape = [self.pick(1, 1, side) for side in dims(x)[self.axis(x) :]]
        operands = self.pick(1, -1), self.random.uniform(0.5, 1.5, shape)
        kind = self.pick("Add", "Sub", "Mul", "Max", "Min", "PRelu", "Div")
        return getattr(self.net, kind)(*[x, operands[1]][:: 1 if kind in ("PRelu", "Div") else operands[0]])

    def layer_binary(self, x):
        def broadcasts(y):
            return all(a == b or 1 in (a, b) for a, b in zip(dims(x)[::-1], dims(y)[::-1], strict=False))

        other = self.pick(*filter(broadcasts, self.values))
        return getattr(self.net, self.pick("Add", "Sub", "Mul", "Min", "Mean"))(x, self.net.Tanh(other))

    def layer_conv(self, x):
        if len(dims(x)) not in (3, 4):
            return None
        kernel, group = self.pick(1, 3), self.pick(1, dims(x)[1])
        count = group * self.pick(1, 2, 4) if group > 1 else self.pick(1, 4, 8)
        return self.net.conv(x, count, kernel, group=group, pads=[kernel // 2] * (2 * len(dims(x)) - 4))

    def layer_dense(self, x):
        return self.net.MatMul(x, self.net.weights(self.pick(1, 4), dims(x)[-1]).T)

    def layer_norm(self, x):
        return self.net.batch_norm(x) if len(dims(x)) in (2, 3, 4) else None

    def layer_transpose(self, x):
        return self.net.Transpose(x, perm=self.random.permutation(len(dims(x))).tolist())

    def layer_reshape(self, x):
        shape, at = list(dims(x)), self.axis(x)
        factor = self.pick(*(factor for factor in (1, 2, 3) if shape[at] % factor == 0))
        split = [*shape[:at], factor, shape[at] // factor, *shape[at + 1 :]]
        merged = [*shape[:at], math.prod(shape[at : at + 2]), *shape[at + 2 :]]
        return self.net.Reshape(x, merged if len(shape) >= 5 else self.pick(split, merged))

    def layer_move(self, x):
        if len(dims(x)) != 4:
            return None
        if dims(x)[1] % 4 == 0:
            return self.pick(lambda: shuffle(self.net, x, 2), lambda: self.net.DepthToSpace(x, blocksize=2))()
        return None if dims(x)[2] % 2 or dims(x)[3] % 2 else self.net.SpaceToDepth(x, blocksize=2)

    def layer_join(self, x):
        other = self.pick(*(y for y in self.values if dims(y) == dims(x)))
        return self.net.Concat(x, other, axis=self.axis(x))

    def layer_cut(self, x):
        at = self.axis(x)
        if (length := dims(x)[at]) < 2:
            return None
        if self.pick(True, False):
            return self.pick(*self.net.split(x, [length // 2, length - length // 2], at))
        start, stop, step = self.pick((0, 99, 2), (1, 99, 1), (-1, -99, -1), (0, -1, 1))
        return self.net.Slice(x, [start], [stop], [at], [step])

    def layer_gather(self, x):
        at = self.axis(x)
        shape = self.pick((3,), (dims(x)[at],), *([()] if len(dims(x)) > 1 else []))
        return self.net.Gather(x, np.asarray(self.random.integers(-dims(x)[at], dims(x)[at], shape)), axis=at)

    def layer_reduce(self, x):
        keep = self.pick(0, 1) if len(dims(x)) > 1 else 1
        return self.pick(self.net.ReduceMean, self.net.ReduceMax)(x, axes=[self.axis(x)], keepdims=keep)

    def layer_softmax(self, x):
        return self.net.Softmax(x, axis=self.axis(x))

    def layer_pad(self, x):
        amounts = np.zeros((2, len(dims(x))), np.int64)
        amounts[:, self.axis(x)] = self.pick(0, 1), self.pick(1, 2)
        return self.net.Pad(x, amounts.ravel(), mode=self.pick("constant", "constant", "edge"))

    def layer_pool(self, x):
        if len(dims(x)) != 4:
            return None
        kernel = self.pick(3, 9)
        kind = self.pick(self.net.MaxPool, self.net.AveragePool)
        return kind(x, kernel_shape=[kernel] * 2, pads=[kernel // 2] * 4, strides=[self.pick(1, 2)] * 2)

    def layer_resize(self, x):
        if len(dims(x)) != 4:
            return None
        sizes = [*dims(x)[:2], *(side * self.pick(1, 2, 5) for side in dims(x)[2:])]
        return self.net.Resize(x, None, None, sizes, mode=self.pick("nearest", "linear"))


def check_mixture(seed):
    original = Mixer(seed).model(layers=4 + seed % 12)
    model = original.clone()
    assert_same_numbers(
        original, model, rewrite_for_dla(model, Target(policy=PrecisionPolicy(("fp16", "int8")[seed % 2])))
    )
    check_for_host(original)


@pytest.mark.parametrize(
    "seeds",
    [
        range(20),
        pytest.param(range(20, 200), marks=pytest.mark.slow),
        pytest.param(range(200, 1200), marks=pytest.mark.full),
    ],
    ids=str,
)
def test_any_mixture_keeps_its_numbers(seeds):
    for seed in seeds:
        print("seed", seed)
        check_mixture(seed)
