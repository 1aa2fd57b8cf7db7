"""The result of `evaluate`: its figures, the answer that they give, and both as text."""

import builtins
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from dla_toolkit._util.text import device_text, plural
from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.loadable.task import TaskKind, TaskSpec
from dla_toolkit.tasks.metrics import DetectionTally, Score, TaskTally
from dla_toolkit.tasks.metrics.bootstrap import ConfidenceInterval
from dla_toolkit.tasks.metrics.changes import Changes
from dla_toolkit.tasks.metrics.tally import AGREEMENT, FEWEST_SAMPLES

Conclusion = Literal["good", "worse", "shifted", "unsure", "silent"]

_MAX_DROP = {"dense": 3.0, "embed": 0.5}  # For agreement. Otherwise it is one point.
_MOST_NET_CHANGE = 0.1
_MOST_SHIFT = 0.02
_LEAST_VARIANCE_KEPT = 99.0  # Detectors lose points of mAP with less, so an unknown head may too.
_HOPELESS_SCORE = 1.0
_BEYOND_DOUBT = 10  # Times the loss that is allowed.
_SLIGHT_HARM = 0.75  # Just above that of losing a class's only detection.
_CLASSES_SHOWN = 5
_BY_DEGREES = "A point of agreement is about a point of {}; labels would give that itself."
_MEANING = {
    "classify": _BY_DEGREES.format("top-1"),
    "semantic": "Agreement is by expected mIoU. Labels often show a smaller loss, since they find both models wrong.",
    "embed": "Agreement is 100 times the mean cosine between the two models' embeddings.",
    "dense": "Agreement is 100 less the mean error, in percent of the float output's range.",
}


class RanOn(NamedTuple):
    """Where the loadable ran."""

    device: str
    core: int
    mode: str


@dataclass(frozen=True)
class Figure:
    """A metric of both models, from 0 to 100. `interval` holds `difference` with 95% chance."""

    metric: str
    float: builtins.float
    loadable: builtins.float
    difference: builtins.float
    interval: ConfidenceInterval

    @classmethod
    def of(cls, score: Score) -> "Figure":
        return Figure(score.metric, score.float, score.other, score.difference, score.interval)


@dataclass(frozen=True)
class ClassFigure:
    """The task's metric on one class, which has so many `labels`."""

    class_id: int
    name: str
    labels: int
    float: builtins.float
    loadable: builtins.float


@dataclass(frozen=True)
class Evaluation(Figure):
    """The result of `evaluate`, true if its `verdict` is "good". `classes` starts with those that lose most."""

    task: TaskKind
    verdict: Conclusion
    answer: str
    max_drop: builtins.float
    samples: int
    others: list[Figure]
    detections: Changes | None
    classes: list[ClassFigure]
    device: str
    core: int
    mode: str
    changed_most: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.verdict == "good"

    def sections(self) -> Iterator[tuple[str, list[list[str]]]]:
        """Sentences, each with the table that follows it, whose first row is its header."""
        yield self.answer, [] if self.verdict == "silent" and self.metric == AGREEMENT else self._figure_table()
        if self.metric == AGREEMENT and self.verdict != "silent":
            yield _MEANING.get(self.task, _BY_DEGREES.format("mAP")), []
        if self.detections and self.detections.found:
            yield _changes_text(self.detections), []
        if len(table := self._class_table()) > 1:
            yield "The classes that suffer most:", table
        yield f"The loadable ran on {device_text(self.device, self.core, self.mode)}.", []

    def _figure_table(self) -> list[list[str]]:
        rows = [
            [f.metric, f"{f.float:.2f}", f"{f.loadable:.2f}", _signed(f.difference), _span_text(f.interval)]
            for f in (self, *self.others)
        ]
        return [["metric", "float", "loadable", "difference", "95% interval"], *rows]

    def _class_table(self) -> list[list[str]]:
        if not self.detections:
            worse = [each for each in self.classes if each.loadable < each.float - self.max_drop and each.labels > 1]
            rows = [[each.name, str(each.labels), f"{each.float:.1f}", f"{each.loadable:.1f}"] for each in worse]
            return [["class", "pictures", f"float {self.metric}", "loadable"], *rows[:_CLASSES_SHOWN]]
        scores = {each.class_id: [f"{each.float:.1f}", f"{each.loadable:.1f}"] for each in self.classes}
        table = [["class", "found", "lost", "gained", "confidence", *(["float AP", "loadable AP"] if scores else [])]]
        for each in [each for each in self.detections.classes if each.harm > _SLIGHT_HARM][:_CLASSES_SHOWN]:
            counts = [*map(str, (each.found, each.lost, each.gained)), _signed(each.confidence_shift, 3)]
            table.append([each.name, *counts, *scores.get(each.class_id, ["", ""] if scores else [])])
        return table


def conclude(
    tally: TaskTally[Any], task: TaskSpec | None, preprocess: Preprocess | None, max_drop: float | None, ran_on: RanOn
) -> Evaluation:
    kind, names = task.kind if task else "dense", task.class_names if task else {}
    main, *others = map(Figure.of, tally.scores())
    if max_drop is None:
        max_drop = 1.0 if tally.is_labelled else _MAX_DROP.get(kind, 1.0)
    changes = tally.changes() if isinstance(tally, DetectionTally) else None
    classes = [
        ClassFigure(each.class_id, names.get(each.class_id, str(each.class_id)), each.labels, each.float, each.other)
        for each in tally.class_scores()
    ]
    classes.sort(key=lambda each: (each.loadable - each.float) * math.sqrt(each.labels))
    if doubt := _doubt_of_float(tally, main, changes):
        steps = (
            f"Pictures become its input by: {preprocess}." if preprocess else "It was given your arrays as they are."
        )
        verdict: Conclusion = "silent"
        answer = f"Cannot tell: {doubt}. {steps} Check that preprocessing against what it was trained with."
    else:
        verdict, answer = _judge(tally, main, changes, max_drop)
    if verdict == "unsure" and tally.is_labelled and not tally.has_too_few and kind not in ("embed", "semantic"):
        agreement = next(each for each in others if each.metric == AGREEMENT)
        answer += f" Agreement, which varies less, puts the loss at about {abs(agreement.difference):.1f}."
    if task is None and verdict == "good" and (kept := others[0]).loadable < _LEAST_VARIANCE_KEPT:
        verdict = "unsure"
        answer = f"Cannot tell: the mean error is small, but the {kept.metric} is only {kept.loadable:.0f}%."
    if task is None:
        answer += " The model's head is not one that we know, so its outputs were compared as plain tensors."
    return Evaluation(
        **vars(main),
        task=kind,
        verdict=verdict,
        answer=answer,
        max_drop=max_drop,
        samples=tally.samples,
        others=others,
        detections=changes,
        classes=classes,
        **ran_on._asdict(),
    )


def _doubt_of_float(tally: TaskTally[Any], main: Figure, changes: Changes | None) -> str | None:
    if tally.is_silent:
        found = f"nothing at a confidence of {changes.confidence:g}" if changes else "only one class"
        return f"the float model itself finds {found} in {plural(tally.samples, 'sample')}"
    if main.float < _HOPELESS_SCORE:
        return (
            f"the float model itself has a {main.metric} of only {main.float:.2f}, so either the labels number the "
            "classes otherwise or its preprocessing is wrong"
        )
    return None


def _judge(tally: TaskTally[Any], main: Figure, changes: Changes | None, max_drop: float) -> tuple[Conclusion, str]:
    (low, high), samples = main.interval, plural(tally.samples, "sample")
    verb = "gains" if round(main.difference, 2) > 0 else "loses"
    figure = f"the loadable {verb} {abs(main.difference):.2f} points of {main.metric} on {samples}"
    allowed = f"the {max_drop:g} allowed"
    if high < -max_drop * (_BEYOND_DOUBT if tally.has_too_few else 1):
        return "worse", f"Worse: {figure}, which is more than {allowed}."
    if tally.has_too_few:
        few = "that is"
        if changes and tally.samples >= FEWEST_SAMPLES:
            few = f"the float model's {changes.found} detections (if it should find more, check the preprocessing) are"
        return "unsure", f"Cannot tell: {figure}, but {few} too few to trust. Give {FEWEST_SAMPLES} or more."
    if changes and _is_shifted(changes):
        before, after = changes.found, changes.found - changes.lost + changes.gained
        return "shifted", (
            f"Shifted: {figure}. It finds {after} objects at a confidence of {changes.confidence:g} where the "
            f"float model finds {before}, and its confidences move by {changes.confidence_shift:+.3f}."
        )
    if low >= -max_drop:
        return "good", f"Good: {figure}, and is within {allowed} over the whole interval."
    # The interval narrows as the root of the number of samples.
    reach = main.difference - low if main.difference > -max_drop else high - main.difference
    needed = tally.samples * (reach / max(abs(main.difference + max_drop), reach / 10)) ** 2
    rounded = math.ceil(needed / (step := 10 ** int(math.log10(needed)))) * step
    return "unsure", (
        f"Cannot tell: {figure}, but these are too few to say on which side of {allowed} it lies. "
        f"That would take about {rounded:,}."
    )


def _is_shifted(changes: Changes) -> bool:
    """Whether the confidences, or the number of detections, have moved. mAP would miss that: it only ranks."""
    low, high = changes.confidence_shift_interval
    net = abs(changes.lost - changes.gained)
    is_beyond_chance = net > 2 * math.sqrt(changes.lost + changes.gained)
    return high < -_MOST_SHIFT or low > _MOST_SHIFT or (is_beyond_chance and net > _MOST_NET_CHANGE * changes.found)


def _changes_text(changes: Changes) -> str:
    def share(count: int, span: ConfidenceInterval) -> str:
        return f"{count} ({100 * count / changes.found:.1f}%; {span[0]:.1f} to {span[1]:.1f})"

    return (
        f"At a confidence of {changes.confidence:g} the float model has {plural(changes.found, 'detection')}. The "
        f"loadable loses {share(changes.lost, changes.lost_interval)} and gains "
        f"{share(changes.gained, changes.gained_interval)}. Their confidence shifts by "
        f"{_signed(changes.confidence_shift, 3)} ({_span_text(changes.confidence_shift_interval, 3)})."
    )


def _signed(value: float, digits: int = 2) -> str:
    return f"{round(value, digits) + 0.0:+.{digits}f}"  # Adding zero clears the sign of -0.


def _span_text(span: ConfidenceInterval, digits: int = 2) -> str:
    return " to ".join(_signed(end, digits) for end in span)
