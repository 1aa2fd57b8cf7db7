"""Every case, over shapes and attributes, through the one harness."""

import pytest

from dla_toolkit.compiler.rewrites import dla, host
from tests.rewrites.cases import CASES, build, tiny_model
from tests.rewrites.harness import check_for_dla, check_for_host, check_variants
from tests.rewrites.host_cases import HOST_CASES

EXAMPLES = [3, pytest.param(20, marks=pytest.mark.slow), pytest.param(60, marks=pytest.mark.full)]


@pytest.mark.parametrize("name", CASES)
def test_tiny_model_needs_its_rewrites(name):
    _, rewriter = check_for_dla(tiny_model(name))
    assert [entry.apply for entry in CASES[name].rewrites if entry not in rewriter.fired] == []


@pytest.mark.parametrize("name", HOST_CASES)
def test_tiny_tail_needs_its_rewrites(name):
    _, rewriter = check_for_host(build(HOST_CASES[name]))
    assert [entry.apply for entry in HOST_CASES[name].rewrites if entry not in rewriter.fired] == []


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("examples", EXAMPLES)
def test_any_shape_and_attribute(name, examples):
    def check(model, pick):
        check_for_dla(model, precision=pick("fp16", "int8"))

    check_variants(CASES[name], check, examples)


@pytest.mark.parametrize("name", HOST_CASES)
@pytest.mark.parametrize("examples", EXAMPLES)
def test_any_tail(name, examples):
    check_variants(HOST_CASES[name], lambda model, _: check_for_host(model), examples)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_any_model_may_land_on_the_host(name):
    check_variants(CASES[name], lambda model, _: check_for_host(model), 3)


def test_every_rewrite_has_a_case():
    named = {entry for case in (*CASES.values(), *HOST_CASES.values()) for entry in case.rewrites}
    in_use = {entry for rewrites in (dla.ANY_RANK, *dla.PASSES, *host.PASSES) for entry in rewrites}
    assert not {entry.apply.__name__ for entry in in_use - named}
