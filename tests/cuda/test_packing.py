"""The GPU's packing against the CPU's, bit for bit. On the double, the same kernel source runs on the CPU."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import dla_toolkit
from dla_toolkit import InputError, cuda
from dla_toolkit.loadable.layout import Layout
from dla_toolkit.loadable.manifest import Binding
from dla_toolkit.loadable.preprocess import FRAME_CHANNELS, PRESETS, Preprocess
from dla_toolkit.packing import FLOAT_TYPES
from dla_toolkit.runtime.cuda.interop import StreamWork
from dla_toolkit.runtime.cuda.packing import GpuPacker
from tests.cuda.arrays import ARRANGEMENTS, Mirror, arrange, awkward_values
from tests.packing import reference

pytestmark = pytest.mark.usefixtures("cuda_driver")

SHAPES = [(2, 3, 5, 67), (1, 1, 9, 1), (1, 4, 8, 64), (3, 70, 3, 7), (1, 64, 12, 32), (2, 1001, 1, 1), (1, 3, 2, 36)]
SHAPES += [(2, 35, 2, 267)]


def bytes_on_gpu(size, offset=0):
    return Mirror(lambda new: new(size, np.uint8), offset)


def shapes_for(format):
    return [shape for shape in SHAPES if format != "dla_hwc4" or shape[1] <= 4]


@pytest.mark.parametrize(("format", "scale"), reference.KINDS)
@pytest.mark.parametrize(
    "arrangement", [ARRANGEMENTS[0], *(pytest.param(name, marks=pytest.mark.slow) for name in ARRANGEMENTS[1:])]
)
def test_a_sample_has_the_cpus_bits(format, scale, arrangement):
    turn = ARRANGEMENTS.index(arrangement) + reference.KINDS.index((format, scale))
    shapes = shapes_for(format)
    check_both_directions(format, scale, arrangement, FLOAT_TYPES[turn % 3], shapes[turn % len(shapes)])


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "scale"), reference.KINDS)
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_every_combination_has_the_cpus_bits(format, scale, arrangement):
    for dtype, shape in itertools.product(FLOAT_TYPES, shapes_for(format)):
        check_both_directions(format, scale, arrangement, dtype, shape)


@pytest.mark.parametrize(
    ("format", "scale", "arrangement", "dtype"), [("chw16", None, "cropped", "f4"), ("chw32", 0.05, "contiguous", "f2")]
)
def test_long_rows_at_odd_addresses(format, scale, arrangement, dtype):
    check_both_directions(format, scale, arrangement, dtype, (2, 35, 3, 257))


def check_both_directions(format, scale, arrangement, dtype, shape):
    values = awkward_values(shape, dtype, scale)
    expected = dla_toolkit.pack(values, format, scale=scale)
    packed = bytes_on_gpu(expected.size, offset=(1 if scale else 2) * (arrangement == "misaligned")).upload()
    cuda.pack(arrange(arrangement, shape, dtype).upload(values), format, scale=scale, out=packed)
    packed.assert_holds(expected)

    junk = np.random.default_rng(1).integers(0, 256, expected.size, np.uint8)
    result = arrange(arrangement, shape, dtype).upload()
    cuda.unpack(packed.upload(junk), format, shape, scale=scale, out=result)
    result.assert_holds(dla_toolkit.unpack(junk, format, shape, scale=scale, dtype=dtype))


@pytest.mark.parametrize("scale", [None, 0.37])
def test_every_half_survives_as_in_numpy(scale):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(1, 1, 64, 1024)
    values = np.where(np.isnan(halves), np.float16("nan"), halves)
    packed = cuda.pack(cuda.GpuArray.from_host(values), "dla_linear", scale=scale)
    expected = reference.pack(values, "dla_linear", scale)
    np.testing.assert_array_equal(packed.to_host(), expected)
    result = cuda.unpack(packed, "dla_linear", values.shape, scale=scale).to_host()
    assert result.tobytes() == reference.unpack(expected, "dla_linear", values.shape, scale).tobytes()


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint16"])
def test_integers_are_values_and_never_codes(dtype):
    values = np.arange(60, dtype=dtype).reshape(3, 4, 5)
    packed = cuda.pack(cuda.GpuArray.from_host(values), "chw32", scale=0.5)
    np.testing.assert_array_equal(packed.to_host(), reference.pack(values[None], "chw32", 0.5))
    assert cuda.unpack(packed, "chw32", (3, 4, 5), scale=0.5, dtype="float16").to_host().tolist() == values.tolist()


def run_packer(packer, array):
    packed = bytes_on_gpu(packer.layout.size).upload()
    work = StreamWork(array, "array", None)
    packer.pack(work.device, work.read(array, "array"), work.write(packed, "out").address).queue(work.stream)
    return packed


@pytest.mark.parametrize(("format", "scale"), reference.KINDS)
@pytest.mark.parametrize(
    ("frame", "channels", "cropped"),
    [
        ("bgr", 3, False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("rgb", 3, True), ("rgba", 3, False), ("rgba", 4, True), ("grey", 1, False), ("grey", 3, True)]
        ),
    ],
)
def test_frames_are_normalized_as_on_the_cpu(format, scale, frame, channels, cropped):
    preprocess = PRESETS["imagenet"] if channels == 3 else Preprocess(mean=(0.4,), std=(0.3,))
    normalization = preprocess.normalization(frame, channels)
    height, width, extra = 7, 37 if cropped else 64, 5 * cropped
    frames = Mirror(lambda new: new((2, height, width + extra, FRAME_CHANNELS[frame]), np.uint8)[:, :, extra:])
    frames.upload(np.random.default_rng(0).integers(0, 256, frames.host.shape))
    layout = Layout.of(format, "int8" if scale else "fp16", (2, channels, height, width))
    packed = run_packer(GpuPacker(layout, scale, normalization), frames)
    packed.assert_holds(reference.pack(reference.normalize(frames.host, normalization), format, scale))


@pytest.mark.parametrize(
    ("axes", "shape", "view"),
    [
        ((0, 2, 3, 1), (2, 24, 5), lambda new: new((2, 24, 5), "f4")),
        ((0, 1, 2, 3), (2, 5, 24), lambda new: new((2, 24, 5), "f4").transpose(0, 2, 1)),
        ((0, 1, 2, 3), (2, 15, 8), lambda new: new((2, 15, 9), "f4")[:, ::-1, 1:]),  # No strides give NCHW.
        ((3, 1, 0, 2), (240,), lambda new: new((480,), "f4")[::2]),
    ],
)
def test_a_bindings_reshape_and_transpose_cost_no_copy(axes, shape, view):
    binding = Binding(name="x", shape=shape, dtype="float32", nchw=(2, 5, 4, 6), axes=axes)
    packer = GpuPacker(binding.layout, None, axes=axes)
    values = np.arange(240, dtype="f4").reshape(shape)
    packed = run_packer(packer, Mirror(view).upload(values))
    packed.assert_holds(reference.pack(binding.to_nchw(values), "chw16"))
    result = Mirror(view).upload()
    work = StreamWork(result, "result", None)
    packer.unpack(work.device, work.write(result, "result"), work.read(packed, "packed").address).queue(work.stream)
    result.assert_holds(values)


def test_a_layouts_own_strides_are_followed():
    layout = Layout("dla_linear", "fp16", (2, 3, 4, 5), row_stride=14, plane_stride=60, batch_stride=200, size=400)
    values = np.arange(1, 121, dtype="f2").reshape(layout.shape)
    packed = run_packer(GpuPacker(layout, None), arrange("contiguous", layout.shape, "f2").upload(values))
    expected = packed.host.copy()
    np.ndarray((2, 3, 4, 7), "f2", expected, strides=(200, 60, 14, 2))[...] = np.pad(values, [(0, 0)] * 3 + [(0, 2)])
    packed.assert_holds(expected)


def test_a_kernel_is_compiled_once_whatever_the_scale(cuda_double):
    for scale in (0.1, 0.2, 0.1):
        cuda.pack(cuda.GpuArray((1, 2, 3, 11), "float32"), "chw32", scale=scale)
    assert (cuda_double.calls("cuModuleLoadData"), cuda_double.calls("cuLaunchKernel")) == (1, 3)


def test_bad_arguments_are_refused_before_any_kernel_runs():
    array, packed = cuda.GpuArray((1, 3, 4, 4), "float32"), cuda.GpuArray((512,), "uint8")
    broadcast = Mirror(lambda new: np.broadcast_to(new(4, "f4"), (1, 3, 4, 4))).upload()
    for message, call in {
        "not on the GPU": lambda: cuda.pack(np.zeros((1, 3, 4, 4)), "chw16"),
        "out is a ndarray": lambda: cuda.pack(array, "chw16", out=np.zeros(512, np.uint8)),
        "uint8, but real values": lambda: cuda.pack(cuda.GpuArray((3, 4, 4), "uint8"), "chw16"),
        "type >f4": lambda: cuda.pack(arrange("contiguous", (1, 1, 1, 1), ">f4").upload(), "chw16"),
        "four dimensions": lambda: cuda.pack(cuda.GpuArray((4, 4), "float32"), "chw16"),
        "Unknown format": lambda: cuda.pack(array, "nchw"),
        "needs a scale": lambda: cuda.pack(array, "chw32"),
        "positive and finite": lambda: cuda.pack(array, "chw32", scale=0),
        "one number": lambda: cuda.pack(array, "chw32", scale=[1, 2]),
        "768 contiguous uint8": lambda: cuda.pack(array, "dla_linear", out=packed),
        "640 contiguous uint8": lambda: cuda.unpack(packed, "chw16", (1, 3, 4, 5)),
        "must have shape": lambda: cuda.unpack(packed, "chw16", (1, 4, 4, 4), out=array),
        "not int32": lambda: cuda.unpack(packed, "chw16", (1, 3, 4, 4), dtype="int32"),
        "whole numbers": lambda: cuda.unpack(packed, "chw16", (1, 3, 4, 4.0)),
        "broadcast": lambda: cuda.unpack(packed, "chw16", (1, 3, 4, 4), out=broadcast),
        "not one of CUDA's": lambda: cuda.pack(
            SimpleNamespace(__cuda_array_interface__=np.ones(1).__array_interface__), "chw16"
        ),
        "multiple of its size": lambda: cuda.pack(array, "chw16", out=bytes_on_gpu(512, offset=1).upload()),
        "Copy the array": lambda: cuda.pack(Mirror(lambda new: new((1, 1, 1, 2), "f2"), offset=1).upload(), "chw16"),
        "a NumPy dtype": lambda: cuda.GpuArray((1,), "real"),
        "not a CUDA stream": lambda: cuda.pack(array, "chw16", stream="default"),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize(("format", "scale"), reference.KINDS)
@pytest.mark.parametrize("turns", [range(1), pytest.param(range(1, 24), marks=pytest.mark.gpu)], ids=["one", "many"])
def test_unusual_values_are_counted_as_on_the_cpu(format, scale, turns):
    limits = (-256 * scale, 256 * scale) if scale else (-0.5, 1.5)
    for turn in turns:
        mixed = turn + reference.KINDS.index((format, scale))
        shape, dtype = shapes_for(format)[-1 - turn % len(shapes_for(format))], FLOAT_TYPES[mixed % 3]
        values = awkward_values(shape, dtype, scale)
        array = arrange(ARRANGEMENTS[turn // 4], shape, dtype).upload(values)
        layout = Layout.of(format, "int8" if scale else "fp16", shape)
        buffer, counts = cuda.DeviceBuffer(layout.size), cuda.GpuArray.from_host(np.zeros((3, 5), np.int64))
        work, address = StreamWork(array, "x", None), counts.buffer.address
        view = work.read(array, "x")
        packing = GpuPacker(layout, scale, limits=limits).pack(work.device, view, buffer.address)
        unpacking = GpuPacker(layout, scale, limits=(-np.inf, np.inf)).unpack(work.device, view, buffer.address)
        for row, launch in enumerate((packing, unpacking)):
            launch._replace(counts=address + 40 * row, flag=address + 80).queue(work.stream)
        work.mark().synchronize()
        result = reference.unpack(reference.pack(values, format, scale), format, shape, scale, dtype)
        expected = [reference.tally(values, limits, scale), reference.tally(result), [1, 0, 0, 0, 0]]
        assert counts.to_host().tolist() == expected, (shape, dtype)
