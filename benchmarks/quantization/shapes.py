"""Pictures of discs, squares and triangles on noisy backgrounds, with their boxes and masks."""

from typing import NamedTuple

import numpy as np

from dla_toolkit.loadable.placement import Placement
from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.loadable.task import SelectionRule, TaskSpec
from dla_toolkit.tasks.metrics import DetectionTally, tally_for
from dla_toolkit.tasks.metrics.overlap import Objects
from dla_toolkit.tasks.results import Detections

SIZE = 64
CLASSES = 3
STRIDE = 8


class Scene(NamedTuple):
    """`image` is 1x3x64x64, `boxes` has rows of (class, left, top, right, bottom), and 0 in `mask` is background."""

    image: np.ndarray
    boxes: np.ndarray
    mask: np.ndarray


def scenes(count, seed):
    random = np.random.default_rng(seed)
    return [_scene(random) for _ in range(count)]


def _scene(random):
    y, x = np.indices((SIZE, SIZE)) + 0.5
    base, across, down = random.uniform(-0.4, 0.4, (3, 3, 1, 1))
    image = base + across * (x / SIZE - 0.5) + down * (y / SIZE - 0.5)
    mask, boxes = np.zeros((SIZE, SIZE), np.int64), []
    for _ in range(random.integers(1, 5)):
        kind, radius = random.integers(CLASSES), random.uniform(5, 13)
        centre = random.uniform(radius, SIZE - radius, 2)
        u, v = (x - centre[0]) / radius, (y - centre[1]) / radius
        square = np.maximum(abs(u), abs(v)) < 1
        if not mask[square].any():
            inside = (u * u + v * v < 1, square, square & (2 * abs(u) < v + 1))[kind]
            image[:, inside] += random.choice([-1, 1], (3, 1)) * random.uniform(0.2, 1, (3, 1))
            mask[inside] = kind + 1
            boxes.append([kind, *(centre - radius), *(centre + radius)])
    image += random.normal(0, random.uniform(0.03, 0.2), image.shape)
    return Scene(image[None].astype(np.float32), np.array(boxes), mask)


def mean_iou(predict, scored):
    """In points of 100. `predict` gives a picture's class scores, 1x4x64x64."""
    task = TaskSpec(kind="semantic", outputs=("y",), input_size=(SIZE, SIZE), classes=CLASSES + 1, scores="logits")
    return _score(tally_for(task), (({"y": predict(scene.image)}, scene.mask) for scene in scored))


def mean_average_precision(predict, scored):
    """COCO's, in points of 100. `predict` gives the detector's two outputs."""
    task = TaskSpec(kind="detect", outputs=("logits", "distances"), input_size=(SIZE, SIZE), classes=CLASSES)
    outputs = (dict(zip(task.outputs, predict(scene.image), strict=True)) for scene in scored)
    labels = (Objects(each.boxes[:, 1:], each.boxes[:, 0].astype(int), np.ones(len(each.boxes))) for each in scored)
    tally = DetectionTally(task, SelectionRule(confidence=0.25, iou=0.5), _candidates)
    return _score(tally, zip(outputs, labels, strict=True))


def _score(tally, outputs_and_labels):
    whole = Placement.of(Preprocess(), (SIZE, SIZE), (SIZE, SIZE))
    for outputs, label in outputs_and_labels:
        results = tally.read(outputs, [whole])
        tally.add(results, results, [label])
    return tally.score(resamples=0).float


def _candidates(outputs):
    (logits,), (distances,) = outputs
    kind, row, column = np.nonzero(logits > -3)
    xyxy = (np.column_stack([column, row] * 2) + 0.5 + distances[:, row, column].T * [-1, -1, 1, 1]) * STRIDE
    return Detections(xyxy, 1 / (1 + np.exp(-logits[kind, row, column])), kind)
