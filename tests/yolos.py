"""Tiny detectors with the heads of the YOLO families. Each takes `images`, and gives `output` first."""

import math

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.query import dims
from tests.models import named
from tests.tiny import Tiny

STRIDES = (8, 16)
ANCHORS = (((10, 13), (16, 30)), ((30, 61), (62, 45)))
SIZE = (96, 64)
PROTOTYPES = 8


def _features(net, size, batch, split=False):
    x = net.input(batch, 3, size[1], size[0], name="images")
    fine = net.Relu(net.conv(net.Sub(net.Mul(x, 4.0), 2.0), 16, kernel=8, strides=[8, 8]))
    return fine, net.Relu(net.conv(net.Atan(fine) if split else fine, 16, kernel=2, strides=[2, 2]))


def _scores(net, x, count, bias=-3.0):
    return net.Conv(x, net.weights(count, 16, 1, 1) * 2, np.full(count, bias, np.float32))


def _joined(net, maps):
    return net.Concat(*(net.Reshape(each, [*dims(each)[:2], -1]) for each in maps), axis=2)


def _cells(maps):
    """Each cell's column and row as (2, cells), and its stride."""
    grids = [np.indices(dims(each)[2:])[::-1].reshape(2, -1) for each in maps]
    strides = np.concatenate([np.full(grid.shape[1], stride) for grid, stride in zip(grids, STRIDES, strict=True)])
    return np.concatenate(grids, axis=1).astype(np.float32), strides.astype(np.float32)


def _saved(net, path, outputs, metadata):
    model = net.model(*(named(value, name) for value, name in zip(outputs, ("output", "prototypes"), strict=False)))
    model.metadata_props.update(metadata or {})
    ir.save(model, path)
    return path


def yolov8(
    path, kind="detect", *, classes=3, bins=4, top=None, size=SIZE, batch=1, metadata=None, spoil=None, split=False
):
    """With `bins=1` and `top`, it is YOLO26's end-to-end head. `spoil` changes the boxes. `split` cuts the body.

    With a form of boxes as `top`, it gives every cell's best class, as an export for DeepStream does.
    """
    net = Tiny()
    maps = _features(net, size, batch, split)
    cells, strides = _cells(maps)
    sides = _joined(net, [_scores(net, each, 4 * bins, 3.0) for each in maps])
    if bins > 1:
        shares = net.Softmax(net.Transpose(net.Reshape(sides, [batch, 4, bins, -1]), perm=[0, 2, 1, 3]), axis=1)
        sides = net.Reshape(net.Conv(shares, np.arange(bins, dtype=np.float32).reshape(1, bins, 1, 1)), [batch, 4, -1])
    before, after = net.split(sides, [2, 2])
    count = {"detect": 0, "segment": PROTOTYPES, "pose": 6, "bare pose": 6, "obb": 1}[kind]
    extras = [_joined(net, [net.conv(each, count) for each in maps])] if count else []
    centres = net.Mul(net.Sub(after, before), 0.5)
    if kind == "obb":
        extras = [net.Mul(net.Sub(net.Sigmoid(extras[0]), 0.25), math.pi)]
        (x, y), cos, sin = net.split(centres, [1, 1]), net.Cos(extras[0]), net.Sin(extras[0])
        turned = net.Sub(net.Mul(x, cos), net.Mul(y, sin)), net.Add(net.Mul(x, sin), net.Mul(y, cos))
        centres = net.Concat(*turned, axis=1)
    if kind == "pose":
        points, seen = net.split(net.Reshape(extras[0], [batch, 2, 3, -1]), [2, 1], axis=2)
        points = net.Mul(net.Add(net.Mul(points, 2.0), cells), strides)
        extras = [net.Reshape(net.Concat(points, net.Sigmoid(seen), axis=2), [batch, 6, -1])]
    if kind == "bare pose":
        points = net.Add(net.Mul(net.Reshape(extras[0], [batch, 3, 2, -1]), 2.0), cells)
        extras = [net.Reshape(net.Mul(points, strides), [batch, 6, -1])]
    halves = net.Add(centres, cells + 0.5), net.Add(before, after)
    if top and top != "xywh":
        halves = net.Sub(cells + 0.5, before), net.Add(after, cells + 0.5)
    boxes = net.Mul(net.Concat(*halves, axis=1), strides)
    scores = net.Sigmoid(_joined(net, [_scores(net, each, classes) for each in maps]))
    output = net.Concat(spoil(net, boxes) if spoil else boxes, scores, *extras, axis=1)
    outputs = [_best(net, output, classes, top) if top else output]
    if kind == "segment":
        outputs.append(net.conv(maps[0], PROTOTYPES))
    return _saved(net, path, outputs, metadata)


def _best(net, table, classes, top):
    boxes, scores = net.split(net.Transpose(table, perm=[0, 2, 1]), [4, classes], axis=2)
    if top in ("xyxy", "xywh"):
        class_id = net.Cast(net.ArgMax(scores, axis=2), to=ir.DataType.FLOAT)
        return net.Concat(boxes, net.ReduceMax(scores, axes=[2]), class_id, axis=2)
    confidence, index = net.editor.add_node("TopK", [net.Reshape(scores, [1, -1]), [top]], {}, outputs=2).outputs
    count = np.array([classes], np.int64)
    boxes = net.Gather(boxes, net.Reshape(net.Div(index, count), [-1]), axis=1)
    class_id = net.Cast(net.Mod(index, count), to=ir.DataType.FLOAT)
    return net.Concat(boxes, *(net.Reshape(each, [1, top, 1]) for each in (confidence, class_id)), axis=2)


def yolov5(path, *, classes=3, size=SIZE, metadata=None, nms=False):
    """With `nms`, it ends as YOLOv7's end-to-end export does."""
    net, rows = Tiny(), []
    for x, stride, anchors in zip(_features(net, size, 1), STRIDES, ANCHORS, strict=True):
        grid = dims(x)[2:]
        raw = net.Reshape(_scores(net, x, 2 * (5 + classes), -0.7), [1, 2, 5 + classes, *grid])
        xy, wh, scores = net.split(net.Sigmoid(net.Transpose(raw, perm=[0, 1, 3, 4, 2])), [2, 2, 1 + classes], axis=4)
        cells = np.indices(grid)[::-1].transpose(1, 2, 0).astype(np.float32)
        xy = net.Mul(net.Add(net.Mul(xy, 2.0), cells - 0.5), float(stride))
        wh = net.Mul(net.Pow(net.Mul(wh, 2.0), 2.0), np.float32(anchors).reshape(1, 2, 1, 1, 2))
        rows.append(net.Reshape(net.Concat(xy, wh, scores, axis=4), [1, -1, 5 + classes]))
    table = net.Concat(*rows, axis=1)
    return _saved(net, path, [_suppressed(net, table, classes) if nms else table], metadata)


def _suppressed(net, table, classes):
    xywh, objectness, scores = net.split(table, [4, 1, classes], axis=2)
    boxes = net.MatMul(xywh, np.float32([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]]))
    scores = net.Mul(scores, objectness)
    best, class_id = net.ReduceMax(scores, axes=[2]), net.Cast(net.ArgMax(scores, axis=2), to=ir.DataType.FLOAT)
    apart, limits = net.Add(boxes, net.Mul(class_id, 4096.0)), ([100], np.float32([0.45]), np.float32([0.3]))
    kept = net.NonMaxSuppression(apart, net.Transpose(best, perm=[0, 2, 1]), *limits)
    rows = net.GatherND(net.Concat(boxes, class_id, best, axis=2), net.Gather(kept, [0, 2], axis=1))
    return net.Concat(net.Cast(net.Gather(kept, [0], axis=1), to=ir.DataType.FLOAT), rows, axis=1)


def yolox(path, *, decoded, classes=3, size=SIZE):
    net = Tiny()
    maps = _features(net, size, 1)
    parts = [(net.conv(x, 4), *(net.Sigmoid(_scores(net, x, n, -0.5)) for n in (1, classes))) for x in maps]
    table = net.Transpose(_joined(net, [net.Concat(*each, axis=1) for each in parts]), perm=[0, 2, 1])
    if decoded:
        (cells, strides), (xy, wh, scores) = _cells(maps), net.split(table, [2, 2, 1 + classes], axis=2)
        xy, wh = net.Mul(net.Add(xy, cells.T), strides[:, None]), net.Mul(net.Exp(wh), strides[:, None])
        table = net.Concat(xy, wh, scores, axis=2)
    return _saved(net, path, [table], None)


def picture(width, height, seed=0):
    """Coloured blocks, which survive resizing."""
    blocks = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return np.ascontiguousarray(blocks[np.arange(height) * 9 // height][:, np.arange(width) * 12 // width])


HEADS = {
    "v8": yolov8,
    "v8-segment": lambda path: yolov8(path, "segment"),
    "v8-pose": lambda path: yolov8(path, "pose", classes=1),
    "v8-obb": lambda path: yolov8(path, "obb"),
    "v8-split": lambda path: yolov8(path, "segment", split=True),
    "26-end-to-end": lambda path: yolov8(path, bins=1, top=40),
    "v5": yolov5,
    "v7-nms": lambda path: yolov5(path, nms=True),
    "x": lambda path: yolox(path, decoded=True),
    "x-undecoded": lambda path: yolox(path, decoded=False),
}
