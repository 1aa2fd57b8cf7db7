"""What the graph alone says about how a plan's results are to be compared."""

import onnx_ir as ir

from dla_toolkit.compiler.ir import ops
from dla_toolkit.compiler.ir.query import activations, downstream, is_discontinuous, is_real, name_of, reads
from dla_toolkit.compiler.plan import Plan

PROBABILITY_RANGE = 1 / 128
"""A probability's working range is at least this, however silent it is: nobody reads one of 1e-7."""


def compared_tensors(plan: Plan) -> list[str]:
    """The DLA parts' outputs, then the model's."""
    from_dla = (binding.name for part in plan.dla_graphs for binding in part.outputs)
    return list(dict.fromkeys([*from_dla, *(tensor.name for tensor in plan.interface.outputs)]))


def decisive_tensors(float_plan: Plan) -> list[str]:
    """What the user reads: the model's outputs, or where those follow a selection, the real values selected from.

    Tensors before them may be far off to no harm, as the logits of a detector's background are.
    """
    selected = after_selection(float_plan)
    selecting = (node for node in float_plan.nodes if not selected.isdisjoint(map(name_of, node.outputs)))
    read = (value for node in selecting for value in activations(node) if is_real(value))
    names = [*(tensor.name for tensor in float_plan.interface.outputs), *map(name_of, read)]
    return [name for name in dict.fromkeys(names) if name not in selected]


def least_working_ranges(float_plan: Plan) -> dict[str, float]:
    """The working range that each compared or decisive tensor has whatever the data."""
    probabilities: set[str] = set()
    for node in float_plan.nodes:
        held = [name_of(value) in probabilities for value in activations(node)]
        if (
            node.op_type in ops.UNIT_RANGE
            or (node.op_type in ops.KEEPS_PROBABILITIES and any(held))
            or (node.op_type == "Mul" and held == [True, True])
        ):
            probabilities.update(map(name_of, node.outputs))
    names = (*compared_tensors(float_plan), *decisive_tensors(float_plan))
    return {name: PROBABILITY_RANGE * (name in probabilities) for name in names}


def after_selection(float_plan: Plan) -> set[str]:
    """The tensors that follow the host's choice among rounded values, where a near tie may fall either way."""
    on_dla = set(float_plan.dla_nodes)
    rounded = downstream(float_plan.nodes, on_dla.__contains__)

    def selects(node: ir.Node) -> bool:
        return node not in on_dla and not rounded.isdisjoint(map(name_of, reads(node))) and is_discontinuous(node)

    return downstream(float_plan.nodes, selects)
