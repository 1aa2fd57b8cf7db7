"""Small pieces of wording that messages and reports share."""

import html
import math
from collections.abc import Iterable, Sequence


def printable(text: str, *, keep_lines: bool = False) -> str:
    """Spell out control characters, so that a name from a user's file cannot drive the terminal."""
    unprintable = (c for c in set(text) if not (c.isprintable() or (keep_lines and c == "\n")))
    return text.translate({ord(c): ascii(c)[1:-1] for c in unprintable})


def shape_text(shape: Iterable[int | None]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"


def bytes_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def names_text(names: Iterable[str], most: int = 5) -> str:
    """The first few names, quoted, and a count of the rest."""
    names = list(names)
    shown = ", ".join(map(repr, names[:most]))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def device_text(device: str, core: object, mode: str) -> str:
    name = "the virtual DLA (a simulation on this CPU)" if device == "virtual" else "the DLA"
    return f"{name}, core {core}, in {mode} mode"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def decibels_text(value: float | None) -> str:
    """An SQNR for a table's cell, which is empty for None."""
    return "" if value is None else "exact" if value == math.inf else f"{value:.1f} dB"


def html_text(text: str) -> str:
    """A user's text as it may stand in a page."""
    return html.escape(printable(text))


def html_table(rows: Sequence[Sequence[str]], drawings: Sequence[str] = ()) -> str:
    """A table of text whose first row is its header. `drawings` is the markup of a last column."""
    lines = []
    for number, row in enumerate(rows):
        tag, cells = "td" if number else "th", [*map(html_text, row), *drawings[number : number + 1]]
        lines.append("<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>\n")
    return f"<table>\n{''.join(lines)}</table>" if rows else ""
