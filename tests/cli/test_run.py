from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from dla_toolkit import Preprocess, build_loadable, run_loadable
from dla_toolkit.compiler.options import ModelOptions
from dla_toolkit.data.arrays import open_archive
from tests import models
from tests.command import refusal, toolkit, toolkit_json

pytestmark = pytest.mark.usefixtures("in_scratch")


def test_arrays_go_in_by_name_by_order_or_in_one_archive():
    build_loadable(models.two_by_two("m.onnx"), output="m.dla")
    a, b = np.random.default_rng(0).integers(0, 50, (2, 4, 6, 6)).astype(float)
    np.save("a.npy", a)
    np.save("b.npy", b)
    np.savez("both.npz", **{"a:0": a, "b": b})
    for inputs in (["a:0:a.npy", "b:b.npy"], ["b.npy", "a.npy"], ["both.npz"]):
        assert "virtual DLA" in toolkit("run", "m.dla", *(f"--input={text}" for text in inputs), "-o", "out.npz").stdout
        np.testing.assert_array_equal(np.load("out.npz")["difference"], (b - a)[None])
    assert "2 inputs" in refusal("run", "m.dla", "--input", "a.npy", "-o", "out.npz")
    assert "the inputs are 'b', 'a:0'" in refusal("run", "m.dla", "--input", "c:a.npy", "-o", "out.npz")
    assert "would replace an input" in refusal("run", "m.dla", "--input", "both.npz", "-o", "both.npz")


def test_samples_that_do_not_fill_the_last_batch_come_back_one_each():
    build_loadable(models.classifier("m.onnx", batch=2), output="m.dla")
    samples = np.random.default_rng(0).standard_normal((3, 3, 16, 16), np.float32)
    np.save("in.npy", samples)
    assert toolkit_json("run", "m.dla", "--input", "in.npy", "-o", "out.npz")["outputs"][0]["shape"] == [3, 10]
    (expected,) = onnxruntime.InferenceSession("m.onnx").run(None, {"image": samples[1:]})
    np.testing.assert_allclose(np.load("out.npz")["scores"][1:], expected, atol=0.01)


@pytest.mark.parametrize(
    "built_with", [{}, {"mean": 0.5, "std": 0.25}, {"mean": 0.5, "std": 0.25, "image_input": "bgr"}]
)
def test_a_picture_goes_through_the_one_preprocessing_spec(built_with):
    build_loadable(models.classifier("m.onnx"), output="m.dla", **built_with)
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save("é 1.png")
    run = ["run", "m.dla", "--input", "é 1.png", "-o", "out.npz"]
    if built_with:
        assert "other preprocessing" in refusal(*run, "--preprocess", "yolo")
    else:
        assert "--preprocess" in refusal(*run)
        run += ["--mean", "0.5", "--std", "0.25"]
    toolkit(*run)
    image = ((pixels / 255 - 0.5) / 0.25).transpose(2, 0, 1)[None].astype(np.float32)
    (expected,) = onnxruntime.InferenceSession("m.onnx").run(None, {"image": image})
    np.testing.assert_allclose(np.load("out.npz")["scores"], expected, atol=0.01)


def test_a_name_cannot_drive_the_terminal():
    assert "\\x1b[2J" in refusal("verify", "\x1b[2J.dla")


def test_rows_are_named_and_deep_pictures_take_their_white_level():
    build_loadable(models.classifier("m.onnx", batch=2), output="m.dla", mean=0.5, std=0.25)
    Path("frames").mkdir()
    for index in (2, 10, 1):
        Image.fromarray(np.full((16, 16), index * 400, np.uint16)).save(f"frames/{index}.png")
    run = ["run", "m.dla", "-i", "frames", "-o", "out.npz"]
    assert "--white-level 4095" in refusal("run", "m.dla", "-i", "frames/10.png", "-o", "out.npz")
    names = toolkit_json(*run, "--white-level", "4095")["names"]
    stored = dict(np.load("out.npz"))
    assert names == stored["__names__"].tolist() == [f"frames/{index}.png" for index in (1, 10, 2)]
    for name, row in zip(names, stored["scores"], strict=True):
        alone = run_loadable("m.dla", name, preprocess=Preprocess(white_level=4095))
        assert (list(alone), alone.names) == (["scores"], [name])
        np.testing.assert_array_equal(alone["scores"], [row])
    assert list(open_archive(Path("out.npz"))) == ["scores"]


def test_a_presets_mean_and_std_follow_their_colours():
    def spec(**options):
        return ModelOptions.from_keywords({"preprocess": "imagenet", "channels": "bgr", **options}).preprocessing()

    assert (spec().mean, spec().std) == ((0.406, 0.456, 0.485), (0.225, 0.224, 0.229))
    assert (spec(mean=(0.1, 0.2, 0.3)).mean, spec(mean=0).std) == ((0.1, 0.2, 0.3), spec().std)
    assert spec(preprocess=Preprocess(mean=(0.1, 0.2, 0.3))).mean == (0.1, 0.2, 0.3)
