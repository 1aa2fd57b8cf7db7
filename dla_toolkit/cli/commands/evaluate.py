"""The evaluate command."""

import textwrap
from typing import Any

import click

import dla_toolkit
from dla_toolkit.cli.command import Command, print_next, print_next_there
from dla_toolkit.cli.options import (
    core_option,
    device_options,
    iou_option,
    names_option,
    preprocess_options,
    remote_option,
    take_preprocess,
    task_option,
)
from dla_toolkit.cli.output import output_options, print_json, print_table, print_text
from dla_toolkit.errors import MismatchError

_WIDTH = 100


@click.command(cls=Command)
@click.argument("loadable")
@click.option("--model", required=True, metavar="MODEL", help="The float ONNX model to compare with.")
@click.option(
    "--data", required=True, metavar="PATH", help="Pictures or arrays that calibration did not see, or a data.yaml."
)
@click.option("--labels", metavar="PATH", help="A YOLO folder, COCO JSON, class folders, or a folder of masks.")
@names_option
@task_option
@click.option("--confidence", type=float, default=0.25, help="A detector's working threshold. [default: 0.25]")
@iou_option
@click.option("--max-drop", type=float, metavar="POINTS", help="Exit with 1 unless the loss is surely within this.")
@click.option("--html", metavar="FILE", help="Write one page of the pictures that changed most.")
@remote_option
@preprocess_options
@core_option
@device_options
@output_options
def command(loadable: str, as_json: bool, **options: Any) -> None:
    """Score LOADABLE beside the float model on your pictures: by labels if you have any, and else by agreement."""
    result = dla_toolkit.evaluate_loadable(loadable, preprocess=take_preprocess(options), **options)
    if as_json:
        print_json(result)
    else:
        for text, table in result.sections():
            print_text(textwrap.fill(text, _WIDTH, break_on_hyphens=False))
            if table:
                print_table(table[0], table[1:])
                print_text("")
        if options["html"]:
            print_text(f"The pictures that changed most are in {options['html']}.")
    if result:
        print_next_there("bench", loadable)
    elif options["html"]:  # Is it the build that loses, or the device?
        print_next_there("verify", loadable, "--model", options["model"])
    else:
        print_next("evaluate", loadable, "--html", "changes.html", carry=True)
    if options["max_drop"] is not None and not result:
        raise SystemExit(MismatchError.exit_status)
