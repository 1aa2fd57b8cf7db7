"""What each of the quantizer's methods is worth: the same builds, with one left out."""

import logging
from unittest import mock

import numpy as np

from benchmarks.quantization import tasks
from benchmarks.timing import table

MODELS = ("YOLOv5n at 320", "YOLOX-nano")


def _replaced(name, value):
    return mock.patch(f"dla_toolkit.compiler.{name}", value)


WITHOUT = {
    "Nothing": mock.patch.dict({}),
    "Weighting by the task": _replaced(
        "quantize.objective.weighting.weighting_for", lambda *_: mock.Mock(names=(), weights=lambda _: {})
    ),
    "Output rescaling": _replaced("quantize.calibration.range_search.output_rescalings", lambda *_: ()),
    "Errors that add up": _replaced("quantize.calibration.sensitivity._record_coherent", lambda *_: None),
    "Upgrades": _replaced("cost.MOST_TIME_FOR_ACCURACY", 1.0),
    "Reconstruction": _replaced("quantize.repair.is_reconstructible", lambda *_: False),
    "Its mask for activations": _replaced("quantize.weights.sequential._passing", lambda _, x: np.ones_like(x)),
    "Confidence correction": _replaced("quantize.repair.FiringCells", lambda *_: None),
}


def cell(method, model):
    with WITHOUT[method]:
        loadable, evaluation, _ = tasks.ours(tasks.TUNED_ON[model], accept_loss=True)
    return ", ".join(tasks.figures(loadable, evaluation)[:2])


def report() -> str:
    logging.getLogger("dla_toolkit").setLevel(logging.ERROR)
    rows = ((method, *(cell(method, model) for model in MODELS)) for method in WITHOUT)
    return f"""## What each INT8 method is worth

The builds above, each without one method: the agreement's difference from float, and the shift in confidence.

{table(("Left out", *MODELS), rows)}"""
