"""The commands that run the compiler, each further than the last: check, prepare and build-loadable."""

import sys
from pathlib import Path
from typing import Any

import click

import dla_toolkit
from dla_toolkit._util.options import PYTHON_ONLY
from dla_toolkit._util.text import bytes_text
from dla_toolkit.cli.command import Command, print_next, print_next_build, print_next_there
from dla_toolkit.cli.options import model_options, remote_option, target_options
from dla_toolkit.cli.output import is_verbose, output_options, print_result
from dla_toolkit.cli.trtexec import TrtexecCommand
from dla_toolkit.errors import DoesNotFitError, InputError


@click.command(cls=Command)
@click.argument("model")
@click.option("--as-is", is_flag=True, help="Judge the layers as exported, without our rewrites.")
@model_options
@output_options
def check(model: str, as_is: bool, as_json: bool, **options: Any) -> None:
    report = dla_toolkit.check(model, as_is=as_is, **options)
    has_more = not is_verbose() and bool(report.findings or report.rewrites)
    more = "\n\nFor every layer and rewrite, give --verbose." * has_more
    print_result(as_json, report, report.text(verbose=is_verbose()) + more)
    if report.fits_with_host and (report or not as_is):
        print_next_build(model, *["--allow-host"] * (not report))
    if not report:
        sys.exit(DoesNotFitError.exit_status)


@click.command(cls=Command)
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="DIR", help="The folder to write.")
@model_options
@output_options
def prepare(model: str, output: str, as_json: bool, **options: Any) -> None:
    from dla_toolkit._util.files import read_json
    from dla_toolkit.compiler.prepared import PLAN

    folder = dla_toolkit.prepare(model, output, **options)
    plan = read_json(folder / PLAN, "plan", dict[str, Any])
    written = ", ".join(part["file"] for part in plan["parts"])
    print_result(as_json, {"output": str(folder), **plan}, f"Wrote {folder}: {written} and {PLAN}.")
    print_next("build-loadable", folder, "-o", f"{Path(model).stem}.dla")


def _refuse_python_only(_context: click.Context, _option: click.Parameter, names: tuple[str, ...]) -> None:
    if names:
        raise InputError(
            f"The loadable was built in Python, with {', '.join(names)} in memory, so no command can build the same. "
            f"Call build_loadable again; or, to build from files, name them and drop {PYTHON_ONLY}."
        )


@click.command("build-loadable", cls=TrtexecCommand)
@click.argument("model", required=False)
@click.option("-o", "--output", required=True, metavar="OUT", help="The loadable to write; a folder if split.")
@click.option(PYTHON_ONLY, multiple=True, hidden=True, expose_value=False, callback=_refuse_python_only)
@model_options
@target_options
@remote_option
@output_options
def build_loadable(model: str | None, output: str, as_json: bool, **options: Any) -> None:
    """Compile MODEL, an ONNX file or a folder from prepare, into a loadable.

    With no MODEL, builds the sample: output = inputA + inputB. trtexec's spellings work too.
    """
    loadable = dla_toolkit.build_loadable(model, output=output, **options)
    assert loadable.manifest
    build, size = loadable.manifest.build, sum(map(len, loadable.contents))
    device = "the virtual DLA" if build.target == "virtual" else f"DLA, by TensorRT {build.tensorrt}"
    parts = f", a folder of {len(loadable.contents)} parts" if loadable.is_split else ""
    text = f"Wrote {output} for {device}: {build.precision.upper()}{parts}, {bytes_text(size)}."
    text += "".join(f"\nSince TensorRT refuses the first form, it has {each}." for each in build.workarounds)
    print_result(as_json, {"output": output, "target": build.target, "size": size, "manifest": loadable.manifest}, text)
    print_next_there("verify", output)
