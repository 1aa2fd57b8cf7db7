"""Upgrades: the changes that buy accuracy with time, in the order of the noise that they remove for each millisecond.

One is a restructured layer, more copies of a layer's channels, or the FP16 layers that spare a tensor its rounding.
Their noise is predicted from the sensitivities, so that ordering them builds nothing.
"""

import dataclasses
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from dla_toolkit.compiler import cost, io_formats
from dla_toolkit.compiler.ir.query import activations, dims, name_of, values_by_name
from dla_toolkit.compiler.numerics.int8_model import int8_policy, needs_scale
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.quantize.calibration.range_selector import RangeSelector
from dla_toolkit.compiler.quantize.equalization.restructure import restructurable, restructured
from dla_toolkit.compiler.quantize.equalization.splitting import Copies, Splits, with_copies
from dla_toolkit.compiler.quantize.mixed_precision.constraints import Fp16Constraints, Fp16Set, with_fp16_set
from dla_toolkit.compiler.rules import Target, limits, verdict
from dla_toolkit.compiler.rules.whole import judge_whole
from dla_toolkit.compiler.timing.layers import hardware_layers
from dla_toolkit.compiler.timing.model import WorkTable
from dla_toolkit.compiler.timing.modules import choose_hardware
from dla_toolkit.loadable.manifest import CalibrationMethod
from dla_toolkit.measure import noise_share
from dla_toolkit.types import Array

_MOST_TIMED = 24  # Of each kind in a round: those that remove the most noise.
_LEAST_MS = 1e-4
_NOISE_FOR_GATES, _NOISE_FOR_FP16 = noise_share(30), noise_share(20)
_LEAST_SHARE_TO_SPLIT = 0.005  # Of the noise.
_FAR_WORSE = 0.25
_CURE = 0.75  # Of its tensors' noise.
_FULL_POOLS = (limits.WEIGHT_POOL.code, limits.TENSOR_POOL.code)

_Tensor = tuple[int, str]
_Noise = dict[_Tensor, float]


def estimated_ms(plan: Plan, options: ModelOptions) -> float:
    """The DLA's time for a plan that is ready to be rounded, as a build prints it."""
    hardware = choose_hardware()
    return WorkTable(hardware_layers(io_formats.choose_formats(plan, options), options)).ms(
        hardware.clocks, hardware.parameters
    )


class Upgrades(NamedTuple):
    """What stays in FP16, the restructured layers, and the split ones, each by its DLA part's index and its name."""

    fp16: Fp16Set = frozenset()
    restructured: frozenset[tuple[int, str]] = frozenset()
    copies: frozenset[tuple[int, str, bytes]] = frozenset()

    def joined(self, other: "Upgrades") -> "Upgrades":
        """The upgrades of both. Where both split a layer, the other's copies count."""
        copies = {(index, name): counts for index, name, counts in (*self.copies, *other.copies)}
        return Upgrades(
            self.fp16 | other.fp16,
            self.restructured | other.restructured,
            frozenset((*layer, counts) for layer, counts in copies.items()),
        )

    def of_part(self, part: DlaGraph, index: int) -> tuple[DlaGraph, list[str], Copies]:
        """The part with its FP16 layers, those of the others that are to be restructured, and its channels' copies."""
        part = with_fp16_set(part, index, self.fp16)
        copies = {
            name: counts for at, name, counts in sorted(self.copies) if at == index and name not in part.fp16_layers
        }
        return part, [name for name in restructurable(part) if (index, name) in self.restructured], copies

    def applied_to(self, plan: Plan) -> Plan:
        """The plan's DLA parts alone, changed far enough to be timed."""
        parts = (self.of_part(part, index) for index, part in enumerate(plan.dla_graphs))
        changed = [with_copies(restructured(part, layers), copies) for part, layers, copies in parts]
        return dataclasses.replace(plan, parts=[*changed])

    def ms(self, plan: Plan, options: ModelOptions) -> float:
        """The estimated time of the float plan with these upgrades."""
        return estimated_ms(self.applied_to(plan), options)


class Rung(NamedTuple):
    """All the upgrades up to one, with the time and the noise that are predicted for them."""

    upgrades: Upgrades
    ms: float
    noise: float


class _Offer(NamedTuple):
    """One more upgrade, the noise that it removes from each tensor, and the time that it adds."""

    upgrade: Upgrades
    removed: _Noise
    ms: float

    @property
    def gain(self) -> float:
        return sum(self.removed.values())

    @property
    def bargain(self) -> float:
        return self.gain / max(self.ms, _LEAST_MS)


class Ladder:
    """Orders the upgrades of a float plan, for one calibration method. Only equalization profits from restructuring."""

    def __init__(
        self, constraints: Fp16Constraints, selectors: Sequence[RangeSelector], method: CalibrationMethod
    ) -> None:
        self._constraints, self._selectors, self._method = constraints, selectors, method
        self._plan, self._options = constraints.plan, constraints.options
        self._shapes = [
            {name: dims(value) for name, value in values_by_name(part.model.graph).items()}
            for part in self._plan.dla_graphs
        ]
        self._unrounding = {
            (index, name_of(value)): fp16
            for index, part in enumerate(self._plan.dla_graphs)
            for value in needs_scale(part.model.graph)
            if (fp16 := constraints.for_tensor(index, value))
        }
        self._added_ms: dict[Upgrades, float] = {}
        self._unsplit_noise: dict[tuple[object, ...], dict[str, Array]] = {}

    def rungs(self, start: Upgrades, most_ms: float, *, is_asked: bool = True) -> Iterator[Rung]:
        """The rungs from `start` on, but for what would exceed `most_ms`.

        Unasked, each must be worth its time, and only a poor build gets FP16 layers. Each upgrade changes what the
        others are worth. So they are judged anew when half of the noise has gone, or when the next is a far worse
        bargain than one that was put off because it improves the same tensors as one that was taken.
        """
        rung = first = Rung(start, self.ms(start), 0.0)

        def is_wanted(gain: float, added_ms: float) -> bool:
            is_worth_it = is_asked or cost.is_worth_its_time(gain, rung.noise - gain, added_ms / first.ms)
            return is_worth_it and rung.ms + added_ms <= most_ms

        while True:
            noise = self._noise(rung.upgrades)
            base = rung = rung._replace(noise=sum(noise.values()))
            improved, put_off = set[_Tensor](), 0.0
            for offer in self._offers(base, noise, is_wanted, is_asked=is_asked):
                if rung.noise < base.noise / 2 or offer.bargain < _FAR_WORSE * put_off:
                    break
                joined = rung.upgrades.joined(offer.upgrade)
                if joined == rung.upgrades or not is_wanted(offer.gain, offer.ms):
                    continue
                if not improved.isdisjoint(offer.removed):
                    put_off = max(put_off, offer.bargain)
                    continue
                # A ladder that was asked for goes on to FP16 throughout, even by way of rungs that lose copies.
                gain = offer.gain - (0 if is_asked else self._cancelled_gain(rung.upgrades, offer))
                plan = joined.applied_to(self._plan)
                self._added_ms[offer.upgrade] = added_ms = estimated_ms(plan, self._options) - rung.ms
                if gain > 0 and is_wanted(gain, added_ms) and self._fits(plan):
                    improved.update(offer.removed)
                    yield (rung := Rung(joined, rung.ms + added_ms, rung.noise - gain))
            if rung is base:
                return

    def everything(self) -> Upgrades:
        return Upgrades(self._constraints.everything())

    def ms(self, upgrades: Upgrades) -> float:
        return upgrades.ms(self._plan, self._options)

    def _fits(self, upgraded: Plan) -> bool:
        """Whether the rules take every layer at a new or widened tensor, and the memory pools hold each part."""
        for part, shapes in zip(upgraded.dla_graphs, self._shapes, strict=True):
            graph, target = part.model.graph, Target(self._plan.jetpack, int8_policy(part))
            for node in graph:
                is_changed = any(dims(v) != shapes.get(name_of(v)) for v in (*activations(node), *node.outputs))
                if is_changed and verdict(node, target) != "yes":
                    return False
            if any(finding.rule in _FULL_POOLS for finding in judge_whole(graph, target, self._options)):
                return False
        return True

    def _cancelled_gain(self, now: Upgrades, offer: _Offer) -> float:
        """The noise that comes back to other tensors because the offer's FP16 layers take no copies."""
        if not (offer.upgrade.fp16 and now.copies):
            return 0.0
        total, after = 0.0, now.joined(offer.upgrade)
        for index, (splits, unsplit) in enumerate(self._channel_noise(now)):
            part, layers, copies = after.of_part(self._plan.dla_graphs[index], index)
            before, left = splits.noise(unsplit), Splits(restructured(part, layers), copies).noise(unsplit)
            total += sum(noise - before[name] for name, noise in left.items() if (index, name) not in offer.removed)
        return total

    def _channel_noise(self, upgrades: Upgrades) -> list[tuple[Splits, dict[str, Array]]]:
        """Each part's copies, and the noise that each channel would have without them."""
        found = []
        for index, (float_part, selector) in enumerate(zip(self._plan.dla_graphs, self._selectors, strict=True)):
            part, layers, copies = upgrades.of_part(float_part, index)
            part, key = restructured(part, layers), (index, part.fp16_layers, *layers)
            if key not in self._unsplit_noise:
                self._unsplit_noise[key] = selector.noise(part, self._method)
            found.append((Splits(part, copies), self._unsplit_noise[key]))
        return found

    def _noise(self, upgrades: Upgrades) -> _Noise:
        return {
            (index, name): noise
            for index, (splits, unsplit) in enumerate(self._channel_noise(upgrades))
            for name, noise in splits.noise(unsplit).items()
        }

    def _offers(
        self, base: Rung, noise: _Noise, is_wanted: Callable[[float, float], bool], *, is_asked: bool
    ) -> list[_Offer]:
        """The next upgrades, the best bargain first."""
        plain_ms = self.ms(plain := Upgrades(base.upgrades.fp16))

        def timed(found: Iterable[tuple[Upgrades, _Noise]]) -> list[_Offer]:
            offers = (_Offer(upgrade, removed, self._added_ms.get(upgrade, 0)) for upgrade, removed in found)
            wanted = (offer for offer in offers if offer.gain > 0 and is_wanted(offer.gain, offer.ms))
            largest = heapq.nlargest(_MOST_TIMED, wanted, key=lambda offer: offer.gain)
            for upgrade in (offer.upgrade for offer in largest if offer.upgrade not in self._added_ms):
                # A plainer plan is quicker to time. What is taken is timed again, with everything.
                before, before_ms = (base.upgrades, base.ms) if upgrade.copies else (plain, plain_ms)
                self._added_ms[upgrade] = self.ms(before.joined(upgrade)) - before_ms
            return [offer._replace(ms=self._added_ms[offer.upgrade]) for offer in largest]

        is_noisy = is_asked or base.noise > _NOISE_FOR_GATES
        offers = timed(self._restructurings(base.upgrades, noise, with_gates=is_noisy))
        # Copies would make a layer slower to restructure, so they wait for a restructuring that does most of their job.
        cured = {
            tensor
            for offer in offers
            if is_wanted(offer.gain, offer.ms)
            and offer.gain > _CURE * sum(noise.get(each, 0) for each in offer.removed)
            for tensor in offer.removed
        }
        if is_noisy:
            offers += timed(offer for offer in self._splits(base) if cured.isdisjoint(offer[1]))
        if is_asked or base.noise > _NOISE_FOR_FP16:
            offers += timed(self._unroundings(base.upgrades, noise))
        return sorted(offers, key=lambda offer: -offer.bargain)

    def _restructurings(self, now: Upgrades, noise: _Noise, *, with_gates: bool) -> Iterator[tuple[Upgrades, _Noise]]:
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

    def _splits(self, base: Rung) -> Iterator[tuple[Upgrades, _Noise]]:
        for index, (splits, unsplit) in enumerate(self._channel_noise(base.upgrades) if "cle" in self._method else ()):
            for copies, removed in splits.further(unsplit, _LEAST_SHARE_TO_SPLIT * base.noise):
                upgrade = Upgrades(copies=frozenset((index, *layer) for layer in copies.items()))
                yield upgrade, {(index, name): noise for name, noise in removed.items()}

    def _unroundings(self, now: Upgrades, noise: _Noise) -> Iterator[tuple[Upgrades, _Noise]]:
        left = {key: fp16 - now.fp16 for key, fp16 in self._unrounding.items() if key in noise and not fp16 <= now.fp16}
        for fp16 in dict.fromkeys(left.values()):
            yield Upgrades(fp16), {key: noise[key] for key, needed in left.items() if needed <= fp16}
