"""A model with many norms is one loadable, which is right in FP16 whatever the size of its features."""

import numpy as np
import onnx_ir as ir
import pytest

import dla_toolkit
from dla_toolkit.compiler.ir.query import dims
from dla_toolkit.measure import sqnr_db
from tests.compiler.exports import fit, fit_and_compare, parts_of, run_original
from tests.tiny import Tiny

MANY = 8


def layer(net, x):
    y = net.Transpose(x, perm=[0, 2, 3, 1])
    return net.Transpose(net.LayerNormalization(y, np.ones(dims(x)[1]), epsilon=1e-6), perm=[0, 3, 1, 2])


def group(net, x):
    grouped = net.Reshape(x, [0, 4, -1])
    return net.Reshape(net.InstanceNormalization(grouped, np.ones(4), np.zeros(4)), dims(x))


def instance(net, x):
    return net.InstanceNormalization(x, np.ones(dims(x)[1]), np.zeros(dims(x)[1]))


def spelt_by_pytorch(net, x):
    centred = net.Sub(x, net.ReduceMean(x, axes=[1]))
    return net.Div(centred, net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), axes=[1]), 1e-6)))


def spelt_with_a_reciprocal(net, x):
    mean = net.ReduceMean(x, axes=[-1, -2])
    centred = net.Sub(x, mean)
    variance = net.ReduceMean(net.Mul(centred, centred), axes=[2, 3])
    return net.Mul(net.Reciprocal(net.Sqrt(net.Add(1e-3, variance))), net.Sub(x, mean))


def network(norm, count=MANY, channels=16):
    net = Tiny()
    x = net.input(1, channels, 6, 6)
    for _ in range(count):
        x = net.Add(x, net.conv(norm(net, x), channels, 3, pads=[1] * 4))
    return ir.to_proto(net.model(x))


@pytest.mark.parametrize("norm", [layer, group, instance, spelt_by_pytorch, spelt_with_a_reciprocal])
def test_many_norms_are_one_loadable_and_a_few_are_the_hosts(norm):
    assert parts_of(fit_and_compare(network(norm))) == "D"
    assert dla_toolkit.check(network(norm, MANY - 1)).needs_host
    assert dla_toolkit.check(network(norm), exact=True).needs_host


@pytest.mark.parametrize("norm", [group, instance])
def test_many_norms_of_a_volume_are_one_loadable(norm):
    net = Tiny()
    x = net.input(1, 8, 2, 4, 4)
    for _ in range(MANY):
        x = net.Add(x, norm(net, net.conv(x, 8)))
    assert parts_of(fit_and_compare(ir.to_proto(net.model(x)))) == "D"


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "channels"), [(layer, 16), (layer, 1024), (group, 32), (instance, 8)])
def test_any_magnitude_that_fp16_holds_is_normalized(norm, channels):
    net = Tiny()
    x = net.input(1, channels, 8, 8)
    model = ir.to_proto(net.model(net.Concat(*(norm(net, x) for _ in range(MANY)), axis=1)))
    noise = np.random.default_rng(0).standard_normal(dims(x))
    lone = noise / 1000 + (np.arange(noise.size).reshape(noise.shape) == 70)
    with dla_toolkit.Context(dla_toolkit.build_loadable(model)) as context:
        for pattern in (noise / 5, lone, np.sign(noise) / 2):
            for peak in (1e-2, 1.0, 300.0, 60000.0):
                features = (pattern * peak).astype(np.float16).astype(np.float32)
                (expected,) = run_original(model, {"x": features}).values()
                assert sqnr_db(expected, context.submit(features)) > 45, peak
        assert not context.submit(np.zeros(dims(x), np.float32)).any()


def test_in_int8_the_norms_and_the_layers_that_feed_them_stay_in_fp16():
    data = np.random.default_rng(0).standard_normal((4, 16, 6, 6)).astype(np.float32)
    (part,) = fit(network(layer), precision="int8", calibration_data=data).parts
    in_int8 = [node for node in part.model.graph if node.name not in part.fp16_layers]
    assert sorted(node.op_type for node in in_int8) == ["Add"] + ["Conv"] * MANY


def test_a_norm_whose_variance_fp16_cannot_hold_stays_on_the_host():
    def tiny_epsilon(net, x):
        return net.InstanceNormalization(x, np.ones(16), np.zeros(16), epsilon=1e-12)

    report = dla_toolkit.check(network(tiny_epsilon))
    assert report.needs_host
    assert "epsilon too small" in str(report)
