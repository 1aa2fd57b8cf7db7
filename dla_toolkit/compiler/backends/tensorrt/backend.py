"""The TensorRT backend: from a part's graph to the bytes of its loadable."""

import json
import logging
from functools import cached_property
from pathlib import Path

from dla_toolkit._util import files, saving
from dla_toolkit._util.options import option
from dla_toolkit.compiler.backends.base import Toolchain
from dla_toolkit.compiler.backends.tensorrt import dialects, installation, messages, process
from dla_toolkit.compiler.backends.tensorrt.conformity import require_as_asked
from dla_toolkit.compiler.ir.query import is_constant, name_of, origins
from dla_toolkit.compiler.ir.serialization import serialize
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import DlaGraph
from dla_toolkit.compiler.rules import Target
from dla_toolkit.errors import DlaError
from dla_toolkit.system import read_board, version_numbers

log = logging.getLogger(__name__)

_DATA_TYPE = {"fp16": "HALF", "int8": "INT8"}


class TensorRtBackend:
    """The backend that builds with this machine's TensorRT, in a child process."""

    def __init__(self, timing_cache: files.StrPath | None = None) -> None:
        self._timing_cache = timing_cache

    @cached_property
    def _version(self) -> str:
        version = installation.version()
        log.info("Building with TensorRT %s.", version)
        return version

    def describe(self) -> Toolchain:
        board = read_board()
        return Toolchain("tensorrt", board.chip, board.l4t, self._version)

    def compile(self, part: DlaGraph, options: ModelOptions, jetpack: str) -> bytes:
        """The part's loadable. Raises a BuilderError if TensorRT gives none."""
        cache_path = None if self._timing_cache is None else files.as_path(self._timing_cache, "timing cache")
        contents = {} if cache_path is None else {"old.cache": _read_timing_cache(cache_path)}
        version = self._version
        if Target(jetpack).tensorrt[0] != version_numbers(version)[0]:
            log.warning(
                "The model was fitted to JetPack %s, but this is TensorRT %s, whose rules differ.", jetpack, version
            )
        is_strong = installation.is_strongly_typed(version)
        model, precisions = (dialects.strongly_typed(part), None) if is_strong else dialects.weakly_typed(part)
        contents["model.onnx"] = serialize(model)
        contents["request.json"] = json.dumps(_request(part, options, precisions)).encode()
        outcome = process.run_builder("build", contents)
        installation.require_usable(outcome, needs_core=True)
        user_names = {name_of(node): origins(node)[0] for node in part.model.graph}
        readers = {name_of(v): name_of(node) for node in model.graph for v in node.inputs if v and is_constant(v)}
        causes = messages.read_causes(outcome.log, user_names, readers)
        if outcome.report["stage"] == "parse":
            causes = messages.parser_causes(outcome.report["detail"], user_names)
        if outcome.loadable is None:
            raise _refusal(outcome, causes, version)
        require_as_asked(outcome.loadable, part, outcome.log)
        if notable := [cause for cause in causes if cause.is_error or cause.advice]:
            log.warning("TensorRT built the loadable, but said:%s", messages.causes_text(notable))
        if cache_path is not None:
            write_timing_cache(cache_path, outcome.timing_cache)
        return outcome.loadable


def _request(graph: DlaGraph, options: ModelOptions, precisions: process.WeakTyping | None) -> process.Request:
    return process.Request(
        edges={
            binding.name: process.IoTensor(format=binding.format.upper(), dtype=_DATA_TYPE[binding.precision])
            for binding in graph.inputs + graph.outputs
        },
        precisions=precisions,
        pools={
            "DLA_MANAGED_SRAM": options.sram_bytes,
            "DLA_LOCAL_DRAM": options.local_dram,
            "DLA_GLOBAL_DRAM": options.global_dram,
        },
        sparse=options.sparse,
        verbose=log.isEnabledFor(logging.DEBUG),
    )


def _refusal(outcome: process.BuilderResult, causes: list[messages.Cause], version: str) -> process.BuilderError:
    tail = messages.log_tail(outcome.log)
    if outcome.report["stage"] == "parse":
        advice = f"Cut the model before that node with {option('outputs')}, or export it with other operators."
        message = f"TensorRT {version} cannot read the model:\n{outcome.report['detail']}\n{advice}{tail}"
        return process.NetworkRefusedError(message, outcome.log, causes)
    explanation = (
        f":{messages.causes_text(causes)}"
        if causes
        else f", and gave no reason. Try again with {messages.debug_logging()}."
    )
    kind = process.BuilderMissingError if messages.is_machines_fault(causes) else process.NetworkRefusedError
    return kind(f"TensorRT {version} did not build the network for DLA{explanation}{tail}", outcome.log, causes)


def _read_timing_cache(path: Path) -> bytes:
    return files.read_bytes(path, "timing cache") if path.exists() else b""


def write_timing_cache(path: Path, content: bytes | None) -> None:
    """Saves the timing cache if it can.

    A cache only saves time, so trouble with it must not cost the loadable. One that is refused may be any file.
    """
    if content is None:
        log.warning(
            "%s is not a timing cache of this device and TensorRT, so it was neither used nor changed. "
            "Delete it, or name another file.",
            path,
        )
        return
    try:
        # TensorRT accepted what was there, so that had this header. Another build may have saved its own since.
        saving.write_file(
            path, content, saving.Kind("timing cache", lambda _: files.read_start(path, 4) == content[:4])
        )
    except DlaError as error:
        log.warning("The timing cache was not saved. %s", error)
