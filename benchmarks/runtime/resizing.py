"""A camera's frame of any size to a packed input, beside OpenCV followed by our packing of the fitted frame."""

import cv2
import numpy as np
from msgspec.structs import replace

from benchmarks.peers.packing import steps
from benchmarks.peers.resizing import camera_frame, routes
from benchmarks.timing import duration, side_by_side, table
from dla_toolkit import Frame
from dla_toolkit.data.resizing import LETTERBOX_GREY, Fitting, ImageShape
from dla_toolkit.loadable.layout import Layout
from dla_toolkit.loadable.placement import Placement
from dla_toolkit.loadable.preprocess import FRAME_CHANNELS, PRESETS
from dla_toolkit.packing import make_packer

FORMATS = ["bgr", "bgra", "grey", "nv12", "i420", "yuyv"]
# The frame's size, the input's side, its precision, and whether to antialias.
CASES = [
    ((640, 480), 640, "int8", False),
    ((640, 480), 416, "int8", False),
    ((1280, 720), 640, "int8", False),
    ((1456, 1092), 640, "int8", False),
    ((1920, 1080), 640, "int8", False),
    ((1920, 1080), 640, "fp16", False),
    ((1920, 1080), 512, "int8", False),
    ((2592, 1944), 640, "int8", False),
    ((3840, 2160), 640, "int8", False),
    ((3840, 2160), 1024, "int8", False),
    ((1920, 1080), 512, "int8", True),
]


def race(format: str, size: tuple[int, int], side: int, precision: str, antialias: bool) -> tuple[float, float]:
    """Our seconds and the best route's. Also checks that each route gives our picture."""
    pixels, preprocess = camera_frame(format, *size), replace(PRESETS["yolo"], antialias=antialias)
    layout, scale = Layout.of("dla_hwc4", precision, (1, 3, side, side)), 1 / 127 if precision == "int8" else None
    kind = format if format in FRAME_CHANNELS else "rgb"
    packer, buffer = make_packer(layout, scale, preprocess.normalization(kind, 3)), np.empty(layout.size, np.uint8)
    fitting, frame = Fitting(preprocess, ImageShape(3, side, side, channels_last=False)), Frame(pixels, format)

    canvas = np.full((1, side, side, FRAME_CHANNELS[kind]), LETTERBOX_GREY, np.uint8)
    left, top, right, bottom = Placement.of(preprocess, size, (side, side)).target
    peers = routes(pixels, format, canvas[0, top:bottom, left:right], cv2.INTER_AREA if antialias else cv2.INTER_LINEAR)
    jobs = {name: steps(job, lambda: packer.pack(canvas.transpose(0, 3, 1, 2), buffer)) for name, job in peers.items()}
    jobs["ours"] = lambda: fitting.resized([frame]).pack(packer, buffer)
    results = [
        (job(), buffer.view(np.int8 if scale else np.float16) * np.float32(scale or 1))[1] for job in jobs.values()
    ]
    assert all(np.abs(result - results[-1]).mean() < 0.004 for result in results), (format, size)
    times = side_by_side(jobs, rounds=15, summary=min, burst_s=0)
    return times.pop("ours"), min(times.values())


def cell(ours: float, peer: float) -> str:
    return f"{duration(ours)}, {peer / ours:.1f}x"


def report() -> str:
    cv2.setNumThreads(1)
    rows = []
    for case in CASES:
        (width, height), side, precision, antialias = case
        job = f"{width}x{height} to {side}, {precision}{', antialiased' * antialias}"
        rows.append([job, *(cell(*race(format, *case)) for format in FORMATS)])
    return f"""## Frames of any size

Each cell is the least time, on one thread, to turn a frame into a letterboxed, normalized `dla_hwc4` input, and the
speedup over OpenCV {cv2.__version__}'s fastest route followed by our packing. OpenCV may resize YUV's planes before it
converts them, does not have to draw the padding, and antialiases with `INTER_AREA`. The gain is least where there is
little to resize, since both sides then spend much of their time on the same packing.

{table(["Job", *FORMATS], rows)}
"""
