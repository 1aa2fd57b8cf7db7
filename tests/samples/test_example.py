"""`dla-toolkit example` writes models that work."""

import json
import shlex
from pathlib import Path

import dla_toolkit
from tests.command import refusal, toolkit


def test_the_detector_finds_the_signs_that_were_drawn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toolkit(*shlex.split(toolkit("example", "my folder").stderr.split("Next: ")[1])[1:])
    found = json.loads(toolkit("predict", "best.dla", "my folder/street.png", "--json").stdout)["found"]
    assert found == {"stop sign": 1, "warning sign": 1, "parking sign": 1}
    assert dla_toolkit.evaluate_loadable("best.dla", "my folder/best.onnx", "my folder/data.yaml").loadable > 80


def test_it_replaces_only_its_own_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toolkit("example")
    Path("example/photos/mine.png").write_text("mine")
    toolkit("example")
    Path("example/data.yaml").write_text("mine")
    assert "example/data.yaml" in refusal("example")
    assert Path("example/data.yaml").read_text() == Path("example/photos/mine.png").read_text() == "mine"


def test_a_detector_without_the_host_ends_with_the_option_to_add(example_folder, tmp_path):
    result = toolkit("build-loadable", example_folder / "best.onnx", "-o", tmp_path / "best.dla", status=1)
    assert result.stderr.endswith("To build it, add --allow-host.\n")
