"""The extension module, native/bindings. Handles and addresses are integers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dla_toolkit.loadable.layout import Layout
from dla_toolkit.loadable.preprocess import Normalization

_Arrays = tuple[NDArray[Any], ...]
_Targets = tuple[NDArray[Any] | None, ...]
_Times = tuple[float, float, float, float, float, float, float]
_Descriptors = list[tuple[Any, ...]]

def refusal_as_result(
    writable: bool, shape: Sequence[int], strides: Sequence[int], item_bytes: int, /
) -> str | None: ...
def overlapping_extents(inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]], /) -> list[tuple[int, int]]:
    """The pairs, not both inputs, that may share memory, by their places in `inputs + outputs`."""

def instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None: ...

class Packer:
    def __init__(self, layout: Layout, scale: float, normalization: Normalization | None, /) -> None: ...
    @property
    def size(self) -> int: ...
    def pack(self, array: NDArray[Any], buffer: NDArray[np.uint8], /) -> None: ...
    def unpack(self, buffer: NDArray[Any], array: NDArray[Any], /) -> None: ...
    def pack_and_tally(self, array: NDArray[Any], buffer: NDArray[np.uint8], low: float, high: float, /) -> list[int]:
        """`pack` as a checked task does it. Gives the fields of a Tally."""
    def unpack_and_tally(self, buffer: NDArray[Any], array: NDArray[Any], /) -> list[int]: ...

class Resizer:
    """The tables for frames of one size and format, from the fields of a dla_toolkit.data.resizing.ResizeSpec.

    `forms` has each plane's height, width, channels, pixel stride and channel stride.
    """

    def __init__(
        self,
        x: Sequence[int],
        y: Sequence[int],
        antialias: bool,
        sources: Sequence[tuple[int, Sequence[int], int, int]],
        mixes: Sequence[Sequence[int]],
        padding: Sequence[int],
        forms: Sequence[Sequence[int]],
        /,
    ) -> None: ...

class ResizedFrames:
    """Frames that are resized as they are read. A Runner takes them in place of an array that its packer normalizes."""

    def __init__(self, parts: Sequence[tuple[Resizer, Sequence[NDArray[Any]]]], /) -> None:
        """Each part's planes are (batch, height, width, channels)."""
    def __len__(self) -> int: ...
    def pack(self, packer: Packer, buffer: NDArray[np.uint8], /) -> None: ...
    def look_up(self, tables: NDArray[Any], out: NDArray[Any], /) -> None:
        """Fills NCHW `out` with `tables[channel, level]`."""

class CellReader:
    """Reads a head's cells. A level is its runs, which of them is the gate, and the gate's thresholds.

    A run is a buffer's index, its Packer, the first channel, and each channel's gain and offset.
    """

    def __init__(self, levels: Sequence[tuple[Sequence[tuple[object, ...]], int, Sequence[int]]], /) -> None: ...
    def read(self, buffers: Sequence[NDArray[np.uint8]], image: int, /) -> tuple[NDArray[Any], NDArray[Any], int]:
        """The numbers of the cells that pass, their values, and the buffer with one that is not finite, or -1."""

class Guard:
    """Applies the fields of a dla_toolkit.runtime.guards.ValueRule."""

    def __init__(
        self, name: str, is_given: bool, low: float, high: float, most_far: int, minus_inf: bool, inf: bool, /
    ) -> None: ...
    def check(self, tally: Sequence[int], masked: bool, /) -> bool:
        """Raises, or says whether the tensor holds -inf. `masked` allows that, since its sources did."""
    def check_array(self, array: NDArray[Any], masked: bool, /) -> bool:
        """Likewise for an array that is not packed. All but floats pass."""
    @property
    def clipped(self) -> int: ...

class Cudla:
    def __init__(self, path: str, /) -> None: ...
    def version(self) -> int: ...
    def core_count(self) -> int: ...

class NvSci:
    def __init__(self, buf_path: str, sync_path: str, /) -> None: ...

class Module:
    """A device handle with its loadable. `close` gives up this hold on it; a Runner has its own."""

    def __init__(
        self, api: Cudla, loadable: bytes, core: int, standalone: bool, timeout_s: float, statistics: bool, /
    ) -> None: ...
    def descriptors(self) -> tuple[_Descriptors, _Descriptors, _Descriptors]:
        """Of the inputs, outputs and statistics buffers, as the fields of a TensorDescriptor."""
    def close(self) -> None: ...

class BoundTensor:
    """A tensor's packer and array shape. `tensor` counts through cuDLA's inputs and then its outputs."""

    def __init__(
        self,
        tensor: int,
        packer: Packer,
        shape: Sequence[int],
        axes: Sequence[int],
        frame_shape: Sequence[int] | None,
        result_type: np.dtype[Any],
        guard: Guard | None,
        /,
    ) -> None: ...

class Task:
    """A hold on one slot. It may be dropped at any point."""

    @property
    def times(self) -> _Times: ...
    @property
    def host_inputs(self) -> list[NDArray[np.uint8]]:
        """In the order of the bound tensors."""
    @property
    def host_outputs(self) -> list[NDArray[np.uint8]]: ...
    @property
    def device_inputs(self) -> list[int]:
        """In cuDLA's order."""
    @property
    def device_outputs(self) -> list[int]: ...
    def launch(self, transfers: bool, attended: bool) -> None: ...
    def launch_after(self, stream: int, /) -> None:
        """Run it with no copies, after the work now in a CUDA stream and before any that follows."""
    def launch_to_host(self, stream: int, attended: bool, /) -> None:
        """Run it after the work now in a CUDA stream, which fills its inputs, and copy its outputs to the host."""
    def check_outputs(self, masked: bool, /) -> None:
        """For a task that it did not pack. `masked` says that an input held -inf."""
    def release_after(self, stream: int, /) -> None:
        """The slot's next task waits for the work now in a CUDA stream."""
    def wait(self) -> None:
        """Wait and check."""
    def finish(self) -> None:
        """Wait, check and release."""
    def collect(self, targets: _Targets, /) -> _Arrays:
        """Wait, check, unpack and release. A target that cannot be used as it is gives way to a new array."""
    def release(self) -> None: ...
    def statistics_csv(self, clock_mhz: int, /) -> list[bytes]: ...

class Runner:
    """Runs the tasks of one Module on a ring of slots."""

    @staticmethod
    def standalone(
        module: Module,
        inputs: list[BoundTensor],
        outputs: list[BoundTensor],
        spin: bool,
        api: NvSci,
        depth: int,
        cpu_cache: bool,
        overlap: bool,
        /,
    ) -> Runner: ...
    @staticmethod
    def hybrid(
        module: Module,
        inputs: list[BoundTensor],
        outputs: list[BoundTensor],
        spin: bool,
        cuda_context: int,
        streams: Sequence[int],
        may_queue: bool,
        slots: Sequence[tuple[int, int, int, list[int], list[int]]],
        owner: object,
        /,
    ) -> Runner:
        """As native/cudla/loaded_handle.h has them, in `HybridSetup`. `owner` is kept while they are in use."""
    def run(self, arrays: tuple[Any, ...], timed: bool, /) -> tuple[Any, ...] | None:
        """A whole job's results or, if `timed`, its times. None if packing cannot take the arrays as they are."""
    def run_into(self, arrays: tuple[Any, ...], out: object, /) -> _Arrays | None:
        """Likewise into `out`, an array or a tuple, if that too can be used as it is, and lies apart."""
    def replay(self, block: bool, /) -> _Times:
        """Run a task on a slot's buffers as they are."""
    def start(
        self, arrays: tuple[Any, ...], block: bool, newest: bool, attended: bool, checked: bool, /
    ) -> Task | None:
        """Pack and launch, or None if packing cannot take the arrays as they are."""
    def acquire(self, block: bool) -> Task: ...
    def check_usable(self) -> None: ...
    @property
    def dropped(self) -> int: ...
    @property
    def handles(self) -> int:
        """How many device handles it holds."""
    def close(self, abort: bool, /) -> bool:
        """False if a task never finished, so that its memory was kept."""
