"""Predicts on a picture, a folder of pictures or a video, and saves drawings and JSON Lines."""

import collections
import functools
import io
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from PIL import ExifTags, Image

from dla_toolkit._util import files, saving
from dla_toolkit._util.progress import track
from dla_toolkit.data import images
from dla_toolkit.data.picture_files import count_pages
from dla_toolkit.data.samples import folder_files
from dla_toolkit.errors import InputError
from dla_toolkit.predict.predictor import Predictor
from dla_toolkit.predict.records import as_record
from dla_toolkit.tasks.drawing import draw
from dla_toolkit.tasks.results import Prediction

VIDEO_SUFFIXES = (".avi", ".flv", ".h264", ".h265", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4", ".mpg", ".ts", ".webm")
RECORDS_NAME = "predictions.jsonl"

_SOFTWARE = "dla_toolkit predict"
_KEPT_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}


def _is_drawing(path: Path) -> bool:
    with Image.open(path, formats=("JPEG", "PNG")) as picture:
        return picture.getexif().get(ExifTags.Base.Software) == _SOFTWARE


_DRAWING = saving.Kind("drawing", _is_drawing)
_RECORDS = saving.Kind("predictions", lambda path: files.read_start(path, 32).startswith(b'{"source":'))


@dataclass
class PredictionSummary:
    """What was predicted on and written. `found` counts detections, or else pictures, by the name of their class."""

    records: Path
    is_video: bool
    frames: int = 0
    drawings: list[Path] = field(default_factory=list)
    found: collections.Counter[str] = field(default_factory=collections.Counter)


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
    draws = not predictor.task or predictor.task.kind != "embed"
    with ExitStack() as stack:
        if is_video:
            items, count = _video_items(source, output, stack, summary.drawings, draws)
        else:
            items, count = _picture_items(source, output, predictor.preprocess.white_level, summary.drawings)
        records = stack.enter_context(saving.open_output(summary.records, _RECORDS))
        ahead, behind = itertools.tee(items)
        results = predictor.map(item.picture for item in ahead)
        for found, item in zip(track(results, "Predicting", count), behind, strict=True):
            record, (width, height) = as_record(found), item.picture.size
            records.write(msgspec.json.encode(item.origin | {"width": width, "height": height} | record) + b"\n")
            if isinstance(found, Prediction):
                item.save(draw(item.picture, found))
            summary.frames += 1
            summary.found.update(each["name"] for each in record.get("detections", record.get("classes", [])[:1]))
    summary.drawings = summary.drawings if draws else []
    return summary


def _picture_items(
    source: Path, output: Path, white_level: float | None, drawings: list[Path]
) -> tuple[Iterator[_Item], int]:
    paths = folder_files(source) if source.is_dir() else [source]
    paths = [path for path in paths if not _DRAWING.recognises(path)] or paths  # Earlier results may lie among them.
    if not paths or paths[0].suffix.lower() not in images.SUFFIXES:
        kinds = ", ".join((*images.SUFFIXES, *VIDEO_SUFFIXES))
        raise InputError(f"The source {source} is not a picture, a folder of pictures or a video. We read {kinds}.")
    names = [path.relative_to(source if source.is_dir() else source.parent) for path in paths]
    targets = [_drawing_paths(output / name, count_pages(path)) for name, path in zip(names, paths, strict=True)]
    drawings += itertools.chain(*targets)
    saving.check_not_inputs(drawings, paths)
    for target, count in collections.Counter(drawings).items():
        if count > 1:
            raise InputError(f"Two pictures would both be drawn as {target}. Rename one.")
        saving.check_file(target, _DRAWING)
    reader = images.picture_reader(white_level, paths)

    def items() -> Iterator[_Item]:
        for path, name, pages in zip(paths, names, targets, strict=True):
            for number, (picture, target) in enumerate(zip(reader.read(path), pages, strict=True)):
                origin = {"source": str(name)} | ({"frame": number} if len(pages) > 1 else {})
                yield _Item(picture, origin, functools.partial(save_drawing, path=target))

    return items(), len(drawings)


def _drawing_paths(named: Path, pages: int) -> list[Path]:
    if pages == 1:
        return [named if named.suffix.lower() in _KEPT_FORMATS else Path(f"{named}.png")]
    return [Path(f"{named}.{page:0{len(str(pages - 1))}}.png") for page in range(pages)]


def save_drawing(picture: Image.Image, path: Path) -> None:
    """Saves a drawing with a mark, so that a later run can tell it from a photograph."""
    if path.suffix.lower() not in _KEPT_FORMATS:
        raise InputError(f"Cannot write {path}: a drawing's name ends in {' or '.join(_KEPT_FORMATS)}.")
    content, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Software] = _SOFTWARE
    picture.save(content, _KEPT_FORMATS[path.suffix.lower()], exif=exif, quality=90, compress_level=1)
    saving.write_file(path, content.getvalue(), _DRAWING)


def _video_items(
    source: Path, output: Path, stack: ExitStack, drawings: list[Path], draws: bool
) -> tuple[Iterator[_Item], int | None]:
    from dla_toolkit.predict.video import read_video, write_video

    drawings.append(target := output / f"{source.stem}.mp4")
    saving.check_not_inputs([target], [source])
    video = stack.enter_context(read_video(source))
    writer = stack.enter_context(write_video(target, video.rate)) if draws else None

    def save(time: float, picture: Image.Image) -> None:
        assert writer is not None
        writer.add(picture, time)

    items = (
        _Item(
            picture, {"source": source.name, "frame": number, "time_s": round(time, 4)}, functools.partial(save, time)
        )
        for number, (picture, time) in enumerate(video)
    )
    return items, video.count
