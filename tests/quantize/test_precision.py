"""Layers, inputs and outputs that stay in FP16."""

import itertools

import numpy as np
import pytest

from dla_toolkit import build_loadable, check, verify_loadable
from dla_toolkit.compiler.quantize.mixed_precision.search import least_that_reaches
from dla_toolkit.errors import DoesNotFitError, InputError
from tests.compiler.exports import export
from tests.quantize import nets
from tests.quantize.nets import SAME, data, error_db, named, plans, quantized, residual, scales_of


def plain_job(model, **options):
    return quantized(model, calibration_data=data(), repair=False, **options)


def plain(model, **options):
    return plans(model, calibration_data=data(), repair=False, **options)


def edges(plan):
    return [edge.precision for edge in plan.parts[0].inputs + plan.parts[0].outputs]


def with_a_fragile_pair():
    """Heavy layers that INT8 suits, around two light ones whose tensor it ruins."""
    net, x = nets.start()
    uneven, undoing = nets.uneven_conv(net, net.conv(net.Relu(net.conv(x, 32, 3, **SAME)), 4), spread=300)
    mended = named(net.Conv(named(uneven, "uneven"), undoing), "mended")
    return nets.finish(net, net.conv(net.Relu(net.conv(mended, 32, 3, **SAME)), 16, 3))


def test_a_pinned_layer_keeps_float_weights_and_the_edges_stay_int8():
    job = plain_job(residual(), layer_precision=["bra*:fp16"])
    plan = job.plan
    layer = plan.parts[0].model.graph.node("branch_layer")
    assert (layer.inputs[1].is_initializer(), edges(plan)) == (True, ["int8", "int8"])
    assert job.records.int8.fp16_layers == ["branch_layer"]
    assert job.records.int8.fp16_work_fraction == pytest.approx(0.37, abs=0.02)
    nets.assert_obeys_the_hardware(plan.parts[0])


def test_the_last_pattern_decides_and_edges_follow_their_layers():
    plan = plain(residual(), layer_precision=["*:fp16", "branch_layer:int8"])[1]
    assert (set(scales_of(plan)), edges(plan)) == ({"pooled", "branch"}, ["fp16", "fp16"])
    assert error_db(*plans(residual(), calibration_data=data(), layer_precision=["*:fp16"])) > 100


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(InputError, match=r"'brunch\*' matches no layer.*before_stem_layer"):
        plain(residual(), layer_precision=["brunch*:fp16"])


def test_an_fp16_output_is_never_rounded_to_int8():
    job = plain_job(residual(), output_format="fp16:chw16")
    plan = job.plan
    assert ("y" in scales_of(plan), job.records.int8.fp16_layers) == (False, ["y_layer"])


@pytest.mark.parametrize(
    "formats",
    [("fp16:dla_hwc4", "fp16:dla_linear"), ("fp16:dla_linear", "int8:dla_linear"), ("int8:dla_linear", "fp16:chw16")],
)
def test_the_formats_that_were_asked_for_are_the_loadables(formats):
    options = {"calibration_data": data(4), "input_format": formats[0], "output_format": formats[1]}
    loadable = build_loadable(residual(), target="virtual", precision="int8", **options)
    (part,) = loadable.manifest.parts
    assert tuple(f"{edge.precision}:{edge.format}" for edge in part.inputs + part.outputs) == formats
    assert verify_loadable(loadable, residual(), device="virtual")


@pytest.mark.parametrize("format", ["dla_hwc4", "chw16", "dla_linear"])
def test_an_fp16_input_never_feeds_an_int8_layer(format):
    plan = plain(residual(), input_format=f"fp16:{format}")[1]
    assert ("before_stem_layer" in plan.parts[0].fp16_layers, "x" in scales_of(plan)) == (True, False)


def test_one_fp16_reader_takes_the_input_and_its_other_readers_with_it():
    net, x = nets.start()
    model = nets.finish(
        net, net.conv(net.Add(named(net.conv(x, 4), "one"), named(net.conv(x, 4, 3, **SAME), "two")), 4)
    )
    plan = plain(model, layer_precision=["one_layer:fp16"])[1]
    assert (plan.parts[0].fp16_layers, edges(plan)) == (("one_layer", "two_layer"), ["fp16", "int8"])


@pytest.mark.parametrize(
    ("option", "format", "layer"),
    [
        ("input_format", "int8:dla_hwc4", "before_stem_layer"),
        ("input_format", "chw32", "stem_layer"),
        ("output_format", "int8:dla_linear", "y_layer"),
    ],
)
def test_an_int8_format_at_an_fp16_layer_is_refused(option, format, layer):
    with pytest.raises(InputError, match="cannot run in FP16") as refusal:
        plain(residual(), layer_precision=[f"{layer}:fp16"], **{option: format})
    assert refusal.value.option == option


def test_the_search_leaves_the_layers_at_int8_formats_alone():
    plan = plain(with_a_fragile_pair(), min_sqnr=26, input_format="chw32", output_format="chw32")[1]
    layers = [node.name for node in plan.parts[0].model.graph if node.op_type == "Conv"]
    assert {layers[0], layers[-1]}.isdisjoint(plan.parts[0].fp16_layers)


@pytest.mark.parametrize("repair", [False, True])
def test_boxes_beside_scores_get_an_fp16_output(repair, caplog):
    net, x = nets.start()
    model = nets.finish(net, net.Concat(net.Conv(x, 600 * net.weights(4, 3, 1, 1)), net.conv(x, 4), axis=1))
    float_plan, plan = plans(model, calibration_data=data(), repair=repair)
    assert (edges(plan), "is FP16" in caplog.text) == (["int8", "fp16"], True)
    assert error_db(float_plan, plan) > 25
    assert edges(plain(model, output_format="chw32")[1]) == ["int8", "int8"]


def test_min_sqnr_lifts_just_the_fragile_layers():
    assert error_db(*plain(with_a_fragile_pair())) < 10
    job = plain_job(with_a_fragile_pair(), min_sqnr=22)
    float_plan, plan = job.float_plan, job.plan
    assert job.records.int8.fp16_layers == ["uneven_layer", "mended_layer"]
    assert job.records.int8.fp16_work_fraction < 0.1
    assert error_db(float_plan, plan) > 22


def test_min_sqnr_that_is_met_already_or_cannot_be():
    assert plain_job(residual(), min_sqnr=10).records.int8.fp16_layers == []
    assert edges(plain(residual(), min_sqnr=55)[1]) == ["fp16", "fp16"]
    with pytest.raises(DoesNotFitError, match="Even with every layer"):
        plain(residual(), min_sqnr=120)


def test_the_search_needs_data(tmp_path):
    with pytest.raises(InputError, match="calibration_data="):
        plans(residual(), calibration_cache=nets.write_cache(tmp_path, nets.RESIDUAL_SCALES), min_sqnr=30)


def test_the_users_metric_steers_the_search():
    model, samples = with_a_fragile_pair(), data(4, seed=5)
    exact = nets.PlanRunner(nets.float_plan(model))
    labels = [list(exact({"x": x[None]}).values())[-1].argmax(axis=1) for x in samples]

    def agreement(submit):
        return np.mean([submit(x).argmax(axis=1) == label for x, label in zip(samples, labels, strict=True)])

    record = plain_job(model, metric=agreement, min_metric=0.9).records.int8
    assert record.scores["float"] == 1 > record.scores["int8"] >= 0.9
    assert "uneven_layer" in record.fp16_layers


@pytest.mark.parametrize("needed", [*itertools.combinations(range(5), 2), (0,), (4,), ()])
def test_the_search_drops_what_it_can_do_without(needed):
    order = [frozenset([index]) for index in range(5)]
    assert least_that_reaches(order, frozenset(needed).issubset, most_trials=99) == set(needed)


@pytest.mark.parametrize(
    "patterns",
    [["conv:fp16"], ["*:fp16", "div:int8"], ["div:int8", "*:fp16", "div:int8"], {"*": "fp16", "d?v": "int8"}],
)
def test_the_last_pattern_decides_for_the_rules_as_for_the_quantizer(patterns):
    model = export(
        "(float[1,3,12,12] x) => (y) { [conv] c = Conv(x, w) g = Sigmoid(x) d = Add(g, one) [div] y = Div(c, d) }",
        w=(3, 3, 1, 1),
        one=np.float32(1),
    )
    assert check(model, precision="int8", layer_precision=patterns).verdict != "no"
    fp16_layers = plain(model, layer_precision=patterns)[1].parts[0].fp16_layers
    assert ("conv" in fp16_layers, "div" in fp16_layers) == (True, False)
    assert check(model, precision="int8", layer_precision=["div:int8", "*:fp16"]).verdict == "no"
