import asyncio
import concurrent.futures
import gc
import sys
import threading

import numpy as np
import pytest

from dla_toolkit import ClosedError, Context, FrameDroppedError, InputError, RingFullError, virtual
from tests.runtime.models import TIMEOUT_S, pair, same, sample, submitted
from tests.waiting import until


def check(future, seed):
    same(future.result(TIMEOUT_S), np.add(*pair(seed)))


def test_more_frames_than_slots_each_get_their_own_result_from_one_reused_array(context):
    a, b = pair()
    futures = []
    for seed in range(3 * context.depth):
        a[...], b[...] = pair(seed)
        futures.append(context.submit_async(a, b))
    context.synchronize()
    assert all(future.done() for future in futures)
    for seed, future in enumerate(futures):
        check(future, seed)


def test_a_full_ring_blocks_or_refuses(context):
    virtual.configure(paused=True)
    futures = [context.submit_async(*pair(seed), block=False) for seed in range(context.depth)]
    with pytest.raises(RingFullError):
        context.submit_async(*pair(), block=False)
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        blocked = threads.submit(context.submit_async, *pair(context.depth))
        assert not concurrent.futures.wait([blocked, *futures], timeout=0.02).done
        assert not futures[0].cancel()
        virtual.configure(paused=False)
    for seed, future in enumerate([*futures, blocked.result()]):
        check(future, seed)


def test_newest_frame_mode_runs_the_first_and_the_last_and_counts_the_rest(context):
    virtual.configure(paused=True)
    first, *stale, last = [context.submit_newest(*pair(seed)) for seed in range(12)]
    assert context.dropped == len(stale)
    virtual.configure(paused=False)
    check(last, 11)
    assert all(isinstance(future.exception(), FrameDroppedError) for future in stale)
    assert len(virtual.task_records()) == 2
    # The first result too gives way, if the last was ready before anyone had collected it.
    assert context.dropped == len(stale) + bool(first.exception())
    context.synchronize()


def test_newest_frame_mode_never_waits_for_a_slow_consumer(standalone):
    go_on = threading.Event()
    with virtual.configured(paused=True):
        standalone.submit_async(*pair()).add_done_callback(lambda _: go_on.wait(TIMEOUT_S))
    futures = []
    for seed in range(10):
        futures.append(standalone.submit_newest(*pair(seed)))
        until(lambda: standalone.dropped == len(futures) - 1)
    go_on.set()
    check(futures[-1], 9)


def test_newest_frames_leave_ordinary_tasks_alone(standalone):
    virtual.configure(paused=True)
    ordinary = [standalone.submit_async(*pair(seed)) for seed in range(2)]
    newest = [standalone.submit_newest(*pair(seed)) for seed in range(2, 6)]
    virtual.configure(paused=False)
    for seed, future in [*enumerate(ordinary), (5, newest[-1])]:
        check(future, seed)


def test_futures_are_awaitable_and_the_loop_runs_meanwhile(context):
    async def main():
        virtual.configure(paused=True)
        asyncio.get_running_loop().call_soon(lambda: virtual.configure(paused=False))
        return await asyncio.gather(*(context.submit_async(*pair(seed)) for seed in range(3)))

    same(asyncio.run(main()), [np.add(*pair(seed)) for seed in range(3)])


def test_giving_up_on_an_await_harms_no_task(standalone):
    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(future, 0.001)

    virtual.configure(paused=True)
    future = standalone.submit_async(*pair())
    asyncio.run(main())
    virtual.configure(paused=False)
    check(future, 0)


def test_close_finishes_the_tasks_in_flight(context):
    virtual.configure(task_time_s=0.005)
    futures = [context.submit_async(*pair(seed)) for seed in range(context.depth)]
    context.close()
    assert virtual.live_objects() == {}
    for seed, future in enumerate(futures):
        assert future.done()
        check(future, seed)


def test_close_finishes_another_threads_submit_and_turns_away_one_that_waits_for_a_slot():
    context = Context(sample(), device="virtual", depth=1)
    virtual.configure(paused=True)
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        running = threads.submit(context.submit, *pair())
        submitted(1)
        waiting = threads.submit(context.submit, *pair(1))
        threads.submit(context.close)
        assert isinstance(waiting.exception(TIMEOUT_S), ClosedError)
        virtual.configure(paused=False)
    check(running, 0)


def test_a_callback_may_submit_and_may_close(standalone):
    virtual.configure(paused=True)
    later = concurrent.futures.Future()

    def submit_and_close(_):
        future = standalone.submit_async(*pair(1))
        standalone.close()
        later.set_result(future)

    standalone.submit_async(*pair()).add_done_callback(submit_and_close)
    virtual.configure(paused=False)
    check(later.result(TIMEOUT_S), 1)


@pytest.mark.parametrize("wait", [lambda context, future: future.result(), lambda context, _: context.synchronize()])
def test_a_callback_that_waits_for_its_own_thread_is_told_so(standalone, wait):
    def callback(_):
        try:
            wait(standalone, later)
        except InputError as error:
            errors.append(error)

    errors = []
    with virtual.configured(paused=True):
        first, later = (standalone.submit_async(*pair(seed)) for seed in range(2))
        first.add_done_callback(callback)
    check(later, 1)
    assert "callback cannot wait" in str(errors[0])


def test_a_callback_that_exits_strands_no_later_future(standalone):
    virtual.configure(paused=True)
    standalone.submit_async(*pair()).add_done_callback(sys.exit)
    later = standalone.submit_async(*pair(1))
    virtual.configure(paused=False)
    check(later, 1)


def test_a_forgotten_context_finishes_its_tasks_and_then_frees_everything(mode):
    threads = set(threading.enumerate())
    virtual.configure(paused=True)
    future = Context(sample(), mode=mode, device="virtual").submit_async(*pair())
    gc.collect()
    virtual.configure(paused=False)
    check(future, 0)
    until(lambda: virtual.live_objects() == {} and set(threading.enumerate()) <= threads)


def test_time_behind_another_model_on_the_core_is_waiting_and_not_running(standalone):
    with Context(sample(), device="virtual") as other:
        virtual.configure(paused=True)
        virtual.fail_task("late_signal", after=1)
        futures = [context.submit_async(*pair()) for context in (standalone, other)]
        virtual.configure(paused=False)
        futures[0].result()
        virtual.clear_faults()
    earlier, later = (future.timeline[0] for future in futures)
    assert later.submitted < later.started == earlier.completed
