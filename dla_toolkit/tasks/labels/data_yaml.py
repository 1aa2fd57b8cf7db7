"""The data.yaml of a data set in YOLO's layout: where its validation pictures are, and what its classes are called."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from dla_toolkit._util import files
from dla_toolkit.data.samples import folder_files
from dla_toolkit.errors import InputError, MachineError


class _Fields(msgspec.Struct):
    path: str | None = None
    val: str | list[str] | None = None
    names: list[Any] | dict[int, Any] = []
    kpt_shape: tuple[int, int] | None = None


def is_yaml(source: Any) -> bool:
    return files.is_path(source) and Path(source).suffix.lower() in (".yaml", ".yml")


@dataclass(frozen=True)
class DataYaml:
    """The keys of a data.yaml that evaluation needs. Nothing in the file is run, and nothing is downloaded."""

    file: Path
    root: str
    val: list[str]
    names: dict[int, str]
    keypoint_shape: tuple[int, int] | None

    @classmethod
    def read(cls, file: Path) -> "DataYaml":
        try:
            import yaml  # type: ignore[import-untyped, unused-ignore]
        except ModuleNotFoundError as error:
            raise MachineError(f"Reading {file} needs PyYAML. Run: pip install pyyaml") from error
        try:
            # As text throughout, or a class called "no" would be False.
            document = yaml.load(files.read_text(file, "data set"), yaml.BaseLoader)
            fields = msgspec.convert(document, _Fields, strict=False, str_keys=True)
        except (yaml.YAMLError, msgspec.ValidationError) as error:
            raise InputError(f"Cannot read the data set {file}: {error}") from error
        names = fields.names.items() if isinstance(fields.names, dict) else enumerate(fields.names)
        val = [fields.val] if isinstance(fields.val, str) else fields.val or []
        return cls(file, fields.path or "", [*filter(None, val)], {n: str(name) for n, name in names}, fields.kpt_shape)

    def pictures(self) -> list[Path]:
        """The pictures of `val`, whose entries are folders, or text files that list pictures."""
        if not self.val:
            raise InputError(f"The data set {self.file} has no 'val', so it names no pictures to evaluate on.")
        found: list[Path] = []
        for path in map(self._locate, self.val):
            if path.is_dir():
                found += folder_files(path)
            else:
                lines = filter(None, map(str.strip, files.read_text(path, "list of pictures").splitlines()))
                found += [path.parent / line.replace("\\", "/") for line in lines]
        return found

    def _locate(self, entry: str) -> Path:
        """Finds an entry of `val`.

        `path` is often of the machine that trained, and Roboflow writes ../valid for a folder beside the file.
        """
        here, root, entry = self.file.parent, self.root.replace("\\", "/"), entry.replace("\\", "/")
        for path in (here / root / entry, Path(root or here, entry), here / entry, here / entry.removeprefix("../")):
            if files.exists(path):
                return path
        raise InputError(f"The data set {self.file} has its pictures in {here / root / entry}, which does not exist.")
