"""Runs a detector without its last host part: thresholds the head's packed codes, and unpacks the cells that pass."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dla_toolkit._native import CellReader
from dla_toolkit.loadable.bundle import Loadable
from dla_toolkit.loadable.manifest import DlaPart, HostPart, Tensor
from dla_toolkit.loadable.task import ChannelRun, Head, HeadLevel, TaskSpec
from dla_toolkit.packing import make_packer
from dla_toolkit.runtime.dla_module import BoundTensor
from dla_toolkit.runtime.guards import not_finite_error
from dla_toolkit.tasks.cells import Cells
from dla_toolkit.types import Array


def without_tail(loadable: Loadable, task: TaskSpec) -> Loadable | None:
    """The loadable up to its head, with that and any prototypes as its outputs. None if it cannot end there."""
    assert loadable.manifest is not None
    *parts, tail = loadable.manifest.parts
    if not (task.dla_head and isinstance(tail, HostPart)):
        return None
    made = {binding.name: binding for part in parts if isinstance(part, DlaPart) for binding in part.outputs}
    wanted = [made.get(name) for name in (*task.dla_head.tensors, *task.outputs[1:])]
    bindings = [binding for binding in wanted if binding and binding.is_nchw]
    if len(bindings) < len(wanted):
        return None
    outputs = tuple(Tensor(name=each.name, shape=each.shape, dtype=each.dtype) for each in bindings)
    manifest = replace(
        loadable.manifest, interface=replace(loadable.manifest.interface, outputs=outputs), parts=(*parts,)
    )
    return dataclasses.replace(loadable, contents=loadable.contents[:-1], manifest=manifest)


def is_packed_at_end(loadable: Loadable) -> bool:
    """Whether the last part is a loadable that gives all of the outputs."""
    assert loadable.manifest is not None
    last, outputs = loadable.manifest.parts[-1], loadable.manifest.interface.outputs
    return isinstance(last, DlaPart) and {each.name for each in last.outputs} >= {each.name for each in outputs}


class PassingCells(NamedTuple):
    """What is kept of a task's buffers: each picture's cells, and if there are any, the batch's prototypes."""

    cells: list[Cells]
    prototypes: Array | None


class PackedHead:
    """Reads the buffers of `tensors`, a loadable's outputs, for the cells whose raw score may be over `gate`."""

    def __init__(
        self, head: Head, prototypes: Sequence[str], gate: float, tensors: Sequence[BoundTensor], check_values: bool
    ) -> None:
        self._names = [tensor.binding.name for tensor in tensors]
        self._tensors, self._check_values = tensors, check_values
        self._packers = [make_packer(tensor.layout, tensor.binding.scale) for tensor in tensors]
        self._prototypes = self._names.index(prototypes[0]) if prototypes else None
        self._images = range(tensors[self._names.index(head.tensors[0])].layout.shape[0])
        self._reader = CellReader([self._level(level, gate) for level in head.levels])

    def __call__(self, buffers: Sequence[Array]) -> PassingCells:
        cells = []
        for image in self._images:
            number, values, not_finite = self._reader.read(buffers, image)
            if not_finite >= 0 and self._check_values:
                raise not_finite_error(self._names[not_finite])
            cells.append(Cells(number, values))
        if (index := self._prototypes) is None:
            return PassingCells(cells, None)
        shape = self._tensors[index].layout.shape
        if not any(len(each.number) for each in cells):
            return PassingCells(cells, np.zeros((*shape[:2], 1, 1), np.float32))
        prototypes = np.empty(shape, np.float32)
        if any(self._packers[index].unpack_and_tally(buffers[index], prototypes)[:3]) and self._check_values:
            raise not_finite_error(self._names[index])
        return PassingCells(cells, prototypes)

    def _level(self, level: HeadLevel, gate: float) -> tuple[list[tuple[object, ...]], int, list[int]]:
        runs: list[tuple[object, ...]] = []
        for run in level.runs:
            index, (gains, offsets) = self._names.index(run.tensor), self._affine(run)
            runs.append((index, self._packers[index], run.start, gains.tolist(), offsets.tolist()))
        gated = level.objectness or level.scores
        gains, offsets = self._affine(gated)
        is_int8 = self._tensors[self._names.index(gated.tensor)].layout.precision == "int8"
        return runs, level.runs.index(gated), _thresholds((gate - offsets) / gains, is_int8)

    def _affine(self, run: ChannelRun) -> tuple[Array, Array]:
        """From what the run's channels store to the head's values."""
        scale = self._tensors[self._names.index(run.tensor)].binding.scale or 1.0
        return np.array(run.gains or [1.0] * run.count) * scale, np.array(run.offsets or [0.0] * run.count)


def _thresholds(bounds: Array, is_int8: bool) -> list[int]:
    """For each bound, a code or an FP16 value's rank that whatever is stored above the bound exceeds."""
    if is_int8:
        ranks = np.floor(np.clip(bounds, -200, 200) - 1e-3)
    else:
        bits = np.clip(bounds, -65504, 65504).astype(np.float16).view(np.int16).astype(int)
        ranks = np.where(bits < 0, bits ^ 0x7FFF, bits) - 1
    thresholds: list[int] = ranks.astype(int).tolist()
    return thresholds
