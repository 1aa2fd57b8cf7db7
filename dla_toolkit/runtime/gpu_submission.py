"""Submits GPU arrays: packing, the task and unpacking, all in the order of the caller's stream."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from dla_toolkit._native import Task
from dla_toolkit.errors import InputError
from dla_toolkit.runtime.arrays import as_result, check_apart
from dla_toolkit.runtime.cuda.interop import StreamWork, release_finished
from dla_toolkit.runtime.cuda.kernel import Launch
from dla_toolkit.runtime.cuda.packing import GraphStream, footprint, may_overlap
from dla_toolkit.runtime.cuda.streams import Event, StreamLike
from dla_toolkit.runtime.cuda.tallies import CounterPool, Counters
from dla_toolkit.runtime.dla_module import BoundTensor, DlaModule, SubmitPolicy, release
from dla_toolkit.runtime.executor import Executor
from dla_toolkit.runtime.frames import arrays_in
from dla_toolkit.runtime.future import Future, Steps, TaskTimes
from dla_toolkit.runtime.gpu_tensors import GpuInput, GpuOutput, Packing, on_host

_TASKS_PAST_THEIR_SLOTS = 4  # Those whose unpacking is still awaited.


class GpuSubmitter:
    """Runs a model on GPU arrays. One that is a single DlaModule needs no copy, and no wait on the host.

    Any other has its first part's inputs packed on the GPU, and then goes on as it does for NumPy arrays.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor, self._module = executor, executor.modules[0]
        module = self._module
        self._inputs: list[GpuInput] = []
        if executor.starts_on_dla:
            first, *others = zip(executor.inputs, module.inputs, strict=True)
            self._inputs = [GpuInput(*first, executor.frames, executor.takes_normalized_pixels)]
            self._inputs += [GpuInput(*pair, None, False) for pair in others]
        self._outputs: list[GpuOutput] = []
        if executor.single_module and not module.casts_outputs:
            self._outputs = list(map(GpuOutput, module.outputs))
        self._pool = None
        if module.options.check_values and module.cuda_device:
            tensors = len(module.inputs + module.outputs)
            self._pool = CounterPool(module.cuda_device, tensors, module.options.depth + _TASKS_PAST_THEIR_SLOTS)
            executor.on_close.callback(self._pool.close)

    def clipped(self) -> list[int]:
        """How many values of each input of the first DLA part have been clipped on the GPU."""
        return self._pool.clipped()[: len(self._module.inputs)] if self._pool else []

    def steps(
        self,
        arrays: Sequence[Any],
        out: Sequence[Any] | None,
        stream: StreamLike,
        future: Future | None,
        policy: SubmitPolicy,
    ) -> Steps:
        """A job that queues all its work on the GPU in its first step."""
        executor, timeline = self._executor, future.timeline if future else None
        self._module.runner.check_usable()
        work = StreamWork(arrays_in(arrays[0])[0], f"Input {executor.inputs[0].name!r}", stream)
        self._check_place(work)
        if not (self._inputs and self._inputs[0].can_pack(arrays[0])):
            copies = tuple(on_host(work, spec, given) for spec, given in zip(executor.inputs, arrays, strict=True))
            return as_result((yield from executor.steps(copies, out, timeline, policy)))
        # Whatever can be refused, or must be compiled, comes before a slot is taken.
        job = _Job(self._module, self._pool, work, stream)
        job.packs = [tensor.pack(work, given) for tensor, given in zip(self._inputs, arrays, strict=True)]
        try:
            if self._outputs and not executor.reader:
                return (yield from self._on_gpu(job, out or (), future, policy))
            return as_result((yield from executor.steps(job, out, timeline, policy)))
        finally:
            job.close()

    def _on_gpu(self, job: "_Job", out: Sequence[Any], future: Future | None, policy: SubmitPolicy) -> Steps:
        """A job whose results stay on the GPU. From its first step on `future` has them, in stream order."""
        work, specs = job.work, self._executor.inputs
        results = [tensor.empty(work) if given is None else given for tensor, given in zip_longest(self._outputs, out)]
        targets = [tensor.write(work, array) for tensor, array in zip(self._outputs, results, strict=True)]
        sources = [(spec, view) for spec, pack in zip(specs, job.packs, strict=True) for view in pack.views]
        if out and may_overlap([view for _, view in sources] + targets):
            seen = [footprint(view) for _, view in sources]
            check_apart([spec for spec, _ in sources], seen, self._executor.outputs, list(map(footprint, targets)))
        unpacks = [[tensor.unpack(work, view)] for tensor, view in zip(self._outputs, targets, strict=True)]
        task = None
        try:
            task = job.start(policy, unpacks)
            result = as_result(results)
            if future:
                future.outputs = result
            yield
            task.finish()
        finally:
            release(task)
        if future:
            future.timeline.append(TaskTimes(*task.times))
        job.check()  # The results are then whole, for any stream.
        return result

    def _check_place(self, work: StreamWork) -> None:
        ours = self._module.cuda_device
        if ours and work.device.index != ours.index:
            raise InputError(
                f"The arrays are on CUDA device {work.device.index}, but this Context uses device {ours.index}. "
                "Move them, or open it with cuda_device."
            )
        if work.is_capturing:
            raise InputError(
                "This stream is capturing a CUDA graph, and cuDLA refuses tasks under capture. Capture the work before "
                "and after the submit as two graphs; a dla_toolkit.cuda.GraphStream does so for packing and unpacking."
            )


class _Job:
    """One task with its kernels, and the counters that they add to. It is also an executor's Feeder."""

    def __init__(self, module: DlaModule, pool: CounterPool | None, work: StreamWork, stream: StreamLike) -> None:
        self._module, self._pool, self.work, self._stream = module, pool, work, stream
        self.packs: list[Packing] = []
        self._counters: Counters | None = None
        self._queued: Event | None = None

    def start(self, policy: SubmitPolicy, unpacks: Sequence[Sequence[Launch]] = ()) -> Task:
        """Queues the packing, the task and the unpacking. With no `unpacks`, the outputs go to the host."""
        module, stream = self._module, self.work.stream
        task = module.runner.acquire(policy.block)
        try:
            self._counters = self._pool.take() if self._pool else None
            try:
                self._queue([pack.launches for pack in self.packs], module.inputs, task.device_inputs, 0)
                if unpacks:
                    task.launch_after(stream)
                    self._queue(unpacks, module.outputs, task.device_outputs, len(self.packs))
                else:
                    task.launch_to_host(stream, policy.attended)
            finally:
                task.release_after(stream)
                self._queued = self.work.mark()
        except BaseException:
            task.release()
            raise
        return task

    def confirm(self, task: Task) -> None:
        task.wait()
        task.check_outputs(self.check())

    def check(self) -> bool:
        """Waits for the kernels, and judges what they counted. Says whether an input holds a mask."""
        assert self._queued
        self._queued.synchronize(self._module.options.timeout_s)
        release_finished()
        if not (self._pool and self._counters):
            return False
        tallies = self._counters.read()
        counters, self._counters = self._counters, None
        self._pool.give_back(counters)
        inputs, masked = self._module.inputs, False
        for place, (bound, tally) in enumerate(zip(inputs + self._module.outputs, tallies, strict=False)):
            has_mask = bound.guard and bound.guard.check(tally, masked and place >= len(inputs))
            masked = masked or bool(has_mask)
        return masked

    def close(self) -> None:
        if self._pool and self._counters and self._queued:
            self._pool.abandon(self._counters, self._queued)

    def _queue(
        self, planned: Sequence[Sequence[Launch]], tensors: Sequence[BoundTensor], buffers: list[int], first: int
    ) -> None:
        """Queues each tensor's launches on a slot's buffers. `first` is the first tensor's place among the counters."""
        launches = tuple(
            launch.placed(buffers[bound.index], *(self._counters.addresses(place) if self._counters else ()))
            for place, (its_launches, bound) in enumerate(zip(planned, tensors, strict=True), first)
            for launch in its_launches
        )
        if isinstance(self._stream, GraphStream):
            self._stream.replay(launches)
        else:
            for launch in launches:
                launch.queue(self.work.stream)
