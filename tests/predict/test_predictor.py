"""Predictor, against the model's own outputs and against where things lie in the frame."""

import dataclasses
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from dla_toolkit import ClosedError, Context, Detections, Frame, InputError, Loadable, Predictor, build_loadable
from dla_toolkit.loadable.placement import Placement
from dla_toolkit.tasks.decoding import decode
from tests import models, yolos
from tests.tiny import Tiny

PICTURE = yolos.picture(300, 170)


def by_its_own_tail(loadable, frame, **options):
    with Context(loadable) as context:
        interface, outputs = context.interface, context.submit(frame)
        named = dict(zip(interface.task.outputs, outputs if isinstance(outputs, tuple) else [outputs], strict=True))
    found = decode(interface.task, named, **options)[0]
    found = found.in_frame(Placement.of(interface.preprocess, frame.size, yolos.SIZE))
    return found[(found.xyxy[:, 2:] > found.xyxy[:, :2]).all(axis=1)]


def assert_same(found, expected):
    assert len(found) == len(expected) > 0
    found, expected = (each[np.lexsort((each.class_id, *each.xyxy.round().T))] for each in (found, expected))
    for name in ("xyxy", "confidence", "class_id", "keypoints", "xywhr"):
        if (values := getattr(expected, name)) is not None:
            np.testing.assert_allclose(getattr(found, name), values, atol=2e-3, rtol=1e-5)
    if expected.masks:
        assert expected.mask.any()
        assert (found.mask == expected.mask).mean() > 0.9999


def without_task(source):
    """As release 0.1.0 stored it."""
    loadable = Loadable.open(source)
    manifest = replace(loadable.manifest, interface=replace(loadable.manifest.interface, task=None))
    return dataclasses.replace(loadable, manifest=manifest)


@pytest.mark.parametrize("head", yolos.HEADS)
def test_the_cells_that_pass_give_what_the_models_own_tail_gives(built, head):
    with Predictor(built(head)) as predict:
        assert predict.task.dla_head
        assert_same(predict(PICTURE), by_its_own_tail(built(head), Frame(PICTURE, "rgb")))


@pytest.mark.slow
@pytest.mark.parametrize("head", ["v8-segment", "v8-obb", "v5", "x-undecoded", "26-end-to-end"])
def test_the_cells_that_pass_give_the_tails_results_in_int8_too(head, tmp_path):
    pictures = [yolos.picture(96, 64, seed).transpose(2, 0, 1)[None] / np.float32(255) for seed in range(8)]
    options = {"precision": "int8", "calibration_data": pictures, "accept_loss": True}
    loadable = build_loadable(yolos.HEADS[head](tmp_path / "m.onnx"), allow_host=True, preprocess="yolo", **options)
    with Predictor(loadable, iou=1) as predict:  # Codes tie, and NMS may keep either of two that do.
        assert predict.task.dla_head
        assert_same(predict(PICTURE), by_its_own_tail(loadable, Frame(PICTURE, "rgb"), iou=1))


@pytest.mark.parametrize("head", ["v8-pose", "v5", "x-undecoded"])
def test_a_loadable_with_no_stored_task_gives_the_same(built, head):
    with Predictor(without_task(built(head))) as old, Predictor(built(head)) as new:
        assert_same(old(PICTURE), new(PICTURE))


@pytest.mark.parametrize("boxes", ["xyxy", "xywh"])
def test_a_graph_that_only_picks_each_cells_class_still_gets_nms(built, tmp_path, boxes):
    loadable = build_loadable(yolos.yolov8(tmp_path / "m.onnx", top=boxes), allow_host=True, preprocess="yolo")
    with Predictor(loadable, iou=0.4) as predict, Predictor(built("v8"), iou=0.4) as plain:
        assert predict.task.dla_head
        assert_same(predict(PICTURE), plain(PICTURE))
        assert_same(by_its_own_tail(loadable, Frame(PICTURE, "rgb"), iou=0.4), plain(PICTURE))


def test_a_detector_runs_without_onnx_runtime(built):
    script = "import sys, numpy, dla_toolkit; dla_toolkit.Predictor(sys.argv[1])(numpy.zeros((9, 9, 3), 'u1')); "
    script += "assert not {'onnxruntime', 'onnx', 'PIL'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script, built("v8")], check=True)


def test_every_form_of_a_picture_gives_the_same(built, tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "a.png")
    with Predictor(built("v8"), cores=1) as predict:
        expected = predict(PICTURE)
        with_alpha = np.dstack([PICTURE, PICTURE[..., :1]])
        for form in (tmp_path / "a.png", Image.fromarray(PICTURE), Frame(PICTURE[..., ::-1], "bgr"), with_alpha):
            assert_same(predict(form), expected)


def test_a_region_moves_the_results_into_the_whole_frame(built):
    whole = np.zeros((400, 500, 3), np.uint8)
    whole[100:270, 40:340] = PICTURE
    with Predictor(built("v8-segment")) as predict:
        alone, within = predict(PICTURE), predict(Frame(whole, "rgb", region=(40, 100, 340, 270)))
    np.testing.assert_allclose(within.xyxy - (40, 100, 40, 100), alone.xyxy, atol=1e-3)
    assert within.mask.shape[1:] == (400, 500)
    assert (within.mask[:, 100:270, 40:340] == alone.mask).mean() > 0.999


@pytest.mark.parametrize("batch", [1, 2])
def test_map_keeps_the_order_of_frames_that_share_their_memory(tmp_path, batch):
    loadable = build_loadable(yolos.yolov8(tmp_path / "m.onnx", batch=batch), allow_host=True, preprocess="yolo")
    pictures, memory = [yolos.picture(100 + 9 * seed, 90, seed) for seed in range(11)], np.zeros((90, 200, 3), np.uint8)

    def camera():
        for picture in pictures:
            memory[:, : picture.shape[1]] = picture
            yield memory[:, : picture.shape[1]]

    with Predictor(loadable) as predict:
        assert predict.cores == (0, 1)
        for found, picture in zip(predict.map(camera()), pictures, strict=True):
            assert_same(found, predict(picture))
    with pytest.raises(ClosedError):
        predict(PICTURE)


def test_the_frames_before_a_bad_one_in_a_batch_get_their_results(tmp_path):
    loadable = build_loadable(yolos.yolov8(tmp_path / "m.onnx", batch=2), allow_host=True, preprocess="yolo")
    with Predictor(loadable) as predict:
        results = predict.map([PICTURE] * 3 + [None])
        for _ in range(3):
            assert_same(next(results), predict(PICTURE))
        with pytest.raises(InputError):
            next(results)
        interface = {"shape": PICTURE.shape, "typestr": "|u1", "data": (4096, False), "version": 3}
        with pytest.raises(InputError, match="same GPU memory"):
            next(predict.map(SimpleNamespace(__cuda_array_interface__=interface, shape=PICTURE.shape) for _ in "ab"))


def test_a_users_decoder_is_not_given_a_slice_of_the_wrong_axis(tmp_path):
    net = Tiny()
    model = net.save(tmp_path / "m.onnx", net.Reshape(net.conv(net.input(2, 3, 8, 8), 6), [-1, 6]))
    loadable = build_loadable(model, preprocess="yolo", allow_host=True)
    with Predictor(loadable, decode=np.shape) as predict, pytest.raises(InputError, match="batch of one"):
        predict(PICTURE)


def test_a_bad_frame_fails_in_its_turn(built):
    with Predictor(built("v8")) as predict:
        results = predict.map([PICTURE, PICTURE.astype(np.float32)])
        assert len(next(results))
        with pytest.raises(InputError, match="uint8"):
            next(results)
        for bad in (None, PICTURE.transpose(2, 0, 1), np.stack([PICTURE] * 2), PICTURE[:0], "nowhere.png"):
            with pytest.raises(InputError):
                predict(bad)
        for depth in (np.uint16, np.float32):
            with pytest.raises(InputError, match="8 bits"):
                predict(Image.fromarray(PICTURE[..., 0].astype(depth)))
        with pytest.raises(InputError, match="call the Predictor"):
            predict.map(PICTURE)


@pytest.mark.parametrize(
    "bad", [{"confidence": 25}, {"iou": np.nan}, {"decode": "yolo"}, {"task": "pose"}, {"cores": 7}, {"names": ["a"]}]
)
def test_bad_options_are_refused(built, bad):
    with pytest.raises(InputError):
        Predictor(built("v8"), **bad)


def test_classes_take_the_users_names(built, tmp_path):
    (tmp_path / "names.txt").write_text("ant\r\nbee\r\ncow\r\n", "utf-8-sig")
    with Predictor(built("v5"), names=tmp_path / "names.txt") as predict:
        found = predict(PICTURE)
    assert found.class_name == [("ant", "bee", "cow")[number] for number in found.class_id] != []
    with Predictor(built("v5"), names={2: "cow", 0: "ant", 1: "bee"}, cores=np.int64(0)) as by_number:
        assert by_number.names == predict.names
    with pytest.raises(InputError, match="order"):
        Predictor(built("v5"), names={"ant", "bee", "cow"})


def test_a_plain_tensor_with_no_batch_axis_comes_whole(tmp_path):
    net = Tiny()
    model = net.save(tmp_path / "m.onnx", net.Squeeze(net.conv(net.input(1, 3, 8, 8), 5), [0]))
    with Predictor(build_loadable(model, preprocess="yolo", task="dense")) as predict:
        assert predict(PICTURE).shape == (5, 8, 8)


def test_a_classifier_gives_probabilities(tmp_path):
    loadable = build_loadable(models.classifier(tmp_path / "m.onnx"), preprocess="imagenet")
    with Predictor(loadable) as predict, Context(loadable) as context:
        found, (logits,) = predict(PICTURE), context.submit(Frame(PICTURE, "rgb"))
    np.testing.assert_allclose(found.probabilities, np.exp(logits) / np.exp(logits).sum(), rtol=1e-5)
    with pytest.raises(InputError, match="task="):
        Predictor(without_task(loadable))
    with Predictor(without_task(loadable), task="classify") as predict:
        assert predict(PICTURE).class_id == found.class_id == logits.argmax()
    with pytest.raises(InputError, match="preprocess="):
        Predictor(build_loadable(tmp_path / "m.onnx"))


def test_a_segmenter_labels_the_frames_own_pixels(tmp_path):
    net = Tiny()
    brightest = net.Softmax(net.Conv(net.input(1, 3, 32, 32), np.eye(3, dtype=np.float32)[..., None, None]), axis=1)
    loadable = build_loadable(net.save(tmp_path / "m.onnx", brightest), preprocess="yolo", allow_host=True)
    labels = np.array([[0, 1], [2, 0]]).repeat(32, axis=0).repeat(64, axis=1)
    with Predictor(loadable) as predict:
        assert np.array_equal(predict(np.eye(3, dtype=np.uint8)[labels] * 255).class_id, labels)


def test_a_users_decoder_gets_the_outputs_and_its_boxes_reach_the_frame(tmp_path):
    net = Tiny()
    model = net.save(tmp_path / "m.onnx", net.conv(net.input(1, 3, 32, 32), 5))
    loadable = build_loadable(model, preprocess="yolo")
    with pytest.raises(InputError, match="decode="):
        Predictor(loadable)
    boxes = [[1, 9, 11, 19], [0, 8, 10, 18], [0, 8, 10, 18.5], [20, 10, 30, 20]]
    with Predictor(loadable, decode=lambda _: Detections(boxes, [0.1, 0.5, 0.6, 0.9], [1, 0, 0, 0], ["a"])) as predict:
        found = predict(np.zeros((64, 128), np.uint8))
    assert (found.xyxy.tolist(), found.class_name) == ([[80, 8, 120, 48], [0, 0, 40, 42]], ["a", "a"])
    with Predictor(loadable, decode=np.shape) as predict:
        assert predict(PICTURE) == (1, 5, 32, 32)


def test_float_arrays_are_not_held_to_the_preprocessing_that_metadata_implies(tmp_path):
    model = yolos.yolov8(tmp_path / "m.onnx", metadata={"author": "Ultralytics", "names": "['a', 'b', 'c']"})
    loadable = build_loadable(model, allow_host=True)
    with Context(loadable) as context, Predictor(loadable) as predict:
        assert context.submit(np.random.default_rng(0).normal(0, 3, (1, 3, 64, 96))).shape == (1, 7, 120)
        assert set(predict(PICTURE).class_name) <= {"a", "b", "c"} == set(predict.names.values())
