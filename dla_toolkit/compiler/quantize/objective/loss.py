"""The objective: a weighted sum of squared errors in the tensors that the user reads."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.ir.query import activations, name_of
from dla_toolkit.compiler.numerics.working_range import decisive_tensors, least_working_ranges
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.quantize.objective import weighting
from dla_toolkit.compiler.quantize.objective.gradients import has_gradient
from dla_toolkit.types import Array, Feeds

_SAMPLES_TO_KNOW_A_HEAD = 4


class Objective:
    """What a float plan's results are worth. Its loss is a share of the signal's power, as noise is in an SQNR.

    It reads the decisive tensors, and those outputs of the DLA from which no gradient leads to them.
    """

    def __init__(self, plan: Plan, samples: Sequence[Feeds]) -> None:
        least, decisive = least_working_ranges(plan), decisive_tensors(plan)
        run = PlanRunner(plan, decisive)
        seen = [{name: tensors[name] for name in decisive} for tensors in map(run, samples[:_SAMPLES_TO_KNOW_A_HEAD])]
        real = [name for name in decisive if _is_real_and_fixed([each[name] for each in seen])]
        probabilities = {name for name in real if least[name]}
        first, later = [{name: each[name] for name in real} for each in seen], map(run, samples[len(seen) :])
        self._head = weighting.weighting_for(plan.interface.task, first, later, probabilities)
        # A classifier's Softmax would hide the classes that these samples do not show, so its logits are read.
        read = [name for name in real if name not in probabilities or name in self._head.names]
        self.differentiated, ends = _reach(plan, read)
        """The nodes through which errors in the DLA's tensors reach what is read."""
        self.names = list(dict.fromkeys([*read, *ends]))
        self._bindings = {binding.name: binding for part in plan.dla_graphs for binding in part.outputs}
        self._least = least
        self.reads_maps = self.is_sparse or any(weighting.channel_axis(seen[0][name].shape) for name in real)
        """Whether the results have many cells, as against one row of scores or features for a sample."""

    @property
    def is_sparse(self) -> bool:
        """Whether some places in a sample matter far more than others."""
        return bool(self._head.names)

    def weights(self, expected: Mapping[str, Array]) -> dict[str, Array]:
        """The factor on each value's error, for one sample of the float plan's results."""
        weights = self._head.weights(expected)
        for name in (name for name in self.names if name not in weights):
            values, binding = np.asarray(expected[name], np.float32), self._bindings.get(name)
            even = weighting.even_weights(binding.to_nchw(values) if binding else values, self._least[name])
            weights[name] = binding.from_nchw(even) if binding else even
        return weights

    def losses(self, expected: Iterable[Mapping[str, Array]], actual: Iterable[Mapping[str, Array]]) -> Array:
        """Each sample's loss."""
        return np.array(
            [
                sum(_power(w * (got[name] - wanted[name])) for name, w in self.weights(wanted).items())
                for wanted, got in zip(expected, actual, strict=True)
            ]
        )


def _power(errors: Array) -> float:
    return float(np.nan_to_num(np.square(errors, dtype=np.float64).sum(), nan=np.inf, posinf=np.inf))


def _is_real_and_fixed(arrays: Sequence[Array]) -> bool:
    return all(
        isinstance(x, np.ndarray)
        and x.dtype.kind == "f"
        and x.size
        and x.shape == arrays[0].shape
        and np.isfinite(x).all()
        for x in arrays
    )


def _reach(plan: Plan, read: Sequence[str]) -> tuple[set[ir.Node], list[str]]:
    """The nodes that gradients pass through on their way back from `read`, and the DLA's outputs that none reaches."""
    reached, nodes, ends = set(read), set[ir.Node](), list[str]()
    for part in reversed(plan.parts):
        if isinstance(part, DlaGraph):
            ends += [binding.name for binding in part.outputs if binding.name not in reached]
            reached.update(binding.name for binding in part.inputs)
            nodes.update(part.model.graph)
            continue
        for node in reversed(part.model.graph):
            if not reached.isdisjoint(map(name_of, node.outputs)) and has_gradient(node):
                reached.update(map(name_of, activations(node)))
                nodes.add(node)
    return nodes, ends
