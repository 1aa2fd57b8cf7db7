"""The example's detector, which finds road signs by their colour, and drawn streets for it.

It has the head and the metadata of an Ultralytics export, so every command treats it as a YOLO. Its weights are set by
formula, not trained: it marks the pixels of each sign's colour, and each cell adds them up in four directions.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image, ImageDraw, ImageFont

from dla_toolkit.types import Array


class _Sign(NamedTuple):
    """How a class is drawn, and the mix of red, green and blue that only its paint and its lettering score on."""

    sides: int
    rotation: float
    paint: str
    lettering: str
    text: str
    mix: tuple[float, float, float]


_SIGNS = {
    "stop sign": _Sign(8, 0, "#c81e28", "#ffaaaa", "STOP", (1, -1.5, 0.5)),
    "warning sign": _Sign(4, 45, "#facd1e", "#785a00", "!", (0.2, 0.8, -1)),
    "parking sign": _Sign(4, 0, "#1e50c8", "#96afff", "P", (0, -1, 1)),
}
_WIDTH, _HEIGHT = 640, 384
_INPUT = (1, 3, _HEIGHT // 2, _WIDTH // 2)
_STRIDE = 8
_REACH = 4  # Cells. It is more than half a sign, and less than the way to the next.
_PHOTOS, _LABELLED = 16, 32


def street(random: np.random.Generator) -> tuple[Image.Image, str]:
    """A picture with three signs, and its labels in YOLO's format."""
    picture, labels = Image.new("RGB", (_WIDTH, _HEIGHT), "#dbe4ec"), ""
    pen = ImageDraw.Draw(picture)
    for left in range(0, _WIDTH, 80):
        roof, grey = int(random.integers(40, 220)), int(random.integers(150, 200))
        pen.rectangle((left, roof, left + 76, _HEIGHT), (grey, grey, grey + 8))
    pen.rectangle((0, 320, _WIDTH, _HEIGHT), "#55585c")
    for place, class_id in enumerate(random.permutation(len(_SIGNS))):
        sign = list(_SIGNS.values())[class_id]
        x, y, radius = random.uniform((90 + 210 * place, 90, 40), (130 + 210 * place, 220, 56)).tolist()
        pen.rectangle((x - 3, y, x + 3, 330), "#3c3c3c")
        shape = Image.new("1", picture.size)
        ImageDraw.Draw(shape).regular_polygon((x, y, radius), sign.sides, sign.rotation, 1)
        picture.paste(sign.paint, mask=shape)
        pen.text((x, y), sign.text, sign.lettering, ImageFont.load_default(radius / len(sign.text) ** 0.4), "mm")
        low, high = np.reshape(np.array(shape.getbbox()), (2, 2)) / picture.size
        labels += " ".join([str(class_id), *(f"{each:.4f}" for each in (*(low + high) / 2, *(high - low)))]) + "\n"
    return picture, labels


def detector() -> onnx.ModelProto:
    nodes, constants = [], []

    def add(name: str, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else f"{name}.{n}" for n, each in enumerate(inputs)]
        for each, each_name in zip(inputs, names, strict=True):
            if not isinstance(each, str):
                constants.append(numpy_helper.from_array(each.astype("f" if each.dtype == float else "q"), each_name))
        nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def conv(name: str, x: str, weights: Array, bias: float = 0) -> str:
        weights = weights[..., None, None] if weights.ndim == 2 else weights
        return add(name, "Conv", x, weights, np.full(len(weights), float(bias)), pads=[weights.shape[-1] // 2] * 4)

    classes, window = len(_SIGNS), [_STRIDE] * 2
    colours = conv("colours", "images", 12 * np.array([sign.mix for sign in _SIGNS.values()]), -1.8)
    painted = add("painted", "Clip", colours, np.array(0.0), np.array(1.0))
    cover = add("cover", "AveragePool", painted, kernel_shape=window, strides=window)

    # From a cell's middle to the sign's left, top, right and bottom edges, in cells.
    leftwards = np.zeros((2 * _REACH + 1,) * 2)
    leftwards[_REACH, : _REACH + 1] = [1] * _REACH + [0.5]
    rays = np.stack([np.rot90(leftwards, -turns) for turns in range(4)])[:, None].repeat(classes, axis=1)
    sides = conv("sides", cover, rays)

    # A cell scores by its own colour, less its distance from the sign's centre.
    offsets = add("offsets", "Relu", conv("differences", cover, rays - np.roll(rays, 2, axis=0)))
    scoring = np.hstack([12 * np.eye(classes), np.full((classes, 4), -2.3)])
    logits = conv("logits", add("features", "Concat", cover, offsets, axis=1), scoring, -7)

    rows, columns = (size // _STRIDE for size in _INPUT[2:])
    centres = np.indices((rows, columns))[::-1].reshape(2, -1) + 0.5
    sides = add("flat_sides", "Reshape", sides, np.array([1, 4, -1]))
    before = add("before", "Slice", sides, np.array([0]), np.array([2]), np.array([1]))
    after = add("after", "Slice", sides, np.array([2]), np.array([4]), np.array([1]))
    xy = add("xy", "Add", add("half", "Mul", add("lean", "Sub", after, before), np.array(0.5)), centres)
    xywh = add("xywh", "Concat", xy, add("wh", "Add", before, after), axis=1)
    scores = add("scores", "Sigmoid", add("flat_logits", "Reshape", logits, np.array([1, classes, -1])))
    add("output0", "Concat", add("boxes", "Mul", xywh, np.array(float(_STRIDE))), scores, axis=1)

    images = helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, _INPUT)
    output = helper.make_tensor_value_info("output0", onnx.TensorProto.FLOAT, (1, 4 + classes, rows * columns))
    graph = helper.make_graph(nodes, "road signs", [images], [output], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    metadata = {"task": "detect", "stride": 32, "batch": 1, "imgsz": list(_INPUT[2:]), "names": dict(enumerate(_SIGNS))}
    helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    return model


def detector_files() -> dict[str, onnx.ModelProto | Image.Image | str]:
    random = np.random.default_rng(0)
    files: dict[str, onnx.ModelProto | Image.Image | str] = {
        "best.onnx": detector(),
        "street.png": street(random)[0],
        "data.yaml": f"train: photos\nval: images\nnames: [{', '.join(_SIGNS)}]\n",
        **{f"photos/{n:02}.png": street(random)[0] for n in range(_PHOTOS)},
    }
    for n in range(_LABELLED):
        files[f"images/{n:02}.png"], files[f"labels/{n:02}.txt"] = street(random)
    return files
