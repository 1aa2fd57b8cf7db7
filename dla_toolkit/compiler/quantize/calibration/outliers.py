"""Finds the calibration samples whose inputs are on another scale than the rest, such as one left at 0 to 255.

Which are outliers is known only at the end of the stream. So samples are sorted into classes by their magnitude, each
class is observed apart, and whole classes are then left out. Only inputs are judged: a rare sample that drives an inner
tensor far beyond the rest may be the one picture with an object in it.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit._util.text import names_text
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import Interface, Tensor
from dla_toolkit.types import Array, Feeds

log = logging.getLogger(__name__)

MagnitudeClass = tuple[int | None, ...]
"""For each input that is judged, the level of its peak. None is all zero, or not finite."""

_GAP = 4.0  # The ratio between levels, and the least between an outlier and the nearest ordinary sample.
_FAR_ABOVE = 8.0  # The median. A range this much too wide costs three bits.
_ANOTHER_SCALE = 100.0
_OUTLIER_SHARE = 0.25
_FEWEST_VALUES = 16  # The peaks of fewer differ widely by chance.
_WHITES = (1.0, 255.0)
_DARKEST = 1 / 64  # Of white, for a picture's brightest pixel.
_VALUES_OF_A_BLANK = 3
_VALUES_LOOKED_AT = 256
_NAMES_KEPT = 5


@dataclass
class _Level:
    """The entries whose peaks in one input are within a factor of _GAP."""

    low: float = math.inf
    high: float = 0.0
    count: int = 0
    names: list[str] = field(default_factory=list)
    has_negatives: bool = False
    is_blank: bool = True


class _InputPeaks:
    """A histogram of one input's peak in each entry."""

    def __init__(self, tensor: Tensor, *, is_preprocessed: bool) -> None:
        self.name = tensor.name
        self._is_preprocessed = is_preprocessed
        self._may_be_picture = len(tensor.shape) >= 3 and bool({tensor.shape[-3], tensor.shape[-1]} & {1, 3, 4})
        self._levels: dict[int, _Level] = {}
        self._first_peak = 0.0
        self._has_few_values = False

    def add(self, entry: Array, name: str) -> int | None:
        least, most = float(entry.min(initial=0)), float(entry.max(initial=0))
        if not 0 < (peak := max(-least, most)) < math.inf:
            return None
        # Levels are centred on the first peak, so that most data has one class.
        self._first_peak = self._first_peak or peak
        self._has_few_values = entry.size < _FEWEST_VALUES
        number = round(math.log(peak / self._first_peak, _GAP))
        level = self._levels.setdefault(number, _Level())
        level.low, level.high, level.count = min(level.low, peak), max(level.high, peak), level.count + 1
        level.names += [name][: _NAMES_KEPT - len(level.names)]
        level.has_negatives |= least < 0
        if level.is_blank:
            some = entry.ravel()[:: ceil_div(entry.size, _VALUES_LOOKED_AT)]
            level.is_blank = len(np.unique(some)) <= _VALUES_OF_A_BLANK
        return number

    def outlying_levels(self) -> set[int]:
        """The levels to leave out, which it names in the log. Data of two scales is refused if neither is rare."""
        numbers = sorted(self._levels)
        levels = [self._levels[number] for number in numbers]
        if len(levels) < 2:
            return set()
        total = _count(levels)
        few = max(1, int(total * _OUTLIER_SHARE)) if total > 2 else 0
        median = levels[int(np.searchsorted(np.cumsum([level.count for level in levels]), total / 2))]
        start, stop = 0, len(levels)
        for cut in range(1, len(levels)):
            below, above, gap = levels[start:cut], levels[cut:], levels[cut].low / levels[cut - 1].high
            if _count(above) <= few:
                is_far = gap > _GAP and above[0].low > _FAR_ABOVE * math.sqrt(median.low * median.high)
                if (gap > _ANOTHER_SCALE if self._has_few_values else is_far) and not self._are_bright(above, median):
                    stop = cut
                    break
            elif gap > _ANOTHER_SCALE and not self._has_few_values and not all(level.is_blank for level in below):
                if _count(levels[:cut]) > few:
                    raise InputError(
                        f"The calibration data has two scales in input {self.name!r}: {_describe(below)}, but "
                        f"{_describe(above)}. No INT8 range suits both. Preprocess all samples alike."
                    )
                start = cut
        for outliers in filter(None, (levels[:start], levels[stop:])):
            log.warning(
                "Left out of the calibration: in input %r, %s, but the other samples reach %s. Check how they were "
                "preprocessed.",
                self.name,
                _describe(outliers),
                _peaks_text(levels[start:stop]),
            )
        return {*numbers[:start], *numbers[stop:]}

    def _are_bright(self, above: Sequence[_Level], median: _Level) -> bool:
        """Whether these are day pictures among night pictures."""
        if self._is_preprocessed:
            return True  # What no picture could give has been refused.
        are_pixels = self._may_be_picture and not any(level.has_negatives for level in self._levels.values())
        return are_pixels and any(white * _DARKEST <= median.high and above[-1].high <= white for white in _WHITES)


def _count(levels: Sequence[_Level]) -> int:
    return sum(level.count for level in levels)


def _peaks_text(levels: Sequence[_Level]) -> str:
    return " to ".join(dict.fromkeys(f"{peak:.3g}" for peak in (levels[0].low, levels[-1].high)))


def _describe(levels: Sequence[_Level]) -> str:
    names = [name for level in levels for name in level.names][:_NAMES_KEPT]
    more = f" and {_count(levels) - len(names)} more" if _count(levels) > len(names) else ""
    return f"{names_text(names, _NAMES_KEPT)}{more} reach{'es' * (_count(levels) == 1)} {_peaks_text(levels)}"


class OutlierScreen:
    """Gives each batch of a stream its class, and at the end says which classes are outliers."""

    def __init__(self, interface: Interface, batch: int | None) -> None:
        self._is_batched = batch is not None
        self._inputs = [
            _InputPeaks(tensor, is_preprocessed=bool(interface.preprocess) and tensor is interface.inputs[0])
            for tensor in interface.inputs
            if tensor.dtype.startswith("float") or tensor.dtype.endswith("int16")  # Others are pixels or indices.
        ]
        self._classes: set[MagnitudeClass] = set()

    def classify(self, feeds: Feeds, names: Sequence[str]) -> MagnitudeClass:
        """The class of a batch whose entries have these `names`. The largest gives it, as it would give the range."""

        def level(peaks: _InputPeaks) -> int | None:
            entries = feeds[peaks.name] if self._is_batched else feeds[peaks.name][None]
            return max((found for found in map(peaks.add, entries, names) if found is not None), default=None)

        found = tuple(map(level, self._inputs))
        self._classes.add(found)
        return found

    def ordinary_classes(self) -> set[MagnitudeClass]:
        outlying = [peaks.outlying_levels() for peaks in self._inputs]
        ordinary = {found for found in self._classes if not any(map(set.__contains__, outlying, found))}
        if not ordinary:
            names = names_text(peaks.name for peaks, levels in zip(self._inputs, outlying, strict=True) if levels)
            raise InputError(
                f"Every batch of the calibration data holds a sample whose input {names} is on another scale than the "
                "rest. Preprocess all samples alike."
            )
        return ordinary
