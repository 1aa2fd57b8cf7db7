import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dla_toolkit import Frame, InputError
from dla_toolkit.data.samples import read_samples
from dla_toolkit.loadable.manifest import Interface, Tensor
from dla_toolkit.loadable.placement import Placement
from dla_toolkit.loadable.preprocess import PRESETS

BYTES = np.random.default_rng(0).integers(0, 256, 4096, np.uint8)


def zeros(*shape):
    return np.zeros(shape, np.uint8)


def same_planes(frame, *planes):
    for found, expected in zip(frame.planes, planes, strict=True):
        np.testing.assert_array_equal(found[0], np.atleast_3d(expected))


def test_every_way_to_give_nv12_and_i420_gives_the_same_planes():
    stack, luma = BYTES[:72].reshape(9, 8), BYTES[:48].reshape(6, 8)
    padded = np.pad(stack, ((0, 0), (0, 4)))
    for format, chroma in ("nv12", [BYTES[48:72].reshape(3, 4, 2)]), ("i420", BYTES[48:72].reshape(2, 3, 4)):
        for data in stack, stack[None], stack[..., None], padded[:, :8], (luma, *chroma):
            same_planes(Frame(data, format), luma, *chroma)
        same_planes(Frame(stack.tobytes(), format.upper(), size=(8, 6)), luma, *chroma)
    same_planes(Frame(padded.data, "nv12", size=(8, 6), strides=12), luma, stack[6:].reshape(3, 4, 2))


def test_strides_and_offsets_as_gstreamer_gives_them():
    frame = Frame(BYTES, "I420", size=(5, 3), strides=[8, 4, 4, 0], offsets=[0, 32, 40, 0])
    same_planes(frame, BYTES[:24].reshape(3, 8)[:, :5], *BYTES[32:48].reshape(2, 2, 4)[..., :3])


def test_a_frame_shows_what_its_memory_now_holds():
    padded = zeros(9, 12)
    frames = [Frame(padded[:, :8], format) for format in ("i420", "nv12", "grey", "yuyv")]
    padded[:] = 7
    assert all((plane == 7).all() for frame in frames for plane in frame.planes)


@pytest.mark.parametrize(
    ("data", "format", "options", "message"),
    [
        (zeros(4, 6, 4), "rgb", {}, "H x W x 3"),
        (zeros(3, 6, 8), "bgr", {}, "H x W x 3"),
        (zeros(4, 6, 3), "grey", {}, "got 4x6x3"),
        (zeros(0, 6, 3), "rgb", {}, "got 0x6x3"),
        (zeros(8, 8), "nv12", {}, "3H/2"),
        (zeros(9, 7), "i420", {}, "even"),
        (zeros(4, 5, 2), "yuyv", {}, "even"),
        ((zeros(6, 8), zeros(3, 3, 2)), "nv12", {}, "6x8 and 3x3x2"),
        ((zeros(6, 8), zeros(3, 4)), "i420", {}, "planes"),
        ((), "rgb", {}, "nothing"),
        (bytes(72), "nv12", {}, "size="),
        (bytes(71), "nv12", {"size": (8, 6)}, "takes 72 bytes; got 71"),
        (bytes(96), "nv12", {"size": (8, 6)}, "takes 72 bytes; got 96"),
        (bytes(72), "nv12", {"size": (8, 6), "offsets": (0, 49)}, "takes 73 bytes"),
        (bytes(72), "nv12", {"size": (8, 6), "offsets": (0, -8)}, "cannot hold"),
        (bytes(72), "rgb", {"size": (4, 6), "strides": 11}, "cannot hold"),
        (bytes(72), "nv12", {"size": (8, 6), "strides": [8]}, "2 plane"),
        (bytes(72), "rgb", {"strides": 12}, "need size"),
        (np.zeros((4, 6, 3)), "rgb", {}, "float64"),
        (zeros(9, 8), "nv12", {"full_range": "limited"}, "True for"),
        (zeros(1, 70_000), "grey", {}, "at most 65536"),
        (bytes(3), "rgb", {"size": (1, 1), "strides": 1 << 70}, "cannot hold"),
        (zeros(4, 6, 3), "nv21", {}, "one of rgb"),
        (zeros(4, 6, 3), "rgb", {"region": (0, 0, 7, 4)}, "not within the 6x4"),
        (zeros(4, 6, 3), "rgb", {"region": (2, 0, 2, 4)}, "empty"),
        (zeros(4, 6, 3), "rgb", {"region": (0, 0, np.nan, 4)}, "four numbers"),
    ],
)
def test_data_and_format_must_agree(data, format, options, message):
    with pytest.raises(InputError, match=message):
        Frame(data, format, **options)


@given(st.sampled_from(list(PRESETS)), st.integers(1, 4000), st.integers(1, 4000))
def test_a_region_is_placed_as_a_frame_of_its_size_is(preset, width, height):
    whole = Placement.of(PRESETS[preset], (width, height), (96, 64))
    part = Placement.of(PRESETS[preset], (5000, 5000), (96, 64), (7, 9, 7 + width, 9 + height))
    boxes = np.array([[0.0, 0, 96, 64], [10, 20, 30, 40]])
    np.testing.assert_allclose(part.to_frame(boxes), whole.to_frame(boxes) + [7, 9] * 2, atol=1e-6)
    np.testing.assert_allclose(part.to_input(part.to_frame(boxes)), boxes, atol=1e-6)
    if preset != "imagenet":
        np.testing.assert_allclose(part.to_frame(boxes[0], clip=True), part.region, atol=1e-6)


def test_frames_and_arrays_of_any_size_are_data_as_their_pictures_are(tmp_path):
    pixels = BYTES[:3600].reshape(2, 30, 20, 3)
    tensor = Tensor(name="x", shape=(2, 3, 8, 8), dtype="float32")
    interface = Interface(inputs=(tensor,), outputs=(tensor,), preprocess=PRESETS["imagenet"], image_input="bgr")
    for index, each in enumerate(pixels):
        Image.fromarray(each).save(tmp_path / f"{index}.png")
    (expected,) = read_samples(tmp_path, interface)
    np.save(tmp_path / "frames.npy", pixels[..., ::-1])
    for data in Frame(pixels, "rgb"), [Frame(each, "rgb") for each in pixels], tmp_path / "frames.npy":
        (found,) = read_samples(data, interface)
        np.testing.assert_array_equal(found["x"], expected["x"])
