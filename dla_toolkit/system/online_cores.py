"""Loads ONNX Runtime so that it works while CPU cores are off, as they are in Orin's factory power modes.

On Arm, releases from 1.19 size a table by the cores that are on, and index it by the numbers of cores that are present.
That aborts the process, or corrupts its heap. So they are loaded beneath native/online_cores, which answers their
question for the present cores with cores that are on.
"""

import ctypes
import functools
import importlib.util
import os
import platform
from pathlib import Path

from dla_toolkit.system import is_tegra, own_library, root

_PATH_PLACEHOLDER = b"@" * 4096
_CORES_PLACEHOLDER = b"<the cores that are shown>"


def partly_online() -> str | None:
    """The CPU cores that are on, such as "0-3,8-11", if this is an Arm machine and others are off."""
    present, online = (root.read(f"/sys/devices/system/cpu/{name}") for name in ("present", "online"))
    return online if online and online != present and (platform.machine() == "aarch64" or is_tegra()) else None


def onnx_runtime_file(pattern: str) -> Path | None:
    """One of ONNX Runtime's libraries, found without importing it, or None if it is not installed."""
    package = importlib.util.find_spec("onnxruntime")
    if package is None or package.origin is None:
        return None
    return max(Path(package.origin).parent.glob(f"capi/{pattern}"), default=None)


def preload_extension() -> bool:
    """`preload` for ONNX Runtime's Python extension, which `import onnxruntime` then finds loaded."""
    return bool(partly_online()) and preload(onnx_runtime_file("onnxruntime_pybind11_state*.so"))


def preload(library: Path | None) -> bool:
    """Loads `library` so that it sees no CPU core that is off, and says whether it did."""
    # The table has no room for a gap in the numbers, so only the first run of cores is shown.
    shown = (partly_online() or "").partition(",")[0]
    return library is not None and shown.partition("-")[0] == "0" and _load_showing(library.absolute(), shown)


@functools.cache
def _load_showing(library: Path, cores: str) -> bool:
    if _loads(str(library), os.RTLD_NOLOAD):  # It is too late.
        return False
    image = own_library("libdla_online_cores.so").read_bytes()
    for placeholder, value in ((_PATH_PLACEHOLDER, bytes(library)), (_CORES_PLACEHOLDER, cores.encode())):
        image = image.replace(placeholder, value.ljust(len(placeholder), b"\0"))
    # A file in memory needs no folder that allows writing and executing. It stays open, as the loader goes by its name.
    file = ctypes.CDLL(None).memfd_create(b"dla_online_cores", 1)  # MFD_CLOEXEC. Some Pythons lack os.memfd_create.
    return file >= 0 and os.write(file, image) == len(image) and _loads(f"/proc/self/fd/{file}", os.RTLD_DEEPBIND)


def _loads(name: str, mode: int) -> bool:
    try:
        ctypes.CDLL(name, mode)
    except OSError:
        return False
    return True
