"""Each repair mends the fault that it is for, as measured on other samples than it saw."""

import numpy as np
import pytest

from dla_toolkit.compiler.execute.session import node_session
from dla_toolkit.compiler.ir.query import activations, constant, dims, made_by
from dla_toolkit.compiler.numerics.qdq_insert import nearest_weights
from dla_toolkit.compiler.quantize.equalization.factors import from_levels
from dla_toolkit.compiler.quantize.objective.gradients import APPROXIMATE, load_backward
from dla_toolkit.compiler.quantize.weights.gptq import gptq_weights
from dla_toolkit.compiler.quantize.weights.sequential import FitData, round_layer, round_to_nearest
from dla_toolkit.compiler.rules.layers import OPERATORS
from dla_toolkit.loadable.manifest import RecipeFile
from dla_toolkit.measure import plain_sqnr_db
from tests.quantize import nets
from tests.quantize.nets import SAME, data, error_db, plans, quantized
from tests.tiny import Tiny


def repaired(model, samples=None, scored=None):
    """The decibels gained over plain calibration, and the plan."""
    samples = data(32) if samples is None else samples
    plain, job = plans(model, calibration_data=samples, repair=False), quantized(model, calibration_data=samples)
    nets.assert_obeys_the_hardware(job.plan.parts[0])
    return error_db(job.float_plan, job.plan, scored) - error_db(*plain, scored), job


@pytest.mark.parametrize("activation", ["Relu", "LeakyRelu", "HardSwish", "SiLU", "Relu6", "residual"])
def test_channels_of_unlike_range_are_equalized(activation):
    net, x = nets.start()
    uneven, undoing = nets.uneven_conv(net, net.Mul(x, 0.02) if activation == "Relu6" else x)
    special = {
        "SiLU": lambda y: nets.silu(net, y),
        "Relu6": lambda y: net.Clip(y, 0.0, 6.0),
        "residual": lambda y: net.Relu(net.Add(net.Relu(y), nets.uneven_conv(net, x)[0])),
    }
    gain_db, job = repaired(
        nets.finish(net, net.Conv((special.get(activation) or getattr(net, activation))(uneven), undoing))
    )
    assert gain_db > 10
    assert job.records.int8.calibration in ("cle", "cle+restructuring", "sparing cle")


def test_rare_large_values_are_clipped_where_that_is_the_lesser_error():
    net = Tiny()
    model = nets.finish(net, net.conv(net.input(1, 3, 64, 64), 4, 7))
    samples = np.float32(net.random.laplace(size=(96, 3, 64, 64)))
    samples[7, 0, 0, 0] = 30
    gain_db, job = repaired(model, samples[:80], samples[81:89])
    assert job.plan.parts[0].inputs[0].scale * 127 < 25
    assert gain_db > 0.3


def test_a_restructured_average_has_a_range_of_its_own():
    net, x = nets.start()
    edges = net.Relu(net.Conv(x, net.weights(16, 3, 1, 1) * np.float32([1, -1]).reshape(1, 1, 1, 2)))
    gain_db, job = repaired(nets.finish(net, net.conv(net.GlobalAveragePool(edges), 20)))
    assert gain_db > 3
    assert job.records.int8.restructured_layers


@pytest.mark.parametrize(("groups", "inputs"), [(1, 40), (1, 1300), (6, 9)])
def test_gptq_beats_nearest_rounding_on_correlated_inputs(groups, inputs):
    random = np.random.default_rng(0)
    weights = np.float32(random.standard_normal((groups * 4, inputs, 1, 1)))
    mixing = random.standard_normal((groups, inputs, inputs // 4))
    seen, unseen = (np.float32(mixing @ random.standard_normal((groups, inputs // 4, 3000))) for _ in range(2))
    result = gptq_weights(weights, seen, np.zeros((groups, 4, 3000), np.float32), 1e-3)
    exact, nearest, gptq = (
        each.reshape(groups, 4, -1) @ unseen for each in (weights, nearest_weights(weights, 0).real, result.real)
    )
    assert plain_sqnr_db(exact, gptq) > plain_sqnr_db(exact, nearest) + 3


@pytest.mark.parametrize("transposed", [False, True])
def test_biases_make_up_for_the_mean_error(transposed):
    net, x = nets.start()
    attributes = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
    y = net.ConvTranspose(x, net.weights(3, 5, 2, 2)) if transposed else net.conv(x, 5, 3, **attributes)
    node, inputs = y.producer(), [sample[None] + 20 for sample in data()]
    mean_errors = [
        np.abs(
            (node_session(node, each.constants())(inputs[:1])[0] - node_session(node)(inputs[:1])[0]).mean((0, 2, 3))
        ).sum()
        for each in (round_to_nearest(node), round_layer(node, inputs, None, 0.1, FitData()))
    ]
    assert mean_errors[1] < mean_errors[0] / 5


def test_sparse_weights_stay_sparse():
    net, x = nets.start()
    weights = net.weights(8, 8, 3, 3) * np.float32([1, 0, 0, 1] * 2).reshape(1, 8, 1, 1)
    plan = plans(nets.finish(net, net.Conv(net.conv(x, 8), weights, **SAME)), calibration_data=data())[1]
    last = [node for node in plan.parts[0].model.graph if node.op_type == "Conv"][-1]
    assert not constant(made_by(last.inputs[1], "DequantizeLinear").inputs[0])[weights == 0].any()


LAYERS = {
    "conv": lambda n, x, _: n.conv(x, 6, (3, 2), group=2, strides=[2, 3], dilations=[2, 1], pads=[1, 0, 0, 1]),
    "transposed": lambda n, x, _: n.ConvTranspose(x, n.weights(4, 3, 3, 3), strides=[2, 2]),
    "max pool": lambda n, x, _: n.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], **SAME),
    "average": lambda n, x, _: n.AveragePool(x, kernel_shape=[2, 3], strides=[2, 1], count_include_pad=1, **SAME),
    "resize": lambda n, x, _: n.Resize(x, None, np.float32([1, 1, 2, 3])),
    "slice": lambda n, x, _: n.Slice(x, [1, 2], [3, -1], [1, 3]),
    "concat": lambda n, x, y: n.Concat(x, y, axis=1),
    "norm": lambda n, x, _: n.batch_norm(x),
    "softmax": lambda n, x, _: n.Softmax(x, axis=1),
    "transpose": lambda n, x, _: n.Transpose(x, perm=[0, 2, 3, 1]),
    "reshape": lambda n, x, _: n.Reshape(x, [1, 8, 7, 4]),
    "split": lambda n, x, _: n.editor.add_node("Split", [x, [1, 3]], {"axis": 1}, outputs=2).outputs[0],
    "prelu": lambda n, x, _: n.PRelu(x, n.weights(4, 1, 1)),
    "clip": lambda n, x, _: n.Clip(x, 0.0, 1.0),
    **{op: lambda n, x, y, op=op: getattr(n, op)(x, y) for op in ("Add", "Sum", "Sub", "Mul", "Max", "Min")},
    **{op: lambda n, x, _, op=op: getattr(n, op)(x) for op in ("Relu", "LeakyRelu", "Sigmoid", "Tanh", "Abs")},
    "div": lambda n, x, _: n.Div(x, 2 + abs(n.weights(4, 1, 1))),
}
HOST_LAYERS = {
    **{op: lambda n, x, _, op=op: getattr(n, op)(x) for op in ("Exp", "Neg", "GlobalAveragePool")},
    **{op: lambda n, x, _, op=op: getattr(n, op)(x, axes=[1, -1], keepdims=0) for op in ("ReduceMean", "ReduceMax")},
    "sum": lambda n, x, _: n.ReduceSum(x, [2]),
    "square": lambda n, x, _: n.Pow(x, 2.0),
    "left product": lambda n, x, _: n.MatMul(n.weights(2, 7), x),
    "right product": lambda n, x, _: n.MatMul(x, n.weights(8, 3)),
}


def layer(name):
    net = Tiny()
    return (LAYERS | HOST_LAYERS)[name](net, net.input(1, 4, 7, 8), net.input(1, 4, 7, 8)).producer()


@pytest.mark.parametrize("name", LAYERS | HOST_LAYERS)
def test_gradients_agree_with_finite_differences(name):
    node, random = layer(name), np.random.default_rng(0)
    at, along, probes = (
        [np.float32(random.standard_normal(dims(value))) for value in values]
        for values in (activations(node), activations(node), node.outputs)
    )
    forward, probe = node_session(node), np.concatenate(probes, axis=1)
    gradients = load_backward(node)(
        probe, dict(zip([*activations(node), *node.outputs], at + forward(at), strict=True))
    )
    ends = [np.hstack(forward([x + step * dx for x, dx in zip(at, along, strict=True)])) for step in (-2e-5, 2e-5)]
    expected = np.vdot(probe, ends[1] - ends[0]) / 4e-5
    assert sum(map(np.vdot, gradients, along)) == pytest.approx(expected, abs=0.1, rel=0.01)


def test_every_operator_of_dla_has_a_checked_gradient_or_is_listed_as_approximate():
    assert set(OPERATORS) == {layer(name).op_type for name in LAYERS} | APPROXIMATE


def test_an_operator_with_no_gradient_is_named(caplog):
    net, x = nets.start()
    y, ones = net.Atan(x), np.ones(dims(x), np.float32)
    load_backward(y.producer())(ones, {x: ones, y: ones})
    assert "no gradient for Atan" in caplog.text


@pytest.mark.parametrize("level", np.linspace(3, 6, 7))
def test_a_flat_background_at_a_channels_peak_is_not_clipped(level):
    net, x = nets.start()
    inner = nets.named(net.Relu(net.Conv(x, np.eye(3, dtype=np.float32)[..., None, None])), "inner")
    samples = np.minimum(np.abs(data()), level)
    samples[:, :, :8] = level
    job = nets.quantized(nets.finish(net, net.conv(inner, 4, 3)), calibration_data=samples)
    (recipe,) = RecipeFile.from_bytes(job.recipes).recipes
    factors = from_levels(np.frombuffer(recipe.factor_levels.get("inner", bytes(3)), np.int8))
    assert level * factors.max() <= 127.5 * recipe.scales["inner"]
