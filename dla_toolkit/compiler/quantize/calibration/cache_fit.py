"""Tells, with no data, whether a calibration cache's ranges can be this model's.

The weights say how large each tensor becomes for an input of a given size, and the cache says how large the input is.
So the float model runs on several kinds of noise that fill the input's range, and the cache must suit at least one of
them. The bars are wide: noise is not the real data, and entropy calibration clips some tensors hard.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.numerics.int8_model import MAX_CODE, needs_scale, stored_as_int8, tied_groups
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.compiler.quantize.bounds import bound, relevant_interval
from dla_toolkit.compiler.quantize.calibration.imported_scales import worst_case_scale
from dla_toolkit.compiler.quantize.calibration.observers import channel_rows
from dla_toolkit.data.pixel_range import PixelRangeCheck
from dla_toolkit.data.synthetic import example_inputs
from dla_toolkit.loadable.manifest import Tensor
from dla_toolkit.measure import decibels
from dla_toolkit.types import Array, Feeds


class _Noise(NamedTuple):
    """A kind of noise, whose amplitude falls as frequency to the power `slope`.

    The mean and the deviation are shares of the input's range.
    """

    mean: float
    deviation: float
    slope: float


_NOISES = (
    _Noise(0.45, 1 / 6, 1),
    _Noise(0, 1 / 4, 1),
    _Noise(0, 1 / 4, 0),
    _Noise(0.45, 1 / 6, 2),
    _Noise(0.9, 0.03, 1),
)
_QUIETER = (1.0, 1 / 4, 1 / 16, 1 / 64)  # What is no photograph may be sparse, or use little of its range.
_USUAL_INPUT_RANGES = (1.0, 4.0, 255.0)
_VALUES_PER_NOISE, _MOST_DRAWS = 1 << 14, 16
_COLOUR_SHARE = 0.3
_MOST_CHANNELS = 4
_UNEVEN_CHANNELS = 4.0

# Pairs of a share of the tensors, and a bar that no more than that share may miss.
_LEAST_CLIPPING_DB = ((0.5, 24.0), (0.25, 12.0), (0.0, 0.5))
_MOST_RANGE_OVER_PEAK = ((0.9, 3.0), (0.5, 6.0), (0.25, 32.0))
_MOST_RANGE_OVER_WORST_CASE = 16.0  # Entropy calibration may have clipped the layer's input by this much.
_PICTURE_RANGE_SHARES = (1 / 8, 4.0)


class _Response:
    """What noise gave one tensor, against its range."""

    def __init__(self, value: ir.Value, scale: float) -> None:
        self.name, self.range = query.name_of(value), MAX_CODE * scale
        self.peak = self._power = self._clipped = 0.0

    def add(self, magnitudes: Array) -> None:
        shares = magnitudes.ravel() / np.float32(self.range)
        beyond = shares[shares > 1] - 1
        self.peak = max(self.peak, float(magnitudes.max()))
        self._power += float(np.einsum("i,i", shares, shares, dtype=np.float64))
        self._clipped += float(np.einsum("i,i", beyond, beyond, dtype=np.float64))

    @property
    def clipping_db(self) -> float:
        return decibels(self._clipped / self._power) if self._clipped else math.inf

    def describe(self, how: str) -> str:
        return (
            f"its ranges are too {how} for these weights. Tensor {self.name!r} has {self.range:.3g}, and reaches about "
            f"{self.peak:.3g} on inputs that fill the input's range"
        )


def cache_misfit(plan: Plan, scales: Mapping[str, float]) -> str | None:
    """What shows that these scales are not the float plan's, if anything does."""
    scales = {name: scale for name, scale in scales.items() if 0 < scale < math.inf}
    if misfit := _against_preprocessing(plan, scales) or _against_worst_case(plan, scales):
        return misfit
    inputs = {tensor.name for tensor in plan.interface.inputs}
    limits = {
        value: relevant_interval(value)
        for part in plan.dla_graphs
        for value in needs_scale(part.model.graph)
        if value.name in scales and value.name not in inputs and math.isinf(bound(value))
    }
    if not limits:
        return None
    runner, first = PlanRunner(plan, [query.name_of(value) for value in limits]), None
    for samples in _probes(plan, scales):
        responses = {value: _Response(value, scales[query.name_of(value)]) for value in limits}
        for tensors in map(runner.run, samples):
            for value, response in responses.items():
                response.add(np.abs(np.clip(channel_rows(tensors[value]), *limits[value])))
        if not (misfit := _against_responses([each for each in responses.values() if 0 < each.peak < math.inf])):
            return None
        first = first or misfit
    return first


def _against_responses(responses: Sequence[_Response]) -> str | None:
    if not responses:
        return None
    narrowest = sorted(responses, key=lambda each: each.clipping_db)
    for share, least_db in _LEAST_CLIPPING_DB:
        if (response := narrowest[int(share * len(responses))]).clipping_db < least_db:
            return response.describe("narrow")
    widest = sorted(responses, key=lambda each: each.peak / each.range)
    for share, most in _MOST_RANGE_OVER_PEAK:
        if (response := widest[int(share * len(responses))]).range > most * response.peak:
            return response.describe("wide")
    return None


def _against_preprocessing(plan: Plan, scales: Mapping[str, float]) -> str | None:
    name, pixels = plan.interface.inputs[0].name, PixelRangeCheck.of(plan.interface)
    if not pixels or name not in scales:
        return None
    least, most = _PICTURE_RANGE_SHARES
    if least <= MAX_CODE * scales[name] / pixels.peak <= most:
        return None
    return f"input {name!r} has a range of {MAX_CODE * scales[name]:.3g}, but pictures reach {pixels.peak:.3g}"


def _against_worst_case(plan: Plan, scales: Mapping[str, float]) -> str | None:
    """Describes a range that is far above what its layer can give. A tied tensor may have another's, and is skipped."""
    for part in plan.dla_graphs:
        for value, *tied in tied_groups(part, stored_as_int8(part)):
            name = query.name_of(value)
            if tied or name not in scales or math.isfinite(bound(value)):
                continue
            if scales[name] > _MOST_RANGE_OVER_WORST_CASE * (most := worst_case_scale(value, scales)) > 0:
                return (
                    f"tensor {name!r} has a range of {MAX_CODE * scales[name]:.3g}, but its layer cannot give more "
                    f"than {MAX_CODE * most:.3g}"
                )
    return None


def _probes(plan: Plan, scales: Mapping[str, float]) -> Iterator[list[Feeds]]:
    """The samples of each kind of noise, enough that chance does not decide."""
    interface = plan.interface
    (others,) = example_inputs(interface, 1)
    reals = [tensor for tensor in interface.inputs if tensor.dtype.startswith("float")]
    ranges = {tensor.name: MAX_CODE * scales[tensor.name] for tensor in reals if tensor.name in scales}
    if pixels := PixelRangeCheck.of(interface):
        ranges.setdefault(interface.inputs[0].name, pixels.peak)
    draws = min(_MOST_DRAWS, ceil_div(_VALUES_PER_NOISE, sum(array.size for array in others.values())))
    is_photograph = len(interface.inputs) == 1 and (pixels is not None or _takes_colours(plan))
    for gain in _QUIETER[: 1 if is_photograph else None]:
        for guess in _USUAL_INPUT_RANGES[: 1 if len(ranges) == len(reals) else None]:
            for noise in _NOISES:
                random, sizes = np.random.default_rng(0), {t: gain * ranges.get(t.name, guess) for t in reals}
                yield [
                    {**others, **{t.name: _draw(t, noise, size, random) for t, size in sizes.items()}}
                    for _ in range(draws)
                ]


def _takes_colours(plan: Plan) -> bool:
    """Whether the input is three channels, which a convolution weighs about alike."""
    first = plan.interface.inputs[0].name
    values = (value for part in plan.dla_graphs for value in part.model.graph.inputs if value.name == first)
    for layer in (reader for value in values for reader in value.consumers() if reader.op_type == "Conv"):
        weights = query.constant(layer.inputs[1])
        if weights is not None and weights.shape[1] == 3:
            norms = np.linalg.norm(channel_rows(weights), axis=1)
            return bool(norms.max() < _UNEVEN_CHANNELS * norms.min())
    return False


def _draw(tensor: Tensor, noise: _Noise, size: float, random: np.random.Generator) -> Array:
    shape = [length or 1 for length in tensor.shape]
    values = random.standard_normal(shape)
    axes = [axis for axis, length in enumerate(shape) if length > _MOST_CHANNELS]
    if noise.slope and axes:
        grids = np.meshgrid(*(np.fft.fftfreq(n if a in axes else 1) for a, n in enumerate(shape)), indexing="ij")
        frequency = np.sqrt(sum(grid**2 for grid in grids))
        spectrum = np.fft.fftn(values, axes=axes) / np.where(frequency, frequency, np.inf) ** noise.slope
        values = np.fft.ifftn(spectrum, axes=axes).real
        grey = values.mean(axis=tuple(axis for axis in range(len(shape)) if axis not in axes), keepdims=True)
        values = grey + _COLOUR_SHARE * values
        values /= values.std()
    return np.asarray(
        size * np.clip(noise.mean + noise.deviation * values, -1 if not noise.mean else 0, 1), tensor.dtype
    )
