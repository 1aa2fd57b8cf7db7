"""NMS, masks and the way back to the frame, each against a plain reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage.transform import resize

from dla_toolkit.loadable.placement import Placement
from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.tasks.boxes import corners, gaussians, nms, probiou, to_xyxy
from dla_toolkit.tasks.drawing import colour_of, draw
from dla_toolkit.tasks.results import UNSEEN, Classification, Detections, MapView, Masks, Segmentation


def plain_iou(a, b):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


@settings(max_examples=40)
@given(
    st.integers(0, 400) | st.just(700),
    st.integers(1, 3),
    st.sampled_from([0.0, 0.3, 0.7, 1.0]),
    st.sampled_from([5, 150, 999]),
    st.sampled_from([3, 60, 400]),
)
def test_nms_is_greedy_within_each_class(count, classes, iou, limit, spread):
    random = np.random.default_rng(count)
    boxes = to_xyxy(random.uniform([-spread, 0, 20, 20], [0, spread, 40, 40], (count, 4)))
    class_id, expected, rows = random.integers(0, classes, count), [], boxes.tolist()
    for index, box in enumerate(rows):
        if all(class_id[better] != class_id[index] or plain_iou(rows[better], box) <= iou for better in expected):
            expected.append(index)
    assert nms(boxes, class_id, iou, limit).tolist() == expected[:limit]


def pairwise_probiou(boxes):
    return probiou(gaussians(boxes)[..., None], gaussians(boxes)[:, None])


@pytest.mark.parametrize("iou", [0.0, 0.05, 0.6, 0.85])
def test_an_oriented_box_yields_to_any_better_one_of_its_class(iou):
    random = np.random.default_rng(0)
    boxes, class_id = random.uniform([0, 0, 10, 10, 0], [90, 90, 30, 30, 3], (300, 5)), random.integers(0, 2, 300)
    over = (pairwise_probiou(boxes) >= iou) & (class_id[:, None] == class_id)
    expected = [index for index in range(300) if not over[:index, index].any()]
    assert nms(boxes, class_id, iou, 999).tolist() == expected != list(range(300))


def test_probiou_is_one_less_the_hellinger_distance():
    boxes = np.array([[0, 0, 12, 4, 0.3], [1, -1, 9, 5, 1.0]])
    points = np.stack(np.meshgrid(*[np.arange(-25, 25, 0.25)] * 2), axis=-1).reshape(-1, 2)

    def density(x, y, width, height, angle):
        turned = (points - (x, y)) @ np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        weights = np.exp(-6 * np.square(turned / (width, height)).sum(axis=1))
        return weights / weights.sum()

    expected = 1 - np.sqrt(1 - np.sqrt(density(*boxes[0]) * density(*boxes[1])).sum())
    np.testing.assert_allclose(pairwise_probiou(boxes), [[1, expected], [expected, 1]], atol=1e-4)


def test_a_mask_is_the_enlarged_mix_of_prototypes_within_its_box():
    random = np.random.default_rng(0)
    prototypes, mix = random.standard_normal((4, 8, 8), np.float32), random.standard_normal((2, 4), np.float32)
    boxes = np.float32([[2, 10, 20, 22], [5, 0, 9, 4]])  # The second lies in the padding.
    found = Detections(boxes, np.ones(2), np.zeros(2, int), masks=Masks(mix, prototypes, MapView((32, 32))))
    masks = found.in_frame(Placement.of(Preprocess(resize="letterbox"), (96, 48), (32, 32))).mask
    expected = np.zeros((2, 48, 96), bool)
    enlarged = resize(np.tensordot(mix[0], prototypes, 1), (96, 96), order=1, mode="edge")[24:72]
    expected[0, 6:42, 6:60] = enlarged[6:42, 6:60] > 0
    assert np.array_equal(masks, expected)


@pytest.mark.parametrize("resizing", ["letterbox", "crop"])
def test_an_oriented_box_keeps_its_corners(resizing):
    placement, xywhr = (
        Placement.of(Preprocess(resize=resizing), (300, 200), (60, 60)),
        np.float32([[30, 25, 20, 8, 0.5]]),
    )
    found = Detections(np.zeros((1, 4)), np.ones(1), np.zeros(1, int), xywhr=xywhr).in_frame(placement)
    np.testing.assert_allclose(corners(found.xywhr), placement.to_frame(corners(xywhr)), atol=1e-3)


def test_pixels_outside_the_region_have_no_class():
    scores = np.eye(3, dtype=np.float32)[[[0, 1], [2, 1]]].transpose(2, 0, 1)
    placement = Placement.of(Preprocess(), (5, 2), (8, 8), region=(1, 0, 5, 2))
    found = Segmentation(scores, MapView((8, 8))).in_frame(placement)
    assert found.class_id.tolist() == [[UNSEEN, 0, 0, 1, 1], [UNSEEN, 2, 2, 1, 1]]


def test_drawing_marks_the_result_and_leaves_the_picture_alone():
    picture = Image.new("RGB", (200, 100))
    found = Detections(np.float32([[20, 10, 150, 90]]), np.float32([0.9]), np.array([4]), {4: "a\nb"})
    drawn = draw(picture, found)
    assert (drawn.getpixel((150, 60)), drawn.getpixel((100, 60)), picture.getbbox()) == (colour_of(4), (0, 0, 0), None)
    assert draw(picture, found[:0]).getbbox() is None
    assert draw(picture, Classification(np.float32([0.2, 0.8]))).getpixel((0, 0)) == colour_of(1)
    tinted = draw(picture, Segmentation(np.array([[0, 1]]), MapView((200, 100))))
    assert tinted.getbbox() == (100, 0, 200, 100)
