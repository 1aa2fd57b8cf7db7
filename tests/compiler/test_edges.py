"""A model's inputs and outputs come back as they were, whatever lies between them and the DLA."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dla_toolkit
from dla_toolkit import DoesNotFitError
from dla_toolkit.compiler.ir.query import dims
from dla_toolkit.compiler.partition.bindings import Boundary
from dla_toolkit.loadable.manifest import NHWC_AXES
from tests.compiler.exports import (
    assert_same,
    export,
    feeds_for,
    fit,
    fit_and_compare,
    operators,
    parts_of,
    run_original,
)
from tests.tiny import Tiny, random_feeds, run

W = {"w": (4, 3, 1, 1)}
HALF = {"w": np.linspace(-1, 1, 12, dtype=np.float16).reshape(4, 3, 1, 1)}
X = "float[1,3,5,6] x"
TO_NCHW, TO_NHWC = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"
MODELS = {
    "NHWC": ("D", f"(float[2,5,6,3] x) => (y) {{ t = {TO_NCHW}(x) c = Conv(t, w) y = {TO_NHWC}(c) }}", W),
    "NHWC twice": ("D", f"(float[1,5,6,3] x) => (y) {{ t = {TO_NCHW}(x) u = {TO_NCHW}(x) y = Add(t, u) }}", {}),
    "uint8": ("D", f"(uint8[1,5,6,3] x) => (y) {{ t = {TO_NCHW}(x) f = Cast<to=1>(t) y = Conv(f, w) }}", W),
    "int16": ("D", "(int16[1,3,5,6] x) => (y) { f = Cast<to=1>(x) y = Conv(f, w) }", W),
    "int64": (
        "HD",
        "(int64[1,3,5,6] x) => (y) { f = Cast<to=1>(x) c = Conv(f, w) y = Conv(c, v) }",
        {**W, "v": (4, 4, 1, 1)},
    ),
    "float64": ("D", "(double[1,3,5,6] x) => (y) { f = Cast<to=1>(x) c = Conv(f, w) y = Cast<to=11>(c) }", W),
    "float16": ("D", "(float16[1,3,5,6] x) => (float16[1,4,5,6] y) { y = Conv(x, w) }", HALF),
    "float16 inside": ("D", f"({X}) => (y) {{ h = Cast<to=10>(x) c = Conv(h, w) y = Cast<to=1>(c) }}", HALF),
    "float16 by the host": (
        "HDH",
        "(float16[1,3,5,6] x) => (float16[1,4,5,6] c, float16[1,4,5,6] y) { e = Atan(x) c = Conv(e, w) y = Atan(c) }",
        HALF,
    ),
    "rank 2, batch 3": ("D", "(float[3,6] x) => (y) { y = Gemm(x, w) }", {"w": (6, 5)}),
    "no batch axis": ("D", "(float[3,5,6] x) => (y) { u = Unsqueeze(x, a) y = Conv(u, w) }", {**W, "a": [0]}),
    "anchors last": (
        "D",
        f"({X}) => (y) {{ c = Conv(x, w) r = Reshape(c, s) y = Transpose<perm=[0,1,3,4,2]>(r) }}",
        {**W, "s": [1, 2, 2, 5, 6]},
    ),
    "one tensor in two shapes": ("D", f"({X}) => (z, y) {{ y = Conv(x, w) z = Flatten(y) }}", W),
    "one tensor under two names": ("D", f"({X}) => (y, z) {{ c = Conv(x, w) y = Identity(c) z = Identity(c) }}", W),
    "one output twice": ("D", f"({X}) => (y, y) {{ y = Conv(x, w) }}", W),
    "an output that is read": ("D", f"({X}) => (z, y) {{ y = Conv(x, w) z = Relu(y) }}", W),
    "an input as an output": ("D", f"({X}, int64[2] id) => (y, int64[2] id) {{ y = Conv(x, w) }}", W),
    "a copy of an input": ("DH", f"({X}) => (y, z) {{ y = Conv(x, w) z = Identity(x) }}", W),
    "an unused input": ("D", f"(float[7] spare, {X}) => (y) {{ y = Conv(x, w) }}", W),
    "a constant output": ("DH", f"({X}) => (y, s) {{ y = Conv(x, w) s = Shape(y) }}", W),
    "a weight as an output": ("DH", f"({X}) => (y, float[4,3,1,1] w) {{ y = Conv(x, w) }}", W),
    "an integer output": ("DH", f"({X}) => (y) {{ c = Conv(x, w) y = ArgMax<axis=1>(c) }}", W),
    "a scalar output": ("DH", f"({X}) => (y) {{ c = Conv(x, w) y = ReduceL2<keepdims=0>(c) }}", W),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_plan_gives_what_the_model_gives(name):
    expected, text, weights = MODELS[name]
    tolerance = 2e-3 if weights is HALF else 1e-4
    assert parts_of(fit_and_compare(export(text, **weights), tolerance, allow_host="H" in expected)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_submit_gives_what_the_model_gives(name):
    expected, text, weights = MODELS[name]
    model = export(text, **weights)
    loadable = dla_toolkit.build_loadable(model, target="virtual", allow_host="H" in expected)
    feeds = feeds_for(loadable.manifest.interface)
    with dla_toolkit.Context(loadable, device="virtual") as context:
        results = context.submit(*feeds.values())
    names = [output.name for output in model.graph.output]
    actual = dict(zip(names, results if len(names) > 1 else [results], strict=True))
    assert_same(actual, run_original(model, feeds), 0.2 if "int" in name else 1e-2)


def test_nhwc_is_packing():
    (graph,) = fit(export(MODELS["NHWC"][1], **W)).parts
    assert operators(graph.model) == ["Conv"]
    assert [(edge.name, edge.nchw, edge.axes) for edge in graph.inputs + graph.outputs] == [
        ("x", (2, 3, 5, 6), NHWC_AXES),
        ("y", (2, 4, 5, 6), NHWC_AXES),
    ]


def test_an_output_that_no_layer_computes_needs_the_host():
    with pytest.raises(DoesNotFitError, match=r"(?s)allow_host=True.*output 's' is a constant"):
        fit(export(MODELS["a constant output"][1], **W))


def test_odd_names_are_kept():
    names = ["StatefulPartitionedCall/é: 0" + "x" * 300, "out\n[1]"]
    model = export(f"({X}) => (y) {{ y = Conv(x, w) }}", **W)
    model.graph.input[0].name, model.graph.output[0].name = (
        model.graph.node[0].input[0],
        model.graph.node[0].output[0],
    ) = names
    (graph,) = fit_and_compare(model).parts
    assert [edge.name for edge in graph.inputs + graph.outputs] == names


SHAPES = st.sampled_from(
    [(1, 2, 3, 4), (2, 3, 4), (24,), (6, 4), (4, 1, 6), (2, 2, 3, 2), (1, 2, 2, 2, 3), (3, 8, 1, 1)]
)
STEPS = st.lists(st.one_of(SHAPES, st.randoms(use_true_random=False)), max_size=4)


def rearranged(net, value, steps):
    for step in steps:
        rank = len(dims(value))
        is_shape = isinstance(step, tuple)
        value = net.Reshape(value, step) if is_shape else net.Transpose(value, perm=step.sample(range(rank), rank))
    return value


@given(SHAPES, STEPS, STEPS)
def test_packing_takes_over_only_what_it_can_do(shape, before, after):
    net = Tiny()
    tensor = net.Reshape(rearranged(net, net.input(*shape), before), (1, 2, 3, 4))
    model = net.model(rearranged(net, net.conv(tensor, 2), after))
    feeds = random_feeds(model)
    (expected,) = run(model, feeds)
    boundary = Boundary(model)
    boundary.absorb()
    boundary.force()
    (source,), (result,) = boundary.bindings(model.graph.inputs), boundary.bindings(model.graph.outputs)
    (actual,) = run(model, {"x": np.ascontiguousarray(source.to_nchw(feeds["x"]))})
    np.testing.assert_allclose(result.from_nchw(actual), expected, atol=1e-6)
