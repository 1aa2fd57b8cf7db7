"""What FP16 cannot hold stays off the DLA, or is rescaled. ONNX Runtime on the untouched model is the judge."""

import numpy as np
import onnx_ir as ir
import pytest

from dla_toolkit import DoesNotFitError, InputError, check
from dla_toolkit.compiler import pipeline
from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.ir.query import dims
from dla_toolkit.compiler.numerics.simulate import simulated
from dla_toolkit.measure import plain_sqnr_db
from tests.compiler.exports import operators, parts_of
from tests.stages import run_until
from tests.tiny import Tiny, run

SHAPE = (1, 16, 6, 6)


def square(net, x, spelling):
    return [lambda: net.Pow(x, 2.0), lambda: net.Mul(x, x), lambda: net.Mul(net.Abs(x), net.Abs(x))][spelling % 3]()


def mean(net, x, axes, spelling):
    if spelling % 2:
        return net.ReduceMean(x, axes=axes)
    return net.Div(net.ReduceSum(x, axes), float(np.prod([dims(x)[axis] for axis in axes])))


def guarded(net, x, epsilon, spelling):
    return getattr(net, ("Add", "Max", "Clip")[spelling % 3])(x, epsilon)


def over_root(net, x, variance, spelling):
    return [
        lambda: net.Div(x, net.Sqrt(variance)),
        lambda: net.Mul(x, net.Reciprocal(net.Sqrt(variance))),
        lambda: net.Mul(x, net.Pow(variance, -0.5)),
        lambda: net.Mul(net.Div(1.0, net.Sqrt(variance)), x),
    ][spelling % 4]()


def layer_norm(net, x, axes, epsilon, s):
    centred = net.Sub(x, mean(net, x, axes, s[0]))
    return rms_norm(net, centred, axes, epsilon, s)


def rms_norm(net, x, axes, epsilon, s):
    return over_root(net, x, guarded(net, mean(net, square(net, x, s[1]), axes, s[2]), epsilon, s[3]), s[4])


def group_norm(net, x, axes, epsilon, s):
    return net.Reshape(layer_norm(net, net.Reshape(x, [1, 4, -1]), [2], epsilon, s), list(dims(x)))


def moments_norm(net, x, axes, epsilon, s):
    """TensorFlow's, with the variance as a difference of means."""
    average = mean(net, x, axes, s[0])
    variance = net.Sub(mean(net, square(net, x, s[1]), axes, s[2]), square(net, average, s[3]))
    gain = net.Reciprocal(net.Sqrt(net.Add(net.Relu(variance), epsilon)))
    return net.Add(net.Mul(x, gain), net.Sub(0.5, net.Mul(average, gain)))


def l2_norm(net, x, axes, epsilon, s):
    length = net.ReduceL2(x, axes=axes) if s[0] % 2 else net.Sqrt(net.ReduceSum(square(net, x, s[1]), axes))
    return net.Div(x, net.Expand(guarded(net, length, epsilon, s[3]), list(dims(x))))


def l1_norm(net, x, axes, epsilon, s):
    return net.Div(x, guarded(net, net.ReduceSum(net.Abs(x), axes), epsilon, s[3]))


def divisive_norm(net, x, axes, epsilon, s):
    energy = net.Conv(square(net, x, s[1]), np.abs(net.weights(16, 16, 1, 1)))
    return over_root(net, x, net.Add(energy, epsilon), s[4])


def cosine(net, x, axes, epsilon, s):
    other = net.Conv(x, net.weights(16, 16, 1, 1))
    lengths = net.Mul(net.ReduceL2(x, axes=[1]), net.ReduceL2(other, axes=[1]))
    return net.Div(net.ReduceSum(net.Mul(x, other), [1]), guarded(net, lengths, epsilon, s[3]))


NORMS = [layer_norm, rms_norm, group_norm, moments_norm, l2_norm, l1_norm, divisive_norm, cosine]


def around(middle, seed=0, gain=1.0):
    """Convolutions heavy enough to be worth a loadable, before and after."""
    net = Tiny(seed)
    features = net.Conv(net.input(*SHAPE), net.weights(16, 16, 3, 3) * gain, pads=[1] * 4)
    return net.model(net.conv(middle(net, features), 32, 3, pads=[1] * 4))


def prepared(model, **options):
    return run_until(pipeline.choose_formats, model, **options)


def simulated_db(job, model, x):
    got = PlanRunner(simulated(job.plan))({"x": x})[model.graph.outputs[0].name]
    return plain_sqnr_db(run(model, {"x": x})[0], got)


def rules_of(report):
    return {finding.rule for finding in report.findings}


def on_dla(plan):
    return [op for part in plan.dla_graphs for op in operators(part.model)]


@pytest.mark.parametrize("seed", [*range(16), *(pytest.param(s, marks=pytest.mark.full) for s in range(16, 400))])
def test_a_random_norm_is_right_over_the_whole_range_of_inputs(seed):
    random = np.random.default_rng(seed)
    axes, epsilon = [[1], [2, 3], [1, 2, 3]][random.integers(3)], float(random.choice([1e-12, 1e-8, 1e-6, 1e-5]))
    spelling = random.integers(12, size=5).tolist()
    model = around(lambda net, x: NORMS[seed % len(NORMS)](net, x, axes, epsilon, spelling), seed, gain=0.25)
    assert any(rule.startswith("fp16-") for rule in rules_of(check(model)) - {"fp16-div-pow"})
    job = prepared(model, allow_host=True)
    for peak in (1e-3, 1.0, 255.0, 65504.0):
        assert simulated_db(job, model, random.uniform(-peak, peak, SHAPE).astype(np.float32)) > 40, peak
    assert simulated_db(job, model, np.zeros(SHAPE, np.float32)) > 40


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("norm", [layer_norm, group_norm, moments_norm, l1_norm])
def test_a_chain_goes_to_the_host_whole(norm, precision):
    model = around(lambda net, x: norm(net, x, [1], 1e-6, [1, 1, 1, 0, 0]))
    job = run_until(pipeline.assemble, model, precision=precision, allow_host=True)
    assert (parts_of(job.float_plan), on_dla(job.float_plan)) == ("DHD", ["Conv", "Conv"])


@pytest.mark.parametrize("options", [{}, {"precision": "int8"}, {"no_check": True}], ids=str)
def test_a_variance_that_dla_has_the_layers_for_is_refused_by_its_cause(options):
    def variance(net, x):
        left, right = (net.Sub(x, net.ReduceMean(x, axes=[2, 3])) for _ in range(2))
        return net.GlobalAveragePool(net.Mul(left, right))

    assert not (report := check(around(variance), **options))
    assert "fp16-squares" in rules_of(report)
    with pytest.raises(DoesNotFitError, match=r"fp16-squares(.|\n)*a square"):
        prepared(around(variance), **options)


@pytest.mark.parametrize(
    "activation",
    [
        lambda net, x: net.Pow(net.Relu(x), 2.0),
        lambda net, x: net.GlobalAveragePool(net.Pow(net.Sigmoid(x), 2.0)),
        lambda net, x: net.GlobalAveragePool(net.Mul(x, net.conv(x, 16))),
        lambda net, x: net.GlobalAveragePool(net.Mul(x, net.Sigmoid(x))),
        lambda net, x: net.Add(x, 1e-12),
    ],
)
def test_activations_and_gates_stay_in_one_loadable(activation):
    assert check(around(activation))


@pytest.mark.parametrize("spelling", range(3))
def test_a_guard_before_a_logarithm_survives(spelling):
    net = Tiny()
    counts = net.Relu(net.Conv(net.input(*SHAPE), np.sign(net.weights(16, 16, 3, 3))))  # Exact in FP16, and often 0.
    model = net.model(net.Log(guarded(net, counts, 1e-12, spelling)))
    assert "fp16-guard" in rules_of(check(model))
    x = np.random.default_rng(0).integers(0, 2, SHAPE).astype(np.float32)
    assert simulated_db(prepared(model, allow_host=True), model, x) > 80


def test_a_guard_before_a_power_stays_with_its_chain():
    model = around(lambda net, x: net.Div(x, net.Pow(net.GlobalAveragePool(net.Pow(net.Clip(x, 1e-9), 3.0)), 1 / 3)))
    assert on_dla(run_until(pipeline.assemble, model, allow_host=True).float_plan) == ["Conv", "Conv"]


@pytest.mark.parametrize(
    "gate", [lambda net, x: net.MaxPool(net.Sigmoid(x), kernel_shape=[2, 2]), lambda net, x: net.Softmax(x, axis=1)]
)
def test_the_logarithm_of_a_probability_is_finite(gate):
    model = around(lambda net, x: net.Log(gate(net, x)), gain=0.25)
    x = np.random.default_rng(0).uniform(-50, 50, SHAPE).astype(np.float32)
    assert simulated_db(prepared(model, allow_host=True), model, x) > 40


def integer_model(dtype, start):
    net = Tiny()
    x = net.Cast(net.input(*SHAPE, dtype=dtype), to=ir.DataType.FLOAT)
    return net.model(net.conv(net.Relu(net.conv(start(net, x), 16, 3, pads=[1] * 4)), 32, 3))


@pytest.mark.parametrize(
    ("dtype", "low", "high", "start"),
    [
        (ir.DataType.UINT16, 65000, 65535, lambda net, x: net.Div(x, 65535.0)),
        (ir.DataType.UINT16, 65000, 65535, lambda net, x: net.Conv(x, net.weights(16, 16, 1, 1) / 65535)),
        (ir.DataType.UINT16, 29990, 30010, lambda net, x: net.Sub(net.Mul(x, 0.01), 300.0)),
        (ir.DataType.INT16, 29990, 30010, lambda net, x: net.Div(net.Sub(x, 30000.0), 10.0)),
        (ir.DataType.INT32, 0, 10**7, lambda net, x: net.Mul(net.Mul(x, 0.5), 1e-6)),
    ],
)
def test_wide_integers_are_scaled_before_they_become_fp16(dtype, low, high, start):
    model = integer_model(dtype, start)
    assert not (report := check(model))
    assert "fp16-integers" in rules_of(report)
    x = np.random.default_rng(0).integers(low, high, SHAPE, endpoint=True).astype(dtype.numpy())
    x.flat[0] = high
    assert simulated_db(prepared(model, allow_host=True), model, x) > 50


def test_integers_that_fp16_can_take_need_no_host():
    assert check(integer_model(ir.DataType.UINT8, lambda net, x: net.Sub(x, 128.0)))
    assert check(integer_model(ir.DataType.INT16, lambda net, x: net.Div(x, 32768.0)))


def test_features_as_large_as_a_16_bit_input_never_reach_the_dla():
    model = integer_model(ir.DataType.UINT16, lambda net, x: net.Mul(x, 4.0))
    assert not check(model, allow_host=True)


def pinnable():
    return around(lambda net, x: net.conv(net.Relu(x), 16, 3, pads=[1] * 4))


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_layer_pinned_to_fp32_runs_on_the_host(precision):
    data = np.random.default_rng(0).standard_normal((4, *SHAPE[1:]), np.float32)
    options = {"precision": precision, "layer_precision": ["Conv_*:fp32", f"Conv_2:{precision}"], "repair": False}
    assert rules_of(report := check(pinnable(), **options)) == {"fp32-layer"}
    assert not report
    job = prepared(pinnable(), allow_host=True, calibration_data=data, **options)
    assert parts_of(job.plan) == "DHD"
    assert [node.name for node in job.plan.parts[1].model.graph] == ["Conv_1"]
    assert simulated_db(job, pinnable(), data[:1]) > 25


def test_an_fp32_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(InputError, match="matches no layer"):
        check(pinnable(), layer_precision="head*:fp32", allow_host=True)


@pytest.mark.parametrize("options", [{}, {"no_check": True}], ids=str)
@pytest.mark.parametrize(
    "layer",
    [
        lambda net, x: net.Conv(x, net.weights(16, 16, 1, 1) * 1e6),
        lambda net, x: net.Concat(x, np.full(SHAPE, -1e9), axis=1),
        lambda net, x: net.BatchNormalization(net.Relu(x), *np.outer([1, 1e6, 0, 1], np.ones(16))),
    ],
)
def test_a_constant_beyond_fp16_is_never_left_to_tensorrt(layer, options):
    with pytest.raises(DoesNotFitError, match="fp16-range"):
        prepared(around(layer), **options)


@pytest.mark.parametrize("gain", [1e-5, 1e-7, 1e-8])
def test_weights_under_fp16s_range_keep_their_digits(gain):
    net = Tiny()
    model = net.model(net.Relu(net.Conv(net.input(*SHAPE), net.weights(16, 16, 3, 3) * gain)))
    x = np.random.default_rng(0).uniform(0, 60000, SHAPE).astype(np.float32)
    job = prepared(model, accept_loss=True)  # On noise of about 1, its whole result is under FP16's range.
    assert simulated_db(job, model, x) > 55
