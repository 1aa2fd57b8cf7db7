"""Fits each stock model, proves it, and runs it through the virtual DLA in FP16."""

import logging
from dataclasses import dataclass
from pathlib import Path

from benchmarks.places import zoo_file
from benchmarks.timing import table
from dla_toolkit import Context
from dla_toolkit.compiler import pipeline
from dla_toolkit.compiler.backends import VirtualBackend
from dla_toolkit.compiler.execute.session import OrtSession
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.report import FitRecord
from dla_toolkit.compiler.validate.equivalence import EquivalenceRecord
from dla_toolkit.compiler.validate.reference import original_model
from dla_toolkit.data.synthetic import example_inputs
from dla_toolkit.measure import sqnr_db

CLASSIFIERS = (
    "alexnet",
    "densenet121",
    "efficientnet_b0",
    "mobilenet_v2",
    "mobilenet_v3_large",
    "regnet_y_400mf",
    "resnet18",
    "resnet50",
    "resnext50_32x4d",
    "shufflenet_v2_x1_0",
    "squeezenet1_1",
)
WITH_GELU = ("fasternet_t0",)
WITH_HOST_TAIL = ("fcn_resnet50", "lraspp_mobilenet_v3_large", "yolov5n", "yolov8n", "yolo11n")
BY_ULTRALYTICS = ("yolo26n", "yolov8n-seg", "yolov8n-pose")
"""Exported by `YOLO.export` itself. They need the host too."""


@dataclass
class Result:
    loadables: int
    host_parts: int
    fit: FitRecord
    proof: EquivalenceRecord
    fp16_db: float


def measure(path: Path, *, allow_host: bool) -> Result:
    options = ModelOptions(allow_host=allow_host, jetpack="6.2")
    job = pipeline.run(pipeline.Compilation(path, options, backend=VirtualBackend()))
    plan = job.plan
    (feeds,) = example_inputs(plan.interface, 1, seed=1)
    with Context(job.loadable, device="virtual") as context:
        actual = context.submit(feeds)
    expected = OrtSession(original_model(path, options))(feeds).values()
    fp16_db = min(map(sqnr_db, expected, actual if len(expected) > 1 else [actual]))
    loadables = len(plan.dla_graphs)
    return Result(loadables, len(plan.parts) - loadables, job.records.fit, job.records.equivalence, fp16_db)


def _row(name: str) -> tuple[object, ...]:
    result = measure(zoo_file(name), allow_host=name in WITH_HOST_TAIL + BY_ULTRALYTICS)
    fit, float32_db = result.fit, result.proof.outputs_db
    return (
        name,
        result.loadables,
        result.host_parts,
        f"{fit.dla_mac_fraction:.3%}",
        fit.verdict + "".join(f", `{rule}`" for rule in fit.uncertain_rules),
        f"{fit.added_macs / fit.macs:+.2%}",
        f"{fit.added_layers:+}",
        "identical" if float32_db == float("inf") else f"{float32_db:.0f} dB",
        f"{result.fp16_db:.0f} dB",
    )


def report() -> str:
    logging.getLogger("dla_toolkit").setLevel(logging.ERROR)
    header = (
        "Model",
        "Loadables",
        "Host parts",
        "MACs on DLA",
        "Verdict",
        "Added MACs",
        "Added layers",
        "float32",
        "FP16",
    )
    return (
        "## Stock models\n\n"
        "Unedited PyTorch exports, fitted for JetPack 6.2 in FP16; the segmenters and detectors with `--allow-host`. "
        "Verdicts are predictions. The last two columns compare the output with the original's in ONNX Runtime, on "
        "synthetic input: of the prepared model, and of `Context.submit` on the virtual DLA. Only ResNet-18 and "
        "ResNet-50 are trained.\n\n"
        "Targets: each classifier is one loadable with no host part; each other model has a host tail, one loadable "
        "(and one for each attention) and 98% of its multiply-accumulates (MACs) on DLA; "
        "under 10% added MACs; 80 dB in float32, or "
        "float32's own noise where that is more.\n\n"
        + table(header, map(_row, CLASSIFIERS + WITH_GELU + WITH_HOST_TAIL + BY_ULTRALYTICS))
    )
