"""NumPy's files, read without ever unpickling."""

import io
import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from dla_toolkit.errors import InputError
from dla_toolkit.types import Array

SUFFIXES = (".npy", ".npz")
MAX_LOADED_BYTES = 2 << 30
MAX_ARCHIVE_ARRAYS = 4096
NAMES_KEY = "__names__"
"""In an archive that `run` wrote, the text that names its rows. It is no data."""

_Header = tuple[tuple[int, ...], bool, np.dtype[np.generic]]


class StoredArray:
    """An array in a .npy file or a .npz archive, whose header is known and whose values are read on demand."""

    def __init__(self, source: Path | bytes, member: str | None = None, header: _Header | None = None) -> None:
        self._source, self._member = source, member
        if header is None:
            with self._open() as file:
                header = _read_header(file)
        self.shape, self._fortran_order, self.dtype = header

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Array:
        with self._open() as file:
            _read_header(file)
            array = self._read(file, self.shape, "F" if self._fortran_order else "C")
            _check_end(file)
            return array

    def __iter__(self) -> Iterator[Array]:
        """Yields one entry of axis 0 at a time, so that memory does not grow with their number."""
        if self._fortran_order:
            yield from self.read()
            return
        with self._open() as file:
            _read_header(file)
            for _ in range(len(self)):
                yield self._read(file, self.shape[1:], "C")
            _check_end(file)

    def _read(self, file: IO[bytes], shape: tuple[int, ...], order: "np._OrderACF") -> Array:
        size = math.prod(shape) * self.dtype.itemsize
        if size > MAX_LOADED_BYTES:
            raise ValueError(f"an array of {size:,} bytes is over the limit of {MAX_LOADED_BYTES:,}")
        content = file.read(size)
        if len(content) < size:
            raise ValueError("it is truncated")
        return np.frombuffer(content, self.dtype).reshape(shape, order=order)

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with _reporting(self._source), _open(self._source) as file:
            if self._member is None:
                yield file
            else:
                with zipfile.ZipFile(file) as archive, archive.open(self._member) as member:
                    yield member


def open_archive(source: Path | bytes) -> dict[str, StoredArray]:
    with _reporting(source), _open(source) as file, zipfile.ZipFile(file) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy") and name != f"{NAMES_KEY}.npy"]
        if len(members) > MAX_ARCHIVE_ARRAYS:
            raise ValueError(f"it has {len(members):,} arrays, and the limit is {MAX_ARCHIVE_ARRAYS:,}")
        stored = {}
        for name in members:
            with archive.open(name) as member:
                stored[name.removesuffix(".npy")] = StoredArray(source, name, _read_header(member))
    return stored


def archive_bytes(arrays: Mapping[str, Array], comment: bytes = b"") -> bytes:
    """The arrays as a .npz file. np.savez takes names as keywords, so it cannot store a tensor called 'file'."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.comment = comment
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return content.getvalue()


def archive_comment(path: Path) -> bytes:
    with _reporting(path), zipfile.ZipFile(path) as archive:
        return archive.comment


def _open(source: Path | bytes) -> IO[bytes]:
    return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")


def _check_end(file: IO[bytes]) -> None:
    if file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
        raise ValueError("it holds several arrays, saved one after another; stack them, or give each a file")


def _read_header(file: IO[bytes]) -> _Header:
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, fortran_order, dtype = read(file)
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds {dtype} values, not real numbers (pickled objects are never loaded)")
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    return shape, fortran_order, dtype


@contextmanager
def _reporting(source: Path | bytes) -> Iterator[None]:
    name = source if isinstance(source, Path) else "the stored arrays"
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or error}.") from error
    except MemoryError:
        raise
    except Exception as error:  # NumPy parses the header as Python, and an archive may use any decompressor.
        raise InputError(f"Cannot read {name} as a NumPy file: {error}.") from error
