"""verify --layers."""

import json
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import dla_toolkit
from dla_toolkit.cli.commands.verify import command
from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.quantize.objective.loss import Objective
from dla_toolkit.errors import InputError
from tests.command import toolkit_json
from tests.quantize import nets
from tests.quantize.nets import SAME, data, named

HOSTILE = '<img src=x onerror="alert(1)">&$plot\x1b[2J'


@pytest.fixture(scope="module")
def model():
    net, x = nets.start()
    uneven, undoing = nets.uneven_conv(net, net.Relu(net.conv(x, 8, 3, **SAME)), spread=30)
    return nets.finish(net, net.conv(nets.silu(net, net.Conv(named(uneven, HOSTILE), undoing)), 4))


def build(model, **options):
    return dla_toolkit.build_loadable(model, target="virtual", precision="int8", calibration_data=data(), **options)


@pytest.fixture(scope="module")
def loadable(model):
    return build(model, repair=False)


def test_the_fragile_layer_ranks_first_and_the_shares_add_up_to_the_real_error(model, loadable):
    samples = data(4)
    report = dla_toolkit.explain_layers(loadable, model, samples)
    assert report.layers[0].name == f"{HOSTILE}_layer"
    assert sum(row.error_share for row in report.layers) == pytest.approx(1)
    (measured,) = dla_toolkit.verify_loadable(loadable, model, data=samples).checks[0].tensors
    assert report.outputs[measured.name] == pytest.approx(measured.sqnr_db, abs=0.2)
    together = -10 * np.log10(sum(10 ** (-row.sqnr_db / 10) for row in report.layers if row.sqnr_db))
    plan, feeds = nets.float_plan(model), [{"x": x[None]} for x in samples]
    with dla_toolkit.Context(loadable) as context:
        losses = Objective(plan, feeds).losses(map(PlanRunner(plan), feeds), map(context.trace, feeds))
    assert together == pytest.approx(-10 * np.log10(losses.mean()), abs=2)


def test_a_layer_whose_error_nobody_reads_does_not_lead():
    """A class that never fires has the poorest SQNR, and its Sigmoid hides all of that."""
    net, x = nets.start()
    features = net.Relu(net.conv(x, 8, 3, **SAME))
    hopeless = named(net.Conv(features, net.weights(4, 8, 1, 1) / 8, np.full(4, -30, np.float32)), "silent")
    model = nets.finish(net, named(net.conv(features, 4), "read"), named(net.Sigmoid(hopeless), "scores"))
    loadable = build(model, repair=False, allow_host=True, layer_precision=["scores_layer:fp32"], output_format="chw32")
    report = dla_toolkit.explain_layers(loadable, model, data(4))
    assert report.outputs["read"] > report.outputs["silent"] + 10
    assert next(row.error_share for row in report.layers if row.name == "silent_layer") < 0.01


def test_pins_cost_what_is_estimated_for_the_build_with_them(model, loadable):
    report = dla_toolkit.explain_layers(loadable, model, data(4))
    assert report.worst is report.layers[0]
    for row in (report.worst, *(row for row in report.layers if row.operators == "input")):
        pinned = build(model, repair=False, layer_precision=dict.fromkeys(row.pins, "fp16"))
        assert row.pins_ms == pytest.approx(pinned.manifest.int8.ms - loadable.manifest.int8.ms)
        after = dla_toolkit.explain_layers(pinned, model, data(4))
        assert next(each.error_share for each in after.layers if each.name == row.name) == 0


def test_clipping_is_counted_over_all_samples(model, loadable):
    assert not any(row.clipped_fraction for row in dla_toolkit.explain_layers(loadable, model, data()).tensors)
    louder = data(40) * 3
    row = next(row for row in dla_toolkit.explain_layers(loadable, model, iter(louder)).tensors if row.name == "x")
    assert row.clipped_fraction == pytest.approx(np.mean(np.abs(louder) > 128 * row.scale), rel=0.03)
    assert row.peak_over_range == pytest.approx(np.abs(louder).max() / (127 * row.scale))


def test_logits_that_saturate_where_their_sigmoid_is_flat_do_not_count_as_clipped():
    net, x = nets.start()
    raw = named(net.Conv(x, net.weights(2, 3, 1, 1), np.float32([-3.5, -60])), "raw")
    model = nets.finish(net, named(net.Sigmoid(raw), "scores"))
    loadable = build(model, allow_host=True, layer_precision=["scores_layer:fp32"], output_format="chw32")
    report = dla_toolkit.explain_layers(loadable, model, data())
    row = next(row for row in report.tensors if row.name == "raw")
    assert (row.is_rescaled, row.clipped_fraction, list(report.outputs)) == (True, 0, ["scores"])


def test_a_repaired_build_with_fp16_layers_is_explained_as_it_was_built(model):
    loadable = build(model, layer_precision=["Conv:fp16"])
    report = dla_toolkit.explain_layers(loadable, model, data(seed=3))
    assert next(row.precision for row in report.layers if row.name == "Conv") == "fp16"
    assert next(row.is_rescaled for row in report.tensors if row.name == HOSTILE)
    (measured,) = dla_toolkit.verify_loadable(loadable, model, data=data(seed=3)[:4]).checks[0].tensors
    assert report.outputs[measured.name] == pytest.approx(measured.sqnr_db, abs=1.5)


def test_the_command_gives_a_table_json_and_a_page_where_names_stay_text(model, loadable, tmp_path):
    onnx.save(model, tmp_path / "model.onnx")
    arguments = [str(loadable.save(tmp_path / "model.dla")), "--model", str(tmp_path / "model.onnx"), "--layers"]
    printed = CliRunner().invoke(command, [*arguments, "--html", str(tmp_path / "page.html")]).stdout
    assert ("share of error" in printed, "\x1b" in printed) == (True, False)
    document = json.loads(CliRunner().invoke(command, [*arguments, "--json"]).stdout)
    assert document["layers"]["layers"][0]["name"] == f"{HOSTILE}_layer"
    tags, attributes, texts, parser = set(), set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.add(tag), attributes.update(dict(pairs)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert "svg" in tags
    assert not tags & {"img", "script", "link"}
    assert not attributes & {"src", "href", "onerror"}
    assert HOSTILE.replace("\x1b", "\\x1b") in texts


def test_what_cannot_be_explained_is_refused(model, loadable):
    with pytest.raises(InputError, match="model="):
        dla_toolkit.explain_layers(loadable, None)
    with pytest.raises(InputError, match="another model"):
        dla_toolkit.explain_layers(loadable, nets.residual())
    with pytest.raises(InputError, match="INT8 builds"):
        dla_toolkit.explain_layers(dla_toolkit.build_loadable(model, target="virtual"), model)


def test_pictures_take_the_commands_preprocessing_if_the_build_had_none(model, loadable, tmp_path):
    onnx.save(model, tmp_path / "model.onnx")
    Image.new("RGB", (12, 12), "white").save(tmp_path / "white.png")
    given = ["--model", tmp_path / "model.onnx", "--data", tmp_path / "white.png", "--preprocess", "yolo"]
    document = toolkit_json("verify", loadable.save(tmp_path / "model.dla"), *given, "--layers", "--min-sqnr", "1")
    row = next(row for row in document["layers"]["tensors"] if row["name"] == "x")
    assert row["peak_over_range"] == pytest.approx(1 / (127 * row["scale"]))
