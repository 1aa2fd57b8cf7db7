"""Lets a build that starts again read calibration data again, where that is an iterator."""

import contextlib
import pickle
import tempfile
from collections.abc import Iterator
from typing import Any

from dla_toolkit.errors import InputError


@contextlib.contextmanager
def rereadable(data: Any) -> Iterator[Any]:
    if not isinstance(data, Iterator):
        yield data
        return
    with contextlib.closing(_Spool(data)) as spool:
        yield spool


class _Spool:
    """An iterator's items, copied to a nameless temporary file as they are read, so that they can be read again."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items, self._offsets = items, list[int]()
        self._file: Any = None
        self._trouble: Exception | None = None

    def __iter__(self) -> Iterator[Any]:
        if self._trouble:
            raise InputError(f"The calibration data cannot be read twice, and no copy could be kept ({self._trouble}).")
        for offset in list(self._offsets):
            self._file.seek(offset)
            yield pickle.load(self._file)
        for item in self._items:
            self._keep(item)
            yield item

    def _keep(self, item: Any) -> None:
        """Append the item to the copy. Most builds never read that, so trouble with it waits until one does."""
        if self._trouble:
            return
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="dla_toolkit-")  # noqa: SIM115
            self._offsets.append(self._file.seek(0, 2))
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except Exception as error:  # An item's own code decides what pickling it raises.
            self._trouble = error
            self.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._file:
                self._file.close()
