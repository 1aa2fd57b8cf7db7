"""Trades time for accuracy: the fastest build within `max_drop`, or the most accurate within `max_ms`."""

import bisect
import logging
import math
from typing import NamedTuple

from dla_toolkit._util.options import option
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.quantize.assessment import TaskJudge
from dla_toolkit.compiler.quantize.mixed_precision.upgrades import Upgrades
from dla_toolkit.compiler.quantize.recipe import QuantizedCandidate
from dla_toolkit.compiler.quantize.repair import Repair
from dla_toolkit.compiler.quantize.report import fp16_layer_names
from dla_toolkit.errors import DoesNotFitError
from dla_toolkit.loadable.manifest import TradePoint

log = logging.getLogger(__name__)

_LEAST_STEP = 1.04  # In time, between the builds that may be tried.
_CLEARLY_BETTER_DB = 0.1


class Quantization(NamedTuple):
    """A quantization, and the upgrades that it has."""

    upgrades: Upgrades
    candidate: QuantizedCandidate


class Trade:
    """Builds rungs of the ladder of upgrades from `start` on. `default` is the build that asks for neither limit."""

    def __init__(
        self, repair: Repair, options: ModelOptions, judge: TaskJudge, start: Upgrades, default: Quantization
    ) -> None:
        self._repair, self._options, self._judge, self._default = repair, options, judge, default
        self._last = default
        self._points: dict[Upgrades, TradePoint] = {}
        ladder, most_ms = repair.ladder(), options.max_ms or math.inf
        times = {start: ladder.ms(start)} | {rung.upgrades: rung.ms for rung in ladder.rungs(start, most_ms)}
        if (ms := ladder.ms(everything := ladder.everything().joined(start))) <= most_ms:
            times[everything] = max(ms, *times.values())
        last, self._rungs = repair.last_within(list(times), most_ms) if options.max_ms else everything, [start]
        for upgrades, ms in times.items():
            if upgrades != self._rungs[-1] and (upgrades == last or ms >= _LEAST_STEP * times[self._rungs[-1]]):
                self._rungs.append(upgrades)
            if upgrades == last:
                break

    @property
    def points(self) -> tuple[TradePoint, ...]:
        """The builds that were measured, the fastest first."""
        return tuple(sorted(self._points.values(), key=lambda point: point.ms))

    def most_accurate(self) -> Quantization:
        """The most accurate build within `max_ms`, of a few. A slower one must be clearly better.

        They are judged by the objective, which is far less noisy than the task's figure.
        """
        best, best_db, most_ms = self._default, -math.inf, self._options.max_ms or math.inf
        ends = self._rungs[0], self._default.upgrades, self._rungs[len(self._rungs) // 2], self._rungs[-1]
        for upgrades in dict.fromkeys(ends):
            if self._point(upgrades).ms <= most_ms:
                built = self._built(upgrades)
                if (score_db := self._repair.score_db(built.candidate)) > best_db + _CLEARLY_BETTER_DB:
                    best, best_db = built, score_db
        return best

    def fastest(self, most_drop: float, confirming: TaskJudge) -> Quantization:
        """The fastest build that loses at most `most_drop`, by bisection on the choosing samples.

        If the `confirming` samples do not bear that out, it was luck, and the search goes on.
        """

        def is_enough(upgrades: Upgrades) -> bool:
            point = self._point(upgrades)
            return point.drop <= most_drop and point.ms <= (self._options.max_ms or math.inf)

        def is_confirmed(upgrades: Upgrades) -> bool:
            return (
                is_enough(upgrades) and confirming.figure(self._built(upgrades).candidate.as_plan()).drop <= most_drop
            )

        rungs = self._rungs
        first = 0 if is_enough(rungs[0]) else bisect.bisect_left(rungs, True, 1, key=is_enough)
        later = (min(first + 2**power - 1, len(rungs) - 1) for power in range(len(rungs).bit_length() + 1))
        found = next((self._last for index in dict.fromkeys(later) if is_confirmed(rungs[index])), None)
        # The default build need not be a rung.
        found_ms = self._point(found.upgrades).ms if found else math.inf
        if self._repair.ms(self._default.candidate) < found_ms and is_confirmed(self._default.upgrades):
            return self._default
        if found:
            return found
        best = self._point(rungs[-1])
        drop = max(best.drop, confirming.figure(self._built(rungs[-1]).candidate.as_plan()).drop)
        limit = (
            f"Within {option('max_ms', self._options.max_ms)}"
            if self._options.max_ms
            else "Even with every layer in FP16 that can be"
        )
        raise DoesNotFitError(
            f"{limit}, the build loses {drop:.2f} points, in an estimated {best.ms:.3g} ms. That is more than "
            f"{option('max_drop', most_drop)} allows. Ask for less."
        )

    def _built(self, upgrades: Upgrades) -> Quantization:
        """The build with these upgrades. Only the last one is kept, since each holds the weights."""
        if upgrades != self._last.upgrades:
            is_default = upgrades == self._default.upgrades
            self._last = self._default if is_default else Quantization(upgrades, self._repair.build(upgrades))
        return self._last

    def _point(self, upgrades: Upgrades) -> TradePoint:
        if upgrades not in self._points:
            candidate = self._built(upgrades).candidate
            self._points[upgrades] = point = TradePoint(
                ms=self._repair.ms(candidate),
                drop=self._judge.figure(candidate.as_plan()).drop,
                restructured_layers=sum(len(recipe.restructured_layers) for recipe in candidate.recipes),
                fp16_layers=len(fp16_layer_names(candidate)),
                split_layers=sum(len(recipe.channel_copies) for recipe in candidate.recipes),
            )
            log.info("Tried a build of an estimated %.3g ms, which loses %.2f points.", point.ms, point.drop)
        return self._points[upgrades]
