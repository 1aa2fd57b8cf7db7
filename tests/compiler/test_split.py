from dataclasses import replace
from unittest import mock

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dla_toolkit import DoesNotFitError, check
from dla_toolkit.compiler.backends.base import Toolchain, compile_plan
from dla_toolkit.compiler.ir.query import dims
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.partition import partitioner
from tests.compiler.exports import (
    assert_same,
    checked,
    export,
    feeds_for,
    fit,
    fit_and_compare,
    operators,
    parts_of,
    run_original,
)
from tests.tiny import Tiny, run


class Compliant:
    """A TensorRT that takes whatever reaches it."""

    def describe(self):
        return Toolchain("tensorrt", tensorrt="10.3.0")

    def compile(self, part, options, jetpack):
        return b"built"


def heavy(net, x, channels=16):
    return net.conv(x, channels, 3, pads=[1] * 4)


def start(batch=1):
    net = Tiny()
    return net, net.input(batch, 16, 6, 6)


def split(net, *outputs, **options):
    return fit_and_compare(ir.to_proto(net.model(*outputs)), allow_host=True, **options)


def test_the_host_runs_nothing_unless_allowed():
    net, x = start()
    model = net.model(heavy(net, net.Atan(heavy(net, x))))
    with pytest.raises(DoesNotFitError, match=r"(?s)allow_host=True.*2 loadables.*Atan"):
        fit(model)
    assert parts_of(fit(model, allow_host=True)) == "DHD"


def test_parallel_branches_share_loadables():
    net, x = start()
    stem = heavy(net, x)
    branches = [heavy(net, net.Atan(heavy(net, stem))) for _ in range(3)]
    assert parts_of(split(net, net.Concat(*branches, stem, axis=1))) == "DHD"


def test_work_that_can_wait_needs_no_loadable_of_its_own():
    net, x = start()
    assert parts_of(split(net, net.Add(heavy(net, x), heavy(net, net.Atan(x))))) == "HD"


def test_light_work_is_not_sent_across():
    net, x = start()
    light = net.Relu(net.conv(net.Atan(heavy(net, x)), 16, group=16))
    model = ir.to_proto(net.model(net.Atan(light)))
    assert parts_of(fit_and_compare(model, allow_host=True)) == "DH"
    assert 0.99 < checked(model, allow_host=True).records.fit.dla_mac_fraction < 1


def test_a_core_gets_the_sixteen_heaviest_loadables():
    net, x = start()
    for index in range(20):
        x = net.Atan(net.conv(x, 16, 5, pads=[2] * 4) if index >= 4 else heavy(net, x))
    plan = split(net, x)
    assert parts_of(plan) == "H" + "DH" * 16


def test_each_batch_size_has_a_loadable():
    net, x = start()
    assert parts_of(split(net, heavy(net, x), heavy(net, net.input(2, 16, 6, 6, name="pair")))) == "DD"


def test_too_many_loadables_are_refused():
    net = Tiny()
    report = check(net.model(*(net.Relu(net.input(batch, 1, 1, 1)) for batch in range(1, 18))), allow_host=True)
    assert not report
    assert "loadables" in {finding.rule for finding in report.findings}


def test_a_model_with_nothing_for_the_dla_is_refused():
    net, x = start()
    with pytest.raises(DoesNotFitError, match="None of the model"):
        fit(net.model(net.Atan(x)), allow_host=True)


def decoded(net, x):
    """A one-scale detector: boxes in pixels beside probabilities."""
    features = net.Relu(heavy(net, x))
    boxes, scores = net.conv(features, 4), net.conv(features, 3)
    pixels = net.Mul(net.Add(boxes, net.weights(1, 4, 6, 6)), 640.0)
    return boxes, scores, net.Concat(pixels, net.Sigmoid(scores), axis=1)


def test_the_cut_comes_before_the_decoding():
    net, x = start()
    boxes, _, joined = decoded(net, x)
    graph, host = split(net, net.Atan(joined), precision="int8").parts
    assert sorted(edge.nchw[1] for edge in graph.outputs) == [3, 4]
    assert boxes.name in [edge.name for edge in graph.outputs]
    assert "Concat" in operators(host.model)


def test_a_last_concat_of_unlike_ranges_is_never_int8():
    net, x = start()
    model = net.model(decoded(net, x)[2])
    (graph,) = fit(model, precision="int8").parts
    assert graph.model.graph.outputs[0].producer().name in graph.fp16_layers
    assert graph.model.graph[0].name not in graph.fp16_layers
    assert parts_of(fit(model, precision="int8", output_format="chw32", allow_host=True)) == "DH"
    with pytest.raises(DoesNotFitError, match="int8-ranges"):
        fit(model, precision="int8", output_format="chw32")


def test_a_last_concat_of_like_ranges_may_be_int8():
    net, x = start()
    (graph,) = fit(net.model(net.Concat(heavy(net, x), net.Relu(heavy(net, x)), axis=1)), precision="int8").parts
    assert not graph.fp16_layers


def test_outputs_cuts_where_the_user_says():
    net, x = start()
    boxes, scores, joined = decoded(net, x)
    plan = fit(net.model(net.Atan(joined)), outputs=[scores.name, boxes.name])
    assert parts_of(plan) == "D"
    assert [(t.name, t.shape) for t in plan.interface.outputs] == [
        (scores.name, (1, 3, 6, 6)),
        (boxes.name, (1, 4, 6, 6)),
    ]


def test_shapes_that_depend_on_the_data():
    net, x = start()
    boxes = net.Reshape(heavy(net, x, 4), [1, 36, 4])
    scores = net.Reshape(net.Sigmoid(heavy(net, x, 2)), [1, 2, 36])
    kept = net.NonMaxSuppression(boxes, scores, [10], np.float32([0.5]), np.float32([0.6]))
    chosen = net.Gather(boxes, net.Gather(kept, np.array(2), axis=1), axis=1)
    plan = split(net, kept, net.Relu(chosen))
    assert parts_of(plan) == "DH"
    assert [tensor.shape for tensor in plan.interface.outputs] == [(None, 3), (1, None, 4)]


def test_parts_join_by_name_with_no_reshaping():
    net = Tiny()
    tokens = net.input(1, 10, 32)
    for _ in range(2):
        tokens = net.Atan(net.MatMul(tokens, net.weights(32, 32)))
    plan = split(net, tokens)
    assert parts_of(plan) == "DHDH"
    feeds = feeds_for(plan.interface)
    tensors = {"x": np.ascontiguousarray(plan.parts[0].inputs[0].to_nchw(feeds["x"]))}
    for part in plan.parts:
        graph = part.model.graph
        results = run(part.model, {value.name: tensors[value.name] for value in graph.inputs})
        tensors.update(zip((value.name for value in graph.outputs), results, strict=True))
    assert_same(tensors, run_original(ir.to_proto(net.model()), feeds))


def test_no_check_leaves_refused_layers_to_tensorrt(caplog):
    net, x = start()
    model = ir.to_proto(net.model(net.Neg(net.ArgMax(net.Atan(heavy(net, x)), axis=1, keepdims=0))))
    plan = fit_and_compare(model, no_check=True)
    (graph,) = plan.parts
    assert {"Atan", "ArgMax"} <= set(operators(graph.model))
    assert "leaves them to TensorRT" in caplog.text
    assert bytes(compile_plan(plan, ModelOptions(no_check=True), Compliant())) == b"built"
    with pytest.raises(DoesNotFitError, match="Atan"):
        compile_plan(plan, ModelOptions(), Compliant())


def test_a_finished_part_is_judged_again_for_the_boards_release():
    net, x = start()
    plan = fit(net.model(net.Softmax(heavy(net, x), axis=1)))
    compile_plan(replace(plan, jetpack="6.0"), ModelOptions(), Compliant())
    with pytest.raises(DoesNotFitError, match="softmax-vector"):
        compile_plan(replace(plan, jetpack="5.0"), ModelOptions(), Compliant())


LAYERS = {
    "conv": lambda net, a, b: heavy(net, a),
    "add": lambda net, a, b: net.Add(a, b),
    "join": lambda net, a, b: net.conv(net.Concat(a, b, axis=1), 16),
    "half": lambda net, a, b: net.Concat(*reversed(net.split(a, (8, 8))), axis=1),
    "turn": lambda net, a, b: net.Transpose(a, perm=(0, 1, 3, 2)),
    "flat": lambda net, a, b: net.Reshape(net.Tanh(net.Flatten(a)), dims(a)),
    "gate": lambda net, a, b: net.Mul(a, net.Sigmoid(net.GlobalAveragePool(b))),
    "atan": lambda net, a, b: net.Atan(a),
    "attend": lambda net, a, b: net.Tanh(net.MatMul(a, b)),
}
STEPS = st.tuples(st.sampled_from(sorted(LAYERS)), st.integers(1, 3), st.integers(1, 5), st.booleans())


@given(st.lists(STEPS, min_size=1, max_size=10), st.integers(1, 2))
def test_any_graph_splits_into_parts_that_fit_and_equal_it(steps, batch):
    net, x = start(batch)
    values, outputs = [x] * 4 + [heavy(net, x)], []
    for layer, first, second, is_output in steps:
        values.append(LAYERS[layer](net, values[-first], values[-second]))
        outputs += values[-1:] * is_output
    plan = split(net, *dict.fromkeys([*outputs, values[4], values[-1]]))
    assert "HH" not in parts_of(plan)
    compile_plan(plan, ModelOptions(), Compliant())


@pytest.mark.parametrize("name", ["Reshape_output", "e/nchw", "dense/Conv_output"])
@pytest.mark.parametrize("renamed", ["c", "r", "y"])
def test_a_part_takes_no_name_that_another_part_has(name, renamed):
    model = export(
        "(float[1,64] x) => (float[] y) {c = Sinh(x) e = Atan(c) [dense] m = MatMul(e, w) r = Relu(m) y = Atan(r)}",
        w=(64, 64),
    )
    for names in (names for node in model.graph.node for names in (node.input, node.output)):
        names[:] = [name if old == renamed else old for old in names]
    model.graph.output[0].name = model.graph.node[-1].output[0]
    assert parts_of(fit_and_compare(model, allow_host=True)) == "HDH"


def test_repeated_blocks_that_fail_alone_take_few_rounds(monkeypatch):
    """Each block fails only once it is cut out, and then the next takes its place as the heaviest."""
    net = Tiny()
    x = net.conv(net.input(1, 3, 4, 4), 8)
    for _ in range(12):
        tokens = net.Transpose(net.Reshape(x, [1, 8, 16]), perm=[0, 2, 1])
        keys, values = (net.MatMul(tokens, net.weights(8, 8)) for _ in range(2))
        mixed = net.MatMul(net.Softmax(net.MatMul(tokens, net.Transpose(keys, perm=[0, 2, 1])), axis=-1), values)
        x = net.conv(net.Reshape(net.Transpose(net.Add(tokens, mixed), perm=[0, 2, 1]), [1, 8, 4, 4]), 8)
    monkeypatch.setattr(partitioner, "assign", assign := mock.Mock(wraps=partitioner.assign))
    check(net.model(x), allow_host=True)
    assert partitioner._ROUNDS_BETWEEN_SURVEYS < assign.call_count <= 6
