"""The verify command."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from dla_toolkit._util.text import decibels_text, device_text, plural
from dla_toolkit.cli.command import Command, print_next_there
from dla_toolkit.cli.options import core_option, device_options, preprocess_options, remote_option, take_preprocess
from dla_toolkit.cli.output import is_verbose, output_options, print_json, print_table, print_text
from dla_toolkit.errors import MismatchError

if TYPE_CHECKING:
    from dla_toolkit.verify.comparison import TensorResult
    from dla_toolkit.verify.layers import LayerReport
    from dla_toolkit.verify.verification import Verification

_MOST_TENSORS = 4
_MOST_ROWS = (10, 3)
_LEGEND = (
    "SQNR is the signal-to-noise ratio against the reference, so higher is closer. A pass means that the device\n"
    "computes what was built. Whether that is accurate enough for your task is for `evaluate` to say."
)
_MAIN_COLUMNS = {"SQNR": "sqnr_db", "needs": "required_db"}
_COLUMNS = {
    **_MAIN_COLUMNS,
    "worst sample": "worst_sample_db",
    "worst slice": "worst_slice_db",
    "plain SQNR": "plain_sqnr_db",
    "simulation": "simulation_sqnr_db",
    "device vs simulation": "device_vs_simulation_db",
}


@click.command(cls=Command)
@click.argument("loadable")
@click.option("--model", metavar="MODEL", help="The float ONNX model to compare with.")
@click.option("--data", metavar="PATH", help="Your inputs: .npy, .npz, a picture, or a folder of either.")
@click.option("--prepared", metavar="DIR", help="The folder it was built from, to simulate your data too.")
@click.option("--min-sqnr", type=float, metavar="DB", help="The pass threshold. Default: from the build's simulation.")
@click.option("--layers", is_flag=True, help="Rank an INT8 build's layers by their share of the error.")
@click.option("--html", metavar="FILE", help="Write the report of --layers as one page with plots.")
@preprocess_options
@core_option
@device_options
@remote_option
@output_options
def command(loadable: str, layers: bool, html: str | None, as_json: bool, **options: Any) -> None:
    """Compare a loadable with NumPy (the sample), the examples stored at build time, or the ONNX model."""
    from dla_toolkit import verify_loadable
    from dla_toolkit._util import saving
    from dla_toolkit.loadable.storage import check_outputs

    preprocess = take_preprocess(options)
    page = saving.Kind.marked("report", b"<!DOCTYPE html>", b"Content-Security-Policy", b"<title>INT8 error: ")
    check_outputs([(html, page)], [loadable, *(options[name] for name in ("model", "data", "prepared", "scales"))])
    result = verify_loadable(loadable, preprocess=preprocess, **options)
    report = None
    if layers or html:
        from dla_toolkit import explain_layers

        report = explain_layers(loadable, options["model"], options["data"], preprocess=preprocess)
        if html:
            saving.write_file(html, report.html().encode(), page)
    if as_json:
        print_json({**vars(result), "layers": report})
    else:
        _print(result)
        if report:
            _print_layers(report, html)
    if not result.passed:
        raise SystemExit(MismatchError.exit_status)
    print_next_there("bench", loadable)


def _print(result: "Verification") -> None:
    print_text(f"{'PASS' if result.passed else 'FAIL'} on {device_text(result.device, result.core, result.mode)}.")
    if result.build_fault:
        print_text(f"The build itself is broken: {result.build_fault}.")
    for check in result.checks:
        print_text(f"Against {check.reference}, on {check.inputs} ({check.samples}):")
        _print_tensors(check.tensors, result.outputs)
    if any(tensor.sqnr_db != math.inf for check in result.checks for tensor in check.tensors):
        print_text(_LEGEND)


def _print_tensors(tensors: Sequence["TensorResult"], outputs: Sequence[str]) -> None:
    """Prints the failures and the model's own outputs, or what stands for those, or with --verbose all."""
    shown, columns = tensors, _COLUMNS
    if not is_verbose():
        are_judged = all(tensor.verdict != "not judged" for tensor in tensors)
        telling = [each for each in tensors if not are_judged or each.name in outputs or each.verdict == "fail"]
        chosen = sorted(telling or tensors, key=lambda tensor: tensor.verdict == "fail")[-_MOST_TENSORS:]
        shown, columns = [tensor for tensor in tensors if tensor in chosen], _MAIN_COLUMNS
    columns = {title: field for title, field in columns.items() if any(getattr(t, field) is not None for t in shown)}
    rows = [[t.name, t.verdict, *(decibels_text(getattr(t, field)) for field in columns.values())] for t in shown]
    print_table(["tensor", "verdict", *columns], rows)
    if rest := [tensor for tensor in tensors if tensor not in shown]:
        failed = sum(tensor.verdict == "fail" for tensor in rest)
        print_text(f"--verbose lists {plural(len(rest), 'more tensor')}, of which {failed or 'none'} failed.")
    for tensor in shown:
        if tensor.explanation:
            print_text(f"{tensor.name}: {tensor.verdict}: {tensor.explanation}.")


def _print_layers(report: "LayerReport", html: str | None) -> None:
    for (title, header, rows), most in zip(report.tables(), _MOST_ROWS, strict=True):
        print_text(f"\n{title}:")
        print_table(header, rows if is_verbose() else rows[:most])
    if worst := report.worst:
        print_text(f"\nTo keep {worst.name} in FP16, build with {report.pins_option()}")
    print_text(f"Wrote {html}, which has every layer." if html else "--html FILE and --verbose give every layer.")
