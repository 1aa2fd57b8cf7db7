"""What the parser makes of a node decides the build, on the fake TensorRT as in our verdict."""

import numpy as np
import pytest

from dla_toolkit import InputError, build_loadable, check
from dla_toolkit.compiler.backends import tensorrt
from dla_toolkit.compiler.numerics.qdq_insert import insert_qdq
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import DlaGraph
from tests.compiler.rule_cases import CASES, conv, op
from tests.tensorrt_backend.fake import JETPACK, install
from tests.tensorrt_backend.parts import bind, fp16_part
from tests.tiny import Tiny

BY_NAME = {case.name: case for case in CASES}
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "version", "complaint"),
    [
        ("INT64 Slice", "10.3.0", "CONSTANT"),
        *(pytest.param("INT64 Slice", version, "CONSTANT", marks=SLOW) for version in ("10.7.0", "11.5.1")),
        *(
            pytest.param(name, "10.3.0", "CONSTANT", marks=SLOW)
            for name in ("PRelu", "Mul by a constant", "Concat with a constant", "output_padding")
        ),
        pytest.param("pool dilation", "10.3.0", "UNSUPPORTED_NODE", marks=SLOW),
        pytest.param("Softmax before a Slice", "10.3.0", "directly connected", marks=SLOW),
    ],
)
def test_the_fake_refuses_it_as_it_is(monkeypatch, tmp_path, name, version, complaint):
    install(monkeypatch, tmp_path, version)
    with pytest.raises(tensorrt.NetworkRefusedError) as refusal:
        tensorrt.TensorRtBackend().compile(fp16_part(BY_NAME[name].model()), ModelOptions(), JETPACK[version])
    assert complaint in f"{refusal.value}{refusal.value.log}"


@SLOW
def test_tensorrt_8_takes_an_int64_slice(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, "8.6.2")
    assert tensorrt.TensorRtBackend().compile(fp16_part(BY_NAME["INT64 Slice"].model()), ModelOptions(), "6.0")


@pytest.mark.parametrize("precision", ["fp16", pytest.param("int8", marks=SLOW)])
def test_all_of_them_build_at_the_first_try_once_rewritten(monkeypatch, tmp_path, caplog, precision):
    net = Tiny()
    x = net.PRelu(net.conv(net.input(1, 3, 6, 6), 8), net.weights(8, 1, 1))
    x = net.ConvTranspose(x, net.weights(8, 4, 2, 2), strides=[2, 2], output_padding=[1, 1])
    x = net.Add(net.Slice(x, [1, 1], [2**63 - 1, -1], [1, 2]), net.weights(11, 13))
    model = net.model(net.conv(net.Concat(net.Softmax(x, axis=1), net.weights(1, 2, 11, 13), axis=1), 2))
    data = {"calibration_data": net.random.standard_normal((8, 3, 6, 6), np.float32)} if precision == "int8" else {}
    fake = install(monkeypatch, tmp_path)
    assert check(model, precision=precision).verdict == "yes"
    build_loadable(model, target="tensorrt", precision=precision, **data)
    assert len(fake.builds) == 1
    assert "missing scale" not in caplog.text


def test_a_constant_too_large_to_compute_goes_to_the_host():
    net = Tiny()
    x = net.conv(net.input(1, 1, 700, 700), 1, 7, pads=[3] * 4)
    model = net.model(net.Add(x, net.weights(700, 700)))
    report = check(model)
    assert (report.verdict, [finding.rule for finding in report.findings]) == ("no", ["constant-operand"])
    assert "too large to compute from weights" in report.text(verbose=True)
    assert check(model, allow_host=True).verdict == "yes"


def test_the_tensor_inside_a_softmax_gets_its_range(monkeypatch, tmp_path, caplog):
    net = Tiny()
    x = net.input(1, 8, 1, 1)
    y = net.Softmax(x, axis=1)
    part = DlaGraph(net.model(y), (bind(x, "chw32", 1 / 8),), (bind(y, "chw32", 1 / 128),))
    insert_qdq(part.model, {x.name: 1 / 8, y.name: 1 / 128})
    fake = install(monkeypatch, tmp_path)
    tensorrt.TensorRtBackend().compile(part, ModelOptions(precision="int8"), "6.2")
    assert fake.told["ranges"]["(Unnamed Layer* 0)_output"] == 127 / 128
    assert "missing scale" not in caplog.text


@pytest.mark.parametrize(
    ("first", "expected"),
    [(conv(3), "dla_hwc4"), (conv(3, dilations=(1, 2)), "dla_linear"), (op("Relu"), "dla_linear")],
    ids=["a convolution", "a dilated one", "another layer"],
)
def test_an_rgb_input_is_dla_hwc4_only_where_that_is_allowed(first, expected):
    net = Tiny()
    model = net.model(first(net, net.input(1, 3, 128, 128)))
    assert build_loadable(model, target="virtual").manifest.parts[0].inputs[0].format == expected
    if expected != "dla_hwc4":
        with pytest.raises(InputError, match="cannot be dla_hwc4"):
            check(model, input_format="dla_hwc4")


@SLOW
@pytest.mark.parametrize(
    ("batches", "sram", "expected"), [((1,), None, 1024), ((1, 2), None, 512), ((1, 2), 1 << 20, 1024)]
)
def test_several_loadables_share_the_sram_unless_told_otherwise(monkeypatch, tmp_path, batches, sram, expected):
    net = Tiny()
    model = net.model(*(net.conv(net.input(batch, 4, 4, 4), 4) for batch in batches))
    fake = install(monkeypatch, tmp_path)
    build_loadable(model, target="tensorrt", allow_host=True, sram=sram)
    assert (len(fake.builds), fake.told["pools"]["DLA_MANAGED_SRAM"]) == (len(batches), expected << 10)
