"""Builds what is not yet a loadable, and caches builds by the content of all that goes into them."""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dla_toolkit import system
from dla_toolkit._util import files
from dla_toolkit._util.hashing import sha256, sha256_of_json
from dla_toolkit._util.options import option, option_name
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.bundle import Loadable, is_loadable
from dla_toolkit.remote.client import own_digest

log = logging.getLogger(__name__)

PATH_OPTIONS = ("calibration_data", "calibration_cache")
_ACCURACY_OPTIONS = ("min_sqnr", "max_drop", "min_metric")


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
    needs_real_scales = any(build.get(name) is not None for name in (*PATH_OPTIONS, "output", *_ACCURACY_OPTIONS))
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
    """A digest of all that goes into a build: the model, the options' files, this machine and this copy of the code."""
    contents = {name: content_digest(Path(build[name])) for name in PATH_OPTIONS if build.get(name)}
    machine = own_digest(), system.is_tegra(), system.read_board(), system.tensorrt_version()
    sources = [content_digest(path) for path in _model_files(Path(model))] if model else None
    return sha256_of_json([sources, {**build, **contents}, machine])


def content_digest(path: Path) -> str:
    """A digest of a file, or of a folder's files with their names, which say what is read and for which input."""
    if not path.is_dir():
        return sha256(path)
    members = filter(Path.is_file, files.walk(path))
    return sha256_of_json([(os.fsencode(file.relative_to(path)), sha256(file)) for file in members])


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
