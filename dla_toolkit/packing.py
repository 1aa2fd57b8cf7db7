"""Converts between arrays and DLA's buffers in one native pass, and holds the array checks that the GPU shares."""

import operator
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dla_toolkit._native import Packer, refusal_as_result
from dla_toolkit._util.options import option
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.layout import Format, Layout
from dla_toolkit.types import Shape

if TYPE_CHECKING:
    from dla_toolkit.loadable.preprocess import Normalization

P = TypeVar("P")

DLPACK_CUDA, DLPACK_CUDA_MANAGED = 2, 13
FLOAT_TYPES = ("float16", "float32", "float64")
_REAL_TYPES = frozenset((*FLOAT_TYPES, "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"))
_PACKABLE = frozenset(map(np.dtype, FLOAT_TYPES))
_UINT8 = np.dtype(np.uint8)


def pack(
    array: ArrayLike, format: Format, *, scale: float | None = None, out: NDArray[np.uint8] | None = None
) -> NDArray[np.uint8]:
    """Packs an NCHW array into flat bytes: INT8 if `scale` is given, else FP16. A batch of 1 may be left out."""
    values = as_packable(array, "The array")
    if values.ndim == 3:
        values = values[None]
    packer = standard_packer(make_packer, format, values.shape, scale)
    if out is None:
        out = _new_array((packer.size,), _UINT8)
    elif type(out) is not np.ndarray:
        as_host_out(out, "out")
    packer.pack(values, out)
    return out


def unpack(
    buffer: NDArray[Any] | bytes | bytearray | memoryview,
    format: Format,
    shape: Sequence[int],
    *,
    scale: float | None = None,
    dtype: DTypeLike = np.float32,
    out: NDArray[Any] | None = None,
) -> NDArray[Any]:
    """The real values in a packed buffer, as a new NCHW array of `dtype`, or in `out`, whose own type then counts."""
    try:
        dims = tuple(map(operator.index, shape))
        packed = buffer if isinstance(buffer, np.ndarray) else np.frombuffer(buffer, _UINT8)
    except (TypeError, ValueError, BufferError) as error:
        raise InputError(f"unpack takes contiguous bytes and a shape of whole numbers: {error}") from error
    packer = standard_packer(make_packer, format, dims, scale)
    if out is None:
        out = _new_array(dims, dtype)
    elif type(out) is not np.ndarray:
        as_host_out(out, "out")
    packer.unpack(packed, out[None] if out.ndim == 3 else out)
    return out


def make_packer(layout: Layout, scale: float | None, normalization: "Normalization | None" = None) -> Packer:
    """The native converter for one tensor. With a normalization it also packs uint8 frames."""
    if layout.precision == "int8" and scale is None:
        raise InputError("An INT8 tensor cannot be converted without its scale.")
    return Packer(layout, 1.0 if scale is None else scale, normalization)


def as_packable(array: ArrayLike, what: str) -> NDArray[Any]:
    """The same real values as float16, float32 or float64, not copied if they are already. `what` starts any error."""
    if type(array) is np.ndarray and array.dtype in _PACKABLE:
        return array
    values = as_array(array, what)
    if values.dtype.kind == "f":
        return values.astype(f"f{min(values.itemsize, 8)}", copy=False)
    if values.dtype.char in "?B" or not np.can_cast(values.dtype, np.float64):  # The host can also widen bfloat16.
        check_real_type(type_name(values.dtype), what)
    return values.astype(np.float32)


def check_real_type(dtype: str, what: str) -> None:
    if dtype == "uint8":
        raise InputError(
            f"{what} is uint8, but real values are expected. If it is an image, normalize it as the model was trained, "
            f"or build with {option('image_input')}; if these are the values, convert them to float32."
        )
    if dtype not in _REAL_TYPES:
        raise InputError(f"{what} has type {dtype}, not a type of real numbers that packs. Pass float16 or float32.")


def as_host_out(out: object, what: str) -> NDArray[Any]:
    """The memory of a subclass of ndarray, as a plain one."""
    if not isinstance(out, np.ndarray):
        raise InputError(f"{what} must be a NumPy array; got {type(out).__name__}.")
    return as_array(out, what)


def check_writable(what: str, writable: bool, shape: Sequence[int], strides: Sequence[int], item_bytes: int) -> None:
    """Refuses an array that cannot keep every value of a result, by the rule of the native paths."""
    if refusal := refusal_as_result(writable, shape, strides, item_bytes):
        raise InputError(f"{what} {refusal}")


def as_array(array: ArrayLike, what: str) -> NDArray[Any]:
    """Anything that NumPy can see as an array, such as a list or a PyTorch CPU tensor."""
    if type(array) is not np.ndarray and isinstance(array, np.ndarray) and np.ma.is_masked(array):
        raise InputError(f"{what} has masked values, which the DLA cannot leave out. Pass array.filled(value).")
    try:
        return np.asarray(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} cannot be read as an array: {error}") from error


def is_gpu_array(array: Any) -> bool:
    if type(array) is np.ndarray:
        return False
    if isinstance(is_cuda := getattr(array, "is_cuda", None), bool):  # PyTorch's protocols are slow, and may refuse.
        return is_cuda
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in (DLPACK_CUDA, DLPACK_CUDA_MANAGED)
    return hasattr(array, "__cuda_array_interface__")


@cache
def type_name(dtype: Any) -> str:
    """A type's name, in which host and GPU arrays are compared."""
    return str(np.dtype(dtype))  # Big-endian types keep their ">", and so are refused.


def _new_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    try:
        return np.empty(shape, dtype)
    except (TypeError, ValueError, MemoryError) as error:
        raise InputError(f"The result needs a float dtype and a size that memory can hold: {error}") from error


def standard_packer(make: Callable[[Layout, float | None], P], format: Format, shape: Shape, scale: float | None) -> P:
    """The packer that `make` gives for the documented layout, cached. A batch of 1 may be left out of `shape`."""
    try:
        packer: P = _cached_packer(make, format, shape, None if scale is None else float(scale))
        return packer
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InputError(
            "Expected a format's name, a shape that memory can hold and one number as the scale; "
            f"got {format!r}, {shape!r} and {scale!r}."
        ) from error


@lru_cache(maxsize=256)
def _cached_packer(make: Callable[..., Any], format: Format, shape: Shape, scale: float | None) -> Any:
    return make(
        Layout.of(format, "fp16" if scale is None else "int8", (1, *shape) if len(shape) == 3 else shape), scale
    )
