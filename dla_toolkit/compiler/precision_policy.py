"""The precision policy: the one place that says whether a layer runs in FP16 or INT8, or in FP32 on the host."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

import onnx_ir as ir

from dla_toolkit.compiler.ir.ops import ALWAYS_FP16
from dla_toolkit.compiler.ir.query import name_of, origins
from dla_toolkit.compiler.options import LayerPrecision, ModelOptions
from dla_toolkit.loadable.layout import Precision


@dataclass(frozen=True)
class PrecisionPolicy:
    """The network's precision, the user's patterns in their order, and the layers that the compiler keeps in FP16."""

    default: Precision = "fp16"
    patterns: tuple[tuple[str, LayerPrecision], ...] = ()
    fp16_layers: Collection[str] = ()

    @classmethod
    def from_options(cls, options: ModelOptions) -> "PrecisionPolicy":
        return cls(options.precision, tuple(options.layer_precision.items()))

    def of(self, node: ir.Node) -> Precision:
        """The layer's precision if it runs on DLA."""
        if name_of(node) in self.fp16_layers:
            return "fp16"
        asked = self.requested(node)
        return self.default if asked is None or asked == "fp32" else asked

    def is_fp32(self, node: ir.Node) -> bool:
        """Whether the user has sent the layer to the host."""
        return self.requested(node) == "fp32"

    def is_int8(self, node: ir.Node) -> bool:
        """Whether the layer computes in INT8. Some take INT8 tensors, and yet compute in FP16."""
        return node.op_type not in ALWAYS_FP16 and self.of(node) == "int8"

    def requested(self, node: ir.Node) -> LayerPrecision | None:
        """What the last pattern that matches the layer asks for."""
        last = max(map(self._last_match, origins(node))) if self.patterns else -1
        return self.patterns[last][1] if last >= 0 else None

    @functools.cached_property
    def _last_match(self) -> Callable[[str], int]:
        """From a name to the index of its last pattern, or -1. It is cached, since each layer is asked about often."""
        last_first = list(enumerate(self.patterns))[::-1]
        return functools.cache(lambda name: next((at for at, (each, _) in last_first if _names(each, name)), -1))


def matches(node: ir.Node, pattern: str) -> bool:
    """Whether the pattern, as a name or a glob, is that of any of the user's nodes that this one stands for."""
    return any(_names(pattern, name) for name in origins(node))


def _names(pattern: str, name: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)
