"""One loadable on several cores, behind one queue."""

import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from threading import get_ident
from typing import TYPE_CHECKING, Any, TypeVar

from dla_toolkit._util.text import device_text
from dla_toolkit.errors import DlaError, InputError, RingFullError
from dla_toolkit.loadable.bundle import Loadable, LoadableSource
from dla_toolkit.runtime import driver
from dla_toolkit.runtime.arrays import SubmitInput, SubmitOut
from dla_toolkit.runtime.context import Context
from dla_toolkit.runtime.future import Future, Waiters, finishers_by_thread
from dla_toolkit.runtime.options import PoolOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")

_CLAIM_TIMEOUT_S = 1.0


class Pool:
    """A Context on each of `cores`, by default all. Each task goes to the one with the least to do.

    `options` are Context's. Threads may share a Pool.
    """

    def __init__(
        self, loadable: LoadableSource, cores: Iterable[int] | None = None, **options: "Unpack[PoolOptions]"
    ) -> None:
        self.loadable = Loadable.open(loadable)
        self.cores = _cores(self.loadable, cores, options)
        with ExitStack() as opened:
            self.contexts = tuple(opened.enter_context(Context(self.loadable, core=c, **options)) for c in self.cores)
            opened.pop_all()
        first = self.contexts[0]
        self.inputs, self.outputs, self.device, self.mode = first.inputs, first.outputs, first.device, first.mode
        # No lock and no count that Ctrl-C could leave wrong: a claim left behind is replaced by the thread's next.
        self._claims: dict[int, Context] = {}  # By thread: the context that it is submitting to.
        self._last_turn, self._turns = dict.fromkeys(self.contexts, 0), itertools.count(1)
        self._waiting = Waiters()

    def submit(self, *arrays: SubmitInput, out: SubmitOut = None, stream: object = None) -> Any:
        """`Context.submit`, on the least busy core."""
        return self._run(self._least_busy(), lambda context: context.submit(*arrays, out=out, stream=stream))

    def submit_async(
        self, *arrays: SubmitInput, out: SubmitOut = None, block: bool = True, stream: object = None
    ) -> Future:
        """`Context.submit_async`, on the least busy core."""

        def start(context: Context) -> Future:
            return context.submit_async(*arrays, out=out, block=block, stream=stream)

        if block:
            return self._start(self._least_busy(), start)
        # Only a ring knows at once that a slot is free: our counts follow a moment after each result.
        *others, busiest = sorted(self._usable(), key=self._load)
        for context in others:
            with suppress(RingFullError):
                return self._start(context, start)
        return self._start(busiest, start)

    def submit_newest(self, *arrays: SubmitInput) -> Future:
        """`Context.submit_newest`, on an idle core if there is one, and otherwise in place of the waiting frame."""
        idlest, *others = sorted(self._usable(), key=self._load)
        chosen = max([idlest, *others], key=self._in_flight) if self._in_flight(idlest) else idlest
        return self._start(chosen, lambda context: context.submit_newest(*arrays))

    def map(self, items: Iterable[Any]) -> Iterator[Any]:
        """Yield the result for each item, in order. Items are arrays, tuples or dicts. Only a few are read ahead."""
        if isinstance(items, Mapping) or not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
            raise InputError(f"map takes an iterable of items, not one {type(items).__name__}. For one, use submit.")
        futures: deque[Future] = deque()
        most = sum(context.depth for context in self.contexts)
        for future in self._started(items):
            futures.append(future)
            while futures and (len(futures) >= most or futures[0].done()):
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()

    def synchronize(self) -> None:
        with ExitStack() as all_of_them:
            for context in self.contexts:
                all_of_them.callback(context.synchronize)

    def close(self) -> None:
        self.__exit__(None, None, None)

    @property
    def dropped(self) -> int:
        return sum(context.dropped for context in self.contexts)

    @property
    def clipped(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for context in self.contexts:
            counts.update(context.clipped)
        return dict(counts)

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        with ExitStack() as all_of_them:
            for context in self.contexts:
                all_of_them.callback(context.__exit__, kind)

    def __repr__(self) -> str:
        cores = " and ".join(map(str, self.cores))
        return f"<Pool of the loadable {self.loadable.name}, on {device_text(self.device, cores, self.mode)}>"

    def _started(self, items: Iterable[Any]) -> Iterator[Future]:
        """Yields each item's future. An item that cannot start fails in its turn, after the results before it."""
        try:
            for item in items:
                yield self.submit_async(*item) if self._is_several(item) else self.submit_async(item)
        except Exception as error:
            failed = Future()
            failed.set_exception(error)
            yield failed

    def _is_several(self, item: Any) -> bool:
        return isinstance(item, tuple) or (isinstance(item, list) and len(self.inputs) > 1)

    def _in_flight(self, context: Context) -> int:
        return context.in_flight + list(self._claims.values()).count(context)

    def _load(self, context: Context) -> tuple[int, int]:
        return self._in_flight(context), self._last_turn[context]

    def _least_busy(self) -> Context:
        def has_room() -> bool:
            return any(self._in_flight(context) < context.depth for context in usable)

        usable, thread = self._usable(), get_ident()
        self._claims.pop(thread, None)
        # Whichever core frees first takes the task. If none does soon, the wait goes on in a ring. A callback goes
        # straight there, where it is refused if the slot would have to come from its own thread.
        deadline = time.monotonic() + _CLAIM_TIMEOUT_S
        while not has_room() and thread not in finishers_by_thread and (left := deadline - time.monotonic()) > 0:
            self._waiting.wait_unless(has_room, left)
        return min(usable, key=self._load)

    def _usable(self) -> list[Context]:
        """The contexts that still work. One that has failed for good would otherwise always be the least busy."""
        usable, errors = [], []
        for context in self.contexts:
            try:
                context.check_usable()
                usable.append(context)
            except DlaError as error:
                errors.append(error)
        if not usable:
            raise errors[0]
        return usable

    def _run(self, context: Context, call: Callable[[Context], T]) -> T:
        try:
            self._claims[get_ident()], self._last_turn[context] = context, next(self._turns)
            return call(context)
        finally:
            self._claims.pop(get_ident(), None)
            self._waiting.wake()

    def _start(self, context: Context, start: Callable[[Context], Future]) -> Future:
        future = self._run(context, start)
        future.add_done_callback(lambda _: self._waiting.wake())
        return future


def _cores(loadable: Loadable, cores: Iterable[int] | None, options: PoolOptions) -> tuple[int, ...]:
    if "core" in options or not (cores is None or isinstance(cores, Iterable)):
        raise InputError("Give a Pool its cores as a list of their numbers, such as cores=[0, 1], or None for all.")
    if cores is None:
        count = driver.core_count(driver.choose_device(loadable, options.get("device", "auto")))
        return tuple(range(max(count, 1)))  # With no core at all, Context says so.
    chosen = tuple(cores)
    if not chosen or any(chosen.count(core) > 1 for core in chosen):
        raise InputError(f"cores must name at least one core, and each only once; got {list(chosen)}.")
    return chosen
