"""Which DLA a loadable runs on, and that DLA's libraries."""

import functools
import logging
import os
import shlex
from collections.abc import Callable
from itertools import compress
from typing import Literal, TypeVar, get_args

from dla_toolkit import _native, system, virtual
from dla_toolkit._util.options import option
from dla_toolkit._util.values import check_choice
from dla_toolkit.errors import InputError, MachineError
from dla_toolkit.loadable.bundle import Loadable
from dla_toolkit.loadable.container import read_loadable
from dla_toolkit.loadable.manifest import DlaPart
from dla_toolkit.loadable.schema import REAL_IDENTIFIER, VIRTUAL_IDENTIFIER
from dla_toolkit.runtime.faults import DOCTOR
from dla_toolkit.system.problems import cudla_library_problem
from dla_toolkit.types import DeviceName

log = logging.getLogger(__name__)

T = TypeVar("T")


@functools.cache
def cudla(device: DeviceName) -> _native.Cudla:
    if device == "virtual":
        return _native.Cudla(str(virtual.library_path()))
    return _open_jetpack(_native.Cudla, "libcudla.so.1")


# A table counts the handles that are open through it, and a forked child has none.
os.register_at_fork(after_in_child=cudla.cache_clear)


@functools.cache
def nvsci(device: DeviceName) -> _native.NvSci:
    if device == "virtual":
        return _native.NvSci(*[str(virtual.library_path())] * 2)
    return _open_jetpack(_native.NvSci, "libnvscibuf.so.1", "libnvscisync.so.1")


def core_count(device: DeviceName) -> int:
    return cudla(device).core_count()


def version(device: DeviceName) -> str:
    """The version of cuDLA, which is not CUDA's."""
    number = cudla(device).version()
    return f"{number // 1_000_000}.{number // 1000 % 1000}.{number % 1000}"


def check_core(device: DeviceName, core: int) -> None:
    count = core_count(device)
    if count == 0:
        raise MachineError(f"cuDLA finds no DLA core on this machine. {DOCTOR}")
    if not 0 <= core < count:
        raise InputError(
            f"There is no DLA core {core}. Choose from {', '.join(map(str, range(count)))}.", option="core"
        )


def choose_device(loadable: Loadable, asked: DeviceName | Literal["auto"]) -> DeviceName:
    """The device on which to run a loadable.

    A loadable runs only on the kind of DLA that it was built for, and a simulation is never a surprise.
    """
    check_choice("device", asked, ("auto", *get_args(DeviceName)))
    contents = loadable.contents
    if loadable.manifest:
        contents = tuple(compress(contents, (isinstance(part, DlaPart) for part in loadable.manifest.parts)))
    kinds = {_is_virtual(content, loadable) for content in contents}
    if len(kinds) > 1:
        raise InputError(f"The loadable {loadable.name} mixes real and virtual parts. Build it again.")
    if kinds == {False}:
        if asked == "virtual":
            raise InputError(
                f"The loadable {loadable.name} was built by TensorRT, so only a real DLA can run it. "
                f"For the virtual DLA, build with {option('target', 'virtual')}."
            )
        return "dla"
    if asked == "dla" or (asked == "auto" and system.is_tegra()):
        raise InputError(
            f"The loadable {loadable.name} was built for the virtual DLA, and would run on the CPU. Build it on the "
            f"Jetson with {option('target', 'tensorrt')}; or, to simulate, ask for {option('device', 'virtual')}."
        )
    return "virtual"


def warn_if_built_elsewhere(loadable: Loadable) -> None:
    """Warns of a loadable from another chip or release, which may load and still be wrong."""
    if not loadable.manifest:
        return
    build, board = loadable.manifest.build, system.read_board()
    pairs = {
        "chip": (build.chip, board.chip),
        "L4T": (build.l4t, board.l4t),
        "TensorRT": (build.tensorrt, system.tensorrt_version()),
    }
    differences = [
        f"{what} {then} (this machine has {now})" for what, (then, now) in pairs.items() if then and now and then != now
    ]
    if differences:
        output = shlex.quote(str(loadable.path or "model.dla"))
        message = "The loadable %s was built with %s. Build it again here: %s -o %s"
        log.warning(message, loadable.name, " and ".join(differences), build.command, output)


def _is_virtual(content: bytes, loadable: Loadable) -> bool:
    identifier = content[4:8]
    if loadable.manifest and identifier in (REAL_IDENTIFIER, VIRTUAL_IDENTIFIER):  # The hash has shown it to be whole.
        return identifier == VIRTUAL_IDENTIFIER
    return read_loadable(content, loadable.name).is_virtual


def _open_jetpack(table: Callable[..., T], *sonames: str) -> T:
    try:
        return table(*sonames)
    except MachineError as error:
        # JetPack's folders are not always on the loader's path.
        if all(paths := [system.find_library(soname) for soname in sonames]):
            return table(*map(str, paths))
        if system.is_tegra():
            if table is _native.Cudla and (problem := cudla_library_problem()):
                raise MachineError(f"{problem.cause} {problem.cure}") from error
            raise
        raise MachineError(
            f"{error} This machine is not a Jetson, and a loadable built by TensorRT needs one. "
            f"To simulate the model here, build it with {option('target', 'virtual')}."
        ) from None
