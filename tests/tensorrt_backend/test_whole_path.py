"""`build-loadable` on a faked Orin, and its product run on the virtual library posing as JetPack's."""

import json
import subprocess
import sys

import numpy as np
import pytest

import dla_toolkit
from dla_toolkit.compiler.backends import tensorrt
from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.ir.query import dims
from dla_toolkit.compiler.ir.serialization import serialize
from dla_toolkit.compiler.numerics.qdq_strip import strip_qdq
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.measure import plain_sqnr_db
from dla_toolkit.onnx_session import open_session
from tests.command import toolkit
from tests.conformance import impostor
from tests.stages import compile_plan, prepared_plan
from tests.system.fake_root import fake_root
from tests.tensorrt_backend.fake import install
from tests.tiny import Tiny


def classifier(path):
    """A stem, a SiLU, a squeeze-excitation gate, a residual Add and a head that only rewrites make fit."""
    net = Tiny()
    stem = net.MaxPool(
        net.Relu(net.conv(net.input(1, 3, 20, 20), 8, 3, pads=[1] * 4)), kernel_shape=[2, 2], strides=[2, 2]
    )
    x = net.conv(stem, 8)
    x = net.HardSwish(net.conv(net.Mul(x, net.Sigmoid(x)), 8, 3, group=8, pads=[1] * 4))
    x = net.Mul(x, net.HardSigmoid(net.conv(net.GlobalAveragePool(x), 8)))
    x = net.Concat(net.Relu(net.Add(net.conv(x, 8), stem)), stem, axis=1)
    x = net.Flatten(net.GlobalAveragePool(x))
    return net.save(path, net.Gemm(x, net.weights(10, dims(x)[1]), net.weights(10), transB=1))


@pytest.fixture
def samples():
    return np.random.default_rng(0).standard_normal((16, 3, 20, 20)).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(("version", "precision"), [("8.6.2", "fp16"), ("10.3.0", "int8"), ("11.4.1", "int8")])
def test_prepare_on_a_laptop_then_build_and_verify_on_the_board(monkeypatch, tmp_path, samples, version, precision):
    int8 = {"calibration_data": samples, "repair": False} if precision == "int8" else {}
    dla_toolkit.prepare(classifier(tmp_path / "model.onnx"), tmp_path / "prepared", precision=precision, **int8)
    fake_root(monkeypatch, tmp_path)
    install(monkeypatch, tmp_path, version)
    built = toolkit("build-loadable", tmp_path / "prepared", "-o", tmp_path / "model.dla")
    assert "missing scale" not in built.stderr
    build = json.loads((tmp_path / "model.dla.json").read_text())["build"]
    assert [build[key] for key in ("target", "chip", "l4t", "tensorrt")] == ["tensorrt", "tegra234", "36.4.3", version]
    impostor.install(monkeypatch, tmp_path / "impostor")
    command = [sys.executable, "-m", "dla_toolkit", "verify", tmp_path / "model.dla", "--mode", "standalone", "--json"]
    verified = subprocess.run(command, capture_output=True, text=True)
    assert verified.returncode == 0, verified.stdout + verified.stderr
    assert json.loads(verified.stdout)["device"] == "dla"
    assert ("Build it again here" in verified.stderr) == (version != "10.3.0")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"fuse_conv_add": True, "layer_precision": {"Conv_2": "fp16"}, "repair": False}], ids=str
)
def test_ranges_reproduce_the_quantizers_model(monkeypatch, tmp_path, caplog, samples, options):
    options = ModelOptions(precision="int8", calibration_data=samples, **options)
    plan = prepared_plan(classifier(tmp_path / "model.onnx"), options)
    fake = install(monkeypatch, tmp_path)
    compile_plan(plan, options, target="tensorrt")
    assert "missing scale" not in caplog.text
    session, ours = open_session(fake.as_built, exact_qdq=True), PlanRunner(plan)
    for sample in samples[:4, None]:
        expected = ours({"x": sample})[plan.interface.outputs[0].name]
        assert plain_sqnr_db(expected, session.run(None, {"x": sample})[0].reshape(expected.shape)) > 80


@pytest.mark.full
@pytest.mark.parametrize("name", ["mobilenet_v3_large", "shufflenet_v2_x1_0", "efficientnet_b0", "yolo11n"])
def test_stock_models_in_int8(monkeypatch, tmp_path, caplog, zoo, name):
    """By ranges the codes are ours. By types the scales are FP16, so the codes differ, but are no worse."""
    size = 640 if "yolo" in name else 224
    data = np.random.default_rng(0).random((2, 3, size, size), np.float32)
    options = ModelOptions(precision="int8", calibration_data=data, repair=False, allow_host=True)
    part = prepared_plan(zoo(name), options).dla_graphs[0]
    unrounded = part.model.clone()
    strip_qdq(unrounded)
    models = [serialize(unrounded), serialize(part.model)]
    for version, jetpack in [("10.3.0", "6.2"), ("11.4.1", "7.2.2")]:
        fake = install(monkeypatch, tmp_path, version)
        tensorrt.TensorRtBackend().compile(part, options, jetpack)
        models.append(fake.as_built)
    assert "missing scale" not in caplog.text
    results = [open_session(model, exact_qdq=True).run(None, {part.inputs[0].name: data[:1]}) for model in models]
    for exact, ours, by_ranges, by_types in zip(*results, strict=True):
        np.testing.assert_array_equal(by_ranges, ours)
        assert plain_sqnr_db(exact, by_types) > plain_sqnr_db(exact, ours) - 2
