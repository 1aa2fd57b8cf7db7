"""Upgrades: the changes that buy accuracy with time, in the order of the noise that they remove for each millisecond.

One is a restructured layer, or the FP16 layers that spare a tensor its rounding. Their noise is predicted from the
sensitivities, so that ordering them builds nothing.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dla_toolkit.compiler import io_formats
from dla_toolkit.compiler.ir.query import name_of
from dla_toolkit.compiler.numerics.int8_model import needs_scale
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.quantize.calibration.range_search import RangeSelector
from dla_toolkit.compiler.quantize.equalization.restructure import restructurable, restructured
from dla_toolkit.compiler.quantize.mixed_precision.constraints import Fp16Constraints, Fp16Set, with_fp16_set
from dla_toolkit.compiler.timing.layers import hardware_layers
from dla_toolkit.compiler.timing.model import WorkTable
from dla_toolkit.compiler.timing.modules import choose_hardware
from dla_toolkit.loadable.manifest import CalibrationMethod
from dla_toolkit.measure import noise_share

_MOST_TIMED = 24  # Of each kind in a round: those that remove the most noise.
_LEAST_MS = 1e-4
_NOISE_FOR_GATES, _NOISE_FOR_FP16 = noise_share(30), noise_share(20)


def estimated_ms(plan: Plan, options: ModelOptions) -> float:
    """The DLA's time for a plan that is ready to be rounded, as a build prints it."""
    hardware = choose_hardware()
    return WorkTable(hardware_layers(io_formats.choose_formats(plan, options), options)).ms(
        hardware.clocks, hardware.parameters
    )


class Upgrades(NamedTuple):
    """What stays in FP16, and the restructured layers, each by its DLA part's index and its name."""

    fp16: Fp16Set = frozenset()
    restructured: frozenset[tuple[int, str]] = frozenset()

    def joined(self, other: "Upgrades") -> "Upgrades":
        return Upgrades(self.fp16 | other.fp16, self.restructured | other.restructured)

    def of_part(self, part: DlaGraph, index: int) -> tuple[DlaGraph, list[str]]:
        """The part with its FP16 layers, and those of the others that are to be restructured."""
        part = with_fp16_set(part, index, self.fp16)
        return part, [name for name in restructurable(part) if (index, name) in self.restructured]

    def applied_to(self, plan: Plan) -> Plan:
        """For its time alone: it has only the DLA parts."""
        parts = [restructured(*self.of_part(part, index)) for index, part in enumerate(plan.dla_graphs)]
        return dataclasses.replace(plan, parts=[*parts])


class Rung(NamedTuple):
    """All the upgrades up to one, with the time and the noise that are predicted for them, and that one's own."""

    upgrades: Upgrades
    ms: float
    noise: float
    added_ms: float = 0.0
    removed_noise: float = 0.0


class Ladder:
    """Orders the upgrades of a float plan, for one calibration method. Only equalization profits from restructuring."""

    def __init__(
        self, constraints: Fp16Constraints, selectors: Sequence[RangeSelector], method: CalibrationMethod
    ) -> None:
        self._constraints, self._selectors, self._method = constraints, selectors, method
        self._plan = constraints.plan
        self._unrounding = {
            (index, name_of(value)): fp16
            for index, part in enumerate(self._plan.dla_graphs)
            for value in needs_scale(part.model.graph)
            if (fp16 := constraints.for_tensor(index, value))
        }
        self._added_ms: dict[Upgrades, float] = {}

    def rungs(self, start: Upgrades, most_ms: float, *, is_asked: bool = True) -> Iterator[Rung]:
        """From `start` on, passing over what would exceed `most_ms`. Unasked, only a poor build gets FP16 layers.

        Ranges shift with each upgrade, so the rest are judged anew whenever half of the noise has gone.
        """
        rung = Rung(start, 0.0, 0.0)
        while True:
            noise = self._noise(rung.upgrades)
            base = rung = Rung(rung.upgrades, self.ms(rung.upgrades), sum(noise.values()))
            for upgrade, removed in self._offers(base, noise, most_ms, is_asked=is_asked):
                joined, added = rung.upgrades.joined(upgrade), self._added_ms[upgrade]
                if joined != rung.upgrades and rung.ms + added <= most_ms:
                    yield (rung := Rung(joined, rung.ms + added, rung.noise - removed, added, removed))
                if rung.noise < base.noise / 2:
                    break
            if rung is base:
                return

    def everything(self) -> Upgrades:
        return Upgrades(self._constraints.everything())

    def ms(self, upgrades: Upgrades) -> float:
        return estimated_ms(upgrades.applied_to(self._plan), self._constraints.options)

    def _noise(self, upgrades: Upgrades) -> dict[tuple[int, str], float]:
        return {
            (index, name): noise
            for index, (part, selector) in enumerate(zip(self._plan.dla_graphs, self._selectors, strict=True))
            for name, noise in selector.noise(restructured(*upgrades.of_part(part, index)), self._method).items()
        }

    def _offers(
        self, base: Rung, noise: dict[tuple[int, str], float], most_ms: float, *, is_asked: bool
    ) -> list[tuple[Upgrades, float]]:
        """Upgrades and the noise that each removes, the best bargain first. Of two for one tensor, the better."""
        offers = []
        restructurings = self._restructurings(
            base.upgrades, noise, with_gates=is_asked or base.noise > _NOISE_FOR_GATES
        )
        unroundings = self._unroundings(base.upgrades, noise) if is_asked or base.noise > _NOISE_FOR_FP16 else ()
        for kind in (restructurings, unroundings):
            affordable = (offer for offer in kind if base.ms + self._added_ms.get(offer[0], 0) <= most_ms)
            offers += sorted(affordable, key=lambda offer: -sum(offer[1].values()))[:_MOST_TIMED]
        before = Upgrades(base.upgrades.fp16)  # Restructured layers add up, and each variant with any takes a copy.
        before_ms = self.ms(before)
        for upgrade in (upgrade for upgrade, _ in offers if upgrade not in self._added_ms):
            self._added_ms[upgrade] = max(self.ms(before.joined(upgrade)) - before_ms, _LEAST_MS)
        offers.sort(key=lambda offer: -sum(offer[1].values()) / self._added_ms[offer[0]])
        distinct, taken = [], set[tuple[int, str]]()
        for upgrade, removed in offers:
            if taken.isdisjoint(removed) and sum(removed.values()) > 0:
                taken.update(removed)
                distinct.append((upgrade, sum(removed.values())))
        return distinct

    def _restructurings(
        self, now: Upgrades, noise: dict[tuple[int, str], float], *, with_gates: bool
    ) -> Iterator[tuple[Upgrades, dict[tuple[int, str], float]]]:
        layers = {
            (index, layer): names
            for index, (part, selector) in enumerate(zip(self._plan.dla_graphs, self._selectors, strict=True))
            for layer, names in restructurable(with_fp16_set(part, index, now.fp16)).items()
            if "cle" in self._method
            and (index, layer) not in now.restructured
            and layer in selector.legal_restructurings
            if with_gates or part.model.graph.node(layer).op_type != "Sigmoid"
        }
        after = self._noise(now.joined(Upgrades(restructured=frozenset(layers)))) if layers else {}
        for layer, names in layers.items():
            keys = [(layer[0], name) for name in names]
            yield (
                Upgrades(restructured=frozenset([layer])),
                {key: noise.get(key, 0) - after.get(key, 0) for key in keys},
            )

    def _unroundings(
        self, now: Upgrades, noise: dict[tuple[int, str], float]
    ) -> Iterator[tuple[Upgrades, dict[tuple[int, str], float]]]:
        left = {key: fp16 - now.fp16 for key, fp16 in self._unrounding.items() if key in noise and not fp16 <= now.fp16}
        for fp16 in dict.fromkeys(left.values()):
            yield Upgrades(fp16), {key: noise[key] for key, needed in left.items() if needed <= fp16}
