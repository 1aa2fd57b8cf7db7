"""Every command from a fresh process, and the calls that open things, on a small model and a large one."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import dla_toolkit
from benchmarks.places import zoo_file
from benchmarks.timing import duration, side_by_side, table

MODELS = ("squeezenet1_1", "resnet50", "yolov8n")


def seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def start_up() -> str:
    lines = {
        "import numpy": ["-c", "import numpy"],
        "import dla_toolkit": ["-c", "import dla_toolkit"],
        "--help": ["-m", "dla_toolkit", "--help"],
        "build-loadable --help": ["-m", "dla_toolkit", "build-loadable", "--help"],
    }
    rounds = [{name: seconds(*line) for name, line in lines.items()} for _ in range(15)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in lines}
    rows = [
        [f"`{name}`", duration(value), f"{value / medians['import numpy']:.2f}x"] for name, value in medians.items()
    ]
    return table(["Fresh process", "Median", "Against NumPy"], rows)


def one_model(model: Path, folder: Path) -> dict[str, float]:
    ready, built, given = folder / "ready", folder / "built", folder / "in.npy"
    lines = {
        "check": ["check", model, "--allow-host"],
        "estimate": ["estimate", model, "--allow-host"],
        "prepare": ["prepare", model, "--allow-host", "-o", ready],
        "build-loadable (prepared)": ["build-loadable", ready, "--target", "virtual", "-o", built],
        "inspect": ["inspect", built],
        "verify": ["verify", built],
    }
    times = {f"`{name}`": seconds("-m", "dla_toolkit", *line) for name, line in lines.items()}
    with dla_toolkit.Context(built) as context:
        np.save(given, np.zeros(context.inputs[0].shape, np.float32))
    times["`run`"] = seconds("-m", "dla_toolkit", "run", built, "--input", given, "-o", folder / "out.npz")
    with dla_toolkit.virtual.configured(arithmetic=False):
        opening = {"`Loadable.open`": lambda: dla_toolkit.Loadable.open(built)}
        opening["`Context`, opened and closed"] = lambda: dla_toolkit.Context(built).close()
        return times | side_by_side(opening, rounds=3)


def report() -> str:
    columns = []
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(one_model(zoo_file(name), Path(folder)))
    rows = [[label, *(duration(column[label]) for column in columns)] for label in columns[0]]
    return f"""## Commands

Start-up, in turns.

{start_up()}

One run of each command in FP16, start-up included. `verify` and `run` include the virtual DLA's arithmetic; opening a
context is timed without it, and includes reading and hashing the files.

{table(["", *MODELS], rows)}
"""
