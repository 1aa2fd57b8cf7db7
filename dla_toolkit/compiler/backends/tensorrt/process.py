"""The builder's process: the JSON files that pass to and from builder.py, its running, and the ways it fails."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

import msgspec

from dla_toolkit._util.children import ChildExit, run_child
from dla_toolkit.compiler.backends.tensorrt.messages import Cause, log_tail, tells_of_machines_fault
from dla_toolkit.errors import DlaError, DoesNotFitError, MachineError

log = logging.getLogger(__name__)

_QUESTION_TIMEOUT_S = 120


class BuilderError(DlaError):
    """TensorRT gave no loadable. `log` is all that it printed, and `causes` are its complaints.

    A build that has tried its second forms adds the user's `nodes` at fault, and the path of any `bug_report`.
    """

    nodes: tuple[str, ...] = ()
    bug_report: Path | None = None
    is_sped_up: bool = False
    """Whether a speed rewrite changed any of those nodes."""

    def __init__(self, message: str, log: str = "", causes: Sequence[Cause] = ()) -> None:
        super().__init__(message)
        self.log = log
        self.causes = causes

    def add(self, line: str) -> None:
        """Ends the message with one more line."""
        self.args = (f"{self}\n{line}",)


class NetworkRefusedError(BuilderError, DoesNotFitError):
    """TensorRT will not put this network on DLA."""


class BuilderMissingError(BuilderError, MachineError):
    """TensorRT is absent or broken, or lacks DLA support, a core or memory."""


class BuilderCrashError(BuilderError):
    """The builder died, or returned something other than what was asked."""


class BuilderKilledError(BuilderCrashError, MachineError):
    """The builder died through no fault of the network's, most likely for want of memory."""


class IoTensor(TypedDict):
    """An input or output. `format` names a member of TensorFormat, and `dtype` one of DataType."""

    format: str
    dtype: str


class WeakTyping(TypedDict):
    """What a weakly typed network cannot read from its ONNX file. Both tables are by tensor name."""

    int8: bool
    ranges: dict[str, float]
    made_in_fp16: dict[str, bool]
    """For the output of every node, whether that node is pinned to FP16."""


class Request(TypedDict):
    """What to build from model.onnx."""

    edges: dict[str, IoTensor]
    precisions: WeakTyping | None
    pools: dict[str, int]
    sparse: bool
    verbose: bool


class BuilderReport(TypedDict):
    """The builder's answer. `stage` is the last that was begun: unless it is "done", the one that failed."""

    stage: Literal["import", "start", "parse", "build", "done"]
    version: str
    cores: int
    detail: str


class BuilderResult(NamedTuple):
    """All that the builder's process left."""

    report: BuilderReport
    log: str
    loadable: bytes | None
    timing_cache: bytes | None


def run_builder(task: Literal["version", "cores", "build"], contents: Mapping[str, bytes] = {}) -> BuilderResult:
    """Run builder.py in a child process. A build has no timeout: Ctrl-C ends it."""
    script, timeout_s = Path(__file__).with_name("builder.py"), None if task == "build" else _QUESTION_TIMEOUT_S
    try:
        with tempfile.TemporaryDirectory(prefix="dla_toolkit-") as folder:
            for name, content in contents.items():
                Path(folder, name).write_bytes(content)
            child = run_child("-u", "-X", "faulthandler", script, task, folder, timeout_s=timeout_s)
            left = (Path(folder, name) for name in ("report.json", "loadable", "new.cache"))
            report, loadable, cache = (path.read_bytes() if path.exists() else None for path in left)
    except OSError as error:
        raise BuilderMissingError(f"Cannot run the builder: {error}. It needs room in TMPDIR.") from error
    if child.log:
        log.debug("TensorRT's log:\n%s", child.log.rstrip())
    if child.status or report is None:
        crash = BuilderKilledError if _is_starved(child) else BuilderCrashError
        kind = crash if task == "build" else BuilderMissingError
        raise kind(f"TensorRT {_death_and_cure(child, task)}{log_tail(child.log)}", child.log)
    return BuilderResult(msgspec.json.decode(report, type=BuilderReport), child.log, loadable, cache)


def _is_starved(child: ChildExit) -> bool:
    return child.killed or tells_of_machines_fault(child.log)


def _death_and_cure(child: ChildExit, task: str) -> str:
    when, cure = " as it started", "Install the TensorRT of this JetPack again."
    if child.killed or child.timed_out_after_s:
        cure = "Close other programs, or add swap." if child.killed else "Restart the board."
    elif task == "build":
        when, cure = " while building", "Close other programs, and run `doctor`." if _is_starved(child) else ""
    return f"{child.death(when)}. {cure}".rstrip()
