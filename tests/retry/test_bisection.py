"""Where no form builds: the piece at fault, its bug report, and the host."""

import json
import math
import shlex
import shutil
import zipfile

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dla_toolkit
from dla_toolkit.compiler.backends.tensorrt import BuilderCrashError, BuilderError, NetworkRefusedError
from dla_toolkit.compiler.ir.query import constant
from dla_toolkit.compiler.retry import bug_report, host, search
from dla_toolkit.compiler.retry.bisection import smallest_failing
from dla_toolkit.compiler.retry.open_part import OpenPart
from dla_toolkit.loadable.manifest import HostPart
from tests.command import toolkit
from tests.retry import picky
from tests.retry.picky import Picky, assert_computes, chain, forms_of, keywords, samples
from tests.tensorrt_backend.fake import install
from tests.tensorrt_backend.parts import int8_part, named
from tests.tiny import Tiny


@pytest.fixture
def model(tmp_path):
    return chain(tmp_path / "mine.onnx", ["Relu", "Sigmoid", "Relu"])


def refusal_of(*arguments, **options):
    with pytest.raises(BuilderError) as raised:
        dla_toolkit.build_loadable(*arguments, **options)
    return raised.value


@given(st.integers(1, 200), st.integers(0, 199), st.integers(1, 3))
def test_bisection_finds_a_run_of_layers_in_a_logarithmic_number_of_builds(count, start, length):
    net = Tiny()
    x = net.input(1, 1, 1, 1)
    for _ in range(count):
        x = net.Relu(x)
    nodes, asked = tuple(net.model(x).graph), []
    fault = nodes[start % count :][:length]
    assert smallest_failing(nodes, lambda piece: asked.append(piece) or set(fault) <= set(piece)) == fault
    assert len(asked) <= 2 * math.ceil(math.log2(count)) + 2


def test_bisection_drops_a_branch_and_asks_only_about_connected_pieces():
    net = Tiny()
    source = net.Relu(net.input(1, 1, 1, 1))
    first, aside = net.Tanh(source), net.Abs(source)
    second = net.Sigmoid(first)
    graph = net.model(net.Add(second, aside)).graph

    def fails(piece):
        kinds = {node.op_type for node in piece}
        assert kinds != {"Abs", "Sigmoid"}
        return kinds >= {"Tanh", "Sigmoid"}

    assert [node.op_type for node in smallest_failing(graph, fails)] == ["Tanh", "Sigmoid"]


@pytest.mark.parametrize(
    ("precision", "how"),
    [("int8", "silent"), *(pytest.param("fp16", how, marks=pytest.mark.slow) for how in ("crash", "compiler"))],
)
def test_the_piece_is_named_in_the_users_terms_and_reported(monkeypatch, tmp_path, model, precision, how):
    Picky(monkeypatch, {"op": "Conv", "after": "Sigmoid"}, how=how)
    theirs = tmp_path / "model.dla.bug-report.zip"
    theirs.write_text("mine")
    error = refusal_of(model, output=tmp_path / "model.dla", **keywords(precision))
    assert isinstance(error, BuilderCrashError if how == "crash" else NetworkRefusedError)
    assert error.nodes == ("my/act[1]", "my/conv1")
    assert "The smallest piece that fails is 'my/act[1]', 'my/conv1'" in str(error)
    assert "allow_host=True" in str(error)
    assert (error.bug_report, theirs.read_text()) == (tmp_path / "model.dla.bug-report2.zip", "mine")
    assert not (tmp_path / "model.dla").exists()
    with zipfile.ZipFile(error.bug_report) as report:
        contents = {name: report.read(name) for name in report.namelist()}
    piece, facts = onnx.load_from_string(contents["piece.onnx"]), json.loads(contents["report.json"])
    onnx.checker.check_model(piece, full_check=True)
    assert [node.op_type for node in piece.graph.node if "Linear" not in node.op_type] == ["Sigmoid", "Conv"]
    assert (facts["tensorrt"], facts["precision"], facts["fails_with_random_weights"]) == ("10.3.0", precision, True)
    assert (b"error code 8" in contents["tensorrt.log"]) == (how == "compiler")
    assert not any(word in content for content in contents.values() for word in (b"my/", b"mine"))


def test_a_report_is_the_same_whatever_the_weights_scales_names_and_metadata():
    one, other = int8_part(), int8_part(scale=0.3, weight_gain=7.0)
    other.model.doc_string = other.model.graph.doc_string = other.model.graph.name = "secret"
    other.model.metadata_props["names"] = "secret"
    for node in other.model.graph:
        node.doc_string = node.metadata_props["stack"] = "secret"
    one, other = (bug_report.anonymous(part) for part in (one, other))
    assert bug_report.serialize(one.model) == bug_report.serialize(other.model)
    assert (one.inputs, one.outputs, len(one.fp16_layers)) == (other.inputs, other.outputs, 2)
    theirs, ours = (OpenPart.of(part).graph.initializers.values() for part in (int8_part(), one))
    assert all(not np.array_equal(constant(a), constant(b)) for a in theirs for b in ours)


@pytest.mark.slow
def test_a_failure_that_needs_the_users_weights_is_told_as_such(monkeypatch, tmp_path, model):
    backend = Picky(monkeypatch)
    build = backend.compile

    def refuse(part, *others):
        if any(node.name == "my/conv1" for node in part.model.graph):
            raise NetworkRefusedError("no", "my/conv1 has scale 0.5")
        return build(part, *others)

    backend.compile = refuse
    error = refusal_of(model, output=tmp_path / "model.dla")
    assert "your weights or scales play a part" in str(error)
    assert zipfile.ZipFile(error.bug_report).read("tensorrt.log") == b""


@pytest.mark.slow
def test_the_bounds_hold(monkeypatch, model):
    monkeypatch.setattr(search, "MOST_BUILDS", 2)
    monkeypatch.setattr(search, "MOST_PIECES", 2)
    backend = Picky(monkeypatch, picky.SIGMOID, how="silent")
    error = refusal_of(model)
    assert len(backend.parts) == 4
    assert "my/act[1]" in error.nodes


@pytest.mark.slow
def test_no_layer_is_blamed_if_nothing_builds(monkeypatch, tmp_path, model):
    Picky(monkeypatch, {"pool": "DLA_MANAGED_SRAM", "above": 0}, how="crash")
    error = refusal_of(model, output=tmp_path / "model.dla", allow_host=True)
    assert "the model is not at fault" in str(error)
    assert (error.nodes, error.bug_report) == ((), None)


def host_operators(loadable):
    parts = zip(loadable.manifest.parts, loadable.contents, strict=True)
    models = [onnx.load_from_string(content) for part, content in parts if isinstance(part, HostPart)]
    return [node.op_type for model in models for node in model.graph.node]


@pytest.mark.parametrize(
    ("precision", "how"), [("fp16", "log"), pytest.param("int8", "silent", marks=pytest.mark.slow)]
)
def test_with_allow_host_the_build_goes_on(monkeypatch, tmp_path, model, precision, how):
    Picky(monkeypatch, picky.SIGMOID, how=how)
    loadable = dla_toolkit.build_loadable(model, output=tmp_path / "out", allow_host=True, **keywords(precision))
    assert "Sigmoid" in host_operators(loadable)
    assert [(each.form, each.names) for each in loadable.manifest.build.workarounds] == [("host", ("my/act[1]",))]
    assert "--layer-precision=my/act[[]1]:fp32" in loadable.manifest.build.command
    assert (tmp_path / "out.bug-report.zip").exists() == (how == "silent")
    assert_computes(loadable, model)
    assert dla_toolkit.verify_loadable(tmp_path / "out", model=model)


@pytest.mark.slow
def test_only_what_has_no_second_form_goes_to_the_host(monkeypatch, tmp_path):
    Picky(monkeypatch, picky.SLICE, picky.RESIZE, picky.BROADCAST, how="silent")
    model = picky.gated(tmp_path / "gated.onnx")
    loadable = dla_toolkit.build_loadable(model, allow_host=True)
    assert forms_of(loadable) == ["split-for-slice", "host"]
    assert loadable.manifest.build.workarounds[-1].names == ("my/product",)
    assert_computes(loadable, model)


@pytest.mark.slow
def test_layers_of_one_kind_go_to_the_host_in_one_round(monkeypatch, tmp_path, caplog):
    Picky(monkeypatch, picky.SIGMOID)
    model = chain(tmp_path / "model.onnx", ["Sigmoid"] * (host.MOST_ROUNDS + 1))
    assert host_operators(dla_toolkit.build_loadable(model, allow_host=True)).count("Sigmoid") == host.MOST_ROUNDS + 1
    assert caplog.text.count("Building again") == 1


@pytest.mark.slow
def test_a_model_with_nothing_left_for_dla_keeps_tensorrts_error(monkeypatch, tmp_path):
    Picky(monkeypatch, {"op": "Conv"})
    assert "cannot go on" in str(refusal_of(chain(tmp_path / "model.onnx", []), allow_host=True))


@pytest.mark.slow
def test_an_iterator_calibrates_both_rounds_even_if_it_reuses_its_buffer(monkeypatch, model):
    def frames(buffer=np.empty((3, 8, 8), np.float32)):  # noqa: B008
        for sample in samples():
            buffer[:] = sample
            yield buffer

    Picky(monkeypatch, picky.SIGMOID)
    once, again = (
        dla_toolkit.build_loadable(model, precision="int8", calibration_data=data, repair=False, allow_host=True)
        for data in (frames(), samples())
    )
    assert once.manifest.int8.samples == len(samples())
    assert once.contents == again.contents


@pytest.mark.slow
def test_data_that_cannot_be_copied_matters_only_to_a_second_round(monkeypatch, model):
    class Local(np.ndarray):
        pass

    options = {"precision": "int8", "repair": False, "allow_host": True}
    Picky(monkeypatch)
    assert dla_toolkit.build_loadable(model, calibration_data=iter(samples().view(Local)), **options)
    Picky(monkeypatch, picky.SIGMOID)
    assert "cannot be read twice" in str(refusal_of(model, calibration_data=iter(samples().view(Local)), **options))


@pytest.mark.slow
def test_a_prepared_folder_gives_a_command_that_works(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    np.save("data.npy", samples())
    options = {"precision": "int8", "calibration_data": "data.npy", "repair": False}
    folder = dla_toolkit.prepare(picky.gated("my model.onnx"), "ready", **options)
    Picky(monkeypatch, picky.RESIZE, picky.BROADCAST)
    error = refusal_of(folder)
    assert error.nodes == ("my/product",)
    shutil.rmtree(folder)
    toolkit(*shlex.split(str(error).splitlines()[-1])[3:])
    assert "Mul" in host_operators(dla_toolkit.build_loadable(folder))


@pytest.mark.slow
def test_the_fake_tensorrt_takes_the_pieces_and_the_report(monkeypatch, tmp_path):
    model = chain(tmp_path / "model.onnx", ["Sigmoid"])
    install(monkeypatch, tmp_path, refuse=[{**picky.SIGMOID, "how": "compiler"}])
    error = refusal_of(model, output=tmp_path / "model.dla", target="tensorrt", **keywords("int8"))
    assert error.nodes == ("my/act[0]",)
    assert b"DLA Compilation failed" in zipfile.ZipFile(error.bug_report).read("tensorrt.log")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["log", "silent"])
def test_an_unchecked_model_of_any_rank_keeps_tensorrts_error(monkeypatch, tmp_path, how):
    net = Tiny()
    flat = net.Reshape(net.conv(net.input(1, 3, 4, 4), 4), [4, 16])
    picked = net.Where(net.Greater(flat, 0.0), net.Slice(flat, [0], [1], [0]), named(net.Atan(flat), "my/atan"))
    Picky(monkeypatch, {"op": "Atan"}, how=how)
    monkeypatch.setattr(picky.VirtualBackend, "compile", lambda *_: b"built")
    error = refusal_of(net.save(tmp_path / "model.onnx", picked), output=tmp_path / "model.dla", no_check=True)
    assert "my/atan" in error.nodes


@pytest.mark.slow
@pytest.mark.parametrize("op_type", ["Sub", "Mod"])
def test_an_unchecked_models_integer_weights_stay_out_of_the_report(monkeypatch, tmp_path, op_type):
    net, secret = Tiny(), np.arange(100, 164, dtype=np.int32).reshape(1, 4, 4, 4)
    whole = net.Cast(net.conv(net.input(1, 3, 4, 4), 4), to=6)
    path = net.save(tmp_path / "model.onnx", net.Cast(getattr(net, op_type)(whole, secret), to=1))
    Picky(monkeypatch, {"op": op_type}, how="silent")
    monkeypatch.setattr(picky.VirtualBackend, "compile", lambda *_: b"built")
    error = refusal_of(path, output=tmp_path / "model.dla", no_check=True)
    assert op_type in error.nodes
    if op_type == "Sub":
        assert secret.tobytes() not in zipfile.ZipFile(error.bug_report).read("piece.onnx")
    else:  # We do not know which of its numbers are weights.
        assert not list(tmp_path.glob("*.zip"))
