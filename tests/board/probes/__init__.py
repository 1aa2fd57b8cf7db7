"""Questions that only an Orin can answer. A probe is a generator of answers, and runs in a process of its own."""

from tests.board.probes import (  # noqa: F401
    arithmetic,
    choices,
    descriptors,
    forms,
    hybrid,
    limits,
    mixed_precision,
    onnx_runtime,
    standalone,
    timing,
    timing_parameters,
)
from tests.board.probes.registry import PROBES as PROBES
