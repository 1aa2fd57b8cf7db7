"""Predictor's results in FP16 on trained detectors, against pipelines that share no code with it.

DLA_TOOLKIT_TRAINED names a folder with yolov5n.onnx, yolov8s_fall.onnx, and COCO pictures in YOLO's layout under
coco/object_detection.
"""

import contextlib
import io
from importlib import import_module
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.places import SHARED_MODELS, borrow_zoo_packages, trained_folder
from benchmarks.timing import table
from dla_toolkit import Frame, Predictor, build_loadable
from dla_toolkit.onnx_session import open_session

borrow_zoo_packages()
cv2, torch, ops, ultralytics = map(import_module, ("cv2", "torch", "torchvision.ops", "ultralytics"))

LEAST_CONFIDENCE, IOU = 0.001, 0.7


def in_float(session, pixels: np.ndarray, is_yolox: bool) -> tuple[np.ndarray, ...]:
    """Boxes, confidences and classes, by OpenCV, ONNX Runtime and torchvision."""
    (image,), (height, width) = session.get_inputs(), pixels.shape[:2]
    side = image.shape[-1]
    size = [round(length * side / max(height, width)) for length in (width, height)]
    left, top = (0 if is_yolox else (side - length) // 2 for length in size)
    canvas = np.full((side, side, 3), 114, np.uint8)
    canvas[top : top + size[1], left : left + size[0]] = cv2.resize(pixels, size)
    blob = cv2.dnn.blobFromImage(canvas, 1 if is_yolox else 1 / 255, swapRB=not is_yolox)
    rows = torch.from_numpy(session.run(None, {image.name: blob})[0][0])
    if is_yolox:
        cells = torch.tensor([(x, y, s) for s in (8, 16, 32) for y in range(side // s) for x in range(side // s)])
        rows[:, :4] = torch.cat([rows[:, :2] + cells[:, :2], rows[:, 2:4].exp()], 1) * cells[:, 2:]
    confidence, class_id = (rows[:, 5:] * rows[:, 4:5]).max(1)
    rows, confidence, class_id = (each[confidence > LEAST_CONFIDENCE] for each in (rows, confidence, class_id))
    boxes = ops.box_convert(rows[:, :4], "cxcywh", "xyxy")
    kept = ops.batched_nms(boxes, confidence, class_id, IOU)[:300]
    boxes = (boxes[kept].numpy() - [left, top] * 2) * ([width / size[0], height / size[1]] * 2)
    return boxes.clip(0, [width, height] * 2), confidence[kept].numpy(), class_id[kept].numpy()


def coco_map(pictures: dict[Path, np.ndarray], results: list[tuple[np.ndarray, ...]]) -> float:
    objects, found = [], []
    for number, ((path, pixels), result) in enumerate(zip(pictures.items(), results, strict=True)):
        labels = Path(path.parents[2], "labels", path.parent.name, f"{path.stem}.txt")
        for line in labels.read_text().splitlines() if labels.exists() else ():
            class_id, *box = map(float, line.split())
            x, y, width, height = np.multiply(box, pixels.shape[1::-1] * 2)
            row = {"category_id": int(class_id), "bbox": [x - width / 2, y - height / 2, width, height]}
            objects.append(row | {"id": len(objects) + 1, "image_id": number, "area": width * height, "iscrowd": 0})
        for box, confidence, class_id in zip(*result, strict=True):
            found.append([number, *box[:2], *box[2:] - box[:2], confidence, class_id])
    with contextlib.redirect_stdout(io.StringIO()):
        truth, images, classes = COCO(), *([{"id": n} for n in range(count)] for count in (len(pictures), 80))
        truth.dataset = {"info": {}, "images": images, "categories": classes, "annotations": objects}
        truth.createIndex()
        scorer = COCOeval(truth, truth.loadRes(np.array(found)), "bbox")
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return 100 * scorer.stats[0]


def map_row(name: str, model: Path, preprocess: str, pictures: dict[Path, np.ndarray]) -> list[str]:
    session = open_session(str(model))
    theirs = coco_map(pictures, [in_float(session, pixels, preprocess == "yolox") for pixels in pictures.values()])
    loadable = build_loadable(model, allow_host=True, preprocess=preprocess)
    with Predictor(loadable, confidence=LEAST_CONFIDENCE, iou=IOU) as predict:
        results = predict.map(Frame(pixels, "bgr") for pixels in pictures.values())
        ours = coco_map(pictures, [(found.xyxy, found.confidence, found.class_id) for found in results])
    return [name, "mAP", f"{ours:.2f}, and {theirs:.2f} in float"]


def boxes_row(name: str, model: Path, pictures: dict[Path, np.ndarray]) -> list[str]:
    theirs, same, counts = ultralytics.YOLO(model, "detect"), 0, np.zeros(2, int)
    with Predictor(build_loadable(model, allow_host=True)) as predict:
        for pixels in pictures.values():
            found, expected = predict(Frame(pixels, "bgr")), theirs(pixels, verbose=False)[0].boxes
            close = ops.box_iou(expected.xyxy, torch.from_numpy(found.xyxy)).numpy() > 0.9
            same += (close & (expected.cls.numpy()[:, None] == found.class_id)).any(axis=1).sum()
            counts += len(expected), len(found)
    return [name, "Ultralytics' boxes with an IoU over 0.9", f"{same} of {counts[0]}; we give {counts[1]}"]


def report() -> str:
    folder = trained_folder()
    pictures = {path: cv2.imread(str(path)) for path in sorted(folder.glob("coco/object_detection/images/val*/*.jpg"))}
    rows = [
        map_row("YOLOv5n", folder / "yolov5n.onnx", "yolo", pictures),
        map_row("YOLOX-nano", SHARED_MODELS / "yolox_nano.onnx", "yolox", pictures),
        boxes_row("A YOLOv8s for people", folder / "yolov8s_fall.onnx", pictures),
    ]
    return f"""## Predictor's results

Trained detectors in FP16 on the virtual DLA, over {len(pictures)} of COCO's validation pictures. Float is OpenCV, ONNX
Runtime and torchvision's NMS. pycocotools scores both, by the COCO Consortium's labels.

{table(["Model", "Measure", "Result"], rows)}
"""
