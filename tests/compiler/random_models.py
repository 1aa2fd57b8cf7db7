"""Seeded random models, as odd as exporters and people write them. Every layer in them has an exact DLA form."""

import math

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import RemoveUnusedNodesPass

from dla_toolkit.compiler.ir.query import dims, size
from tests.rewrites.cases import shuffle
from tests.tiny import Tiny

OPSETS = (9, 10, 11, 12, 13, 14, 17, 18, 19, 20, 21, 22, 23)
MOST_VALUES = 6000
ODD_NAMES = (
    "0",
    "a b",
    "é/ü:0",
    "x/nchw",
    "constant",
    "Conv_output",
    "Reshape",
    "unused",
    "n" * 300,
    "%s{0}",
    "in,out",
)


class RandomModel:
    """Each `layer_` and `head_` method gives a new value from the NCHW tensor x, or None if x does not suit it."""

    def __init__(self, seed):
        self.opset = OPSETS[seed % len(OPSETS)]
        self.net = Tiny(seed, self.opset)
        self.random = self.net.random
        self.needs_host = False
        batch, self.shared = self.pick(1, 1, 2), {}
        shape = (batch, self.pick(1, 3, 4, 8), *self.pick((8, 8), (12, 10), (11, 13), (1, 18), (20, 16)))
        self.values = [self._input(shape) for _ in range(self.pick(1, 1, 1, 2))]

    def build(self, layers):
        first = len(self.values)
        if first == 2:
            self.values.append(self.net.Sub(*self.values))
        self.values = [*self.values[:first], self.net.conv(self.values[-1], 4)]
        while len(self.values) < first + layers:
            y = self._any("layer_")(self.pick(*self.values[first:][-3:], self.values[-1], self.values[-1]))
            if y is not None and size(y) <= MOST_VALUES:
                self.values.append(y)
        ends = [x for x in self.values[first:] if x is self.values[-1] or self.chance(0.25)]
        outputs = [(self._any("head_")(x) if self.chance(0.6) else None) or x for x in ends]
        model = self.net.model(*outputs)
        RemoveUnusedNodesPass()(model)
        return self._as_exported(model)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def chance(self, share):
        return self.random.random() < share

    def add(self, op_type, x, since, before=(), **operands):
        """For what was an attribute up to some opset, and is an input since."""
        if self.opset >= since:
            return self.net.editor.add(op_type, x, *operands.values(), **dict(before))
        return self.net.editor.add(op_type, x, **dict(before), **operands)

    def _any(self, prefix):
        return getattr(self, self.pick(*(name for name in dir(self) if name.startswith(prefix))))

    def _input(self, shape):
        if self.chance(0.75):
            return self.net.input(*shape)
        return self.net.Transpose(self.net.input(shape[0], *shape[2:], shape[1]), perm=[0, 3, 1, 2])

    def _as_exported(self, model):
        values = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
        for value, name in zip(self.random.permutation(values), ODD_NAMES if self.chance(0.4) else (), strict=False):
            value.name = self.net.editor.fresh_name(name)
        proto = ir.to_proto(model)
        graph, node_name = proto.graph, self.pick(None, None, "", "layer")
        del graph.value_info[:]
        for node in graph.node if node_name is not None else ():
            node.name = node_name and node.output[0]
        style = self.pick("plain", "plain", "nodes", "inputs", "halves")
        weights, nodes = list(graph.initializer), list(graph.node)
        if style == "nodes":
            graph.ClearField("initializer")
            graph.ClearField("node")
            graph.node.extend([*(onnx.helper.make_node("Constant", [], [w.name], value=w) for w in weights), *nodes])
        elif style == "inputs":
            graph.input.extend(onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights)
        for weight in (w for w in weights if style == "halves" and len(w.dims) == 4):
            name, array = weight.name, onnx.numpy_helper.to_array(weight).astype(np.float16)
            weight.CopyFrom(onnx.numpy_helper.from_array(array, f"{name}_half"))
            graph.node.insert(0, onnx.helper.make_node("Cast", [weight.name], [name], to=onnx.TensorProto.FLOAT))
        return proto

    def _window(self, x, kernel, dilation=1):
        spans = [(side - 1) * dilation + 1 for side in kernel]
        if dilation == 1 and self.chance(0.25):
            return {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER")}
        pads = [self.pick(0, span // 2, span // 2, span - 1) for span in spans * 2]
        fits = all(side + pads[at] + pads[at + 2] >= spans[at] for at, side in enumerate(dims(x)[2:]))
        return {"pads": pads} if fits else None

    def layer_conv(self, x):
        channels, dilation = dims(x)[1], self.pick(1, 1, 1, 2, 3)
        kernel = self.pick((1, 1), (3, 3), (3, 3), (2, 2), (1, 5), (7, 1), (1, 35))
        group = self.pick(1, 1, channels, math.gcd(2, channels))
        if (padding := self._window(x, kernel, dilation)) is None:
            return None
        strides = self.pick([1, 1], [1, 1], [2, 2], [1, 2], [9, 9] if "pads" in padding else [1, 1])
        count = group * self.pick(1, 2, 4)
        return self.net.conv(x, count, kernel, group, strides=strides, dilations=[dilation] * 2, **padding)

    def layer_shared_conv(self, x):
        channels = dims(x)[1]
        if channels not in self.shared:
            self.shared[channels] = self.net.editor.constant(self.net.weights(channels, channels, 3, 3))
        return self.net.Conv(x, self.shared[channels], pads=[1] * 4)

    def layer_deconv(self, x):
        kernel, stride, pad, extra = self.pick((2, 2, 0, 0), (4, 2, 1, 0), (3, 2, 1, 1), (3, 1, 1, 0), (3, 2, 0, 1))
        channels = dims(x)[1]
        group = self.pick(1, 1, channels)
        count = self.pick(1, 2)
        weights, bias = self.net.weights(channels, count, kernel, kernel), self.net.weights(count * group)
        geometry = {"strides": [stride] * 2, "pads": [pad] * 4, "output_padding": [extra] * 2}
        return self.net.ConvTranspose(x, weights, self.pick(bias, None), group=group, **geometry)

    def layer_pool(self, x):
        kernel, stride = self.pick((2, 2), (3, 3), (1, 3), (5, 5), (9, 9), (13, 13)), self.pick(1, 2)
        if (padding := self._window(x, kernel)) is None:
            return None
        counts = self.pick(0, 1)
        if self.opset >= 10 and "pads" in padding and not counts and self.chance(0.3):
            padding |= (
                {"ceil_mode": 1, "pads": [0] * 4} if min(dims(x)[2:]) >= max(kernel) > min(kernel) - 1 > 0 else {}
            )
        if self.chance(0.5):
            return self.net.MaxPool(x, kernel_shape=kernel, strides=[stride] * 2, **padding)
        return self.net.AveragePool(x, kernel_shape=kernel, strides=[stride] * 2, count_include_pad=counts, **padding)

    def layer_activation(self, x):
        kinds = ("Relu", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "Abs", "Neg", "HardSigmoid", "Identity", "Dropout")
        return self.net.editor.add(self.pick(*kinds, *["HardSwish"] * (self.opset >= 14)), x)

    def layer_clip(self, x):
        low, high = self.pick((0.0, 6.0), (-1.0, 1.0), (0.0, 0.5), (-0.5, 200.0))
        return self.add("Clip", x, 11, min=low, max=high)

    def layer_gate(self, x):
        return self.net.Mul(x, self.pick(self.net.Sigmoid, self.net.HardSigmoid)(x))

    def layer_squeeze_and_excite(self, x):
        gate = self.net.Sigmoid(self.net.conv(self._pooled(x), self.pick(dims(x)[1], dims(x)[1], 1)))
        return self.net.Mul(*[x, gate][:: self.pick(1, -1)])

    def layer_norm(self, x):
        return self.net.batch_norm(x) if self.chance(0.8) else self.net.LRN(x, size=self.pick(3, 5), alpha=0.1)

    def layer_constant(self, x):
        shape = self.pick((), (1,), (dims(x)[1], 1, 1), (1, dims(x)[1], 1, 1), dims(x)[1:], dims(x)[3:])
        numbers = np.asarray(self.random.uniform(0.5, 1.5, shape) * self.pick(1, -1))
        kind = self.pick("Add", "Sub", "Mul", "Div", "PRelu")
        return self.net.editor.add(kind, *[x, numbers][:: 1 if kind in ("Div", "PRelu") else self.pick(1, -1)])

    def layer_binary(self, x):
        others = [y for y in self.values if dims(y) == dims(x) and y is not x] or [self.net.Tanh(x)]
        kind = self.pick("Add", "Add", "Sum", "Sub", "Mul", "Max", "Min", "Mean")
        third = [self.pick(x, *others)] * (kind in ("Sum", "Max", "Mean") and self.chance(0.5))
        return self.net.editor.add(kind, x, self.pick(*others), *third)

    def layer_concat(self, x):
        others = [y for y in self.values if dims(y)[2:] == dims(x)[2:]]
        return self.net.Concat(x, *(self.pick(*others) for _ in range(self.pick(0, 1, 1, 2))), axis=1)

    def layer_slice(self, x):
        axis = self.pick(1, 1, 2, 3)
        if (length := dims(x)[axis]) < 2:
            return None
        if self.chance(0.5):
            start, end = self.pick((1, 2**31), (0, -1))
            step = {"steps": [self.pick(1, 2)]} if self.opset >= 10 else {}
            return self.add("Slice", x, 10, starts=[start], ends=[end], axes=[axis], **step)
        sizes = [length // 2, length - length // 2]
        inputs, stated = ([x, sizes], {}) if self.opset >= 13 else ([x], {"split": sizes})
        *rest, last = self.net.editor.add_node("Split", inputs, {"axis": axis, **stated}, outputs=2).outputs
        self.values += rest
        return last

    def layer_pad(self, x):
        top, left, bottom, right = (self.pick(0, 1, 2) for _ in range(4))
        return self.add("Pad", x, 11, pads=[0, 0, top, left, 0, 0, bottom, right])

    def layer_resize(self, x):
        factor, mode = self.pick(2, 2, 3), self.pick("nearest", "linear")
        scales = np.array([1, 1, factor, factor], np.float32)
        if self.opset < 11:
            return self.net.editor.add("Upsample" if self.opset == 9 else "Resize", x, scales)
        empty = None if self.opset >= 13 else np.zeros(0, np.float32)
        sizing = self.pick((scales,), (empty, (dims(x) * scales).astype(np.int64)))
        return self.net.Resize(x, empty, *sizing, mode=mode)

    def layer_blocks(self, x):
        _, channels, height, width = dims(x)
        if channels % 4 == 0 and self.chance(0.7):
            order = {"mode": self.pick("CRD", "DCR")} if self.opset >= 11 else {}
            return shuffle(self.net, x, 2) if self.chance(0.5) else self.net.DepthToSpace(x, blocksize=2, **order)
        return None if height % 2 or width % 2 else self.net.SpaceToDepth(x, blocksize=2)

    def layer_nhwc(self, x):
        y = self.net.Transpose(x, perm=[0, 2, 3, 1])
        y = self.net.MatMul(y, self.net.weights(4, dims(x)[1]).T) if self.chance(0.5) else y
        y = self.net.Relu(self.net.Add(y, self.net.weights(dims(y)[3])))
        return self.net.Transpose(self.net.Concat(y, y, axis=3) if self.chance(0.3) else y, perm=[0, 3, 1, 2])

    def layer_for_the_host(self, x):
        if self.chance(0.5):
            return None
        self.needs_host = True
        if self.chance(0.2):
            return self.net.InstanceNormalization(x, *self.random.uniform(0.5, 1, (2, dims(x)[1])), epsilon=0.1)
        return self.net.editor.add(self.pick("Atan", "Asinh"), x)

    def _pooled(self, x):
        if self.chance(0.3):
            return self.add("ReduceMean", x, 18, axes=self.pick([2, 3], [-1, -2] if self.opset >= 11 else [3, 2]))
        return self.pick(self.net.GlobalAveragePool, self.net.GlobalAveragePool, self.net.GlobalMaxPool)(x)

    def _flat(self, x):
        if self.chance(0.5):
            return self.net.Flatten(x)
        batch = self.add("Unsqueeze", self.net.Gather(self.net.Shape(x), np.array(0)), 13, axes=[0])
        flat = self.net.Reshape(x, self.pick([0, -1], self.net.Concat(batch, [-1], axis=0)))
        flat.shape = ir.Shape([dims(x)[0], math.prod(dims(x)[1:])])
        return flat

    def head_classifier(self, x):
        y = self._flat(self._pooled(x) if self.chance(0.6) else x)
        for _ in range(self.pick(1, 2)):
            y = self.pick(y, self.net.Tanh(y), self.net.batch_norm(y))
            weights, bias = self.net.weights(5, dims(y)[1]), self.net.weights(5)
            gemm = self.net.Gemm(y, weights, bias, transB=1, alpha=self.pick(1.0, 0.5), beta=self.pick(1.0, 2.0))
            y = self.pick(gemm, self.net.Add(bias, self.net.MatMul(y, weights.T)))
        return self.pick(y, self.net.Softmax(y, axis=1), self.net.Sigmoid(y))

    def head_view(self, x):
        y = self.pick(x, self.net.Transpose(x, perm=[0, 2, 3, 1]))
        return self.pick(y, self._flat(y), self.net.Identity(y), self.net.Reshape(y, [dims(y)[0], -1, dims(y)[3]]))

    def head_softmax(self, x):
        return self.net.Softmax(x, axis=self.pick(1, 3))

    def head_flat(self, x):
        y, other = self._flat(x), self._flat(self.pick(*self.values))
        y = self.net.Concat(y, other, axis=1) if dims(y)[1] + dims(other)[1] < 8000 and self.chance(0.5) else y
        return self.pick(self.net.Softmax(y), self.net.Add(y, self.net.Tanh(y)), self.net.batch_norm(y))

    def head_sequence(self, x):
        y = self.net.Reshape(x, [*dims(x)[:2], -1])
        y, axis = self.pick((y, 2), (self.net.Transpose(y, perm=[0, 2, 1]), 1))
        return self.add(self.pick("ReduceMean", "ReduceMax"), y, 18, {"keepdims": self.pick(0, 1)}, axes=[axis])

    def head_pooled(self, x):
        return self.add("Squeeze", self._pooled(x), 13, axes=[2, 3])


def input_shapes(model):
    """By name, those of the inputs that are not weights."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = (value for value in model.graph.input if value.name not in weights)
    return {value.name: [side.dim_value for side in value.type.tensor_type.shape.dim] for value in inputs}


def seeds(start, quick, slow, full):
    """`quick`, `slow` and `full` are counts."""
    ends = np.cumsum([start, quick, slow, full]).tolist()
    marks = ((), pytest.mark.slow, pytest.mark.full)
    runs = [range(*ends[index : index + 2]) for index in range(3)]
    return [pytest.param(run, marks=mark, id=str(run)) for run, mark in zip(runs, marks, strict=True) if run]
