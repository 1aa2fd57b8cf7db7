"""The host's whole cost for a frame of a split model: packing, unpacking and the tail."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir
import skimage.data

import dla_toolkit
from benchmarks.peers.packing import packers, steps, unpackers
from benchmarks.places import zoo_file
from benchmarks.timing import duration, side_by_side, table
from dla_toolkit import virtual
from dla_toolkit.compiler.frontend import load_model
from dla_toolkit.compiler.ir.serialization import serialize
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.partition.subgraphs import cut
from dla_toolkit.loadable.bundle import Loadable
from dla_toolkit.onnx_session import open_session
from tests.tiny import Tiny

TARGET = 0.25
WARM_FRAMES = 4


def segmenter(path: Path) -> Path:
    """Untrained, and with one layer for a body, which is not timed."""
    net = Tiny()
    scores = net.conv(net.input(1, 3, 512, 512), 21, kernel=8, strides=[8, 8])
    enlarged = net.Resize(scores, None, None, [1, 21, 512, 512], mode="linear")
    return net.save(path, net.ArgMax(enlarged, axis=1, keepdims=0))


def noise(side: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((1, 3, side, side), np.float32)


def photograph() -> np.ndarray:
    return skimage.data.astronaut().transpose(2, 0, 1)[None].astype(np.float32, order="C") / 255


def exported_tail(path: Path, inputs: set[str]) -> ir.Model:
    """What follows those tensors, with constants folded and nothing else done."""
    model, nodes = load_model(path, ModelOptions()).model, {}
    for node in model.graph:
        if any(value.name in inputs or value.producer() in nodes for value in filter(None, node.inputs)):
            nodes[node] = None
    return cut(model, tuple(nodes))


def by_hand(path: Path, loadable: Loadable, frame: np.ndarray, packed: list[np.ndarray]) -> Callable[[], np.ndarray]:
    """NumPy packs and unpacks the same formats between arrays made beforehand."""
    part = loadable.manifest.parts[0]
    layout = part.inputs[0].layout
    arrays = {output.name: np.empty(output.nchw, np.float32) for output in part.outputs}
    move = steps(
        packers(frame, np.zeros(layout.size, np.uint8), layout, None)["NumPy"],
        *(
            unpackers(buffer, arrays[output.name], output.layout, None)["NumPy"]
            for output, buffer in zip(part.outputs, packed, strict=True)
        ),
    )
    tail = open_session(serialize(exported_tail(path, set(arrays))), threads=1)
    return lambda: (move(), tail.run(None, arrays))[1][0]


def row(name: str, path: Path, frame: np.ndarray) -> list[str]:
    loadable = dla_toolkit.build_loadable(path, allow_host=True, target="virtual")
    with dla_toolkit.Context(loadable.contents[0], device="virtual", tensor_order="cudla") as bare:
        results = bare.submit_packed(dla_toolkit.pack(frame, bare.inputs[0].format))
        by_name = dict(
            zip((spec.name for spec in bare.outputs), results if len(bare.outputs) > 1 else [results], strict=True)
        )
    packed = [np.array(by_name[output.device_name or output.name]) for output in loadable.manifest.parts[0].outputs]
    baseline = by_hand(path, loadable, frame, packed)
    with dla_toolkit.Context(loadable, device="virtual") as context:
        for _ in range(WARM_FRAMES):  # Fills every buffer with real results, which then stay there.
            context.submit(frame)
        with virtual.configured(arithmetic=False):
            assert np.isclose(context.submit(frame), baseline(), rtol=1e-4, atol=1e-3).mean() > 0.9999, name
            times = side_by_side({"ours": lambda: context.submit(frame), "by hand": baseline}, rounds=25, summary=min)
    share = times["ours"] / times["by hand"]
    return [
        name,
        duration(times["by hand"]),
        duration(times["ours"]),
        f"{share:.2f}",
        "yes" if share <= TARGET else "no",
    ]


def report() -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = segmenter(Path(folder) / "segmenter.onnx")
        rows = [
            row("YOLOv8n, 640x640", zoo_file("yolov8n"), noise(640)),
            row("Resize and ArgMax, 21x512x512, on noise, where every class contends", path, noise(512)),
            row("The same, on a photograph, where fewer classes contend", path, photograph()),
        ]
    return f"""## The host's cost for a frame

Packing, unpacking and the host tail of a split FP16 model, on one thread. Ours is `Context.submit` with the virtual
DLA's arithmetic off, and real results left in its buffers. By hand is NumPy packing of the same formats, preallocated,
and the tail as exported in ONNX Runtime. The two must agree. Each time is the least of 25 turns. The target is a share
of at most {TARGET}.

{table(["Model", "By hand", "Ours", "Share", "Met"], rows)}
"""
