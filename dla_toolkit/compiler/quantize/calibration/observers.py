"""Observers: per-channel statistics of every tensor, as calibration data streams through, in constant memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from dla_toolkit._util.progress import track
from dla_toolkit.compiler.execute.plan import PlanRunner
from dla_toolkit.compiler.ir.query import dims, name_of, size
from dla_toolkit.compiler.numerics.int8_model import needs_scale
from dla_toolkit.compiler.plan import Plan
from dla_toolkit.compiler.quantize.bounds import relevant_interval
from dla_toolkit.compiler.quantize.calibration.outliers import MagnitudeClass, OutlierScreen
from dla_toolkit.data.samples import Samples
from dla_toolkit.errors import InputError
from dla_toolkit.types import Array, Feeds

_KEPT_SAMPLES = (4, 64)
_REPAIR_BYTES = 1 << 30
_LIVE_TENSORS = 5
_PEAKS_KEPT = 8
_SAMPLES_PER_OUTLIER = 64

# A float32's exponent and first three bits of mantissa are its bin: eight bins to an octave, from 2^-20 to 2^16.
_BIN_SHIFT = 20
_FIRST_BIN = (127 - 20) * 8
_BINS = 36 * 8
BIN_CENTRES = ((np.arange(_BINS, dtype=np.int32) + _FIRST_BIN << _BIN_SHIFT) + (1 << _BIN_SHIFT - 1)).view(np.float32)


class ChannelStats:
    """The magnitudes seen in each channel of a tensor. Values beyond those that matter count as the limit."""

    def __init__(self, value: ir.Value, *, with_histogram: bool) -> None:
        self._name = name_of(value)
        self._lows, self._highs = relevant_interval(value)
        channels = dims(value)[1]
        self.samples = 0
        self.depths = np.zeros(channels, np.float32)
        """How far below zero each channel went."""
        self.heights = np.zeros(channels, np.float32)
        """How far above zero each channel went."""
        self._highest = np.zeros((_PEAKS_KEPT, channels), np.float32)
        self.counts = np.zeros((channels, _BINS), np.float32) if with_histogram else None
        """Each channel's histogram. The first bin holds zeros, which are stored exactly."""

    @property
    def peaks(self) -> Array:
        return np.asarray(self._highest[-1], np.float64)

    @property
    def usual_peaks(self) -> Array:
        """The peaks without the rarest samples, so that they do not grow with the amount of data."""
        return np.asarray(self._highest[-min(1 + self.samples // _SAMPLES_PER_OUTLIER, _PEAKS_KEPT)], np.float64)

    def add(self, tensor: Array) -> None:
        rows = channel_rows(tensor)
        extremes = np.stack([rows.min(axis=1), rows.max(axis=1)], axis=1)
        if not np.isfinite(extremes).all():
            raise InputError(
                f"Tensor {self._name!r} has NaN or infinite values on the calibration data, so it can have no INT8 "
                "scale. Check the data, and that the float model gives finite results on it."
            )
        peaks = np.abs(np.clip(extremes, self._lows, self._highs)).max(axis=1)
        self._highest = np.sort(np.vstack([self._highest, peaks]), axis=0)[1:]
        self.depths = np.maximum(self.depths, -extremes[:, 0])
        self.heights = np.maximum(self.heights, extremes[:, 1])
        self.samples += 1
        if self.counts is not None:
            is_within = np.all((extremes >= self._lows) & (extremes <= self._highs))
            self.counts += _histogram(rows if is_within else np.minimum(np.maximum(rows, self._lows), self._highs))

    def merge(self, other: "ChannelStats") -> None:
        """Takes in the samples that the other has seen."""
        self._highest = np.sort(np.vstack([self._highest, other._highest]), axis=0)[_PEAKS_KEPT:]
        self.depths = np.maximum(self.depths, other.depths)
        self.heights = np.maximum(self.heights, other.heights)
        self.samples += other.samples
        if self.counts is not None and other.counts is not None:
            self.counts += other.counts


_TensorStats = dict[ir.Value, ChannelStats]


def channel_rows(tensor: Array) -> Array:
    return np.moveaxis(tensor, 1, 0).reshape(tensor.shape[1], -1)


def _histogram(rows: Array) -> Array:
    starts = np.arange(len(rows))[:, None] * _BINS
    return np.bincount((bins_of(rows) + starts).ravel(), minlength=len(rows) * _BINS).reshape(-1, _BINS)


def bins_of(values: Array) -> Array:
    """The index of the nearest of BIN_CENTRES to each magnitude."""
    bins = np.abs(values).view(np.int32)
    bins >>= _BIN_SHIFT
    bins -= _FIRST_BIN
    return np.clip(bins, 0, _BINS - 1, out=bins)


class Observer:
    """Collects ChannelStats from samples, and gives the plan's results for each to the `listener`.

    `stats` has one dict by tensor name for each DLA part.
    """

    def __init__(self, plan: Plan, *, with_histograms: bool, listener: Callable[[Feeds], None] | None = None) -> None:
        self._plan, self._with_histograms, self._listener = plan, with_histograms, listener
        self._watched = [needs_scale(part.model.graph) for part in plan.dla_graphs]
        self._stats = self._empty_stats()
        self.stats = [{name_of(value): self._stats[value] for value in values} for values in self._watched]
        self.count = 0

    def add_all(self, samples: Iterable[Feeds]) -> None:
        self.count += self._observe((feeds, self._stats) for feeds in samples)

    def add_all_but(self, samples: Samples, capacity: int) -> list[Feeds]:
        """Returns a uniform choice of the samples, in their order, and watches the others. Outliers are in neither."""
        random, screen = np.random.default_rng(0), OutlierScreen(self._plan.interface, samples.batch)
        kept: list[tuple[MagnitudeClass, Feeds]] = []
        waiting: dict[MagnitudeClass, Feeds] = {}  # The latest of each class, in case only outliers are kept.
        by_class: dict[MagnitudeClass, _TensorStats] = defaultdict(self._empty_stats)
        ordinary: set[MagnitudeClass] = set()

        def others() -> Iterator[tuple[Feeds, _TensorStats]]:
            for index, feeds in enumerate(track(samples, "Calibrating")):
                kept.append((screen.classify(feeds, samples.batch_names(index)), feeds))
                if len(kept) > capacity:
                    found, other = kept.pop(min(int(random.integers(index + 1)), capacity))
                    if found in waiting:
                        yield waiting[found], by_class[found]
                    waiting[found] = other
            ordinary.update(screen.ordinary_classes())
            if any(found in ordinary for found, _ in kept):
                yield from ((feeds, by_class[found]) for found, feeds in waiting.items() if found in ordinary)
            else:
                kept[:] = waiting.items()

        self._observe(others())
        for stats in (stats for found, stats in by_class.items() if found in ordinary):
            for value, own in self._stats.items():
                own.merge(stats[value])
            self.count += next(iter(stats.values())).samples
        return [feeds for found, feeds in kept if found in ordinary]

    def peaks(self) -> dict[str, float]:
        """Each tensor's largest magnitude so far, on either side of zero."""
        seen = ((value, stats) for value, stats in self._stats.items() if stats.samples)
        return {name_of(value): float(max(stats.peaks.max(), stats.depths.max())) for value, stats in seen}

    def _empty_stats(self) -> _TensorStats:
        return {v: ChannelStats(v, with_histogram=self._with_histograms) for values in self._watched for v in values}

    def _observe(self, samples: Iterable[tuple[Feeds, _TensorStats]]) -> int:
        """Adds each sample to the stats that come with it, and returns their number."""
        runner, count = None, 0
        for feeds, by_tensor in samples:
            runner = runner or PlanRunner(self._plan, [name_of(value) for value in self._stats])
            tensors = runner.run(feeds)
            for value, stats in by_tensor.items():
                stats.add(tensors[value])
            if self._listener:
                self._listener(runner.by_name(tensors))
            count += 1
        return count


def sample_capacity(plan: Plan) -> int:
    """How many samples the repair can hold, with a few of the largest tensors for each."""
    largest = max(size(value) for part in plan.dla_graphs for value in needs_scale(part.model.graph))
    return int(np.clip(_REPAIR_BYTES // (_LIVE_TENSORS * 4 * largest), *_KEPT_SAMPLES))
