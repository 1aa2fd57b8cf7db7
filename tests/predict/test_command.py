"""The predict command."""

import json
import os
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from dla_toolkit import Predictor, virtual
from tests import yolos
from tests.command import every_file, refusal, toolkit, toolkit_json


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos/more").mkdir(parents=True)
    for seed, name in enumerate(["a.png", "more/a.png", "más b.bmp"]):
        Image.fromarray(yolos.picture(120, 70 + seed, seed)).save(f"photos/{name}")


def records(folder="predictions"):
    return [json.loads(line) for line in Path(folder, "predictions.jsonl").read_bytes().splitlines()]


def save_video(path, count, size):
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 5)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = *size, "bgr0"
        for seed in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(yolos.picture(*size, seed), "rgb24")))
        container.mux(stream.encode(None))


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_a_folder_gives_a_line_and_a_drawing_for_each_picture(built):
    summary = toolkit_json("predict", built("v8-segment"), "photos", "--confidence", 0.4)
    assert summary["drawings"] == ["predictions/a.png", "predictions/more/a.png", "predictions/más b.bmp.png"]
    with Predictor(built("v8-segment"), confidence=0.4) as predict:
        for record, drawing in zip(records(), summary["drawings"], strict=True):
            found, listed = predict(f"photos/{record['source']}"), record["detections"]
            np.testing.assert_allclose([each["xyxy"] for each in listed], found.xyxy, atol=0.01)
            masks = coco_mask.decode(coco_mask.frPyObjects([each["mask"] for each in listed], *found.mask.shape[1:]))
            assert np.array_equal(masks.transpose(2, 0, 1), found.mask)
            assert (np.asarray(Image.open(drawing)) != np.asarray(Image.open(f"photos/{record['source']}"))).any()
    assert sum(summary["found"].values()) == sum(len(record["detections"]) for record in records())


def test_a_video_keeps_its_frames_and_their_times(built):
    save_video("clip.mkv", 12, (121, 71))
    for _ in range(2):
        assert "in 12 frames" in toolkit("predict", built("v8-pose"), "clip.mkv", "-o", "out").stdout
    assert [record["time_s"] for record in records("out")] == pytest.approx(np.arange(12) / 5)
    with Predictor(built("v8-pose")) as predict:
        expected = predict(yolos.picture(121, 71, 7)).keypoints
    np.testing.assert_allclose([each["keypoints"] for each in records("out")[7]["detections"]], expected, atol=0.01)
    with av.open("out/clip.mp4") as drawn:
        assert [frame.time for frame in drawn.decode(video=0)] == pytest.approx(np.arange(12) / 5)
    assert "would replace an input" in refusal("predict", built("v8-pose"), "out/clip.mp4", "-o", "out")


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_picture_costs_only_its_own_results(built, kept):
    toolkit("predict", built("v8"), "photos", "-o", "sound")
    Image.fromarray(yolos.picture(640, 480)).save("photos/b.jpg")
    os.truncate("photos/b.jpg", int(kept * Path("photos/b.jpg").stat().st_size))
    result = toolkit("predict", built("v8"), "photos", "--json", status=2)
    assert "photos/b.jpg" in result.stderr
    assert records() == records("sound")
    assert sorted(json.loads(result.stdout)["drawings"]) == sorted(map(str, Path("predictions").rglob("*.png")))
    assert "photos/b.jpg" in refusal("predict", built("v8"), "photos/b.jpg")
    assert records() == records("sound")


def test_a_name_that_json_cannot_hold_is_skipped_too(built):
    Path(os.fsdecode(b"photos/caf\xe9.png")).write_bytes(Path("photos/a.png").read_bytes())
    (error,) = json.loads(toolkit("predict", built("v8"), "photos", "--json", status=2).stdout)["unreadable"]
    assert ("photos/caf" in error, len(records())) == (True, 3)


@pytest.mark.parametrize(("name", "text"), [("names.txt", "\r\n"), ("data.yaml", "val: photos")])
def test_a_file_of_names_that_has_none_is_refused(built, name, text):
    Path(name).write_text(text)
    assert "names no classes" in refusal("predict", built("v8"), "photos", "--names", name)


def test_a_video_is_read_up_to_its_damage(built):
    with av.open("clip.mov", "w") as container:
        stream = container.add_stream("png", 5)
        stream.codec_context.width, stream.codec_context.height, stream.codec_context.pix_fmt = 120, 70, "rgb24"
        for seed in range(12):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(yolos.picture(120, 70, seed), "rgb24")))
        container.mux(stream.encode(None))
    Path("clip.mov").write_bytes(b"JUNK".join(Path("clip.mov").read_bytes().rsplit(b"\x89PNG", 3)))
    assert "clip.mov" in toolkit("predict", built("v8"), "clip.mov", status=2).stderr
    with av.open("predictions/clip.mp4") as drawn:
        assert len(list(drawn.decode(video=0))) == len(records()) == 9


def test_a_run_that_stops_keeps_its_lines_and_the_earlier_ones(built):
    toolkit("predict", built("v8"), "photos")
    earlier = records()
    with virtual.configured():
        virtual.fail_task(after=2, count=None)
        assert "partial.jsonl" in toolkit("predict", built("v8"), "photos", "--core", 0, status=3).stderr
    lines = Path("predictions/predictions.partial.jsonl").read_text().splitlines()
    assert records() == earlier
    assert list(map(json.loads, lines)) in (earlier[:1], earlier[:2])
    toolkit("predict", built("v8"), "photos")
    assert not Path("predictions/predictions.partial.jsonl").exists()


def test_its_own_drawings_within_the_source_are_replaced_and_not_read(built):
    for output in ("first", "first", "second"):
        assert toolkit_json("predict", built("v8-obb"), ".", "-o", output)["frames"] == 3


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        ("photos", "photos", "would replace an input"),
        ("photos/a.png", "link", "would replace an input"),
        ("photos/a.png", "photos/more", "not recognisably"),
        ("photos/a.png", "mine", "not recognisably"),
        ("photos", "notes.txt", "not a folder"),
        ("notes.txt", "out", "not a picture"),
        ("broken.mp4", "out", "Cannot read the video"),
        ("nowhere", "out", "does not exist"),
        ("pipe.mp4", "out", "not a regular file"),
    ],
)
def test_no_file_of_the_users_is_touched(built, source, output, message):
    Path("link").symlink_to("photos")
    Path("mine").mkdir()
    os.mkfifo("pipe.mp4")
    for name in ("mine/predictions.jsonl", "notes.txt", "broken.mp4"):
        Path(name).write_text('{"mine": 1}')
    before = every_file()
    assert message in refusal("predict", built("v8"), source, "-o", output)
    assert every_file() == before
