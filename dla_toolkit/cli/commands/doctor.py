"""The doctor command."""

import sys

import click

from dla_toolkit.cli.command import Command, print_next
from dla_toolkit.cli.options import remote_option
from dla_toolkit.cli.output import output_options, print_result
from dla_toolkit.doctor.diagnosis import Diagnosis, diagnose
from dla_toolkit.errors import MachineError


@click.command("doctor", cls=Command)
@remote_option
@output_options
def command(remote: str | None, as_json: bool) -> None:
    """Name the board and its software, try the sample in each run mode, and give the cure for whatever is wrong.

    Exit status 3 if anything is. On a machine that is not a Jetson, it tries the virtual DLA.
    """
    found = diagnose(remote=remote)
    rows = ({"Remote": remote} if remote else {}) | _facts(found)
    facts = "\n".join(f"{name:<12}{text}" for name, text in rows.items())
    print_result(as_json, found, f"{_verdict(found, remote)}\n\n{facts}")
    if not found:
        sys.exit(MachineError.exit_status)
    print_next("check", "YOUR_MODEL.onnx")


def _facts(found: Diagnosis) -> dict[str, str]:
    is_real = found.device == "dla"
    board = (found.board or "a Jetson") if is_real else "not a Jetson"
    whose = "" if is_real else " (virtual DLA)"
    clock = f"DLA at up to {found.clock_cap_hz / 1e6:.0f} MHz" if found.clock_cap_hz else None
    return {
        "dla_toolkit": found.toolkit,
        "Board": _listed(board, found.chip, "in a container" if found.container else None),
        "JetPack": _listed(found.jetpack, found.l4t and f"L4T {found.l4t}"),
        "TensorRT": _listed(found.tensorrt),
        "CUDA": _listed(
            found.cuda_driver and f"driver {found.cuda_driver}",
            found.cuda_toolkit and f"toolkit {found.cuda_toolkit}",
            found.cuda_python and f"cuda-python {found.cuda_python}",
        ),
        "cuDLA": _listed(found.cudla) + whose,
        "NvSci": ("loads" if found.nvsci else "does not load") + whose,
        "Cores": f"{found.cores}{whose}",
        "Power mode": _listed(found.power_mode, clock),
        **{trial.mode.title(): f"{trial.result}{whose}. {trial.detail}" for trial in found.trials},
    }


def _listed(*items: str | None) -> str:
    return ", ".join(filter(None, items)) or "none found"


def _verdict(found: Diagnosis, remote: str | None) -> str:
    if found.problems:
        return "\n\n".join(f"{problem.code}: {problem.cause}\n  {problem.cure}" for problem in found.problems)
    if found.device == "dla":
        return "The sample builds with TensorRT and runs on the DLA."
    where, whose = (f"on {remote}", "its") if remote else ("here", "this")
    return f"Models can be checked, prepared and run {where} on the virtual DLA, a simulation on {whose} CPU."
