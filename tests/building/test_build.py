import json
import shlex

import numpy as np
import onnx
import onnxruntime
import pytest

import dla_toolkit
from dla_toolkit import Context, InputError, Loadable, build_loadable
from tests import models
from tests.command import refusal, toolkit, toolkit_json
from tests.tensorrt_backend.fake import install
from tests.tiny import Tiny

IMAGES = np.random.default_rng(0).standard_normal((8, 3, 16, 16)).astype(np.float32)


def formats(loadable):
    (part,) = loadable.manifest.parts
    return [f"{binding.precision}:{binding.format}" for binding in part.inputs + part.outputs]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ["fp16:chw16"] * 3),
        (["--precision", "int8"], ["int8:chw32"] * 3),
        (["--input-format", "dla_linear"], ["fp16:dla_linear", "fp16:dla_linear", "fp16:chw16"]),
        (["--precision", "int8", "--output-format", "chw16"], ["int8:chw32", "int8:chw32", "fp16:chw16"]),
        (["--precision", "int8", "--input-format", "chw16"], ["fp16:chw16", "fp16:chw16", "int8:chw32"]),
    ],
)
def test_the_sample_builds_and_equals_numpy(tmp_path, options, expected):
    built = toolkit("build-loadable", "-o", tmp_path / "sum é.dla", *options)
    assert "virtual DLA" in built.stderr
    assert formats(Loadable.open(tmp_path / "sum é.dla")) == expected
    (check,) = toolkit_json("verify", tmp_path / "sum é.dla")["checks"]
    assert (check["reference"], check["tensors"][0]["max_error"]) == ("NumPy", 0)


@pytest.mark.parametrize(
    ("size", "options", "expected"),
    [
        (32, {}, "fp16:dla_hwc4"),
        (16, {}, "fp16:dla_hwc4"),
        (32, {"image_input": "rgb", "preprocess": "yolo"}, "fp16:dla_hwc4"),
        (32, {"input_format": "chw16"}, "fp16:chw16"),
    ],
)
def test_an_rgb_input_is_dla_hwc4_unless_another_is_asked_for(tmp_path, size, options, expected):
    assert formats(build_loadable(models.classifier(tmp_path / "m.onnx", size=size), **options)) == [
        expected,
        "fp16:chw16",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--input-format", "chw32"], "needs --precision int8"),
        (["--input-format", "int8:chw16"], "chw16 is FP16"),
        (["--input-format", "fp32:chw"], "must be one of fp16, int8"),
        (["--output-format", "dla_hwc4"], "input format"),
        (["--sram", "3000"], "power of two"),
        (["--shape", "image"], "NAME:1x3x640x640"),
        (["--image-input", "rgb"], "--preprocess"),
        (["--mean", "1,2"], "mean has 2 values"),
        (["--std", "0"], "std positive"),
        (["--calibration-cache", "c"], "INT8 only"),
        (["--precision", "int8"], "calibration"),
        (["--precision", "int8", "--calibration-cache", "mistyped"], "mistyped"),
    ],
)
def test_bad_options_name_the_cause_and_keep_the_earlier_output(tmp_path, options, message):
    earlier = build_loadable().save(tmp_path / "m.dla").read_bytes()
    assert message in refusal(
        "build-loadable", models.classifier(tmp_path / "m.onnx"), "-o", tmp_path / "m.dla", *options
    )
    assert (tmp_path / "m.dla").read_bytes() == earlier


def test_a_format_an_output_a_model_or_a_keyword_that_cannot_work_is_named(tmp_path):
    model = models.two_by_two(tmp_path / "m.onnx")
    assert "must be a convolution" in refusal("build-loadable", model, "-o", "x", "--input-format", "dla_hwc4")
    assert "would replace an input" in refusal("build-loadable", model, "-o", model)
    assert "--allow-host" in refusal("build-loadable", models.detector(model), "-o", tmp_path / "x", status=1)
    with pytest.raises(InputError, match="Did you mean 'precision'"):
        build_loadable(precison="int8")


def test_long_and_odd_names_reach_the_caller_whole(tmp_path):
    net = Tiny()
    names = ["x" * 100 + "1", "x" * 100 + "2", "résultat 'a'"]
    a, b = (net.input(1, 2, 3, 3, name=name) for name in names[:2])
    with Context(build_loadable(net.model(models.named(net.Sub(a, b), names[2])))) as context:
        assert [spec.name for spec in context.inputs + context.outputs] == names
        assert (context.submit({names[1]: np.ones((2, 3, 3)), names[0]: np.zeros((2, 3, 3))}) == -1).all()


def test_a_crashed_builder_leaves_nothing_that_looks_like_success(tmp_path, monkeypatch):
    output = build_loadable().save(tmp_path / "out" / "sum.dla")
    install(monkeypatch, tmp_path, "10.3.0", fault="SIGSEGV")
    message = refusal("build-loadable", "--target", "tensorrt", "-o", output, status=3)
    assert "crashed" in message
    assert "Segmentation fault" in message
    assert not output.exists()
    assert dla_toolkit.verify_loadable(output.with_name("sum.dla.previous")).passed


def test_the_recorded_command_builds_the_same_loadable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"shape": {"image": (1, 3, 16, 16)}, "mean": [0.5], "sparse": True, "input_format": "chw16"}
    first = build_loadable(models.classifier(tmp_path / "my model.onnx"), **options)
    toolkit(*shlex.split(first.manifest.build.command)[3:], "-o", "again.dla")
    assert Loadable.open("again.dla").manifest.interface == first.manifest.interface
    assert Loadable.open("again.dla").contents == first.contents
    assert str(tmp_path) not in (tmp_path / "again.dla.json").read_text()


class TestPrepare:
    def test_parts_are_plain_onnx_joined_by_name(self, tmp_path):
        model = models.detector(tmp_path / "m.onnx")
        plan = toolkit_json("prepare", model, "-o", tmp_path / "ready", "--allow-host")
        assert [part["file"] for part in plan["parts"]] == ["00-dla.onnx", "01-host.onnx"]
        tensors = {"image": np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)}
        (expected,) = onnxruntime.InferenceSession(model).run(None, tensors)
        for path in sorted((tmp_path / "ready").glob("*.onnx")):
            onnx.checker.check_model(path)
            session = onnxruntime.InferenceSession(path)
            results = session.run(None, {value.name: tensors[value.name] for value in session.get_inputs()})
            tensors.update(zip((value.name for value in session.get_outputs()), results, strict=True))
        np.testing.assert_allclose(tensors["detections"], expected, rtol=1e-4)
        toolkit("build-loadable", tmp_path / "ready", "-o", tmp_path / "built")
        toolkit("verify", tmp_path / "built")

    def test_an_int8_folder_builds_with_no_flags_and_refuses_conflicting_ones(self, tmp_path):
        model, ready = models.classifier(tmp_path / "m.onnx"), tmp_path / "ready"
        dla_toolkit.prepare(model, ready, precision="int8", calibration_data=iter(IMAGES))
        direct = build_loadable(model, precision="int8", calibration_data=IMAGES)
        with Context(direct) as one, Context(build_loadable(ready, precision="int8", sram=1 << 19)) as other:
            np.testing.assert_array_equal(one.submit(IMAGES[0]), other.submit(IMAGES[0]))
        for option in (["--precision", "fp16"], ["--allow-host"], ["--jetpack", "6.0"], ["--calibration-data", "x"]):
            assert f"{option[0]} conflicts" in refusal("build-loadable", ready, "-o", tmp_path / "x", *option)

    def test_trtexec_users_get_a_cache_and_parts_without_qdq(self, tmp_path):
        model, ready = models.classifier(tmp_path / "m.onnx"), tmp_path / "ready"
        dla_toolkit.prepare(model, ready, precision="int8", calibration_data=IMAGES)
        assert "QuantizeLinear" not in {node.op_type for node in onnx.load(ready / "trtexec/00-dla.onnx").graph.node}
        assert dla_toolkit.verify_loadable(
            build_loadable(model, precision="int8", calibration_cache=ready / "calibration.cache")
        )
        dla_toolkit.prepare(model, ready)
        assert sorted(p.name for p in ready.rglob("*") if p.is_file()) == ["00-dla.onnx", "examples.npz", "plan.json"]

    def test_a_folder_of_other_files_is_not_written_into(self, tmp_path):
        assert "holds other files" in refusal("prepare", models.classifier(tmp_path / "m.onnx"), "-o", tmp_path)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda plan: plan["parts"][0].update(file="../m.onnx"), "leaves its folder"),
            (lambda plan: plan["parts"][0].update(sha256="0" * 64), "SHA-256"),
            (lambda plan: plan["parts"][0]["inputs"][0].update(nchw=[1, 3, 8, 32]), "does not describe"),
            (lambda plan: plan["options"].update(shape=7), "not valid"),
            (lambda plan: plan.update(format_version=99), "Upgrade"),
        ],
    )
    def test_an_edited_plan_is_refused(self, tmp_path, change, message):
        ready = dla_toolkit.prepare(models.classifier(tmp_path / "m.onnx"), tmp_path / "ready")
        plan = json.loads((ready / "plan.json").read_text())
        change(plan)
        (ready / "plan.json").write_text(json.dumps(plan))
        assert message in refusal("build-loadable", ready, "-o", tmp_path / "x")
