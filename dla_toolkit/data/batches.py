"""Finds a model's inputs in a PyTorch batch, which also holds labels. PyTorch is used only if it is imported."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dla_toolkit._util.text import shape_text
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import Interface, Tensor
from dla_toolkit.types import Array


def inputs_only(data: Any, interface: Interface) -> Any:
    """The same data, with each of PyTorch's batches as arrays for the model's inputs alone."""
    if not (torch := sys.modules.get("torch")):
        return data
    if isinstance(data, Mapping | torch.Tensor):
        return _without_labels(data, interface)
    if isinstance(data, tuple | list):
        return [_without_labels(item, interface) for item in data] if _holds_tensors(data) else data
    if isinstance(data, Iterator):
        return iter(_Inputs(data, interface))
    is_stream = isinstance(data, Iterable | torch.utils.data.Dataset) and not isinstance(data, str | bytes)
    return _Inputs(data, interface) if is_stream and not hasattr(data, "__array__") else data


def _without_labels(item: Any, interface: Interface) -> Any:
    """Arrays for the model's inputs alone, if `item` holds PyTorch tensors. Any other item stays as it is.

    A tuple gives them in order. A dict gives them by name, or else by shape where that leaves no doubt.
    """
    if not _holds_tensors(item):
        return item
    inputs = interface.inputs
    if isinstance(item, Mapping):
        entries = dict(item)
        return {t.name: _as_numpy(entries.pop(_key_of(t, entries, interface))) for t in inputs}
    if not isinstance(item, tuple | list):
        return _as_numpy(item)
    if _may_be_samples(item, inputs):
        raise InputError(
            f"An item of the data has {len(item)} entries of one form, which may be samples, or a sample and its "
            "targets. Give batches, as a DataLoader stacks them by default."
        )
    if isinstance(item[0], Mapping) or _is_nested(item, len(inputs)):
        return _without_labels(item[0], interface)
    if len(item) <= len(inputs):
        return [_as_numpy(value) for value in item]
    rest = dict(enumerate(item))
    return [_as_numpy(rest.pop(_fitting(tensor, rest, interface)[0])) for tensor in inputs]


class _Inputs:
    """A loader's or a data set's items, without their labels. It can be iterated again."""

    def __init__(self, source: Any, interface: Interface) -> None:
        self._source, self._interface = source, interface

    def __iter__(self) -> Iterator[Any]:
        source = self._source
        items = source if isinstance(source, Iterable) else map(source.__getitem__, range(len(source)))
        return (_without_labels(item, self._interface) for item in items)


def _key_of(tensor: Tensor, entries: Mapping[Any, Any], interface: Interface) -> Any:
    if tensor.name in entries:
        return tensor.name
    names = {each.name for each in interface.inputs}
    key, *others = _fitting(tensor, {key: value for key, value in entries.items() if key not in names}, interface)
    if others:
        raise InputError(
            f"The data has no {tensor.name!r}, and both {key!r} and {others[0]!r} have that input's shape. Key the "
            "batches by input name, or give tuples in input order."
        )
    return key


def _fitting(tensor: Tensor, entries: Mapping[Any, Any], interface: Interface) -> list[Any]:
    """The keys of the values that could be samples of this input. There is at least one."""
    sample = tensor.shape[1:] or tensor.shape
    shapes = {key: shape for key, value in entries.items() if (shape := _shape(value)) is not None}
    keys = [key for key, shape in shapes.items() if shape[len(shape) - len(sample) :] == sample]
    if not keys and interface.image_input and tensor == interface.inputs[0]:
        keys = [key for key, shape in shapes.items() if len(shape) > 2 and _as_numpy(entries[key]).dtype == np.uint8]
    if not keys:
        raise InputError(
            f"Input {tensor.name!r} needs samples of {shape_text(sample)}, but a batch of the data holds "
            f"{', '.join(shape_text(shape) for shape in shapes.values()) or 'no tensor of one shape'}."
        )
    return keys


def _may_be_samples(item: Any, inputs: tuple[Tensor, ...]) -> bool:
    """Whether it looks like the list that a collate_fn is given, of which only the first sample would be read."""
    if len(item) < 2:
        return False
    if isinstance(item[0], Mapping):
        return all(isinstance(value, Mapping) and value.keys() == item[0].keys() for value in item)
    if len(inputs) == 1:
        return all(_shape(value) == inputs[0].shape[1:] for value in item)
    sample = [tensor.shape[1:] for tensor in inputs]
    return all(isinstance(value, tuple | list) and list(map(_shape, value)) == sample for value in item)


def _is_nested(item: Any, inputs: int) -> bool:
    """Whether it is `((first input, second input), labels)`, and not a tuple of unstacked samples for each input."""
    is_group = [isinstance(value, tuple | list) and len(value) == inputs for value in item]
    return inputs > 1 and is_group[0] and not any(is_group[at] and _shape(item[at]) for at in range(1, len(item)))


def _holds_tensors(item: Any) -> bool:
    if isinstance(item, Mapping | tuple | list):
        return any(map(_holds_tensors, item.values() if isinstance(item, Mapping) else item))
    return isinstance(item, sys.modules["torch"].Tensor)


def _shape(value: Any) -> tuple[int, ...] | None:
    """The shape of an array, or of the equal ones that a detector's collate_fn leaves unstacked, or else None."""
    if isinstance(value, tuple | list):
        shapes = {_shape(each) for each in value}
        return (len(value), *shape) if len(shapes) == 1 and (shape := shapes.pop()) is not None else None
    return tuple(value.shape) if isinstance(value, np.ndarray | sys.modules["torch"].Tensor) else None


def _as_numpy(value: Any) -> Any:
    torch = sys.modules["torch"]
    if isinstance(value, tuple | list) and _shape(value):
        stacked: Array = np.stack([_as_numpy(each) for each in value])
        return stacked
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
