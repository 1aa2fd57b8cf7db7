"""The zoo's estimated times beside those of the loadables that an earlier commit prepares."""

import io
import logging
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import dla_toolkit
from benchmarks.places import ROOT, ZOO, zoo_file
from benchmarks.timing import table
from benchmarks.zoo import CLASSIFIERS, WITH_HOST_TAIL

BASELINE = "d5848e2"
PRECISIONS = ("int8", "fp16")
_KEPT = ZOO.parent / f"prepared-by-{BASELINE}"
_PREPARE = """
import sys, numpy, onnx, dla_toolkit
model, precision, output = sys.argv[1:]
shape = onnx.load(model, load_external_data=False).graph.input[0].type.tensor_type.shape
noise = numpy.random.default_rng(0).random([side.dim_value for side in shape.dim], numpy.float32)
int8 = dict(calibration_data=noise, repair=False) if precision == "int8" else {}
dla_toolkit.prepare(model, output, precision=precision, allow_host=True, jetpack="6.2", **int8)
"""


def _prepared_by_baseline(name: str, precision: str) -> Path:
    """Its source comes from git, and runs on this environment's libraries."""
    folder = _KEPT / f"{name}.{precision}"
    if not folder.exists():
        _KEPT.mkdir(exist_ok=True)
        archive = subprocess.check_output(["git", "archive", BASELINE, "dla_toolkit"], cwd=ROOT)
        with tempfile.TemporaryDirectory() as source, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(source, filter="data")
            # Without `site`, an editable install cannot put today's package in its place.
            command = [sys.executable, "-S", "-c", _PREPARE, zoo_file(name), precision, folder]
            subprocess.run(command, check=True, cwd=source, env={"PYTHONPATH": os.pathsep.join([source, *sys.path])})
    return folder


def _times(name: str, precision: str) -> tuple[float, float]:
    board = {"module": "agx-orin-64gb", "power_mode": "MAXN"}
    before = dla_toolkit.estimate(_prepared_by_baseline(name, precision), **board)
    now = dla_toolkit.estimate(zoo_file(name), precision=precision, allow_host=True, jetpack="6.2", **board)
    return before.dla_ms, now.dla_ms


def report() -> str:
    logging.getLogger("dla_toolkit").setLevel(logging.ERROR)
    times = {name: [_times(name, each) for each in PRECISIONS] for name in CLASSIFIERS + WITH_HOST_TAIL}
    rows = [
        (name, *(cell for before, now in pairs for cell in (f"{before:.2f}", f"{now:.2f}", f"{before / now:.2f}x")))
        for name, pairs in times.items()
    ]
    ratios = [[before / now for before, now in column] for column in zip(*times.values(), strict=True)]
    for label, summary in (("Geometric mean", statistics.geometric_mean), ("Least", min)):
        rows.append((label, *(cell for each in ratios for cell in ("", "", f"**{summary(each):.2f}x**"))))
    header = ("Model", *(cell for each in PRECISIONS for cell in (f"{each.upper()} before", "Now", "Gain")))
    return (
        "## What compiling for time gains\n\n"
        "**These are estimates, not times measured on a DLA**, in milliseconds on one core of an AGX Orin at MAXN, "
        f'by the model that the compiler also chooses by. "Before" is what commit {BASELINE} prepares, with its '
        "`dla_linear` inputs. Neither side has the changes that calibration data can bring for accuracy.\n\n"
        + table(header, rows)
    )
