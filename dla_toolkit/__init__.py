"""Build and run models for the DLA cores of NVIDIA Jetson Orin.

Names load on first use, so that importing the package costs nothing and running a loadable never imports the compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dla_toolkit.errors import *  # noqa: F403

if TYPE_CHECKING:
    from dla_toolkit.bench.benchmark import bench_loadable as bench_loadable
    from dla_toolkit.bench.suite.results import merge_results as merge_results
    from dla_toolkit.bench.suite.runner import list_suite as list_suite
    from dla_toolkit.bench.suite.runner import run_suite as run_suite
    from dla_toolkit.bench.sweeps import sweep as sweep
    from dla_toolkit.building import build_loadable as build_loadable
    from dla_toolkit.compiler.api import check as check
    from dla_toolkit.compiler.api import prepare as prepare
    from dla_toolkit.compiler.estimating import estimate as estimate
    from dla_toolkit.data.frame import Frame as Frame
    from dla_toolkit.doctor.diagnosis import diagnose as diagnose
    from dla_toolkit.evaluate.evaluation import evaluate_loadable as evaluate_loadable
    from dla_toolkit.inference_session import InferenceSession as InferenceSession
    from dla_toolkit.loadable.bundle import Loadable as Loadable
    from dla_toolkit.loadable.inspection import inspect_loadable as inspect_loadable
    from dla_toolkit.loadable.preprocess import Preprocess as Preprocess
    from dla_toolkit.onnx_session import import_onnxruntime as import_onnxruntime
    from dla_toolkit.packing import pack as pack
    from dla_toolkit.packing import unpack as unpack
    from dla_toolkit.predict.predictor import Predictor as Predictor
    from dla_toolkit.remote.client import Remote as Remote
    from dla_toolkit.remote.client import install_remote as install_remote
    from dla_toolkit.runtime.context import Context as Context
    from dla_toolkit.runtime.pool import Pool as Pool
    from dla_toolkit.runtime.run_files import run_loadable as run_loadable
    from dla_toolkit.tasks.results import Classification as Classification
    from dla_toolkit.tasks.results import Detections as Detections
    from dla_toolkit.tasks.results import Segmentation as Segmentation
    from dla_toolkit.verify.layers import explain_layers as explain_layers
    from dla_toolkit.verify.verification import verify_loadable as verify_loadable

__version__ = "0.1.0"

_MODULE_OF = {
    "Classification": "tasks.results",
    "Context": "runtime.context",
    "Detections": "tasks.results",
    "Frame": "data.frame",
    "InferenceSession": "inference_session",
    "Loadable": "loadable.bundle",
    "Pool": "runtime.pool",
    "Predictor": "predict.predictor",
    "Preprocess": "loadable.preprocess",
    "Remote": "remote.client",
    "Segmentation": "tasks.results",
    "bench_loadable": "bench.benchmark",
    "build_loadable": "building",
    "check": "compiler.api",
    "diagnose": "doctor.diagnosis",
    "estimate": "compiler.estimating",
    "evaluate_loadable": "evaluate.evaluation",
    "explain_layers": "verify.layers",
    "import_onnxruntime": "onnx_session",
    "inspect_loadable": "loadable.inspection",
    "install_remote": "remote.client",
    "list_suite": "bench.suite.runner",
    "merge_results": "bench.suite.results",
    "pack": "packing",
    "prepare": "compiler.api",
    "run_loadable": "runtime.run_files",
    "run_suite": "bench.suite.runner",
    "sweep": "bench.sweeps",
    "unpack": "packing",
    "verify_loadable": "verify.verification",
}
if not TYPE_CHECKING:  # Type checkers take the imports above for the public names.
    __all__ = [*(name for name in globals() if name.endswith("Error")), *_MODULE_OF]


def __getattr__(name: str) -> Any:
    if name in ("cuda", "ultralytics", "virtual"):
        return import_module(f"{__name__}.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_OF})
