"""Time and memory of INT8 calibration, beside ONNX Runtime's Percentile calibrator. Each job has its own process."""

import logging
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.places import zoo_file
from benchmarks.quantization import photos
from benchmarks.quantization.models import trained_model
from benchmarks.timing import duration, table

FEW, SOME, MANY = 48, 100, 500
DEFAULT = 64


def _ours(name, count, repair):
    from dla_toolkit.compiler import pipeline
    from dla_toolkit.compiler.options import ModelOptions
    from dla_toolkit.compiler.quantize.quantizer import Quantizer

    logging.getLogger("dla_toolkit").setLevel(logging.ERROR)
    options = ModelOptions(precision="int8", calibration_data=photos.crops(photos.CALIBRATION, count), repair=repair)
    plan = pipeline.run(pipeline.Compilation(trained_model(name), options), until=pipeline.set_io_precisions).plan
    return _measured(lambda: Quantizer(plan, options, {}).run())


def _theirs(name, count):
    from benchmarks.quantization import peer

    return _measured(lambda: peer.calibrate(trained_model(name), photos.crops(photos.CALIBRATION, count)))


def _build(model, side):
    from dla_toolkit import build_loadable

    logging.getLogger("dla_toolkit").setLevel(logging.ERROR)
    coarse = np.random.default_rng(0).random((DEFAULT, 1, 3, side // 16, side // 16), np.float32)
    pictures = (each.repeat(16, axis=2).repeat(16, axis=3) for each in coarse)
    options = {"calibration_data": pictures, "allow_host": True, "accept_loss": True}
    return _measured(lambda: build_loadable(model, target="virtual", precision="int8", **options))


def _build_row(name, side):
    model = zoo_file(name)
    (seconds, mib), weights = _apart(_build, model, side), model.stat().st_size >> 20
    return name, duration(seconds), f"{mib} MiB", f"{weights} MiB", f"{mib / weights:.1f}x"


def _measured(job):
    """Seconds, and the process's peak memory in MiB."""
    start = time.perf_counter()
    job()
    return time.perf_counter() - start, int(
        re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    ) >> 10


def _apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report() -> str:
    rows = []
    for name, count, jobs in (
        ("resnet50", FEW, [(FEW, False), (FEW, True)]),
        ("resnet18", SOME, [(SOME, False), (MANY, False), (SOME, True), (MANY, True)]),
    ):
        their_s, their_mib = _apart(_theirs, name, count)
        rows.append((name, "ONNX Runtime, Percentile", count, duration(their_s), "", f"{their_mib} MiB", ""))
        for our_count, repair in jobs:
            seconds, mib = _apart(_ours, name, our_count, repair)
            ratio = f"{seconds / their_s:.2f}x" if our_count == count else ""
            method = "ours, default" if repair else "ours, `--no-repair`"
            rows.append((name, method, our_count, duration(seconds), ratio, f"{mib} MiB", f"{mib / their_mib:.2f}x"))
    builds = table(
        ("Model", "Time", "Peak memory", "Weights", "Ratio"), map(_build_row, ("yolov8n", "alexnet"), (640, 224))
    )
    header = ("Model", "Method", "Images", "Time", "Against ONNX Runtime", "Peak memory", "Against ONNX Runtime")
    return f"""## INT8 calibration time and memory

ONNX Runtime's time is that of its calibrator alone. Ours runs from the fitted float model to the finished Q/DQ one.
Both use all cores. Memory is the whole process's peak. That calibrator keeps every tensor of every image, so it is
given {SOME} images at most, and our memory at {MANY} is set against its memory at {SOME}.

Targets: `--no-repair` in half the time and, at {MANY} images, a quarter of the memory; the default in five times the
time on ResNet-50.

{table(header, rows)}

Whole default builds from {DEFAULT} pictures of coarse noise, with untrained weights. Targets: YOLOv8n within 3 minutes,
and a large model in under 6 times the memory of its weights. A small model's memory goes to the samples' activations.

{builds}"""
