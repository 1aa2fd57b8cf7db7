"""Lets a user paste a trtexec command line: each spelling has its meaning in ours, or the reason that it is refused."""

import re
from collections.abc import Callable, Iterator

import click

from dla_toolkit.cli.command import Command
from dla_toolkit.cli.options import model_options, option_names, target_options, timing_options
from dla_toolkit.errors import InputError

Translate = Callable[[str], list[str]]

_POOLS = {"dlaSRAM": "--sram", "dlaLocalDRAM": "--local-dram", "dlaGlobalDRAM": "--global-dram"}


def _value(option: str) -> Translate:
    return lambda value: [f"{option}={value}"]


def _unquoted(option: str) -> Translate:
    """Translates a list of names, without the single quotes that trtexec wants around one that has a colon."""
    return lambda value: [f"{option}={item.replace(chr(39), '')}" for item in value.split(",")]


def _one_format(option: str) -> Translate:
    def translate(value: str) -> list[str]:
        if len(formats := set(value.split(","))) > 1 or "+" in value:
            raise ValueError("all inputs share one format here, and all outputs another; give one, or none")
        if value.startswith(("fp32", "int32")):
            raise ValueError(f"{_NO_SUCH_TYPE}. Drop it: submit converts from and to the model's own types")
        return [f"{option}={formats.pop()}"]

    return translate


def _pools(value: str) -> list[str]:
    arguments = []
    for pool, _, size in (item.partition(":") for item in value.split(",")):
        if pool not in _POOLS:
            raise ValueError(f"{pool} is not a DLA pool; those are {', '.join(_POOLS)}")
        arguments.append(f"{_POOLS[pool]}={size}{'MiB' if size[-1:].isdigit() else ''}")
    return arguments


def _choice(**meanings: list[str] | str) -> Translate:
    """Translates a choice. Each value has its translation, or the reason that it is refused."""

    def translate(value: str) -> list[str]:
        meaning = meanings.get(value, f"expected one of {', '.join(meanings)}")
        if isinstance(meaning, str):
            raise ValueError(meaning)
        return meaning

    return translate


def _layer_precisions(value: str) -> list[str]:
    """Translates --layerPrecisions. In trtexec a layer's name beats a pattern; with us the last match wins."""
    if re.search(r"[:+](int32|bf16|fp8)\b", value):
        raise ValueError(_NO_SUCH_TYPE)
    return sorted(_unquoted("--layer-precision")(value), key=lambda argument: "*" not in argument)


def _layer_output_types(value: str) -> list[str]:
    """Translates --layerOutputTypes. A DLA layer stores its result in FP16 only if it is pinned to FP16."""
    return _layer_precisions(re.sub(r"\b(fp16|int8|fp32)(\+\1)+", r"\1", value))


_NO_FALLBACK = "a loadable runs wholly on the DLA. --allow-host runs the layers that cannot on the CPU"
_STATIC = "a loadable has one fixed shape. Give --shapes"
_NO_TACTICS = "it tunes the timing of GPU tactics, and a loadable has none"
_NO_PLUGINS = "plugins run on the GPU, which a loadable never uses. --allow-host runs standard operators on the CPU"
_NO_REFIT = "a loadable's weights are compiled in. Build it again with the new weights"
_GPU_ENGINE = "it concerns GPU engines, and this is a DLA loadable"
_NO_SUCH_TYPE = "DLA computes in FP16 and INT8 only"

# A function translates an option's value, a list a switch, and a sentence is the reason for a refusal.
SPELLINGS: dict[str, Translate | list[str] | str] = {
    "--onnx": lambda value: [value],
    "--loadEngine": lambda value: [value],
    "--saveEngine": _value("--output"),
    "--fp16": ["--precision=fp16"],
    "--int8": ["--precision=int8"],
    "--best": ["--precision=int8"],
    "--calib": _value("--calibration-cache"),
    "--inputIOFormats": _one_format("--input-format"),
    "--outputIOFormats": _one_format("--output-format"),
    "--shapes": _unquoted("--shape"),
    "--optShapes": _unquoted("--shape"),
    "--minShapes": _unquoted("--shape"),
    "--maxShapes": _unquoted("--shape"),
    "--useDLACore": _value("--core"),
    "--memPoolSize": _pools,
    "--timingCacheFile": _value("--timing-cache"),
    "--layerPrecisions": _layer_precisions,
    "--layerOutputTypes": _layer_output_types,
    "--sparsity": _choice(disable=[], enable=["--sparse"], force="it would zero weights and so change the results"),
    "--precisionConstraints": _choice(obey=[], prefer=[], none=[]),
    "--profilingVerbosity": _choice(layer_names_only=[], none=[], detailed=["--detailed-layers"]),
    "--verbose": ["--verbose"],
    "--loadInputs": _unquoted("--input"),
    "--warmUp": _value("--warm-up"),
    "--avgRuns": _value("--avg-runs"),
    "--idleTime": _value("--idle"),
    **{name: _value(name) for name in ("--percentile", "--duration", "--iterations", "--streams", "--threads")},
    "--infStreams": _value("--streams"),
    "--useSpinWait": ["--spin-wait"],
    "--useManagedMemory": ["--managed-memory"],
    "--useCudaGraph": ["--cuda-graph"],
    "--noDataTransfers": ["--no-data-transfers"],
    "--exposeDMA": ["--expose-transfers"],
    "--separateProfileRun": ["--separate-profile-run"],
    "--exportTimes": _value("--export-times"),
    "--exportOutput": _value("--export-output"),
    "--exportProfile": _value("--export-profile"),
    "--exportLayerInfo": _value("--export-layer-info"),
    "--dumpOutput": ["--dump-output"],
    "--dumpProfile": ["--dump-profile"],
    "--dumpLayerInfo": ["--dump-layer-info"],
    **{name: [] for name in ("--buildDLAStandalone", "--safe", "--directIO", "--explicitBatch", "--stronglyTyped")},
    "--noTF32": [],
    "--skipInference": ["--skip-inference"],
    "--buildOnly": ["--skip-inference"],
    "--noBuilderCache": "no timing cache is used unless you name one with --timingCacheFile. Drop it",
    "--device": "it picks a GPU, and a Jetson has one. --useDLACore picks the DLA core, and --target what to build for",
    "--dumpRawBindingsToFile": "--exportOutput writes the outputs as JSON, and the run command as arrays",
    **dict.fromkeys(["--deploy", "--model", "--uff", "--uffInput"], "only ONNX models are read. Give --onnx"),
    "--sleepTime": "it delays work on a GPU stream. --idleTime pauses between submissions",
    "--batch": _STATIC,
    "--maxBatch": _STATIC,
    "--allowGPUFallback": _NO_FALLBACK,
    "--layerDeviceTypes": _NO_FALLBACK,
    **dict.fromkeys(
        ["--minTiming", "--avgTiming", "--tacticSources", "--builderOptimizationLevel", "--heuristic"], _NO_TACTICS
    ),
    **dict.fromkeys(["--plugins", "--staticPlugins", "--dynamicPlugins", "--setPluginsToSerialize"], _NO_PLUGINS),
    **dict.fromkeys(["--refit", "--dumpRefit", "--stripWeights", "--stripAllWeights", "--weightless"], _NO_REFIT),
    **dict.fromkeys(["--bf16", "--fp8", "--int4"], _NO_SUCH_TYPE),
    **dict.fromkeys(
        ["--workspace", "--maxAuxStreams", "--versionCompatible", "--hardwareCompatibilityLevel", "--preview"],
        _GPU_ENGINE,
    ),
    **dict.fromkeys(
        ["--noCompilationCache", "--useRuntime", "--allocationStrategy", "--persistentCacheRatio", "--restricted"],
        _GPU_ENGINE,
    ),
}


# One trtexec line both builds and times, and trtexec too ignores what does not apply.
_IDLE_IN_BUILD = {
    **dict.fromkeys(option_names(timing_options) | {"--input"}, "build-loadable does not run the loadable; bench does"),
    "--core": "the core is chosen when a loadable is opened, not when it is built",
    "--detailed-layers": "a loadable records no details of its layers",
    "--skip-inference": "build-loadable never runs the loadable",
}
_IDLE_ONCE_BUILT = dict.fromkeys(option_names(model_options, target_options), "the loadable is already built")
_SHAPES = ("--shapes", "--minShapes", "--optShapes", "--maxShapes")


class TrtexecCommand(Command):
    """A command that also takes trtexec's spellings, which stay out of --help."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ours = {name for parameter in self.params for name in parameter.opts + parameter.secondary_opts}
        arguments = _with_thread_count(list(_with_values_joined(args)))
        given = dict(argument.partition("=")[::2] for argument in arguments)
        if len({given[name] for name in _SHAPES if name in given}) > 1:
            raise InputError(f"trtexec's --minShapes, --optShapes and --maxShapes must be equal: {_STATIC}.")
        if given.keys() & {"--int8", "--best"}:  # Layers with no INT8 form use FP16 anyway.
            arguments = [argument for argument in arguments if argument != "--fp16"]
        idle = _IDLE_IN_BUILD if "--warm-up" not in ours else _IDLE_ONCE_BUILT if "--loadEngine" in given else {}
        return super().parse_args(ctx, [each for argument in arguments for each in _translate(argument, ours, idle)])


def _translate(argument: str, ours: set[str], idle: dict[str, str]) -> list[str]:
    name, _, value = argument.partition("=")
    if name not in SPELLINGS or (name in ours and not (name == "--device" and value.isdigit())):
        return [argument]
    try:
        results = _meaning(name, value)
        options = [result.partition("=")[0] for result in results if result.startswith("--")]
        if options and options[0] in idle:
            click.echo(f"{name} has no effect: {idle[options[0]]}.", err=True)
            return []
        if not ours.issuperset(options):
            raise ValueError(f"it belongs to the {'build-loadable' if '--warm-up' in ours else 'bench'} command")
    except ValueError as reason:
        raise InputError(f"trtexec's {argument} is refused: {reason}.") from reason
    return results


def _meaning(name: str, value: str) -> list[str]:
    spelling = SPELLINGS[name]
    if isinstance(spelling, str):
        raise ValueError(spelling)
    if callable(spelling) != bool(value):
        raise ValueError("it takes no value" if value else "it needs a value")
    return spelling(value) if callable(spelling) else spelling


def _with_values_joined(arguments: list[str]) -> Iterator[str]:
    """`--onnx model.onnx` as `--onnx=model.onnx`."""
    rest = arguments[::-1]
    while rest:
        argument = rest.pop()
        takes_value = callable(SPELLINGS.get(argument)) or argument == "--device"
        if takes_value and rest and (rest[-1].isdigit() if argument == "--threads" else not rest[-1].startswith("--")):
            argument += f"={rest.pop()}"
        yield argument


def _with_thread_count(arguments: list[str]) -> list[str]:
    """The arguments with a count for trtexec's --threads, which has no value and means one for each stream."""
    given = (argument.partition("=") for argument in arguments)
    streams = next((value for name, _, value in given if name in ("--streams", "--infStreams") and value), "1")
    return [f"--threads={streams}" if argument == "--threads" else argument for argument in arguments]
