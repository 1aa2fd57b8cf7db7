"""One build, check and timing, done in a process of its own so that a crash or the OOM killer ends nothing else."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from dla_toolkit._util.children import run_child
from dla_toolkit._util.values import Decibels
from dla_toolkit.bench.benchmark import BenchReport
from dla_toolkit.bench.settings import Settings
from dla_toolkit.loadable.manifest import Record
from dla_toolkit.remote.client import Remote

Status = Literal["passed", "mismatch", "regressed", "build_failed", "out_of_memory", "error", "skipped"]
_Limit = Annotated[float, msgspec.Meta(ge=0)]

_MOST_LOG_CHARACTERS = 2000


class Tolerance(Record, frozen=True, kw_only=True):
    """The error allowed in a case's outputs. Every limit given must hold; with none, verify's default bar."""

    sqnr_db: Decibels | None = None
    atol: _Limit | None = None
    rtol: _Limit | None = None


class BenchJob(Record, frozen=True, kw_only=True):
    """One build and timing. `model` is an ONNX file, a prepared folder, a loadable, or None for the sample."""

    model: str | None
    build: dict[str, Any]
    settings: Settings
    inputs: Any = None
    expected: dict[str, str] | str | None = None
    tolerance: Tolerance | None = None
    """None skips the check of the outputs."""
    cache: str | None = None
    keep_latencies: bool = False


class JobOutcome(Record, frozen=True, kw_only=True):
    """How a job ended, with its figures if it got so far."""

    status: Status
    message: str = ""
    report: BenchReport | None = None
    latencies_ms: list[float] | None = None
    build_was_cached: bool = False


def run_job(job: BenchJob, remote: Remote | None = None) -> JobOutcome:
    if remote is None:
        return run_job_in("dla_toolkit.bench.worker", job)
    from dla_toolkit.bench.remote_job import run_job_on  # It imports the compiler.

    return run_job_on(remote, job)


def run_job_in(program: str, job: BenchJob) -> JobOutcome:
    """Runs the job in a child process. `program` is a module that calls `answer_job`."""
    with tempfile.NamedTemporaryFile(prefix="dla_toolkit-") as result:
        child = run_child("-m", program, result.name, stdin=msgspec.json.encode(job))
        if child.status == 0:
            return msgspec.json.decode(Path(result.name).read_bytes(), type=JobOutcome)
    if child.killed:
        return JobOutcome(status="out_of_memory", message=f"It {child.death()}.")
    return JobOutcome(status="error", message=f"It {child.death()}.\n{child.log[-_MOST_LOG_CHARACTERS:]}".strip())


def answer_job(do: Callable[[BenchJob], JobOutcome]) -> None:
    """Does a job in the child. It comes on standard input, and its outcome goes to the file in the argument."""
    Path(sys.argv[1]).write_bytes(msgspec.json.encode(do(msgspec.json.decode(sys.stdin.buffer.read(), type=BenchJob))))
