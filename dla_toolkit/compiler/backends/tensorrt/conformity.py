"""Checks that what TensorRT returned is a loadable with the inputs and outputs that were asked for."""

import logging

from dla_toolkit._util.text import names_text, shape_text
from dla_toolkit.compiler.backends.tensorrt.messages import log_tail
from dla_toolkit.compiler.backends.tensorrt.process import BuilderCrashError
from dla_toolkit.compiler.plan import DlaGraph
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.container import read_loadable, what_it_is
from dla_toolkit.loadable.descriptor import TensorDescriptor, match
from dla_toolkit.loadable.layout import STORED_DTYPE
from dla_toolkit.loadable.manifest import Binding

log = logging.getLogger(__name__)


def require_as_asked(content: bytes, graph: DlaGraph, builder_log: str) -> None:
    if fault := _fault(content, graph):
        raise BuilderCrashError(f"{fault} Please report this.{log_tail(builder_log)}", builder_log)


def _fault(content: bytes, graph: DlaGraph) -> str | None:
    """What is wrong with the loadable, if anything.

    NVIDIA does not document the file. So one that we merely cannot read is left for cuDLA to judge.
    """
    try:
        file = read_loadable(content, "that TensorRT returned")
    except InputError as error:
        if what_it_is(memoryview(content)):
            return str(error)
        file = None
    if file is None or file.inputs is None or file.outputs is None:
        log.warning("TensorRT's loadable is of a kind that this release cannot read, so its tensors are unchecked.")
        return None
    for side, bindings, stored in (("input", graph.inputs, file.inputs), ("output", graph.outputs, file.outputs)):
        try:
            indices = match(bindings, stored, side)
        except InputError:
            found, asked = names_text(t.model_name for t in stored), names_text(b.name for b in bindings)
            return f"TensorRT's loadable has the tensors {found}, not {asked}."
        for binding, index in zip(bindings, indices, strict=True):
            if not _holds(tensor := stored[index], binding):
                return (
                    f"TensorRT made {binding.name!r} {shape_text(tensor.shape)} {tensor.dtype} {tensor.format} of "
                    f"{tensor.size} bytes, not {shape_text(binding.nchw)} {binding.precision} {binding.format}."
                )
    return None


def _holds(tensor: TensorDescriptor, binding: Binding) -> bool:
    """Whether Orin reports padded channels, or a batch as 1, is unknown; the runtime works out the exact layout."""
    return (
        tensor.dtype == STORED_DTYPE[binding.precision]
        and tensor.format in (binding.format, None)
        and tensor.shape[2:] == binding.nchw[2:]
        and tensor.size >= binding.layout.size
    )
