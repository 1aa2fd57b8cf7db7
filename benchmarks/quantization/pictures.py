"""The pictures and labels that trained models are calibrated and scored on."""

import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.places import trained_folder

SAMPLES = 64
_PERSON_IN_BOXES, _PERSON_IN_MASKS = 0, 1
_LEAST_HEIGHT = 64


class Pictures(NamedTuple):
    """Files to calibrate on, other ones to score on, and the labels of those."""

    calibration: list[Path]
    scoring: Path
    labels: Path | None = None


def _coco(*parts):
    return trained_folder().joinpath("coco", *parts)


def _new_folder():
    return Path(tempfile.mkdtemp(dir=_work().name))


@functools.cache
def _work():
    return tempfile.TemporaryDirectory()


def coco():
    return Pictures(sorted(_coco("images", "train2017").iterdir())[:SAMPLES], _coco("images", "val2017"))


def coco_boxes():
    return coco()._replace(labels=_coco("object_detection", "labels", "val2017"))


def coco_person_masks():
    masks = _new_folder()
    for path in _coco("semantic_segmentation", "masks", "val2017").iterdir():
        Image.fromarray(np.uint8(np.asarray(Image.open(path)) == _PERSON_IN_MASKS)).save(masks / path.name)
    return coco()._replace(labels=masks)


def coco_people():
    """Crops of people, as a tracker embeds them."""
    calibration, scoring = (_people(split) for split in ("train2017", "val2017"))
    return Pictures(sorted(calibration.iterdir())[:SAMPLES], scoring)


def _people(split):
    folder = _new_folder()
    for path in _coco("images", split).iterdir():
        picture, labels = Image.open(path), _coco("object_detection", "labels", split, f"{path.stem}.txt")
        for number, (kind, *box) in enumerate(np.loadtxt(labels, ndmin=2) if labels.exists() else ()):
            centre, size = np.reshape(box, (2, 2)) * picture.size
            if kind == _PERSON_IN_BOXES and size[1] >= _LEAST_HEIGHT:
                picture.crop((*(centre - size / 2), *(centre + size / 2))).save(folder / f"{labels.stem}-{number}.png")
    return folder


def imagenet():
    """The files' order is that of the classes. Those that calibrate leave their class folders empty."""
    files, classes = sorted((trained_folder() / "imagenet").glob("*.JPEG")), _new_folder()
    calibration = files[:: len(files) // SAMPLES][:SAMPLES]
    for number, path in enumerate(files):
        (folder := classes / f"{number:03}").mkdir()
        if path not in calibration:
            (folder / path.name).symlink_to(path)
    return Pictures(calibration, classes, classes)
