"""The one statement of how a picture becomes a model's input, shared by calibration, run, verify and submit."""

import math
from typing import Any, Literal, NamedTuple, get_args

import msgspec
import numpy as np

from dla_toolkit._util.options import option_name
from dla_toolkit._util.text import plural
from dla_toolkit._util.values import check_choice, checked
from dla_toolkit.errors import InputError

Resize = Literal["stretch", "crop", "letterbox", "letterbox-top-left"]
FrameKind = Literal["rgb", "bgr", "rgba", "bgra", "grey"]

FRAME_CHANNELS: dict[FrameKind, int] = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4, "grey": 1}

_LEAST_STD = 1e-9
_MOST_MEAN_OR_STD = 10.0


class Normalization(NamedTuple):
    """The model's channel c is `float32(frame[..., source_channel[c]]) * float32(gain[c]) + float32(bias[c])`."""

    source_channel: tuple[int, ...]
    gain: tuple[float, ...]
    bias: tuple[float, ...]


class Preprocess(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a picture becomes a model's input: its resizing, channel order and normalization.

    `mean` and `std` apply to pixels / 255, in the model's channel order, which is `channels`.

    `crop` keeps the middle `crop_fraction` of the largest region that has the input's proportions. `white_level`
    is the value of white in picture files of more than 8 bits that do not state it. With `antialias`, shrinking
    averages all the pixels, as Pillow's bilinear filter does; without, it takes two along each axis, as OpenCV's does.
    """

    resize: Resize = "stretch"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channels: Literal["rgb", "bgr"] = "rgb"
    crop_fraction: float = 1.0
    white_level: float | None = None
    antialias: bool = True

    @classmethod
    def of(cls, spec: Any) -> "Preprocess":
        """The preprocessing that a preset's name, a Preprocess or a dict of its fields stands for."""
        if isinstance(spec, str):
            check_choice("preprocess", spec, tuple(PRESETS))
            return PRESETS[spec]
        converted: Preprocess = checked("preprocess", spec, cls)
        return converted

    def __post_init__(self) -> None:
        check_choice("resize", self.resize, get_args(Resize))
        check_choice("channels", self.channels, ("rgb", "bgr"))
        checked("antialias", self.antialias, bool)
        for name in ("mean", "std"):
            msgspec.structs.force_setattr(self, name, _floats(name, getattr(self, name)))
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std, default=0) < _LEAST_STD or not self.mean:
            message = f"mean must be finite and std positive; got mean {self.mean} and std {self.std}."
            raise InputError(message, option="std" if self.mean and all(map(math.isfinite, self.mean)) else "mean")
        if max(self.mean + self.std) > _MOST_MEAN_OR_STD:
            raise InputError(
                f"mean and std apply to pixels / 255, but {self.mean} and {self.std} look meant for pixels from 0 to "
                "255. Divide both by 255.",
                option="mean" if max(self.mean) > _MOST_MEAN_OR_STD else "std",
            )
        if not 0 < checked("crop_fraction", self.crop_fraction, float) <= 1:
            message = f"{option_name('crop_fraction')} must be above 0 and at most 1; got {self.crop_fraction}."
            raise InputError(message, option="crop_fraction")
        if self.white_level is not None and not 0 < checked("white_level", self.white_level, float) < math.inf:
            message = f"{option_name('white_level')} must be a positive number; got {self.white_level}."
            raise InputError(message, option="white_level")

    @property
    def is_centred(self) -> bool:
        return self.resize != "letterbox-top-left"

    @property
    def keeps_levels(self) -> bool:
        """Whether the model takes the pixels' own levels, from 0 to 255."""
        return not any(self.mean) and bool(np.allclose(self.std, 1 / 255, rtol=1e-3))

    def with_channels(self, channels: Literal["rgb", "bgr"]) -> "Preprocess":
        """The same for a model with that channel order. Each colour keeps its own mean and std."""
        if channels == self.channels:
            return self
        mean, std = (values[2::-1] + values[3:] for values in (self.mean, self.std))
        return msgspec.structs.replace(self, channels=channels, mean=mean, std=std)

    def __str__(self) -> str:
        resize = f"crop {self.crop_fraction:g}" if self.crop_fraction < 1 and self.resize == "crop" else self.resize
        if len({*self.mean}) == len({*self.std}) == 1:
            values = "values from {:.4g} to {:.4g}".format(*((end - self.mean[0]) / self.std[0] for end in (0, 1)))
        else:
            values = "mean {} and std {}".format(*(",".join(f"{x:g}" for x in each) for each in (self.mean, self.std)))
        white = f", white level {self.white_level:g}" if self.white_level else ""
        taps = "" if self.antialias else ", no antialiasing"
        return f"{resize}{taps}{white}, {self.channels.upper()}, {values}"

    def normalization(self, frame: FrameKind, model_channels: int) -> Normalization:
        """How uint8 frames of a kind feed a model with that many channels."""
        colours = [colour for colour in self.channels + "a" if colour in frame][:model_channels]
        if frame == "grey" and model_channels in (1, 3):
            source = (0,) * model_channels
        elif frame != "grey" and len(colours) == model_channels >= 3:
            source = tuple(frame.index(colour) for colour in colours)
        else:
            raise InputError(f"{frame} frames cannot feed an input with {plural(model_channels, 'channel')}.")
        mean, std = (self._per_channel(name, model_channels) for name in ("mean", "std"))
        gain = tuple(1 / (255 * s) for s in std)
        return Normalization(source, gain, tuple(-m / s for m, s in zip(mean, std, strict=True)))

    def _per_channel(self, name: str, channels: int) -> tuple[float, ...]:
        values: tuple[float, ...] = getattr(self, name)
        if len(values) not in (1, channels):
            raise InputError(f"{name} has {len(values)} values, but the input has {plural(channels, 'channel')}.")
        return values * (channels // len(values))


def _floats(name: str, value: Any) -> tuple[float, ...]:
    try:
        return tuple(map(float, value.split(",") if isinstance(value, str) else np.ravel(value)))
    except (TypeError, ValueError) as error:
        message = f"{option_name(name)} must be a number, or one for each channel; got {value!r:.80}."
        raise InputError(message, option=name) from error


PRESETS = {
    "imagenet": Preprocess(resize="crop", crop_fraction=0.875, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    "yolo": Preprocess(resize="letterbox", antialias=False),
    "yolox": Preprocess(resize="letterbox-top-left", antialias=False, channels="bgr", std=(1 / 255,)),
    "raw": Preprocess(antialias=False, std=(1 / 255,)),
}
