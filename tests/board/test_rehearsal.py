"""The on-device run, rehearsed with no board: on the virtual DLA, and on a faked Orin."""

import getpass
import json
import os
import platform
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.board.answers import Answer
from tests.board.probes.registry import Probe, run_apart
from tests.board.report import scrubbed
from tests.conformance import impostor
from tests.conftest import ROOT
from tests.system.fake_root import fake_root
from tests.tensorrt_backend import fake


def run_board_tests(tmp_path, device, *arguments):
    """The exit status, what was printed, and the report."""
    path = tmp_path / "report.json"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--board-report={path}"]
    result = subprocess.run([*command, "--device", device, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert path.exists(), result.stdout + result.stderr
    text = path.read_text()
    assert not any(private in text for private in (str(ROOT), str(tmp_path), str(Path.home()) + "/"))
    return result.returncode, result.stdout, json.loads(text)


def fake_orin(monkeypatch, tmp_path, **switches):
    fake_root(monkeypatch, tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(fake.install(monkeypatch, tmp_path).folder), prepend=os.pathsep)
    impostor.install(monkeypatch, tmp_path / "libraries", **switches)


def disagreements(report):
    return {(entry["check"], entry["about"], entry["severity"]) for entry in report["disagreements"]}


@pytest.mark.slow
def test_the_whole_run_agrees_with_the_virtual_dla(cuda_double, tmp_path):
    status, printed, report = run_board_tests(
        tmp_path, "rehearsal", "--risky-probes", "tests/board", "tests/conformance"
    )
    assert (status, report["disagreements"]) == (0, []), printed
    assert (report["device"], report["finished"]) == ("virtual DLA", True)
    passed = [name for name, check in report["checks"].items() if check["outcome"] == "passed"]
    for kind, least in {
        "cudla: ": 60,
        "context: ": 60,
        "builds: rule": 120,
        "builds: rewrite": 40,
        "probes: ": 25,
    }.items():
        assert sum(name.startswith(kind) for name in passed) >= least, kind


@pytest.mark.slow
def test_planted_disagreements_are_reported_from_a_faked_orin(cuda_double, monkeypatch, tmp_path):
    """This takes the paths that only a board takes: TensorRT, a real identifier, and libraries found by SONAME."""
    fake_orin(monkeypatch, tmp_path, corrupt_outputs=True, handle_limit_status=3)
    chosen = [
        "tests/conformance/test_context.py::test_the_sample_adds_exactly[fp16-hybrid]",
        *(f"tests/board/test_builds.py::test_rule[{name}]" for name in ("Relu", "Exp", "kernel 33")),
        *(f"tests/board/test_probes.py::test_probe[{name}]" for name in ("handle_limits", "task_limits")),
    ]
    status, printed, report = run_board_tests(tmp_path, "orin", *chosen)
    assert disagreements(report) == {
        ("context: the_sample_adds_exactly[fp16-hybrid]", "the test", "serious"),
        ("builds: rule[Relu]", "numbers agree", "serious"),
        ("builds: rule[kernel 33]", "builds", "harmless"),  # The fake TensorRT knows few limits.
        ("probes: probe[handle_limits]", "a 17th handle", "harmless"),
    }, printed
    assert status == 1
    assert "4 disagreements" in printed
    assert report["checks"]["probes: probe[task_limits]"]["outcome"] == "skipped"
    assert report["machine"]["l4t"] == "36.4.3"


@pytest.mark.slow
def test_statistics_comparisons_and_pooled_memory_pass_on_a_faked_orin(cuda_double, monkeypatch, tmp_path):
    fake_orin(monkeypatch, tmp_path)
    chosen = "test_statistics_name_layers or (test_rule and Equal and INT8) or (test_probe and kinds_of_memory)"
    files = "tests/conformance/test_cudla.py", "tests/board/test_builds.py", "tests/board/test_probes.py"
    status, printed, report = run_board_tests(tmp_path, "orin", *files, "-k", chosen)
    assert (status, report["outcomes"]) == (0, {"passed": 4}), printed


@pytest.mark.slow
def test_missing_hardware_is_a_failure(monkeypatch, tmp_path):
    impostor.install(monkeypatch, tmp_path / "libraries", cores=0)
    status, printed, report = run_board_tests(tmp_path, "orin", "tests/conformance/test_context.py", "-k", "sample")
    assert (status, report["outcomes"]) == (1, {"error": 4})
    assert "doctor" in printed


def crashing(dla):
    yield Answer("before", 1)
    os.kill(os.getpid(), signal.SIGKILL)


def hanging(dla):
    yield Answer("before", 1)
    threading.Event().wait()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ask", "deadline_s", "ending"), [(crashing, 60, "it died of SIGKILL"), (hanging, 1, "it hung")]
)
def test_a_probe_that_crashes_or_hangs_keeps_its_answers(stand_in, ask, deadline_s, ending):
    answers = run_apart(Probe(ask, {}, (), risky=False), stand_in, deadline_s=deadline_s)
    assert [answer.value for answer in answers] == [1, ending]
    assert answers[-1].disagrees


def test_the_report_names_no_person_or_place(monkeypatch):
    monkeypatch.setenv("HOME", "/home/some one")
    monkeypatch.setattr(getpass, "getuser", lambda: "someone")
    monkeypatch.setattr(platform, "node", lambda: "lab-robot")
    message = (
        "someone on lab-robot: '/home/some one/a.dla', /tmp/pytest-of-someone/b and /dev/nvhost-ctrl-nvdla0 Conv/input1"
    )
    assert scrubbed({"reason": [message]}) == {
        "reason": ["<name> on <name>: '<path>', <path> and /dev/nvhost-ctrl-nvdla0 Conv/input1"]
    }
