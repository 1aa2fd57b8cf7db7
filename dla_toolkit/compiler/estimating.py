"""`estimate`: the time of a model, a prepared folder or a loadable, with no board and no calibration data."""

from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from dla_toolkit._util import files
from dla_toolkit._util.options import option_name
from dla_toolkit.compiler import io_formats, pipeline, prepared
from dla_toolkit.compiler.frontend import ModelSource
from dla_toolkit.compiler.frontend.pytorch import TorchModel, from_pytorch
from dla_toolkit.compiler.heads.rescaled import with_final_head
from dla_toolkit.compiler.ir.serialization import serialize
from dla_toolkit.compiler.options import ModelKeywords, ModelOptions
from dla_toolkit.compiler.plan import HostGraph, Plan
from dla_toolkit.compiler.quantize.mixed_precision.constraints import Fp16Constraints, with_fp16_set
from dla_toolkit.compiler.timing.host import host_ms
from dla_toolkit.compiler.timing.layers import hardware_layers
from dla_toolkit.compiler.timing.model import HardwareLayer
from dla_toolkit.compiler.timing.modules import Hardware, choose_hardware
from dla_toolkit.compiler.timing.report import Estimate, estimate_of
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.bundle import Loadable, is_loadable
from dla_toolkit.loadable.manifest import HostPart
from dla_toolkit.loadable.storage import manifest_path


def estimate(
    model: ModelSource | TorchModel | Loadable,
    *,
    example_inputs: Any = None,
    module: str | None = None,
    power_mode: str | None = None,
    clock_mhz: float | None = None,
    parameters: files.StrPath | None = None,
    **options: Unpack[ModelKeywords],
) -> Estimate:
    """Estimate how long `model` takes on a DLA core, and which layers take it. Nothing runs on a DLA.

    `model` is an ONNX file or model, a PyTorch model with its `example_inputs`, a folder from `prepare`, or a loadable.
    `parameters` is the file that a board's timing probes wrote.
    """
    if model is None:
        raise InputError("estimate needs an ONNX model, a prepared folder or a loadable.")
    hardware = choose_hardware(module, power_mode, clock_mhz, parameters)
    source, options = from_pytorch(model, example_inputs, options)
    if files.is_path(source):
        source = files.as_path(source, "model")
    if isinstance(source, Loadable) or (isinstance(source, Path) and is_built(source)):
        return _of_loadable(Loadable.open(source), hardware, options)
    if isinstance(source, Path) and source.is_dir():
        ready = prepared.load(source, options)
        return _of_plan(ready.plan, hardware_layers(ready.plan, ready.options), hardware)
    job = pipeline.run(pipeline.Compilation(source, ModelOptions.from_keywords(options)), until=pipeline.judge)
    layers = predicted_layers(job) if job.report or job.options.no_check else []
    pipeline.assemble(job)
    return _of_plan(with_final_head(job.float_plan), layers, hardware)


def predicted_layers(job: pipeline.Compilation) -> list[HardwareLayer]:
    """A judged model's hardware layers, with the precisions and formats that a build gives before it sees data."""
    plan = pipeline.predicted_plan(job)
    if job.options.precision == "int8":
        fp16 = Fp16Constraints(plan, job.options).asked()
        plan.parts = [with_fp16_set(part, index, fp16) for index, part in enumerate(plan.dla_graphs)]
    return hardware_layers(io_formats.choose_formats(plan, job.options), job.options)


def stored_layers(loadable: Loadable) -> list[HardwareLayer]:
    """The hardware layers that a loadable's manifest records, if any."""
    return [HardwareLayer.from_text(text) for text in loadable.manifest.hardware_layers] if loadable.manifest else []


def is_built(path: Path) -> bool:
    """Whether the path is a loadable, and not an ONNX file, which need not be named as one."""
    return is_loadable(path) and (path.is_dir() or path.suffix == ".dla" or files.exists(manifest_path(path)))


def _of_plan(plan: Plan, layers: list[HardwareLayer], hardware: Hardware) -> Estimate:
    hosts = [host_ms(serialize(part.model)) for part in plan.parts if isinstance(part, HostGraph)]
    return estimate_of(layers, hardware, plan.jetpack, hosts, plan.interface.task)


def _of_loadable(loadable: Loadable, hardware: Hardware, options: ModelKeywords) -> Estimate:
    for name in (name for name, value in options.items() if value is not None):
        raise InputError(
            f"{loadable.name} is already built, so {option_name(name)} cannot apply. Drop it.", option=name
        )
    if not (loadable.manifest and (layers := stored_layers(loadable))):
        raise InputError(
            f"{loadable.name} does not tell what its layers do: it has no manifest, or one from before `estimate`. "
            "Give the ONNX model or the prepared folder, or build it again."
        )
    parts = zip(loadable.manifest.parts, loadable.contents, strict=True)
    hosts = [host_ms(content) for part, content in parts if isinstance(part, HostPart)]
    return estimate_of(layers, hardware, loadable.manifest.build.jetpack, hosts, loadable.manifest.interface.task)
