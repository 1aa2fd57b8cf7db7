"""Predictor: from a frame of any size to what the model finds in it."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from dla_toolkit._util import files
from dla_toolkit._util.options import option
from dla_toolkit._util.text import device_text, names_text, shape_text
from dla_toolkit._util.values import checked
from dla_toolkit.data.frame import Frame
from dla_toolkit.data.images import open_picture, picture_frame
from dla_toolkit.data.resizing import ImageShape
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.bundle import Loadable, LoadableSource
from dla_toolkit.loadable.manifest import Interface
from dla_toolkit.loadable.placement import Placement
from dla_toolkit.loadable.preprocess import Preprocess
from dla_toolkit.loadable.task import DETECTORS, TaskKind, TaskSpec, stated_names
from dla_toolkit.predict.packed import PackedHead, PassingCells, is_packed_at_end, without_tail
from dla_toolkit.runtime.arrays import as_result, as_tuple
from dla_toolkit.runtime.options import PoolOptions
from dla_toolkit.runtime.pool import Pool
from dla_toolkit.tasks.decoding import (
    CellDecoder,
    TableDecoder,
    check_decoder,
    decode_plain,
    select,
    table_of,
    users_rule,
)
from dla_toolkit.tasks.labels.names import GivenNames, given_names, renamed
from dla_toolkit.tasks.plain import with_implied_preprocess
from dla_toolkit.tasks.results import Detections, Prediction
from dla_toolkit.types import Array

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Predictor:
    """Runs a loadable on frames, and gives its results in each frame's pixels. docs/predicting.md describes it.

    `cores` and `options` are Pool's. Threads may share a Predictor.
    """

    def __init__(
        self,
        loadable: LoadableSource,
        *,
        confidence: float = 0.25,
        iou: float = 0.7,
        cores: Iterable[int] | int | None = None,
        decode: Callable[[Any], Any] | None = None,
        max_detections: int = 300,
        task: TaskKind | None = None,
        names: GivenNames = None,
        **options: "Unpack[PoolOptions]",
    ) -> None:
        self._rule = users_rule(confidence, iou, max_detections)
        check_decoder(decode)
        self.loadable, self.interface, self.preprocess = _taking_frames(Loadable.open(loadable))
        first, self._decode = self.interface.inputs[0], decode
        image, self._batch = ImageShape.of(first), (first.shape[0] or 1) if len(first.shape) == 4 else 1
        self._placement = functools.lru_cache(maxsize=64)(
            functools.partial(Placement.of, self.preprocess, input_size=(image.width, image.height))
        )
        open_pool = functools.partial(
            Pool, cores=cores if cores is None or isinstance(cores, Iterable) else [cores], **options
        )
        asked = None if task is None else checked("task", task, TaskKind)
        found, given = self.interface.task if decode else self._task(asked, open_pool), given_names(names)
        self.task = renamed(found, given) if found and not decode else found
        numbered = self.task.class_names if self.task and not decode else {}
        self.names = numbered or dict(enumerate(given or stated_names(self.interface.metadata)))
        shortened = without_tail(self.loadable, self.task) if self.task and not decode else None
        with ExitStack() as unless_ready:
            self._pool = unless_ready.enter_context(open_pool(shortened or self.loadable))
            self._choose_decoder(shortened, options.get("check_values", True))
            unless_ready.pop_all()
        self.cores, self.device, self.mode = self._pool.cores, self._pool.device, self._pool.mode

    def __call__(self, frame: Any) -> Any:
        """The result for a Frame, a uint8 array, a Pillow picture, or a picture file's path."""
        frames = [self._as_frame(frame)]
        return self._results(self._pool.submit(self._filled(frames)), [self._place(frames[0])])[0]

    def map(self, frames: Iterable[Any]) -> Iterator[Any]:
        """The results in order, with several frames in flight. A frame's memory is free again once the next is read."""
        if isinstance(frames, str | Frame) or not isinstance(frames, Iterable) or getattr(frames, "ndim", 4) != 4:
            raise InputError(f"map takes many frames, not one {type(frames).__name__}. For one, call the Predictor.")
        return self._mapped(iter(frames))

    def close(self) -> None:
        """Let the frames in flight finish, and free the cores. It may be repeated."""
        self._pool.close()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._pool.__exit__(kind)

    def __repr__(self) -> str:
        where = device_text(self.device, " and ".join(map(str, self.cores)), self.mode)
        return f"<Predictor ({self.task or 'no known task'}) of the loadable {self.loadable.name}, on {where}>"

    def _task(self, asked: TaskKind | None, open_pool: Callable[[Loadable], Pool]) -> TaskSpec:
        task = self.interface.task
        if not task or asked not in (None, task.kind):
            from dla_toolkit.predict.stored import find_task

            with open_pool(self.loadable) as pool:
                picture = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
                task = find_task(self.loadable, asked, pool.contexts[0].trace(self._filled([Frame(picture, "rgb")])))
        if not task:
            shape = shape_text(self.interface.outputs[0].shape)
            what = f"{'a YOLO head ' * (asked in DETECTORS)}for {asked}" if asked else "a head that we know"
            cure = "Give" if asked else f"Say what it is for with {option('task')}, or give"
            raise InputError(
                f"The first output of the loadable {self.loadable.name} is {shape}, which is not {what}. {cure} "
                "Predictor a function that reads it, as decode=."
            )
        return task

    def _choose_decoder(self, shortened: Loadable | None, check_values: bool) -> None:
        task = self.task
        self._cells = CellDecoder(task, task.dla_head, self._rule) if shortened and task and task.dla_head else None
        self._table = TableDecoder(task, self._rule) if task and task.is_detector else None
        if task and shortened and self._cells and is_packed_at_end(shortened):
            head, gate = self._cells.head.head, self._cells.gate
            for context in self._pool.contexts:
                context.read_packed(lambda tensors: PackedHead(head, task.outputs[1:], gate, tensors, check_values))

    def _mapped(self, frames: Iterator[Any]) -> Iterator[Any]:
        waiting: deque[list[Placement]] = deque()

        def batches() -> Iterator[Any]:
            own = (_copied(each) if self._batch > 1 else each for each in map(self._as_frame, frames))
            for batch in _batched(own, self._batch):
                _check_distinct(batch)
                waiting.append([self._place(frame) for frame in batch])
                yield (self._filled(batch),)

        for outputs in self._pool.map(batches()):
            yield from self._results(outputs, waiting.popleft())

    def _as_frame(self, given: Any) -> Frame:
        if isinstance(given, Frame):
            frame = given
        elif files.is_path(given) or hasattr(given, "getbands"):
            picture = open_picture(given, self.preprocess.white_level) if files.is_path(given) else given
            frame = picture_frame(picture, self.interface.inputs[0])
        else:
            frame = Frame(given, self._format_of(given))
        if frame.batch > 1:
            raise InputError(f"That is a batch of {frame.batch} frames. Give one, or give several to map().")
        return frame

    def _format_of(self, array: Any) -> str:
        shape = tuple(getattr(array, "shape", ()))
        channels = 1 if len(shape) == 2 else shape[-1] if len(shape) in (3, 4) else 0
        order = "bgr" if self.interface.image_input in ("bgr", "bgra") else "rgb"
        if channels not in (1, 3, 4):
            found = shape_text(shape) if shape else type(array).__name__
            raise InputError(
                f"A frame is a uint8 array of HxWx3, HxWx4 or HxW, a Frame, a Pillow picture or a path; got {found}."
            )
        return {1: "grey", 3: order, 4: f"{order}a"}[channels]

    def _filled(self, frames: list[Frame]) -> Frame | list[Frame]:
        """The frames as one submission. A batch is fixed, so the last frame fills what is left of it."""
        return frames[0] if self._batch == 1 else frames + frames[-1:] * (self._batch - len(frames))

    def _place(self, frame: Frame) -> Placement:
        return self._placement(frame.size, region=frame.region)

    def _results(self, outputs: Any, placements: Sequence[Placement]) -> list[Any]:
        found = self._decoded(outputs, len(placements))
        return [_in_frame(each, placement) for each, placement in zip(found, placements, strict=False)]

    def _decoded(self, outputs: Any, count: int) -> list[Any]:
        """The results for the first pictures of a batch, in the input's pixels."""
        task, images = self.task, range(count)
        if isinstance(outputs, PassingCells) and self._cells:
            return [self._cells.from_cells(outputs.cells[i], _of(outputs.prototypes, i)) for i in images]
        arrays = [_on_host(each) for each in as_tuple(outputs)]
        if self._decode or not task:
            if self._batch > 1 and (odd := [each.shape for each in arrays if each.shape[:1] != (self._batch,)]):
                raise InputError(
                    f"An output is {shape_text(odd[0])}, so it cannot be parted among the batch's {self._batch} frames "
                    "for decode. Build for a batch of one, or use Context.submit."
                )
            return [self._users(arrays if self._batch == 1 else [each[i : i + 1] for each in arrays]) for i in images]
        named = {spec.name: array for spec, array in zip(self._pool.outputs, arrays, strict=True)}
        prototypes = named[task.outputs[1]] if task.kind == "segment" else None
        if self._cells:
            return [self._cells.from_tensors(named, i, _of(prototypes, i)) for i in images]
        if self._table:
            return [self._table.from_rows(table_of(task, named)[i], _of(prototypes, i)) for i in images]
        output = named[task.outputs[0]]
        return decode_plain(task, output, self.names) if output.shape[:1] == (self._batch,) else [output] * count

    def _users(self, arrays: list[Array]) -> Any:
        assert self._decode is not None
        found = self._decode(as_result(arrays))
        if not isinstance(found, Detections):
            return found
        return select(dataclasses.replace(found, names=found.names or self.names).checked(), self._rule)


def _taking_frames(loadable: Loadable) -> tuple[Loadable, Interface, Preprocess]:
    """The loadable with the preprocessing that its metadata implies, if it states none."""
    interface = loadable.manifest and with_implied_preprocess(loadable.manifest.interface)
    if not (loadable.manifest and interface and interface.preprocess):
        raise InputError(
            f"Nothing says how a frame becomes the input of the loadable {loadable.name}. Build it with "
            f"{option('preprocess')}, or with {option('mean')} and {option('std')}, and keep its manifest beside it."
        )
    if others := [tensor.name for tensor in interface.inputs[1:]]:
        raise InputError(f"Besides a picture, the model takes {names_text(others)}. Run it with Context.submit.")
    manifest = msgspec.structs.replace(loadable.manifest, interface=interface)
    return dataclasses.replace(loadable, manifest=manifest), interface, interface.preprocess


def _in_frame(found: Any, placement: Placement) -> Any:
    found = found.in_frame(placement) if isinstance(found, Prediction) else found
    if isinstance(found, Detections) and not (has_size := found.xyxy[:, 2:] > found.xyxy[:, :2]).all():
        return found[has_size.all(axis=1)]  # The others lie in a letterbox's padding.
    return found


def _of(batch: Array | None, image: int) -> Array | None:
    return None if batch is None else batch[image]


def _batched(frames: Iterator[Frame], size: int) -> Iterator[list[Frame]]:
    """Groups frames into batches. The frames before an error still make one."""
    batch: list[Frame] = []
    try:
        for frame in frames:
            batch.append(frame)
            if len(batch) == size:
                yield batch
                batch = []
    except Exception:
        yield from filter(None, [batch])
        raise
    yield from filter(None, [batch])


def _copied(frame: Frame) -> Frame:
    """A host frame in memory of its own, since a source may fill the same memory again before its batch is full."""
    if frame.is_on_gpu:
        return frame
    planes = tuple(plane.copy() for plane in frame.planes)
    return Frame(planes, frame.format, matrix=frame.matrix, full_range=frame.full_range, region=frame.region)


def _check_distinct(batch: list[Frame]) -> None:
    """Refuses GPU frames that share memory. They are not copied, so both would show the later picture."""
    on_gpu = [(frame.arrays[0], frame.region) for frame in batch if frame.is_on_gpu and len(batch) > 1]
    places = {(getattr(array, "__cuda_array_interface__", {}).get("data", id(array)), at) for array, at in on_gpu}
    if len(places) < len(on_gpu):
        raise InputError("Two frames of one batch lie in the same GPU memory. Give each frame memory of its own.")


def _on_host(array: Any) -> Array:
    """An output as a NumPy array. A frame on the GPU gives outputs there, as our own arrays, PyTorch's or CuPy's."""
    if isinstance(array, np.ndarray):
        return array
    return np.asarray(next(getattr(array, name) for name in ("to_host", "cpu", "get") if hasattr(array, name))())
