"""Jobs in flight: their futures, when each step happened, and the threads that finish them.

Ctrl-C can strike a caller between any two lines, and a lock that it left held would stop the finishers for good. So
what runs on a caller's thread takes none, not even the base Future's: it shares only through single calls on lists,
sets, dicts and queues, which are atomic.
"""

import _thread
import concurrent.futures
import logging
import os
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures._base import FINISHED, RUNNING
from contextlib import AbstractContextManager, contextmanager, nullcontext
from queue import Empty, SimpleQueue
from threading import get_ident
from typing import Any, NamedTuple

from dla_toolkit.errors import ClosedError, DlaError, FrameDroppedError
from dla_toolkit.runtime.faults import callback_wait_error, closed_error, forked_error

log = logging.getLogger(__name__)

Steps = Generator[None, None, Any]
"""A job. It pauses after starting each DLA task, and returns the result."""

_MOST_FAILURES_KEPT = 64


class TaskTimes(NamedTuple):
    """When each step of one DLA part's task happened, in seconds on `time.perf_counter`'s clock.

    `submitted` is when the call that submits or queues the task returned. `started` is when that task was going to
    cuDLA and its core had finished this process's earlier tasks, so on an idle core it comes first. `completed` is when
    the host saw the end. In hybrid mode the copies lie between the last two.
    """

    pack_start: float
    pack_end: float
    submitted: float
    started: float
    completed: float
    unpack_start: float
    unpack_end: float


class HostTimes(NamedTuple):
    """When one host part ran, in seconds on the same clock."""

    start: float
    end: float


Timeline = list[TaskTimes | HostTimes]


class Future(concurrent.futures.Future[Any]):
    """A job in flight, with what `submit` would have returned or raised. It can be awaited, but not cancelled."""

    outputs: Any = None
    """With GPU inputs, the output arrays: at once, for use in the order of their stream."""
    finishers: "CompletionThreads | None" = None

    def __init__(self) -> None:
        super().__init__()
        self.timeline: Timeline = []
        self.unseen: list[Exception] = []  # Its error, until someone asks. The threads hold this, and not the future.
        self._pid = os.getpid()
        self._waiting = Waiters()
        self._callbacks: dict[object, Callable[[Future], object]] = {}
        self._state = RUNNING
        super().add_done_callback(Future._announce)  # type: ignore[arg-type]

    def done(self) -> bool:
        return self._state == FINISHED

    def running(self) -> bool:
        return not self.done()

    def cancel(self) -> bool:
        return False

    def cancelled(self) -> bool:
        return False

    def result(self, timeout: float | None = None) -> Any:
        if error := self.exception(timeout):
            try:
                raise error
            finally:
                del error, self  # Or the traceback would hold them in a cycle.
        return self._result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.wait(timeout)
        self.unseen.clear()
        return self._exception

    def wait(self, timeout: float | None = None) -> None:
        """Wait until it is done, without counting as having seen its error."""
        if self.done():
            return
        if os.getpid() != self._pid:  # No thread here would ever finish it.
            raise forked_error()
        with waiting_for(self.finishers) as can_end:
            if not can_end:
                raise callback_wait_error()
            self._waiting.wait_unless(self.done, timeout)
        if not self.done():
            raise concurrent.futures.TimeoutError

    def add_done_callback(self, fn: Callable[["Future"], object]) -> None:
        key = object()
        self._callbacks[key] = fn
        if self.done():
            self._call(key)

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def _announce(self) -> None:
        self._waiting.wake()
        for key in list(self._callbacks):
            self._call(key)

    def _call(self, key: object) -> None:
        callback = self._callbacks.pop(key, None)  # Both threads may come for it, and only one gets it.
        try:
            if callback is not None:
                callback(self)
        except Exception:
            log.exception("A future's callback failed.")


class Waiters:
    """Threads that sleep until something happens: a condition variable that has no lock to be left held."""

    def __init__(self) -> None:
        self._gates: set[SimpleQueue[None]] = set()

    def wait_unless(self, has_happened: Callable[[], bool], timeout: float | None) -> None:
        gate: SimpleQueue[None] = SimpleQueue()
        try:
            self._gates.add(gate)
            if not has_happened():
                gate.get(timeout=None if timeout is None else max(timeout, 0))
        except Empty:
            pass
        finally:
            self._gates.discard(gate)

    def wake(self) -> None:
        for gate in list(self._gates):
            gate.put(None)


finishers_by_thread: "dict[int, CompletionThreads]" = {}
"""Every running finisher, by its thread's identity. Code of a caller's that runs on one is a future's callback."""
_awaited_by_thread: "dict[int, CompletionThreads]" = {}
os.register_at_fork(after_in_child=finishers_by_thread.clear)  # A new thread may get an old identity.


def waiting_for(finishers: "CompletionThreads | None") -> AbstractContextManager[bool]:
    """Brackets a wait that those threads end. Gives False for a deadlock: they are this thread, or wait for it."""
    return _callback_waiting_for(finishers) if finishers and get_ident() in finishers_by_thread else nullcontext(True)


@contextmanager
def _callback_waiting_for(finishers: "CompletionThreads") -> Iterator[bool]:
    thread = get_ident()
    _awaited_by_thread[thread] = finishers  # First, so that of two that wait for each other, one is sure to see it.
    try:
        waits = [(finishers_by_thread.get(other), awaited) for other, awaited in _awaited_by_thread.copy().items()]
        needed = {finishers}
        for _ in waits:
            needed.update([awaited for waiter, awaited in waits if waiter in needed])
        yield finishers_by_thread[thread] not in needed
    finally:
        _awaited_by_thread.pop(thread, None)


def run_now(steps: Steps) -> Any:
    try:
        while True:
            next(steps)
    except StopIteration as finished:
        return finished.value
    finally:
        steps.close()  # After Ctrl-C, the traceback would keep its slot.


class _Job(NamedTuple):
    steps: Steps
    future: Future
    owner: object  # Collecting the context closes it, so that must wait for its jobs.


class CompletionThreads:
    """Finishes jobs in the background, on one thread for each DLA part, so that all parts of a model overlap."""

    def __init__(self, stages: int) -> None:
        # A job travels in a list, and belongs to whoever pops it: so an interrupted caller can take it back.
        self._queues: list[SimpleQueue[list[_Job] | None]] = [SimpleQueue() for _ in range(stages)]
        self._threads: list[threading.Thread] = []
        self._starting = threading.Lock()
        self._started = self._stopped = False
        self._pending: set[Future] = set()
        self._unseen: dict[int, list[Exception]] = {}

    @property
    def in_flight(self) -> int:
        return sum([not future.done() for future in list(self._pending)])

    def start(self, steps: Steps, future: Future, owner: object) -> Future:
        """Starts a job. Its first step runs here, so that bad arrays raise at once and good ones are read on return."""
        parcel = [_Job(steps, future, owner)]
        try:
            next(steps)
            if not self._started:
                self._start_threads()
            future.finishers = self
            self._pending.add(future)
            self._queues[0].put(parcel)
            if self._stopped:
                raise closed_error()
        except BaseException:
            if _claimed(parcel):
                steps.close()
                self._pending.discard(future)
                future.set_result(None)  # Another thread's synchronize() may be waiting for it.
            raise
        return future

    def synchronize(self) -> None:
        """Wait for the jobs started so far, and raise the first failure that nobody has seen."""
        if self._stopped:
            raise closed_error()
        for future in list(self._pending):
            future.wait()
        if errors := self._take_unseen_errors():
            raise errors[0]

    def stop(self, timeout_s: float | None) -> None:
        """Take no more jobs, and let those in flight finish. Each one's waits have deadlines of their own."""
        self._stopped = True
        self._queues[0].put(None)
        with waiting_for(self) as can_end:
            # A finalizer may run this in the bare thread below, which any join would list as a thread for ever.
            if can_end and self._started and self._threads[-1].is_alive():
                self._threads[-1].join(timeout_s)
        if errors := self._take_unseen_errors():
            log.warning("A task failed, and nobody asked for its result: %s", errors[0])

    def _start_threads(self) -> None:
        """Starts the threads from a bare one, which no Ctrl-C reaches, since Thread.start takes locks."""

        def start_once() -> None:
            try:
                with self._starting:
                    for stage in range(len(self._threads), len(self._queues)):
                        # Daemons, since the exit hook that stops them runs only after other threads have ended.
                        thread = threading.Thread(target=self._serve, args=(stage,), name="dla-finisher", daemon=True)
                        thread.start()
                        self._threads.append(thread)
                self._started = True
                outcome.put(None)
            except Exception as error:
                outcome.put(error)

        outcome: SimpleQueue[Exception | None] = SimpleQueue()
        _thread.start_new_thread(start_once, ())
        if error := outcome.get():
            raise error

    def _serve(self, stage: int) -> None:
        finishers_by_thread[get_ident()] = self
        while (parcel := self._queues[stage].get()) is not None:
            try:
                if job := _claimed(parcel):
                    self._advance(stage, job)
            except BaseException:  # Such as sys.exit(), which would end this thread alone and strand later jobs.
                log.exception("A future's callback failed.")
            job = None
        for queue in self._queues[stage + 1 : stage + 2]:
            queue.put(None)
        del finishers_by_thread[get_ident()]

    def _advance(self, stage: int, job: _Job) -> None:
        try:
            next(job.steps)
        except StopIteration as finished:
            job.future.set_result(finished.value)
        except Exception as error:
            self._fail(job.future, error)
        else:
            self._queues[stage + 1].put([job])
        finally:
            if job.future.done():
                self._pending.discard(job.future)

    def _fail(self, future: Future, error: Exception) -> None:
        if isinstance(error, DlaError):
            error.__traceback__ = None  # Its frames tell nothing, and hold the context and the job's arrays.
        if not isinstance(error, FrameDroppedError | ClosedError):
            future.unseen.append(error)
            for key, errors in self._unseen.copy().items():
                if not errors:
                    self._unseen.pop(key, None)
            if len(self._unseen) < _MOST_FAILURES_KEPT:
                self._unseen[id(future.unseen)] = future.unseen
        future.set_exception(error)

    def _take_unseen_errors(self) -> list[Exception]:
        return [error for key in list(self._unseen) for error in self._unseen.pop(key, ())]


def _claimed(parcel: list[_Job]) -> _Job | None:
    try:
        return parcel.pop()
    except IndexError:
        return None
