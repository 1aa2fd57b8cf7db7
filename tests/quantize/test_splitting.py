"""Copies of a channel give its readers finer steps, and a build buys them where they are worth their time."""

import functools

import msgspec
import numpy as np
import pytest

from dla_toolkit import build_loadable, explain_layers, verify_loadable
from dla_toolkit.compiler.ir.query import dims
from dla_toolkit.compiler.numerics.int8_model import int8_policy
from dla_toolkit.compiler.quantize.recipe import QuantizedCandidate, suit
from dla_toolkit.compiler.retry.open_part import OpenPart
from dla_toolkit.compiler.rules import Target, verdict
from dla_toolkit.loadable.manifest import Recipe
from tests.quantize import nets
from tests.quantize.nets import SAME, data, error_db, named
from tests.tiny import Tiny


def recipe(scales, **copies):
    return Recipe(
        fp16_layers=(),
        fp16_io=("x", "y"),
        restructured_layers=(),
        factor_levels={},
        scales=scales,
        activation_shifts={},
        fuse_conv_add=False,
        channel_copies={name: bytes(counts) for name, counts in copies.items()},
    )


@pytest.mark.parametrize("copies", [2, 3, 4])
def test_copies_round_as_one_channel_with_that_many_times_the_steps(copies):
    net, x = nets.start()
    inner = named(net.Relu(named(net.conv(x, 4), "sums")), "inner")
    plan = nets.float_plan(nets.finish(net, named(net.conv(inner, 2), "y")))
    step, exact = 0.1, {"x": 0.04, "y": 0.01}
    split = QuantizedCandidate.of(plan, [recipe({**exact, "inner": step}, sums_layer=[copies] * 4)])
    finer = QuantizedCandidate.of(plan, [recipe({**exact, "inner": step / copies})])
    coarse = QuantizedCandidate.of(plan, [recipe({**exact, "inner": step})])
    assert [dims(node.outputs[0])[1] for node in split.rescaled.dla_nodes] == [4 * copies, 4 * copies, 2]
    assert error_db(finer.as_plan(), split.as_plan()) > error_db(finer.as_plan(), coarse.as_plan()) + 20


def test_copies_for_another_model_do_not_suit():
    plan = nets.float_plan(nets.residual())
    plain = msgspec.structs.replace(recipe(nets.RESIDUAL_SCALES), fp16_io=())
    assert suit([msgspec.structs.replace(plain, channel_copies={"branch_layer": bytes([2] * 8)})], plan)
    absurd = ({"branch_layer": bytes(counts)} for counts in ([2] * 9, [], [0] * 8, [2] * 7 + [255]))
    for copies in ({"gone": bytes([2] * 8)}, *absurd):
        assert not suit([msgspec.structs.replace(plain, channel_copies=copies)], plan)


def difference(net, x, name, activation):
    """The small difference of two large channels, which no factor or range can mend."""
    common, apart = (net.weights(4, dims(x)[1], 3, 3) / size for size in (1, 20))
    inner = activation(named(net.Conv(x, np.concatenate([common + apart, common - apart]), **SAME), name))
    return named(net.Conv(inner, np.float32(np.hstack([np.eye(4), -np.eye(4)]))[..., None, None]), f"{name}_apart")


def cancelling(activation=lambda net, x: net.Relu(x)):
    net, x = nets.start()
    return nets.finish(net, difference(net, x, "sums", functools.partial(activation, net)))


def widths(job):
    return {node.name: dims(node.outputs[0])[1] for node in job.plan.dla_nodes if node.op_type == "Conv"}


def test_a_narrow_tensor_gets_the_copies_that_cost_no_time():
    options = {"calibration_data": data(), "output_format": "chw32"}
    job = nets.quantized(cancelling(), **options)
    record = job.records.int8
    assert record.split_layers == ("sums_layer",)
    assert record.ms <= 1.15 * record.plain_ms
    nets.assert_obeys_the_hardware(job.plan.parts[0])
    assert error_db(job.float_plan, job.plan) > error_db(*nets.plans(cancelling(), repair=False, **options)) + 9


def test_a_loadable_with_copies_verifies_and_can_be_explained():
    loadable = build_loadable(cancelling(), target="virtual", precision="int8", calibration_data=data())
    assert loadable.manifest.int8.split_layers
    assert verify_loadable(loadable, cancelling(), data=data(4, seed=3))
    assert max(row.shape[1] for row in explain_layers(loadable, cancelling(), data(4, seed=3)).tensors) >= 32


def test_copies_stay_within_the_memory_pools():
    assert widths(nets.quantized(cancelling(), calibration_data=data()))["sums_layer"] == 64
    assert widths(nets.quantized(cancelling(), calibration_data=data(), local_dram=4096, sram=4096))["sums_layer"] == 32


def test_copies_stay_within_the_convolution_buffer():
    net = Tiny()
    x = net.input(1, 3, 8, 1024)
    y = difference(net, x, "sums", lambda x: net.AveragePool(net.Relu(x), kernel_shape=[8, 8], strides=[8, 8]))
    job = nets.quantized(nets.finish(net, y), calibration_data=data(8, shape=(3, 8, 1024)), max_ms=0.1)
    part = OpenPart.of(job.plan.parts[0]).part
    assert job.records.int8.split_layers
    assert {verdict(node, Target(policy=int8_policy(part))) for node in part.model.graph} == {"yes"}


def twice_cancelling():
    net, x = nets.start()
    return nets.finish(net, difference(net, difference(net, x, "a", net.Relu), "b", net.Relu))


def test_no_fp16_layer_is_bought_that_cancels_more_than_it_gains():
    job = nets.quantized(twice_cancelling(), calibration_data=data())
    assert min(widths(job)["a_layer"], widths(job)["b_layer"]) > 8
    assert error_db(job.float_plan, job.plan) > 15


def test_a_drop_that_the_default_build_meets_takes_no_longer():
    default, asked = (nets.quantized(twice_cancelling(), calibration_data=data(), max_drop=drop) for drop in (None, 2))
    assert asked.records.int8.ms <= default.records.int8.ms


@pytest.mark.parametrize("min_sqnr", [20, 25])
def test_copies_that_fp16_layers_cancel_are_not_recorded(min_sqnr):
    job = nets.quantized(twice_cancelling(), calibration_data=data(), min_sqnr=min_sqnr)
    assert "a_apart_layer" in job.records.int8.fp16_layers
    assert {name for name, width in widths(job).items() if width > 8} == set(job.records.int8.split_layers)
