"""Smooth activations: each form's bound over every FP16 value, each exporter's spelling, and whole builds."""

import math

import numpy as np
import onnx_ir as ir
import pytest

import dla_toolkit
from dla_toolkit.compiler import pipeline
from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.numerics.simulate import simulate_fp16, simulated
from dla_toolkit.compiler.plan import DlaGraph
from dla_toolkit.compiler.precision_policy import PrecisionPolicy
from dla_toolkit.compiler.rewrites.dla import rewrite_for_dla
from dla_toolkit.compiler.rewrites.dla.activations import find_activations, forms
from dla_toolkit.compiler.rules import Target
from dla_toolkit.errors import MismatchError
from dla_toolkit.loadable.manifest import Binding
from dla_toolkit.measure import plain_sqnr_db
from tests.compiler.exports import checked, export, load, operators
from tests.rewrites.harness import every_tensor, objections
from tests.stages import run_until
from tests.tiny import Tiny, run

POSITIVE = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
EVERY_FP16 = np.stack([POSITIVE, -POSITIVE]).reshape(1, 1, 62, 1024)
ROUNDING = {"fp16": 2.0**-11, "int8": 8 / 254}
NUMBERS = {
    "zero": 0,
    "half": 0.5,
    "one": 1,
    "two": 2,
    "three": 3,
    "twenty": 20,
    "cubic": 0.044715,
    "quick": 1.702,
    "root2": math.sqrt(2),
    "inverse": math.sqrt(0.5),
    "bend": math.sqrt(2 / math.pi),
    "typed": 1.4142,
}


def erf(x):
    return np.vectorize(math.erf)(x)


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


def tanh_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def mish(x):
    return x * np.tanh(softplus(x))


def elu(x, alpha=1.0, width=1.0):
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0) / width))


def softsign(x):
    return x / (1 + np.abs(x))


ERF = "d = Div(x, root2) e = Erf(d) p = Add(e, one)"
CUBIC = "c = Mul(k, cubic) s = Add(x, c) b = Mul(s, bend) t = Tanh(b) p = Add(t, one)"
# The true function, the most layers that it may take in FP16 by itself, and the nodes from x to y.
OPERATORS = {
    "Gelu": (gelu, 7, "y = Gelu(x)"),
    "Gelu by tanh": (tanh_gelu, 9, 'y = Gelu<approximate="tanh">(x)'),
    "Mish": (mish, 7, "y = Mish(x)"),
    "Softplus": (softplus, 6, "y = Softplus(x)"),
    "Elu": (elu, 8, "y = Elu(x)"),
    "Elu, shallow": (lambda x: elu(x, 0.3), 9, "y = Elu<alpha=0.3>(x)"),
    "Celu": (lambda x: elu(x, 2, 2), 9, "y = Celu<alpha=2.0>(x)"),
    "Erf": (erf, 6, "y = Erf(x)"),
    "Softsign": (softsign, 31, "y = Softsign(x)"),
    "LogSigmoid": (lambda x: -softplus(-x), 8, "s = Sigmoid(x) y = Log(s)"),
}
SPELLINGS = {
    "Selu": (lambda x: 1.0507010 * elu(x, 1.6732632), 11, "y = Selu(x)"),
    "GELU, TorchScript": (gelu, 7, f"{ERF} m = Mul(x, p) y = Mul(m, half)"),
    "GELU, dynamo": (gelu, 7, f"{ERF} h = Mul(half, p) y = Mul(x, h)"),
    "GELU, Keras": (gelu, 7, "h = Mul(x, half) d = Mul(x, inverse) e = Erf(d) p = Add(one, e) y = Mul(h, p)"),
    "GELU, erfc": (gelu, 7, "n = Neg(x) d = Div(n, root2) e = Erf(d) p = Sub(one, e) h = Mul(x, half) y = Mul(h, p)"),
    "GELU, typed": (gelu, 7, "d = Div(x, typed) e = Erf(d) p = Add(e, one) m = Mul(x, p) y = Div(m, two)"),
    "tanh GELU, Pow": (tanh_gelu, 9, f"k = Pow(x, three) {CUBIC} h = Mul(x, half) y = Mul(h, p)"),
    "tanh GELU, Mul": (tanh_gelu, 9, f"q = Mul(x, x) k = Mul(x, q) {CUBIC} m = Mul(x, p) y = Mul(half, m)"),
    "Mish, PyTorch": (mish, 7, "s = Softplus(x) t = Tanh(s) y = Mul(x, t)"),
    "Mish, Darknet": (mish, 7, "e = Exp(x) p = Add(e, one) s = Log(p) t = Tanh(s) y = Mul(t, x)"),
    "Softplus, threshold": (
        lambda x: softplus(x / 2) * 2,
        8,
        "b = Mul(x, half) s = Softplus(b) d = Div(s, half) g = Greater(b, twenty) y = Where(g, x, d)",
    ),
    "ELU, Where": (elu, 8, "e = Exp(x) m = Sub(e, one) g = Greater(x, zero) y = Where(g, x, m)"),
    "ELU, Min": (elu, 8, "n = Min(x, zero) e = Exp(n) m = Sub(e, one) r = Relu(x) y = Add(r, m)"),
    "Softsign, PyTorch": (softsign, 31, "a = Abs(x) p = Add(a, one) y = Div(x, p)"),
}  # fmt: skip
EVERY = OPERATORS | SPELLINGS


def exported(text, shape=EVERY_FP16.shape, **weights):
    numbers = {name: np.float32(number) for name, number in NUMBERS.items() if name in text}
    return export(f"(float{list(shape)} x) => (y) {{ {text} }}", 20, **numbers, **weights)


def network(text):
    """The activation between two convolutions."""
    inner = text.replace("(x", "(u").replace(" x)", " u)").replace(" x,", " u,").replace("y =", "z =")
    return exported(f"u = Conv(x, w1) {inner} y = Conv(z, w2)", (1, 32, 12, 12), w1=(32, 32, 1, 1), w2=(32, 32, 1, 1))


def samples(count, seed):
    return 2 * np.random.default_rng(seed).standard_normal((count, 32, 12, 12), np.float32)


def rewritten(text, precision):
    model, target = load(exported(text)).model, Target(policy=PrecisionPolicy(precision))
    result = rewrite_for_dla(model, target)
    assert not objections(model, target)
    return model, max((each.bound for each in result.approximations), default=0.0)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("name", EVERY)
def test_the_stated_bound_holds_for_every_fp16_value(name, precision):
    true, most_layers, text = EVERY[name]
    model, bound = rewritten(text, precision)
    expected = true(EVERY_FP16.astype(np.float64))
    float32_error = 1.5e-6 * np.maximum(1, np.abs(expected))  # ONNX Runtime's Sigmoid and Tanh are that far off.
    (actual,) = run(model, {"x": EVERY_FP16})
    assert (np.abs(actual - expected) <= bound + float32_error).all()
    assert bound <= ROUNDING[precision] * (2 if name == "Softplus, threshold" else 1)  # Its result is doubled.
    assert len(model.graph) <= most_layers


@pytest.mark.parametrize("name", OPERATORS)
def test_in_fp16_nothing_overflows_and_the_layers_rounding_stays_small(name):
    true, _, text = OPERATORS[name]
    model, _ = rewritten(text, "fp16")
    assert all(np.isfinite(each.astype(np.float16)).all() for each in every_tensor(model, {"x": EVERY_FP16}).values())
    x, y = (Binding(name=name, shape=EVERY_FP16.shape, dtype="float32", nchw=EVERY_FP16.shape) for name in "xy")
    (actual,) = run(simulate_fp16(DlaGraph(model, (x,), (y,))), {"x": EVERY_FP16})
    expected = true(EVERY_FP16.astype(np.float64))
    assert (np.abs(actual - expected) <= 6 * ROUNDING["fp16"] * np.maximum(1, np.abs(expected))).all()


@pytest.mark.parametrize(
    "text",
    [
        "s = Sigmoid(x) y = Mul(x, s)",
        "e = Exp(x) p = Add(e, two) y = Div(x, p)",
        "a = Abs(x) p = Add(a, x) y = Mul(p, half)",
        "s = Sigmoid(x) p = Add(s, cubic) y = Log(p)",
        "t = Tanh(x) y = Mul(x, t)",
    ],
)
def test_other_functions_are_not_taken_for_activations(text):
    assert not find_activations(load(exported(text)).model.graph)


def test_what_surrounds_an_activation_is_not_swallowed():
    model, bound = rewritten("g = Gelu(x) c = Min(g, three) y = Erf(c)", "fp16")
    expected = erf(np.minimum(gelu(EVERY_FP16.astype(np.float64)), 3))
    assert np.abs(run(model, {"x": EVERY_FP16})[0] - expected).max() <= 2 * bound


@pytest.mark.parametrize("text", ["y = Gelu(x)", "q = Mul(x, quick) s = Sigmoid(q) y = Mul(x, s)"])
def test_in_int8_gelu_is_a_silu_between_its_convolutions(text):
    (part,) = checked(network(text), precision="int8").float_plan.parts
    assert operators(part.model) == ["Conv", "Sigmoid", "Mul", "Conv"]


def test_imported_scales_keep_the_tensors_that_they_name():
    nodes = "c = Conv(x, w) q = QuantizeLinear(c, s, z) d = DequantizeLinear(q, s, z) g = Gelu(d) y = Conv(g, w)"
    model = export(f"(float[1,4,8,8] x) => (y) {{ {nodes} }}", 20, s=np.float32(0.1), z=np.int8(0), w=(4, 4, 1, 1))
    job = checked(model, precision="int8")
    assert {*job.imported_scales, "g"} <= {node.outputs[0].name for node in job.float_plan.parts[0].model.graph}


def built_db(model, **options):
    plan = run_until(pipeline.simulate, model, **options).plan
    assert len(plan.parts) == 1
    x = samples(1, seed=1)
    return plain_sqnr_db(run(ir.from_proto(model), {"x": x})[0], PlanRunner(simulated(plan))({"x": x})["y"])


@pytest.mark.parametrize(
    "name", [name if name in ("Gelu", "Mish") else pytest.param(name, marks=pytest.mark.slow) for name in OPERATORS]
)
def test_a_build_is_about_as_accurate_as_one_with_silu(name):
    ours, silu = network(OPERATORS[name][2]), network("s = Sigmoid(x) y = Mul(x, s)")
    int8 = {"precision": "int8", "calibration_data": samples(8, seed=0)}
    assert built_db(ours) > built_db(silu) - 6
    assert built_db(ours, **int8) > built_db(silu, **int8) - 3


def test_the_cache_that_prepare_writes_builds_the_same_model_again(tmp_path):
    model = network(OPERATORS["Gelu"][2])
    folder = dla_toolkit.prepare(model, tmp_path / "prepared", precision="int8", calibration_data=samples(8, seed=0))
    assert built_db(model, precision="int8", calibration_cache=next(folder.rglob("*.cache"))) > 25


def test_the_report_keeps_exact_and_approximate_apart():
    model = network("[g] h = Gelu(x) [swish] y = HardSwish(h)")
    report = dla_toolkit.check(model)
    (found,) = report.approximations
    assert (found.function, found.places, found.nodes) == ("GELU", 1, ["g"])
    assert 0 < found.ms < report.time.dla_ms
    assert {node for each in report.rewrites for node in each.nodes} & {"g", "swish"} == {"swish"}
    assert f"GELU in 1 place: off by at most {found.bound:.2g}" in str(report)
    pinned = dla_toolkit.check(model, precision="int8", layer_precision={"g": "fp16"})
    assert pinned.approximations[0].bound == found.bound


def test_exact_leaves_them_to_the_host_and_says_why():
    report = dla_toolkit.check(network(SPELLINGS["GELU, TorchScript"][2]), exact=True)
    assert (report.verdict, report.approximations) == ("no", [])
    assert "only be approximated" in report.findings[0].action
    assert dla_toolkit.check(network(OPERATORS["Gelu by tanh"][2]), exact=True, precision="int8").approximations == []


def test_a_tail_that_is_divided_by_stays_on_the_host():
    report = dla_toolkit.check(network("[soft] s = Softplus(x) y = Log(s)"), allow_host=True)
    assert ("soft", "fp16-guard") in [(finding.node, finding.rule) for finding in report.findings]
    assert not report.approximations


def test_an_activation_is_not_torn_between_the_dla_and_the_host():
    model = network("[gate] s = Sigmoid(x) [log] y = Log(s)")
    plan = checked(model, allow_host=True, layer_precision={"log": "fp32"}).float_plan
    assert not any("Sigmoid" in operators(part.model) for part in plan.dla_graphs)


def test_an_old_opset_is_checked_too():
    model = export("(float[1,4,8,8] x) => (y) { c = Conv(x, w) y = Selu(c) }", 7, w=(4, 4, 1, 1))
    assert checked(model).report.approximations


def test_an_activation_in_a_folded_branch_is_checked_too():
    branch = "then_branch = a () => (float[1,4,8,8] g) { g = Mish(c) }, "
    branch += "else_branch = b () => (float[1,4,8,8] r) { r = Relu(c) }"
    text = f"(float[1,4,8,8] x) => (y) {{ c = Conv(x, w) i = If<{branch}>(yes) y = Conv(i, w) }}"
    assert checked(export(text, 20, yes=np.array(True), w=(4, 4, 1, 1))).report.approximations


def test_the_simulation_is_measured_against_the_true_original(monkeypatch):
    """With a wrong form, the plan still equals the original that was given the same form."""
    monkeypatch.setattr(forms, "_odd_cubic", lambda editor, x, *_: editor.add("Neg", x))
    net = Tiny()
    model = ir.to_proto(net.model(net.conv(net.Erf(net.conv(net.input(1, 8, 8, 8), 8)), 8)))
    checked(model)
    with pytest.raises(MismatchError, match="far from the float model"):
        run_until(pipeline.simulate, model)


@pytest.mark.parametrize("copy", ["Identity({})", "Dropout({})", "Cast<to=1>({})", "SequenceAt(s, first)"])
@pytest.mark.parametrize("copied", ["u", "z"])
def test_its_input_or_its_result_may_be_copied_to_an_output(copy, copied):
    nodes = f"u = Conv(x, w) z = Gelu(u) y = Conv(z, w) s = SequenceConstruct({copied}) o = {copy.format(copied)}"
    model = export(f"(float[1,4,8,8] x) => (y, o) {{ {nodes} }}", 20, w=(4, 4, 1, 1), first=np.array(0))
    assert checked(model, precision="int8", calibration_data=[]).report.approximations


def test_its_input_may_be_made_in_a_folded_branch():
    branch = "then_branch = a () => (float[1,4,8,8] g) { c = Conv(x, w) g = Mish(c) }, "
    branch += "else_branch = b () => (float[1,4,8,8] r) { r = Relu(x) }"
    text = f"(float[1,4,8,8] x) => (y) {{ i = If<{branch}>(yes) y = Conv(i, w) }}"
    assert checked(export(text, 20, yes=np.array(True), w=(4, 4, 1, 1))).report.approximations
