"""A loadable with its manifest, in memory and on disk; and which files on disk are an earlier one's."""

import hashlib
import itertools
import os
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from dla_toolkit._util import files
from dla_toolkit._util.text import plural
from dla_toolkit.errors import DlaError, InputError
from dla_toolkit.loadable import schema
from dla_toolkit.loadable.manifest import Manifest
from dla_toolkit.loadable.migration import read_document

FOLDER_MANIFEST = "manifest.json"
FOLDER_EXAMPLES = "examples.npz"
FOLDER_RECIPES = "recipes.json"
FOLDER_PLAN = "plan.json"
PLAN_CACHE = "calibration.cache"
PLAN_TRTEXEC = "trtexec"
PLAN_COMMANDS = f"{PLAN_TRTEXEC}/commands.txt"
_SIDE_FILES = (FOLDER_EXAMPLES, FOLDER_RECIPES)
_PART_NAME = re.compile(r"\d\d+-(dla|host)\.(dla|onnx)")


@dataclass(frozen=True, repr=False)
class Loadable:
    """A built model: each part's bytes in running order, and the manifest. With none it is one bare loadable."""

    contents: tuple[bytes, ...]
    manifest: Manifest | None = None
    path: Path | None = None
    built_examples: bytes | None = field(default=None, compare=False)
    built_recipes: bytes | None = field(default=None, compare=False)

    @classmethod
    def open(cls, source: "LoadableSource") -> "Loadable":
        """From a file, a split model's folder, or a bare loadable's bytes."""
        if isinstance(source, Loadable):
            return source
        if isinstance(source, bytes | bytearray | memoryview):
            return cls((bytes(source),))
        path = files.as_path(source, "loadable")
        # A manifest that came and went shows only in the loadable itself having changed.
        return files.read_whole([manifest_path(path), path, path / FOLDER_MANIFEST], lambda: cls._read(path))

    @classmethod
    def _read(cls, path: Path) -> "Loadable":
        if path.is_dir():
            if not (path / FOLDER_MANIFEST).exists():
                raise InputError(
                    f"The folder {path} has no {FOLDER_MANIFEST}, so it is not a loadable. "
                    "If it came from prepare, run build-loadable on it."
                )
            manifest, recipes = read_document(path / FOLDER_MANIFEST, "manifest", Manifest)
            contents = tuple(read_bound(files.inside(path, part.file), part.sha256) for part in manifest.parts)
            return cls(contents, manifest, path, built_recipes=recipes)
        if not files.exists(manifest_path(path)):
            content = files.read_bytes(path, "loadable")
            if not files.exists(manifest_path(path)):  # Else a writer has come between.
                return cls((content,), None, path)
        manifest, recipes = read_document(manifest_path(path), "manifest", Manifest)
        if len(manifest.parts) != 1:
            raise InputError(f"{manifest_path(path)} is a split model's manifest. Give that model's folder instead.")
        return cls((read_bound(path, manifest.parts[0].sha256),), manifest, path, built_recipes=recipes)

    def __repr__(self) -> str:
        target = self.manifest.build.target if self.manifest else "no manifest"
        return f"<Loadable {self.name}: {plural(len(self.contents), 'part')}, {target}>"

    def __bytes__(self) -> bytes:
        if self.is_split:
            raise InputError("A split model has several files. Save it as a folder with save().")
        return self.contents[0]

    @property
    def name(self) -> str:
        """What messages call it."""
        return str(self.path) if self.path else "in memory"

    @property
    def is_split(self) -> bool:
        return len(self.contents) > 1

    def examples(self) -> bytes | None:
        """The archive of inputs and expected outputs stored at build time. Running does not need it."""
        digest = self.manifest.examples_sha256 if self.manifest else None
        return self.built_examples or self._side_file(FOLDER_EXAMPLES, digest)

    def recipes(self) -> bytes | None:
        """The content of an INT8 build's RecipeFile. Running does not need it."""
        digest = self.manifest.int8.recipes_sha256 if self.manifest and self.manifest.int8 else None
        return self.built_recipes or self._side_file(FOLDER_RECIPES, digest)

    def _side_file(self, name: str, digest: str | None) -> bytes | None:
        if not (self.path and digest):
            return None
        path = files.inside(self.path, name) if self.path.is_dir() else Path(f"{self.path}.{name}")
        return read_bound(path, digest) if any(map(files.exists, files.copies(path))) else None

    def save(self, path: files.StrPath) -> Path:
        """Write the file and its manifest, or a split model's folder: all or nothing, and over no other file."""
        as_folder = wants_folder(path) or self.is_split
        path, side_files = Path(path), {FOLDER_EXAMPLES: self.examples(), FOLDER_RECIPES: self.recipes()}
        if self.manifest and as_folder:
            parts = {part.file: data for part, data in zip(self.manifest.parts, self.contents, strict=True)}
            write_folder(path, {FOLDER_MANIFEST: files.to_json(self.manifest), **side_files, **parts})
            return path
        if as_folder:
            raise InputError(f"A loadable with no manifest is one file, and {path} is a folder. Give a file's name.")
        manifest = self.manifest
        if manifest:
            part = msgspec.structs.replace(manifest.parts[0], file=path.name)
            manifest = msgspec.structs.replace(manifest, parts=(part,))
        contents = [files.to_json(manifest) if manifest else None, *side_files.values(), self.contents[0]]
        by_name = dict(zip(_file_names(path), contents, strict=True))
        files.write_files(path.parent, by_name, lambda: _earlier_file(path, self.contents), "loadable")
        return path


LoadableSource = Loadable | files.StrPath | bytes | bytearray | memoryview


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def is_loadable(path: files.StrPath) -> bool:
    """Whether the path is a loadable, as opposed to an ONNX file or a prepared folder."""
    path = files.as_path(path, "model or loadable")
    return (path / FOLDER_MANIFEST).exists() if path.is_dir() else path.suffix.lower() != ".onnx"


def manifest_path(loadable: Path) -> Path:
    return Path(f"{loadable}.json")


def read_bound(path: Path, expected_sha256: str) -> bytes:
    """The content that an index records for `path`, even while a writer is replacing the two."""
    for place in files.copies(path):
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
        files.check_not_inputs(files_of(path), files_read(inputs))
        files.check_files(path.parent, _file_names(path), _earlier_file(path), "loadable")


def check_folder(folder: Path, index: str, inputs: Iterable[object]) -> None:
    """Refuses, before any long work, what `write_folder` would, and any file of the output that is one of `inputs`."""
    earlier = _earlier_folder(folder, index)
    like_parts = [path.name for path in folder.glob("*") if _PART_NAME.fullmatch(path.name)]
    names = [index, *_SIDE_FILES, *_listed(folder, index), *like_parts]
    files.check_not_inputs([folder, *(folder / name for name in names)], files_read(inputs))
    files.check_files(folder, names, earlier, _WHAT[index])


def check_outputs(outputs: Iterable[tuple[files.StrPath | None, files.Kind]], inputs: Iterable[object]) -> None:
    """Before any work: each file would replace only an earlier one of its kind, and no `[NAME:]FILE` input."""
    written = [(files.as_path(output, "output"), kind) for output, kind in outputs if output is not None]
    texts = (os.fspath(source) for source in inputs if written and files.is_path(source))
    tails = (text.split(":", n)[-1] for text in texts for n in range(text.count(":") + 1))
    files.check_not_inputs((path for path, _ in written), files_read(filter(None, tails)))
    for index, (path, kind) in enumerate(written):
        files.check_file(path, kind)
        if any(path.resolve() == other.resolve() for other, _ in written[:index]):
            raise InputError(f"Two outputs are both {path}. Give each a name of its own.")


def write_folder(folder: Path, contents: dict[str, bytes | None]) -> None:
    """Writes a loadable's folder or a prepared one. The first of `contents` is its index."""
    index = next(iter(contents))
    _check_is_folder(folder)
    files.write_files(folder, contents, lambda: _earlier_folder(folder, index), _WHAT[index])


def files_of(loadable: Path) -> list[Path]:
    """Where a loadable that is one file has its manifest, its side files and itself."""
    return [loadable.parent / name for name in _file_names(loadable)]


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


def set_aside(path: Path) -> Path | None:
    """Moves our earlier loadable, if that is what `path` is, to a free name. It is whole at one of them at any time."""
    try:
        earlier = Loadable.open(path)
        if earlier.manifest is None:
            return None
        is_folder = path.is_dir()
        names = (Path(f"{os.path.normpath(path.absolute())}.previous{number or ''}") for number in itertools.count())
        kept = next(name for name in names if not any(map(os.path.lexists, files_of(name))))
        earlier.save(f"{kept}/" if is_folder else kept)

        def still_there() -> list[str]:
            if Loadable.open(path) != earlier:
                raise InputError("Another build has replaced it.")
            return _earlier_folder(path, FOLDER_MANIFEST) if is_folder else _earlier_file(path)

        index = path / FOLDER_MANIFEST if is_folder else manifest_path(path)
        files.write_files(index.parent, {index.name: None}, still_there, "loadable")
    except DlaError:  # The failed build's own error is the one to report.
        return None
    with suppress(OSError):
        path.rmdir()
    return path.parent / kept.name if path.name else kept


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


_WHAT = {FOLDER_MANIFEST: "loadable", FOLDER_PLAN: "prepared model"}
_MANIFEST = files.Kind.json("manifest", "format_version", "interface", "parts", "build")
_SIDE_KINDS = {
    FOLDER_EXAMPLES: files.Kind("examples", _holds_examples),
    FOLDER_RECIPES: files.Kind.json("recipes", "options", "recipes", "calibration_cache"),
}


def _read_index(path: Path) -> _Index | None:
    try:
        return files.read_json(path, "index", _Index)
    except InputError:
        return None


def _file_names(loadable: Path) -> list[str]:
    return [f"{loadable.name}.{ending}" for ending in ("json", *_SIDE_FILES)] + [loadable.name]


def _is_built_part(path: Path, digests: Collection[str], *, is_listed: bool) -> bool:
    """A real loadable may be trtexec's or a vendor's, so it is ours only by an index. A virtual one is always ours."""
    ours = [schema.VIRTUAL_IDENTIFIER, *[schema.REAL_IDENTIFIER] * is_listed]
    kind = files.Kind("part", lambda _: files.read_start(path, 8)[4:] in ours or _digest(path) in digests)
    return kind.recognises(path)


def _digest(path: Path) -> str:
    return sha256(files.read_bytes(path, "earlier output"))


def _earlier_file(path: Path, new_contents: Iterable[bytes] = ()) -> list[str]:
    """The names of those files of the loadable `path` that are there and are ours."""
    kinds = {"json": _MANIFEST, **_SIDE_KINDS}
    names = [f"{path.name}.{ending}" for ending, kind in kinds.items() if kind.recognises(Path(f"{path}.{ending}"))]
    index = _read_index(manifest_path(path))
    if index and (len(index.parts) != 1 or index.record):  # The name is a folder's index.
        return []
    digests = [index.parts[0].sha256] if index else list(map(sha256, new_contents))
    return [*names, path.name] if _is_built_part(path, digests, is_listed=bool(index)) else names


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


def _check_is_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but this output is a folder. Remove it or choose another name.")
