"""Builds what is not yet a loadable, and caches builds by the content of all that goes into them."""

import contextlib
import hashlib
import logging
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from dla_toolkit import __version__, system
from dla_toolkit._util import files
from dla_toolkit._util.options import option, option_name
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.bundle import Loadable, is_loadable

log = logging.getLogger(__name__)

PATH_OPTIONS = ("calibration_data", "calibration_cache")
_BLOCK_BYTES = 1 << 20


def obtain_loadable(model: str | None, build: Mapping[str, Any], cache: str | None = None) -> tuple[Loadable, bool]:
    """The loadable, and whether it came from the cache."""
    if model is not None and is_loadable(model):
        if given := [
            name for name, value in build.items() if value is not None and (name, value) != ("target", "auto")
        ]:
            raise InputError(
                f"{model} is already built, so {option_name(given[0])} cannot apply. Drop it.", option=given[0]
            )
        return Loadable.open(model), False
    from dla_toolkit.building import build_loadable

    if cache is None:
        return build_loadable(model, **build), False
    path = Path(cache) / build_key(model, build) / (Path(model or "sample").stem + ".dla")
    with contextlib.suppress(InputError):
        if (cached := Loadable.open(path)).manifest:
            cached.examples()
            return cached, True
    if path.exists():  # The entry is damaged, perhaps past recognition, so that the build would not replace it.
        shutil.rmtree(path.parent, ignore_errors=True)
    return build_loadable(model, output=path, **build), False


def with_placeholder_scales(model: str, build: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a build that is only to be timed. In INT8 with no source of scales, noise calibrates it.

    One that is to be saved, or to reach an accuracy, is left to be refused.
    """
    needs_real_scales = any(build.get(name) is not None for name in (*PATH_OPTIONS, "output", "min_sqnr"))
    if build.get("precision") != "int8" or needs_real_scales or is_loadable(model) or Path(model).is_dir():
        return dict(build)
    from dla_toolkit.compiler.frontend import load_model
    from dla_toolkit.compiler.options import ModelKeywords, ModelOptions
    from dla_toolkit.data.synthetic import Pattern, input_bounds

    options = ModelOptions.from_keywords({name: build.get(name) for name in ModelKeywords.__annotations__})
    loaded = load_model(model, options)
    if loaded.imported_scales:
        return dict(build)
    log.warning(
        "The model has no INT8 scales, so it is timed with placeholders. Its outputs mean nothing, and no loadable is "
        "saved. Give %s to time the build that you would ship.",
        option("calibration_data"),
    )
    noise = Pattern(0, 1.0, input_bounds(loaded.interface)).feeds(loaded.interface)
    return {**build, "calibration_data": [noise], "repair": False, "accept_loss": True}


def build_key(model: str | None, build: Mapping[str, Any]) -> str:
    contents = {name: content_digest(Path(build[name])) for name in PATH_OPTIONS if build.get(name)}
    machine = __version__, system.is_tegra(), system.read_board(), system.tensorrt_version()
    sources = [content_digest(path) for path in _model_files(Path(model))] if model else None
    return hashlib.sha256(msgspec.json.encode([sources, {**build, **contents}, machine], order="sorted")).hexdigest()


def content_digest(path: Path) -> str:
    """A hash of a file, or of every file in a folder, in order."""
    digest = hashlib.sha256()
    try:
        for file in filter(Path.is_file, files.walk(path)) if path.is_dir() else [path]:
            with file.open("rb") as stream:
                while block := stream.read(_BLOCK_BYTES):
                    digest.update(block)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return digest.hexdigest()


def _model_files(model: Path) -> Iterator[Path]:
    yield model
    if model.is_file() and not is_loadable(model):
        import onnx
        from google.protobuf.message import DecodeError

        with contextlib.suppress(DecodeError):  # The build will say what is wrong with it.
            graph = onnx.load_model_from_string(files.read_bytes(model, "model")).graph
            tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
            names = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
            yield from (files.inside(model.parent, name) for name in sorted(names))
