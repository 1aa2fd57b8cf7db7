import logging

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from dla_toolkit import InputError
from dla_toolkit.compiler.ir.query import static_shape
from dla_toolkit.compiler.ir.serialization import serialize
from tests.compiler.exports import (
    assert_same,
    export,
    feeds_for,
    fit_and_compare,
    load,
    operators,
    parts_of,
    run_original,
)

X = "(float[1,4,6,6] x) => (float[a,b,c,d] y)"
CONV = "(float[1,3,8,8] x) => (float[1,4,8,8] y) { y = Conv(x, w) }"
NUMBERS = {
    "scales": np.float32([1, 1, 2, 3]),
    "shrink": np.float32([1, 1, 0.6, 0.6]),
    "empty": np.float32([]),
    "hw": np.int64([2, 3]),
    "four": np.int64([1, 0, 2, 1]),
    "two": np.float32([2, 3]),
    "twelve": np.int64([12, 18]),
    "one": np.int64(1),
    "size": np.int64(3),
    "boxes": np.float32([[0, 0, 4, 5]]),
    "index": np.int64([0]),
}
CONVERTED = [
    (7, "y = Upsample<scales=[1.,1.,2.,2.]>(x)"),
    (9, "y = Upsample(x, scales)"),
    (9, 'y = Upsample<mode="linear">(x, scales)'),
    (10, 'y = Resize<mode="linear">(x, scales)'),
    (10, "y = Resize(x, shrink)"),
    (11, 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">(x, empty, scales)'),
    (9, "y = Clip<max=0.5>(x)"),
    (10, "y = Clip<min=-0.5, max=0.5>(x)"),
    (9, "y = Pad<pads=[0,0,1,2,0,0,0,1], value=2.>(x)"),
    (9, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)"),
    (9, "y, i = TopK<k=2>(x)"),
    (9, "y, mask = Dropout<ratio=0.5>(x)"),
    (11, "r, y = Split<axis=1, split=[1,3]>(x)"),
    (11, "u = Unsqueeze<axes=[1]>(x) y = Squeeze<axes=[0]>(u)"),
    (12, "y = ReduceSum<axes=[2]>(x)"),
    (11, "y = Softmax(x)"),
    (12, "y = LogSoftmax<axis=2>(x)"),
    (11, "y = Softmax<axis=-1>(x)"),
    (11, "p = GlobalMaxPool(x) y = Softmax(p)"),
    (10, "y = RoiAlign<output_height=2, output_width=2>(x, boxes, index)"),
    (11, 'y = MaxPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_LOWER">(x)'),
    (13, "y = MaxPool<kernel_shape=[2,2], strides=[4,4], pads=[0,0,1,1], ceil_mode=1>(x)"),
    (13, "s = SplitToSequence<axis=1>(x, size) y = SequenceAt(s, one)"),
    (18, "y = ReduceMean(x, hw)"),
    (18, "z = Pad(x, four, , hw) r, s, y = Split<axis=2, num_outputs=3>(z) "),
    (18, "y = Resize<axes=[2,3]>(x, , two)"),
    (19, "y = Resize<axes=[2,3], antialias=0>(x, , , twelve)"),
    (19, "y = AveragePool<kernel_shape=[2,2], dilations=[1,1]>(x)"),
    (21, "d = Cast<to=11, saturate=1>(x) y = CastLike(d, x)"),
]


@pytest.mark.parametrize(("opset", "nodes"), CONVERTED)
def test_any_opset_becomes_17_and_computes_the_same(opset, nodes):
    model = export(f"{X} {{ {nodes} }}", opset, **NUMBERS)
    loaded = load(model)
    result = onnx.load_from_string(serialize(loaded.model))
    onnx.checker.check_model(result)
    assert (result.ir_version, loaded.model.opset_imports[""]) == (8, 17)
    assert not any(node.version for node in loaded.model.graph)
    feeds = feeds_for(loaded.interface)
    expected = run_original(model, feeds)
    assert_same(run_original(result, feeds), expected)
    assert static_shape(loaded.model.graph.outputs[0]) == expected["y"].shape


@pytest.mark.parametrize(
    "newer",
    [
        "Gelu(c)",
        "Mish(c)",
        'Pad<mode="wrap">(c, four, , hw)',
        'Resize<mode="linear", antialias=1>(c, , shrink)',
        'GridSample<mode="cubic">(c, grid)',
    ],
)
def test_newer_operators_run_on_the_host_beside_converted_ones(newer):
    nodes = f"c = Conv(x, w) n = {newer} e = Atan(n) r = ReduceL2(e, hw) y, z = Split<axis=1, num_outputs=2>(r)"
    plan = fit_and_compare(
        export(f"{X} {{ {nodes} }}", 20, w=(4, 4, 1, 1), grid=(1, 3, 3, 2), **NUMBERS), allow_host=True, exact=True
    )
    assert [part.model.opset_imports[""] for part in plan.parts] == [17, 20]
    onnx.checker.check_model(serialize(plan.parts[1].model))


def test_the_newest_opset_loads():
    plan = fit_and_compare(export(CONV, 22, w=(4, 3, 1, 1)))
    newest = load(export(CONV, onnx.defs.onnx_opset_version(), w=(4, 3, 1, 1)))
    assert operators(newest.model) == operators(plan.parts[0].model) == ["Conv"]


def test_shape_arithmetic_constants_and_weights_as_inputs_are_folded():
    model = export(
        """(float[N,4,2,2] x, float[3,16] w) => (float[N,3] y) {
            s = Shape(x)
            zero = Constant<value_int=0>()
            n = Gather(s, zero)
            axes = Constant<value=int64[1] {0}>()
            u = Unsqueeze(n, axes)
            rest = Constant<value_ints=[-1]>()
            target = Concat<axis=0>(u, rest)
            flat = Reshape(x, target)
            same = Identity(w)
            t = Transpose(same)
            y = MatMul(flat, t)
        }""",
        w=(3, 16),
    )
    loaded = load(model, shape="x:5x4x2x2")
    assert operators(loaded.model) == ["Reshape", "MatMul"]
    assert [(t.name, t.shape) for t in loaded.interface.inputs + loaded.interface.outputs] == [
        ("x", (5, 4, 2, 2)),
        ("y", (5, 3)),
    ]


def test_a_branch_on_a_shape_is_taken_at_load():
    model = export(
        """(float[N,4,6,6] x) => (float[N,4,6,6] y) {
            n = Size(x)
            small = Less(n, limit)
            y = If(small) <
                then_branch = a () => (float[N,4,6,6] t) { k = Constant<value_float=2.>() t = Mul(x, k) },
                else_branch = b () => (float[N,4,6,6] t) { t = Sigmoid(x) }>
        }""",
        limit=np.int64(200),
    )
    assert operators(load(model).model) == ["Mul"]
    assert operators(load(model, shape="x:2x4x6x6").model) == ["Sigmoid"]
    assert parts_of(fit_and_compare(model)) == "D"


def test_local_functions_are_inlined():
    function = '<domain: "acme", opset_import: ["" : 17]> Silu (a) => (b) { s = Sigmoid(a) b = Mul(a, s) }'
    assert operators(load(export(f"{X} {{ y = acme.Silu(x) }} {function}")).model) == ["Sigmoid", "Mul"]


@pytest.mark.parametrize("batch", ["N", "?", "-1"])
def test_a_symbolic_batch_becomes_one_with_a_notice(batch, caplog):
    model = export(f"(float[{batch.replace('-1', '7')},3,8,8] x) => (float[a,b,c,d] y) {{ y = Relu(x) }}")
    if batch == "-1":
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    with caplog.at_level(logging.WARNING):
        assert load(model).interface.outputs[0].shape == (1, 3, 8, 8)
    assert "symbolic batch" in caplog.text


TWO_OPEN_INPUTS = "(float[N,3,H,W] x, float[N,3,H,W] z) => (float[N,3,H,W] y) { y = Add(x, z) }"


def test_a_named_dimension_is_fixed_on_every_input():
    assert load(export(TWO_OPEN_INPUTS), shape="x:2x3x4x5").interface.inputs[1].shape == (2, 3, 4, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "'x' is N x 3 x H x W.*shape='x:1x3x224x224'"),
        ({"shape": "image:1x3x4x4"}, "'image'.*inputs are 'x', 'z'"),
        ({"shape": "x:3x4x4"}, "3 dimensions, but it has 4"),
        ({"shape": ["x:1x3x4x4", "z:1x3x5x5"]}, "Add.*cannot run on inputs of 1x3x4x4, 1x3x5x5"),
        ({"shape": "x:1x3x9999999x9999999"}, "limit"),
        ({"shape": "x:1x3x4x4", "outputs": "yy"}, "no tensor 'yy'. Did you mean 'y'"),
    ],
)
def test_bad_shapes_and_names_are_named(options, message):
    with pytest.raises(InputError, match=message):
        load(export(TWO_OPEN_INPUTS), **options)


def test_another_shape_than_the_exported_one_forgets_stated_shapes():
    model = onnx.shape_inference.infer_shapes(
        export(CONV.replace("y = Conv(x", "r = Relu(x) y = Conv(r"), w=(4, 3, 1, 1))
    )
    assert load(model, shape="x:2x3x5x5").interface.outputs[0].shape == (2, 4, 5, 5)
    with pytest.raises(InputError, match="do not suit"):
        load(model, shape="x:1x4x8x8")


def test_a_fixed_batch_can_be_changed_or_is_refused():
    text = "(float[1,4,3,3] x) => (float[1,144] y) { r = Resize(x, , , sizes) y = Reshape(r, flat) }"
    model = export(text, sizes=np.int64([1, 4, 6, 6]), flat=np.int64([1, -1]))
    loaded = load(model, shape="x:3x4x3x3")
    feeds = feeds_for(loaded.interface)
    singly = [run_original(model, {"x": sample[None]})["y"] for sample in feeds["x"]]
    assert_same(run_original(ir.to_proto(loaded.model), feeds), {"y": np.concatenate(singly)})
    with pytest.raises(InputError, match="'y' keeps its batch of 1"):
        load(export("(float[1,4,3,3] x) => (float[1,36] y) { y = Flatten<axis=0>(x) }"), shape="x:3x4x3x3")


def test_unnamed_repeated_and_unsorted_nodes():
    model = export(f"{X} {{ y = Abs(s) s = Relu(r) r = Relu(x) }}")
    model.graph.node[1].name = model.graph.node[2].name = "relu"
    assert [node.name for node in load(model).model.graph] == ["relu:r", "relu", "Abs:y"]


@pytest.mark.parametrize("form", ["path", "bytes", "proto", "ir", "external", "external ir"])
def test_every_form_of_model_loads_and_is_left_alone(form, tmp_path):
    proto = export(CONV, 11, w=(4, 3, 1, 1))
    weights = onnx.numpy_helper.to_array(proto.graph.initializer[0])
    path = tmp_path / "modèle 1.onnx"
    onnx.save(proto, path, save_as_external_data="external" in form, size_threshold=0, location="weights.bin")
    source = {"bytes": path.read_bytes(), "proto": proto, "ir": ir.load(path), "external ir": ir.load(path)}.get(
        form, path
    )
    before = str(source)
    (loaded,) = load(source).model.graph.initializers.values()
    np.testing.assert_array_equal(loaded.const_value.numpy(), weights)
    assert str(source) == before


def test_metadata_and_preprocessing_reach_the_interface():
    model = export(CONV, w=(4, 3, 1, 1))
    onnx.helper.set_model_props(model, {"names": "{0: 'cat'}"})
    interface = load(model, preprocess="yolo", image_input="bgr").interface
    assert (interface.metadata, interface.preprocess.resize, interface.image_input) == (
        {"names": "{0: 'cat'}"},
        "letterbox",
        "bgr",
    )
