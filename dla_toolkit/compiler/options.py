"""The model options, validated together before any work starts."""

import glob
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, cast, get_args

import msgspec

from dla_toolkit._util.files import StrPath, is_path, shown_path
from dla_toolkit._util.options import PYTHON_ONLY, flag, option, option_name
from dla_toolkit._util.values import Decibels, check_choice, check_metric, from_keywords, plain
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.layout import BLOCKED_FORMAT, Format, Precision, check_format
from dla_toolkit.loadable.preprocess import FrameKind, Preprocess, Resize
from dla_toolkit.loadable.task import TaskKind
from dla_toolkit.types import Array

Metric = Callable[[Callable[..., Any]], float]
"""Scores a model, higher being better. It is given a function that behaves as `Context.submit` does."""
LayerPrecision = Literal["fp16", "int8", "fp32"]
"""An FP32 layer runs on the host."""
TargetName = Literal["auto", "tensorrt", "virtual"]

DEFAULT_POOL_BYTES = {"sram": 1 << 20, "local_dram": 1 << 30, "global_dram": 512 << 20}
BOARD_OPTIONS = {*DEFAULT_POOL_BYTES, "sparse", "no_check"}
"""They steer only the backend, so a prepared folder leaves them open."""
INT8_OPTIONS = ("calibration_cache", "max_drop", "max_ms", "min_sqnr", "min_metric")

MIN_POOL_BYTES = 4096
_PREPROCESS_FIELDS = Preprocess.__struct_fields__


class IoFormat(NamedTuple):
    """The memory format and the type of an input or output."""

    format: Format
    precision: Precision


class ModelKeywords(TypedDict, total=False):
    """The fields of ModelOptions, as callers may give them. None means the default."""

    precision: Precision | None
    layer_precision: Mapping[str, LayerPrecision] | Sequence[str] | None
    input_format: str | None
    output_format: str | None
    shape: Mapping[str, Sequence[int]] | Sequence[str] | None
    outputs: Sequence[str] | None
    allow_host: bool | None
    jetpack: str | None
    no_check: bool | None
    average_by_conv: bool | None
    speedups: bool | None
    exact: bool | None
    sram: int | None
    local_dram: int | None
    global_dram: int | None
    sparse: bool | None
    accept_loss: bool | None
    store_examples: bool | None
    calibration_data: StrPath | Iterable[Any] | None
    calibration_cache: StrPath | None
    repair: bool | None
    fuse_conv_add: bool | None
    max_drop: float | None
    max_ms: float | None
    min_sqnr: float | None
    metric: Metric | None
    min_metric: float | None
    preprocess: str | Preprocess | Mapping[str, Any] | None
    resize: Resize | None
    mean: Sequence[float] | Array | float | str | None
    std: Sequence[float] | Array | float | str | None
    channels: Literal["rgb", "bgr"] | None
    crop_fraction: float | None
    white_level: float | None
    antialias: bool | None
    image_input: FrameKind | None
    task: TaskKind | None


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The keywords of `check`, `prepare` and `build_loadable`. docs/api.md describes each."""

    precision: Precision = "fp16"
    layer_precision: Mapping[str, LayerPrecision] = field(default_factory=dict)
    input_format: str | None = None
    output_format: str | None = None
    shape: Mapping[str, Sequence[int]] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    allow_host: bool = False
    jetpack: str | None = None
    no_check: bool = False
    average_by_conv: bool = False
    speedups: bool = True
    exact: bool = False
    sram: int | None = None
    local_dram: int = DEFAULT_POOL_BYTES["local_dram"]
    global_dram: int = DEFAULT_POOL_BYTES["global_dram"]
    sparse: bool = False
    accept_loss: bool = False
    store_examples: bool = False

    calibration_data: StrPath | Mapping[str, Array] | Iterable[Any] | None = None
    calibration_cache: StrPath | None = None
    repair: bool = True
    fuse_conv_add: bool = False
    max_drop: float | None = None
    max_ms: float | None = None
    min_sqnr: float | None = None
    metric: Metric | None = None
    min_metric: float | None = None

    preprocess: str | Preprocess | None = None
    resize: Resize | None = None
    mean: Sequence[float] | float | None = None
    std: Sequence[float] | float | None = None
    channels: Literal["rgb", "bgr"] | None = None
    crop_fraction: float | None = None
    white_level: float | None = None
    antialias: bool | None = None
    image_input: FrameKind | None = None
    task: TaskKind | None = None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "ModelOptions":
        """The options that these keywords give. None means the default."""
        given = dict(keywords)
        for name, parse in _TEXT_FORMS.items():
            if not isinstance(given.get(name), Mapping | None):
                with _about(name):
                    given[name] = parse(_texts(name, given[name]))
        if not isinstance(given.get("preprocess"), str | None):
            given["preprocess"] = Preprocess.of(given["preprocess"])
        return from_keywords(cls, given, _KINDS)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], path: StrPath) -> "ModelOptions":
        try:
            return cls.from_keywords(stored)
        except InputError as error:
            raise InputError(f"The options in {path} are not valid: {error}") from error

    def as_stored(self) -> dict[str, Any]:
        """The options that are not at their default, as plain values. Of a path only the name is kept."""
        defaults = vars(ModelOptions())
        stored = {}
        for name, value in vars(self).items():
            if name.startswith("calibration_") and value is not None:
                stored[name] = Path(value).name if is_path(value) else "DATA"
            elif name not in ("metric", "min_metric") and _as_json(value) != _as_json(defaults[name]):
                stored[name] = _as_json(value)
        return stored

    def as_arguments(self) -> list[str]:
        """The same options as the command line spells them. One that it cannot spell makes the command refuse."""
        stored, arguments = self.as_stored(), []
        if spec := self.preprocessing():
            is_preset = isinstance(self.preprocess, str)
            fields = _as_json(spec)
            stored = {name: value for name, value in stored.items() if name != "preprocess" or is_preset}
            stored |= {name: fields[name] for name in fields if name in stored or (self.preprocess and not is_preset)}
        for name in ("calibration_data", "calibration_cache"):
            if is_path(value := getattr(self, name)):
                stored[name] = shown_path(value)
            elif value is not None:
                arguments.append(f"{PYTHON_ONLY}={name}")
        arguments += [f"{PYTHON_ONLY}={name}" for name in ("metric", "min_metric") if getattr(self, name) is not None]
        for name, value in stored.items():
            if isinstance(value, dict):  # A scalar's shape needs no fixing.
                arguments += [f"{flag(name)}={_escaped(key)}:{_joined(v, 'x')}" for key, v in value.items() if v]
            elif name == "outputs":
                arguments.append(f"{flag(name)}={','.join(map(_escaped, value))}")
            elif isinstance(value, bool):
                arguments.append(flag(name, value))
            elif value is not None:
                arguments.append(f"{flag(name)}={_joined(value, ',')}")
        return arguments

    def __post_init__(self) -> None:
        for precision in self.layer_precision.values():
            check_choice("layer_precision", precision, get_args(LayerPrecision))
        for name, shape in self.shape.items():
            if min(shape, default=1) < 1:
                raise InputError(
                    f"The shape of {name!r} must be positive whole numbers; got {shape!r}.", option="shape"
                )
        for pool in DEFAULT_POOL_BYTES:
            size = getattr(self, pool)
            if size is not None and (size < MIN_POOL_BYTES or size & (size - 1)):
                raise InputError(
                    f"The {pool} pool must be a power of two of at least 4 KiB; got {size} bytes.", option=pool
                )
        self._check_formats()
        self._check_int8_options()
        self.preprocessing()

    @property
    def sram_bytes(self) -> int:
        return self.sram or DEFAULT_POOL_BYTES["sram"]

    def for_loadables(self, count: int) -> "ModelOptions":
        """The options for a model of so many loadables. Several each get half the SRAM by default, as in TensorRT."""
        return replace(self, sram=self.sram_bytes // 2) if self.sram is None and count > 1 else self

    def with_on_host(self, nodes: Iterable[str]) -> "ModelOptions":
        """The options with which these nodes of the user's run on the host. Of two patterns the later decides."""
        pins: dict[str, LayerPrecision] = dict.fromkeys(map(glob.escape, nodes), "fp32")
        earlier = {pattern: precision for pattern, precision in self.layer_precision.items() if pattern not in pins}
        return replace(self, allow_host=True, layer_precision=earlier | pins)

    def io_format(self, side: Literal["input", "output"]) -> IoFormat | None:
        """The format that the user asked for, if any."""
        text = self.input_format if side == "input" else self.output_format
        if text is None:
            return None
        prefix, _, format = text.lower().rpartition(":")
        implied = next((precision for precision, blocked in BLOCKED_FORMAT.items() if blocked == format), None)
        precision = cast(Precision, prefix or implied or self.precision)
        with _about(f"{side}_format"):
            check_choice(f"the type in {side} format {text!r}", precision, get_args(Precision))
            check_format(format, precision)
        return IoFormat(cast(Format, format), precision)

    @property
    def states_preprocessing(self) -> bool:
        """Whether any option says how this model takes its pixels."""
        names = {"preprocess", *_PREPROCESS_FIELDS} - {"white_level"}
        return any(getattr(self, name) is not None for name in names)

    def preprocessing(self) -> Preprocess | None:
        """The preset, with the separate options laid over it."""
        changes = {name: value for name in _PREPROCESS_FIELDS if (value := getattr(self, name)) is not None}
        if self.preprocess is None and not changes:
            return None
        base = Preprocess() if self.preprocess is None else Preprocess.of(self.preprocess)
        if isinstance(self.preprocess, str) and self.channels:
            base = base.with_channels(self.channels)
        spec = Preprocess(**msgspec.structs.asdict(base) | changes)
        if self.crop_fraction not in (None, 1) and self.resize is None and spec.resize != "crop":
            message = f"{option_name('crop_fraction')} needs {option('resize', 'crop')}."
            raise InputError(message, option="crop_fraction")
        return spec

    def _check_formats(self) -> None:
        asked = self.io_format("input"), self.io_format("output")
        if asked[1] and asked[1].format == "dla_hwc4":
            raise InputError(
                "dla_hwc4 is an input format. For outputs choose chw16, chw32 or dla_linear.", option="output_format"
            )
        for name, io in zip(("input_format", "output_format"), asked, strict=True):
            if self.precision == "fp16" and io and io.precision == "int8":
                message = f"An INT8 input or output format (chw32, or int8:) needs {option('precision', 'int8')}."
                raise InputError(message, option=name)

    def _check_int8_options(self) -> None:
        check_metric(self.metric)
        if self.min_metric is not None and self.metric is None:
            raise InputError("min_metric needs a metric.", option="min_metric")
        if self.precision == "int8":
            return
        int8 = option("precision", "int8")
        for name in INT8_OPTIONS:
            if getattr(self, name) is not None:
                raise InputError(f"{option_name(name)} applies to INT8 only. Add {int8}, or drop it.", option=name)
        if "int8" in self.layer_precision.values():
            raise InputError(
                f"INT8 layers need {int8}; then pin the others with PATTERN:fp16.", option="layer_precision"
            )


@contextmanager
def _about(name: str) -> Iterator[None]:
    """Marks an InputError from inside as being about the keyword `name`."""
    try:
        yield
    except InputError as error:
        error.option = name
        raise


def _as_json(value: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(plain(value)))


def _texts(name: str, value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{name} must be {'tensor names' if name == 'outputs' else 'a dict by name'}; got {value!r}.")
    return texts


def _escaped(name: str) -> str:
    """The name as an item of a list on the command line."""
    return re.sub(r"[,\\]|^\s|\s$", r"\\\g<0>", name)


def _joined(value: Any, separator: str) -> str:
    return separator.join(map(str, value)) if isinstance(value, list) else str(value)


def _named_values(items: Iterable[str], form: str) -> dict[str, str]:
    """The NAME:VALUE items as a dict. They are split at the last colon, since tensor names contain colons."""
    values: dict[str, str] = {}
    for name, colon, value in (item.rpartition(":") for item in items):
        if not name or not value:
            raise InputError(f"Expected {form}; got {name + colon + value!r}.")
        values.pop(name, None)  # Of two patterns the later decides, so a repeated one moves to the end.
        values[name] = value
    return values


def parse_shapes(items: Iterable[str]) -> dict[str, tuple[int, ...]]:
    form = "a shape like NAME:1x3x640x640"
    shapes = _named_values(items, form)
    try:
        return {name: tuple(map(int, sizes.lower().split("x"))) for name, sizes in shapes.items()}
    except ValueError as error:
        raise InputError(f"Expected {form}; got {', '.join(f'{n}:{s}' for n, s in shapes.items())}.") from error


_TEXT_FORMS: dict[str, Callable[[Any], Any]] = {
    "shape": parse_shapes,
    "layer_precision": lambda items: _named_values(items, "a layer precision like PATTERN:fp16"),
    "outputs": tuple,
}
_KINDS: dict[str, Any] = {
    # What reads these checks them.
    **dict.fromkeys(["calibration_data", "calibration_cache", "metric", "jetpack"], Any),
    **dict.fromkeys(["preprocess", *_PREPROCESS_FIELDS], Any),
    "layer_precision": dict[str, str],
    "shape": dict[str, tuple[int, ...]],
    "outputs": tuple[str, ...],
    **dict.fromkeys(["crop_fraction", "white_level"], float),
    "antialias": bool,
    "min_sqnr": Decibels,
    "max_drop": Annotated[float, msgspec.Meta(ge=0, le=100)],
    "max_ms": Annotated[float, msgspec.Meta(gt=0, le=1e9)],
    "image_input": FrameKind,
    "task": TaskKind,
}
