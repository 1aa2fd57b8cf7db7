"""The install-remote command."""

import click

import dla_toolkit
from dla_toolkit.cli.command import Command, print_next
from dla_toolkit.cli.output import output_options, print_result


@click.command("install-remote", cls=Command)
@click.argument("destination")
@output_options
def command(destination: str, as_json: bool) -> None:
    """Install this copy of dla_toolkit on the machine that `ssh DESTINATION` reaches, for --remote.

    It needs no root, and changes only ~/.local/share/dla_toolkit there. pip fetches the dependencies.
    """
    python = dla_toolkit.install_remote(destination)
    print_result(as_json, {"destination": destination, "python": python}, f"Installed on {destination}: {python}")
    print_next("doctor", "--remote", destination)
