"""Users' paths and files: checking them, walking folders, and reading within limits."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeGuard, TypeVar

import msgspec

from dla_toolkit.errors import InputError

StrPath = str | os.PathLike[str]
T = TypeVar("T")

MAX_TEXT_BYTES = 64 << 20
MAX_BINARY_BYTES = 2 << 30


def is_path(value: object) -> TypeGuard[StrPath]:
    return isinstance(value, str | os.PathLike)


def exists(path: StrPath) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises on a name that is too long.)


def as_path(path: StrPath, what: str) -> Path:
    """Checks that the system can look a path up and that JSON can hold it. The path need not exist."""
    if not is_path(path):
        raise InputError(
            f"Expected the path of {'an' if what[0] in 'aeiou' else 'a'} {what}, not {type(path).__name__}."
        )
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
    """Reads a file, which messages call `what`."""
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
    """Reads and validates a JSON file. With `version`, one of a later format is refused as such."""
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
    if "\0" in name or not real_path(folder / name).is_relative_to(real_path(folder)):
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
    """Yields the files of a folder and its subfolders, in name order, except hidden ones. Broken links are included.

    Links to folders are followed, unless they lead back up, or to a folder that is read anyway.
    """
    seen = {real_path(root)}

    def is_read_anyway(real: Path) -> bool:
        while real not in seen and real.name and not real.name.startswith("."):
            real = real.parent
        return real in seen

    def visit(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        try:
            entries = sorted((e.name, e.is_symlink(), e.is_dir(follow_symlinks=False)) for e in os.scandir(folder))
        except OSError as error:
            raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error
        for name, is_link, is_folder in entries:
            if name.startswith("."):
                continue
            path = folder / name
            if is_folder:
                if real_path(path) not in seen:
                    yield from visit(path, above)
            elif not (is_link and os.path.isdir(path)):  # noqa: PTH112 (Path.is_dir raises if it may not look.)
                yield path
            elif not is_read_anyway(real := real_path(path)) and not any(each.is_relative_to(real) for each in above):
                seen.add(real)
                yield from visit(path, (*above, real))

    return visit(root, (real_path(root),))


def read_start(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def real_path(path: StrPath) -> Path:
    """The path with its links resolved. Path.resolve would raise on a loop of links."""
    return Path(os.path.realpath(path))
