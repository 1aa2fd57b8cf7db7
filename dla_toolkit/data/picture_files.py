"""Decodes picture files: every page, upright, and 8 bits deep. Needs Pillow, which only running does not."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dla_toolkit._util import files
from dla_toolkit._util.options import option
from dla_toolkit._util.text import shape_text
from dla_toolkit.errors import DlaError, InputError, MachineError
from dla_toolkit.types import Array

try:
    from PIL import Image, ImageOps, UnidentifiedImageError
except ModuleNotFoundError as error:
    raise MachineError("Reading picture files needs Pillow. Run: pip install pillow") from error

MAX_PIXELS = 80_000_000

# Pillow goes by content, and would hand a PostScript file to Ghostscript.
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_SUBFILE_TYPE, _BITS_PER_SAMPLE, _MAX_SAMPLE_VALUE, _S_MAX_SAMPLE_VALUE = 254, 258, 281, 341  # TIFF's tags.
_PHOTOMETRIC, _PLANAR_CONFIGURATION = 262, 284
_THUMBNAIL_OR_MASK = 0b101
_WHITE_LEVELS = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
_STRAY_SHARE = 0.001  # Sensors mark dead pixels with the largest value.


class _DeepPage(NamedTuple):
    """A page of more than 8 bits: its HWC values, and their white level if the file states one."""

    colours: Array
    alpha: Array | None
    white_level: float | None
    is_negative: bool
    """Whether it stores white as zero, as a TIFF may."""

    @property
    def fills_16_bits(self) -> bool:
        """Whether it is brighter than 14 bits could be."""
        return self.colours.dtype == np.uint16 and bool((self.colours >= 1 << 14).mean() > _STRAY_SHARE)


class PictureReader:
    """Reads the pictures of one data set, which have one white level unless their files state their own.

    With none given, 16-bit files are taken at their full range if any of `data_set` shows that it uses that.
    """

    def __init__(self, white_level: float | None = None, data_set: Sequence[Path] = ()) -> None:
        self._white_level, self._unseen = white_level, iter(data_set)
        self._is_16_bit = False
        self.sizes: dict[Path, tuple[int, int]] = {}
        """The upright width and height of each file that has been read."""

    def read(self, path: files.StrPath) -> Iterator[Image.Image]:
        for page in _decode(Path(path)):
            picture = self._as_8_bits(page, path) if isinstance(page, _DeepPage) else page
            self.sizes[Path(path)] = picture.size
            yield picture

    def _as_8_bits(self, page: _DeepPage, path: files.StrPath) -> Image.Image:
        values = page.colours
        if not np.isfinite(values).all() or (values < 0).mean() > _STRAY_SHARE:
            raise InputError(f"{path} has pixels that are negative or not finite. Give such data as arrays (.npy).")
        white = page.white_level or self._white_level or self._evident_white_level(page, path)
        if (values > white).mean() > _STRAY_SHARE:
            raise InputError(
                f"{path} has pixels up to {values.max():g}, above the white level of {white:g}. Give its own with "
                f"{option('white_level')}.",
                option="white_level",
            )
        pixels = np.rint(np.clip(values / np.float32(white / 255), 0, 255)).astype(np.uint8)
        if page.is_negative:
            pixels = 255 - pixels
        if page.alpha is not None:
            pixels = np.dstack([pixels, np.rint(page.alpha / 257).astype(np.uint8)])
        return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)

    def _evident_white_level(self, page: _DeepPage, path: files.StrPath) -> float:
        values = page.colours
        if values.dtype == np.uint16:
            was_8_bit = not (values % 257).any()
            if was_8_bit or self._uses_16_bits(page):
                return 0xFFFF
        top = np.quantile(values, 1 - _STRAY_SHARE)
        likely = next((level for level in [1, *_WHITE_LEVELS] if top <= level), int(values.max()))
        raise InputError(
            f"{path} has {values.dtype} pixels up to {values.max():g}, and does not state its white level. Give that, "
            f"such as {option('white_level', likely)}: it is 1023 for 10 bits, 4095 for 12, 16383 for 14 and 65535 "
            "for 16.",
            option="white_level",
        )

    def _uses_16_bits(self, page: _DeepPage) -> bool:
        """Whether the data set uses all 16 bits. One dark picture proves nothing, so this looks ahead, once."""
        others = (other for path in self._unseen for other in _decode(path) if isinstance(other, _DeepPage))
        self._is_16_bit = (
            self._is_16_bit or page.fills_16_bits or any(o.fills_16_bits and not o.white_level for o in others)
        )
        return self._is_16_bit


def stored_values(path: Path) -> Array:
    """The upright HWC values of a picture whose pixels are numbers, such as a mask. A palette is not applied."""
    with _open(path) as stored:
        return np.atleast_3d(np.asarray(ImageOps.exif_transpose(stored)))


def leading_exif(path: Path) -> Mapping[int, Any]:
    """The EXIF tags ahead of a picture's pixels. To look behind those, Pillow would decode all of a PNG."""
    with _open(path) as stored:
        return stored.getexif() if "exif" in stored.info else {}


def count_pages(path: Path) -> int:
    with _open(path) as stored:
        return sum(1 for _ in _pages(stored))


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with Image.open(path, formats=_FORMATS) as stored:
            yield stored
    except DlaError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(
            f"Cannot read the picture {path}: it is damaged, or we cannot identify its format. Save it as PNG. Colours "
            "of 32 bits can be given only as arrays (.npy)."
        ) from error
    except Exception as error:  # Pillow's decoders raise all kinds on a damaged file.
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise InputError(f"Cannot read the picture {path}: {cause}.") from error


def _pages(stored: Any) -> Iterator[int]:
    """The numbers of the pages that are pictures. What follows a camera's JPEG is a preview or a gain map."""
    for number in range(1 if stored.format == "MPO" else getattr(stored, "n_frames", 1)):
        if stored.format == "TIFF" and stored.n_frames > 1:
            stored.seek(number)
            if stored.tag_v2.get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
                continue
        yield number


def _decode(path: Path) -> Iterator[Image.Image | _DeepPage]:
    with _open(path) as stored:
        for number in _pages(stored):
            stored.seek(number)
            if stored.width * stored.height > MAX_PIXELS:
                raise ValueError(f"it is {shape_text(stored.size)}, and the limit is {MAX_PIXELS:,} pixels")
            if stored.mode == "LAB":
                raise InputError(f"{path} has Lab colours. Save it as RGB.")
            values = _deep_values(stored, path)
            if values is None:
                picture = ImageOps.exif_transpose(stored)
                yield picture.convert("RGBA") if "transparency" in picture.info else picture
            else:
                colours, alpha = values[..., :3], values[..., 3] if values.shape[-1] == 4 else None
                is_negative = stored.format == "TIFF" and stored.tag_v2.get(_PHOTOMETRIC) == 0
                yield _DeepPage(colours, alpha, _stated_white_level(stored, path, colours), is_negative)


def _deep_values(stored: Any, path: Path) -> Array | None:
    """The HWC values of a page that has more than 8 bits, as its file holds them."""
    if stored.format == "PPM" and stored.mode in ("I", "RGB"):
        return _deep_netpbm(stored, path)
    if stored.mode == "F" or stored.mode.startswith("I"):
        values: Array = np.atleast_3d(np.asarray(ImageOps.exif_transpose(stored)))
        return values.astype(np.uint16) if values.itemsize == 2 else values
    tags = getattr(stored, "tag_v2", {})
    if tags.get(_PLANAR_CONFIGURATION) == 2 and max(tags.get(_BITS_PER_SAMPLE, [1])) > 8:
        raise ValueError("it stores 16-bit colours plane by plane; save it with them interleaved, or as PNG")
    if not any(";16" in str(tile.args) for tile in stored.tile) or stored.format == "BMP":
        return None
    if stored.mode not in ("RGB", "RGBA"):
        raise ValueError(f"it has 16-bit {stored.mode} colours; save it as RGB")
    # Pillow keeps only the high byte of a 16-bit colour. Told the other byte order, it keeps the low one.
    with _open(path) as again:
        again.seek(stored.tell())
        again.tile = [tile._replace(args=_other_byte_order(tile.args)) for tile in again.tile]
        low = np.asarray(ImageOps.exif_transpose(again))
    if "LA;16B" in str(stored.tile[0].args):
        low = low[..., [1, 1, 1, 3]]
    return np.asarray(np.asarray(ImageOps.exif_transpose(stored), np.uint16) << 8 | low)


def _other_byte_order(arguments: Any) -> Any:
    if isinstance(arguments, tuple):
        return _other_byte_order(arguments[0]), *arguments[1:]
    if arguments == "LA;16B":
        return "RGBA"
    order = arguments[-1].replace("N", sys.byteorder[0].upper())
    return arguments[:-1] + ("L" if order == "B" else "B")


def _netpbm_maximum(stored: Any) -> int:
    (tile,) = stored.tile
    return int(tile.args[-1]) if tile.codec_name != "raw" else 0xFFFF if stored.mode == "I" else 0xFF


def _deep_netpbm(stored: Any, path: Path) -> Array | None:
    """The values of a Netpbm file of over 8 bits, which Pillow would scale."""
    if _netpbm_maximum(stored) <= 0xFF:
        return None
    shape, (tile,) = (stored.height, stored.width, len(stored.getbands())), stored.tile
    content, count = files.read_bytes(path, "picture")[tile.offset :], int(np.prod(shape))
    values = (
        np.array(content.split()[:count]) if tile.codec_name == "ppm_plain" else np.frombuffer(content, ">u2", count)
    )
    return values.astype(np.uint16).reshape(shape)


def _stated_white_level(stored: Any, path: Path, values: Array) -> float | None:
    """The white level that the file states, unless that is its full range, which writers state by default."""
    stated: list[float] = []
    if stored.format == "PPM" and stored.mode != "F":
        stated = [_netpbm_maximum(stored)]
    elif stored.format == "TIFF":
        # Some writers put the brightest pixel in these tags, so only a usual white level is believed.
        tags = (np.max(stored.tag_v2.get(tag, 0)) for tag in (_MAX_SAMPLE_VALUE, _S_MAX_SAMPLE_VALUE))
        stated = [level for level in tags if level in (1, *_WHITE_LEVELS) and level >= values.max()]
        stated += [2**bits - 1 for bits in stored.tag_v2.get(_BITS_PER_SAMPLE, ()) if bits < 16]
    elif chunk := re.search(rb"\0\0\0[\1-\4]sBIT([\1-\x0f])", files.read_start(path, 1 << 16).partition(b"IDAT")[0]):
        # PNG wants the values scaled up to 16 bits, whose lowest then follow from the others. Not every writer does.
        bits = chunk[1][0]
        top, codes = 2**bits - 1, values >> (16 - bits)
        is_scaled = (values == codes << (16 - bits)).all() or np.abs(values - codes * (0xFFFF / top)).max() <= 1
        return 0xFFFF if is_scaled or values.max() > top else top
    return next((float(level) for level in stated if level != 0xFFFF), None)
