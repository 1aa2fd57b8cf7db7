"""Streams of a model's inputs, from wherever users have them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dla_toolkit._util import files
from dla_toolkit._util.arithmetic import ceil_div
from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text, plural, shape_text
from dla_toolkit.data import arrays, batches, images
from dla_toolkit.data.arrays import StoredArray
from dla_toolkit.data.frame import Frame
from dla_toolkit.data.pixel_range import PixelRangeCheck
from dla_toolkit.data.resizing import ImageShape, to_input
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.descriptor import unnamed_inputs_error
from dla_toolkit.loadable.manifest import Interface, Tensor
from dla_toolkit.loadable.preprocess import FRAME_CHANNELS
from dla_toolkit.loadable.storage import is_stored_examples
from dla_toolkit.packing import as_array
from dla_toolkit.types import Array, Feeds

if TYPE_CHECKING:
    from dla_toolkit.data.picture_files import PictureReader

log = logging.getLogger(__name__)

_Column = Array | StoredArray | images.StoredPictures


class Samples:
    """Feeds by input name, in the model's shapes and types. Iterable again, unless its source is an iterator.

    The source is a file, a folder, an array, a Frame, a dict of those, or an iterable of those or of tuples in input
    order. PyTorch's batches may hold labels too. Entries are regrouped into the model's batches, and a last short batch
    is filled by repeating its entries.

    `names` has one name for each entry that the latest iteration has read so far: its file (`cal/a.png`), with its
    place if the file holds several (`cal/b.npy[3]`), or `sample 3` for data in memory. Filling adds no names.

    With `checked`, arrays that the model's preprocessing could not have given are refused. With `by_name`, so are
    inputs that come without their names: nothing tells their order.
    """

    def __init__(self, source: Any, interface: Interface, *, checked: bool = True, by_name: bool = False) -> None:
        self._interface, self._checked, self._by_name = interface, checked, by_name
        self.batch = _batch_size(interface)
        self._items = _items(source if by_name else batches.inputs_only(source, interface), len(interface.inputs))
        self.names: list[str] = []
        self._reader: PictureReader | None = None

    def __iter__(self) -> Iterator[Feeds]:
        pending: list[Feeds] = []
        self.names = []
        pixels = PixelRangeCheck.of(self._interface) if self._checked else None
        for name, entry in self._entries():
            self.names.append(name or f"sample {len(self.names)}")
            if pixels:
                pixels.add(entry, self.names[-1])
            pending.append(entry)
            if len(pending) == (self.batch or 1):
                yield self._join(pending)
                pending = []
        if pending:
            yield self._join([pending[index % len(pending)] for index in range(self.batch or 1)])
        if not self.names:
            hint = " An iterator can be used only once." if isinstance(self._items, Iterator) else ""
            raise InputError(f"The data holds no samples.{hint}")
        if pixels:
            pixels.finish()

    def __length_hint__(self) -> int:
        """The number of batches, for progress bars, or 0 if it is unknown."""
        if not isinstance(self._items, list):
            return 0
        entries = len(self._items)
        if entries == 1:
            column = self._columns(self._items[0])[0]
            entries = len(column) if column.ndim >= len(self._interface.inputs[0].shape) > 0 else 1
        return ceil_div(entries, self.batch or 1)

    def batch_names(self, index: int) -> list[str]:
        """The names of the entries in the feeds that were yielded as number `index`."""
        size = self.batch or 1
        return self.names[index * size : (index + 1) * size]

    def picture_size(self, path: Path) -> tuple[int, int]:
        """The upright width and height of a picture file that has been read."""
        assert self._reader
        return self._reader.sizes[path]

    def _entries(self) -> Iterator[tuple[str | None, Feeds]]:
        tensors = self._interface.inputs
        for index, item in enumerate(self._items):
            where = str(item) if files.is_path(item) else f"item {index} of the data"
            columns = [self._rows(c, tensor, where) for c, tensor in zip(self._columns(item), tensors, strict=True)]
            if len({count for count, _ in columns}) > 1:
                raise InputError(f"The inputs in {where} hold unequal numbers of samples: {[n for n, _ in columns]}.")
            file = " + ".join(map(str, _paths(item))) or None
            for place, row in enumerate(zip(*(rows for _, rows in columns), strict=True)):
                name = f"{file}[{place}]" if file and columns[0][0] > 1 else file
                yield name, {tensor.name: array for tensor, array in zip(tensors, row, strict=True)}

    def _columns(self, item: Any) -> list[_Column]:
        """An item's data for each input, in the model's order."""
        tensors = self._interface.inputs
        names = [tensor.name for tensor in tensors]
        if files.is_path(item) and Path(item).suffix.lower() == ".npz":
            stored = arrays.open_archive(_data_file(item))
            item = list(stored.values()) if len(stored) == len(names) == 1 else stored
        if isinstance(item, Mapping):
            if missing := [name for name in names if name not in item]:
                raise InputError(f"The data lacks input {names_text(missing)}; it has {names_text(map(str, item))}.")
            item = [item[name] for name in names]
        elif self._by_name:
            raise unnamed_inputs_error(names)
        values = item if isinstance(item, tuple | list) else [item]
        if len(values) != len(names):
            raise InputError(
                f"The model has {plural(len(names), 'input')}, {names_text(names)}, but the data gives {len(values)}. "
                "Give one array for each and no labels, or a .npz file or dict by input name."
            )
        return [self._column(value, tensor) for value, tensor in zip(values, tensors, strict=True)]

    def _column(self, value: Any, tensor: Tensor) -> _Column:
        if isinstance(value, Frame):
            preprocess = self._interface.preprocess if tensor == self._interface.inputs[0] else None
            return to_input(value, tensor, images.required(preprocess, "A Frame"))
        if not files.is_path(value):
            return value if isinstance(value, StoredArray) else as_array(value, f"The data for input {tensor.name!r}")
        path = _data_file(value)
        if path.suffix.lower() == ".npy":
            return StoredArray(path)
        if path.suffix.lower() == ".npz":
            stored = arrays.open_archive(path)
            if tensor.name not in stored and len(stored) != 1:
                raise InputError(f"{path} lacks input {tensor.name!r}; it has {names_text(stored)}.")
            return stored[tensor.name] if tensor.name in stored else next(iter(stored.values()))
        if path.suffix.lower() not in images.SUFFIXES:
            raise InputError(f"{path} is not a .npy or .npz file, nor a picture ({' '.join(images.SUFFIXES)}).")
        return images.StoredPictures(path, tensor, self._interface.preprocess, self._picture_reader(path))

    def _picture_reader(self, first: Path) -> "PictureReader":
        """The one reader of all the data's pictures, so that they have one white level."""
        if self._reader is None:
            items = self._items if isinstance(self._items, list | tuple) else [first]
            pictures = [path for item in items for path in _paths(item) if path.suffix.lower() in images.SUFFIXES]
            preprocess = self._interface.preprocess
            self._reader = images.picture_reader(preprocess.white_level if preprocess else None, pictures)
        return self._reader

    def _rows(self, column: _Column, tensor: Tensor, where: str) -> tuple[int, Iterator[Array]]:
        """How many entries a column holds, and each of them. Any leading axes count entries."""
        shape, as_frames = self._entry_shape(column, tensor, where)
        leading = column.ndim - len(shape)
        if leading < 0 or tuple(column.shape[leading:]) != shape:
            raise InputError(
                f"{where} has shape {shape_text(column.shape)}, but input {tensor.name!r} needs samples of "
                f"{shape_text(shape)}, alone or stacked along axis 0."
            )
        if 0 in column.shape:
            return 0, iter(())
        chunks = column if leading else [column if isinstance(column, np.ndarray) else column.read()]
        rows = (row for chunk in chunks for row in np.reshape(chunk, (-1, *shape)))
        return int(np.prod(column.shape[:leading])), (self._real(row, tensor, as_frames) for row in rows)

    def _entry_shape(self, column: _Column, tensor: Tensor, where: str) -> tuple[tuple[int, ...], bool]:
        if column.dtype.kind not in ("biuf" if np.dtype(tensor.dtype).kind == "f" else "biu"):
            raise InputError(f"{where} holds {column.dtype} values, but input {tensor.name!r} is {tensor.dtype}.")
        if column.dtype != np.uint8 or np.dtype(tensor.dtype).kind != "f":
            return tuple(size or 0 for size in tensor.shape[1 if self.batch else 0 :]), False
        kind = self._interface.image_input
        if not kind or tensor != self._interface.inputs[0]:
            raise InputError(
                f"{where} holds uint8 pixels, but input {tensor.name!r} takes real values. Give preprocessed float "
                f"arrays or picture files, or build with {option('image_input')}."
            )
        image, shape = ImageShape.of(tensor), tuple(column.shape)
        if kind == "grey" and (shape[-2:] == (image.height, image.width) or len(shape) < 3 or shape[-1] > 4):
            return shape[-2:], True
        return (*(shape[-3:-1] if len(shape) > 2 else (image.height, image.width)), FRAME_CHANNELS[kind]), True

    def _real(self, row: Array, tensor: Tensor, as_frame: bool) -> Array:
        kind, preprocess = self._interface.image_input, self._interface.preprocess
        if as_frame and kind and preprocess:
            image, row = ImageShape.of(tensor), np.atleast_3d(row)
            is_fitted = row.shape[:2] == (image.height, image.width)  # As submit takes it.
            row = (
                images.normalize(row, kind, preprocess, image)
                if is_fitted
                else to_input(Frame(row, kind), tensor, preprocess)[0]
            )
        with np.errstate(over="ignore"):
            converted = row.astype(tensor.dtype, order="C")
        if converted.dtype.kind != "f" and not np.array_equal(converted, row):
            raise InputError(f"The data for input {tensor.name!r} has values that {tensor.dtype} cannot hold.")
        return converted

    def _join(self, entries: list[Feeds]) -> Feeds:
        return {
            tensor.name: np.stack([entry[tensor.name] for entry in entries]).reshape([n or 0 for n in tensor.shape])
            for tensor in self._interface.inputs
        }


def read_samples(source: Any, interface: Interface, *, checked: bool = True, by_name: bool = False) -> Samples:
    return source if isinstance(source, Samples) else Samples(source, interface, checked=checked, by_name=by_name)


def as_submit(run: Callable[[Feeds], Mapping[str, Array]], interface: Interface) -> Callable[..., Any]:
    """Gives a function of feeds the manners of `Context.submit`, so that one metric can score either."""

    def submit(*given: Any) -> Any:
        named = len(given) == 1 and isinstance(given[0], Mapping)
        feeds, *surplus = Samples([given[0] if named else given], interface, checked=False)
        if surplus:
            raise InputError("These arrays hold more than the one batch that submit takes.")
        results = run(feeds)
        outputs = tuple(results[tensor.name] for tensor in interface.outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    return submit


def _batch_size(interface: Interface) -> int | None:
    """The first dimension, if all inputs share one. A lone CHW picture has none."""
    first = {tensor.shape[0] if len(tensor.shape) > 1 else None for tensor in interface.inputs}
    unbatched_picture = interface.preprocess and len(interface.inputs[0].shape) == 3
    return first.pop() if len(first) == 1 and not unbatched_picture else None


def _paths(item: Any) -> list[Path]:
    values = item.values() if isinstance(item, Mapping) else item if isinstance(item, tuple | list) else [item]
    return list(dict.fromkeys(Path(value) for value in values if files.is_path(value)))


def _data_file(source: files.StrPath) -> Path:
    """The path, if it is a regular file. Opening a pipe would wait for ever."""
    path = files.as_path(source, "data")
    if not path.is_file():
        raise InputError(f"The data {path} {'is not a regular file' if path.exists() else 'does not exist'}.")
    return path


def _items(source: Any, inputs: int) -> Iterable[Any]:
    if files.is_path(source):
        return folder_files(Path(source)) if files.as_path(source, "data").is_dir() else [_data_file(source)]
    if isinstance(source, Mapping | Frame) or hasattr(source, "__array__"):
        return [source]
    if inputs > 1 and isinstance(source, tuple | list) and source and hasattr(source[0], "__array__"):
        return [source]  # One array for each input.
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        raise InputError(f"Data must be a path, an array, a dict or an iterable; got {type(source).__name__}.")
    return source


def folder_files(folder: Path) -> list[Path]:
    """The pictures or the arrays in a folder and its subfolders, in name order. Hidden files are left out."""
    visible = [path for path in files.walk(folder) if not is_stored_examples(path)]
    for path in visible:
        could_be_data = path.suffix.lower() in (*images.SUFFIXES, *arrays.SUFFIXES) or not path.suffix[1:].isalpha()
        if could_be_data and not files.exists(path):
            raise InputError(f"The data {path} is a link that leads nowhere. Mend it, or remove it.")
    pictures = [path for path in visible if path.suffix.lower() in images.SUFFIXES]
    stored = [path for path in visible if path.suffix.lower() in arrays.SUFFIXES]
    if pictures and stored:
        raise InputError(
            f"The folder {folder} holds pictures ({pictures[0].name}) and arrays ({stored[0].name}). Keep one kind."
        )
    converted = {path.stem for path in pictures or stored}
    for path in visible:
        if path.suffix.lower() in images.UNREADABLE_SUFFIXES and path.stem not in converted:
            raise InputError(f"{path} is a picture in a format that we cannot read. Save it as PNG, or move it away.")
    if not pictures and not stored:
        raise InputError(f"The folder {folder} holds no pictures and no .npy or .npz files.")
    if stray := sorted(set(visible) - {*pictures, *stored}):
        log.info(
            "Skipping what is neither a picture nor an array in %s: %s.", folder, names_text(p.name for p in stray)
        )
    return pictures or stored
