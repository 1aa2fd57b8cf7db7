"""A suite's remote machines: which of its devices each one is, and the sharing of runs among them."""

import contextlib
import logging
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TypeVar

from dla_toolkit._util.options import option, option_name
from dla_toolkit.bench.suite.file import CaseRun
from dla_toolkit.errors import InputError, RemoteError
from dla_toolkit.remote.client import Remote, RemoteSource, connect

log = logging.getLogger(__name__)

T = TypeVar("T")
Remotes = RemoteSource | Sequence[RemoteSource]

_MOST_TRIES = 2  # A case that brings boards down must not take them all.


@dataclass(eq=False)
class SuiteBoard:
    """A remote machine, and the suite's device that it is. With none, it takes only cases for the virtual DLA."""

    remote: Remote
    device: str | None

    def takes(self, run: CaseRun) -> bool:
        if run.device.virtual:
            return True
        core = run.settings.core
        return run.device_name == self.device and (0 if core == "all" else core) < self.remote.machine.cores


@dataclass
class Fleet:
    """The machines that answered, and why each of the others did not or no longer does."""

    boards: list[SuiteBoard]
    lost: list[RemoteError]

    def assign_devices(self, runs: Sequence[CaseRun], known: Sequence[str]) -> None:
        """Gives each Jetson with no device the one whose architecture says the most that is true of it."""
        architectures = {run.device_name: _words(run.device.architecture) for run in runs if not run.device.virtual}
        for board in self.boards:
            machine, where = board.remote.machine, board.remote.destination
            if board.device is not None:
                if board.device not in known:
                    message = f"{board.device} is not one of the suite's devices: {', '.join(known)}."
                    raise InputError(message, option="remote")
                continue
            facts = _words(f"{machine.board.model or ''} {'orin' * (machine.board.chip == 'tegra234')}")
            fitting = {name: len(words) for name, words in architectures.items() if machine.cores and words <= facts}
            best = [name for name, count in fitting.items() if count == max(fitting.values())]
            if len(best) > 1:
                cure = option("remote", f"{best[0]}={where}")
                raise InputError(f"{where} could be {' or '.join(best)}. Say which, as in {cure}.", option="remote")
            board.device = next(iter(best), None)
            if architectures and machine.is_tegra and not best:
                reason = f"Name its device with {option('remote', f'DEVICE={where}')}." if machine.cores else ""
                log.warning("%s is none of %s. %s", where, ", ".join(architectures), reason or "It has no DLA.")
        for device in architectures:
            alike = [board.remote for board in self.boards if board.device == device]
            if len({remote.machine for remote in alike}) > 1:
                log.warning(
                    "%s share the cases for %s, but differ in model or software, so a case's time depends on which "
                    "takes it. To keep them apart, make each a device of the suite.",
                    " and ".join(remote.destination for remote in alike),
                    device,
                )

    def takers(self, run: CaseRun) -> list[SuiteBoard]:
        return [board for board in self.boards if board.takes(run)]

    def share(
        self, runs: Sequence[CaseRun], do: Callable[[CaseRun, Remote], T]
    ) -> Generator[tuple[CaseRun, T | None], None, None]:
        """Yields every run once, as it ends: with its result, or with None if no board is left for it.

        A free board takes the run that the fewest others could. One that drops out gives its run back.
        """
        waiting, tries = list(runs), Counter[str]()
        running: dict[Future[T], tuple[SuiteBoard, CaseRun]] = {}
        with ThreadPoolExecutor(len(self.boards)) as threads:
            try:
                while True:
                    busy = [board for board, _ in running.values()]
                    for board in (board for board in self.boards if board not in busy):
                        wanted = [run for run in waiting if board.takes(run) and tries[run.id] < _MOST_TRIES]
                        if run := min(wanted, key=lambda run: len(self.takers(run)), default=None):
                            waiting.remove(run)
                            tries[run.id] += 1
                            log.info("[%d/%d] %s on %s", len(tries), len(runs), run.id, board.remote.destination)
                            running[threads.submit(do, run, board.remote)] = board, run
                    if not running:
                        break
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        board, run = running.pop(future)
                        if isinstance(error := future.exception(), RemoteError):
                            log.warning("%s dropped out during %s. %s", board.remote.destination, run.id, error)
                            self.boards.remove(board)
                            self.lost.append(error)
                            waiting.insert(0, run)
                        else:
                            yield run, future.result()
            finally:
                for board, _ in running.values():
                    board.remote.interrupt()
        yield from ((run, None) for run in waiting)


@contextlib.contextmanager
def open_fleet(remotes: Remotes) -> Iterator[Fleet]:
    """Logs in to one after another, since each may ask for a password. A text may be DEVICE=DESTINATION."""
    named = [_named(each) for each in (remotes if isinstance(remotes, list | tuple) else [remotes])]
    destinations = [remote.destination for _, remote, _ in named]
    if not named or len(set(destinations)) < len(named):
        raise InputError(f"{option_name('remote')} needs one machine or more, each once.", option="remote")
    fleet = Fleet([], [])
    with contextlib.ExitStack() as stack:
        for device, remote, is_ours in named:
            if is_ours:
                stack.callback(remote.close)
            try:
                fleet.boards.append(SuiteBoard(stack.enter_context(connect(remote)), device))
            except RemoteError as error:
                fleet.lost.append(error)
        if not fleet.boards:
            raise RemoteError("\n".join(map(str, fleet.lost)), destination=destinations[0])
        for absent in fleet.lost:
            log.warning("Going on without %s. %s", absent.destination, absent)
        yield fleet


def _named(given: object) -> tuple[str | None, Remote, bool]:
    """The device, the connection, and whether it is ours to close."""
    if isinstance(given, Remote):
        return None, given, False
    device, _, destination = given.rpartition("=") if isinstance(given, str) else ("", "", repr(given))
    return device or None, Remote(destination), True


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower()))
