import json

import numpy as np
import onnx
import pytest

from dla_toolkit import InputError, check
from tests.compiler.exports import checked, export

CLASSIFIER = export(
    """(float[1,3,8,8] x) => (float[1,10] y) {
        [stem] c = Conv(x, w) [swish] h = HardSwish(c) [pool] p = GlobalAveragePool(h)
        [flatten] f = Flatten(p) [head] y = Gemm(f, v)
    }""",
    w=(16, 3, 3, 3),
    v=(16, 10),
)
BLOCKED = export(
    """(float[1,16,8,8] x) => (float[a,b,c,d] y) {
        [stem] c = Conv(x, w) [atan1] e = Atan(c) [atan2] f = Atan(e) [attention] m = MatMul(f, f)
        [last] d = Conv(m, w) [norm] y = LRN<size=11>(d)
    }""",
    w=(16, 16, 3, 3),
)


def test_a_classifier_fits_after_the_rewrites():
    report = check(CLASSIFIER)
    assert (report.verdict, report.loadables, report.dla_mac_fraction, report.findings) == ("yes", 1, 1, [])
    assert report.macs == 16 * 6 * 6 * 27 + 16 * 10
    assert {node for rewrite in report.rewrites for node in rewrite.nodes} >= {"swish", "pool", "head"}


def test_as_is_lists_each_blocker_with_what_we_would_do():
    report = check(CLASSIFIER, as_is=True)
    assert not report
    assert [(f.node, f.op) for f in report.findings] == [
        ("swish", "HardSwish"),
        ("pool", "GlobalAveragePool"),
        ("flatten", "Flatten"),
        ("head", "Gemm"),
    ]
    assert all("we will" in finding.action for finding in report.findings)


def test_json_has_every_blocker_and_the_split(command):
    result = command(BLOCKED, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"], report["loadables"], report["dla_mac_fraction"]) == (
        1,
        "no",
        2,
        pytest.approx((36 + 16) * 2304 / ((36 + 16) * 2304 + 16 * 6**3)),
    )
    assert [(f["node"], f["op"], f["rule"], f["verdict"]) for f in report["findings"]] == [
        ("atan1", "Atan", "operator", "no"),
        ("atan2", "Atan", "operator", "no"),
        ("attention", "MatMul", "matmul", "no"),
        ("norm", "LRN", "lrn-size", "no"),
    ]
    assert "size 11" in report["findings"][-1]["message"]
    assert "3, 5, 7, 9" in report["findings"][-1]["message"]
    assert report["crossing_bytes"] == 2 * 16 * (36 + 36 + 16)


def test_text_groups_causes_and_calls_itself_a_prediction(command):
    result = command(BLOCKED, "--allow-host", "--verbose")
    assert result.exit_code == 0
    assert "prediction" in result.stdout
    assert result.stdout.count("[operator]") == 1
    assert "Atan (2 nodes: 'atan1', 'atan2')" in result.stdout


def test_uncertain_is_a_success_and_builds_with_a_warning(command, caplog):
    model = export("(float[1,4,8,8] x) => (y) { y = Sin(x) }")
    result = command(model, "--json")
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (0, "uncertain")
    assert checked(model).records.fit.uncertain_rules == ["unproven-operator"]
    assert "unproven-operator" in caplog.text


def test_int8_needs_no_calibration_data_and_bad_input_is_status_2(command):
    assert command(CLASSIFIER, "--precision", "int8").exit_code == 0
    assert command(CLASSIFIER, "--shape", "nope:1x3x8x8").exit_code == 2


def test_findings_name_the_users_operator():
    model = export(
        '(float[1,4,8,8] x) => (y) { [up] y = Upsample<mode="linear">(x, s) }', 9, s=np.float32([1, 1, 2, 2])
    )
    assert [(f.node, f.op) for f in check(model, as_is=True).findings if f.node] == [("up", "Upsample")]


def test_names_cannot_drive_the_terminal(command):
    model = onnx.load_from_string(BLOCKED.SerializeToString())
    model.graph.node[1].name = "\x1b[2Jatan"
    assert "\x1b" not in command(model).stdout


def test_an_input_that_cannot_be_hwc4_is_refused():
    assert check(CLASSIFIER, input_format="dla_hwc4")
    with pytest.raises(InputError, match="16 channels"):
        check(BLOCKED, input_format="dla_hwc4", allow_host=True)


def test_heavy_fp16_work_gets_a_warning_and_memory_is_shown():
    model = export("(float[1,64,256,128] x) => (y) { c = Conv(x, w) y = Relu(c) }", w=(64, 64, 3, 3))
    report = check(model)
    assert "ten times slower" in str(report)
    assert (report.weight_bytes, report.tensor_bytes) == (2 * 64 * 64 * 9, 2 * 64 * 254 * 126)
    assert "ten times slower" not in str(check(model, precision="int8"))


def test_a_qdq_model_is_stripped_and_keeps_its_scales():
    nodes = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = Conv(d, w)"
    model = export(f"(float[1,3,8,8] x) => (y) {{ {nodes} }}", s=np.float32(0.5), z=np.int8(0), w=(4, 3, 1, 1))
    assert check(model, precision="int8").verdict == "yes"
    assert checked(model, precision="int8").imported_scales == {"x": 0.5}
