import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dla_toolkit import Frame, InputError, Preprocess
from dla_toolkit.data.images import as_frames, load_image
from dla_toolkit.data.resizing import LETTERBOX_GREY
from dla_toolkit.loadable.manifest import Tensor
from dla_toolkit.loadable.placement import Placement
from dla_toolkit.loadable.preprocess import PRESETS
from tests.packing.frames import levels

INPUT = Tensor(name="x", shape=(1, 3, 6, 8), dtype="float32")
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = PIXELS[..., 0]


def load(tmp_path, picture, tensor=INPUT, preprocess=None, **saving):
    picture.save(tmp_path / "café 1.png", **saving)
    return load_image(tmp_path / "café 1.png", tensor, preprocess or Preprocess())


def with_palette(pixels):
    picture = Image.frombytes("P", pixels.shape[1::-1], bytes(range(pixels.size // 3)))
    picture.putpalette(pixels.tobytes())
    return picture


def test_mean_std_and_channel_order(tmp_path):
    preprocess = Preprocess(mean=(0.1, 0.2, 0.3), std=(0.5, 0.25, 2.0), channels="bgr")
    expected = (PIXELS[..., ::-1] / 255 - preprocess.mean) / preprocess.std
    values = load(tmp_path, Image.fromarray(PIXELS), preprocess=preprocess)
    np.testing.assert_allclose(values, expected.transpose(2, 0, 1), atol=1e-6)
    np.testing.assert_array_equal(as_frames(values, INPUT, "rgb", preprocess), PIXELS)
    channels_last = Tensor(name="x", shape=(1, 6, 8, 3), dtype="float32")
    np.testing.assert_allclose(load(tmp_path, Image.fromarray(PIXELS), channels_last, preprocess), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("picture", "pixels"),
    [
        (Image.fromarray(GREY), np.dstack([GREY] * 3)),
        (Image.fromarray(GREY.astype(np.uint16) * 257), np.dstack([GREY] * 3)),
        (Image.fromarray(GREY).convert("LA"), np.dstack([GREY] * 3)),
        (with_palette(PIXELS), PIXELS),
        (Image.fromarray(np.dstack([PIXELS, GREY])), PIXELS),
    ],
    ids=["grey", "16-bit", "grey with alpha", "palette", "alpha"],
)
def test_every_kind_of_picture_gives_its_rgb_pixels(tmp_path, picture, pixels):
    np.testing.assert_allclose(load(tmp_path, picture), pixels.transpose(2, 0, 1) / 255, atol=1e-6)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = load(tmp_path, Image.fromarray(np.rot90(PIXELS)), exif=exif)
    np.testing.assert_array_equal(turned, load(tmp_path, Image.fromarray(PIXELS)))


@given(st.sampled_from([Preprocess(), *PRESETS.values()]), st.integers(40, 200), st.integers(40, 200))
def test_a_mark_lands_where_its_placement_says(preprocess, width, height):
    pixels = np.zeros((height, width), np.uint8)
    pixels[height // 2 - 5 : height // 2 + 1, width // 2 : width // 2 + 6] = 255
    frame = levels(Frame(pixels, "grey"), preprocess, (96, 80), 1)[0, ..., 0]
    at = Placement.of(preprocess, (width, height), (96, 80))
    rows, columns = np.nonzero(frame > LETTERBOX_GREY + 20)
    assert columns.mean() + 0.5 == pytest.approx((width // 2 + 3) * at.scale_x + at.offset_x, abs=1)
    assert rows.mean() + 0.5 == pytest.approx((height // 2 - 2) * at.scale_y + at.offset_y, abs=1)


def test_letterbox_pads_with_grey():
    frame = levels(Frame(np.zeros((20, 40, 3), np.uint8), "rgb"), PRESETS["yolo"], (8, 8))[0]
    assert frame[:, 0, 0].tolist() == [114, 114, 0, 0, 0, 0, 114, 114]


def test_bad_pictures_name_the_cause(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:80])
    Image.fromarray(GREY.astype(np.float32)).save(tmp_path / "float.tif")
    Image.new("1", (20_000, 20_000)).save(tmp_path / "bomb.png")
    for name, message in [("cut.png", "truncated"), ("float.tif", "white level"), ("bomb.png", "exceeds limit")]:
        with pytest.raises(InputError, match=message):
            load_image(tmp_path / name, INPUT, Preprocess())
    with pytest.raises(InputError, match="preprocess='imagenet'"):
        load_image(tmp_path / "whole.png", INPUT, None)


def test_a_picture_is_not_decoded_if_it_is_huge_or_of_another_format(tmp_path):
    with pytest.raises(InputError, match="the limit is"):
        load(tmp_path, Image.new("1", (9000, 9000)))
    with pytest.raises(InputError, match="cannot identify"):
        load(tmp_path, Image.fromarray(PIXELS), format="EPS")


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        (PRESETS["yolo"], "letterbox, no antialiasing, RGB, values from 0 to 1"),
        (PRESETS["yolox"], "letterbox-top-left, no antialiasing, BGR, values from 0 to 255"),
        (Preprocess(mean=(0.5,), std=(0.5,)), "stretch, RGB, values from -1 to 1"),
        (Preprocess(mean=(0.1, 0.2, 0.3), std=(0.5,)), "stretch, RGB, mean 0.1,0.2,0.3 and std 0.5"),
    ],
)
def test_a_preprocessing_is_described_plainly(spec, text):
    assert str(spec) == text
