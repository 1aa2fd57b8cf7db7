"""The manifest: a model's interface, its parts in running order, and how it was built. See docs/manifest.md."""

import math
from typing import Any, Literal

import msgspec
import numpy as np

from dla_toolkit._util.text import names_text
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.layout import Format, Layout, Nchw, Precision, check_format
from dla_toolkit.loadable.preprocess import FrameKind, Preprocess
from dla_toolkit.loadable.task import TaskSpec
from dla_toolkit.types import Array, DynamicShape

FORMAT_VERSION = 2
"""Of manifests and plan.json. A new field with a default needs no new version; anything else needs a migration."""

BackendName = Literal["tensorrt", "virtual"]
DtypeName = Literal[
    "float16", "float32", "float64", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"
]
CalibrationMethod = Literal["imported", "max", "mse", "cle", "cle+restructuring", "sparing cle"]
WeightMethod = Literal["nearest", "gptq", "reconstruction"]

NCHW_AXES = (0, 1, 2, 3)
NHWC_AXES = (0, 2, 3, 1)


class Record(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base of what we store as JSON."""


class Tensor(Record, frozen=True, kw_only=True, omit_defaults=True):
    """An input or output as the original model has it. A dimension that depends on the data is None."""

    name: str
    shape: DynamicShape
    dtype: DtypeName
    test_value: float | None = None
    """What synthetic data must fill this input with, because it chooses a branch and only one suits the shapes."""


class Binding(Record, frozen=True, kw_only=True):
    """Joins an array of the program to a tensor of a loadable: `array == tensor.transpose(axes).reshape(shape)`."""

    name: str
    shape: tuple[int, ...]
    dtype: DtypeName
    nchw: Nchw
    axes: tuple[int, int, int, int] = NCHW_AXES
    format: Format = "chw16"
    precision: Precision = "fp16"
    scale: float | None = None
    device_name: str = ""
    """The tensor's name in the loadable, where cuDLA could not report `name` whole."""

    def __post_init__(self) -> None:
        check_format(self.format, self.precision)
        if sorted(self.axes) != [0, 1, 2, 3] or min(self.nchw + self.shape) < 1:
            raise InputError(f"Tensor {self.name!r} has impossible axes {self.axes} or shape {self.shape}.")
        if math.prod(self.shape) != math.prod(self.nchw):
            raise InputError(f"Tensor {self.name!r} cannot be both {self.shape} and {self.nchw}.")
        if self.scale is not None:
            check_scale(self.name, self.scale)

    @property
    def layout(self) -> Layout:
        return Layout.of(self.format, self.precision, self.nchw)

    @property
    def is_nchw(self) -> bool:
        """Whether the array is the DLA's tensor as it is, with no reshaping."""
        return self.shape == self.nchw and self.axes == NCHW_AXES

    def to_nchw(self, array: Array) -> Array:
        """The array as the DLA's tensor: a view, if the array is contiguous."""
        return array.reshape([self.nchw[axis] for axis in self.axes]).transpose(np.argsort(self.axes))

    def from_nchw(self, tensor: Array) -> Array:
        return tensor.transpose(self.axes).reshape(self.shape)


class DlaPart(Record, frozen=True, kw_only=True, tag="dla", tag_field="kind"):
    """One loadable, and the arrays that it takes and gives."""

    file: str
    sha256: str
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]


class HostPart(Record, frozen=True, kw_only=True, tag="host", tag_field="kind"):
    """An ONNX file, which takes and gives the program's arrays as they are."""

    file: str
    sha256: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Interface(Record, frozen=True, kw_only=True):
    """The model as its caller sees it. With `image_input`, the first input arrives as uint8 (N)HWC frames."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    preprocess: Preprocess | None = None
    image_input: FrameKind | None = None
    metadata: dict[str, str] = {}
    preprocess_is_implied: bool = False
    """By the metadata. The user did not state it, so their own float arrays are not held to it."""
    task: TaskSpec | None = None


class Workaround(Record, frozen=True, kw_only=True):
    """What a build changed because TensorRT refused its first form. `part` is an index into the manifest's parts."""

    form: str
    text: str
    part: int | None = None
    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.text} ({names_text(self.names)})"


class BuildInfo(Record, frozen=True, kw_only=True):
    """How and where a loadable was built. `model` is None for the built-in sample."""

    target: BackendName
    precision: Precision
    toolkit: str
    model: str | None
    command: str
    jetpack: str
    chip: str | None = None
    l4t: str | None = None
    tensorrt: str | None = None
    workarounds: tuple[Workaround, ...] = ()


class MethodTrial(Record, frozen=True, kw_only=True):
    """A pair of methods that the quantizer tried, and their SQNR on the held-out samples."""

    calibration: CalibrationMethod
    weights: WeightMethod | Literal["float"]
    sqnr_db: float | None


class TaskFigure(Record, frozen=True, kw_only=True):
    """The points of the task's metric that INT8 loses, by its agreement with the float model, and a 95% interval."""

    samples: int
    is_held_out: bool
    has_too_few: bool
    drop: float
    interval: tuple[float, float]
    found: int | None
    """For a detector: the float model's detections, those of them that are lost, and the shift in their confidence."""
    lost: int | None
    confidence_shift: float | None


class TradePoint(Record, frozen=True, kw_only=True):
    """A build that was tried for `max_drop` or `max_ms`: its estimated time, its loss, and its counts of layers."""

    ms: float
    drop: float
    restructured_layers: int
    fp16_layers: int
    split_layers: int = 0


class Int8Record(Record, frozen=True, kw_only=True):
    """What the quantizer chose, for people to read. The details are in the RecipeFile."""

    calibration: CalibrationMethod
    weights: WeightMethod
    samples: int
    held_out_samples: int
    trials: tuple[MethodTrial, ...]
    fp16_layers: list[str]
    fp16_work_fraction: float
    restructured_layers: list[str]
    scores: dict[str, float | None]
    recipes_sha256: str
    ms: float | None = None
    plain_ms: float | None = None
    """The estimated time of this build, and of one with every layer in INT8 as it was."""
    trade: tuple[TradePoint, ...] = ()
    figure: TaskFigure | None = None
    silent_classes: tuple[str, ...] = ()
    silent_outputs: tuple[str, ...] = ()
    split_layers: tuple[str, ...] = ()
    """The convolutions that store some of their channels more than once."""


class OutputRescaling(Record, frozen=True, kw_only=True):
    """For each channel of a DLA part's output, the host makes `stored * gain + offset` of it."""

    gains: tuple[float, ...]
    offsets: tuple[float, ...]


class Recipe(Record, frozen=True, kw_only=True):
    """All that was chosen for one DLA part but its weights, by the float part's names. See docs/manifest.md."""

    fp16_layers: tuple[str, ...]
    fp16_io: tuple[str, ...]
    restructured_layers: tuple[str, ...]
    factor_levels: dict[str, bytes]
    scales: dict[str, float]
    activation_shifts: dict[str, float]
    fuse_conv_add: bool
    fp16_gates: bool = True
    """Whether a restructured SiLU runs in FP16."""
    output_rescalings: dict[str, OutputRescaling] = {}
    channel_copies: dict[str, bytes] = {}
    """By a convolution's name, how often each of its output channels is stored."""


class RecipeFile(Record, frozen=True, kw_only=True):
    """The side file of an INT8 build: what makes its quantized plan again from the model. Running does not need it."""

    options: dict[str, Any]
    recipes: list[Recipe]
    calibration_cache: dict[str, float]

    @classmethod
    def from_bytes(cls, content: bytes) -> "RecipeFile":
        try:
            return msgspec.json.decode(content, type=cls)
        except msgspec.DecodeError as error:
            raise InputError(f"The INT8 recipes are not valid: {error}. Build again.") from error


class TensorAccuracy(Record, frozen=True, kw_only=True):
    """How near the simulation came to the float model in one tensor, over the samples, and by what measure."""

    working_range: float
    median_db: float
    worst_db: float
    role: Literal["decisive", "inner", "selected"]
    """Whether the user reads it, or it lies before such a tensor, or after a selection such as NMS."""


class Accuracy(Record, frozen=True, kw_only=True):
    """What a build's simulation showed. A `fault` says why it is broken, and is stored only with `accept_loss`."""

    samples: int
    is_synthetic: bool
    tensors: dict[str, TensorAccuracy]
    fault: str | None

    @property
    def working_ranges(self) -> dict[str, float]:
        return {name: tensor.working_range for name, tensor in self.tensors.items()}


class Manifest(Record, frozen=True, kw_only=True):
    """The JSON file beside a loadable, which tells how to run it."""

    format_version: int = FORMAT_VERSION
    interface: Interface
    parts: tuple[DlaPart | HostPart, ...]
    build: BuildInfo
    examples_sha256: str | None = None
    accuracy: Accuracy | None = None
    int8: Int8Record | None = None
    hardware_layers: tuple[str, ...] = ()
    """What `estimate` needs: a line of work for each."""

    def __post_init__(self) -> None:
        check_wiring(self.interface, self.parts)


def check_wiring(interface: Interface, parts: tuple[DlaPart | HostPart, ...]) -> None:
    """Checks that every tensor is made before it is used, with one shape, and that INT8 ones have scales."""
    shapes = {tensor.name: tensor.shape for tensor in interface.inputs + interface.outputs}
    made = {tensor.name for tensor in interface.inputs}

    def require(names: list[str]) -> None:
        if missing := [name for name in names if name not in made]:
            raise InputError(f"no earlier part makes tensor {missing[0]!r}")

    for part in parts:
        if isinstance(part, HostPart):
            require(list(part.inputs))
            made.update(part.outputs)
            continue
        require([binding.name for binding in part.inputs])
        made.update(binding.name for binding in part.outputs)
        for binding in part.inputs + part.outputs:
            if shapes.setdefault(binding.name, binding.shape) != binding.shape:
                raise InputError(f"tensor {binding.name!r} is both {shapes[binding.name]} and {binding.shape}")
            if (binding.precision == "int8") != (binding.scale is not None):
                raise InputError(f"tensor {binding.name!r} must have a scale if it is INT8, and none otherwise")
    require([tensor.name for tensor in interface.outputs])
    if not any(isinstance(part, DlaPart) for part in parts):
        raise InputError("no part runs on DLA")
    if interface.image_input and not interface.preprocess:
        raise InputError("image_input needs a preprocess entry")


def check_scale(name: str, scale: float) -> None:
    """Refuses an INT8 scale unless float32 holds both it and its inverse, by which packing multiplies."""
    limits = np.finfo(np.float32)
    if not float(limits.tiny) <= scale <= 1 / float(limits.tiny):
        raise InputError(f"The INT8 scale of tensor {name!r} is {scale}; it must be positive and finite.")
