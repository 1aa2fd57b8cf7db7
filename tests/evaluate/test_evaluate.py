"""`evaluate`, from files to its answer and its page."""

import dataclasses
import shlex
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from msgspec.structs import replace
from PIL import Image

import dla_toolkit
from dla_toolkit.data.samples import read_samples
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.placement import Placement
from dla_toolkit.tasks.boxes import corners, to_xyxy
from dla_toolkit.tasks.decoding import decode
from dla_toolkit.tasks.results import Detections
from tests import models, tiny, yolos
from tests.command import refusal, toolkit, toolkit_json
from tests.tiny import Tiny

pytestmark = pytest.mark.usefixtures("in_scratch")

FRAME = 120, 80
EVALUATE = "evaluate", "m.dla", "--model", "m.onnx", "--data", "images"


def pictures(count, size=FRAME):
    Path("images").mkdir()
    for seed in range(count):
        Image.fromarray(yolos.picture(*size, seed)).save(f"images/{seed:02}.png", compress_level=0)
    return sorted(Path("images").iterdir())


def build(model="m.onnx", preprocess="yolo", **options):
    return dla_toolkit.build_loadable(model, output="m.dla", allow_host=True, preprocess=preprocess, **options)


def float_results(loadable, **keywords):
    interface = loadable.manifest.interface
    session = dla_toolkit.import_onnxruntime().InferenceSession("m.onnx")
    for feeds in read_samples("images", interface):
        outputs = dict(zip((each.name for each in interface.outputs), session.run(None, feeds), strict=True))
        yield from decode(interface.task, outputs, **keywords)


def label_as_float(loadable, size):
    """So the float model scores highly only if labels and results meet in the same pixels."""
    Path("labels").mkdir()
    placement = Placement.of(loadable.manifest.interface.preprocess, size, yolos.SIZE)
    for number, found in enumerate(float_results(loadable, confidence=0.01, limit=8, multi_label=True)):
        found = found.in_frame(placement)
        low, high = found.xyxy[:, :2] / size, found.xyxy[:, 2:] / size
        values = np.hstack([(low + high) / 2, high - low])
        if found.xywhr is not None:
            values = (corners(found.xywhr) / size).reshape(-1, 8)
        kept = (np.abs(values - 0.5) < 1).all(axis=1) & (high > low).all(axis=1)
        if found.keypoints is not None:
            points = found.keypoints[..., :2] / size
            values = np.hstack([values, np.dstack([points, (np.abs(points - 0.5) < 1).all(axis=2)]).reshape(-1, 6)])
        np.savetxt(f"labels/{number:02}.txt", np.column_stack([found.class_id, values])[kept])


@pytest.mark.parametrize(
    ("head", "metric"),
    [("v8", "mAP"), ("v8-segment", "mAP"), ("v8-pose", "pose mAP"), ("v8-obb", "oriented mAP")],
)
@pytest.mark.slow
def test_each_detector_by_its_labels(head, metric):
    yolos.HEADS[head]("m.onnx")
    pictures(2)
    label_as_float(build(), FRAME)
    result = toolkit_json(*EVALUATE, "--labels", "labels", "--html", "page.html")
    assert (result["metric"], result["verdict"], result["samples"]) == (metric, "unsure", 2)
    assert min(result["float"], result["loadable"]) > 80
    assert (
        result["interval"][0] <= result["difference"] == result["loadable"] - result["float"] <= result["interval"][1]
    )
    assert "too few" in result["answer"]
    assert Path("page.html").read_text().count("data:image/jpeg") == 4


def test_keypoints_that_have_no_confidence():
    yolos.yolov8("m.onnx", "bare pose")
    pictures(1)
    assert build().manifest.interface.task.keypoint_shape == (3, 2)
    assert dla_toolkit.evaluate_loadable("m.dla", "m.onnx", "images", html="page.html").loadable > 95


def test_an_export_that_an_older_release_built_needs_no_preprocessing_options():
    yolos.yolov8("m.onnx", metadata={"author": "Ultralytics"})
    pictures(1)
    new = build(preprocess=None)
    interface = replace(new.manifest.interface, task=None, preprocess=None, preprocess_is_implied=False)
    old = dataclasses.replace(new, manifest=replace(new.manifest, interface=interface))
    first, second = (dla_toolkit.evaluate_loadable(each, "m.onnx", "images") for each in (old, new))
    assert first.detections == second.detections


def test_the_detections_that_are_counted_are_those_that_a_program_gets():
    yolos.yolov8("m.onnx")
    pictures(2)
    loadable = build()
    result = dla_toolkit.evaluate_loadable(loadable, "m.onnx", "images", confidence=0.1, iou=0.4)
    assert result.detections.found == sum(map(len, float_results(loadable, confidence=0.1, iou=0.4))) > 0


@pytest.mark.slow
@pytest.mark.parametrize("head", ["26-end-to-end", "v7-nms", "x-undecoded"])
def test_heads_that_select_or_leave_their_boxes_raw(head):
    yolos.HEADS[head]("m.onnx")
    pictures(2)
    label_as_float(build(), FRAME)
    result = dla_toolkit.evaluate_loadable("m.dla", "m.onnx", "images", "labels", html="page.html")
    assert result.float > 80
    assert result.others[-1].loadable > 90  # Some random boxes are hundredths of a pixel wide, and FP16 moves those.


@pytest.mark.slow
def test_labels_are_of_the_upright_and_letterboxed_picture():
    yolos.yolov8("m.onnx")
    paths = pictures(2, size=(100, 120))
    label_as_float(loadable := build(), (100, 120))
    upright = dla_toolkit.evaluate_loadable(loadable, "m.onnx", "images", "labels")
    for path in paths:
        (exif := Image.Exif())[0x0112] = 6
        Image.open(path).rotate(90, expand=True).save(path, exif=exif)
    assert dla_toolkit.evaluate_loadable(loadable, "m.onnx", "images", "labels") == upright
    assert upright.float > 70


@pytest.mark.slow
def test_the_answers_and_the_page():
    yolos.yolov8("m.onnx", metadata={"names": "['<b>cat', '<b>dog', '<b>owl']"})
    pictures(30)[0].rename("images/<script>.png")
    build()
    good = toolkit(*EVALUATE, "--max-drop", 1, "--confidence", 0.6)
    assert good.stdout.startswith("Good: ")
    yolos.yolov8("m.onnx", spoil=lambda net, boxes: net.Mul(boxes, np.float32(1.2)))
    worse = toolkit(*EVALUATE)
    assert worse.stdout.startswith("Worse: ")
    assert "<b>cat" in worse.stdout
    assert len(worse.output.splitlines()) <= 24
    again = shlex.split(worse.stderr.split("Next: ")[1])[1:]
    toolkit(*again, "--data", "images/<script>.png", "--max-drop", 1, status=1)
    page = Path("changes.html").read_text()
    assert ("&lt;script&gt;" in page, "&lt;b&gt;" in page, "lost (framed in white)" in page) == (True, True, True)
    assert ("<script" in page, "<b>" in page) == (False, False)
    assert "would replace an input" in refusal(*EVALUATE, "--html", "m.onnx")


@pytest.mark.slow
def test_lower_confidences_are_not_called_good_though_map_is_kept():
    yolos.yolov8("m.onnx")
    pictures(30)
    with pytest.MonkeyPatch.context() as patch:
        scores = yolos._scores
        patch.setattr(yolos, "_scores", lambda net, x, count, bias=-3.5: scores(net, x, count, bias))
        loadable = build(yolos.yolov8("lower.onnx"))
    result = dla_toolkit.evaluate_loadable(loadable, "m.onnx", "images", confidence=0.6)
    assert (result.verdict, bool(result), result.detections.gained) == ("shifted", False, 0)
    assert result.difference > -1
    assert result.detections.confidence_shift < -0.05


def test_another_model_than_the_loadables_is_refused():
    build(yolos.yolov8("other.onnx", classes=5))
    yolos.yolov8("m.onnx")
    pictures(1)
    assert "1x7x120 in the model and 1x9x120 in the loadable" in refusal(*EVALUATE)


def test_a_float_model_that_finds_nothing_points_at_the_preprocessing():
    yolos.yolov8("m.onnx")
    pictures(1)
    result = dla_toolkit.evaluate_loadable(build(), "m.onnx", "images", confidence=0.9999999)
    assert result.verdict == "silent"
    assert "letterbox" in result.answer
    assert "preprocessing" in result.answer


@pytest.mark.slow
def test_the_users_own_decoder_gives_what_ours_does():
    def by_hand(output):
        table = output[0].T
        rows, class_id = np.indices(table[:, 4:].shape).reshape(2, -1)
        return Detections(to_xyxy(table[rows, :4]), table[rows, 4 + class_id], class_id)

    yolos.yolov8("m.onnx", classes=1)
    pictures(2)
    label_as_float(loadable := build(), FRAME)
    ours, own = (
        dla_toolkit.evaluate_loadable(
            loadable, "m.onnx", "images", "labels", decode=decode, confidence=0.03, iou=0.5, html="page.html"
        )
        for decode in (None, by_hand)
    )
    assert own == ours
    assert own.detections.found


def test_an_unknown_head_whose_rare_peaks_are_gone_is_not_called_good():
    def model(path, gain):
        net = Tiny()
        return net.save(path, models.named(net.Mul(net.Relu(net.Sub(net.input(1, 8, 9, 9), 2.5)), gain), "y"))

    data = np.random.default_rng(0).standard_normal((30, 8, 9, 9), np.float32)
    result = dla_toolkit.evaluate_loadable(build(model("half.onnx", 0.5), None), model("m.onnx", 1.0), data)
    assert (result.verdict, result.others[0].loadable) == ("unsure", pytest.approx(75, abs=1))
    assert result.difference > -1


def test_a_batched_classifier_by_class_folders():
    models.classifier("m.onnx", batch=2)
    paths, loadable = pictures(5), build(preprocess="imagenet")
    chosen = [each.class_id for each in float_results(loadable)]
    for number, (path, class_id) in enumerate(zip(paths, chosen, strict=False)):
        (folder := Path("images", str((class_id + (number == 4)) % 10))).mkdir(exist_ok=True)
        path.rename(folder / path.name)
    result = dla_toolkit.evaluate_loadable(loadable, "m.onnx", "images", "images", html="page.html")
    assert (result.task, result.metric, result.samples, result.float, result.loadable) == (
        "classify",
        "top-1",
        5,
        80,
        80,
    )
    assert dla_toolkit.evaluate_loadable(loadable, "m.onnx", "images", task="embed").loadable == pytest.approx(
        100, 1e-4
    )


def test_a_segmenter_by_masks_and_as_a_dense_map():
    net = Tiny()
    net.save("m.onnx", net.Softmax(net.conv(net.Sub(net.input(1, 3, 64, 96), 0.5), 3), axis=1))
    paths, loadable = pictures(2, yolos.SIZE), build()
    Path("masks").mkdir()
    for path, found in zip(paths, float_results(loadable), strict=True):
        Image.fromarray(np.uint8(found.class_id)).resize((192, 128), 0).save(f"masks/{path.name}")
        Image.open(path).resize((192, 128), 0).save(path)
    result = toolkit_json(*EVALUATE, "--labels", "masks", "--html", "page.html")
    assert (result["task"], result["metric"], result["float"]) == ("semantic", "mIoU", 100)
    assert toolkit_json(*EVALUATE, "--task", "dense", "--html", "page.html")["loadable"] > 99.9
    assert "Difference, times 10" in Path("page.html").read_text()
    assert "no labels can score" in refusal(*EVALUATE, "--task", "dense", "--labels", "masks")


def test_arrays_for_a_model_of_several_inputs_and_outputs():
    loadable = build(models.two_by_two("m.onnx"), preprocess=None)
    stream = (tiny.random_feeds(ir.load("m.onnx"), seed) for seed in range(3))
    result = dla_toolkit.evaluate_loadable(loadable, "m.onnx", stream, html="page.html")
    assert (result.task, result.samples, len(result.others)) == ("dense", 3, 1)
    assert -0.01 < result.difference < 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"confidence": 25}, "confidence"),
        ({"task": "boxes"}, "task"),
        ({"names": ["one"]}, "1 name"),
        ({"labels": "gone"}, "gone do not exist"),
        ({"labels": "images", "data": np.zeros((1, 3, 16, 16))}, "by file name"),
        ({"labels": "images"}, "in no subfolder"),
    ],
)
def test_bad_arguments(keywords, message):
    loadable = build(models.classifier("m.onnx"))
    pictures(1)
    with pytest.raises(InputError, match=message):
        dla_toolkit.evaluate_loadable(loadable, **{"model": "m.onnx", "data": "images"} | keywords)
