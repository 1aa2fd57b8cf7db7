"""Finds, with no data, the layers that stay in FP16 in an INT8 build because one INT8 scale cannot serve them."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.intervals import result_interval
from dla_toolkit.compiler.ir.ops import PACKING, TRAINED, UNIT_RANGE
from dla_toolkit.compiler.ir.query import (
    activations,
    constant,
    is_for_dla,
    max_abs,
)
from dla_toolkit.compiler.partition.subgraphs import Nodes, tail

_FEATURE = 8.0
"""A guess at how large a feature map or a logit gets. Only ratios matter."""
_UNLIKE_RATIO = 8.0


def norms_and_sources(nodes: Nodes) -> set[ir.Node]:
    """The norms for the DLA, and the layers that feed them: a norm magnifies the rounding of a quiet pixel or group."""
    found = set(filter(is_for_dla, nodes))
    for node in reversed(nodes):
        if node in found and (is_for_dla(node) or node.op_type in PACKING):
            found.update(node.predecessors())
    return found


def unlike_concats(nodes: Sequence[ir.Node]) -> dict[ir.Node, float]:
    """The last Concats whose inputs cannot share an INT8 scale, such as boxes and scores, found without any data.

    Each comes with the ratio of its largest input to its smallest.
    """
    peaks: dict[ir.Value, float] = {}
    for node in nodes:
        found = [peaks.get(value, _FEATURE) for value in activations(node)] or [_FEATURE]
        peaks.update(dict.fromkeys(node.outputs, min(max(_likely_peak(node, found), 1e-30), 1e30)))
    concats = (node for node in tail(nodes) if node.op_type == "Concat")
    spans = {node: [peaks.get(value, _FEATURE) for value in activations(node)] for node in concats}
    return {node: max(found) / min(found) for node, found in spans.items() if max(found) >= _UNLIKE_RATIO * min(found)}


def decoding_around(concats: Sequence[ir.Node], nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """Those nodes, what leads to them from the last convolutions, and what follows them."""
    ends = tail(nodes)
    found = set(concats)
    for node in ends:
        if any(source in found for source in node.predecessors()):
            found.add(node)
    for node in reversed(ends):
        if any(reader in found for reader in node.successors()):
            found.add(node)
    return found


def _likely_peak(node: ir.Node, found: list[float]) -> float:
    """A likely magnitude, not a bound: after a convolution, a bound is too loose to compare."""
    if node.op_type in TRAINED:
        return _FEATURE
    if node.op_type == "Clip" and (ceiling := result_interval(node).high) > 0:
        return min(found[0], ceiling)
    if node.op_type in (*UNIT_RANGE, "Tanh"):
        return result_interval(node).peak
    if node.op_type not in ("Add", "Sub", "Mul", "Div", "Pow"):
        return max(found)
    known = [max_abs(numbers) for numbers in map(constant, node.inputs) if numbers is not None]
    if node.op_type == "Mul":
        return float(np.prod(found + known))
    if node.op_type == "Div" and known:
        return found[0] / (known[0] or 1)
    return found[0] ** 2 if node.op_type == "Pow" else max(found + known)
