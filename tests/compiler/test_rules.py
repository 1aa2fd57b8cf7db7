import math
import runpy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dla_toolkit import InputError, check
from dla_toolkit.compiler.ir.ops import QDQ
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.compiler.rules import Target, cbuf_banks, limits
from dla_toolkit.compiler.rules.layers import OPERATORS
from dla_toolkit.compiler.rules.parser import LOWERINGS
from tests.compiler.rule_cases import CASES
from tests.conftest import ROOT
from tests.system.fake_root import ORIN, fake_root, release
from tests.tiny import Tiny

TESTED_ELSEWHERE = {
    "many-layers": "test_a_loadable_far_longer_than_any_known_is_uncertain",
    "tensor-sum": "below: too large to run on a board",
    "hwc4-input": "test_check.py",
    "little-on-dla": "test_verdict.py",
    "loadables": "test_split.py",
    "fp16-data": "test_headroom.py",
}
TESTED_ELSEWHERE |= dict.fromkeys(["fp16-squares", "fp16-guard", "fp16-integers", "fp32-layer"], "test_fp16_range.py")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_verdict(case):
    report = check(case.model(), as_is=True, **case.options)
    assert report.verdict == case.verdict, report
    assert case.rule in {finding.rule for finding in report.findings} if case.rule else not report.findings
    assert all(finding.found in finding.message and finding.remedy for finding in report.findings)


def test_every_rule_has_a_code_of_its_own_and_a_case():
    codes = [rule.code for rule in limits.RULES]
    assert len(set(codes)) == len(codes)
    assert set(codes) == {case.rule for case in CASES if case.rule} | TESTED_ELSEWHERE.keys()


def assert_a_chain_has_only_doubts(rules, operator, layers, shape):
    net = Tiny()
    x = net.input(*shape)
    for _ in range(layers):
        x = getattr(net, operator)(x)
    report = check(net.model(x), as_is=True)
    assert (report.verdict, [finding.rule for finding in report.findings]) == ("uncertain" if rules else "yes", rules)


@pytest.mark.parametrize(("layers", "rules"), [(4, []), (5, ["tensor-sum"])])
def test_intermediate_tensors_count_together(layers, rules):
    """Each is 256 MiB, the last is the caller's, and only two are in use at a time."""
    assert_a_chain_has_only_doubts(rules, "Relu", layers, (1, 16, 2048, 4096))


@pytest.mark.parametrize(("layers", "rules"), [(1000, []), (1001, ["many-layers"])])
def test_a_loadable_far_longer_than_any_known_is_uncertain(layers, rules):
    assert_a_chain_has_only_doubts(rules, "Tanh", layers, (1, 16, 2, 2))


def test_the_parsers_table_covers_every_operator_and_refuses_what_dla_lacks():
    assert {op for row in LOWERINGS for op in row.operators} == {*OPERATORS, *QDQ, "Cast"}
    for row in LOWERINGS:
        is_documented = row.operators == ("Cast",) or (row.operators[0] in QDQ and row.since)
        if not is_documented and (not row.layers or {"Constant", "Cast", "Shape"} & set(row.layers)):
            assert row.rule.verdict == "no", row


def test_the_docs_show_the_current_rules():
    page = (ROOT / "docs/rules.md").read_text()
    assert page == runpy.run_path(str(ROOT / "scripts/rules_table.py"))["updated"](page), (
        "run: python scripts/rules_table.py docs/rules.md"
    )


@given(st.integers(1, 8192), st.integers(1, 32), st.integers(1, 32), st.integers(1, 8192), st.integers(1, 32))
def test_buffer_estimate_is_nvidias_formula(channels, height, kernel_width, width, dilation):
    for precision, size in (("int8", 1), ("fp16", 2)):
        weights = math.ceil(math.ceil(channels * height * kernel_width * size / 128) * 128 / 32768)
        data = math.ceil(math.ceil(math.ceil(channels * size / 32) * width / 4) * ((height - 1) * dilation + 1) / 256)
        assert cbuf_banks(channels, (height, kernel_width), width, dilation, precision) == weights + data


@pytest.mark.parametrize(
    ("jetpack", "tensorrt"),
    [
        ("5.1.2", (8, 5, 2)),
        ("6", (8, 6, 2)),
        ("6.1", (10, 3, 0)),
        ("6.2.1", (10, 3, 0)),
        ("7.2.2", (11, 4, 1)),
        ("7.3", (11, 5, 1)),
    ],
)
def test_jetpack_fixes_tensorrt(jetpack, tensorrt):
    assert Target(jetpack).tensorrt == tensorrt


@pytest.mark.parametrize(
    ("jetpack", "cause"),
    [("7.2", "no DLA"), ("7.2.1", "no DLA.* 7.2.2 or later"), ("3.0", "no rules"), ("9", "no rules"), ("x6", "x6")],
)
def test_a_jetpack_without_rules_is_refused(jetpack, cause):
    with pytest.raises(InputError, match=cause):
        Target(jetpack)


def test_the_boards_jetpack_is_the_default(monkeypatch, tmp_path):
    fake_root(monkeypatch, tmp_path, {**ORIN, "etc/nv_tegra_release": release("36.3.0")})
    assert Target.of(ModelOptions()).jetpack == "6.0"
    assert Target.of(ModelOptions(jetpack="6.1")).jetpack == "6.1"
