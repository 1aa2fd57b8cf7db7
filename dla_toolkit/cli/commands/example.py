"""The example command."""

from pathlib import Path

import click

from dla_toolkit.cli.command import Command, print_next
from dla_toolkit.cli.output import output_options, print_result

_CONTENTS = """\
best.onnx    a tiny detector of road signs, with a YOLO's head
  street.png   a picture to try it on
  photos/      pictures for calibration
  data.yaml    labelled pictures for evaluation, in images/ and labels/
model.onnx   a classifier of stripes, which needs --mean 0.5 --std 0.5
  test.png     a picture to try it on
  pictures/    pictures for calibration"""


@click.command(cls=Command)
@click.argument("folder", default="example")
@output_options
def command(folder: str, as_json: bool) -> None:
    """Write two small models and pictures for them into FOLDER, which is example by default."""
    from dla_toolkit.example import write_example

    write_example(folder)
    print_result(as_json, {"folder": folder}, f"Wrote two models and their pictures to {folder}:\n{_CONTENTS}")
    print_next("build-loadable", Path(folder, "best.onnx"), "--allow-host", "-o", "best.dla")
