"""What INT8 costs trained models in their own tasks, beside ONNX Runtime's quantizer and AIMET."""

import logging
import subprocess

from benchmarks.places import ZOO_PYTHON
from benchmarks.quantization import pictures, tasks
from benchmarks.timing import table

_HEADER = ("Model", "Metric", "Float", "ONNX Runtime", "AIMET", "Ours", "Our agreement", "Confidence shift", "Time")


def row(name, case):
    loadable, ours, _ = tasks.ours(case)
    peers = [tasks.theirs(case, loadable, quantize) for quantize in (tasks.onnx_runtime, tasks.aimet)]
    return (
        name,
        ours.metric,
        f"{ours.float:.1f}",
        *(f"{each.difference:+.2f}" if each is not None else "failed" for each in peers),
        f"{ours.difference:+.2f} ({ours.interval[0]:+.1f} to {ours.interval[1]:+.1f})",
        *tasks.figures(loadable, ours),
    )


def report() -> str:
    if subprocess.run([ZOO_PYTHON, "-c", "import aimet_onnx"], check=False).returncode:
        raise SystemExit("AIMET is not in the zoo's environment: run make benchmarks")
    logging.getLogger("dla_toolkit").setLevel(logging.ERROR)
    tuned, kept_out = (
        table(_HEADER, (row(name, case) for name, case in cases.items() if case.model))
        for cases in (tasks.TUNED_ON, tasks.KEPT_OUT)
    )
    return f"""## INT8 by the task

Differences from float, in points, of default builds on the virtual DLA, each with its 95% interval. All calibrate on
{pictures.SAMPLES} pictures and are scored on others: 128 of COCO's, the 100 of those that have masks, crops of the
people in them, or 936 of ImageNet's. A model with no labels there is scored by [agreement](evaluating.md#agreement),
which for depth is the error in percent of its range, and for features the cosine in hundredths. ONNX Runtime (MinMax,
convolutions only) and AIMET (`tf_enhanced`) keep the decoding in float and tie no ranges. Time is estimated, against
plain INT8. A gain over float is chance, or a bias that happens to suit these labels.

{tuned}

These took no part in choosing any method or constant of the quantizer:

{kept_out}"""
