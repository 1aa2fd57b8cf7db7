"""The files of loadables and prepared folders on disk: their names, and which of them a new output may replace."""

import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from dla_toolkit._util import files, saving
from dla_toolkit._util.hashing import sha256
from dla_toolkit.errors import InputError
from dla_toolkit.loadable import schema

FOLDER_MANIFEST = "manifest.json"
FOLDER_EXAMPLES = "examples.npz"
FOLDER_RECIPES = "recipes.json"
FOLDER_PLAN = "plan.json"
PLAN_CACHE = "calibration.cache"
PLAN_TRTEXEC = "trtexec"
PLAN_COMMANDS = f"{PLAN_TRTEXEC}/commands.txt"
_SIDE_FILES = (FOLDER_EXAMPLES, FOLDER_RECIPES)
_PART_NAME = re.compile(r"\d\d+-(dla|host)\.(dla|onnx)")
_WHAT = {FOLDER_MANIFEST: "loadable", FOLDER_PLAN: "prepared model"}


def manifest_path(loadable: Path) -> Path:
    return Path(f"{loadable}.json")


def files_of(loadable: Path) -> list[Path]:
    """Where a loadable that is one file has its manifest, its side files and itself."""
    return [loadable.parent / name for name in _file_names(loadable)]


def read_bound(path: Path, expected_sha256: str) -> bytes:
    """The content that an index records for `path`, even while a writer is replacing the two."""
    for place in saving.copies(path):
        with suppress(InputError):
            if sha256(content := files.read_bytes(place, "file")) == expected_sha256.lower():
                return content
    files.read_bytes(path, "file")  # If it cannot be read at all, that is the cause to name.
    raise InputError(
        f"{path} does not have the SHA-256 that its manifest records: the manifest is stale, or the file is "
        "truncated or changed. Copy both from one build, or build again."
    )


def wants_folder(output: files.StrPath) -> bool:
    """Whether even a model of one part goes there as a folder, since callers cannot know if theirs will be split."""
    return bool(_read_index(files.as_path(output, "output") / FOLDER_MANIFEST)) or os.fspath(output).endswith("/")


def check_destination(output: files.StrPath, inputs: Iterable[object]) -> None:
    """Refuses, before a long build, what saving would, and any file of the loadable that is one of `inputs`."""
    path = files.as_path(output, "output")
    if wants_folder(output) or path.is_dir():
        check_folder(path, FOLDER_MANIFEST, inputs)
    else:
        saving.check_not_inputs(files_of(path), files_read(inputs))
        saving.check_files(path.parent, _file_names(path), _earlier_file(path), "loadable")


def check_folder(folder: Path, index: str, inputs: Iterable[object]) -> None:
    """Refuses, before any long work, what `write_folder` would, and any file of the output that is one of `inputs`."""
    earlier = _earlier_folder(folder, index)
    like_parts = [path.name for path in folder.glob("*") if _PART_NAME.fullmatch(path.name)]
    names = [index, *_SIDE_FILES, *_listed(folder, index), *like_parts]
    saving.check_not_inputs([folder, *(folder / name for name in names)], files_read(inputs))
    saving.check_files(folder, names, earlier, _WHAT[index])


def check_outputs(outputs: Iterable[tuple[files.StrPath | None, saving.Kind]], inputs: Iterable[object]) -> None:
    """Refuses, before any work, outputs that would replace another kind of file or a `[NAME:]FILE` input."""
    written = [(files.as_path(output, "output"), kind) for output, kind in outputs if output is not None]
    texts = (os.fspath(source) for source in inputs if written and files.is_path(source))
    tails = (text.split(":", n)[-1] for text in texts for n in range(text.count(":") + 1))
    saving.check_not_inputs((path for path, _ in written), files_read(filter(None, tails)))
    for index, (path, kind) in enumerate(written):
        saving.check_file(path, kind)
        if any(path.resolve() == other.resolve() for other, _ in written[:index]):
            raise InputError(f"Two outputs are both {path}. Give each a name of its own.")


def write_folder(folder: Path, contents: dict[str, bytes | None]) -> None:
    """Writes a loadable's folder or a prepared one. The first of `contents` is its index."""
    index = next(iter(contents))
    _check_is_folder(folder)
    saving.write_files(folder, contents, lambda: _earlier_folder(folder, index), _WHAT[index])


def write_single(path: Path, content: bytes, manifest: bytes | None, side_files: Mapping[str, bytes | None]) -> None:
    """Writes a loadable that is one file, with its manifest and side files."""
    contents = [manifest, *map(side_files.get, _SIDE_FILES), content]
    by_name = dict(zip(_file_names(path), contents, strict=True))
    saving.write_files(path.parent, by_name, lambda: _earlier_file(path, [content]), "loadable")


def remove(path: Path, check: Callable[[], None]) -> None:
    """Removes the files of the loadable at `path`. `check` runs first, under the lock, and may raise."""
    is_folder = path.is_dir()

    def its_files() -> list[str]:
        check()
        return _earlier_folder(path, FOLDER_MANIFEST) if is_folder else _earlier_file(path)

    index = path / FOLDER_MANIFEST if is_folder else manifest_path(path)
    saving.write_files(index.parent, {index.name: None}, its_files, "loadable")


def files_read(sources: Iterable[object]) -> Iterator[Path]:
    """The paths among `sources`, and what is read with each: a loadable's companions, or what a folder holds."""
    for source in sources:
        if isinstance(source, list | tuple | dict):
            yield from files_read(source.values() if isinstance(source, dict) else source)
        elif files.is_path(source):
            path = files.as_path(source, "file to read")
            yield path
            if not path.is_dir():
                yield from filter(files.exists, files_of(path))
            elif indices := [name for name in _WHAT if _read_index(path / name)]:
                yield from (path / name for index in indices for name in _listed(path, index))
            else:  # It is data. Of all that we write, only archives could be among that.
                archives = (file for file in files.walk(path) if file.suffix.lower() == ".npz")
                yield from (file for file in archives if not is_stored_examples(file))


def is_stored_examples(path: Path) -> bool:
    return path.name.endswith(FOLDER_EXAMPLES) and _SIDE_KINDS[FOLDER_EXAMPLES].recognises(path)


def _earlier_file(path: Path, new_contents: Iterable[bytes] = ()) -> list[str]:
    """The names of those files of the loadable `path` that are there and are ours."""
    kinds = {"json": _MANIFEST, **_SIDE_KINDS}
    names = [f"{path.name}.{ending}" for ending, kind in kinds.items() if kind.recognises(Path(f"{path}.{ending}"))]
    index = _read_index(manifest_path(path))
    if index and (len(index.parts) != 1 or index.record):  # The name is a folder's index.
        return []
    digests = [index.parts[0].sha256] if index else list(map(sha256, new_contents))
    return [*names, path.name] if _is_built_part(path, digests, is_listed=bool(index)) else names


def _earlier_folder(folder: Path, index_name: str) -> list[str]:
    """The files of the earlier output in `folder`, but for any that somebody has since edited or put there."""
    _check_is_folder(folder)
    listed = _listed(folder, index_name)
    if not listed and any(not path.name.startswith(".") for path in folder.glob("*")):
        raise InputError(f"The folder {folder} holds other files. Choose a new or empty folder.")

    def is_ours(name: str, digest: str | None) -> bool:
        if name in _SIDE_KINDS:
            return _SIDE_KINDS[name].recognises(folder / name)
        return digest is None or _is_built_part(folder / name, [digest], is_listed=True)

    return [name for name, digest in listed.items() if is_ours(name, digest)]


class _Part(msgspec.Struct):
    file: str
    sha256: str


class _Index(msgspec.Struct):
    """What a manifest or plan.json of any format has, and nobody else's JSON."""

    format_version: int
    interface: dict[str, Any]
    parts: list[_Part]
    trtexec_sha256: dict[str, str] | None = None
    record: dict[str, Any] = {}


def _holds_examples(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.startswith("expected/0/") for name in archive.namelist())
    return False


_MANIFEST = saving.Kind.json("manifest", "format_version", "interface", "parts", "build")
_SIDE_KINDS = {
    FOLDER_EXAMPLES: saving.Kind("examples", _holds_examples),
    FOLDER_RECIPES: saving.Kind.json("recipes", "options", "recipes", "calibration_cache"),
}


def _read_index(path: Path) -> _Index | None:
    try:
        return files.read_json(path, "index", _Index)
    except InputError:
        return None


def _file_names(loadable: Path) -> list[str]:
    return [f"{loadable.name}.{ending}" for ending in ("json", *_SIDE_FILES)] + [loadable.name]


def _is_built_part(path: Path, digests: Collection[str], *, is_listed: bool) -> bool:
    """Whether we built this file. A real loadable may be trtexec's, so it needs an index to show that."""
    ours = [schema.VIRTUAL_IDENTIFIER, *[schema.REAL_IDENTIFIER] * is_listed]
    kind = saving.Kind("part", lambda _: files.read_start(path, 8)[4:] in ours or sha256(path) in digests)
    return kind.recognises(path)


def _listed(folder: Path, index_name: str) -> dict[str, str | None]:
    """The files of the output in `folder`, by its index, each with its SHA-256 if that is recorded."""
    if not (index := _read_index(folder / index_name)):
        return {}
    parts = {part.file: part.sha256 for part in index.parts if re.fullmatch(r"\w[\w.-]*", part.file)}
    listed: dict[str, str | None] = {index_name: None, **dict.fromkeys(_SIDE_FILES), **parts}
    if index.record.get("int8"):
        for name in (PLAN_CACHE, PLAN_COMMANDS, *(f"{PLAN_TRTEXEC}/{part}" for part in parts)):
            listed[name] = None if index.trtexec_sha256 is None else index.trtexec_sha256.get(name, "")
    return listed


def _check_is_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but this output is a folder. Remove it or choose another name.")
