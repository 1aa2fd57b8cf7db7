"""Finds commands without importing them, and turns errors into a message and an exit status."""

import io
import json
import os
import sys
from importlib import import_module
from typing import Any

import click

from dla_toolkit import __version__
from dla_toolkit._util.options import spelt_as_flags
from dla_toolkit._util.text import printable
from dla_toolkit.errors import DlaError, MachineError

_SUMMARY = {
    "check": "Predict whether a model fits DLA.",
    "estimate": "Estimate a model's time on DLA. Needs no board.",
    "prepare": "Rewrite, split and quantize a model into plain ONNX parts.",
    "build-loadable": "Compile a model, or the built-in sample, into a loadable.",
    "run": "Run arrays or images through a loadable.",
    "verify": "Compare a loadable's results with a reference.",
    "inspect": "Describe a loadable. Needs no board.",
    "bench": "Time a loadable, or sweep a model's shapes and precisions.",
    "suite": "Build, verify and time a list of cases.",
    "doctor": "Say what this machine has and lacks.",
    "install-remote": "Install this copy of dla_toolkit on a board, for --remote.",
}
_COMPILING = ("check", "prepare", "build-loadable")
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def flag_names(command: click.Command) -> dict[str, str]:
    """For each keyword that takes a value, the name of its flag, such as `timeout` for `timeout_s`."""
    options = (each for each in command.params if isinstance(each, click.Option) and not each.is_flag)
    return {str(each.name): each.opts[-1].lstrip("-") for each in options}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUMMARY)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUMMARY:
            return None
        spelt = cmd_name.replace("-", "_")
        module, name = ("compile", spelt) if cmd_name in _COMPILING else (spelt, "command")
        command: click.Command = getattr(import_module(f"dla_toolkit.cli.commands.{module}"), name)
        command.help = command.help or _SUMMARY[cmd_name]
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        ctx.with_resource(spelt_as_flags(flag_names(command) if command else {}))
        return name, command, rest

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_SUMMARY.items()))

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # A name may have letters that the locale lacks.
        as_json = "--json" in ctx.args
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit.
            sys.exit(_PIPE_CLOSED)
        except OSError as error:
            message, status, as_json = str(error), MachineError.exit_status, False  # It may be stdout that failed.
        except DlaError as error:
            message, status = str(error), error.exit_status
        except MemoryError:
            message, status = "Out of memory. Try a smaller batch or input shape.", MachineError.exit_status
        except KeyboardInterrupt:
            message, status = "Interrupted.", _INTERRUPTED
        click.echo(f"error: {printable(message, keep_lines=True)}", err=True)
        if as_json:
            click.echo(json.dumps({"error": message, "exit_status": status}, indent=2))
        sys.exit(status)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="dla_toolkit")
def main() -> None:
    """Build and run models for the DLA cores of NVIDIA Jetson Orin.

    Exit status: 0 success, 1 the answer is no, 2 bad usage or input, 3 the machine lacks something or the device
    failed.
    """
    # With CUDA's default of 8 hardware queues, a stream that waits for the DLA may hold up others.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
