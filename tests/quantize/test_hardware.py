"""Whatever the model and the method, the result is one that DLA can hold, and computes what the float model does."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dla_toolkit import Context, build_loadable
from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.ir.query import dims
from dla_toolkit.compiler.ir.serialization import serialize
from dla_toolkit.compiler.numerics.int8_model import int8_policy, stored_as_int8, with_unstored_scales
from dla_toolkit.compiler.numerics.qdq_insert import round_tensor
from dla_toolkit.compiler.numerics.qdq_strip import strip_qdq
from dla_toolkit.compiler.quantize.equalization.factors import FIXED, can_be_shifted, channel_classes
from dla_toolkit.compiler.quantize.equalization.restructure import restructured
from dla_toolkit.compiler.quantize.recipe import QuantizedCandidate
from dla_toolkit.compiler.quantize.weights.sequential import FitData
from dla_toolkit.loadable.manifest import Recipe, RecipeFile
from dla_toolkit.measure import sqnr_db
from tests.quantize import nets
from tests.quantize.nets import SAME, assert_obeys_the_hardware, data, error_db, plans, quantized, scales_of
from tests.tiny import Tiny

BLOCKS = {
    "relu": lambda n, x: n.Relu(n.conv(x, 8, 3, **SAME)),
    "leaky": lambda n, x: n.LeakyRelu(n.conv(x, 8, 3, group=2, **SAME), alpha=0.1),
    "prelu": lambda n, x: n.PRelu(n.conv(x, 8), n.weights(8, 1, 1)),
    "depthwise": lambda n, x: n.HardSwish(n.conv(x, 8, 3, group=8, **SAME)),
    "silu": lambda n, x: nets.silu(n, n.conv(x, 8)),
    "sigmoid gate": lambda n, x: nets.excited(n, x, n.Sigmoid),
    "hard gate": lambda n, x: nets.excited(n, x, n.HardSigmoid),
    "gated residual": lambda n, x: n.Add(x, n.Mul(x, n.Sigmoid(n.conv(x, 8)))),
    "tanh gate": lambda n, x: n.Mul(n.Tanh(n.conv(x, 8)), n.Sigmoid(n.conv(x, 8))),
    "product": lambda n, x: n.Mul(n.Conv(x, 30 * n.weights(8, 8, 1, 1)), n.Conv(x, n.weights(8, 8, 1, 1) / 30)),
    "residual": lambda n, x: n.Relu(n.Add(n.conv(x, 8, 3, dilations=[2, 2], pads=[2] * 4), x)),
    "difference": lambda n, x: n.Max(n.Sub(n.conv(x, 8), x), x),
    "pools": lambda n, x: n.AveragePool(n.MaxPool(x, kernel_shape=[3, 3], **SAME), kernel_shape=[2, 2]),
    "halves": lambda n, x: n.Concat(n.Relu(n.conv((h := n.split(x, [3, 5]))[1], 5)), h[0], axis=1),
    "slice": lambda n, x: n.conv(n.Slice(x, [2], [6], [1]), 8),
    "norm": lambda n, x: n.Relu(n.batch_norm(n.Abs(x))),
    "up and down": lambda n, x: n.conv(n.ConvTranspose(x, n.weights(8, 6, 2, 2), strides=[2, 2]), 8, 2, strides=[2, 2]),
    "resize": lambda n, x: n.conv(n.Resize(x, None, np.float32([1, 1, 2, 2]), mode="linear"), 8, 2, strides=[2, 2]),
}
WITH_CLIP = {**BLOCKS, "relu6": lambda n, x: n.Clip(n.Conv(x, 3 * n.weights(8, 8, 1, 1)), 0.0, 6.0)}


def chain(names, seed=0, with_head=True):
    net, x = nets.start(seed)
    x = net.conv(x, 8)
    for name in names:
        x = WITH_CLIP[name](net, x)
    return nets.finish(net, net.conv(x, 4) if with_head else x)


@pytest.mark.parametrize("name", WITH_CLIP)
def test_each_kind_of_block(name):
    job = quantized(chain([name]), calibration_data=data(8))
    float_plan, plan = job.float_plan, job.plan
    assert_obeys_the_hardware(plan.parts[0])
    assert job.records.int8.fp16_layers == []
    assert error_db(float_plan, plan, data(8)) > 20


@pytest.mark.slow
@given(st.lists(st.sampled_from(list(WITH_CLIP)), min_size=2, max_size=3), st.booleans(), st.booleans())
def test_random_chains(names, repair, with_head):
    float_plan, plan = plans(chain(names, with_head=with_head), calibration_data=data(6), repair=repair)
    assert_obeys_the_hardware(plan.parts[0])
    assert error_db(float_plan, plan, data(6)) > 10


@given(st.lists(st.sampled_from(list(BLOCKS)), min_size=1, max_size=3), st.booleans(), st.integers(0, 99))
def test_any_factors_ranges_and_copies_leave_the_float_model_as_it_was(names, with_head, seed):
    float_plan = nets.float_plan(chain(names, seed, with_head))
    random, part, fp16_gates = np.random.default_rng(seed), float_plan.parts[0], seed % 3 == 1
    layers = tuple(node.name for node in part.model.graph if random.random() < 0.5)
    changed = restructured(part, layers, fp16_gates=fp16_gates)
    classes = channel_classes(changed)
    levels = random.integers(-16, 16, max(numbers.max() for numbers in classes.values()) + 1, dtype=np.int8)
    levels[FIXED] = 0
    recipe = Recipe(
        fp16_layers=(),
        fp16_io=(),
        restructured_layers=layers,
        factor_levels={value.name: levels[numbers].tobytes() for value, numbers in classes.items() if numbers.any()},
        scales={value.name: 10 ** random.uniform(-3, 0) for value in stored_as_int8(changed)},
        activation_shifts={v.name: 0.2 for v in stored_as_int8(changed) if can_be_shifted(v)},
        fuse_conv_add=False,
        fp16_gates=fp16_gates,
        channel_copies={
            node.name: random.integers(1, 4, dims(node.outputs[0])[1], np.uint8).tobytes()
            for node in part.model.graph
            if node.op_type == "Conv" and node.attributes.get_int("group", 1) == 1 and random.random() < 0.5
        },
    )
    candidate = QuantizedCandidate.of(float_plan, [recipe])
    assert error_db(float_plan, candidate.rescaled, data(2)) > 70
    assert_obeys_the_hardware(candidate.with_weights("nearest", FitData()).as_plan().parts[0])


@pytest.mark.parametrize("gate", ["Sigmoid", "HardSigmoid"])
@pytest.mark.parametrize("size", [0.01, 1, 300])
@pytest.mark.parametrize("at_edges", [False, True])
def test_a_gate_keeps_its_precision_beside_any_range(gate, size, at_edges):
    net, x = nets.start()
    gated = x if at_edges else net.Conv(x, net.weights(3, 3, 1, 1))
    y = net.Mul(gated, getattr(net, gate)(net.Conv(x, net.weights(3, 3, 1, 1) / size)))
    model = nets.finish(net, y if at_edges else net.Conv(y, net.weights(3, 3, 1, 1)))
    float_plan, plan = plans(model, calibration_data=data() * size, repair=False)
    assert_obeys_the_hardware(plan.parts[0])
    assert error_db(float_plan, plan, data() * size) > 26


def test_the_sigmoid_of_silu_is_not_rounded_but_tensorrt_gets_a_range_for_it():
    net, x = nets.start()
    before = nets.named(net.conv(x, 8), "before")
    model = nets.finish(net, net.conv(net.Mul(before, nets.named(net.Sigmoid(before), "gate")), 4))
    (part,) = plans(model, calibration_data=data(), repair=False)[1].parts
    stripped = part.model
    scales = strip_qdq(stripped)
    assert "gate" not in scales
    assert with_unstored_scales(stripped, scales, int8_policy(part))["gate"] == scales["before"]


def test_fusing_a_convolution_into_an_add_is_an_option():
    assert "branch" in scales_of(plans(nets.residual(), calibration_data=data(), repair=False)[1])
    job = quantized(nets.residual(), calibration_data=data(), repair=False, fuse_conv_add=True)
    plan = job.plan
    assert "branch" not in scales_of(plan)
    assert RecipeFile.from_bytes(job.recipes).calibration_cache["branch"] == 1.0


def test_no_scale_is_one_by_accident(tmp_path):
    samples = data()
    samples[0, 0, 0, 0] = 127
    assert scales_of(plans(nets.residual(), calibration_data=samples, repair=False)[1])["x"] != 1
    cache = nets.write_cache(tmp_path, {**nets.RESIDUAL_SCALES, "pooled": 1.0})
    assert scales_of(plans(nets.residual(), calibration_cache=cache)[1])["branch"] == np.nextafter(
        np.float32(1), np.float32(2)
    )


def test_ties_round_to_even_and_large_values_saturate():
    values = np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 127.5, 300, -128.5, -300]) / 4
    assert (round_tensor(values, 0.25) * 4).tolist() == [0, 2, 2, 0, -2, 127, 127, -128, -128]


def test_the_float_plan_is_left_alone_and_the_result_repeats():
    model = chain(["silu", "sigmoid gate", "residual"])
    (float_plan, first), (_, second) = (plans(model, calibration_data=data()) for _ in range(2))
    untouched = nets.float_plan(model)
    assert serialize(float_plan.parts[0].model) == serialize(untouched.parts[0].model)
    assert dataclasses.replace(float_plan.parts[0], model=None) == dataclasses.replace(untouched.parts[0], model=None)
    assert serialize(first.parts[0].model) == serialize(second.parts[0].model)


def test_a_residual_with_odd_channels_and_a_batch():
    net = Tiny()
    x = net.input(3, 5, 6, 7)
    model = nets.finish(net, net.conv(net.Relu(net.Add(net.conv(x, 5, 3, **SAME), x)), 3))
    samples = data(24, shape=(5, 6, 7))
    float_plan, plan = plans(model, calibration_data=samples)
    assert_obeys_the_hardware(plan.parts[0])
    expected, actual = (
        PlanRunner(each)({"x": samples[:3]})[each.interface.outputs[0].name] for each in (float_plan, plan)
    )
    assert sqnr_db(expected, actual) > 25


def test_a_host_part_between_two_loadables():
    net, x = nets.start()
    model = nets.finish(net, net.conv(net.Relu(net.conv(net.Atan(net.conv(x, 16, 3)), 16, 3)), dims(x)[1]))
    float_plan, plan = plans(model, calibration_data=data(), allow_host=True)
    assert len(plan.dla_graphs) == 2
    for part in plan.dla_graphs:
        assert_obeys_the_hardware(part)
    assert error_db(float_plan, plan) > 24


def test_the_simulation_rounds_inputs_near_a_tie_as_packing_does():
    net, x = nets.start()
    model = nets.finish(net, net.Relu(x))
    options = {"calibration_data": data(), "repair": False}
    plan = quantized(model, **options).plan
    halves = np.random.default_rng(0).integers(127, size=(1, *nets.SHAPE)) + 0.5
    ties = np.float32(halves * plan.parts[0].inputs[0].scale)
    with Context(build_loadable(model, target="virtual", precision="int8", **options)) as context:
        for near in (ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf))):
            simulated = PlanRunner(plan)({"x": near})[plan.interface.outputs[0].name]
            np.testing.assert_allclose(context.submit(near), simulated, rtol=1e-5)
