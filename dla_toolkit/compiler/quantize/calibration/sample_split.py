"""Splits the kept calibration samples into those that are fitted, those that choose, and those that only confirm."""

from typing import NamedTuple

from dla_toolkit.types import Feeds

FEW_HELD_OUT = 8

_MOST_HELD_OUT, _MOST_HELD_OUT_FOR_A_DROP = 16, 96
_HELD_OUT_SHARE, _HELD_OUT_SHARE_FOR_A_DROP = 4, 3
_ENOUGH_FITTED = 48


class SampleSplit(NamedTuple):
    """Which calibration samples are fitted, and which are held out.

    With very few samples none is held out, and the fitted ones stand in.
    """

    fitted: list[Feeds]
    held_out: list[Feeds]
    confirming: int = 0
    """So many of the last held-out samples take no part in any choice."""

    @classmethod
    def of(cls, kept: list[Feeds], capacity: int, *, confirms: bool) -> "SampleSplit":
        """The split of these samples, of which at most `capacity` are fitted."""
        spare = len(kept) - min(capacity, _ENOUGH_FITTED)
        if confirms:
            aside = min(max(len(kept) // _HELD_OUT_SHARE_FOR_A_DROP, spare), _MOST_HELD_OUT_FOR_A_DROP)
        else:
            aside = min(len(kept) // _HELD_OUT_SHARE, max(FEW_HELD_OUT, spare), _MOST_HELD_OUT)
        rest = len(kept) - aside
        return cls(kept[:rest], kept[rest:], aside // 2 if confirms else 0)

    @staticmethod
    def most_kept(capacity: int, *, confirms: bool) -> int:
        return capacity + (
            _MOST_HELD_OUT_FOR_A_DROP if confirms else min(_MOST_HELD_OUT, capacity // (_HELD_OUT_SHARE - 1))
        )

    @property
    def choosing(self) -> list[Feeds]:
        """The samples on which methods and upgrades are compared."""
        return self.held_out[: len(self.held_out) - self.confirming] or self.fitted

    @property
    def judging(self) -> list[Feeds]:
        """The samples on which the build's last figure is measured."""
        return self.held_out[-self.confirming :] or self.fitted
