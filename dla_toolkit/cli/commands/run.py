"""The run command."""

from pathlib import Path
from typing import Any

import click

from dla_toolkit._util.text import device_text, shape_text
from dla_toolkit.cli.command import Command
from dla_toolkit.cli.options import (
    core_option,
    device_options,
    input_data,
    preprocess_options,
    take_preprocess,
)
from dla_toolkit.cli.output import output_options, print_result
from dla_toolkit.errors import InputError


@click.command(cls=Command)
@click.argument("loadable")
@click.option(
    "-i",
    "--input",
    "inputs",
    multiple=True,
    required=True,
    metavar="[NAME:]FILE",
    help="A .npy or .npz file, a picture, or a folder of either.",
)
@click.option("-o", "--output", required=True, metavar="OUT.npz", help="Where to write the outputs, by name.")
@click.option(
    "--check-values/--no-check-values",
    default=True,
    help="Refuse inputs with NaN or far out of range, and outputs that are not finite. On by default.",
)
@preprocess_options
@core_option
@device_options
@output_options
def command(loadable: str, inputs: tuple[str, ...], output: str, as_json: bool, **options: Any) -> None:
    from dla_toolkit import Context, run_loadable
    from dla_toolkit.loadable.storage import check_outputs
    from dla_toolkit.runtime.options import BY_NAME
    from dla_toolkit.runtime.run_files import RUN_FILE

    preprocess = take_preprocess(options)
    if output.lower().endswith(".npy"):
        raise InputError(f"The outputs are stored by name, which a .npy file cannot do. Give -o {output[:-4]}.npz.")
    check_outputs([(output, RUN_FILE)], [loadable, options["scales"], *inputs])
    with Context(loadable, **BY_NAME, **options) as context:
        data = input_data(inputs, [spec.name for spec in context.inputs])
        results = run_loadable(context, data, preprocess=preprocess)
    # The rows of one file, or of one file for each input, are in that file's own order.
    is_several_files = isinstance(data, list) and len(data) > 1
    results.save(output, with_names=is_several_files or (isinstance(data, str) and Path(data).is_dir()))
    outputs = [{"name": name, "shape": array.shape, "dtype": array.dtype.name} for name, array in results.items()]
    ran_on = {"device": context.device, "core": context.core, "mode": context.mode}
    shapes = ", ".join(f"{name} ({shape_text(array.shape)})" for name, array in results.items())
    text = f"Ran on {device_text(context.device, context.core, context.mode)}. Wrote {shapes} to {output}."
    print_result(as_json, {"output": output, **ran_on, "outputs": outputs, "names": results.names}, text)
