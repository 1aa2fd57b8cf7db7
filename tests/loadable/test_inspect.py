import pytest

from dla_toolkit import build_loadable
from tests.command import refusal, toolkit, toolkit_json
from tests.loadable.orin_like import orin_like
from tests.tiny import Tiny


def brief(tensors):
    return [[tensor[key] for key in ("name", "shape", "dtype", "format", "size", "scale")] for tensor in tensors]


@pytest.mark.parametrize(
    ("precision", "stored"), [("fp16", ["float16", "chw16", 65536, None]), ("int8", ["int8", "chw32", 32768, 1.0])]
)
def test_the_sample(tmp_path, precision, stored):
    path = build_loadable(precision=precision, target="virtual").save(tmp_path / "sum é.dla")
    report = toolkit_json("inspect", path)
    assert brief(report["inputs"] + report["outputs"]) == [
        [name, [1, 32, 32, 32], *stored] for name in ("inputA", "inputB", "output")
    ]
    assert (report["device"], report["layers"], report["manifest"]["build"]["precision"]) == (
        "virtual",
        ["sum"],
        precision,
    )
    assert "for the virtual DLA" in toolkit("inspect", path).stdout


def test_with_no_manifest_tensors_are_in_the_files_order(tmp_path):
    (tmp_path / "bare.dla").write_bytes(bytes(build_loadable(target="virtual")))
    report = toolkit_json("inspect", tmp_path / "bare.dla")
    assert [(tensor["name"], tensor["stored_name"]) for tensor in report["inputs"]] == [
        ("inputB", "inputB'"),
        ("inputA", "inputA'"),
    ]
    assert report["manifest"] is None


def test_a_split_model(tmp_path):
    net = Tiny()
    long_name = "a name that cuDLA would cut short " * 4
    model = net.save(tmp_path / "split.onnx", net.Exp(net.conv(net.input(1, 3, 8, 8, name=long_name), 4)))
    folder = build_loadable(model, allow_host=True, input_format="chw16", target="virtual").save(tmp_path / "split")
    report = toolkit_json("inspect", folder)
    assert [part["kind"] for part in report["parts"]] == ["loadable", "host"]
    assert brief(report["inputs"]) == [[long_name, [1, 3, 8, 8], "float16", "chw16", 2048, None]]
    assert brief(report["outputs"])[0][1:] == [[1, 4, 8, 8], "float32", None, None, None]
    assert "01-host.onnx: ONNX part for the host" in toolkit("inspect", folder).stdout


def test_pools_and_layers_are_printed_and_names_stay_text(tmp_path):
    (tmp_path / "orin.dla").write_bytes(orin_like(layers=["\x1b[2J\nlayer"], output_name="[red]\x1b[31m'"))
    text = toolkit("inspect", tmp_path / "orin.dla").stdout
    assert "SRAM 948 KiB" in text
    assert "\\x1b[2J\\nlayer" in text
    assert "[red]\\x1b[31m" in text


def test_a_manifest_that_lists_other_tensors_is_refused(tmp_path):
    path = build_loadable(target="virtual").save(tmp_path / "sum.dla")
    manifest = tmp_path / "sum.dla.json"
    manifest.write_text(manifest.read_text().replace('"inputB"', '"inputC"'))
    assert "its manifest lists 'inputA', 'inputC'" in refusal("inspect", path)


def test_a_missing_file_is_bad_input(tmp_path):
    assert "Cannot read" in refusal("inspect", tmp_path / "none.dla")
