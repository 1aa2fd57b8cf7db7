"""Predictor on Ultralytics' own exports, with no options, against Ultralytics on the ONNX file."""

import numpy as np
import pytest

from dla_toolkit import Frame, Predictor
from dla_toolkit.tasks.metrics import overlap
from tests.integrations.test_ultralytics import PICTURES, QUIET, build, export, ultralytics  # noqa: F401

pytestmark = pytest.mark.slow

# These untrained networks magnify a level's difference in resizing, so each pixel of their input is a block of 3x3.
BLOCKY = [
    each[: 3 * rows : 3, :288:3].repeat(3, 0).repeat(3, 1) for each, rows in zip(PICTURES, (96, 64, 72), strict=True)
]


@pytest.mark.parametrize(
    ("task", "nms"), [("detect", False), ("detect", True), ("segment", False), ("pose", False), ("obb", False)]
)
def test_detections_are_ultralytics(task, nms, export):  # noqa: F811
    path = export(task, "-nms", nms=True) if nms else export(task)
    model, matches = ultralytics.YOLO(path, task=task), []
    with Predictor(build(path)) as predict:
        assert predict.task.dla_head
        for picture in BLOCKY:
            found, (theirs,) = predict(Frame(picture, "bgr")), model(picture, imgsz=96, retina_masks=True, **QUIET)
            boxes = (theirs.boxes if theirs.obb is None else theirs.obb).numpy()
            assert found.names == theirs.names
            overlaps = overlap.overlaps(
                *(
                    overlap.Objects(*each)
                    for each in ((boxes.xyxy, boxes.cls, boxes.conf), (found.xyxy, found.class_id, found.confidence))
                ),
                "box",
            )
            seen = np.flatnonzero((boxes.xyxy[:, 2:] - boxes.xyxy[:, :2]).min(axis=1) > 8)
            matches += (overlaps[seen].max(axis=1) > 0.9).tolist()
            best = seen[:5]
            ours = found[overlaps[best].argmax(axis=1)]
            np.testing.assert_allclose(ours.confidence, boxes.conf[best], atol=0.02)
            if task == "pose":
                points = ours.keypoints[..., :2].clip(0, picture.shape[1::-1])
                np.testing.assert_allclose(points, theirs.keypoints.numpy().xy[best], atol=1.5)
            if task == "segment":
                masks = theirs.masks.numpy().data[best] > 0
                assert (ours.mask & masks).sum() > 0.9 * (ours.mask | masks).sum() > 0
    assert np.mean(matches) >= 0.98
    assert len(matches) > 30


def test_a_classifier_crops_as_ultralytics_does(export):  # noqa: F811
    model = ultralytics.YOLO(export("classify"), task="classify")
    with Predictor(build(export("classify"))) as predict:
        for picture in PICTURES:
            expected = model(picture, imgsz=96, **QUIET)[0].probs.data
            np.testing.assert_allclose(predict(Frame(picture, "bgr")).probabilities, expected, atol=0.02)
