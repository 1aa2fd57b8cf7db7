"""The folder that `prepare` writes: plain ONNX parts, plan.json, and examples. docs/manifest.md describes it."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from dla_toolkit import __version__
from dla_toolkit._util import files, saving
from dla_toolkit._util.hashing import sha256
from dla_toolkit._util.options import PYTHON_ONLY, flag, option
from dla_toolkit.compiler.backends import trtexec
from dla_toolkit.compiler.headroom.guard import HeadroomRecord
from dla_toolkit.compiler.ir.ops import QDQ
from dla_toolkit.compiler.ir.query import name_of, origins, set_origins
from dla_toolkit.compiler.ir.serialization import serialize
from dla_toolkit.compiler.options import BOARD_OPTIONS, ModelOptions
from dla_toolkit.compiler.plan import DlaGraph, HostGraph, Plan, describe, part_stem
from dla_toolkit.compiler.report import FitRecord
from dla_toolkit.compiler.rewrites.dla import rewrite_for_parser
from dla_toolkit.compiler.validate.equivalence import EquivalenceRecord
from dla_toolkit.errors import InputError
from dla_toolkit.loadable import storage
from dla_toolkit.loadable.manifest import (
    FORMAT_VERSION,
    Accuracy,
    DlaPart,
    HostPart,
    Int8Record,
    Interface,
    RecipeFile,
    Record,
    check_wiring,
)
from dla_toolkit.loadable.migration import read_document

log = logging.getLogger(__name__)

PLAN = storage.FOLDER_PLAN


class StageRecords(Record, frozen=True, kw_only=True, omit_defaults=True):
    """What the compiler's stages found and chose, for people to read. The built-in sample has none."""

    fit: FitRecord | None = None
    equivalence: EquivalenceRecord | None = None
    int8: Int8Record | None = None
    headroom: HeadroomRecord | None = None
    accuracy: Accuracy | None = None


@dataclass
class Prepared:
    """A plan that is ready for a backend. `model_name` is None for the built-in sample."""

    plan: Plan
    options: ModelOptions
    model_name: str | None
    examples: bytes | None
    records: StageRecords
    recipes: bytes | None = None
    """In INT8, the content of the RecipeFile."""
    folder: Path | None = None
    """Where it was read from."""
    model_file: files.StrPath | None = None

    @property
    def arguments(self) -> list[str]:
        """The arguments with which `build-loadable` would build it again."""
        if self.folder:  # It holds the other options.
            flags, given = {flag(name) for name in BOARD_OPTIONS}, self.options.as_arguments()
            return [files.shown_path(self.folder), *(text for text in given if text.partition("=")[0] in flags)]
        if self.model_file:
            return [files.shown_path(self.model_file), *self.options.as_arguments()]
        return [*([self.model_name, f"{PYTHON_ONLY}=model"] if self.model_name else []), *self.options.as_arguments()]


class _PlanFile(Record, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    toolkit: str
    model: str | None
    jetpack: str
    options: dict[str, Any]
    interface: Interface
    parts: tuple[DlaPart | HostPart, ...]
    fp16_layers: dict[str, tuple[str, ...]]
    origins: dict[str, dict[str, str]] = {}
    examples_sha256: str | None
    trtexec_sha256: dict[str, str] | None = None
    """Of the files for trtexec, so that one which has been edited is not replaced."""
    record: StageRecords

    def __post_init__(self) -> None:
        check_wiring(self.interface, self.parts)


def check_destination(folder: Path, inputs: Iterable[object]) -> None:
    storage.check_folder(folder, PLAN, inputs)


def save(prepared: Prepared, folder: Path) -> None:
    plan = prepared.plan
    named = {f"{part_stem(index, part)}.onnx": part for index, part in enumerate(plan.parts)}
    contents = {name: serialize(part.model) for name, part in named.items()}
    on_dla = {name: part for name, part in named.items() if isinstance(part, DlaGraph)}
    cache = RecipeFile.from_bytes(prepared.recipes).calibration_cache if prepared.recipes else None
    for_trtexec = trtexec.trtexec_files(on_dla, cache, plan.jetpack) if cache is not None else {}
    document = _PlanFile(
        toolkit=__version__,
        model=prepared.model_name,
        jetpack=plan.jetpack,
        options=prepared.options.as_stored(),
        interface=plan.interface,
        parts=tuple(describe(part, name, contents[name]) for name, part in named.items()),
        fp16_layers={name: part.fp16_layers for name, part in on_dla.items()},
        origins={name: _origins(part) for name, part in on_dla.items()},
        examples_sha256=sha256(prepared.examples) if prepared.examples else None,
        trtexec_sha256={name: sha256(content) for name, content in for_trtexec.items()},
        record=prepared.records,
    )
    side_files = {storage.FOLDER_EXAMPLES: prepared.examples, storage.FOLDER_RECIPES: prepared.recipes}
    storage.write_folder(folder, {PLAN: files.to_json(document), **side_files, **contents, **for_trtexec})
    if cache is not None and any(document.fp16_layers.values()):
        log.info("The cache cannot keep layers in FP16. With trtexec, use %s.", folder / storage.PLAN_COMMANDS)


def load(folder: Path, keywords: Mapping[str, Any]) -> Prepared:
    """Reads a prepared folder.

    `keywords` are the model options given now, which may not contradict those that the folder was made with.
    """
    return saving.read_whole([folder / PLAN], lambda: _load(folder, keywords))


def _load(folder: Path, keywords: Mapping[str, Any]) -> Prepared:
    if not (folder / PLAN).exists():
        raise InputError(f"The folder {folder} has no {PLAN}. Give an ONNX file, or a folder that prepare wrote.")
    document, recipes = read_document(folder / PLAN, "plan", _PlanFile)
    parts: list[DlaGraph | HostGraph] = []
    for part in document.parts:
        model = _read_model(files.inside(folder, part.file), part)
        if isinstance(part, DlaPart):
            _check_bindings(folder / PLAN, part, model)
            users_names = document.origins.get(part.file, {})
            for node in model.graph:
                set_origins(node, [users_names.get(name_of(node), name_of(node))])
            added = rewrite_for_parser(model)
            fp16_layers = (*document.fp16_layers.get(part.file, ()), *(added if document.record.int8 else ()))
            parts.append(DlaGraph(model, part.inputs, part.outputs, fp16_layers))
        else:
            parts.append(HostGraph(model))
    examples = None
    if document.examples_sha256:
        examples = storage.read_bound(files.inside(folder, storage.FOLDER_EXAMPLES), document.examples_sha256)
    if (int8 := document.record.int8) and not recipes:
        recipes = storage.read_bound(files.inside(folder, storage.FOLDER_RECIPES), int8.recipes_sha256)
    options = _merge(document, {name: value for name, value in keywords.items() if value is not None}, folder)
    plan = Plan(document.interface, parts, document.jetpack)
    return Prepared(plan, options, document.model, examples, document.record, recipes, folder)


def _origins(part: DlaGraph) -> dict[str, str]:
    """For each layer that the compiler made, the user's node that it stands for."""
    layers = (node for node in part.model.graph if node.op_type not in QDQ)
    return {name_of(node): origins(node)[0] for node in layers if origins(node)[0] != name_of(node)}


def _merge(document: _PlanFile, given: Mapping[str, Any], folder: Path) -> ModelOptions:
    stored = ModelOptions.from_stored(document.options, folder / PLAN)
    merged = ModelOptions.from_keywords({**document.options, **given})
    was, now = (options.as_stored() for options in (dataclasses.replace(stored, jetpack=document.jetpack), merged))
    # A folder with no record of its accuracy is of release 0.1.0, and holds its samples unasked.
    left_open = BOARD_OPTIONS if document.record.accuracy else {*BOARD_OPTIONS, "store_examples"}
    for name in given.keys() - left_open:
        if was.get(name) != now.get(name):
            raise InputError(
                f"{option(name)} conflicts with the folder {folder}, which was prepared with "
                f"{was.get(name, 'the default')}. Drop the option, or run prepare again with it."
            )
    return merged


def _read_model(path: Path, part: DlaPart | HostPart) -> ir.Model:
    try:
        model = ir.from_proto(onnx.load_model_from_string(storage.read_bound(path, part.sha256)))
    except (DecodeError, ir.serde.SerdeError) as error:
        raise InputError(f"{path} is not an ONNX model: {error}") from error
    if any(isinstance(value.const_value, ir.ExternalTensor) for value in model.graph.initializers.values()):
        raise InputError(f"{path} refers to external data, which prepare never writes. Run prepare again.")
    return model


def _check_bindings(plan: Path, part: DlaPart, model: ir.Model) -> None:
    found = [(value.name, tuple(value.shape or ())) for value in (*model.graph.inputs, *model.graph.outputs)]
    if found != [(binding.name, binding.nchw) for binding in part.inputs + part.outputs]:
        raise InputError(f"{plan} does not describe the inputs and outputs of {part.file}. Run prepare again.")
