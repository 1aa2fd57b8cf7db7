"""Which task the compiler finds in a graph."""

import numpy as np
import onnx_ir as ir
import pytest
from msgspec.structs import replace

from dla_toolkit.compiler import pipeline
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.preprocess import PRESETS
from dla_toolkit.loadable.task import SelectionRule, stated_names
from dla_toolkit.tasks.decoding import decode
from tests import yolos
from tests.stages import run_until
from tests.tiny import Tiny, run

ULTRALYTICS = {"author": "Ultralytics", "task": "detect", "names": "{0: 'cat', 1: 'dog', 2: 'émeu'}"}


def interface_of(path, **options):
    return run_until(pipeline.recognize_task, path, allow_host=True, **options).loaded.interface


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        ("v8", {"kind": "detect", "classes": 3, "boxes": "xywh", "objectness": False, "input_size": yolos.SIZE}),
        ("v8-segment", {"kind": "segment", "classes": 3, "outputs": ("output", "prototypes")}),
        ("v8-pose", {"kind": "pose", "classes": 1, "keypoint_shape": (2, 3)}),
        ("v8-obb", {"kind": "obb", "classes": 3}),
        ("26-end-to-end", {"kind": "detect", "selects": True, "selection": SelectionRule(limit=40, multi_label=True)}),
        ("v5", {"kind": "detect", "classes": 3, "objectness": True, "channels_last": True}),
        ("v7-nms", {"kind": "detect", "selects": True, "numbered_rows": 1}),
        ("x", {"kind": "detect", "boxes": "xywh", "objectness": True}),
        ("x-undecoded", {"kind": "detect", "boxes": "raw", "objectness": True}),
    ],
)
def test_each_head_is_recognized_with_no_metadata(tmp_path, head, expected):
    task = interface_of(yolos.HEADS[head](tmp_path / "m.onnx")).task
    assert {name: getattr(task, name) for name in expected} == expected


@pytest.mark.parametrize("head", ["v8", "x-undecoded", "26-end-to-end"])
def test_a_split_detector_is_cut_at_its_head(tmp_path, head):
    model = yolos.HEADS[head](tmp_path / "m.onnx")
    plan = run_until(pipeline.assemble, model, allow_host=True, precision="int8").float_plan
    body, _ = plan.parts
    assert {binding.name for binding in body.outputs} == set(plan.interface.task.head.tensors)


@pytest.mark.parametrize("preset", ["yolo", "yolox"])
def test_yolox_is_told_of_its_own_preprocessing(tmp_path, caplog, preset):
    interface_of(yolos.yolox(tmp_path / "m.onnx", decoded=False), preprocess=preset)
    assert ("preprocess='yolox'" in caplog.text) == (preset == "yolo")


def test_anchors_come_from_the_graph(tmp_path):
    levels = interface_of(yolos.yolov5(tmp_path / "m.onnx")).task.head.levels
    assert [(level.stride, level.anchor) for level in levels] == [
        (stride, anchor) for stride, anchors in zip(yolos.STRIDES, yolos.ANCHORS, strict=True) for anchor in anchors
    ]


def test_undecoded_boxes_are_decoded_as_the_graph_would(tmp_path):
    feeds = {"images": np.random.default_rng(0).random((1, 3, 64, 96), np.float32)}
    found = []
    for decoded in (True, False):
        path = yolos.yolox(tmp_path / f"{decoded}.onnx", decoded=decoded)
        found += decode(interface_of(path).task, {"output": run(ir.load(path), feeds)[0]})
    assert len(found[0]) > 5
    np.testing.assert_allclose(found[1].xyxy, found[0].xyxy, atol=1e-3)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda net, boxes: net.Div(boxes, 96.0),
        lambda net, boxes: net.Gather(boxes, [1, 0, 3, 2], axis=1),
        lambda net, boxes: net.Add(boxes, np.float32(np.arange(120) == 77)),
    ],
    ids=["normalized", "y first", "one cell moved"],
)
def test_a_head_that_only_looks_known_is_not_guessed_at(tmp_path, spoil):
    path = yolos.yolov8(tmp_path / "m.onnx", spoil=spoil, metadata=ULTRALYTICS)
    assert interface_of(path).task is None
    with pytest.raises(InputError, match="decode function"):
        interface_of(path, task="detect")


def _pooled(net, x):
    return net.Flatten(net.GlobalAveragePool(x))


def _enlarged(net, x, channels):
    return net.Resize(net.conv(x, channels), None, np.float32([1, 1, 2, 2]), mode="linear")


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        (lambda net, x: net.Gemm(_pooled(net, x), net.weights(8, 5)), ("classify", 5, "logits")),
        (lambda net, x: net.Softmax(_pooled(net, x), axis=1), ("classify", 8, "probabilities")),
        (_pooled, ("embed", 0, "probabilities")),
        (lambda net, x: _enlarged(net, x, 5), ("semantic", 5, "logits")),
        (lambda net, x: net.ArgMax(_enlarged(net, x, 5), axis=1, keepdims=0), ("semantic", 5, "labels")),
        (lambda net, x: net.Softmax(net.Transpose(x, perm=[0, 2, 3, 1]), axis=3), ("semantic", 8, "probabilities")),
        (lambda net, x: _enlarged(net, x, 3), None),
        (lambda net, x: net.Reshape(net.Softmax(net.Reshape(x, [1, 8, -1]), axis=2), [1, 8, 12, 16]), None),
        (lambda net, x: net.Sigmoid(net.conv(x, 1)), None),
    ],
)
def test_other_tasks_go_by_the_last_layers(tmp_path, end, expected):
    net = Tiny()
    path = net.save(tmp_path / "m.onnx", end(net, net.Relu(net.conv(net.input(1, 3, 12, 16), 8))))
    task = interface_of(path).task
    assert (task and (task.kind, task.classes, task.scores)) == expected


def test_the_option_settles_what_the_graph_cannot(tmp_path):
    net = Tiny()
    path = net.save(tmp_path / "m.onnx", net.Sigmoid(net.conv(net.input(1, 3, 12, 16), 1)))
    task = interface_of(path, task="semantic").task
    (found,) = decode(task, {task.outputs[0]: np.float32([0.4, 0.6]).repeat(96).reshape(1, 1, 12, 16)})
    assert found.class_id.tolist() == [[0] * 16] * 6 + [[1] * 16] * 6
    with pytest.raises(InputError, match="cannot be for classify"):
        interface_of(path, task="classify")


def test_metadata_gives_the_names_and_the_preprocessing(tmp_path):
    path = yolos.yolov8(tmp_path / "m.onnx", metadata=ULTRALYTICS)
    interface = interface_of(path, image_input="bgr")
    assert (interface.task.names, interface.preprocess) == (("cat", "dog", "émeu"), PRESETS["yolo"])
    assert interface_of(path, preprocess="imagenet").preprocess == PRESETS["imagenet"]
    assert interface_of(path, white_level=4095).preprocess == replace(PRESETS["yolo"], white_level=4095)


@pytest.mark.parametrize(("step", "number", "white"), [("Div", 255, 255), ("Mul", 1 / 255, 255), ("Mul", 2, 1)])
def test_an_export_that_was_edited_to_take_0_to_255_gets_that(step, number, white):
    net = Tiny()
    x = net.Transpose(net.input(1, 32, 32, 3), perm=[0, 3, 1, 2])
    model = net.model(net.conv(getattr(net, step)(x, np.float32(number)), 16))
    model.metadata_props.update(ULTRALYTICS)
    assert 255 * interface_of(model).preprocess.normalization("rgb", 3).gain[0] == pytest.approx(white)


@pytest.mark.parametrize("text", ["", "7", "{1: 'a'}", "__import__('os')", "{'a': 0}", "(" * 500])
def test_names_that_cannot_be_read_are_left_out(text):
    assert stated_names({"names": text}) == ()


def test_a_table_that_the_graph_cannot_confirm_is_read_only_on_the_users_word(tmp_path, caplog):
    net = Tiny()
    features = net.ReduceMean(net.conv(net.input(1, 3, 64, 64), 4), keepdims=0)
    path = net.save(tmp_path / "m.onnx", net.Add(features, np.zeros((1, 7, 84), np.float32)))
    assert interface_of(path).task is None
    assert str(interface_of(path, task="detect").task) == "detect, 3 classes"
    assert "does not confirm" in caplog.text


def _unconfirmed(path, table, **metadata):
    net = Tiny()
    model = net.model(net.Add(net.ReduceMean(net.conv(net.input(1, 3, 64, 128), 4), keepdims=0), np.float32(table)))
    model.metadata_props.update(ULTRALYTICS | metadata)
    ir.save(model, path)
    return path


@pytest.mark.parametrize("asked", [None, "detect"])
def test_rt_detr_gives_centres_and_sizes_in_fractions(tmp_path, asked):
    rows = np.float32([[[0.5, 0.25, 0.25, 0.5, 0.9, 2]] * 5])
    task = interface_of(_unconfirmed(tmp_path / "m.onnx", rows, head="RTDETRDecoder"), task=asked).task
    (found,) = decode(task, {task.outputs[0]: rows})
    assert (found.xyxy.tolist(), found.class_name) == ([[48, 0, 80, 32]] * 5, ["émeu"] * 5)


def test_a_head_behind_text_layers_is_read_on_its_exporters_word(tmp_path):
    path = _unconfirmed(tmp_path / "m.onnx", np.zeros((1, 7, 168)), head="WorldDetect")
    assert str(interface_of(path).task) == "detect, 3 classes"


def test_six_columns_for_every_cell_are_too_ambiguous_for_the_users_word(tmp_path):
    with pytest.raises(InputError, match="decode function"):
        interface_of(_unconfirmed(tmp_path / "m.onnx", np.zeros((1, 168, 6))), task="detect")


def test_a_data_sets_name_does_not_make_a_model_rt_detr(tmp_path):
    metadata = ULTRALYTICS | {"description": "Ultralytics YOLOv8n model trained on /detritus/rtdetr/data.yaml"}
    assert interface_of(yolos.yolov8(tmp_path / "m.onnx", metadata=metadata)).preprocess == PRESETS["yolo"]


def test_a_segmenter_of_one_class_keeps_its_name(tmp_path):
    path = _unconfirmed(tmp_path / "m.onnx", np.zeros((1, 1, 64, 128)), task="semantic", names="{0: 'road'}")
    assert interface_of(path).task.names == ("background", "road")
