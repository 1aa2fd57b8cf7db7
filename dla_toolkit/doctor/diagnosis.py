"""`doctor`: names what is installed, tries the sample in each run mode, and explains what stands in the way."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from dla_toolkit import __version__, system
from dla_toolkit._util.progress import quiet
from dla_toolkit.doctor import causes, probe
from dla_toolkit.errors import DlaError
from dla_toolkit.remote.client import RemoteSource, connect
from dla_toolkit.system.problems import Problem, onnx_runtime_problem
from dla_toolkit.types import DeviceName, RunMode

_REPORT = "Please report this, with the output of `python -m dla_toolkit doctor --json`."


@dataclass(frozen=True)
class SampleTrial:
    """The sample in one run mode, on every core."""

    mode: str
    result: Literal["passed", "failed", "skipped"]
    detail: str


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What `doctor` found. `cudla`, `nvsci`, `cores` and `trials` are of `device`, "dla" only on a Jetson."""

    ok: bool
    device: DeviceName
    toolkit: str
    board: str | None
    chip: str | None
    l4t: str | None
    jetpack: str | None
    container: bool
    tensorrt: str | None
    cuda_toolkit: str | None
    cuda_driver: str | None
    cuda_python: str | None
    cudla: str | None
    nvsci: bool
    cores: int
    power_mode: str | None
    clock_cap_hz: int | None
    trials: list[SampleTrial]
    problems: list[Problem]

    def __bool__(self) -> bool:
        return self.ok


class _Findings(NamedTuple):
    tensorrt: str | None
    trials: list[SampleTrial]
    problems: list[Problem]


def diagnose(*, remote: RemoteSource | None = None) -> Diagnosis:
    """Examines this machine, or `remote`, and tries the sample on it.

    On a Jetson, `ok` means that the sample builds and runs in both modes; elsewhere, that it does on the virtual DLA.
    """
    if remote is not None:
        with connect(remote) as connection:
            return connection.call("Trying the sample", diagnose)
    device: DeviceName = "dla" if system.is_tegra() else "virtual"
    board, drivers = system.read_board(), probe.ask_drivers(device)
    with tempfile.TemporaryDirectory(prefix="dla_toolkit-") as folder:
        examine = _examine_jetson if device == "dla" else _examine_laptop
        findings = examine(drivers, Path(folder, "sample.dla"))
    return Diagnosis(
        ok=not findings.problems,
        device=device,
        toolkit=__version__,
        board=board.model,
        chip=board.chip,
        l4t=board.l4t,
        jetpack=board.jetpack,
        container=system.is_container(),
        tensorrt=findings.tensorrt or system.tensorrt_version(),
        cuda_toolkit=system.cuda_version(),
        cuda_driver=drivers.cuda,
        cuda_python=causes.cuda_python_version(),
        cudla=drivers.cudla,
        nvsci=not drivers.nvsci_error,
        cores=drivers.cores,
        power_mode=system.power_mode(),
        clock_cap_hz=system.dla_clock_cap_hz(),
        trials=findings.trials,
        problems=list(dict.fromkeys(findings.problems)),
    )


def _examine_jetson(drivers: probe.Drivers, sample: Path) -> _Findings:
    obstacles = causes.cudla_problems(drivers)
    version, problem = _examine_tensorrt()
    if any(obstacle.code == "no-dla" for obstacle in obstacles):
        return _Findings(version, [_skipped(mode, obstacles) for mode in get_args(RunMode)], obstacles)
    # What keeps cuDLA from the cores keeps TensorRT from them too.
    if problem and not (obstacles and problem.code == "tensorrt-no-cores"):
        obstacles.append(problem)
    obstacles = obstacles or _build(sample, "tensorrt")
    by_mode = {"hybrid": causes.hybrid_problems(drivers), "standalone": causes.standalone_problems(drivers)}
    trials = [
        _skipped(mode, obstacles + own) if obstacles + own else _try("dla", mode, sample, drivers.cores)
        for mode, own in by_mode.items()
    ]
    others = [*by_mode["hybrid"], *by_mode["standalone"], *filter(None, [onnx_runtime_problem()])]
    return _Findings(version, trials, [*obstacles, *others, *_failures(trials)])


def _examine_laptop(drivers: probe.Drivers, sample: Path) -> _Findings:
    broken = (
        [Problem("broken-install", drivers.cudla_error, "Install dla_toolkit again.")] if drivers.cudla_error else []
    )
    if obstacles := broken or _build(sample, "virtual"):
        return _Findings(None, [_skipped(mode, obstacles) for mode in get_args(RunMode)], obstacles)
    standalone = _try("virtual", "standalone", sample, drivers.cores)
    hybrid = SampleTrial("hybrid", "skipped", "It needs an NVIDIA GPU and its driver. Nothing else here does.")
    if drivers.cuda:
        hybrid = _try("virtual", "hybrid", sample, drivers.cores)
    return _Findings(None, [hybrid, standalone], _failures([standalone]))


def _examine_tensorrt() -> tuple[str | None, Problem | None]:
    try:
        from dla_toolkit.compiler.backends import tensorrt
    except ImportError as error:
        return None, _no_compiler(error)
    found = tensorrt.examine()
    return found.version, found.problem


def _build(sample: Path, target: Literal["tensorrt", "virtual"]) -> list[Problem]:
    try:
        from dla_toolkit.building import build_loadable

        with quiet():
            build_loadable(target=target).save(sample)
    except ImportError as error:
        return [_no_compiler(error)]
    except DlaError as error:
        return [Problem("build-failed", f"The sample did not build. {error}", _REPORT)]
    return []


def _no_compiler(error: ImportError) -> Problem:
    return Problem(
        "no-compiler",
        f"This install cannot build ({error}).",
        "Install dla_toolkit with its dependencies. If it is meant only to run, `verify` a loadable of yours instead.",
    )


def _try(device: str, mode: str, sample: Path, cores: int) -> SampleTrial:
    attempt = probe.try_sample(device, mode, str(sample), cores)
    if attempt.error is None:
        return SampleTrial(mode, "passed", f"Exact on {f'each of {cores} cores' if cores > 1 else 'the one core'}.")
    lacks_a_gpu = attempt.machine_lacks and device == "virtual" and mode == "hybrid"
    return SampleTrial(mode, "skipped" if lacks_a_gpu else "failed", attempt.error)


def _skipped(mode: str, obstacles: list[Problem]) -> SampleTrial:
    return SampleTrial(mode, "skipped", f"See {', '.join(dict.fromkeys(obstacle.code for obstacle in obstacles))}.")


def _failures(trials: list[SampleTrial]) -> list[Problem]:
    working = next((f"Meanwhile, {trial.mode} mode works. " for trial in trials if trial.result == "passed"), "")
    return [
        Problem("sample-failed", f"The sample failed in {trial.mode} mode. {trial.detail}", working + _REPORT)
        for trial in trials
        if trial.result == "failed"
    ]
