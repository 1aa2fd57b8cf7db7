"""The inspect command."""

import shlex
from pathlib import Path

import click

from dla_toolkit._util.text import bytes_text, printable, shape_text
from dla_toolkit.cli.command import Command, print_next
from dla_toolkit.cli.output import is_verbose, output_options, print_json, print_table, print_text
from dla_toolkit.loadable.inspection import PartReport, TensorReport, inspect_loadable
from dla_toolkit.loadable.manifest import Manifest

_FEW_LAYERS = 10
_DEVICE = {"dla": "DLA", "virtual": "the virtual DLA"}
_POOL = {"sram": "SRAM", "local_dram": "local DRAM", "global_dram": "global DRAM"}


@click.command("inspect", cls=Command)
@click.argument("loadable", type=click.Path())
@output_options
def command(loadable: str, as_json: bool) -> None:
    """Describe a loadable, or a split model's folder: tensors, memory pools, layers and manifest. Needs no board."""
    report = inspect_loadable(loadable)
    if as_json:
        print_json(report)
        return
    _print_part(report)
    if report.manifest:
        _print_manifest(report.manifest, Path(loadable).resolve().name)
    else:
        _print_line("No manifest: INT8 scales and the model's own shapes are not known.")
    if is_verbose():
        for part in report.parts:
            _print_line("")
            _print_part(part)
    elif report.parts:
        _print_line("Parts (tensors and layers with --verbose):")
        for part in report.parts:
            _print_line(f"  {_headline(part)}")
    print_next("verify", loadable)


def _headline(part: PartReport) -> str:
    kind = {"loadable": f"loadable {part.version}", "split": "split model", "host": "ONNX part"}[part.kind]
    device = _DEVICE[part.device] if part.device else "the host"
    return f"{part.file}: {kind} for {device}, {bytes_text(part.file_size)}"


def _print_part(part: PartReport) -> None:
    _print_line(_headline(part))
    rows = [_row("input", tensor) for tensor in part.inputs] + [_row("output", tensor) for tensor in part.outputs]
    print_table(["", "name", "shape", "type", "format", "bytes", "strides", "scale", "in the model"], rows)
    if part.pools:
        _print_line("Pools: " + ", ".join(f"{_POOL[pool]} {bytes_text(size)}" for pool, size in part.pools.items()))
    if part.layers and len(part.layers) > _FEW_LAYERS and not is_verbose():
        _print_line(f"Layers (names with --verbose): {len(part.layers)}")
    elif part.layers:
        _print_line(f"Layers ({len(part.layers)}):")
        print_text("\n".join(f"  {printable(layer)}" for layer in part.layers))


def _row(side: str, tensor: TensorReport) -> list[object]:
    return [
        side,
        tensor.name,
        shape_text(tensor.shape),
        tensor.dtype,
        tensor.format or "(host)",
        "" if tensor.size is None else tensor.size,
        ",".join(map(str, tensor.strides or ())).removesuffix(",0,0,0"),
        "" if tensor.scale is None else f"{tensor.scale:.6g}",
        "" if tensor.model_shape is None else f"{shape_text(tensor.model_shape)} {tensor.model_dtype}",
    ]


def _print_manifest(manifest: Manifest, name: str) -> None:
    build, interface = manifest.build, manifest.interface
    machine = {"JetPack": build.jetpack, "chip": build.chip, "L4T": build.l4t, "TensorRT": build.tensorrt}
    facts = ", ".join(f"{name} {value}" for name, value in machine.items() if value)
    _print_line(
        f"Built from {build.model or 'the sample'} in {build.precision} by dla_toolkit {build.toolkit} ({facts})"
    )
    _print_line(f"Command: {build.command} -o {shlex.quote(name)}")
    if interface.task:
        _print_line(f"Task: {interface.task}")
    if interface.preprocess:
        _print_line(f"Preprocessing: {interface.preprocess}")
    if interface.image_input:
        _print_line(f"The first input takes uint8 {interface.image_input} frames.")
    if interface.metadata:
        _print_line(f"Metadata (values with --json): {', '.join(interface.metadata)}")


def _print_line(text: str) -> None:
    """Prints one line. A line break in a name must not start a line of its own."""
    print_text(printable(text))
