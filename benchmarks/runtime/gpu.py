"""Packing on the GPU against PyTorch, and the host's cost of a hybrid submit against NVIDIA's sample pattern."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.peers.gpu_frames import torch_letterbox
from benchmarks.timing import duration, side_by_side, table
from dla_toolkit import Frame, cuda, virtual
from dla_toolkit._util.text import shape_text
from dla_toolkit.data.resizing import Fitting, ImageShape
from dla_toolkit.loadable.layout import Layout
from dla_toolkit.loadable.placement import Placement
from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.runtime.cuda.interop import StreamWork
from dla_toolkit.runtime.cuda.resizing import GpuResizer

CALLS_PER_GRAPH = 20
SCALE = 0.05


class Case(NamedTuple):
    shape: tuple[int, int, int, int]
    dtype: str
    format: str
    scale: float | None

    @property
    def layout(self) -> Layout:
        return Layout.of(self.format, "int8" if self.scale else "fp16", self.shape)


FEATURE_KINDS = [("chw16", None), ("chw32", SCALE), ("dla_linear", None), ("dla_linear", SCALE)]
CASES = [
    *(Case((16, 256, 160, 160), "float32", *kind) for kind in FEATURE_KINDS),
    *(Case((16, 256, 160, 160), "float16", *kind) for kind in FEATURE_KINDS[:2]),
    *(Case((16, 3, 1080, 1920), "float32", "dla_hwc4", scale) for scale in (None, SCALE)),
    *(Case((6, 141, 301, 333), "float32", *kind) for kind in FEATURE_KINDS),
    Case((1, 256, 80, 80), "float32", "chw32", SCALE),
]

# The format, the batch, the frame's size, the input's side, and whether to antialias.
FRAME_CASES = [
    ("rgb", 1, (640, 480), 416, False),
    ("rgb", 1, (1920, 1080), 640, False),
    ("nv12", 1, (1920, 1080), 512, False),
    ("rgba", 1, (3840, 2160), 1024, False),
    ("rgb", 16, (1920, 1080), 512, False),
    ("nv12", 16, (2592, 1944), 640, False),
    ("rgb", 1, (1920, 1080), 512, True),
]


def blocks(case: Case) -> tuple[int, int, int, int, int]:
    """The packed buffer as N, planes, H, padded W, lanes."""
    layout, lanes = case.layout, {"chw16": 16, "chw32": 32, "dla_linear": 1, "dla_hwc4": 4}[case.format]
    n, c, h, _ = case.shape
    return n, -(-c // lanes), h, layout.row_stride // lanes // (1 if case.scale else 2), lanes


def torch_packer(case: Case) -> Callable[[torch.Tensor], torch.Tensor]:
    """In as few passes as eager PyTorch allows. It is spared the step that turns NaN into 0."""
    n, planes, h, width, lanes = blocks(case)
    padding = (0, width - case.shape[3], 0, 0, 0, planes * lanes - case.shape[1])
    stored = torch.int8 if case.scale else torch.float16

    def pack(x: torch.Tensor) -> torch.Tensor:
        if case.scale:
            x = (x.float() * (1 / case.scale)).round_().clamp_(-128, 127)
        if any(padding):
            x = torch.nn.functional.pad(x.to(stored), padding)
        x = x.view(n, planes, lanes, h, width).permute(0, 1, 3, 4, 2)
        return x.to(stored, memory_format=torch.contiguous_format, copy=not x.is_contiguous())

    return pack


def torch_unpacker(case: Case) -> Callable[[torch.Tensor], torch.Tensor]:
    n, planes, h, width, lanes = blocks(case)
    _, c, _, w = case.shape
    dtype = getattr(torch, case.dtype)

    def unpack(packed: torch.Tensor) -> torch.Tensor:
        x = packed.permute(0, 1, 4, 2, 3)
        if (planes * lanes, width) != (c, w):
            x = x.reshape(n, planes * lanes, h, width)[:, :c, :, :w]
        x = x.to(torch.float32 if case.scale else dtype, memory_format=torch.contiguous_format, copy=True)
        return (x.mul_(case.scale).to(dtype) if case.scale else x).view(case.shape)

    return unpack


def gpu_seconds(jobs: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Replayed from graphs, so that nobody's Python is counted."""
    replays = {}
    for name, job in jobs.items():
        job()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(CALLS_PER_GRAPH):
                job()
        replays[name] = lambda graph=graph: (graph.replay(), torch.cuda.synchronize())
    return {name: seconds / CALLS_PER_GRAPH for name, seconds in side_by_side(replays, rounds=5).items()}


def compare(ours: Callable[[], torch.Tensor], theirs: Callable[..., torch.Tensor], given: torch.Tensor) -> list[str]:
    torch.compiler.reset()
    compiled = torch.compile(theirs, dynamic=False, fullgraph=True)
    result = ours()
    for peer in (theirs, compiled):
        assert torch.equal(peer(given).flatten().view(torch.uint8), result.flatten().view(torch.uint8))
    source, target = torch.randint(
        256, (2, (given.nbytes + result.nbytes) // 512 * 256), dtype=torch.uint8, device="cuda"
    )
    times = gpu_seconds(
        {
            "ours": ours,
            "eager": lambda: theirs(given),
            "compiled": lambda: compiled(given),
            "copy": lambda: target.copy_(source),
            "copy kernel": lambda: torch.neg(source.view(torch.int32), out=target.view(torch.int32)),
        }
    )
    times["copy"] = min(times["copy"], times.pop("copy kernel"))
    ratios = times["eager"] / times["ours"], times["compiled"] / times["ours"], times["ours"] / times["copy"]
    return [*map(duration, times.values()), *(f"{ratio:.2f}" for ratio in ratios)]


def rows(case: Case) -> list[list[str]]:
    shape, dtype, format, scale = case
    values = torch.randn(shape, dtype=getattr(torch, dtype), device="cuda") * 3
    packed = cuda.pack(values, format, scale=scale)
    label, stored = shape_text(shape), f"{case.layout.precision} {format}"
    found = [
        [
            label,
            f"{dtype} to {stored}",
            *compare(lambda: cuda.pack(values, format, scale=scale), torch_packer(case), values),
        ]
    ]
    if format != "dla_hwc4":
        typed = packed.view(torch.int8 if scale else torch.float16).view(blocks(case))
        figures = compare(
            lambda: cuda.unpack(packed, format, shape, scale=scale, dtype=dtype), torch_unpacker(case), typed
        )
        found.append([label, f"{stored} to {dtype}", *figures])
    return found


def packing_table() -> str:
    header = [
        "Shape",
        "Conversion",
        "Ours",
        "Eager",
        "Compiled",
        "Copy",
        "Eager / ours",
        "Compiled / ours",
        "Ours / copy",
    ]
    return table(header, [row for case in CASES for row in rows(case)])


def frame_row(format: str, batch: int, size: tuple[int, int], side: int, antialias: bool) -> list[str]:
    width, height = size
    shape = (height * 3 // 2, width, 1) if format == "nv12" else (height, width, len(format))
    coarse = torch.rand(batch, shape[2], 5, 5, device="cuda") * 80 + 88
    smooth = torch.nn.functional.interpolate(coarse, shape[:2], mode="bilinear").permute(0, 2, 3, 1)
    pixels = smooth.to(torch.uint8).contiguous().squeeze(3)
    preprocess, frame = Preprocess(resize="letterbox", antialias=antialias), Frame(pixels, format)
    layout, fitting = (
        Layout.of("dla_hwc4", "int8", (batch, 3, side, side)),
        Fitting(preprocess, ImageShape(3, side, side, False)),
    )
    resizer = GpuResizer(fitting, layout, 1 / 127, preprocess.normalization("rgb", 3))
    packed = torch.zeros(batch, side, side, 4, dtype=torch.int8, device="cuda")

    def ours() -> None:
        work = StreamWork(pixels, "The frame", None)
        resizer.pack(work.device, frame, [work.read(pixels, "The frame")], packed.data_ptr()).queue(work.stream)

    ours()
    left, top, right, bottom = Placement.of(preprocess, size, (side, side)).target
    expected, target = (each[:, top:bottom, left:right, :3] for each in (packed.float(), torch.zeros_like(packed)))
    torch.compiler.reset()
    jobs = {}
    for dtype in torch.float16, torch.float32:
        peer = torch_letterbox(format, antialias, dtype)
        jobs[f"eager {dtype}"] = partial(peer, pixels, target)
        jobs[f"compiled {dtype}"] = partial(torch.compile(peer, dynamic=False, fullgraph=True), pixels, target)
    for name, job in jobs.items():
        target.zero_()
        job()
        assert (target - expected).abs().mean() < 0.5, name
    times = gpu_seconds({"ours": ours, **jobs})
    best = [min(times[name] for name in jobs if name.startswith(kind)) for kind in ("eager", "compiled")]
    label = f"{batch} x {width}x{height} {format} to {side}{', antialiased' * antialias}"
    return [label, *map(duration, [times["ours"], *best]), *(f"{each / times['ours']:.2f}" for each in best)]


def frames_table() -> str:
    header = ["Frames", "Ours", "Eager", "Compiled", "Eager / ours", "Compiled / ours"]
    return table(header, [frame_row(*case) for case in FRAME_CASES])


def submit_table() -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "libcudla.so.1").symlink_to(virtual.library_path())
        search_path = os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
        command = [sys.executable, "-m", "benchmarks.peers.cudla_sample"]
        done = subprocess.run(command, stdout=subprocess.PIPE, env={**os.environ, "LD_LIBRARY_PATH": search_path})
    if done.returncode:  # Older cuda-bindings cannot run the peer. The other tables still stand.
        return f"This was not measured: it failed with cuda-bindings {cuda.versions().bindings}."
    times = json.loads(done.stdout)
    elapsed, cpu = next(iter(times.values()))
    return table(
        ["", "Elapsed", "Of the pattern's", "CPU time", "Of the pattern's"],
        [[name, duration(e), f"{e / elapsed:.2f}", duration(c), f"{c / cpu:.2f}"] for name, (e, c) in times.items()],
    )


def report() -> str:
    return f"""## GPU arrays and hybrid mode

On {cuda.Device(0).info().name}, CUDA driver {cuda.versions().driver}, PyTorch {torch.__version__}.

`dla_toolkit.cuda.pack` and `unpack` beside the same conversion in PyTorch, eager and under `torch.compile`, all
checked to give the same bytes, and a device copy of (bytes read + bytes written) / 2, by the faster of cudaMemcpy and
a kernel. Each is replayed from a CUDA graph, so these are the GPU's times. Targets: eager / ours at least 2,
compiled / ours at least 0.95, and on large tensors ours / copy at most 1.15. Where eager PyTorch needs only one pass,
it can take less than twice the copy's time, and then nothing is twice as fast.

{packing_table()}

Frames to a letterboxed INT8 `dla_hwc4` input, timed likewise. PyTorch works in the faster of float16 and float32, and
is spared the padding. Target: 2x.

{frames_table()}

A hybrid `submit` of the sample from NumPy arrays, beside the pattern of NVIDIA's sample written with NumPy packing,
cuda-python and `cuda.bindings.cudla`. Both use the real CUDA driver and the virtual DLA with its arithmetic off, so
none of this is a DLA's time. CPU time covers every thread but the one that stands for the DLA's core.
Target: at most 0.5 of the pattern's cost to the host. Elapsed time also holds the wait for the GPU's copies.

{submit_table()}
"""
