"""A suite's results: their file, merging, and comparison with a baseline."""

import logging
from collections.abc import Iterable
from xml.etree import ElementTree

from msgspec.structs import replace

from dla_toolkit._util import files, saving
from dla_toolkit._util.text import printable
from dla_toolkit.bench.job import JobOutcome
from dla_toolkit.errors import InputError
from dla_toolkit.loadable.manifest import Record

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
DEFAULT_MAX_REGRESSION_PERCENT = 10.0

_JUNIT_ELEMENT = {"passed": None, "skipped": "skipped", "mismatch": "failure", "regressed": "failure"}


class CaseResult(Record, frozen=True, kw_only=True):
    """One run's result. `fingerprint` covers all that went into it, so that only an unchanged one is resumed."""

    id: str
    tags: tuple[str, ...]
    fingerprint: str
    seconds: float
    outcome: JobOutcome


class Results(Record, frozen=True, kw_only=True):
    """A suite's results, as its results file holds them."""

    format_version: int = FORMAT_VERSION
    cases: tuple[CaseResult, ...]

    @classmethod
    def read(cls, path: files.StrPath) -> "Results":
        return files.read_json(path, "results file", cls, FORMAT_VERSION)

    @property
    def passed(self) -> bool:
        return all(case.outcome.status in ("passed", "skipped") for case in self.cases)

    def against(self, baseline: "Results", max_regression_percent: float = DEFAULT_MAX_REGRESSION_PERCENT) -> "Results":
        before = {case.id: case.outcome for case in baseline.cases}
        limit = 1 + max_regression_percent / 100
        return Results(cases=tuple(_compared(case, before.get(case.id), limit) for case in self.cases))

    def junit(self) -> bytes:
        kinds = [_JUNIT_ELEMENT.get(case.outcome.status, "error") for case in self.cases]
        counts = {"tests": len(kinds), "failures": kinds.count("failure"), "errors": kinds.count("error")}
        counts["skipped"] = kinds.count("skipped")
        root = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(root, "testsuite", {k: str(n) for k, n in counts.items()}, name="dla_toolkit")
        for case, kind in zip(self.cases, kinds, strict=True):
            _add_junit_case(suite, case, kind)
        xml: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
        return xml


RESULTS_FILE = saving.Kind("suite results", Results.read)
JUNIT_FILE = saving.Kind.marked("JUnit report", b"<testsuites><testsuite ", b' name="dla_toolkit"')


def merge_results(paths: Iterable[files.StrPath]) -> Results:
    """Joins results files. A run that one machine skipped takes its result from the machine that did it."""
    cases: dict[str, CaseResult] = {}
    for path in [paths] if files.is_path(paths) else paths:
        for case in Results.read(path).cases:
            known = cases.setdefault(case.id, case)
            if known.outcome.status == "skipped":
                cases[case.id] = case
            elif case.outcome.status != "skipped" and case != known:
                raise InputError(f"{path} and an earlier file have different results for {case.id}. Keep one.")
    return Results(cases=tuple(cases[name] for name in sorted(cases)))


def _compared(case: CaseResult, before: JobOutcome | None, limit: float) -> CaseResult:
    now, was = case.outcome.report, before.report if before else None
    if not now:
        return case
    if not was:
        log.warning("The baseline has no time for %s.", case.id)
        return case
    if now.conditions.power_mode != was.conditions.power_mode:
        log.warning(
            "%s ran in power mode %s, its baseline in %s.",
            case.id,
            now.conditions.power_mode,
            was.conditions.power_mode,
        )
    figures = {
        "Median latency": (was.summary.latency_ms.median, now.summary.latency_ms.median),
        "Time per submission": (1000 / was.throughput.submissions_per_s, 1000 / now.throughput.submissions_per_s),
    }
    worse = [
        f"{name} went from {old:.4g} to {new:.4g} ms." for name, (old, new) in figures.items() if new > old * limit
    ]
    return replace(
        case, outcome=replace(case.outcome, status="regressed" if worse else "passed", message=" ".join(worse))
    )


def _add_junit_case(suite: ElementTree.Element, case: CaseResult, kind: str | None) -> None:
    """Adds a case to the report, with control characters spelt out, since XML cannot hold them."""
    element = ElementTree.SubElement(
        suite, "testcase", classname="suite", name=printable(case.id), time=f"{case.seconds:.3f}"
    )
    if report := case.outcome.report:
        values = {
            "device": report.device,
            "median_latency_ms": report.summary.latency_ms.median,
            "throughput_qps": report.throughput.submissions_per_s,
        }
        properties = ElementTree.SubElement(element, "properties")
        for name, value in values.items():
            ElementTree.SubElement(properties, "property", name=name, value=str(value))
    if kind:
        ElementTree.SubElement(element, kind, message=printable(case.outcome.message), type=case.outcome.status)
