"""Describes a loadable, or a split model's folder, with no board."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dla_toolkit._util.hashing import sha256
from dla_toolkit.errors import InputError
from dla_toolkit.loadable import schema
from dla_toolkit.loadable.bundle import Loadable, LoadableSource
from dla_toolkit.loadable.container import LoadableFile, read_loadable, version_text
from dla_toolkit.loadable.descriptor import TensorDescriptor, match
from dla_toolkit.loadable.manifest import Binding, DlaPart, HostPart, Manifest, Tensor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TensorReport:
    """One input or output. `shape` to `strides` are as the DLA stores it, and the `model_` fields are the manifest's.

    The codes are cuDLA's. A tensor that only a host part touches has the model's shape and type, and no format.
    """

    name: str
    shape: tuple[int | None, ...]
    dtype: str
    format: str | None = None
    size: int | None = None
    strides: tuple[int, ...] | None = None
    scale: float | None = None
    model_shape: tuple[int | None, ...] | None = None
    model_dtype: str | None = None
    stored_name: str | None = None
    bind_id: int | None = None
    data_format: int | None = None
    data_category: int | None = None
    pixel_format: int | None = None
    pixel_mapping: int | None = None


@dataclass(frozen=True, kw_only=True)
class PartReport:
    """One file. `pools` are bytes, and `layers` are None where the file has no list that we can read."""

    kind: Literal["loadable", "host", "split"]
    file: str | None
    file_size: int
    sha256: str | None
    inputs: list[TensorReport]
    outputs: list[TensorReport]
    device: Literal["dla", "virtual"] | None = None
    version: str | None = None
    has_nvda_identifier: bool | None = None
    task_interfaces: tuple[int, ...] | None = None
    memory_entries: int | None = None
    blobs: int | None = None
    pools: dict[str, int] | None = None
    layers: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class Inspection(PartReport):
    """A whole loadable. With a manifest, tensors have the model's names and order. Only a split model has `parts`."""

    parts: list[PartReport]
    manifest: Manifest | None


def inspect_loadable(loadable: LoadableSource) -> Inspection:
    """Read a loadable's tensors, memory pools, layer names and manifest."""
    bundle = Loadable.open(loadable)
    manifest = bundle.manifest
    path = str(bundle.path) if bundle.path else None
    if manifest is None or not bundle.is_split:
        part = manifest.parts[0] if manifest else None
        assert not isinstance(part, HostPart)
        whole = dataclasses.replace(_dla_part(bundle.contents[0], bundle.name, part), file=path)
        parts = [whole]
    else:
        parts = [
            _dla_part(content, part.file, part) if isinstance(part, DlaPart) else _host_part(content, part, manifest)
            for part, content in zip(manifest.parts, bundle.contents, strict=True)
        ]
        size, device = sum(part.file_size for part in parts), next(part.device for part in parts if part.device)
        whole = PartReport(kind="split", file=path, file_size=size, sha256=None, inputs=[], outputs=[], device=device)
    if manifest:
        inputs = _of_model(manifest.interface.inputs, [tensor for part in parts for tensor in part.inputs])
        outputs = _of_model(manifest.interface.outputs, [tensor for part in parts for tensor in part.outputs])
        whole = dataclasses.replace(whole, inputs=inputs, outputs=outputs)
    return Inspection(**vars(whole), parts=parts if bundle.is_split else [], manifest=manifest)


def _dla_part(content: bytes, name: str, part: DlaPart | None) -> PartReport:
    file = read_loadable(content, name)
    inputs, outputs = _readable_tensors(file, name)
    return PartReport(
        kind="loadable",
        file=name,
        file_size=len(content),
        sha256=part.sha256 if part else sha256(content),
        inputs=_reports(inputs, part.inputs if part else None, "input", name),
        outputs=_reports(outputs, part.outputs if part else None, "output", name),
        device="virtual" if file.is_virtual else "dla",
        version=version_text(file.version),
        has_nvda_identifier=file.identifier == schema.REAL_IDENTIFIER.decode(),
        task_interfaces=file.task_interfaces,
        memory_entries=file.memory_entries,
        blobs=file.blob_count,
        pools=file.pools,
        layers=file.layer_names,
    )


def _readable_tensors(file: LoadableFile, name: str) -> tuple[Sequence[TensorDescriptor], Sequence[TensorDescriptor]]:
    later = f"The loadable {name} has version {version_text(file.version)}, later than any that this release knows"
    if file.inputs is None or file.outputs is None:
        raise InputError(f"{later}, and cannot be read without a board. cuDLA may still run it.")
    if file.version > schema.ORIN_VERSION:
        log.warning("%s. It is read as if it were %s.", later, version_text(schema.ORIN_VERSION))
    return file.inputs, file.outputs


def _report(tensor: TensorDescriptor) -> TensorReport:
    return TensorReport(
        name=tensor.model_name,
        shape=tensor.shape,
        dtype=tensor.dtype,
        format=tensor.format or "unknown",
        size=tensor.size,
        strides=tensor.strides,
        stored_name=tensor.name,
        bind_id=tensor.bind_id,
        data_format=tensor.data_format,
        data_category=tensor.data_category,
        pixel_format=tensor.pixel_format,
        pixel_mapping=tensor.pixel_mapping,
    )


def _reports(
    tensors: Sequence[TensorDescriptor], bindings: Sequence[Binding] | None, side: str, name: str
) -> list[TensorReport]:
    reports = [_report(tensor) for tensor in tensors]
    if bindings is None:
        return reports
    return [
        dataclasses.replace(reports[index], name=b.name, scale=b.scale, model_shape=b.shape, model_dtype=b.dtype)
        for index, b in zip(match(bindings, tensors, side, f"The loadable {name}"), bindings, strict=True)
    ]


def _host_part(content: bytes, part: HostPart, manifest: Manifest) -> PartReport:
    bindings = [b for other in manifest.parts if isinstance(other, DlaPart) for b in other.inputs + other.outputs]
    tensors: list[Tensor | Binding] = [*bindings, *manifest.interface.inputs, *manifest.interface.outputs]
    known = {tensor.name: _on_host(tensor) for tensor in tensors}
    inputs, outputs = (
        [known.get(name) or TensorReport(name, (), "unknown") for name in side] for side in (part.inputs, part.outputs)
    )
    return PartReport(
        kind="host", file=part.file, file_size=len(content), sha256=part.sha256, inputs=inputs, outputs=outputs
    )


def _on_host(tensor: Tensor | Binding) -> TensorReport:
    return TensorReport(tensor.name, tensor.shape, tensor.dtype, model_shape=tensor.shape, model_dtype=tensor.dtype)


def _of_model(tensors: Sequence[Tensor], reports: Sequence[TensorReport]) -> list[TensorReport]:
    on_dla = {report.name: report for report in reversed(reports) if report.format}
    return [on_dla.get(tensor.name) or _on_host(tensor) for tensor in tensors]
