"""SHA-256 digests, in hex, of bytes, files and plain values."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from dla_toolkit.errors import InputError

_PIECE_BYTES = 1 << 18


def sha256(content: bytes | Path) -> str:
    """The digest of some bytes, or of a file of any size."""
    digest = hashlib.sha256()
    for piece in [content] if isinstance(content, bytes) else pieces_of(content):
        digest.update(piece)
    return digest.hexdigest()


def sha256_of_json(value: Any) -> str:
    """The digest of a value's JSON, whatever the order of its keys."""
    return sha256(msgspec.json.encode(value, order="sorted"))


def pieces_of(content: bytes | Path) -> Iterator[bytes]:
    """Yields some bytes, or a file's content, a piece at a time."""
    if isinstance(content, bytes):
        yield from (content[start : start + _PIECE_BYTES] for start in range(0, len(content), _PIECE_BYTES))
        return
    try:
        with content.open("rb") as file:
            while piece := file.read(_PIECE_BYTES):
                yield piece
    except OSError as error:
        raise InputError(f"Cannot read {content}: {error.strerror}.") from error
