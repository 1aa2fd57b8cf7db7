"""uint8 frames are normalized while they are packed, to the same bits as if NumPy had done it first."""

import numpy as np
import pytest

from dla_toolkit import InputError
from dla_toolkit.loadable.layout import Layout
from dla_toolkit.loadable.preprocess import FRAME_CHANNELS, PRESETS, Normalization, Preprocess
from dla_toolkit.packing import make_packer
from tests.packing import reference
from tests.packing.arrays import any_shape, assert_same_bits, fenced, laid_out

pytestmark = pytest.mark.usefixtures("instruction_set")

FEEDS = [("rgb", 3), ("bgr", 3), ("rgba", 3), ("rgba", 4), ("grey", 1), ("grey", 3)]


def check(frames, format, scale, normalization, note=""):
    """`frames` are N, frame channels, H, W."""
    values = reference.normalize(frames.transpose(0, 2, 3, 1), normalization)
    layout = Layout.of(format, "int8" if scale else "fp16", values.shape)
    buffer = fenced(layout.size, at_end=True)
    make_packer(layout, scale, normalization).pack(frames, buffer)
    assert_same_bits(buffer, reference.pack(values, format, scale), (note, frames.shape, frames.strides, normalization))


def every_level(channels):
    return np.arange(256, dtype=np.uint8).repeat(channels).reshape(1, 1, 256, channels).transpose(0, 3, 1, 2)


@pytest.mark.parametrize(
    "seeds", [range(10), pytest.param(range(10, 300), marks=pytest.mark.full)], ids=["some", "many"]
)
@pytest.mark.parametrize(("format", "scale"), reference.KINDS)
@pytest.mark.parametrize(("kind", "channels"), FEEDS)
def test_any_size_and_strides_match_the_reference(kind, channels, format, scale, seeds):
    for seed in seeds:
        rng = np.random.default_rng([seed, *kind.encode(), channels, len(format), bool(scale)])
        batch, _, height, width = any_shape(rng, "dla_hwc4")
        frames, _ = laid_out(rng, (batch, FRAME_CHANNELS[kind], height, width), np.uint8)
        frames[...] = rng.integers(0, 256, frames.shape)
        spec = Preprocess(mean=tuple(rng.random(channels)), std=tuple(rng.uniform(0.05, 1, channels)))
        check(frames, format, scale, spec.normalization(kind, channels), seed)


@pytest.mark.parametrize("scale", [None, 1 / 127, 1 / 255, 2 / 255, 4 / 255, 2.64 / 127, 1.0, 1e-4, 1e-30, 1e6])
@pytest.mark.parametrize(
    "spec", [*PRESETS.values(), Preprocess(mean=(0.5,), std=(0.5,)), Preprocess(std=(1 / 255,))], ids=str
)
def test_every_level_under_the_usual_normalizations(spec, scale):
    check(every_level(3), "dla_hwc4", scale, spec.normalization("bgr", 3))


def test_every_level_under_any_gain_and_bias():
    rng = np.random.default_rng(0)
    for _ in range(100):
        gain = rng.choice([-1, 1, 1, 1], 4) * 2 ** rng.uniform(-8, 6, 4)
        bias = rng.uniform(-150, 150, 4) - gain * rng.uniform(0, 255, 4)
        for scale in (None, 1.0):
            check(every_level(4), "dla_linear", scale, Normalization((0, 1, 2, 3), tuple(gain), tuple(bias)))


def test_a_frame_with_too_few_channels_is_refused():
    layout = Layout.of("dla_hwc4", "fp16", (1, 3, 1, 256))
    packer = make_packer(layout, None, Preprocess().normalization("rgb", 3))
    with pytest.raises(InputError, match=r"shape \(1, 3, 1, 256\)"):
        packer.pack(every_level(2), np.empty(layout.size, np.uint8))
