"""The Orin modules and their power modes, and the file of parameters that a board's own timings give."""

import math
from typing import Annotated, Literal, NamedTuple

import msgspec

from dla_toolkit import system
from dla_toolkit._util import files
from dla_toolkit._util.options import option_name
from dla_toolkit._util.values import check_choice, checked
from dla_toolkit.compiler.timing.model import FITTED, Clocks, Parameters
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import Record

_Megahertz = Annotated[float, msgspec.Meta(ge=10, le=5000)]


class Module(NamedTuple):
    """A Jetson module's DLA cores and memory.

    `shared_gb_s` is what both cores can read together: measured on an Orin NX, and doubled for the AGX's bus.
    """

    cores: int
    shared_gb_s: float
    power_modes: dict[str, Clocks]
    """The most that nvpmodel allows in each. The first is the default."""


_SLOW, _FAST = Clocks(614.4), Clocks(1369.6)
_AGX_15W, _NX_10W, _NX_SUPER = Clocks(614.4, 2133), Clocks(153.6, 2133), Clocks(1228.8)
MODULES = {
    "agx-orin-64gb": Module(2, 90.6, {"MAXN": Clocks(1600), "50W": _FAST, "30W": _FAST, "15W": _AGX_15W}),
    "agx-orin-32gb": Module(2, 90.6, {"MAXN": Clocks(1400), "40W": Clocks(1228.8), "30W": _FAST, "15W": _AGX_15W}),
    "orin-nx-16gb": Module(
        2, 45.3, {"MAXN": _SLOW, "25W": _SLOW, "15W": _SLOW, "10W": _NX_10W, "MAXN_SUPER": _NX_SUPER}
    ),
    "orin-nx-8gb": Module(
        1, 45.3, {"MAXN": _SLOW, "20W": _SLOW, "15W": _SLOW, "10W": _NX_10W, "MAXN_SUPER": _NX_SUPER}
    ),
}
_DEFAULT_MODULE = "agx-orin-64gb"
_SHORT_NAMES = {"agx-orin": _DEFAULT_MODULE, "orin-nx": "orin-nx-16gb"}


class Hardware(NamedTuple):
    """What an estimate is for. `power_mode` is None where a clock was given in its place."""

    module: str
    power_mode: str | None
    clocks: Clocks
    parameters: Parameters = FITTED


class BoardFit(Record, frozen=True, kw_only=True):
    """The parameters that one board's timing probes gave, and the times that they were fitted to."""

    format_version: int = 1
    device: Literal["dla", "virtual"]
    module: str
    power_mode: str | None
    dla_mhz: _Megahertz
    dram_mhz: _Megahertz
    parameters: dict[str, float]
    probe_ms: dict[str, float] = {}


def choose_hardware(
    module: str | None = None,
    power_mode: str | None = None,
    clock_mhz: float | None = None,
    parameters: files.StrPath | None = None,
) -> Hardware:
    """The hardware to estimate for. What is not given is this board's, or else an AGX Orin 64GB's at MAXN."""
    if parameters is not None and (module is not None or power_mode is not None):
        raise InputError(
            f"The file of {option_name('parameters')} holds for its own module and power mode. Drop "
            f"{option_name('module')} and {option_name('power_mode')}.",
            option="parameters",
        )
    hardware = _read_fit(parameters) if parameters is not None else _this_board()
    if module is not None or power_mode is not None:
        name = hardware.module if module is None else "-".join(checked("module", module, str).lower().split())
        check_choice("module", name := _SHORT_NAMES.get(name, name), tuple(MODULES))
        modes = MODULES[name].power_modes
        mode = next(iter(modes)) if power_mode is None else _mode_name(checked("power_mode", power_mode, str))
        check_choice("power_mode", mode, tuple(modes))
        hardware = Hardware(name, mode, modes[mode])
    if clock_mhz is not None:
        clocks = hardware.clocks._replace(dla_mhz=checked("clock_mhz", clock_mhz, _Megahertz))
        hardware = hardware._replace(power_mode=None, clocks=clocks)
    return hardware


def _mode_name(text: str) -> str:
    """A power mode as we name it. nvpmodel's files spell 15W as MODE_15W."""
    return text.upper().replace(" ", "").removeprefix("MODE_")


def _this_board() -> Hardware:
    module = _DEFAULT_MODULE
    if "Orin NX" in (system.read_board().model or ""):
        module = "orin-nx-8gb" if len(system.kernel_dla_cores()) == 1 else "orin-nx-16gb"
    modes, mode, cap = MODULES[module].power_modes, _mode_name(system.power_mode() or ""), system.dla_clock_cap_hz()
    if cap:
        return Hardware(module, mode or None, modes.get(mode, _SLOW)._replace(dla_mhz=cap / 1e6))
    mode = mode if mode in modes else next(iter(modes))
    return Hardware(module, mode, modes[mode])


def _read_fit(path: files.StrPath) -> Hardware:
    found = files.read_json(files.as_path(path, "parameters"), "file of parameters", BoardFit, version=1)
    if found.device != "dla":
        raise InputError(f"{path} holds times of the virtual DLA, which say nothing of a DLA.", option="parameters")
    is_whole = found.parameters.keys() == set(Parameters._fields) and found.module in MODULES
    if not is_whole or not all(1e-6 < value < math.inf for value in found.parameters.values()):
        raise InputError(
            f"{path} must name a known module, and give a positive number for each of {', '.join(Parameters._fields)}.",
            option="parameters",
        )
    clocks = Clocks(found.dla_mhz, found.dram_mhz)
    return Hardware(found.module, found.power_mode, clocks, Parameters(**found.parameters))
