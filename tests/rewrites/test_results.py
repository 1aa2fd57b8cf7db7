"""What the rewrites choose, report and refuse, beyond being right."""

import collections

import numpy as np
import pytest

from dla_toolkit.compiler.ir.query import constant, dims, origins, total_macs, window
from dla_toolkit.compiler.rewrites.dla import rewrite_for_dla
from dla_toolkit.compiler.rewrites.host import rewrite_for_host
from dla_toolkit.compiler.rules import Target
from tests.rewrites.cases import TO_NCHW, TO_NHWC, build, tiny_model
from tests.rewrites.harness import check_for_dla, every_tensor
from tests.rewrites.host_cases import HOST_CASES
from tests.tiny import Tiny, random_feeds, run


def operators(model):
    return collections.Counter(node.op_type for node in model.graph)


def rewritten(model):
    return model, rewrite_for_dla(model, Target())


@pytest.mark.parametrize(
    "name",
    ["shuffle_units", "shuffle_between_groups", "focus_then_convolution", "flatten_then_dense", "buffer_overflow"],
)
def test_folds_and_splits_add_no_arithmetic(name):
    assert rewritten(tiny_model(name))[1].added_macs == 0


def test_the_report_is_in_the_users_names():
    model = tiny_model("classifier_head")
    macs, names = total_macs(model.graph), {node.name for node in model.graph}
    _, result = rewritten(model)
    assert result.applied["Gemm"][0] == "write it as a convolution"
    assert "Flatten" in result.applied
    assert {name for node in model.graph for name in origins(node)} | result.applied.keys() <= names
    assert result.added_macs == total_macs(model.graph) - macs


def test_a_convolution_that_absorbs_a_layer_keeps_its_name_and_takes_that_layers_tensor():
    net = Tiny()
    model, _ = rewritten(net.model(net.Relu(net.batch_norm(net.conv(net.input(1, 2, 4, 4), 2)))))
    conv = model.graph[0]
    assert (conv.name, conv.outputs[0].name) == ("Conv", "BatchNormalization_output")
    assert origins(conv) == ("Conv", "BatchNormalization")


def test_channels_last_leaves_transposes_only_at_the_edges_and_every_range_findable():
    net = Tiny()
    x = net.input(1, 6, 6, 3)
    for _ in range(3):
        x = net.Relu(net.Transpose(net.conv(net.Transpose(x, perm=TO_NCHW), 3), perm=TO_NHWC))
    names = {node.outputs[0].name for node in net.model(x).graph}
    model, result = rewritten(net.model())
    assert [node.op_type for node in model.graph] == ["Transpose", *["Conv", "Relu"] * 3, "Transpose"]
    assert names <= {node.outputs[0].name for node in model.graph} | result.aliases.keys() | result.reordered.keys()


def test_a_pyramid_becomes_three_pools_of_five():
    model, _ = rewritten(tiny_model("pyramid_pooling"))
    assert [window(node).kernel for node in model.graph if node.op_type == "MaxPool"] == [(5, 5)] * 3


def test_averages_can_be_convolutions_instead():
    model, _ = check_for_dla(tiny_model("squeeze_excitation"), average_by_conv=True)
    assert "AveragePool" not in operators(model)


def test_a_dense_layers_weights_are_not_copied():
    net = Tiny()
    weights = net.weights(5, 48)
    model, _ = rewritten(net.model(net.Gemm(net.Flatten(net.Relu(net.input(1, 3, 4, 4))), weights, transB=1)))
    assert np.shares_memory(constant(model.graph[1].inputs[1]), weights)


def test_shared_weights_are_folded_for_one_user_only():
    net = Tiny()
    x, weights = net.input(1, 2, 4, 4), net.editor.constant(net.weights(2, 2, 1, 1))
    check_for_dla(net.model(net.batch_norm(net.Conv(x, weights)), net.Conv(x, weights)))


@pytest.mark.parametrize("gain", [1e-4, 6e4])
def test_a_scale_that_would_push_weights_out_of_fp16_stays_a_layer(gain):
    net = Tiny()
    model, _ = rewritten(net.model(net.Mul(net.Conv(net.input(1, 1, 2, 2), np.full((1, 1, 1, 1), 2.0)), gain)))
    assert operators(model) == {"Conv": 1, "BatchNormalization": 1}


def test_unlike_gains_are_not_folded_into_one_kernel():
    net = Tiny()
    model, _ = rewritten(net.model(net.conv(net.Mul(net.input(1, 2, 2, 2), np.array([[[1.0]], [[100.0]]])), 2)))
    assert operators(model) == {"Conv": 1, "BatchNormalization": 1}


@pytest.mark.parametrize("spelt_out", [False, True])
def test_hard_swish_is_three_layers_that_never_outgrow_its_input(spelt_out):
    net = Tiny()
    x = net.input(1, 1, 2, 2)
    y = net.Div(net.Mul(x, net.Clip(net.Add(x, 3.0), 0.0, 6.0)), 6.0) if spelt_out else net.HardSwish(x)
    model, _ = rewritten(net.model(y))
    assert [node.op_type for node in model.graph] == ["BatchNormalization", "Clip", "Mul"]
    tensors = every_tensor(model, {"x": np.full((1, 1, 2, 2), 65000, np.float32)})
    assert max(array.max() for array in tensors.values()) == 65000


def test_a_global_average_of_the_largest_fp16_numbers_does_not_overflow():
    net = Tiny()
    model, _ = rewritten(net.model(net.GlobalAveragePool(net.input(1, 1, 97, 112))))
    tensors = every_tensor(model, {"x": np.full((1, 1, 97, 112), 65000, np.float32)})
    assert max(array.max() for array in tensors.values()) < 65010


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda net, x: net.Resize(x, None, None, [2, 2, 48, 48], mode="linear"), "no convolution follows"),
        (lambda net, x: net.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1], mode="reflect"), "no convolution follows"),
        (lambda net, x: net.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1], 1000.0), "fills with 1000"),
        (lambda net, x: net.Pow(x, 0.5), "whole powers"),
        (lambda net, x: net.Div(1.0, x), "divides by a computed tensor"),
        (lambda net, x: net.Add(x, 1e9), "beyond FP16"),
        (lambda net, x: net.ReduceMean(x, axes=[0]), "across the batch"),
        (lambda net, x: net.MaxPool(x, kernel_shape=[2, 2], dilations=[2, 2]), "dilated"),
        (
            lambda net, x: net.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1),
            "disagree",
        ),
    ],
)
def test_a_layer_with_no_exact_rewrite_is_left_alone_with_a_reason(layer, reason):
    net = Tiny()
    model = net.model(layer(net, net.input(2, 2, 6, 6)))
    [node], constants = list(model.graph), set(model.graph.initializers)
    _, result = rewritten(model)
    assert (list(model.graph), set(model.graph.initializers), result.applied) == ([node], constants, {})
    assert reason in result.declined[node.name]


def test_no_copying_layer_is_spent_on_shuffles_that_lead_to_attention():
    net = Tiny()
    query, key = net.split(net.Reshape(net.conv(net.input(1, 2, 2, 2), 8), [1, 1, 8, 4]), [4, 4], axis=2)
    model = net.model(net.conv(net.MatMul(query, key), 2))
    layers = len(model.graph)
    rewritten(model)
    assert len(model.graph) == layers


def test_zeros_do_not_merge_into_the_maximum_of_negative_numbers():
    net = Tiny()
    padded = net.Pad(net.Neg(net.Abs(net.input(1, 1, 4, 4))), [0, 0, 1, 1, 0, 0, 1, 1])
    model, _ = check_for_dla(net.model(net.MaxPool(padded, kernel_shape=[2, 2])))
    assert not run(model, random_feeds(model))[0][0, 0, 0].any()


def test_long_chains_need_no_recursion_and_collapse():
    net = Tiny()
    x = net.input(1, 2, 3, 4)
    for _ in range(400):
        x = net.Transpose(net.Add(net.Transpose(x, perm=TO_NHWC), 0.5), perm=TO_NCHW)
    model, _ = rewritten(net.model(net.conv(x, 2)))
    assert operators(model) == {"BatchNormalization": 1, "Conv": 1}


def test_box_decoding_on_the_host_has_no_transpose_softmax_or_split_of_a_join():
    model = build(HOST_CASES["histogram_boxes"])
    rewrite_for_host(model)
    assert not {"Transpose", "Softmax", "Conv"} & operators(model).keys()
    assert max(dims(node.outputs[0])[1] for node in model.graph if node.op_type == "Concat") == 4 + 5


def label_map(classes=4):
    net = Tiny()
    enlarged = net.Resize(net.input(1, classes, 16, 16), None, None, [1, classes, 128, 128], mode="linear")
    original = net.model(net.ArgMax(enlarged, axis=1, keepdims=0))
    model = original.clone()
    rewrite_for_host(model)
    assert "ArgMax" not in operators(model)
    return original, model


@pytest.mark.parametrize("gain", [0.0, 2.0**-30, 1.0, 2.0**40])
def test_labels_give_ties_to_the_first_class_at_any_size_of_score(gain):
    original, model = label_map()
    feeds = {"x": np.random.default_rng(0).integers(-2, 3, (1, 4, 16, 16)).astype(np.float32) * np.float32(gain)}
    np.testing.assert_array_equal(run(model, feeds)[0], run(original, feeds)[0])


def test_a_class_that_leads_at_no_pixel_can_still_win_between_pixels():
    original, model = label_map(3)
    scores = np.full((1, 3, 16, 16), 0.75, np.float32)
    scores[0, 0], scores[0, 1] = np.arange(16) % 2, 1 - np.arange(16) % 2
    labels = run(model, {"x": scores})[0]
    assert (labels == 2).any()
    np.testing.assert_array_equal(labels, run(original, {"x": scores})[0])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_score_that_is_not_finite_changes_only_the_labels_round_it(bad):
    original, model = label_map()
    feeds = random_feeds(original)
    clean = run(model, feeds)[0]
    feeds["x"][0, 1, 0, 0] = bad
    labels = run(model, feeds)[0]
    assert set(np.unique(labels)) <= {0, 1, 2, 3}
    labels[0, :12, :12] = clean[0, :12, :12]
    np.testing.assert_array_equal(labels, clean)
