"""Users' loadables, scales and data, in the forms in which `Remote.call` can send them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dla_toolkit._util import files
from dla_toolkit.data import batches
from dla_toolkit.data.samples import folder_files
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.bundle import Loadable, LoadableSource
from dla_toolkit.loadable.calibration_cache import read_cache
from dla_toolkit.loadable.storage import FOLDER_EXAMPLES, FOLDER_PLAN, FOLDER_RECIPES
from dla_toolkit.packing import as_array
from dla_toolkit.remote.client import Upload
from dla_toolkit.remote.wire import transform


def loadable_to_send(source: LoadableSource) -> Loadable:
    """The loadable with its examples in memory. Running needs no recipes."""
    loadable = Loadable.open(source)
    return dataclasses.replace(loadable, built_examples=loadable.examples(), built_recipes=None)


def prepared_to_send(folder: files.StrPath) -> Upload:
    """The files that `prepare` wrote, and nothing else that the folder may hold."""
    path = files.as_path(folder, "prepared folder")
    if not (path / FOLDER_PLAN).is_file():
        raise InputError(f"The folder {folder} has no {FOLDER_PLAN}. Give a folder that prepare wrote.")
    patterns = FOLDER_PLAN, FOLDER_EXAMPLES, FOLDER_RECIPES, "[0-9]*-dla.onnx", "[0-9]*-host.onnx"
    return Upload(path, [file for pattern in patterns for file in path.glob(pattern)])


def scales_to_send(scales: Any) -> Any:
    return read_cache(scales) if files.is_path(scales) else scales


def data_to_send(data: Any, loadable: Loadable | None = None) -> Any:
    """Any form of data, as `received_data` takes it. A folder or a stream goes item by item, as far as it is read.

    Of PyTorch's batches, only the inputs of `loadable` go.
    """
    if data is None:
        return None
    if files.is_path(data) and files.as_path(data, "data").is_dir():
        return _Items(folder_files(Path(data)))
    if loadable and loadable.manifest:
        data = batches.inputs_only(data, loadable.manifest.interface)
    is_whole = files.is_path(data) or isinstance(data, Mapping | tuple | list) or hasattr(data, "__array__")
    return _item_to_send(data) if is_whole or not isinstance(data, Iterable) else _Items(data)


def data_path_to_send(source: files.StrPath) -> Upload:
    """A file or a folder of data, all at once."""
    path = files.as_path(source, "data")
    return Upload(path, folder_files(path) if path.is_dir() else None)


def received_data(sent: Any) -> Any:
    return _Fetched(sent) if callable(sent) else sent


def _item_to_send(item: Any) -> Any:
    if files.is_path(item):
        return Upload(files.as_path(item, "data"))
    if isinstance(item, Mapping):
        return {name: _item_to_send(value) for name, value in item.items()}
    if isinstance(item, tuple | list):
        return [_item_to_send(value) for value in item]
    return as_array(item, "The data")


class _Items:
    """A source of items for the other side. Called with 0, 1, 2 and so on, it gives each in a list, and then []."""

    def __init__(self, source: Iterable[Any]) -> None:
        self._source = source
        self._rest: Iterator[Any] = iter(())

    def __call__(self, index: int) -> list[Any]:
        if index == 0:
            self._rest = iter(self._source)
        for item in self._rest:
            return [_item_to_send(item)]
        return []


class _Fetched:
    """The items of an `_Items`. Each one's files are removed once read, so a data set need not fit on the board."""

    def __init__(self, fetch: Callable[[int], list[Any]]) -> None:
        self._fetch = fetch

    def __iter__(self) -> Iterator[Any]:
        index = 0
        while items := self._fetch(index):
            yield items[0]
            transform(items, lambda value: value.unlink(missing_ok=True) if isinstance(value, Path) else None)
            index += 1
