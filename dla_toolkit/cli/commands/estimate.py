"""The estimate command."""

from pathlib import Path
from typing import Any

import click

import dla_toolkit
from dla_toolkit.cli.command import Command, print_next, print_next_build
from dla_toolkit.cli.options import model_options
from dla_toolkit.cli.output import is_verbose, output_options, print_result


@click.command(cls=Command)
@click.argument("model")
@click.option(
    "--module",
    metavar="NAME",
    help="agx-orin-64gb, agx-orin-32gb, orin-nx-16gb or orin-nx-8gb. [default: this board, else the first]",
)
@click.option("--power-mode", metavar="MODE", help="Such as 15W. [default: this board's, else MAXN]")
@click.option("--clock-mhz", type=float, metavar="MHZ", help="The DLA's clock, in place of the power mode's.")
@click.option("--parameters", metavar="FILE", help="What a board's own timing probes gave.")
@click.option("--all-layers", is_flag=True, help="List every layer, not only the slowest.")
@model_options
@output_options
def command(model: str, all_layers: bool, as_json: bool, **options: Any) -> None:
    """Estimate the DLA's time for MODEL: an ONNX file, a prepared folder or a loadable.

    Needs no board, and no calibration data even in INT8.
    """
    from dla_toolkit.compiler.estimating import is_built

    found = dla_toolkit.estimate(model, **options)
    print_result(as_json, found, found.text(None) if all_layers or is_verbose() else found.text())
    if is_built(Path(model)):
        print_next("bench", model)
    else:
        print_next_build(model)
