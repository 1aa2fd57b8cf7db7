"""Draws a result on its picture."""

import colorsys
import functools

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dla_toolkit._util.text import printable
from dla_toolkit.tasks.boxes import corners
from dla_toolkit.tasks.results import Classification, Detections, Prediction, Segmentation

_OPACITY = 112
_LEAST_KEYPOINT_CONFIDENCE = 0.5
_GOLDEN_RATIO = 0.618034  # Steps of it keep any few hues far apart.
_CLASSES_SHOWN = 3

_font = functools.cache(ImageFont.load_default)


def colour_of(class_id: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(class_id * _GOLDEN_RATIO % 1, 0.75, 1))


def draw(picture: Image.Image, found: Prediction) -> Image.Image:
    """A copy of the picture, in RGB, with a result that is in its pixels."""
    picture = picture.convert("RGB")
    width = max(1, round(min(picture.size) / 240))
    if isinstance(found, Detections):
        _draw_detections(picture, found, width)
    elif isinstance(found, Segmentation):
        _draw_classes(picture, found)
    elif isinstance(found, Classification):
        bottom = 0.0
        for number in found.top(_CLASSES_SHOWN).tolist():
            text = f"{found.names.get(number, number)} {found.probabilities[number]:.2f}"
            bottom = _caption(picture, text, 0, bottom, colour_of(number), width)
    return picture


def _draw_detections(picture: Image.Image, found: Detections, width: int) -> None:
    """Draws the best detections on top, and captions over all the rest."""
    found = found[::-1]
    pen, colours = ImageDraw.Draw(picture), [colour_of(number) for number in found.class_id.tolist()]
    for (left, top, pixels), colour in zip(found.mask_patches(), colours, strict=False):
        if pixels.size:
            picture.paste(colour, (left, top), Image.fromarray(pixels * np.uint8(_OPACITY)))
    outlines = found.xyxy[:, [0, 1, 2, 1, 2, 3, 0, 3]] if found.xywhr is None else corners(found.xywhr).reshape(-1, 8)
    far = 4 * max(picture.size)  # Pillow takes as long over a line as the line is long.
    for outline, colour in zip(outlines.clip(-far, far).tolist(), colours, strict=True):
        pen.line(outline + outline[:4], colour, width, joint="curve")
    for points, colour in zip(() if found.keypoints is None else found.keypoints.tolist(), colours, strict=False):
        for x, y, *confidence in points:
            if min(confidence, default=1) >= _LEAST_KEYPOINT_CONFIDENCE:
                pen.circle((x, y), 2 * width, colour, "black")
    for (left, top, *_), name, confidence, colour in zip(
        found.xyxy.tolist(), found.class_name, found.confidence, colours, strict=True
    ):
        above = top - _letter_size(width) - 2 * width
        _caption(picture, f"{name} {confidence:.2f}", max(left, 0), max(above, 0), colour, width)


def _draw_classes(picture: Image.Image, found: Segmentation) -> None:
    """Tints each pixel by its class. Class 0 is nearly always the background, and is left clear."""
    labels = found.class_id.clip(0)
    palette = np.array([(*colour_of(number), _OPACITY * (number > 0)) for number in range(labels.max() + 1)], np.uint8)
    tint = Image.fromarray(palette.take(labels, axis=0))
    picture.paste(tint, mask=tint)


def _letter_size(line_width: int) -> int:
    return 8 + 4 * line_width


def _caption(picture: Image.Image, text: str, left: float, top: float, colour: tuple[int, ...], width: int) -> float:
    """Draws a caption, and gives its bottom edge."""
    pen, font, text = ImageDraw.Draw(picture), _font(_letter_size(width)), f" {printable(text)} "
    *_, right, bottom = pen.textbbox((left, top), text, font)
    pen.rectangle((left, top, right, bottom + width), colour)
    pen.text((left, top), text, "black", font)
    return bottom + width
