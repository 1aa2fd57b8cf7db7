"""What `check` answers, as data and as text."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dla_toolkit._util.arithmetic import two_digits
from dla_toolkit._util.options import option
from dla_toolkit._util.text import bytes_text, plural
from dla_toolkit.compiler.partition.obstacles import Obstacle
from dla_toolkit.compiler.rules import Finding, Verdict, limits
from dla_toolkit.compiler.rules.findings import findings_text, nodes_text
from dla_toolkit.compiler.timing.report import TimeRange
from dla_toolkit.loadable.layout import Precision
from dla_toolkit.loadable.manifest import Record

PREDICTION = "This is a prediction from NVIDIA's documents and users' logs. Only a build on the board decides."

MANY_LOADABLES = limits.LOADABLES.high // 4
_WORTH_NAMING = 0.2
"""Of the time of the costliest pattern."""
_MOST_LISTED = 4
_MOST_FINDING_LINES = 11


@dataclass(frozen=True)
class AppliedRewrite:
    """One kind of exact rewrite in a report, with the user's nodes that it changes."""

    what: str
    ops: list[str]
    nodes: list[str]


@dataclass(frozen=True)
class AppliedApproximation:
    """One function that is approximated, in so many `places`, by layers that take an estimated `ms` in all."""

    function: str
    bound: float
    """The most by which a result is off, for any input, before the DLA's own rounding."""
    precision: Precision
    places: int
    nodes: list[str]
    ms: float

    @property
    def line(self) -> str:
        error = f"off by at most {self.bound:.2g} for any input, which is under {self.precision.upper()}'s rounding"
        return f"{self.function} in {plural(self.places, 'place')}: {error}. Its layers take about {_ms(self.ms)}."


@dataclass(frozen=True, kw_only=True)
class CheckReport:
    """The prediction of whether a model fits. It is true unless the verdict is no.

    Where `needs_host` is set, the figures are those of the split, allowed or not.
    """

    verdict: Verdict
    dla_mac_fraction: float
    loadables: int
    findings: list[Finding]
    needs_host: bool
    host_allowed: bool
    fits_with_host: bool
    """Whether the verdict is other than no where the host is allowed."""
    poor_split: bool
    """Whether it takes over a quarter of a core's slots, or leaves over a tenth of the work to the host."""
    obstacles: list[Obstacle]
    host_parts: int
    host_layers: int
    crossing_bytes: int
    """Between the DLA and the host parts, for each run."""
    macs: int
    weight_bytes: int
    tensor_bytes: int
    rewrites: list[AppliedRewrite]
    approximations: list[AppliedApproximation]
    added_macs: int
    added_layers: int
    notes: list[str]
    as_is: bool
    target: str
    jetpack: str
    precision: Precision
    prediction: str = PREDICTION
    time: TimeRange | None = None
    """The estimate, for a model that fits after our rewrites, with the host if need be."""

    def __bool__(self) -> bool:
        return self.verdict != "no"

    def __str__(self) -> str:
        return self.text()

    def text(self, *, verbose: bool = False) -> str:
        """The answer on one screen or, with `verbose`, with every finding and rewrite."""
        blocks = [list(self._opening()), [f"{label:<11}{text}" for label, text in self._figures()]]
        if self.approximations:
            blocks.append(["Approximate rewrites:", *(f"  {each.line}" for each in self.approximations)])
        if verbose:
            return _joined([*blocks, *self._finding_blocks(self.findings), self._rewrite_block(), self.notes])
        # Where the host takes the refused layers, their patterns say enough.
        is_cured = self.needs_host and self.fits_with_host and not self.as_is
        shown = [finding for finding in self.findings if not is_cured or finding.verdict != "no"]
        if others := [each for each in self.obstacles if is_cured and each not in self._causes]:
            blocks.append(_shortened(["On the host:", *(f"  {_obstacle_line(each)}" for each in others)], _MOST_LISTED))
        blocks += [_shortened(block, _MOST_FINDING_LINES) for block in self._finding_blocks(shown)]
        return _joined([*blocks, self.notes])

    def _opening(self) -> Iterator[str]:
        basis, allow_host = f"For {self.target}. {self.prediction}", option("allow_host", True)
        lacks_option = self.needs_host and self.fits_with_host and not self.host_allowed
        if not (lacks_option or (self and self.poor_split)):
            yield f"Verdict: {self.verdict}. {self.answer}"
            yield from self.cause_lines
            yield basis
            return
        fits = "May fit" if any(finding.verdict == "uncertain" for finding in self.findings) else "Fits"
        fits += " as it is" * self.as_is
        yield f"{fits}{f' with {allow_host}' * lacks_option}{', but poorly' * self.poor_split}: {self._split}."
        yield from self.cause_lines
        yield from [f"Without {allow_host} the verdict is no."] * lacks_option
        yield basis

    @property
    def _causes(self) -> list[Obstacle]:
        if not self.poor_split:
            return []
        # Too many loadables are no fault of a slow decoding.
        found = [each for each in self.obstacles if each.cuts or self.loadables <= MANY_LOADABLES]
        return [each for each in found[:2] if each.host_ms >= _WORTH_NAMING * found[0].host_ms]

    @property
    def cause_lines(self) -> list[str]:
        """For a poor split, the one or two patterns behind it, and the slots that it takes."""
        lines = []
        for each in self._causes:
            lines += [
                f"  Cause: {_obstacle_line(each)}",
                f"    {each.reason[0].upper()}{each.reason[1:]}. {each.remedy}",
            ]
        slots = f"  The split takes {self.loadables} of a core's {limits.LOADABLES.high} slots for loadables."
        return lines + [slots] * (self.poor_split and self.loadables > 1)

    def _finding_blocks(self, findings: list[Finding]) -> Iterator[list[str]]:
        refusal_heading = "Left to the host:" if self and self.needs_host else "Refused:"
        for heading, verdict in ((refusal_heading, "no"), ("Uncertain:", "uncertain")):
            if grouped := findings_text(finding for finding in findings if finding.verdict == verdict):
                yield [heading, *grouped.split("\n")]

    def _rewrite_block(self) -> list[str]:
        lines = [f"  {', '.join(each.ops)}: {each.what} {nodes_text(each.nodes)}" for each in self.rewrites]
        return ["Exact rewrites:", *lines] if lines else []

    @property
    def _split(self) -> str:
        parts = f"{plural(self.loadables, 'loadable')} and {plural(self.host_parts, 'host part')}"
        return f"{parts}, with {self._share} of its multiply-accumulates on DLA"

    @property
    def answer(self) -> str:
        is_changed = self.rewrites or self.approximations or self.needs_host
        how = "after our rewrites" if is_changed and not self.as_is else "as it is"
        split, allow_host = self._split, option("allow_host", True)
        if any(finding.rule == limits.CUSTOM_OPERATOR.code for finding in self.findings):
            return f"The model has a custom operator, so it does not fit even with {allow_host}."
        if not self.loadables:
            return f"None of the model can run on DLA, so {allow_host} does not help."
        if self.has_next_to_nothing:
            what = "of the model as it is " * self.as_is
            return f"Next to nothing {what}would run on DLA, even with {allow_host}: {self._share} of the work."
        if self.needs_host and not self.host_allowed:
            return f"The model does not fit one loadable {how}. With {allow_host} it becomes {split}."
        if not self:
            return "The model does not fit."
        fits = "may fit" if self.verdict == "uncertain" else "fits"
        return f"The model {fits} as {split}." if self.needs_host else f"The model {fits} one loadable {how}."

    @property
    def has_next_to_nothing(self) -> bool:
        """Whether too little of the work is on DLA to be worth a loadable."""
        return any(finding.rule == limits.LITTLE_ON_DLA.code for finding in self.findings)

    @property
    def _share(self) -> str:
        """The DLA's share of the work, rounded down so that 100% means all."""
        return f"{math.floor(self.dla_mac_fraction * 10_000) / 100:g}%"

    def _figures(self) -> Iterator[tuple[str, str]]:
        yield "Work", f"{self.macs:,} multiply-accumulates, {self._share} on DLA"
        if self.time:
            yield "Time", self.time.line
        yield "Loadables", str(self.loadables)
        yield "Memory", f"about {bytes_text(self.weight_bytes)} of weights, {bytes_text(self.tensor_bytes)} of tensors"
        if self.host_parts:
            yield "Host", f"{plural(self.host_layers, 'layer')}; {bytes_text(self.crossing_bytes)} cross in each run"
        if self.rewrites or self.approximations:
            share = self.added_macs / max(self.macs, 1)
            yield "Rewrites", f"{self.added_macs:+,} multiply-accumulates ({share:+.2%}), {self.added_layers:+} layers"


def _obstacle_line(obstacle: Obstacle) -> str:
    places = f"in {len(obstacle.nodes)} places, first " * (len(obstacle.nodes) > 1) + f"at {obstacle.nodes[0]!r}"
    slots = f" and {plural(obstacle.cuts, 'more loadable')}" * bool(obstacle.cuts)
    return f"{obstacle.pattern} {places}: about {_ms(obstacle.host_ms)} of CPU time{slots}."


def _ms(ms: float) -> str:
    return f"{two_digits(ms):g} ms"


def _shortened(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most + 1 else [*lines[:most], f"  ... and {plural(len(lines) - most, 'more line')}."]


def _joined(blocks: list[list[str]]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks if block)


class FitRecord(Record, frozen=True, kw_only=True):
    """The part of a report that a prepared folder keeps."""

    verdict: Verdict
    dla_mac_fraction: float
    macs: int
    added_macs: int
    added_layers: int
    crossing_bytes: int
    rewrites: dict[str, list[str]]
    uncertain_rules: list[str]
    refused: dict[str, str]
    approximations: list[AppliedApproximation] = []

    @classmethod
    def of(cls, report: CheckReport) -> "FitRecord":
        figures = ("verdict", "dla_mac_fraction", "macs", "added_macs", "added_layers", "crossing_bytes")
        return cls(
            **{name: getattr(report, name) for name in figures},
            rewrites={rewrite.what: rewrite.nodes for rewrite in report.rewrites},
            approximations=report.approximations,
            uncertain_rules=sorted({finding.rule for finding in report.findings if finding.verdict == "uncertain"}),
            refused={finding.node: finding.rule for finding in report.findings if finding.verdict == "no"},
        )
