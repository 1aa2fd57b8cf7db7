"""Where the packing kernels count unusual values, so that the host can check them without making a stream wait."""

from collections import deque
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dla_toolkit.errors import DeviceError
from dla_toolkit.runtime.cuda.driver import Device
from dla_toolkit.runtime.cuda.gpu_array import GpuArray
from dla_toolkit.runtime.cuda.memory import PinnedBuffer
from dla_toolkit.runtime.cuda.streams import Event, Stream
from dla_toolkit.runtime.guards import Tally
from dla_toolkit.types import Array

_FIELDS = len(Tally._fields)
_TALLY_BYTES = 8 * _FIELDS


class Counters(NamedTuple):
    """One task's tallies, one for each tensor. They only grow, so nothing has to be queued to clear them.

    A kernel that counts more than clipping also sets the host's `flag`. Other tasks cost no copy.
    """

    device: Device
    counts_address: int
    flag_address: int
    flag: Array
    copy: Array  # The counts as the host last saw them.

    def addresses(self, tensor: int) -> tuple[int, int]:
        return self.counts_address + tensor * _TALLY_BYTES, self.flag_address

    def read(self) -> list[Tally]:
        """What the finished kernels found besides clipping, or an empty list if that is nothing."""
        if not self.flag[0]:
            return []
        before = self.copy.copy()
        with Stream(self.device) as stream:
            self.device.call("cuMemcpyAsync", self.copy.ctypes.data, self.counts_address, before.nbytes, stream.handle)
            stream.synchronize()
        self.flag[0] = 0
        return [Tally(*row)._replace(clipped=0) for row in (self.copy - before).tolist()]


class CounterPool:
    """Lends Counters to each task in flight. They are allocated `batch` at a time."""

    def __init__(self, device: Device, tensors: int, batch: int) -> None:
        self._device, self._shape = device, (batch, tensors, _FIELDS)
        self._memory: list[tuple[GpuArray, PinnedBuffer]] = []
        self._free: list[Counters] = []
        self._abandoned: deque[tuple[Counters, Event]] = deque()
        self._clipped_at_close = np.zeros(tensors, np.int64)
        self._allocate()

    def take(self) -> Counters:
        while True:
            try:
                return self._free.pop()
            except IndexError:
                if not self._reclaim():
                    self._allocate()

    def give_back(self, counters: Counters) -> None:
        self._free.append(counters)

    def abandon(self, counters: Counters, written: Event) -> None:
        """Takes back counters that were not read, and that kernels may write until the event."""
        self._abandoned.append((counters, written))

    def clipped(self) -> list[int]:
        """How many values of each tensor have been clipped so far."""
        totals = sum((counts.to_host()[..., -1].sum(axis=0) for counts, _ in self._memory), self._clipped_at_close)
        return list(map(int, totals))

    def close(self) -> None:
        with suppress(DeviceError):  # CUDA may have failed for good.
            self._clipped_at_close = np.array(self.clipped())
        self._memory, self._free, self._abandoned = [], [], deque()

    def _reclaim(self) -> bool:
        try:
            counters, written = self._abandoned.popleft()
        except IndexError:
            return False
        if not written.is_done():
            self.abandon(counters, written)
            return False
        counters.read()
        self.give_back(counters)
        return True

    def _allocate(self) -> None:
        batch, tensors, _ = self._shape
        counts = GpuArray.from_host(np.zeros(self._shape, np.int64), self._device)
        pinned = PinnedBuffer(counts.buffer.nbytes + 8 * batch, self._device)
        self._memory.append((counts, pinned))
        for index, row in enumerate(pinned.host.view(np.int64).reshape(batch, -1)):
            address = counts.buffer.address + index * tensors * _TALLY_BYTES
            self.give_back(Counters(self._device, address, row.ctypes.data, row[:1], row[1:].reshape(tensors, _FIELDS)))
