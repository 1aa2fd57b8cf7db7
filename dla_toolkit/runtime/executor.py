"""A whole model on one core: its DLA and host parts in running order, joined by tensor name."""

import dataclasses
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import zip_longest
from time import perf_counter
from typing import Any, Protocol, cast

import numpy as np

from dla_toolkit._native import Guard, ResizedFrames, Task
from dla_toolkit._util.text import names_text, shape_text
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.bundle import Loadable
from dla_toolkit.loadable.descriptor import bare_interface, check_order_agrees, check_scales_agree
from dla_toolkit.loadable.manifest import Binding, DlaPart, HostPart, Interface, Tensor
from dla_toolkit.onnx_session import open_session
from dla_toolkit.packing import as_array, type_name
from dla_toolkit.runtime import driver
from dla_toolkit.runtime.arrays import (
    TensorSpec,
    as_input,
    as_target,
    check_apart,
    check_frames,
    check_not_pixels,
    frame_error,
)
from dla_toolkit.runtime.dla_module import Bindings, BoundTensor, DlaModule, SubmitPolicy, open_checked, release
from dla_toolkit.runtime.frames import FrameInput, arrays_in, is_frames
from dla_toolkit.runtime.future import CompletionThreads, HostTimes, Steps, TaskTimes, Timeline, run_now
from dla_toolkit.runtime.guards import HostGuards, ValueRules
from dla_toolkit.runtime.options import RunOptions
from dla_toolkit.types import Array

Values = dict[str, Array]
PackedReader = Callable[[Sequence[Array]], object]
"""Takes what it needs from a task's output buffers, which are valid only while it runs."""
_TIMEOUT_AFTER_CTRL_C_S = 1.0


class Feeder(Protocol):
    """Fills the first part's buffers itself, in place of the model's inputs."""

    def start(self, policy: SubmitPolicy) -> Task: ...

    def confirm(self, task: Task) -> None:
        """Waits for the task, and raises if its inputs were bad."""


class HostRunner:
    """A part of a split model that runs on the CPU, in ONNX Runtime."""

    def __init__(self, part: HostPart, content: bytes, options: RunOptions) -> None:
        self.input_names, self.output_names, self._file = part.inputs, part.outputs, part.file
        self._session = session = open_session(content, threads=options.host_threads)
        self._guards = HostGuards(part.outputs, content) if options.check_values else None
        takes, gives = ({value.name for value in side} for side in (session.get_inputs(), session.get_outputs()))
        if strays := takes.symmetric_difference(part.inputs) | (set(part.outputs) - gives):
            raise InputError(
                f"The manifest and the host part {part.file} disagree about {names_text(sorted(strays))}. "
                "Build the loadable again."
            )

    def run(self, values: Mapping[str, Array], checked: bool) -> list[Array]:
        feeds = {name: values[name] for name in self.input_names}
        try:
            results: list[Array] = self._session.run(self.output_names, feeds)
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise InputError(f"The host part {self._file} failed on these inputs: {error}") from error
        if checked and self._guards:
            self._guards.check(list(feeds.values()), results)
        return results


class Executor:
    """Runs a model's parts in order, handing tensors from one to the next by name.

    `single_module` is its DlaModule if that is the whole model, so that a task needs nothing from here.
    """

    def __init__(self, loadable: Loadable, options: RunOptions) -> None:
        driver.check_core(options.device, options.core)
        self.frames: FrameInput | None = None
        self._rules = (
            ValueRules(loadable.manifest.interface if loadable.manifest else None) if options.check_values else None
        )
        self.parts: list[DlaModule | HostRunner] = []
        self.modules: list[DlaModule] = []
        with ExitStack() as unless_all_open:
            unless_all_open.callback(self._close_modules, False)
            self.interface = interface = self._open_parts(loadable, options)
            unless_all_open.pop_all()
        self.completion, self._pid = CompletionThreads(len(self.modules)), os.getpid()

        input_names, output_names = (tuple(t.name for t in side) for side in (interface.inputs, interface.outputs))
        self._returned_twice = {name for name, count in Counter(input_names + output_names).items() if count > 1}
        on_dla = [bound for module in self.modules for bound in module.inputs]
        self.inputs = self._model_inputs = _specs(interface.inputs, on_dla)
        self.outputs = _specs(interface.outputs, [bound for module in self.modules for bound in module.outputs])

        self._between_parts = {name for module in self.modules for name in module.output_names} - set(output_names)
        self._spares: list[Values] = []  # Arrays for those tensors, left by earlier jobs.
        first = self.modules[0]
        is_single = len(self.parts) == 1 and (first.input_names, first.output_names) == (input_names, output_names)
        self.single_module = first if is_single else None

        later_parts, host_parts = self.parts[self.parts.index(first) + 1 :], set(self.parts) - set(self.modules)
        self._read_late = set(output_names).union(*(part.input_names for part in later_parts))
        self._read_on_host = set(output_names).union(*(part.input_names for part in host_parts))
        # Whether the inputs go to the first part, a DLA's, and nowhere else.
        self.starts_on_dla = first is self.parts[0] and first.input_names == input_names
        self.starts_on_dla &= self._read_late.isdisjoint(input_names)
        self._host_guards = {
            tensor.name: Guard(*self._rules.unquantized(tensor))
            for tensor in interface.inputs
            if self._rules and tensor.name in self._read_on_host
        }
        self.takes_normalized_pixels = _takes_normalized_pixels(interface)
        self.on_close = ExitStack()
        self.reader: PackedReader | None = None
        if frames := self.frames:
            image, *others = self.inputs
            takers = [bound.binding for bound in on_dla if bound.binding.name == image.name]
            self._packs_frames: bool = image.name not in self._read_on_host and all(map(frames.packs_into, takers))
            if frames.shape:
                self.inputs = (dataclasses.replace(image, shape=frames.shape, dtype=np.dtype(np.uint8)), *others)

    def is_ours(self) -> bool:
        """Whether this process opened it. A forked child must leave the device to its parent."""
        return os.getpid() == self._pid

    def close(self, *, abort: bool = False) -> None:
        if not self.is_ours():
            return
        try:
            self.completion.stop(_TIMEOUT_AFTER_CTRL_C_S if abort else None)
            self._close_modules(abort)
            self.on_close.close()
        except KeyboardInterrupt:
            self._close_modules(True)
            raise

    def close_at_end_of_life(self) -> None:
        """Closes it when its Context is collected, or at exit."""
        self.close(abort=isinstance(getattr(sys, "last_value", None), KeyboardInterrupt))

    def _close_modules(self, abort: bool) -> None:
        with ExitStack() as all_of_them:
            for module in self.modules:
                all_of_them.callback(module.close, abort=abort)

    def with_frames(self, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        """The inputs, with any frames of the first made into what its parts take. Those may be read only later."""
        if not (self.frames and (frames := self.frames.frames_in(arrays[0]))):
            return arrays
        resized = self.frames.fitting.resized(frames)
        is_packed_at_once = self._packs_frames and self.inputs[0].name not in self._read_late
        return resized if is_packed_at_once else self.frames.normalized(resized), *arrays[1:]

    def steps(
        self,
        arrays: tuple[Any, ...] | Feeder,
        out: Sequence[Array | None] | None,
        timeline: Timeline | None,
        policy: SubmitPolicy,
    ) -> Steps:
        """A job that gives the model's outputs in order, or as its only one what the `reader` makes of them."""
        feeder = None if isinstance(arrays, tuple) else arrays
        values = self._feed(arrays, policy) if isinstance(arrays, tuple) else {}
        if self.reader:
            return ((yield from self._run_parts(values, {}, timeline, policy, self.reader, feeder)),)
        views = [as_target(*pair) for pair in zip(self.outputs, out, strict=True)] if out else []
        if out and isinstance(arrays, tuple):
            sources = [
                (spec, each) for spec, given in zip(self.inputs, arrays, strict=True) for each in arrays_in(given)
            ]
            specs, seen = [spec for spec, _ in sources], [as_array(each, "An input") for _, each in sources]
            check_apart(specs, seen, self.outputs, views)
        targets = {spec.name: view for spec, view in zip(self.outputs, views, strict=False) if view is not None}
        yield from self._run_parts(values, targets, timeline, policy, None, feeder)
        rows = zip_longest(self.outputs, out or (), views)
        results = tuple([self._result(spec.name, values[spec.name], given, view) for spec, given, view in rows])
        if self._between_parts:
            self._spares.append({name: values[name] for name in self._between_parts})
        return results

    def trace(self, arrays: Sequence[Any], policy: SubmitPolicy) -> Values:
        values = self._feed(arrays, policy)
        run_now(self._run_parts(values, {}, None, policy))
        name = self.inputs[0].name
        if self.frames and self._packs_frames and getattr(values[name], "dtype", np.uint8) == np.uint8:
            values[name] = self.frames.normalized(values[name])
        return values

    def replay_steps(self, timeline: Timeline, block: bool) -> Steps:
        for module in self.modules:
            task = None
            try:
                task = module.runner.acquire(block or module is not self.modules[0])
                task.launch(transfers=False, attended=False)
                yield
                task.finish()
                timeline.append(TaskTimes(*task.times))
            finally:
                release(task)

    def _feed(self, arrays: Sequence[Any], policy: SubmitPolicy) -> Values:
        """The checked inputs by name. If the caller moves on, those read after the first DLA task starts are copied."""
        values: Values = {}
        first, *others = arrays
        if self.frames and not is_frames(first):
            first = as_array(first, f"Input {self.inputs[0].name!r}")
        for spec, given in zip(self._model_inputs, self.with_frames((first, *others)), strict=True):
            if isinstance(given, ResizedFrames):
                values[spec.name] = cast(Array, given)  # Only the first DLA part reads it.
                continue
            if is_frames(given):
                raise frame_error(f"Input {spec.name!r}")
            frames = None if values else self.frames  # Only the first input takes them.
            if frames and frames.shape and given.dtype == np.uint8:
                check_frames(self.inputs[0], given.shape)
                array = given.reshape(frames.shape)
                array = array if self._packs_frames else frames.normalized(array)
            else:
                if frames and self.takes_normalized_pixels:
                    bare = self.inputs[0] if frames.shape else None
                    check_not_pixels(spec, bare, type_name(given.dtype), given.shape)
                array = as_input(spec, given)
                if spec.name in self._read_on_host:
                    array = np.asarray(array, spec.dtype, order="C")
                    if policy.checked and self._host_guards:
                        self._host_guards[spec.name].check_array(array, False)
            values[spec.name] = array.copy() if not policy.attended and spec.name in self._read_late else array
        return values

    def _run_parts(
        self,
        values: Values,
        targets: Values,
        timeline: Timeline | None,
        policy: SubmitPolicy,
        reader: PackedReader | None = None,
        feeder: Feeder | None = None,
    ) -> Steps:
        """Adds every part's outputs to `values`. A `reader` gets the last part's instead, and gives the result."""
        spare: Values = {}
        results: Sequence[Array]
        for module in self.modules[1:]:  # A fault in any part ends them all. The first checks as it starts.
            module.runner.check_usable()
        for part in self.parts:
            if isinstance(part, DlaModule):
                task = None
                try:
                    if feeder and part is self.parts[0]:
                        task = feeder.start(policy)
                        yield
                        feeder.confirm(task)
                    else:
                        task = part.start(tuple(map(values.__getitem__, part.input_names)), policy)
                        yield
                    if reader and part is self.parts[-1]:
                        task.wait()
                        return reader(task.host_outputs)
                    if self._spares and not spare:
                        with suppress(IndexError):  # Another thread may take the last one.
                            spare = self._spares.pop()
                    results = part.collect(task, tuple(map({**spare, **targets}.get, part.output_names)))
                finally:
                    release(task)
                if not (policy.block or policy.attended):  # The caller has moved on.
                    policy = policy._replace(block=True)
                if timeline is not None:
                    timeline.append(TaskTimes(*task.times))
            else:
                start = perf_counter()
                results = part.run(values, policy.checked)
                if timeline is not None:
                    timeline.append(HostTimes(start, perf_counter()))
            values.update(zip(part.output_names, results, strict=True))
        return None

    def _result(self, name: str, array: Array, given: Array | None, view: Array | None) -> Array:
        if given is None or view is None:
            return array.copy() if name in self._returned_twice else array
        if (view.shape, view.dtype) != (array.shape, array.dtype):
            found = f"{array.dtype} {shape_text(array.shape)}"
            raise InputError(f"Output {name!r} is {found}, which is not what the manifest says. Build it again.")
        if view is not array:
            np.copyto(view, array)
        return given

    def _open_parts(self, loadable: Loadable, options: RunOptions) -> Interface:
        if not loadable.manifest:
            module = self._open_module(loadable.contents[0], options, None)
            return bare_interface(*([bound.binding for bound in side] for side in (module.inputs, module.outputs)))
        check_scales_agree(loadable.manifest, options.scales)
        check_order_agrees(loadable.manifest.interface, options.tensor_order)
        if options.device == "dla":
            driver.warn_if_built_elsewhere(loadable)
        interface = loadable.manifest.interface
        self.frames = FrameInput.of(interface)
        for part, content in zip(loadable.manifest.parts, loadable.contents, strict=True):
            if isinstance(part, HostPart):
                self.parts.append(HostRunner(part, content, options))
            else:
                self._open_module(content, options, _in_model_order(part, interface))
        return interface

    def _open_module(self, content: bytes, options: RunOptions, bindings: Bindings | None) -> DlaModule:
        module = open_checked(lambda options: DlaModule(content, options, bindings, self.frames, self._rules), options)
        self.parts.append(module)
        self.modules.append(module)
        return module


def _takes_normalized_pixels(interface: Interface) -> bool:
    """Whether the first input is floats that its preprocessing makes other than the pixels' own levels."""
    preprocess = interface.preprocess
    if not (preprocess and interface.inputs and "float" in interface.inputs[0].dtype):
        return False
    return bool(interface.image_input) or not preprocess.keeps_levels


def _in_model_order(part: DlaPart, interface: Interface) -> Bindings:
    def ordered(bindings: Sequence[Binding], tensors: Sequence[Tensor]) -> list[Binding]:
        places = {tensor.name: place for place, tensor in enumerate(tensors)}
        return sorted(bindings, key=lambda binding: places.get(binding.name, len(places)))

    return ordered(part.inputs, interface.inputs), ordered(part.outputs, interface.outputs)


def _specs(tensors: Sequence[Tensor], on_dla: Sequence[BoundTensor]) -> tuple[TensorSpec, ...]:
    bound_of = {bound.binding.name: bound for bound in reversed(on_dla)}

    def spec(tensor: Tensor) -> TensorSpec:
        plain = tensor.name, tensor.shape, np.dtype(tensor.dtype)
        if bound := bound_of.get(tensor.name):
            return TensorSpec(
                *plain, bound.layout.format, bound.binding.scale, bound.layout.size, bound.layout.precision
            )
        return TensorSpec(*plain)

    return tuple(map(spec, tensors))
