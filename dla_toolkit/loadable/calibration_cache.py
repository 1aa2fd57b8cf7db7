"""TensorRT's calibration cache: a header line, then `name: hex`, the float32 bits of each tensor's scale."""

import re
import struct
from collections.abc import Mapping

from dla_toolkit._util import files
from dla_toolkit.errors import InputError

_HEADER = re.compile(r"TRT-[\w.]+-\w+")  # Paddle2ONNX and many scripts write the version as 8XXX.
_ENTRY = re.compile(r"(.+):\s*([0-9a-fA-F]{1,8})")


def read_cache(path: files.StrPath) -> dict[str, float]:
    """Scales by tensor name. Real caches hold infinite ones, so a scale is judged only where it is used."""
    text = files.read_text(path, "calibration cache")
    lines = text.splitlines()
    numbered = [(number, line.rstrip()) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered or not _HEADER.fullmatch(numbered[0][1].strip()):
        raise InputError(f"{path} is not a TensorRT calibration cache: its first line should be like {_header((8,))}.")
    bits: dict[str, int] = {}
    for number, line in numbered[1:]:
        if not (entry := _ENTRY.fullmatch(line)):
            raise InputError(f"{path}, line {number}: expected 'tensor name: 8 hex digits', found {line[:80]!r}.")
        if number == len(lines) and text.endswith(line) and len(entry[2]) < 8 and entry[2] != "0":
            raise InputError(f"{path}, line {number}: the file ends in the middle of a scale. Copy it again.")
        if bits.setdefault(entry[1], int(entry[2], 16)) != int(entry[2], 16):
            raise InputError(f"{path}, line {number}: tensor {entry[1]!r} already has another scale. Keep one.")
    return {name: struct.unpack(">f", value.to_bytes(4, "big"))[0] for name, value in bits.items()}


def format_cache(scales: Mapping[str, float], tensorrt: tuple[int, ...] = (8,)) -> bytes:
    """A cache that this release of TensorRT takes."""
    entries = (f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items() if name.isprintable())
    return "".join(f"{line}\n" for line in (_header(tensorrt), *entries)).encode()


def _header(tensorrt: tuple[int, ...]) -> str:
    """The first line of a cache of the one calibrator that DLA takes.

    NVIDIA's tools write 8600 for any TensorRT 8, which 10 rejects.
    """
    major, minor, patch = (*tensorrt, 0, 0)[:3]
    version = 8600 if major < 10 else 10000 * major + 100 * minor + patch
    return f"TRT-{version}-EntropyCalibration2"
