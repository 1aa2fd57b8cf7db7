"""What this machine is and has: its board and JetPack, NVIDIA's software, and the DLA's nodes, clocks and power.

All is read from files, with nothing loaded. Standard library only: set-up uses it before pip has run.
"""

import glob
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from dla_toolkit.errors import MachineError
from dla_toolkit.system import root

_DEVICE_TREES = ("/proc/device-tree", "/sys/firmware/devicetree/base")

# A container hides the device tree, and may be given any or none of the others. Arm servers with NVIDIA GPUs have
# /usr/lib/aarch64-linux-gnu/nvidia too, so only libraries of the Tegra driver count there.
_TEGRA_FILES = (
    "/etc/nv_tegra_release",
    "/dev/nvhost-*",
    "/dev/nvmap",
    "/dev/nvgpu",
    "/sys/bus/platform/devices/*.host1x",
    "/usr/lib/aarch64-linux-gnu/tegra",
    "/usr/lib/aarch64-linux-gnu/nvidia/libnvcudla.so",
    "/usr/lib/aarch64-linux-gnu/nvidia/libnvdla_*",
    "/usr/lib/aarch64-linux-gnu/nvidia/libnvrm_*",
)

# Each JetPack with its first L4T. A revision that is not listed counts as the one before it.
_JETPACK_SINCE = {
    (35, 1, 0): "5.0.2",
    (35, 2, 1): "5.1",
    (35, 3, 1): "5.1.1",
    (35, 4, 1): "5.1.2",
    (35, 5, 0): "5.1.3",
    (35, 6, 0): "5.1.4",
    (36, 0, 0): "6.0",
    (36, 4, 0): "6.1",
    (36, 4, 3): "6.2",
    (36, 4, 4): "6.2.1",
    (36, 5, 0): "6.2.2",
    (36, 5, 2): "6.2.3",
    (38, 0, 0): "7.0",
    (38, 4, 0): "7.1",
    (39, 0, 0): "7.2",
    (39, 2, 1): "7.2.1",
    (39, 2, 2): "7.2.2",
}
_LIBRARY_FOLDERS = (
    "/usr/lib/aarch64-linux-gnu/nvidia",
    "/usr/lib/aarch64-linux-gnu/tegra",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/local/cuda/lib64",
    "/usr/local/cuda/targets/*/lib",
    "/usr/local/cuda-*/targets/*/lib",
    "/opt/nvidia/l4t-gpu-libs/*",
    "/usr/lib",
)
# Where the cores sit differs by release; the first is a flat list of links to them.
_CORE_FOLDERS = (
    "/sys/bus/platform/devices/*.nvdla[0-9]",
    "/sys/devices/platform/*.host1x/*.nvdla[0-9]",
    "/sys/devices/platform/bus@0/*.host1x/*.nvdla[0-9]",
)
_DRIVER = "/sys/bus/platform/drivers/nvdla"


class Board(NamedTuple):
    """A Jetson, such as ("NVIDIA Jetson AGX Orin", "tegra234", "36.4.3", "6.2"). What cannot be read is None."""

    model: str | None = None
    chip: str | None = None
    l4t: str | None = None
    jetpack: str | None = None


def is_tegra() -> bool:
    """Whether anything here speaks of a Jetson, even a container that was given none of its devices."""
    return bool(root.find(*_TEGRA_FILES) or _chip()) or "tegra" in root.read("/proc/sys/kernel/osrelease")


def is_container() -> bool:
    return bool(root.find("/.dockerenv", "/run/.containerenv", "/run/secrets/kubernetes.io"))


def read_board() -> Board:
    l4t = _l4t()
    model = root.read(*(f"{tree}/model" for tree in _DEVICE_TREES))
    return Board(model or None, _chip(), l4t, l4t and _jetpack(l4t))


def cuda_generation() -> int | None:
    """The cuda-python, 12 or 13, that suits a Jetson's driver. L4T tells; failing that, the CUDA toolkit."""
    l4t, toolkit = _l4t(), cuda_version()
    if l4t:
        return 12 if version_numbers(l4t) < (38,) else 13
    return max(12, version_numbers(toolkit)[0]) if toolkit else None


def _chip() -> str | None:
    # The host1x device repeats the chip's name where a container can see it.
    names = root.read(*(f"{tree}/compatible" for tree in _DEVICE_TREES), "/sys/bus/platform/devices/*.host1x/uevent")
    found = re.search(r"nvidia,(tegra\d+)", names)
    return found[1] if found else None


def _l4t() -> str | None:
    found = re.search(r"R(\d+) \(\w+\), REVISION: (\d+(?:\.\d+)?)", root.read("/etc/nv_tegra_release"))
    return ".".join(map(str, version_numbers(f"{found[1]}.{found[2]}"))) if found else None


def _jetpack(l4t: str) -> str | None:
    numbers = version_numbers(l4t)
    # Which L4T comes with JetPack 7.2.2 or 7.3 is not known, but their TensorRT is.
    if numbers[0] >= 39 and (tensorrt := version_numbers(tensorrt_version() or "")) >= (11, 4, 1):
        return "7.3" if tensorrt >= (11, 5, 1) else "7.2.2"
    earlier = [since for since in _JETPACK_SINCE if since[0] == numbers[0] and since <= numbers]
    return _JETPACK_SINCE[max(earlier)] if earlier else None


def find_library(name: str) -> Path | None:
    """The file for a name such as "libcudla.so.1", on LD_LIBRARY_PATH or where JetPack puts libraries.

    It may be empty: a container shows a library that its host lacks as a file of 0 bytes.
    """
    return next(iter(_libraries(name)), None)


def own_library(name: str) -> Path:
    """One of the shared libraries that come with this package."""
    for folder in sys.modules["dla_toolkit"].__path__:
        if Path(folder, name).exists():
            return Path(folder, name)
    raise MachineError(f"{name} is missing. Reinstall dla_toolkit, or in a checkout run `make native`.")


def tensorrt_version() -> str | None:
    """The version of the installed library, such as "10.3.0"."""
    return _newest(r"libnvinfer\.so\.(\d+\.\d+\.\d+)", _libraries("libnvinfer.so.*"))


def tensorrt_modules() -> list[Path]:
    """The folders of TensorRT's Python module that apt installed, whether or not this Python can see them."""
    folders = ("/usr/lib/python3*/dist-packages", "/usr/local/lib/python3*/dist-packages")
    return [file.parent for file in root.find(*(f"{folder}/tensorrt/__init__.py" for folder in folders))]


def cuda_version() -> str | None:
    """The version of the installed toolkit, such as "12.6": the one that /usr/local/cuda names, or else the newest."""
    chosen, every = root.find("/usr/local/cuda"), root.find("/usr/local/cuda-*")
    pattern = r"cuda-(\d+\.\d+)"
    return _newest(pattern, [folder.resolve() for folder in chosen]) or _newest(pattern, every)


def version_numbers(version: str) -> tuple[int, ...]:
    """A version's major, minor and patch numbers, for comparing: "10.3" gives (10, 3, 0)."""
    return (*map(int, re.findall(r"\d+", version)), 0, 0, 0)[:3]


def _libraries(pattern: str) -> list[Path]:
    searched = [glob.escape(os.path.realpath(f)) for f in os.environ.get("LD_LIBRARY_PATH", "").split(":") if f]
    found = root.find(*(f"{folder}/{pattern}" for folder in (*searched, *_LIBRARY_FOLDERS)))
    return [path for path in found if path.exists()]


def _newest(pattern: str, paths: list[Path]) -> str | None:
    versions = [found[1] for path in paths if (found := re.match(pattern, path.name))]
    return max(versions, key=version_numbers, default=None)


class PowerRail(NamedTuple):
    """The supply that feeds the DLA. On Orin it feeds the CPU too, so only a difference from idle means anything."""

    name: str
    millivolts_file: Path
    milliamps_file: Path

    def watts(self) -> float:
        try:
            return int(self.millivolts_file.read_text()) * int(self.milliamps_file.read_text()) / 1e6
        except (OSError, ValueError) as error:
            raise MachineError(f"Cannot read the power rail {self.name}: {error}.") from error


def dla_device_nodes() -> list[Path]:
    return root.find("/dev/nvhost-ctrl-nvdla[0-9]")


def kernel_dla_cores() -> list[str]:
    """The cores that the kernel lists, such as "nvdla0". A container sees them even without their nodes.

    The device tree may list cores that are fused off. Once the driver is loaded, only those that it took count.
    """
    folders = root.find(f"{_DRIVER}/*.nvdla[0-9]") if root.find(_DRIVER) else root.find(*_CORE_FOLDERS)
    return sorted({folder.suffix[1:] for folder in folders})


def power_mode() -> str | None:
    """The name of nvpmodel's mode, such as "MAXN", or its number if no name is known."""
    status = re.search(r"pmode:(\d+)", root.read("/var/lib/nvpmodel/status"))
    if not status:
        return None
    number = int(status[1])
    named = re.search(rf"^\s*<\s*POWER_MODEL\s+ID={number}\s+NAME=([^\s>]+)", root.read("/etc/nvpmodel.conf"), re.M)
    return named[1] if named else f"mode {number}"


def dla_clock_hz(core: int = 0) -> int | None:
    """The core's clock now, which only root can read. An idle core may run slower: ask while it works."""
    return _positive(
        f"/sys/kernel/debug/bpmp/debug/clk/nafll_dla{core}_core/rate", f"/sys/kernel/debug/clk/dla{core}_core/clk_rate"
    )


def dla_clock_cap_hz(core: int = 0) -> int | None:
    """The most that the power mode allows the core, which any user can read."""
    return _positive(*(f"{folder}/{acm}clk_cap/dla{core}_core" for folder in _CORE_FOLDERS for acm in ("", "acm/")))


def dla_power_rail() -> PowerRail | None:
    """The first readable rail whose name has "CV", the group of engines that DLA belongs to."""
    for label in root.find("/sys/class/hwmon/hwmon*/in[1-3]_label"):
        name, channel = root.text_of(label), label.name[2]
        files = label.with_name(f"in{channel}_input"), label.with_name(f"curr{channel}_input")
        if "CV" in name.split("_") and root.text_of(label.with_name("name")) == "ina3221" and root.text_of(files[1]):
            return PowerRail(name, *files)
    return None


def _positive(*patterns: str) -> int | None:
    readings = map(root.text_of, root.find(*patterns))
    return next((int(text) for text in readings if text.isdecimal() and int(text)), None)
