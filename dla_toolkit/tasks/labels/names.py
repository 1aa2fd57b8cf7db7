"""The names that a user gives to a model's classes."""

from collections.abc import Mapping, Sequence, Set
from pathlib import Path

from msgspec.structs import replace

from dla_toolkit._util import files
from dla_toolkit._util.options import option
from dla_toolkit._util.text import plural
from dla_toolkit._util.values import checked
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.task import TaskSpec
from dla_toolkit.tasks.labels.data_yaml import DataYaml, is_yaml
from dla_toolkit.tasks.labels.pairing import read_names

GivenNames = files.StrPath | Sequence[str] | Mapping[int, str] | None


def given_names(names: GivenNames) -> tuple[str, ...]:
    """Class names from a list, a dict by number, a file with one on each line, or a data.yaml."""
    if files.is_path(names):
        path = Path(names)
        if not (names := DataYaml.read(path).names if is_yaml(path) else read_names(path)):
            raise InputError(f"{path} names no classes.", option="names")
    if isinstance(names, Mapping):
        named = checked("names", names, dict[int, str])
        return tuple(named[number] for number in sorted(named))
    if isinstance(names, Set):
        raise InputError(f"{option('names')} must be in the classes' order, which a set has not.", option="names")
    return tuple(checked("names", () if names is None else names, tuple[str, ...]))


def renamed(task: TaskSpec, names: tuple[str, ...]) -> TaskSpec:
    if names and task.classes not in (0, len(names)):
        message = f"{option('names')} gives {plural(len(names), 'name')}, but the model has {task.classes} classes."
        raise InputError(message, option="names")
    return replace(task, names=names) if names else task
