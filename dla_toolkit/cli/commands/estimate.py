"""The estimate command."""

from typing import Any

import click

import dla_toolkit
from dla_toolkit.cli.command import Command
from dla_toolkit.cli.options import model_options
from dla_toolkit.cli.output import output_options, print_result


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
    found = dla_toolkit.estimate(model, **options)
    print_result(as_json, found, found.text(None) if all_layers else found.text())
