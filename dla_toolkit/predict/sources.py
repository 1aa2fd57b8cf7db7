"""Predicts on a picture, a folder of pictures or a video, and saves drawings and JSON Lines."""

import collections
import itertools
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
from PIL import Image

from dla_toolkit._util import files, saving
from dla_toolkit._util.progress import track
from dla_toolkit.data import images
from dla_toolkit.data.picture_files import PictureReader, count_pages
from dla_toolkit.data.samples import folder_files
from dla_toolkit.errors import InputError
from dla_toolkit.predict.drawings import DRAWING, drawing_paths, saving_drawings
from dla_toolkit.predict.predictor import Predictor
from dla_toolkit.predict.records import as_record
from dla_toolkit.tasks.drawing import draw
from dla_toolkit.tasks.results import Prediction

log = logging.getLogger(__name__)

VIDEO_SUFFIXES = (".avi", ".flv", ".h264", ".h265", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4", ".mpg", ".ts", ".webm")
RECORDS_NAME = "predictions.jsonl"

_RECORDS = saving.Kind("predictions", lambda path: files.read_start(path, 32).startswith(b'{"source":'))


@dataclass
class PredictionSummary:
    """What was predicted on and written. `found` counts detections, or else pictures, by the name of their class."""

    records: Path
    is_video: bool
    frames: int = 0
    drawings: list[Path] = field(default_factory=list)
    found: collections.Counter[str] = field(default_factory=collections.Counter)
    unreadable: list[InputError] = field(default_factory=list)
    """An error for each file that could not be read to its end. All the rest has its results."""


class _Item(NamedTuple):
    """A picture, what its record says of where it came from, and how its drawing is saved."""

    picture: Image.Image
    origin: dict[str, Any]
    save: Callable[[Image.Image], None]


def predict_files(predictor: Predictor, source: files.StrPath, output: files.StrPath) -> PredictionSummary:
    """Fills the folder `output`. It replaces nothing but its own earlier results, and checks that before it starts."""
    source, output = files.as_path(source, "source"), files.as_path(output, "output")
    if predictor.task and predictor.task.kind == "dense":
        raise InputError("The model gives plain tensors, with nothing to draw. Save them with `dla-toolkit run`.")
    if not (source.is_dir() or source.is_file()):
        raise InputError(f"The source {source} {'is not a regular file' if source.exists() else 'does not exist'}.")
    is_video = source.is_file() and source.suffix.lower() in VIDEO_SUFFIXES
    summary = PredictionSummary(output / RECORDS_NAME, is_video)
    with ExitStack() as stack:
        if is_video:
            draws = not predictor.task or predictor.task.kind != "embed"
            items, count = _video_items(source, output, stack, summary, draws)
        else:
            items, count = _picture_items(source, output, stack, summary, predictor.preprocess.white_level)
        records = stack.enter_context(_open_records(summary.records))
        ahead, behind = itertools.tee(items)
        results = predictor.map(item.picture for item in ahead)
        for found, item in zip(track(results, "Predicting", count), behind, strict=True):
            record, (width, height) = as_record(found), item.picture.size
            records.write(msgspec.json.encode(item.origin | {"width": width, "height": height} | record) + b"\n")
            if isinstance(found, Prediction):
                item.save(draw(item.picture, found))
            summary.frames += 1
            summary.found.update(each["name"] for each in record.get("detections", record.get("classes", [])[:1]))
        if not summary.frames:
            raise next(iter(summary.unreadable), InputError(f"The source {source} has only thumbnails."))
    return summary


@contextmanager
def _open_records(path: Path) -> Iterator[BinaryIO]:
    """Opens the JSON Lines. If the run stops, an earlier file stays, and the lines so far are saved beside it."""
    unfinished = path.with_suffix(".partial.jsonl")
    with saving.open_output(path, _RECORDS) as file:
        try:
            yield file
        except BaseException:
            if file.tell():
                file.flush()
                with saving.open_output(unfinished, _RECORDS) as copy, Path(file.name).open("rb") as lines:
                    shutil.copyfileobj(lines, copy)
                log.warning("The results so far are in %s.", unfinished)
            raise
    if _RECORDS.recognises(unfinished):
        unfinished.unlink()


@contextmanager
def _skipping_unreadable(summary: PredictionSummary) -> Iterator[None]:
    """Notes the error of a damaged file. One that asks for an option would come from every file, so it passes."""
    try:
        yield
    except InputError as error:
        if error.option:
            raise
        summary.unreadable.append(error)


def _picture_items(
    source: Path, output: Path, stack: ExitStack, summary: PredictionSummary, white_level: float | None
) -> tuple[Iterable[_Item], int]:
    paths = folder_files(source) if source.is_dir() else [source]
    paths = [path for path in paths if not DRAWING.recognises(path)] or paths  # Earlier results may lie among them.
    if paths[0].suffix.lower() not in images.SUFFIXES:
        kinds = ", ".join((*images.SUFFIXES, *VIDEO_SUFFIXES))
        raise InputError(f"The source {source} is not a picture, a folder of pictures or a video. We read {kinds}.")
    root, targets = source if source.is_dir() else source.parent, dict[Path, list[Path]]()
    for path in paths:
        with _skipping_unreadable(summary):
            targets[path] = drawing_paths(output / path.relative_to(root), count_pages(files.as_path(path, "picture")))
    drawings = collections.Counter(itertools.chain.from_iterable(targets.values()))
    saving.check_not_inputs(drawings, paths)
    for target, count in drawings.items():
        if count > 1:
            raise InputError(f"Two pictures would both be drawn as {target}. Rename one.")
        saving.check_file(target, DRAWING)
    reader, save = PictureReader(white_level, [*targets]), stack.enter_context(saving_drawings(summary.drawings))

    def items() -> Iterator[_Item]:
        for path, pages in targets.items():
            with _skipping_unreadable(summary):
                for number, (picture, target) in enumerate(zip(reader.read(path), pages, strict=True)):
                    origin = {"source": str(path.relative_to(root))} | ({"frame": number} if len(pages) > 1 else {})
                    yield _Item(picture, origin, partial(save, target))

    return items(), len(drawings)


def _video_items(
    source: Path, output: Path, stack: ExitStack, summary: PredictionSummary, draws: bool
) -> tuple[Iterable[_Item], int | None]:
    from dla_toolkit.predict.video import read_video, write_video

    target = output / f"{source.stem}.mp4"
    saving.check_not_inputs([target], [source])
    video = stack.enter_context(read_video(source))
    writer = stack.enter_context(write_video(target, video.rate)) if draws else None
    summary.drawings += [target] * draws

    def save(time: float, picture: Image.Image) -> None:
        assert writer is not None
        writer.add(picture, time)

    def items() -> Iterator[_Item]:
        with _skipping_unreadable(summary):
            for number, (picture, time) in enumerate(video):
                origin = {"source": source.name, "frame": number, "time_s": round(time, 4)}
                yield _Item(picture, origin, partial(save, time))

    return items(), video.count
