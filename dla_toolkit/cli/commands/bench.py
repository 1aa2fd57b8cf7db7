"""The bench command."""

import contextlib
from typing import TYPE_CHECKING, Any

import click

from dla_toolkit.cli.command import print_next, section
from dla_toolkit.cli.options import (
    device_options,
    input_data,
    list_option,
    model_options,
    remote_option,
    target_options,
    timing_options,
)
from dla_toolkit.cli.output import output_options, print_json, print_text
from dla_toolkit.cli.trtexec import TrtexecCommand
from dla_toolkit.errors import InputError, MismatchError

if TYPE_CHECKING:
    from dla_toolkit.bench.benchmark import Benchmark
    from dla_toolkit.bench.settings import Settings

_DUMPS = ("output", "profile", "layer_info")
_EXPORTS = ("times", *_DUMPS, "timeline")

_CONTENTS = {
    "times": "each submission's times",
    "output": "the last outputs",
    "profile": "each layer's time",
    "layer-info": "the list of layers",
}
_export_options = section(
    "Exports",
    *(
        click.option(f"--export-{k}", metavar="FILE", help=f"Write {v}, as trtexec's JSON.")
        for k, v in _CONTENTS.items()
    ),
    click.option("--export-timeline", metavar="FILE", help="Write a trace that Perfetto opens."),
    *(click.option(f"--dump-{kind}", is_flag=True, help=f"Print {text}.") for kind, text in _CONTENTS.items()),
    click.option("--detailed-layers", is_flag=True, help="Layer info as objects, not names."),
)
_sweep_options = section(
    "Sweeps",
    list_option("--batch-sizes", metavar="N,...", help="Sweep these batch sizes."),
    click.option(
        "--input-shapes", "shapes", multiple=True, metavar="NAME:1x3xHxW,...", help="Sweep these; one point a use."
    ),
    list_option("--precisions", metavar="fp16,int8", help="Sweep these precisions."),
    click.option("--all-latencies", is_flag=True, help="Give every latency of each point."),
    click.option("--export-csv", metavar="FILE", help="The sweep's points, rewritten after each."),
    click.option("--export-json", metavar="FILE", help="Likewise, as JSON."),
)
_SWEEP = ("batch_sizes", "shapes", "precisions", "all_latencies", "export_csv", "export_json")


@click.command(cls=TrtexecCommand)
@click.argument("source", metavar="LOADABLE_OR_MODEL")
@click.option("-i", "--input", "inputs", multiple=True, metavar="[NAME:]FILE", help="Default: seeded random values.")
@timing_options
@device_options
@_export_options
@_sweep_options
@click.option("-o", "--output", metavar="OUT", help="Given a model, also save its loadable.")
@model_options
@target_options
@remote_option
@output_options
def command(source: str, inputs: tuple[str, ...], remote: str | None, as_json: bool, **options: Any) -> None:
    """Time a loadable. Given an ONNX model, build it first, or sweep its shapes and precisions.

    trtexec's spellings work too.
    """
    from dla_toolkit._util.values import from_keywords
    from dla_toolkit.bench.settings import Settings
    from dla_toolkit.loadable.bundle import is_loadable

    sweep = {name: options.pop(name) for name in _SWEEP}
    exports = {kind: path for kind in _EXPORTS if (path := options.pop(f"export_{kind}"))}
    dumps = [kind for kind in ("times", *_DUMPS) if options.pop(f"dump_{kind}")]
    detailed = options.pop("detailed_layers")
    _check_outputs(exports, sweep, [source, *inputs], options)
    timing = {name: options.pop(name) for name in Settings.__struct_fields__ if name in options}
    timing["profile"] = "profile" in (*exports, *dumps) or timing["separate_profile_run"]
    if not any(sweep.values()):
        result = _measure(source, inputs, from_keywords(Settings, timing), options, remote)
        _report(result, exports, dumps, detailed, as_json)
        if result.report.conditions.precision:  # A loadable with no manifest tells too little.
            print_next("estimate", source, carry=not is_loadable(source))
    elif inputs or exports or dumps or options.pop("output"):
        raise InputError(
            "A sweep takes no --input, --output, --dump-* or trtexec export. Use --export-csv or --export-json."
        )
    else:
        _sweep(source, timing, options, remote, as_json, **sweep)


def _check_outputs(exports: dict[str, str], sweep: dict[str, Any], read: list[Any], options: dict[str, Any]) -> None:
    from dla_toolkit._util import files
    from dla_toolkit.bench import exports as shapes
    from dla_toolkit.loadable.storage import check_outputs, files_of

    outputs = [output for kind, path in exports.items() for output in shapes.files_of(path, kind)]
    outputs += [(sweep["export_csv"], shapes.SWEEP_CSV), (sweep["export_json"], shapes.SWEEP_JSON)]
    others = [options[name] for name in ("scales", "calibration_data", "calibration_cache", "timing_cache")]
    built = files_of(files.as_path(options["output"], "output")) if options["output"] else []
    check_outputs(outputs, [*read, *others, *built])


def _measure(
    source: str, inputs: tuple[str, ...], settings: "Settings", build: dict[str, Any], remote: str | None
) -> "Benchmark":
    from dla_toolkit.bench.benchmark import input_names, measure
    from dla_toolkit.bench.builds import obtain_loadable, with_placeholder_scales
    from dla_toolkit.bench.remote_benchmark import input_names_on
    from dla_toolkit.loadable.bundle import is_loadable
    from dla_toolkit.remote.client import Remote

    build = with_placeholder_scales(source, build)
    with contextlib.nullcontext() if remote is None else Remote(remote) as board:
        loadable, _ = obtain_loadable(
            source, {**build, "remote": board} if board and not is_loadable(source) else build
        )
        data = None
        if inputs:
            names = input_names_on(board, loadable, settings) if board else input_names(loadable, settings)
            data = input_data(inputs, names)
        return measure(loadable, data, settings, board)


def _report(result: "Benchmark", exports: dict[str, str], dumps: list[str], detailed: bool, as_json: bool) -> None:
    from dla_toolkit.bench import exports as shapes
    from dla_toolkit.cli.bench_report import print_dump, print_report

    documents = {
        kind: shapes.layer_info(result, detailed=detailed) if kind == "layer_info" else getattr(shapes, kind)(result)
        for kind in (*exports, *dumps)
    }
    for kind, path in exports.items():
        shapes.write(path, kind, documents[kind], result)
    if as_json:
        print_json({**vars(result.report), **{kind: documents[kind] for kind in dumps}})
        return
    for kind in dumps:
        print_dump(kind, documents[kind])
    print_report(result.report)


def _sweep(source: str, timing: dict[str, Any], build: Any, remote: str | None, as_json: bool, **given: Any) -> None:
    from dla_toolkit import sweep
    from dla_toolkit._util import files, saving
    from dla_toolkit.bench.exports import SWEEP_CSV, SWEEP_JSON
    from dla_toolkit.bench.sweeps import points_csv
    from dla_toolkit.compiler.options import parse_shapes

    sizes = given["batch_sizes"] or []
    if not all(size.isdecimal() for size in sizes):
        raise InputError(f"--batch-sizes must be whole numbers; got {','.join(sizes)}.")
    writers = {given["export_csv"]: (points_csv, SWEEP_CSV), given["export_json"]: (files.to_json, SWEEP_JSON)}
    points = []
    for point in sweep(
        source,
        batch_sizes=[int(size) for size in sizes],
        shapes=[parse_shapes(text.split(",")) for text in given["shapes"]],
        precisions=given["precisions"] or (),
        build=build,
        keep_latencies=given["all_latencies"],
        remote=remote,
        **timing,
    ):
        points.append(point)
        click.echo(point.line(), err=as_json)
        for path in filter(None, writers):
            as_bytes, kind = writers[path]
            saving.write_file(path, as_bytes(points), kind)
    reports = [point.outcome.report for point in points if point.outcome.report]
    if as_json:
        print_json(points)
    elif reports and reports[0].conditions.note:
        print_text(reports[0].conditions.note)
    if not reports:
        raise SystemExit(MismatchError.exit_status)
