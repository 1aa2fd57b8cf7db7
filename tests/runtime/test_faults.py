import logging
from contextlib import ExitStack

import numpy as np
import pytest

from dla_toolkit import DeviceError, DeviceTimeoutError, DlaError, virtual
from tests.runtime.models import SMALL, check_sum, failures_among, open_sum, terms
from tests.waiting import until


@pytest.mark.parametrize(("kind", "error"), [("hardware", DeviceError), ("timeout", DeviceTimeoutError)])
def test_a_failed_task_raises_by_name_and_ends_the_context(mode, kind, error):
    virtual.configure(fault_poisons_cuda=False)
    with open_sum(mode) as context:
        check_sum(context.submit(*terms(0)), 0)
        virtual.fail_task(kind)
        with pytest.raises(error, match=r"cudlaErrorDlaErr.*NVIDIA asks for a restart") as raised:
            context.submit(*terms(1))
        assert not raised.value.restart_required
        with pytest.raises(error, match="runs nothing more"):
            context.submit(*terms(2))
        assert virtual.calls()["cudlaSubmitTask"] == 2
    with open_sum(mode) as fresh:
        check_sum(fresh.submit(*terms(2)), 2)


def test_timeout_s_reaches_the_driver():
    virtual.configure(task_time_s=5)
    with open_sum(timeout_s=0.002) as context, pytest.raises(DeviceTimeoutError, match="EngineTimeout"):
        context.submit(*terms(0))


@pytest.mark.parametrize("failing", range(3))
def test_one_at_a_time_the_failed_task_and_those_behind_it_fail_and_none_follows(mode, failing):
    with open_sum(mode, overlap=False) as context:
        virtual.configure(paused=True, fault_poisons_cuda=False)
        virtual.fail_task(after=failing)
        futures = [context.submit_async(*terms(seed)) for seed in range(3)]
        virtual.configure(paused=False)
        assert failures_among(futures) == list(range(failing, 3))
    assert virtual.calls()["cudlaSubmitTask"] == failing + 1


@pytest.mark.parametrize("failing", range(2))
def test_a_failed_task_that_never_signals_times_out_with_its_cause(failing):
    with open_sum(timeout_s=0.1, overlap=True) as context:
        virtual.configure(paused=True, failed_task_signals=False)
        virtual.fail_task(after=failing)
        futures = [context.submit_async(*terms(seed)) for seed in range(2)]
        virtual.configure(paused=False)
        assert failures_among(futures)[0] == failing
        assert "TaskStatusMismatch" in str(futures[failing].exception())
        virtual.clear_faults()


@pytest.mark.parametrize(("status", "name"), [(7, "cudlaErrorUmd"), (0x40000005, "cudlaErrorDlaErrTaskStatusMismatch")])
def test_a_refused_submit_is_not_repeated_and_ends_the_context(mode, status, name):
    with open_sum(mode) as context:
        virtual.fail_call("cudlaSubmitTask", status)
        for _ in range(2):
            with pytest.raises(DeviceError, match=f"cudlaSubmitTask failed with {name}.*runs nothing more"):
                context.submit(*terms(0))
    assert virtual.calls()["cudlaSubmitTask"] == 1


def test_a_task_that_never_ends_fails_those_behind_it_and_ends_the_context(mode):
    virtual.configure(fault_poisons_cuda=False)
    with open_sum(mode, timeout_s=0.01) as context:
        virtual.fail_task("hang", after=1)
        futures = [context.submit_async(*terms(seed)) for seed in range(3)]
        assert failures_among(futures) == [1, 2]
        with pytest.raises(DeviceTimeoutError, match="runs nothing more"):
            context.submit(*terms(0))
        virtual.clear_faults()
        with open_sum(mode) as fresh:
            check_sum(fresh.submit(*terms(5)), 5)


def test_a_failure_that_nobody_asked_for_reaches_synchronize_once_or_else_the_log(caplog):
    with caplog.at_level(logging.WARNING), open_sum() as asked, open_sum() as synchronized, open_sum() as forgotten:
        virtual.fail_task(count=3)
        assert asked.submit_async(*terms(0)).exception()
        asked.synchronize()
        synchronized.submit_async(*terms(1), out=np.empty(SMALL, np.float32))
        with pytest.raises(DeviceError):
            synchronized.synchronize()
        synchronized.synchronize()
        forgotten.submit_async(*terms(2))
    assert caplog.text.count("nobody asked") == 1


def test_a_failure_at_each_step_of_set_up_is_named_and_leaks_nothing(mode):
    with open_sum(mode, depth=2):
        steps = {name: count for name, count in virtual.calls().items() if not name.endswith(("Free", "Clear"))}
    assert len(steps) >= 6
    for name, count in steps.items():
        for after in {0, count // 2, count - 1}:
            with virtual.configured():
                virtual.fail_call(name, 0x30 if name.startswith("NvSci") else 2, after=after, count=None)
                with pytest.raises(
                    DlaError, match=f"{name} failed with .*(OutOfResources|InsufficientMemory)"
                ) as raised:
                    open_sum(mode, depth=2)
            assert virtual.live_objects() == {}, raised.value


@pytest.mark.parametrize("call", ["cuStreamCreate", "cuEventCreate", "cuMemHostAlloc", "cuMemAlloc"])
def test_a_cuda_failure_in_set_up_leaks_nothing(cuda_double, call):
    before = cuda_double.live()
    cuda_double.fail_call(call, nth=2)
    with pytest.raises(DeviceError, match=call):
        open_sum("hybrid")
    assert cuda_double.live() == before


def test_close_frees_cudas_resources_at_once(cuda_double):
    before = cuda_double.live()
    with open_sum("hybrid") as context:
        future = context.submit_async(*terms(0))
    check_sum(future.result(), 0)
    assert cuda_double.live() == before


def test_a_seventeenth_handle_is_refused_without_asking_cudla(mode):
    with ExitStack() as stack:
        contexts = [stack.enter_context(open_sum(mode, depth=1)) for _ in range(16)]
        with pytest.raises(DeviceError, match="holds 16 loadables"):
            open_sum()
        assert virtual.calls()["cudlaCreateDevice"] == 16
        open_sum(core=1).close()
        contexts[0].close()
        check_sum(stack.enter_context(open_sum()).submit(*terms(0)), 0)


def test_a_handle_that_refused_a_semaphore_is_not_used_again():
    virtual.fail_call("cudlaImportExternalSemaphore", 14)
    with open_sum() as context:
        assert (virtual.calls()["cudlaCreateDevice"], virtual.calls()["cudlaDestroyDevice"]) == (2, 1)
        check_sum(context.submit(*terms(0)), 0)


def test_fences_become_deterministic_where_sync_points_are_refused():
    virtual.configure(sync_points=False)
    with open_sum() as context:
        assert failures_among([context.submit_async(*terms(seed)) for seed in range(9)]) == []
    assert "NvSciSyncObjGenerateFence" not in virtual.calls()


def test_cuda_error_911_fails_every_hybrid_context_for_good_and_says_so(cuda_double):
    with open_sum("hybrid") as context, open_sum("hybrid", core=1) as bystander, open_sum() as standalone:
        virtual.fail_task()
        with pytest.raises(DeviceError, match=r"911.*restart the process.*TaskStatusMismatch") as raised:
            context.submit_async(*terms(0)).result()
        assert raised.value.restart_required
        for use in (lambda: context.submit(*terms(1)), lambda: bystander.submit(*terms(1)), lambda: open_sum("hybrid")):
            with pytest.raises(DeviceError, match="911") as raised:
                use()
            assert raised.value.restart_required
        check_sum(standalone.submit(*terms(2)), 2)
    until(lambda: virtual.live_objects() == {})
