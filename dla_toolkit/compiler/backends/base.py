"""What a backend is, and how any backend turns a plan into a loadable."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from dla_toolkit import __version__
from dla_toolkit._util.hashing import sha256
from dla_toolkit._util.options import flag, option
from dla_toolkit.compiler.backends.names import as_the_device_sees_it, with_device_names
from dla_toolkit.compiler.ir.serialization import serialize
from dla_toolkit.compiler.numerics.qdq_strip import strip_qdq
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.plan import DlaGraph, Plan, describe, part_stem
from dla_toolkit.compiler.precision_policy import PrecisionPolicy
from dla_toolkit.compiler.rules import Target, judge
from dla_toolkit.compiler.rules.findings import findings_text
from dla_toolkit.compiler.rules.whole import judge_whole
from dla_toolkit.compiler.timing.layers import hardware_layers
from dla_toolkit.errors import DoesNotFitError
from dla_toolkit.loadable.bundle import Loadable
from dla_toolkit.loadable.manifest import Accuracy, BackendName, BuildInfo, Int8Record, Manifest, Workaround


class Toolchain(NamedTuple):
    """A backend's account of itself, as the manifest records it."""

    target: BackendName
    chip: str | None = None
    l4t: str | None = None
    tensorrt: str | None = None


class Backend(Protocol):
    """A compiler of DLA parts."""

    def describe(self) -> Toolchain:
        """The backend's toolchain, found out once. Raises MachineError if it cannot compile."""

    def compile(self, part: DlaGraph, options: ModelOptions, jetpack: str) -> bytes:
        """The part's loadable. The part is left as it is."""


def compile_plan(
    plan: Plan,
    options: ModelOptions,
    backend: Backend,
    *,
    model_name: str | None = "MODEL",
    arguments: Sequence[str] = (),
    examples: bytes | None = None,
    accuracy: Accuracy | None = None,
    int8: Int8Record | None = None,
    recipes: bytes | None = None,
    compiled: Sequence[bytes] = (),
    workarounds: Sequence[Workaround] = (),
) -> Loadable:
    """Compile every DLA part as it is, unless their loadables are `compiled` already, and write the manifest.

    `arguments` are those of the command that would build it again.
    """
    toolchain = backend.describe()
    options = options.for_loadables(len(plan.dla_graphs))
    require_legal(plan, options, toolchain)
    loadables = iter(compiled or [compile_part(part, options, plan.jetpack, backend) for part in plan.dla_graphs])
    parts, contents = [], []
    for index, part in enumerate(plan.parts):
        if isinstance(part, DlaGraph):
            part, content, suffix = with_device_names(part), next(loadables), "dla"
        else:
            content, suffix = serialize(part.model), "onnx"
        parts.append(describe(part, f"{part_stem(index, part)}.{suffix}", content))
        contents.append(content)
    build = BuildInfo(
        **toolchain._asdict(),
        precision=options.precision,
        toolkit=__version__,
        model=model_name,
        command=shlex.join(
            ["python", "-m", "dla_toolkit", "build-loadable", *arguments, f"{flag('target')}={toolchain.target}"]
        ),
        jetpack=plan.jetpack,
        workarounds=tuple(workarounds),
    )
    digest = sha256(examples) if examples else None
    manifest = Manifest(
        interface=plan.interface,
        parts=tuple(parts),
        build=build,
        examples_sha256=digest,
        accuracy=accuracy,
        int8=int8,
        hardware_layers=tuple(layer.as_text() for layer in hardware_layers(plan, options)),
    )
    return Loadable(tuple(contents), manifest, built_examples=examples, built_recipes=recipes)


def compile_part(part: DlaGraph, options: ModelOptions, jetpack: str, backend: Backend) -> bytes:
    return backend.compile(as_the_device_sees_it(with_device_names(part)), options, jetpack)


def require_legal(plan: Plan, options: ModelOptions, toolchain: Toolchain) -> None:
    """Refuse a plan that breaks the rules, unless there is a TensorRT to have the last word."""
    for graph in plan.dla_graphs if not (options.no_check and toolchain.tensorrt) else ():
        _require_legal(graph, options, plan.jetpack, toolchain)


def _require_legal(graph: DlaGraph, options: ModelOptions, jetpack: str, toolchain: Toolchain) -> None:
    """Judge a finished part, which may have been prepared for another JetPack than this one."""
    model = graph.model
    if graph.is_quantized:
        strip_qdq(model := model.clone())
    target = Target(jetpack, PrecisionPolicy(options.precision, fp16_layers=graph.fp16_layers))
    findings = [finding for node in model.graph for finding in judge(node, target) if finding.verdict == "no"]
    findings = findings or [f for f in judge_whole(model.graph, target, options) if f.verdict == "no"]
    if findings:
        no_check = option("no_check", True)
        only_rules = (
            "" if toolchain.tensorrt else f" The virtual DLA always applies these rules; {no_check} needs a board."
        )
        raise DoesNotFitError(
            f"The model does not fit {target}:\n{findings_text(findings)}\n"
            f"Prepare it again with {option('jetpack', jetpack)}, or let TensorRT judge with {no_check}.{only_rules}"
        )
