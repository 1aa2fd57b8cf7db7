"""Runs the command line in this process."""

import json
from pathlib import Path

from click.testing import CliRunner

from dla_toolkit.cli import main


def toolkit(*arguments, status=0):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def toolkit_json(*arguments, status=0):
    return json.loads(toolkit(*arguments, "--json", status=status).stdout)


def refusal(*arguments, status=2):
    """The message with which a command fails."""
    return toolkit(*arguments, status=status).stderr


def every_file():
    """The content of each file under the working directory, to show that a command changed none."""
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
