import numpy as np
import pytest

from dla_toolkit import Context, Frame, InputError, Pool
from dla_toolkit.data.frame import PIXEL_FORMATS
from dla_toolkit.data.resizing import to_input
from dla_toolkit.loadable.manifest import NCHW_AXES, NHWC_AXES
from dla_toolkit.loadable.preprocess import FRAME_CHANNELS, PRESETS
from tests.packing.frames import any_frame
from tests.runtime.models import chain, relu, same, with_interface

H, W = 5, 7
RGB_FROM = {"rgb": [0, 1, 2], "bgr": [2, 1, 0], "rgba": [0, 1, 2], "grey": [0, 0, 0]}


def frames(kind, batch=1):
    return np.random.default_rng(0).integers(0, 256, (batch, H, W, FRAME_CHANNELS[kind]), np.uint8)


def normalized(pixels, kind):
    return (pixels[..., RGB_FROM[kind]] / 255 - 0.25) / 0.5


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("kind", RGB_FROM)
@pytest.mark.parametrize(
    ("nchw", "shape", "axes", "format"),
    [
        ((1, 3, H, W), (1, 3, H, W), NCHW_AXES, "dla_hwc4"),
        ((2, 3, H, W), (2, H, W, 3), NHWC_AXES, "dla_linear"),
        ((1, 3, W, H), (1, 3, H, W), (0, 1, 3, 2), "chw16"),
    ],
    ids=["channels first", "channels last, a batch", "not the picture itself"],
)
def test_frames_are_normalized_and_floats_still_go_in_as_the_model_has_them(kind, nchw, shape, axes, format):
    pixels = frames(kind, nchw[0])
    values = normalized(pixels, kind)
    values = values if axes == NHWC_AXES else values.transpose(0, 3, 1, 2)
    with Context(relu(nchw, shape, axes, format=format, image_input=kind), device="virtual") as context:
        assert (context.inputs[0].shape, context.inputs[0].dtype) == (pixels.shape, np.uint8)
        for given in (pixels, values):
            close(context.submit(given), values.clip(0))
            close(context.submit_async(given).result(), values.clip(0))
            close(context.trace(given)["x"], values)


def test_a_crop_a_flipped_view_and_a_grey_picture_with_no_channel_axis():
    with Context(relu((1, 3, H, W), image_input="rgb"), device="virtual") as context:
        view = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)[3 : 3 + H, 4 : 4 + W, ::-1]
        same(context.submit(view), context.submit(view.copy()[None]))
    with Context(relu((1, 1, H, W), image_input="grey"), device="virtual") as context:
        close(context.submit(frames("grey")[0, ..., 0])[0, 0], normalized(frames("grey"), "grey")[0, ..., 0].clip(0))


@pytest.mark.parametrize(
    "array", [np.zeros((H, W, 4), np.uint8), np.zeros((3, H, W), np.uint8), np.zeros((H, W, 3), np.float32)]
)
def test_a_frame_of_another_shape_or_type_is_refused(array):
    loadable = relu((1, 3, H, W), image_input="rgb")
    with (
        Context(loadable, device="virtual") as context,
        pytest.raises(InputError, match=r"must be 1x|skip normalizing"),
    ):
        context.submit(array)


def spec_only(loadable, preset="yolo"):
    return with_interface(loadable, preprocess=PRESETS[preset], image_input=None)


def expected_input(loadable, frames):
    interface = loadable.manifest.interface
    return np.concatenate([to_input(frame, interface.inputs[0], interface.preprocess) for frame in frames])


@pytest.mark.parametrize("format", PIXEL_FORMATS)
def test_every_way_to_submit_takes_a_frame_of_any_size(format):
    loadable, frame = spec_only(relu((1, 3, H, W), format="dla_hwc4")), any_frame(np.random.default_rng(1), format)
    values = expected_input(loadable, [frame])
    expected, out = values.astype(np.float16), np.empty((1, 3, H, W), np.float32)
    with Context(loadable, device="virtual") as context, Pool(loadable, device="virtual") as pool:
        for runner in context, pool:
            same(runner.submit(frame), expected)
            same(runner.submit({"x": frame}, out=out), expected)
            same(runner.submit_async(frame).result(), expected)
            same(runner.submit_newest(frame).result(), expected)
        same(list(pool.map([frame] * 3)), [expected] * 3)
        same(context.trace(frame)["x"], values)


def test_a_bare_array_of_another_size_is_a_frame_of_the_kind_that_was_built_for():
    pixels = np.random.default_rng(0).integers(0, 256, (40, 30, 3), np.uint8)
    with Context(relu((1, 3, H, W), image_input="bgr"), device="virtual") as context:
        same(context.submit(pixels), context.submit(Frame(pixels[..., ::-1], "rgb")))
        same(context.submit([pixels]), context.submit(pixels))
        with pytest.raises(InputError, match="Pass frames as uint8"):
            context.submit(pixels / 255)
    with Context(relu((1, 1, H, W), image_input="grey"), device="virtual") as context:
        same(context.submit(pixels[..., 0]), context.submit(Frame(pixels[..., :1], "grey")))


def test_a_bare_array_of_the_inputs_size_is_not_cropped_but_a_frame_is():
    loadable, pixels = (
        with_interface(relu((1, 3, H, W), image_input="rgb"), preprocess=PRESETS["imagenet"]),
        frames("rgb"),
    )
    with Context(loadable, device="virtual") as context:
        close(
            context.trace(pixels)["x"],
            ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2),
        )
        same(context.trace(Frame(pixels, "rgb"))["x"], expected_input(loadable, [Frame(pixels, "rgb")]))


@pytest.mark.parametrize(("shape", "axes"), [((3, H, W, 3), NHWC_AXES), ((3, 3, H, W), NCHW_AXES)])
def test_a_batch_may_mix_sizes_and_formats(shape, axes):
    rng, loadable = np.random.default_rng(0), spec_only(relu((3, 3, H, W), shape, axes))
    batch = [any_frame(rng, "nv12", 2), any_frame(rng, "bgra")]
    with Context(loadable, device="virtual") as context:
        same(context.submit(batch), expected_input(loadable, batch).astype(np.float16))
        with pytest.raises(InputError, match=r"takes 3 frames at a time; got 2"):
            context.submit(batch[0])


def test_a_frame_may_go_to_a_host_part_first():
    loadable, frame = spec_only(chain("sqrt", "Double")), any_frame(np.random.default_rng(0), "bgra")
    with Context(loadable, device="virtual") as context:
        close(context.submit_async(frame).result(), 2 * np.sqrt(expected_input(loadable, [frame])))


def test_frames_that_cannot_be_taken_say_why():
    frame = Frame(np.zeros((H, W, 4), np.uint8), "rgba")
    with Context(relu((1, 3, H, W)), device="virtual") as context, pytest.raises(InputError, match="preprocess="):
        context.submit(frame)
    with Context(spec_only(relu((1, 3, H, W))), device="virtual") as context:
        with pytest.raises(InputError, match=r"Frame\(pixels"):
            context.submit(frames("rgb"))
        out = np.zeros((1, 3, H, W), np.float32)
        with pytest.raises(InputError, match="shares memory"):
            context.submit(Frame(out.view(np.uint8)[0, 0], "grey"), out=out)


def test_a_frame_far_beyond_an_int8_inputs_range_is_refused():
    white = Frame(np.full((20, 28, 3), 255, np.uint8), "bgr")
    with Context(spec_only(relu((1, 3, H, W), scale=1 / 127), "yolox"), device="virtual") as context:
        with pytest.raises(InputError, match=f"{3 * H * W} value"):
            context.submit(white)
        assert not context.submit(Frame(white.arrays[0] * 0, "bgr")).any()
