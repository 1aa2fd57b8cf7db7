"""What every command is: options in sections of its help, and a closing line with the next command to paste."""

import collections
import logging
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

log = logging.getLogger(__name__)

Callback = Callable[..., None]

_GIVEN = "dla_toolkit.given"
_SECTION = "dla_toolkit_section"


def section(title: str, *options: Callable[[Callback], Callback]) -> Callable[[Callback], Callback]:
    """Adds options, which --help lists under the title unless they have a section already."""

    def apply(callback: Callback) -> Callback:
        before = len(getattr(callback, "__click_params__", ()))
        for option in reversed(options):
            callback = option(callback)
        for parameter in vars(callback)["__click_params__"][before:]:
            vars(parameter).setdefault(_SECTION, title)
        return callback

    return apply


class Command(click.Command):
    """A command whose help has sections, and which remembers its options as they were typed."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_GIVEN] = self.make_parser(ctx).parse_args(list(args))[0]
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = collections.defaultdict(list)
        for parameter in self.params:
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections[vars(parameter).get(_SECTION, "Options")].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def _command_line(name: str, *arguments: object, carry: bool = False) -> str:
    """A command as the user calls this program. With `carry` it gets this one's options, where it has the same."""
    context = click.get_current_context()
    root, words = context.find_root(), [name, *map(str, arguments)]
    if carry:
        assert isinstance(root.command, click.Group)
        following = root.command.get_command(root, name)
        assert following
        words += _typed_options(context, {flag for each in following.params for flag in each.opts} - set(words))
    return f"{root.info_name} {shlex.join(words)}"


def print_next(name: str, *arguments: object, carry: bool = False) -> None:
    """Prints a command's closing line. It is a notice, so it goes to stderr, and --json leaves it out."""
    if not click.get_current_context().params.get("as_json"):
        log.info("Next: %s", _command_line(name, *arguments, carry=carry))


def print_next_there(name: str, *arguments: object) -> None:
    """Prints the closing line, for a next command that is to use the board that this one used."""
    remote = click.get_current_context().params["remote"]
    print_next(name, *arguments, *(["--remote", remote] if remote else []))


def print_next_build(model: str, *more: str) -> None:
    """Prints, as the closing line, the build of what this command has looked at, with the same options."""
    given = click.get_current_context().params
    has_scales = given.get("calibration_data") or given.get("calibration_cache")
    if given.get("precision") == "int8" and not has_scales and not Path(model).is_dir():
        more += ("--calibration-data", "YOUR_PICTURES")
    print_next("build-loadable", model, *more, "-o", f"{Path(model).resolve().stem}.dla", carry=True)


def _typed_options(context: click.Context, wanted: set[str]) -> Iterator[str]:
    given: dict[str, Any] = context.meta[_GIVEN]
    for option in context.command.params:
        if not (isinstance(option, click.Option) and wanted.issuperset(option.opts) and option.name != "output"):
            continue
        value = given.get(str(option.name))
        if option.is_flag and isinstance(value, bool):
            yield (option.opts if value else option.secondary_opts or option.opts)[-1]
        elif isinstance(value, str | list):
            for each in [value] if isinstance(value, str) else value:
                yield from (option.opts[-1], each)
