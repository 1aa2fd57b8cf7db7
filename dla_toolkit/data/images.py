"""Picture files, and frames of the input's own size, as a model's input. Only files load Pillow."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dla_toolkit._util.files import StrPath
from dla_toolkit._util.options import option
from dla_toolkit.data.frame import Frame
from dla_toolkit.data.resizing import ImageShape, to_input
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import Tensor
from dla_toolkit.loadable.preprocess import FRAME_CHANNELS, FrameKind, Preprocess
from dla_toolkit.types import Array

if TYPE_CHECKING:
    from PIL import Image

    from dla_toolkit.data.picture_files import PictureReader

SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp")
UNREADABLE_SUFFIXES = (".avif", ".dng", ".exr", ".heic", ".heif", ".jp2", ".jxl")

_MODE: dict[FrameKind, str] = {"grey": "L", "rgb": "RGB", "rgba": "RGBA"}


def picture_reader(white_level: float | None, data_set: Sequence[Path]) -> "PictureReader":
    from dla_toolkit.data.picture_files import PictureReader

    return PictureReader(white_level, data_set)


def open_picture(path: StrPath, white_level: float | None = None) -> "Image.Image":
    """A file's only picture: upright, and 8 bits deep."""
    pages = list(itertools.islice(picture_reader(white_level, [Path(path)]).read(path), 2))
    if len(pages) != 1:
        raise InputError(f"{path} has {'several pages or frames' if pages else 'only thumbnails'}. Give one picture.")
    return pages[0]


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
    preprocess = required(preprocess, Path(path).name)
    return _as_entry(open_picture(path, preprocess.white_level), tensor, preprocess)


class StoredPictures:
    """A picture file as an array of a model's entries, one for each page, which are decoded on demand."""

    ndim = 4

    def __init__(self, path: Path, tensor: Tensor, preprocess: Preprocess | None, reader: "PictureReader") -> None:
        from dla_toolkit.data.picture_files import count_pages

        self._path, self._tensor, self._reader = path, tensor, reader
        self._preprocess = required(preprocess, path.name)
        ImageShape.of(tensor)  # It refuses an input that is no picture.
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


def required(preprocess: Preprocess | None, what: str) -> Preprocess:
    if preprocess is None:
        raise InputError(
            f"{what} is a picture, but nothing says how pictures become this model's input. Give "
            f"{option('preprocess', 'imagenet')} or {option('preprocess', 'yolo')}, or {option('resize')}, "
            f"{option('mean')} and {option('std')}; or give arrays (.npy)."
        )
    return preprocess


def picture_frame(picture: "Image.Image", tensor: Tensor) -> Frame:
    """A Pillow picture as a frame for that input. Unless the input has four channels, its alpha is dropped."""
    if picture.mode.startswith(("I", "F")):  # Pillow would clip it at 255.
        raise InputError(f"The picture's mode, {picture.mode}, is over 8 bits deep. Give its path, or scale it first.")
    kind = ImageShape.of(tensor).frame_kind
    converted = picture if picture.mode == _MODE[kind] else picture.convert(_MODE[kind])  # Else Pillow would copy it.
    return Frame(np.atleast_3d(np.asarray(converted)), kind)


def _as_entry(picture: "Image.Image", tensor: Tensor, preprocess: Preprocess) -> Array:
    entry: Array = to_input(picture_frame(picture, tensor), tensor, preprocess)[0]
    return entry
