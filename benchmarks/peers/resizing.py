"""A camera's frame to the input's size in OpenCV, by every route that gives the same picture.

Temporaries are made beforehand, and the canvas's padding is left alone.
"""

from functools import partial

import cv2
import numpy as np

from benchmarks.peers.packing import Job, steps

_CONVERSIONS = {"nv12": cv2.COLOR_YUV2RGB_NV12, "i420": cv2.COLOR_YUV2RGB_I420, "yuyv": cv2.COLOR_YUV2RGB_YUYV}


def camera_frame(format: str, width: int, height: int) -> np.ndarray:
    """A smooth picture in muted colours, as OpenCV holds that format."""
    rgb = cv2.resize(np.random.default_rng(0).integers(60, 200, (9, 16, 3), np.uint8), (width, height))
    if format in ("nv12", "i420"):
        yuv = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
        if format == "nv12":
            yuv[height:] = yuv[height:].reshape(2, -1).T.reshape(-1, width)
        return yuv
    names = {"bgr": "BGR", "rgba": "RGBA", "bgra": "BGRA", "grey": "GRAY", "yuyv": "YUV_YUYV"}
    return rgb if format == "rgb" else cv2.cvtColor(rgb, getattr(cv2, f"COLOR_RGB2{names[format]}"))


def routes(pixels: np.ndarray, format: str, target: np.ndarray, interpolation: int) -> dict[str, Job]:
    """Each fills `target`, which is RGB for YUV, and otherwise in the frame's own format."""

    def resize(source: np.ndarray, result: np.ndarray) -> Job:
        return partial(cv2.resize, source, result.shape[1::-1], result, interpolation=interpolation)

    if format not in _CONVERSIONS:
        return {"resize": resize(pixels, target)}
    code, (height, width, _) = _CONVERSIONS[format], target.shape
    whole = cv2.cvtColor(pixels, code)
    if whole.shape == target.shape:
        return {"convert": partial(cv2.cvtColor, pixels, code, target)}
    found = {"convert first": steps(partial(cv2.cvtColor, pixels, code, whole), resize(whole, target))}
    rows = len(whole)
    if format == "yuyv":
        small, chroma = np.empty((height, width, 2), np.uint8), np.empty((height, width // 2, 4), np.uint8)
        jobs = [resize(pixels, small), resize(pixels.reshape(rows, -1, 4), chroma)]
        jobs.append(partial(cv2.mixChannels, [chroma], [small.reshape(chroma.shape)], [1, 1, 3, 3]))
    else:
        small = np.empty((height * 3 // 2, width), np.uint8)
        count, channels = (1, 2) if format == "nv12" else (2, 1)
        sources = pixels[rows:].reshape(count, rows // 2, -1, channels)
        results = small[height:].reshape(count, height // 2, -1, channels)
        jobs = [resize(pixels[:rows], small[:height]), *map(resize, sources, results)]
    return found | {"planes first": steps(*jobs, partial(cv2.cvtColor, small, code, target))}
