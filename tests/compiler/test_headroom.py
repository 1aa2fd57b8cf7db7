"""With data, every sample is looked at, and a tensor that FP16 cannot hold is rescaled, moved or refused."""

import json
import logging

import numpy as np
import pytest

from dla_toolkit import Context, DoesNotFitError, InputError, build_loadable, prepare, verify_loadable
from dla_toolkit.measure import plain_sqnr_db
from tests.compiler.exports import parts_of
from tests.compiler.test_fp16_range import SHAPE, prepared, simulated_db
from tests.rewrites.speed_cases import silu
from tests.tiny import Tiny, run

PADS = {"pads": [1] * 4}
BRIGHT = 29


def data(count=40):
    """One sample, late in the data, is four times as bright as the others."""
    samples = np.random.default_rng(0).uniform(0, 60, (count, *SHAPE[1:])).astype(np.float32)
    samples[BRIGHT] *= 4
    return samples


def swelling(middle, gain=400.0):
    """Its second convolution's result is `gain` times as large as the other tensors."""
    net = Tiny()
    x = net.conv(net.input(*SHAPE), 16, 3, **PADS)
    large = net.Conv(x, net.weights(16, 16, 3, 3) * gain, **PADS)
    return net.model(net.conv(net.Conv(middle(net, large), net.weights(16, 16, 3, 3) / gain, **PADS), 32, 3, **PADS))


def residual(net, x):
    x = net.Relu(x)
    return net.Concat(*net.split(net.MaxPool(net.Add(x, net.conv(x, 16)), kernel_shape=[2, 2]), [8, 8])[::-1], axis=1)


@pytest.mark.parametrize("once", [False, True])
@pytest.mark.parametrize("middle", [lambda net, x: net.LeakyRelu(x), residual])
def test_an_overflow_in_one_late_sample_is_rescaled_away(middle, once):
    model, samples = swelling(middle), data()
    assert simulated_db(prepared(model), model, samples[BRIGHT][None]) < 0
    job = prepared(model, calibration_data=iter(samples) if once else samples)
    assert parts_of(job.plan) == "D"
    assert job.records.headroom.rescaled
    assert simulated_db(job, model, samples[BRIGHT][None]) > 55


def test_a_tensor_that_would_be_subnormal_is_scaled_up():
    net = Tiny()
    small = net.Conv(net.Conv(net.input(*SHAPE), net.weights(16, 16, 1, 1) / 1e3), net.weights(16, 16, 1, 1) / 1e3)
    model = net.model(net.Conv(net.Relu(small), net.weights(16, 16, 1, 1) * 1e4))
    samples = data() / 600
    assert simulated_db(prepared(model, accept_loss=True), model, samples[:1]) < 20
    assert simulated_db(prepared(model, calibration_data=samples), model, samples[:1]) > 55


@pytest.mark.parametrize("options", [{}, {"precision": "int8", "layer_precision": "*:fp16", "repair": False}], ids=str)
def test_what_cannot_be_rescaled_is_refused_by_layer_and_sample(options):
    with pytest.raises(DoesNotFitError, match=rf"reaches .* on sample {BRIGHT} .*'Conv_1'(.|\n)*allow_host") as error:
        prepared(swelling(silu), calibration_data=data(), **options)
    assert error.value.exit_status == 1
    assert prepared(swelling(silu), calibration_data=data(), accept_loss=True, **options).records.headroom.peak > 65504


@pytest.mark.parametrize(
    ("once", "options", "least_db"),
    [(False, {}, 55), (True, {}, 55), (False, {"precision": "int8", "layer_precision": "Mul:fp16"}, 20)],
    ids=str,
)
def test_what_cannot_be_rescaled_goes_to_the_host(once, options, least_db):
    model, samples = swelling(silu), data()
    job = prepared(model, calibration_data=iter(samples) if once else samples, allow_host=True, **options)
    assert parts_of(job.plan) == "DHD"
    assert job.options.layer_precision["Conv_1"] == "fp32"
    assert simulated_db(job, model, samples[BRIGHT][None]) > least_db


def test_int8_layers_need_no_headroom():
    job = prepared(swelling(residual), calibration_data=data(), precision="int8", repair=False)
    assert parts_of(job.plan) == "D"


def test_a_model_that_overflows_throughout_is_refused_for_that():
    net = Tiny()
    model = net.model(net.Conv(net.input(*SHAPE), net.weights(16, 16, 3, 3) * 400))
    with pytest.raises(DoesNotFitError, match=f"on sample {BRIGHT}"):
        prepared(model, calibration_data=data(), allow_host=True)


def test_the_most_extreme_sample_and_a_spread_of_others_are_held_out():
    samples = data(100)
    held_out = prepared(swelling(silu, 1.0), calibration_data=iter(samples)).samples.held_out
    places = [int(np.flatnonzero((samples == feeds["x"]).all(axis=(1, 2, 3)))[0]) for feeds in held_out]
    assert (len(set(places)), places[0], places[1]) == (8, BRIGHT, 0)
    assert max(places) > 85


def test_nan_in_the_data_is_named():
    samples = data()
    samples[7, 0, 0, 0] = np.nan
    with pytest.raises(InputError, match="sample 7"):
        prepared(swelling(silu, 1.0), calibration_data=samples)


def test_the_headroom_is_reported_and_the_rescaled_loadable_verifies(tmp_path, caplog):
    model, samples = swelling(residual), data()
    with caplog.at_level(logging.INFO):
        folder = prepare(model, tmp_path / "prepared", calibration_data=samples)
    record = json.loads((folder / "plan.json").read_text())["record"]["headroom"]
    assert record["samples"] == 40
    assert 65504 / 16 < record["peak"] <= 65504 / 2
    assert "FP16's headroom on 40 samples" in caplog.text
    loadable, bright = build_loadable(folder, target="virtual"), samples[BRIGHT][None]
    with Context(loadable) as context:
        assert plain_sqnr_db(run(model, {"x": bright})[0], context.submit(bright)) > 55
    assert verify_loadable(loadable, model, data=bright).passed
