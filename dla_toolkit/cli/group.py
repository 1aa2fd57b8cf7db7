"""Finds commands without importing them, and turns errors into a message and an exit status."""

import io
import itertools
import json
import os
import sys
from importlib import import_module
from typing import Any, NamedTuple

import click

from dla_toolkit import __version__
from dla_toolkit._util.options import spelt_as_flags
from dla_toolkit._util.text import printable
from dla_toolkit.errors import DlaError, MachineError


class _Entry(NamedTuple):
    """A command's place in the help, its summary, and the arguments of an example."""

    group: str
    summary: str
    example: str


_ASK, _BUILD, _RUN, _MACHINE = "Before building", "Building", "With a loadable", "The board"
_INT8 = "--precision int8 --calibration-data photos/"
_ENTRIES = {
    "example": _Entry(_ASK, "Write small models and pictures to try.", "example"),
    "check": _Entry(_ASK, "Say whether a model fits DLA.", "yolov8n.onnx --allow-host"),
    "estimate": _Entry(_ASK, "Estimate its time on DLA.", "yolov8n.onnx --allow-host --precision int8"),
    "build-loadable": _Entry(_BUILD, "Compile a model into a loadable.", f"yolov8n.onnx --allow-host {_INT8} -o y.dla"),
    "prepare": _Entry(_BUILD, "Do all of a build that needs no board.", f"yolov8n.onnx --allow-host {_INT8} -o ready"),
    "predict": _Entry(_RUN, "Draw what it finds in pictures or a video.", "y.dla street.mp4 -o found"),
    "run": _Entry(_RUN, "Run arrays or pictures, and save the raw outputs.", "y.dla -i photos/ -o outputs.npz"),
    "evaluate": _Entry(_RUN, "Score it beside the float model.", "y.dla --model yolov8n.onnx --data photos/"),
    "verify": _Entry(_RUN, "Check that this device computes it properly.", "y.dla"),
    "bench": _Entry(_RUN, "Time it, or sweep a model's shapes and precisions.", "y.dla --core all"),
    "inspect": _Entry(_RUN, "Describe its tensors and how it was built.", "y.dla"),
    "doctor": _Entry(_MACHINE, "Say what this machine has and lacks.", "--remote orin"),
    "install-remote": _Entry(_MACHINE, "Install this copy of dla_toolkit on a board, for --remote.", "orin"),
    "suite": _Entry(_MACHINE, "Build, verify and time a list of cases.", "cases.toml --junit results.xml"),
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
        return list(_ENTRIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _ENTRIES:
            return None
        spelt = cmd_name.replace("-", "_")
        module, name = ("compile", spelt) if cmd_name in _COMPILING else (spelt, "command")
        command: click.Command = getattr(import_module(f"dla_toolkit.cli.commands.{module}"), name)
        command.help = command.help or _ENTRIES[cmd_name].summary
        command.epilog = f"\b\nExample:\n  dla-toolkit {cmd_name} {_ENTRIES[cmd_name].example}"
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        ctx.with_resource(spelt_as_flags(flag_names(command) if command else {}))
        return name, command, rest

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _ENTRIES))
        for group, entries in itertools.groupby(_ENTRIES.items(), key=lambda item: item[1].group):
            with formatter.section(group):
                formatter.write_dl([(name.ljust(width), entry.summary) for name, entry in entries])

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
        except ModuleNotFoundError as error:  # An install that only runs models has few of our dependencies.
            message = f"This command needs a package that is missing: {error}. Install dla_toolkit without --no-deps."
            status = MachineError.exit_status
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

    Exit status: 0 success; 1 the model does not fit, or a check failed; 2 bad usage or input; 3 the machine lacks
    something, or the device failed.
    """
    # With CUDA's default of 8 hardware queues, a stream that waits for the DLA may hold up others.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
