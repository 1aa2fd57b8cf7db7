"""Injected faults, set times, and the life of the process."""

import os
import subprocess
import sys
import time

import pytest

from dla_toolkit import DeviceError, virtual
from tests.conformance.cudla import Status, status_of
from tests.conformance.mixer import PLAIN, Mixer
from tests.conftest import ROOT


def test_each_set_up_call_can_fail(stand_in):
    def set_up():
        with stand_in.loaded():
            pass

    set_up()
    steps = {name: count for name, count in virtual.calls().items() if not name.endswith(("Free", "Close", "Clear"))}
    for name in steps.keys() - {"cudlaDestroyDevice", "cudlaMemUnregister", "cudlaModuleUnload"}:
        virtual.fail_call(name, 5, after=steps[name] - 1)
        assert status_of(set_up) == 5, name
    set_up()


def test_a_fault_strikes_the_task_and_core_asked_for(stand_in):
    virtual.fail_task("hardware", after=1, core=1)
    with stand_in.loaded(core=0) as spared, stand_in.loaded(core=1) as struck:
        assert [[handle.run() for _ in range(3)] for handle in (spared, struck)] == [
            [0, 0, 0],
            [0, Status.TASK_STATUS_MISMATCH, 0],
        ]


def test_a_failed_task_leaves_the_earlier_output(stand_in):
    with stand_in.loaded() as handle:
        assert PLAIN.computes(handle, seed=1)
        virtual.fail_task("timeout")
        assert not PLAIN.computes(handle, seed=2)
        assert PLAIN.holds_result(handle, seed=1)


@pytest.mark.parametrize(
    ("lifetime", "expected"), [("latest", [1, 1, 0]), ("until_read", [1, 0, 0]), ("sticky", [1, 1, 1])]
)
def test_how_long_an_error_lasts(stand_in, lifetime, expected):
    with virtual.configured(error_lifetime=lifetime), stand_in.loaded() as handle:
        virtual.fail_task()
        assert [bool(status) for status in (handle.run(), handle.last_error(), handle.run())] == expected


def test_other_calls_may_report_an_error_and_still_free(stand_in):
    with virtual.configured(errors_on_other_calls=True, error_lifetime="sticky"), stand_in.loaded() as handle:
        virtual.fail_task("timeout")
        handle.run()
        assert status_of(handle.start) == Status.ENGINE_TIMEOUT
        assert handle.unload() == Status.ENGINE_TIMEOUT


def test_a_hang_holds_its_core_alone_until_cleared(stand_in):
    with stand_in.loaded(core=0) as hung, stand_in.loaded(core=0) as behind, stand_in.loaded(core=1) as beside:
        virtual.fail_task("hang", core=0)
        hung.start()
        behind.start()
        assert PLAIN.computes(beside)
        assert not behind.wait(0.05)
        virtual.clear_faults()
        assert behind.wait()
        assert (hung.last_error(), behind.last_error()) == (Status.ENGINE_TIMEOUT, Status.SUCCESS)


def test_a_task_that_outlasts_its_timeout_fails(stand_in):
    with virtual.configured(task_time_s=1000), stand_in.loaded() as handle:
        handle.library.call("cudlaSetTaskTimeoutInMs", handle.device, 1)
        assert handle.run() == Status.ENGINE_TIMEOUT


def test_records_show_set_times_one_after_another(stand_in):
    with virtual.configured(arithmetic=False, task_time_s=0.002), stand_in.loaded(core=1) as handle:
        with virtual.configured(paused=True):
            for _ in range(3):
                handle.start()
            assert virtual.task_records() == []
        assert handle.wait()
        assert not handle.outputs[0].host.any()
    records = virtual.task_records()
    assert [(record.core, record.status) for record in records] == [(1, 0)] * 3
    assert all(record.submitted <= record.start <= record.end - 0.0019 for record in records)
    assert [record.start for record in records[1:]] == [record.end for record in records[:-1]]


def test_arithmetic_can_be_switched_on_after_the_load(stand_in):
    with virtual.configured(arithmetic=False), stand_in.loaded() as handle:
        assert not PLAIN.computes(handle)
        virtual.configure(arithmetic=True)
        assert PLAIN.computes(handle)


def test_the_first_task_after_a_rest_takes_longer(stand_in):
    with virtual.configured(resume_time_s=1000), stand_in.loaded() as handle:
        handle.library.call("cudlaSetTaskTimeoutInMs", handle.device, 1)
        time.sleep(0.51)
        assert handle.run() == Status.ENGINE_TIMEOUT


def test_a_borrowed_loadable_must_stay(stand_in):
    with virtual.configured(borrows_loadable=True), stand_in.loaded() as handle:
        assert PLAIN.computes(handle)
        handle.content[0] = b"?"
        assert not PLAIN.computes(handle)


def test_a_hybrid_fault_that_cannot_reach_cuda_releases_the_stream_and_stays_on_the_handle(stand_in, cuda_driver):
    with virtual.configured(fault_poisons_cuda=False), stand_in.loaded(mode="hybrid") as handle:
        virtual.fail_task()
        assert [handle.run(), handle.run()] == [Status.TASK_STATUS_MISMATCH] * 2


def test_a_hybrid_fault_that_cuda_is_told_to_ignore_is_hidden_by_a_later_success(stand_in, cuda_driver, monkeypatch):
    monkeypatch.setenv("CUDA_EXTERNAL_ENGINE_EXECUTION_MODE", "2")
    with stand_in.loaded(mode="hybrid") as handle:
        virtual.fail_task()
        assert [handle.run(), handle.run()] == [Status.TASK_STATUS_MISMATCH, Status.SUCCESS]


def test_a_hybrid_fault_gives_cuda_error_911_on_the_double(stand_in, cuda_double):
    with stand_in.loaded(mode="hybrid") as handle:
        virtual.fail_task()
        with virtual.configured(paused=True):
            handle.start()
            virtual.configure(paused=False)
            with pytest.raises(DeviceError, match="911"):
                handle.wait()
        assert handle.last_error() == Status.TASK_STATUS_MISMATCH
        cuda_double.reset()


def test_hybrid_handles_do_not_wait_for_each_other(stand_in, cuda_driver):
    with stand_in.loaded(0, "hybrid") as hung, stand_in.loaded(1, "hybrid") as beside:
        virtual.configure(fault_poisons_cuda=False)
        virtual.fail_task("hang", core=0)
        hung.start()
        try:
            assert PLAIN.computes(beside)
            beside.library.call("cudlaMemUnregister", beside.device, beside.inputs[0].pointer)
            assert not hung.wait(0.02)
        finally:
            virtual.clear_faults()
            assert hung.wait()


CHILD = """
import os, sys
from dla_toolkit import virtual
from tests.conformance.cudla import Library
from tests.conformance.handles import Standalone

def busy_handle():
    handle = Standalone(Library(virtual.library_path()), 0).load(open(sys.argv[1], "rb").read()).allocate_tensors()
    assert handle.run() == 0
    for _ in range(30):
        handle.start()
    return handle

inherited = busy_handle()
for _ in range(5):
    if not os.fork():
        assert inherited.last_error() == 8
        kept = busy_handle()
        sys.exit(0)
    assert os.wait()[1] == 0
kept = busy_handle()
"""


@pytest.mark.slow
def test_exit_and_fork_with_arithmetic_under_way(stand_in, tmp_path):
    (tmp_path / "busy.dla").write_bytes(bytes(stand_in.build(Mixer(shape=(1, 32, 64, 64), channels=64))))
    command = [sys.executable, "-W", "ignore", "-c", CHILD, tmp_path / "busy.dla"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(("text", "fragment"), [('{"cores": 1}', "cores=1"), ("cores=1", virtual.ENVIRONMENT_VARIABLE)])
def test_switches_from_the_environment(text, fragment):
    command = [sys.executable, "-c", "from dla_toolkit import virtual; print(virtual.switches())"]
    result = subprocess.run(
        command, env=os.environ | {virtual.ENVIRONMENT_VARIABLE: text}, capture_output=True, text=True
    )
    assert fragment in result.stdout + result.stderr.rpartition("InputError")[2]
