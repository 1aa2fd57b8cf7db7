"""A build whose own simulation is broken is mended or refused, and a sound one is neither refused nor failed."""

import json

import numpy as np
import pytest

from dla_toolkit import Context, MismatchError, build_loadable, prepare, verify_loadable, virtual
from dla_toolkit.measure import sqnr_db
from tests.command import toolkit
from tests.compiler.exports import export, run_original

IMAGE = "float[1,3,16,16] x"
DATA = np.random.default_rng(0).standard_normal((16, 3, 16, 16), np.float32)


def log_of_a_small_number():
    """INT8 rounds the least values of d to 0."""
    body = "a = Conv(x, u) r = Relu(a) b = Conv(r, v) c = Relu(b) d = Conv(c, w, least) y = Log(d)"
    last = np.eye(1, 32, dtype=np.float32)[..., None, None] * 3
    return export(f"({IMAGE}) => (y) {{ {body} }}", u=(32, 3, 3, 3), v=(32, 32, 3, 3), w=last, least=np.float32([0.01]))


def cancelling():
    """Its result is the small difference of two large sums, of which FP16 keeps nothing."""
    body = "a = Conv(x, w, big) b = Conv(x, v, big) y = Sub(a, b)"
    return export(f"({IMAGE}) => (y) {{ {body} }}", w=(4, 3, 1, 1), v=(4, 3, 1, 1), big=np.full(4, 3e4, "f4"))


def quiet_head():
    """An objectness that is near 0 but where a picture holds an object, as every third does."""
    random = np.random.default_rng(0)
    first, last = (np.abs(random.standard_normal(shape, np.float32)) for shape in ((16, 3, 3, 3), (1, 16, 3, 3)))
    body = "a = Conv<pads=[1,1,1,1]>(x, w) r = Relu(a) logit = Conv(r, v, bias) y = Sigmoid(logit)"
    model = export(f"({IMAGE}) => (y) {{ {body} }}", w=first / 22, v=last / 8, bias=np.float32([-9]))
    data = random.uniform(0, 0.2, (16, 3, 16, 16)).astype(np.float32)
    data[2::3, :, 4:11, 4:11] = 1
    return model, data


@pytest.mark.parametrize("data", [None, DATA])
def test_a_broken_build_writes_nothing_and_leaves_the_earlier_one(data, tmp_path):
    output = tmp_path / "m.dla"
    build_loadable(output=output)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(MismatchError, match=r"broken.*'y' is far from the float model's.*accept_loss=True"):
        build_loadable(cancelling(), output=output, calibration_data=data)
    with pytest.raises(MismatchError):
        prepare(cancelling(), tmp_path / "ready", calibration_data=data)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_accepted_loss_is_recorded_and_still_fails_verify(tmp_path):
    (tmp_path / "m.onnx").write_bytes(cancelling().SerializeToString())
    command = ("build-loadable", tmp_path / "m.onnx", "-o", tmp_path / "m.dla", "--json")
    assert "--accept-loss" in json.loads(toolkit(*command, status=1).stdout)["error"]
    assert "'y'" in json.loads(toolkit(*command, "--accept-loss").stdout)["manifest"]["accuracy"]["fault"]
    assert "The build itself is broken" in toolkit("verify", tmp_path / "m.dla", status=1).stdout


def test_what_is_not_finite_is_mended_in_fp16_and_fails_verify_if_accepted():
    model, options = log_of_a_small_number(), {"precision": "int8", "calibration_data": DATA * 2, "allow_host": True}
    accepted = build_loadable(model, accept_loss=True, **options)
    assert "NaN or infinite" in accepted.manifest.accuracy.fault
    for bar in (None, -100):
        assert not verify_loadable(accepted, model, data=DATA * 2, min_sqnr=bar)

    mended = build_loadable(model, **options)
    assert mended.manifest.accuracy.fault is None
    assert mended.manifest.int8.fp16_work_fraction < 0.05
    with Context(mended) as context:
        assert sqnr_db(run_original(model, {"x": DATA[:1] * 2})["y"], context.submit(DATA[:1] * 2)) > 15
    assert verify_loadable(mended, model, data=DATA * 2)


def test_a_cure_that_is_mostly_fp16_is_not_taken_unasked(caplog):
    body = "a = Conv(x, w, big) b = Conv(x, v, big) y = Sub(a, b)"
    model = export(f"({IMAGE}) => (y) {{ {body} }}", w=(128, 3, 5, 5), v=(128, 3, 5, 5), big=np.full(128, 250, "f4"))
    options = {"precision": "int8", "calibration_data": DATA, "repair": False}
    with caplog.at_level("INFO", "dla_toolkit"), pytest.raises(MismatchError, match="min_sqnr=20"):
        build_loadable(model, **options)
    assert "too much to do unasked" in caplog.text
    assert build_loadable(model, min_sqnr=15, **options).manifest.int8.fp16_work_fraction > 0.5


def test_a_head_that_is_mostly_silent_builds_and_verifies_but_not_on_a_dead_device():
    model, data = quiet_head()
    loadable = build_loadable(model, precision="int8", calibration_data=data)
    assert loadable.manifest.int8.fp16_layers == []
    assert verify_loadable(loadable)
    assert verify_loadable(loadable, model, data=data)
    assert verify_loadable(loadable, model, data=data[:2])  # It is silent on both.
    with virtual.configured(arithmetic=False):
        assert not verify_loadable(loadable)


def test_a_host_output_that_magnifies_rounding_is_judged():
    model = export(f"({IMAGE}) => (y) {{ s = Conv(x, w) y = Tan(s) }}", w=np.full((1, 3, 3, 3), 2, "f4"))
    loadable = build_loadable(model, precision="int8", calibration_data=DATA, allow_host=True, accept_loss=True)
    verdicts = {tensor.name: tensor.verdict for tensor in verify_loadable(loadable, model, data=DATA).checks[0].tensors}
    assert verdicts == {"s": "pass", "y": "fail"}


@pytest.mark.parametrize("last", ["Log(a)", "Sqrt(a)", "Reciprocal(a)", "Div(x, a)"])
def test_a_model_for_positive_inputs_builds_and_verifies_with_no_data(last):
    random = np.random.default_rng(0)
    weights, frame = (random.uniform(0.1, 1, shape).astype(np.float32) for shape in ((3, 3, 1, 1), (1, 3, 128, 128)))
    model = export(f"(float[1,3,128,128] x) => (y) {{ a = Conv(x, w) y = {last} }}", w=weights)
    loadable = build_loadable(model, allow_host=True)
    with Context(loadable) as context:
        assert sqnr_db(run_original(model, {"x": frame})["y"], context.submit(frame)) > 40
    assert verify_loadable(loadable)
    assert verify_loadable(loadable, model, data=frame)


@pytest.mark.parametrize("last", ["y = Conv(r, v)", "f = Flatten(r) y = Gemm<transB=1>(f, v)"])
def test_the_quiet_entries_of_a_vector_survive_beside_loud_ones(last):
    weights = np.random.default_rng(0).standard_normal((6, 4, 14, 14), np.float32) / 20
    weights[:4] *= 600
    weights = weights.reshape(6, -1) if "Gemm" in last else weights
    model = export(f"({IMAGE}) => (y) {{ a = Conv(x, u) r = Relu(a) {last} }}", u=(4, 3, 3, 3), v=weights)
    with Context(build_loadable(model, precision="int8", calibration_data=DATA)) as context:
        results = np.stack([context.submit(sample).ravel() for sample in DATA])
    expected = np.stack([run_original(model, {"x": sample[None]})["y"].ravel() for sample in DATA])
    assert sqnr_db(expected[:, 4:], results[:, 4:]) > 20


def test_quiet_channels_survive_beside_loud_ones_in_a_build_from_a_cache_alone(tmp_path):
    weights = np.random.default_rng(0).standard_normal((6, 8, 1, 1), np.float32)
    weights[:4] *= 600
    model = export(f"({IMAGE}) => (y) {{ a = Conv(x, u) r = Relu(a) y = Conv(r, v) }}", u=(8, 3, 3, 3), v=weights)
    ready = prepare(model, tmp_path / "ready", precision="int8", calibration_data=DATA, repair=False)
    with Context(build_loadable(model, precision="int8", calibration_cache=ready / "calibration.cache")) as context:
        assert sqnr_db(run_original(model, {"x": DATA[:1]})["y"][:, 4:], context.submit(DATA[:1])[:, 4:]) > 20
