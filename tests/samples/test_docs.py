"""The manual's examples run, and its links lead somewhere. tests/integrations runs the pages that need PyTorch."""

import re

import pytest

from tests.manual import (
    BLOCK,
    HARDWARE,
    NOT_RUN,
    PACKAGES,
    PAGES,
    blocks,
    examples,
    needs_packages,
    page_name,
    run_page,
)


def prose(page):
    return BLOCK.sub("", page.read_text())


def links(page):
    """Each as a file and an anchor."""
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / target).resolve() if target else page, anchor


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page) and not needs_packages(page)], ids=page_name)
def test_a_page_runs_as_written(page, tmp_path, example_folder):
    done = run_page(page, tmp_path, example_folder)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        ("```sh\nfalse\ntrue\n```", False),
        ("```console\n$ true\nfalse\n$ test \\\n  a = b\n```", False),
        ("```console\n$ true\nfalse\n```", True),
        ("1. Indented:\n   ```python\n   1 / 0\n   ```", False),
        ("```python\nx = 1\n```\n```python\nx\n```", True),
        ("<!-- exits: 1 -->\n```sh\ntrue\n```", False),
        ("<!-- needs: board -->\n```sh\nfalse\n```", True),
        ("<!-- needs: checkout -->\n```sh\nls samples\n```\n<!-- exits: 2 -->\n```sh\nls samples\n```", True),
        ("```sh\nmake no-such-target\n```", False),
    ],
)
def test_a_page_fails_with_any_of_its_examples(text, passes, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    (tmp_path / "empty").mkdir()
    assert (run_page(page, tmp_path, tmp_path / "empty").returncode == 0) == passes


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_no_block_is_left_out_by_a_slip(page):
    for block in blocks(page):
        assert block.language in {"sh", "console", "python", "toml", *NOT_RUN}, block
        assert block.needs <= {"checkout", *HARDWARE, *PACKAGES}, block
        assert block.language != "text" or not block.text.startswith("$ "), block


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_to_pages_and_headings(page):
    for linked, anchor in links(page):
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", prose(linked), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {linked for linked, _ in links(PAGES[0])}


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) < 35_000
