"""Precision constraints: which layers, inputs and outputs of an INT8 build stay in FP16, asked or unasked."""

import dataclasses
import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text
from dla_toolkit.compiler.ir.ops import ALWAYS_FP16
from dla_toolkit.compiler.ir.query import activations, made_by, name_of, operand, origins
from dla_toolkit.compiler.numerics.int8_model import (
    MAX_CODE,
    int8_policy,
    layer_nodes,
    neighbours,
    stored_as_int8,
    with_fp16,
)
from dla_toolkit.compiler.numerics.qdq_insert import round_tensor
from dla_toolkit.compiler.numerics.working_range import least_working_ranges
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.precision_policy import PrecisionPolicy, matches
from dla_toolkit.compiler.rules import Target, verdict
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import Binding
from dla_toolkit.measure import POOR_DB, ErrorMeter, compare, entry_groups
from dla_toolkit.types import Array

log = logging.getLogger(__name__)

_RUINED_DB = 15.0
_MOST_REGRESSED_VALUES = 64  # A longer vector is an embedding or has classes, and its quiet entries do not matter.


class Fp16Item(NamedTuple):
    """A layer, input or output that stays in FP16, in the DLA part with this index."""

    part: int
    name: str
    is_io: bool = False


Fp16Set = frozenset[Fp16Item]


def with_fp16_set(part: DlaGraph, index: int, fp16: Fp16Set) -> DlaGraph:
    own = [item for item in fp16 if item.part == index]
    return with_fp16(part, (item.name for item in own if not item.is_io), {item.name for item in own if item.is_io})


@dataclasses.dataclass
class Fp16Constraints:
    """The precision constraints of a float plan: what must stay in FP16, what may, and what goes with it."""

    plan: Plan
    options: ModelOptions

    def for_layer(self, index: int, node: ir.Node) -> Fp16Set | None:
        """The layer, the inputs and outputs at it, and those inputs' other readers. None if any cannot be FP16.

        A loadable cannot reformat at its edges, so an input or output has the precision of the layers at it.
        """
        fp16, waiting = set[Fp16Item](), [node]
        while waiting:
            for layer in layer_nodes(waiting.pop()):
                if layer.op_type in ALWAYS_FP16 or Fp16Item(index, name_of(layer)) in fp16:
                    continue
                if not self.options.no_check and verdict(layer, Target(self.plan.jetpack)) == "no":
                    return None
                fp16.add(Fp16Item(index, name_of(layer)))
                for edge in (value for value in _edges(layer) if self._int8_binding(index, value)):
                    if not self._is_free(edge):
                        return None
                    fp16.add(Fp16Item(index, name_of(edge), is_io=True))
                    waiting += edge.consumers() if edge.is_graph_input() else ()
        return frozenset(fp16)

    def for_tensor(self, index: int, value: ir.Value) -> Fp16Set | None:
        """All that must be FP16 for the tensor not to be rounded to INT8. None if that cannot be."""
        layers = [self.for_layer(index, node) for node in neighbours(value)]
        binding = self._int8_binding(index, value)
        if None in layers or (binding and not self._is_free(value)):
            return None
        return frozenset([Fp16Item(index, binding.name, is_io=True)] if binding else []).union(*filter(None, layers))

    def everything(self) -> Fp16Set:
        """Every layer, input and output that can be FP16."""
        parts = list(enumerate(self.plan.dla_graphs))
        layers = (self.for_layer(index, node) for index, part in parts for node in part.model.graph)
        edges = (
            self.for_tensor(index, v)
            for index, part in parts
            for v in (*part.model.graph.inputs, *part.model.graph.outputs)
        )
        return frozenset[Fp16Item]().union(*filter(None, (*layers, *edges)))

    def asked(self) -> Fp16Set:
        """What `layer_precision` and the formats require."""
        self._check_patterns()
        fp16, policy = set[Fp16Item](), PrecisionPolicy.from_options(self.options)
        for index, part in enumerate(self.plan.dla_graphs):
            for node in part.model.graph:
                meets_fp16 = any(not self._int8_binding(index, value) for value in _edges(node))
                if meets_fp16 or "fp16" in (policy.requested(node), int8_policy(part).of(node)):
                    fp16 |= self._required(index, node)
        return frozenset(fp16 | set(self._io_between_fp16(frozenset(fp16))))

    def _required(self, index: int, node: ir.Node) -> Fp16Set:
        if (fp16 := self.for_layer(index, node)) is not None:
            return fp16
        subject, edges = f"Layer {origins(node)[0]!r} cannot run in FP16", [*map(_edges, layer_nodes(node))]
        for edge in (value for values in edges for value in values):
            if self._int8_binding(index, edge) and not self._is_free(edge):
                side = "input" if edge.is_graph_input() else "output"
                raise InputError(
                    f"{subject}, as it must, because {side} {name_of(edge)!r} was asked to be INT8, and a loadable "
                    f"cannot reformat at its edges. Leave out {option(f'{side}_format')}, or give an FP16 one.",
                    option=f"{side}_format",
                )
        raise InputError(
            f"{subject}: DLA takes it, or another reader of its input, only in INT8. Leave it out of "
            f"{option('layer_precision')}, and ask for no FP16 format at it."
        )

    def _io_between_fp16(self, fp16: Fp16Set) -> Iterator[Fp16Item]:
        for index, part in enumerate(self.plan.dla_graphs):
            policy = int8_policy(with_fp16_set(part, index, fp16))
            for value in (*part.model.graph.inputs, *part.model.graph.outputs):
                around = neighbours(value)
                is_fp16 = "fp16" in map(policy.of, around) or _follows_fp16(value, policy)
                is_alone = is_fp16 and not any(map(policy.is_int8, around))
                if is_alone and self._int8_binding(index, value) and self._is_free(value):
                    log.info("%r is FP16, as the layers at it are.", name_of(value))
                    yield Fp16Item(index, name_of(value), is_io=True)

    def _int8_binding(self, index: int, value: ir.Value) -> Binding | None:
        part = self.plan.dla_graphs[index]
        return next((b for b in part.inputs + part.outputs if b.name == value.name and b.precision == "int8"), None)

    def _is_free(self, value: ir.Value) -> bool:
        """Whether the user left its format open. The input format is not about tensors between parts."""
        if value.is_graph_output():
            return self.options.io_format("output") is None
        first = {t.name for t in self.plan.interface.inputs} | {b.name for b in self.plan.dla_graphs[0].inputs}
        return self.options.io_format("input") is None or value.name not in first

    def _check_patterns(self) -> None:
        on_dla = self.plan.dla_nodes
        for pattern, precision in self.options.layer_precision.items():
            if precision != "fp32" and not any(matches(node, pattern) for node in on_dla):
                examples = names_text(dict.fromkeys(origins(node)[0] for node in on_dla), 3)
                raise InputError(
                    f"{option('layer_precision', pattern)} matches no layer that runs on DLA. It takes the model's "
                    f"node names, with * and ? as wildcards. The layers are {examples}."
                )


def _edges(node: ir.Node) -> list[ir.Value]:
    """The part's inputs that the node reads, and its outputs that the node makes."""
    inputs = (value for value in activations(node) if value.is_graph_input())
    return [*inputs, *(value for value in node.outputs if value.is_graph_output())]


def _follows_fp16(value: ir.Value, policy: PrecisionPolicy) -> bool:
    last = made_by(value, *ALWAYS_FP16)
    source = operand(last).producer() if last else None
    return source is not None and policy.of(source) == "fp16"


def fp16_for_unscaled(constraints: Fp16Constraints, fp16: Fp16Set, scaled: Sequence[Collection[str]]) -> Fp16Set:
    """Adds the tensors that INT8 has no scale for. `scaled` names, for each DLA part, those that have one."""
    plan, options = constraints.plan, constraints.options
    has_data = options.calibration_data is not None
    why = "is zero on all the calibration data" if has_data else "has no scale"
    cure = "Check the data, or give more." if has_data else f"Give {option('calibration_data')} to fill the gaps."
    inputs = {tensor.name for tensor in plan.interface.inputs} if has_data else set()
    names, has_int8 = [], False
    for index, part in enumerate(plan.dla_graphs):
        for value in stored_as_int8(with_fp16_set(part, index, fp16), fuse_conv_add=options.fuse_conv_add):
            if name_of(value) not in scaled[index]:
                more = constraints.for_tensor(index, value)
                if more is None or name_of(value) in inputs:
                    raise InputError(f"Tensor {name_of(value)!r} {why}, and INT8 needs a range for it. {cure}")
                fp16 |= more
                names.append(name_of(value))
        has_int8 |= bool(stored_as_int8(with_fp16_set(part, index, fp16)))
    if names and not has_int8:
        raise InputError(f"No layer can run in INT8, since tensor {names_text(names, 3)} {why}. {cure}")
    if names:
        log.warning("Tensor %s %s, so it stays in FP16 with the layers at it. %s", names_text(names), why, cure)
    return fp16


def fp16_for_ruined_outputs(
    constraints: Fp16Constraints, fp16: Fp16Set, expected: Sequence[Mapping[str, Array]], *, is_noise: bool = False
) -> Fp16Set:
    """Adds outputs that one INT8 range cannot hold, such as boxes beside scores, unless their format was chosen.

    Results on noise show only the worst cases: a head may be silent on it, or nearly constant.
    """
    least = least_working_ranges(constraints.plan)
    ranges, bar_db = (least, POOR_DB) if is_noise else ({}, _RUINED_DB)
    for index, float_part in enumerate(constraints.plan.dla_graphs):
        part = with_fp16_set(float_part, index, fp16)
        for binding, value in zip(part.outputs, part.model.graph.outputs, strict=True):
            arrays = [{binding.name: np.array(results[binding.name], np.float32, ndmin=1)} for results in expected]
            peak = max(float(abs(array[binding.name]).max()) for array in arrays)
            if binding.precision == "fp16" or not 0 < peak < math.inf:
                continue
            rounded = ({binding.name: round_tensor(array[binding.name], peak / MAX_CODE)} for array in arrays)
            sqnr_db = min(
                compare(arrays, rounded, ranges)[binding.name].sqnr_db,
                _quiet_entries_db([array[binding.name] for array in arrays], peak, least[binding.name]),
            )
            if sqnr_db < bar_db and (more := constraints.for_tensor(index, value)):
                message = "Output %r is FP16: its values differ so in range that INT8 alone would leave %.0f dB."
                log.warning(message, binding.name, sqnr_db)
                fp16 |= more
    return fp16


def _quiet_entries_db(results: Sequence[Array], peak: float, working_range: float) -> float:
    """What one INT8 range leaves of a regressor's vector, such as a box in pixels beside a score."""
    rows = np.stack(results).reshape(-1, math.prod(results[0].shape[1:]))
    if rows.shape[1] > _MOST_REGRESSED_VALUES or rows.shape[1] not in results[0].shape[1:]:
        return math.inf
    worst_db = math.inf
    for columns in entry_groups(rows)[:-1]:
        meter, quiet = ErrorMeter(working_range), rows[:, columns].ravel()
        meter.add(quiet, round_tensor(quiet, peak / MAX_CODE))
        worst_db = min(worst_db, meter.sqnr_db)
    return worst_db
