"""Packing and unpacking in NumPy, PyTorch and oneDNN, each in the few ways that can be the fastest.

Buffers, views and temporaries are made beforehand, padding is left alone, and NaN is not looked for.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchmarks.peers import onednn
from dla_toolkit.loadable.layout import ELEMENT_BYTES, STORED_DTYPE, Layout

Job = Callable[[], object]
Jobs = dict[str, Job]


def stored_view(buffer: np.ndarray, layout: Layout) -> np.ndarray:
    """A buffer as N, C, H, W, or as N, groups, H, W, channels of a group."""
    n, c, h, w = layout.shape
    size, dtype = ELEMENT_BYTES[layout.precision], STORED_DTYPE[layout.precision]
    batch, plane, row = layout.batch_stride, layout.plane_stride, layout.row_stride
    if layout.format.startswith("chw"):
        return buffer.view(dtype).reshape(n, -1, h, w, 32 // size)
    strides = (batch, size, row, 4 * size) if layout.format == "dla_hwc4" and c > 1 else (batch, plane, row, size)
    return np.ndarray(layout.shape, dtype, buffer, 0, strides)


def copies(array: np.ndarray, stored: np.ndarray, *, packing: bool) -> tuple[Job, Job | None]:
    """NumPy's and PyTorch's converting copy between an NCHW array and a buffer's view."""
    pairs = [(array, stored)]
    if stored.ndim == 5:
        n, c, h, w = array.shape
        lanes, groups = stored.shape[-1], stored.transpose(0, 1, 4, 2, 3)
        whole, rest = divmod(c, lanes)
        pairs = [(array[:, : c - rest].reshape(n, whole, lanes, h, w), groups[:, :whole])] if whole else []
        pairs += [(array[:, c - rest :], groups[:, whole, :rest])] if rest else []
    pairs = [pair if packing else pair[::-1] for pair in pairs]
    in_numpy = steps(*(partial(np.copyto, target, source, casting="unsafe") for source, target in pairs))
    if not suits_torch(array):
        return in_numpy, None
    return in_numpy, steps(
        *(partial(torch.from_numpy(target).copy_, torch.from_numpy(source)) for source, target in pairs)
    )


def steps(*jobs: Job | None) -> Job | None:
    """The jobs in turn, or None if one of them cannot be done."""
    return None if None in jobs else lambda: [job() for job in jobs]


def suits_torch(array: np.ndarray) -> bool:
    return array.dtype.isnative and min(array.strides) >= 0


def packers(array: np.ndarray, buffer: np.ndarray, layout: Layout, scale: float | None) -> Jobs:
    stored = stored_view(buffer, layout)
    tensor = torch.from_numpy(array) if suits_torch(array) else None
    factor = np.float32(1 / (scale or 1))
    narrow = np.empty_like(array, stored.dtype)
    move_numpy, move_torch = copies(narrow, stored, packing=True)
    jobs = {"oneDNN": onednn.reorder(array, stored, layout.shape, factor)}
    if scale is None:
        jobs["NumPy"], jobs["PyTorch"] = copies(array, stored, packing=True)
        if tensor is not None:
            jobs["PyTorch, cast first"] = steps(partial(torch.from_numpy(narrow).copy_, tensor), move_torch)
        return _possible(jobs)
    wide = np.empty_like(array, np.float32)
    jobs["NumPy"] = steps(
        partial(np.multiply, array, factor, out=wide, dtype=np.float32),
        partial(np.rint, wide, out=wide),
        partial(np.clip, wide, -128, 127, out=wide),
        partial(np.copyto, narrow, wide, casting="unsafe"),
        move_numpy,
    )
    if tensor is not None:
        scaled = torch.from_numpy(wide)
        jobs["PyTorch"] = steps(
            lambda: torch.mul(tensor.float(), factor, out=scaled).round_().clamp_(-128, 127),
            partial(torch.from_numpy(narrow).copy_, scaled),
            move_torch,
        )
    return _possible(jobs)


def unpackers(buffer: np.ndarray, array: np.ndarray, layout: Layout, scale: float | None) -> Jobs:
    stored, tensor = stored_view(buffer, layout), torch.from_numpy(array)
    narrow = np.empty_like(array, stored.dtype)
    in_numpy, in_torch = copies(array, stored, packing=False)
    move_first = steps(copies(narrow, stored, packing=False)[1], partial(tensor.copy_, torch.from_numpy(narrow)))
    jobs = {"NumPy": in_numpy, "PyTorch": in_torch, "PyTorch, cast last": move_first}
    if scale is not None:
        jobs = {name: steps(job, partial(tensor.mul_, scale)) for name, job in jobs.items()}
        jobs["NumPy"] = steps(in_numpy, partial(np.multiply, array, np.float32(scale), out=array))
    return _possible({**jobs, "oneDNN": onednn.reorder(stored, array, layout.shape, scale or 1)})


def plain_copy(bytes_read: int, bytes_written: int) -> Job:
    source = np.ones((bytes_read + bytes_written) // 2, np.uint8)
    return partial(np.copyto, np.ones_like(source), source)


def _possible(jobs: dict[str, Job | None]) -> Jobs:
    return {name: job for name, job in jobs.items() if job}
