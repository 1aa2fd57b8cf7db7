"""Tasks overlap, and a later success still cannot hide a failure, though cuDLA keeps one status for a handle."""

import concurrent.futures
import ctypes
from contextlib import ExitStack

import numpy as np
import pytest

from dla_toolkit import DeviceError, RingFullError, cuda, virtual
from dla_toolkit.loadable.container import LoadableFile
from dla_toolkit.runtime.dla_module import SYNCHRONOUS
from tests.cuda.arrays import on_gpu
from tests.runtime.models import TIMEOUT_S, check_sum, fail_from, failures_among, fill_buffers, open_sum, terms
from tests.waiting import until

LIFETIMES = ["latest", "until_read", "sticky"]
EXECUTION_MODE = "CUDA_EXTERNAL_ENGINE_EXECUTION_MODE"


def submitted_while_paused(context):
    with virtual.configured(paused=True):
        futures = [context.submit_async(*terms(seed)) for seed in range(context.depth)]
        count = virtual.calls()["cudlaSubmitTask"]
    assert failures_among(futures) == []
    return count


@pytest.mark.parametrize(
    ("run_mode", "options", "handles", "submitted"),
    [
        ("hybrid", {}, 1, 4),
        ("hybrid", {"depth": 32}, 1, 32),
        ("hybrid", {"overlap": False}, 1, 1),
        ("standalone", {}, 1, 1),
        ("standalone", {"overlap": True}, 2, 2),
        ("standalone", {"overlap": True, "statistics": True}, 1, 1),
    ],
    ids=str,
)
def test_how_many_handles_and_tasks_the_core_gets(cuda_driver, run_mode, options, handles, submitted):
    with open_sum(run_mode, **options) as context:
        assert (submitted_while_paused(context), context.handles) == (submitted, handles)
    assert virtual.calls()["cudlaCreateDevice"] == handles


def test_a_hybrid_module_has_two_streams_whatever_its_depth(cuda_double):
    before = cuda_double.live()["streams"]
    with open_sum("hybrid", depth=8):
        assert cuda_double.live()["streams"] == before + 2


@pytest.mark.parametrize("error_lifetime", LIFETIMES)
def test_a_later_success_cannot_hide_a_failure(mode, error_lifetime):
    virtual.configure(error_lifetime=error_lifetime, fault_poisons_cuda=False)
    with open_sum(mode, overlap=True) as context:
        fill_buffers(context)
        virtual.fail_task()
        module = context._executor.single_module
        tasks = [module.start(terms(seed), SYNCHRONOUS) for seed in range(2)]  # Nobody watches these yet.
        until(lambda: len(virtual.task_records()) == 2)
        for task in tasks:
            with pytest.raises(DeviceError, match="TaskStatusMismatch"):
                module.collect(task)


def test_cuda_tells_of_a_failure_that_cudla_has_forgotten(cuda_double):
    with open_sum("hybrid") as context:
        fill_buffers(context)
        with virtual.configured(paused=True):
            module = context._executor.single_module
            tasks = [module.start(terms(seed), SYNCHRONOUS) for seed in range(3)]
            virtual.fail_task()
            virtual.configure(paused=False)
            until(lambda: "tasks" not in virtual.live_objects())
        assert [bool(record.status) for record in virtual.task_records()] == [True, False, False]
        for task in tasks:
            with pytest.raises(DeviceError, match="911") as raised:
                module.collect(task)
            assert raised.value.restart_required
        cuda_double.reset()  # So that the buffers can be freed.
        cuda.DeviceBuffer(1).close()  # A free waits for every stream.


def test_a_fault_that_only_a_synchronization_reports_is_seen_by_one_who_polls(cuda_double):
    with open_sum("hybrid", spin=True) as context:
        cuda_double.fail_call("cuEventSynchronize", status=911)
        with pytest.raises(DeviceError, match="911"):
            context.submit(*terms(0))


def test_tasks_go_one_at_a_time_if_cuda_is_told_to_ignore_the_dlas_faults(cuda_driver, monkeypatch):
    monkeypatch.setenv(EXECUTION_MODE, "2")
    with open_sum("hybrid") as context:
        assert submitted_while_paused(context) == 1
        virtual.configure(paused=True)
        virtual.fail_task(after=1)
        futures = [context.submit_async(*terms(seed)) for seed in range(4)]
        virtual.configure(paused=False)
        assert failures_among(futures) == [1, 2, 3]
        assert not futures[1].exception().restart_required


@pytest.mark.parametrize("failing", range(3))
@pytest.mark.parametrize("errors_on_other_calls", [False, True])
@pytest.mark.parametrize("error_lifetime", LIFETIMES)
def test_no_task_from_the_failed_one_on_gives_a_result(mode, error_lifetime, errors_on_other_calls, failing):
    virtual.configure(error_lifetime=error_lifetime, errors_on_other_calls=errors_on_other_calls)
    with open_sum(mode, overlap=True) as context:
        fill_buffers(context)
        virtual.configure(paused=True, fault_poisons_cuda=False)
        virtual.fail_task(after=failing)
        futures = [context.submit_async(*terms(seed)) for seed in range(4)]
        virtual.configure(paused=False)
        fail_from(futures, failing)


def test_a_long_task_after_short_ones_does_not_wait_for_the_task_behind_it(cuda_driver):
    with open_sum("hybrid") as context:
        with virtual.configured(arithmetic=False):
            for _ in range(20):
                context.replay()
        virtual.configure(paused=True, task_time_s=0.01)
        virtual.fail_task("late_signal", after=1)
        futures = [context.submit_async(*terms(seed)) for seed in range(2)]
        virtual.configure(paused=False)
        check_sum(futures[0].result(TIMEOUT_S), 0)
        assert not futures[1].done()
        virtual.clear_faults()


@pytest.mark.parametrize("call", ["cudlaCreateDevice", "cudlaModuleLoadFromMemory"])
def test_nothing_goes_on_after_a_second_handle_would_not_open(call):
    virtual.fail_call(call, 2, after=1)
    with pytest.raises(DeviceError, match=call):
        open_sum(overlap=True)


def test_the_last_handle_of_a_core_does_without_a_spare():
    with ExitStack() as stack:
        contexts = [stack.enter_context(open_sum(depth=1, overlap=index > 0)) for index in range(9)]
        assert [context.handles for context in contexts] == [1, *[2] * 7, 1]
        assert virtual.calls()["cudlaCreateDevice"] == 16


def test_each_handle_counts_with_its_file_and_its_dram_pools(monkeypatch):
    with open_sum() as one, open_sum(overlap=True) as two:
        plain = one.device_bytes
        assert two.device_bytes == plain + len(bytes(one.loadable))
        monkeypatch.setattr(LoadableFile, "pools", {"sram": 1 << 20, "local_dram": 5000, "global_dram": 300})
        assert one.device_bytes == plain + 5300
        assert two.device_bytes == plain + len(bytes(one.loadable)) + 2 * 5300


@pytest.mark.parametrize("failing", range(4))
def test_gpu_tasks_start_at_once_on_the_one_handle(cuda_driver, failing):
    virtual.configure(fault_poisons_cuda=False)
    with open_sum("hybrid") as context, cuda.Stream() as stream:
        feeds = [on_gpu(terms(seed)) for seed in range(4)]
        outs = [context.submit(*feeds[0]) for _ in feeds]
        virtual.fail_task(after=failing)
        virtual.configure(paused=True)
        pairs = zip(feeds, outs, strict=True)
        futures = [context.submit_async(*feed, out=out, stream=stream, block=False) for feed, out in pairs]
        assert (virtual.calls()["cudlaSubmitTask"], context.handles) == (8, 1)
        virtual.configure(paused=False)
        assert all(future.exception() for future in futures[failing:])
        for seed in range(failing):
            assert futures[seed].exception() or np.array_equal(outs[seed].to_host(), np.add(*terms(seed)))


def test_a_slow_stream_holds_back_only_the_slot_that_it_has_yet_to_unpack(cuda_double):
    with open_sum("hybrid", depth=2) as context, cuda.Stream() as slow, cuda.PinnedBuffer(4) as memory:
        gate = ctypes.c_uint32.from_address(memory.address)
        gate.value = 0
        cuda.Device(0).call("cuStreamWaitValue32", slow.handle, memory.address, 1, 0)
        try:
            held = context._executor.single_module.runner.acquire(block=True)
            held.release_after(slow.handle)
            check_sum(context.submit_async(*terms(0)).result(TIMEOUT_S), 0)
            held.release()
            in_that_slot = context.replay_async()  # It takes the slot that was freed last.
            assert not concurrent.futures.wait([in_that_slot], timeout=0.05).done
        finally:
            gate.value = 1
        in_that_slot.result(TIMEOUT_S)


def test_a_gpu_task_without_overlap_waits_or_refuses(cuda_double):
    with open_sum("hybrid", overlap=False) as context, concurrent.futures.ThreadPoolExecutor(1) as threads:
        feeds = [on_gpu(terms(seed)) for seed in range(2)]
        outs = [context.submit(*feeds[0]) for _ in feeds]
        with virtual.configured(paused=True):
            context.submit_async(*feeds[0], out=outs[0])
            with pytest.raises(RingFullError):
                context.submit_async(*feeds[1], out=outs[1], block=False)
            waiting = threads.submit(context.submit_async, *feeds[1], out=outs[1])
            assert not concurrent.futures.wait([waiting], timeout=0.02).done
        np.testing.assert_array_equal(waiting.result(TIMEOUT_S).result().to_host(), np.add(*terms(1)))
