"""How well a model finds the shapes of `shapes`, by the package's own metrics."""

import numpy as np

from benchmarks.quantization.shapes import CLASSES, SIZE, STRIDE
from dla_toolkit.loadable.placement import Placement
from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.loadable.task import SelectionRule, TaskSpec
from dla_toolkit.tasks.cells import sigmoid
from dla_toolkit.tasks.metrics import DetectionTally, tally_for
from dla_toolkit.tasks.metrics.overlap import Objects
from dla_toolkit.tasks.results import Detections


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
    return Detections(xyxy, sigmoid(logits[kind, row, column]), kind)
