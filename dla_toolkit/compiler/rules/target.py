"""Whose rules apply: a JetPack release, which fixes the chip and TensorRT, and a precision."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from dla_toolkit import system
from dla_toolkit._util.options import option
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.precision_policy import PrecisionPolicy
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.layout import Precision

Chip = Literal["orin", "xavier"]
Version = tuple[int, ...]

DEFAULT_JETPACK = "6.2"

TENSORRT_OF_JETPACK: dict[Version, Version | None] = {
    (4, 6): (8, 2, 1),
    (5, 0): (8, 4, 1),
    (5, 1): (8, 5, 2),
    (6, 0): (8, 6, 2),
    (6, 1): (10, 3, 0),
    (7, 0): None,
    (7, 2, 2): (11, 4, 1),
    (7, 3): (11, 5, 1),
}
"""Each entry holds until the next. None is a TensorRT with no DLA support."""

_FIRST_JETPACK_FOR_ORIN = (5, 0)


@dataclass(frozen=True)
class Target:
    """What a model is judged for: a JetPack release, and the precision of each layer."""

    jetpack: str = DEFAULT_JETPACK
    policy: PrecisionPolicy = field(default_factory=PrecisionPolicy)

    @classmethod
    def of(cls, options: ModelOptions) -> "Target":
        """The options' target. Its JetPack is theirs, else this board's, else the default."""
        jetpack = str(options.jetpack or system.read_board().jetpack or DEFAULT_JETPACK)
        return cls(jetpack, PrecisionPolicy.from_options(options))

    def __post_init__(self) -> None:
        _ = self.tensorrt

    def __str__(self) -> str:
        tensorrt = version_text(self.tensorrt)
        return f"{self.chip.title()}, JetPack {self.jetpack} (TensorRT {tensorrt}), {self.precision.upper()}"

    @cached_property
    def tensorrt(self) -> Version:
        first, last = min(TENSORRT_OF_JETPACK), max(TENSORRT_OF_JETPACK)
        wellformed = re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,3}){0,2}", self.jetpack)
        release = system.version_numbers(self.jetpack) if wellformed else ()
        if release < first or release[0] > last[0]:
            raise InputError(
                f"There are no rules for JetPack {self.jetpack!r}. Give {option('jetpack')} a release from "
                f"{version_text(first)} to {last[0]}.x, such as {DEFAULT_JETPACK}."
            )
        tensorrt = TENSORRT_OF_JETPACK[max(known for known in TENSORRT_OF_JETPACK if known <= release)]
        if tensorrt is None:
            cured = min(known for known in TENSORRT_OF_JETPACK if known > release)
            raise InputError(
                f"JetPack {self.jetpack} has no DLA support in its TensorRT. "
                f"Use JetPack {DEFAULT_JETPACK}, or {version_text(cured)} or later."
            )
        return tensorrt

    @cached_property
    def chip(self) -> Chip:
        return "orin" if system.version_numbers(self.jetpack) >= _FIRST_JETPACK_FOR_ORIN else "xavier"

    @property
    def precision(self) -> Precision:
        return self.policy.default


def version_text(version: Version) -> str:
    return ".".join(map(str, version))
