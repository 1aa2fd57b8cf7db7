"""Frames become the pixels that OpenCV and Ultralytics make of them."""

import numpy as np
import pytest
from msgspec.structs import replace

from dla_toolkit import Frame
from dla_toolkit.loadable.preprocess import PRESETS
from tests.integrations.conftest import needs
from tests.packing.frames import levels

cv2 = needs("cv2")
pytestmark = pytest.mark.slow


def any_sizes(rng):
    return [(1920, 1080), (1280, 720), (641, 479), (1, 900), *rng.integers(2, 900, (25, 2)).tolist()]


@pytest.mark.parametrize("resize", ["letterbox", "letterbox-top-left"])
def test_a_letterbox_is_within_one_level_of_ultralytics(resize):
    augment, rng = needs("ultralytics.data.augment"), np.random.default_rng(0)
    preprocess = replace(PRESETS["yolo"], resize=resize)
    for index, (width, height) in enumerate(any_sizes(rng)):
        size = (640, 640) if index < 4 else (rng.integers(1, 15, 2) * 32).tolist()
        pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
        pixels = pixels // 128 * 255 if index % 2 else pixels
        expected = augment.LetterBox(size[::-1], center=resize == "letterbox")(image=pixels)
        assert np.abs(levels(Frame(pixels, "rgb"), preprocess, size)[0] - expected.astype(int)).max() <= 1, (
            index,
            size,
        )


@pytest.mark.parametrize("format", ["nv12", "i420", "yuyv"])
def test_yuv_is_converted_and_resized_as_opencv_does(format):
    """The colours are such as RGB can hold, since OpenCV clips before it resizes. It also rounds twice."""
    rng = np.random.default_rng(0)
    for width, height in any_sizes(rng):
        width, height = width + width % 2, height + height % 2
        pixels = rng.integers(100, 156, (height, width, 2) if format == "yuyv" else (height * 3 // 2, width), np.uint8)
        rgb = cv2.cvtColor(pixels, getattr(cv2, f"COLOR_YUV2RGB_{format.upper()}"))
        for size, most in ((width, height), 1), ((320, 200), 2):
            found = levels(Frame(pixels, format), PRESETS["raw"], size)[0]
            errors = np.abs(found - cv2.resize(rgb, size).astype(int))
            assert errors.max() <= most
            assert (errors > 1).mean() < 0.001
