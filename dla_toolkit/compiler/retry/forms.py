"""Second forms: other ways to put a finished DLA part to TensorRT, on the same device and in the same precision."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.axes import end_to_end
from dla_toolkit.compiler.ir.ops import DLA_POOLS
from dla_toolkit.compiler.ir.query import dims, name_of
from dla_toolkit.compiler.numerics.int8_model import neighbours
from dla_toolkit.compiler.options import MIN_POOL_BYTES, ModelOptions
from dla_toolkit.compiler.plan import DlaGraph
from dla_toolkit.compiler.retry.open_part import OpenPart
from dla_toolkit.compiler.rewrites.builders import is_fixed_2d, is_image, windows_of
from dla_toolkit.compiler.rewrites.dla.resize import equalize_shapes
from dla_toolkit.compiler.rewrites.driver import Replacement, Rewrite, Rewriter, is_plain, require, rewrite
from dla_toolkit.compiler.rules import Target, verdict
from dla_toolkit.compiler.rules.whole import estimate_memory
from dla_toolkit.loadable.layout import BLOCKED_FORMAT
from dla_toolkit.loadable.manifest import Binding

_LEAST_DRAM_BYTES = 16 << 20
_TENSOR_MARGIN = 16  # The DLA compiler may keep every tensor, where the estimate counts those alive at one time.
_WEIGHT_MARGIN = 4
_SPLITS_AXIS = "dla_toolkit.splits_axis"


class Form(NamedTuple):
    """One second form. Those of one `kind` exclude each other. A form without a `rewrite` changes no layer."""

    name: str
    kind: str
    text: str
    rewrite: Rewrite | None = None


Choice = frozenset[Form]
"""The second forms that one build uses. With none it is the first form."""


@rewrite("write it as a depthwise convolution", "AveragePool")
def _average_as_conv(rewriter: Rewriter, node: ir.Node) -> Replacement:
    """An average as one convolution: two, along H and W, would need a scale for the tensor between them."""
    if not is_fixed_2d(node) or not rewriter.fits(node):
        return None
    windows = windows_of(node)
    area = math.prod(window.kernel for window in windows)
    return rewriter.depthwise(query.operand(node), np.full(area, 1 / area), windows)


@rewrite("write it as a depthwise convolution", "BatchNormalization")
def _scale_as_conv(rewriter: Rewriter, node: ir.Node) -> Replacement:
    """An FP16 scale of an INT8 layer's result. In NVIDIA's own recipes, it is a convolution that makes that change."""
    x, policy = query.operand(node), rewriter.target.policy
    if not is_fixed_2d(node) or policy.of(node) != "fp16" or not (maker := x.producer()) or not policy.is_int8(maker):
        return None
    gain, shift = query.scale_and_shift(node)
    return rewriter.convolve(x, gain.reshape(-1, 1, 1, 1), bias=shift)


@rewrite("broadcast its gate", *equalize_shapes.op_types)
def _gate_by_broadcast(rewriter: Rewriter, node: ir.Node) -> Replacement:
    operands = query.activations(node)
    if len(operands) != 2 or not all(map(is_image, operands)):
        return None
    gates = [_gate_behind(value) for value in operands]
    if gates.count(None) != 1:
        return None
    return rewriter.copy_of(node, *(gate or value for gate, value in zip(gates, operands, strict=True)))


def _gate_behind(value: ir.Value) -> ir.Value | None:
    """The NxCx1x1 tensor of which the value is an enlargement."""
    source = value
    while (node := query.private_producer(source, "Resize", "Slice")) and is_plain(node):
        source = query.operand(node)
    return source if dims(value) != dims(source) == (*dims(value)[:2], 1, 1) else None


@rewrite("write it as a Split", "Slice")
def _slice_as_split(rewriter: Rewriter, node: ir.Node) -> Replacement:
    if not (cuts := _cuts(node)):
        return None
    x, precision = query.operand(node), rewriter.target.policy.of(node)
    for axis, kept in cuts.items():
        alike = [reader for reader in x.consumers() if rewriter.target.policy.of(reader) == precision]
        x = _shared_piece(alike, axis, kept) or _new_piece(rewriter, x, alike, axis, kept)
    return x


def _cuts(node: ir.Node) -> dict[int, range]:
    """What a plain Slice keeps of each axis that it cuts."""
    if node.op_type != "Slice" or not is_plain(node) or not is_fixed_2d(node):
        return {}
    ranges = query.slice_ranges(node)
    cuts = {axis: kept for axis, kept in enumerate(ranges) if len(kept) < dims(node.inputs[0])[axis]}
    return cuts if all(kept.step == 1 for kept in ranges) else {}


def _shared_piece(readers: list[ir.Node], axis: int, kept: range) -> ir.Value | None:
    for split in (node for node in readers if node.meta.get(_SPLITS_AXIS) == axis):
        for value, bounds in zip(split.outputs, end_to_end(split.outputs, axis), strict=True):
            if range(*bounds) == kept and not value.uses() and not value.is_graph_output():
                return value
    return None


def _new_piece(rewriter: Rewriter, x: ir.Value, readers: list[ir.Node], axis: int, kept: range) -> ir.Value:
    """The Split also cuts where the tensor's other Slices do, so that they can share it."""
    others = (_cuts(reader).get(axis, kept) for reader in readers)
    points = {0, dims(x)[axis], *(point for each in (kept, *others) for point in (each.start, each.stop))}
    bounds = sorted(point for point in points if not kept.start < point < kept.stop)
    split = rewriter.add_node("Split", [x, np.diff(bounds).astype(np.int64)], {"axis": axis}, outputs=len(bounds) - 1)
    split.meta[_SPLITS_AXIS] = axis
    return split.outputs[bounds.index(kept.start)]


BLOCKED_IO = Form("blocked-io", "formats", "inputs and outputs as chw16 or chw32")
LINEAR_IO = Form("linear-io", "formats", "inputs and outputs as dla_linear")
SMALLER_POOLS = Form("smaller-pools", "pools", "smaller memory pools")
FORMS = (
    Form("average-by-conv", "averages", "averages as depthwise convolutions", _average_as_conv),
    Form("gate-by-broadcast", "gates", "gates broadcast from NxCx1x1", _gate_by_broadcast),
    Form("gate-by-resize", "gates", "gates enlarged by a nearest Resize", equalize_shapes),
    Form("split-for-slice", "slices", "Split in place of Slice", _slice_as_split),
    Form("scale-by-conv", "scales", "FP16 scales of INT8 tensors as depthwise convolutions", _scale_as_conv),
    BLOCKED_IO,
    LINEAR_IO,
    SMALLER_POOLS,
)
"""In the order in which they are tried."""


def in_order(choice: Collection[Form]) -> list[Form]:
    return [form for form in FORMS if form in choice]


def adding(choice: Choice, *forms: Form) -> Choice:
    """The choice with these forms, each in place of any other of its kind."""
    return frozenset({form.kind: form for form in (*choice, *forms)}.values())


class Variant(NamedTuple):
    """What a backend is given."""

    part: DlaGraph
    options: ModelOptions


class SecondForms:
    """The second forms of one part. `asked` names the bindings and the pools that the user chose, which stay."""

    def __init__(self, part: DlaGraph, options: ModelOptions, jetpack: str, asked: Collection[str]) -> None:
        self._first, self._options, self._jetpack, self._asked = part, options, jetpack, asked
        self._open = OpenPart.of(part)
        self._pools = _smaller_pools(self._open, options, jetpack)
        self.layers: dict[Form, list[ir.Node]] = {}
        """For each form that changes anything, the layers that it concerns."""
        for form in FORMS:
            if (layers := self._concerned(form)) or (form is SMALLER_POOLS and self._pools.keys() - asked):
                self.layers[form] = layers

    def variant(self, choice: Choice) -> Variant:
        rewrites = [form.rewrite for form in in_order(choice) if form.rewrite]
        part = _rewritten(self._first, rewrites, self._jetpack)[0].closed() if rewrites else self._first
        return self.with_settings(part, choice)

    def with_settings(self, part: DlaGraph, choice: Choice, *, overrule: bool = False) -> Variant:
        """The choice's formats and pools, on the part or a piece of it. To `overrule` the user is for diagnosis."""
        asked = () if overrule else self._asked
        inputs, outputs = (tuple(_reformatted(b, choice, asked) for b in side) for side in (part.inputs, part.outputs))
        pools = {name: size for name, size in self._pools.items() if SMALLER_POOLS in choice and name not in asked}
        options = dataclasses.replace(self._options, **pools)  # type: ignore[arg-type]
        return Variant(dataclasses.replace(part, inputs=inputs, outputs=outputs), options)

    def names(self, form: Form) -> tuple[str, ...]:
        """What the form changes, as the user knows it: nodes, inputs and outputs, or pools with their new bytes."""
        if form is SMALLER_POOLS:
            return tuple(f"{name}={size}" for name, size in self._pools.items() if name not in self._asked)
        if form.rewrite:
            return tuple(dict.fromkeys(query.origins(node)[0] for node in self.layers[form]))
        return tuple(binding.name for binding in self._reformatted(form))

    def _reformatted(self, form: Form) -> Iterator[Binding]:
        return (b for b in self._first.inputs + self._first.outputs if _reformatted(b, {form}, self._asked) != b)

    def _concerned(self, form: Form) -> list[ir.Node]:
        graph = self._open.graph
        if not form.rewrite:
            changed = {binding.name for binding in self._reformatted(form)}
            return [node for v in (*graph.inputs, *graph.outputs) if v.name in changed for node in neighbours(v)]
        if not any(node.op_type in form.rewrite.op_types for node in graph):
            return []
        replaced = _rewritten(self._first, [form.rewrite], self._jetpack)[1]
        return [node for node in graph if name_of(node) in replaced]


def _reformatted(binding: Binding, choice: Collection[Form], asked: Collection[str]) -> Binding:
    if binding.name in asked or not (BLOCKED_IO in choice or LINEAR_IO in choice):
        return binding
    return replace(binding, format=BLOCKED_FORMAT[binding.precision] if BLOCKED_IO in choice else "dla_linear")


def _smaller_pools(part: OpenPart, options: ModelOptions, jetpack: str) -> Mapping[str, int]:
    """Half the SRAM, and of the DRAM what the part needs, with a wide margin."""
    sizes = {"sram": options.sram_bytes // 2}
    if all(len(query.static_shape(value) or ()) == 4 for node in part.graph for value in node.outputs):
        weights, tensors = estimate_memory(part.graph, Target(jetpack, part.policy))
        for name, needed in (("local_dram", _TENSOR_MARGIN * tensors), ("global_dram", _WEIGHT_MARGIN * weights)):
            if (size := max(_LEAST_DRAM_BYTES, 1 << needed.bit_length())) < getattr(options, name):
                sizes[name] = size
    return {name: size for name, size in sizes.items() if size >= MIN_POOL_BYTES}


def _rewritten(part: DlaGraph, rewrites: list[Rewrite], jetpack: str) -> tuple[OpenPart, set[str]]:
    """The part after the rewrites, and the names of the layers that they replaced."""
    opened = OpenPart.of(part)
    names = {node: name_of(node) for node in opened.graph}
    rewriter = Rewriter(opened.part.model, Target(jetpack, opened.policy))
    rewriter.sweep([_keeping_precision(entry, opened) for entry in rewrites])
    return opened, {name for node, name in names.items() if node.graph is None}


def _keeping_precision(entry: Rewrite, part: OpenPart) -> Rewrite:
    """The rewrite, whose new layers have the old one's precision. It declines where the rules refuse them."""

    def apply(rewriter: Rewriter, node: ir.Node) -> Replacement:
        replacement = entry.apply(rewriter, node)
        if name_of(node) in part.fp16_layers:
            part.fp16_layers.update(map(name_of, rewriter.added))
        require(all(verdict(added, rewriter.target) != "no" for added in rewriter.added), "the rules refuse it")
        if entry is _average_as_conv and part.policy.is_int8(node):
            beside = (value for reader in node.successors() for value in query.activations(reader))
            require(all(name_of(value) in part.scales for value in beside), "an Add after it is fused with another")
        if entry is _gate_by_broadcast and rewriter.added and part.policy.is_int8(node):
            for enlarged, gate in zip(query.activations(node), query.activations(rewriter.added[-1]), strict=True):
                _give_scale(part, gate, part.scales.get(name_of(enlarged)))
        return replacement

    return entry._replace(apply=apply)


def _give_scale(part: OpenPart, gate: ir.Value, scale: float | None) -> None:
    """Give a gate its enlargement's scale, since two operands share one. Nothing else may rely on its own."""
    if scale is None or part.scales.get(name_of(gate)) == scale:
        return
    is_tied = gate.is_graph_input() or query.made_by(gate, *DLA_POOLS, "Concat")
    # Its readers are the enlargement, and the layer that is about to replace it.
    require(not is_tied and len(gate.consumers()) == 2 and not gate.is_graph_output(), "its scale is shared")
    part.scales[name_of(gate)] = scale
