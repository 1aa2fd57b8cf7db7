"""`suite`: selects cases, fetches their files, and runs them one after another, keeping each result as it comes."""

import contextlib
import http.client
import logging
import re
import time
import urllib.request
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypedDict
from urllib.parse import urlsplit

import msgspec
from typing_extensions import Unpack

from dla_toolkit import system
from dla_toolkit._util import files, saving
from dla_toolkit._util.hashing import sha256, sha256_of_json
from dla_toolkit._util.options import option, option_name, spelt_as_keys
from dla_toolkit._util.text import names_text
from dla_toolkit._util.values import from_keywords
from dla_toolkit.bench.builds import PATH_OPTIONS, build_key, content_digest
from dla_toolkit.bench.job import BenchJob, JobOutcome, Status, run_job
from dla_toolkit.bench.suite.boards import Fleet, Remotes, open_fleet
from dla_toolkit.bench.suite.file import CaseRun, Download, Source, Suite, read_suite
from dla_toolkit.bench.suite.results import RESULTS_FILE, CaseResult, Results
from dla_toolkit.errors import DlaError, InputError, MachineError, RemoteError
from dla_toolkit.loadable.bundle import is_loadable
from dla_toolkit.loadable.manifest import Record
from dla_toolkit.loadable.storage import check_outputs
from dla_toolkit.remote.client import Remote

log = logging.getLogger(__name__)
_TIMEOUT_S = 60


class SelectionKeywords(TypedDict, total=False):
    """The filters of `run_suite` and `list_suite`, as callers may give them."""

    model: str | None
    mode: str | None
    devices: Sequence[str] | None
    architectures: Sequence[str] | None
    tags: Sequence[str] | None
    shard: str | None


class Selection(Record, frozen=True, kw_only=True):
    """Which runs to take.

    `model` and `mode` are regular expressions. A run needs every tag, and one of the devices and architectures.
    """

    model: str = ""
    mode: str = ""
    devices: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    shard: str | None = None

    def of(self, suite: Suite) -> list[CaseRun]:
        if unknown := [name for name in self.devices if name not in suite.devices]:
            message = f"{option_name('devices')} {unknown[0]} is not one of the suite's: {', '.join(suite.devices)}."
            raise InputError(message, option="devices")
        devices = {member for name in self.devices for member in suite.devices[name]}
        model, mode = _pattern("model", self.model), _pattern("mode", self.mode)
        index, count = self._shard()
        runs = [
            run
            for run in suite.runs
            if model.search(run.name)
            and mode.search(run.settings.mode)
            and (not devices or run.device_name in devices)
            and (not self.architectures or run.device.architecture in self.architectures)
            and set(self.tags) <= set(run.case.tags)
        ]
        if not runs:
            raise InputError("No case matches the filters. List the suite with none to see every case.")
        # By the hash of its id alone, so that a run keeps its shard when others come and go.
        return [run for run in runs if int(sha256(run.id.encode()), 16) % count == index - 1]

    def _shard(self) -> tuple[int, int]:
        numbers = re.fullmatch(r"(\d{1,9})/(\d{1,9})", self.shard or "1/1")
        if not numbers or not 1 <= int(numbers[1]) <= int(numbers[2]):
            message = f"{option_name('shard')} must be I/N with I from 1 to N, such as 2/3; got {self.shard!r}."
            raise InputError(message, option="shard")
        return int(numbers[1]), int(numbers[2])


def _pattern(name: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise InputError(f"{option_name(name)} {text!r} is not a regular expression: {error}.", option=name) from error


def list_suite(
    path: files.StrPath, *, remote: Remotes | None = None, **filters: Unpack[SelectionKeywords]
) -> list[CaseRun]:
    """The runs that `filters` choose, for this machine or for `remote`."""
    with _planned(path, remote, filters) as (runs, _):
        return runs


def run_suite(
    path: files.StrPath,
    output: files.StrPath | None = None,
    *,
    cache: files.StrPath | None = None,
    restart: bool = False,
    remote: Remotes | None = None,
    **filters: Unpack[SelectionKeywords],
) -> Results:
    """Builds, verifies and times the cases that `filters` choose, here or shared among the `remote` machines.

    Progress is kept in `output` + ".partial", from which an interrupted suite resumes unless `restart`.
    """
    partial = Path(f"{files.as_path(output, 'results file')}.partial") if output else None
    check_outputs([(output or None, RESULTS_FILE), (partial, RESULTS_FILE)], [path])
    cache = files.as_path(cache or files.cache_folder() / "suite", "cache")
    earlier = Results.read(partial).cases if partial and partial.exists() and not restart else ()
    finished = {case.id: case for case in earlier}
    runner = _Runner(files.as_path(path, "suite file").parent, cache, dict(finished))
    was_asked = bool(filters.get("devices") or filters.get("architectures"))
    with _planned(path, remote, filters) as (runs, fleet):
        cases = runner.on_fleet(runs, fleet, was_asked) if fleet else runner.here(runs, was_asked)
        with contextlib.closing(cases):
            for case in cases:
                finished[case.id] = case
                if partial:
                    saving.write_file(partial, files.to_json(Results(cases=tuple(finished.values()))), RESULTS_FILE)
    results = Results(cases=tuple(finished[run.id] for run in runs))
    if output and partial:
        saving.write_file(output, files.to_json(results), RESULTS_FILE)
        if not runner.has_lost_cases:  # Else running it again takes up only those.
            saving.write_file(partial, None, RESULTS_FILE)
    return results


@contextlib.contextmanager
def _planned(
    path: files.StrPath, remote: Remotes | None, filters: SelectionKeywords
) -> Iterator[tuple[list[CaseRun], Fleet | None]]:
    """The chosen runs, and the machines for them. A mistake in the file is found before any login."""
    selection, file = from_keywords(Selection, filters), files.as_path(path, "suite file")
    suite = read_suite(file, "orin" if remote is not None or system.is_tegra() else "virtual")
    if remote is None:
        yield selection.of(suite), None
        return
    with open_fleet(remote) as fleet:
        # A machine that did not answer may be the Jetson, and its cases must not turn into simulations.
        if not (fleet.lost or any(board.remote.machine.is_tegra for board in fleet.boards)):
            suite = read_suite(file, "virtual")
        runs = selection.of(suite)
        fleet.assign_devices(runs, [name for name, members in suite.devices.items() if members == (name,)])
        yield runs, fleet


def _check_this_machine_suits(runs: list[CaseRun], *, was_asked: bool) -> None:
    boards = sorted({run.device_name for run in runs if not run.device.virtual})
    if system.is_tegra() and len(boards) > 1:
        message = (
            f"These cases are for several boards ({', '.join(boards)}). Say which this is with {option('devices')}."
        )
        raise InputError(message, option="devices")
    if boards and not system.is_tegra() and (was_asked or not any(run.device.virtual for run in runs)):
        raise MachineError(f"The cases for {', '.join(boards)} need a Jetson, and this machine is not one.")


@dataclass
class _Runner:
    """Gives each run's result as it ends. `earlier` are those of an interrupted suite."""

    folder: Path
    cache: Path
    earlier: dict[str, CaseResult]
    has_lost_cases: bool = False

    def here(self, runs: list[CaseRun], was_asked: bool) -> Generator[CaseResult, None, None]:
        _check_this_machine_suits(runs, was_asked=was_asked)
        for number, run in enumerate(runs, 1):
            log.info("[%d/%d] %s", number, len(runs), run.id)
            is_possible = run.device.virtual or system.is_tegra()
            yield self._result(run) if is_possible else _not_run(run, "skipped", "It needs a Jetson.")

    def on_fleet(self, runs: list[CaseRun], fleet: Fleet, was_asked: bool) -> Generator[CaseResult, None, None]:
        unfit = {run.id for run in runs if not fleet.lost and not fleet.takers(run)}
        if unfit and (was_asked or len(unfit) == len(runs)):
            raise MachineError(f"None of these machines has the device and the core for {names_text(sorted(unfit))}.")
        takers = {run.id: [board.remote for board in fleet.takers(run)] for run in runs}
        with contextlib.closing(fleet.share(runs, lambda run, on: self._result(run, on, takers[run.id]))) as shared:
            for run, result in shared:
                if result:
                    yield result
                elif run.id in unfit:
                    yield _not_run(run, "skipped", "None of the machines has its device and its core.")
                else:
                    self.has_lost_cases = True
                    lost = " and ".join(str(error.destination) for error in fleet.lost)
                    yield _not_run(run, "error", f"It did not run, since {lost} dropped out.")

    def _result(self, run: CaseRun, remote: Remote | None = None, peers: Sequence[Remote] = ()) -> CaseResult:
        """Does one run, unless an earlier result came from a machine like `remote` or like one of its `peers`."""
        start, fingerprint, earlier = time.monotonic(), "", self.earlier.get(run.id)
        try:
            job = _job(run, self.folder, self.cache)
            own = _fingerprint(job)
            fingerprint, *others = (_on_machine(own, each) for each in (remote, *peers))
            if earlier and earlier.fingerprint in (fingerprint, *others) and earlier.outcome.status == "passed":
                log.info("%s is kept from the interrupted run.", run.id)
                return earlier
            with spelt_as_keys():
                outcome = run_job(job, remote)
        except DlaError as error:
            if isinstance(error, RemoteError) or not (remote or isinstance(error, InputError)):
                raise
            outcome = JobOutcome(status="error", message=str(error))
        seconds = time.monotonic() - start
        return CaseResult(id=run.id, tags=run.case.tags, fingerprint=fingerprint, seconds=seconds, outcome=outcome)


def _not_run(run: CaseRun, status: Status, message: str) -> CaseResult:
    outcome = JobOutcome(status=status, message=message)
    return CaseResult(id=run.id, tags=run.case.tags, fingerprint="", seconds=0.0, outcome=outcome)


def _on_machine(fingerprint: str, remote: Remote | None) -> str:
    return sha256_of_json([fingerprint, remote.machine]) if remote else fingerprint


def _job(run: CaseRun, folder: Path, cache: Path) -> BenchJob:
    def local(source: Source) -> str:
        return str(fetch(source, cache / "downloads") if isinstance(source, Download) else folder / source)

    def one_or_named(one: Source | None, named: dict[str, Source]) -> dict[str, str] | str | None:
        return local(one) if one else {name: local(source) for name, source in named.items()} or None

    case = run.case
    model = local(case.model) if case.model else None
    build = {name: local(value) if value and name in PATH_OPTIONS else value for name, value in case.build.items()}
    if not (model and is_loadable(model)):
        build["target"] = "virtual" if run.device.virtual else "tensorrt"
    scales = run.settings.scales
    return BenchJob(
        model=model,
        build=build,
        settings=msgspec.structs.replace(run.settings, scales=local(scales) if isinstance(scales, str) else scales),
        inputs=one_or_named(case.input, case.inputs),
        expected=one_or_named(case.expected, case.expected_outputs),
        tolerance=case.tolerance,
        cache=str(cache / "builds"),
    )


def _fingerprint(job: BenchJob) -> str:
    given = [side for side in (job.inputs, job.expected) if side]
    paths = [path for side in given for path in ([side] if isinstance(side, str) else side.values())]
    paths += [job.settings.scales] if isinstance(job.settings.scales, str) else []
    contents = [build_key(job.model, job.build), *(content_digest(Path(path)) for path in paths)]
    return sha256_of_json([job, contents])


def fetch(download: Download, cache: Path) -> Path:
    """A file that a suite names by URL, kept in the cache under its hash."""
    wanted = download.sha256.lower()
    path = cache / (wanted + PurePosixPath(urlsplit(download.url).path).suffix)
    if path.is_file() and sha256(path) == wanted:
        return path
    try:
        with urllib.request.urlopen(download.url, timeout=_TIMEOUT_S) as response:
            content = response.read(files.MAX_BINARY_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"Cannot download {download.url}: {error}.") from error
    if sha256(content) != wanted:
        raise InputError(f"{download.url} has the SHA-256 {sha256(content)}, not {wanted}.")
    saving.write_file(path, content, saving.Kind("download", lambda _: True))  # Named so, any file is a damaged one.
    return path
