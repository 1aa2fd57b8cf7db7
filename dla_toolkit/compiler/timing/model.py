"""A hardware layer's time, from its work, the clocks and a few parameters."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, get_args

import msgspec
import numpy as np

from dla_toolkit.errors import InputError
from dla_toolkit.loadable.layout import Precision
from dla_toolkit.types import Array

Unit = Literal["int8_conv", "int8_depthwise", "fp16_conv", "softmax", "pointwise", "copy"]
"""What does a layer's work. Each is also the name of its rate among the parameters."""
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)]

_FULL_DRAM_MHZ = 3200.0


class HardwareLayer(NamedTuple):
    """One or more fused nodes, and the work that they are in one task. None of it depends on a parameter."""

    loadable: _Count
    operators: str
    """Joined by "+"."""
    precision: Precision
    unit: Unit
    work: _Count
    """Multiply-accumulates of a convolution, with those that padding wastes; values of a Softmax; else bytes."""
    result_bytes: _Count
    """What a convolution sends through the pointwise unit."""
    dram_bytes: _Count
    """Of the tensors that it reads and writes."""
    weight_bytes: _Count
    passes: _Count
    """How often a unit is set up and started."""
    name: str

    def as_text(self) -> str:
        """The layer as a manifest holds it: one line, where JSON would take a dozen."""
        return " ".join(map(str, self))

    @classmethod
    def from_text(cls, text: str) -> "HardwareLayer":
        try:
            return msgspec.convert(text.split(" ", len(cls._fields) - 1), cls, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"The manifest's hardware layer {text!r} is not valid: {error}. Build again.") from error


class Clocks(NamedTuple):
    """The core's clock, and the memory's."""

    dla_mhz: float
    dram_mhz: float = _FULL_DRAM_MHZ

    @property
    def dram_share(self) -> float:
        return self.dram_mhz / _FULL_DRAM_MHZ


class Parameters(NamedTuple):
    """The figures of one core, each with what is known of it. A unit's rate is its work in a cycle."""

    int8_conv: float
    """MACs. NVIDIA's peak rate comes to 8192."""
    int8_depthwise: float
    """MACs. 128 if such layers run as groups in both convolution pipes."""
    fp16_conv: float
    """MACs. Single layers have been timed near 256. A depthwise layer uses one kernel of the 32."""
    softmax: float
    """Values. Known only from a few timings of attention blocks."""
    pointwise: float
    """Bytes, for activations, elementwise layers and pools. The open NVDLA has 16; Orin's rate is not published."""
    copy: float
    """Bytes. NVIDIA's manual gives at most 64."""
    dram_gb_s: float
    """At the full DRAM clock. One port is sized for 22, and one core has been timed at 50."""
    pass_cycles: float
    """Starting a unit. The gap between layers is about 800; the fit stands for all that makes small layers slow."""
    task_ms: float
    """Starting a queued task. The smallest timed tasks take 0.07 to 0.1."""


LEAST = Parameters(6000, 32, 128, 0.04, 16, 16, 22, 800, 0.05)
MOST = Parameters(8192, 256, 512, 0.25, 128, 64, 50, 16000, 0.1)
"""With LEAST, each parameter's plausible range."""
FITTED = Parameters(7270, 79.8, 231, 0.0828, 58.5, 29.6, 39.5, 6030, 0.0701)
"""To the published times, by `python -m benchmarks estimates`."""


class TimeParts(NamedTuple):
    """Milliseconds for each layer. The first two overlap in part."""

    compute: Array
    memory: Array
    overhead: Array

    @property
    def total(self) -> Array:
        return np.asarray(_overlapped(self.compute, self.memory) + self.overhead)


def _overlapped(first: Array, second: Array) -> Array:
    """The time of two pipeline stages: the slower sets it, and two that are alike stall each other by a quarter."""
    return np.asarray(np.cbrt(first**3 + second**3))


class WorkTable:
    """Hardware layers as columns, to be timed under many parameters."""

    def __init__(self, layers: Sequence[HardwareLayer]) -> None:
        self.tasks = len({layer.loadable for layer in layers})
        self._units = np.array([get_args(Unit).index(layer.unit) for layer in layers], int)
        rows = [(each.work, each.result_bytes, each.dram_bytes + each.weight_bytes, each.passes) for each in layers]
        self._work, self._results, self.dram_bytes, self._passes = np.array(rows, float).reshape(-1, 4).T

    def times(self, clocks: Clocks, parameters: Parameters = FITTED) -> TimeParts:
        """Each layer's time. Clocks and parameters may be columns of many values, and each then gives a row."""
        rates = np.choose(self._units, [getattr(parameters, unit) for unit in get_args(Unit)])
        cycles = _overlapped(self._work / rates, self._results / parameters.pointwise)
        cycles_per_ms = clocks.dla_mhz * 1e3
        bytes_per_ms = parameters.dram_gb_s * 1e6 * clocks.dram_share
        overhead = self._passes * parameters.pass_cycles / cycles_per_ms
        return TimeParts(cycles / cycles_per_ms, self.dram_bytes / bytes_per_ms, overhead)

    def ms(self, clocks: Clocks, parameters: Parameters = FITTED) -> float:
        """The time of one task of each loadable, on one core."""
        return float(self.times(clocks, parameters).total.sum()) + self.tasks * parameters.task_ms
