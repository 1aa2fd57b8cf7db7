"""The cost model: the estimated milliseconds by which the compiler chooses. docs/estimating.md gives the reasons.

The DLA's times are those of `timing`, for an AGX Orin at its full clock. None has been confirmed on a board.
"""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir import ops
from dla_toolkit.compiler.ir.query import macs, size
from dla_toolkit.compiler.precision_policy import PrecisionPolicy
from dla_toolkit.compiler.timing.layers import layers_of, reformatting
from dla_toolkit.compiler.timing.model import FITTED, LEAST, MOST, Clocks, HardwareLayer, Parameters, WorkTable
from dla_toolkit.loadable.layout import ELEMENT_BYTES, Precision
from dla_toolkit.loadable.manifest import Binding
from dla_toolkit.types import Array

CLOCKS = Clocks(1600.0)
_SLOW_CLOCKS = Clocks(614.4)
"""An Orin NX's, and an AGX Orin's at 15 W."""

MOST_TIME_FOR_ACCURACY = 1.15
"""Times that of plain INT8: what a build may spend unasked."""
_NOISE_FOR_TIME = 1.0
_TOLERABLE_NOISE = 10 ** (-25 / 10)

CROSSING_MS = 0.15
"""A further loadable: its task's start, the thread's waking, and one more call of ONNX Runtime."""
# One Cortex-A78AE core, in a millisecond: two 128-bit multiply-add pipes at 2 GHz, and what it streams from memory.
_HOST_MACS = 12e6
_HOST_BYTES = 10e6
_HOST_CURVE_VALUES = 0.7e6


def _plausible() -> tuple[Clocks, Parameters]:
    """The plausible clocks and parameters.

    Columns: the fitted parameters, each at either end of its range, and a slow and a fast core; at two clocks.
    """
    ends = [FITTED._replace(**{name: getattr(end, name)}) for name in Parameters._fields for end in (LEAST, MOST)]
    for rates, delays in ((LEAST, MOST), (MOST, LEAST)):
        ends.append(rates._replace(pass_cycles=delays.pass_cycles, task_ms=delays.task_ms))
    rows = np.array([(*clocks, *each) for clocks in (CLOCKS, _SLOW_CLOCKS) for each in (FITTED, *ends)])
    dla_mhz, dram_mhz, *columns = rows.T[:, :, None]
    return Clocks(dla_mhz, dram_mhz), Parameters(*columns)


_PLAUSIBLE = _plausible()


def plausible_ms(found: Sequence[HardwareLayer]) -> Array:
    """The layers' time under each plausible set of parameters, the fitted one first. No task's start is included."""
    return np.asarray(WorkTable(found).times(*_PLAUSIBLE).total.sum(axis=1))


def _policy(precision: Precision | PrecisionPolicy) -> PrecisionPolicy:
    return precision if isinstance(precision, PrecisionPolicy) else PrecisionPolicy(precision)


def layers(nodes: Sequence[ir.Node], precision: Precision | PrecisionPolicy) -> float:
    """The DLA's time for these nodes, in running order, fused where they can be."""
    return float(WorkTable(layers_of(nodes, _policy(precision))).times(CLOCKS).total.sum())


def is_worth_its_time(removed_noise: float, remaining_noise: float, added_share: float) -> bool:
    """Whether a change removes a larger share of the noise than it adds of the time. Faint noise is worth less."""
    return removed_noise >= _NOISE_FOR_TIME * max(remaining_noise, _TOLERABLE_NOISE) * added_share


def is_nearer_int8(ms: float, int8_ms: float, fp16_ms: float) -> bool:
    """Whether a mended build is still what was asked for: as good as INT8's time, or nearer to that than to FP16's."""
    return ms <= max(MOST_TIME_FOR_ACCURACY * int8_ms, (int8_ms + fp16_ms) / 2)


def wins(new: Array, old: Array) -> bool:
    """Whether the first of two results of `plausible_ms` is less as fitted, and nowhere more."""
    return bool(new[0] < old[0] * (1 - 1e-9) and (new <= old * (1 + 1e-9)).all())


def is_faster(new: Sequence[ir.Node], old: Sequence[ir.Node], precision: Precision | PrecisionPolicy) -> bool:
    """Whether `new` beats `old` across the plausible parameters. Both may be in the graph, and share nodes."""

    def without(nodes: Sequence[ir.Node], other: Collection[ir.Node]) -> Array:
        return plausible_ms(layers_of(nodes, _policy(precision), absent=set(other).difference(nodes)))

    return wins(without(new, old), without(old, new))


def host(nodes: Iterable[ir.Node]) -> float:
    """The time of these nodes in float32 on one of an Orin's CPU cores. Their shapes must be static."""
    return sum(map(_host_layer, nodes))


def _host_layer(node: ir.Node) -> float:
    if node.op_type in ops.RESHAPES:
        return 0.0
    written = sum(map(size, node.outputs))
    read = written if node.op_type in (*ops.SLICES, "Gather") else sum(map(size, filter(None, node.inputs)))
    arithmetic = written / _HOST_CURVE_VALUES if node.op_type in ops.COSTLY_FOR_EACH_VALUE else macs(node) / _HOST_MACS
    return max(arithmetic, 4 * (read + written) / _HOST_BYTES)


def transfer(binding: Binding) -> float:
    """The time that an input's or output's format costs: the CPU's for its buffer, and the DLA's to reformat it."""
    return binding.layout.size / _HOST_BYTES + float(plausible_ms(reformatting(binding))[0])


def packing(values: Iterable[ir.Value], precision: Precision) -> float:
    """The CPU's time to take these float32 tensors to or from the DLA."""
    return sum(map(size, values)) * (4 + ELEMENT_BYTES[precision]) / _HOST_BYTES


def offload_gain(nodes: Sequence[ir.Node], packing_ms: float, policy: PrecisionPolicy) -> float:
    """The most time that the DLA plausibly saves on nodes of the user's graph. Below 0, the host surely wins."""
    working = [node for node in nodes if node.op_type not in ops.PACKING]
    return host(nodes) - packing_ms - float(plausible_ms(layers_of(working, policy)).min())
