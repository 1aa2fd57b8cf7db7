"""Whether this machine's TensorRT can build for DLA; if not, why, and the cure."""

import sys
from typing import NamedTuple

from dla_toolkit import system
from dla_toolkit._util.options import option
from dla_toolkit.compiler.backends.tensorrt.messages import log_tail
from dla_toolkit.compiler.backends.tensorrt.process import BuilderMissingError, BuilderResult, run_builder
from dla_toolkit.system.problems import Problem, cudla_hidden_problem, cudla_library_problem, library_problem

DLA_COMPILER = "libnvdla_compiler.so"

_OLDEST = (8, 5, 0)


class Installation(NamedTuple):
    """This machine's TensorRT, and what keeps it from building for DLA, if anything."""

    version: str | None
    cores: int
    problem: Problem | None


def version() -> str:
    """The version of the TensorRT that would build, such as "10.3.0".

    Raises BuilderMissingError if it cannot build for DLA.
    """
    return require_usable(run_builder("version"), needs_core=False)


def examine() -> Installation:
    try:
        outcome = run_builder("cores")
    except BuilderMissingError as error:
        return Installation(
            None, 0, Problem("tensorrt-broken", str(error), "Check it with: python -c 'import tensorrt'")
        )
    return Installation(_version(outcome), outcome.report["cores"], _problem(outcome, needs_core=True))


def require_usable(outcome: BuilderResult, *, needs_core: bool) -> str:
    if problem := _problem(outcome, needs_core=needs_core):
        raise BuilderMissingError(f"{problem.cause} {problem.cure}{log_tail(outcome.log)}", outcome.log)
    return _version(outcome) or ""


def is_strongly_typed(version: str) -> bool:
    return system.version_numbers(version)[0] >= 11


def _version(outcome: BuilderResult) -> str | None:
    return ".".join(outcome.report["version"].split(".")[:3]) or None


def _problem(outcome: BuilderResult, *, needs_core: bool) -> Problem | None:
    report = outcome.report
    if report["stage"] == "import":
        return _import_problem(report["detail"])
    if problem := _version_problem(_version(outcome)):
        return problem
    if report["stage"] == "start" and report["detail"]:
        return Problem(
            "tensorrt-no-gpu",
            f"TensorRT cannot start its builder ({report['detail']}), which needs the GPU even to build for DLA.",
            "Join the groups video and render; start a container with --runtime nvidia, from an image for this L4T.",
        )
    if needs_core and not report["cores"]:
        return Problem(
            "tensorrt-no-cores",
            f"TensorRT {_version(outcome)} sees no DLA core, and builds for DLA only where it sees one.",
            "Build on an AGX Orin or Orin NX. If this is one, `python -m dla_toolkit doctor` says what it lacks.",
        )
    return None


def _version_problem(version: str | None) -> Problem | None:
    """The problem with a release known to lack DLA. For later ones, their count of cores decides."""
    numbers = system.version_numbers(version or "")
    if version and (numbers < _OLDEST or (10, 8, 0) <= numbers < (11, 4, 1) or numbers == (11, 5, 0)):
        return Problem(
            "tensorrt-without-dla",
            f"TensorRT {version} cannot build standalone loadables for a Jetson's DLA.",
            "Use JetPack 6 (TensorRT 8.6 to 10.7), JetPack 7.2.2 (11.4.1), or JetPack 7.3 (11.5.1) or later.",
        )
    return None


def _import_problem(detail: str) -> Problem:
    if not system.is_tegra():
        return Problem(
            "no-tensorrt",
            f"TensorRT cannot be imported ({detail}), and this is not a Jetson.",
            f"Compile on a board with {option('remote')}, run `prepare` here and `build-loadable` there, or build with "
            f"{option('target', 'virtual')}.",
        )
    if problem := _version_problem(system.tensorrt_version()):
        return problem
    if DLA_COMPILER in detail and (problem := library_problem(DLA_COMPILER)):
        return problem
    if "libcudla.so.1: " in detail and "undefined symbol" not in detail:
        return cudla_library_problem() or cudla_hidden_problem()
    if detail != "No module named 'tensorrt'":
        return Problem(
            "tensorrt-broken",
            f"TensorRT cannot be imported: {detail}.",
            "Remove any tensorrt that pip installed, then: sudo apt install --reinstall python3-libnvinfer",
        )
    if modules := system.tensorrt_modules():
        python = modules[0].parents[1].name
        return Problem(
            "tensorrt-hidden",
            f"JetPack's TensorRT is in {modules[0].parent}, which {sys.executable} does not see.",
            f"Make the virtual environment with: /usr/bin/{python} -m venv --system-site-packages",
        )
    return Problem(
        "no-tensorrt",
        "TensorRT's Python module is not installed. Building needs it; running does not.",
        "Install JetPack's, not pip's: sudo apt install python3-libnvinfer",
    )
