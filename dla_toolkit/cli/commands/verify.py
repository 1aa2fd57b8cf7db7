"""The verify command."""

import math
from typing import TYPE_CHECKING, Any

import click

from dla_toolkit._util.text import device_text
from dla_toolkit.cli.command import Command
from dla_toolkit.cli.options import core_option, device_options, preprocess_options, remote_option, take_preprocess
from dla_toolkit.cli.output import output_options, print_json, print_table, print_text
from dla_toolkit.errors import MismatchError

if TYPE_CHECKING:
    from dla_toolkit.verify.verification import Verification

_COLUMNS = {
    "SQNR": "sqnr_db",
    "needs": "required_db",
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
@click.option("--min-sqnr", type=float, metavar="DB", help="The bar. Default: from the build's simulation.")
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
    from dla_toolkit._util import files
    from dla_toolkit.loadable.bundle import check_outputs

    preprocess = take_preprocess(options)
    page = files.Kind.marked("report", b"<!DOCTYPE html>", b"Content-Security-Policy", b"<title>INT8 error: ")
    check_outputs([(html, page)], [loadable, *(options[name] for name in ("model", "data", "prepared", "scales"))])
    result = verify_loadable(loadable, preprocess=preprocess, **options)
    report = None
    if layers or html:
        from dla_toolkit import explain_layers

        report = explain_layers(loadable, options["model"], options["data"], preprocess=preprocess)
        if html:
            files.write_file(html, report.html().encode(), page)
    if as_json:
        print_json({**vars(result), "layers": report})
    else:
        for title, header, rows in report.tables() if report else ():
            print_text(f"{title}:")
            print_table(header, rows)
            print_text("")
        _print(result)
    if not result.passed:
        raise SystemExit(MismatchError.exit_status)


def _print(result: "Verification") -> None:
    for check in result.checks:
        print_text(f"Against {check.reference}, on {check.inputs} ({check.samples}):")
        columns = {
            title: field
            for title, field in _COLUMNS.items()
            if any(getattr(tensor, field) is not None for tensor in check.tensors)
        }
        rows = [
            [t.name, t.verdict, *(_decibels(getattr(t, field)) for field in columns.values())] for t in check.tensors
        ]
        print_table(["tensor", "verdict", *columns], rows)
        for tensor in check.tensors:
            if tensor.explanation:
                print_text(f"{tensor.name}: {tensor.verdict}: {tensor.explanation}.")
    if result.build_fault:
        print_text(f"The build itself is broken: {result.build_fault}.")
    print_text(f"{'PASS' if result.passed else 'FAIL'} on {device_text(result.device, result.core, result.mode)}.")


def _decibels(value: float | None) -> str:
    return "" if value is None else "exact" if value == math.inf else f"{value:.1f} dB"
