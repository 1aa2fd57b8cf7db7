"""How long `check` takes, and how much memory, in fresh processes."""

import tempfile
from pathlib import Path

from benchmarks.places import zoo_file
from benchmarks.timing import duration, least_costs, process_cost, table
from dla_toolkit._util.text import bytes_text
from tests.tiny import Tiny

_ROUNDS = 5
_BLOCKS = (0, 50, 500)
_LARGE_MODEL = "alexnet"
_FOLD = (
    "import sys, onnx, onnx_ir, onnxscript.optimizer; onnxscript.optimizer.fold_constants(onnx_ir.load(sys.argv[1]))"
)


def _check(model: Path) -> list[str]:
    return ["-m", "dla_toolkit", "check", "--allow-host", str(model)]


def deep_model(blocks: int, folder: Path) -> Path:
    """Residual blocks of ten nodes that need rewrites, and a last layer that needs the host."""
    net = Tiny()
    x = net.conv(net.input(1, 3, 16, 16), 16)
    for _ in range(blocks):
        y = net.HardSwish(net.batch_norm(net.conv(x, 16, 3, pads=[1] * 4)))
        gate = net.HardSigmoid(net.conv(net.GlobalAveragePool(y), 16))
        x = net.Relu(net.Add(x, net.Mul(net.Mul(y, gate), 0.01)))
    return net.save(folder / f"{blocks}.onnx", net.Atan(x))


def _growth_rows() -> list[tuple[str, ...]]:
    with tempfile.TemporaryDirectory() as folder:
        fixed, small, large = least_costs([_check(deep_model(blocks, Path(folder))) for blocks in _BLOCKS], 2)
    what = f"{10 * _BLOCKS[2]:,} nodes against {10 * _BLOCKS[1]:,}, each less the cost of 2 nodes"
    rows = []
    for index, (name, text) in enumerate((("Time", duration), ("Memory", bytes_text))):
        ours, base = large[index] - fixed[index], small[index] - fixed[index]
        rows.append((f"{name}, {what}", text(ours), text(base), f"{ours / base:.1f}x", "about 10x"))
    return rows


def _memory_rows(model: Path) -> list[tuple[str, ...]]:
    weights, peaks = model.stat().st_size, {"check": process_cost(_check(model)).peak_bytes}
    with tempfile.TemporaryDirectory() as folder:
        for command in ("prepare", "build-loadable"):
            peaks[command] = process_cost(
                ["-m", "dla_toolkit", command, str(model), "-o", f"{folder}/{command}"]
            ).peak_bytes
    what = "Peak memory of `{}` on AlexNet, against its weights"
    return [
        (what.format(command), bytes_text(peak), bytes_text(weights), f"{peak / weights:.1f}x", "under 4x")
        for command, peak in peaks.items()
    ]


def report() -> str:
    yolo, large = zoo_file("yolov8n"), zoo_file(_LARGE_MODEL)
    ours, folding = (cost.seconds for cost in least_costs([_check(yolo), ["-c", _FOLD, str(yolo)]], _ROUNDS))
    rows = [
        (
            "Time on YOLOv8n, against folding",
            duration(ours),
            duration(folding),
            f"{ours / folding:.2f}x",
            "at most 1.5x",
        ),
        *_memory_rows(large),
        *_growth_rows(),
    ]
    return (
        "## Speed and memory of `check`\n\n"
        "Each figure is of a whole fresh process, imports included, and the least of several taken in turns. "
        '"Folding" imports onnx, onnx-ir and onnxscript\'s optimizer, loads the model and folds its constants.\n\n'
        + table(("Measure", "Ours", "Against", "Ratio", "Target"), rows)
    )
