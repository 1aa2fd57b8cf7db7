"""What every command prints with: results on stdout, notices on stderr."""

import functools
import logging
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from dla_toolkit._util.text import printable
from dla_toolkit.cli.command import Callback, section


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        # A progress bar replaces sys.stderr so as to keep lines above itself, and click's own err=True goes round that.
        click.echo(label + printable(record.getMessage(), keep_lines=True), file=sys.stderr)


def output_options(command: Callback) -> Callback:
    """Adds --verbose, --log-level, and --json, which the command receives as `as_json`."""

    @section(
        "Output",
        click.option("--json", "as_json", is_flag=True, help="Print one JSON document on stdout."),
        click.option("-v", "--verbose", is_flag=True, help="Give every detail."),
        click.option(
            "--log-level",
            type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
            default="info",
            metavar="LEVEL",
            help="How much to say on stderr: debug, info, warning or error.",
        ),
    )
    @functools.wraps(command)
    def with_logging(*arguments: Any, verbose: bool, log_level: str, **options: Any) -> None:
        logger = logging.getLogger("dla_toolkit")
        handler, level = _Notices(), logger.level
        logger.addHandler(handler)
        logger.setLevel("DEBUG" if verbose else log_level.upper())
        try:
            command(*arguments, **options)
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)

    return with_logging


def is_verbose() -> bool:
    return logging.getLogger("dla_toolkit").isEnabledFor(logging.DEBUG)


def print_json(document: Any) -> None:
    from dla_toolkit._util.files import to_json

    click.echo(to_json(document), nl=False)


def print_text(text: str) -> None:
    click.echo(printable(text, keep_lines=True))


def print_result(as_json: bool, document: Any, text: str) -> None:
    if as_json:
        print_json(document)
    else:
        print_text(text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(title, overflow="fold") for title in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # Scripts read piped output line by line.
    with console.capture() as captured:  # On a closed pipe Rich would exit with 1, which means "no".
        console.print(table)
    click.echo(captured.get(), nl=False)
