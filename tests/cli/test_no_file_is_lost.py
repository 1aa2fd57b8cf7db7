"""Every command replaces its own earlier output, and nothing else."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from dla_toolkit import InputError, Loadable, build_loadable, prepare
from dla_toolkit.compiler import pipeline
from dla_toolkit.loadable import schema
from tests import models
from tests.command import every_file, refusal, toolkit
from tests.conftest import ROOT

IMAGES = np.random.default_rng(0).standard_normal((4, 3, 16, 16), np.float32)
FORMAT_1 = ROOT / "tests/stored/format1"
INT8 = {"precision": "int8", "calibration_data": "cal", "repair": False}
QUICKLY = "--duration 0 --warm-up 0 --iterations 2"
SLOW = pytest.mark.slow
COMMANDS = [
    "build-loadable m.onnx -o {}",
    "run m.dla -i cal -o {}",
    "verify m.dla --model m.onnx --data cal --html {}",
    *(f"bench m.dla {QUICKLY} --export-{kind} {{}}" for kind in ("times", "output", "layer-info", "timeline")),
    f"bench m.dla {QUICKLY} --export-profile {{}}",
    f"bench --onnx=m.onnx {QUICKLY} --saveEngine={{}}",
    pytest.param(f"bench m.onnx {QUICKLY} --batch-sizes 1 --export-csv {{}}", marks=SLOW),
    pytest.param(f"bench m.onnx {QUICKLY} --batch-sizes 1 --export-json {{}}", marks=SLOW),
    "suite --merge results.json -o {}",
    "suite --merge results.json --junit {}",
]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        onnx.save(onnx.load(models.classifier("other.onnx")), "m.onnx", save_as_external_data=True, location="weights")
        Path("cal").mkdir()
        np.savez("cal/a.npz", IMAGES)
        build_loadable("m.onnx", output="m.dla", **INT8)
        prepare("m.onnx", "ready", **INT8)
        np.savez("golden.npz", scores=np.zeros((4, 10)))
        Path("labels.json").write_text('{"format_version": 1, "parts": [], "cases": ["cat"]}')
        Path("page.html").write_text("<!DOCTYPE html><title>Mine</title>")
        Path("trtexec.json").write_text('[{"startEnqMs": 0, "latencyMs": 1}]')
        Path("vendor.dla").write_bytes(Path("m.dla").read_bytes().replace(schema.VIRTUAL_IDENTIFIER, b"NVDA", 1))
        shutil.copy(FORMAT_1 / "results.json", "results.json")
    return folder


@pytest.fixture(autouse=True)
def project(template, tmp_path, monkeypatch):
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_replaces_only_its_own_earlier_output(command):
    Path("out").touch()
    for _ in range(2):
        toolkit(*command.format("out").split(), status=0)
    Path("link").symlink_to("out")
    before = every_file()
    mine = ["weights", "m.onnx", "other.onnx", "cal/a.npz", "golden.npz", "labels.json", "page.html", "trtexec.json"]
    for name in [*mine, "vendor.dla", "m.dla.json", "m.dla.examples.npz", "ready/plan.json", "link"]:
        assert name in refusal(*command.format(name).split())
    assert every_file() == before


@pytest.mark.parametrize("name", ["x.json", "x.examples.npz", "x.recipes.json"])
def test_a_users_file_with_a_companions_name_stays(name, monkeypatch):
    shutil.copy("golden.npz" if name.endswith("npz") else "labels.json", name)
    before = every_file()
    for loadable in (Loadable.open("m.dla"), Loadable.open(Path("m.dla").read_bytes())):
        with pytest.raises(InputError, match=f"{name}: it exists"):
            loadable.save("x")
    monkeypatch.setattr(pipeline, "run", lambda *_: pytest.fail("The build began."))
    assert name in refusal("build-loadable", "m.onnx", "-o", "x")
    assert every_file() == before


def test_a_file_that_appears_during_the_build_stays():
    def data():
        Path("x.json").write_text("mine")
        yield IMAGES

    with pytest.raises(InputError, match="not recognisably"):
        build_loadable("m.onnx", output="x", calibration_data=data())
    assert [path.read_text() for path in Path().glob("x*")] == ["mine"]


def test_our_own_output_is_not_replaced_while_it_is_an_input():
    toolkit("run", "m.dla", "-i", "cal", "-o", "out.npz")
    Path("set/deep").mkdir(parents=True)
    Path("set/deep/linked.npz").symlink_to("../../out.npz")
    os.link("out.npz", "hard.npz")
    before = every_file()
    for command in [
        "run m.dla -i set -o out.npz",
        "run m.dla -i image:hard.npz -o out.npz",
        "prepare ready/00-dla.onnx -o ready",
        "prepare m.onnx --precision int8 --calibration-cache ready/calibration.cache -o ready",
        "build-loadable m.onnx --timing-cache new.json -o new",
        "bench m.onnx -o new --export-times new.json",
    ]:
        assert "would replace an input" in refusal(*command.split()), command
    assert every_file() == before


@pytest.mark.parametrize("name", ["00-dla.onnx", "calibration.cache", "trtexec/commands.txt", "01-host.onnx"])
def test_a_file_edited_or_added_in_a_prepared_folder_stays(name):
    Path("ready", name).write_text("mine")
    assert name in refusal("prepare", "m.onnx", "-o", "ready")
    assert Path("ready", name).read_text() == "mine"


def test_a_cache_put_beside_an_fp16_plan_stays():
    prepare("m.onnx", "ready")
    Path("ready/calibration.cache").write_text("mine")
    prepare("m.onnx", "ready")
    with pytest.raises(InputError, match="not recognisably"):
        prepare("m.onnx", "ready", **INT8)
    assert Path("ready/calibration.cache").read_text() == "mine"


def test_outputs_of_format_1_and_damaged_ones_are_replaced():
    shutil.copytree(FORMAT_1, "old")
    Path("m.dla").write_bytes(Path("m.dla").read_bytes()[:100])
    Path("m.dla.json").unlink()
    for output in ("old/sum.dla", "old/split", "old/equalized/model.dla", "m.dla"):
        assert build_loadable(output=output).contents == Loadable.open(output).contents
    prepare("m.onnx", "old/equalized/prepared")
    toolkit("suite", "--merge", "results.json", "-o", "old/results.json")
    assert sorted(path.name for path in Path("old/split").iterdir()) == ["00-dla.dla", "manifest.json"]
    assert not [*Path().glob("m.dla.*.*"), *Path("old/equalized/prepared").rglob("*.txt")]


def test_a_loadable_may_be_rebuilt_inside_its_calibration_folder():
    for _ in range(2):
        build_loadable("m.onnx", output="cal/m.dla", calibration_data="cal")
    assert Loadable.open("cal/m.dla").examples()
