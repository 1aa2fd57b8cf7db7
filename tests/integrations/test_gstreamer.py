"""The appsink sample, on Debian's GStreamer. The reference for its pixels is GStreamer's own conversion."""

import runpy
import sys

import numpy as np
import pytest

from dla_toolkit import Frame, Predictor, build_loadable
from tests import yolos
from tests.conftest import ROOT
from tests.integrations.conftest import ZOO_VENV
from tests.packing.frames import to_rgb

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not ZOO_VENV, reason="run make integrations")]

SAMPLE = str(ROOT / "samples/gstreamer_appsink.py")
WIDTH, HEIGHT = 642, 361  # Rows are padded to 644 bytes, and the luma to 362 rows.
BARS = f"videotestsrc pattern=smpte75 num-buffers=2 ! video/x-raw,width={WIDTH},height={HEIGHT}"


@pytest.fixture(scope="module")
def sample():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, "/usr/lib/python3/dist-packages"])
        yield runpy.run_path(SAMPLE)


def pixels(sample, each):
    with each.get_buffer().map(sample["Gst"].MapFlags.READ) as mapped:
        return to_rgb(sample["as_frame"](each, mapped.data))[0].astype(int)


@pytest.mark.parametrize("colours", ["bt601", "bt709", "1:4:0:0", "1:3:0:0"])
def test_colour_bars_come_back_from_each_matrix_and_range(colours, sample):
    converted = f"{BARS},format=RGB ! videoconvert ! video/x-raw,colorimetry={colours}"
    first, _ = sample["samples"](converted)
    found = pixels(sample, first)
    assert found.shape == (HEIGHT, WIDTH, 3)
    middles = ((np.arange(7) + 0.5) * WIDTH / 7).astype(int)
    bars = 191 * np.array([(1, 1, 1), (1, 1, 0), (0, 1, 1), (0, 1, 0), (1, 0, 1), (1, 0, 0), (0, 0, 1)])
    assert np.abs(found[:, middles] - bars).max() <= 3


def test_a_buffer_that_states_its_own_padding_is_read_by_that(sample):
    Gst, GstVideo = sample["Gst"], sample["GstVideo"]
    Gst.init(None)
    memory = np.random.default_rng(0).integers(0, 256, (32, 64), np.uint8)
    buffer = Gst.Buffer.new_wrapped(memory.tobytes())
    layout = [0, 20 * 64, 0, 0], [64, 64, 0, 0]
    GstVideo.buffer_add_video_meta_full(buffer, 0, GstVideo.VideoFormat.NV12, 40, 16, 2, *layout)
    caps = Gst.Caps.from_string("video/x-raw,format=NV12,width=40,height=16,colorimetry=bt601")
    expected = to_rgb(Frame((memory[:16, :40], memory[20:28, :40]), "nv12"))[0]
    np.testing.assert_array_equal(pixels(sample, Gst.Sample.new(buffer, caps, None, None)), expected)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    model = yolos.yolov8(folder / "m.onnx", metadata={"names": "{0: 'cat', 1: 'dog', 2: 'bird'}"})
    return build_loadable(model, output=folder / "m.dla", allow_host=True, preprocess="yolo")


def test_it_prints_each_frames_boxes(sample, detector, capsys):
    sample["main"](detector, BARS)
    lines = capsys.readouterr().out.splitlines()
    with Predictor(detector) as predict:
        expected = predict(pixels(sample, next(sample["samples"](BARS))).astype(np.uint8))
    assert {line.split()[1] for line in lines} == {"0:", "1:"}
    _, _, name, confidence, _, *box = lines[0].split()
    assert name == expected.names[expected.class_id[0]]
    assert float(confidence) == pytest.approx(expected.confidence[0], abs=0.02)
    np.testing.assert_allclose(np.float32(box), expected.xyxy[0], atol=2)


def test_a_pipeline_that_cannot_run_says_why(sample, detector, tmp_path):
    for source, message in [
        (f"filesrc location={tmp_path}/missing.mp4 ! decodebin ! videoconvert", "missing.mp4"),
        (f"{BARS},colorimetry=bt2020", "colours are bt2020"),
    ]:
        with pytest.raises(SystemExit, match=message):
            sample["main"](detector, source)
    with pytest.raises(sample["GLib"].Error, match="nosuchsrc"):
        sample["main"](detector, "nosuchsrc")
