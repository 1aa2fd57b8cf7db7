"""Applies recipes to a float plan, and gives the fake-quantized plan that results."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.query import constant, dims, made_by, name_of, optional_input
from dla_toolkit.compiler.numerics.int8_model import (
    FUSE_SCALE,
    MAX_CODE,
    stored_as_int8,
    tensors,
    tied_groups,
    with_fp16,
)
from dla_toolkit.compiler.numerics.qdq_insert import insert_qdq
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.quantize.bounds import bound
from dla_toolkit.compiler.quantize.equalization.factors import (
    RESCALED,
    bias_of,
    can_be_shifted,
    from_levels,
    rescale,
    scale_layer,
    shift,
)
from dla_toolkit.compiler.quantize.equalization.mul_inputs import balance, range_groups
from dla_toolkit.compiler.quantize.equalization.outputs import host_only_outputs, with_rescaled_outputs
from dla_toolkit.compiler.quantize.equalization.restructure import restructured
from dla_toolkit.compiler.quantize.equalization.splitting import Splits, dithers
from dla_toolkit.compiler.quantize.weights.confidence import FiringCells
from dla_toolkit.compiler.quantize.weights.sequential import FitData, Rounded, round_all
from dla_toolkit.loadable.manifest import Binding, Recipe, WeightMethod
from dla_toolkit.types import Array


@dataclass
class QuantizedCandidate:
    """One way to quantize a plan: `rescaled` is a float plan, and `scales` and `rounded` say how it is rounded."""

    recipes: list[Recipe]
    rescaled: Plan
    scales: dict[ir.Value, float]
    dithers: dict[ir.Node, Array]
    """What the convolutions with split channels add to their biases."""
    rounded: dict[ir.Node, Rounded]

    @classmethod
    def of(cls, plan: Plan, recipes: list[Recipe]) -> "QuantizedCandidate":
        """The plan with each recipe applied to its part. The weights are still in float."""
        plan = with_rescaled_outputs(plan, [recipe.output_rescalings for recipe in recipes])
        applied = [_apply_recipe(part, recipe) for part, recipe in zip(plan.dla_graphs, recipes, strict=True)]
        scales = {value: scale for _, own, _ in applied for value, scale in own.items()}
        offsets = {node: offset for _, _, own in applied for node, offset in own.items()}
        return cls(recipes, _with_parts(plan, (part for part, _, _ in applied)), scales, offsets, {})

    def with_weights(self, method: WeightMethod, data: FitData) -> "QuantizedCandidate":
        return dataclasses.replace(self, rounded=round_all(self.rescaled, self.scales, method, data, self.dithers))

    def without_confidence_shift(self, cells: FiringCells) -> "QuantizedCandidate":
        lines = {cells.layers[name]: (name, line) for name, line in cells.lines(self.as_plan()).items()}
        gains = {name: np.array(found.gains) for each in self.recipes for name, found in each.output_rescalings.items()}
        rounded = dict(self.rounded)
        for node in (node for node in self.rounded if name_of(node) in lines):
            name, line = lines[name_of(node)]
            rounded[node] = line.applied_to(rounded[node], gains.get(name, 1.0)).bounded(node, self.scales)
        return dataclasses.replace(self, rounded=rounded)

    def scales_of(self, part: DlaGraph) -> dict[str, float]:
        return {name_of(value): scale for value, scale in self.scales.items() if value.graph is part.model.graph}

    def as_plan(self) -> Plan:
        """The fake-quantized plan, with Q/DQ nodes."""
        parts = (_with_qdq(part, self.scales_of(part), self.rounded, self.dithers) for part in self.rescaled.dla_graphs)
        return _with_parts(self.rescaled, parts)


def with_rounded_tensors(plan: Plan, scales: Mapping[ir.Value, float]) -> Plan:
    """The float plan with just these tensors rounded, for comparing sets of scales."""

    def rounded(part: DlaGraph) -> DlaGraph:
        model = part.model.clone()
        insert_qdq(model, {name_of(value): scales[value] for value in tensors(part.model.graph) if value in scales})
        return dataclasses.replace(part, model=model)

    return _with_parts(plan, map(rounded, plan.dla_graphs))


def _with_parts(plan: Plan, graphs: Iterable[DlaGraph]) -> Plan:
    replacements = iter(graphs)
    parts = [next(replacements) if isinstance(part, DlaGraph) else part for part in plan.parts]
    return dataclasses.replace(plan, parts=parts)


def original_name(item: ir.Value | ir.Node) -> str:
    return name_of(item).removesuffix(RESCALED)


def suit(recipes: Sequence[Recipe], plan: Plan) -> bool:
    """Whether stored recipes can have been made for this float plan."""
    channels = {name: len(is_logit) for name, is_logit in host_only_outputs(plan).items()}
    rescalings = (item for recipe in recipes for item in recipe.output_rescalings.items())
    return (
        len(recipes) == len(plan.dla_graphs)
        and all(map(_suits, recipes, plan.dla_graphs))
        and all(len(found.gains) == len(found.offsets) == channels.get(name) for name, found in rescalings)
    )


def _restructured(float_part: DlaGraph, recipe: Recipe) -> DlaGraph:
    io = [*recipe.fp16_io, *(name + RESCALED for name in recipe.fp16_io)]
    part = with_fp16(float_part, recipe.fp16_layers, io)
    return restructured(part, recipe.restructured_layers, fp16_gates=recipe.fp16_gates)


def _suits(recipe: Recipe, float_part: DlaGraph) -> bool:
    part = _restructured(float_part, recipe)
    shiftable = {name_of(value) for value in tensors(part.model.graph) if can_be_shifted(value)}
    channels = {name_of(value): dims(value)[1] for value in tensors(part.model.graph)}
    return (
        set(recipe.scales) == set(map(name_of, stored_as_int8(part, fuse_conv_add=recipe.fuse_conv_add)))
        and set(recipe.activation_shifts) <= shiftable & set(recipe.scales)
        and all(0 < scale < math.inf for scale in recipe.scales.values())
        and all(len(levels) == channels.get(name) for name, levels in recipe.factor_levels.items())
        and Splits.suit(part, recipe.channel_copies)
    )


def _apply_recipe(float_part: DlaGraph, recipe: Recipe) -> tuple[DlaGraph, dict[ir.Value, float], dict[ir.Node, Array]]:
    """A float copy of the part that is ready to be rounded, the scales of the tensors it stores, and its dithers."""
    part = _restructured(float_part, recipe)
    part = dataclasses.replace(part, model=part.model.clone())
    editor = Editor(part.model)
    values = {name_of(value): value for value in tensors(part.model.graph)}
    values.update({name: values[name + RESCALED] for name in recipe.output_rescalings})
    factors = {
        values[name]: from_levels(np.frombuffer(levels, np.int8)) for name, levels in recipe.factor_levels.items()
    }
    scales = {values[name]: scale for name, scale in recipe.scales.items()}
    uniform, cuts = balance(part, _tied(range_groups(part, recipe.fuse_conv_add), scales))
    for value, factor in cuts.items():
        result = editor.insert_after(value, lambda value: scale_layer(editor, value).outputs[0], take_name=True)
        editor.rename(value, f"{name_of(result)}/unscaled")
        editor.graph.sort()
        scales[result] = scales.setdefault(value, bound(value) / MAX_CODE)
        uniform[result], uniform[value] = uniform.get(value, 1.0), factor
        factors.update({result: factors[value]} if value in factors else {})
    for value, factor in uniform.items():
        if factor != 1:
            _scale_uniformly(editor, value, factor)
            factors[value] = factors.get(value, np.ones(1)) * factor
            scales.update({value: scales[value] * factor} if value in scales else {})
    rescale(editor, factors)
    for name, share in recipe.activation_shifts.items():
        shift(editor, values[name], -MAX_CODE * scales[values[name]] * (1 - share) / 2)
        scales[values[name]] *= (1 + share) / 2
    counts = Splits(part, recipe.channel_copies).apply(editor) if recipe.channel_copies else {}
    for value in dict.fromkeys([*factors, *map(values.__getitem__, recipe.activation_shifts), *counts]):
        editor.rename(value, name_of(value) + RESCALED)
    scales = _tied(tied_groups(part, stored_as_int8(part, fuse_conv_add=recipe.fuse_conv_add)), scales)
    return part, scales, dithers(part, counts, scales)


def _scale_uniformly(editor: Editor, value: ir.Value, factor: float) -> None:
    if clip := made_by(value, "Clip"):
        for index in (1, 2):
            if (limit := constant(optional_input(clip, index))) is not None:
                editor.set_input(clip, index, limit * factor)


def _tied(groups: list[list[ir.Value]], scales: Mapping[ir.Value, float]) -> dict[ir.Value, float]:
    tied = {}
    for group in groups:
        scale = np.float32(max(scales[value] for value in group))
        if scale == FUSE_SCALE and any(made_by(value, "Conv") and not value.is_graph_output() for value in group):
            scale = np.nextafter(scale, np.float32(np.inf))
        tied.update(dict.fromkeys(group, float(scale)))
    return tied


def _with_qdq(
    part: DlaGraph, scales: Mapping[str, float], rounded: Mapping[ir.Node, Rounded], offsets: Mapping[ir.Node, Array]
) -> DlaGraph:
    model = part.model.clone()
    editor = Editor(model)
    weights = {}
    for node, copy in zip(part.model.graph, model.graph, strict=True):
        if node in rounded:
            weights[name_of(node)], bias = rounded[node]
            if bias is not None:
                editor.set_input(copy, 2, bias)
        elif node in offsets:
            editor.set_input(copy, 2, bias_of(node) + offsets[node])
    insert_qdq(model, scales, weights)

    def scaled(bindings: tuple[Binding, ...]) -> tuple[Binding, ...]:
        return tuple(msgspec.structs.replace(b, scale=scales[b.name]) if b.precision == "int8" else b for b in bindings)

    return DlaGraph(model, scaled(part.inputs), scaled(part.outputs), part.fp16_layers)
