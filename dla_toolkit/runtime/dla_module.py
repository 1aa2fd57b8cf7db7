"""One loadable on one core: its device handles, its tensors, and a ring of buffers registered on them."""

import dataclasses
import logging
import numbers
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from dla_toolkit import _native, virtual
from dla_toolkit._util.arithmetic import round_up
from dla_toolkit._util.options import option
from dla_toolkit._util.text import shape_text
from dla_toolkit.errors import DeviceError, InputError, MachineError
from dla_toolkit.loadable.container import read_loadable
from dla_toolkit.loadable.descriptor import TensorDescriptor, bare_bindings, layout_of, match
from dla_toolkit.loadable.layout import HWC4_CHANNELS, Layout, Nchw
from dla_toolkit.loadable.manifest import NHWC_AXES, Binding
from dla_toolkit.loadable.preprocess import Normalization
from dla_toolkit.packing import make_packer
from dla_toolkit.runtime import driver
from dla_toolkit.runtime.frames import FrameInput
from dla_toolkit.runtime.guards import ValueRule, ValueRules
from dla_toolkit.runtime.options import MemoryKind, RunOptions
from dla_toolkit.types import Array

if TYPE_CHECKING:
    from dla_toolkit.runtime import cuda

log = logging.getLogger(__name__)

_SELF_TEST_ROUNDS = 3
_EVENTS = ("done", "alarm", "bridge")
_STAGING_ALIGNMENT = 256

Bindings = Sequence[Sequence[Binding]]  # The inputs, then the outputs.


class SubmitPolicy(NamedTuple):
    """How a task is started. `attended` promises that the same thread goes on to wait for it.

    Unless it is `checked`, any values pass.
    """

    block: bool = True
    newest: bool = False
    attended: bool = False
    checked: bool = True


SYNCHRONOUS = SubmitPolicy(attended=True)
UNCHECKED = SubmitPolicy(attended=True, checked=False)
QUEUED = SubmitPolicy()
NON_BLOCKING = SubmitPolicy(block=False)
NEWEST = SubmitPolicy(newest=True)


@dataclass(frozen=True)
class BoundTensor:
    """A binding, with the layout that cuDLA reports and its place among cuDLA's inputs or outputs."""

    binding: Binding
    layout: Layout
    index: int
    rule: ValueRule | None = None
    normalization: Normalization | None = None
    frame_shape: Nchw | None = None

    @property
    def is_float(self) -> bool:
        return self.binding.dtype.startswith("float")

    @cached_property
    def guard(self) -> _native.Guard | None:
        return _native.Guard(*self.rule) if self.rule else None

    def native(self, first_index: int) -> _native.BoundTensor:
        binding = self.binding
        packer = make_packer(self.layout, binding.scale, self.normalization)
        result_type = np.dtype(binding.dtype if self.is_float else "float32")
        return _native.BoundTensor(
            first_index + self.index, packer, binding.shape, binding.axes, self.frame_shape, result_type, self.guard
        )

    def adapted(self, array: Array) -> Array:
        """The array in a form that packing takes."""
        if self.frame_shape and array.dtype == np.uint8:
            return array
        if array.shape not in (self.binding.shape, self.binding.shape[1:]) or array.size != np.prod(self.binding.shape):
            raise InputError(
                f"Tensor {self.binding.name!r} is {shape_text(array.shape)}, but the manifest has it as "
                f"{shape_text(self.binding.shape)}. Build the loadable again."
            )
        return np.asarray(array, array.dtype if array.dtype.kind == "f" else np.float32, order="C")


class DlaModule:
    """One loadable on one core, with its buffers. Without `bindings`, it goes by cuDLA's descriptors alone."""

    def __init__(
        self,
        data: bytes,
        options: RunOptions,
        bindings: Bindings | None,
        frames: FrameInput | None,
        rules: ValueRules | None,
    ) -> None:
        self.options, self.cuda_device = options, _cuda_device(options)
        with self._on_cuda_device(), closing(_load(data, options)) as module:
            inputs, outputs, statistics = ([TensorDescriptor(*row) for row in side] for side in module.descriptors())
            if not inputs or not outputs:
                raise InputError("The loadable has no input or no output, so it is not a model. Build it again.")
            if options.statistics and not statistics:
                raise MachineError("This loadable has no layer statistics. They need a build on JetPack 6 or later.")
            bindings = bindings or bare_bindings(inputs, outputs, options.scales, options.tensor_order)
            self.inputs = _bind(bindings[0], inputs, "input", frames, rules)
            self.outputs = _bind(bindings[1], outputs, "output", None, rules)
            sizes = [tensor.size for tensor in inputs + outputs + statistics]
            self.runner = self._open_runner(module, options, sizes)
        self._content, self._buffer_bytes = data, options.depth * sum(sizes)
        self.input_names = tuple(bound.binding.name for bound in self.inputs)
        self.output_names = tuple(bound.binding.name for bound in self.outputs)
        self.casts_outputs = not all(bound.is_float for bound in self.outputs)
        self.has_only_floats = all(bound.is_float for bound in self.inputs + self.outputs)

    @property
    def device_bytes(self) -> int:
        """The DRAM in use: the buffers, and for each handle its own load of the file, with its own pools."""
        pools = read_loadable(self._content, "in memory").pools
        per_handle = len(self._content) + sum(size for pool, size in pools.items() if pool != "sram")
        return self.runner.handles * per_handle + self._buffer_bytes

    def start(self, arrays: tuple[Array, ...], policy: SubmitPolicy) -> _native.Task:
        """Pack and submit."""
        return self.runner.start(arrays, *policy) or self._start_adapted(arrays, policy)

    def collect(self, task: _native.Task, targets: tuple[Array | None, ...] = ()) -> tuple[Array, ...]:
        """Wait, check and unpack: into those of `targets` that can take it, or else into new arrays."""
        arrays = task.collect(targets)
        if self.casts_outputs:
            pairs = zip(self.outputs, arrays, strict=True)
            return tuple(array.astype(bound.binding.dtype, copy=False) for bound, array in pairs)
        return arrays

    def statistics_csv(self, clock_mhz: float, block: bool) -> str:
        if not (isinstance(clock_mhz, numbers.Real) and 1 <= clock_mhz < 1 << 31):
            raise InputError(f"clock_mhz is the DLA's clock in MHz, such as 1600; got {clock_mhz!r}.")
        task = self.runner.acquire(block)  # The slot that was freed last.
        try:
            tables = [text.decode(errors="replace").splitlines() for text in task.statistics_csv(round(clock_mhz))]
        finally:
            task.release()
        if not tables:
            raise InputError("Layer statistics need a Context opened with statistics=True.")
        return "".join(f"{line}\n" for line in tables[0][:1] + [row for table in tables for row in table[1:]])

    def close(self, *, abort: bool = False) -> None:
        with self._on_cuda_device():
            freed = self.runner.close(abort)
        if not freed:
            log.warning("A task never finished, so its buffers and device handle stay allocated until exit.")

    def _start_adapted(self, arrays: tuple[Array, ...], policy: SubmitPolicy) -> _native.Task:
        adapted = tuple(bound.adapted(array) for bound, array in zip(self.inputs, arrays, strict=True))
        return cast(_native.Task, self.runner.start(adapted, *policy))

    def _on_cuda_device(self) -> AbstractContextManager[object]:
        return self.cuda_device or nullcontext()

    def _open_runner(self, module: _native.Module, options: RunOptions, sizes: list[int]) -> _native.Runner:
        inputs = [bound.native(0) for bound in self.inputs]
        outputs = [bound.native(len(inputs)) for bound in self.outputs]
        if self.cuda_device is None:
            api, cached = driver.nvsci(options.device), options.memory == "cached"
            spare = options.overlap and not options.statistics  # Those are translated on the first handle.
            return _native.Runner.standalone(module, inputs, outputs, options.spin, api, options.depth, cached, spare)
        from dla_toolkit.runtime import cuda

        device, streams = self.cuda_device, [cuda.Stream(self.cuda_device) for _ in ("tasks", "uploads")]
        slots = [_hybrid_slot(device, sizes, options.memory) for _ in range(options.depth)]
        # The value 2 keeps the DLA's faults from CUDA, and then a later task could hide one. We trust no other value.
        may_queue = options.overlap and not os.environ.get("CUDA_EXTERNAL_ENGINE_EXECUTION_MODE")
        setup = device.context, [stream.handle for stream in streams], may_queue, [raw for raw, _ in slots]
        return _native.Runner.hybrid(module, inputs, outputs, options.spin, *setup, (streams, slots))


def release(task: _native.Task | None) -> None:
    """Frees a task's slot. Call it in a `finally`, or after Ctrl-C the traceback would keep the slot."""
    if task:
        task.release()


def _load(content: bytes, options: RunOptions) -> _native.Module:
    api, standalone = driver.cudla(options.device), options.mode == "standalone"
    try:
        return _native.Module(api, content, options.core, standalone, options.timeout_s, options.statistics)
    except DeviceError as error:
        if options.device == "virtual" and error.status:
            error.args = (f"{error} The virtual DLA says: {virtual.last_refusal()}",)
        raise


def _hybrid_slot(device: "cuda.Device", sizes: Sequence[int], memory: MemoryKind | None) -> tuple[Any, list[object]]:
    """A slot's events and addresses as native code takes them, and the objects that keep those allocated."""
    from dla_toolkit.runtime import cuda

    # Only `alarm` is slept on, and only that kind of event costs an interrupt.
    events = [cuda.Event(blocking=name == "alarm", device=device) for name in _EVENTS]
    buffers: list[Any] = [(cuda.PinnedBuffer if memory else cuda.DeviceBuffer)(size, device) for size in sizes]
    host = on_device = [buffer.address for buffer in buffers]
    if not memory:  # cuDLA is known to take only whole allocations, but the staging for all of them can be one.
        *offsets, total = accumulate((round_up(size, _STAGING_ALIGNMENT) for size in sizes), initial=0)
        buffers.append(staging := cuda.PinnedBuffer(total, device))
        host = [staging.address + offset for offset in offsets]
    return (*(event.handle for event in events), host, on_device), [events, buffers]


def _cuda_device(options: RunOptions) -> "cuda.Device | None":
    if options.mode == "standalone":
        return None
    from dla_toolkit.runtime import cuda

    device = cuda.Device.of(options.cuda_device)
    cuda.Stream(device).close()  # If CUDA has failed for good, this says so. cuDLA would only say that CUDA failed.
    return device


def _bind(
    bindings: Sequence[Binding],
    descriptors: list[TensorDescriptor],
    side: str,
    frames: FrameInput | None,
    rules: ValueRules | None,
) -> tuple[BoundTensor, ...]:
    tensors = []
    for binding, index in zip(bindings, match(bindings, descriptors, side), strict=True):
        layout = layout_of(descriptors[index], binding)
        rule = None
        if rules:
            rule = rules.to_dla(binding) if side == "input" else ValueRule(binding.name, is_given=False)
        if frames and frames.packs_into(binding):
            tensors.append(BoundTensor(binding, layout, index, rule, frames.normalization, frames.shape))
        elif side == "input" and _is_raw_frames(binding):
            n, c, h, w = binding.nchw
            unchanged = Normalization(tuple(range(c)), (1.0,) * c, (0.0,) * c)
            tensors.append(BoundTensor(binding, layout, index, rule, unchanged, (n, h, w, c)))
        else:
            tensors.append(BoundTensor(binding, layout, index, rule))
    return tuple(tensors)


def _is_raw_frames(binding: Binding) -> bool:
    """Whether the model itself takes uint8 NHWC, which packing can read with no copy."""
    n, c, h, w = binding.nchw
    return (binding.dtype, binding.axes, binding.shape) == ("uint8", NHWC_AXES, (n, h, w, c)) and c in HWC4_CHANNELS


def open_checked(open_module: Callable[[RunOptions], DlaModule], options: RunOptions) -> DlaModule:
    """Opens a module. Memory that nobody has shown to be coherent must first give the default kind's results."""
    if options.memory is None:
        return open_module(options)
    with closing(open_module(dataclasses.replace(options, memory=None, depth=1))) as reference:
        expected = _self_test_results(reference)
    with ExitStack() as unless_it_passes:
        module = unless_it_passes.enter_context(closing(open_module(options)))
        pairs = zip(expected, _self_test_results(module), strict=True)
        if not all(np.array_equal(*pair, equal_nan=True) for pair in pairs):
            raise MachineError(
                f"With {option('memory', options.memory)} the DLA gives other results than with the default kind, so "
                "that memory is not safe on this machine. Leave the option out."
            )
        unless_it_passes.pop_all()
    return module


def _self_test_results(module: DlaModule) -> list[Array]:
    random = np.random.default_rng(0)
    results: list[Array] = []
    for _ in range(_SELF_TEST_ROUNDS):
        bindings = [bound.binding for bound in module.inputs]
        arrays = tuple(random.uniform(-1, 1, b.shape) * (127 * b.scale if b.scale else 1) for b in bindings)
        results += module.collect(module.start(arrays, UNCHECKED))
    return results


class PackedBuffers:
    """A slot's own buffers, lent until `close()`: `inputs` and `outputs`, flat uint8 arrays in the model's order."""

    def __init__(self, module: DlaModule, owner: object, block: bool) -> None:
        self._owner = owner  # Collecting the context would close it.
        self._task = module.runner.acquire(block)
        self.inputs = tuple(self._task.host_inputs)
        self.outputs = tuple(self._task.host_outputs)
        for array in self.outputs:
            array.flags.writeable = False  # A dirty cache line could later land on top of the DLA's result.

    def run(self) -> None:
        """Run the model on `inputs`, wait and check. The results are then in `outputs`."""
        self._task.wait()  # For a run that Ctrl-C cut short.
        self._task.launch(transfers=True, attended=True)
        self._task.wait()

    def close(self) -> None:
        self._task.release()
        self.inputs = self.outputs = ()

    def __enter__(self) -> "PackedBuffers":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
