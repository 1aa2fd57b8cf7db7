"""Writes our outputs so that no file is lost and no reader sees half of one.

An output is one file, or an index (a manifest) and files whose SHA-256 it records. A writer locks the folder, checks
that it replaces only its own earlier output, and gathers the new files and the old in a hidden scratch folder. Renaming
the index then decides which of the two the output is; the other files follow. Until they all have, a reader finds them
in the scratch folder, by their SHA-256. So readers take no lock and write nothing, and a writer may be killed anywhere.
"""

import errno
import fcntl
import filecmp
import os
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import msgspec

from dla_toolkit._util.files import StrPath, as_path, exists, read_bytes, read_start, real_path
from dla_toolkit.errors import DlaError, InputError, MachineError

T = TypeVar("T")

MAX_LOCK_WAIT_S = 300

_SCRATCH = ".dla_toolkit-writing-"
_PARTIAL = ".dla_toolkit-partial-"


class Kind(NamedTuple):
    """A kind of output: what messages call it, and how to tell an earlier one from anybody else's file."""

    name: str
    test: Callable[[Path], object]

    @classmethod
    def json(cls, name: str, *keys: str) -> "Kind":
        """The kind of JSON object, or list that starts with one, that has all of `keys`.

        Name only keys that every release wrote.
        """

        def test(path: Path) -> bool:
            found = msgspec.json.decode(read_bytes(path, name), type=dict[str, Any] | list[dict[str, Any]])
            return any(entry.keys() >= set(keys) for entry in (found[:1] if isinstance(found, list) else [found]))

        return cls(name, test)

    @classmethod
    def marked(cls, name: str, *marks: bytes) -> "Kind":
        """The kind of file whose first kilobyte holds all of `marks`."""
        return cls(name, lambda path: all(mark in read_start(path, 1024) for mark in marks))

    def recognises(self, path: Path) -> bool:
        try:
            return path.is_file() and bool(self.test(path))
        except (InputError, OSError, ValueError, RecursionError, msgspec.DecodeError):
            return False


def check_not_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuses outputs that are inputs under any name, hard links included, whether or not they exist yet."""
    written = {_identity(output): output for output in outputs}
    for source in inputs:
        if output := written.get(_identity(source)):
            raise InputError(f"The output {output} would replace an input. Choose another name.")


def check_file(path: Path, kind: Kind) -> None:
    """Refuses, before any long work, what `write_file` would."""
    _check_replaceable(path, kind.recognises(path), kind.name)


def check_files(folder: Path, names: Collection[str], earlier: Collection[str], what: str) -> None:
    """Refuses, before any long work, what `write_files` would."""
    ours = {*earlier, *_left_to_replace(folder, next(iter(names)))}
    for name in names:
        _check_replaceable(folder / name, name in ours, what)


def write_file(path: StrPath, content: bytes | None, kind: Kind) -> None:
    """Writes a file in one step, in the place of nothing but an earlier one of its kind. None only removes that."""
    file = as_path(path, "output")
    with _reporting(file), _locked(file.parent):
        check_file(file, kind)
        if content is None:
            file.unlink(missing_ok=True)
            return
        # Under the lock one name serves, so what a killed writer left is found without listing a large folder.
        partial = file.parent / f"{_PARTIAL}{os.getuid()}"
        try:
            partial.unlink(missing_ok=True)
            _write_to_disk(partial, content, replaces=file)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def open_output(path: Path, kind: Kind) -> Iterator[BinaryIO]:
    """Opens a file for content that comes in pieces. It takes its place only if the block ends well."""
    check_file(path, kind)
    partial = path.parent / f"{_PARTIAL}{os.urandom(8).hex()}"
    with _reporting(path):
        try:
            with _new_file(partial, replaces=path) as file:
                yield file
            with _locked(path.parent):
                check_file(path, kind)
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_files(
    folder: Path,
    contents: Mapping[str, bytes | None],
    find_earlier: Callable[[], Collection[str]],
    what: str,
) -> None:
    """Replaces an output of several files, all or none. The first is its index, and None is a file that it lacks.

    `find_earlier` names the files of the earlier output. They alone are replaced, or removed if not in `contents`.
    """
    index = next(iter(contents))
    with _reporting(folder / index), _locked(folder):
        earlier = [*find_earlier(), *_left_to_replace(folder, index)]
        contents = {**contents, **{name: None for name in earlier if name not in contents}}
        check_files(folder, contents, earlier, what)
        _tidy(folder)
        scratch = folder / f"{_SCRATCH}{os.urandom(8).hex()}"
        try:
            for name, content in contents.items():
                if content is not None:
                    _write_to_disk(scratch / "new" / name, content, replaces=folder / name)
            if len(contents) > 1:
                _swap_all(folder, list(contents), scratch)
            else:
                _swap(folder, [index], scratch / "new")
            _tidy(folder, finished=index)
        except BaseException:
            _tidy(folder)
            raise


def read_whole(watched: Collection[Path], read: Callable[[], T]) -> T:
    """The result of `read`, which is called again if it fails while a writer replaces one of the `watched` files."""
    while True:
        before = list(map(_version, watched))
        try:
            return read()
        except InputError:
            if list(map(_version, watched)) == before:
                raise


def copies(path: Path) -> Iterator[Path]:
    """The places where the file that an index means by `path` can be, in the order in which to look."""
    yield path
    for scratch in _scratch_folders(path.parent):
        yield from (scratch / side / path.name for side in ("new", "old", "undone"))
    yield path  # It may have arrived meanwhile.


def _check_replaceable(path: Path, is_ours: bool, what: str) -> None:
    as_path(path, "output")
    # Renaming would put a plain file in the place of a link or a device.
    if path.is_symlink() or (path.exists() and not path.is_file()):
        found = "a link" if path.is_symlink() else "a folder" if path.is_dir() else "not a regular file"
        raise InputError(f"Cannot write {path}: it exists and is {found}. Give the name of a file.")
    if not is_ours and path.exists() and path.stat().st_size:  # An empty file, such as mktemp makes, is no loss.
        raise InputError(
            f"Cannot write {path}: it exists, and is not recognisably dla_toolkit's own earlier {what}. "
            "Choose another name, or remove it."
        )
    parent = next(parent for parent in path.parents if parent.exists())
    if not parent.is_dir():
        raise InputError(f"Cannot write {path}: {parent} is not a folder.")
    if not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write {path}: the folder {parent} is read-only.")


def _swap_all(folder: Path, names: list[str], scratch: Path) -> None:
    _keep(folder, names, scratch / "old")
    try:
        _write_to_disk(scratch / "index", os.fsencode(names[0]))  # From here on, readers may need the scratch folder.
        _swap(folder, names, scratch / "new")
    except BaseException:
        _keep(folder, names, scratch / "undone")
        _swap(folder, names, scratch / "old")
        (scratch / "index").unlink(missing_ok=True)
        raise


def _swap(folder: Path, names: list[str], source: Path) -> None:
    """Moves files into place. An index comes first and goes last, so that no file is ever found without it."""
    for name in names if (source / names[0]).exists() else reversed(names):
        if (source / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            (source / name).replace(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)


def _keep(folder: Path, names: list[str], store: Path) -> None:
    for name in (name for name in names if (folder / name).exists()):
        (store / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(folder / name, store / name)
        except OSError:  # FAT has no links, and Linux makes none to another user's file.
            shutil.copy2(folder / name, store / name)


def _scratch_folders(folder: Path) -> dict[Path, str | None]:
    """The scratch folders in a folder, each with the name of the index that may rely on it."""
    found: dict[Path, str | None] = {}
    with suppress(OSError):
        for scratch in (folder / name for name in os.listdir(folder) if name.startswith(_SCRATCH)):  # noqa: PTH208
            found[scratch] = None
            with suppress(OSError):
                found[scratch] = os.fsdecode((scratch / "index").read_bytes())
    return found


def _left_to_replace(folder: Path, index: str) -> list[str]:
    """The files of an earlier output that a killed writer did not get to, and that its index may no longer list."""
    names = []
    killed = (scratch for scratch, owner in _scratch_folders(folder).items() if owner == index)
    for old in (scratch / side for scratch in killed for side in ("old", "undone")):
        with suppress(OSError):  # Its writer was alive, and has finished.
            for name in (str(path.relative_to(old)) for path in old.rglob("*") if path.is_file()):
                if (folder / name).is_file() and filecmp.cmp(old / name, folder / name, shallow=False):
                    names.append(name)
    return names


def _tidy(folder: Path, finished: str | None = None) -> None:
    """Removes the scratch folders that no index relies on. Under the lock, none belongs to another live writer."""
    for scratch, index in _scratch_folders(folder).items():
        if not index or index == finished or not exists(folder / index):
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Admits one writer at a time. The lock is on the folder itself, so it leaves no file and ends with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor, deadline = os.open(folder, os.O_RDONLY | os.O_DIRECTORY), time.monotonic() + MAX_LOCK_WAIT_S
    try:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise MachineError(f"Another process has kept the folder {folder} locked for {MAX_LOCK_WAIT_S} s.")
            time.sleep(0.01)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked.
        os.close(descriptor)


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return real_path(path)
    return status.st_dev, status.st_ino


def _version(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return None if stat.S_ISDIR(status.st_mode) else (status.st_ino, status.st_ctime_ns)


def _write_to_disk(path: Path, content: bytes, replaces: Path | None = None) -> None:
    with _new_file(path, replaces) as file:
        file.write(content)


@contextmanager
def _new_file(path: Path, replaces: Path | None) -> Iterator[BinaryIO]:
    """Creates a file, as private as the one that it is to replace. It is on the disk when the block ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        if replaces:
            with suppress(OSError):  # There may be no such file, and FAT has no permissions.
                shutil.copymode(replaces, path)
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except DlaError:  # A device's timeout is an OSError too.
        raise
    except OSError as error:
        kind = MachineError if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO) else InputError
        raise kind(f"Cannot write {path}: {error.strerror}. Any earlier output is unchanged.") from error
