"""Which values a tensor may hold, and the errors for those that it may not. native/runtime/guard.h applies the rules.

-inf is how models mask, so it passes where it has a source: an input, or a constant of a host part.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dla_toolkit._native import Guard
from dla_toolkit._util.options import option
from dla_toolkit._util.text import plural
from dla_toolkit.errors import DlaError, InputError, NonFiniteError
from dla_toolkit.loadable.manifest import Binding, Interface, Tensor
from dla_toolkit.types import Array

_FAR = 2  # A value is far out if it lies outside the range made this many times as wide.
_BULK = 0.01  # The share of a tensor that may be far out.
_INT8_PEAK = 128
_ANY = (-math.inf, math.inf)


class ValueRule(NamedTuple):
    """A Guard's arguments. At most `most_far` values may lie outside `low` to `high`."""

    name: str
    is_given: bool
    low: float = -math.inf
    high: float = math.inf
    most_far: int = 0
    allows_minus_infinity: bool = False
    allows_infinity: bool = False


class Tally(NamedTuple):
    """How many of a tensor's values are unusual, as native/pack/pack.h counts them."""

    nan: int
    minus_infinity: int
    infinite: int
    far: int
    clipped: int


class ValueRules:
    """The rules for one model's tensors. A loadable with no manifest has no `interface`."""

    def __init__(self, interface: Interface | None) -> None:
        self._given = {tensor.name for tensor in interface.inputs} if interface else None
        self._pixels: dict[str, tuple[float, float]] = {}
        stated = interface.preprocess if interface and not interface.preprocess_is_implied else None
        if interface and stated and interface.inputs and "float" in interface.inputs[0].dtype:
            mean, std = np.array(stated.mean), np.array(stated.std)
            self._pixels[interface.inputs[0].name] = float(np.min(-mean / std)), float(np.max((1 - mean) / std))

    def to_dla(self, binding: Binding) -> ValueRule:
        """The rule for an input of a DLA part."""
        if binding.scale:
            return self._within(binding, (-_INT8_PEAK * binding.scale, _INT8_PEAK * binding.scale))
        return self.unquantized(binding)

    def unquantized(self, tensor: Tensor | Binding) -> ValueRule:
        """The rule for an input that has no range but what the preprocessing gives it."""
        return self._within(tensor, self._pixels.get(tensor.name, _ANY))

    def _within(self, tensor: Tensor | Binding, span: tuple[float, float]) -> ValueRule:
        is_given = self._given is None or tensor.name in self._given
        if span == _ANY:
            return ValueRule(tensor.name, is_given, allows_minus_infinity=True)
        low, high = span
        margin, size = (_FAR - 1) / 2 * (high - low), math.prod(size or 1 for size in tensor.shape)
        return ValueRule(tensor.name, is_given, min(low - margin, 0), max(high + margin, 0), int(_BULK * size))


class HostGuards:
    """Checks what a host part gives. An infinity is the model's own if the part has one among its constants."""

    def __init__(self, names: Sequence[str], content: bytes) -> None:
        # ONNX stores floats as they lie in memory, so running needs no parser. A chance match only lets more through.
        minus, plus = (any(np.array(value, kind).tobytes() in content for kind in ("<f4", "<f8")) for value in _ANY)
        self._guards = [
            Guard(*ValueRule(name, False, allows_minus_infinity=minus, allows_infinity=plus)) for name in names
        ]
        self._makes_masks = minus

    def check(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        for guard, array in zip(self._guards, outputs, strict=True):
            if guard.check_array(array, True) and not self._makes_masks:
                guard.check_array(array, any((source == -math.inf).any() for source in inputs))


def error_for(name: str, is_given: bool, low: float, high: float, counts: Sequence[int]) -> DlaError:
    """The error for native BadValues."""
    tally, switch = Tally(*counts), _how_to_allow()
    kinds = {"NaN": tally.nan, "infinite, or beyond FP16's 65504": tally.minus_infinity + tally.infinite}
    found = ", and ".join(
        f"{plural(n, 'value')} that {'is' if n == 1 else 'are'} {kind}" for kind, n in kinds.items() if n
    )
    if not found:
        subject = f"Input {name!r}" if is_given else f"These inputs give tensor {name!r}, which"
        return InputError(
            f"{subject} has {plural(tally.far, 'value')} outside {low:.4g} to {high:.4g}, far beyond the range that "
            "the model was built for. Normalize the input as the model was trained, or calibrate on data like this. "
            + switch
        )
    if is_given:
        return InputError(f"Input {name!r} has {found}. Replace or scale them. {switch}")
    return not_finite_error(name, found)


def not_finite_error(name: str, found: str = "values that are NaN or infinite") -> NonFiniteError:
    return NonFiniteError(
        f"Tensor {name!r} came out with {found}, so this frame has no result. If the input is right, the model may "
        f"overflow FP16: build it again with such inputs as {option('calibration_data')}. {_how_to_allow()}",
        tensor=name,
    )


def _how_to_allow() -> str:
    return f"If they are meant, give {option('check_values', False)}."
