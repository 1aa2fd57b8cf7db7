"""DLA's I/O formats: where each value of a tensor lies in its buffer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from dla_toolkit._util.arithmetic import ceil_div, round_up
from dla_toolkit.errors import InputError

Precision = Literal["fp16", "int8"]
Format = Literal["chw16", "chw32", "dla_linear", "dla_hwc4"]
Nchw = tuple[int, int, int, int]

FORMATS: tuple[Format, ...] = get_args(Format)
ELEMENT_BYTES: dict[Precision, int] = {"fp16": 2, "int8": 1}
STORED_DTYPE: dict[Precision, str] = {"fp16": "float16", "int8": "int8"}
BLOCKED_FORMAT: dict[Precision, Format] = {"fp16": "chw16", "int8": "chw32"}
HWC4_CHANNELS = (1, 3, 4)

_ROW_ALIGNMENT_BYTES = 64
_BLOCK_BYTES = 32


@dataclass(frozen=True)
class Layout:
    """A tensor's place in its buffer, in bytes. A plane is a channel, a channel group or (dla_hwc4) an image."""

    format: Format
    precision: Precision
    shape: Nchw
    row_stride: int
    plane_stride: int
    batch_stride: int
    size: int

    @property
    def lanes(self) -> int:
        """How many channels, padding included, lie side by side for each pixel."""
        return {"chw16": 16, "chw32": 32, "dla_linear": 1, "dla_hwc4": 1 if self.shape[1] == 1 else 4}[self.format]

    @classmethod
    def of(cls, format: Format, precision: Precision, shape: Sequence[int]) -> "Layout":
        """The layout that TensorRT documents for Orin."""
        check_format(format, precision)
        if len(shape) != 4 or min(shape) < 1:
            raise InputError(f"A DLA tensor has four dimensions (N, C, H, W), each at least 1; got {tuple(shape)}.")
        n, c, h, w = map(int, shape)
        element = ELEMENT_BYTES[precision]
        if format == "dla_linear":
            planes, row = c, round_up(w * element, _ROW_ALIGNMENT_BYTES)
        elif format == "dla_hwc4":
            if c not in HWC4_CHANNELS:
                raise InputError(f"dla_hwc4 holds 1, 3 or 4 channels, not {c}. Use dla_linear.")
            planes, row = 1, round_up(w * element * (1 if c == 1 else 4), _ROW_ALIGNMENT_BYTES)
        else:
            planes, row = ceil_div(c * element, _BLOCK_BYTES), w * _BLOCK_BYTES
        return cls(format, precision, (n, c, h, w), row, h * row, planes * h * row, n * planes * h * row)


def check_format(format: str, precision: Precision) -> None:
    if format not in FORMATS:
        raise InputError(f"Unknown format {format!r}. Choose from {', '.join(FORMATS)}.")
    if format in BLOCKED_FORMAT.values() and format != BLOCKED_FORMAT[precision]:
        raise InputError(
            f"{format} cannot hold {precision.upper()}: chw16 is FP16, and chw32 is INT8, which needs a scale."
        )
