"""The files with which trtexec builds INT8 parts: TensorRT 8 and 10 refuse Q/DQ nodes for DLA, and read a cache."""

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx_ir as ir

from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.query import name_of
from dla_toolkit.compiler.ir.serialization import serialize
from dla_toolkit.compiler.numerics.int8_model import int8_policy
from dla_toolkit.compiler.numerics.qdq_strip import strip_qdq
from dla_toolkit.compiler.plan import DlaGraph
from dla_toolkit.compiler.rules import Target
from dla_toolkit.loadable.calibration_cache import format_cache
from dla_toolkit.loadable.storage import PLAN_CACHE, PLAN_COMMANDS, PLAN_TRTEXEC

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_./-]+")


def trtexec_files(parts: Mapping[str, DlaGraph], scales: Mapping[str, float], jetpack: str) -> dict[str, bytes]:
    """The files with which trtexec can build a prepared folder.

    `parts` are by file name. The result is by path in the prepared folder, from which the commands are run.
    """
    contents, commands = {PLAN_CACHE: format_cache(scales, Target(jetpack).tensorrt)}, []
    for name, part in parts.items():
        path, model = f"{PLAN_TRTEXEC}/{name}", part.model.clone()
        strip_qdq(model)
        commands.append(_command(path, part, list(_fp16_names(model, part))))
        contents[path] = serialize(model)
    return {**contents, PLAN_COMMANDS: "".join(f"{command}\n" for command in commands).encode()}


def _fp16_names(model: ir.Model, part: DlaGraph) -> Iterator[str]:
    """The names of the FP16 layers. An odd one is changed, since trtexec gives commas, colons and stars a meaning."""
    editor = Editor(model)
    for node in model.graph:
        if int8_policy(part).of(node) == "fp16":
            if not _PLAIN_NAME.fullmatch(name_of(node)):
                editor.rename(node, "fp16_layer")
            yield name_of(node)


def _command(path: str, part: DlaGraph, in_fp16: list[str]) -> str:
    words = ["trtexec", f"--onnx={path}", f"--saveEngine={Path(path).stem}.bin", "--useDLACore=0"]
    words += ["--buildDLAStandalone", "--int8", "--fp16", f"--calib={PLAN_CACHE}"]
    for side, bindings in (("input", part.inputs), ("output", part.outputs)):
        words.append(f"--{side}IOFormats=" + ",".join(f"{b.precision}:{b.format}" for b in bindings))
    if in_fp16:  # For DLA trtexec always sets "prefer", beside which TensorRT refuses "obey".
        words += ["--precisionConstraints=prefer", "--layerPrecisions=" + ",".join(f"{name}:fp16" for name in in_fp16)]
    return shlex.join(words)
