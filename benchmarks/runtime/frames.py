"""A uint8 camera frame to a packed input, beside NumPy, PyTorch, OpenCV and a plain copy."""

import cv2
import numpy as np
import torch

from benchmarks.peers.frames import FramePeers
from benchmarks.runtime.packing import Race, layouts
from benchmarks.timing import duration, table
from dla_toolkit.loadable.layout import Layout
from dla_toolkit.loadable.preprocess import FRAME_CHANNELS, PRESETS, FrameKind
from dla_toolkit.packing import make_packer

TARGET = 4
SCALES = {"imagenet": 2.64 / 127, "yolo": 1 / 127}
CASES = [
    ((224, 224), "rgb", "imagenet"),
    ((375, 501), "bgr", "imagenet"),
    ((640, 640), "bgr", "yolo"),
    ((720, 1280), "rgba", "yolo"),
    ((720, 1280), "grey", "yolo"),
    ((1080, 1920), "bgr", "imagenet"),
]


def race(layout: Layout, kind: FrameKind, preset: str) -> Race:
    """Times one job, and checks that every peer gives our answer, but for rounding."""
    _, channels, height, width = layout.shape
    frame = np.random.default_rng(0).integers(0, 256, (height, width, FRAME_CHANNELS[kind]), np.uint8)
    scale = SCALES[preset] if layout.precision == "int8" else None
    normalization = PRESETS[preset].normalization(kind, channels)
    packer, buffer = make_packer(layout, scale, normalization), np.empty(layout.size, np.uint8)

    def ours() -> None:
        packer.pack(frame[None].transpose(0, 3, 1, 2), buffer)

    ours()
    peers = FramePeers(frame, buffer, layout, scale, normalization)
    values = peers.stored[..., :channels] if peers.stored.ndim == 5 else peers.stored
    expected, jobs = values.astype(np.float32), peers.jobs()
    for name, job in jobs.items():
        values.fill(0)
        job()
        assert np.abs(values - expected).max() <= (1 if scale else 0.004), (name, layout)
    return Race(ours, jobs, (frame.nbytes, layout.size), rounds=5)


def report() -> str:
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    rows = []
    for (height, width), kind, preset in CASES:
        for layout in layouts((1, 1 if kind == "grey" else 3, height, width)):
            r = race(layout, kind, preset)
            lead = f"{r.lead:.1f}x" if r.lead >= TARGET else f"**{r.lead:.1f}x**"
            times = [duration(r.ours), f"{duration(r.peer)} ({r.peer_name})"]
            job = [f"{width}x{height} {kind}", f"{layout.precision}:{layout.format}"]
            rows.append([*job, *times, lead, f"{r.peer / r.copy:.1f}x", f"{r.over_copy:.2f}x"])
    peers = f"NumPy {np.__version__}, PyTorch {torch.__version__} and OpenCV {cv2.__version__}"
    return f"""## Camera frames

A uint8 HWC frame to a normalised, packed input: one thread, the least time of several turns, into memory made
beforehand. The peers are {peers}, by lookup tables and by arithmetic, and are
spared the padding. The copy moves (bytes read + bytes written) / 2.

Target: at least {TARGET}x the fastest peer. Misses are in bold. Where peer / copy is under {TARGET}, the target asks
for more speed than the copy has.

{table(["Frame", "Format", "Ours", "Fastest peer", "Peer / ours", "Peer / copy", "Ours / copy"], rows)}
"""
