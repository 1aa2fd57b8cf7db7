"""What a caller's arrays must be, on the host and on the GPU, and the errors when they are not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from dla_toolkit._native import overlapping_extents
from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text, plural, shape_text
from dla_toolkit.data.frame import Frame
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.layout import Format, Precision
from dla_toolkit.packing import as_array, as_host_out, as_packable, check_writable, type_name
from dla_toolkit.types import Array, DynamicShape, Shape


class _DlpackArray(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...


class _CudaInterfaceArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


AnyArray = ArrayLike | _DlpackArray | _CudaInterfaceArray
"""An array on the host or on the GPU."""
_OneInput = AnyArray | Frame | Sequence[Frame]
SubmitInput = _OneInput | Mapping[str, _OneInput]
SubmitOut = AnyArray | Sequence[AnyArray | None] | Mapping[str, AnyArray | None] | None


@dataclass(frozen=True)
class TensorSpec:
    """An input or output as callers give or get it. A dimension that depends on the data is None.

    The rest describes its packed buffer of `size` bytes, and is None if only a host part touches it.
    """

    name: str
    shape: DynamicShape
    dtype: np.dtype[Any]
    format: Format | None = None
    scale: float | None = None
    size: int | None = None
    precision: Precision | None = None


def in_order(specs: Sequence[TensorSpec], given: Sequence[Any], what: str = "input") -> tuple[Any, ...]:
    """The given arrays in the specs' order, from one array for each spec, or one dict by name."""
    if len(given) == 1 and isinstance(given[0], Mapping):
        by_name = given[0]
        if by_name.keys() == {spec.name for spec in specs}:
            return tuple(by_name[spec.name] for spec in specs)
        found = names_text(by_name) or "an empty dict"
    elif len(given) == len(specs):
        return tuple(given)
    else:
        found = str(len(given))
    names = names_text(spec.name for spec in specs)
    wanted = plural(len(specs), what)
    raise InputError(f"The model has {wanted}, {names}; got {found}. Give them in order, or as a dict.")


def fits(expected: DynamicShape, shape: Shape) -> bool:
    """Whether the shape is the expected one. A batch of 1 may be left out."""
    return shape == expected or (expected[:1] == (1,) and shape == expected[1:])


def check_input(spec: TensorSpec, shape: Shape) -> None:
    if fits(spec.shape, shape):
        return
    hint = f"Resize it, or build the model for this shape with {option('shape')}."
    if sorted(shape[-3:]) == sorted(size or 0 for size in spec.shape[-3:]) and shape[-3:] != spec.shape[-3:]:
        hint = "Its axes are in another order: transpose it."
    elif shape[1:] == spec.shape[1:]:
        hint = f"The batch size is fixed at build time: submit one batch at a time, or build with {option('shape')}."
    raise InputError(f"Input {spec.name!r} must be {shape_text(spec.shape)}; got {shape_text(shape)}. {hint}")


def as_input(spec: TensorSpec, given: Any) -> Array:
    """The caller's values in the spec's shape: floats of any width for a float input, else of the spec's type."""
    what = f"Input {spec.name!r}"
    if spec.dtype.kind == "f":
        array = as_packable(given, what)
    else:
        array = as_array(given, what)
        if not _holds_exactly(spec.dtype, array):
            raise InputError(f"{what} takes {spec.dtype}, which cannot hold these {array.dtype} values. Convert them.")
        array = array.astype(spec.dtype, copy=False)
    check_input(spec, array.shape)
    return _with_batch(spec, array)


def frame_error(what: str) -> InputError:
    return InputError(
        f"{what} got a Frame, but nothing says how pixels become it. Only a model's first input takes Frames, and "
        f"only if it was built with {option('preprocess')}, or with {option('mean')} and {option('std')}."
    )


def check_frames(spec: TensorSpec, shape: Shape) -> None:
    """Refuses uint8 frames of the input's own size unless they are (N, H, W, channels), or if grey (N, H, W)."""
    if not (fits(spec.shape, shape) or (spec.shape[-1] == 1 and fits(spec.shape[:-1], shape))):
        raise InputError(
            f"The uint8 frames of input {spec.name!r} must be {spec.shape[0]}xHxWx{spec.shape[-1]}; got "
            f"{shape_text(shape)}. Put the channels last, or name the pixel format, as in Frame(pixels, 'nv12')."
        )


def check_not_pixels(spec: TensorSpec, frames: TensorSpec | None, dtype: str, shape: Shape) -> None:
    """Refuses pixels that would skip normalizing, for an input that is made of normalized ones.

    `frames` describes the uint8 frames that it also takes. Floats in the model's own shape are judged by their range.
    """
    as_frames = frames and ((len(shape) > 2 and shape[-1] == frames.shape[-1]) or fits(frames.shape, (*shape, 1)))
    if "int" in dtype or (as_frames and not fits(spec.shape, shape)):
        cure = "Pass frames as uint8, which are normalized as they are packed, or" if frames else "Pass"
        raise InputError(
            f"Input {spec.name!r} got {dtype} {shape_text(shape)}, which as pixels would skip normalizing. "
            f"{cure} floats of {shape_text(spec.shape)}, normalized as the model was trained"
            + ("." if frames else f"; or Frame(pixels, 'rgb'); or build with {option('image_input')}.")
        )


def check_output(spec: TensorSpec, dtype: str, shape: Shape) -> None:
    if dtype != type_name(spec.dtype) or not fits(spec.shape, shape):
        raise InputError(
            f"out for {spec.name!r} must be a writable {spec.dtype} array of {shape_text(spec.shape)}; "
            f"got {dtype} {shape_text(shape)}."
        )


def out_in_order(specs: Sequence[TensorSpec], out: Any) -> tuple[Any, ...]:
    """The caller's result arrays in the specs' order, from an array, a sequence or a dict by name.

    None, or a missing name, asks for a new array.
    """
    if isinstance(out, Mapping):
        names = [spec.name for spec in specs]
        if strays := [name for name in out if name not in names]:
            raise InputError(f"out names {names_text(strays)}, but the model's outputs are {names_text(names)}.")
        return tuple(map(out.get, names))
    return in_order(specs, out if isinstance(out, list | tuple) else [out], "output")


def as_target(spec: TensorSpec, array: Any) -> Array | None:
    """An entry of `out`, seen in the output's whole shape."""
    if array is None:
        return None
    if None in spec.shape:
        raise InputError(f"The shape of output {spec.name!r} depends on the data, so its entry in out must be None.")
    what = f"out for {spec.name!r}"
    array = array if type(array) is np.ndarray else as_host_out(array, what)
    check_output(spec, type_name(array.dtype), array.shape)
    if not array.flags.carray:  # That is writable and contiguous.
        check_writable(what, array.flags.writeable, array.shape, array.strides, array.itemsize)
    return _with_batch(spec, array)


def check_apart(
    inputs: Sequence[TensorSpec], arrays: Sequence[Array], outputs: Sequence[TensorSpec], out: Sequence[Array | None]
) -> None:
    """Refuses an entry of `out` that shares memory with an input or with another entry."""
    targets = {spec.name: target for spec, target in zip(outputs, out, strict=True) if target is not None}
    every = [*arrays, *targets.values()]
    for earlier, later in overlapping_extents(arrays, every[len(arrays) :]):
        if np.shares_memory(every[earlier], every[later]):
            names = [*(f"input {spec.name!r}" for spec in inputs), *(f"out for {name!r}" for name in targets)]
            raise InputError(f"{names[later]} shares memory with {names[earlier]}. Give it an array of its own.")


def as_result(arrays: Sequence[Any]) -> Any:
    """What `submit` returns: the array of a model with one output, or else a tuple."""
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def as_tuple(result: Any) -> tuple[Array, ...]:
    """What `submit` returns, as a tuple even for a model with one output."""
    return result if isinstance(result, tuple) else (result,)


def as_packed(spec: TensorSpec, given: Any) -> Array:
    """A packed buffer as flat uint8."""
    try:
        view = memoryview(given)
        if view.format not in ("B", "b", "c", "e"):
            raise TypeError(f"its items have the type code {view.format!r}")
        packed = np.frombuffer(view, np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise InputError(f"Input {spec.name!r} must be contiguous bytes, as from pack(), but {error}.") from error
    if view.ndim > 1 and fits(spec.shape, view.shape or ()):  # It may well have the right number of bytes.
        raise InputError(
            f"Input {spec.name!r} has the model's own shape, so it does not look packed. Use pack(), or give it to "
            "submit(). If it is packed, flatten it."
        )
    if packed.size != spec.size:
        raise InputError(
            f"Input {spec.name!r} takes {spec.size} bytes of {spec.precision} {spec.format}; got {packed.size}. "
            "Use pack(), or give plain arrays to submit()."
        )
    return packed


def _with_batch(spec: TensorSpec, array: Array) -> Array:
    return array if array.ndim == len(spec.shape) else array[None]


def _holds_exactly(dtype: np.dtype[Any], array: Array) -> bool:
    if array.dtype.kind not in "biu":
        return False
    return bool(np.can_cast(array.dtype, dtype)) or np.array_equal(array.astype(dtype), array)
