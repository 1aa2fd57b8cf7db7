"""`Loadable`: a built model's parts with their manifest, opened from disk and saved to it."""

import itertools
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from dla_toolkit._util import files, saving
from dla_toolkit._util.text import plural
from dla_toolkit.errors import DlaError, InputError
from dla_toolkit.loadable.manifest import Manifest
from dla_toolkit.loadable.migration import read_document
from dla_toolkit.loadable.storage import (
    FOLDER_EXAMPLES,
    FOLDER_MANIFEST,
    FOLDER_RECIPES,
    files_of,
    manifest_path,
    read_bound,
    remove,
    wants_folder,
    write_folder,
    write_single,
)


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
        """Reads a file or a split model's folder, or takes a bare loadable's bytes."""
        if isinstance(source, Loadable):
            return source
        if isinstance(source, bytes | bytearray | memoryview):
            return cls((bytes(source),))
        path = files.as_path(source, "loadable")
        # A manifest that came and went shows only in the loadable itself having changed.
        return saving.read_whole([manifest_path(path), path, path / FOLDER_MANIFEST], lambda: cls._read(path))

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
        return read_bound(path, digest) if any(map(files.exists, saving.copies(path))) else None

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
        write_single(path, self.contents[0], files.to_json(manifest) if manifest else None, side_files)
        return path


LoadableSource = Loadable | files.StrPath | bytes | bytearray | memoryview


def is_loadable(path: files.StrPath) -> bool:
    """Whether the path is a loadable, as opposed to an ONNX file or a prepared folder."""
    path = files.as_path(path, "model or loadable")
    return (path / FOLDER_MANIFEST).exists() if path.is_dir() else path.suffix.lower() != ".onnx"


def set_aside(path: Path) -> Path | None:
    """Moves our earlier loadable, if that is what `path` is, to a free name. It is whole at one of them at any time."""
    try:
        earlier = Loadable.open(path)
        if earlier.manifest is None:
            return None
        names = (Path(f"{os.path.normpath(path.absolute())}.previous{number or ''}") for number in itertools.count())
        kept = next(name for name in names if not any(map(os.path.lexists, files_of(name))))
        earlier.save(f"{kept}/" if path.is_dir() else kept)

        def check_unchanged() -> None:
            if Loadable.open(path) != earlier:
                raise InputError("Another build has replaced it.")

        remove(path, check_unchanged)
    except DlaError:  # The failed build's own error is the one to report.
        return None
    with suppress(OSError):
        path.rmdir()
    return path.parent / kept.name if path.name else kept
