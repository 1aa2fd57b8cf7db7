"""Models that ONNX Runtime's optimizer has saved, with its own fused operators, fit as they did before."""

import numpy as np
import onnx
import onnxruntime
import pytest

from dla_toolkit.compiler import pipeline
from dla_toolkit.compiler.execute.plan import PlanRunner
from tests.compiler.exports import assert_same, export, feeds_for, fit_and_compare, parts_of, run_original
from tests.stages import run_until

FUSED = "com.microsoft."


def between_convolutions(text, opset):
    text = f"(float[2,8,6,6] x) => (y) {{ u = Conv(x, w) z = {FUSED}{text} y = Conv(z, w) }}"
    model = export(text, opset, w=(8, 8, 1, 1), g=(8, 4, 1, 1), b=(6,), c=(8,))
    model.opset_import.append(onnx.helper.make_opsetid(FUSED[:-1], 1))
    if "pads" not in text:  # Files state the shapes of some tensors, and not of others.
        model.graph.value_info.append(onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, (2, 8, 6, 6)))
    return model


@pytest.mark.parametrize(
    ("text", "opset"),
    [
        ("Gelu(u)", 11),
        ("BiasGelu(u, b)", 17),
        ("FastGelu(u)", 20),
        ("FastGelu(u, b)", 13),
        ("QuickGelu(u)", 17),
        ("QuickGelu<alpha=1.0>(u)", 17),
        # Grouped, since on x86 ONNX Runtime 1.23 cannot itself run a dense one that has a fourth input.
        ('FusedConv<activation="Relu", group=2>(u, g, c, x)', 17),
        ('FusedConv<activation="Clip", activation_params=[0.0, 1.5]>(u, w)', 10),
        ('FusedConv<activation="Clip", activation_params=[0.0, 1.5]>(u, w)', 17),
        ('FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4], pads=[1, 0, 0, 2]>(u, w)', 17),
    ],
)
def test_each_is_one_loadable_that_computes_what_onnx_runtime_does(text, opset):
    model = between_convolutions(text, opset)
    plan = run_until(pipeline.simulate, model).float_plan
    feeds = feeds_for(plan.interface)
    assert parts_of(plan) == "D"
    assert_same(PlanRunner(plan)(feeds), run_original(model, feeds), 2e-4)


def test_where_it_may_not_be_approximated_it_runs_on_the_host():
    plan = fit_and_compare(between_convolutions("BiasGelu(u, b)", 17), exact=True, allow_host=True, no_check=True)
    assert "H" in parts_of(plan)


def test_a_model_that_the_optimizer_saved(tmp_path):
    text = """(float[1,8,6,6] x) => (y) {
        a = Conv(x, w) b = LeakyRelu<alpha=0.2>(a) c = Conv(b, w) s = Sigmoid(c) d = Mul(c, s)
        f = Flatten(d) g = Gemm<transB=1>(f, v) e = Elu<alpha=0.5>(g) y = Gemm(e, t) }"""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    model = export(text, w=(8, 8, 1, 1), v=(16, 288), t=np.eye(16, dtype=np.float32))
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    saved = onnx.load(options.optimized_model_filepath)
    assert {"FusedConv", "QuickGelu", "FusedGemm"} <= {node.op_type for node in saved.graph.node}
    assert parts_of(fit_and_compare(saved, 1e-3)) == "D"
