"""The form of a rule, and of a finding that a node breaks it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import onnx_ir as ir

from dla_toolkit._util.options import option
from dla_toolkit.compiler.ir.query import origins
from dla_toolkit.compiler.rules.target import Chip, Target, Version
from dla_toolkit.loadable.layout import Precision

Verdict = Literal["yes", "uncertain", "no"]


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    everything: list[Verdict] = ["yes", *verdicts]
    return max(everything, key=get_args(Verdict).index)


@dataclass(frozen=True)
class Finding:
    """A rule that one of the user's nodes breaks. `remedy` is what the user could change; `action`, what we will do."""

    node: str
    op: str
    rule: str
    verdict: Verdict
    message: str
    found: str
    limit: str
    remedy: str
    action: str = ""


@dataclass(frozen=True, eq=False)
class Rule:
    """One of DLA's constraints. `verdict` is the answer for a layer that breaks it.

    It holds for TensorRT from `since` up to `before`. `remedy` names an option by its keyword, as in `{outputs}`.
    """

    code: str
    layers: str
    demand: str
    remedy: str
    evidence: str
    verdict: Verdict = "no"
    chips: tuple[Chip, ...] = get_args(Chip)
    precisions: tuple[Precision, ...] = get_args(Precision)
    since: Version = ()
    before: Version | None = None

    @property
    def text(self) -> str:
        return self.demand

    def holds_for(self, target: Target, precision: Precision) -> bool:
        in_time = self.since <= target.tensorrt and (self.before is None or target.tensorrt < self.before)
        return in_time and target.chip in self.chips and precision in self.precisions

    def finding(self, node: ir.Node | None, found: str) -> Finding:
        name, op = ("", "") if node is None else (origins(node)[0], node.op_type)
        remedy = re.sub(r"\{(\w+)\}", lambda keyword: option(keyword[1]), self.remedy)
        return Finding(name, op, self.code, self.verdict, f"{found}; {self.text}", found, self.text, remedy)


class Violation(NamedTuple):
    """A broken rule, with the value found. It counts only where the rule holds for the target."""

    rule: Rule
    found: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Limit(Rule):
    """A range of whole numbers, ends included. `demand` has `{range}`, `{low}` or `{high}` where it is to be named."""

    low: int = 1
    high: int

    @property
    def text(self) -> str:
        return self.demand.format(range=f"{self.low} to {self.high}", low=self.low, high=self.high)

    def __contains__(self, number: float) -> bool:
        return self.low <= number <= self.high

    def check(self, what: str, *numbers: int) -> Iterator[Violation]:
        if not all(number in self for number in numbers):
            yield Violation(self, f"{what} {'x'.join(map(str, numbers))}")
