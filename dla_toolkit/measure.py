"""The one error measure: the signal-to-quantization-noise ratio (SQNR) in dB, made hard to fool.

Over a whole output, large values hide small ones (boxes hide scores) and an offset counts as signal. So each axis is
also cut into groups of slices of unlike range, means are removed, and the worst group decides.
A tensor that happens to be quiet is measured against its working range: the RMS signal that it carries in use.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dla_toolkit.types import Array, Feeds

Floats = NDArray[np.float64]
_Axis = tuple[int, int] | None  # An axis and its length, or None for the whole tensor.

POOR_DB = 6.0
"""Below this, the error is more than half the signal."""
WORST_SAMPLE_DB = {"fp16": POOR_DB, "int8": -POOR_DB}
"""The bar for a single sample. A sound INT8 build can tip one picture over, where the float model is in doubt."""

_LEAST_DB = -100.0
_UNLIKE_RANGE_RATIO = 8.0
_MIN_VALUES_FOR_RANGE = 16  # Slices of fewer, in one sample, differ in range by chance.
_MIN_VALUES_FOR_MEAN = 4
_CONSTANT_VARIANCE_RATIO = 1e-12
_SMOOTH_STEP = 0.5  # Between the means of neighbouring slices, as a share of the spread of all their means.
_LONGEST_PROFILED_AXIS = 4096
_LEAST_SWING = 2.0**-7  # As a share of the values' size. A smaller swing is lost in any 8 or 16 bits.


@dataclass(frozen=True)
class _Sums:
    """Running sums for each slice along one axis."""

    count: int
    total: Floats
    power: Floats
    noise: Floats
    zeros: Floats
    peak: Floats
    shares_mean: bool = False
    """Whether the slices are a map's rows or columns. A slope across those is signal, and no offset of each."""

    @classmethod
    def of(cls, signal: Floats, error: Floats, zeros: Array | None) -> "_Sums":
        """The sums of arrays seen as (before, slices, after). `zeros` marks where both are zero, if anywhere."""
        return cls(
            signal.shape[0] * signal.shape[2],
            np.einsum("isj->s", signal),
            np.einsum("isj,isj->s", signal, signal),
            np.einsum("isj,isj->s", error, error),
            np.zeros(signal.shape[1]) if zeros is None else np.einsum("isj->s", zeros, dtype=np.float64),
            np.maximum(signal.max(axis=(0, 2)), -signal.min(axis=(0, 2))),
        )

    def __add__(self, other: "_Sums") -> "_Sums":
        added = self.total + other.total, self.power + other.power, self.noise + other.noise, self.zeros + other.zeros
        return _Sums(self.count + other.count, *added, np.maximum(self.peak, other.peak))

    def joined(self) -> "_Sums":
        """The sums of all the slices taken as one."""
        total, power, noise, zeros = (x.sum(keepdims=True) for x in (self.total, self.power, self.noise, self.zeros))
        return _Sums(self.count * self.total.size, total, power, noise, zeros, self.peak.max(keepdims=True))

    def signal(self) -> Floats:
        """Power about each slice's mean. A constant has none, and is measured by its size instead."""
        if self.count < _MIN_VALUES_FOR_MEAN:
            return self.power
        mean = (self.total.mean() if self.shares_mean else self.total) / self.count
        variance = self.power - mean * (2 * self.total - self.count * mean)
        return variance if variance.sum() > _CONSTANT_VARIANCE_RATIO * self.power.sum() else self.power

    def by_range(self) -> list[Array]:
        """The slices' indices, sorted by range, cut wherever the range jumps."""
        # A slice that ReLU mostly zeroes in both results shows only the tip of its range: count it among the largest.
        ranges = np.where(self.zeros > self.count / 2, self.peak.max(), self.peak)
        order = np.argsort(ranges)
        jumps = np.flatnonzero(ranges[order[1:]] > _UNLIKE_RANGE_RATIO * ranges[order[:-1]]) + 1
        return list(np.split(order, jumps))

    def groups(self) -> Iterator["_Sums"]:
        """The sums for each group of slices of like range."""
        is_smooth = np.abs(np.diff(self.total)).max(initial=0) < _SMOOTH_STEP * self.total.std()
        for at in self.by_range():
            parts = self.total[at], self.power[at], self.noise[at], self.zeros[at], self.peak[at]
            yield _Sums(self.count, *parts, shares_mean=bool(is_smooth))


class ErrorMeter:
    """Accumulates one tensor's error over any number of samples, in constant memory.

    Equal results measure +inf. A wrong size, or a NaN or infinity that was not expected, measures -inf. Given a
    `working_range`, even one of 0, no signal counts as weaker than that, nor as less than 1/128 of its offset.
    """

    def __init__(self, working_range: float | None = None) -> None:
        self.working_range = working_range
        self._sums: dict[_Axis, _Sums] = {}
        self._thin_axes: set[_Axis] = set()
        self._broken = False
        self._vector_swing: float | None = None
        self.max_error = 0.0

    def add(self, expected: ArrayLike, actual: ArrayLike) -> None:
        """Measures one more sample."""
        signal, result = np.asarray(expected, np.float64), np.asarray(actual)
        if np.squeeze(signal).shape != np.squeeze(result).shape:
            self._broken, self.max_error = True, math.inf
            return
        signal, error = self._finite_parts(signal, result.reshape(signal.shape))
        if not signal.size:
            return
        self.max_error = max(self.max_error, float(error.max()), float(-error.min()))
        zeros = (signal == 0) & (error == 0)
        has_zeros = zeros.any()

        def sums_as(*shape: int) -> _Sums:
            return _Sums.of(signal.reshape(shape), error.reshape(shape), zeros.reshape(shape) if has_zeros else None)

        by_axis: dict[_Axis, _Sums] = {}
        per_sample = math.prod(signal.shape[1:])
        if per_sample < _MIN_VALUES_FOR_MEAN * max(signal.shape[1:], default=1):
            self._vector_swing = max(self._vector_swing or 0.0, float(np.abs(signal - signal.mean()).max()))
        for axis, length in enumerate(signal.shape[1:], 1):
            if per_sample // length < _MIN_VALUES_FOR_RANGE:
                self._thin_axes.add((axis, length))
            if length > 1 and per_sample // length >= _MIN_VALUES_FOR_MEAN:
                by_axis[axis, length] = sums_as(math.prod(signal.shape[:axis]), length, -1)
        whole = next(iter(by_axis.values())).joined() if by_axis else sums_as(1, 1, -1)
        self._absorb({None: whole, **by_axis})

    def merge(self, other: "ErrorMeter") -> None:
        """Takes in the samples that another meter has measured."""
        self._absorb(other._sums)
        self._thin_axes |= other._thin_axes
        self._broken |= other._broken
        self.max_error = max(self.max_error, other.max_error)
        if other._vector_swing is not None:
            self._vector_swing = max(self._vector_swing or 0.0, other._vector_swing)

    @property
    def sqnr_db(self) -> float:
        """The worst group's ratio, with means removed."""
        return _worst_group_db(self.powers, self.working_range or 0.0)

    @property
    def powers(self) -> Floats:
        """A row for each group: the mean power of its signal, and of its noise."""
        if self._broken:
            return np.array([[0.0, math.inf]])
        share = 0.0 if self.working_range is None else _LEAST_SWING**2
        sums = (
            (max(g.signal().sum(), share * g.power.sum()), g.noise.sum(), g.count * g.noise.size)
            for g in self._groups()
        )
        return np.array([(signal / count, noise / count) for signal, noise, count in sums]).reshape(-1, 2)

    @property
    def worst_slice_db(self) -> float:
        """The worst single channel, row or column, against its own signal or its group's, whichever is larger.

        A vector, such as a classifier's, has no such slices: there it is the largest error against the largest swing.
        """
        thin = (sums for axis, sums in self._sums.items() if axis in self._thin_axes)
        ratios = []
        for group in (*self._groups(), *thin):
            signal = np.maximum(group.signal(), self._least_signal(group))
            ratios.append(_decibels(np.maximum(signal, signal.mean()), group.noise))
        if self._vector_swing is not None:
            whole = self._sums[None]
            usual = np.maximum(whole.signal(), self._least_signal(whole)) / whole.count
            ratios.append(_decibels(np.maximum(self._vector_swing**2, usual), self.max_error**2))
        return self._worst(ratios)

    @property
    def plain_sqnr_db(self) -> float:
        """The textbook ratio over the whole tensor, for comparing with other tools."""
        whole = self._sums.get(None)
        return self._worst([_decibels(whole.power, whole.noise)] if whole else [])

    def _least_signal(self, sums: _Sums) -> Floats | float:
        if self.working_range is None:
            return 0.0
        return np.maximum(self.working_range**2 * sums.count, _LEAST_SWING**2 * sums.power)

    def _finite_parts(self, signal: Floats, result: Array) -> tuple[Floats, Floats]:
        with np.errstate(invalid="ignore"):
            error = np.subtract(result, signal, dtype=np.float64)
        finite = np.isfinite(error)
        if finite.all():
            return signal, error
        if not np.array_equal(signal[~finite], result[~finite], equal_nan=True):
            self._broken, self.max_error = True, math.inf
        return np.where(finite, signal, 0.0), np.where(finite, error, 0.0)

    def _absorb(self, by_axis: Mapping[_Axis, _Sums]) -> None:
        for axis, sums in by_axis.items():
            self._sums[axis] = self._sums[axis] + sums if axis in self._sums else sums

    def _groups(self) -> Iterator[_Sums]:
        return (group for axis, sums in self._sums.items() if axis not in self._thin_axes for group in sums.groups())

    def _worst(self, ratios: Iterable[float]) -> float:
        return -math.inf if self._broken else min(ratios, default=math.inf)


class SampleErrors:
    """One tensor's error sample by sample, so that one loud sample cannot hide what happens to the others.

    The working range is the one given, or if that is larger, what a quarter of the samples reach.
    """

    def __init__(self, working_range: float = 0.0) -> None:
        self.pooled = ErrorMeter(working_range)
        self._least, self._powers = working_range, list[Floats]()

    def add(self, expected: ArrayLike, actual: ArrayLike) -> None:
        meter = ErrorMeter(self._least)
        meter.add(expected, actual)
        self._powers.append(meter.powers)
        self.pooled.merge(meter)

    @property
    def working_range(self) -> float:
        quietest = [powers[:, 0].min() for powers in self._powers if powers.size] or [0.0]
        return max(self._least, math.sqrt(max(0.0, np.quantile(quietest, 0.75, method="lower"))))

    @property
    def samples_db(self) -> list[float]:
        working_range = self.working_range
        return [_worst_group_db(powers, working_range) for powers in self._powers]

    @property
    def median_db(self) -> float:
        return statistics.median_low(self.samples_db)

    @property
    def worst_db(self) -> float:
        return min(self.samples_db)

    def shortfall(self, median_bar_db: float, worst_bar_db: float) -> str:
        """Says how the median or the worst sample misses its bar, or nothing if neither does."""
        bars = ("median", self.median_db, median_bar_db), ("worst", self.worst_db, worst_bar_db)
        for which, ratio_db, bar_db in bars:
            if ratio_db < bar_db:
                return f"the {which} sample has {ratio_db:.1f} dB, where {bar_db:.1f} dB are due"
        return ""


def entry_groups(vectors: Array) -> list[Array]:
    """The columns of these samples, one in each row, in groups of like range. A single vector cannot show those."""
    values = np.asarray(vectors, np.float64)[..., None]
    return _Sums.of(values, np.zeros_like(values), values == 0).by_range()


def profile(array: Array) -> Array:
    """An array's summary: for each channel, row and column, its mean, its deviation and its axis's RMS deviation."""
    values = np.nan_to_num(np.asarray(array, np.float64), posinf=0, neginf=0)
    columns = [np.empty((3, 0))]
    for axis, length in enumerate(values.shape):
        if 1 < length <= min(_LONGEST_PROFILED_AXIS, values.size // _MIN_VALUES_FOR_RANGE):
            others = tuple(other for other in range(values.ndim) if other != axis)
            variances = values.var(others)
            columns.append(np.stack([values.mean(others), variances**0.5, np.full(length, variances.mean() ** 0.5)]))
    return np.concatenate(columns, axis=1).astype(np.float32)


def profile_db(expected: Array, actual: Array, working_range: float, step: float) -> float:
    """The most that the worst slice can have, given only the two profiles. Errors within one `step` do not count."""
    if expected.shape != actual.shape:
        return -math.inf
    mean, deviation, usual = expected.astype(np.float64)
    error = np.hypot(actual[0] - mean, actual[1] - deviation)
    signal = np.maximum(np.maximum(deviation, usual), np.maximum(working_range, _LEAST_SWING * np.abs(mean)))
    return _decibels(signal[error > step] ** 2, error[error > step] ** 2) if np.any(error > step) else math.inf


def is_newly_not_finite(expected: ArrayLike, actual: ArrayLike) -> bool:
    """Whether `actual` has a NaN or infinity where `expected` has none, or if their sizes differ, none at all."""
    was_finite, is_finite = np.isfinite(expected).ravel(), np.isfinite(actual).ravel()
    return bool(
        (was_finite & ~is_finite).any() if was_finite.size == is_finite.size else was_finite.all() > is_finite.all()
    )


def measure(expected: ArrayLike, actual: ArrayLike) -> ErrorMeter:
    meter = ErrorMeter()
    meter.add(expected, actual)
    return meter


def compare(
    expected: Sequence[Feeds], actual: Iterable[Feeds], working_ranges: Mapping[str, float] = {}
) -> dict[str, ErrorMeter]:
    """The error of each tensor of `expected`, over all samples."""
    meters = {name: ErrorMeter(working_ranges.get(name)) for name in expected[0]}
    for wanted, got in zip(expected, actual, strict=True):
        for name, meter in meters.items():
            meter.add(wanted[name], got[name])
    return meters


def noise_share(ratio_db: float) -> float:
    """An SQNR as noise power over signal power, in which form independent errors add up."""
    return math.pow(10, -max(ratio_db, _LEAST_DB) / 10)


def decibels(noise_share: float) -> float:
    """The inverse of `noise_share`."""
    return _decibels(1.0, noise_share)


def sqnr_db(expected: ArrayLike, actual: ArrayLike) -> float:
    return measure(expected, actual).sqnr_db


def plain_sqnr_db(expected: ArrayLike, actual: ArrayLike) -> float:
    return measure(np.ravel(expected), np.ravel(actual)).plain_sqnr_db


def _worst_group_db(powers: Floats, working_range: float) -> float:
    return _decibels(np.maximum(powers[:, 0], working_range**2), powers[:, 1]) if powers.size else math.inf


def _decibels(signal: ArrayLike, noise: ArrayLike) -> float:
    """The least of the ratios of signal to noise, in dB."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.min(np.where(np.equal(noise, 0), math.inf, 10 * np.log10(np.divide(signal, noise)))))
