"""The suite file: its schema, its reading, and the line of a mistake in it. docs/benchmarking.md describes it."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from dla_toolkit._util import files
from dla_toolkit._util.options import spelt_as_keys
from dla_toolkit._util.values import from_keywords
from dla_toolkit.bench.builds import PATH_OPTIONS
from dla_toolkit.bench.job import Tolerance
from dla_toolkit.bench.settings import Settings
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import Record
from dla_toolkit.types import RunMode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_SUITE_BYTES = 1 << 20
MAX_DOTS_IN_LINE = 100  # tomllib takes time and memory by the square of a dotted key's length.
_DEEPEST = 8  # No key of a suite lies deeper.

Where = tuple[str | int, ...]


class Download(Record, frozen=True, kw_only=True):
    """A file named by its URL and hash."""

    url: Annotated[str, msgspec.Meta(pattern="^https?://")]
    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-fA-F]{64}$")]


Source = str | Download


class SuiteDevice(Record, frozen=True, kw_only=True):
    """A kind of machine that cases are meant for."""

    architecture: str = "orin"
    virtual: bool = False


class Case(Record, frozen=True, kw_only=True):
    """One entry of a suite, by default the sample. `input` and `expected` are for a model with only one."""

    name: str | None = None
    model: Source | None = None
    tags: tuple[str, ...] = ()
    mode: Literal["auto", RunMode] | tuple[Literal["auto", RunMode], ...] = "auto"
    device: str | tuple[str, ...] = "auto"
    build: dict[str, Any] = {}
    bench: dict[str, Any] = {}
    input: Source | None = None
    inputs: dict[str, Source] = {}
    expected: Source | None = None
    expected_outputs: dict[str, Source] = {}
    tolerance: Tolerance = Tolerance()


class _Document(Record, frozen=True, kw_only=True):
    cases: Annotated[tuple[Case, ...], msgspec.Meta(min_length=1)]
    bench: dict[str, Any] = {}
    devices: dict[str, SuiteDevice] = {}
    groups: dict[str, tuple[str, ...]] = {}


BUILT_IN_DEVICES = {"virtual": SuiteDevice(architecture="virtual", virtual=True), "orin": SuiteDevice()}


@dataclass(frozen=True)
class CaseRun:
    """A case in one mode on one device."""

    name: str
    case: Case
    device_name: str
    device: SuiteDevice
    settings: Settings

    @property
    def id(self) -> str:
        return f"{self.name}/{self.settings.mode}/{self.device_name}"


@dataclass(frozen=True)
class Suite:
    """A suite file as read, with each case expanded into its runs."""

    folder: Path
    runs: list[CaseRun]
    devices: dict[str, tuple[str, ...]]
    """The devices that each device's or group's name stands for."""


class _Mistake(Exception):
    def __init__(self, message: str, *where: str | int) -> None:
        super().__init__(message)
        self.where = where


def read_suite(path: Path, this_machine: str) -> Suite:
    """Reads and checks a suite file. `this_machine` is the device that "auto" stands for."""
    text = files.read_text(path, "suite file", MAX_SUITE_BYTES)
    is_json = path.suffix.lower() == ".json"
    for number, line in enumerate([] if is_json else text.split("\n"), 1):
        if line.count(".") > MAX_DOTS_IN_LINE:
            raise InputError(f"{path}, line {number}: it has over {MAX_DOTS_IN_LINE} dots. Split the line.")
    try:
        raw = json.loads(text) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid {'JSON' if is_json else 'TOML'}: {error}") from error
    raw = {"cases": raw} if isinstance(raw, list) else raw
    try:
        return _interpret(_validate(raw), path.parent, this_machine)
    except _Mistake as mistake:
        raise InputError(f"{path}, line {line_of(text, raw, mistake.where)}: {mistake}") from mistake


def _validate(raw: Any) -> _Document:
    try:
        return msgspec.convert(raw, _Document)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        where: list[str | int] = [int(i) if i else key for key, i in re.findall(r"\.(\w+)|\[(\d+)\]", path)]
        raise _Mistake(str(error), *where, *re.findall(r"unknown field `(.*)`", problem)) from error


def _interpret(document: _Document, folder: Path, this_machine: str) -> Suite:
    devices = {**BUILT_IN_DEVICES, **document.devices}
    names: dict[str, tuple[str, ...]] = {"auto": (this_machine,), **{name: (name,) for name in devices}}
    for group, members in document.groups.items():
        if unknown := [member for member in members if member not in devices]:
            raise _Mistake(f"group {group!r} has the unknown device {unknown[0]!r}", "groups", group)
    names.update(document.groups)
    shared = _check_options(partial(from_keywords, Settings), document.bench, "bench")
    runs: dict[str, CaseRun] = {}
    for index, case in enumerate(document.cases):
        try:
            _check_case(case, folder)
            for run in _runs(_with_defaults(case, shared), document.bench, names, devices):
                if runs.setdefault(run.id, run) is not run:
                    raise _Mistake(f"there is already a case {run.id}; give each a name of its own")
        except _Mistake as mistake:
            raise _Mistake(str(mistake), "cases", index, *mistake.where) from mistake
    return Suite(folder, list(runs.values()), names)


def _with_defaults(case: Case, shared: Settings) -> Case:
    """The case, in the mode and on the device of the suite's `bench` table unless it has its own."""
    defaults = {"mode": shared.mode, "device": "orin" if shared.device == "dla" else shared.device}
    return msgspec.structs.replace(case, **{key: defaults[key] for key in defaults if getattr(case, key) == "auto"})


def _runs(
    case: Case, bench: dict[str, Any], names: dict[str, tuple[str, ...]], devices: dict[str, SuiteDevice]
) -> Iterator[CaseRun]:
    if unknown := [name for name in _several(case.device) if name not in names]:
        raise _Mistake(f"unknown device {unknown[0]!r}; choose from {', '.join(names)}", "device")
    stem = Path(case.model.url if isinstance(case.model, Download) else case.model or "sample").stem
    for name in dict.fromkeys(member for group in _several(case.device) for member in names[group]):
        for mode in _several(case.mode):
            options = {**bench, **case.bench, "mode": mode, "device": "virtual" if devices[name].virtual else "dla"}
            settings = _check_options(partial(from_keywords, Settings), options, "bench")
            yield CaseRun(case.name or stem, case, name, devices[name], settings)


def _check_case(case: Case, folder: Path) -> None:
    _check_options(ModelOptions.from_keywords, case.build, "build")
    for key in case.bench.keys() & {"mode", "device"}:
        raise _Mistake(f"give {key} in the case itself, not under bench", "bench", key)
    for key in ("mode", "device"):
        if not getattr(case, key):
            raise _Mistake(f"{key} is empty, so the case would never run", key)
    if (case.input and case.inputs) or (case.expected and case.expected_outputs):
        raise _Mistake("give a file for the only tensor, or files by name, not both")
    if (case.expected or case.expected_outputs) and not (case.input or case.inputs):
        raise _Mistake("expected outputs need an input")
    if (case.tolerance.atol, case.tolerance.rtol) != (None, None) and not (case.expected or case.expected_outputs):
        raise _Mistake("atol and rtol need expected outputs", "tolerance")
    sources: dict[tuple[str, ...], Any] = {(key,): getattr(case, key) for key in ("model", "input", "expected")}
    sources |= {("build", key): case.build.get(key) for key in PATH_OPTIONS}
    sources |= {
        (key, name): source for key in ("inputs", "expected_outputs") for name, source in getattr(case, key).items()
    }
    for where, source in sources.items():
        if not isinstance(source, Source | None) or source == "":
            raise _Mistake(f"{where[-1]} must be a path", *where)
        if isinstance(source, str) and "://" in source:
            raise _Mistake('a URL needs its hash: write { url = "...", sha256 = "..." }', *where)
        if isinstance(source, str) and not files.exists(folder / source):
            raise _Mistake(f"{folder / source} does not exist", *where)


def _check_options(parse: Any, options: dict[str, Any], table: str) -> Any:
    try:
        with spelt_as_keys():
            return parse(options)
    except InputError as error:
        raise _Mistake(str(error), table, *options.keys() & {error.option}) from error


def _several(value: str | Sequence[str]) -> Sequence[str]:
    return [value] if isinstance(value, str) else value


def line_of(text: str, document: Any, where: Sequence[str | int]) -> int:
    """The line of a value, which neither parser keeps. The nth use of a key in the text is its nth in the document."""
    paths = list(_key_paths(document, ()))
    uncommented = re.sub(r"(?m)^[ \t]*#.*$", "", text)
    for length in range(len(where), 0, -1):
        target = next((path for path in paths if path[:length] == tuple(where[:length])), None)
        if target is None:
            continue
        earlier = sum(path[-1] == target[-1] for path in paths[: paths.index(target)])
        key = re.escape(str(target[-1]))
        uses = list(re.finditer(rf"""(?m)(?:^|[\s{{,.\[])["']?({key})["']?(?:\s*[=:]|(?<!["'])\]+\s*$)""", uncommented))
        if earlier < len(uses):
            return uncommented.count("\n", 0, uses[earlier].start(1)) + 1
    return 1


def _key_paths(value: Any, path: Where) -> Iterator[Where]:
    if len(path) > _DEEPEST:
        return
    if isinstance(value, dict):
        for key, item in value.items():
            yield (*path, key)
            yield from _key_paths(item, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _key_paths(item, (*path, index))
