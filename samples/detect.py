"""Draws the boxes that a stock YOLO export finds in a picture.

python samples/detect.py yolov8n.onnx street.jpg -o boxes.jpg

The convolutions run on the DLA, and the export's own decoding on the host.
"""

import argparse
import ast
import colorsys
import io
import math
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageDraw

import dla_toolkit
from dla_toolkit._util import files
from dla_toolkit._util.text import printable, shape_text
from dla_toolkit.data.images import ImageShape, load_image, open_picture
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.placement import Placement

STRIDES = ((8, 16, 32), (16, 32), (4, 8, 16, 32), (8, 16, 32, 64))
ANCHORS_PER_CELL = 3
MOST_DETECTIONS = 300
SOFTWARE = "dla_toolkit detect"


class Detections(NamedTuple):
    corners: np.ndarray
    """Left, top, right, bottom."""
    scores: np.ndarray
    classes: np.ndarray

    def take(self, kept) -> "Detections":
        return Detections(*(column[kept] for column in self))


def read_head(head: np.ndarray, shape: ImageShape, class_count: int | None) -> Detections:
    """The number of candidates tells the kinds of head apart. Masks or keypoints may follow the classes."""
    cells = [sum(math.ceil(shape.height / step) * math.ceil(shape.width / step) for step in steps) for steps in STRIDES]
    rows, columns = head.shape[1:] if head.ndim == 3 and len(head) == 1 else (0, 0)
    head = head.astype(np.float32)
    if columns in cells and rows > 4:  # YOLOv8 and later: a column is a box and each class's score.
        boxes, scores = head[0, :4].T, head[0, 4:].T
    elif rows / ANCHORS_PER_CELL in cells and columns > 5:  # YOLOv5: a row is a box, its objectness and the classes.
        boxes, scores = head[0, :, :4], head[0, :, 4:5] * head[0, :, 5:]
    elif columns == 6:  # YOLOv10 and exports with NMS inside: a row is corners, a score and a class.
        return Detections(head[0, :, :4], head[0, :, 4], head[0, :, 5].astype(int))
    else:
        raise InputError(
            f"The model's first output is {shape_text(head.shape)}, which is not a YOLO head for one picture."
        )
    centres, halves, scores = boxes[:, :2], boxes[:, 2:] / 2, scores[:, :class_count]
    return Detections(np.hstack([centres - halves, centres + halves]), scores.max(axis=1), scores.argmax(axis=1))


def suppress(found: Detections, most_overlap: float) -> Detections:
    """Best first, without the boxes that overlap a better one of their class."""
    areas = np.prod(found.corners[:, 2:] - found.corners[:, :2], axis=1)
    waiting, kept = np.argsort(-found.scores, kind="stable"), []
    while len(waiting) and len(kept) < MOST_DETECTIONS:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        near = np.maximum(found.corners[best, :2], found.corners[waiting, :2])
        far = np.minimum(found.corners[best, 2:], found.corners[waiting, 2:])
        shared = np.prod(np.maximum(far - near, 0), axis=1)
        overlaps = shared > most_overlap * (areas[best] + areas[waiting] - shared)
        waiting = waiting[~overlaps | (found.classes[waiting] != found.classes[best])]
    return found.take(np.array(kept, int))


def in_picture(found: Detections, at: Placement, size: tuple[int, int]) -> Detections:
    corners = (found.corners - [at.offset_x, at.offset_y] * 2) / ([at.scale_x, at.scale_y] * 2)
    corners = np.clip(corners, 0, size * 2)
    return found._replace(corners=corners).take(np.all(corners[:, 2:] > corners[:, :2], axis=1))


def class_names(metadata: dict[str, str]) -> dict[int, str]:
    """Ultralytics stores them as the text of a dict."""
    try:
        return {int(number): printable(str(name)) for number, name in ast.literal_eval(metadata["names"]).items()}
    except (KeyError, ValueError, SyntaxError, AttributeError, TypeError):
        return {}


def draw(picture: Image.Image, found: Detections, captions: list[str]) -> None:
    pen, width = ImageDraw.Draw(picture), max(2, min(picture.size) // 300)
    for corners, number, caption in zip(found.corners.tolist(), found.classes, captions, strict=True):
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.8, 1))
        pen.rectangle(corners, outline=colour, width=width)
        corner = corners[0] + width, corners[1] + width
        pen.rectangle(pen.textbbox(corner, caption, font_size=6 * width), fill=colour)
        pen.text(corner, caption, fill="black", font_size=6 * width)


def is_a_drawing(path: Path) -> bool:
    with Image.open(path) as picture:
        return picture.getexif().get(ExifTags.Base.Software) == SOFTWARE


DRAWING = files.Kind("drawing", is_a_drawing)


def save(picture: Image.Image, path: Path) -> None:
    """Signs the picture, so that a later run can tell it from a photograph, and replace it."""
    content, exif = io.BytesIO(), Image.Exif()
    content.name, exif[ExifTags.Base.Software] = path.name, SOFTWARE  # Pillow takes the format from the name.
    try:
        picture.save(content, exif=exif)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot write {path}: {error}") from error
    files.write_file(path, content.getvalue(), DRAWING)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a YOLO detector in ONNX, as exported")
    parser.add_argument("picture", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("detections.png"))
    parser.add_argument("--confidence", type=float, default=0.25, help="the least score to show")
    parser.add_argument("--overlap", type=float, default=0.45, help="the most intersection over union within a class")
    parser.add_argument("--shape", help="for an export with dynamic axes, such as images:1x3x640x640")
    arguments = parser.parse_args()

    files.check_not_inputs([arguments.output], [Path(arguments.model), arguments.picture])
    files.check_file(arguments.output, DRAWING)
    picture = open_picture(arguments.picture).convert("RGB")
    loadable = dla_toolkit.build_loadable(arguments.model, allow_host=True, preprocess="yolo", shape=arguments.shape)
    interface = loadable.manifest.interface
    with dla_toolkit.Context(loadable) as context:
        print(context)
        results = context.submit(load_image(arguments.picture, interface.inputs[0], interface.preprocess))

    names, shape = class_names(interface.metadata), ImageShape.of(interface.inputs[0])
    found = read_head(results[0] if isinstance(results, tuple) else results, shape, len(names) or None)
    found = suppress(found.take(found.scores >= arguments.confidence), arguments.overlap)
    found = in_picture(
        found, Placement.of(interface.preprocess, picture.size, (shape.width, shape.height)), picture.size
    )
    captions = [
        f"{names.get(c, f'class {c}')} {score:.2f}" for c, score in zip(found.classes, found.scores, strict=True)
    ]
    for caption, corners in zip(captions, found.corners, strict=True):
        print(f"{caption} at", *(f"{side:.0f}" for side in corners))
    draw(picture, found, captions)
    save(picture, arguments.output)
    print(f"{len(captions)} box(es) drawn in {arguments.output}")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except dla_toolkit.DlaError as error:
        sys.exit(f"error: {error}")
