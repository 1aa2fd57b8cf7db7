"""What all formats of labels share: finding each picture's file, and each class's number in the model."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dla_toolkit._util import files
from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.task import TaskSpec

log = logging.getLogger(__name__)

_MOST_SHARED_FOLDERS = 3


@dataclass(frozen=True)
class Labels:
    """The pictures that have labels, in the order in which to score them, and the labels' names of the model's classes.

    `of` gives the label of the picture with an index, which has a (width, height). Masks are drawn only then.
    """

    pictures: list[Path]
    of: Callable[[int, tuple[int, int]], Any]
    names: Mapping[int, str] = field(default_factory=dict)


def absolute(path: Path) -> Path:
    """The absolute path. Links are kept, since data sets link one folder of pictures beside several of labels."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def files_of(
    pictures: Sequence[Path], folder: Path, suffixes: Sequence[str], endings: Sequence[str] = ("",)
) -> list[Path | None]:
    """Each picture's file in the folder, or None. The file has its name, or that with one of the `endings`.

    One layout must fit all, so that train/7.txt is never taken for val/7.jpg. The one that finds most is taken.
    """
    present = {
        _without_roles(path.relative_to(folder).with_suffix("").parts): path
        for path in files.walk(folder)
        if path.suffix.lower() in suffixes
    }
    names = [_without_roles(absolute(path).with_suffix("").parts) for path in pictures]
    shared = shared_start([name[:-1] for name in names])
    starts = range(max(shared - _MOST_SHARED_FOLDERS, 0), shared + 1)
    layouts = [[name[start:] for name in names] for start in starts]
    if len({name[-1] for name in names}) == len(set(names)):
        layouts.append([name[-1:] for name in names])
    found = [[present.get((*key[:-1], key[-1] + ending)) for key in keys] for keys in layouts for ending in endings]
    best = max(found, key=lambda paths: sum(map(bool, paths)))
    if not any(best):
        there = f"It has {names_text(str(p.relative_to(folder)) for p in present.values())}." if present else ""
        raise InputError(
            f"The labels {folder} have no file for any of the pictures, such as {pictures[0].stem}{suffixes[0]} for "
            f"{pictures[0]}. {there}".strip(),
            option="labels",
        )
    return best


def shared_start(paths: Sequence[Sequence[str]]) -> int:
    """How many parts all these paths begin with."""
    return [*(len(set(parts)) == 1 for parts in zip(*paths, strict=False)), False].index(False)


def _without_roles(parts: tuple[str, ...]) -> tuple[str, ...]:
    return (*(part for part in parts[:-1] if part not in ("images", "labels", "masks")), parts[-1])


def class_numbers(named: Mapping[int, str], task: TaskSpec, source: Path, *, are_indices: bool) -> dict[int, int]:
    """The model's class for each of the labels' ids: by name if they share names, or else by order.

    Classes that the model lacks are left out. With `are_indices`, the format's ids are meant to be the model's.
    """
    ids, own = sorted(named), [_plain(name) for name in task.names]
    uses = Counter(own)
    is_named = any(not re.fullmatch(r"(class)?\d+", name) for name in own)  # Exporters number nameless classes.
    by_name = {n: own.index(_plain(named[n])) for n in ids if uses[_plain(named[n])] == 1}
    by_order = dict(zip(ids, range(len(ids)), strict=True))
    if len(ids) == max(task.classes, len(own)) and by_name.items() <= by_order.items():
        return by_order  # Any other names are spelt differently, as motorbike is.
    if by_name:
        if unknown := [named[n] for n in ids if n not in by_name]:
            log.warning("The model has no class named %s, so those labels are left out.", names_text(unknown))
        return by_name
    if ids and not is_named and (are_indices or ids[-1] + 1 == task.classes):
        return {number: number for number in ids}
    model = f"are {names_text(task.names)}" if is_named else "have no names"
    raise InputError(
        f"The labels {source} have {len(ids)} classes, {names_text(named[n] for n in ids)}, and the model's "
        f"{task.classes} {model}, so nothing tells which is which. List the model's classes in a file, one on each "
        f"line and spelt as in the labels, and give it with {option('names')}.",
        option="names",
    )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def read_names(path: Path) -> dict[int, str]:
    """Class names by number, from a file with one on each line."""
    lines = files.read_text(path, "list of classes").splitlines()
    return dict(enumerate(filter(None, map(str.strip, lines))))
