"""The names that a user gives to a model's classes."""

from collections.abc import Sequence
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


def given_names(names: files.StrPath | Sequence[str] | None) -> tuple[str, ...]:
    """From a list, a file with one on each line, or a data.yaml."""
    if not files.is_path(names):
        return tuple(checked("names", names or (), tuple[str, ...]))
    named = DataYaml.read(Path(names)).names if is_yaml(names) else read_names(Path(names))
    return tuple(named[number] for number in sorted(named))


def renamed(task: TaskSpec, names: tuple[str, ...]) -> TaskSpec:
    if names and task.classes not in (0, len(names)):
        message = f"{option('names')} gives {plural(len(names), 'name')}, but the model has {task.classes} classes."
        raise InputError(message, option="names")
    return replace(task, names=names) if names else task
