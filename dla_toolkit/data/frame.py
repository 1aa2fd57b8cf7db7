"""Frame: a camera's pixels, in the format and the memory that they came in."""

import copy
import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit._util.text import plural, shape_text
from dla_toolkit._util.values import check_choice
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.placement import Box
from dla_toolkit.packing import as_array, is_gpu_array
from dla_toolkit.types import Array, Shape

ColourMatrix = Literal["bt601", "bt709"]


class _Plane(NamedTuple):
    """A plane of a pixel format, which has `channels` bytes for each square of `side` pixels."""

    channels: int
    side: int = 1

    def shape(self, width: int, height: int) -> tuple[int, int, int]:
        return ceil_div(height, self.side), ceil_div(width, self.side), self.channels


_PLANES = {
    "rgb": (_Plane(3),),
    "bgr": (_Plane(3),),
    "rgba": (_Plane(4),),
    "bgra": (_Plane(4),),
    "grey": (_Plane(1),),
    "nv12": (_Plane(1), _Plane(2, 2)),
    "i420": (_Plane(1), _Plane(1, 2), _Plane(1, 2)),
    "yuyv": (_Plane(2),),
}
PIXEL_FORMATS = tuple(_PLANES)
_ALIASES = {"rgbx": "rgba", "bgrx": "bgra", "gray": "grey", "gray8": "grey", "yuy2": "yuyv"}  # GStreamer's names.
_MOST_PIXELS_A_SIDE = 1 << 16


class Frame:
    """A uint8 frame of any size, or a batch of them along a first axis, on the host or the GPU. Nothing is copied.

    `data` is one array, shaped as OpenCV shapes that format, or a tuple of its planes. With `size`, which is (width,
    height), it is one flat buffer, whose planes start at `offsets` and have rows `strides` bytes apart.

    `matrix` and `full_range` say how YUV becomes RGB. `region` is the part that the model sees: left, top, right and
    bottom, rounded to whole pixels.
    """

    def __init__(
        self,
        data: Any,
        format: str,
        *,
        size: tuple[int, int] | None = None,
        strides: int | Sequence[int] | None = None,
        offsets: Sequence[int] | None = None,
        matrix: ColourMatrix = "bt601",
        full_range: bool = False,
        region: Sequence[float] | Array | None = None,
    ) -> None:
        self.format = _ALIASES.get(name := str(format).lower(), name)
        check_choice("format", self.format, PIXEL_FORMATS)
        check_choice("matrix", matrix, ("bt601", "bt709"))
        if not isinstance(full_range, bool | np.bool_):
            raise InputError(f"full_range is True for luma from 0 to 255, or False for 16 to 235; got {full_range!r}.")
        if size is None and not (strides is None and offsets is None):
            raise InputError("strides and offsets describe a flat buffer, so they need size=(width, height) too.")
        self.matrix, self.full_range = matrix, bool(full_range)
        self._flat = None if size is None else _FlatLayout.of(self.format, size, strides, offsets)
        given = tuple(data) if isinstance(data, tuple | list) else (data,)
        self.is_on_gpu = any(map(is_gpu_array, given))
        self.arrays = given if self.is_on_gpu else tuple(map(_host_array, given))
        planes = self.split([_stand_in(array) for array in given] if self.is_on_gpu else self.arrays)
        self.batch, self.height, self.width, _ = planes[0].shape
        self._region = (0, 0, *self.size) if region is None else _region(region, *self.size)
        self._planes = planes if self.is_viewable(self.arrays) and not self.is_on_gpu else None

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def region(self) -> Box:
        return self._region

    @property
    def planes(self) -> tuple[Array, ...]:
        """The planes of a frame on the host, each as (batch, height, width, channels)."""
        if self.is_on_gpu:
            raise InputError("This frame is on the GPU. Copy it to the host first.")
        return self._planes or self.split(self.arrays)

    def with_arrays(self, arrays: Sequence[Array]) -> "Frame":
        """The same frame in copies of its arrays, on the host."""
        twin = copy.copy(self)
        twin.arrays, twin.is_on_gpu, twin._planes = tuple(arrays), False, None
        return twin

    def is_viewable(self, arrays: Sequence[Any]) -> bool:
        """Whether `split` needs no copy. One I420 array has two rows of chroma in each row, so it must be dense."""
        is_one_i420 = self.format == "i420" and len(arrays) == 1 and not self._flat
        return not (is_one_i420 and isinstance(arrays[0], np.ndarray)) or _has_dense_rows(arrays[0])

    def split(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        """The planes within arrays that are shaped as its own are."""
        kinds = _PLANES[self.format]
        if strays := [array.dtype for array in arrays if array.dtype != np.uint8]:
            raise InputError(f"A frame is uint8, from 0 to 255; got {strays[0]}.")
        planes: Sequence[Array | None]
        if len(arrays) == 1 and self._flat:
            planes = self._flat.planes(arrays[0])
        elif len(arrays) == 1 and len(kinds) > 1:
            planes = _stacked_planes(arrays[0], kinds)
        elif len(arrays) == len(kinds) and not self._flat:
            planes = [_as_plane(array, kind.channels) for array, kind in zip(arrays, kinds, strict=True)]
        else:
            planes = ()
        found = tuple(plane for plane in planes if plane is not None)
        if len(found) != len(kinds) or not _fit(found, kinds) or (self.format == "yuyv" and found[0].shape[2] % 2):
            shapes = " and ".join(shape_text(array.shape) for array in arrays) or "nothing"
            expected = "one flat buffer, if it has a size" if self._flat and not found else _expected(self.format)
            raise InputError(f"A frame of {self.format} is {expected}; got {shapes}.")
        return found

    def __array__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError("a Frame becomes one only by a model's preprocessing, on this machine. Give its pixels.")

    def __repr__(self) -> str:
        count = "" if self.batch == 1 else f"{self.batch} x "
        region = "" if self.region == (0, 0, *self.size) else f", region {self.region}"
        return f"<Frame of {count}{self.width}x{self.height} {self.format}{region}>"


class _FlatLayout(NamedTuple):
    """Where the planes lie in one buffer. Unless their offsets were stated, they fill it."""

    what: str
    shapes: list[tuple[int, int, int]]
    strides: list[int]
    offsets: list[int]
    most_bytes: int | None

    @classmethod
    def of(cls, format: str, size: Any, strides: Any, offsets: Any) -> "_FlatLayout":
        kinds = _PLANES[format]
        try:
            width, height = map(operator.index, size)
            shapes = [kind.shape(width, height) for kind in kinds]
            rows = [across * channels for _, across, channels in shapes]
            if strides is None:
                strides = rows
            elif np.ndim(strides) == 0:
                strides = [strides, *(ceil_div(strides, kind.side) * kind.channels for kind in kinds[1:])]
            strides = [operator.index(strides[i]) for i in range(len(kinds))]
            *starts, end = accumulate((s * shape[0] for s, shape in zip(strides, shapes, strict=True)), initial=0)
            starts = starts if offsets is None else [operator.index(offsets[i]) for i in range(len(kinds))]
        except (TypeError, ValueError, LookupError) as error:
            raise InputError(
                f"size is (width, height), and strides and offsets have a whole number for each of {format}'s "
                f"{plural(len(kinds), 'plane')}; got {size!r}, {strides!r} and {offsets!r}."
            ) from error
        what = f"A {width}x{height} frame of {format}"
        if min(width, height) < 1 or min(starts) < 0 or max(strides) >> 62 > 0 or any(map(operator.lt, strides, rows)):
            raise InputError(f"{what} has rows of {rows} bytes, which strides {strides} at {starts} cannot hold.")
        return cls(what, shapes, strides, starts, end if offsets is None else None)

    def planes(self, buffer: Array) -> list[Array]:
        places = list(zip(self.shapes, self.strides, self.offsets, strict=True))
        least = max(start + (h - 1) * stride + w * c for (h, w, c), stride, start in places)
        if not least <= buffer.size <= (self.most_bytes or buffer.size):
            raise InputError(
                f"{self.what} with strides {self.strides} takes {self.most_bytes or least} bytes; got {buffer.size}. "
                "Check the size and the format, and give strides and offsets if it has padding."
            )
        if not buffer.flags.c_contiguous:
            raise InputError(f"{self.what} needs contiguous bytes. Or leave out size, and give shaped arrays.")
        return [np.ndarray((1, *s), np.uint8, buffer, start, (0, stride, s[2], 1)) for s, stride, start in places]


def shape_of(array: Any) -> Shape:
    """The shape of an array on the host or the GPU."""
    return tuple(array.shape if hasattr(array, "shape") else array.__cuda_array_interface__["shape"])


def _host_array(data: Any) -> Array:
    return as_array(memoryview(data) if isinstance(data, bytes) else data, "A frame")


def _stand_in(array: Any) -> Array:
    """An array of the same shape, whose memory is never touched. The rest is checked when it is submitted."""
    if not is_gpu_array(array):
        raise InputError("A frame's planes are all on the GPU or all on the host.")
    return np.empty(shape_of(array), np.uint8)


def _has_dense_rows(array: Array) -> bool:
    plane = _as_plane(array, 1)
    return plane is not None and plane[0].flags.c_contiguous


def _as_plane(array: Array, channels: int) -> Array | None:
    """The array as (batch, height, width, channels), or None. Pixels of one or two bytes need no axis of their own."""
    if array.ndim < 3 or array.shape[-1] != channels:
        is_colour = array.ndim == 3 and array.shape[-1] in (3, 4)
        if array.ndim < 2 or channels > 2 or is_colour or array.shape[-1] % channels:
            return None
        array = array.reshape(*array.shape[:-1], array.shape[-1] // channels, channels)
    return array[None] if array.ndim == 3 else array if array.ndim == 4 else None


def _stacked_planes(array: Array, kinds: Sequence[_Plane]) -> Sequence[Array]:
    """The planes of one array that has rows of luma, with half as many rows of chroma below them."""
    stack = _as_plane(array, 1)
    if stack is None or stack.shape[1] % 3 or stack.shape[2] % 2:
        return ()
    batch, rows, width, _ = stack.shape
    height = rows // 3 * 2
    chroma = stack[:, height:].reshape(batch, len(kinds) - 1, *kinds[1].shape(width, height))
    return stack[:, :height], *chroma.swapaxes(0, 1)


def _fit(planes: Sequence[Array], kinds: Sequence[_Plane]) -> bool:
    batch, height, width, _ = planes[0].shape
    if max(width, height) > _MOST_PIXELS_A_SIDE:
        raise InputError(f"A frame has at most {_MOST_PIXELS_A_SIDE} pixels a side; got {width}x{height}.")
    if not planes[0].size:
        return False
    return all(p.shape == (batch, *kind.shape(width, height)) for p, kind in zip(planes[1:], kinds[1:], strict=True))


def _expected(format: str) -> str:
    return {
        "grey": "H x W",
        "yuyv": "H x W x 2, with W even",
        "nv12": "one array of 3H/2 x W, with H and W even, or planes of H x W and H/2 x W/2 x 2",
        "i420": "one array of 3H/2 x W, with H and W even, or planes of H x W, H/2 x W/2 and H/2 x W/2",
    }.get(format, f"H x W x {_PLANES[format][0].channels}") + ", or a flat buffer with size=(width, height)"


def _region(region: Any, width: int, height: int) -> Box:
    try:
        left, top, right, bottom = (round(float(edge)) for edge in region)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"region is four numbers: left, top, right and bottom; got {region!r:.80}.") from error
    if not (0 <= left < right <= width and 0 <= top < bottom <= height):
        raise InputError(
            f"region is left, top, right and bottom. {(left, top, right, bottom)} is empty, or not within the "
            f"{width}x{height} frame."
        )
    return left, top, right, bottom
