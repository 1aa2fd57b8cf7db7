"""A job for another machine: the model is prepared here, so that calibration data stays, and all else is done there.

As a program, it is the child process that prepares.
"""

import contextlib
import dataclasses
import shutil
import tempfile
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from dla_toolkit.bench.builds import build_key
from dla_toolkit.bench.job import BenchJob, JobOutcome, answer_job, run_job, run_job_in
from dla_toolkit.compiler import prepared
from dla_toolkit.compiler.api import prepare
from dla_toolkit.compiler.backends.remote import read_timings, timing_cache_to_send
from dla_toolkit.compiler.backends.tensorrt.backend import write_timing_cache
from dla_toolkit.compiler.options import BOARD_OPTIONS
from dla_toolkit.compiler.pipeline import without_unasked_samples
from dla_toolkit.errors import DlaError, InputError
from dla_toolkit.loadable.bundle import Loadable, is_loadable
from dla_toolkit.remote.arguments import data_path_to_send, loadable_to_send, prepared_to_send, scales_to_send
from dla_toolkit.remote.client import Remote, Upload
from dla_toolkit.remote.worker import kept_folder

_BACKEND_OPTIONS = ("target", "timing_cache")
_preparing: dict[Path, threading.Lock] = defaultdict(threading.Lock)


@dataclasses.dataclass
class _Files:
    """A job's files: a loadable, or else a prepared folder; and the rest, which arrive as paths."""

    loadable: Loadable | None
    prepared: Any
    inputs: Any
    expected: Any
    timing_cache: Any


def run_job_on(remote: Remote, job: BenchJob) -> JobOutcome:
    """Runs a job on another machine. If that stops answering, the RemoteError says nothing of the job."""
    with tempfile.TemporaryDirectory(prefix="dla_toolkit-") as scratch:
        loadable, sent, build = None, None, job.build
        if job.model and is_loadable(job.model):
            loadable = loadable_to_send(job.model)
        else:
            folder, outcome = _prepare_in_child(job, remote.machine.board.jetpack, Path(job.cache or scratch))
            if outcome.status != "passed":
                return outcome
            sent = prepared_to_send(folder)
            build = {name: value for name, value in build.items() if name in {*BOARD_OPTIONS, *_BACKEND_OPTIONS}}
        cache = Path(build["timing_cache"]) if build.get("timing_cache") else None
        data = _each(job.inputs, data_path_to_send), _each(job.expected, Upload)
        files = _Files(loadable, sent, *data, timing_cache_to_send(cache))
        settings = replace(job.settings, scales=scales_to_send(job.settings.scales))
        bare = replace(job, model=None, build=build, settings=settings, inputs=None, expected=None)
        outcome, timings = remote.call("Building and timing", _run, bare, files)
    if cache and timings:
        write_timing_cache(cache, timings)
    return outcome


def _each(paths: Any, change: Any) -> Any:
    if isinstance(paths, dict):
        return {name: change(path) for name, path in paths.items()}
    return None if paths is None else change(paths)


def _run(job: BenchJob, files: _Files) -> tuple[JobOutcome, bytes | None]:
    """Runs a job on the board. Gives its outcome, and the timing cache if the build changed it."""
    model = str(files.loadable.save(files.loadable.name) if files.loadable else files.prepared)
    before = read_timings(files.timing_cache)
    build = {**job.build, **({"timing_cache": str(files.timing_cache)} if files.timing_cache else {})}
    cache = None
    if job.cache and files.prepared:
        cache = str(kept_folder(f"build-{build_key(model, build)}"))
    data = {"inputs": _each(files.inputs, str), "expected": _each(files.expected, str)}
    job = replace(job, model=model, build=build, cache=cache, **data)
    outcome = run_job(job)
    after = read_timings(files.timing_cache)
    return outcome, None if after == before else after


def _prepare_in_child(job: BenchJob, jetpack: str | None, cache: Path) -> tuple[Path, JobOutcome]:
    options = {name: value for name, value in job.build.items() if name not in _BACKEND_OPTIONS}
    if not (job.model and Path(job.model).is_dir()):
        options["jetpack"] = options.get("jetpack") or jetpack
    folder = cache / build_key(job.model, options) / f"{Path(job.model or 'sample').stem}.prepared"
    with _preparing[folder]:  # Two boards may want the same.
        return folder, run_job_in(__name__, replace(job, build=options, cache=str(folder)))


def _prepare(job: BenchJob) -> JobOutcome:
    """Makes `job.cache` a whole prepared folder of the job's model and options, unless it is one."""
    folder = Path(str(job.cache))
    try:
        with contextlib.suppress(InputError):
            prepared.load(folder, {})
            return JobOutcome(status="passed")
        shutil.rmtree(folder, ignore_errors=True)
        if job.model and Path(job.model).is_dir():
            prepared.save(without_unasked_samples(prepared.load(Path(job.model), job.build)), folder)
        else:
            prepare(job.model, folder, **job.build)
    except MemoryError:
        return JobOutcome(status="out_of_memory", message="It ran out of memory.")
    except DlaError as error:
        return JobOutcome(status="build_failed", message=str(error))
    return JobOutcome(status="passed")


if __name__ == "__main__":
    answer_job(_prepare)
