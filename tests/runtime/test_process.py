import signal
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.runtime.models import sample


@pytest.fixture
def play(tmp_path):
    def run(name, mode="standalone"):
        command = [sys.executable, "-m", "tests.runtime.scenarios", name, sample().save(tmp_path / "sum.dla"), mode]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=ROOT)

    return run


def printed(process):
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


def test_running_imports_no_heavy_library(play):
    assert printed(play("light_imports")) == []


def test_exit_finishes_the_tasks_in_flight(play, mode):
    process = play("exit_with_tasks_in_flight", mode)
    assert (printed(process), process.stderr) == (["2.0"] * 3, "")


@pytest.mark.parametrize(
    "name",
    [
        "exit_with_daemon_threads_submitting",
        "exit_with_daemon_threads_packing",
        "exit_while_a_daemon_thread_words_an_error",
    ],
)
def test_exit_survives_daemon_threads(play, name):
    assert printed(play(name)) == ["True"]


def test_a_forked_child_can_neither_use_nor_free_its_parents_context(play, mode):
    assert printed(play("fork_with_a_task_in_flight", mode)) == ["True", "False", "0", "2.0", "True"]


def test_every_wait_yields_to_ctrl_c_and_the_context_stays_whole(play, mode):
    assert printed(play("ctrl_c_in_each_wait", mode)) == ["True"] * 5 + ["{}"]


@pytest.mark.slow
def test_a_signal_handler_may_close_the_context_that_is_waiting(play, mode):
    assert printed(play("close_in_a_signal_handler", mode)) == ["True", "{}"]


@pytest.mark.slow
def test_the_buffers_of_a_task_that_never_ended_are_kept(play, mode):
    process = play("close_with_a_task_that_never_ends", mode)
    assert printed(process) == ["True", "True", "[]"]
    assert "stay allocated" in process.stderr


@pytest.mark.slow
def test_ctrl_c_does_not_wait_out_a_hung_task(play, mode):
    process = play("ctrl_c_ends_a_program_whose_dla_hangs", mode)
    assert process.returncode in (-signal.SIGINT, 128 + signal.SIGINT), process.stderr
    assert process.stderr.splitlines()[-1] == "KeyboardInterrupt"
