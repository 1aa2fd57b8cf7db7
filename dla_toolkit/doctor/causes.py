"""Why a Jetson cannot run a loadable. The driver decides whether it can; files only say why not."""

import os
from importlib import metadata
from pathlib import Path

from dla_toolkit import system
from dla_toolkit.doctor.probe import Drivers
from dla_toolkit.system.problems import Problem, cudla_library_problem, library_problem

_FIRST_CUDA_PYTHON = (12, 6, 1)  # The first with `cuda.bindings`.
_KERNEL_LOG = "`sudo dmesg | grep -i nvdla` shows what the kernel's driver made of the cores."


def cuda_python_version() -> str | None:
    """The version of cuda-bindings or, up to 12.6, of cuda-python, which then held the driver API."""
    names = ("cuda-bindings", "cuda-python")
    return next((found.version for name in names for found in metadata.distributions(name=name)), None)


def cudla_problems(drivers: Drivers) -> list[Problem]:
    if drivers.cores:
        return []
    device = _device_problem()
    if device and device.code == "no-dla":
        return [device]
    libraries = [cudla_library_problem(), *map(library_problem, ("libnvcudla.so", "libnvdla_runtime.so"))]
    cause = drivers.cudla_error or "cuDLA counts no core."
    unexplained = Problem("driver-failed", f"{cause} Its libraries and device nodes are in place.", _KERNEL_LOG)
    return list(filter(None, [device, *libraries])) or [unexplained]


def standalone_problems(drivers: Drivers) -> list[Problem]:
    if not drivers.nvsci_error:
        return []
    libraries = map(library_problem, ("libnvscibuf.so.1", "libnvscisync.so.1"))
    cure = "Match the libraries to the kernel's L4T release, then run: sudo ldconfig"
    return list(filter(None, libraries)) or [Problem("driver-failed", drivers.nvsci_error, cure)]


def hybrid_problems(drivers: Drivers) -> list[Problem]:
    driver = None if drivers.cuda else library_problem("libcuda.so.1")
    return list(filter(None, [driver, _cuda_python_problem(drivers)]))


def _device_problem() -> Problem | None:
    nodes, cores = system.dla_device_nodes(), system.kernel_dla_cores()
    if closed := [node for node in nodes if not os.access(node, os.R_OK | os.W_OK)]:
        group = _group(closed[0])
        cure = f"Run `sudo usermod -aG {group} $USER`, and log in again."
        if system.is_container():
            cure = f"Start the container with --group-add {group}."
        return Problem("no-permission", f"This user may not open {closed[0]}.", cure)
    if nodes:
        return None
    # A container that hides the board's devices altogether says nothing about its cores.
    if not cores and (system.read_board().chip or not system.is_container()):
        return Problem(
            "no-dla",
            "This board has no DLA: neither cuDLA nor the kernel finds a core.",
            f"AGX Orin and Orin NX have DLA; Orin Nano and Thor do not. If this is one that has, {_KERNEL_LOG}",
        )
    cause = "The device nodes /dev/nvhost-ctrl-nvdla* are missing."
    if system.is_container():
        cure = "Start the container with --runtime nvidia, or add --device /dev/nvhost-ctrl-nvdla0 (and nvdla1)."
        return Problem("no-device-node", cause, cure)
    return Problem("no-device-node", cause, f"Load the driver: sudo modprobe nvhost-nvdla. {_KERNEL_LOG}")


def _group(node: Path) -> str:
    try:
        return node.group()
    except KeyError:  # A container need not know its host's groups by name.
        return str(node.stat().st_gid)


def _cuda_python_problem(drivers: Drivers) -> Problem | None:
    installed = cuda_python_version()
    wanted = system.version_numbers(drivers.cuda)[0] if drivers.cuda else system.cuda_generation()
    cure = (
        f"Run: pip install 'cuda-bindings=={wanted}.*'" if wanted else "Install the extra cuda12 (JetPack 6) or cuda13."
    )
    if installed is None:
        cause = "cuda-python is not installed. Hybrid mode, the default, needs it; standalone mode does not."
        return Problem("no-cuda-python", cause, cure)
    numbers = system.version_numbers(installed)
    if wanted and (numbers[0] != wanted or numbers < _FIRST_CUDA_PYTHON):
        cause = f"cuda-python {installed} is of the wrong generation for this board's CUDA {wanted}."
        return Problem("wrong-cuda-python", cause, cure)
    return None
