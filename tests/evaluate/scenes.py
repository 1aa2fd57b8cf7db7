"""Random labelled pictures in COCO's form, and two detectors' results on them."""

import contextlib
import copy
import io

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dla_toolkit.loadable.task import TaskSpec
from dla_toolkit.tasks.labels.masks import polygon_mask, run_length_mask
from dla_toolkit.tasks.metrics.detection import DetectorResult
from dla_toolkit.tasks.metrics.overlap import Objects

SIZE = WIDTH, HEIGHT = 60, 44
CLASSES = 3


def task(kind="detect", **fields):
    return TaskSpec(**{"kind": kind, "outputs": ("y",), "input_size": SIZE, "classes": CLASSES} | fields)


def run_lengths(polygons):
    encoded = coco_mask.merge(coco_mask.frPyObjects(polygons, HEIGHT, WIDTH))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


def label(random, picture):
    """On a coarse grid, so that overlaps tie and land on thresholds."""
    corner, sides = random.integers(0, 4, 2) * 6.0, random.integers(2, 6, 2) * 4.0
    outline = corner + sides * np.array([[0, 0], [1, 0], [1, 1], [0.5, 0.8], [0, 1]]) + random.normal(0, 1, (5, 2))
    is_crowd, polygons = random.random() < 0.15, [outline.ravel().tolist()]
    seen = random.integers(0, 3, (17, 1)) * (random.random() < 0.8)
    return {
        "image_id": picture,
        "category_id": int(random.integers(CLASSES)),
        "bbox": [*corner, *sides],
        "area": float(sides.prod() * 0.6),
        "iscrowd": int(is_crowd),
        "segmentation": run_lengths(polygons) if is_crowd else polygons,
        "outline": outline.tolist(),
        "keypoints": np.hstack([corner + sides * random.random((17, 2)), seen]).ravel().tolist(),
        "num_keypoints": int(np.count_nonzero(seen)),
    }


def detection(random, near):
    noise = random.choice([0, 0.5, 2])
    points = (
        np.reshape(near["keypoints"], (17, 3)) * [1, 1, 0] + random.normal(0, noise, (17, 3)) * [1, 1, 0] + [0, 0, 1]
    )
    return {
        "image_id": near["image_id"],
        "category_id": near["category_id"],
        "score": int(random.integers(1, 12)) / 12,
        "bbox": (near["bbox"] + random.integers(-1, 2, 4) * noise).tolist(),
        "segmentation": run_lengths([(near["outline"] + random.normal(0, noise, (5, 2))).ravel().tolist()]),
        "keypoints": points.ravel().tolist(),
    }


def scenes(seed, pictures=4, most=14):
    """The labels, and two lists of detections."""
    random = np.random.default_rng(seed)
    labels = [label(random, picture) for picture in range(pictures) for _ in range(random.integers(0, 6))]
    labels.append(label(random, 0) | {"iscrowd": 0, "keypoints": [9, 9, 2] * 17, "num_keypoints": 17})

    def detections():
        strays = [label(random, picture) for picture in range(pictures)]
        return [detection(random, near) for near in random.choice(labels + strays, random.integers(1, most * pictures))]

    return [each | {"id": number + 1} for number, each in enumerate(labels)], detections(), detections()


def objects(rows, picture):
    rows = sorted((row for row in rows if row["image_id"] == picture), key=lambda row: -row.get("score", 1))
    xywh, shapes = np.reshape([row["bbox"] for row in rows], (-1, 4)), [row["segmentation"] for row in rows]
    return Objects(
        np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]),
        np.array([row["category_id"] for row in rows], int),
        np.array([row.get("score", 1) for row in rows], float),
        masks=[
            run_length_mask(s["counts"], SIZE) if "counts" in s else polygon_mask([np.reshape(s[0], (-1, 2))], SIZE)
            for s in shapes
        ],
        keypoints=np.reshape([row["keypoints"] for row in rows], (-1, 17, 3)),
        crowd=np.array([row.get("iscrowd", 0) for row in rows], bool),
        area=np.array([row.get("area", 0) for row in rows]),
    )


def sighting(rows, picture):
    return DetectorResult(*[objects(rows, picture)] * 3)


def document(labels, pictures):
    return {
        "info": {},
        "images": [{"id": n, "file_name": f"{n}.png", "width": WIDTH, "height": HEIGHT} for n in range(pictures)],
        "categories": [{"id": number, "name": "abc"[number]} for number in range(CLASSES)],
        "annotations": labels,
    }


def by_pycocotools(dataset, detections, kind):
    """mAP and mAP50."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = copy.deepcopy(dataset)
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(copy.deepcopy(detections)), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[:2]
