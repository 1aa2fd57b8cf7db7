"""What each of the quantizer's methods and main constants is worth: the same builds, with one left out."""

import logging
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np

from benchmarks.quantization import tasks
from benchmarks.timing import table
from dla_toolkit.compiler.quantize.equalization.factors import FIXED, channel_classes

DETECTORS = ("YOLOv5n at 320", "YOLOX-nano")
MODELS = (*DETECTORS, "TCMonoDepth")


def _all_fixed(part):
    return {value: np.full_like(numbers, FIXED) for value, numbers in channel_classes(part).items()}


def _nothing(*_, **__):
    return ()


WITHOUT = {
    "Nothing": (None, None, MODELS),
    "Weighting by the task": (
        "objective.weighting.weighting_for",
        lambda *_: mock.Mock(names=(), weights=lambda _: {}),
        DETECTORS,
    ),
    "Errors that add up over an object": ("calibration.sensitivity._record_coherent", _nothing, DETECTORS),
    "Care for crowded histogram bins": ("calibration.range_search._CROWDED_BIN", 1.0, MODELS),
    "Four fifths of the price of risk": ("calibration.range_search._RISK_PRICE", 0.05, MODELS),
    "Equalization": ("calibration.range_selector.channel_classes", _all_fixed, MODELS),
    "Output rescaling": ("calibration.range_selector.output_rescalings", _nothing, DETECTORS),
    "Restructuring": ("mixed_precision.upgrades.Ladder._restructurings", _nothing, DETECTORS),
    "Channel splitting": ("mixed_precision.upgrades.Ladder._splits", _nothing, MODELS),
    "Its dither": ("recipe.dithers", lambda *_: {}, MODELS),
    "Reconstruction, with GPTQ in its place": ("repair.is_reconstructible", _nothing, MODELS),
    "Its mask for activations": ("weights.sequential._passing", lambda _, x: np.ones_like(x), MODELS),
    "Its choice of positions by importance": ("weights.sequential._EVEN_SHARE", 1.0, DETECTORS),
    "Its maps under 28x28": ("weights.sequential._LEAST_MAP_TO_FIT_FOR_MAPS", 28 * 28, MODELS),
    "Confidence correction": ("repair.FiringCells", _nothing, DETECTORS),
    "Its mirrored samples": ("weights.confidence._mirrored", lambda samples, _: samples, DETECTORS),
}
"""The name to replace, what replaces it, and the models that it bears on."""


def cell(method, model):
    name, replacement, models = WITHOUT[method]
    if model not in models:
        return ""
    logging.getLogger("dla_toolkit").setLevel(logging.ERROR)
    with mock.patch(f"dla_toolkit.compiler.quantize.{name}", replacement) if name else mock.patch.dict({}):
        loadable, evaluation, _ = tasks.ours(tasks.TUNED_ON[model], accept_loss=True)
    return ", ".join(filter(None, tasks.figures(loadable, evaluation)[:2]))


def report() -> str:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each core has a build of its own.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        cells = {method: [pool.submit(cell, method, model) for model in MODELS] for method in WITHOUT}
        rows = [(method, *(each.result() for each in row)) for method, row in cells.items()]
    return f"""## What each INT8 method is worth

Default builds, as in [INT8 by the task](../docs/performance.md#int8-by-the-task), each without one method. A cell gives
the agreement's difference from float, and a detector's shift in confidence. It is empty where the method does not
apply. Any change to the ranges rounds every value anew, so small differences are partly chance.

{table(("Left out", *MODELS), rows)}"""
