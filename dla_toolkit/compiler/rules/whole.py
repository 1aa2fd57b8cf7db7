"""The rules about a loadable as a whole: one graph, one batch size, and the memory pools."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from dla_toolkit._util.text import bytes_text
from dla_toolkit.compiler.ir.query import activations, connected_components, dims, is_constant, size
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.rules import limits
from dla_toolkit.compiler.rules.rule import Finding
from dla_toolkit.compiler.rules.target import Target
from dla_toolkit.loadable.layout import BLOCKED_FORMAT, ELEMENT_BYTES, Layout


class MemoryEstimate(NamedTuple):
    """A loadable's bytes. `tensors` is the most that intermediate tensors take at one time, before any fusion."""

    weights: int
    tensors: int


def judge_whole(graph: ir.Graph, target: Target, options: ModelOptions) -> Iterator[Finding]:
    """The findings on a whole graph, whose every layer fits."""
    batches = {dims(node.outputs[0])[0]: node for node in graph}
    if len(batches) > 1:
        yield limits.ONE_BATCH.finding(graph[-1], f"batches of {' and '.join(map(str, batches))}")
    elif len(found := connected_components(graph, activations)) > 1:
        yield limits.ONE_GRAPH.finding(found[1][0], f"{len(found)} pieces that share no tensor")
    if len(graph) > limits.MANY_LAYERS.high:
        yield limits.MANY_LAYERS.finding(graph[-1], f"{len(graph):,} layers")

    weights, tensors = estimate_memory(graph, target)
    if weights > options.global_dram:
        heaviest = max(graph, key=lambda node: _weight_bytes(node, target))
        yield limits.WEIGHT_POOL.finding(heaviest, f"{bytes_text(weights)} for {bytes_text(options.global_dram)}")
    largest = max(graph, key=lambda node: _tensor_bytes(node.outputs[0], target))
    most = min(options.local_dram + options.sram_bytes, limits.MAX_TENSOR_BYTES)
    if (needed := _tensor_bytes(largest.outputs[0], target)) >= most:
        pool = min(options.local_dram, limits.MAX_TENSOR_BYTES)
        yield limits.TENSOR_POOL.finding(largest, f"{bytes_text(needed)} for {bytes_text(pool)}")
    elif tensors > most:
        yield limits.LIVE_TENSOR_POOL.finding(largest, f"{bytes_text(tensors)} for {bytes_text(options.local_dram)}")
    elif (total := sum(_tensor_bytes(v, target) for node in graph for v in node.outputs)) >= limits.MAX_TENSOR_BYTES:
        yield limits.TENSOR_SUM.finding(largest, f"{bytes_text(total)} in all")


def estimate_memory(graph: ir.Graph, target: Target) -> MemoryEstimate:
    last_reader = {value: node for node in graph for value in activations(node)}
    needs = {value: _tensor_bytes(value, target) for value in last_reader}
    live = peak = 0
    for node in graph:
        live += sum(needs.get(value, 0) for value in node.outputs)
        peak = max(peak, live)
        live -= sum(needs[value] for value in set(activations(node)) if last_reader[value] is node)
    return MemoryEstimate(sum(_weight_bytes(node, target) for node in graph), peak)


def _weight_bytes(node: ir.Node, target: Target) -> int:
    count = sum(size(value) for value in node.inputs if value is not None and is_constant(value))
    return count * ELEMENT_BYTES[target.policy.of(node)]


def _tensor_bytes(value: ir.Value, target: Target) -> int:
    """A tensor's bytes in the pools. Inputs and outputs take none, being the caller's memory."""
    producer = value.producer()
    if producer is None or value.is_graph_output():
        return 0
    precision = target.policy.of(producer)
    return Layout.of(BLOCKED_FORMAT[precision], precision, dims(value)).size
