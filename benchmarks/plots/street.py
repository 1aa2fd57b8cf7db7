"""A drawn street, with things in it that a detector trained on COCO knows."""

import math

from PIL import Image, ImageDraw, ImageFont

SIZE = (960, 400)
_SMOOTHING = 3


def street() -> Image.Image:
    picture = Image.new("RGB", (SIZE[0] * _SMOOTHING, SIZE[1] * _SMOOTHING))
    pen = ImageDraw.Draw(picture)

    def large(*numbers):
        return [number * _SMOOTHING for number in numbers]

    def box(fill, *corners, radius=0):
        pen.rounded_rectangle(large(*corners), radius * _SMOOTHING, fill)

    def disc(fill, x, y, radius):
        pen.circle(large(x, y), radius * _SMOOTHING, fill)

    def text(fill, x, y, words, size, weight):
        font = ImageFont.load_default(size * _SMOOTHING)
        pen.text(large(x, y), words, fill, font, "mm", stroke_width=weight, stroke_fill=fill)

    for y in range(SIZE[1]):
        box((120 + y // 4, 175 + y // 7, 235), 0, y, SIZE[0], y + 1)
    for left, roof, wall in ((0, 210, "#b9b2a8"), (250, 170, "#c9b79c"), (570, 190, "#a9b1ba"), (760, 230, "#c2aa9c")):
        box(wall, left, roof, left + 205, 340)
        for x in range(left + 20, left + 190, 46):
            for y in range(roof + 20, 300, 46):
                box("#8595a5", x, y, x + 24, y + 28)
    box("#b5b5b0", 0, 335, 960, 355)
    box("#505358", 0, 355, 960, 400)
    for x in range(20, 960, 120):
        box("#e8e8e0", x, 380, x + 60, 384)

    box("#77797c", 166, 190, 174, 345)
    for fill, radius in (("white", 76), ("#c4161c", 71)):
        pen.regular_polygon(large(170, 130, radius), 8, fill=fill)
    text("white", 170, 130, "STOP", 46, 4)

    box("#9c6b4e", 415, 50, 565, 340)
    pen.polygon(large(403, 50, 490, 6, 577, 50), "#54423a")
    disc("#22201e", 490, 135, 57)
    disc("#f6f2e6", 490, 135, 52)
    for hour in range(1, 13):
        angle = hour * math.pi / 6
        text("black", 490 + 41 * math.sin(angle), 135 - 41 * math.cos(angle), str(hour), 13, 1)
    pen.line(large(468, 120, 490, 135, 521, 114), "black", 3 * _SMOOTHING, "curve")
    disc("black", 490, 135, 4)

    box("#3a3c3e", 786, 180, 794, 345)
    box("#17181a", 765, 60, 815, 190, radius=8)
    for y, glass in ((84, "#4a1412"), (125, "#54420f"), (166, "#28f0a0")):
        disc("#303236", 790, y - 2, 19)
        disc(glass, 790, y, 15)
    return picture.reduce(_SMOOTHING)
