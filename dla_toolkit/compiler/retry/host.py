"""Runs the compiler again where TensorRT refuses layers: without the speed rewrites, or with those on the host."""

import dataclasses
import logging
from collections.abc import Callable

from msgspec.structs import replace

from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text
from dla_toolkit.compiler.backends.tensorrt import BuilderError
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.retry.spool import rereadable
from dla_toolkit.errors import DoesNotFitError, InputError
from dla_toolkit.loadable.bundle import Loadable
from dla_toolkit.loadable.manifest import Workaround

log = logging.getLogger(__name__)

MOST_ROUNDS = 4
"""How often layers are moved to the host."""


def build_around_refusals(build: Callable[[ModelOptions], Loadable], options: ModelOptions) -> Loadable:
    """Call `build`, and with `allow_host` again for as long as its error names further nodes at fault."""
    moved: list[str] = []
    refusal: BuilderError | None = None
    with rereadable(options.calibration_data) as data:
        options = dataclasses.replace(options, calibration_data=data)
        for rounds_left in reversed(range(MOST_ROUNDS + 1)):
            try:
                loadable = _with_or_without_speedups(build, options.with_on_host(moved) if moved else options)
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
    """Build, and again without the speed rewrites if TensorRT refuses a layer that one of them made."""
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
