"""Usage: builder.py version|cores|build FOLDER. The only code that calls TensorRT, which may crash: so it is a process.

FOLDER holds request.json, model.onnx and perhaps old.cache. It gains report.json, loadable and new.cache.
"""

from __future__ import annotations

import ctypes
import itertools
import json
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dla_toolkit.compiler.backends.tensorrt.process import BuilderReport, Request, WeakTyping

_PR_SET_PDEATHSIG = 1


def run(task: str, folder: Path, report: BuilderReport) -> None:
    try:
        import tensorrt as trt

        report["version"] = trt.__version__
    except Exception as error:
        report["detail"] = str(error)
        return
    if task != "version":
        report["stage"] = "start"
        logger = trt.Logger(trt.Logger.WARNING)
        try:
            builder = trt.Builder(logger)
        except (TypeError, RuntimeError) as error:
            report["detail"] = str(error)
            return
        report["cores"] = builder.num_DLA_cores
        if task == "build" and not (report["cores"] and build(trt, builder, logger, folder, report)):
            return
    report["stage"] = "done"


def build(trt: Any, builder: Any, logger: Any, folder: Path, report: BuilderReport) -> bool:
    request: Request = json.loads((folder / "request.json").read_bytes())
    if request["verbose"]:
        logger.min_severity = trt.Logger.VERBOSE
    report["stage"] = "parse"
    is_8 = trt.__version__.startswith("8.")
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH) if is_8 else 0)
    parser, model = trt.OnnxParser(network, logger), (folder / "model.onnx").read_bytes()
    if not parser.parse(model):
        report["detail"] = "\n".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        return False
    report["stage"] = "build"
    config = configure(trt, builder, request)
    if request["precisions"]:
        set_precisions(trt, network, config, request["precisions"])
    for tensor in edges(network):
        edge = request["edges"][tensor.name]
        tensor.allowed_formats = 1 << int(getattr(trt.TensorFormat, edge["format"]))
        if request["precisions"]:
            tensor.dtype = getattr(trt.DataType, edge["dtype"])
    cache = attach_timing_cache(config, folder / "old.cache")
    loadable = builder.build_serialized_network(network, config)
    if loadable is None:
        return False
    (folder / "loadable").write_bytes(loadable)
    if cache is not None:
        (folder / "new.cache").write_bytes(config.get_timing_cache().serialize())
    return True


def configure(trt: Any, builder: Any, request: Request) -> Any:
    """The builder's configuration for a standalone loadable.

    GPU_FALLBACK is never set. The core named here binds nothing: cuDLA chooses one when it loads the result.
    """
    config = builder.create_builder_config()
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = 0
    config.engine_capability = trt.EngineCapability.DLA_STANDALONE
    config.set_flag(trt.BuilderFlag.DIRECT_IO)
    if request["sparse"]:
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    for pool, size in request["pools"].items():
        config.set_memory_pool_limit(getattr(trt.MemoryPoolType, pool), size)
    return config


def set_precisions(trt: Any, network: Any, config: Any, precisions: WeakTyping) -> None:
    config.set_flag(trt.BuilderFlag.FP16)
    if not precisions["int8"]:
        return
    config.set_flag(trt.BuilderFlag.INT8)
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    tensors = {tensor.name: tensor for tensor in [*edges(network), *(t for layer in layers for t in outputs(layer))]}
    ranges = precisions["ranges"]
    for name, limit in ranges.items():
        if name not in tensors or not tensors[name].set_dynamic_range(-limit, limit):
            raise RuntimeError(f"TensorRT did not take the INT8 range of tensor {name!r}")
    for layer, following in itertools.pairwise(layers):
        # The parser ends a Softmax with a Shuffle. The tensor between them has no ONNX name, and the same numbers.
        if layer.type == trt.LayerType.SOFTMAX and (limit := ranges.get(following.get_output(0).name, 0.0)):
            layer.get_output(0).set_dynamic_range(-limit, limit)
    for layer in pinned_layers(trt, layers, precisions["made_in_fp16"]):
        layer.precision = trt.DataType.HALF
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)


def pinned_layers(trt: Any, layers: list[Any], made_in_fp16: dict[str, bool]) -> Iterator[Any]:
    """The TensorRT layers that must run in FP16.

    The parser may make several layers of one node, under other names. The last of them gives the node's output.
    """
    is_pinned = False
    for layer in reversed(layers):
        output = layer.get_output(0)
        is_pinned = made_in_fp16.get(output.name, is_pinned)
        if is_pinned and layer.type != trt.LayerType.CONSTANT and output.dtype == trt.DataType.FLOAT:
            yield layer


def attach_timing_cache(config: Any, path: Path) -> Any:
    """The cache, which must outlive the build; None if there is none, or TensorRT does not accept it."""
    cache = config.create_timing_cache(path.read_bytes()) if path.exists() else None
    return cache if cache is not None and config.set_timing_cache(cache, False) else None


def edges(network: Any) -> list[Any]:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    return inputs + [network.get_output(index) for index in range(network.num_outputs)]


def outputs(layer: Any) -> list[Any]:
    return [layer.get_output(index) for index in range(layer.num_outputs)]


def main(task: str, folder: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # A build must not outlive a caller that is killed.
    report: BuilderReport = {"stage": "import", "version": "", "cores": 0, "detail": ""}
    run(task, Path(folder), report)
    Path(folder, "report.json").write_text(json.dumps(report))
    os._exit(0)  # All is written, so the libraries' exit handlers could only do harm.


if __name__ == "__main__":
    main(*sys.argv[1:])
