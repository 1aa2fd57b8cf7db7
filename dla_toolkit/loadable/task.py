"""What a model is for, and how to read its outputs. The manifest stores it as `interface.task`."""

import ast
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from dla_toolkit.errors import InputError

TaskKind = Literal["detect", "segment", "pose", "obb", "classify", "semantic", "embed", "dense"]
DETECTORS: tuple[TaskKind, ...] = ("detect", "segment", "pose", "obb")

CurveName = Literal["identity", "sigmoid", "exp", "sigmoid_squared"]
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Size = Annotated[int, msgspec.Meta(ge=1)]


class _Record(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Curve(_Record, frozen=True, kw_only=True):
    """`gain * function(x) + offset`."""

    function: CurveName = "identity"
    gain: float = 1.0
    offset: float = 0.0


class ChannelRun(_Record, frozen=True, kw_only=True):
    """Consecutive channels of an NCHW tensor. With gains, the head reads `value * gain + offset` for each."""

    tensor: str
    start: _Count
    stop: _Size
    gains: tuple[Annotated[float, msgspec.Meta(gt=0)], ...] = ()
    offsets: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.count < 1 or len(self.gains) not in (0, self.count) or len(self.offsets) != len(self.gains):
            raise InputError(f"the channels of {self.tensor!r} do not match their gains and offsets")

    @property
    def count(self) -> int:
        return self.stop - self.start


class HeadLevel(_Record, frozen=True, kw_only=True):
    """One grid of a detector's head, for one anchor. Each cell proposes an object.

    `extras` are mask coefficients, keypoints or an angle. `anchor` is the unit of the boxes' sizes, in pixels.
    """

    width: _Size
    height: _Size
    stride: _Size
    anchor: tuple[float, float] | None = None
    boxes: ChannelRun
    objectness: ChannelRun | None = None
    scores: ChannelRun
    extras: ChannelRun | None = None

    @property
    def runs(self) -> tuple[ChannelRun, ...]:
        """The runs of channels that, side by side, make a cell's values."""
        return tuple(run for run in (self.boxes, self.objectness, self.scores, self.extras) if run)


class Head(_Record, frozen=True, kw_only=True):
    """Where a detector's raw predictions lie, and the arithmetic that makes objects of them.

    With `centres` and `sizes`, a box is `(cell + centres(x)) * stride` and `anchor * sizes(x)`. Without, it is four
    distances from the cell's middle, each a number or a distribution over bins (DFL). Keypoints are read as centres
    are, by `extras`, which is also the curve of an angle.
    """

    levels: Annotated[tuple[HeadLevel, ...], msgspec.Meta(min_length=1)]
    scores: Literal["identity", "sigmoid"] = "sigmoid"
    centres: Curve | None = None
    sizes: Curve | None = None
    extras: Curve = Curve()

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(run.tensor for level in self.levels for run in level.runs))


class SelectionRule(_Record, frozen=True, kw_only=True):
    """How candidates become detections: those over `confidence`, less what NMS at `iou` removes, and at most `limit`.

    With `multi_label` a cell is a candidate for each class that passes, and not only for its best.
    """

    confidence: float = 0.0
    iou: float | None = None
    limit: _Size = 300
    multi_label: bool = False


class TaskSpec(_Record, frozen=True, kw_only=True):
    """A model's task. `outputs` are those that it reads: one, and for masks the prototypes too.

    A detector's output is a table with a box, any objectness, the classes' scores and any extras for each cell. If the
    graph `selects` by itself, it has a row of box, confidence, class and extras for each detection.
    """

    kind: TaskKind
    outputs: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    input_size: tuple[_Count, _Count] = (0, 0)
    """Width and height."""
    classes: _Count = 0
    names: tuple[str, ...] = ()
    channels_last: bool = False
    scores: Literal["probabilities", "logits", "labels"] = "probabilities"

    boxes: Literal["xywh", "xyxy", "fractions", "raw"] = "xywh"
    """Fractions are xywh, of the input's size. Raw boxes are still to be decoded, as `head` says."""
    objectness: bool = False
    keypoint_shape: tuple[_Size, _Size] | None = None
    selects: bool = False
    keeps_every_cell: bool = False
    """The graph selects only each cell's best class, as exports for DeepStream do, so NMS is still to come."""
    numbered_rows: _Count = 0
    """The batch's size, if as in YOLOv7 its detections share a table of picture number, box, class and confidence."""
    selection: SelectionRule | None = None
    """The graph's own, where ours is known to give the same."""
    head: Head | None = None
    """In the outputs of the model's last convolutions."""
    dla_head: Head | None = None
    """In the inputs of the last host part, whose place it can take."""

    @property
    def is_detector(self) -> bool:
        return self.kind in DETECTORS

    @property
    def class_names(self) -> dict[int, str]:
        """The name of each class. One that the model does not name goes by its number."""
        return dict(enumerate(self.names or map(str, range(self.classes))))

    def __str__(self) -> str:
        return f"{self.kind}, {self.classes} class{'es' * (self.classes > 1)}" if self.classes else self.kind


def stated_names(metadata: Mapping[str, str]) -> tuple[str, ...]:
    """The class names in a model's metadata, where YOLO's exporters write them as a Python dict or list."""
    try:
        names = ast.literal_eval(metadata.get("names", "[]"))
        by_number = {int(key): name for key, name in (names.items() if isinstance(names, dict) else enumerate(names))}
        return tuple(str(by_number[number]) for number in range(len(by_number)))
    except (KeyError, ValueError, SyntaxError, TypeError, RecursionError):
        return ()
