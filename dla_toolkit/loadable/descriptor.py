"""cuDLA's tensor descriptors: how they match a manifest, their layouts, and what stands in for a missing manifest.

NVIDIA does not document the fields, so what is not certain is an error.
"""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text, shape_text
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.layout import BLOCKED_FORMAT, ELEMENT_BYTES, HWC4_CHANNELS, Format, Layout, Nchw, Precision
from dla_toolkit.loadable.manifest import Binding, DlaPart, Interface, Manifest, Tensor
from dla_toolkit.loadable.schema import DTYPES, FORMAT_AND_CATEGORY, TYPE_CODES

_PRECISIONS = {code: precision for precision, code in TYPE_CODES.items()}
_NAME_SUFFIXES = ("", "'", "''")
_PIXEL_CHANNELS = {0: 1, 5: 1, 8: 4, 12: 4}
_PITCH_LINEAR = 0
_MOST_ROW_PADDING = 256
_MOST_END_PADDING = 4096
_LARGEST_BUFFER = 1 << 34

Scales = Mapping[str, float]
TensorOrder = Sequence[str] | Literal["cudla"]


class TensorDescriptor(NamedTuple):
    """An input or output of a loadable, as its file or cuDLA states it. Codes are cuDLA's; lengths are bytes."""

    name: str
    size: int
    shape: Nchw
    data_format: int
    data_type: int
    data_category: int
    pixel_format: int
    pixel_mapping: int
    strides: tuple[int, ...]
    bind_id: int | None = None  # Only the file has it.

    @property
    def model_name(self) -> str:
        """The name without the apostrophes that TensorRT may add."""
        return self.name.rstrip("'")

    @property
    def dtype(self) -> str:
        return DTYPES.get(self.data_type, "unknown")

    @property
    def format(self) -> Format | None:
        """TensorRT's name for the format that the codes stand for, if they are codes that it writes."""
        formats = _formats_of(_PRECISIONS[self.data_type]) if self.data_type in _PRECISIONS else []
        return next((f for f in formats if FORMAT_AND_CATEGORY[f] == (self.data_format, self.data_category)), None)


def match(
    bindings: Sequence[Binding],
    descriptors: Sequence[TensorDescriptor],
    side: str,
    source: str = "cuDLA reports that the loadable",
) -> list[int]:
    """The index of each binding's descriptor, by name, as the orders may differ. `source` starts the error."""
    wanted = [binding.device_name or binding.name for binding in bindings]
    index_of = {descriptor.name: index for index, descriptor in enumerate(descriptors)}
    stripped = {descriptor.model_name: index for index, descriptor in enumerate(descriptors)}
    # First one suffix for all the names, or a tensor called x' could be taken for x.
    for names, suffix in [*((index_of, suffix) for suffix in _NAME_SUFFIXES), (stripped | index_of, "")]:
        indices = [names.get(name + suffix, -1) for name in wanted]
        if sorted(indices) == list(range(len(descriptors))):
            return indices
    raise InputError(
        f"{source} has the {side}s {names_text(stripped) or 'none'}, but its manifest lists {names_text(wanted)}. "
        "Copy both files from one build, or build again."
    )


def layout_of(descriptor: TensorDescriptor, binding: Binding | None = None) -> Layout:
    """The one layout that agrees with all that the descriptor says, and with the manifest if there is one."""
    precision = _PRECISIONS.get(descriptor.data_type)
    if precision is None or descriptor.pixel_mapping != _PITCH_LINEAR or not 0 < descriptor.size <= _LARGEST_BUFFER:
        raise _uncertain(descriptor, "It is not a pitch-linear FP16 or INT8 tensor of a possible size")
    formats = _formats_named(descriptor, precision)
    if binding is None:
        layouts = [_fit(descriptor, format, precision, descriptor.shape, len(formats) == 1) for format in formats]
        found = [layout for layout in layouts if layout and layout.shape[0] * layout.batch_stride == layout.size]
        if len(found) != 1:
            raise _uncertain(descriptor, "These do not settle its layout, and there is no manifest to do so")
        return found[0]
    agrees = precision == binding.precision and binding.format in formats and _has_shape(descriptor, binding)
    layout = _fit(descriptor, binding.format, precision, binding.nchw, len(formats) == 1) if agrees else None
    if layout is None:
        expected = f"{binding.precision} {binding.format} {shape_text(binding.nchw)} in {binding.layout.size} bytes"
        raise _uncertain(descriptor, f"The manifest has it as {expected}")
    return layout


def _formats_of(precision: Precision) -> list[Format]:
    return ["dla_linear", "dla_hwc4", BLOCKED_FORMAT[precision]]


def _formats_named(descriptor: TensorDescriptor, precision: Precision) -> list[Format]:
    """The formats that the descriptor's format code or category stands for, since either may be the true one."""
    formats = _formats_of(precision)
    codes = descriptor.data_format, descriptor.data_category
    if codes == (0, 0):  # They were never filled in, though 0 is also an image's category.
        return formats
    return [format for format in formats if any(map(operator.eq, codes, FORMAT_AND_CATEGORY[format]))] or formats


def _has_shape(descriptor: TensorDescriptor, binding: Binding) -> bool:
    """Whether the shapes agree. Channels may be counted with their padding, and the batch only in the size."""
    n, c, h, w = binding.nchw
    layout = binding.layout
    padded = layout.batch_stride // layout.plane_stride * layout.lanes
    return descriptor.shape[0] in (n, 1) and descriptor.shape[1] in (c, padded) and descriptor.shape[2:] == (h, w)


def _fit(descriptor: TensorDescriptor, format: Format, precision: Precision, shape: Nchw, sole: bool) -> Layout | None:
    """The format's layout with the descriptor's strides, if they and its size bear the format out.

    Strides other than the documented ones are believed only if the descriptor names no other format (`sole`).
    """
    n, c, h, w = shape
    if min(shape) < 1 or (format == "dla_hwc4" and c not in HWC4_CHANNELS):
        return None
    documented = Layout.of(format, precision, shape)
    if format == "dla_hwc4" and _PIXEL_CHANNELS.get(descriptor.pixel_format, documented.lanes) != documented.lanes:
        return None
    pixel, planes = documented.lanes * ELEMENT_BYTES[precision], documented.batch_stride // documented.plane_stride
    element, stated_row, stated_plane, _, stated_batch = descriptor.strides[:5]
    row = stated_row or documented.row_stride
    plane = stated_plane or h * row
    if element not in (0, ELEMENT_BYTES[precision], pixel) or not 0 <= row - w * pixel < _MOST_ROW_PADDING:
        return None
    if plane < h * row or not (sole or planes * plane == documented.batch_stride):
        return None
    batch, spare = planes * plane, descriptor.size - n * planes * plane
    # Spare bytes could lie between any rows, planes or entries whose stride is not stated.
    is_located = stated_row and (stated_plane or planes == 1) and (n == 1 or batch <= stated_batch)
    if spare > 0 and is_located:
        batch = stated_batch if n > 1 else batch
        spare = descriptor.size - n * batch
    if not 0 <= spare < (_MOST_END_PADDING if is_located else 1):
        return None
    return dataclasses.replace(documented, row_stride=row, plane_stride=plane, batch_stride=batch, size=descriptor.size)


def _uncertain(descriptor: TensorDescriptor, reason: str) -> InputError:
    return InputError(
        f"Cannot be sure of the layout of tensor {descriptor.model_name!r}. cuDLA reports shape "
        f"{shape_text(descriptor.shape)}, {descriptor.size} bytes, strides {tuple(descriptor.strides[:5])}, format "
        f"{descriptor.data_format}, type {descriptor.data_type}, category {descriptor.data_category}, pixel format "
        f"{descriptor.pixel_format} and mapping {descriptor.pixel_mapping}. {reason}. Build it again with "
        "build-loadable; if this stays, choose dla_linear as the input and output format, and report this message."
    )


def bindings_of(descriptors: Sequence[TensorDescriptor], scales: Scales) -> tuple[Binding, ...]:
    """The bindings of a loadable with no manifest: NCHW in cuDLA's order, float16, or float32 from INT8."""
    if len({descriptor.model_name for descriptor in descriptors}) < len(descriptors):
        raise InputError(
            "Some tensors of the loadable cannot be told apart, since cuDLA keeps only 80 characters of a name. "
            "Build it with build-loadable, which gives them short names."
        )
    return tuple(_binding_of(descriptor, scales) for descriptor in descriptors)


def bare_bindings(
    inputs: Sequence[TensorDescriptor], outputs: Sequence[TensorDescriptor], scales: Scales, order: TensorOrder
) -> list[Sequence[Binding]]:
    """The inputs and outputs of a loadable with no manifest, whose own order need not be the model's."""
    sides: list[Sequence[Binding]] = [bindings_of(side, scales) for side in (inputs, outputs)]
    if order == "cudla":
        return sides
    names = [[binding.name for binding in side] for side in sides]
    ordered = _in_stated_order(names, order)
    if len(outputs) > 1 and names[1][0] not in order:
        raise InputError(
            f"The loadable has no manifest, so nothing tells the order of its outputs, {names_text(names[1])}. Keep "
            "the manifest (NAME.json) beside it, or list them in the model's order as tensor_order=[...]. "
            'run_loadable gives them by name, and tensor_order="cudla" in the order of `context.outputs`.',
            option="tensor_order",
        )
    return [[side[has.index(name)] for name in wanted] for side, has, wanted in zip(sides, names, ordered, strict=True)]


def unnamed_inputs_error(names: Sequence[str]) -> InputError:
    return InputError(
        f"The loadable has no manifest, so nothing tells the order of its inputs, {names_text(names)}. "
        "Give them by name, or keep the manifest (NAME.json) beside it."
    )


def check_order_agrees(interface: Interface, order: TensorOrder) -> None:
    """Refuses a `tensor_order` that contradicts the manifest."""
    names = [[tensor.name for tensor in side] for side in (interface.inputs, interface.outputs)]
    if order != "cudla" and _in_stated_order(names, order) != names:
        message = f"The manifest has the order {names_text(names[0] + names[1])}. Leave tensor_order out."
        raise InputError(message, option="tensor_order")


def _in_stated_order(sides: list[list[str]], order: Sequence[str]) -> list[list[str]]:
    stated = [[name for name in order if name in side] or side for side in sides]
    if list(map(sorted, stated)) != list(map(sorted, sides)) or set(order).difference(*sides):
        raise InputError(
            f"tensor_order lists all the inputs ({names_text(sides[0])}), all the outputs ({names_text(sides[1])}), or "
            f"both, each once; got {names_text(order)}.",
            option="tensor_order",
        )
    return stated


def bare_interface(inputs: Sequence[Binding], outputs: Sequence[Binding]) -> Interface:
    ins, outs = (tuple(Tensor(name=b.name, shape=b.shape, dtype=b.dtype) for b in side) for side in (inputs, outputs))
    return Interface(inputs=ins, outputs=outs)


def check_scales_agree(manifest: Manifest, scales: Scales) -> None:
    """Refuses scales that contradict the manifest, whose own are bound to its loadable."""
    for part in manifest.parts:
        for binding in part.inputs + part.outputs if isinstance(part, DlaPart) else ():
            if binding.scale and binding.name in scales:
                given = _scale_of(binding.name, scales)
                if not abs(given - binding.scale) <= 1e-6 * binding.scale:
                    raise InputError(
                        f"Tensor {binding.name!r} was built with the scale {binding.scale:g}, not {given:g}. "
                        "Leave scales out: the manifest has them."
                    )


def _binding_of(descriptor: TensorDescriptor, scales: Scales) -> Binding:
    layout, name = layout_of(descriptor), descriptor.model_name
    is_int8 = layout.precision == "int8"
    return Binding(
        name=name,
        device_name=descriptor.name,
        shape=layout.shape,
        nchw=layout.shape,
        dtype="float32" if is_int8 else "float16",
        format=layout.format,
        precision=layout.precision,
        scale=_scale_of(descriptor.name if descriptor.name in scales else name, scales) if is_int8 else None,
    )


def _scale_of(name: str, scales: Scales) -> float:
    try:
        return float(scales[name])
    except KeyError:
        raise InputError(
            f"Tensor {name!r} is INT8, and its scale is in neither a manifest nor `scales`. Keep the manifest beside "
            f"the loadable, or give {option('scales')}: the build's calibration cache, or a dict by tensor name."
        ) from None
    except (TypeError, ValueError) as error:
        raise InputError(f"The scale of tensor {name!r} must be one number; got {scales[name]!r}.") from error
