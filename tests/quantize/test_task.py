"""The quantizer minimizes the error in what the task reads, and ends with the task's figure."""

import functools

import numpy as np
import pytest

from dla_toolkit import Context, build_loadable, explain_layers, verify_loadable
from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.quantize.equalization.outputs import host_only_outputs, with_rescaled_outputs
from dla_toolkit.compiler.quantize.objective.loss import Objective
from dla_toolkit.compiler.quantize.objective.weighting import weighting_for
from dla_toolkit.compiler.quantize.weights.confidence import FiringCells
from dla_toolkit.loadable.manifest import OutputRescaling
from dla_toolkit.loadable.task import TaskSpec
from tests.quantize import nets
from tests.quantize.nets import SAME, data
from tests.tiny import Tiny


@functools.cache
def head():
    """One convolution gives two small regressions and three logits, of which the last is hopeless."""
    net, x = nets.start()
    weights = net.weights(5, 8, 1, 1) * np.float32([1, 1, 3, 3, 3]).reshape(-1, 1, 1, 1)
    raw = net.Conv(net.Relu(net.conv(x, 8, 3, **SAME)), weights, np.float32([3, 3, -7, -7, -60]))
    rows = net.Reshape(nets.named(raw, "raw"), [1, 5, -1])
    values, logits = net.Slice(rows, [0], [2], [1]), net.Slice(rows, [2], [5], [1])
    return nets.finish(net, nets.named(net.Exp(values), "sizes"), nets.named(net.Sigmoid(logits), "scores"))


HOSTED = {"allow_host": True, "layer_precision": ["Slice*:fp32", "Reshape*:fp32", "scores_layer:fp32"]}


def feeds(samples):
    return [{"x": x[None]} for x in samples]


def test_only_the_channels_that_sigmoids_alone_read_are_logits():
    ((name, is_logit),) = host_only_outputs(nets.float_plan(head(), **HOSTED)).items()
    assert (name, is_logit.tolist()) == ("raw", [False, False, True, True, True])
    assert host_only_outputs(nets.float_plan(nets.residual())) == {}


@pytest.mark.parametrize("gains", [[1.0] * 5, [0.1, 7.0, 1.0, 0.5, 3.0]])
@pytest.mark.parametrize("offset", [0.0, -2.5])
def test_any_gains_and_offsets_leave_the_float_model_as_it_was(gains, offset):
    plan = nets.float_plan(head(), **HOSTED)
    rescaling = OutputRescaling(gains=tuple(gains), offsets=(offset, 0, 0, offset, 0))
    rescaled = with_rescaled_outputs(plan, [{"raw": rescaling}])
    assert rescaled.parts[0].outputs[0].name == "raw/rescaled"
    assert nets.error_db(plan, rescaled, data(2)) > 70


def test_a_hopeless_class_does_not_cost_the_boxes_their_steps():
    options = {"calibration_data": data(), "output_format": "chw32", **HOSTED}
    loadable = build_loadable(head(), target="virtual", precision="int8", **options)
    exact, unseen = PlanRunner(nets.float_plan(head(), **HOSTED)), data(4, seed=7)
    with Context(loadable) as context:
        errors = [np.log(context.submit(x[None])[0] / exact({"x": x[None]})["sizes"]) for x in unseen]
    assert np.std(errors) < 60 / 127 / 12**0.5 / 3, "a third of what the hopeless class's range would leave"
    assert verify_loadable(loadable, head(), data=unseen)
    assert next(row.is_rescaled for row in explain_layers(loadable, head(), unseen).tensors if row.name == "raw")


def test_an_unknown_heads_cells_count_as_far_as_they_fire():
    plan, (sample,) = nets.float_plan(head(), **HOSTED), feeds(data(1))
    results = PlanRunner(plan)(sample) | {"scores": np.full((1, 3, 144), 1e-4, np.float32)}
    results["scores"][0, 1, 17] = 0.7
    weights = Objective(plan, feeds(data(4))).weights(results)["sizes"][0, 0]
    assert weights[17] > 20 * np.delete(weights, 17).max()


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_detectors_boxes_count_by_their_size_and_its_classes_by_the_objectness(channels_last):
    task = TaskSpec(kind="detect", outputs=("y",), classes=2, objectness=True, channels_last=channels_last)
    rows = [[50, 50, 20, 20, 0.9, 0.6, 0.1], [50, 50, 80, 80, 0.9, 0.6, 0.1], [50, 50, 20, 20, 1e-4, 0.6, 0.1]]
    results = {"y": np.float32([rows] if channels_last else [np.transpose(rows)])}
    (weights,) = weighting_for(task, [results], [], {"y"}).weights(results)["y"]
    small, large, background = weights if channels_last else weights.T
    np.testing.assert_allclose(small[:4], 4 * large[:4], rtol=1e-3)
    assert small[0] == pytest.approx(2 * small[2], rel=1e-3), "a width moves each edge by half"
    assert background[0] < small[0] / 3
    assert background[5] < small[5] / 100 < background[4]


def test_a_planted_shift_in_confidence_is_found():
    def scores(gain, offset):
        net, x = nets.start()
        weights, bias = 2 * net.weights(2, 3, 1, 1), np.float32([-3, -3])
        logits = nets.named(net.Conv(x, gain * weights, gain * bias + offset), "logits")
        return nets.float_plan(nets.finish(net, net.Sigmoid(logits)))

    plan, samples = scores(1, 0), feeds(data(8))
    cells = FiringCells(plan, Objective(plan, samples), {}, samples)
    line = cells.lines(scores(0.9, -0.2))["logits"]
    np.testing.assert_allclose([line.gains, line.offsets], [[1 / 0.9] * 2, [0.2 / 0.9] * 2], rtol=1e-3)


def test_a_channel_that_never_fires_does_not_decide_where_the_others_matter():
    net, x = nets.start()
    raw = net.Conv(x, net.weights(2, 3, 1, 1), np.float32([-2, -60]))
    model = nets.finish(net, nets.named(net.Sigmoid(raw), "scores"))
    options = {"allow_host": True, "layer_precision": ["scores_layer:fp32"], "output_format": "chw32"}
    loadable = build_loadable(model, target="virtual", precision="int8", calibration_data=data(), **options)
    assert loadable.manifest.accuracy.tensors["scores"].median_db > 20


def test_the_build_ends_with_its_figure_on_held_out_samples_and_names_silent_outputs(caplog):
    net, x = nets.start()
    silent = nets.named(net.Sigmoid(net.Conv(x, net.weights(1, 3, 1, 1) / 9, np.float32([-9]))), "silent")
    model = nets.finish(net, silent, nets.named(net.Sigmoid(net.conv(x, 2)), "awake"))
    with caplog.at_level("INFO", "dla_toolkit"):
        record = build_loadable(model, target="virtual", precision="int8", calibration_data=data()).manifest.int8
    assert (record.figure.samples, record.figure.is_held_out, record.silent_outputs) == (4, True, ("silent",))
    assert f"On 4 held-out samples, INT8 loses about {record.figure.drop:.2f} percent" in caplog.text
    assert "never excited these outputs, which may lose more: 'silent'" in caplog.text


def test_a_class_that_no_sample_shows_is_named():
    net = Tiny()
    pooled = net.GlobalAveragePool(net.input(1, *nets.SHAPE))
    logits = net.Conv(pooled, np.float32([1, -1, 0]).repeat(3).reshape(3, 3, 1, 1), np.float32([0, 0, -1]))
    model = nets.finish(net, net.Flatten(logits))
    job = nets.quantized(model, calibration_data=data(), task="classify", repair=False)
    assert job.records.int8.silent_classes == ("2",)


def test_errors_before_a_host_part_count_by_what_the_later_loadable_makes_of_them():
    net, x = nets.start()
    uneven, undoing = nets.uneven_conv(net, x)
    model = nets.finish(net, net.conv(net.Neg(net.Conv(net.Relu(uneven), undoing)), 4, 3, **SAME))
    plan = nets.float_plan(model, allow_host=True, layer_precision=["Neg*:fp32"])
    assert len(plan.dla_graphs) == 2
    assert Objective(plan, feeds(data(2))).names == [plan.interface.outputs[0].name]
