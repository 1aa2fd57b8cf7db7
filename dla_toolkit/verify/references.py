"""Where the cases to verify come from: NumPy for the sample, the stored examples, or the model."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from dla_toolkit._util import files
from dla_toolkit._util.options import option
from dla_toolkit.data.examples import Example
from dla_toolkit.data.synthetic import Pattern, input_bounds
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import DlaPart, Interface
from dla_toolkit.runtime.context import Context
from dla_toolkit.types import Array, Feeds

if TYPE_CHECKING:
    from dla_toolkit.compiler.options import ModelOptions

RunModel = Callable[[Feeds], Feeds]

_SYNTHETIC_CASES = 2
_SAMPLE_CASES = 8
_SAMPLE_VALUES = 64  # Two of them sum to at most 126, which INT8 and FP16 both hold exactly.


def is_sample(context: Context) -> bool:
    manifest = context.loadable.manifest
    names = sorted(spec.name for spec in (*context.inputs, *context.outputs))
    return manifest.build.model is None if manifest else names == ["inputA", "inputB", "output"]


def sample_cases(context: Context) -> tuple[Iterator[Example], float | None]:
    """Random whole numbers with their sums, and the threshold: equality, unless the scales are not the sample's own."""
    scales = {spec.scale for spec in (*context.inputs, *context.outputs) if spec.scale}
    random = np.random.default_rng(0)

    def case() -> Example:
        inputs = {
            spec.name: random.integers(0, _SAMPLE_VALUES, [size or 1 for size in spec.shape]).astype(np.float32)
            * np.float32(min(scales, default=1.0))
            for spec in context.inputs
        }
        return Example(inputs, {context.outputs[0].name: np.add(*inputs.values())})

    return (case() for _ in range(_SAMPLE_CASES)), math.inf if scales <= {1.0} else None


def synthetic_inputs(context: Context, interface: Interface) -> list[dict[str, Array]]:
    bounds = input_bounds(interface, scales={spec.name: spec.scale for spec in context.inputs})
    return [Pattern(seed, 1.0, bounds).feeds(interface) for seed in range(_SYNTHETIC_CASES)]


def dla_outputs(context: Context) -> list[str]:
    if not (manifest := context.loadable.manifest):
        return [spec.name for spec in context.outputs]
    return [binding.name for part in manifest.parts if isinstance(part, DlaPart) for binding in part.outputs]


def selected_from(context: Context) -> list[str]:
    """The real values that a host part selects from, as NMS and ArgMax do, unless the DLA outputs them."""
    manifest = context.loadable.manifest
    if not (manifest and manifest.accuracy):
        return []
    given = {*dla_outputs(context), *(t.name for t in manifest.interface.inputs + manifest.interface.outputs)}
    return [name for name, built in manifest.accuracy.tensors.items() if built.role == "decisive" and name not in given]


def open_trace(context: Context, names: Collection[str]) -> RunModel:
    """A `Context.trace` that also gives these tensors of the host parts, which run a second time for them."""
    if not (names and (manifest := context.loadable.manifest)):
        return context.trace
    import onnx
    import onnx_ir as ir

    from dla_toolkit.compiler.execute.session import OrtSession

    parts = zip(manifest.parts, context.loadable.contents, strict=True)
    models = [ir.from_proto(onnx.load_from_string(data)) for part, data in parts if not isinstance(part, DlaPart)]
    sessions = [OrtSession(model, names) for model in models]

    def trace(feeds: Feeds) -> Feeds:
        tensors = context.trace(feeds)
        return {name: array for run in sessions for name, array in run(tensors).items()} | tensors

    return trace


def open_float_model(model: Any, context: Context, interface: Interface) -> RunModel:
    """The user's own file in ONNX Runtime, giving the DLA's outputs too where the model has those tensors."""
    from dla_toolkit.compiler.validate.reference import open_original

    if files.is_path(model) and files.as_path(model, "model").is_dir():
        raise InputError(
            f"{model} is a folder. {option('model')} takes the ONNX file, and {option('prepared')} the folder."
        )
    return open_original(model, options_for(interface), [*dla_outputs(context), *selected_from(context)])


def options_for(interface: Interface) -> "ModelOptions":
    """The model options that give the user's model this interface's shapes and outputs."""
    from dla_toolkit.compiler.options import ModelOptions

    shapes = {tensor.name: [size or 1 for size in tensor.shape] for tensor in interface.inputs}
    return ModelOptions(shape=shapes, outputs=[tensor.name for tensor in interface.outputs])


def open_simulation(folder: files.StrPath, interface: Interface) -> RunModel:
    from dla_toolkit.compiler import prepared
    from dla_toolkit.compiler.execute.plan import PlanRunner
    from dla_toolkit.compiler.numerics.simulate import simulated

    plan = prepared.load(files.as_path(folder, "prepared folder"), {}).plan
    if (plan.interface.inputs, plan.interface.outputs) != (interface.inputs, interface.outputs):
        raise InputError(f"The folder {folder} was prepared from another model than this loadable's.")
    return PlanRunner(simulated(plan))


def model_cases(inputs: Iterable[Feeds], model: RunModel, simulation: RunModel | None) -> Iterator[Example]:
    for feeds in inputs:
        yield Example(feeds, dict(model(feeds)), dict(simulation(feeds)) if simulation else {})
