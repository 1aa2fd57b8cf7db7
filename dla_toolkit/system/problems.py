"""What can be wrong with a Jetson's libraries, in words."""

import functools
import shlex
import sys
from dataclasses import dataclass

from dla_toolkit._util.children import run_child
from dla_toolkit.errors import MachineError
from dla_toolkit.system import cuda_version, find_library, is_container, online_cores

_CUDLA = "libcudla.so.1"
_DRIVER_PACKAGE = {
    "libcuda.so.1": "nvidia-l4t-cuda",
    "libnvcudla.so": "nvidia-l4t-cuda",
    "libnvdla_compiler.so": "nvidia-l4t-dla-compiler",
    "libnvdla_runtime.so": "nvidia-l4t-core",
    "libnvscibuf.so.1": "nvidia-l4t-nvsci",
    "libnvscisync.so.1": "nvidia-l4t-nvsci",
}

# Opens and runs a model of one Relu. Some releases import well, and abort only then.
_TRY_ONNX_RUNTIME = """
import numpy, onnxruntime
model = bytes.fromhex(
    "08083a330a0c0a0178120179220452656c751201675a0f0a0178120a0a08080112040a020801"
    "620f0a0179120a0a08080112040a02080142040a00100d"
)
onnxruntime.InferenceSession(model, None, ["CPUExecutionProvider"]).run(None, {"x": numpy.ones(1, "float32")})
"""
_PRELOAD = "from dla_toolkit.system import online_cores; online_cores.preload_extension()"
_TURN_CORES_ON = (
    "Turn every core on until the next boot: echo 1 | sudo tee /sys/devices/system/cpu/cpu*/online. Or choose a power "
    "mode that has them all: sudo nvpmodel -m 3, which may reboot, and raises the power budget."
)


@dataclass(frozen=True)
class Problem:
    """Something wrong with this machine. `code` is stable, for scripts; docs/board.md lists the codes."""

    code: str
    cause: str
    cure: str


@functools.cache
def require_onnx_runtime() -> None:
    """Readies ONNX Runtime for import: makes it work with CPU cores off, or raises in place of an abort."""
    if problem := onnx_runtime_problem():
        raise MachineError(f"{problem.cause} {problem.cure}")
    online_cores.preload_extension()


def onnx_runtime_problem() -> Problem | None:
    """The problem, if ONNX Runtime crashes with CPU cores off. A child tries it as this process loads it."""
    if not (online := online_cores.partly_online()):
        return None
    too_early = "onnxruntime" in sys.modules and not online_cores.preload_extension()
    child = run_child("-c", _TRY_ONNX_RUNTIME if too_early else _PRELOAD + _TRY_ONNX_RUNTIME)
    if child.status >= 0:
        return None
    import_later = "It was imported too early for us to prevent that: call dla_toolkit.import_onnxruntime() first."
    return Problem(
        "cpus-offline",
        f"ONNX Runtime {child.death(' in a trial')}, with only CPU cores {online} on. Building from ONNX and running "
        "host parts need it; a whole loadable runs without it.",
        import_later if too_early else _TURN_CORES_ON,
    )


def cudla_library_problem() -> Problem | None:
    """The problem, if libcudla is missing or empty. TensorRT needs it too, but its packages do not bring it."""
    path = find_library(_CUDLA)
    if path and path.stat().st_size:
        return None
    package = f"libcudla-{(cuda_version() or 'X.Y').replace('.', '-')}"
    where = "It belongs to the CUDA toolkit, so the image must bring it" if is_container() else "Run"
    cause = f"{_CUDLA}, which both building and running need, is {'empty' if path else 'missing'}."
    return Problem("no-cudla", cause, f"{where}: sudo apt install {package} && sudo ldconfig")


def cudla_hidden_problem() -> Problem:
    """The problem of a libcudla that is in the toolkit's folder but not on the loader's path."""
    path = find_library(_CUDLA)
    assert path
    return Problem(
        "cudla-hidden",
        f"TensorRT needs {_CUDLA}, but the dynamic loader does not find {path}.",
        f"Run: echo {shlex.quote(str(path.parent))} | sudo tee /etc/ld.so.conf.d/cudla.conf && sudo ldconfig",
    )


def library_problem(name: str) -> Problem | None:
    """The problem, if one of the driver's libraries is missing or empty. A container gets them from its host."""
    path, install = find_library(name), f"sudo apt install --reinstall {_DRIVER_PACKAGE[name]}"
    if path and path.stat().st_size:
        return None
    is_compiler = name == "libnvdla_compiler.so"
    if path:
        cause = f"{path} is empty, as a container shows a library that its host lacks."
        return Problem("empty-library", cause, f"On the host: {install}; then start a new container.")
    cure = f"Run: {install}"
    if is_container():
        cure = f"Start the container with --runtime nvidia (--gpus is not enough). If it was, on the host: {install}"
    if is_compiler:
        return Problem("no-dla-compiler", f"{name}, the DLA compiler that TensorRT loads, is missing.", cure)
    return Problem("no-driver-library", f"The driver's {name} is missing.", cure)
