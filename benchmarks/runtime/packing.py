"""pack() and unpack() beside NumPy, PyTorch, oneDNN and a plain copy."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from timeit import timeit

import numpy as np
import torch

from benchmarks.peers import onednn
from benchmarks.peers.packing import Jobs, packers, plain_copy, unpackers
from benchmarks.timing import duration, side_by_side, table
from dla_toolkit import _native, pack, unpack
from dla_toolkit._util.text import shape_text
from dla_toolkit.loadable.layout import HWC4_CHANNELS, Layout

SCALE = 0.03
KINDS = [("chw16", "fp16"), ("chw32", "int8")] + [(f, p) for f in ("dla_linear", "dla_hwc4") for p in ("fp16", "int8")]
FEATURES, IMAGE = (1, 256, 80, 80), (1, 3, 640, 640)

# Each turns a contiguous float32 array into one of about the same values.
VARIANTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "float32": lambda x: x,
    "float16": lambda x: x.astype(np.float16),
    "float64": lambda x: x.astype(np.float64),
    "NHWC order": lambda x: x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2),
    "Fortran order": np.asfortranarray,
    "a crop": lambda x: np.pad(x, [(0, 0), (0, 0), (1, 2), (2, 3)])[:, :, 1:-2, 2:-3],
    "mirrored": lambda x: x[..., ::-1],
    "big-endian": lambda x: x.astype(">f4"),
}
SHAPES = [
    (1, 3, 299, 299),
    (1, 3, 544, 960),
    (1, 1, 720, 1281),
    (1, 144, 37, 53),
    (1, 21, 256, 256),
    (4, 2048, 7, 7),
    (256, 1000, 1, 1),
]
WIDE = [
    *((shape, "float32") for shape in [*SHAPES, (10, *FEATURES[1:]), (10, *IMAGE[1:])]),
    *((shape, variant) for variant in list(VARIANTS)[1:] for shape in [(1, 96, 60, 60), (1, 3, 360, 480)]),
]


class Race:
    """Our time, the fastest peer's and the copy's, for one job. The peers have each run once already."""

    def __init__(self, ours: Callable[[], object], peers: Jobs, sizes: tuple[int, int], rounds: int) -> None:
        heats = {name: timeit(job, number=1, timer=time.thread_time) for name, job in peers.items()}
        peers = {name: job for name, job in peers.items() if heats[name] <= 2 * min(heats.values())}
        times = side_by_side({"ours": ours, "copy": plain_copy(*sizes), **peers}, rounds=rounds, summary=min)
        self.ours, self.copy = times.pop("ours"), times.pop("copy")
        name = min(times, key=times.get)
        self.peer, self.peer_name = times[name], name.split(",")[0]
        self.lead, self.over_copy = self.peer / self.ours, self.ours / self.copy
        self.met = self.over_copy <= 1.25 or (self.lead >= 3 and self.over_copy <= 2)

    def __str__(self) -> str:
        figures = f"{self.lead:.1f} / {self.over_copy:.2f}"
        return figures if self.met else f"**{figures}**"


def layouts(shape: tuple[int, ...]) -> Iterator[Layout]:
    for format, precision in KINDS:
        if format != "dla_hwc4" or shape[1] in HWC4_CHANNELS:
            yield Layout.of(format, precision, shape)


def race(layout: Layout, variant: str, direction: str, rounds: int) -> Race:
    """Times one job, and checks that every peer gives our answer, but for the rounding of INT8."""
    scale = SCALE if layout.precision == "int8" else None
    array = VARIANTS[variant](np.resize(np.random.default_rng(0).standard_normal(10_007, np.float32), layout.shape))
    buffer = pack(array, layout.format, scale=scale)
    if direction == "pack":
        ours, peers = (
            partial(pack, array, layout.format, scale=scale, out=buffer),
            packers(array, buffer, layout, scale),
        )
        result = buffer.view(np.int8 if scale else np.float16)
    else:
        ours = partial(unpack, buffer, layout.format, layout.shape, scale=scale, out=array)
        peers, result = unpackers(buffer, array, layout, scale), ours()
    expected = result.copy()
    for name, job in peers.items():
        result.fill(0)
        job()
        assert np.array_equal(result, expected) or np.allclose(result, expected, rtol=0.01, atol=0.01), (name, layout)
    return Race(ours, peers, (array.nbytes, layout.size), rounds)


def usual_table() -> str:
    rows = []
    for layout in [*layouts(FEATURES), *layouts(IMAGE)]:
        for direction in ("pack", "unpack"):
            r = race(layout, "float32", direction, rounds=7)
            job = [shape_text(layout.shape), f"{layout.precision}:{layout.format}", direction]
            times = [duration(r.ours), f"{duration(r.peer)} ({r.peer_name})", duration(r.copy)]
            rows.append([*job, *times, f"{r.lead:.1f}x", f"{r.over_copy:.2f}x", "yes" if r.met else "**no**"])
    return table(["Shape", "Format", "Job", "Ours", "Fastest peer", "Copy", "Peer / ours", "Ours / copy", "Met"], rows)


def wide_table(direction: str) -> str:
    rows = []
    for shape, variant in WIDE:
        if direction == "pack" or variant not in ("big-endian", "mirrored"):
            cells = [race(layout, variant, direction, rounds=5) for layout in layouts(shape)]
            rows.append([f"{shape_text(shape)}, {variant}", *cells, *[""] * (len(KINDS) - len(cells))])
    return table([direction.capitalize(), *(f"{precision}:{format}" for format, precision in KINDS)], rows)


def calls_table() -> str:
    rows = []
    for shape in [(1, 10, 1, 1), (1, 1000, 1, 1), (1, 32, 32, 32), FEATURES, (10, *FEATURES[1:])]:
        array = np.ones(shape, np.float32)
        buffer = pack(array, "chw16")
        jobs = {
            "pack": partial(pack, array, "chw16"),
            "pack, out": partial(pack, array, "chw16", out=buffer),
            "unpack": partial(unpack, buffer, "chw16", shape),
            "unpack, out": partial(unpack, buffer, "chw16", shape, out=array),
        }
        rows.append([shape_text(shape), *map(duration, side_by_side(jobs, rounds=5, summary=min).values())])
    return table(["chw16", "`pack`", "with `out=`", "`unpack`", "with `out=`"], rows)


def report() -> str:
    torch.set_num_threads(1)
    instructions = _native.instruction_sets()[-1].upper()
    return f"""## Packing

One thread, {instructions}, the least time of several turns, into memory made beforehand. The peers are
NumPy {np.__version__}, PyTorch {torch.__version__} and, where it generates code for the job, the reorder of
oneDNN {onednn.version()}; they are spared padding and NaN. The copy moves (bytes read + bytes written) / 2.

Target: at least 3x the fastest peer and at most 2x the copy, or else within 1.25x of the copy. Misses are in bold.

{usual_table()}

Other shapes and arrays, as peer / ours and ours / copy:

{wide_table("pack")}

{wide_table("unpack")}

Whole calls, with a new result and without:

{calls_table()}
"""
