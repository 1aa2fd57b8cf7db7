"""The compiler's entry points: `check`, `prepare`, and the compiling behind `build_loadable`."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from dla_toolkit._util import files
from dla_toolkit.compiler import pipeline, prepared
from dla_toolkit.compiler.backends.base import Backend
from dla_toolkit.compiler.backends.tensorrt import BuilderError
from dla_toolkit.compiler.estimating import predicted_layers
from dla_toolkit.compiler.frontend import ModelSource
from dla_toolkit.compiler.frontend.pytorch import TorchModel, from_pytorch
from dla_toolkit.compiler.options import ModelKeywords, ModelOptions
from dla_toolkit.compiler.pipeline import Compilation
from dla_toolkit.compiler.report import CheckReport
from dla_toolkit.compiler.timing.layers import hardware_layers
from dla_toolkit.compiler.timing.model import HardwareLayer
from dla_toolkit.compiler.timing.modules import choose_hardware
from dla_toolkit.compiler.timing.report import time_range
from dla_toolkit.compiler.verdict import with_our_remedies
from dla_toolkit.errors import InputError
from dla_toolkit.loadable import bundle
from dla_toolkit.loadable.bundle import Loadable

log = logging.getLogger(__name__)


def check(
    model: ModelSource | TorchModel,
    *,
    example_inputs: Any = None,
    as_is: bool = False,
    **options: Unpack[ModelKeywords],
) -> CheckReport:
    """Predict whether `model` fits DLA: after our rewrites, or `as_is`. Needs no board and no calibration data.

    `model` is an ONNX file, its bytes, a model in memory, or a PyTorch model with its `example_inputs`.
    """
    if model is None:
        raise InputError("check needs a model: an ONNX file, its bytes, or a model in memory.")
    source, options = from_pytorch(model, example_inputs, options)
    judged = dataclasses.replace(ModelOptions.from_keywords(options), no_check=False)
    job = pipeline.run(Compilation(source, judged, as_is), until=pipeline.judge)
    findings, time = job.report.findings, None
    if job.report.fits_with_host and not as_is:
        with contextlib.suppress(InputError):  # Precisions that a build would refuse have no time.
            time = time_range(predicted_layers(job), choose_hardware())
    if as_is and findings:
        job.as_is = False
        pipeline.partition(job)
        findings = list(with_our_remedies(findings, job.partitioning))
    return dataclasses.replace(job.report, as_is=as_is, findings=findings, time=time)


def prepare(
    model: ModelSource | TorchModel | None,
    output: files.StrPath,
    *,
    example_inputs: Any = None,
    **options: Unpack[ModelKeywords],
) -> Path:
    """Rewrite, split and quantize `model` into the folder `output`, which `build_loadable` takes with no options."""
    folder = files.as_path(output, "folder")
    source, options = from_pytorch(model, example_inputs, options)
    job = Compilation(source, ModelOptions.from_keywords(options))
    prepared.check_destination(folder, [model, job.options.calibration_data, job.options.calibration_cache])
    ready = pipeline.run(job, until=pipeline.store_examples).prepared
    prepared.save(ready, folder)
    announce_time(hardware_layers(ready.plan, ready.options))
    return folder


def announce_time(layers: list[HardwareLayer]) -> None:
    log.info("It takes %s.", time_range(layers, choose_hardware()).line)


def compile_model(
    model: ModelSource | None,
    output: files.StrPath | None,
    backend: Backend,
    jetpack: str | None,
    options: ModelKeywords,
) -> Loadable:
    """The loadable, not yet saved at `output`. `jetpack` is that of the backend's machine."""
    backend.describe()  # Without a TensorRT, fail before calibrating for minutes.
    destination = None if output is None else Path(output)
    try:
        if isinstance(model, Path) and model.is_dir():
            ready = prepared.load(model, options)
            ready.plan.jetpack = jetpack or ready.plan.jetpack
            return pipeline.resume(ready, backend, destination).loadable
        return pipeline.build(model, ModelOptions.from_keywords(options), backend, jetpack, destination)
    except BuilderError:
        if output is not None and (kept := bundle.set_aside(Path(output))):
            log.warning("So that it cannot pass for this build, the earlier %s is now %s.", output, kept)
        raise
