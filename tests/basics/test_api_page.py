"""docs/api.md names everything that a user can import or pass."""

import dataclasses
import re

import dla_toolkit
from dla_toolkit.compiler.options import ModelOptions
from tests.conftest import ROOT


def test_the_page_lists_every_public_name_and_model_option():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text()))
    options = [field.name for field in dataclasses.fields(ModelOptions)]
    assert {*dla_toolkit.__all__, *options} - listed == set()
