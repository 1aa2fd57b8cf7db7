"""Exports a PyTorch module or program to ONNX in memory. PyTorch is imported only if the caller has done so."""

import copy
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import numpy as np
import onnx

from dla_toolkit._util.text import plural
from dla_toolkit.compiler.frontend.reading import root_cause
from dla_toolkit.compiler.options import ModelKeywords
from dla_toolkit.errors import DlaError, InputError, MachineError
from dla_toolkit.loadable.bundle import Loadable

log = logging.getLogger(__name__)


class _Module(Protocol):
    def named_parameters(self) -> Any: ...


class _OnnxProgram(Protocol):
    @property
    def model_proto(self) -> Any: ...


TorchModel = _Module | _OnnxProgram
"""A `torch.nn.Module`, an `ExportedProgram` or an `ONNXProgram`."""


def from_pytorch(model: Any, example_inputs: Any, options: ModelKeywords) -> tuple[Any, ModelKeywords]:
    """A PyTorch model as ONNX, with options that fix its open sizes at the examples'. Any other model stays as it is.

    `example_inputs` is a tensor, a tuple of `forward`'s arguments, or a dict of them by keyword.
    """
    if not _is_pytorch(model):
        if example_inputs is not None:
            message = "example_inputs is for a PyTorch model. To fix the sizes of an ONNX model, give shape=."
            raise InputError(message, option="example_inputs")
        return model, options
    import torch

    examples = None if example_inputs is None else _arguments(example_inputs)
    if isinstance(model, torch.nn.Module):
        return _to_onnx(_capture(model, examples)), options
    exported = _to_onnx(model)
    if examples and not options.get("shape"):
        options = {**options, "shape": _example_shapes(exported, *examples)}
    return exported, options


def exported_for(model: Any, loadable: Loadable) -> Any:
    """`from_pytorch` for comparing with a loadable, whose inputs serve as the examples."""
    if not _is_pytorch(model):
        return model
    inputs = loadable.manifest.interface.inputs if loadable.manifest else ()
    examples = tuple(np.zeros([size or 1 for size in tensor.shape], tensor.dtype) for tensor in inputs)
    return from_pytorch(model, examples or None, {})[0]


def _is_pytorch(model: Any) -> bool:
    return _is_a(model, "torch", "Module", "ExportedProgram", "ONNXProgram")


def _is_a(model: Any, package: str, *classes: str) -> bool:
    """Whether the model is an instance of one of the package's classes.

    By name, so that nothing is imported, and a release that lacks one of the classes does no harm.
    """
    return any(each.__module__.startswith(f"{package}.") and each.__name__ in classes for each in type(model).__mro__)


def _arguments(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments, with a private copy of each tensor on the CPU."""
    import torch

    def private(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return torch.from_numpy(value.copy())
        if isinstance(value, Mapping):
            return {key: private(each) for key, each in value.items()}
        if type(value) in (tuple, list):
            return type(value)(map(private, value))
        # One tensor that is given twice would be exported as one input.
        return value.detach().cpu().clone() if isinstance(value, torch.Tensor) else value

    given = private(example_inputs)
    if isinstance(given, dict):
        arguments = (), given
    else:
        arguments = tuple(given) if isinstance(given, tuple | list) else (given,), {}
    if not _tensors(arguments):
        raise InputError(
            f"example_inputs must hold tensors, as (torch.zeros(1, 3, 224, 224),) does; got {example_inputs!r:.80}.",
            option="example_inputs",
        )
    return arguments


def _tensors(value: Any) -> list[Any]:
    if isinstance(value, dict | tuple | list):
        return [tensor for each in (value.values() if isinstance(value, dict) else value) for tensor in _tensors(each)]
    return [value] if isinstance(value, sys.modules["torch"].Tensor) else []


def _example_shapes(model: onnx.ModelProto, positional: Any, keywords: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    names, tensors = [value.name for value in model.graph.input], _tensors((positional, keywords))
    if len(names) != len(tensors):
        message = f"The program has {plural(len(names), 'input')}, but example_inputs holds {len(tensors)}."
        raise InputError(message, option="example_inputs")
    if keywords.keys() == set(names):
        tensors = _tensors([keywords[name] for name in names])
    return {name: tuple(tensor.shape) for name, tensor in zip(names, tensors, strict=True)}


def _capture(module: Any, examples: tuple[tuple[Any, ...], dict[str, Any]] | None) -> Any:
    """The ExportedProgram of a copy in eval mode, since both `eval` and `forward` may change a module."""
    import torch

    if _is_a(module, "ultralytics", "Model"):  # Its forward is all of predict, and its train starts a training.
        raise InputError('Give the file from this model\'s export(format="onnx"), which also names its classes.')
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError(
            "PyTorch's exporter does not take TorchScript. Give the module that it was made from, or the file from "
            "torch.onnx.export(..., dynamo=False)."
        )
    if examples is None:
        raise InputError(
            "A torch.nn.Module does not know the shapes of its inputs. Give example_inputs=, such as "
            "(torch.zeros(1, 3, 224, 224),).",
            option="example_inputs",
        )
    module = getattr(module, "_orig_mod", module)  # From under torch.compile.
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = module.module
    if any(each.training for each in module.modules()):
        log.info("The module is in training mode, so a copy of it is exported in eval mode.")
    # deepcopy refuses computed tensors, such as the weight that weight_norm keeps.
    kept = _tensors([vars(each) for each in module.modules()])
    memo = {id(tensor): tensor.detach().clone() for tensor in kept if not tensor.is_leaf}
    with _explained("copy the module", "Give torch.export.export(module.eval(), example_inputs) in its place."):
        private = copy.deepcopy(module, memo).cpu()
    with suppress(NotImplementedError):  # A program's own module() has its mode baked in, which is checked later.
        private.eval()
    with _explained("export the module", "Check that module(*example_inputs) runs, and torch.export.export takes it."):
        return torch.export.export(private, *examples, strict=False)


def _to_onnx(program: Any) -> onnx.ModelProto:
    import torch

    is_onnx = isinstance(program, torch.onnx.ONNXProgram)
    if captured := program.exported_program if is_onnx else program:
        _refuse_training(captured)
    with _explained("convert the model to ONNX", "Replace that operation, or export the model to ONNX yourself."):
        converted = program if is_onnx else torch.onnx.export(program, (), dynamo=True, verbose=False)
        proto: onnx.ModelProto = converted.model_proto
    if converted.exported_program:
        _refuse_state(converted.exported_program)
    return proto


def _refuse_training(program: Any) -> None:
    """Refuse a program that was exported in training mode, which the conversion to ONNX would not tell."""
    import torch

    graphs = (each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if hasattr(node.target, "_schema")):
        formal = node.target._schema.arguments
        given = {each.name: each.default_value for each in formal}
        given |= dict(zip(given, node.args, strict=False)) | node.kwargs
        is_training = given.get("training", given.get("train", given.get("use_input_stats")))
        rate = given.get("p", given.get("dropout", given.get("dropout_p")))
        is_random = torch.Tag.nondeterministic_seeded in node.target.tags and is_training is not False and rate != 0
        if is_random or (is_training and given.get("running_mean") is not None):
            raise InputError(
                f"The model behaves as in training: {node.target} "
                f"{'draws random numbers' if is_random else 'normalizes by the statistics of each batch'}. Call "
                "eval() on the module before exporting it, and let such a call depend on self.training."
            )


def _refuse_state(program: Any) -> None:
    """Refuse a program whose result depends on a buffer that each call changes.

    ONNX would keep a buffer at its present value. `program` is functional, so it lists the ones that change.
    """
    signature = program.graph_signature
    changing = set(signature.buffers_to_mutate.values())
    sources = {name: buffer for name, buffer in signature.inputs_to_buffers.items() if buffer in changing}
    for node in program.graph.nodes:
        if found := [sources[each.name] for each in node.all_input_nodes if each.name in sources]:
            sources[node.name] = found[0]
    if stateful := [sources[name] for name in signature.user_outputs if name in sources]:
        raise InputError(
            f"The model's result depends on its buffer {stateful[0]!r}, which each call changes, and a loadable keeps "
            "no state. Make that an input and an output, or freeze it."
        )


@contextmanager
def _explained(action: str, cure: str) -> Iterator[None]:
    try:
        yield
    except (DlaError, MemoryError):
        raise
    except ModuleNotFoundError as error:
        raise MachineError(f"PyTorch cannot {action}: {error}. Its exporter needs `pip install onnxscript`.") from error
    except Exception as error:  # The user's own code runs here, and may raise anything.
        raise InputError(f"PyTorch cannot {action}: {root_cause(error).splitlines()[0].rstrip('.')}. {cure}") from error
