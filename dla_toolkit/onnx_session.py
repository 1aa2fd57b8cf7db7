"""Opens ONNX Runtime sessions the same way everywhere: on the CPU, quiet, and without spinning."""

import os
from typing import Any

from dla_toolkit.errors import InputError
from dla_toolkit.system import online_cores
from dla_toolkit.system.problems import require_onnx_runtime

_FATAL_ONLY = 4
_FAULTY = [
    "ConvAddActivationFusion",  # It fuses a Conv into an Add even if the Conv's result is an output, and fails.
    "Pad_Fusion",  # It makes averages with unequal pads, which 1.23 miscounts.
]


def silence_telemetry() -> None:
    """Turn off ONNX Runtime's telemetry, whose threads also abort a forked child at its exit."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def import_onnxruntime() -> Any:
    """The `onnxruntime` module, loaded so that it works while CPU cores are off. Nothing may import it earlier."""
    silence_telemetry()
    require_onnx_runtime()
    import onnxruntime

    return onnxruntime


def open_session(
    model: bytes | str, *, threads: int | None = None, exact_qdq: bool = False, frugal: bool = False
) -> Any:
    """An ONNX Runtime session on the CPU.

    `model` is serialized or a path. `exact_qdq` keeps Q/DQ pairs from fusing into kernels that round otherwise.

    `frugal` does without a memory plan, which would hold every inner tensor twice from the second run on.
    """
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Left to itself it pins a thread to each core that it is shown, which need not be all that are on, or ours to use.
    options.intra_op_num_threads = threads or (len(os.sched_getaffinity(0)) if online_cores.partly_online() else 0)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_mem_pattern = not frugal
    if exact_qdq:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.disable_double_qdq_remover", "1")
    try:
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], disabled_optimizers=_FAULTY)
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise InputError(f"ONNX Runtime cannot load the model: {error}") from error
