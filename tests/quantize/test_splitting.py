"""Copies of a channel give its readers finer steps, and a build buys them where they are worth their time."""

import msgspec
import numpy as np
import pytest

from dla_toolkit import build_loadable, explain_layers, verify_loadable
from dla_toolkit.compiler.ir.query import dims
from dla_toolkit.compiler.quantize.recipe import QuantizedCandidate, suit
from dla_toolkit.loadable.manifest import Recipe
from tests.quantize import nets
from tests.quantize.nets import SAME, data, error_db, named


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
    for copies in ({"branch_layer": bytes([2] * 9)}, {"gone": bytes([2] * 8)}):
        assert not suit([msgspec.structs.replace(plain, channel_copies=copies)], plan)


def cancelling():
    """Its result is the small difference of two large channels, which no factor or range can mend."""
    net, x = nets.start()
    common, apart = net.weights(4, 3, 3, 3), net.weights(4, 3, 3, 3) / 20
    inner = net.Relu(named(net.Conv(x, np.concatenate([common + apart, common - apart]), **SAME), "sums"))
    return nets.finish(net, net.Conv(inner, np.float32(np.hstack([np.eye(4), -np.eye(4)]))[..., None, None]))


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
