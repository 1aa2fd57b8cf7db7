"""The zoo's detectors are untrained, so these plant boxes in a model's head and look for them in the picture."""

import runpy
import sys

import numpy as np
import pytest
from PIL import Image

from dla_toolkit import InputError
from tests.conftest import ROOT
from tests.tiny import Tiny

CELLS = 8 * 8 + 4 * 4 + 2 * 2
# Centre, size, score and class in the 64x64 input. The picture is 256x128: a quarter as large there, and 16 rows down.
PLANTED = [
    (16, 26, 16, 10, 0.9, 0),
    (17, 26, 16, 10, 0.8, 0),  # The same object again.
    (17, 26, 16, 10, 0.7, 2),  # Another class in the same place.
    (60, 44, 16, 16, 0.6, 1),  # Partly outside the picture.
    (40, 30, 8, 8, 0.1, 1),  # Too faint.
    (30, 4, 8, 6, 0.9, 1),  # In the letterbox's border.
]
EXPECTED = ["cat 0.90 at 32 20 96 60", "bird 0.70 at 36 20 100 60", "dog 0.60 at 208 80 256 128"]


def head(kind):
    rows = np.zeros({"v8": (CELLS, 7), "v8 with masks": (CELLS, 9), "v5": (3 * CELLS, 8), "v10": (300, 6)}[kind])
    for row, (x, y, width, height, score, number) in zip(rows[::7], PLANTED, strict=False):
        classes = np.eye(3)[number]
        if kind == "v10":
            row[:] = x - width / 2, y - height / 2, x + width / 2, y + height / 2, score, number
        elif kind == "v5":
            row[:] = x, y, width, height, score / 0.95, *(0.95 * classes)
        else:
            row[:] = (x, y, width, height, *(score * classes), 5, 5)[: len(row)]
    return (rows.T if kind.startswith("v8") else rows)[None]


def model_with(planted, path):
    net = Tiny()
    features = net.conv(net.input(1, 3, 64, 64, name="images"), 16, kernel=3)
    nothing = net.Floor(net.ReduceMean(net.Sigmoid(features), keepdims=0))
    result = net.Add(nothing, planted)
    net.model().metadata_props["names"] = "{0: 'cat', 1: 'dog', 2: 'bird'}"
    return net.save(path, result)


@pytest.fixture
def detect(tmp_path, monkeypatch, capsys):
    """Runs the sample on a black picture. Gives its exit status, the lines printed and the picture drawn."""

    def run(model, *options):
        picture, drawn = tmp_path / "street.png", tmp_path / "boxes.png"
        Image.new("RGB", (256, 128)).save(picture)
        monkeypatch.setattr(sys, "argv", ["detect.py", *map(str, (model, picture, "-o", drawn, *options))])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(ROOT / "samples" / "detect.py"), run_name="__main__")
        pixels = np.asarray(Image.open(drawn)) if drawn.exists() else None
        return stop.value.code, capsys.readouterr().out.splitlines(), pixels

    return run


@pytest.mark.parametrize("kind", ["v8", "v8 with masks", "v5", "v10"])
def test_planted_boxes_are_drawn_where_they_lie_in_the_picture(kind, detect, tmp_path):
    status, lines, pixels = detect(model_with(head(kind), tmp_path / "yolo.onnx"))
    assert (status, lines[1:-1]) == (0, EXPECTED)
    assert pixels.shape == (128, 256, 3)
    assert pixels[22:58, 32].any(axis=-1).all()
    assert pixels[82:126, 208].any(axis=-1).all()
    assert not pixels[:, 104:204].any()


def test_nothing_found_leaves_the_picture_as_it_is(detect, tmp_path):
    status, lines, pixels = detect(model_with(head("v8"), tmp_path / "yolo.onnx"), "--confidence", "0.99")
    assert status == 0
    assert lines[-1].startswith("0 box")
    assert not pixels.any()


def test_another_kind_of_model_is_refused(detect, tmp_path):
    status, _, pixels = detect(model_with(np.zeros((1, 10)), tmp_path / "classifier.onnx"))
    assert "1x10, which is not a YOLO head" in status
    assert pixels is None


@pytest.mark.slow
@pytest.mark.shared
def test_a_stock_export_runs(detect, zoo):
    status, lines, pixels = detect(zoo("yolov8n"), "--confidence", "0")
    assert status == 0
    assert len(lines) > 10
    assert pixels.any()


def test_only_an_earlier_drawing_is_replaced(tmp_path):
    sample = runpy.run_path(str(ROOT / "samples/detect.py"))
    for name in ("boxes.png", "boxes.jpg") * 2:
        sample["save"](Image.new("RGB", (8, 8)), tmp_path / name)
    Image.new("RGB", (8, 8)).save(tmp_path / "photo.jpg")
    with pytest.raises(InputError, match="not recognisably"):
        sample["save"](Image.new("RGB", (8, 8)), tmp_path / "photo.jpg")


@pytest.mark.parametrize("name", ["model.onnx", "test.png"])
def test_the_example_is_not_written_over_other_files(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(SystemExit, match="not recognisably"):
        runpy.run_path(str(ROOT / "samples/make_example.py"))["main"](tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
