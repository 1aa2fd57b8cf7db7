"""evaluate with the loadable on another machine."""

from pathlib import Path

import pytest

import dla_toolkit
from dla_toolkit.errors import InputError
from tests import yolos
from tests.evaluate.test_evaluate import FRAME, build, label_as_float, pictures
from tests.remote.models import samples, small_model

pytestmark = pytest.mark.slow


def test_pictures_and_labels_score_as_they_do_here(desktop):
    yolos.yolov8("m.onnx")
    pictures(3)
    label_as_float(build(), FRAME)
    with dla_toolkit.Remote("desktop") as remote:
        for given in (["images", "labels"], ["images"], ["images/00.png"]):
            there = dla_toolkit.evaluate_loadable("m.dla", "m.onnx", *given, remote=remote, html="page.html")
            assert there == dla_toolkit.evaluate_loadable("m.dla", "m.onnx", *given)
        assert "00.png" in Path("page.html").read_text()
        Path("labels/01.txt").write_text("0 5 5 5 5")
        with pytest.raises(InputError, match=r"01\.txt, line 1"):
            dla_toolkit.evaluate_loadable("m.dla", "m.onnx", "images", "labels", remote=remote)


def test_a_stream_is_read_once(desktop):
    loadable = dla_toolkit.build_loadable(small_model("m.onnx"))
    there = dla_toolkit.evaluate_loadable(loadable, "m.onnx", iter(samples()), remote="desktop")
    assert there == dla_toolkit.evaluate_loadable(loadable, "m.onnx", samples())
