"""A job's child process: builds, checks the outputs so that no time is reported for a wrong result, and times."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from dla_toolkit._util.text import names_text, shape_text
from dla_toolkit.bench.benchmark import measure
from dla_toolkit.bench.builds import obtain_loadable
from dla_toolkit.bench.job import BenchJob, JobOutcome, Status, Tolerance, answer_job
from dla_toolkit.data.arrays import StoredArray
from dla_toolkit.data.examples import Example
from dla_toolkit.errors import DlaError, InputError, MismatchError
from dla_toolkit.loadable.bundle import Loadable
from dla_toolkit.runtime.pool import Pool
from dla_toolkit.runtime.run_files import run_loadable
from dla_toolkit.types import Array
from dla_toolkit.verify.comparison import Comparison, TensorResult
from dla_toolkit.verify.thresholds import Baseline
from dla_toolkit.verify.verification import verify_loadable


def check_outputs(loadable: Loadable, job: BenchJob, tolerance: Tolerance) -> None:
    """Checks the outputs on every core to be timed: against the expected files, or else as `verify` would."""
    settings = job.settings
    options = settings.context_options()
    for core in [settings.core] if settings.core != "all" else _cores(loadable, options):
        if job.expected is None:
            verification = verify_loadable(loadable, min_sqnr=tolerance.sqnr_db, core=core, **options)
            _require_passing([tensor for check in verification.checks for tensor in check.tensors])
            if verification.build_fault:
                raise MismatchError(f"The build is broken: {verification.build_fault}.")
            continue
        results = run_loadable(loadable, job.inputs, core=core, **options)
        for name, path in _by_name(job.expected, list(results)).items():
            _compare(name, StoredArray(Path(path)).read(), results[name], tolerance, loadable)


def _cores(loadable: Loadable, options: dict[str, Any]) -> list[int]:
    with Pool(loadable, **options) as pool:
        return [context.core for context in pool.contexts]


def _by_name(expected: dict[str, str] | str, outputs: list[str]) -> dict[str, str]:
    named = {outputs[0]: expected} if isinstance(expected, str) else expected
    if unknown := [name for name in named if name not in outputs]:
        raise InputError(f"The model has no output {names_text(unknown)}; it has {names_text(outputs)}.")
    if isinstance(expected, str) and len(outputs) > 1:
        raise InputError(f"The model has outputs {names_text(outputs)}. Give the expected files by name.")
    return named


def _compare(name: str, expected: Array, result: Array, tolerance: Tolerance, loadable: Loadable) -> None:
    if np.squeeze(expected).shape != np.squeeze(result).shape:
        raise MismatchError(f"Output {name!r} is {shape_text(result.shape)}; expected {shape_text(expected.shape)}.")
    expected = expected.reshape(result.shape)
    is_elementwise = tolerance.atol is not None or tolerance.rtol is not None
    if is_elementwise:
        close = np.isclose(result.astype(float), expected, tolerance.rtol or 0, tolerance.atol or 0, equal_nan=True)
        if not close.all():
            at = tuple(map(int, np.argwhere(~close)[0]))
            raise MismatchError(
                f"Output {name!r} is beyond the tolerance at {np.count_nonzero(~close)} of {close.size} values, "
                f"first at {at}: {result[at]} for {expected[at]}."
            )
    if tolerance.sqnr_db is not None or not is_elementwise:
        # Whoever gives an expected file means it, even after a selection.
        baseline = dataclasses.replace(Baseline.of(name, loadable.manifest, None), follows_selection=False)
        comparison = Comparison(name, baseline, tolerance.sqnr_db)
        comparison.add({name: result}, Example({}, {name: expected}))
        _require_passing([comparison.result()])


def _require_passing(tensors: list[TensorResult]) -> None:
    for tensor in tensors:
        if tensor.verdict == "fail":
            raise MismatchError(f"Output {tensor.name!r} has an SQNR of {tensor.sqnr_db:.1f} dB: {tensor.explanation}.")


def do(job: BenchJob) -> JobOutcome:
    """Does a job in this process. A failure is an outcome too."""
    failure: Status = "build_failed"
    try:
        loadable, was_cached = obtain_loadable(job.model, job.build, job.cache)
        failure = "error"
        if job.tolerance is not None:
            check_outputs(loadable, job, job.tolerance)
        result = measure(loadable, job.inputs, job.settings)
    except MemoryError:
        return JobOutcome(status="out_of_memory", message="It ran out of memory.")
    except DlaError as error:
        is_mismatch = failure == "error" and isinstance(error, MismatchError)
        return JobOutcome(status="mismatch" if is_mismatch else failure, message=str(error))
    latencies = result.times.records()["latencyMs"].tolist() if job.keep_latencies else None
    return JobOutcome(status="passed", report=result.report, latencies_ms=latencies, build_was_cached=was_cached)


if __name__ == "__main__":
    answer_job(do)
