"""Finds out how a detector's tail decodes its head, by running it, and confirms the finding on other values.

The tail is what follows the last convolutions. Given channels that are each constant over their grid, most columns of
its table are a plain curve of one channel. That tells where everything lies, whichever operators the exporter chose.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dla_toolkit.loadable.task import ChannelRun, Curve, CurveName, Head, HeadLevel, TaskKind, TaskSpec
from dla_toolkit.tasks.cells import FUNCTIONS, HeadDecoder
from dla_toolkit.tasks.decoding import Columns, candidates, table_of
from dla_toolkit.types import Array, Shape

Tail = Callable[[Mapping[str, Array]], Array]
"""From a head's NCHW tensors to the table of its cells."""

_PROBES = 10
_LEAST_FIT = 1 - 1e-7
"""Of the squared correlation. By chance, ten random values reach it less than once in 10^25 tries."""
_MOST_LEVELS = 24


class _Source(NamedTuple):
    """A column of the table as a curve of one channel."""

    tensor: str
    channel: int
    curve: Curve


class UnlikeHeadError(Exception):
    """A tail has the parts of a head that we know, but its arithmetic is another."""


class _UnknownHeadError(Exception):
    pass


def identify(
    tail: Tail, shapes: Mapping[str, Shape], output: str, input_size: tuple[int, int], prototypes: Mapping[str, Shape]
) -> TaskSpec | None:
    """The detector that this tail ends, or None if it shows no head. `prototypes` are the other outputs."""
    if not shapes or any(len(shape) != 4 for shape in shapes.values()):
        return None
    random = np.random.default_rng(0)
    channels = [(name, channel) for name, shape in shapes.items() for channel in range(shape[1])]
    probes = random.uniform(-2, 2, (_PROBES, len(channels))).astype(np.float32)
    parts = np.split(probes, np.cumsum([shape[1] for shape in shapes.values()])[:-1], axis=1)
    starts: dict[bool, Array] = {}
    rows: dict[bool, list[Array]] = {False: [], True: []}
    for probe in zip(*parts, strict=True):
        feeds = zip(shapes.items(), probe, strict=True)
        table = tail({name: np.broadcast_to(x[:, None, None], shape).copy() for (name, shape), x in feeds})
        if table.ndim != 3 or min(table.shape[1:]) < 5:
            return None
        for channels_last, cells in ((False, table[0].T), (True, table[0])):
            if channels_last not in starts:
                starts[channels_last] = _level_starts(cells)
            rows[channels_last].append(cells[starts[channels_last][:_MOST_LEVELS]])
    for channels_last in (False, True):
        columns = np.stack(rows[channels_last], axis=1)
        if len(starts[channels_last]) > _MOST_LEVELS or columns.shape[2] > len(channels) + 1:
            continue  # Those are not its columns, but its cells.
        sources = [_sources(level, probes, channels) for level in columns]
        base = TaskSpec(kind="detect", outputs=(output,), input_size=input_size, channels_last=channels_last)
        try:
            guesses = list(_hypotheses(base, sources, shapes, prototypes, bool((columns[..., 4] == 1).all())))
        except _UnknownHeadError:
            continue
        tensors = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        table = tail(tensors)
        if confirmed := next((task for task in guesses if _agrees(task, tensors, table)), None):
            return confirmed
        raise UnlikeHeadError
    return None


def _level_starts(cells: Array) -> Array:
    """The first cell of each level, which is where the first score changes. An objectness of 1 is no score."""
    score = cells[:, 5 if cells.shape[1] > 5 and (cells[:, 4] == 1).all() else 4]
    return np.flatnonzero(np.concatenate([[True], ~np.isclose(score[1:], score[:-1], rtol=0, atol=1e-6)]))


def _sources(columns: Array, probes: Array, channels: list[tuple[str, int]]) -> list[_Source | None]:
    """For each column of a level's first cell, over the probes, the channel that it follows, if there is one."""
    found: list[_Source | None] = [None] * columns.shape[1]
    y = np.nan_to_num(columns, posinf=0, neginf=0).astype(np.float64)
    spread_y = y - y.mean(axis=0)
    for name, function in FUNCTIONS.items():
        x = function(probes.astype(np.float64))
        spread_x = x - x.mean(axis=0)
        products, squares = spread_y.T @ spread_x, np.square(spread_x).sum(axis=0)
        explained = np.square(products) / squares
        for column in np.flatnonzero(explained.max(axis=1) > _LEAST_FIT * np.square(spread_y).sum(axis=0)):
            best = explained[column].argmax()
            gain = products[column, best] / squares[best]
            offset = y[:, column].mean() - gain * x[:, best].mean()
            tensor, channel = channels[best]
            found[column] = _Source(tensor, channel, Curve(function=name, gain=float(gain), offset=float(offset)))
    return found


def _hypotheses(
    base: TaskSpec,
    sources: list[list[_Source | None]],
    shapes: Mapping[str, Shape],
    prototypes: Mapping[str, Shape],
    has_idle_objectness: bool,
) -> Iterator[TaskSpec]:
    """What the columns' sources suggest. Nothing here is believed until `_agrees`."""
    first = sources[0]
    has_centres = all(source and source.curve.gain > 0 for source in first[:4])
    start = 4 + (has_centres or has_idle_objectness)
    classes = _count_scores(first[start:])
    levels = tuple(_level(each, shapes, base.input_size, has_centres, start, start + classes) for each in sources)
    stride, extras = levels[0].stride, [_known(source) for source in first[start + classes :]]
    scores = _known(first[start]).curve.function
    head = Head(levels=levels, scores="sigmoid" if scores == "sigmoid" else "identity")
    task = replace(base, classes=classes, objectness=start > 4)
    if has_centres:
        centre, size = _known(first[0]).curve, _known(first[2]).curve
        if _is_unchanged(centre, "identity") and _is_unchanged(size, "identity"):
            yield _undecoded(task, head)
            return
        sizes = Curve(function=size.function, gain=_size_gain(size))
        head = replace(head, centres=_in_cells(centre, stride), sizes=sizes)
    masks = [name for name, shape in prototypes.items() if len(shape) == 4 and shape[1] == len(extras)]
    kind: TaskKind = "segment" if masks else "obb" if len(extras) == 1 else "pose" if extras else "detect"
    if kind == "pose":
        sides = 3 if len(extras) > 2 and extras[2].curve.function == "sigmoid" else 2
        _require(len(extras) % sides == 0)
        task = replace(task, keypoint_shape=(len(extras) // sides, sides))
    if kind in ("pose", "obb"):
        head = replace(head, extras=_in_cells(extras[0].curve, stride if kind == "pose" else 1))
    task = replace(task, kind=kind, outputs=(*task.outputs, *masks[:1]), head=head)
    yield task
    yield replace(task, boxes="xyxy")


def _undecoded(task: TaskSpec, head: Head) -> TaskSpec:
    """The task of a YOLOX, which leaves its boxes raw, so that no arithmetic can confirm them.

    Its mark is a decoupled head on grids that halve: a convolution each for box, objectness and classes.
    """
    strides = [level.stride for level in head.levels]
    _require(task.channels_last and len(strides) > 1 and all(b == 2 * a for a, b in itertools.pairwise(strides)))
    _require(len(head.tensors) == 3 * len(strides) and not head.levels[0].extras)
    levels = tuple(replace(level, anchor=(level.stride, level.stride)) for level in head.levels)
    return replace(task, boxes="raw", head=replace(head, levels=levels, centres=Curve(), sizes=Curve(function="exp")))


def _count_scores(sources: list[_Source | None]) -> int:
    first = _known(sources[0] if sources else None)

    def is_score(place: int) -> bool:
        source = sources[place]
        follows = source is not None and (source.tensor, source.channel) == (first.tensor, first.channel + place)
        return follows and _is_unchanged(_known(source).curve, first.curve.function)

    count = len(list(itertools.takewhile(is_score, range(len(sources)))))
    _require(count > 0)
    return count


def _level(
    sources: list[_Source | None],
    shapes: Mapping[str, Shape],
    input_size: tuple[int, int],
    has_centres: bool,
    start: int,
    stop: int,
) -> HeadLevel:
    def run(some: list[_Source | None]) -> ChannelRun:
        return _run([_known(source)[:2] for source in some])

    scores, extras = run(sources[start:stop]), run(sources[stop:]) if sources[stop:] else None
    grid = shapes[scores.tensor][2:]
    objectness = anchor = None
    if has_centres:
        boxes, objectness = run(sources[:4]), run(sources[4:5])
        width, height = (round(size.gain / _size_gain(size), 4) for size in (_known(s).curve for s in sources[2:4]))
        anchor = width, height
    else:  # Distances are mixed, so they follow no one channel. They are the channels of this grid that are left.
        used = {source[:2] for source in sources[start:] if source}
        on_grid = (
            (name, channel) for name, shape in shapes.items() if shape[2:] == grid for channel in range(shape[1])
        )
        boxes = _run([place for place in on_grid if place not in used])
    level = HeadLevel(
        width=grid[1],
        height=grid[0],
        stride=max(1, round(input_size[0] / grid[1])),
        anchor=anchor,
        boxes=boxes,
        objectness=objectness,
        scores=scores,
        extras=extras,
    )
    _require(boxes.count % 4 == 0 and all(shapes[each.tensor][2:] == grid for each in level.runs))
    return level


def _run(channels: list[tuple[str, int]]) -> ChannelRun:
    _require(bool(channels))
    tensor, start = channels[0]
    _require(channels == [(tensor, start + place) for place in range(len(channels))])
    return ChannelRun(tensor=tensor, start=start, stop=start + len(channels))


def _size_gain(size: Curve) -> float:
    """The part of a size's gain that is not its anchor. YOLOv5 squares twice the Sigmoid."""
    return 4.0 if size.function == "sigmoid_squared" else 1.0


def _in_cells(curve: Curve, stride: int) -> Curve:
    gain, offset = (round(value / stride, 5) + 0.0 for value in (curve.gain, curve.offset))
    return replace(curve, gain=gain, offset=offset)


def _is_unchanged(curve: Curve, function: CurveName) -> bool:
    return curve.function == function and abs(curve.gain - 1) + abs(curve.offset) < 1e-4


def _known(source: _Source | None) -> _Source:
    if source is None:
        raise _UnknownHeadError
    return source


def _require(condition: bool) -> None:
    if not condition:
        raise _UnknownHeadError


def _agrees(task: TaskSpec, tensors: Mapping[str, Array], table: Array) -> bool:
    """Whether our decoder makes, of every cell, what the tail made."""
    assert task.head is not None
    head, outputs = HeadDecoder(task.head, task.kind, task.keypoint_shape), {task.outputs[0]: table[:1]}
    rows = table_of(task, outputs)[0]
    if len(rows) != len(head) or len({level.boxes.count for level in task.head.levels}) > 1:
        return False
    number, values = head.read(tensors)
    boxes, extras = head.decode(number, values[:, head.boxes], values[:, head.extras])
    scores = head.probability(values[:, head.scores])
    if head.objectness is not None:
        scores = scores * head.probability(values[:, head.objectness, None])
    (their_boxes,), (their_scores,) = candidates(task, outputs)
    pairs = (boxes, their_boxes), (scores, their_scores), (extras, rows[:, Columns.of(task).extras])
    return all(np.allclose(ours, theirs, rtol=1e-4, atol=2e-3) for ours, theirs in pairs)
