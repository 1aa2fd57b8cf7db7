"""Frames of every kind in awkward memory, and what they should become, in float64 and by the textbook."""

import numpy as np

from dla_toolkit import Frame, Preprocess
from dla_toolkit.data.resizing import Fitting, ImageShape
from dla_toolkit.loadable.placement import Placement
from tests.packing.arrays import fenced, laid_out

RESIZES = ["stretch", "crop", "letterbox", "letterbox-top-left"]
YUV = ("nv12", "i420", "yuyv")
_SIDES = [1, 2, 3, 5, 8, 15, 16, 17, 31, 32, 33, 48, 64, 70, 97, 128, 200, 333]
# From R, G and B to Y, Cb and Cr, as ITU-R BT.601 and BT.709 print them.
_TO_YUV = {
    "bt601": [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]],
    "bt709": [[0.2126, 0.7152, 0.0722], [-0.114572, -0.385428, 0.5], [0.5, -0.454153, -0.045847]],
}


def levels(frame, preprocess, size, channels=3):
    """What the product makes of a frame, as uint8 NHWC."""
    fitting = Fitting(preprocess, ImageShape(channels, size[1], size[0], channels_last=True))
    return fitting.look_up(fitting.resized([frame]), np.tile(np.arange(256, dtype=np.uint8), (channels, 1)))


def to_rgb(frame):
    """The frame's region at its own size."""
    left, top, right, bottom = frame.region
    return levels(frame, Preprocess(antialias=False), (right - left, bottom - top))


def any_size(rng):
    return int(rng.choice(_SIDES)), int(rng.choice(_SIDES[:14]))


def any_preprocess(rng, **fields):
    resize, channels = (str(rng.choice(names)) for names in (RESIZES, ["rgb", "bgr"]))
    chosen = {"resize": resize, "channels": channels, "antialias": bool(rng.integers(2))}
    return Preprocess(crop_fraction=float(rng.choice([1, 0.875, 0.3])), **chosen | fields)


def any_frame(rng, format, batch=1, size=None, region=None):
    """Noise, or black and white, in planes that end at a protected page."""
    width, height = size or any_size(rng)
    width += format == "yuyv" and width % 2
    half = -(-height // 2), -(-width // 2)
    chroma = {"nv12": [(*half, 2)], "i420": [(*half, 1)] * 2}.get(format, [])
    channels = 2 if format == "yuyv" else len(format) if "b" in format else 1
    planes, is_harsh = [], rng.random() < 0.3
    for h, w, c in (height, width, channels), *chroma:
        if rng.random() < 0.5:
            plane = fenced(batch * h * w * c, rng.random() < 0.7).reshape(batch, h, w, c)
        else:
            plane = laid_out(rng, (batch, c, h, w), np.uint8)[0].transpose(0, 2, 3, 1)
        plane[:] = rng.integers(0, 2, plane.shape) * 255 if is_harsh else rng.integers(0, 256, plane.shape)
        planes.append(plane)
    (left, right), (top, bottom) = (sorted(rng.choice(side + 1, 2, replace=False)) for side in (width, height))
    region = (left, top, right, bottom) if rng.random() < 0.3 and not size else region
    return Frame(planes, format, matrix=str(rng.choice(list(_TO_YUV))), full_range=rng.random() < 0.5, region=region)


def exact_colours(frame, colours):
    """NHWC at the frame's own size, not rounded and not clipped. `colours` is such as "bgr", or "y" for grey."""
    first, *others = (plane.astype(np.float64) for plane in frame.planes)
    if frame.format == "grey":
        return first.repeat(len(colours), -1)
    if frame.format in YUV:
        if others:
            chroma = np.concatenate(others, -1).repeat(2, 1)
        else:
            chroma = np.stack([first[:, :, 0::2, 1], first[:, :, 1::2, 1]], -1)
        yuv = np.concatenate([first[..., :1], chroma.repeat(2, 2)[:, : frame.height, : frame.width] - 128], -1)
        yuv = yuv if frame.full_range else (yuv - [16, 0, 0]) * 255 / [219, 224, 224]
        return (
            (yuv @ np.linalg.inv(_TO_YUV[frame.matrix]).T)[..., list(map("rgb".index, colours))]
            if colours != "y"
            else yuv[..., :1]
        )
    picked = first[..., list(map(frame.format.index, "rgb" if colours == "y" else colours))]
    return picked @ np.transpose(_TO_YUV["bt601"][:1]) if colours == "y" else picked


def exact_levels(frame, preprocess, size, channels=3):
    at = Placement.of(preprocess, frame.size, size, frame.region)
    pixels = exact_colours(frame, "y" if channels == 1 else (preprocess.channels + "a")[:channels])
    for axis, scale, offset in (0, at.scale_x, at.offset_x), (1, at.scale_y, at.offset_y):
        (first, end), target = at.region[axis::2], np.arange(*at.target[axis::2])
        distances = np.abs(np.arange(first, end) + 0.5 - ((target + 0.5 - offset) / scale)[:, None])
        weights = np.maximum(1 - distances * (min(scale, 1) if preprocess.antialias else 1), 0)
        weights /= weights.sum(1, keepdims=True)
        pixels = np.moveaxis(np.moveaxis(pixels, 2 - axis, -1)[..., first:end] @ weights.T, -1, 2 - axis)
    result = np.empty((frame.batch, size[1], size[0], channels))
    result[:] = [114, 114, 114, 255][:channels]
    result[:, at.target[1] : at.target[3], at.target[0] : at.target[2]] = pixels.clip(0, 255)
    return result
