"""Pictures to uint8 frames and to a model's input, by a preprocessing spec. Only pictures load Pillow, not frames."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dla_toolkit._util.files import StrPath
from dla_toolkit._util.options import option
from dla_toolkit._util.text import shape_text
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import Tensor
from dla_toolkit.loadable.placement import Placement
from dla_toolkit.loadable.preprocess import FRAME_CHANNELS, FrameKind, Preprocess
from dla_toolkit.types import Array

if TYPE_CHECKING:
    from PIL import Image

    from dla_toolkit.data.picture_files import PictureReader

SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp")
UNREADABLE_SUFFIXES = (".avif", ".dng", ".exr", ".heic", ".heif", ".jp2", ".jxl")
LETTERBOX_GREY = 114

_KIND_BY_CHANNELS: dict[int, FrameKind] = {1: "grey", 3: "rgb", 4: "rgba"}
_MODE: dict[FrameKind, str] = {"grey": "L", "rgb": "RGB", "bgr": "RGB", "rgba": "RGBA"}


@dataclass(frozen=True)
class ImageShape:
    """How a model's input holds one picture."""

    channels: int
    height: int
    width: int
    channels_last: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "ImageShape":
        sizes = [size or 0 for size in tensor.shape[-3:]]
        if len(tensor.shape) in (3, 4):
            if sizes[0] in _KIND_BY_CHANNELS:
                return cls(sizes[0], sizes[1], sizes[2], channels_last=False)
            if sizes[2] in _KIND_BY_CHANNELS:
                return cls(sizes[2], sizes[0], sizes[1], channels_last=True)
        raise InputError(
            f"Input {tensor.name!r} is {shape_text(tensor.shape)}, which is not a picture of 1, 3 or 4 channels. "
            "Give it arrays, with no preprocessing options."
        )

    @property
    def frame_kind(self) -> FrameKind:
        return _KIND_BY_CHANNELS[self.channels]


def picture_reader(white_level: float | None, data_set: Sequence[Path]) -> "PictureReader":
    from dla_toolkit.data.picture_files import PictureReader

    return PictureReader(white_level, data_set)


def open_picture(path: StrPath, white_level: float | None = None) -> "Image.Image":
    """A file's only picture: upright, and 8 bits deep."""
    pages = list(itertools.islice(picture_reader(white_level, [Path(path)]).read(path), 2))
    if len(pages) != 1:
        raise InputError(f"{path} has {'several pages or frames' if pages else 'only thumbnails'}. Give one picture.")
    return pages[0]


def to_frame(picture: "Image.Image", preprocess: Preprocess, size: tuple[int, int], kind: FrameKind) -> Array:
    """A uint8 HWC frame of `size`, which is (width, height). Unless the frame has alpha, a picture's is dropped."""
    from PIL import Image

    picture = picture.convert(_MODE[kind])
    at = Placement.of(preprocess, picture.size, size)
    if preprocess.resize.startswith("letterbox"):
        fitted = round(picture.width * at.scale_x), round(picture.height * at.scale_y)
        canvas = Image.new("L", size, LETTERBOX_GREY).convert(picture.mode)
        canvas.paste(picture.resize(fitted, Image.Resampling.BILINEAR), (int(at.offset_x), int(at.offset_y)))
    else:
        left, top = max(0, -at.offset_x / at.scale_x), max(0, -at.offset_y / at.scale_y)
        box = left, top, picture.width - left, picture.height - top
        canvas = picture.resize(size, Image.Resampling.BILINEAR, box)
    frame = np.asarray(canvas).reshape(size[1], size[0], FRAME_CHANNELS[kind])
    return np.ascontiguousarray(frame[..., ::-1]) if kind == "bgr" else frame


def normalize(frames: Array, kind: FrameKind, preprocess: Preprocess, shape: ImageShape) -> Array:
    """uint8 (N)HWC frames as float32 in the model's axis order, with the same bits as packing gives."""
    source, gain, bias = preprocess.normalization(kind, shape.channels)
    values = frames[..., list(source)].astype(np.float32) * np.array(gain, np.float32) + np.array(bias, np.float32)
    return np.ascontiguousarray(values if shape.channels_last else np.moveaxis(values, -1, -3))


def as_frames(values: Array, tensor: Tensor, kind: FrameKind, preprocess: Preprocess) -> Array:
    """Undoes `normalize`, to the nearest pixel."""
    shape = ImageShape.of(tensor)
    source, gain, bias = preprocess.normalization(kind, shape.channels)
    pixels = ((values if shape.channels_last else np.moveaxis(values, -3, -1)) - np.array(bias)) / np.array(gain)
    frames = np.full((*pixels.shape[:-1], FRAME_CHANNELS[kind]), 255, np.uint8)
    frames[..., list(source)] = np.clip(np.rint(pixels), 0, 255)
    return frames


def load_image(path: StrPath, tensor: Tensor, preprocess: Preprocess | None) -> Array:
    """A picture file as one entry of a model's input, without the batch axis."""
    preprocess = _required(preprocess, path)
    return _as_entry(open_picture(path, preprocess.white_level), tensor, preprocess)


class StoredPictures:
    """A picture file as an array of a model's entries, one for each page, which are decoded on demand."""

    ndim = 4

    def __init__(self, path: Path, tensor: Tensor, preprocess: Preprocess | None, reader: "PictureReader") -> None:
        from dla_toolkit.data.picture_files import count_pages

        self._path, self._tensor, self._preprocess, self._reader = path, tensor, _required(preprocess, path), reader
        ImageShape.of(tensor)
        self.shape = (count_pages(path), *(size or 0 for size in tensor.shape[-3:]))
        self.dtype = np.dtype(np.uint8 if tensor.dtype == "uint8" else np.float32)
        if not self.shape[0]:
            raise InputError(f"{path} has only thumbnails.")

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (_as_entry(page, self._tensor, self._preprocess) for page in self._reader.read(self._path))

    def read(self) -> Array:
        return np.stack(list(self))


def _required(preprocess: Preprocess | None, path: StrPath) -> Preprocess:
    if preprocess is None:
        raise InputError(
            f"{Path(path).name} is a picture, but nothing says how pictures become this model's input. Give "
            f"{option('preprocess', 'imagenet')} or {option('preprocess', 'yolo')}, or {option('resize')}, "
            f"{option('mean')} and {option('std')}; or give arrays (.npy)."
        )
    return preprocess


def _as_entry(picture: "Image.Image", tensor: Tensor, preprocess: Preprocess) -> Array:
    shape = ImageShape.of(tensor)
    frame = to_frame(picture, preprocess, (shape.width, shape.height), shape.frame_kind)
    if tensor.dtype != "uint8":
        return normalize(frame, shape.frame_kind, preprocess, shape)
    if (preprocess.mean, preprocess.std) != ((0,), (1,)) and not preprocess.keeps_levels:
        raise InputError(f"Input {tensor.name!r} takes raw uint8 pixels, so a mean and std cannot apply. Drop them.")
    pixels = frame[..., list(preprocess.normalization(shape.frame_kind, shape.channels).source_channel)]
    return np.ascontiguousarray(pixels if shape.channels_last else np.moveaxis(pixels, -1, -3))
