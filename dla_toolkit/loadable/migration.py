"""Reads a manifest or plan.json of any released format as one of today's. Only this module knows the old names."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from dla_toolkit._util import files
from dla_toolkit._util.hashing import sha256
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import FORMAT_VERSION

T = TypeVar("T")

_KEYS = {
    "ranges": "calibration",
    "samples_set_aside": "held_out_samples",
    "freed_layers": "restructured_layers",
    "fp16_edges": "fp16_io",
    "gain_levels": "factor_levels",
    "negative_shares": "activation_shifts",
    "proof": "equivalence",
}
_METHODS = {
    "given": "imported",
    "largest value": "max",
    "least error": "mse",
    "equalised": "cle",
    "equalised, with freed layers": "cle+restructuring",
    "equalised sparingly": "sparing cle",
    "compensated": "gptq",
    "refitted": "reconstruction",
}


def read_document(path: Path, what: str, schema: type[T]) -> tuple[T, bytes | None]:
    """The document, and the content of its recipe file if an old format kept that inside it."""
    document = files.read_json(path, what, dict[str, Any], FORMAT_VERSION)
    try:
        recipes = _format_1_to_2(document) if document["format_version"] == 1 else None
        return msgspec.convert(document, schema), recipes
    except (msgspec.ValidationError, AttributeError, KeyError, TypeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"The {what} {path} is not valid: {reason}.") from error


def _format_1_to_2(document: dict[str, Any]) -> bytes | None:
    """Upgrades a document in place, and gives its recipe file's content if it has one.

    A manifest has `int8` at its top, and plan.json under `record`.
    """
    document["format_version"] = 2
    holder = _rename(document["record"]) if "record" in document else document
    if (int8 := holder.get("int8")) is None:
        return None
    for entry in map(_rename, (int8, *int8["trials"])):
        entry.update({key: _METHODS.get(entry[key], entry[key]) for key in ("calibration", "weights")})
    options, recipes, cache = int8.pop("options"), [*map(_rename, int8.pop("recipes"))], int8.pop("cache")
    content = files.to_json({"options": options, "recipes": recipes, "calibration_cache": cache})
    int8["recipes_sha256"] = sha256(content)
    return content


def _rename(entry: dict[str, Any]) -> dict[str, Any]:
    entry.update({new: entry.pop(old) for old, new in _KEYS.items() if old in entry})
    return entry
