import dataclasses

import numpy as np
import pytest
from PIL import Image

from dla_toolkit import Frame, InputError, Preprocess, _native
from dla_toolkit.data.frame import PIXEL_FORMATS
from dla_toolkit.data.resizing import Fitting, ImageShape
from dla_toolkit.loadable.layout import Layout
from dla_toolkit.loadable.placement import Placement
from dla_toolkit.packing import make_packer
from tests.packing import reference
from tests.packing.arrays import assert_same_bits, fenced
from tests.packing.frames import YUV, any_frame, any_preprocess, any_size, exact_colours, exact_levels, levels, to_rgb


def any_channels(rng, format):
    return int(rng.choice([1, 3, 3, 4 if "a" in format else 3]))


def agreed_levels(seed, case):
    results = []
    for name in _native.instruction_sets():
        _native.use_instruction_set(name)
        results.append(levels(*case))
    assert_same_bits(results[-1], results[0], (seed, case))
    return results[0]


@pytest.mark.parametrize("format", PIXEL_FORMATS)
def test_every_instruction_set_gives_the_same_levels_and_they_are_near_the_exact_ones(format):
    for seed in range(120):
        rng = np.random.default_rng(seed)
        frame = any_frame(rng, format, int(rng.choice([1, 1, 2])))
        case = frame, any_preprocess(rng), any_size(rng), any_channels(rng, format)
        if seed % 4 == 0:  # Whole ratios have a kernel of their own.
            frame = any_frame(rng, format, size=(rng.integers(1, 7, 2) * np.minimum(case[2], 70)).tolist())
            case = frame, Preprocess(antialias=False), np.minimum(case[2], 70).tolist(), case[3]
        found = agreed_levels(seed, case)
        # Half a level for rounding. Two taps' weights have 8 bits, which may add as much in each of Y, U and V.
        most = 0.55 + 0.5 * (3.3 if format in YUV else 1)
        assert np.abs(found - exact_levels(*case)).max() <= most, (seed, case)


@pytest.mark.parametrize("format", PIXEL_FORMATS)
def test_whole_ratios_give_the_scalar_levels_up_to_the_ends_of_the_planes(format):
    for seed in range(96):
        rng = np.random.default_rng(seed)
        size, ratio = (int(rng.choice([32, 34, 64, 70, 98])), int(rng.choice([1, 2, 5, 19]))), 1 + seed % 8 % 7
        left, top, right, bottom = rng.integers(0, 4, 4).tolist() if seed % 3 == 0 else [0] * 4
        region = left, top, left + size[0] * ratio, top + size[1] * (ratio if seed % 5 else int(rng.integers(1, 5)))
        frame = any_frame(rng, format, size=(region[2] + right, region[3] + bottom), region=region)
        case = frame, any_preprocess(rng, antialias=False, resize="stretch"), size, any_channels(rng, format)
        agreed_levels(seed, case)


@pytest.mark.parametrize("format", ["rgb", "grey"])
def test_antialiasing_is_within_one_level_of_pillows(format):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        frame, size = any_frame(rng, format, size=any_size(rng) if seed % 10 else (1500, 700)), any_size(rng)
        preprocess = any_preprocess(rng, antialias=True, channels="rgb")
        at = Placement.of(preprocess, frame.size, size)
        left, top, right, bottom = at.target
        picture = Image.fromarray(frame.planes[0][0].repeat(3 if format == "grey" else 1, -1))
        expected = picture.resize(
            (right - left, bottom - top), Image.Resampling.BILINEAR, tuple(at.to_frame(at.target, clip=True))
        )
        found = levels(frame, preprocess, size)[0, top:bottom, left:right]
        assert np.abs(found.astype(int) - expected).max() <= 1, (seed, frame, preprocess, size)


@pytest.mark.parametrize("format", PIXEL_FORMATS)
def test_a_frame_at_its_own_size_is_only_converted(format):
    frame = any_frame(np.random.default_rng(0), format, size=(70, 33))
    assert np.abs(to_rgb(frame) - exact_colours(frame, "rgb").clip(0, 255)).max() <= (0.55 if format in YUV else 0)


@pytest.mark.parametrize(("format", "scale"), reference.KINDS)
def test_packing_a_frame_is_packing_its_levels(instruction_set, format, scale):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        kind = str(rng.choice(PIXEL_FORMATS))
        (width, height), channels = any_size(rng), any_channels(rng, kind)
        frames = [
            any_frame(rng, kind, size=(width, height) if rng.random() < 0.3 else None) for _ in range(1 + seed % 2)
        ]
        preprocess = any_preprocess(rng, mean=rng.uniform(0, 1, channels), std=rng.uniform(0.1, 1, channels))
        image = ImageShape(channels, height, width, channels_last=False)
        layout = Layout.of(format, "int8" if scale else "fp16", (len(frames), channels, height, width))
        normalization, buffer = preprocess.normalization(image.frame_kind, channels), fenced(layout.size, seed % 3)
        Fitting(preprocess, image).resized(frames).pack(make_packer(layout, scale, normalization), buffer)
        pixels = np.concatenate([levels(frame, preprocess, (width, height), channels) for frame in frames])
        values = reference.normalize(pixels, normalization._replace(source_channel=range(channels)))
        assert_same_bits(buffer, reference.pack(values, format, scale), (seed, frames, preprocess, layout))


def test_the_gaps_that_a_loadable_asks_for_are_zeroed(instruction_set):
    usual = Layout.of("dla_linear", "fp16", (1, 3, 4, 5))
    roomy = dataclasses.replace(usual, row_stride=128, plane_stride=640, batch_stride=2048, size=2112)
    white, buffer = Frame(np.full((9, 9, 3), 255, np.uint8), "rgb"), fenced(roomy.size, True)
    packer = make_packer(roomy, None, Preprocess().normalization("rgb", 3))
    Fitting(Preprocess(), ImageShape(3, 4, 5, channels_last=False)).resized([white]).pack(packer, buffer)
    assert np.count_nonzero(buffer.view(np.float16)) == buffer.view(np.float16).sum() == 3 * 4 * 5


def test_native_code_trusts_neither_the_plan_nor_the_planes():
    frame, fitting = Frame(np.zeros((9, 8), np.uint8), "nv12"), Fitting(Preprocess(), ImageShape(3, 4, 4, False))
    spec, forms = fitting.spec(frame), [plane.shape[1:] + plane.strides[2:] for plane in frame.planes]
    for change in {"end": 9}, {"first": -1}, {"centre": 9 << 32}, {"step": 1 << 62}, {"offset": 1}, {"pixels": 0}:
        with pytest.raises(InputError, match="do not hold"):
            _native.Resizer(*spec._replace(x=spec.x._replace(**change)), forms)
    with pytest.raises(InputError, match="not those"):
        _native.ResizedFrames([(_native.Resizer(*spec, forms), (frame.planes[0], frame.planes[1][:, :2]))])
    with pytest.raises(InputError, match="of this shape"):
        fitting.resized([frame]).look_up(np.zeros((3, 256), np.uint8), np.zeros((1, 3, 4, 3), np.uint8))
