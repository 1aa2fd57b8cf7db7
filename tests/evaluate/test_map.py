"""mAP against pycocotools, and overlaps against their definitions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from dla_toolkit.tasks.boxes import corners
from dla_toolkit.tasks.labels.masks import polygon_mask, run_length_mask
from dla_toolkit.tasks.metrics import tally_for
from dla_toolkit.tasks.metrics.overlap import Objects, overlaps
from tests.evaluate import scenes

seeds = st.integers(0, 2**32)


def tallied(kind, labels, first, second, pictures):
    tally = tally_for(scenes.task(kind))
    truth = [scenes.objects(labels, picture) for picture in pictures]
    tally.add(*([scenes.sighting(rows, picture) for picture in pictures] for rows in (first, second)), truth)
    return tally


@pytest.mark.parametrize(("kind", "coco_kind"), [("detect", "bbox"), ("segment", "segm"), ("pose", "keypoints")])
@settings(max_examples=12, deadline=None, derandomize=True)
@given(seeds)
def test_map_equals_pycocotools(kind, coco_kind, seed):
    labels, first, second = scenes.scenes(seed)
    whole, at_half, *_ = tallied(kind, labels, first, second, range(4)).scores(resamples=0)
    for detections, ours in ((first, [whole.float, at_half.float]), (second, [whole.other, at_half.other])):
        assert ours == pytest.approx(scenes.by_pycocotools(scenes.document(labels, 4), detections, coco_kind), abs=1e-9)


@pytest.mark.parametrize(("kind", "coco_kind", "most"), [("detect", "bbox", 100), ("pose", "keypoints", 20)])
def test_only_so_many_detections_of_a_class_count(kind, coco_kind, most):
    label = scenes.scenes(0, pictures=1)[0][-1]
    stray = label | {"bbox": [50, 40, 2, 2], "keypoints": [55, 40, 1] * 17, "score": 0.9}
    first, second = ([stray] * strays + [label | {"score": 0.5}] for strays in (most - 1, most))
    score = tallied(kind, [label], first, second, [0]).score(resamples=0)
    theirs = [scenes.by_pycocotools(scenes.document([label], 1), each, coco_kind)[0] for each in (first, second)]
    assert [score.float, score.other] == pytest.approx(theirs)
    assert theirs == pytest.approx([100 / most, 0])


@settings(max_examples=10, deadline=None, derandomize=True)
@given(seeds)
def test_a_resample_scores_as_the_pictures_drawn_would(seed):
    random = np.random.default_rng(seed)
    labels, *pair = scenes.scenes(seed)
    first, second = ([row | {"score": random.random()} for row in rows] for rows in pair)
    drawn = random.integers(0, 4, 4)
    weights = np.bincount(drawn, minlength=4)[None].astype(float)
    metric = tallied("detect", labels, first, second, range(4))._metrics()[0]
    again = tallied("detect", labels, first, second, drawn).score(resamples=0)
    assert [metric.of_float(weights)[0], metric.of_other(weights)[0]] == pytest.approx([again.float, again.other])


def painted(patch):
    whole = np.zeros((scenes.HEIGHT, scenes.WIDTH), bool)
    whole[patch.top :, patch.left :][: patch.pixels.shape[0], : patch.pixels.shape[1]] = patch.pixels
    return whole


@pytest.mark.filterwarnings("ignore:__array__")
@settings(max_examples=150, deadline=None, derandomize=True)
@given(seeds)
def test_polygons_and_run_lengths_give_the_pixels_of_pycocotools(seed):
    random = np.random.default_rng(seed)
    polygons = [random.uniform(-15, 75, (random.integers(3, 9), 2)).round(seed % 3) for _ in range(seed % 2 + 1)]
    encoded = scenes.run_lengths([each.ravel().tolist() for each in polygons])
    expected = coco_mask.decode(encoded).astype(bool)
    np.testing.assert_array_equal(painted(polygon_mask(polygons, scenes.SIZE)), expected)
    np.testing.assert_array_equal(painted(run_length_mask(encoded["counts"], scenes.SIZE)), expected)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(seeds)
def test_oriented_boxes_overlap_as_their_points_do(seed):
    xywhr = np.random.default_rng(seed).uniform([-2, -2, 3, 3, -4], [2, 2, 8, 8, 4], (4, 5))
    x, y = np.mgrid[-8:8:0.05, -8:8:0.05].reshape(2, 1, -1) - xywhr.T[:2, :, None]
    width, height, cos, sin = xywhr[:, 2:3], xywhr[:, 3:4], np.cos(xywhr[:, 4:]), np.sin(xywhr[:, 4:])
    inside = (abs(x * cos + y * sin) < width / 2) & (abs(y * cos - x * sin) < height / 2)
    expected = (inside[:, None] & inside).sum(axis=2) / (inside[:, None] | inside).sum(axis=2)
    found, wanted = (Objects(xywhr[:, :4], np.zeros(4), np.ones(4), corners=corners(xywhr)[:, ::s]) for s in (1, -1))
    np.testing.assert_allclose(overlaps(found, wanted, "corners"), expected, atol=0.01)
