"""Looks for a form of one DLA part that TensorRT builds, and failing that for the piece at fault."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from dla_toolkit import remote
from dla_toolkit._util.text import names_text
from dla_toolkit.compiler import sample
from dla_toolkit.compiler.backends import base
from dla_toolkit.compiler.backends.tensorrt import BuilderError
from dla_toolkit.compiler.ir import query
from dla_toolkit.compiler.ir.query import name_of
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.partition.subgraphs import Nodes
from dla_toolkit.compiler.retry.bisection import smallest_failing
from dla_toolkit.compiler.retry.forms import (
    BLOCKED_IO,
    LINEAR_IO,
    SMALLER_POOLS,
    Choice,
    Form,
    SecondForms,
    Variant,
    adding,
    in_order,
)
from dla_toolkit.compiler.retry.open_part import OpenPart
from dla_toolkit.errors import MachineError

log = logging.getLogger(__name__)

MOST_BUILDS = 12
"""Of the whole part, its first form included."""
MOST_PIECES = 96
"""Builds of pieces of it."""

FIRST_FORM: Choice = frozenset()
_SETTINGS = [
    *(frozenset([form]) for form in (SMALLER_POOLS, BLOCKED_IO, LINEAR_IO)),
    *(frozenset([form, SMALLER_POOLS]) for form in (BLOCKED_IO, LINEAR_IO)),
]


@dataclass(eq=False)
class PartBuild:
    """One build of the whole part: a loadable, or an error."""

    choice: Choice
    variant: Variant
    result: bytes | BuilderError

    @property
    def is_built(self) -> bool:
        return isinstance(self.result, bytes)

    @property
    def error(self) -> BuilderError:
        assert isinstance(self.result, BuilderError)
        return self.result

    @cached_property
    def opened(self) -> OpenPart:
        return OpenPart.of(self.variant.part)

    @cached_property
    def named(self) -> Nodes:
        """The layers that the log blames."""
        names = {layer for cause in self.error.causes if cause.is_error for layer in cause.layers}
        return tuple(node for node in self.opened.graph if name_of(node) in names)


class Search:
    """The builds of one part. `build` raises what a backend does, and `forms` is called only if need be."""

    def __init__(self, first: Variant, build: Callable[[Variant], bytes], forms: Callable[[], SecondForms]) -> None:
        self._first, self._build, self._make_forms = first, build, forms
        self.attempts: dict[Choice, PartBuild] = {}
        self.pieces_built = 0
        self.piece: Nodes = ()
        """After a search that failed, the layers at fault, of the attempt that it returned."""
        self._failures: dict[tuple[PartBuild, Nodes], bool] = {}
        self._has_built_a_piece = False

    @cached_property
    def forms(self) -> SecondForms:
        return self._make_forms()

    @property
    def is_exhausted(self) -> bool:
        return self.pieces_built >= MOST_PIECES

    def run(self, remembered: Choice) -> PartBuild:
        """The attempt that built, or else the one that came furthest."""
        if remembered and (useful := remembered.intersection(self.forms.layers)) and self._attempt(useful).is_built:
            return self.attempts[useful]
        attempt = self._follow_log(FIRST_FORM)
        if not attempt.is_built and not attempt.named:
            guesses = (self._follow_log(choice) for choice in self._guesses(attempt) if self._may_try(choice))
            attempt = next((guess for guess in guesses if guess.is_built), attempt)
        # Where several things are wrong at once, bisection says what the log did not, one thing at a time.
        while not attempt.is_built:
            self.piece = attempt.named or smallest_failing(attempt.opened.graph, lambda n: self._fails(attempt, n))  # noqa: B023
            if attempt.named or not (choice := self._for_piece(attempt)):
                break
            attempt = self._follow_log(choice)
        return attempt

    def _try_build(self, variant: Variant) -> bytes | BuilderError:
        """The loadable or the error. A machine's fault says nothing about the network, and so is raised."""
        try:
            return self._build(variant)
        except BuilderError as error:
            if isinstance(error, MachineError):
                raise
            return error.with_traceback(None)  # Its frames hold a copy of the weights.

    def try_piece(self, variant: Variant) -> bytes | BuilderError:
        """Build a piece, without the notices that the backend has already given for the whole part."""
        loggers = (logging.getLogger(package) for package in (base.__package__, remote.__package__))
        hushed = [logger for logger in loggers if not logger.level and not logger.isEnabledFor(logging.DEBUG)]
        for logger in hushed:
            logger.setLevel(logging.ERROR)
        try:
            return self._try_build(variant)
        finally:
            for logger in hushed:
                logger.setLevel(logging.NOTSET)

    def piece_variant(
        self, attempt: PartBuild, nodes: Nodes, choice: Choice, *, overrule: bool = False
    ) -> Variant | None:
        if len(nodes) == len(attempt.opened.graph):
            return self.forms.with_settings(attempt.variant.part, choice, overrule=overrule)
        piece = attempt.opened.piece(nodes)
        return self.forms.with_settings(piece.closed(), choice, overrule=overrule) if piece else None

    def refused_settings(self, attempt: PartBuild) -> set[str]:
        """The kinds of setting, of those that the user chose, without which the piece builds."""
        for settings in _SETTINGS:
            choice = adding(attempt.choice, *settings)
            theirs, ours = (self.piece_variant(attempt, self.piece, choice, overrule=flag) for flag in (False, True))
            if theirs and ours and _settings(theirs) != _settings(ours) and self._builds(ours):
                return {form.kind for form in settings}
        return set()

    def builds_nothing(self) -> bool:
        """Whether even the built-in sample fails, so that no piece is to blame."""
        if self._has_built_a_piece:
            return False
        (part,) = sample.sample_plan(ModelOptions()).dla_graphs
        return not isinstance(self.try_piece(Variant(part, ModelOptions())), bytes)

    def twins_at_fault(self, attempt: PartBuild) -> Nodes:
        """The other layers that are like a lone one at fault, and fail alone. TensorRT stops at the first."""
        if len(self.piece) != 1:
            return ()
        twins = [n for n in attempt.opened.graph if n not in self.piece and _kind(n) == _kind(self.piece[0])]
        return tuple(node for node in twins if self._fails(attempt, (node,)))

    def _may_try(self, choice: Choice) -> bool:
        return choice not in self.attempts and len(self.attempts) < MOST_BUILDS

    def _attempt(self, choice: Choice) -> PartBuild:
        if choice not in self.attempts:
            if self.attempts:
                log.info("TensorRT did not build that. Trying %s.", choice_text(choice))
            variant = self.forms.variant(choice) if choice else self._first
            self.attempts[choice] = PartBuild(choice, variant, self._try_build(variant))
        return self.attempts[choice]

    def _follow_log(self, choice: Choice) -> PartBuild:
        """Build, and again with the forms of the layers that the log names, for as long as there are any."""
        attempt = self._attempt(choice)
        while not attempt.is_built and (forms := self._forms_for(attempt, attempt.named)):
            wanted = adding(attempt.choice, *forms)
            if len(self.attempts) >= MOST_BUILDS and wanted not in self.attempts:
                break
            attempt = self._attempt(wanted)
        if not attempt.is_built and attempt.named:  # A layer may also be refused for the format at its edge.
            formats = (adding(attempt.choice, form) for form in self._concerning(attempt.named) if not form.rewrite)
            others = (self._follow_log(each) for each in formats if self._may_try(each))
            return next((other for other in others if other.is_built or _moved_on(attempt, other)), attempt)
        return attempt

    def _concerning(self, nodes: Nodes) -> list[Form]:
        names = set(map(name_of, nodes))
        return [form for form, layers in self.forms.layers.items() if not names.isdisjoint(map(name_of, layers))]

    def _forms_for(self, attempt: PartBuild, nodes: Nodes) -> list[Form]:
        taken = {form.kind for form in attempt.choice}
        return [form for form in self._concerning(nodes) if form.rewrite and form.kind not in taken] if nodes else []

    def _guesses(self, attempt: PartBuild) -> Iterator[Choice]:
        """The choices with one more form each, beginning with any kind that the log hints at."""
        hints = {cause.setting for cause in attempt.error.causes if cause.is_error}
        for form in sorted(self.forms.layers, key=lambda form: form.kind not in hints):
            yield adding(attempt.choice, form)

    def _for_piece(self, attempt: PartBuild) -> Choice | None:
        """The next choice worth a whole build: another form of the piece's layers, or settings that let it build."""
        if len(self.attempts) >= MOST_BUILDS:
            return None
        if forms := self._forms_for(attempt, self.piece):
            return adding(attempt.choice, *forms)
        taken = {form.kind for form in attempt.choice}
        for settings in _SETTINGS:
            if settings <= self.forms.layers.keys() and taken.isdisjoint(form.kind for form in settings):
                choice = adding(attempt.choice, *settings)
                if (variant := self.piece_variant(attempt, self.piece, choice)) and self._builds(variant):
                    return choice
        return None

    def _fails(self, attempt: PartBuild, nodes: Nodes) -> bool:
        """Whether these nodes fail as the whole part did. Cutting may give TensorRT another reason to refuse."""
        if (attempt, nodes) not in self._failures:
            if not self.pieces_built:
                log.info("Looking for the layers at fault, with at most %d builds of smaller pieces.", MOST_PIECES)
            variant = None if self.is_exhausted else self.piece_variant(attempt, nodes, attempt.choice)
            result = variant and self._build_piece(variant)
            self._failures[attempt, nodes] = isinstance(result, BuilderError) and is_alike(result, attempt.error)
        return self._failures[attempt, nodes]

    def _builds(self, variant: Variant) -> bool:
        return not self.is_exhausted and isinstance(self._build_piece(variant), bytes)

    def _build_piece(self, variant: Variant) -> bytes | BuilderError:
        self.pieces_built += 1
        result = self.try_piece(variant)
        self._has_built_a_piece |= isinstance(result, bytes)
        outcome = "builds" if isinstance(result, bytes) else "fails"
        log.debug("The piece with %s %s.", names_text(map(name_of, variant.part.model.graph)), outcome)
        return result


def choice_text(choice: Choice) -> str:
    return ", and ".join(form.text for form in in_order(choice)) or "the first form"


def is_alike(one: BuilderError, other: BuilderError) -> bool:
    texts = [{re.sub(r"\d+", "", cause.text) for cause in error.causes if cause.is_error} for error in (one, other)]
    return type(one) is type(other) and (texts[0] == texts[1] or not texts[0].isdisjoint(texts[1]))


def _moved_on(before: PartBuild, after: PartBuild) -> bool:
    return bool(after.named) and set(map(name_of, before.named)).isdisjoint(map(name_of, after.named))


def _settings(variant: Variant) -> tuple[object, ...]:
    part, options = variant
    return part.inputs, part.outputs, options.sram_bytes, options.local_dram, options.global_dram


def _kind(node: ir.Node) -> tuple[object, ...]:
    return node.op_type, query.attributes(node)
