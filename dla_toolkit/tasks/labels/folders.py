"""Labels that are folders and pictures: a folder for each class, or a mask for each picture."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dla_toolkit._util.options import option
from dla_toolkit._util.text import plural, shape_text
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.task import TaskSpec
from dla_toolkit.tasks.labels.pairing import Labels, class_numbers, files_of
from dla_toolkit.types import Array

log = logging.getLogger(__name__)

_VOID = 255
_MOST_GREY = 0.1  # The share of a black and white mask that smoothed edges may take.


def read_class_folders(folder: Path, pictures: Sequence[Path], task: TaskSpec) -> Labels:
    """Labels from a folder for each class.

    A picture's class is the subfolder that it lies in. For embeddings, that is its identity.
    """
    subfolders = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__")))
    are_numbers = all(path.name.isdecimal() for path in subfolders)
    ids = {path.resolve(): int(path.name) if are_numbers else number for number, path in enumerate(subfolders)}
    named = dict(zip(ids.values(), (path.name for path in subfolders), strict=True))
    class_of = functools.cache(lambda parent: ids.get(parent.resolve()))

    def label(picture: Path) -> int:
        for parent in picture.absolute().parents:
            if (found := class_of(parent)) is not None:
                return found
        raise InputError(
            f"{picture} is in no subfolder of {folder}, so it has no class. For class folders, {option('labels')} is "
            "the folder that holds them.",
            option="labels",
        )

    labels = list(map(label, pictures))
    if task.kind == "embed":
        if len(set(labels)) in (1, len(labels)):
            raise InputError(f"Rank-1 needs several folders in {folder}, and several pictures in some of them.")
        return Labels(list(pictures), lambda index, _: labels[index], named)
    numbers = class_numbers(named, task, folder, are_indices=are_numbers and max(named) < task.classes)
    kept = [(picture, numbers[n]) for picture, n in zip(pictures, labels, strict=True) if n in numbers]
    if not kept:
        raise InputError(f"The labels {folder} have no picture of the model's classes.", option="labels")
    names = {number: named[n] for n, number in numbers.items()}
    return Labels([picture for picture, _ in kept], lambda index, _: kept[index][1], names)


def read_mask_pictures(folder: Path, pictures: Sequence[Path], task: TaskSpec) -> Labels:
    """Labels from a mask for each picture.

    A pixel is its class's number, or 255 where none counts. For two classes, black and white do too.
    """
    if all(folder.resolve() in picture.resolve().parents for picture in pictures):
        raise InputError(f"The masks {folder} need a folder of their own, apart from the pictures.", option="labels")
    pictures = [picture for picture in pictures if folder.resolve() not in picture.resolve().parents]
    paths = files_of(pictures, folder, [".png", ".bmp", ".tif", ".tiff", ".gif", ".pgm"], ["", "_mask"])
    kept = [(picture, path) for picture, path in zip(pictures, paths, strict=True) if path]
    if len(kept) < len(pictures):
        log.warning("Leaving out %s with no mask in %s.", plural(len(pictures) - len(kept), "picture"), folder)
    # One mask of 0 and 255 could be either kind, so the whole set decides.
    is_black_and_white = 0 < task.classes <= 2 and not any(_has_class_1(_pixels(path)) for _, path in kept)

    def of(index: int, size: tuple[int, int]) -> Array:
        picture, path = kept[index]
        pixels = _pixels(path)
        if pixels.shape[::-1] != size:
            sizes = shape_text(pixels.shape[::-1]), shape_text(size)
            raise InputError(f"The mask {path} is {sizes[0]}, but its picture {picture}, upright, is {sizes[1]}.")
        if is_black_and_white and pixels.max() in (0, _VOID) and np.mean(pixels % _VOID > 0) < _MOST_GREY:
            return (pixels > _VOID // 2).astype(np.int32)
        labels = np.where((pixels == _VOID) & (task.classes <= _VOID), -1, pixels)
        if labels.max() >= task.classes > 0:
            raise InputError(
                f"The mask {path} has pixels of {labels.max()}, but the model's classes are 0 to {task.classes - 1}. "
                f"Give each pixel its class's number, or {_VOID} if it has none.",
                option="labels",
            )
        return labels

    return Labels([picture for picture, _ in kept], of)


def _has_class_1(pixels: Array) -> bool:
    return bool((pixels == 1).any() and np.isin(pixels, (0, 1, _VOID)).all())


def _pixels(path: Path) -> Array:
    from dla_toolkit.data.picture_files import stored_values

    pixels = stored_values(path).astype(np.int32)
    if pixels.shape[2] > 2 and np.ptp(pixels[..., :3], axis=2).any():
        raise InputError(
            f"The mask {path} is in colours, which do not tell the classes. Save it in grey or with a palette, with "
            "each pixel as its class's number.",
            option="labels",
        )
    return pixels[..., 0]
