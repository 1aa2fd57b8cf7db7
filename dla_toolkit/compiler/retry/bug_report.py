"""A bug report about a piece that TensorRT does not build, with nothing of the user's but the piece's structure."""

import dataclasses
import io
import itertools
import math
import platform
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from dla_toolkit import __version__
from dla_toolkit._util import files
from dla_toolkit.compiler.backends.base import Toolchain
from dla_toolkit.compiler.backends.tensorrt import BuilderError
from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.editor import Editor
from dla_toolkit.compiler.ir.query import name_of
from dla_toolkit.compiler.ir.serialization import serialize
from dla_toolkit.compiler.plan import DlaGraph, plain_binding
from dla_toolkit.compiler.retry.forms import Variant
from dla_toolkit.compiler.retry.open_part import OpenPart
from dla_toolkit.compiler.rules.parser import LOWERINGS
from dla_toolkit.loadable.manifest import Binding
from dla_toolkit.types import Array

_SEED = 2718
_SCALE = 2.0**-5
_PLAIN_ATTRIBUTES = {"LeakyRelu": {"alpha": 0.125}, "BatchNormalization": {"epsilon": 0.0}}
"""A rewrite may have put a trained number there."""
_STRUCTURAL_INPUTS = {"Pad": (1, 3), "Reshape": (1,), "Resize": (1, 2, 3), "Slice": (1, 2, 3, 4), "Split": (1,)}


def can_hide(nodes: Iterable[ir.Node]) -> bool:
    """Whether these nodes can be made anonymous.

    `no_check` lets any operator through, and an unknown one may hold weights and names in its attributes.
    """
    return all(not node.domain and any(node.op_type in row.operators for row in LOWERINGS) for node in nodes)


def anonymous(piece: DlaGraph) -> DlaGraph:
    """A new graph of the same layers and shapes, with random weights, one made-up scale and numbers for names."""
    source, random = OpenPart.of(piece), np.random.default_rng(_SEED)
    graph = ir.Graph([], [], nodes=[], opset_imports={"": source.graph.opset_imports[""]}, name="piece")
    model = ir.Model(graph, ir_version=piece.model.ir_version)
    editor, fp16_layers = Editor(model), set()
    values = {v: ir.val(editor.fresh_name("input"), v.dtype, query.dims(v)) for v in source.graph.inputs}
    graph.inputs.extend(values.values())
    for node in source.graph:
        inputs = [v and (values.get(v) or _made_up(node, index, random)) for index, v in enumerate(node.inputs)]
        attributes = query.attributes(node) | _PLAIN_ATTRIBUTES.get(node.op_type, {})
        copy = editor.add_node(node.op_type, inputs, attributes, len(node.outputs), node.version)
        values.update(zip(node.outputs, copy.outputs, strict=True))
        if name_of(node) in source.fp16_layers:
            fp16_layers.add(name_of(copy))
    graph.outputs.extend(values[value] for value in source.graph.outputs)

    def bind(old: Binding, value: ir.Value) -> Binding:
        scale = old.scale and _SCALE
        return plain_binding(name_of(value), old.nchw, format=old.format, precision=old.precision, scale=scale)

    part = DlaGraph(model, tuple(map(bind, piece.inputs, graph.inputs)), tuple(map(bind, piece.outputs, graph.outputs)))
    scales = {name_of(new): _SCALE for old, new in values.items() if name_of(old) in source.scales}
    return dataclasses.replace(source, part=part, fp16_layers=fp16_layers, scales=scales, weights={}).closed()


def _made_up(node: ir.Node, index: int, random: np.random.Generator) -> Array:
    """Random numbers in place of a constant input. Indices and a Resize's factors are structure, and stay."""
    numbers = np.asarray(query.constant(node.inputs[index]))
    if index in _STRUCTURAL_INPUTS.get(node.op_type, ()):
        return numbers
    if node.op_type in ("Clip", "Pad"):
        return np.array(numbers.any() * (-6 if index == 1 else 6), numbers.dtype)
    if node.op_type == "BatchNormalization":
        return random.uniform(0.5, 1, numbers.shape).astype(numbers.dtype)
    return np.asarray(random.standard_normal(numbers.shape) / math.sqrt(math.prod(numbers.shape[1:])), numbers.dtype)


def archive(
    piece: Variant, toolchain: Toolchain, jetpack: str, first: BuilderError, again: BuilderError | None
) -> bytes:
    """The bug report, as a zip file.

    `piece` is anonymous, and failed with `again`, if at all. The log of the `first` failure has the user's names.
    """
    part, options = piece
    facts = {
        **toolchain._asdict(),
        "jetpack": jetpack,
        "dla_toolkit": __version__,
        "python": platform.python_version(),
        "error": type(first).__name__,
        "fails_with_random_weights": again is not None,
        "precision": options.precision,
        "fp16_layers": part.fp16_layers,
        "inputs": part.inputs,
        "outputs": part.outputs,
        "pools": {"sram": options.sram_bytes, "local_dram": options.local_dram, "global_dram": options.global_dram},
        "sparse": options.sparse,
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as report:
        report.writestr("piece.onnx", serialize(part.model))
        report.writestr("report.json", files.to_json(facts))
        report.writestr("tensorrt.log", again.log if again else "")
    return content.getvalue()


def save(content: bytes, output: Path) -> Path:
    """Write the report beside the output, under the first name that is free. Raises OSError."""
    output = output if output.name else output.absolute()
    output.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = output.parent / f"{output.name}.bug-report{number if number > 1 else ''}.zip"
        try:
            with path.open("xb") as file:
                file.write(content)
        except FileExistsError:
            continue
        except BaseException:  # A full disk or Ctrl-C leaves no half file.
            path.unlink(missing_ok=True)
            raise
        break
    return path
