"""Reads a user's model into a private, sorted copy whose weights are plain arrays."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, InlinePass

from dla_toolkit._util.files import MAX_BINARY_BYTES, StrPath, inside, is_path, read_bytes
from dla_toolkit.compiler.ir.query import name_of
from dla_toolkit.errors import DlaError, InputError

ModelSource = StrPath | bytes | onnx.ModelProto | ir.Model

MAX_NODES = 500_000
MAX_WEIGHT_BYTES = MAX_BINARY_BYTES
OLDEST_OPSET = 7

_OTHER_FILES = {
    b"PK\x03\x04": "It is a ZIP archive, as PyTorch checkpoints are. Export it to ONNX first.",
    b"\x80": "It looks like a pickle. Export the model to ONNX first.",
    b"version https://git-lfs": "It is a Git LFS pointer. Run `git lfs pull`.",
    b"ftrt": "It is a TensorRT engine. Give the ONNX file that it was built from.",
}


def label_of(source: ModelSource) -> str:
    return f"The model {os.fspath(source)}" if is_path(source) else "The model"


def read_model(source: ModelSource) -> ir.Model:
    """A private, sorted copy of the model.

    Local functions are inlined, weights are initializers and no inputs, and every node has a name of its own.
    """
    label = label_of(source)
    folder = Path(source).parent if is_path(source) else None
    try:
        model = source.clone() if isinstance(source, ir.Model) else _deserialize(_parse(source, label), label)
        _check_opset(model, label)
        if model.functions:
            _check_node_count(_inlined_size(model, model.graph, {}), label)
            InlinePass()(model)
        _load_constants(model, folder)
        _name_nodes(model)
        _sort(model.graph, label)
        model = _without_comments(model)
    except (DlaError, MemoryError):
        raise
    except Exception as error:  # onnx-ir meets a malformed graph with errors of every kind.
        raise InputError(f"{label} is not a valid ONNX model: {root_cause(error)}. Export it again.") from error
    return model


def root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().rstrip(".")[:500] or type(error).__name__


def _parse(source: ModelSource, label: str) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return source
    content = source if isinstance(source, bytes) else read_bytes(source, "model")  # type: ignore[arg-type]
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(content)
    except DecodeError:
        proto.Clear()
    if not proto.graph.output:
        hints = (hint for start, hint in _OTHER_FILES.items() if content.startswith(start))
        hint = next(hints, "It is corrupt, cut short or of another kind. Export or copy it again.")
        raise InputError(f"{label} is not an ONNX model. {hint if content else 'It is empty.'}")
    return proto


def _deserialize(proto: onnx.ModelProto, label: str) -> ir.Model:
    _check_node_count(len(proto.graph.node), label)
    if proto.graph.sparse_initializer:
        raise InputError(f"{label} has sparse initializers. Export it with dense weights.")
    return ir.serde.deserialize_model(proto)


def _check_node_count(count: int, label: str) -> None:
    if count > MAX_NODES:
        raise InputError(f"{label} has {count:,} nodes; the limit is {MAX_NODES:,}.")


def _inlined_size(model: ir.Model, body: ir.Graph | ir.Function, sizes: dict[ir.OperatorIdentifier, int]) -> int:
    """The count of nodes after inlining. A few nested functions can stand for billions."""
    calls = [node.op_identifier() for node in body.all_nodes()]
    for call in calls:
        if call in model.functions and call not in sizes:
            sizes[call] = MAX_NODES + 1  # What a function that calls itself counts as.
            sizes[call] = _inlined_size(model, model.functions[call], sizes)
    return sum(sizes.get(call, 1) for call in calls)


def _check_opset(model: ir.Model, label: str) -> None:
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    opset, newest = model.opset_imports.get(""), onnx.defs.onnx_opset_version()
    if opset is None or not OLDEST_OPSET <= opset <= newest:
        cure = "Upgrade the onnx package, or export" if opset and opset > newest else "Export"
        raise InputError(f"{label} has opset {opset}; we read {OLDEST_OPSET} to {newest}. {cure} it with opset 17.")


def _load_constants(model: ir.Model, folder: Path | None) -> None:
    """Read every constant into a plain array.

    Nothing may refer to the file's protobuf afterwards: that would keep a second copy of the weights alive.
    """
    total = 0

    def load(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        nonlocal total
        if tensor.dtype == ir.DataType.STRING:
            return ir.StringTensor(tensor.numpy(), shape=ir.Shape(tensor.shape.numpy()), name=tensor.name)
        if (total := total + tensor.nbytes) > MAX_WEIGHT_BYTES:
            raise InputError(f"With {tensor.name!r}, the model's weights pass the limit of {MAX_WEIGHT_BYTES:,} bytes.")
        if isinstance(tensor, ir.ExternalTensor):
            return _read_external(tensor, folder)
        try:
            return ir.Tensor(tensor.numpy(), dtype=tensor.dtype, name=tensor.name)
        except ValueError as error:
            raise InputError(f"The model's weight {tensor.name!r} is corrupt: {error}. Export it again.") from error

    for graph in model.graphs():
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
        for value in graph.initializers.values():
            set_constant(value, load(value.const_value))  # type: ignore[arg-type]
        for node in graph:
            for name, entry in list(node.attributes.items()):
                if entry.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, load(entry.as_tensor()))
            if node.op_type == "Constant" and not node.domain:
                _as_initializer(node, graph)


def set_constant(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    value.const_value, value.type, value.shape = tensor, ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())


def _as_initializer(node: ir.Node, graph: ir.Graph) -> None:
    old = node.outputs[0]
    tensor = ir.convenience.get_const_tensor(old)
    assert tensor is not None
    if not old.is_graph_output():
        new = ir.Value(name=old.name)
        set_constant(new, tensor)
        old.replace_all_uses_with(new)
        graph.remove(node, safe=True)
        graph.register_initializer(new)


def _read_external(tensor: ir.ExternalTensor, folder: Path | None) -> ir.TensorProtocol:
    location = os.fspath(tensor.location)
    if folder is None and not tensor.base_dir:
        raise InputError(f"The model keeps its weights in {location!r}. Give the model's path, so that we can find it.")
    path, offset = inside(folder or Path(tensor.base_dir), location), tensor.offset or 0
    if not path.is_file():
        raise InputError(f"The model's external data file {path} is missing. Copy it along with the model.")
    if not 0 <= offset <= path.stat().st_size - tensor.nbytes or tensor.length not in (None, tensor.nbytes):
        raise InputError(
            f"The external data file {path} does not hold all of {tensor.name!r}. Copy or export it again."
        )
    content = np.fromfile(path, np.uint8, tensor.nbytes, offset=offset)
    if tensor.dtype.bitwidth < 8:
        return ir.PackedTensor(content, tensor.dtype, shape=tensor.shape, name=tensor.name)
    numbers = content.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
    return ir.Tensor(numbers, dtype=tensor.dtype, name=tensor.name)


def _name_nodes(model: ir.Model) -> None:
    """Replace each missing or repeated name by the operator and the tensor it writes, which a user can find."""
    nodes = list(model.graph.all_nodes())
    stated = {name_of(node) for node in nodes}
    seen: set[str] = set()
    for index, node in enumerate(nodes):
        name = name_of(node)
        if not name or name in seen:
            name = f"{name or node.op_type}:{name_of(node.outputs[0])}"
            while name in stated or name in seen:
                name += f"_{index}"
        if not all(isinstance(text, str) for text in (name, node.op_type, node.domain, *node.attributes)):
            raise ValueError(f"node {index} has a name that is not UTF-8")
        node.name = name
        seen.add(name)


def _without_comments(model: ir.Model) -> ir.Model:
    """The model without its doc strings, which hold the author's paths. Metadata such as class names stays."""
    ClearMetadataAndDocStringPass()(model)
    for graph in model.graphs():
        graph.name = "graph"
        for value in (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)):
            value.doc_string = None
            if not isinstance(name_of(value), str):
                raise ValueError(f"the name {value.name!r} is not UTF-8")
    for domain in [domain for domain in model.opset_imports if not isinstance(domain, str)]:
        del model.opset_imports[domain]
    metadata = {_text(key): _text(text) for key, text in model.metadata_props.items()}
    return ir.Model(model.graph, ir_version=model.ir_version, metadata_props=metadata)


def _text(text: str | bytes) -> str:
    return text if isinstance(text, str) else text.decode(errors="replace")


def _sort(graph: ir.Graph, label: str) -> None:
    position = {node: index for index, node in enumerate(graph)}
    used = [*graph.outputs, *(value for node in graph.all_nodes() for value in node.inputs if value is not None)]
    for value in used:
        if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
            raise InputError(f"{label} uses tensor {value.name!r}, which nothing makes. Export it again.")
    if any(position[before] >= position[node] for node in graph for before in node.predecessors()):
        graph.sort()
