"""Touches the drivers in a child process, since they may crash or hang.

Given a device, the child asks what is there. Given also a mode, a loadable and a count of cores, it runs the sample.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from dla_toolkit._util.children import run_child
from dla_toolkit.errors import DlaError, MachineError

T = TypeVar("T")

TIMEOUT_S = 120
_ANSWER = "\ndla_toolkit answers: "  # The drivers print too.


class Drivers(msgspec.Struct):
    """What the libraries say of themselves. An error is why cuDLA or NvSci could not be asked."""

    cudla: str | None = None
    cores: int = 0
    cuda: str | None = None
    cudla_error: str | None = None
    nvsci_error: str | None = None


class Attempt(msgspec.Struct):
    """How a run of the sample went. `machine_lacks` says that the error was a MachineError."""

    error: str | None = None
    machine_lacks: bool = False


def ask_drivers(device: str) -> Drivers:
    return _in_child(Drivers, lambda death: Drivers(cudla_error=death, nvsci_error=death), device)


def try_sample(device: str, mode: str, loadable: str, cores: int) -> Attempt:
    return _in_child(Attempt, Attempt, device, mode, loadable, str(cores))


def _in_child(answer: type[T], if_dead: Callable[[str], T], *arguments: str) -> T:
    child = run_child(__file__, *arguments, timeout_s=TIMEOUT_S)
    said, _, reply = child.log.partition(_ANSWER)
    if child.status or not reply:
        return if_dead(" ".join([f"The process {child.death()}.", *said.strip().splitlines()[-1:]]))
    return msgspec.json.decode(reply.partition("\n")[0], type=answer)


def _drivers(device: Any) -> Drivers:
    from dla_toolkit.runtime import driver
    from dla_toolkit.runtime.cuda.driver import driver_version

    found = Drivers()
    with suppress(MachineError):
        found.cuda = driver_version()
    try:
        found.cudla = driver.version(device)
        found.cores = driver.core_count(device)
    except DlaError as error:
        found.cudla_error = _words(error)
    try:
        driver.nvsci(device)
    except DlaError as error:
        found.nvsci_error = _words(error)
    return found


def _attempt(device: Any, mode: Any, loadable: str, cores: str) -> Attempt:
    from dla_toolkit.verify.verification import verify_loadable

    for core in range(int(cores)):
        try:
            if not verify_loadable(loadable, device=device, mode=mode, core=core):
                return Attempt(f"Core {core} ran the sample, but its sums are wrong.")
        except DlaError as error:
            return Attempt(f"Core {core}: {_words(error)}", isinstance(error, MachineError))
    return Attempt()


def _words(error: DlaError) -> str:
    from dla_toolkit.runtime.faults import DOCTOR

    return str(error).replace(DOCTOR, "").strip()


if __name__ == "__main__":
    found = _attempt(*sys.argv[1:]) if sys.argv[2:] else _drivers(sys.argv[1])
    os.write(sys.stdout.fileno(), _ANSWER.encode() + msgspec.json.encode(found) + b"\n")
