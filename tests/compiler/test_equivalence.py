"""The equivalence check refuses a wrong rewrite, at the tensor where it goes wrong, and never a right one."""

import numpy as np
import pytest

from dla_toolkit import MismatchError, prepare
from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.execute.session import OrtSession
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.query import constant, dims
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.partition import assembly, partitioner
from dla_toolkit.compiler.validate.reference import original_model
from tests.compiler.exports import checked, export, fit, run_original

WEIGHTS = {"w": (8, 8, 3, 3), "v": (8, 8, 1, 1), "k": np.int64([5])}


def network(tail, **weights):
    body = "first = Conv(x, w) active = Relu(first) second = Conv(active, v)"
    return export(f"(float[1,8,12,12] x) => (y) {{ {body} {tail} }}", **{**WEIGHTS, **weights})


def plant(monkeypatch, tensor, change, module=partitioner, name="rewrite_for_dla"):
    """Makes the rewrites also change the node that computes `tensor`."""
    real = getattr(module, name)

    def rewrite(model, *arguments, **keywords):
        result = real(model, *arguments, **keywords)
        for node in [node for node in model.graph if node.outputs[0].name == tensor]:
            editor = Editor(model)
            editor.place = node
            change(editor, node)
        return result

    monkeypatch.setattr(module, name, rewrite)


def weights_changed(change):
    return lambda editor, node: node.replace_input_with(1, editor.constant(change(constant(node.inputs[1]))))


def input_perturbed(editor, node):
    """As right as float32 allows, but not bit for bit the same."""
    factors = 1 + 1.2e-7 * np.random.default_rng(0).integers(-1, 2, dims(node.inputs[0]))
    node.replace_input_with(0, editor.add("Mul", node.inputs[0], factors))


FAULTS = {
    "swapped channels": lambda w: w[[1, 0, *range(2, 8)]],
    "a flipped kernel": lambda w: w[:, :, ::-1],
    "a gain of 1.001": lambda w: w * np.float32(1.001),
    "rounding to FP16": lambda w: w.astype(np.float16).astype(np.float32),
    "NaN": lambda w: w * np.float32("nan"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_rewrite_is_named_and_nothing_is_written(fault, monkeypatch, tmp_path):
    plant(monkeypatch, "first", weights_changed(FAULTS[fault]))
    with pytest.raises(MismatchError, match="first at tensor 'first'"):
        prepare(network("y = Sigmoid(second)"), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_fault_that_the_outputs_hide_is_found(monkeypatch):
    plant(monkeypatch, "second", weights_changed(FAULTS["swapped channels"]))
    with pytest.raises(MismatchError, match="'second'"):
        fit(network("last = Tanh(second) y = Conv(last, zero)", zero=np.zeros((1, 8, 1, 1), np.float32)))


def test_small_scores_beside_large_boxes_count(monkeypatch):
    gains = np.float32([1e4] * 4 + [1] * 4).reshape(8, 1, 1, 1)
    plant(monkeypatch, "y", weights_changed(lambda w: w * (gains > 1)))
    with pytest.raises(MismatchError, match="'y'"):
        fit(network("y = Conv(second, head)", head=gains * np.eye(8, dtype=np.float32)[:, :, None, None]))


@pytest.mark.parametrize("tail", ["y = ArgMax<axis=1>(second)", "top, y = TopK<axis=1>(second, k)"])
def test_a_wrong_choice_on_the_host_is_found(tail, monkeypatch):
    def negated(editor, node):
        node.replace_input_with(0, editor.add("Neg", node.inputs[0]))

    monkeypatch.setattr(assembly, "rewrite_for_host", lambda model: None)
    plant(monkeypatch, tail.split()[0].rstrip(","), negated, assembly, "rewrite_for_host")
    with pytest.raises(MismatchError, match=r"'(y|top)'"):
        fit(network(tail), allow_host=True)


@pytest.mark.parametrize(
    "tail",
    [
        "y = ArgMax<axis=1>(second)",
        "top, y = TopK<axis=1>(second, k)",
        "m = ReduceMax<axes=[1]>(second) e = Equal(second, m) y = NonZero(e)",
        "b = Reshape(second, boxes) s = Reshape(second, scores) y = NonMaxSuppression(b, s, k)",
    ],
)
def test_ties_may_fall_either_way(tail, monkeypatch):
    monkeypatch.setattr(assembly, "rewrite_for_host", lambda model: None)
    choosers = {"y", "top", "e", "s"}
    for tensor in choosers - ({"y"} if "NonZero" in tail or "NonMax" in tail else set()):
        plant(monkeypatch, tensor, input_perturbed, assembly, "rewrite_for_host")
    shapes = {"boxes": np.int64([1, 200, 4]), "scores": np.int64([1, 4, 200])}
    job = checked(network(tail, v=np.ones((8, 8, 1, 1), np.float32), **shapes), allow_host=True)
    assert "y" in job.records.equivalence.within_noise


def test_float32s_own_noise_is_no_fault(monkeypatch):
    """A faint signal on a large offset: one unit in the last place is far above -80 dB."""
    plant(monkeypatch, "y", input_perturbed, assembly, "rewrite_for_host")
    job = checked(
        network("e = Atan(second) big = Add(e, offset) y = Sub(big, offset)", offset=np.float32(1e4)), allow_host=True
    )
    assert job.records.equivalence.outputs_db < 80


@pytest.mark.parametrize("opset", [11, 17, 20])
def test_the_references_own_rounding_in_a_long_sum_is_no_fault(opset, monkeypatch):
    """A squeeze-and-excitation block on a large, nearly flat map. A wrong average is still found."""

    def model():
        body = "a = Conv(x, w, b) y = GlobalAveragePool(a) z = ReduceMean(a)"
        weights = {"w": np.full((4, 1, 1, 1), 1e-4, np.float32), "b": np.float32([0.7, 1.1, 1.3, 0.9])}
        return export(f"(float[1,1,512,512] x) => (y, z) {{ {body} }}", opset=opset, **weights)

    assert "y" in checked(model(), no_check=True).records.equivalence.within_noise
    plant(monkeypatch, "y", lambda editor, node: node.replace_input_with(0, editor.add("Mul", node.inputs[0], 1.05)))
    with pytest.raises(MismatchError, match="'y'"):
        checked(model(), no_check=True)


def test_a_saturated_softmax_may_become_a_sigmoid(monkeypatch):
    def as_sigmoid(editor, node):
        other = editor.add("Gather", node.inputs[0], [1, 0], axis=1)
        editor.replace(node.outputs[0], editor.add("Sigmoid", editor.add("Sub", node.inputs[0], other)))
        editor.prune(node)

    plant(monkeypatch, "y", as_sigmoid, assembly, "rewrite_for_host")
    tail = "e = Atan(second) pair = Conv(e, two, bias) y = Softmax<axis=1>(pair)"
    job = checked(network(tail, two=(2, 8, 1, 1), bias=np.float32([0, 20])), allow_host=True)
    assert "y" in job.records.equivalence.within_noise


def test_a_sigmoids_tail_is_noise_too(monkeypatch):
    plant(monkeypatch, "y", input_perturbed)
    job = checked(
        network("low = Conv(second, v, bias) y = Sigmoid(low)", bias=np.full(8, -14, np.float32)), no_check=True
    )
    assert job.records.equivalence.outputs_db < 80


def test_undefined_and_random_values_are_no_fault():
    tail = "root = Sqrt(second) noise = RandomNormalLike(second) y = Add(root, noise)"
    assert checked(network(tail), allow_host=True).records.equivalence.tensors >= 3


def test_a_convolution_before_an_add_can_be_observed():
    nodes = "r = Conv(x, v) s = Sigmoid(x) c = Conv(s, w, b) a = Add(c, r) y = Relu(a)"
    model = export(f"(float[1,130,2,2] x) => (y) {{ {nodes} }}", v=(130, 130, 1, 1), w=(130, 130, 1, 1), b=(130,))
    assert checked(model).records.equivalence.tensors == 5


def test_the_reference_is_the_users_model_with_more_outputs():
    model = network("y = Sigmoid(second)")
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 8, 12, 12), np.float32)}
    results = OrtSession(original_model(model, ModelOptions()), ["second", "unknown"])(feeds)
    assert results.keys() == {"y", "second"}
    np.testing.assert_allclose(results["y"], run_original(model, feeds)["y"], atol=1e-6)


@pytest.mark.parametrize("pads", [(0, 0, 1, 1), (1, 0, 1, 0)])
def test_an_average_with_unequal_pads_is_checked_on_any_onnx_runtime(pads):
    attributes = f"kernel_shape=[2,2], count_include_pad=1, pads={list(pads)}"
    model = export(f"(float[1,1,2,2] x) => (float[] y) {{y = AveragePool<{attributes}>(x)}}", opset=19)
    x = np.float32([[1, 2], [4, 8]])
    expected = np.lib.stride_tricks.sliding_window_view(np.pad(x, np.reshape(pads, (2, 2)).T), (2, 2)).mean((2, 3))
    np.testing.assert_allclose(PlanRunner(fit(model))({"x": x[None, None]})["y"][0, 0], expected)
