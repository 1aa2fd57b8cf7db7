"""Builds a prepared plan's DLA parts with TensorRT, each in the first form that it takes, and says what was changed."""

import dataclasses
import logging
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dla_toolkit._util.options import option
from dla_toolkit._util.text import names_text, plural
from dla_toolkit.compiler import io_formats
from dla_toolkit.compiler.backends.base import Backend, compile_part, require_legal
from dla_toolkit.compiler.backends.tensorrt import BuilderError
from dla_toolkit.compiler.ir.query import origins
from dla_toolkit.compiler.options import DEFAULT_POOL_BYTES, ModelOptions
from dla_toolkit.compiler.plan import DlaGraph, Plan
from dla_toolkit.compiler.prepared import Prepared
from dla_toolkit.compiler.retry import bug_report, checks
from dla_toolkit.compiler.retry.form_cache import FormCache
from dla_toolkit.compiler.retry.forms import Choice, Form, SecondForms, Variant, adding, in_order
from dla_toolkit.compiler.retry.search import FIRST_FORM, MOST_PIECES, PartBuild, Search, is_alike
from dla_toolkit.errors import MismatchError
from dla_toolkit.loadable.manifest import Workaround

log = logging.getLogger(__name__)

Simulate = Callable[[Plan], Prepared]
"""Puts a plan whose layers have changed through the simulation's gate, and stores its examples."""


class Built(NamedTuple):
    """The plan as TensorRT took it, the loadables of its DLA parts, and how it differs from the first form."""

    prepared: Prepared
    loadables: list[bytes]
    workarounds: list[Workaround]


class RetryingBuild:
    """One plan's build. A bug report goes beside `output`, if there is one."""

    def __init__(self, prepared: Prepared, backend: Backend, simulate: Simulate, output: Path | None) -> None:
        self._prepared, self._backend, self._simulate, self._output = prepared, backend, simulate, output
        self._plan, self._toolchain = prepared.plan, backend.describe()
        self._options = prepared.options.for_loadables(len(self._plan.dla_graphs))
        self._cache = FormCache(self._toolchain, self._options.precision)

    def run(self) -> Built:
        """Build every DLA part.

        Raises the BuilderError of a part that builds in no form, with the `nodes` at fault if they were found.
        """
        require_legal(self._plan, self._options, self._toolchain)
        remembered = self._cache.recall()
        found = self._search(remembered)
        try:
            prepared = self._checked(found)
        except MismatchError:
            if all(FIRST_FORM in search.attempts for search, _ in found.values()):
                raise
            log.info("A remembered second form does not suit this model. Starting again from the first form.")
            found = self._search(FIRST_FORM)
            prepared = self._checked(found)
        workarounds = [
            Workaround(form=form.name, text=form.text, part=index, names=search.forms.names(form))
            for index, (search, attempt) in found.items()
            for form in in_order(attempt.choice)
        ]
        self._remember(found, remembered)
        self._announce(workarounds, found)
        return Built(prepared, [a.result for _, a in found.values() if isinstance(a.result, bytes)], workarounds)

    def _search(self, remembered: Choice) -> dict[int, tuple[Search, PartBuild]]:
        found = {}
        for index, part in enumerate(self._plan.parts):
            if isinstance(part, DlaGraph):
                search = self._search_of(part)
                attempt = search.run(remembered)
                if not attempt.is_built:
                    raise self._explained(search, attempt)
                found[index], remembered = (search, attempt), adding(remembered, *attempt.choice)
        return found

    def _search_of(self, part: DlaGraph) -> Search:
        plan, given = self._plan, self._prepared.options
        asked = {b.name for b in part.inputs if io_formats.asked_format(plan, given, b, "input")}
        asked |= {b.name for b in part.outputs if io_formats.asked_format(plan, given, b, "output")}
        asked |= {pool for pool in DEFAULT_POOL_BYTES if getattr(given, pool) != getattr(ModelOptions(), pool)}
        return Search(
            Variant(part, self._options),
            lambda variant: compile_part(variant.part, variant.options, plan.jetpack, self._backend),
            lambda: SecondForms(part, self._options, plan.jetpack, asked),
        )

    def _checked(self, found: dict[int, tuple[Search, PartBuild]]) -> Prepared:
        parts = [
            found[index][1].variant.part if index in found else part for index, part in enumerate(self._plan.parts)
        ]
        plan = dataclasses.replace(self._plan, parts=parts)
        if not any(form.rewrite for _, attempt in found.values() for form in attempt.choice):
            return dataclasses.replace(self._prepared, plan=plan)
        checks.require_equivalent(self._plan, plan)
        return self._simulate(plan)

    def _remember(self, found: dict[int, tuple[Search, PartBuild]], remembered: Choice) -> None:
        """Remember the forms that were needed, and forget any that was tried and that the build did without."""
        needed = {form for _, attempt in found.values() for form in attempt.choice}
        tried: set[Form] = {form for search, _ in found.values() for choice in search.attempts for form in choice}
        self._cache.update(needed, (tried & remembered) - needed)

    def _announce(self, workarounds: list[Workaround], found: dict[int, tuple[Search, PartBuild]]) -> None:
        if not workarounds:
            return
        was_refused = any(len(search.attempts) > 1 for search, _ in found.values())
        log.log(
            logging.WARNING if was_refused else logging.INFO,
            "TensorRT %s %s, so this build has %s. That is remembered in %s.",
            self._toolchain.tensorrt,
            "refused the first form" if was_refused else "has refused the first form before",
            "; ".join(map(str, workarounds)),
            self._cache.folder,
        )

    def _explained(self, search: Search, attempt: PartBuild) -> BuilderError:
        error = attempt.error
        if forms := in_order({form for choice in search.attempts for form in choice}):
            builds = plural(len(search.attempts) - 1, "more build")
            error.add(f"Also tried, in {builds}: {'; '.join(form.text for form in forms)}.")
        if not attempt.named:
            if kinds := search.refused_settings(attempt):
                keywords = {"formats": ("input_format", "output_format"), "pools": tuple(DEFAULT_POOL_BYTES)}
                given, defaults = self._prepared.options, ModelOptions()
                names = [name for kind in sorted(kinds) for name in keywords[kind]]
                asked = [option(n, getattr(given, n)) for n in names if getattr(given, n) != getattr(defaults, n)]
                error.add(f"The piece that fails builds without {' and '.join(asked)}, so leave that out.")
                return error
            if self._prepared.model_name is None:
                return error
            if search.builds_nothing():
                error.add("It does not build the built-in sample either, so the model is not at fault. Run `doctor`.")
                return error
            self._name_and_report(search, attempt)
        twins = search.twins_at_fault(attempt) if self._options.allow_host else ()
        error.nodes = tuple(dict.fromkeys(origins(node)[0] for node in (*search.piece, *twins)))
        self._advise_host(error)
        return error

    def _name_and_report(self, search: Search, attempt: PartBuild) -> None:
        error, piece = attempt.error, search.piece_variant(attempt, search.piece, attempt.choice)
        assert piece is not None
        layers = names_text(dict.fromkeys(origins(node)[0] for node in search.piece))
        smallest = f"After {MOST_PIECES} builds, the smallest" if search.is_exhausted else "The smallest"
        operators = ", ".join(dict.fromkeys(node.op_type for node in search.piece))
        error.add(f"{smallest} piece that fails is {layers}, as {plural(len(search.piece), 'layer')} ({operators}).")
        if not bug_report.can_hide(search.piece):
            return
        if self._output is None:
            error.add(f"With {option('output')}, it would be saved with random weights as a bug report.")
            return
        piece = Variant(bug_report.anonymous(piece.part), piece.options)
        result = search.try_piece(piece)
        again = result if isinstance(result, BuilderError) and is_alike(result, error) else None
        try:
            content = bug_report.archive(piece, self._toolchain, self._plan.jetpack, error, again)
            error.bug_report = bug_report.save(content, self._output)
        except OSError as trouble:
            error.add(f"No bug report could be saved beside {self._output}: {trouble.strerror}.")
            return
        caveat = "" if again else " With those it does not fail, so your weights or scales play a part."
        text = f"{error.bug_report} holds the piece with random weights, for a bug report.{caveat}"
        error.add(text)
        if self._options.allow_host and not self._prepared.folder:  # The build goes on, and the error is never shown.
            log.warning("%s", text)

    def _advise_host(self, error: BuilderError) -> None:
        prepared = self._prepared
        if prepared.folder and prepared.model_name:
            options = dataclasses.replace(prepared.options, jetpack=self._plan.jetpack).with_on_host(error.nodes)
            arguments = [prepared.model_name, "-o", prepared.folder.resolve().name, *options.as_arguments()]
            error.add(
                "A prepared folder lacks the model that it would take to partition again. To run that on the host, "
                f"prepare it again where the model and its data are:\n"
                f"  python -m dla_toolkit prepare {shlex.join(arguments)}"
            )
        elif prepared.model_name and not prepared.options.allow_host:
            error.add(f"With {option('allow_host', True)} the build goes on, with that on the host.")
