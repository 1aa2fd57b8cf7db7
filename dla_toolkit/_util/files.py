"""Reading users' files within limits, and writing ours so that no file is lost and no reader sees half an output.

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
from typing import Any, BinaryIO, NamedTuple, TypeGuard, TypeVar

import msgspec

from dla_toolkit.errors import DlaError, InputError, MachineError

StrPath = str | os.PathLike[str]
T = TypeVar("T")

MAX_TEXT_BYTES = 64 << 20
MAX_BINARY_BYTES = 2 << 30
MAX_LOCK_WAIT_S = 300

_SCRATCH = ".dla_toolkit-writing-"


def is_path(value: object) -> TypeGuard[StrPath]:
    return isinstance(value, str | os.PathLike)


def exists(path: StrPath) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises on a name that is too long.)


def as_path(path: StrPath, what: str) -> Path:
    """A path that the system can look up, and that JSON can hold. It need not exist."""
    if not is_path(path):
        raise InputError(f"Expected the path of a {what}, not {type(path).__name__}.")
    if not (text := os.fspath(path)):
        raise InputError(f"The path of the {what} is empty.")
    try:
        text.encode()
        Path(text).stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except ValueError as error:
        raise InputError(f"The path of the {what}, {text!r}, is not UTF-8 text. Rename it.") from error
    except OSError as error:
        raise InputError(f"Cannot use {text} as the {what}: {error.strerror}.") from error
    return Path(text)


def cache_folder() -> Path:
    """Our folder within the user's cache. It need not exist."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dla_toolkit"


def read_bytes(path: StrPath, what: str, limit: int = MAX_BINARY_BYTES) -> bytes:
    """Read a file, which messages call `what`."""
    path = as_path(path, what)
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise InputError(f"The {what} {path} is not a regular file.")
        if size > limit:
            raise InputError(f"The {what} {path} has {size:,} bytes; the limit is {limit:,}.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from error


def read_text(path: StrPath, what: str, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        return read_bytes(path, what, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"The {what} {path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def read_json(path: StrPath, what: str, schema: type[T], version: int | None = None) -> T:
    """Read and validate a JSON file. With `version`, one of a later format is refused as such."""
    text = read_text(path, what)
    try:
        found = msgspec.json.decode(text, type=_Versioned).format_version if version else None
        if version and found and found > version:
            raise InputError(
                f"The {what} {path} has format {found}; this release reads {version}. Upgrade dla_toolkit."
            )
        return msgspec.json.decode(text, type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"The {what} {path} is not valid: {error}.") from error


class _Versioned(msgspec.Struct):
    format_version: int


def to_json(document: Any) -> bytes:
    """Structs, dataclasses and plain values as indented JSON. Non-finite numbers become null."""
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def inside(folder: Path, name: str) -> Path:
    """The file that a document in `folder` refers to as `name`, which may not lead out of the folder."""
    if "\0" in name or not _real(folder / name).is_relative_to(_real(folder)):
        raise InputError(f"The path {name!r} leaves its folder, {folder}. Keep the files together.")
    return folder / name


def shown_path(path: StrPath) -> str:
    """A path for a command that others will read: from the working folder if it can be, else only its name."""
    path, here = Path(path), Path.cwd()
    if path.is_absolute():
        would_show_home = Path(os.path.expanduser("~")).parent.is_relative_to(here)  # noqa: PTH111 (It never raises.)
        path = path.relative_to(here) if path.is_relative_to(here) and not would_show_home else Path(path.name)
    return f"./{path}" if str(path).startswith("-") else str(path)


def walk(root: Path) -> Iterator[Path]:
    """What a folder and its subfolders hold, in name order, but for hidden names. A broken link is yielded too.

    Links to folders are followed, unless they lead back up, or to a folder that is read anyway.
    """
    seen: set[Path] = set()

    def is_read_anyway(real: Path) -> bool:
        below = (real.relative_to(folder).parts for folder in seen if real.is_relative_to(folder))
        return any(not any(part.startswith(".") for part in parts) for parts in below)

    def visit(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        try:
            entries = sorted((e.name, e.is_symlink()) for e in os.scandir(folder) if not e.name.startswith("."))
        except OSError as error:
            raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error
        for path, is_link in ((folder / name, is_link) for name, is_link in entries):
            if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises if it may not look.)
                yield path
            elif (real := _real(path)) in seen:
                continue
            elif not is_link:
                yield from visit(path, above)
            elif not is_read_anyway(real) and not any(start.is_relative_to(real) for start in above):
                seen.add(real)
                yield from visit(path, (*above, real))

    seen.add(_real(root))
    return visit(root, (_real(root),))


def read_start(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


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


class Kind(NamedTuple):
    """A kind of output: what messages call it, and how to tell an earlier one from anybody else's file."""

    name: str
    test: Callable[[Path], object]

    @classmethod
    def json(cls, name: str, *keys: str) -> "Kind":
        """An object, or a list that starts with one, with all of `keys`. Name only keys that every release wrote."""

        def test(path: Path) -> bool:
            found = msgspec.json.decode(read_bytes(path, name), type=dict[str, Any] | list[dict[str, Any]])
            return any(entry.keys() >= set(keys) for entry in (found[:1] if isinstance(found, list) else [found]))

        return cls(name, test)

    @classmethod
    def marked(cls, name: str, *marks: bytes) -> "Kind":
        """Its first kilobyte holds all of `marks`."""
        return cls(name, lambda path: all(mark in read_start(path, 1024) for mark in marks))

    def recognises(self, path: Path) -> bool:
        try:
            return path.is_file() and bool(self.test(path))
        except (InputError, OSError, ValueError, RecursionError, msgspec.DecodeError):
            return False


def check_not_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuses outputs that are inputs, under any of their names, hard links included.

    Files that do not exist yet count too.
    """
    written = {_identity(output): output for output in outputs}
    for source in inputs:
        if output := written.get(_identity(source)):
            raise InputError(f"The output {output} would replace an input. Choose another name.")


def check_file(path: Path, kind: Kind) -> None:
    """Refuses, before any long work, what `write_file` would."""
    check_files(path.parent, [path.name], [path.name] * kind.recognises(path), kind.name)


def check_files(folder: Path, names: Collection[str], earlier: Collection[str], what: str) -> None:
    """Refuses, before any long work, what `write_files` would. An empty file, such as mktemp makes, is no loss."""
    ours = {*earlier, *_left_to_replace(folder, next(iter(names)))}
    for name in names:
        path = as_path(folder / name, "output")
        # Renaming would put a plain file in the place of a link or a device.
        if path.is_symlink() or (path.exists() and not path.is_file()):
            found = "a link" if path.is_symlink() else "a folder" if path.is_dir() else "not a regular file"
            raise InputError(f"Cannot write {path}: it exists and is {found}. Give the name of a file.")
        if name not in ours and path.exists() and path.stat().st_size:
            raise InputError(
                f"Cannot write {path}: it exists, and is not recognisably dla_toolkit's own earlier {what}. "
                "Choose another name, or remove it."
            )
        parent = next(parent for parent in path.parents if parent.exists())
        if not parent.is_dir():
            raise InputError(f"Cannot write {path}: {parent} is not a folder.")
        if not os.access(parent, os.W_OK | os.X_OK):
            raise InputError(f"Cannot write {path}: the folder {parent} is read-only.")


def write_file(path: StrPath, content: bytes | None, kind: Kind) -> None:
    """Writes a file in one step, in the place of nothing but an earlier one of its kind. None only removes that."""
    file = as_path(path, "output")
    write_files(file.parent, {file.name: content}, lambda: [file.name] * kind.recognises(file), kind.name)


@contextmanager
def writing(path: Path, kind: Kind) -> Iterator[BinaryIO]:
    """`write_file` for content that comes in pieces. The file takes its place only if the block ends well."""
    check_file(path, kind)
    partial = path.parent / f".dla_toolkit-partial-{os.urandom(8).hex()}"
    with _reporting(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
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
                    _write_to_disk(scratch / "new" / name, content)
            if len(contents) > 1:
                _swap_all(folder, list(contents), scratch)
            else:
                _swap(folder, [index], scratch / "new")
            _tidy(folder, finished=index)
        except BaseException:
            _tidy(folder)
            raise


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
    """An index comes first and goes last, so that no file of an output is ever found without it."""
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
    """Each with the name of the index that may rely on it."""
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
    """One writer at a time. The lock is on the folder itself, so it leaves no file and ends with its process."""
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


def _real(path: StrPath) -> Path:
    """Path.resolve raises on a loop of links."""
    return Path(os.path.realpath(path))


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return _real(path)
    return status.st_dev, status.st_ino


def _version(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return None if stat.S_ISDIR(status.st_mode) else (status.st_ino, status.st_ctime_ns)


def _write_to_disk(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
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
