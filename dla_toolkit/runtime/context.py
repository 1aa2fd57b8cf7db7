"""Context: a loadable, open on one core."""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import chain, repeat
from threading import get_ident
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from dla_toolkit._util.text import device_text
from dla_toolkit.errors import InputError, RingFullError
from dla_toolkit.loadable.bundle import Loadable, LoadableSource
from dla_toolkit.loadable.descriptor import unnamed_inputs_error
from dla_toolkit.packing import is_gpu_array
from dla_toolkit.runtime import driver
from dla_toolkit.runtime.arrays import (
    SubmitInput,
    SubmitOut,
    as_packed,
    as_result,
    in_order,
    out_in_order,
)
from dla_toolkit.runtime.dla_module import (
    NEWEST,
    NON_BLOCKING,
    QUEUED,
    SYNCHRONOUS,
    UNCHECKED,
    BoundTensor,
    PackedBuffers,
    SubmitPolicy,
    release,
)
from dla_toolkit.runtime.executor import Executor, PackedReader
from dla_toolkit.runtime.faults import callback_wait_error
from dla_toolkit.runtime.frames import arrays_in
from dla_toolkit.runtime.future import Future, Steps, TaskTimes, Timeline, finishers_by_thread, run_now, waiting_for
from dla_toolkit.runtime.options import ContextOptions, RunOptions
from dla_toolkit.types import Array

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from dla_toolkit.runtime.gpu_submission import GpuSubmitter

T = TypeVar("T")


class Context:
    """Runs a loadable on one DLA core. Threads may share it. docs/runtime.md describes the options."""

    def __init__(self, loadable: LoadableSource, **options: "Unpack[ContextOptions]") -> None:
        self.loadable = Loadable.open(loadable)
        run = RunOptions.of(options, driver.choose_device(self.loadable, options.get("device", "auto")))
        self.device, self.mode, self.core, self.depth = run.device, run.mode, run.core, run.depth
        self._executor = executor = Executor(self.loadable, run)
        self.interface, self.inputs, self.outputs = executor.interface, executor.inputs, executor.outputs
        self._modules, self._single = executor.modules, len(self.outputs) == 1
        module = executor.single_module
        self._fast_path = module.runner if module and module.has_only_floats else None
        # With no manifest, inputs of one shape could change places unnoticed.
        self.knows_input_order = (
            bool(self.loadable.manifest)
            or len({spec.shape for spec in self.inputs}) == len(self.inputs)
            or (run.tensor_order != "cudla" and self.inputs[0].name in run.tensor_order)
        )
        self._takes_positions = self.knows_input_order or run.tensor_order == "cudla"
        weakref.finalize(self, executor.close_at_end_of_life)

    def submit(self, *arrays: SubmitInput, out: SubmitOut = None, stream: object = None) -> Any:
        """Run the model on one array for each input, or one dict by name; wait, and check.

        Returns an array, or a tuple in the model's order. `out` takes the same forms, or a dict. CUDA arrays give CUDA
        arrays, worked on in the order of `stream`.
        """
        if self._fast_path and stream is None and self._takes_positions and get_ident() not in finishers_by_thread:
            results = self._fast_path.run(arrays, False) if out is None else self._fast_path.run_into(arrays, out)
            if results:
                return results[0] if self._single else results
        return self._taking_a_slot(SYNCHRONOUS, lambda policy: run_now(self._steps(arrays, out, stream, None, policy)))

    def submit_async(
        self, *arrays: SubmitInput, out: SubmitOut = None, block: bool = True, stream: object = None
    ) -> Future:
        """Start the model. Host inputs are the caller's again on return; `out` only once the future is done.

        With `depth` tasks in flight this waits for one, or with `block=False` raises RingFullError.
        """
        return self._start(arrays, out, stream, QUEUED if block else NON_BLOCKING)

    def submit_newest(self, *arrays: SubmitInput) -> Future:
        """Start the model on a live source's frame, in place of any earlier such frame that is still waiting.

        That frame's future raises FrameDroppedError, and `dropped` counts it.
        """
        return self._start(arrays, None, None, NEWEST)

    def submit_packed(self, *buffers: Any) -> Any:
        """Like `submit`, with packed bytes in and flat uint8 arrays out. Their values are not checked."""
        with self.packed_buffers() as slot:
            for spec, given, buffer in zip(self.inputs, self._in_order(buffers), slot.inputs, strict=True):
                np.copyto(buffer, as_packed(spec, given))
            slot.run()
            return as_result([buffer.copy() for buffer in slot.outputs])

    def packed_buffers(self) -> PackedBuffers:
        """Borrow one slot's buffers, to fill and read in place. Use it in a `with` block."""
        if not (module := self._executor.single_module):
            raise InputError("Packed buffers need a model that is one loadable with no host part. Use submit().")
        return self._taking_a_slot(SYNCHRONOUS, lambda policy: PackedBuffers(module, self, policy.block))

    def read_packed(self, make_reader: Callable[[Sequence[BoundTensor]], PackedReader]) -> None:
        """From now on, give what a reader makes of the last part's buffers as a task's result. Predictor does this."""
        self._executor.reader, self._fast_path = make_reader(self._modules[-1].outputs), None

    def trace(self, *arrays: SubmitInput) -> dict[str, Array]:
        """Run the model, and give every input and output of every part, by name, whatever their values."""
        return self._taking_a_slot(UNCHECKED, partial(self._executor.trace, self._in_order(arrays)))

    def submit_timed(self, *arrays: SubmitInput) -> Timeline:
        """Like `submit`, but gives the times of each part instead of the results."""
        is_direct = self._takes_positions and get_ident() not in finishers_by_thread
        if self._fast_path and is_direct and (times := self._fast_path.run(arrays, True)):
            return [tuple.__new__(TaskTimes, times)]  # Its own constructor would show in the timing of a small model.
        timeline: Timeline = []
        steps = partial(self._executor.steps, self._in_order(arrays), None, timeline)
        self._taking_a_slot(SYNCHRONOUS, lambda policy: run_now(steps(policy)))
        return timeline

    def replay(self) -> Timeline:
        """Run the DLA parts on whatever their buffers hold, with no packing and no copies, and give their times."""
        return self._taking_a_slot(
            SYNCHRONOUS,
            lambda policy: [tuple.__new__(TaskTimes, each.runner.replay(policy.block)) for each in self._modules],
        )

    def replay_async(self) -> Future:
        """Start a `replay`. The future's `timeline` has the times."""
        future = Future()
        steps, start = partial(self._executor.replay_steps, future.timeline), self._executor.completion.start
        return self._taking_a_slot(QUEUED, lambda policy: start(steps(policy.block), future, self))

    def layer_statistics(self, clock_mhz: float) -> list[str]:
        """cuDLA's CSV text for the last task of each DLA part. A wrong clock scales every time in it."""
        return self._taking_a_slot(
            SYNCHRONOUS, lambda policy: [module.statistics_csv(clock_mhz, policy.block) for module in self._modules]
        )

    def synchronize(self) -> None:
        """Wait for every future so far. Raises the first of their errors that nobody has asked for."""
        if not self._executor.is_ours():
            self.check_usable()
        self._executor.completion.synchronize()

    def check_usable(self) -> None:
        """Raise if it is closed, was inherited by a fork, or has met a fault after which it runs nothing more."""
        for module in self._modules:
            module.runner.check_usable()

    def close(self) -> None:
        """Let the tasks in flight finish, and free the device. It may be repeated."""
        self._executor.close()

    @property
    def device_bytes(self) -> int:
        """The device memory in use: the loadables, the DRAM pools that they state, and every slot's buffers."""
        return sum(module.device_bytes for module in self._modules)

    @property
    def dropped(self) -> int:
        """How many frames `submit_newest` has dropped."""
        return sum(module.runner.dropped for module in self._modules)

    @property
    def clipped(self) -> dict[str, int]:
        """How many values of each INT8 input of a DLA part have been clipped so far."""
        inputs = [bound for module in self._modules for bound in module.inputs]
        on_gpu = self._gpu.clipped() if "_gpu" in vars(self) else []
        counts: dict[str, int] = {}
        for bound, more in zip(inputs, chain(on_gpu, repeat(0)), strict=False):
            if bound.guard and bound.binding.scale:
                counts[bound.binding.name] = counts.get(bound.binding.name, 0) + bound.guard.clipped + more
        return counts

    @property
    def in_flight(self) -> int:
        """How many of its futures are not done."""
        return self._executor.completion.in_flight

    @property
    def handles(self) -> int:
        """How many of its core's 16 device handles it holds: one for each DLA part, or two with standalone overlap."""
        return sum(module.runner.handles for module in self._modules)

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._executor.close(abort=kind is KeyboardInterrupt)

    def __repr__(self) -> str:
        return f"<Context of the loadable {self.loadable.name}, on {device_text(self.device, self.core, self.mode)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise InputError("A Context cannot be copied or sent to another process. Send the loadable's path instead.")

    def _start(self, arrays: Sequence[Any], out: Any, stream: Any, policy: SubmitPolicy) -> Future:
        future, start = Future(), self._executor.completion.start
        return self._taking_a_slot(
            policy, lambda how: start(self._steps(arrays, out, stream, future, how), future, self)
        )

    def _taking_a_slot(self, policy: SubmitPolicy, call: Callable[[SubmitPolicy], T]) -> T:
        """Makes a call that takes a slot, but refuses to let a callback wait for one that only its own thread frees."""
        if get_ident() not in finishers_by_thread or not policy.block:
            return call(policy)
        with waiting_for(self._executor.completion) as can_end:
            try:
                return call(policy._replace(block=can_end))
            except RingFullError:
                raise callback_wait_error() from None

    def _in_order(self, given: Sequence[Any]) -> tuple[Any, ...]:
        arrays = in_order(self.inputs, given)
        if not self._takes_positions and len(given) > 1:
            raise unnamed_inputs_error([spec.name for spec in self.inputs])
        return arrays

    def _steps(self, given: Sequence[Any], out: Any, stream: Any, future: Future | None, policy: SubmitPolicy) -> Steps:
        arrays, task = self._in_order(given), None
        try:
            if self._fast_path and out is None and stream is None and (task := self._fast_path.start(arrays, *policy)):
                yield
                results = task.collect(())
                if future:
                    future.timeline.append(TaskTimes(*task.times))
                return as_result(results)
        finally:
            release(task)
        targets = None if out is None else out_in_order(self.outputs, out)
        if stream is not None or any(map(is_gpu_array, (*arrays_in(arrays[0]), *arrays[1:]))):
            if policy.newest:
                raise InputError("A frame in a CUDA stream cannot be dropped. Use submit_async(..., block=False).")
            return (yield from self._gpu.steps(arrays, targets, stream, future, policy))
        timeline = future.timeline if future else None
        return as_result((yield from self._executor.steps(arrays, targets, timeline, policy)))

    @cached_property
    def _gpu(self) -> "GpuSubmitter":
        if self.mode != "hybrid":
            raise InputError('GPU arrays and streams need mode="hybrid". Or copy the arrays to the host.')
        from dla_toolkit.runtime.gpu_submission import GpuSubmitter

        return GpuSubmitter(self._executor)
