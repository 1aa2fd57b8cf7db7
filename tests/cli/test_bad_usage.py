"""Odd paths and wrong types get a message, and never cost the user a file."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import dla_toolkit
from dla_toolkit import InputError, Loadable, Preprocess, build_loadable
from dla_toolkit.cli import main
from tests import models
from tests.command import refusal, toolkit, toolkit_json


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("usage")
    build_loadable(dla_toolkit.prepare(models.classifier(folder / "m.onnx"), folder / "ready"), output=folder / "m.dla")
    models.detector(folder / "detector.onnx")
    np.savez(folder / "x.npz", image=np.zeros((3, 16, 16)))
    os.mkfifo(folder / "pipe.npy")
    (folder / "link").symlink_to("x.npz")
    (folder / "loop").symlink_to("loop")
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.mark.parametrize(
    "path", ["", ".", "x" * 300, "caf\udce9", "loop", "m.onnx/x"], ids=lambda path: ascii(path[:9])
)
@pytest.mark.parametrize(
    "line",
    [
        "build-loadable -o PATH",
        "build-loadable PATH -o out.dla",
        "verify PATH",
        "verify m.dla --model PATH",
        "run m.dla -i PATH -o out.npz",
        "run m.dla -i x.npz -o PATH",
        "bench PATH",
        "suite PATH",
    ],
)
def test_an_unusable_path_is_our_error(line, path):
    assert "error: " in refusal(*(path if word == "PATH" else word for word in line.split()))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("build-loadable ready -o ready/plan.json", "replace an input"),
        ("run m.dla -i image:x.npz -o x.npz", "replace an input"),
        ("run m.dla -i x.npz -o m.dla.json", "replace an input"),
        ("verify m.dla --model m.onnx --html m.onnx", "replace an input"),
        ("bench m.dla --export-times m.dla.json", "replace an input"),
        ("bench m.onnx --batch-sizes 1 --export-csv m.onnx", "replace an input"),
        ("bench m.dla --export-times t --export-output t", "both t"),
        ("build-loadable -o link", "is a link"),
        ("run m.dla -i x.npz -o out.npy", "-o out.npz"),
        ("run m.dla -i pipe.npy -o out.npz", "not a regular file"),
        ("verify m.dla --min-sqnr nan", "--min-sqnr"),
        ("bench m.dla --streams 100", "--streams"),
        ("bench m.dla --percentile 101", "--percentile:"),
        ("build-loadable m.onnx -o out.dla --mean 123,116,103 --std 58,57,57", "Divide both by 255"),
    ],
)
def test_a_mistake_is_refused_before_it_costs_anything(line, message):
    assert message in refusal(*line.split())


@pytest.mark.parametrize(
    ("line", "status"),
    [("build-loadable detector.onnx -o out", 1), ("verify missing.dla", 2), ("bench m.dla --refit", 2)],
)
def test_a_failure_is_one_json_document_too(line, status):
    document = toolkit_json(*line.split(), status=status)
    assert document["exit_status"] == status
    assert len(document["error"]) > 30


def test_an_output_named_as_a_folder_is_one_whether_or_not_the_model_is_split(tmp_path):
    toolkit("build-loadable", "m.onnx", "-o", f"{tmp_path}/out/")
    toolkit("build-loadable", "detector.onnx", "--allow-host", "-o", tmp_path / "out")
    toolkit("build-loadable", "m.onnx", "-o", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["00-dla.dla", "examples.npz", "manifest.json"]
    assert dla_toolkit.verify_loadable(tmp_path / "out")


def test_a_name_that_the_locale_cannot_spell_is_escaped(tmp_path):
    result = CliRunner(charset="latin-1").invoke(main, ["build-loadable", "-o", f"{tmp_path}/\u65e5.dla"])
    assert "\\u65e5.dla" in result.stdout


@pytest.mark.slow
def test_a_closed_pipe_is_neither_a_traceback_nor_a_no():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed:
        command = [sys.executable, "-m", "dla_toolkit", "verify", "m.dla"]
        child = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, text=True)
    assert (child.returncode, child.stderr) == (141, "")


@pytest.mark.parametrize(
    "options",
    [
        {"output": 5},
        {"shape": (1, 3, 16, 16)},
        {"shape": {"image": 5}},
        {"outputs": [5]},
        {"layer_precision": 5},
        {"input_format": 5},
        {"allow_host": "no"},
        {"preprocess": 5},
        {"sram": "1MiB"},
        {"min_sqnr": "3", "precision": "int8"},
        {"metric": 3},
    ],
    ids=str,
)
def test_a_build_option_of_the_wrong_type_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        build_loadable("m.onnx", **options)


@pytest.mark.parametrize(
    "call",
    [
        lambda: Loadable.open("a\0b"),
        lambda: Loadable.open("m.dla").save(None),
        lambda: Preprocess(channels="gbr"),
        lambda: Preprocess(resize="fit"),
        lambda: dla_toolkit.verify_loadable("m.dla", min_sqnr="3"),
        lambda: dla_toolkit.verify_loadable("m.dla", prepared=3),
        lambda: dla_toolkit.run_loadable("m.dla", {"image": [[1], [1, 2]]}),
        lambda: dla_toolkit.sweep("m.onnx", batch_sizes=2),
        lambda: dla_toolkit.sweep("m.onnx", shapes=[(1, 3, 16, 16)]),
        lambda: dla_toolkit.list_suite(5),
    ],
)
def test_a_wrong_argument_is_our_error(call):
    with pytest.raises(InputError):
        call()


def test_natural_spellings_work():
    assert Preprocess(mean=0.5, std=np.array([1, 2, 4])) == Preprocess(mean=(0.5,), std=(1.0, 2.0, 4.0))
    ones = np.ones((32, 32, 32))
    assert (dla_toolkit.run_loadable(build_loadable(), (ones, ones))["output"] == 2).all()
    timing = {"duration_s": np.float32(0), "warm_up_ms": 0, "iterations": np.int64(2), "threads": 2}
    assert dla_toolkit.bench_loadable(Path("m.dla"), **timing).report.conditions.settings.streams == 2
