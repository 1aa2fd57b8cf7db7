"""`estimate`, its line in other commands, and timing INT8 with no scales."""

import json
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import dla_toolkit
from dla_toolkit.compiler.timing.model import FITTED
from tests.command import refusal, toolkit, toolkit_json
from tests.system.fake_root import ORIN, fake_root
from tests.tiny import Tiny
from tests.yolos import yolov8

DATA = np.random.default_rng(0).standard_normal((4, 3, 32, 32)).astype(np.float32)
INT8 = {"precision": "int8", "calibration_data": DATA, "repair": False}


def small(*, on_host=False):
    net = Tiny()
    linear = net.conv(net.input(1, 3, 32, 32), 32, 3, pads=[1] * 4)
    head = net.conv(net.Mul(linear, net.Sigmoid(linear)), 64)
    head.producer().name = "head"
    return net, net.Atan(head) if on_host else head


@pytest.fixture
def model(tmp_path):
    net, output = small()
    return net.save(tmp_path / "model.onnx", output)


@pytest.mark.parametrize("options", [{}, INT8, {**INT8, "layer_precision": {"head": "fp16"}}])
def test_a_model_its_folder_and_its_loadable_agree(model, tmp_path, options):
    expected = dla_toolkit.estimate(model, **{**options, "calibration_data": None})
    folder = dla_toolkit.prepare(model, tmp_path / "prepared", **options)
    dla_toolkit.build_loadable(folder, output=tmp_path / "model.dla")
    for source in folder, tmp_path / "model.dla", dla_toolkit.build_loadable(model, **options):
        assert dla_toolkit.estimate(source) == expected
    assert dla_toolkit.check(model, **options).time.dla_ms == expected.dla_ms


def test_the_layers_add_up(model):
    found = toolkit_json("estimate", model, "--precision", "int8")
    assert found["low_ms"] < found["dla_ms"] < found["high_ms"]
    assert sum(layer["ms"] for layer in found["layers"]) == pytest.approx(found["dla_ms"])
    shares = [layer["share"] for layer in found["layers"]]
    assert (sum(shares), shares) == (pytest.approx(1), sorted(shares, reverse=True))
    assert found["runs_per_s_one_core"] == pytest.approx(1000 / found["dla_ms"])


def test_the_text_names_costly_fp16_layers_and_fits_a_screen():
    net = Tiny()
    x = net.input(1, 64, 64, 64)
    for _ in range(40):
        x = net.Relu(net.conv(x, 64))
    head = net.conv(x, 64, 3)
    head.producer().name = "head"
    found = dla_toolkit.estimate(net.model(head), precision="int8", layer_precision={"head": "fp16"})
    assert (found.layers[0].name, found.layers[0].limit) == ("head", "FP16")
    assert f"This FP16 layer is {found.layers[0].share:.0%} of the time: 'head'." in str(found)
    assert "not a time measured on a DLA" in str(found)
    assert len(str(found).splitlines()) <= 24 < 41 <= len(found.text(None).splitlines())
    assert not found.unmeasured


def test_an_unmeasured_kind_of_layer_widens_the_range():
    net = Tiny()
    found = dla_toolkit.estimate(net.model(net.Softmax(net.conv(net.input(1, 32, 64, 64), 32), axis=1)))
    assert found.high_ms > 2 * found.dla_ms
    assert "Softmax" in found.unmeasured[0]


def test_modules_modes_and_clocks(model):
    def estimate(*arguments):
        return toolkit_json("estimate", model, *arguments)

    fast, slow, one_core = estimate(), estimate("--power-mode", "15w"), estimate("--module", "Orin NX 8GB")
    assert [each["clock_mhz"] for each in (fast, slow, one_core)] == [1600, 614.4, 614.4]
    assert fast["dla_ms"] < one_core["dla_ms"] == estimate("--clock-mhz", "614.4")["dla_ms"] < slow["dla_ms"]
    assert fast["runs_per_s_all_cores"] == 2 * fast["runs_per_s_one_core"]
    assert one_core["runs_per_s_all_cores"] == one_core["runs_per_s_one_core"]
    assert "orin-nx-16gb" in refusal("estimate", model, "--module", "orin-nano")
    assert "MAXN_SUPER" in refusal("estimate", model, "--module", "orin-nx", "--power-mode", "50W")
    for clock in "0", "nan", "1.6e9":
        assert "--clock-mhz" in refusal("estimate", model, "--clock-mhz", clock)


def test_on_a_board_the_default_is_its_own_clock(model, monkeypatch, tmp_path):
    caps = {name: "905000000\n" for name in ORIN if "clk_cap" in name}  # No power mode has this clock.
    fake_root(monkeypatch, tmp_path, ORIN | caps)
    assert dla_toolkit.estimate(model).clock_mhz == 905


def test_two_cores_gain_little_when_weights_are_the_limit():
    net = Tiny()
    wide = net.model(net.conv(net.input(1, 4096, 1, 1), 2048))
    found = dla_toolkit.estimate(wide, precision="int8", module="orin-nx")
    assert found.layers[0].limit == "memory"
    assert found.runs_per_s_all_cores < 1.7 * found.runs_per_s_one_core


def test_host_parts_are_timed_apart(tmp_path):
    net, output = small(on_host=True)
    model = net.save(tmp_path / "split.onnx", output)
    assert "--allow-host" in refusal("estimate", model, status=1)
    dla_toolkit.build_loadable(model, output=tmp_path / "split", allow_host=True)
    found, built = dla_toolkit.estimate(model, allow_host=True), dla_toolkit.estimate(tmp_path / "split")
    assert found.dla_ms == built.dla_ms
    assert [ms > 0 for ms in found.host_ms + built.host_ms] == [True, True]


def test_loadables_that_cannot_tell(model, tmp_path):
    path, manifest = tmp_path / "model.dla", tmp_path / "model.dla.json"
    dla_toolkit.build_loadable(model, output=path)
    assert "--precision cannot apply" in refusal("estimate", path, "--precision", "int8")
    document = json.loads(manifest.read_text())
    del document["hardware_layers"]
    manifest.write_text(json.dumps(document))
    assert "build it again" in refusal("estimate", path)
    manifest.unlink()
    assert "build it again" in refusal("estimate", path)


def test_a_boards_own_parameters(model, tmp_path):
    path, parameters = tmp_path / "timing.json", FITTED._replace(task_ms=FITTED.task_ms + 1)._asdict()
    board = {"device": "dla", "module": "agx-orin-64gb", "power_mode": "MAXN", "dla_mhz": 1600, "dram_mhz": 3200}
    path.write_text(json.dumps({"format_version": 1, **board, "parameters": parameters}))
    found = toolkit_json("estimate", model, "--parameters", path)
    assert found["dla_ms"] == pytest.approx(dla_toolkit.estimate(model).dla_ms + 1)
    assert "own module" in refusal("estimate", model, "--parameters", path, "--power-mode", "15W")
    for change, words in [
        ({"device": "virtual"}, "say nothing of a DLA"),
        ({"parameters": {**parameters, "copy": 0}}, "positive number"),
        ({"parameters": {}}, "positive number"),
    ]:
        path.write_text(json.dumps({"format_version": 1, **board, "parameters": parameters, **change}))
        assert words in refusal("estimate", model, "--parameters", path)


def test_check_and_builds_print_the_line(model, tmp_path):
    line = dla_toolkit.estimate(model).line
    assert line in toolkit("check", model).stdout
    assert line in toolkit("prepare", model, "-o", tmp_path / "prepared").stderr
    assert line in toolkit("build-loadable", model, "-o", tmp_path / "model.dla").stderr


def test_the_layer_report_has_the_same_shares(model):
    loadable = dla_toolkit.build_loadable(model, **INT8)
    expected = {layer.name: layer.share for layer in dla_toolkit.estimate(loadable).layers if layer.operators != "Task"}
    rows = dla_toolkit.explain_layers(loadable, model, DATA).layers
    assert {row.name: row.time_share for row in rows if row.time_share} == expected


@pytest.mark.parametrize(
    "options", [["--int8"], ["--precision", "int8", "--preprocess", "yolo", "--image-input", "rgb"]]
)
def test_bench_times_int8_with_no_scales_and_saves_nothing(model, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    before = set(Path().rglob("*"))
    result = toolkit("bench", model, *options, "--duration", "0", "--warm-up", "0", "--json")
    assert json.loads(result.stdout)["conditions"]["precision"] == "int8"
    assert "timed with placeholders" in result.stderr
    assert "INT8 needs a scale" in refusal("bench", model, *options, "-o", "model.dla")
    assert set(Path().rglob("*")) == before


def test_a_detectors_decoding_is_not_charged_to_predictor(tmp_path):
    model = yolov8(tmp_path / "detector.onnx")
    built = dla_toolkit.build_loadable(model, allow_host=True, target="virtual")
    for found in (dla_toolkit.estimate(model, allow_host=True), dla_toolkit.estimate(built)):
        assert "Predictor skips it" in str(found)
    net, output = small(on_host=True)
    assert not dla_toolkit.estimate(net.model(output), allow_host=True).ends_in_decoding


def test_a_tail_that_computes_the_head_is_charged_to_predictor(tmp_path):
    model = yolov8(tmp_path / "detector.onnx")
    last = [node.name for node in ir.load(model).graph if node.op_type == "Conv"][-1]
    options = {"allow_host": True, "layer_precision": {last: "fp32"}}
    built = dla_toolkit.build_loadable(model, target="virtual", **options)
    assert built.manifest.interface.task.head
    assert not dla_toolkit.estimate(built).ends_in_decoding
    assert not dla_toolkit.estimate(model, **options).ends_in_decoding
