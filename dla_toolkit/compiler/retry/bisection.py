"""Narrows a part that TensorRT does not build down to the smallest piece that fails in the same way."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from dla_toolkit.compiler.ir.query import activations, connected_components
from dla_toolkit.compiler.partition.subgraphs import Nodes

_MOST_TRIMMED = 12


def smallest_failing(nodes: Sequence[ir.Node], fails: Callable[[Nodes], bool]) -> Nodes:
    """A small piece of these nodes that still fails.

    `nodes` are in running order, and are known to fail together. So is the result, whatever `fails` answers.

    First the shortest start that fails is found, then the shortest end of that. Last, single layers are left out.
    """

    def failing_component(candidate: Nodes) -> Nodes | None:
        """TensorRT may refuse unconnected graphs as such, so each is asked about by itself."""
        return next(filter(fails, map(tuple, connected_components(candidate, activations))), None)

    def shortest(piece: Nodes, *, from_end: bool) -> Nodes:
        enough, too_few, found = len(piece), 0, piece
        while enough - too_few > 1:
            middle = (enough + too_few) // 2
            if component := failing_component(piece[-middle:] if from_end else piece[:middle]):
                enough, found = middle, component
            else:
                too_few = middle
        return found

    piece = shortest(shortest(tuple(nodes), from_end=False), from_end=True)
    for node in piece[1:-1] if len(piece) <= _MOST_TRIMMED else ():
        if node in piece:
            piece = failing_component(tuple(other for other in piece if other is not node)) or piece
    return piece
