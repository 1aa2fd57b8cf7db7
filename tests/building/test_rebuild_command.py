"""A manifest's command builds the same loadable, or refuses."""

import dataclasses
import shlex
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from dla_toolkit import InputError, Loadable, Preprocess, build_loadable, prepare
from dla_toolkit.cli.commands.compile import build_loadable as command
from dla_toolkit.compiler.options import ModelOptions
from tests import models
from tests.command import refusal, toolkit

IMAGES = np.random.default_rng(0).random((4, 3, 16, 16), np.float32)
NAMES = st.text(st.sampled_from("ab0/:,\\ *=-'é\t"), min_size=1, max_size=6)
FRACTIONS = st.floats(0.01, 1)
NUMBERS = FRACTIONS | st.lists(FRACTIONS, min_size=3, max_size=3).map(lambda values: np.float32(values)[:, None, None])
PATHS = st.sampled_from(["cal", "data/my cal", "../cal", ".", "-cal"])
SPEC = {
    "resize": st.sampled_from(["stretch", "crop", "letterbox", "letterbox-top-left"]),
    "antialias": st.booleans(),
    "mean": NUMBERS,
    "std": NUMBERS,
    "channels": st.sampled_from(["rgb", "bgr"]),
    "crop_fraction": FRACTIONS,
    "white_level": st.sampled_from([1.0, 4095]),
}
VALUES = {
    **{field.name: st.booleans() for field in dataclasses.fields(ModelOptions) if field.type is bool},
    **dict.fromkeys(["sram", "local_dram", "global_dram"], st.integers(12, 30).map(lambda bits: 1 << bits)),
    **dict.fromkeys(["calibration_data", "calibration_cache"], PATHS),
    **dict.fromkeys(["input_format", "output_format"], st.sampled_from(["chw16", "fp16:dla_linear", "CHW32"])),
    **SPEC,
    "precision": st.just("int8"),
    "layer_precision": st.dictionaries(NAMES, st.sampled_from(["fp16", "int8"]), max_size=3),
    "shape": st.dictionaries(NAMES, st.lists(st.integers(1, 9), min_size=1, max_size=4), max_size=2),
    "outputs": st.lists(NAMES, max_size=3),
    "jetpack": st.sampled_from(["5.1.2", "6.2"]),
    "max_drop": st.floats(0, 100),
    "max_ms": st.floats(0.001, 1000),
    "min_sqnr": st.floats(-99, 99),
    "preprocess": st.sampled_from(["imagenet", "yolo", "yolox"]) | st.builds(Preprocess, **SPEC),
    "image_input": st.sampled_from(["rgb", "grey"]),
    "task": st.sampled_from(["detect", "embed"]),
}


def meaning(options):
    fields = {name: value for name, value in vars(options).items() if name not in ("preprocess", *SPEC)}
    paths = {name: Path(value) for name, value in fields.items() if name.startswith("calibration_") and value}
    return {**fields, **paths, "order": list(options.layer_precision), "spec": options.preprocessing()}


def test_every_option_is_tried():
    assert {field.name for field in dataclasses.fields(ModelOptions)} == {*VALUES, "metric", "min_metric"}


@settings(max_examples=200)
@given(
    st.fixed_dictionaries(
        {"precision": VALUES["precision"] | st.none()}, optional={k: v for k, v in VALUES.items() if k != "precision"}
    )
)
def test_any_options_survive_the_command_line(keywords):
    try:
        options = ModelOptions.from_keywords(keywords)
    except InputError:
        reject()
    parsed = command.make_context(
        "build-loadable", [*shlex.split(shlex.join(options.as_arguments())), "-o", "x"]
    ).params
    again = ModelOptions.from_keywords({name: parsed[name] for name in VALUES})
    assert meaning(again) == meaning(options)


def arguments_of(loadable):
    return [*shlex.split(loadable.manifest.build.command)[3:], "-o", "again.dla"]


def test_files_in_other_folders_and_a_prepared_folder_give_the_same_loadable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sets/day").mkdir(parents=True)
    np.save("sets/day/cal.npy", IMAGES)
    np.save("cal.npy", IMAGES / 2)  # A file of the same name must not be taken for it.
    model = models.classifier(tmp_path / "sets/m.onnx")
    options = {"precision": "int8", "repair": False, "calibration_data": tmp_path / "sets/day/cal.npy"}
    direct = build_loadable(model, **options, preprocess=Preprocess(resize="crop", crop_fraction=0.5))
    resumed = build_loadable(prepare(model, "sets/ready"), sparse=True, sram=1 << 18)
    assert {"--sparse", "--sram=262144", "--target=virtual"} < set(arguments_of(resumed))
    for first in (direct, resumed):
        toolkit(*arguments_of(first))
        again = Loadable.open("again.dla")
        assert (again.contents, again.manifest.interface) == (first.contents, first.manifest.interface)
        assert again.manifest.build.command == first.manifest.build.command


@pytest.mark.parametrize("here", ["/", "elsewhere"])
def test_no_private_path_is_recorded(tmp_path, monkeypatch, here):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / here)
    np.save(tmp_path / "cal.npy", IMAGES)
    build_loadable(models.classifier(tmp_path / "m.onnx"), calibration_data=tmp_path / "cal.npy", output=tmp_path / "m")
    assert tmp_path.name not in (tmp_path / "m.json").read_text()


@pytest.mark.parametrize("in_memory", ["model", "calibration_data", "metric"])
def test_what_was_only_in_memory_makes_the_command_refuse(tmp_path, monkeypatch, in_memory):
    monkeypatch.chdir(tmp_path)
    for name in ("m.onnx", "MODEL"):
        models.classifier(name)
    Path("DATA").mkdir()
    np.save("DATA/a.npy", IMAGES)
    values = {"model": Path("m.onnx").read_bytes(), "calibration_data": IMAGES, "metric": lambda _: 1.0}
    built = build_loadable(**{"model": "m.onnx", in_memory: values[in_memory]})
    assert f"with {in_memory} in memory" in refusal(*arguments_of(built))
