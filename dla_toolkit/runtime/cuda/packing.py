"""dla_toolkit.pack and unpack for GPU arrays, bit for bit. Both queue one kernel and return at once."""

import functools
import itertools
import math
import operator
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dla_toolkit.errors import InputError
from dla_toolkit.loadable.layout import Format, Layout
from dla_toolkit.loadable.manifest import NCHW_AXES, NHWC_AXES, check_scale
from dla_toolkit.loadable.preprocess import Normalization
from dla_toolkit.packing import FLOAT_TYPES, check_real_type, standard_packer, type_name
from dla_toolkit.runtime.cuda.driver import Device
from dla_toolkit.runtime.cuda.geometry import ELEMENT_TYPES, Geometry, KernelSpec
from dla_toolkit.runtime.cuda.gpu_array import GpuView
from dla_toolkit.runtime.cuda.interop import StreamWork
from dla_toolkit.runtime.cuda.kernel import WIDEST_ACCESS, Kernel, Launch
from dla_toolkit.runtime.cuda.memory import array_interface, as_ndarray
from dla_toolkit.runtime.cuda.streams import Graph, Stream, StreamLike
from dla_toolkit.types import Array

_MOST_GRAPHS = 256


def pack(array: Any, format: Format, *, scale: float | None = None, out: Any = None, stream: StreamLike = None) -> Any:
    """Packs an NCHW GPU array into flat bytes: INT8 if `scale` is given, else FP16. A batch of 1 may be left out."""
    work = StreamWork(array, "The array", stream)
    values = work.read(array, "The array")
    check_real_type(values.dtype, "The array")
    packer = standard_packer(GpuPacker, format, values.shape, scale)
    if out is None:
        out = work.empty((packer.layout.size,), "uint8")
    packed = work.write(out, "out")
    address = _bytes_of(packed, packer.layout, "out")
    _check_apart(values, packed)
    packer.pack(work.device, values, address).queue(work.stream)
    work.end()
    return out


def unpack(
    buffer: Any,
    format: Format,
    shape: Sequence[int],
    *,
    scale: float | None = None,
    dtype: DTypeLike = np.float32,
    out: Any = None,
    stream: StreamLike = None,
) -> Any:
    """The real values in packed GPU bytes, as a new NCHW array of `dtype`, or in `out`, whose own type then counts."""
    try:
        dims = tuple(map(operator.index, shape))
        result_type = type_name(np.dtype(dtype)) if out is None else ""
    except TypeError as error:
        raise InputError(f"unpack takes a shape of whole numbers and a NumPy dtype: {error}") from error
    work = StreamWork(buffer, "The buffer", stream)
    packer = standard_packer(GpuPacker, format, dims, scale)
    packed = work.read(buffer, "The buffer")
    address = _bytes_of(packed, packer.layout, "The buffer")
    if out is None:
        check_result_type(result_type, "The result")
        out = work.empty(dims, result_type)
    values = work.write(out, "out")
    if packer.layout.shape not in (values.shape, (1, *values.shape)):
        raise InputError(f"out must have shape {dims}; got {values.shape}.")
    check_result_type(values.dtype, "out")
    _check_apart(values, packed)
    packer.unpack(work.device, values, address).queue(work.stream)
    work.end()
    return out


class GpuPacker:
    """The converter for one tensor, whose array is `tensor.transpose(axes)` in any shape of that size.

    With a normalization it also packs uint8 frames, whose order is N, H, W, channel. Callers check sizes and types.
    With `limits`, its kernels count unusual values, and each launch needs the place for that.
    """

    def __init__(
        self,
        layout: Layout,
        scale: float | None,
        normalization: Normalization | None = None,
        axes: tuple[int, ...] = NCHW_AXES,
        limits: tuple[float, float] | None = None,
    ) -> None:
        if scale is not None:
            check_scale("to pack", scale)
        self.layout = layout
        self._scale = 1.0 if scale is None else scale
        self._normalization = normalization
        self._axes, self._limits = axes, limits
        self._kernels: dict[tuple[object, ...], Kernel] = {}

    def pack(self, device: Device, array: GpuView, buffer: int) -> Launch:
        return Launch(self._kernel(True, device, array, buffer), array.address, buffer, 1 / self._scale)

    def unpack(self, device: Device, array: GpuView, buffer: int) -> Launch:
        return Launch(self._kernel(False, device, array, buffer), array.address, buffer, self._scale)

    def _kernel(self, pack: bool, device: Device, array: GpuView, buffer: int) -> Kernel:
        misalignments = (array.address % WIDEST_ACCESS, buffer % WIDEST_ACCESS)
        key = (pack, device.index, array.dtype, array.shape, array.strides, misalignments)
        if key not in self._kernels:
            normalization = self._normalization if array.dtype == "uint8" else None
            axes = NHWC_AXES if normalization else self._axes
            spec = KernelSpec(
                pack,
                self.layout,
                normalization,
                axes,
                array.dtype,
                array.shape,
                _strides(array),
                *misalignments,
                self._limits,
            )
            geometry = Geometry(spec)
            self._kernels[key] = Kernel(device, "packing.cu", geometry.header(), geometry.blocks)
        return self._kernels[key]


def check_result_type(dtype: str, what: str) -> None:
    if dtype not in FLOAT_TYPES:
        raise InputError(f"{what} must be of type {', '.join(FLOAT_TYPES)}, not {dtype}.")


def _check_apart(values: GpuView, packed: GpuView) -> None:
    if may_overlap((values, packed)):
        raise InputError("The array and the packed buffer share memory. Pass another array as out.")


def _extent(array: GpuView) -> tuple[int, int]:
    below, above = _reach(array.shape, _strides(array), array.dtype)
    return array.address + below, array.address + above


@functools.lru_cache(maxsize=1024)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> tuple[int, int]:
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + np.dtype(dtype).itemsize


def may_overlap(arrays: Sequence[GpuView]) -> bool:
    """Whether any two span some of the same addresses."""
    return any(first[1] > second[0] for first, second in itertools.pairwise(sorted(map(_extent, arrays))))


def footprint(array: GpuView) -> Array:
    """An ndarray at the same addresses, for NumPy's test of shared memory. Its values must never be touched."""
    interface = array_interface(array.address, array.shape, array.dtype)
    return as_ndarray(None, interface | {"strides": array.strides, "data": (array.address, True)})


def download(work: StreamWork, array: Any, what: str) -> Array:
    """A host copy with the same strides, once the stream has come to it."""
    view = work.read(array, what)
    if view.dtype != "bool" and view.dtype not in ELEMENT_TYPES:
        check_real_type(view.dtype, what)
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    begin, end = _extent(view)
    memory = np.empty(end - begin, np.uint8)
    # A copy to memory that is not page-locked is complete when the call returns.
    work.device.call("cuMemcpyDtoHAsync", memory.ctypes.data, begin, memory.size, work.stream)
    return np.ndarray(view.shape, view.dtype, memory, view.address - begin, _strides(view))


def _strides(array: GpuView) -> tuple[int, ...]:
    return _c_strides(array.shape, array.dtype) if array.strides is None else array.strides


@functools.lru_cache(maxsize=1024)
def _c_strides(shape: tuple[int, ...], dtype: str) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * np.dtype(dtype).itemsize for axis in range(len(shape)))


def _bytes_of(buffer: GpuView, layout: Layout, what: str) -> int:
    if buffer.dtype not in ("uint8", "int8") or buffer.shape != (layout.size,) or buffer.strides not in (None, (1,)):
        raise InputError(
            f"{what} must be {layout.size} contiguous uint8 in one dimension; got {buffer.shape} of {buffer.dtype}."
        )
    return buffer.address


class GraphStream(Stream):
    """A stream on which a submit launches all its packing as one CUDA graph and all its unpacking as another.

    cuDLA refuses to be captured, so the task itself is in neither.
    A graph is bound to addresses, so this pays only where the same inputs and the same `out` come back.
    """

    def __init__(self, device: Device | int | None = None) -> None:
        super().__init__(device)
        self._recorder = Stream(self.device)  # Capturing on this stream itself would swallow other threads' work.
        self._graphs: dict[tuple[Launch, ...], Graph] = {}
        self._lock = threading.Lock()

    def replay(self, launches: tuple[Launch, ...]) -> None:
        with self._lock:
            graph = self._graphs.pop(launches, None) or self._record(launches)
            self._graphs[launches] = graph
            if len(self._graphs) > _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        graph.launch(self)

    def close(self) -> None:
        super().close()
        self._recorder.close()
        self._graphs = {}

    def _record(self, launches: tuple[Launch, ...]) -> Graph:
        with self._recorder.capture() as graph:
            for launch in launches:
                launch.queue(self._recorder.handle)
        return graph
