"""Reads a loadable's own bytes, real or virtual, with no board, and names the files that are given in its place."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dla_toolkit.errors import InputError
from dla_toolkit.loadable import schema
from dla_toolkit.loadable.descriptor import TensorDescriptor
from dla_toolkit.loadable.schema import BlobSlot, MemorySlot, RootSlot, TaskSlot, TensorSlot

MAX_BOUND_TENSORS = 4096
_MAX_NAME_BYTES = 1024
_REBUILD = "Make one with `python -m dla_toolkit build-loadable model.onnx`"
_STANDALONE = f"{_REBUILD}, or give trtexec --buildDLAStandalone."
_ENGINE_TAGS = (b"ftrt", b"ptrt")
# ir_version, then one of the fields that exporters write next.
_ONNX_START = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
_BY_START = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`.",
    b"TRT-": "is a calibration cache, not a loadable. Give the loadable, with this file as its scales.",
    b"\x93NUMPY": f"is a NumPy array, not a loadable. {_REBUILD}.",
    b"PK\x03\x04": f"is a zip archive, such as an .npz or a PyTorch checkpoint, not a loadable. {_REBUILD}.",
}
MAX_TABLES = 1 << 16  # Their ids have 16 bits.


@dataclass(frozen=True)
class LoadableFile:
    """What a loadable's bytes state. Tensors are in bind order, or None in a later version that we cannot read."""

    identifier: str | None
    version: tuple[int, ...]
    inputs: tuple[TensorDescriptor, ...] | None = None
    outputs: tuple[TensorDescriptor, ...] | None = None
    task_interfaces: tuple[int, ...] = ()
    memory_entries: int = 0
    blob_count: int = 0
    blobs: Mapping[str, memoryview] = field(default_factory=dict, repr=False, compare=False)

    @property
    def is_virtual(self) -> bool:
        return self.identifier == schema.VIRTUAL_IDENTIFIER.decode()

    @property
    def pools(self) -> dict[str, int]:
        """The bytes of each memory pool that the file states."""
        stated = {pool: self.blobs.get(name, b"") for pool, name in schema.POOL_BLOBS.items()}
        return {pool: int.from_bytes(data, "little") for pool, data in stated.items() if len(data) == 8}

    @property
    def layer_names(self) -> list[str] | None:
        """The layers' names, each once and in no useful order, or None if the list has a form that we do not know."""
        data = self.blobs.get(schema.LAYER_LIST_BLOB, b"")
        count = int.from_bytes(data[:4], "little")
        if len(data) != schema.layer_list_bytes(count):
            return None
        starts = (schema.LAYER_NAMES_START + index * schema.LAYER_NAME_STEP for index in range(count))
        return list(dict.fromkeys(_text(data[start:]) for start in starts))


class MalformedError(Exception):
    """A file's structure is broken. The message says how, as a clause."""


class FlatTable:
    """The FlatBuffer table that the offset at `reference` points to, with every access checked.

    The flatbuffers package checks none, and follows negative positions.
    """

    def __init__(self, file: memoryview, reference: int = 0) -> None:
        self._file = file
        self._start = self._follow(reference)
        vtable = self._start - self._unpack("<i", self._start)[0]
        vtable_bytes, table_bytes = self._unpack("<HH", vtable)
        self._slice(self._start, table_bytes)
        self._offsets = self._slice(vtable, vtable_bytes)[4:]

    def number(self, slot: int, code: str) -> int:
        """A numeric field, by its format `code` in the struct module. An absent field is 0."""
        position = self._field(slot)
        return self._unpack(f"<{code}", position)[0] if position else 0

    def version(self, slot: int) -> tuple[int, ...] | None:
        position = self._field(slot)
        return self._unpack("<3B", position) if position else None

    def vector(self, slot: int, item_bytes: int = 1) -> memoryview:
        """The bytes of a string, or of a vector of numbers."""
        start, count = self._span(slot)
        return self._slice(start, count * item_bytes)

    def tables(self, slot: int, *, ends_only: bool = False) -> list["FlatTable"]:
        start, count = self._span(slot)
        self._slice(start, 4 * count)
        if count > MAX_TABLES and not ends_only:
            raise MalformedError(f"it claims {count:,} entries in one list")
        indices = {0, count - 1} if ends_only and count else range(count)
        return [FlatTable(self._file, start + 4 * index) for index in indices]

    def _span(self, slot: int) -> tuple[int, int]:
        position = self._field(slot)
        if not position:
            return 0, 0
        start = self._follow(position)
        return start + 4, self._unpack("<I", start)[0]

    def _field(self, slot: int) -> int:
        entry = self._offsets[2 * slot : 2 * slot + 2]
        offset = int.from_bytes(entry, "little") if len(entry) == 2 else 0
        return offset and self._start + offset

    def _follow(self, position: int) -> int:
        offset: int = self._unpack("<I", position)[0]
        return position + offset

    def _unpack(self, layout: str, position: int) -> tuple[Any, ...]:
        return struct.unpack(layout, self._slice(position, struct.calcsize(layout)))

    def _slice(self, position: int, length: int) -> memoryview:
        if position < 0 or position + length > len(self._file):
            raise MalformedError(f"it refers to byte {position + length:,} but has {len(self._file):,}")
        return self._file[position : position + length]


def read_loadable(content: bytes, name: str) -> LoadableFile:
    """Parses a loadable, which messages call `name`. For any other file, the InputError says what it is."""
    file = memoryview(content)
    identifier = bytes(file[4:8])
    marked = identifier in (schema.REAL_IDENTIFIER, schema.VIRTUAL_IDENTIFIER)
    if not marked and (kind := what_it_is(file)):
        raise InputError(f"The file {name} {kind}")
    version: tuple[int, ...] = ()
    try:
        root = FlatTable(file)
        version = root.version(RootSlot.VERSION) or ()
        if not any(version) or (version > schema.ORIN_VERSION and not marked):
            raise MalformedError("it has no known version")
        if version < schema.OLDEST_VERSION:
            raise InputError(
                f"The file {name} is a loadable of the old version {version_text(version)}, which has another layout "
                "and does not run on Orin. Build it again from its model."
            )
        return _read_tables(root, identifier.decode() if marked else None, version)
    except MalformedError as error:
        if identifier == schema.REAL_IDENTIFIER and version > schema.ORIN_VERSION:
            return LoadableFile(identifier.decode(), version)  # Only cuDLA can judge it.
        if marked or schema.OLDEST_VERSION <= version <= schema.ORIN_VERSION:
            raise InputError(
                f"The loadable {name} is truncated or corrupt: {error}. Copy or build it again."
            ) from error
        raise InputError(
            f"The file {name} is not a DLA loadable, or is one that is truncated or corrupt. {_REBUILD}."
        ) from error


def version_text(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _read_tables(root: FlatTable, identifier: str | None, version: tuple[int, ...]) -> LoadableFile:
    tasks, memories, blobs = (root.tables(slot) for slot in (RootSlot.TASKS, RootSlot.MEMORIES, RootSlot.BLOBS))
    tensors = {table.number(TensorSlot.ID, "H"): table for table in root.tables(RootSlot.TENSORS)}
    if not tasks or not memories:
        raise MalformedError("it has no task or no memory")
    # Any list may lie last in the file, so touching each of them finds a file that was cut short.
    for slot in (RootSlot.ADDRESSES, RootSlot.EVENTS, RootSlot.RELOCS, RootSlot.SUBMITS):
        root.tables(slot, ends_only=True)
    for task in tasks:
        task.vector(TaskSlot.ADDRESSES, 2)
    return LoadableFile(
        identifier,
        version,
        _bound_tensors(memories, tensors, schema.INPUT_FLAG),
        _bound_tensors(memories, tensors, schema.OUTPUT_FLAG),
        tuple(task.number(TaskSlot.INTERFACE, "I") for task in tasks),
        len(memories),
        len(blobs),
        {_text(blob.vector(BlobSlot.NAME)): blob.vector(BlobSlot.DATA) for blob in blobs},
    )


def _bound_tensors(memories: list[FlatTable], tensors: dict[int, FlatTable], flag: int) -> tuple[TensorDescriptor, ...]:
    bound = sorted(
        (memory.number(MemorySlot.BIND_ID, "H"), memory.number(MemorySlot.TENSOR_ID, "H"))
        for memory in memories
        if memory.number(MemorySlot.FLAGS, "H") & flag
    )
    if len(bound) > MAX_BOUND_TENSORS:
        raise MalformedError(f"it has more than {MAX_BOUND_TENSORS} inputs or outputs")
    if missing := [tensor_id for _, tensor_id in bound if tensor_id not in tensors]:
        raise MalformedError(f"it binds tensor {missing[0]}, which it does not hold")
    return tuple(_read_tensor(tensors[tensor_id], bind_id) for bind_id, tensor_id in bound)


def _read_tensor(table: FlatTable, bind_id: int) -> TensorDescriptor:
    n, c, h, w = (table.number(slot, "i") for slot in range(TensorSlot.N, TensorSlot.W + 1))
    return TensorDescriptor(
        name=_text(table.vector(TensorSlot.NAME)),
        shape=(n, c, h, w),
        size=table.number(TensorSlot.SIZE, "Q"),
        strides=tuple(table.number(TensorSlot.STRIDES + index, "I") for index in range(schema.STRIDE_COUNT)),
        data_format=table.number(TensorSlot.FORMAT, "B"),
        data_type=table.number(TensorSlot.TYPE, "B"),
        data_category=table.number(TensorSlot.CATEGORY, "B"),
        pixel_format=table.number(TensorSlot.PIXEL_FORMAT, "B"),
        pixel_mapping=table.number(TensorSlot.PIXEL_MAPPING, "B"),
        bind_id=bind_id,
    )


def _text(data: memoryview | bytes) -> str:
    return bytes(data[:_MAX_NAME_BYTES]).partition(b"\0")[0].decode(errors="replace")


def what_it_is(content: memoryview) -> str | None:
    """What a file that is no loadable is, and the cure, as the rest of a sentence. Its extension says nothing."""
    start = bytes(content[:64])
    if not start:
        return "is empty, not a loadable. Copy or build it again."
    if start.startswith(_ENGINE_TAGS):
        version = ".".join(map(str, start[24:28])) if start.startswith(b"ftrt") and len(start) >= 28 else "8 or older"
        return f"is a TensorRT engine (version {version}), not a standalone DLA loadable. {_STANDALONE}"
    after_metadata = 4 + int.from_bytes(start[:4], "little")
    if start[4:5] == b"{" and content[after_metadata : after_metadata + 4] in _ENGINE_TAGS:
        return f"is a TensorRT engine wrapped in Ultralytics' metadata, not a standalone DLA loadable. {_STANDALONE}"
    if _ONNX_START.match(start):
        return f"is an ONNX model, not a loadable. {_REBUILD}."
    if re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', start):
        return "is JSON, not a loadable. If it is a manifest, give the loadable beside it, or a split model's folder."
    return next((text for prefix, text in _BY_START.items() if start.startswith(prefix)), None)
