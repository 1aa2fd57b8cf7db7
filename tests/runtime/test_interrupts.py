"""Ctrl-C at every line in turn, and callbacks that would deadlock."""

import itertools
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

from dla_toolkit import Context, InputError, Pool, virtual
from tests.runtime.models import SMALL, TIMEOUT_S, chain, same
from tests.waiting import until

X = np.ones(SMALL, np.float32)
MODELS = {"whole": ("Double",), "split": ("Relu", "sqrt", "Double")}
USES = {
    "map": lambda pool: list(pool.map([X] * 3)),
    "submit": lambda pool: pool.submit(X),
    "submit_converted": lambda pool: pool.submit(X.astype(np.int32), out=np.empty_like(X)),
    "newest": lambda pool: pool.submit_newest(X).result(),
    "callback": lambda pool: (pool.submit_async(X).add_done_callback(id), pool.synchronize()),
    "replay": lambda pool: pool.contexts[0].replay_async().result(),
}


def interrupted(call, line):
    """The KeyboardInterrupt raised at that line, in ours or in any library's code, or None if the call is shorter."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    try:
        sys.settrace(trace)
        call()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.settrace(before)
    return None


def assert_every_slot_works(pool):
    pool.synchronize()
    for context in pool.contexts:
        same(context.submit_async(X).result(TIMEOUT_S), 2 * X)
        assert context.in_flight == 0
    same(list(pool.map([X] * 2)), [2 * X] * 2)


# Python drops an exception that is raised while it finalizes a generator.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("model", ["whole", pytest.param("split", marks=pytest.mark.slow)])
def test_a_pool_survives_ctrl_c_at_any_line(model, use):
    with Pool(chain(*MODELS[model]), device="virtual", depth=1) as pool, ThreadPoolExecutor(1) as other_thread:
        USES[use](pool)
        for line in itertools.count():
            # The traceback is kept, as a prompt keeps it. Another thread would meet any lock that this one still held.
            interrupt = interrupted(lambda: USES[use](pool), line)
            other_thread.submit(assert_every_slot_works, pool).result(TIMEOUT_S)
            if not interrupt and not interrupted(lambda: USES[use](pool), line + 1):
                break
    assert line > 30


def test_ctrl_c_while_the_threads_start_or_stop_leaves_none_behind():
    def use():
        context.submit_async(X)
        context.close()

    before = set(threading.enumerate())
    for line in itertools.count():
        with Context(chain("Double"), device="virtual", depth=1) as context:
            if not interrupted(use, line):
                break
    assert line > 30
    until(lambda: set(threading.enumerate()) <= before)


WAITS_FOR_A_SLOT = {
    "submit": lambda context: context.submit(X),
    "submit_async": lambda context: context.submit_async(X),
    "submit_newest": lambda context: context.submit_newest(X),
    "submit_timed": lambda context: context.submit_timed(X),
    "trace": lambda context: context.trace(X),
    "replay": lambda context: context.replay(),
    "replay_async": lambda context: context.replay_async(),
    "packed_buffers": lambda context: context.packed_buffers(),
}


def in_callback(opened, call):
    """What `call` returns or raises in a callback, as a future. It runs once the virtual DLA is no longer paused."""
    outcome = Future()

    def callback(_):
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    opened.submit_async(X).add_done_callback(callback)
    return outcome


@pytest.mark.parametrize("way", WAITS_FOR_A_SLOT)
def test_a_callback_that_would_wait_for_its_own_slot_is_refused(way):
    with Context(chain("Double"), device="virtual", depth=1) as context:
        with virtual.configured(paused=True):
            outcome = in_callback(context, lambda: (context.submit_async(X), WAITS_FOR_A_SLOT[way](context)))
        assert "callback cannot wait" in str(outcome.exception(5))
        same(context.submit(X), 2 * X)


@pytest.mark.parametrize("model", MODELS)
def test_a_callback_may_run_a_frame_while_there_is_room(model):
    with Context(chain(*MODELS[model]), device="virtual") as context:
        with virtual.configured(paused=True):
            outcome = in_callback(context, lambda: context.submit(X))
        same(outcome.result(5), 2 * X)


def test_a_callback_that_floods_its_pool_is_refused():
    with Pool(chain("Double"), cores=[0], device="virtual", depth=2) as pool:
        with virtual.configured(paused=True):
            outcome = in_callback(pool, lambda: [pool.submit_async(X) for _ in range(3)])
        assert isinstance(outcome.exception(5), InputError)


def test_a_callback_may_wait_for_another_context_unless_that_waits_for_it():
    def wait_for(context):
        both_in_callbacks.wait(TIMEOUT_S)
        return context.submit_async(X).result()

    both_in_callbacks = threading.Barrier(2)
    with Pool(chain("Double"), device="virtual", depth=1) as pool:
        first, second = pool.contexts
        with virtual.configured(paused=True):
            outcome = in_callback(first, lambda: [second.submit_async(X) for _ in range(5)][-1].result())
        same(outcome.result(5), 2 * X)
        with virtual.configured(paused=True):
            outcomes = [in_callback(first, lambda: wait_for(second)), in_callback(second, lambda: wait_for(first))]
        assert InputError in [type(outcome.exception(5)) for outcome in outcomes]
