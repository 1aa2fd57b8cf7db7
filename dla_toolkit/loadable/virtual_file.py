"""Writes a virtual loadable: a real one's schema under another identifier, with an ONNX graph for its program."""

import struct
from collections.abc import Mapping, Sequence

import flatbuffers

from dla_toolkit.loadable import schema
from dla_toolkit.loadable.layout import ELEMENT_BYTES, Layout
from dla_toolkit.loadable.schema import BlobSlot, MemorySlot, RootSlot, TaskSlot, TensorSlot

GRAPH_BLOB = "virtual-graph"
_MAX_LAYER_NAME_BYTES = 1023
_FEATURE_PIXELS = 36
_IMAGE_PIXELS = {("int8", 1): 0, ("fp16", 1): 5, ("int8", 4): 12, ("fp16", 4): 8}  # By precision and lanes.

Fields = Mapping[int, tuple[str, int]]
"""By slot: the type, as in the name of a Builder's Prepend...Slot method, and the value."""
_OFFSET = "UOffsetTRelative"


def graph_tensor_name(index: int) -> str:
    """What the graph calls a tensor. The inputs are numbered first, then the outputs."""
    return f"virtual-dla/tensor-{index}"


def write_virtual_loadable(
    graph: bytes, inputs: Mapping[str, Layout], outputs: Mapping[str, Layout], layer_names: Sequence[str]
) -> bytes:
    """The bytes of a virtual loadable that runs the ONNX `graph`.

    The graph takes and gives plain NCHW tensors of the stored types, so the file, like a real one, hides its scales.
    Names gain an apostrophe and tensors are bound in reverse, since a real loadable may do both.
    """
    builder = flatbuffers.Builder(len(graph) + schema.layer_list_bytes(len(layer_names)) + 4096)
    blobs = [_blob(builder, GRAPH_BLOB, graph), _blob(builder, schema.LAYER_LIST_BLOB, _layer_list(layer_names))]
    tensors: list[int] = []
    memories: list[int] = []
    for flag, side in ((schema.INPUT_FLAG, inputs), (schema.OUTPUT_FLAG, outputs)):
        for position, (name, layout) in enumerate(side.items()):
            memories.append(_memory(builder, len(tensors), flag, len(side) - 1 - position, layout))
            tensors.append(_tensor(builder, len(tensors), f"{name}'", layout))
    task = _table(builder, {TaskSlot.INTERFACE: ("Uint32", schema.DLA_INTERFACE)})
    lists = {RootSlot.TASKS: [task], RootSlot.MEMORIES: memories, RootSlot.BLOBS: blobs, RootSlot.TENSORS: tensors}
    vectors = {slot: _vector(builder, tables) for slot, tables in lists.items()}
    builder.StartObject(len(RootSlot))
    for slot, vector in vectors.items():
        builder.PrependUOffsetTRelativeSlot(slot, vector, 0)
    for number in reversed(schema.ORIN_VERSION):
        builder.PrependUint8(number)
    builder.Slot(RootSlot.VERSION)
    builder.Finish(builder.EndObject(), schema.VIRTUAL_IDENTIFIER)
    return bytes(memoryview(builder.Bytes)[builder.Head() :])


def _layer_list(names: Sequence[str]) -> bytes:
    records = (name.encode()[:_MAX_LAYER_NAME_BYTES].ljust(schema.LAYER_NAME_STEP, b"\0") for name in names)
    return (struct.pack("<3I", len(names), 256, 257) + b"".join(records)).ljust(
        schema.layer_list_bytes(len(names)), b"\0"
    )


def _blob(builder: flatbuffers.Builder, name: str, data: bytes) -> int:
    fields: Fields = {
        BlobSlot.DATA: (_OFFSET, builder.CreateByteVector(data)),
        BlobSlot.NAME: (_OFFSET, builder.CreateString(name)),
        BlobSlot.SIZE: ("Uint64", len(data)),
    }
    return _table(builder, fields)


def _memory(builder: flatbuffers.Builder, index: int, flag: int, bind_id: int, layout: Layout) -> int:
    fields: Fields = {
        MemorySlot.ID: ("Uint16", index),
        MemorySlot.FLAGS: ("Uint16", flag),
        MemorySlot.SIZE: ("Uint64", layout.size),
        MemorySlot.BIND_ID: ("Uint16", bind_id),
        MemorySlot.TENSOR_ID: ("Uint16", index),
    }
    return _table(builder, fields)


def _tensor(builder: flatbuffers.Builder, index: int, name: str, layout: Layout) -> int:
    data_format, category = schema.FORMAT_AND_CATEGORY[layout.format]
    plane = 0 if layout.format == "dla_hwc4" else layout.plane_stride
    strides = (ELEMENT_BYTES[layout.precision], layout.row_stride, plane, plane, layout.batch_stride)
    fields: Fields = {
        TensorSlot.NAME: (_OFFSET, builder.CreateString(name)),
        TensorSlot.ID: ("Uint16", index),
        TensorSlot.MEMORY_ID: ("Uint16", index),
        TensorSlot.SIZE: ("Uint64", layout.size),
        TensorSlot.FORMAT: ("Uint8", data_format),
        TensorSlot.TYPE: ("Uint8", schema.TYPE_CODES[layout.precision]),
        TensorSlot.CATEGORY: ("Uint8", category),
        TensorSlot.PIXEL_FORMAT: ("Uint8", _IMAGE_PIXELS.get((layout.precision, layout.lanes), _FEATURE_PIXELS)),
        **{TensorSlot.N + axis: ("Int32", size) for axis, size in enumerate(layout.shape)},
        **{TensorSlot.STRIDES + axis: ("Uint32", stride) for axis, stride in enumerate(strides)},
    }
    return _table(builder, fields)


def _table(builder: flatbuffers.Builder, fields: Fields) -> int:
    builder.StartObject(max(fields) + 1)
    for slot, (kind, value) in fields.items():
        getattr(builder, f"Prepend{kind}Slot")(slot, value, 0)
    return int(builder.EndObject())


def _vector(builder: flatbuffers.Builder, tables: list[int]) -> int:
    builder.StartVector(4, len(tables), 4)
    for table in reversed(tables):
        builder.PrependUOffsetTRelative(table)
    return int(builder.EndVector())
