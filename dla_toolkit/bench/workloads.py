"""What one submission is, under each of the settings."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from dla_toolkit.bench.loop import Timestamps, Workload
from dla_toolkit.bench.profile import Profiler
from dla_toolkit.bench.settings import Settings
from dla_toolkit.data.examples import Examples
from dla_toolkit.data.images import as_frames
from dla_toolkit.data.samples import read_samples
from dla_toolkit.data.synthetic import Pattern, input_bounds
from dla_toolkit.loadable.bundle import Loadable
from dla_toolkit.loadable.manifest import DlaPart, Interface
from dla_toolkit.runtime import cuda
from dla_toolkit.runtime.context import Context
from dla_toolkit.runtime.future import Future, HostTimes, TaskTimes
from dla_toolkit.runtime.run_files import interface_of
from dla_toolkit.types import Array, Feeds


def input_arrays(context: Context, data: Any) -> list[Array]:
    """The inputs to time with, in the types that a caller would submit, since packing's cost depends on them."""
    interface = interface_of(context)
    if data is None:
        feeds = _noise(context, interface)
    else:
        feeds = next(iter(read_samples(data, interface, by_name=not context.knows_input_order)))
    arrays = [feeds[tensor.name] for tensor in interface.inputs]
    if interface.image_input and interface.preprocess:
        arrays[0] = as_frames(arrays[0], interface.inputs[0], interface.image_input, interface.preprocess)
    return arrays


def _noise(context: Context, interface: Interface) -> Feeds:
    """Random inputs in the range that the model was built for, since the context refuses values far beyond it."""
    manifest = context.loadable.manifest
    if manifest and manifest.int8 and (stored := context.loadable.examples()):
        return Examples.from_bytes(stored, interface).items[0].inputs
    bounds = input_bounds(interface, scales={spec.name: spec.scale for spec in context.inputs})
    return Pattern(0, 1.0, bounds).feeds(interface)


def timed_parts(loadable: Loadable, settings: Settings) -> list[type[TaskTimes | HostTimes]]:
    """The kinds of the entries in one submission's timeline."""
    on_dla = [isinstance(part, DlaPart) for part in loadable.manifest.parts] if loadable.manifest else [True]
    return [TaskTimes if is_dla else HostTimes for is_dla in on_dla if is_dla or settings.data_transfers]


@contextlib.contextmanager
def open_workload(
    context: Context, arrays: Sequence[Array], settings: Settings, profiler: Profiler | None
) -> Iterator[Workload]:
    with contextlib.ExitStack() as stack:
        if settings.cuda_graph:
            graphs = stack.enter_context(contextlib.closing(GraphWorkload(context, arrays)))
            workload = Workload(context.core, graphs.run, graphs.start)
        elif settings.data_transfers:
            run = functools.partial(context.submit_timed, *arrays)
            workload = Workload(context.core, run, functools.partial(context.submit_async, *arrays))
        else:
            for future in [context.submit_async(*arrays) for _ in range(context.depth)]:
                future.result()  # Leaves the inputs in the ring's buffers.
            workload = Workload(context.core, context.replay, context.replay_async)
        yield _profiled(workload, context, profiler) if profiler else workload


def _profiled(workload: Workload, context: Context, profiler: Profiler) -> Workload:
    def run() -> Timestamps:
        timeline = workload.run()
        profiler.add(context.layer_statistics(profiler.clock_mhz))
        return timeline

    return Workload(workload.core, run, workload.start)


class GraphWorkload:
    """Packs and unpacks on the GPU, from CUDA graphs.

    Each slot has a stream and outputs of its own, so that one frame's packing need not wait for another's task.
    """

    def __init__(self, context: Context, arrays: Sequence[Array]) -> None:
        self._context = context
        self._inputs = [cuda.GpuArray.from_host(array) for array in arrays]
        self._streams = [cuda.GraphStream() for _ in range(context.depth)]
        # These first submits compile the kernels, and refuse a model that cannot take GPU arrays.
        lanes = [(stream, context.submit(*self._inputs, stream=stream)) for stream in self._streams]
        self._lanes = itertools.cycle(lanes)

    def start(self) -> Future:
        stream, out = next(self._lanes)
        return self._context.submit_async(*self._inputs, out=out, stream=stream)

    def run(self) -> Timestamps:
        future = self.start()
        future.result()
        return future.timeline

    def close(self) -> None:
        for stream in self._streams:
            stream.close()
