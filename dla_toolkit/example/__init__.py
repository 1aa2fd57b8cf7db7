"""Two small models and pictures for them, so that the manual can be followed with no download."""

import io
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from PIL import Image

from dla_toolkit._util.files import StrPath, as_path
from dla_toolkit._util.saving import write_files
from dla_toolkit.example.classifier import classifier_files
from dla_toolkit.example.detector import detector_files

_Content = onnx.ModelProto | Image.Image | str


def write_example(folder: StrPath) -> None:
    """Writes all the files, or none if one would replace a file that is not an earlier example's."""
    folder, files = as_path(folder, "output"), {**classifier_files(), **detector_files()}
    write_files(
        folder,
        {name: _encoded(content) for name, content in files.items()},
        lambda: [name for name, content in files.items() if _holds(folder / name, content)],
        "example",
    )


def _encoded(content: _Content) -> bytes:
    if isinstance(content, Image.Image):
        content.save(file := io.BytesIO(), "png", compress_level=1)
        return file.getvalue()
    return content.encode() if isinstance(content, str) else bytes(content.SerializeToString())


def _holds(path: Path, content: _Content) -> bool:
    """Whether the file is this content, give or take another machine's rounding."""
    if not path.is_file():
        return False
    try:
        if isinstance(content, Image.Image):
            with Image.open(path) as found:
                return found.size == content.size and np.allclose(np.asarray(found), np.asarray(content), atol=1)
        if isinstance(content, str):
            return path.read_bytes() == content.encode()
        return bool(onnx.load(path, load_external_data=False).graph.name == content.graph.name)
    except (OSError, ValueError, DecodeError):
        return False
