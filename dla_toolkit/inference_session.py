"""InferenceSession: a loadable behind ONNX Runtime's interface, for programs that are written to that."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text, shape_text
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.bundle import LoadableSource
from dla_toolkit.loadable.manifest import Interface, Tensor
from dla_toolkit.onnx_session import import_onnxruntime
from dla_toolkit.packing import as_array
from dla_toolkit.runtime.arrays import in_order
from dla_toolkit.runtime.context import Context
from dla_toolkit.runtime.future import Future
from dla_toolkit.runtime.options import BY_NAME, ContextOptions
from dla_toolkit.types import Array

if TYPE_CHECKING:
    import onnxruntime
    from typing_extensions import Unpack
else:
    onnxruntime = import_onnxruntime()

log = logging.getLogger(__name__)

PROVIDER = "DlaExecutionProvider"
_ONNX_TYPES = {"float32": "float", "float64": "double"}


class _UnsupportedError(InputError, NotImplementedError):
    """A part of ONNX Runtime's interface that has no meaning for a loadable."""


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as ONNX Runtime describes one. A dimension that is not fixed is None."""

    name: str
    type: str
    shape: list[int | None]


@dataclass(frozen=True)
class ModelMetadata:
    """ONNX Runtime's record of that name. Of its fields, a loadable keeps only the model's own metadata."""

    custom_metadata_map: dict[str, str]
    producer_name: str = "dla_toolkit"
    graph_name: str = ""
    graph_description: str = ""
    description: str = ""
    domain: str = ""
    version: int = 0


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Runs a loadable where a program expects an `onnxruntime.InferenceSession`. Threads may share it.

    A loadable has fixed shapes, so give a list of them for a model whose inputs vary. Any other shape is an error:
    padding or resizing would change the results. ONNX Runtime's own arguments are taken, and have no effect.
    """

    def __init__(
        self,
        loadable: LoadableSource | Sequence[LoadableSource],
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **options: "Unpack[ContextOptions]",
    ) -> None:
        sources: Sequence[Any] = loadable if isinstance(loadable, list | tuple) else [loadable]
        if not sources:
            raise InputError("InferenceSession needs at least one loadable.")
        with ExitStack() as unless_sound:
            self.contexts = [unless_sound.enter_context(Context(each, **BY_NAME | options)) for each in sources]
            self._by_shapes = _by_shapes(self.contexts)
            unless_sound.pop_all()
        self._options = sess_options
        self._first = self.contexts[0]
        self._places = {spec.name: place for place, spec in enumerate(self._first.outputs)}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Array]:
        """The named outputs, or with None all of them, for arrays by input name."""
        context, arrays, places = self._request(output_names, input_feed, run_options)
        return _picked(context.submit(*arrays), places)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Start `run`. Another thread calls `callback(results, user_data, error)`, where no error is an empty text."""
        context, arrays, places = self._request(output_names, input_feed, run_options)

        def finish(future: Future) -> None:
            error = future.exception()
            callback([] if error else _picked(future.result(), places), user_data, str(error or ""))

        context.submit_async(*arrays).add_done_callback(finish)

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        return [_ort_value(array) for array in self.run(output_names, input_dict_ort_values, run_options)]

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(each) for each in zip(*(c.interface.inputs for c in self.contexts), strict=True)]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(each) for each in zip(*(c.interface.outputs for c in self.contexts), strict=True)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(dict(self._first.interface.metadata))

    def get_session_options(self) -> Any:
        return self._options or onnxruntime.SessionOptions()

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {"device": self._first.device, "core": str(self._first.core), "mode": self._first.mode}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Warns, and changes nothing. Programs call this to choose between CPU and GPU, and a loadable uses neither."""
        if providers and list(providers) != [PROVIDER]:
            log.warning("The loadable %s stays on its DLA core: it cannot move to %s.", self._name, providers)

    def disable_fallback(self) -> None:
        """Does nothing, since there is never a fallback."""

    def close(self) -> None:
        """Let the tasks in flight finish, and free the device."""
        for context in self.contexts:
            context.close()

    def __enter__(self) -> "InferenceSession":
        return self

    def __exit__(self, *exception: Any) -> None:
        for context in self.contexts:
            context.__exit__(*exception)

    def __deepcopy__(self, memo: object) -> "InferenceSession":
        """The session itself. Configuration libraries copy what they are given, and it has no state to keep apart."""
        return self

    @property
    def _name(self) -> str:
        return names_text(context.loadable.name for context in self.contexts)

    def _request(
        self, output_names: Sequence[str] | None, feed: Mapping[str, Any], run_options: Any
    ) -> tuple[Context, list[Array], list[int] | None]:
        """The context for these shapes, the arrays in its order, and the places of the wanted outputs."""
        if run_options is not None and run_options.terminate:
            raise InputError("The run was not started, since run_options.terminate is set.")
        try:
            places = [self._places[name] for name in output_names] if output_names else None
        except KeyError as error:
            raise InputError(f"The model has no output {error}; it has {names_text(self._places)}.") from None
        if not isinstance(feed, Mapping):
            raise InputError(f"input_feed must be a dict of arrays by input name; got {type(feed).__name__}.")
        arrays = [each if type(each) is np.ndarray else _array(each) for each in in_order(self._first.inputs, [feed])]
        if not (context := self._by_shapes.get(tuple([array.shape for array in arrays]))):
            raise self._shape_error(arrays)
        return context, arrays, places

    def _shape_error(self, arrays: list[Array]) -> InputError:
        shapes = {spec.name: array.shape for spec, array in zip(self._first.inputs, arrays, strict=True)}
        built = " or ".join(" and ".join(map(shape_text, each)) for each in self._by_shapes)
        return InputError(
            f"The session got {' and '.join(map(shape_text, shapes.values()))}, but was built for {built}, and padding "
            f"or resizing would change the results. Give it that, or build one more loadable with "
            f"{option('shape', shapes)} and give InferenceSession a list of them all."
        )


def _by_shapes(contexts: list[Context]) -> dict[tuple[Any, ...], Context]:
    """Each context by the shapes of its inputs. They must be of one model, and no two for the same shapes."""

    def signature(interface: Interface) -> list[list[tuple[str, str, int]]]:
        return [[(t.name, t.dtype, len(t.shape)) for t in side] for side in (interface.inputs, interface.outputs)]

    found: dict[tuple[Any, ...], Context] = {}
    for context in contexts:
        name, shapes = context.loadable.name, tuple(tensor.shape for tensor in context.interface.inputs)
        if signature(context.interface) != signature(contexts[0].interface):
            raise InputError(
                f"The loadables {contexts[0].loadable.name} and {name} differ in the names, types or ranks of their "
                "inputs or outputs. Give each model a session of its own."
            )
        if (earlier := found.setdefault(shapes, context)) is not context:
            raise InputError(f"The loadables {earlier.loadable.name} and {name} take the same shapes. Keep one.")
    return found


def _node_arg(tensors: Sequence[Tensor]) -> NodeArg:
    """One description of the same tensor in all the loadables."""
    sides = zip(*(tensor.shape for tensor in tensors), strict=True)
    name, dtype = tensors[0].name, tensors[0].dtype
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in sides]
    return NodeArg(name, f"tensor({_ONNX_TYPES.get(dtype, dtype)})", shape)


def _array(value: Any) -> Array:
    return as_array(value.numpy() if isinstance(value, onnxruntime.OrtValue) else value, "An input")


def _ort_value(array: Array) -> Any:
    """The array as an OrtValue with memory of its own: the `numpy()` of one that borrows an array would outlive it."""
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type)
    value.update_inplace(np.ascontiguousarray(array))
    return value


def _picked(result: Any, places: list[int] | None) -> list[Array]:
    outputs = list(result) if type(result) is tuple else [result]
    return outputs if places is None else [outputs[place] for place in places]


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise _UnsupportedError(
            f"{name}() belongs to ONNX Runtime's own execution, which a loadable does not use. Call run(); for GPU "
            "arrays or buffers of your own, use the session's `contexts`."
        )

    return refuse


# Whatever else this release of ONNX Runtime has would reach for a native session that is not there.
for _method in dir(onnxruntime.InferenceSession):
    if not _method.startswith("_") and _method not in vars(InferenceSession):
        setattr(InferenceSession, _method, _refusing(_method))
