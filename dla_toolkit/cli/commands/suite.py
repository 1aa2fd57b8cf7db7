"""The suite command."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dla_toolkit.cli.command import Command
from dla_toolkit.cli.options import list_option
from dla_toolkit.cli.output import output_options, print_json, print_table, print_text
from dla_toolkit.errors import InputError, MismatchError

if TYPE_CHECKING:
    from dla_toolkit.bench.suite.results import Results


@click.command(cls=Command)
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@click.option("-o", "--output", metavar="FILE", help="Results as JSON. [default: FILE's name + .results.json]")
@click.option("--junit", metavar="FILE", help="Results as JUnit XML.")
@click.option("--model", default="", metavar="REGEX", help="Only cases whose name matches.")
@click.option("--mode", default="", metavar="REGEX", help="Only run modes that match.")
@list_option("--device", "devices", metavar="NAME", help="Only these devices or groups.")
@list_option("--architecture", "architectures", metavar="NAME", help="Only devices of these architectures.")
@list_option("--tag", "tags", metavar="TAG", help="Only cases with all of these tags.")
@click.option("--shard", metavar="I/N", help="Only the Ith of N stable shares, from 1.")
@click.option("--list", "only_list", is_flag=True, help="Show the chosen cases, and run nothing.")
@click.option("--merge", is_flag=True, help="The files are results: join them, and run nothing.")
@click.option("--baseline", metavar="FILE", help="Earlier results. A slower case fails.")
@click.option(
    "--max-regression",
    type=click.FloatRange(0),
    default=10.0,
    metavar="PERCENT",
    help="How much slower than the baseline a case may be. [default: 10]",
)
@click.option("--cache", metavar="DIR", help="For builds and downloads. [default: ~/.cache/dla_toolkit/suite]")
@click.option("--restart", is_flag=True, help="Do not resume an interrupted run.")
@list_option("--remote", metavar="[DEVICE=]DESTINATION", help="Share the cases among these machines, through your ssh.")
@output_options
def command(
    paths: tuple[str, ...],
    output: str | None,
    junit: str | None,
    only_list: bool,
    merge: bool,
    baseline: str | None,
    max_regression: float,
    cache: str | None,
    restart: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """Build, verify and time the cases of a TOML or JSON file."""
    from dla_toolkit import list_suite, merge_results, run_suite
    from dla_toolkit._util import files, saving
    from dla_toolkit.bench.suite.results import JUNIT_FILE, RESULTS_FILE, Results
    from dla_toolkit.loadable.storage import check_outputs

    if len(paths) > 1 and not merge:
        raise InputError("Give one suite file, or --merge with results files.")
    if merge and filters["remote"]:
        raise InputError("--merge runs nothing, so it takes no --remote.")
    if only_list:
        _print_runs(list_suite(paths[0], **filters), as_json)
        return
    output = output or (None if merge else f"{Path(paths[0]).stem}.results.json")
    check_outputs([(output, RESULTS_FILE), (junit, JUNIT_FILE)], [*paths, baseline])
    before = Results.read(baseline) if baseline else None
    results = merge_results(paths) if merge else run_suite(paths[0], output, cache=cache, restart=restart, **filters)
    if before:
        results = results.against(before, max_regression)
    if output:
        saving.write_file(output, files.to_json(results), RESULTS_FILE)
    if junit:
        saving.write_file(junit, results.junit(), JUNIT_FILE)
    if as_json:
        print_json(results)
    else:
        _print_results(results)
    if not results.passed:
        raise SystemExit(MismatchError.exit_status)


def _print_runs(runs: list[Any], as_json: bool) -> None:
    if as_json:
        print_json([{"id": run.id, "architecture": run.device.architecture, "tags": run.case.tags} for run in runs])
    else:
        print_table(
            ["case", "architecture", "tags"], [[r.id, r.device.architecture, ",".join(r.case.tags)] for r in runs]
        )


def _print_results(results: "Results") -> None:
    rows = []
    notes: dict[str, str | None] = {}
    for case in results.cases:
        report = case.outcome.report
        figures = ["", "", ""]
        if report:
            latency, rate = report.summary.latency_ms.median, report.throughput.submissions_per_s
            figures = [report.device, f"{latency:.4g} ms", f"{rate:.4g}/s"]
            notes["device"] = report.conditions.note or notes.get("device")
        rows.append([case.id, case.outcome.status, *figures])
        notes[case.id] = case.outcome.message and f"{case.id}: {case.outcome.message}"
    print_table(["case", "status", "device", "median latency", "throughput"], rows)
    for note in filter(None, notes.values()):
        print_text(note)
