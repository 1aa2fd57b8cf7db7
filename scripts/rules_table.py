"""The docs' tables of rules. `python scripts/rules_table.py docs/rules.md` writes them there."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import get_args

from dla_toolkit.compiler.rules.layers import OPERATORS
from dla_toolkit.compiler.rules.limits import RULES
from dla_toolkit.compiler.rules.rule import Rule, Verdict
from dla_toolkit.compiler.rules.target import TENSORRT_OF_JETPACK, Chip, version_text
from dla_toolkit.loadable.layout import Precision

MARKER = "<!-- What follows is generated from dla_toolkit/compiler/rules. -->"


def updated(page: str) -> str:
    releases = [
        (version_text(jetpack), version_text(tensorrt) if tensorrt else "No DLA support")
        for jetpack, tensorrt in TENSORRT_OF_JETPACK.items()
    ]
    sections = [
        page.partition(MARKER)[0] + MARKER,
        "## Releases",
        _table(("From JetPack", "TensorRT"), releases),
        "## Supported operators",
        f"{', '.join(OPERATORS)}.",
        "## Firm rules",
        "The build stops, unless a rewrite fixes the layer or `--allow-host` can move it to the CPU.",
        _rules("no"),
        "## Uncertain rules",
        "Here the evidence is missing or conflicting, so the build continues with a warning.",
        _rules("uncertain"),
    ]
    return "\n\n".join(sections) + "\n"


def _rules(verdict: Verdict) -> str:
    rows = [(f"`{rule.code}`", _scope(rule), rule.text, rule.evidence) for rule in RULES if rule.verdict == verdict]
    return _table(("Code", "Applies to", "Rule", "Evidence"), rows)


def _scope(rule: Rule) -> str:
    only = [chip.title() for chip in rule.chips if rule.chips != get_args(Chip)]
    only += [precision.upper() for precision in rule.precisions if rule.precisions != get_args(Precision)]
    bounds = (("from", rule.since), ("before", rule.before))
    only += [f"TensorRT {word} {version_text(bound)}" for word, bound in bounds if bound]
    return f"{rule.layers} ({', '.join(only)})" if only else rule.layers


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")
