import numpy as np
import pytest

import dla_toolkit
from dla_toolkit import Context, build_loadable, verify_loadable, virtual
from dla_toolkit.data.examples import Example, Examples, on_grid
from dla_toolkit.verify.comparison import Comparison
from dla_toolkit.verify.thresholds import Baseline
from tests import models
from tests.command import refusal, toolkit, toolkit_json
from tests.compiler.exports import export
from tests.tiny import Tiny

FRAMES = np.random.default_rng(0).standard_normal((12, 3, 32, 32)).astype(np.float32)
FAULTS = ["zeroed scores", "swapped classes", "black frame", "zeroed last column"]


def build(model, precision):
    int8 = {"calibration_data": FRAMES, "repair": False} if precision == "int8" else {}
    return build_loadable(model, allow_host=True, precision=precision, **int8)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return models.detector(tmp_path_factory.mktemp("model") / "m.onnx")


@pytest.fixture(scope="module", params=["fp16", "int8"])
def loadable(request, original):
    return build(original, request.param)


def test_honest_rounding_passes_at_the_dlas_outputs_and_the_models(loadable, original):
    result = verify_loadable(loadable, original, data=FRAMES[:3])
    assert result.passed
    assert result.device == "virtual"
    assert [check.inputs for check in result.checks] == ["your data", "the stored examples"]
    assert all(len(check.tensors) > 1 and check.tensors[-1].name == "detections" for check in result.checks)
    assert not verify_loadable(loadable, min_sqnr=120)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails(loadable, original, fault, tmp_path):
    assert not verify_loadable(loadable, models.detector(tmp_path / "faulty.onnx", fault=fault))
    if fault != "black frame":  # Its layers are constants, which leaves the DLA nothing to do.
        assert not verify_loadable(build(tmp_path / "faulty.onnx", loadable.manifest.build.precision), original)


def wide_classifier(path, edit=lambda weights: weights):
    net = Tiny()
    features = net.Flatten(
        net.MaxPool(net.Relu(net.conv(net.input(1, 3, 32, 32), 8)), kernel_shape=[8, 8], strides=[8, 8])
    )
    return net.save(path, models.named(net.Gemm(features, edit(net.weights(1000, 128)), transB=1), "scores"))


def test_two_swapped_classes_fail_even_under_int8s_rounding_but_a_retrained_model_passes(tmp_path):
    loadable = build(wide_classifier(tmp_path / "m.onnx"), "int8")
    assert verify_loadable(loadable, tmp_path / "m.onnx")
    swapped = wide_classifier(tmp_path / "swapped.onnx", lambda weights: weights[[1, 0, *range(2, 1000)]])
    (tensor,) = verify_loadable(loadable, swapped, min_sqnr=6).checks[0].tensors
    assert "not the one that was built" in tensor.explanation
    assert verify_loadable(loadable, wide_classifier(tmp_path / "retrained.onnx", lambda weights: weights * 1.02))


def test_a_noisy_host_output_is_judged_unless_the_host_selects_it(tmp_path):
    net = Tiny()
    features = net.conv(net.input(1, 3, 32, 32), 8)
    best, _ = net.editor.add_node("TopK", [features, [3]], {"axis": 1}, outputs=2).outputs
    model = net.save(
        tmp_path / "m.onnx", models.named(best, "best"), models.named(net.CumSum(features, np.int64(0)), "smooth")
    )
    loadable = build(model, "int8")
    verdicts = {tensor.name: tensor.verdict for tensor in verify_loadable(loadable).checks[0].tensors}
    assert (verdicts["best"], verdicts["smooth"]) == ("not judged", "pass")


def test_a_device_that_differs_is_told_from_rounding(loadable):
    with virtual.configured(arithmetic=False):
        result = verify_loadable(loadable)
    assert not result.passed
    assert any("the device differs" in tensor.explanation for tensor in result.checks[0].tensors)
    expected = {"y": np.arange(64.0).reshape(1, 8, 8)}
    rounded = {"y": expected["y"] // 16 * 16}
    comparison = Comparison("y", Baseline(), required_db=30)
    comparison.add(rounded, Example({}, expected, rounded))
    assert "the simulation fails too" in comparison.result().explanation


def test_the_sample_must_be_exact(tmp_path):
    path = build_loadable().save(tmp_path / "sum.dla")
    with virtual.configured(arithmetic=False):
        assert "FAIL on the virtual DLA" in toolkit("verify", path, status=1).stdout


def test_a_prepared_folder_simulates_the_users_data_and_a_metric_scores_each(original, tmp_path):
    ready = dla_toolkit.prepare(
        original, tmp_path / "ready", allow_host=True, precision="int8", calibration_data=FRAMES
    )
    loadable = build_loadable(ready)
    result = verify_loadable(loadable, original, data=FRAMES[:2], prepared=ready, metric=lambda f: f(FRAMES[0]).mean())
    assert all(tensor.device_vs_simulation_db > tensor.sqnr_db for tensor in result.checks[0].tensors)
    with Context(loadable) as context:
        assert result.scores["loadable"] == context.submit(FRAMES[0]).mean()
    assert result.scores["float"] != result.scores["loadable"] == pytest.approx(result.scores["simulation"])


def test_a_loadable_with_no_manifest_needs_the_model(tmp_path):
    model = models.two_by_two(tmp_path / "m.onnx")
    (tmp_path / "bare.dla").write_bytes(bytes(build_loadable(model)))
    assert "--model" in refusal("verify", tmp_path / "bare.dla")
    assert toolkit_json("verify", tmp_path / "bare.dla", "--model", model)["passed"]
    (tmp_path / "bare.dla").write_bytes(bytes(build_loadable(models.classifier(model))))
    assert toolkit_json("verify", tmp_path / "bare.dla", "--model", model)["passed"]


def test_another_models_file_is_named_as_such(loadable, tmp_path):
    with pytest.raises(dla_toolkit.InputError, match="detections"):
        verify_loadable(loadable, models.classifier(tmp_path / "other.onnx", size=32))


@pytest.fixture(scope="module", params=["fp16", "int8"])
def large_map(request):
    model = export("(float[1,3,32,32] x) => (y) { y = Conv(x, w) }", w=(600, 3, 1, 1))
    return build(model, request.param)


def on_a_device(change, loadable, monkeypatch):
    trace = Context.trace
    monkeypatch.setattr(Context, "trace", lambda *given: {**(found := trace(*given)), "y": change(found["y"].copy())})
    return verify_loadable(loadable)


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_a_dead_slice_fails_though_none_of_its_values_is_stored(large_map, axis, monkeypatch):
    (example, _) = Examples.from_bytes(large_map.examples(), large_map.manifest.interface).items

    def zeroed(result):
        places = np.indices(result.shape)[axis]
        dead = min(set(places.flat) - set(on_grid(places, example.simulated["y"].shape).flat))
        return np.where(places == dead, 0, result)

    assert not on_a_device(zeroed, large_map, monkeypatch)


def test_a_device_that_rounds_otherwise_passes(large_map, monkeypatch):
    step = large_map.manifest.parts[0].outputs[0].scale

    def rounded(result):
        return result + np.random.default_rng(0).integers(0, 2, result.shape) * (step or np.spacing(np.float16(result)))

    assert on_a_device(rounded, large_map, monkeypatch)


@pytest.fixture(scope="module")
def saturating():
    """Two of its logits lie mostly far below where the Sigmoid is flat, and there the DLA's output is clipped."""
    weights = np.random.default_rng(0).standard_normal((4, 3, 1, 1), np.float32) * np.float32(
        [[[[1]]], [[[1]]], [[[9]]], [[[9]]]]
    )
    body = "raw = Conv(x, w, bias) y = Sigmoid(raw)"
    model = export(f"(float[1,3,32,32] x) => (y) {{ {body} }}", w=weights, bias=np.float32([-6, -6, -60, -60]))
    options = {"allow_host": True, "layer_precision": ["Sigmoid*:fp32"], "output_format": "chw32"}
    return build_loadable(model, precision="int8", calibration_data=FRAMES, **options)


def test_an_output_that_saturates_by_design_is_held_to_a_reference_that_does(saturating, monkeypatch):
    (binding,) = saturating.manifest.parts[0].outputs
    inner, _ = verify_loadable(saturating).checks[0].tensors
    assert (inner.name, inner.verdict) == ("raw/rescaled", "pass")
    assert min(inner.sqnr_db, inner.required_db + 12, saturating.manifest.accuracy.tensors[inner.name].median_db) > 20

    def with_a_wrong_gain(*given, trace=Context.trace):
        found = trace(*given)
        return {**found, binding.name: found[binding.name] * np.float32([0.85, 1, 1, 1])[:, None, None]}

    monkeypatch.setattr(Context, "trace", with_a_wrong_gain)
    assert verify_loadable(saturating).checks[0].tensors[0].verdict == "fail"


def test_what_a_host_part_selects_from_is_judged_in_a_build_that_saw_no_data(tmp_path):
    body = "a = Conv(x, w) scores = Atan(a) y = ArgMax<axis=1>(scores)"
    model, options = export(f"(float[1,3,32,32] x) => (y) {{ {body} }}", w=(8, 3, 1, 1)), {"allow_host": True}
    ready = dla_toolkit.prepare(model, tmp_path / "ready", precision="int8", calibration_data=FRAMES / 20, **options)
    loadable = build_loadable(model, precision="int8", calibration_cache=ready / "calibration.cache", **options)
    assert verify_loadable(loadable, model, data=FRAMES[:2] / 20)
    verdicts = {t.name: t.verdict for t in verify_loadable(loadable, model, data=FRAMES[:2]).checks[0].tensors}
    assert (verdicts["scores"], verdicts["y"]) == ("fail", "not judged")


def test_data_that_the_inputs_step_rounds_away_fails_but_one_dark_frame_does_not():
    model, pixels = export("(float[1,3,32,32] x) => (y) { y = Conv(x, w) }", w=(8, 3, 1, 1)), np.abs(FRAMES) * 64
    loadable = build_loadable(model, precision="int8", calibration_data=pixels, repair=False)
    result = verify_loadable(loadable, model, data=pixels / 255)
    assert not result
    assert result.checks[0].tensors[0].name == "x"
    assert verify_loadable(loadable, model, data=[pixels[0] / 255, pixels[1]])
    assert verify_loadable(loadable, model, data=pixels * 0)


@pytest.mark.parametrize(("noise", "verdict"), [(0.05, "pass"), (0.2, "fail")])
def test_a_head_that_was_silent_in_an_fp16_build_may_have_its_usual_error_when_it_fires(noise, verdict):
    comparison = Comparison("y", Baseline(working_range=1 / 128, built_db=58.0, is_known_sound=True))
    comparison.add({"y": FRAMES[:1] + noise * FRAMES[1:2]}, Example({}, {"y": FRAMES[:1]}))
    assert comparison.result().verdict == verdict
