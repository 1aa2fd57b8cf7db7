"""Runs the compiler again where TensorRT refuses layers: without the rewrites for time, or with those on the host."""

import contextlib
import dataclasses
import glob
import logging
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text
from dla_toolkit.compiler.backends.tensorrt import BuilderError
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.errors import DoesNotFitError, InputError
from dla_toolkit.loadable.bundle import Loadable
from dla_toolkit.loadable.manifest import Workaround

log = logging.getLogger(__name__)

MOST_ROUNDS = 4
"""How often layers are moved to the host."""


def on_host(options: ModelOptions, nodes: Sequence[str]) -> ModelOptions:
    """The options with which these nodes of the user's run on the host. Of two patterns the later decides."""
    pins = dict.fromkeys(map(glob.escape, nodes), "fp32")
    earlier = {pattern: precision for pattern, precision in options.layer_precision.items() if pattern not in pins}
    return dataclasses.replace(options, allow_host=True, layer_precision=earlier | pins)  # type: ignore[arg-type]


def build_around_refusals(build: Callable[[ModelOptions], Loadable], options: ModelOptions) -> Loadable:
    """Call `build`, and with `allow_host` again for as long as its error names further nodes at fault."""
    moved: list[str] = []
    refusal: BuilderError | None = None
    with _rereadable(options.calibration_data) as data:
        options = dataclasses.replace(options, calibration_data=data)
        for rounds_left in reversed(range(MOST_ROUNDS + 1)):
            try:
                loadable = _with_or_without_speedups(build, on_host(options, moved) if moved else options)
                break
            except BuilderError as error:
                if not options.allow_host or not (more := [node for node in error.nodes if node not in moved]):
                    raise
                if not rounds_left:
                    error.add(f"Layers were moved to the host {MOST_ROUNDS} times, which is the limit.")
                    raise
                refusal, moved = error.with_traceback(None), moved + more  # Its frames hold the last round's plans.
                log.warning("TensorRT does not build %s. Building again with that on the host.", names_text(more))
            except (DoesNotFitError, InputError) as error:
                if refusal is None:
                    raise
                refusal.add(f"With that on the host the build cannot go on: {error}")
                raise refusal from error
    return _recorded(loadable, Workaround(form="host", text="layers on the host", names=tuple(moved)))


def _with_or_without_speedups(build: Callable[[ModelOptions], Loadable], options: ModelOptions) -> Loadable:
    """A form that was only chosen for its time must not be why a model does not build."""
    try:
        return build(options)
    except BuilderError as error:
        if not error.is_sped_up:
            raise
        nodes = error.nodes
    log.warning("TensorRT does not build %s as rewritten. Trying %s.", names_text(nodes), option("speedups", False))
    loadable = build(dataclasses.replace(options, speedups=False))
    return _recorded(loadable, Workaround(form="no-speedups", text="no rewrites for speed", names=nodes))


def _recorded(loadable: Loadable, done: Workaround) -> Loadable:
    if not done.names or not (manifest := loadable.manifest):
        return loadable
    record = replace(manifest.build, workarounds=(*manifest.build.workarounds, done))
    return dataclasses.replace(loadable, manifest=replace(manifest, build=record))


@contextlib.contextmanager
def _rereadable(data: Any) -> Iterator[Any]:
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
        """Most builds never read the copy, so trouble with it waits until one does."""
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
