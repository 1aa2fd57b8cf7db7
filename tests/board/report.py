"""The one JSON report of a run on a board. It says nothing of who ran it, or where."""

import collections
import getpass
import platform
import re
import time
from pathlib import Path

import numpy as np

from dla_toolkit import __version__, system
from dla_toolkit._util import files, saving
from dla_toolkit._util.text import plural
from tests.board.answers import SERIOUS, TIMING_FIT

_MOST_CHARACTERS = 2000
_PRIVATE_PATH = re.compile(r"(?<![\w.])/(?!(?:usr|dev|sys|proc|lib|etc)/)[^\s/'\"]+/[^\s'\"]*")


def scrubbed(value):
    """Messages may quote paths, and so names."""
    if isinstance(value, dict):
        return {key: scrubbed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrubbed(item) for item in value]
    if not isinstance(value, str):
        return value
    value = value.replace(f"{Path(__file__).parents[2]}/", "./")
    value = value.replace(f"{Path.home()}/", "/any/folder/")  # It may hold spaces.
    value = _PRIVATE_PATH.sub("<path>", value)
    for name in filter(None, (getpass.getuser(), platform.node())):
        value = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "<name>", value)
    return value[:_MOST_CHARACTERS]


def describe_machine():
    return {
        **system.read_board()._asdict(),
        "container": system.is_container(),
        "power_mode": system.power_mode(),
        "tensorrt": system.tensorrt_version(),
        "cuda": system.cuda_version(),
        "architecture": platform.machine(),
        "python": platform.python_version(),
        "numpy": np.__version__,
    }


class Report:
    """A pytest plug-in. Tests give it their answers as the property "answers"."""

    def __init__(self, path, device):
        self.path, self.device = path, device
        self.started = time.monotonic()
        self.checks, self.disagreements, self.timing_path = {}, [], None

    def pytest_runtest_logreport(self, report):
        if report.when != "call" and report.passed:
            return
        name = re.sub(r"^.*/(?:test_)?(\w+)\.py::(?:test_)?", r"\1: ", report.nodeid)
        answers = dict(report.user_properties).get("answers", []) if report.when == "call" else []
        check = self.checks.setdefault(name, {})
        check["outcome"] = "error" if report.failed and report.when != "call" else report.outcome
        if answers:
            check["answers"] = scrubbed({answer.name: answer.value for answer in answers})
        if fit := check.get("answers", {}).get(TIMING_FIT):
            self.timing_path = self.path.with_suffix(".timing.json")
            saving.write_file(self.timing_path, files.to_json(fit), saving.Kind.json("timing parameters", "probe_ms"))
        if not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            text = report.longrepr[2] if report.skipped else crash.message if crash else str(report.longrepr)
            check["reason"] = scrubbed(text)
        found = [(a.name, a.severity, a.ours, a.value) for a in answers if a.disagrees]
        if check["outcome"] == "failed" and SERIOUS not in (entry[1] for entry in found):
            found.append(("the test", SERIOUS, "passes", check["reason"]))
        for about, severity, ours, board in found:
            values = scrubbed({"ours": ours, "board": board})
            self.disagreements.append({"check": name, "about": about, "severity": severity, **values})
        if name.startswith("probes"):  # The next one might take the board down.
            self.write(finished=False)

    def pytest_sessionfinish(self, exitstatus):
        self.write(finished=exitstatus in (0, 1))

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.section(f"where the {self.device} disagreed with dla_toolkit")
        for entry in self.sorted_disagreements():
            line = "{severity}: {check}: {about}: we said {ours!r}, it said {board!r}".format(**entry)
            terminalreporter.line(line[:240])
        unusable = self.outcomes().get("error", 0)
        disagreements = plural(len(self.disagreements), "disagreement")
        terminalreporter.line(f"{disagreements}; {plural(unusable, 'check')} could not run.")
        terminalreporter.line(f"The report, to attach to an issue: {self.path}")
        if self.timing_path:
            terminalreporter.line(f"The timing model's parameters, for estimate --parameters: {self.timing_path}")

    def outcomes(self):
        return dict(collections.Counter(check["outcome"] for check in self.checks.values()))

    def sorted_disagreements(self):
        return sorted(self.disagreements, key=lambda entry: entry["severity"] != SERIOUS)

    def write(self, finished):
        document = {
            "format_version": 1,
            "toolkit": __version__,
            "device": self.device,
            "finished": finished,
            "duration_s": round(time.monotonic() - self.started),
            "machine": describe_machine(),
            "outcomes": self.outcomes(),
            "disagreements": self.sorted_disagreements(),
            "checks": self.checks,
        }
        saving.write_file(
            self.path, files.to_json(document), saving.Kind.marked("board report", b'"finished"', b'"machine"')
        )
