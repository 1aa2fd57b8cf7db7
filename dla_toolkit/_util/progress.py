"""A progress bar on stderr, for work that takes more than a moment."""

import logging
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from dla_toolkit._util.text import printable

T = TypeVar("T")
Activity = Callable[[str], None]
"""Shows how far some work has come."""


def _is_shown() -> bool:
    return sys.stderr.isatty() and logging.getLogger("dla_toolkit").level <= logging.INFO


@contextmanager
def quiet() -> Iterator[None]:
    """Holds back the notices of work that is only a step of something else, unless every detail is asked for."""
    logger = logging.getLogger("dla_toolkit")
    level = logger.level
    logger.setLevel(logging.WARNING if level == logging.INFO else level)
    try:
        yield
    finally:
        logger.setLevel(level)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yields the items under a progress bar, if stderr is a terminal and notices are not silenced."""
    if not _is_shown():
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True, markup=False), transient=True) as progress:
        yield from progress.track(items, total or operator.length_hint(items) or None, description=description)


@contextmanager
def activity(description: str) -> Iterator[Activity]:
    """A spinner and a clock, for work of unknown length. Only the main thread's is shown."""
    if not _is_shown() or threading.current_thread() is not threading.main_thread():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(description)
        yield lambda detail: progress.update(task, description=printable(f"{description}: {detail}"))
