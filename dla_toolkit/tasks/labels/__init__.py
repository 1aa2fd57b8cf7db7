"""Labels as people save them: YOLO's text files, COCO's JSON, class folders and mask pictures."""

from collections.abc import Sequence
from pathlib import Path

from dla_toolkit._util import files
from dla_toolkit._util.options import option
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.task import TaskSpec
from dla_toolkit.tasks.labels.coco import read_coco
from dla_toolkit.tasks.labels.data_yaml import DataYaml, is_yaml
from dla_toolkit.tasks.labels.folders import read_class_folders, read_mask_pictures
from dla_toolkit.tasks.labels.pairing import Labels
from dla_toolkit.tasks.labels.yolo import read_yolo

__all__ = ["Labels", "read_labels"]


def read_labels(source: files.StrPath, pictures: Sequence[Path], task: TaskSpec | None) -> Labels:
    """The labels of these pictures, in the form that the task's tally takes. The task says which format to expect."""
    path = files.as_path(source, "labels")
    if not files.exists(path):
        raise InputError(f"The labels {path} do not exist.", option="labels")
    if task is None or task.kind == "dense":
        raise InputError(
            f"This model's outputs are compared as plain tensors, which no labels can score. Drop {option('labels')}, "
            f"or say what the model does with {option('task')}.",
            option="labels",
        )
    if task.is_detector:
        if path.suffix.lower() == ".json":
            return read_coco(path, pictures, task)
        if path.is_dir() or is_yaml(path):
            return read_yolo(path if path.is_dir() else DataYaml.read(path), pictures, task)
        expected = "a folder of YOLO's text files, a data.yaml or COCO's JSON"
    elif path.is_dir():
        return (read_mask_pictures if task.kind == "semantic" else read_class_folders)(path, pictures, task)
    else:
        expected = (
            "a folder of mask pictures" if task.kind == "semantic" else "a folder with a subfolder for each class"
        )
    raise InputError(f"The labels of a model that does {task.kind} are {expected}; {path} is not.", option="labels")
