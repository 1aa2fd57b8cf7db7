"""The machine's files, beneath a root that can be replaced, for this process and its children."""

import glob
import os
from pathlib import Path

ROOT_VARIABLE = "DLA_TOOLKIT_ROOT"


def find(*patterns: str) -> list[Path]:
    """What matches the absolute glob patterns, in their order."""
    root = glob.escape(os.environ.get(ROOT_VARIABLE, ""))
    return [Path(found) for pattern in patterns for found in sorted(glob.glob(root + pattern))]  # noqa: PTH207


def read(*patterns: str) -> str:
    """The first matching file that says anything."""
    return next(filter(None, map(text_of, find(*patterns))), "")


def text_of(path: Path) -> str:
    """A file's text, or nothing if it is unreadable, as many of the kernel's are to some users and containers."""
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip("\0 \n")
    except OSError:
        return ""
