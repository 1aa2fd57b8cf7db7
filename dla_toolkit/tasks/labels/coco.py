"""COCO's JSON: boxes, polygons, run lengths and keypoints, in pixels."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from dla_toolkit._util import files
from dla_toolkit._util.text import plural, shape_text
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.task import TaskSpec
from dla_toolkit.tasks.labels.masks import polygon_mask, run_length_mask
from dla_toolkit.tasks.labels.pairing import Labels, absolute, class_numbers, shared_start
from dla_toolkit.tasks.metrics.overlap import BODY_SHARE_OF_BOX, Objects
from dla_toolkit.tasks.results import MaskPatch

log = logging.getLogger(__name__)

_NOTHING = (b"[]", b"[[]]", b"{}", b"null")
_Coordinate = Annotated[float, msgspec.Meta(ge=-1e5, le=1e5)]
_Side = Annotated[float, msgspec.Meta(ge=0)]


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Category(msgspec.Struct):
    id: int
    name: str
    supercategory: str | None = None


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, _Side, _Side]
    area: float | None = None
    iscrowd: bool | float | None = None
    # Most of the file is these, which only some tasks read.
    segmentation: msgspec.Raw = msgspec.Raw(b"[]")
    keypoints: msgspec.Raw = msgspec.Raw(b"[]")


class _Document(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


class _RunLengths(msgspec.Struct):
    counts: list[int] | str
    size: tuple[int, int]


def read_coco(path: Path, pictures: Sequence[Path], task: TaskSpec) -> Labels:
    """Labels from COCO's JSON, for the pictures that it lists. They go by id, which is how COCO breaks ties."""
    if task.kind == "obb":
        raise InputError(f"COCO's format has no oriented boxes, so {path} cannot score this model. Give YOLO's labels.")
    document = _read(path)
    listed = _listed(document.images, pictures, path)
    used = {each.category_id for each in document.annotations}
    parents = {each.supercategory for each in document.categories}
    # Roboflow lists the parent of all classes as one of them.
    named = {each.id: each.name for each in document.categories if each.id in used or each.name not in parents}
    numbers = class_numbers(named, task, path, are_indices=False)
    rows: dict[str, list[int]] = {str(image.id): [] for image, _ in listed}
    for row, each in enumerate(document.annotations):
        if each.category_id not in named:
            raise InputError(f"{path}, annotations[{row}]: its category_id, {each.category_id}, is not in categories.")
        if each.category_id in numbers and str(each.image_id) in rows:
            rows[str(each.image_id)].append(row)
    if not (kept := [document.annotations[row] for each in rows.values() for row in each]):
        raise InputError(f"The labels {path} show no object of the model's classes in these pictures.")
    if all(max(each.bbox) <= 1 for each in kept):
        raise InputError(
            f"The boxes in {path} are fractions of the picture, such as {kept[0].bbox}. COCO's are pixels."
        )
    has_masks = task.kind == "segment" and any(bytes(each.segmentation) not in _NOTHING for each in kept)
    has_points = task.kind == "pose" and any(bytes(each.keypoints) not in _NOTHING for each in kept)
    points = task.keypoint_shape[0] if has_points and task.keypoint_shape else 0
    reader = _Reader(path, document.annotations, numbers, has_masks, points)

    def of(index: int, size: tuple[int, int]) -> Objects:
        image, picture = listed[index]
        if image.width and image.height and (stated := (image.width, image.height)) != size:
            cause = "before its EXIF rotation" if stated == size[::-1] else "at another size"
            raise InputError(
                f"{picture} is {shape_text(size)}, but {path} has it as {shape_text(stated)}: it was labelled {cause}. "
                "Give the pictures as they were labelled."
            )
        return reader.objects(rows[str(image.id)], size)

    return Labels([picture for _, picture in listed], of, {number: named[n] for n, number in numbers.items()})


def _read(path: Path) -> _Document:
    content = files.read_text(path, "labels", files.MAX_BINARY_BYTES).encode()
    try:
        return msgspec.json.decode(content, type=_Document, strict=False)
    except msgspec.DecodeError as error:
        at = re.search(r"\(byte (\d+)\)", str(error))
        line = ", line {}".format(content.count(b"\n", 0, int(at[1])) + 1) if at else ""
        raise InputError(f"{path}{line}: not labels in COCO's format. {error}.", option="labels") from error


def _listed(images: Sequence[_Image], pictures: Sequence[Path], path: Path) -> list[tuple[_Image, Path]]:
    """Pairs the file's images with the pictures. Where names repeat, the folders in `file_name` decide."""
    by_name: dict[str, list[tuple[tuple[str, ...], _Image]]] = defaultdict(list)
    for image in images:
        name = PurePosixPath(image.file_name.replace("\\", "/"))
        by_name[name.name].append((name.parts[::-1], image))
    claims: dict[str, list[tuple[int, Path, _Image]]] = defaultdict(list)
    for picture in pictures:
        parts = absolute(picture).parts[::-1]
        fits = [(shared_start([parts, theirs]), picture, image) for theirs, image in by_name[picture.name]]
        if fits:
            best = _best(fits, f"{path} lists {picture.name} more than once, and nothing tells which is {picture}.")
            claims[str(best[2].id)].append(best)
    chosen = [_best(fits, f"Several pictures could be {fits[0][2].file_name} of {path}.") for fits in claims.values()]
    if not chosen:
        example = f" It has {images[0].file_name!r}." if images else ""
        raise InputError(f"The labels {path} list none of the pictures, such as {pictures[0].name!r}.{example}")
    if len(chosen) < len(pictures):
        log.warning("Leaving out %s that %s does not list.", plural(len(pictures) - len(chosen), "picture"), path)
    return sorted(((image, picture) for _, picture, image in chosen), key=lambda pair: str(pair[0].id).zfill(32))


def _best(fits: list[tuple[int, Path, _Image]], if_tied: str) -> tuple[int, Path, _Image]:
    best = max(fits, key=lambda fit: fit[0])
    if sum(fit[0] == best[0] for fit in fits) > 1:
        raise InputError(if_tied, option="labels")
    return best


class _Reader(NamedTuple):
    path: Path
    annotations: list[_Annotation]
    numbers: dict[int, int]
    has_masks: bool
    points: int

    def objects(self, rows: Sequence[int], size: tuple[int, int]) -> Objects:
        chosen, masks, keypoints = [self.annotations[row] for row in rows], [], []
        for row, each in zip(rows, chosen, strict=True):
            try:
                masks += [_mask(each.segmentation, size)] if self.has_masks else []
                keypoints += self._keypoints(each.keypoints) if self.points else []
            except (ValueError, msgspec.DecodeError) as error:
                raise InputError(f"{self.path}, annotations[{row}]: {error}.", option="labels") from error
        xywh = np.reshape([each.bbox for each in chosen], (-1, 4))
        return Objects(
            np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]),
            np.array([self.numbers[each.category_id] for each in chosen], np.int32),
            np.ones(len(chosen)),
            masks=masks if self.has_masks else None,
            keypoints=np.reshape(keypoints, (-1, self.points, 3)) if self.points else None,
            crowd=np.array([each.iscrowd for each in chosen], bool),
            area=np.array([each.area or BODY_SHARE_OF_BOX * each.bbox[2] * each.bbox[3] for each in chosen]),
        )

    def _keypoints(self, raw: msgspec.Raw) -> list[float]:
        values = msgspec.json.decode(raw, type=list[float] | None) or [0.0] * (3 * self.points)
        if len(values) != 3 * self.points:
            raise ValueError(f"its keypoints have {len(values)} values, and the model's {self.points} need 3 each")
        return values


def _mask(raw: msgspec.Raw, size: tuple[int, int]) -> MaskPatch:
    if bytes(raw) in _NOTHING:
        raise ValueError("it has no segmentation, though others have")
    shape = msgspec.json.decode(raw, type=list[list[_Coordinate]] | _RunLengths)
    if isinstance(shape, _RunLengths):
        if shape.size != size[::-1]:
            raise ValueError(f"its mask is {shape_text(shape.size[::-1])}, and its picture {shape_text(size)}")
        return run_length_mask(shape.counts, size)
    if any(len(polygon) % 2 for polygon in shape):
        raise ValueError("a polygon of it has an odd number of coordinates")
    return polygon_mask([np.reshape(polygon, (-1, 2)) for polygon in shape if polygon], size)
