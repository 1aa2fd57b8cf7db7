"""A TensorRT that refuses a form gets another, and the result is checked, recorded and remembered."""

import json

import numpy as np
import onnx_ir as ir
import pytest

import dla_toolkit
from dla_toolkit.compiler.backends.tensorrt import BuilderKilledError, BuilderMissingError, NetworkRefusedError
from dla_toolkit.compiler.ir.query import constant
from dla_toolkit.compiler.numerics.int8_model import stored_as_int8, tied_groups
from dla_toolkit.compiler.numerics.qdq_insert import insert_qdq
from dla_toolkit.compiler.retry import forms, open_part, search
from dla_toolkit.compiler.retry.open_part import OpenPart
from dla_toolkit.compiler.rewrites.builders import Builder
from dla_toolkit.errors import MachineError, MismatchError
from dla_toolkit.measure import plain_sqnr_db
from dla_toolkit.onnx_session import open_session
from tests.command import toolkit
from tests.compiler.exports import operators
from tests.retry import picky
from tests.retry.picky import Picky, assert_computes, forms_of, keywords, samples
from tests.tensorrt_backend.fake import install
from tests.tensorrt_backend.parts import fp16_part
from tests.tiny import Tiny, random_feeds, run

CURES = [
    (picky.AVERAGE, "average-by-conv"),
    (picky.RESIZE, "gate-by-broadcast"),
    (picky.SLICE, "split-for-slice"),
    (picky.HWC4, "blocked-io"),
    (picky.SRAM, "smaller-pools"),
    (picky.DRAM, "smaller-pools"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return picky.gated(tmp_path_factory.mktemp("gated") / "gated.onnx")


@pytest.fixture(scope="module")
def prepared(model):
    return {each: dla_toolkit.prepare(model, model.parent / each, **keywords(each)) for each in ("fp16", "int8")}


@pytest.mark.parametrize(
    ("precision", "how"),
    [
        ("fp16", "silent"),
        ("int8", "log"),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("int8", "crash"), ("fp16", "compiler")]),
    ],
)
@pytest.mark.parametrize(("refusal", "form"), CURES, ids=str)
def test_each_refused_form_has_a_second(monkeypatch, model, prepared, refusal, form, precision, how):
    backend = Picky(monkeypatch, refusal, how=how)
    loadable = dla_toolkit.build_loadable(prepared[precision])
    assert forms_of(loadable) == [form]
    assert len(backend.parts) == 2 if how == "log" and "op" in refusal else len(backend.parts) <= search.MOST_BUILDS
    assert_computes(loadable, model)
    assert dla_toolkit.verify_loadable(loadable)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("refusals", "expected"),
    [
        ([picky.AVERAGE, picky.RESIZE], ["average-by-conv", "gate-by-broadcast"]),
        ([picky.HWC4, picky.SRAM], ["blocked-io", "smaller-pools"]),
        ([picky.HWC4, {"format": "CHW32"}], ["linear-io"]),
        ([{**picky.SLICE, "how": "log"}, {**picky.AVERAGE, "how": "crash"}], ["average-by-conv", "split-for-slice"]),
        (
            [picky.SLICE, picky.AVERAGE, picky.RESIZE, picky.SRAM],
            ["average-by-conv", "gate-by-broadcast", "split-for-slice", "smaller-pools"],
        ),
    ],
)
@pytest.mark.parametrize("how", ["log", "silent"])
def test_several_at_once(monkeypatch, model, prepared, refusals, expected, how):
    Picky(monkeypatch, *refusals, how=how)
    loadable = dla_toolkit.build_loadable(prepared["int8"])
    assert forms_of(loadable) == expected
    assert_computes(loadable, model)
    assert dla_toolkit.verify_loadable(loadable)


@pytest.mark.parametrize("precision", [pytest.param("fp16", marks=pytest.mark.slow), "int8"])
def test_a_model_is_measured_again_and_the_change_is_told_in_its_names(monkeypatch, caplog, model, precision):
    Picky(monkeypatch, picky.AVERAGE, picky.RESIZE)
    with caplog.at_level("INFO", "dla_toolkit"):
        loadable = dla_toolkit.build_loadable(model, **keywords(precision))
    assert [each.names for each in loadable.manifest.build.workarounds] == [("my/mean",), ("my/product",)]
    assert "averages as depthwise convolutions ('my/mean')" in caplog.text
    assert caplog.text.count("has a median SQNR") == 2
    assert dla_toolkit.verify_loadable(loadable, model=model)


@pytest.mark.slow
@pytest.mark.parametrize("pins", [{}, {"my/mean": "fp16", "my/half0": "fp16", "my/product": "fp16"}], ids=str)
def test_int8_keeps_its_scales_weights_and_precisions(monkeypatch, model, pins):
    backend = Picky(monkeypatch, picky.AVERAGE, picky.RESIZE, picky.SLICE)
    dla_toolkit.build_loadable(model, precision="int8", calibration_data=samples(), layer_precision=pins)
    first, last = (OpenPart.of(backend.parts[at]) for at in (0, -1))
    assert not {"AveragePool", "Resize", "Slice"} & set(operators(last.part.model))
    assert last.scales.keys() <= first.scales.keys()
    assert all(scale == first.scales[name] for name, scale in last.scales.items() if "gate" not in name)
    for name, weights in first.weights.items():
        np.testing.assert_array_equal(last.weights[name].codes, weights.codes)
        np.testing.assert_array_equal(last.weights[name].scales, weights.scales)
    for group in tied_groups(last.part, stored_as_int8(last.part)):
        assert len({last.scales[value.name] for value in group}) == 1
    before = {value.name: first.policy.of(node) for node in first.graph for value in node.outputs}
    after = {value.name: last.policy.of(node) for node in last.graph for value in node.outputs if value.uses()}
    assert after.items() <= before.items()


def test_a_broadcast_gate_becomes_a_resize():
    net = Tiny()
    x = net.input(1, 16, 37, 6)
    part = fp16_part(net.model(net.Mul(x, net.input(1, 16, 1, 1, name="gate"))))
    enlarged = second_form(part, "gate-by-resize")
    assert operators(enlarged.model) == ["Resize", "Resize", "Slice", "Mul"]
    assert enlarged.model.graph[0].outputs[0].shape == (1, 16, 2, 1)  # The larger step comes last.
    assert operators(second_form(enlarged, "gate-by-broadcast").model) == ["Mul"]


def second_form(part, name):
    (form,) = (form for form in forms.FORMS if form.name == name)
    second = forms.SecondForms(part, dla_toolkit.compiler.options.ModelOptions(), "6.2", ()).variant({form}).part
    feeds = random_feeds(part.model)
    np.testing.assert_allclose(*(np.concatenate(run(p.model, feeds), None) for p in (part, second)), atol=1e-6)
    return second


@pytest.mark.parametrize("seed", range(12))
def test_any_slices_of_a_tensor_become_splits(seed):
    net = Tiny(seed)
    x, builder = net.input(1, 64, 6, 7), Builder(net.model())

    def bounds():
        axes = net.random.choice([1, 2, 3], net.random.integers(1, 3), replace=False)
        ends = {1: [0, 16, 32, 48], 2: range(6), 3: range(1, 8)}
        return {int(axis): tuple(map(int, sorted(net.random.choice(ends[axis], 2, replace=False)))) for axis in axes}

    part = fp16_part(net.model(*(builder.add("Relu", builder.crop(x, bounds())) for _ in range(4))))
    assert set(operators(second_form(part, "split-for-slice").model)) == {"Split", "Relu"}


def test_slices_that_tile_a_tensor_share_one_split(monkeypatch, prepared):
    backend = Picky(monkeypatch, picky.SLICE)
    dla_toolkit.build_loadable(prepared["fp16"])
    (split,) = (node for node in backend.parts[-1].model.graph if node.op_type == "Split")
    assert constant(split.inputs[1]).tolist() == [16, 16]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("refusal", "asked"), [(picky.HWC4, {"input_format": "dla_hwc4"}), (picky.SRAM, {"sram": 1 << 20})], ids=str
)
def test_what_the_user_asked_for_is_blamed_and_never_changed(monkeypatch, model, refusal, asked):
    Picky(monkeypatch, refusal, how="silent")
    with pytest.raises(NetworkRefusedError, match=f"builds without {next(iter(asked))}=") as raised:
        dla_toolkit.build_loadable(model, allow_host=True, **asked)
    assert raised.value.nodes == ()


@pytest.mark.parametrize("fault", [BuilderMissingError, BuilderKilledError, MachineError])
@pytest.mark.parametrize("after", [0, 2])
def test_a_machines_fault_ends_the_search(monkeypatch, tmp_path, prepared, fault, after):
    backend = Picky(monkeypatch, picky.SIGMOID, how="silent")
    refuse = backend.compile

    def fail(*arguments):
        if len(backend.parts) == after:
            backend.parts.append(None)
            raise fault("no memory")
        return refuse(*arguments)

    backend.compile = fail
    with pytest.raises(fault, match=r"^no memory$"):
        dla_toolkit.build_loadable(prepared["fp16"], output=tmp_path / "out/model.dla")
    assert len(backend.parts) == after + 1
    assert not list(tmp_path.glob("out/*"))


def spoil_averages(monkeypatch):
    depthwise = Builder.depthwise
    monkeypatch.setattr(Builder, "depthwise", lambda self, x, taps, windows: depthwise(self, x, 1.5 * taps, windows))


def test_a_second_form_that_is_not_equivalent_is_neither_kept_nor_remembered(monkeypatch, prepared, cache_home):
    Picky(monkeypatch, picky.AVERAGE)
    spoil_averages(monkeypatch)
    with pytest.raises(MismatchError, match="not equivalent"):
        dla_toolkit.build_loadable(prepared["fp16"])
    assert not cache_home.exists()


@pytest.mark.slow
def test_a_second_form_is_judged_on_as_many_samples_as_the_first(monkeypatch, model):
    Picky(monkeypatch, picky.SLICE)
    loadable = dla_toolkit.build_loadable(model, precision="int8", calibration_data=samples(12))
    assert forms_of(loadable) == ["split-for-slice"]
    assert (loadable.manifest.int8.held_out_samples, loadable.manifest.accuracy.samples) == (3, 12)


def coarsen_second_forms(monkeypatch):
    """They stay equivalent in float32, and become some dB worse in INT8."""

    def coarsely(model, scales, weights):
        edges = {value.name for value in (*model.graph.inputs, *model.graph.outputs)}
        insert_qdq(model, {name: scale * (1 if name in edges else 4) for name, scale in scales.items()}, weights)

    monkeypatch.setattr(open_part, "insert_qdq", coarsely)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["min_sqnr", "min_metric"])
def test_a_second_form_is_held_to_the_users_target(monkeypatch, caplog, tmp_path, model, target):
    session = open_session(model.read_bytes())
    expected = np.concatenate([session.run(None, {"x": x[None]})[0] for x in samples()])

    def metric(submit):
        return plain_sqnr_db(expected, np.concatenate([submit(x[None]) for x in samples()]))

    options = {**keywords("int8"), "metric": metric}
    first = dla_toolkit.build_loadable(model, target="virtual", **options).manifest.int8.scores["int8"]
    options[target] = first - 3
    Picky(monkeypatch, picky.AVERAGE)
    assert forms_of(dla_toolkit.build_loadable(model, **options)) == ["average-by-conv"]
    coarsen_second_forms(monkeypatch)
    with pytest.raises(MismatchError, match=r"In the second form that .*wanted"):
        dla_toolkit.build_loadable(model, output=tmp_path / "model.dla", **options)
    assert not (tmp_path / "model.dla").exists()
    accepted = dla_toolkit.build_loadable(model, accept_loss=True, **options)
    assert "In the second form, the" in caplog.text
    with dla_toolkit.Context(accepted) as context:
        assert accepted.manifest.int8.scores["int8"] == pytest.approx(metric(context.submit), abs=0.3)
    assert accepted.manifest.int8.scores["int8"] < first - 3


def test_a_prepared_folder_says_that_its_target_was_not_measured_again(monkeypatch, caplog, tmp_path, model):
    folder = dla_toolkit.prepare(model, tmp_path / "ready", min_sqnr=20, **keywords("int8"))
    Picky(monkeypatch, picky.AVERAGE)
    dla_toolkit.build_loadable(folder)
    assert "was met by the first form" in caplog.text


def test_a_form_is_remembered_for_its_tensorrt_and_precision(monkeypatch, prepared):
    def builds(*refusals, precision="fp16", **settings):
        backend = Picky(monkeypatch, *refusals, how="silent", **settings)
        return forms_of(dla_toolkit.build_loadable(prepared[precision])), len(backend.parts)

    assert builds(picky.RESIZE) == (["gate-by-broadcast"], 3)
    assert builds(picky.RESIZE) == (["gate-by-broadcast"], 1)
    assert builds(version="10.7.0") == ([], 1)
    assert builds(precision="int8") == ([], 1)
    assert builds(picky.BROADCAST) == ([], 2)
    assert builds() == ([], 1)


@pytest.mark.slow
def test_a_remembered_form_that_fails_its_check_gives_way_to_the_first(monkeypatch, prepared):
    Picky(monkeypatch, picky.AVERAGE)
    dla_toolkit.build_loadable(prepared["fp16"])
    Picky(monkeypatch)
    spoil_averages(monkeypatch)
    assert forms_of(dla_toolkit.build_loadable(prepared["fp16"])) == []


def test_a_cache_that_cannot_be_used_costs_no_build(monkeypatch, caplog, prepared, cache_home):
    cache_home.write_text("not a folder")
    Picky(monkeypatch, picky.HWC4)
    assert forms_of(dla_toolkit.build_loadable(prepared["fp16"])) == ["blocked-io"]
    assert "Cannot remember" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("version", "how"), [("8.6.2", "silent"), ("10.3.0", "log"), ("11.4.1", "crash")])
def test_the_command_finds_its_way_with_the_fake_tensorrt(monkeypatch, tmp_path, prepared, version, how):
    refusals = [picky.AVERAGE, picky.RESIZE, picky.SLICE] if how == "log" else [picky.AVERAGE]
    fake = install(monkeypatch, tmp_path, version, refuse=[{**refusal, "how": how} for refusal in refusals])
    built = toolkit("build-loadable", prepared["int8"], "--target", "tensorrt", "-o", tmp_path / "model.dla", "--json")
    workarounds = json.loads(built.stdout)["manifest"]["build"]["workarounds"]
    assert workarounds[0] == {
        "form": "average-by-conv",
        "text": "averages as depthwise convolutions",
        "part": 0,
        "names": ["my/mean"],
    }
    assert len(workarounds) + 1 == len(fake.builds) == len(refusals) + 1
    assert "refused the first form" in built.stderr
    assert "missing scale" not in built.stderr


def test_a_convolution_writes_the_fp16_output_if_a_scale_may_not(monkeypatch):
    net = Tiny()
    model = net.model(net.conv(net.Relu(net.conv(net.input(1, 32, 64, 64), 64)), 64))
    backend, data = Picky(monkeypatch, {"op": "BatchNormalization"}), [random_feeds(model, seed) for seed in range(3)]
    loadable = dla_toolkit.build_loadable(
        ir.to_proto(model), precision="int8", calibration_data=data[1:], output_format="fp16:chw16"
    )
    assert forms_of(loadable) == ["scale-by-conv"]
    last = OpenPart.of(backend.parts[-1])
    assert [last.policy.of(node) for node in last.graph if node.op_type == "Conv"] == ["int8", "int8", "fp16"]
    with dla_toolkit.Context(loadable) as context:
        assert plain_sqnr_db(run(model, data[0])[0], context.submit(data[0])) > 30


@pytest.mark.parametrize("allow_host", [False, True])
def test_a_form_that_was_only_chosen_for_time_is_given_up(monkeypatch, allow_host):
    """The two branches become one 3x3 convolution."""
    net = Tiny()
    x = net.input(1, 32, 12, 12)
    model = net.model(net.Tanh(net.Add(net.conv(x, 32, 3, pads=[1] * 4), net.conv(x, 32))))
    merged = {"how": "log", "op": "Conv", "attributes": {"kernel_shape": [3, 3]}}
    backend = Picky(monkeypatch)
    build = backend.compile

    def refuse_if_merged(part, *others):
        backend.refusals = [] if "Add" in operators(part.model) else [merged]
        return build(part, *others)

    backend.compile = refuse_if_merged
    loadable = dla_toolkit.build_loadable(ir.to_proto(model), allow_host=allow_host)
    assert forms_of(loadable) == ["no-speedups"]
    assert "--no-speedups" in loadable.manifest.build.command
